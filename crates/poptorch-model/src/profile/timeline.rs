//! The time that steps take when some of them overlap.
//!
//! A time is kept as the [`Cost`] of the longest chain of steps that leads to it, so it knows its cycles by kind.

use poptorch_program::VariableId;
use poptorch_program::ipu::{Lane, Step, TileProgram};
use rustc_hash::FxHashMap;

use super::{Cost, PipelineCost, StageCost};

/// One run of a routine.
pub(super) struct Timeline {
    /// When the compute tiles of each IPU are free, and then when its IO tiles are.
    free: Vec<Cost>,
    written: FxHashMap<VariableId, Cost>,
    /// The streams that run beside another micro-batch, and those that also run beside another device iteration.
    overlapped: [Cost; 2],
}

impl Timeline {
    pub(super) fn new(ipus: usize) -> Self {
        Self { free: vec![Cost::default(); 2 * ipus], written: FxHashMap::default(), overlapped: Default::default() }
    }

    /// Adds the next step, whose `cost` includes the steps inside it.
    pub(super) fn add(&mut self, step: &Step, cost: &Cost) {
        let ipus = self.free.len() / 2;
        let lanes = match step.lane {
            Lane::BetweenMicroBatches => return self.overlapped[0].add(cost, 1),
            Lane::BetweenIterations => return self.overlapped[1].add(cost, 1),
            Lane::Compute(ipu) if ipu < ipus => vec![ipu],
            Lane::Io(ipu) if ipu < ipus => vec![ipus + ipu],
            Lane::Both(ipu) if ipu < ipus => vec![ipu, ipus + ipu],
            _ => (0..ipus).collect(),
        };
        let variables: Vec<_> = step.with_inner().into_iter().map(|step| step.action.variables()).collect();
        let operands = variables.iter().flatten().flatten().filter_map(|variable| self.written.get(variable));
        let mut end = latest(lanes.iter().map(|&lane| &self.free[lane]).chain(operands));
        end.add(cost, 1);
        lanes.into_iter().for_each(|lane| self.free[lane] = end);
        self.written.extend(variables.iter().flat_map(|[_, writes]| writes).map(|&variable| (variable, end)));
    }

    fn once(&self) -> Cost {
        latest(&self.free)
    }

    /// So many runs, one after another. A stream takes only the time by which it outlasts the run that it is beside.
    fn repeated(&self, runs: u64) -> Cost {
        let (once, [within, across], mut total) = (self.once(), self.overlapped, Cost::default());
        let stall = |cycles: u64| Cost { host_cycles: cycles.saturating_sub(once.cycles()), ..Cost::default() };
        total.add(&once, runs);
        total.add(&stall(within.cycles().saturating_add(across.cycles())), runs.saturating_sub(1));
        total.add(&within, runs.min(1));
        total.add(&stall(across.cycles()), runs.min(1));
        total
    }
}

/// The time of all the `routines`, each with its number of runs, and that of the pipeline among them.
pub(super) fn total(program: &TileProgram, routines: &[(Timeline, u64)]) -> (Cost, Option<PipelineCost>) {
    let (stages, others) = routines.split_at(program.stages().len());
    let mut total = Cost::default();
    let pipeline = stages.first().map(|&(_, micro_batches)| {
        let times: Vec<_> = stages.iter().map(|(stage, _)| stage.repeated(1)).collect();
        let steps = run_pipeline(program.stages(), &times, micro_batches, &mut total);
        let stages = program.routines().iter().zip(program.stages()).zip(times);
        let stages =
            stages.map(|((routine, &ipu), time)| StageCost { name: routine.name.clone(), ipu, cycles: time.cycles() });
        PipelineCost { micro_batches, steps, cycles: total.cycles(), stages: stages.collect() }
    });
    others.iter().for_each(|(routine, runs)| total.add(&routine.repeated(*runs), 1));
    (total, pipeline)
}

/// Adds the time of each step of a pipeline to `total`, and returns their number.
fn run_pipeline(ipus: &[usize], times: &[Cost], micro_batches: u64, total: &mut Cost) -> u64 {
    let mut step = 0_u64;
    loop {
        let is_busy = |&stage: &usize| step.checked_sub(stage as u64).is_some_and(|own| own < micro_batches);
        let (busy, mut by_ipu): (Vec<_>, FxHashMap<_, Cost>) =
            ((0..times.len()).filter(is_busy).collect(), <_>::default());
        if busy.is_empty() {
            return step;
        }
        busy.iter().for_each(|&stage| by_ipu.entry(ipus[stage]).or_default().add(&times[stage], 1));
        // A full pipeline stays so until the last micro-batch has entered.
        let alike = if busy.len() == times.len() { micro_batches - step } else { 1 };
        total.add(&latest(by_ipu.values()), alike);
        step = step.saturating_add(alike);
    }
}

fn latest<'a>(times: impl IntoIterator<Item = &'a Cost>) -> Cost {
    times.into_iter().max_by_key(|time| time.cycles()).copied().unwrap_or_default()
}
