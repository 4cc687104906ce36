//! What this processor can do.

use std::fmt;
use std::sync::LazyLock;

use crate::KernelError;

/// The vector instructions that kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain Rust on arrays of four lanes, which the compiler vectorises for any processor.
    Portable,
    /// Plain Rust with the lanes and tiles of AVX2, so that any processor can test them.
    Portable8,
    /// Plain Rust with the lanes and tiles of AVX-512, so that any processor can test them.
    Portable16,
    /// AVX2 with fused multiply-add.
    Avx2,
    /// AVX-512.
    Avx512,
    /// NEON, on 64-bit Arm.
    Neon,
}

impl InstructionSet {
    /// Every instruction set, whether or not this processor has it.
    pub const ALL: &[Self] = &[Self::Portable, Self::Portable8, Self::Portable16, Self::Avx2, Self::Avx512, Self::Neon];

    /// The name in options and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Portable8 => "portable8",
            Self::Portable16 => "portable16",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    /// Whether this processor has it.
    pub fn is_available(self) -> bool {
        match self {
            Self::Portable | Self::Portable8 | Self::Portable16 => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Self::Avx2.is_available() && is_x86_feature_detected!("avx512f"),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
            Self::Neon => cfg!(target_arch = "aarch64"),
        }
    }

    fn multiplies_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Avx512 {
            return is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw");
        }
        self == Self::Portable16
    }

    /// The `f32` values in one vector.
    pub(crate) const fn lanes(self) -> usize {
        match self {
            Self::Portable | Self::Neon => 4,
            Self::Portable8 | Self::Avx2 => 8,
            Self::Portable16 | Self::Avx512 => 16,
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The rows of a product that stay in registers.
pub(crate) const TILE_ROWS: usize = 6;

/// The vectors in each of those rows: 12 sums for 16 registers, 24 for the 32 of AVX-512 and of NEON.
pub(crate) const fn tile_vectors(lanes: usize) -> usize {
    if lanes == 16 || (lanes == 4 && cfg!(target_arch = "aarch64")) { 4 } else { 2 }
}

/// An instruction set that this processor is proven to have, and the size of its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    instruction_set: InstructionSet,
    cache_bytes: usize,
    has_bf16_products: bool,
}

impl Cpu {
    /// This processor at its fastest.
    pub fn detect() -> Self {
        static CACHE_BYTES: LazyLock<usize> = LazyLock::new(|| second_level_cache().unwrap_or(512 << 10));
        let fastest = [InstructionSet::Avx512, InstructionSet::Avx2, InstructionSet::Neon]
            .into_iter()
            .find(|set| set.is_available());
        Self {
            instruction_set: fastest.unwrap_or(InstructionSet::Portable),
            cache_bytes: *CACHE_BYTES,
            has_bf16_products: false,
        }
    }

    /// This processor, kept to `instruction_set`.
    pub fn with_instruction_set(instruction_set: InstructionSet) -> Result<Self, KernelError> {
        if !instruction_set.is_available() {
            return Err(KernelError::Unavailable { wanted: instruction_set, fastest: Self::detect().instruction_set });
        }
        Ok(Self { instruction_set, ..Self::detect() })
    }

    /// The same, but matmuls and convolutions round their factors to `bf16` where that is faster. Sums stay `f32`.
    ///
    /// `None` without the instructions: AVX-512 with its BF16 extension, which [`InstructionSet::Portable16`] imitates.
    pub fn with_bf16_products(self) -> Option<Self> {
        self.instruction_set.multiplies_bf16().then_some(Self { has_bf16_products: true, ..self })
    }

    /// Whether products may round their factors to `bf16`.
    pub fn has_bf16_products(&self) -> bool {
        self.has_bf16_products
    }

    /// The instructions that kernels will use.
    pub fn instruction_set(&self) -> InstructionSet {
        self.instruction_set
    }

    /// The rows and columns of a matrix product that stay in registers.
    pub fn tile(&self) -> (usize, usize) {
        let lanes = self.instruction_set.lanes();
        (TILE_ROWS, tile_vectors(lanes) * lanes)
    }

    /// The size of one core's second-level cache.
    pub fn cache_bytes(&self) -> usize {
        self.cache_bytes
    }
}

#[cfg(target_arch = "x86_64")]
fn second_level_cache() -> Option<usize> {
    let cache = raw_cpuid::CpuId::new().get_cache_parameters()?.find(|cache| cache.level() == 2)?;
    let bytes = cache.associativity() * cache.physical_line_partitions() * cache.coherency_line_size() * cache.sets();
    // Hypervisors sometimes report nonsense.
    (128 << 10..=4 << 20).contains(&bytes).then_some(bytes)
}

#[cfg(not(target_arch = "x86_64"))]
fn second_level_cache() -> Option<usize> {
    None
}
