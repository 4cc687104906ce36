//! The search on the CPU, where memory is one number.

use std::fmt;

use poptorch_compiler::{DeviceKind, Error, Mode, Options, Recomputation, StepIo, Tensor};

use crate::fit::Steps;
use crate::{Fit, FitError, Step};

/// One way to run a step on the CPU. It prints as what was chosen.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The options that give it, on micro-batches of its `rows`.
    pub options: Options,
    /// The rows of a micro-batch.
    pub rows: usize,
    /// What a step needs, weights and optimizer state included.
    pub peak_bytes: u64,
    /// What it needs under the options as they were given.
    pub plain_bytes: u64,
    /// Whether it keeps to the budget. If not, no plan does, and this one needs the least.
    pub fits: bool,
    micro_batches: usize,
}

/// Recomputation goes first, as it changes no result; then come ever smaller micro-batches, each without it first.
pub(crate) fn search(Fit { mut steps, options, validates, .. }: Fit, bytes: u64) -> Result<MemoryPlan, FitError> {
    if let Some(kind) = options.device().filter(|&kind| kind != DeviceKind::Cpu) {
        return Err(FitError::BudgetOnTiles { device: kind.name() });
    }
    // Validation would otherwise keep a packed copy of the weights.
    let may_pack = options.is_set("max_packed_megabytes") == Ok(true);
    let options = if may_pack { options } else { options.with_max_packed_megabytes(0) };
    let (given, batch) = (steps.first.rows(), steps.batch(&options));
    let may_recompute = steps.first.trains() && options.recomputation().is_none();
    let recomputations = [None, Some(Recomputation::RecomputeAll)].into_iter().take(1 + usize::from(may_recompute));
    let mut least: Option<MemoryPlan> = None;
    let (sizes, mut checked) = (steps.sizes(&options), None);
    for &rows in sizes.iter().rev().filter(|&&rows| rows <= given) {
        if rows < given && !checked.get_or_insert_with(|| steps.checked(sizes.clone())).contains(&rows) {
            break;
        }
        let Some(step) = steps.of(rows) else { continue };
        for recomputation in recomputations.clone() {
            let options = recomputation.into_iter().fold(options.clone(), Options::with_recomputation);
            let options = steps.cut(options, rows);
            let peak_bytes = match peak_bytes(&step, &options) {
                Err(_) if least.is_some() => continue,
                peak => peak?.saturating_add(
                    validates.then(|| validation_bytes(&mut steps, &options, rows)).flatten().unwrap_or(0),
                ),
            };
            let plain_bytes = least.as_ref().map_or(peak_bytes, |least| least.plain_bytes);
            let plan = MemoryPlan {
                options,
                rows,
                peak_bytes,
                plain_bytes,
                fits: peak_bytes <= bytes,
                micro_batches: batch / rows,
            };
            if plan.fits {
                return steps.warn_of_norms(rows).map(|()| plan);
            }
            least = least.filter(|least| least.peak_bytes <= peak_bytes).or(Some(plan));
        }
    }
    Ok(least.expect("the step as it was given has been tried"))
}

/// At most what validation adds to training on batches of so many `rows`: its outputs, and an arena if it needs more.
fn validation_bytes(steps: &mut Steps, options: &Options, rows: usize) -> Option<u64> {
    let mut peak = |rows: usize| peak_bytes(&steps.of(rows)?.in_mode(Mode::Evaluation), options).ok();
    // Memory grows evenly with the rows, so two sizes tell the state's part from the rest.
    let [fewer, more] = if rows > 2 { [2, rows] } else { [2, 3] };
    Some(peak(more)?.checked_sub(peak(fewer)?)? / (more - fewer) as u64 * rows as u64)
}

fn peak_bytes(step: &Step, options: &Options) -> Result<u64, Error> {
    let (mut session, types) = step.open(options)?;
    // Zeros take no memory until they are read.
    let inputs =
        types.into_iter().map(|(name, ty)| Ok((name, Tensor::zeros(ty)?))).collect::<Result<Vec<_>, Error>>()?;
    let io: StepIo = inputs.iter().map(|(name, value)| (*name, value)).collect();
    Ok(session.prepare(step.mode, &io)?.peak_bytes as u64)
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recomputes = self.options.recomputation().is_some_and(|mode| mode != Recomputation::None);
        let (rows, noun) = (self.rows, if self.rows == 1 { "row" } else { "rows" });
        write!(
            f,
            "{} x {rows} {noun}, {} recomputation",
            self.micro_batches,
            if recomputes { "with" } else { "without" }
        )
    }
}
