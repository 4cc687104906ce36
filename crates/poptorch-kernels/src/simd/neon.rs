//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Neon;

macro_rules! methods {
    ($($name:ident($($arg:ident: $Arg:ty),*) -> $Out:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $Arg),*) -> $Out {
            // SAFETY: the architecture has the instructions.
            unsafe { $body }
        }
    )*};
}

type Vector = float32x4_t;

impl Simd for Neon {
    type Vector = Vector;
    type Mask = uint32x4_t;
    const LANES: usize = 4;

    #[inline(never)]
    fn compile<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Vector {
        // SAFETY: promised by the caller.
        unsafe { vld1q_f32(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: Vector) {
        // SAFETY: promised by the caller.
        unsafe { vst1q_f32(to, value) }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize) -> Vector {
        // SAFETY: promised by the caller.
        unsafe {
            let lanes: [f32; 4] = std::array::from_fn(|lane| if lane < count { *from.add(lane) } else { 0.0 });
            vld1q_f32(lanes.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, value: Vector) {
        let mut lanes = [0.0; 4];
        // SAFETY: promised by the caller.
        unsafe {
            vst1q_f32(lanes.as_mut_ptr(), value);
            (0..4).filter(|&lane| lane < count).for_each(|lane| *to.add(lane) = lanes[lane]);
        }
    }

    methods! {
        splat(value: f32) -> Vector = vdupq_n_f32(value);
        prefetch(address: usize) -> () = asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        settle(x: Vector) -> Vector = {
            let mut x = x;
            asm!("/* {:v} */", inout(vreg) x, options(nostack, preserves_flags));
            x
        };
        add(a: Vector, b: Vector) -> Vector = vaddq_f32(a, b);
        sub(a: Vector, b: Vector) -> Vector = vsubq_f32(a, b);
        mul(a: Vector, b: Vector) -> Vector = vmulq_f32(a, b);
        div(a: Vector, b: Vector) -> Vector = vdivq_f32(a, b);
        mul_add(a: Vector, b: Vector, c: Vector) -> Vector = vfmaq_f32(c, a, b);
        neg_mul_add(a: Vector, b: Vector, c: Vector) -> Vector = vfmsq_f32(c, a, b);
        sqrt(x: Vector) -> Vector = vsqrtq_f32(x);
        abs(x: Vector) -> Vector = vabsq_f32(x);
        floor(x: Vector) -> Vector = vrndmq_f32(x);
        low_bits_as_exponent(x: Vector) -> Vector = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x)));
        // The instructions for maxima order the two zeros, which the other sets do not.
        at_least(x: Vector, limit: Vector) -> Vector = vbslq_f32(vcgtq_f32(limit, x), limit, x);
        at_most(x: Vector, limit: Vector) -> Vector = vbslq_f32(vcltq_f32(limit, x), limit, x);
        less(a: Vector, b: Vector) -> uint32x4_t = vcltq_f32(a, b);
        less_equal(a: Vector, b: Vector) -> uint32x4_t = vcleq_f32(a, b);
        equal(a: Vector, b: Vector) -> uint32x4_t = vceqq_f32(a, b);
        select(mask: uint32x4_t, a: Vector, b: Vector) -> Vector = vbslq_f32(mask, a, b);
        zero_where(mask: uint32x4_t, x: Vector) -> Vector = vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x), mask));
        permute(x: Vector, lanes: &[u32; MAX_LANES]) -> Vector = {
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vld1q_u32(lanes.as_ptr()), 0x0404_0404);
            vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(x), vreinterpretq_u8_u32(bytes)))
        };
        transpose(square: &mut [Vector; MAX_LANES]) -> () = {
            let (low_ac, high_ac) = (vzip1q_f32(square[0], square[2]), vzip2q_f32(square[0], square[2]));
            let (low_bd, high_bd) = (vzip1q_f32(square[1], square[3]), vzip2q_f32(square[1], square[3]));
            (square[0], square[1]) = (vzip1q_f32(low_ac, low_bd), vzip2q_f32(low_ac, low_bd));
            (square[2], square[3]) = (vzip1q_f32(high_ac, high_bd), vzip2q_f32(high_ac, high_bd));
        };
    }
}
