//! One interface to every instruction set, so that each kernel is written once.

mod exponential;
pub(crate) mod math;
pub(crate) mod memory;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::array::from_fn;

pub(crate) use exponential::Several;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

use crate::half;

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;

/// Vectors of `f32`. A value of the type proves that the processor has the instructions.
///
/// Code that calls these methods must be inlined into [`compile`](Simd::compile), or each becomes a function call.
pub(crate) trait Simd: Copy {
    type Vector: Copy;
    type Mask: Copy;
    const LANES: usize;

    /// Runs `work`, which should be marked `#[inline(always)]`, as a function compiled for these instructions.
    fn compile<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// # Safety
    /// A whole vector at `from` is valid to read.
    unsafe fn load(self, from: *const f32) -> Self::Vector;

    /// # Safety
    /// A whole vector at `to` is valid to write.
    unsafe fn store(self, to: *mut f32, value: Self::Vector);

    /// The other lanes are zero.
    ///
    /// # Safety
    /// `count` values, at most a vector's, are valid to read.
    unsafe fn load_first(self, from: *const f32, count: usize) -> Self::Vector;

    /// # Safety
    /// `count` values, at most a vector's, are valid to write.
    unsafe fn store_first(self, to: *mut f32, count: usize, value: Self::Vector);

    /// Starts to bring a cache line near. Any address will do.
    fn prefetch(self, _address: usize) {}

    /// `x` itself, computed before any later load. Without this the compiler runs an unrolled loop's loads so far
    /// ahead that its sums spill out of the registers.
    #[inline(always)]
    fn settle(self, x: Self::Vector) -> Self::Vector {
        x
    }

    /// `address` itself, in a register of its own. Without this the compiler works it out again for every load.
    #[inline(always)]
    fn pinned(self, address: *const f32) -> *const f32 {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        {
            let mut held = address.expose_provenance();
            // SAFETY: there are no instructions.
            unsafe { std::arch::asm!("/* {} */", inout(reg) held, options(nomem, nostack, preserves_flags)) };
            std::ptr::with_exposed_provenance(held)
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        address
    }

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `c - a * b`.
    fn neg_mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn sqrt(self, x: Self::Vector) -> Self::Vector;
    fn abs(self, x: Self::Vector) -> Self::Vector;
    fn floor(self, x: Self::Vector) -> Self::Vector;
    /// The float whose exponent field holds the lowest bits of `x`, and whose fraction is zero.
    fn low_bits_as_exponent(self, x: Self::Vector) -> Self::Vector;
    /// `limit` where it is greater than `x`, else `x`. If the limit is NaN, either.
    fn at_least(self, x: Self::Vector, limit: Self::Vector) -> Self::Vector;
    /// `limit` where it is less than `x`, else `x`. If the limit is NaN, either.
    fn at_most(self, x: Self::Vector, limit: Self::Vector) -> Self::Vector;

    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn less_equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// `a` where the mask is set, else `b`.
    fn select(self, mask: Self::Mask, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Zero where the mask is set, else `x`.
    fn zero_where(self, mask: Self::Mask, x: Self::Vector) -> Self::Vector;

    /// Lane `i` of the result is lane `lanes[i]` of `x`, which must be below [`LANES`](Simd::LANES).
    fn permute(self, x: Self::Vector, lanes: &[u32; MAX_LANES]) -> Self::Vector;

    /// Transposes the square that the first [`LANES`](Simd::LANES) vectors make.
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);

    /// Stores the lanes, rounded to `bf16`.
    ///
    /// # Safety
    /// The processor [multiplies `bf16`](crate::Cpu::with_bf16_products), and the values are valid to write.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16, value: Self::Vector) {
        for (lane, &value) in math::lanes(self, value)[..Self::LANES].iter().enumerate() {
            // SAFETY: promised by the caller.
            unsafe { *to.add(lane) = half::to_normal_bf16(value) };
        }
    }

    /// Words that hold both lanes, rounded to `bf16`, in this order in memory.
    ///
    /// # Safety
    /// The processor multiplies `bf16`.
    #[inline(always)]
    unsafe fn paired(self, even: Self::Vector, odd: Self::Vector) -> Self::Vector {
        let (even, odd) = (math::lanes(self, even), math::lanes(self, odd));
        let words: [f32; MAX_LANES] = from_fn(|lane| bytemuck::cast([even[lane], odd[lane]].map(half::to_normal_bf16)));
        // SAFETY: no vector is wider than the array.
        unsafe { self.load(words.as_ptr()) }
    }

    /// `c` plus the products of both halves of each word.
    ///
    /// # Safety
    /// The processor multiplies `bf16`.
    unsafe fn mul_add_pairs(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        let [a, b, c] = [a, b, c].map(|vector| math::lanes(self, vector));
        let sums: [f32; MAX_LANES] = from_fn(|lane| {
            let [a, b] = [a[lane], b[lane]].map(|word| bytemuck::cast::<f32, [u16; 2]>(word).map(half::from_bf16));
            c[lane] + a[1] * b[1] + a[0] * b[0]
        });
        // SAFETY: no vector is wider than the array.
        unsafe { self.load(sums.as_ptr()) }
    }
}

/// Evaluates `$work` with `$simd` bound to the [`Simd`] of a [`Cpu`](crate::Cpu).
macro_rules! with_simd {
    ($cpu:expr, |$simd:ident| $work:expr) => {{
        use $crate::{InstructionSet, simd};
        match $cpu.instruction_set() {
            InstructionSet::Portable8 => {
                let $simd = simd::Portable::<8>;
                $work
            }
            InstructionSet::Portable16 => {
                let $simd = simd::Portable::<16>;
                $work
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => {
                let $simd = simd::Avx2::of($cpu);
                $work
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => {
                let $simd = simd::Avx512::of($cpu);
                $work
            }
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => {
                let $simd = simd::Neon;
                $work
            }
            _ => {
                let $simd = simd::Portable::<4>;
                $work
            }
        }
    }};
}
pub(crate) use with_simd;
