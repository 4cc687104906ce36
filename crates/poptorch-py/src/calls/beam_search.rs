//! The likeliest label sequences under CTC, by a beam search over their prefixes.

use std::collections::BTreeMap;

use poptorch_ir::{Attributes, CallError, CustomOp, OpVersion};
use poptorch_tensor::{DType, TensorType, TensorView, TensorViewMut};

use super::DOMAIN;

/// From log-probabilities `[T, N, C]` and lengths `[N]` to the paths' log-probabilities, lengths and labels.
pub(super) struct BeamSearch;

impl CustomOp for BeamSearch {
    fn version(&self) -> OpVersion {
        OpVersion::new(DOMAIN, "ctc_beam_search", 1)
    }

    fn output_count(&self, _: &Attributes) -> usize {
        3
    }

    fn infer(&self, inputs: &[TensorType], attributes: &Attributes) -> Result<Vec<TensorType>, CallError> {
        let misfit = "it takes f32 log-probabilities [T, N, C] and i64 lengths [N]";
        let [scores, lengths] = inputs else { return Err(misfit.into()) };
        let [steps, batch, classes] = scores.shape[..] else { return Err(misfit.into()) };
        if scores.dtype != DType::F32 || *lengths != TensorType::new(DType::I64, [batch]) {
            return Err(misfit.into());
        }
        let Settings { blank, width, top } = Settings::of(attributes)?;
        if blank >= classes || !(1..=width).contains(&top) {
            return Err(format!("`blank` must be below {classes}, and `top_paths` from 1 to `beam_width`").into());
        }
        let paths = TensorType::new(DType::I32, [batch, top, steps]);
        Ok(vec![TensorType::new(DType::F32, [batch, top]), TensorType::new(DType::I32, [batch, top]), paths])
    }

    fn run(
        &self,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
        settings: &Attributes,
    ) -> Result<(), CallError> {
        let (settings, scores) = (Settings::of(settings)?, inputs[0].values::<f32>()?);
        let [steps, batch, classes] = *inputs[0].shape() else { return Err("its operand has changed".into()) };
        outputs[0].values_mut::<f32>()?.fill(f32::NEG_INFINITY);
        for (sample, &length) in inputs[1].values::<i64>()?.iter().enumerate() {
            let fitting = usize::try_from(length).ok().filter(|&length| length <= steps);
            let length = fitting.ok_or_else(|| format!("a length of {length} is not from 0 to {steps}"))?;
            let frames = (0..length).map(|step| &scores[(step * batch + sample) * classes..][..classes]);
            for (rank, (labels, ends)) in settings.search(frames).into_iter().take(settings.top).enumerate() {
                let at = sample * settings.top + rank;
                outputs[0].values_mut::<f32>()?[at] = ends.total() as f32;
                outputs[1].values_mut::<i32>()?[at] = labels.len() as i32;
                outputs[2].values_mut::<i32>()?[at * steps..][..labels.len()].copy_from_slice(&labels);
            }
        }
        Ok(())
    }
}

struct Settings {
    blank: usize,
    width: usize,
    top: usize,
}

/// The log-probability of a prefix, by how its alignments end.
#[derive(Clone, Copy)]
struct Ends {
    in_blank: f64,
    in_label: f64,
}

impl Ends {
    const NEVER: Self = Self { in_blank: f64::NEG_INFINITY, in_label: f64::NEG_INFINITY };

    fn total(self) -> f64 {
        log_add(self.in_blank, self.in_label)
    }
}

impl Settings {
    fn of(attributes: &Attributes) -> Result<Self, CallError> {
        let size = |name: &str| -> Result<usize, CallError> {
            usize::try_from(attributes.int(name)?).map_err(|_| format!("`{name}` must not be negative").into())
        };
        Ok(Self { blank: size("blank")?, width: size("beam_width")?, top: size("top_paths")? })
    }

    /// The beam after the last frame, likeliest first.
    fn search<'a>(&self, frames: impl Iterator<Item = &'a [f32]>) -> Vec<(Vec<i32>, Ends)> {
        let mut beam = vec![(Vec::new(), Ends { in_blank: 0.0, ..Ends::NEVER })];
        for frame in frames {
            let mut next = BTreeMap::<Vec<i32>, Ends>::new();
            for (prefix, ends) in &beam {
                let same = next.entry(prefix.clone()).or_insert(Ends::NEVER);
                same.in_blank = ends.total() + f64::from(frame[self.blank]);
                if let Some(&last) = prefix.last() {
                    same.in_label = log_add(same.in_label, ends.in_label + f64::from(frame[last as usize]));
                }
                for (label, &score) in (0..).zip(frame).filter(|&(label, _)| label as usize != self.blank) {
                    // A label is repeated only across a blank.
                    let before = if prefix.last() == Some(&label) { ends.in_blank } else { ends.total() };
                    let longer = next.entry([&prefix[..], &[label]].concat()).or_insert(Ends::NEVER);
                    longer.in_label = log_add(longer.in_label, before + f64::from(score));
                }
            }
            beam = next.into_iter().filter(|(_, ends)| ends.total() != f64::NEG_INFINITY).collect();
            beam.sort_by(|(_, a), (_, b)| b.total().total_cmp(&a.total()));
            beam.truncate(self.width);
        }
        beam
    }
}

fn log_add(a: f64, b: f64) -> f64 {
    let (high, low) = if a > b { (a, b) } else { (b, a) };
    if low == f64::NEG_INFINITY { high } else { high + (low - high).exp().ln_1p() }
}
