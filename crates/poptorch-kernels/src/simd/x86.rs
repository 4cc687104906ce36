//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{MAX_LANES, Simd};
use crate::{Cpu, InstructionSet};

/// Proof of AVX2 and FMA.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

/// Proof of AVX-512F, AVX2 and FMA.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx2 {
    pub(crate) fn of(cpu: &Cpu) -> Self {
        assert_eq!(cpu.instruction_set(), InstructionSet::Avx2);
        Self(())
    }

    #[inline(always)]
    fn first(self, count: usize) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }
}

impl Avx512 {
    pub(crate) fn of(cpu: &Cpu) -> Self {
        assert_eq!(cpu.instruction_set(), InstructionSet::Avx512);
        Self(())
    }

    #[inline(always)]
    fn first(self, count: usize) -> __mmask16 {
        ((1_u32 << count) - 1) as __mmask16
    }
}

#[target_feature(enable = "avx")]
#[inline]
fn settle_256(mut x: __m256) -> __m256 {
    // SAFETY: there are no instructions.
    unsafe { asm!("/* {} */", inout(ymm_reg) x, options(nostack, preserves_flags)) };
    x
}

#[target_feature(enable = "avx512f")]
#[inline]
fn settle_512(mut x: __m512) -> __m512 {
    // SAFETY: there are no instructions.
    unsafe { asm!("/* {} */", inout(zmm_reg) x, options(nostack, preserves_flags)) };
    x
}

// These are written as instructions, so that code for plain AVX-512 can hold them.

#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn rounded_to_bf16(x: __m512) -> __m256i {
    let halves;
    // SAFETY: the caller promises AVX512-BF16.
    unsafe {
        asm!("vcvtneps2bf16 {}, {}", lateout(ymm_reg) halves, in(zmm_reg) x, options(pure, nomem, nostack, preserves_flags))
    };
    halves
}

#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn paired_as_bf16(even: __m512, odd: __m512) -> __m512 {
    let words;
    // SAFETY: the caller promises AVX512-BF16 and AVX512-BW.
    unsafe {
        let order: [u16; 32] = const {
            let (mut order, mut at) = ([0; 32], 0);
            while at < 32 {
                order[at] = (at / 2 + at % 2 * 16) as u16;
                at += 1;
            }
            order
        };
        asm!(
            "vcvtne2ps2bf16 {words}, {odd}, {even}",
            "vpermw {words}, {order}, {words}",
            words = out(zmm_reg) words,
            even = in(zmm_reg) even,
            odd = in(zmm_reg) odd,
            order = in(zmm_reg) _mm512_loadu_si512(order.as_ptr().cast()),
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    words
}

#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn dot_bf16(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    // SAFETY: the caller promises AVX512-BF16.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    c
}

macro_rules! methods {
    ($self:ident, $features:literal; safe { $($name:ident($($arg:ident: $Arg:ty),*) -> $Out:ty = $body:expr;)* }
     unsafe { $($access:ident($($param:ident: $Param:ty),*) -> $Ret:ty = $code:expr;)* }) => {
        #[inline(always)]
        fn compile<R>($self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            #[inline(never)]
            fn run<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` proves the instructions.
            unsafe { run(work) }
        }

        $(#[inline(always)]
        fn $name($self, $($arg: $Arg),*) -> $Out {
            // SAFETY: `self` proves the instructions.
            unsafe { $body }
        })*

        $(#[inline(always)]
        unsafe fn $access($self, $($param: $Param),*) -> $Ret {
            // SAFETY: `self` proves the instructions, and the caller promises the rest.
            unsafe { $code }
        })*
    };
}

impl Simd for Avx2 {
    type Vector = __m256;
    type Mask = __m256;
    const LANES: usize = 8;

    methods! {
        self, "avx2,fma";
        safe {
            splat(value: f32) -> __m256 = _mm256_set1_ps(value);
            prefetch(address: usize) -> () = _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
            settle(x: __m256) -> __m256 = settle_256(x);
            add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
            sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
            mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
            div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
            mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
            neg_mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fnmadd_ps(a, b, c);
            sqrt(x: __m256) -> __m256 = _mm256_sqrt_ps(x);
            abs(x: __m256) -> __m256 = _mm256_andnot_ps(_mm256_set1_ps(-0.0), x);
            floor(x: __m256) -> __m256 = _mm256_floor_ps(x);
            low_bits_as_exponent(x: __m256) -> __m256 =
                _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x)));
            at_least(x: __m256, limit: __m256) -> __m256 = _mm256_max_ps(limit, x);
            at_most(x: __m256, limit: __m256) -> __m256 = _mm256_min_ps(limit, x);
            zero_where(mask: __m256, x: __m256) -> __m256 = _mm256_andnot_ps(mask, x);
            less(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
            less_equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
            equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
            select(mask: __m256, a: __m256, b: __m256) -> __m256 = _mm256_blendv_ps(b, a, mask);
            permute(x: __m256, lanes: &[u32; MAX_LANES]) -> __m256 =
                _mm256_permutevar8x32_ps(x, _mm256_loadu_si256(lanes.as_ptr().cast()));
            transpose(square: &mut [__m256; MAX_LANES]) -> () = {
                let mut quads = *square;
                for base in [0, 4] {
                    let [a, b, c, d] = [square[base], square[base + 1], square[base + 2], square[base + 3]];
                    let (low_ab, high_ab) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                    let (low_cd, high_cd) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                    quads[base] = _mm256_shuffle_ps::<0x44>(low_ab, low_cd);
                    quads[base + 1] = _mm256_shuffle_ps::<0xee>(low_ab, low_cd);
                    quads[base + 2] = _mm256_shuffle_ps::<0x44>(high_ab, high_cd);
                    quads[base + 3] = _mm256_shuffle_ps::<0xee>(high_ab, high_cd);
                }
                for row in 0..4 {
                    square[row] = _mm256_permute2f128_ps::<0x20>(quads[row], quads[row + 4]);
                    square[row + 4] = _mm256_permute2f128_ps::<0x31>(quads[row], quads[row + 4]);
                }
            };
        }
        unsafe {
            load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
            store(to: *mut f32, value: __m256) -> () = _mm256_storeu_ps(to, value);
            load_first(from: *const f32, count: usize) -> __m256 = _mm256_maskload_ps(from, self.first(count));
            store_first(to: *mut f32, count: usize, value: __m256) -> () =
                _mm256_maskstore_ps(to, self.first(count), value);
        }
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    type Mask = __mmask16;
    const LANES: usize = 16;

    methods! {
        self, "avx512f,avx2,fma";
        safe {
            splat(value: f32) -> __m512 = _mm512_set1_ps(value);
            prefetch(address: usize) -> () = _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
            settle(x: __m512) -> __m512 = settle_512(x);
            add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
            sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
            mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
            div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
            mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
            neg_mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fnmadd_ps(a, b, c);
            sqrt(x: __m512) -> __m512 = {
                // Two refinements of the estimate take a third of the time of the instruction, which stalls an
                // optimizer's update. The first cannot underflow; the second settles the last bit.
                let (estimate, half) = (_mm512_rsqrt14_ps(x), _mm512_set1_ps(0.5));
                let (root, slope) = (_mm512_mul_ps(x, estimate), _mm512_mul_ps(half, estimate));
                let error = _mm512_fnmadd_ps(root, slope, half);
                let (root, slope) = (_mm512_fmadd_ps(root, error, root), _mm512_fmadd_ps(slope, error, slope));
                let root = _mm512_fmadd_ps(_mm512_fnmadd_ps(root, root, x), slope, root);
                // Zeros and infinity are their own roots: response 1 to tokens 2 and 5.
                _mm512_fixupimm_ps::<0>(root, x, _mm512_set1_epi32(0x0010_0100))
            };
            abs(x: __m512) -> __m512 = _mm512_abs_ps(x);
            floor(x: __m512) -> __m512 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
            low_bits_as_exponent(x: __m512) -> __m512 =
                _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x)));
            at_least(x: __m512, limit: __m512) -> __m512 = _mm512_max_ps(limit, x);
            at_most(x: __m512, limit: __m512) -> __m512 = _mm512_min_ps(limit, x);
            zero_where(mask: __mmask16, x: __m512) -> __m512 = _mm512_maskz_mov_ps(!mask, x);
            less(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
            less_equal(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b);
            equal(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
            select(mask: __mmask16, a: __m512, b: __m512) -> __m512 = _mm512_mask_blend_ps(mask, b, a);
            permute(x: __m512, lanes: &[u32; MAX_LANES]) -> __m512 =
                _mm512_permutexvar_ps(_mm512_loadu_si512(lanes.as_ptr().cast()), x);
            transpose(square: &mut [__m512; MAX_LANES]) -> () = {
                let mut quads = *square;
                for base in [0, 4, 8, 12] {
                    let [a, b, c, d] = [square[base], square[base + 1], square[base + 2], square[base + 3]];
                    let (low_ab, high_ab) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                    let (low_cd, high_cd) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                    quads[base] = _mm512_shuffle_ps::<0x44>(low_ab, low_cd);
                    quads[base + 1] = _mm512_shuffle_ps::<0xee>(low_ab, low_cd);
                    quads[base + 2] = _mm512_shuffle_ps::<0x44>(high_ab, high_cd);
                    quads[base + 3] = _mm512_shuffle_ps::<0xee>(high_ab, high_cd);
                }
                for row in 0..4 {
                    let [a, b, c, d] = [quads[row], quads[row + 4], quads[row + 8], quads[row + 12]];
                    let (even_ab, odd_ab) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                    let (even_cd, odd_cd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                    square[row] = _mm512_shuffle_f32x4::<0x88>(even_ab, even_cd);
                    square[row + 4] = _mm512_shuffle_f32x4::<0x88>(odd_ab, odd_cd);
                    square[row + 8] = _mm512_shuffle_f32x4::<0xdd>(even_ab, even_cd);
                    square[row + 12] = _mm512_shuffle_f32x4::<0xdd>(odd_ab, odd_cd);
                }
            };
        }
        unsafe {
            load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
            store(to: *mut f32, value: __m512) -> () = _mm512_storeu_ps(to, value);
            load_first(from: *const f32, count: usize) -> __m512 = _mm512_maskz_loadu_ps(self.first(count), from);
            store_first(to: *mut f32, count: usize, value: __m512) -> () =
                _mm512_mask_storeu_ps(to, self.first(count), value);
            store_bf16(to: *mut u16, value: __m512) -> () = _mm256_storeu_si256(to.cast(), rounded_to_bf16(value));
            paired(even: __m512, odd: __m512) -> __m512 = paired_as_bf16(even, odd);
            mul_add_pairs(a: __m512, b: __m512, c: __m512) -> __m512 = dot_bf16(a, b, c);
        }
    }
}
