//! Sliding windows along one axis.
//!
//! The axis is cut into rows of `step` elements. Window `w` is then the rows from `w` on, so all windows together are a
//! few shifted slices, however many windows there are.

use poptorch_primitive::{Assemble, Span, View};
use poptorch_tensor::Shape;
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, one};
use crate::emit::{Emitted, Emitter, axis_of, exactly};
use crate::error::invalid;
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// The windows of `size` elements, `step` apart, along `axis`, as `torch.Tensor.unfold` gives them: `axis` counts
    /// the windows, and a new last axis runs through each.
    pub fn unfold(&mut self, x: TensorId, axis: i64, size: usize, step: usize) -> Result<TensorId, GraphError> {
        let unfold = Unfold { axis, size, step };
        self.check_own(&[x])?;
        unfold.check().map_err(|problem| self.blame("unfold", &[x], problem))?;
        self.apply(unfold, &[x])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Unfold {
    axis: i64,
    size: usize,
    step: usize,
}

impl Unfold {
    fn check(&self) -> Result<(), OpError> {
        let zero = [("size", self.size), ("step", self.step)].into_iter().find(|&(_, value)| value == 0);
        zero.map_or(Ok(()), |(attribute, _)| Err(invalid(attribute, "it is 0, and must be at least 1")))
    }

    fn windows(&self, shape: Shape) -> Result<Windows, OpError> {
        self.check()?;
        let (axis, size) = (axis_of(self.axis, shape.rank())?, self.size);
        let Some(slack) = shape[axis].checked_sub(size) else {
            return Err(invalid("size", format!("{size} is more than the {} elements of axis {axis}", shape[axis])));
        };
        let count = slack / self.step + 1;
        let step = if count == 1 { size } else { self.step };
        Ok(Windows { shape, axis, size, step, count, rows: count - 1 + size.div_ceil(step) })
    }
}

struct Windows {
    shape: Shape,
    axis: usize,
    size: usize,
    step: usize,
    count: usize,
    rows: usize,
}

impl Windows {
    /// The operand's shape with two axes in the place of one.
    fn split(&self, outer: usize, inner: usize) -> Shape {
        [&self.shape[..self.axis], &[outer, inner], &self.shape[self.axis + 1..]].concat().into()
    }

    /// For each row of a window, where that row of all windows lies among the rows, and where among the windows.
    fn parts(&self) -> impl Iterator<Item = (Vec<Span>, Vec<Span>)> + '_ {
        (0..self.size.div_ceil(self.step)).map(|row| {
            let whole = Span::whole(&self.split(self.count, self.step.min(self.size - row * self.step)));
            let (mut in_rows, mut in_windows) = (whole.clone(), whole);
            in_rows[self.axis].start = row;
            in_windows[self.axis + 1].start = row * self.step;
            (in_rows, in_windows)
        })
    }

    /// `x`, cropped or padded with zeros at the end of the axis.
    fn resized(&self, cx: &mut Emitter, x: TensorId, length: usize) -> Emitted {
        let (old, new) = (cx.shape(x), self.shape.with(self.axis, length));
        if length <= old[self.axis] {
            return cx.single(View::Slice(Span::whole(&new)), &[x]);
        }
        cx.single(Assemble::new(new, vec![Span::whole(&old)]), &[x])
    }
}

impl Rules for Unfold {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x] = exactly(inputs)?;
        let windows = self.windows(cx.shape(x))?;
        let rows = windows.resized(cx, x, windows.rows * windows.step)?;
        let rows = cx.reshape(rows, &windows.split(windows.rows, windows.step))?;
        let (mut parts, mut places) = (Vec::new(), Vec::new());
        for (in_rows, in_windows) in windows.parts() {
            parts.push(cx.single(View::Slice(in_rows), &[rows])?);
            places.push(in_windows);
        }
        let joined = cx.single(Assemble::new(windows.split(windows.count, windows.size), places), &parts)?;
        let inner = windows.axis + 1;
        one(cx.transpose(joined, (0..=windows.shape.rank()).filter(|&axis| axis != inner).chain([inner]).collect()))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let windows = self.windows(cx.shape(at.x()))?;
        let (inner, last) = (windows.axis + 1, windows.shape.rank());
        let dy = cx.transpose(at.dy, (0..inner).chain([last]).chain(inner..last).collect())?;
        let mut total = None;
        for (in_rows, in_windows) in windows.parts() {
            let part = cx.single(View::Slice(in_windows), &[dy])?;
            let part = cx.single(Assemble::new(windows.split(windows.rows, windows.step), vec![in_rows]), &[part])?;
            total = Some(total.map_or(Ok(part), |total| cx.map([total, part], |[total, part]| total + part))?);
        }
        let Some(total) = total else { return Ok(None) };
        let flat = cx.reshape(total, &windows.shape.with(windows.axis, windows.rows * windows.step))?;
        windows.resized(cx, flat, windows.shape[windows.axis]).map(Some)
    }
}
