//! The plans that have been weighed.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use poptorch_compiler::{Error, Options, Profile};
use poptorch_model::MemoryKind;

use crate::choice::{Choice, Space};
use crate::fit::Steps;
use crate::{Plan, Step};

/// What the search keeps of a profile.
#[derive(Clone, Debug)]
pub(crate) struct Figures {
    /// The fullest tile of each IPU, as a share of its room.
    pub(crate) ipu_fullness: Vec<f64>,
    /// What each IPU spends on a micro-batch, in a pipeline.
    pub(crate) ipu_cycles: Vec<u64>,
    /// The IPUs that its state and the code for its steps would fill by themselves, however they were spread.
    pub(crate) least_ipus: f64,
    /// The steps of its program, with which the time to compile it grows.
    pub(crate) size: usize,
}

pub(crate) struct Trial {
    pub(crate) choice: Choice,
    pub(crate) plan: Plan,
    pub(crate) figures: Figures,
}

pub(crate) struct Trials<'a> {
    pub(crate) steps: Steps<'a>,
    pub(crate) all: Vec<Trial>,
    seen: HashSet<Choice>,
    /// After this, no more plans are begun.
    pub(crate) deadline: Option<Instant>,
    /// The first reason why a choice could not be compiled.
    pub(crate) refusal: Option<Error>,
    /// The position of the best plan so far, whose profile alone is kept.
    pub(crate) best: Option<(usize, Profile)>,
}

impl<'a> Trials<'a> {
    pub(crate) fn new(steps: Steps<'a>) -> Self {
        Self { steps, all: Vec::new(), seen: HashSet::new(), deadline: None, refusal: None, best: None }
    }

    pub(crate) fn is_new(&self, choice: &Choice) -> bool {
        !self.seen.contains(choice)
    }

    pub(crate) fn on(&self, ipus: usize) -> impl Iterator<Item = &Trial> {
        self.all.iter().filter(move |trial| trial.choice.ipus() == ipus)
    }

    pub(crate) fn best_on(&self, ipus: usize) -> Option<&Trial> {
        self.on(ipus).reduce(|best, trial| if trial.plan.beats(&best.plan) { trial } else { best })
    }

    pub(crate) fn is_late(&self) -> bool {
        has_passed(self.deadline)
    }

    /// Weighs those of `choices` that are new, side by side.
    pub(crate) fn weigh(&mut self, space: &Space, choices: impl IntoIterator<Item = Choice>) {
        let mut jobs = Vec::new();
        for choice in choices.into_iter().filter_map(|choice| space.settle(choice)) {
            if let Some(step) = self.seen.insert(choice.clone()).then(|| self.steps.of(choice.rows)).flatten() {
                jobs.push((self.steps.cut(space.options(&choice), choice.rows), step, choice, OnceLock::new()));
            }
        }
        let threads =
            space.base.threads().unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZeroUsize::get));
        let (next, deadline) = (AtomicUsize::new(0), self.deadline);
        // What a trial warns of is no news of the plan that is chosen.
        let work = || {
            let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::default());
            while let Some((options, step, _, outcome)) =
                jobs.get(next.fetch_add(1, Relaxed)).filter(|_| !has_passed(deadline))
            {
                outcome.get_or_init(|| profile(step, options));
            }
        };
        thread::scope(|scope| {
            (1..threads.min(jobs.len())).for_each(|_| _ = scope.spawn(work));
            work();
        });
        for (options, step, choice, outcome) in jobs {
            match outcome.into_inner() {
                Some(Ok(profile)) => self.record(space, choice, options, &step, profile),
                Some(Err(error)) => _ = self.refusal.get_or_insert(error),
                None => _ = self.seen.remove(&choice),
            }
        }
    }

    fn record(&mut self, space: &Space, choice: Choice, options: Options, step: &Step, profile: Profile) {
        // The profile of inference is that of one micro-batch, unless it is pipelined.
        let runs = if step.trains() || profile.pipeline().is_some() { 1 } else { options.device_iterations() };
        let plan = Plan::new(options, choice.rows, space.describe(&choice), &profile, runs as u64);
        tracing::debug!("{plan}");
        let figures = Figures::of(&profile);
        if self.best.as_ref().is_none_or(|(best, _)| plan.beats(&self.all[*best].plan)) {
            self.best = Some((self.all.len(), profile));
        }
        self.all.push(Trial { choice, plan, figures });
    }
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

fn profile(step: &Step, options: &Options) -> Result<Profile, Error> {
    // Nothing runs, so it needs neither workers nor a device that others may want.
    let options = options.clone().with_threads(1).with_connection_type(poptorch_compiler::ConnectionType::OnDemand);
    let (session, inputs) = step.open(&options)?;
    session.ipu_profile(step.mode, &inputs)
}

impl Figures {
    fn of(profile: &Profile) -> Self {
        let (target, memory) = (profile.target(), profile.memory());
        let fullness = |tiles: &[u64]| tiles.iter().copied().max().unwrap_or(0) as f64 / target.bytes_per_tile as f64;
        let stages = profile.pipeline().map_or(&[][..], |pipeline| &pipeline.stages);
        let on_ipu = |ipu| stages.iter().filter(|stage| stage.ipu == ipu).map(|stage| stage.cycles).sum();
        let lasting = [MemoryKind::Weights, MemoryKind::OptimizerState].map(|kind| memory[kind] as f64);
        Self {
            ipu_fullness: profile.tile_bytes().chunks(target.tiles_per_ipu).map(fullness).collect(),
            ipu_cycles: (0..target.ipus).filter(|_| !stages.is_empty()).map(on_ipu).collect(),
            least_ipus: lasting.iter().sum::<f64>() / (target.tiles_per_ipu as f64 * target.bytes_per_tile as f64),
            size: profile.moments().len(),
        }
    }
}
