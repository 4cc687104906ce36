use crate::Options;
use crate::domain::EVERY_IPU;
use crate::table::row;
use crate::value::Value;

choice! {
    /// The vector instructions that kernels may use.
    InstructionSet {
        /// Only what every CPU of this architecture has.
        Portable,
        /// Portable code with the lanes and tiles of AVX2, so that any CPU can test them.
        Portable8,
        /// Portable code with the lanes and tiles of AVX-512, so that any CPU can test them.
        Portable16,
        /// AVX2 with FMA.
        Avx2,
        /// AVX-512.
        Avx512,
        /// NEON, on 64-bit Arm.
        Neon,
    }
}

choice! {
    /// What matmuls and convolutions of `f32` may round their factors to.
    ProductPrecision {
        /// They are not rounded.
        F32,
        /// To `bf16`, where the CPU has the instructions and it is faster. Sums and weights stay `f32`.
        Bf16,
    }
}

fields! {
    /// The threads that share a step, the caller's included, or `None` for the cores that this process may use.
    "threads" => threads, with_threads: usize as Option<usize>;
    /// The instructions that kernels use, or `None` for the best that this CPU has. A session refuses a set it lacks.
    "instruction_set" => instruction_set, with_instruction_set: InstructionSet as Option<InstructionSet>;
    /// What matmuls and convolutions may round their factors to.
    "product_precision" => product_precision, with_product_precision: ProductPrecision;
    /// The compiled programs that a session keeps. Each mode and set of input shapes has one.
    "max_cached_programs" => max_cached_programs, with_max_cached_programs: usize;
    /// The memory for packed copies of weights, which inference makes once it has run three steps on the same ones.
    "max_packed_megabytes" => max_packed_megabytes, with_max_packed_megabytes: usize;
}

impl Options {
    /// The share of an IPU's tile memory that planners may use, if set. Its key is `available_memory_proportion`.
    pub fn memory_proportion(&self, ipu: usize) -> Option<f64> {
        let entry = |name: &str| self.entry(row!("available_memory_proportion"), name);
        entry(&ipu.to_string()).or_else(|| entry(EVERY_IPU))?.parse().ok()
    }

    /// Sets [`memory_proportion`](Self::memory_proportion) for one IPU.
    #[must_use]
    pub fn with_memory_proportion(self, ipu: usize, proportion: f64) -> Self {
        let entry = (ipu.to_string(), format!("{proportion:?}"));
        self.with(row!("available_memory_proportion"), Value::Entries([entry].into()))
    }
}
