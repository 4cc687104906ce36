//! Which old elements each new one of a resized axis is made from.

use std::convert::identity;

use super::{Alignment, Interpolation, Nearest, Resize};

/// An axis that is resized.
pub(super) struct Line {
    pub(super) axis: usize,
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) scale: f64,
    pub(super) bounds: (f64, f64),
}

/// A row for each tap, with an entry for each new element.
pub(super) struct Taps {
    pub(super) positions: Vec<i64>,
    pub(super) weights: Vec<f64>,
}

/// Which side of a boundary a position falls on is decided in `f32`, as it is where models are trained and tested. A
/// scale such as 0.6 is stored in that type, and in a wider one would miss the whole numbers that it is meant to hit.
fn single(value: f64) -> f64 {
    f64::from(value as f32)
}

impl Line {
    pub(super) fn nearest(&self, alignment: &Alignment, nearest: Nearest) -> Vec<i64> {
        let pick = |at| {
            let source = self.source(alignment, at, single);
            self.held(match nearest {
                Nearest::Floor => source.floor(),
                Nearest::Ceil => source.ceil(),
                Nearest::HalfDown => (source - 0.5).ceil(),
                Nearest::HalfUp => (source + 0.5).floor(),
                Nearest::HalfEven => source.round_ties_even(),
            })
        };
        (0..self.to).map(pick).collect()
    }

    /// Whether each new element lies within the old ones.
    pub(super) fn inside(&self, alignment: &Alignment) -> Vec<bool> {
        (0..self.to).map(|at| (0.0..=self.last()).contains(&self.source(alignment, at, single))).collect()
    }

    /// How much the kernel is stretched, as its inverse, and how far it then reaches.
    fn reach(&self, resize: &Resize) -> (f64, f64) {
        let squeeze = if resize.antialias { self.scale.min(1.0) } else { 1.0 };
        (squeeze, if resize.interpolation == Interpolation::Linear { 1.0 } else { 2.0 } / squeeze)
    }

    /// The old elements that make a new one.
    pub(super) fn tap_count(&self, resize: &Resize) -> usize {
        match resize.interpolation {
            Interpolation::Nearest(_) => 1,
            _ => (2.0 * self.reach(resize).1).ceil() as usize,
        }
    }

    pub(super) fn taps(&self, resize: &Resize) -> Taps {
        let ((squeeze, radius), count) = (self.reach(resize), self.tap_count(resize));
        let mut taps = Taps { positions: vec![0; count * self.to], weights: vec![0.0; count * self.to] };
        for at in 0..self.to {
            let source = self.source(&resize.alignment, at, identity);
            let position = |tap: usize| (source - radius).floor() + 1.0 + tap as f64;
            let weight = |tap| match position(tap) {
                position if resize.exclude_outside && !(0.0..=self.last()).contains(&position) => 0.0,
                position => kernel(resize.interpolation, (position - source).abs() * squeeze),
            };
            let sum: f64 = (0..count).map(weight).sum();
            for tap in 0..count {
                taps.positions[tap * self.to + at] = self.held(position(tap));
                taps.weights[tap * self.to + at] = if sum == 0.0 { 0.0 } else { weight(tap) / sum };
            }
        }
        taps
    }

    /// Where new element `at` lies among the old, with each step of the arithmetic rounded by `round`.
    fn source(&self, alignment: &Alignment, at: usize, round: fn(f64) -> f64) -> f64 {
        let (at, scale, steps) = (at as f64, round(self.scale), self.to as f64 - 1.0);
        let (centre, (start, end)) = (round((at + 0.5) / scale), self.bounds);
        round(match alignment {
            Alignment::HalfPixelOrFirst | Alignment::Corners if self.to == 1 => 0.0,
            Alignment::HalfPixel | Alignment::HalfPixelOrFirst => centre - 0.5,
            // Measured from the middle, which is often a tie, and so has to come out exactly.
            Alignment::HalfPixelCentred => self.last() / 2.0 + (at - steps / 2.0) / self.scale,
            Alignment::HalfPixelUnshifted => centre,
            Alignment::Origin => at / scale,
            Alignment::Corners => at * self.last() / steps,
            Alignment::Crop { .. } if self.to == 1 => 0.5 * round(start + end) * self.last(),
            Alignment::Crop { .. } => {
                round(start * self.last()) + round(round(round(at * round(end - start)) * self.last()) / steps)
            }
        })
    }

    fn last(&self) -> f64 {
        self.from as f64 - 1.0
    }

    fn held(&self, position: f64) -> i64 {
        position.clamp(0.0, self.last()) as i64
    }
}

fn kernel(interpolation: Interpolation, distance: f64) -> f64 {
    match interpolation {
        Interpolation::Cubic(a) if distance <= 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        Interpolation::Cubic(a) if distance < 2.0 => a * (distance - 1.0) * (distance - 2.0).powi(2),
        _ => (1.0 - distance).max(0.0),
    }
}
