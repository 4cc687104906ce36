//! Non-maximum suppression.

use std::cmp::Ordering;

use poptorch_primitive::CallError;
use poptorch_tensor::{DType, TensorType, TensorView, TensorViewMut};
use serde::{Deserialize, Serialize};

use super::{MISFIT, Routine, check_float, dims};
use crate::compose::{Composed, Composite};
use crate::emit::{Emitter, check_shape, exactly};
use crate::ops::{Backward, Expansion, Gradient, Rules};
use crate::{Builder, Composer, GraphError, Op, TensorId};

impl Builder {
    /// Goes through `boxes`, `[batch, boxes, 4]`, by falling `scores`, `[batch, classes, boxes]`, and keeps each that
    /// overlaps no kept box of its class too much. Returns a row `[sample, class, box]` of `i64` for each.
    ///
    /// The `limits` are single numbers: the most boxes to keep of each class, the greatest intersection over union
    /// that two of them may have, and the score that they must exceed.
    pub fn non_max_suppression(
        &mut self,
        boxes: TensorId,
        scores: TensorId,
        limits: [TensorId; 3],
        format: BoxFormat,
    ) -> Result<TensorId, GraphError> {
        self.apply(NonMaxSuppression { format }, &[&[boxes, scores], &limits[..]].concat())
    }
}

/// What the four numbers of a box are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BoxFormat {
    /// Two opposite corners.
    Corners,
    /// The centre, then the sizes.
    CentreAndSize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NonMaxSuppression {
    format: BoxFormat,
}

impl Composite for NonMaxSuppression {
    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed {
        let outputs = g.apply_many(Op(Suppress { format: self.format }.into()), inputs)?;
        Ok(vec![g.slice(outputs[0], [0], outputs[1], [0], [])?])
    }
}

/// Gives the rows of the kept boxes, padded with zeros to the most that there could be, and their count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Suppress {
    format: BoxFormat,
}

impl Rules for Suppress {
    fn output_count(&self) -> usize {
        2
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let mut operands: [TensorId; 5] = exactly(inputs)?;
        let [boxes, scores, most, ..] = operands;
        let [batch, classes, count] = dims(cx, "the scores, as [batch, classes, boxes],", scores)?;
        check_shape("the boxes", &cx.shape(boxes), &[batch, count, 4])?;
        check_float(cx, "a score", scores)?;
        let fixed = cx.value(most).and_then(|most| most.scalars().next());
        let most = fixed.map_or(count, |most| most.to_i128().clamp(0, count as i128) as usize);
        for (at, operand) in operands.iter_mut().enumerate() {
            *operand = cx.cast(*operand, if at == 2 { DType::I64 } else { DType::F32 })?;
            if at >= 2 {
                check_shape("each limit, flattened,", &[cx.shape(*operand).elements()], &[1])?;
            }
        }
        let outputs = [TensorType::new(DType::I64, [batch * classes * most, 3]), TensorType::new(DType::I64, [1])];
        Routine::Suppress(self.format).call(cx, "non_max_suppression", &operands, &outputs)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

/// The least and greatest coordinate along each axis.
type Extent = [(f32, f32); 2];

impl BoxFormat {
    pub(super) fn run(
        self,
        [boxes, scores, most, overlap, least]: [TensorView; 5],
        rows: &mut TensorViewMut,
        total: &mut TensorViewMut,
    ) -> Result<(), CallError> {
        let (&[batch, classes, count], &[most], &[overlap], &[least], [total]) = (
            scores.shape(),
            most.values::<i64>()?,
            overlap.values::<f32>()?,
            least.values::<f32>()?,
            total.values_mut()?,
        ) else {
            return Err(MISFIT.into());
        };
        if boxes.shape() != [batch, count, 4] {
            return Err(MISFIT.into());
        }
        if !(0.0..=1.0).contains(&overlap) {
            return Err(format!("the limit on intersection over union is {overlap}; give one from 0 to 1").into());
        }
        let (boxes, rows) = (boxes.values::<f32>()?.as_chunks().0, rows.values_mut::<i64>()?.as_chunks_mut().0);
        rows.fill([0; 3]);
        let (mut free, mut candidates, mut kept) = (rows.iter_mut(), Vec::new(), Vec::new());
        *total = 0_i64;
        for (list, scores) in scores.values::<f32>()?.chunks(count.max(1)).enumerate() {
            let (sample, class) = (list / classes, list % classes);
            candidates.clear();
            candidates.extend((0..count).filter(|&at| scores[at] > least));
            candidates.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap_or(Ordering::Equal));
            kept.clear();
            for &candidate in &candidates {
                if kept.len() as i64 >= most {
                    break;
                }
                let extent = self.extent(boxes[sample * count + candidate]);
                if !kept.iter().any(|&other| overlaps(extent, other, overlap)) {
                    kept.push(extent);
                    *free.next().ok_or(MISFIT)? = [sample, class, candidate].map(|number| number as i64);
                    *total += 1;
                }
            }
        }
        Ok(())
    }

    fn extent(self, [a, b, c, d]: [f32; 4]) -> Extent {
        [(a, c), (b, d)].map(|(first, second)| match self {
            Self::Corners => (first.min(second), first.max(second)),
            Self::CentreAndSize => (first - second / 2.0, first + second / 2.0),
        })
    }
}

fn overlaps(a: Extent, b: Extent, limit: f32) -> bool {
    let [height, width] = [0, 1].map(|axis| a[axis].1.min(b[axis].1) - a[axis].0.max(b[axis].0));
    let area = |[rows, columns]: Extent| (rows.1 - rows.0) * (columns.1 - columns.0);
    height > 0.0 && width > 0.0 && height * width / (area(a) + area(b) - height * width) > limit
}
