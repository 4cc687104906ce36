//! Which part of a host buffer each micro-batch reads and writes.

use poptorch_options::{InputGrouping, OutputMode};
use poptorch_tensor::{Shape, TensorType};

use crate::StreamError;

/// How many micro-batches one step runs, and how they share the host's buffers.
///
/// An input is read as `[iterations, accumulation, input groups, rows, …]`. Each `[rows, …]` is one *chunk*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batching {
    iterations: usize,
    accumulation: usize,
    replicas: usize,
    group_size: usize,
    groups: usize,
    grouping: InputGrouping,
    rank: usize,
    ranks: usize,
    /// The replica that runs a lone micro-batch in place of the whole step.
    alone: Option<usize>,
}

/// Which values of an output each replica returns from a step: an [`OutputMode`] together with its period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Returned {
    /// That of its last micro-batch.
    Final,
    /// Those of its micro-batches N, 2N and so on, counted from 1. N must divide the device iterations.
    Every(usize),
    /// Those of all micro-batches, in the order of the inputs.
    All,
    /// The sum over its micro-batches, in the output's own element type.
    Sum,
}

impl Returned {
    /// What `mode` returns. Only [`OutputMode::EveryN`] looks at the `period`.
    pub fn new(mode: OutputMode, period: usize) -> Self {
        match mode {
            OutputMode::Final => Self::Final,
            OutputMode::EveryN => Self::Every(period),
            OutputMode::Sum => Self::Sum,
            _ => Self::All,
        }
    }
}

/// One micro-batch on one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Turn {
    /// How many micro-batches this replica has already run in this step.
    pub micro_batch: usize,
    /// The replica that runs it.
    pub replica: usize,
    /// Whether it is the last of its device iteration, after which weights are updated.
    pub ends_iteration: bool,
}

/// What becomes of one micro-batch's value of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// The chunk of the host's buffer that it goes to.
    pub chunk: usize,
    /// Whether it is added to what the chunk holds, rather than put in its place.
    pub is_added: bool,
    /// Whether the chunk is then final.
    pub is_last: bool,
}

/// One micro-batch a step.
impl Default for Batching {
    fn default() -> Self {
        let grouping = InputGrouping::Consecutive;
        Self {
            iterations: 1,
            accumulation: 1,
            replicas: 1,
            group_size: 1,
            groups: 1,
            grouping,
            rank: 0,
            ranks: 1,
            alone: None,
        }
    }
}

impl Batching {
    /// So many device `iterations`, each of `accumulation` micro-batches on every one of the `replicas`.
    pub fn new(iterations: usize, accumulation: usize, replicas: usize) -> Result<Self, StreamError> {
        match iterations.checked_mul(accumulation).and_then(|count| count.checked_mul(replicas)) {
            None | Some(0) => Err(StreamError::Counts { iterations, accumulation, replicas }),
            Some(_) => Ok(Self { iterations, accumulation, replicas, groups: replicas, ..Self::default() }),
        }
    }

    /// Gives the same inputs to each `size` replicas.
    pub fn with_input_groups(self, size: usize, grouping: InputGrouping) -> Result<Self, StreamError> {
        if !self.replicas.is_multiple_of(size) {
            return Err(StreamError::GroupSize { size, replicas: self.replicas });
        }
        Ok(Self { group_size: size, groups: self.replicas / size, grouping, ..self })
    }

    /// Makes its replicas those of one `rank` among several `ranks`, each of which runs such a step.
    #[must_use]
    pub fn among(self, rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..self }
    }

    /// Runs only the first micro-batch of `replica`, on inputs of one chunk. Outputs keep the size of a whole step's.
    #[must_use]
    pub fn alone_on(self, replica: usize) -> Self {
        Self { alone: Some(replica.min(self.replicas - 1)), ..self }
    }

    /// The number of device iterations, each of which updates the weights once.
    pub fn iterations(&self) -> usize {
        self.iterations
    }

    /// The number of micro-batches that each replica runs in one device iteration.
    pub fn accumulation(&self) -> usize {
        self.accumulation
    }

    /// The number of replicas.
    pub fn replicas(&self) -> usize {
        self.replicas
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The number of replicas on all ranks together.
    #[inline]
    pub fn global_replicas(&self) -> usize {
        self.replicas.saturating_mul(self.ranks)
    }

    /// The number that this rank's `replica` has among those of all ranks.
    #[inline]
    pub fn global_replica(&self, replica: usize) -> usize {
        self.rank.wrapping_mul(self.replicas).wrapping_add(replica)
    }

    /// The number of micro-batches that a step runs on all ranks together.
    #[inline]
    pub fn global_micro_batches(&self) -> u64 {
        if self.alone.is_some() { 1 } else { (self.micro_batches() as u64).wrapping_mul(self.ranks as u64) }
    }

    /// The place of `turn` among those, which is the one that it would have if one process had all the replicas.
    #[inline]
    pub fn global_micro_batch(&self, turn: Turn) -> u64 {
        let earlier = (turn.micro_batch as u64).wrapping_mul(self.global_replicas() as u64);
        if self.alone.is_some() { 0 } else { earlier.wrapping_add(self.global_replica(turn.replica) as u64) }
    }

    /// The number of groups of replicas that are given different inputs.
    pub fn input_groups(&self) -> usize {
        self.groups
    }

    /// The number of micro-batches that a step runs, on all replicas together.
    #[inline]
    pub fn micro_batches(&self) -> usize {
        if self.alone.is_some() { 1 } else { self.iterations * self.accumulation * self.replicas }
    }

    /// Every micro-batch, with the replicas in rotation.
    #[inline]
    pub fn turns(&self) -> impl Iterator<Item = Turn> + use<> {
        let Self { accumulation, replicas, alone, .. } = *self;
        let (mut micro_batch, mut replica, mut iteration_end) = (0, alone.unwrap_or(0), accumulation);
        (0..self.micro_batches()).map(move |_| {
            let is_last_replica = replica + 1 == replicas;
            let turn =
                Turn { micro_batch, replica, ends_iteration: is_last_replica && micro_batch + 1 == iteration_end };
            (micro_batch, replica) = if is_last_replica { (micro_batch + 1, 0) } else { (micro_batch, replica + 1) };
            if turn.ends_iteration {
                iteration_end = iteration_end.saturating_add(accumulation);
            }
            turn
        })
    }

    /// The number of chunks in each input.
    #[inline]
    pub fn input_chunks(&self) -> usize {
        if self.alone.is_some() { 1 } else { self.iterations * self.accumulation * self.groups }
    }

    /// The chunk of each input that `turn` reads.
    #[inline]
    pub fn input_chunk(&self, turn: Turn) -> usize {
        if self.alone.is_some() { 0 } else { turn.micro_batch * self.groups + self.input_group(turn.replica) }
    }

    /// The group whose inputs `replica` is given.
    #[inline]
    pub fn input_group(&self, replica: usize) -> usize {
        match self.grouping {
            _ if self.group_size == 1 => replica,
            InputGrouping::Orthogonal => replica % self.groups,
            _ => replica / self.group_size,
        }
    }

    /// The type of one chunk of the input `name`, which is `given` for the whole step and has `rank` in the model.
    ///
    /// A scalar input is given as a vector with one element for each chunk.
    pub fn input_chunk_type(&self, name: &str, given: &TensorType, rank: usize) -> Result<TensorType, StreamError> {
        let chunks = self.input_chunks();
        let shape = match *given.shape {
            _ if chunks == 1 => given.shape.clone(),
            [rows] if rank == 0 && rows == chunks => Shape::default(),
            [rows, ..] if rows.is_multiple_of(chunks) => given.shape.with(0, rows / chunks),
            _ => return Err(StreamError::Indivisible { name: name.into(), found: given.clone().into(), chunks }),
        };
        Ok(TensorType::new(given.dtype, shape))
    }

    /// The type of a whole step's input whose chunks are of type `chunk`.
    pub fn input_type(&self, chunk: &TensorType) -> Result<TensorType, StreamError> {
        joined(chunk, self.input_chunks())
    }

    /// The number of chunks that the output `name` has in `mode`.
    #[inline]
    pub fn output_chunks(&self, name: &str, mode: Returned) -> Result<usize, StreamError> {
        let all = self.iterations * self.accumulation * self.replicas;
        match mode {
            Returned::All => Ok(all),
            Returned::Every(period) if self.iterations.is_multiple_of(period) => Ok(all / period),
            Returned::Every(period) => {
                Err(StreamError::Period { name: name.into(), period, iterations: self.iterations })
            }
            Returned::Final | Returned::Sum => Ok(self.replicas),
        }
    }

    /// The type of the whole output `name`, of which one micro-batch makes a `chunk`.
    ///
    /// Chunks are joined along the first axis, and several scalars make a vector.
    pub fn output_type(&self, name: &str, chunk: &TensorType, mode: Returned) -> Result<TensorType, StreamError> {
        joined(chunk, self.output_chunks(name, mode)?)
    }

    /// Where `turn` puts an output whose `mode` [`output_chunks`](Self::output_chunks) accepts.
    ///
    /// A value that is not returned goes to the chunk of the next one that is, so that it needs no other memory.
    #[inline]
    pub fn delivery(&self, turn: Turn, mode: Returned) -> Delivery {
        let Turn { micro_batch, replica, .. } = turn;
        let (slot, is_last) = match mode {
            Returned::All => (micro_batch, true),
            Returned::Every(period) => (micro_batch / period.max(1), (micro_batch + 1).is_multiple_of(period)),
            Returned::Final | Returned::Sum => (0, micro_batch + 1 == self.iterations * self.accumulation),
        };
        Delivery { chunk: slot * self.replicas + replica, is_added: mode == Returned::Sum && micro_batch > 0, is_last }
    }
}

fn joined(chunk: &TensorType, chunks: usize) -> Result<TensorType, StreamError> {
    let shape = match chunk.shape.first() {
        _ if chunks == 1 => chunk.shape.clone(),
        Some(rows) => chunk.shape.with(0, rows.saturating_mul(chunks)),
        None => [chunks].into(),
    };
    let ty = TensorType::new(chunk.dtype, shape);
    ty.bytes()?;
    Ok(ty)
}
