use crate::Options;
use crate::table::{Row, row};
use crate::value::Value;

choice! {
    /// Which micro-batches' outputs a call returns.
    OutputMode {
        /// That of the last.
        Final,
        /// Those of every Nth, N being [`Options::output_return_period`].
        EveryN,
        /// Those of all, in order.
        All,
        /// Their sum.
        Sum,
    }
}

choice! {
    /// How the gradients of micro-batches are combined.
    Reduction {
        /// They are added.
        Sum,
        /// They are averaged.
        Mean,
    }
}

choice! {
    /// How a mean of gradients is found.
    MeanStrategy {
        /// It is kept up as they arrive, which keeps a 16-bit accumulator from overflowing.
        Running,
        /// Their sum is divided at the end.
        Post,
    }
}

choice! {
    /// The data that a model is fed in place of the caller's.
    SyntheticData {
        /// None: it gets the caller's.
        Off,
        /// Zeros.
        Zeros,
        /// Numbers from a normal distribution.
        RandomNormal,
        /// Numbers from a uniform distribution.
        RandomUniform,
    }
}

choice! {
    /// Which replicas share an input.
    InputGrouping {
        /// Neighbours do.
        Consecutive,
        /// Those a stride apart do.
        Orthogonal,
    }
}

fields! {
    /// The steps that one call runs, each on its own rows of the inputs.
    "device_iterations" => device_iterations, with_device_iterations: usize;
    /// The micro-batches whose gradients go into one update of the weights.
    "gradient_accumulation" => gradient_accumulation, with_gradient_accumulation: usize;
    /// The most rows that a micro-batch may have, or `None` for any number.
    "micro_batch_size" => micro_batch_size, with_micro_batch_size: usize as Option<usize>;
    /// How the gradients of micro-batches are combined.
    "accumulation_and_replication_reduction_type" => reduction, with_reduction: Reduction;
    /// How a mean of gradients is found.
    "meanAccumulationAndReplicationReductionStrategy" => mean_strategy, with_mean_strategy: MeanStrategy;
    /// Which micro-batches' outputs a call returns. `None` stands for the last in training, and otherwise all.
    "output_mode" => output_mode, with_output_mode: OutputMode as Option<OutputMode>;
    /// The N of [`OutputMode::EveryN`].
    "output_return_period" => output_return_period, with_output_return_period: usize;
    /// Whether inference may treat the weights as constants.
    "constantWeights" => constant_weights, with_constant_weights: bool;
    /// The data that the model is fed in place of the caller's.
    "syntheticDataMode" => synthetic_data, with_synthetic_data: SyntheticData;
    /// The data-parallel replicas in this process.
    "replication_factor" => replication_factor, with_replication_factor: usize;
    /// The replicas that are fed the same input.
    "input_group_size" => input_group_size, with_input_group_size: usize;
    /// Which replicas those are.
    "input_cgt" => input_grouping, with_input_grouping: InputGrouping;
    /// Whether training is refused if it would leave replicas with different buffers.
    "broadcast_buffers" => broadcast_buffers, with_broadcast_buffers: bool;
}

impl Options {
    /// The processes that train together. Its key is `num_distributed_processes`; if that is not set,
    /// `globalReplicationFactor` decides.
    pub fn processes(&self) -> usize {
        self.in_processes(row!("num_distributed_processes"), row!("globalReplicationFactor")).max(1)
    }

    /// The rank of this process among them, from 0. Its key is `distributed_process_id`; if that is not set,
    /// `globalReplicaOffset` decides.
    pub fn process_id(&self) -> usize {
        self.in_processes(row!("distributed_process_id"), row!("globalReplicaOffset"))
    }

    /// Sets [`process_id`](Self::process_id) and [`processes`](Self::processes).
    #[must_use]
    pub fn with_process(self, id: usize, processes: usize) -> Self {
        self.with(row!("distributed_process_id"), Value::Whole(id as u64))
            .with(row!("num_distributed_processes"), Value::Whole(processes as u64))
    }

    /// The value of `row`, unless only `in_replicas` is set, which says the same in replicas.
    fn in_processes(&self, row: Row, in_replicas: Row) -> usize {
        match self.given.get(&in_replicas).filter(|_| !self.given.contains_key(&row)) {
            Some(Value::Whole(replicas)) => *replicas as usize / self.replication_factor().max(1),
            _ => self.whole(row) as usize,
        }
    }

    /// The buffers that can be replaced apart from the weights. Its key is `updatableNamedBuffers`.
    pub fn updatable_named_buffers(&self) -> &[String] {
        self.items(row!("updatableNamedBuffers"))
    }

    /// Adds to [`updatable_named_buffers`](Self::updatable_named_buffers).
    #[must_use]
    pub fn with_updatable_named_buffer(self, name: impl Into<String>) -> Self {
        self.with(row!("updatableNamedBuffers"), Value::Items(vec![name.into()]))
    }
}
