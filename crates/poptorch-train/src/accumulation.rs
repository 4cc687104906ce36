//! One weight update from a group of micro-batches, in which every row counts the same.

use poptorch_compiler::{MeanStrategy, Options, Reduction, Session, StepIo};
use poptorch_data::{Batch, Dataset};
use poptorch_tensor::Tensor;

use crate::TrainError;
use crate::finite::non_finite_row;
use crate::labels::IGNORED;

/// How the rows of one update are dealt out: as `[accumulation, ranks, input groups, batch size]`, which is how one
/// process with all the replicas reads them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deal {
    pub(crate) batch_size: usize,
    accumulation: usize,
    rank: usize,
    ranks: usize,
    /// Those of one rank.
    pub(crate) input_groups: usize,
}

impl Deal {
    pub(crate) fn new(options: &Options, batch_size: usize) -> Self {
        let (rank, ranks, accumulation) = (options.process_id(), options.processes(), options.gradient_accumulation());
        let input_groups = options.replication_factor() / options.input_group_size().max(1);
        Self { batch_size, accumulation, rank, ranks, input_groups }
    }

    /// The batches that one rank takes in an update.
    pub(crate) fn own_batches(&self) -> usize {
        self.accumulation.saturating_mul(self.input_groups)
    }

    /// The rows that all ranks take in an update.
    pub(crate) fn rows(&self) -> usize {
        self.batches().saturating_mul(self.batch_size)
    }

    fn batches(&self) -> usize {
        self.own_batches().saturating_mul(self.ranks)
    }

    /// This rank's batches among the `rows` of an update.
    fn own(self, rows: &[usize]) -> impl Iterator<Item = &[usize]> {
        let is_own = move |at: usize| at / self.input_groups % self.ranks == self.rank;
        rows.chunks(self.batch_size).enumerate().filter(move |&(at, _)| is_own(at)).map(|(_, batch)| batch)
    }
}

/// `options` for a loop that gives the session one update's share of the `rows` at a time.
pub(crate) fn for_groups(mut options: Options, rows: usize, deal: Deal) -> Result<Options, TrainError> {
    if options.device_iterations() > 1 {
        return Err(TrainError::SessionOnly { key: "device_iterations", value: options.device_iterations() });
    }
    // Slices need then not divide an epoch's last batch.
    if options.batch_serialisation() > 1 && options.micro_batch_size().is_none() {
        options = options.with_micro_batch_size(deal.batch_size);
    }
    if deal.batches() <= 1 {
        return Ok(options);
    }
    options = with_group_defaults(options, deal.batches() > deal.accumulation);
    let can_weigh = options.reduction() == Reduction::Mean && options.mean_strategy() == MeanStrategy::Running;
    if can_weigh || rows.is_multiple_of(deal.rows()) {
        Ok(options)
    } else {
        Err(TrainError::ShortGroup { rows, step_rows: deal.rows() })
    }
}

/// What the loop sets, unless the user has, if an update takes several batches.
pub(crate) fn with_group_defaults(mut options: Options, has_replicas: bool) -> Options {
    // As in PyTorch's `DistributedDataParallel`, the first replica's running statistics are the model's.
    if has_replicas && options.is_set("broadcast_buffers") == Ok(false) {
        options = options.with_broadcast_buffers(false);
    }
    if options.is_set("meanAccumulationAndReplicationReductionStrategy") == Ok(false) {
        options = options.with_mean_strategy(MeanStrategy::Running);
    }
    options
}

/// The rows of one update, on all ranks.
pub(crate) struct Group<'a> {
    pub(crate) data: &'a Dataset,
    pub(crate) rows: &'a [usize],
    /// The input that holds class numbers, if the loss takes them.
    pub(crate) classes: Option<&'a str>,
}

impl Group<'_> {
    /// What its loss is a mean over, up to a factor that all groups share.
    pub(crate) fn count(&self) -> usize {
        self.count_in(self.rows)
    }

    /// Reads this rank's share.
    pub(crate) fn load(&self, deal: Deal) -> Result<Share, TrainError> {
        if self.is_even(deal) {
            return Ok(Share::Even(self.data.select(&deal.own(self.rows).flatten().copied().collect::<Vec<_>>())?));
        }
        let mut own: Vec<_> = deal.own(self.rows).map(|rows| (rows, self.count_in(rows))).collect();
        if own.is_empty() {
            // A rank that the last rows do not reach still takes part in the update.
            own.extend(self.rows.chunks(deal.batch_size).next().map(|rows| (rows, 0)));
        }
        let batches = own.into_iter().map(|(rows, count)| Ok((self.data.select(rows)?, count as f64)));
        batches.collect::<Result<_, _>>().map(Share::Weighted)
    }

    /// The first streamed input, and its row in this group, that holds NaN or infinity.
    pub(crate) fn culprit(&self) -> Option<(String, usize)> {
        self.data.iter().filter(|(_, array)| array.in_memory().is_none()).find_map(|(name, array)| {
            let at = non_finite_row(&array.select(self.rows).ok()?)?;
            Some((name.into(), array.first_numbers(self.rows)[at]))
        })
    }

    /// Whether the batches are all there and of one size, and their losses are means over equally many labels.
    fn is_even(&self, deal: Deal) -> bool {
        let mut sizes = self.rows.chunks(deal.batch_size).map(|rows| (rows.len(), self.count_in(rows)));
        sizes.len() == deal.batches() && sizes.next().is_some_and(|first| sizes.all(|size| size == first))
    }

    fn count_in(&self, rows: &[usize]) -> usize {
        let labels = self.classes.and_then(|input| self.data.get(input)?.in_memory()?.values::<i64>().ok());
        let Some(labels) = labels else { return rows.len() };
        let width = labels.len() / self.data.rows();
        rows.iter().flat_map(|row| &labels[row * width..][..width]).filter(|&&label| label != IGNORED).count()
    }
}

/// One rank's batches for one update.
pub(crate) enum Share {
    /// They are joined, and count the same.
    Even(Batch),
    Weighted(Vec<(Batch, f64)>),
}

impl Share {
    /// Returns the mean loss of the whole group, not all of whose labels are ignored.
    pub(crate) fn train(&self, session: &mut Session) -> Result<f64, TrainError> {
        Ok(match self {
            Self::Even(rows) => session.train(&rows.iter().collect::<StepIo>())?,
            Self::Weighted(batches) => {
                let weighted = batches.iter().map(|(batch, weight)| (batch.iter().collect(), *weight));
                session.train_micro_batches(&weighted.collect::<Vec<_>>())?
            }
        })
    }
}

/// Zeros of the size of a step on so many `rows` of `data`, to compile for.
pub(crate) fn stand_in_step(data: &Dataset, rows: usize) -> Result<Vec<(&str, Tensor)>, TrainError> {
    data.batch_types(rows).into_iter().map(|(name, ty)| Ok((name, Tensor::zeros(ty)?))).collect()
}
