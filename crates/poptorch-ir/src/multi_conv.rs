//! Several independent convolutions, added in one call.

use poptorch_tensor::DType;

use crate::error::invalid;
use crate::{Builder, Conv, GraphError, OpError, TensorId};

/// The attribute under which each part's op keeps its hints.
const ATTRIBUTE: &str = "multi_conv";

impl Builder {
    /// The result of each of `parts`, of which there must be at least one.
    ///
    /// Each part is an ordinary [`conv`](Self::conv), with its gradient. The hints are about planning on an IPU: they
    /// are checked, and kept in the op's attribute `multi_conv`, but a CPU needs none of them.
    pub fn multi_conv(&mut self, parts: &[ConvPart], hints: MultiConv) -> Result<Vec<TensorId>, GraphError> {
        let filters: Vec<_> = parts.iter().map(|part| part.filters).collect();
        self.check_own(&filters)?;
        hints.check(parts).map_err(|problem| self.blame(ATTRIBUTE, &filters, problem))?;
        let outer = self.origin.clone();
        let plan = if hints.plan == ConvPlan::Serial { "serial" } else { "parallel" };
        let outputs = (parts.iter().enumerate())
            .map(|(number, part)| {
                let pairs = [
                    ("part", format!("{} of {}", number + 1, parts.len())),
                    ("plan", plan.into()),
                    ("reserved_tiles", hints.reserved_tiles.to_string()),
                    ("cycle_back_off", hints.cycle_back_off.to_string()),
                    ("memory_proportion", part.memory_proportion.to_string()),
                    ("partials", part.partials.to_string()),
                    ("dithering", part.dithers.to_string()),
                ];
                pairs.iter().for_each(|(key, value)| self.set_attribute(ATTRIBUTE, key, value));
                self.conv(part.x, part.filters, part.bias, part.conv.clone())
            })
            .collect();
        self.origin = outer;
        outputs
    }
}

/// One convolution of a [`Builder::multi_conv`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct ConvPart {
    x: TensorId,
    filters: TensorId,
    bias: Option<TensorId>,
    conv: Conv,
    memory_proportion: f64,
    partials: DType,
    dithers: bool,
}

impl ConvPart {
    /// The operands and settings are those of [`Builder::conv`].
    pub fn new(x: TensorId, filters: TensorId, bias: Option<TensorId>, conv: Conv) -> Self {
        Self { x, filters, bias, conv, memory_proportion: 0.6, partials: DType::F32, dithers: false }
    }

    /// The share of a tile's memory, from 0 to 1, that its temporary values may take. By default 0.6.
    pub fn memory_proportion(self, memory_proportion: f64) -> Self {
        Self { memory_proportion, ..self }
    }

    /// The type of its partial sums if its operands are 16-bit floats. Only `f32`, the default, is available yet.
    pub fn partials(self, partials: DType) -> Self {
        Self { partials, ..self }
    }

    /// Lets it start on another tile than the first, which evens out the tiles' memory.
    pub fn dithering(self) -> Self {
        Self { dithers: true, ..self }
    }
}

/// Whether the parts of a [`Builder::multi_conv`] share the tiles or take turns on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConvPlan {
    /// Side by side.
    Parallel,
    /// One after another.
    Serial,
}

/// The hints for all parts of a [`Builder::multi_conv`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct MultiConv {
    plan: ConvPlan,
    reserved_tiles: usize,
    cycle_back_off: f64,
}

impl Default for MultiConv {
    fn default() -> Self {
        Self { plan: ConvPlan::Parallel, reserved_tiles: 50, cycle_back_off: 0.1 }
    }
}

impl MultiConv {
    /// By default parallel.
    pub fn plan(self, plan: ConvPlan) -> Self {
        Self { plan, ..self }
    }

    /// The tiles that are set aside for each part. By default 50.
    pub fn reserved_tiles(self, reserved_tiles: usize) -> Self {
        Self { reserved_tiles, ..self }
    }

    /// The share of its speed, from 0 to 1, that a part may give up to leave tiles for the others. By default 0.1.
    pub fn cycle_back_off(self, cycle_back_off: f64) -> Self {
        Self { cycle_back_off, ..self }
    }

    fn check(&self, parts: &[ConvPart]) -> Result<(), OpError> {
        if parts.is_empty() {
            return Err(invalid("parts", "there are none; give at least one convolution"));
        }
        if !(0.0..=1.0).contains(&self.cycle_back_off) {
            return Err(invalid("cycle_back_off", format!("{} must be from 0 to 1", self.cycle_back_off)));
        }
        for (number, ConvPart { memory_proportion: share, partials, .. }) in (1..).zip(parts) {
            if !(0.0..=1.0).contains(share) {
                return Err(invalid("memory_proportion", format!("{share} in part {number} must be from 0 to 1")));
            }
            if *partials != DType::F32 {
                return Err(invalid("partials", format!("{partials} in part {number} is not available; use f32")));
            }
        }
        Ok(())
    }
}
