//! Between `f32` and the two 16-bit floats, rounding to nearest even.
//!
//! Each function is free of branches, so that a loop over it is vectorised, and never meets a subnormal `f32`, which
//! a step counts as zero.

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0xff << 23;
const FRACTION: u32 = (1 << 23) - 1;
/// The difference between the biases of `f32` and `f16`, in the exponent's place.
const REBIAS: u32 = (127 - 15) << 23;
const F16_LEAST_NORMAL: f32 = 1.0 / 16_384.0;
const F16_GREATEST: f32 = 65_504.0;

/// The greatest power of two not above `|x|`.
#[inline(always)]
pub(crate) fn binade(x: f32) -> f32 {
    // A subnormal's highest bit is found by way of the whole number that its bits make.
    let highest_bit = (exponent_of((x.to_bits() & FRACTION) as i32 as f32) + 8_388_608.0).to_bits() & FRACTION;
    if x.to_bits() & EXPONENT == 0 { f32::from_bits(highest_bit) } else { exponent_of(x) }
}

#[inline(always)]
fn exponent_of(x: f32) -> f32 {
    f32::from_bits(x.to_bits() & EXPONENT)
}

#[inline(always)]
pub(crate) fn from_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    let subnormal = (magnitude as i32 as f32 * (F16_LEAST_NORMAL / 1024.0)).to_bits();
    f32::from_bits(sign | if magnitude < 0x0400 { subnormal } else { normal })
}

/// The nearest value that an `f16` holds.
#[inline(always)]
pub(crate) fn round_to_f16(x: f32) -> f32 {
    // Adding a number 2¹³ times as large pushes the 13 spare bits out, and rounds as it does.
    let large = exponent_of(x).clamp(F16_LEAST_NORMAL, 32_768.0) * 8192.0;
    let rounded = (x.abs() + large) - large;
    (if rounded > F16_GREATEST { f32::INFINITY } else { rounded }).copysign(x)
}

#[inline(always)]
pub(crate) fn to_f16(x: f32) -> u16 {
    let rounded = round_to_f16(x.abs());
    let subnormal = (rounded + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal = (rounded.to_bits().wrapping_sub(REBIAS) >> 13).min(0x7c00);
    let number = if rounded < F16_LEAST_NORMAL { subnormal } else { normal };
    ((x.to_bits() & SIGN) >> 16 | if x.is_nan() { 0x7e00 } else { number }) as u16
}

#[inline(always)]
pub(crate) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The nearest value that a `bf16` holds.
#[inline(always)]
pub(crate) fn round_to_bf16(x: f32) -> f32 {
    let bits = x.to_bits();
    let carried = if x.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    f32::from_bits(carried & 0xffff_0000)
}

#[inline(always)]
pub(crate) fn to_bf16(x: f32) -> u16 {
    (round_to_bf16(x).to_bits() >> 16) as u16
}

/// As the processors' instructions round, for which a subnormal is zero.
#[inline(always)]
pub(crate) fn to_normal_bf16(x: f32) -> u16 {
    to_bf16(if x.to_bits() & EXPONENT == 0 { f32::from_bits(x.to_bits() & SIGN) } else { x })
}

#[cfg(test)]
mod tests {
    use poptorch_tensor::{bf16, f16};

    use super::*;

    fn agree(found: f32, expected: f32) -> bool {
        found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan())
    }

    #[test]
    fn every_value_widens_exactly() {
        for bits in 0..=u16::MAX {
            assert!(agree(from_f16(bits), f16::from_bits(bits).to_f32()), "f16 {bits:#x}");
            assert!(agree(from_bf16(bits), bf16::from_bits(bits).to_f32()), "bf16 {bits:#x}");
        }
    }

    /// Every value of either type, every tie between two, and the neighbours of those.
    #[test]
    fn narrowing_rounds_to_nearest_even() {
        for bits in (0..1_u32 << 20).flat_map(|upper| [0, 1, 0xfff].map(|lower| upper << 12 | lower)) {
            let x = f32::from_bits(bits);
            let (half, brain) = (f16::from_f32(x).to_f32(), bf16::from_f32(x).to_f32());
            assert!(agree(round_to_f16(x), half) && agree(from_f16(to_f16(x)), half), "{x:e} as f16");
            assert!(agree(round_to_bf16(x), brain) && agree(from_bf16(to_bf16(x)), brain), "{x:e} as bf16");
        }
    }
}
