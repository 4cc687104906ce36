use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use poptorch_compiler::{Options, Reduction};

use crate::{FitError, Found, MemoryPlan, Plan, Step};

type Maker<'a> = dyn FnMut(usize) -> Result<Step, Box<dyn std::error::Error + Send + Sync>> + 'a;
pub(crate) type Watcher<'a> = dyn FnMut(Progress) -> ControlFlow<()> + 'a;

/// A search, and what it starts from.
///
/// The rows of a whole step stay as they are: those of the step's micro-batch, times `gradient_accumulation` in
/// training or `device_iterations` in inference. Every other option that is set stays too, and is not searched.
///
/// The micro-batch stays if, on made-up data, cutting it changes the loss or an output.
#[must_use]
pub struct Fit<'a> {
    pub(crate) steps: Steps<'a>,
    pub(crate) options: Options,
    pub(crate) validates: bool,
    pub(crate) time_limit: Duration,
    pub(crate) watcher: Box<Watcher<'a>>,
}

/// How far a search has got.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The plans that have been weighed.
    pub tried: usize,
    /// The fastest on the present number of IPUs that fits, or else the closest to fitting.
    pub best: &'a Plan,
}

impl<'a> Fit<'a> {
    /// A search for the best way to run `step`. Other micro-batches are tried if its model takes them.
    pub fn new(step: Step) -> Self {
        let steps = Steps { first: Arc::new(step), others: HashMap::new(), maker: None, stand_in: None };
        let watcher = Box::new(|_: Progress| ControlFlow::Continue(()));
        Self { steps, options: Options::default(), validates: false, time_limit: Duration::from_secs(40), watcher }
    }

    /// The options to start from. With `num_ipus`, that many IPUs are used.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Has `make` give the step for a micro-batch of so many rows, for a model that is built for one size. A size for
    /// which it fails is not tried.
    pub fn other_sizes(
        mut self,
        make: impl FnMut(usize) -> Result<Step, Box<dyn std::error::Error + Send + Sync>> + 'a,
    ) -> Self {
        self.steps.maker = Some(Box::new(make));
        self
    }

    /// Has `make` give the steps on which cutting is checked, for a model whose dropouts and batch norms act as in
    /// training even when it is evaluated.
    pub fn checked_on(
        mut self,
        make: impl FnMut(usize) -> Result<Step, Box<dyn std::error::Error + Send + Sync>> + 'a,
    ) -> Self {
        self.steps.stand_in = Some(Box::new(make));
        self
    }

    /// Has a budget count too the evaluation of batches like the step's own.
    pub fn with_validation(self) -> Self {
        Self { validates: true, ..self }
    }

    /// The time after which a plan that fits is improved no further; 40 seconds by default. A search that ends sooner
    /// finds the same plan on any machine.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Tells `watcher` of the progress on IPUs. If it breaks, the search ends with [`FitError::Stopped`].
    pub fn watched_by(self, watcher: impl FnMut(Progress) -> ControlFlow<()> + 'a) -> Self {
        Self { watcher: Box::new(watcher), ..self }
    }

    /// Finds the fewest IPUs that hold the model on chip, and the fastest plan on those. Tensors go off chip only if
    /// nothing else fits. The device is `ipu-model` unless the options name another that has tiles.
    pub fn on_ipus(self) -> Result<Found, FitError> {
        crate::search::search(self)
    }

    /// Finds the cheapest way for the CPU to run a step in so many `bytes`, weights and optimizer state included.
    pub fn within(self, bytes: u64) -> Result<MemoryPlan, FitError> {
        crate::budget::search(self, bytes)
    }
}

impl fmt::Debug for Fit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fit")
            .field("options", &self.options)
            .field("time_limit", &self.time_limit)
            .finish_non_exhaustive()
    }
}

/// The model for each size of micro-batch.
pub(crate) struct Steps<'a> {
    pub(crate) first: Arc<Step>,
    others: HashMap<usize, Option<Arc<Step>>>,
    maker: Option<Box<Maker<'a>>>,
    stand_in: Option<Box<Maker<'a>>>,
}

impl Steps<'_> {
    /// `None` if the model cannot take so many rows.
    pub(crate) fn of(&mut self, rows: usize) -> Option<Arc<Step>> {
        if rows == self.first.rows() {
            return Some(Arc::clone(&self.first));
        }
        let make = || match &mut self.maker {
            Some(make) => make(rows).inspect_err(|why| tracing::debug!("no micro-batch of {rows}: {why}")).ok(),
            None => self.first.with_rows(rows),
        };
        self.others.entry(rows).or_insert_with(|| { make }().map(Arc::new)).clone()
    }

    /// The rows of one replica in a weight update, or in a step of inference.
    pub(crate) fn batch(&self, options: &Options) -> usize {
        let count = if self.first.trains() { options.gradient_accumulation() } else { options.device_iterations() };
        self.first.rows().saturating_mul(count)
    }

    /// The sizes of micro-batch that `options` leave open, smallest first.
    pub(crate) fn sizes(&self, options: &Options) -> Vec<usize> {
        let batch = self.batch(options);
        let small: Vec<_> = (1..=batch.isqrt()).filter(|&rows| batch.is_multiple_of(rows)).collect();
        let large = small.iter().rev().map(|rows| batch / rows).filter(|&rows| rows > batch.isqrt());
        // Under a sum, more micro-batches would make a larger gradient.
        let is_free = !self.first.trains() || options.reduction() == Reduction::Mean;
        let is_open = is_free && options.micro_batch_size().is_none();
        let slices = options.batch_serialisation().max(1);
        let all = small.iter().copied().chain(large);
        all.filter(|&rows| rows == self.first.rows() || (is_open && rows.is_multiple_of(slices))).collect()
    }

    /// Those of `sizes` that give the same results as the step that was given: all, or only its own.
    pub(crate) fn checked(&mut self, sizes: Vec<usize>) -> Vec<usize> {
        let mut step = |rows: usize| match &mut self.stand_in {
            Some(make) => make(rows).ok().map(Arc::new),
            None => self.of(rows),
        };
        let mut steps = sizes.iter().filter(|_| sizes.len() > 1).filter_map(|&rows| step(rows));
        let Some(part) = steps.next() else { return vec![self.first.rows()] };
        // Two rows may agree by chance where four do not.
        let wholes = steps.filter(|whole| whole.rows().is_multiple_of(part.rows()));
        let whole = wholes.take(if part.rows() == 1 { 2 } else { 1 }).last();
        let unchecked = || Some("the model takes no other size that could be checked".into());
        let Some(objection) = whole.map_or_else(unchecked, |whole| crate::probe::objection(&whole, &part)) else {
            return sizes;
        };
        tracing::warn!("the micro-batch stays at {} rows, as {objection}", self.first.rows());
        vec![self.first.rows()]
    }

    /// Warns if micro-batches of so many `rows` train another model than those that were given.
    pub(crate) fn warn_of_norms(&self, rows: usize) -> Result<(), FitError> {
        let given = self.first.rows();
        if rows != given && self.first.has_batch_statistics()? {
            tracing::warn!(
                "the plan's batch norms take their statistics over batches of {rows}, not {given}; \
                 to keep those, set the option `micro_batch_size`"
            );
        }
        Ok(())
    }

    /// `options` with the step cut into micro-batches of so many rows.
    pub(crate) fn cut(&self, options: Options, rows: usize) -> Options {
        let (count, options) = (self.batch(&options) / rows, options.with_micro_batch_size(rows));
        if self.first.trains() {
            options.with_gradient_accumulation(count)
        } else {
            options.with_device_iterations(count)
        }
    }
}
