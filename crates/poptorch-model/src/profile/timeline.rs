//! The time that steps take when some of them overlap.
//!
//! A time is kept as the [`Cost`] of the longest chain of steps that leads to it, so it knows its cycles by kind.

use std::ops::Range;

use poptorch_program::VariableId;
use poptorch_program::ipu::{Lane, Step, TileProgram};
use rustc_hash::FxHashMap;

use super::{Cost, PipelineCost, RoutineCost, Runs, Span, StageCost};

/// One run of a routine.
pub(super) struct Timeline {
    /// When the compute tiles of each IPU are free, and then when its IO tiles are.
    free: Vec<Cost>,
    written: FxHashMap<VariableId, Cost>,
    /// The streams that run beside another micro-batch, and those that also run beside another device iteration.
    overlapped: [Cost; 2],
    moments: Range<usize>,
    spans: Vec<Span>,
}

impl Timeline {
    /// For a routine that begins at `moment`.
    pub(super) fn new(ipus: usize, moment: usize) -> Self {
        let (written, overlapped, spans) = Default::default();
        Self { free: vec![Cost::default(); 2 * ipus], written, overlapped, moments: moment..moment, spans }
    }

    /// Adds the next step, whose `moments` and `cost` include the steps inside it.
    pub(super) fn add(&mut self, step: &Step, moments: Range<usize>, cost: &Cost) {
        let start = self.place(step, cost);
        self.moments.end = moments.end;
        if cost.cycles() > 0 {
            self.spans.push(Span { moment: moments.start, lane: step.lane, start, cost: *cost });
        }
    }

    /// Takes up the tiles of a step, and returns the cycle at which it starts.
    fn place(&mut self, step: &Step, cost: &Cost) -> u64 {
        if step.lane.is_overlapped() {
            let start = self.overlapped[0].cycles().saturating_add(self.overlapped[1].cycles());
            self.overlapped[usize::from(step.lane == Lane::BetweenIterations)].add(cost, 1);
            return start;
        }
        let ipus = self.free.len() / 2;
        let lanes = match step.lane {
            Lane::Compute(ipu) if ipu < ipus => vec![ipu],
            Lane::Io(ipu) if ipu < ipus => vec![ipus + ipu],
            Lane::Both(ipu) if ipu < ipus => vec![ipu, ipus + ipu],
            _ => (0..ipus).collect(),
        };
        let variables: Vec<_> = step.with_inner().into_iter().map(|step| step.action.variables()).collect();
        let operands = variables.iter().flatten().flatten().filter_map(|variable| self.written.get(variable));
        let mut end = latest(lanes.iter().map(|&lane| &self.free[lane]).chain(operands));
        let start = end.cycles();
        end.add(cost, 1);
        lanes.into_iter().for_each(|lane| self.free[lane] = end);
        self.written.extend(variables.iter().flat_map(|[_, writes]| writes).map(|&variable| (variable, end)));
        start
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

    /// When those runs start, if the first does at `start`.
    fn starts(&self, start: u64, runs: u64) -> Vec<Runs> {
        let once = self.repeated(1).cycles();
        let later = self.repeated(2).cycles().saturating_sub(once);
        let first = Runs { first: 0, count: runs.min(1), start, period: once, cycles: once };
        let (count, start) = (runs.saturating_sub(1), start.saturating_add(once));
        let rest = Runs { first: 1, count, start, period: later, cycles: later };
        [first, rest].into_iter().filter(|runs| runs.count > 0).collect()
    }
}

/// The time of all the `timelines`, each with its number of runs; that of the pipeline among them; and when each runs.
pub(super) fn total(
    program: &TileProgram,
    timelines: Vec<(Timeline, u64)>,
) -> (Cost, Option<PipelineCost>, Vec<RoutineCost>) {
    let (stages, others) = timelines.split_at(program.stages().len());
    let (mut total, mut starts) = (Cost::default(), vec![Vec::new(); stages.len()]);
    let pipeline = stages.first().map(|&(_, micro_batches)| {
        let times: Vec<_> = stages.iter().map(|(stage, _)| stage.repeated(1)).collect();
        let steps = run_pipeline(program.stages(), &times, micro_batches, &mut total, &mut starts);
        let stages = program.routines().iter().zip(program.stages()).zip(times);
        let stages =
            stages.map(|((routine, &ipu), time)| StageCost { name: routine.name.clone(), ipu, cycles: time.cycles() });
        PipelineCost { micro_batches, steps, cycles: total.cycles(), stages: stages.collect() }
    });
    for (timeline, runs) in others {
        starts.push(timeline.starts(total.cycles(), *runs));
        total.add(&timeline.repeated(*runs), 1);
    }
    let routines = timelines.into_iter().zip(starts).enumerate().map(|(number, ((timeline, _), runs))| {
        let (name, ipu) = (program.routines()[number].name.clone(), program.stages().get(number).copied());
        RoutineCost { name, ipu, moments: timeline.moments, spans: timeline.spans, runs }
    });
    (total, pipeline, routines.collect())
}

/// Adds the time of each step of a pipeline to `total` and each stage's runs to `starts`, and counts the steps.
fn run_pipeline(ipus: &[usize], times: &[Cost], micro_batches: u64, total: &mut Cost, starts: &mut [Vec<Runs>]) -> u64 {
    let mut step = 0_u64;
    loop {
        let is_busy = |&stage: &usize| step.checked_sub(stage as u64).is_some_and(|own| own < micro_batches);
        let (busy, mut by_ipu): (Vec<_>, FxHashMap<_, Cost>) =
            ((0..times.len()).filter(is_busy).collect(), <_>::default());
        if busy.is_empty() {
            return step;
        }
        let mut waits = Vec::new();
        for &stage in &busy {
            let taken = by_ipu.entry(ipus[stage]).or_default();
            waits.push(taken.cycles());
            taken.add(&times[stage], 1);
        }
        // A full pipeline stays so until the last micro-batch has entered.
        let count = if busy.len() == times.len() { micro_batches - step } else { 1 };
        let slowest = latest(by_ipu.values());
        for (stage, wait) in busy.into_iter().zip(waits) {
            let (first, start) = (step - stage as u64, total.cycles().saturating_add(wait));
            starts[stage].push(Runs { first, count, start, period: slowest.cycles(), cycles: times[stage].cycles() });
        }
        total.add(&slowest, count);
        step = step.saturating_add(count);
    }
}

fn latest<'a>(times: impl IntoIterator<Item = &'a Cost>) -> Cost {
    times.into_iter().max_by_key(|time| time.cycles()).copied().unwrap_or_default()
}
