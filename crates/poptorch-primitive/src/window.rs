use std::ops::Range;

use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use crate::error::{check_rank, invalid};
use crate::region::Index;
use crate::{PrimitiveError, Region};

/// How a filter or a pool slides along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Window {
    /// The number of taps.
    pub size: usize,
    /// The distance from one window to the next.
    pub stride: usize,
    /// The distance from one tap to the next.
    pub dilation: usize,
    /// The positions added before and after the input.
    pub padding: (usize, usize),
}

/// What becomes of a last window that overhangs the padded input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rounding {
    /// It is dropped.
    #[default]
    Floor,
    /// It is kept, unless it starts in the padding after the input.
    Ceil,
}

impl Window {
    /// A window with every setting given.
    pub fn new(size: usize, stride: usize, dilation: usize, padding: (usize, usize)) -> Self {
        Self { size, stride, dilation, padding }
    }

    /// The distance from the first tap to one past the last.
    #[inline]
    pub fn span(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// Where `tap` of window `output` falls in the input; outside it, on padding.
    #[inline]
    pub fn position(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding.0 as isize
    }

    /// The part of an input of `size` that the windows `outputs` cover.
    pub fn inputs_of(&self, outputs: &Range<usize>, size: usize) -> Range<usize> {
        if outputs.is_empty() {
            return 0..0;
        }
        let clamp = |position: isize| position.clamp(0, size as isize) as usize;
        clamp(self.position(outputs.start, 0))..clamp(self.position(outputs.end - 1, self.size - 1) + 1)
    }

    /// Those of `count` windows that cover any of `inputs`.
    pub fn outputs_of(&self, inputs: &Range<usize>, count: usize) -> Range<usize> {
        if inputs.is_empty() {
            return 0..0;
        }
        let end = ((inputs.end - 1 + self.padding.0) / self.stride + 1).min(count);
        (inputs.start + self.padding.0 + 1).saturating_sub(self.span()).div_ceil(self.stride).min(end)..end
    }

    fn count(&self, input: usize, rounding: Rounding) -> Result<usize, PrimitiveError> {
        // Far above any real setting, and low enough that no position overflows.
        const LIMIT: usize = 1 << 30;
        let Self { size, stride, dilation, padding: (before, after) } = *self;
        if [size, stride, dilation].iter().any(|value| !(1..LIMIT).contains(value)) || before.max(after) >= LIMIT {
            return Err(invalid("window", format!("{self:?} needs a size, stride and dilation from 1 to {LIMIT}")));
        }
        let overhang = if rounding == Rounding::Ceil { stride - 1 } else { 0 };
        let Some(room) = (input + before + after + overhang).checked_sub(self.span()) else {
            let (span, padded) = (self.span(), input + before + after);
            let problem = format!("it spans {span} positions but the padded input has {padded}; use a larger input");
            return Err(invalid("window", problem));
        };
        let last = room / stride;
        Ok(if rounding == Rounding::Ceil && last * stride >= input + before { last } else { last + 1 })
    }
}

/// The shape `[batch, channels, windows…]` that `windows` make of `input`.
pub(crate) fn slide(windows: &[Window], input: &[usize], rounding: Rounding) -> Result<Shape, PrimitiveError> {
    check_rank("the input, as [batch, channels, positions…],", input, windows.len() + 2)?;
    let counts = windows.iter().zip(&input[2..]).map(|(window, &size)| window.count(size, rounding));
    [Ok(input[0]), Ok(input[1])].into_iter().chain(counts).collect()
}

/// Every combination of taps.
pub(crate) fn taps(windows: &[Window]) -> Region {
    windows.iter().map(|window| 0..window.size).collect()
}

/// The index in `input` that `tap` of the window at `output` reads, unless it is padding. The first two axes are kept.
pub(crate) fn tapped(windows: &[Window], input: &[usize], output: &[usize], tap: &[usize]) -> Option<Index> {
    let mut index = Index::from_slice(output);
    for (axis, (window, &tap)) in (2..).zip(windows.iter().zip(tap)) {
        index[axis] = usize::try_from(window.position(output[axis], tap)).ok().filter(|&at| at < input[axis])?;
    }
    Some(index)
}

/// The part of `input` under the windows of `outputs`. The first two axes are kept.
pub(crate) fn covered(windows: &[Window], input: &[usize], outputs: &Region) -> Region {
    let mut region = outputs.clone();
    (2..).zip(windows).for_each(|(axis, window)| region[axis] = window.inputs_of(&outputs[axis], input[axis]));
    region
}

/// The part of `output` whose windows cover any of `inputs`. The first two axes are kept.
pub(crate) fn covering(windows: &[Window], output: &[usize], inputs: &Region) -> Region {
    let mut region = inputs.clone();
    (2..).zip(windows).for_each(|(axis, window)| region[axis] = window.outputs_of(&inputs[axis], output[axis]));
    region
}
