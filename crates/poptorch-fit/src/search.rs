//! The search on IPUs: for ever more of them, a walk from plan to neighbouring plan, the most promising first.

use std::collections::HashMap;
use std::time::Instant;

use poptorch_compiler::{DeviceKind, Options};

use crate::boundaries::{self, Load};
use crate::choice::{Choice, Space};
use crate::fit::Watcher;
use crate::moves::{Move, neighbours};
use crate::trials::{Trial, Trials};
use crate::{Fit, FitError, Found, Progress};

const MOST_IPUS: usize = 64;
/// The plans that are weighed at once. It is fixed, so that the number of threads changes no result.
const WIDTH: usize = 4;
/// The plans for one number of IPUs, times the steps of a plan's program; and the fewest and most of those plans.
const EFFORT: usize = 240_000;
const PLANS: std::ops::RangeInclusive<usize> = 32..=400;
const FAR_TOO_LARGE: f64 = 4.0;
/// A move has paid if it leaves less than this of what it was to lower.
const PAYING: f64 = 0.998;
/// The rounds of improvement that are made even when time is up.
const LEAST_ROUNDS: usize = 2;
/// If the IPUs are this full on average under lean settings, no other boundaries will make room.
const HOPELESS: f64 = 1.15;
/// A plan that overfills a tile by a tenth is taken to be as promising as one that fits and takes 1.5 times as long.
const OVERFLOW_PENALTY: f64 = 5.0;

pub(crate) fn search(Fit { mut steps, options, time_limit, mut watcher, .. }: Fit) -> Result<Found, FitError> {
    let (deadline, base) = (Instant::now().checked_add(time_limit), with_tiles(options)?);
    let (session, inputs) =
        steps.first.open(&base.clone().with_connection_type(poptorch_compiler::ConnectionType::OnDemand))?;
    let (layers, given_ipus) = (session.layers(steps.first.mode, &inputs)?, session.options().num_ipus());
    let (trains, batch, sizes) = (steps.first.trains(), steps.batch(&base), steps.sizes(&base));
    drop(session);
    let sizes = steps.checked(sizes);
    let space = Space { base, trains, layers: layers.len(), batch, sizes, allows_off_chip: false };
    let counts =
        match space.is_open("num_ipus") && space.is_open("placement") && space.base.virtual_graph_mode().is_none() {
            true => 1..=layers.len().min(MOST_IPUS / space.base.replication_factor()).max(1),
            false if space.places() => given_ipus.min(layers.len())..=given_ipus.min(layers.len()),
            false => given_ipus..=given_ipus,
        };
    let loads = boundaries::estimated(&layers);
    let mut search =
        Search { space, loads, trials: Trials::new(steps), misses: HashMap::new(), deadline, watcher: &mut *watcher };
    let mut ipus = search.fewest(counts.clone())?;
    if ipus.is_none() {
        search.space.allows_off_chip = true;
        ipus = search.fewest(counts)?;
    }
    ipus.map_or(Ok(()), |ipus| search.improve(ipus))?;
    let Search { trials: Trials { steps, all, best, refusal, .. }, space, .. } = search;
    let Some((best, profile)) = best else { return Err(refusal.map_or(FitError::Stopped, FitError::Compiler)) };
    steps.warn_of_norms(all[best].choice.rows)?;
    let is_even = |trial: &Trial| {
        space.places() && trial.choice.boundaries == boundaries::even(space.layers, trial.choice.ipus())
    };
    Ok(Found::new(all.into_iter().map(|trial| (is_even(&trial), trial.plan)).collect(), best, profile))
}

fn with_tiles(options: Options) -> Result<Options, FitError> {
    match options.device() {
        Some(DeviceKind::Cpu) => Err(FitError::NoTiles),
        None if options.is_set("connection_type") == Ok(false)
            && options.ipu_id().is_none()
            && options.use_model().is_none() =>
        {
            Ok(options.with_device(DeviceKind::IpuModel))
        }
        _ => Ok(options),
    }
}

struct Search<'a, 'w> {
    space: Space,
    loads: Vec<Load>,
    trials: Trials<'a>,
    /// How often in a row each kind of move has brought nothing.
    misses: HashMap<Move, usize>,
    deadline: Option<Instant>,
    watcher: &'w mut Watcher<'a>,
}

impl Search<'_, '_> {
    /// The least of `counts` on which some plan is found to fit.
    fn fewest(&mut self, counts: std::ops::RangeInclusive<usize>) -> Result<Option<usize>, FitError> {
        let (mut ipus, mut closest, mut stalls) = (*counts.start(), f64::INFINITY, 0);
        loop {
            self.find_room(ipus)?;
            let Some(best) = self.trials.best_on(ipus) else { return Ok(None) };
            if best.plan.fits() {
                return Ok(Some(ipus));
            }
            let (fullness, is_stuck) = (best.plan.fullness(), self.is_stuck(best));
            stalls = if fullness < 0.98 * closest { 0 } else { stalls + 1 };
            if ipus == *counts.end() || is_stuck || stalls == 3 {
                return Ok(None);
            }
            closest = closest.min(fullness);
            // Past a few IPUs, one more makes too little difference to try each count.
            let next = (ipus + ipus.div_ceil(8)).max(best.figures.least_ipus.ceil() as usize);
            ipus = next.min(*counts.end());
        }
    }

    /// Whether a layer that has an IPU to itself is too much for it, so that more IPUs cannot help.
    fn is_stuck(&self, Trial { choice, figures, .. }: &Trial) -> bool {
        choice
            .runs(self.space.layers)
            .zip(&figures.ipu_fullness)
            .any(|(run, &fullness)| run.len() == 1 && fullness > 1.1)
    }

    /// Walks until a plan on so many IPUs fits, or none seems likely to.
    fn find_room(&mut self, ipus: usize) -> Result<(), FitError> {
        let start = self.trials.all.len();
        self.misses.remove(&Move::Rebalance);
        let lean = Choice {
            recomputation: 1,
            proportions: vec![2; ipus],
            ..self.plain(ipus, boundaries::for_memory(&self.loads, &vec![0.0; ipus]))
        };
        let lean = Choice { is_off_chip: [self.space.allows_off_chip; 4], shards_optimizer: true, ..lean };
        let is_pipelined = self.space.settle(Choice { rows: self.space.sizes[0], ..lean.clone() }).is_some();
        // The model may refuse the smallest micro-batches, as a batch norm does a single row.
        for rows in self.space.sizes.clone() {
            let sharded = Choice { rows, is_pipelined: false, ..lean.clone() };
            let other = if ipus > 1 {
                Choice { is_pipelined, ..sharded.clone() }
            } else {
                Choice { rows: self.space.batch, ..sharded.clone() }
            };
            self.weigh(ipus, [sharded, other].into_iter().filter(|it| self.space.sizes.contains(&it.rows)).collect())?;
            if self.trials.on(ipus).any(|trial| trial.choice.rows == rows) {
                break;
            }
        }
        // A pipeline is so much faster that the walk prefers one that needs little more.
        let room = |trial: &Trial| trial.plan.fullness() * if trial.choice.is_pipelined { 0.98 } else { 1.0 };
        let mut earlier = [f64::INFINITY; 2];
        while let Some(best) = self.trials.best_on(ipus).filter(|best| !best.plan.fits()) {
            // With little effort to spare, it goes on only while the gains of two rounds would close the gap in two more.
            let (fullness, tried, plans) = (best.plan.fullness(), self.trials.all.len() - start, self.plans(ipus));
            let mean = best.figures.ipu_fullness.iter().sum::<f64>() / ipus as f64;
            let is_hopeless = best.figures.least_ipus > ipus as f64
                || (tried >= plans / 32 && mean > HOPELESS)
                || (tried >= plans / 8 && fullness - (earlier[0] - fullness) > 1.0);
            if is_hopeless || tried >= plans / 2 || !self.advance(ipus, room)? {
                break;
            }
            earlier = [earlier[1], fullness];
        }
        Ok(())
    }

    /// Walks on from the plans that fit on so many IPUs, and from the quick ones that nearly do.
    fn improve(&mut self, ipus: usize) -> Result<(), FitError> {
        let end = self.trials.all.len() + self.plans(ipus);
        let promise =
            |trial: &Trial| trial.plan.seconds() * (1.0 + OVERFLOW_PENALTY * (trial.plan.fullness() - 1.0).max(0.0));
        self.misses.clear();
        for round in 0.. {
            // It gives up after many plans that brought nothing.
            let since_best = self.trials.all.len() - self.trials.best.as_ref().map_or(0, |(at, _)| *at);
            let is_worth_it = self.trials.all.len() < end && since_best < self.plans(ipus) / 2;
            self.trials.deadline = self.deadline.filter(|_| round >= LEAST_ROUNDS);
            if (round >= LEAST_ROUNDS && !is_worth_it) || self.trials.is_late() || !self.advance(ipus, promise)? {
                break;
            }
        }
        let is_late = self.trials.is_late();
        self.trials.deadline = None;
        self.weigh_even_splits(ipus, is_late)
    }

    /// What a user would try first, with the best plan's micro-batch: the usual settings, and with time to spare, its.
    fn weigh_even_splits(&mut self, ipus: usize, is_late: bool) -> Result<(), FitError> {
        let Some(best) = self.trials.best_on(ipus).map(|best| best.choice.clone()) else { return Ok(()) };
        let boundaries =
            if self.space.places() { boundaries::even(self.space.layers, ipus) } else { best.boundaries.clone() };
        let usual = Choice { rows: best.rows, ..self.plain(ipus, boundaries.clone()) };
        let splits = [Choice { recomputation: 1, ..usual.clone() }, usual, Choice { boundaries, ..best }];
        self.weigh(ipus, splits[..if is_late { 2 } else { 3 }].to_vec())
    }

    /// Weighs some new neighbours of the plans that `rank` puts first. False if there are none left.
    fn advance(&mut self, ipus: usize, rank: impl Fn(&Trial) -> f64) -> Result<bool, FitError> {
        let mut ranked: Vec<_> = self.trials.on(ipus).collect();
        ranked.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        let mut next: Vec<(Move, f64, Choice)> = Vec::new();
        for trial in ranked {
            let mut moves = neighbours(&self.space, &self.loads, trial);
            moves.sort_by_key(|(kind, _)| self.misses.get(kind).copied().unwrap_or(0));
            for (kind, choice) in moves {
                if next.len() < WIDTH && self.is_worth_weighing(&choice) && next.iter().all(|it| it.2 != choice) {
                    next.push((kind, rank(trial), choice));
                }
            }
            if next.len() == WIDTH {
                break;
            }
        }
        self.weigh(ipus, next.iter().map(|it| it.2.clone()).collect())?;
        let has_paid = |kind: Move| {
            let mut made = next.iter().filter(|it| it.0 == kind);
            made.any(|(_, before, choice)| {
                self.trials.on(ipus).any(|it| it.choice == *choice && rank(it) < PAYING * before)
            })
        };
        for (kind, has_paid) in next.iter().map(|it| (it.0, has_paid(it.0))).collect::<HashMap<_, _>>() {
            let misses = self.misses.entry(kind).or_default();
            *misses = if has_paid { 0 } else { *misses + 1 };
        }
        Ok(!next.is_empty())
    }

    /// Whether it is new, and no like plan has shown its micro-batch to be far too large.
    fn is_worth_weighing(&self, choice: &Choice) -> bool {
        let fullness = |trial: &Trial| trial.plan.fullness();
        let least = |rows: Option<usize>| {
            let like = self.trials.on(choice.ipus()).filter(|it| rows.is_none_or(|rows| it.choice.rows == rows));
            like.map(fullness).reduce(f64::min).unwrap_or(0.0).max(1.0)
        };
        self.trials.is_new(choice) && least(Some(choice.rows)) < FAR_TOO_LARGE * least(None)
    }

    fn weigh(&mut self, ipus: usize, choices: Vec<Choice>) -> Result<(), FitError> {
        self.trials.weigh(&self.space, choices);
        match self.trials.best_on(ipus).map(|best| &best.plan) {
            Some(best) if (self.watcher)(Progress { tried: self.trials.all.len(), best }).is_break() => {
                Err(FitError::Stopped)
            }
            _ => Ok(()),
        }
    }

    fn plain(&self, ipus: usize, boundaries: Vec<usize>) -> Choice {
        let boundaries = if self.space.places() { boundaries } else { vec![0; ipus - 1] };
        let (rows, is_off_chip) = (self.space.batch, [false; 4]);
        Choice {
            boundaries,
            rows,
            is_pipelined: true,
            recomputation: 0,
            proportions: vec![0; ipus],
            slices: 1,
            is_off_chip,
            shards_optimizer: false,
        }
    }

    fn plans(&self, ipus: usize) -> usize {
        let size = self.trials.on(ipus).next().map_or(1, |first| first.figures.size.max(1));
        (EFFORT / size).clamp(*PLANS.start(), *PLANS.end())
    }
}
