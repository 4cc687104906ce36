//! One point of the search, and the options that it stands for.

use poptorch_compiler::{ExecutionMode, LocationField, Options, Recomputation, TensorClass, UpdateSchedule};

/// Each saves more memory than the one before, as a rule, and takes longer.
pub(crate) const RECOMPUTATIONS: [Recomputation; 3] =
    [Recomputation::None, Recomputation::Pipeline, Recomputation::RecomputeAll];
/// Below these, the code for the many steps takes more than they save.
pub(crate) const PROPORTIONS: [f64; 4] = [0.6, 0.3, 0.15, 0.05];
/// In the order in which they leave the chip: what a step moves least goes first.
pub(crate) const CLASSES: [(TensorClass, &str); 4] = [
    (TensorClass::Optimizer, "optimizer state"),
    (TensorClass::Activation, "activations"),
    (TensorClass::Weight, "weights"),
    (TensorClass::Accumulator, "accumulators"),
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Choice {
    /// The first layer of each IPU after the first.
    pub(crate) boundaries: Vec<usize>,
    pub(crate) rows: usize,
    pub(crate) is_pipelined: bool,
    /// Positions in the lists above, with a proportion for each IPU.
    pub(crate) recomputation: usize,
    pub(crate) proportions: Vec<usize>,
    pub(crate) slices: usize,
    pub(crate) is_off_chip: [bool; 4],
    pub(crate) shards_optimizer: bool,
}

/// What the search may vary.
#[derive(Clone, Debug)]
pub(crate) struct Space {
    pub(crate) base: Options,
    pub(crate) trains: bool,
    pub(crate) layers: usize,
    /// The rows of a whole step, and the sizes of micro-batch that make it up.
    pub(crate) batch: usize,
    pub(crate) sizes: Vec<usize>,
    pub(crate) allows_off_chip: bool,
}

impl Space {
    pub(crate) fn is_open(&self, key: &str) -> bool {
        self.base.is_set(key) == Ok(false)
    }

    /// Whether it is the search that says which layer goes where.
    pub(crate) fn places(&self) -> bool {
        self.is_open("placement")
            && self.is_open("virtualGraphMode")
            && self.base.strategy() != Some(ExecutionMode::Phased)
    }

    /// `choice` with whatever is not open, or makes no difference, in its one form. `None` if it cannot run.
    pub(crate) fn settle(&self, mut choice: Choice) -> Option<Choice> {
        let (ipus, micro_batches) = (choice.ipus(), self.batch / choice.rows);
        let wants_pipeline = self.base.strategy().map_or(choice.is_pipelined, |mode| mode == ExecutionMode::Pipelined);
        choice.is_pipelined = wants_pipeline && ipus > 1;
        let stages = if self.trains { 2 * ipus - 1 } else { ipus };
        let has_no_stages = ipus == 1 && RECOMPUTATIONS[choice.recomputation] == Recomputation::Pipeline;
        if !self.trains || !self.is_open("autoRecomputation") || has_no_stages {
            choice.recomputation = 0;
        }
        if !self.is_open("available_memory_proportion") {
            choice.proportions.fill(0);
        }
        if !self.is_open("batchSerializationSettings.factor") || !choice.rows.is_multiple_of(choice.slices) {
            choice.slices = 1;
        }
        let applies =
            [self.trains, self.trains, true, self.trains && micro_batches * self.base.replication_factor() > 1];
        let keys = ["location_optimizer", "location_activation", "location_weight", "location_accumulator"];
        for ((is_off_chip, applies), key) in choice.is_off_chip.iter_mut().zip(applies).zip(keys) {
            *is_off_chip &= self.allows_off_chip && applies && self.is_open(key);
        }
        choice.shards_optimizer &=
            self.trains && self.base.replication_factor() > 1 && self.is_open("location_optimizer");
        let are_in_order = [&[0], &choice.boundaries[..], &[self.layers]].concat().is_sorted_by(|a, b| a < b);
        ((are_in_order || !self.places()) && (!choice.is_pipelined || micro_batches >= stages)).then_some(choice)
    }

    /// The options for `choice`, but for the number of its micro-batches.
    pub(crate) fn options(&self, choice: &Choice) -> Options {
        let mut options = self.base.clone();
        if self.is_open("num_ipus") {
            options = options.with_num_ipus(choice.ipus());
        }
        if self.places() {
            options = options.with_placement((0..self.layers).map(|layer| choice.ipu_of(layer)));
        }
        if choice.ipus() > 1 && self.base.strategy().is_none() {
            let mode = if choice.is_pipelined { ExecutionMode::Pipelined } else { ExecutionMode::Sharded };
            options = options.with_execution_mode(mode);
        }
        if self.trains && choice.ipus() > 1 && self.is_open("accumulateOuterFragmentSettings.schedule") {
            options = options.with_update_schedule(UpdateSchedule::Scheduler);
        }
        if self.trains && self.is_open("autoRecomputation") {
            options = options.with_recomputation(RECOMPUTATIONS[choice.recomputation]);
        }
        for (ipu, &at) in choice.proportions.iter().enumerate().filter(|&(_, &at)| at > 0) {
            options = options.with_memory_proportion(ipu, PROPORTIONS[at]);
        }
        if choice.slices > 1 {
            options = options.with_batch_serialisation(choice.slices);
        }
        if choice.shards_optimizer {
            options =
                options.with_tensor_location(TensorClass::Optimizer, LocationField::ReplicatedTensorSharding(true));
        }
        choice
            .off_chip()
            .fold(options, |options, (class, _)| options.with_tensor_location(class, LocationField::OnChip(false)))
    }

    /// `choice` in words.
    pub(crate) fn describe(&self, choice: &Choice) -> String {
        let (ipus, micro_batches, rows) = (choice.ipus(), self.batch / choice.rows, choice.rows);
        let mut words = vec![match (ipus, choice.is_pipelined) {
            (1, _) => "1 IPU".into(),
            _ if self.base.strategy() == Some(ExecutionMode::Phased) => format!("{ipus} IPUs, phased"),
            (_, true) => format!("{ipus} IPUs, pipelined"),
            _ => format!("{ipus} IPUs, sharded"),
        }];
        if ipus > 1 && self.places() {
            let counts: Vec<_> = choice.runs(self.layers).map(|run| run.len().to_string()).collect();
            words.push(format!("layers {}", counts.join("+")));
        }
        words.push(format!("{micro_batches} x {rows} {}", if rows == 1 { "row" } else { "rows" }));
        words.extend(match RECOMPUTATIONS[choice.recomputation] {
            Recomputation::None => None,
            Recomputation::Pipeline => Some("stages recomputed".into()),
            _ => Some("all recomputed".into()),
        });
        words.extend((choice.slices > 1).then(|| format!("{} slices", choice.slices)));
        if choice.proportions.iter().any(|&at| at > 0) {
            let shown = if choice.proportions.iter().all(|&at| at == choice.proportions[0]) { 1 } else { ipus };
            let values: Vec<_> = choice.proportions[..shown].iter().map(|&at| PROPORTIONS[at].to_string()).collect();
            words.push(format!("memory proportion {}", values.join("/")));
        }
        words.extend(choice.shards_optimizer.then(|| "optimizer state sharded".into()));
        words.extend(choice.off_chip().map(|(_, name)| format!("{name} off chip")));
        words.join(", ")
    }
}

impl Choice {
    pub(crate) fn ipus(&self) -> usize {
        self.boundaries.len() + 1
    }

    /// The layers of each IPU.
    pub(crate) fn runs(&self, layers: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        let ends = self.boundaries.iter().copied().chain([layers]);
        std::iter::once(0).chain(self.boundaries.iter().copied()).zip(ends).map(|(start, end)| start..end)
    }

    fn ipu_of(&self, layer: usize) -> usize {
        self.boundaries.partition_point(|&start| start <= layer)
    }

    fn off_chip(&self) -> impl Iterator<Item = (TensorClass, &'static str)> {
        CLASSES.into_iter().zip(self.is_off_chip).filter_map(|(class, is_off_chip)| is_off_chip.then_some(class))
    }
}
