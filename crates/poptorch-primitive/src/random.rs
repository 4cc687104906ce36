//! Random numbers that are a function of a seed, a step, an op and a position, and of nothing else.

use poptorch_tensor::{DType, Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_same_type, check_shape, exactly};
use crate::{Elements, Fault, PrimitiveError, Region, Runs};

/// Fills an `f32` tensor with random numbers. Its one input, a `u64[2]`, holds the seed and the step's number.
///
/// A piece of a larger tensor draws the numbers that it has there: its input goes on with the [`Runs`] of each cut.
///
/// The generator is Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). It has no state of
/// its own, so an element's value does not depend on how the work is cut or the tensor is laid out.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Random {
    /// The output's shape.
    pub shape: Shape,
    /// What the numbers follow.
    pub distribution: Distribution,
    /// Primitives with different keys draw independent numbers.
    pub key: u64,
}

/// What the numbers of a [`Random`] follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Distribution {
    /// The multiples of 2⁻²⁴ from 0 up to, but without, 1.
    Uniform,
    /// Mean 0 and variance 1.
    Normal,
}

/// The numbers that one [`Random`] draws in one step, in groups of four.
#[derive(Clone, Copy, Debug)]
pub struct Draws {
    key: [u32; 2],
    upper_counter: [u32; 2],
}

impl Random {
    /// A tensor of `shape` whose elements follow `distribution`.
    pub fn new(shape: impl Into<Shape>, distribution: Distribution, key: u64) -> Self {
        Self { shape: shape.into(), distribution, key }
    }

    /// Its numbers in one step.
    pub fn draws(&self, seed: u64, step: u64) -> Draws {
        // Seed, step, key and position are more bits than Philox takes, so one call keys the others.
        let ([a, b], [c, d]) = (halves(step), halves(self.key));
        let [a, b, c, d] = philox([a, b, c, d], halves(seed));
        Draws { key: [a, b], upper_counter: [c, d] }
    }
}

impl Draws {
    /// The elements from `4 * group` on, in row-major order, under [`Distribution::Uniform`].
    #[inline(always)]
    pub fn uniform(&self, group: u64) -> [f32; 4] {
        let ([low, high], [c, d]) = (halves(group), self.upper_counter);
        let [a, b, c, d] = philox([low, high, c, d], self.key);
        [fraction(a), fraction(b), fraction(c), fraction(d)]
    }

    /// The same under [`Distribution::Normal`], by the method of Box and Muller.
    #[inline]
    pub fn normal(&self, group: u64) -> [f32; 4] {
        let pair = |radius: f32, angle: f32| {
            let radius = (-2.0 * libm::logf(1.0 - radius)).sqrt();
            let (sine, cosine) = libm::sincosf(std::f32::consts::TAU * angle);
            (radius * cosine, radius * sine)
        };
        let [a, b, c, d] = self.uniform(group);
        let ((a, b), (c, d)) = (pair(a, b), pair(c, d));
        [a, b, c, d]
    }
}

impl Rules for Random {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [state] = exactly(inputs)?;
        check_same_type(state.dtype, DType::U64)?;
        let cuts = state.shape.elements().saturating_sub(2) / 3;
        check_shape("the seed and the step", &state.shape, &[2 + 3 * cuts])?;
        Ok(vec![TensorType::new(DType::F32, &self.shape)])
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        if operand == 0 { Region::whole(&operands[0].shape) } else { block.clone() }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let words: Vec<_> = (0..operands[0].shape[0]).map(|at| data.read(0, &[at]).to_i128() as u64).collect();
        let draws = self.draws(words[0], words[1]);
        let cuts = || words[2..].rchunks(3).map(|cut| Runs::new(cut[0], cut[1], cut[2]));
        block.for_each(|index| {
            let position = index.iter().zip(self.shape.iter()).fold(0, |outer, (at, size)| outer * size + at);
            let (position, _) = Runs::locate(cuts(), position as u64);
            let group = match self.distribution {
                Distribution::Uniform => draws.uniform(position / 4),
                Distribution::Normal => draws.normal(position / 4),
            };
            data.write(1, index, f64::from(group[position as usize % 4]).into());
        });
        Ok(())
    }
}

#[inline(always)]
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let [low_0, high_0] = halves(u64::from(counter[0]) * 0xd251_1f53);
        let [low_2, high_2] = halves(u64::from(counter[2]) * 0xcd9e_8d57);
        counter = [high_2 ^ counter[1] ^ key[0], low_2, high_0 ^ counter[3] ^ key[1], low_0];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    counter
}

#[inline(always)]
fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

#[inline(always)]
fn fraction(bits: u32) -> f32 {
    (bits >> 8) as f32 / 16_777_216.0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known-answer vectors that are published with the generator.
    #[test]
    fn philox_gives_the_known_answers() {
        for (counter, key, expected) in [
            ([0; 4], [0; 2], [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]),
            ([u32::MAX; 4], [u32::MAX; 2], [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]),
            (
                [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344],
                [0xa409_3822, 0x299f_31d0],
                [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1],
            ),
        ] {
            assert_eq!(philox(counter, key), expected);
        }
    }
}
