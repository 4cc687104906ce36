use super::{COUNT, POSITIVE};
use crate::domain::Domain::{Choice, Flag, Set, Text};
use crate::key::Initial::{Auto, Derived, Is};
use crate::key::Support::{Effect, Setup};
use crate::table::row;
use crate::value::Value;

section! { "Batching and replication";
    "device_iterations": POSITIVE, Is("1"), Effect,
        "The steps that one call runs, each on its own rows of the inputs.";
    "gradient_accumulation" | "accumulationFactor": POSITIVE, Is("1"), Effect,
        "The micro-batches whose gradients go into one update of the weights.";
    "micro_batch_size": POSITIVE, Auto("any"), Setup,
        "The rows of a micro-batch that these options are meant for. The command cuts its batches so, and a larger one is refused.";
    "enableGradientAccumulation": Flag,
        Derived("gradient_accumulation > 1", |o| Value::Flag(o.gradient_accumulation() > 1)), Effect,
        "Whether gradients are accumulated. It cannot be false when gradient_accumulation is above 1.";
    "accumulation_and_replication_reduction_type" | "accumulationAndReplicationReductionType":
        Choice(0, &["Sum", "Mean"]), Is("Mean"), Effect,
        "How the gradients of micro-batches are combined.";
    "meanAccumulationAndReplicationReductionStrategy": Choice(0, &["Running", "Post"]), Is("Post"), Effect,
        "Whether a mean of gradients is kept up as they arrive, or their sum is divided at the end.";
    "output_mode": Choice(0, &["Final", "EveryN", "All", "Sum"]), Auto("Final in training, else All"), Effect,
        "Which micro-batches' outputs a call returns.";
    "output_return_period": POSITIVE, Is("1"), Effect,
        "The N of EveryN. It must divide device_iterations.";
    "updatableNamedBuffers": Set(&Text), Is(""), Effect,
        "The buffers that can be replaced apart from the weights.";
    "constantWeights": Flag, Is("false"), Effect,
        "Lets inference treat the weights as constants.";
    "syntheticDataMode": Choice(0, &["Off", "Zeros", "RandomNormal", "RandomUniform"]), Is("Off"), Effect,
        "Feeds the model made-up data in place of the caller's.";
    "replication_factor": POSITIVE, Is("1"), Effect,
        "The data-parallel replicas in this process. On the CPU they take turns.";
    "enableReplicatedGraphs": Flag,
        Derived("replication_factor > 1", |o| Value::Flag(o.replication_factor() > 1)), Effect,
        "Whether the model is replicated. It cannot be false when replication_factor is above 1.";
    "input_group_size": POSITIVE, Is("1"), Effect,
        "The replicas that are fed the same input. It must divide replication_factor.";
    "input_cgt": Choice(1, &["Consecutive", "Orthogonal"]), Is("Consecutive"), Effect,
        "Whether the replicas of an input group are neighbours, or a stride apart.";
    "broadcast_buffers": Flag, Is("true"), Effect,
        "Whether all replicas must keep the same buffers.";
    "num_distributed_processes": POSITIVE, Is("1"), Effect,
        "The processes, or ranks, that train together. A launcher sets it.";
    "distributed_process_id": COUNT, Is("0"), Setup,
        "The rank of this process among them.";
    "enableDistributedReplicatedGraphs": Flag,
        Derived("num_distributed_processes > 1", |o| Value::Flag(o.processes() > 1)), Setup,
        "Whether replicas span processes. It cannot be false when there are several.";
    "globalReplicationFactor": POSITIVE,
        Derived("processes times replicas", |o| replicas_in(o.processes(), o)), Setup,
        "The replicas in all processes: another way to give num_distributed_processes.";
    "globalReplicaOffset": COUNT,
        Derived("rank times replicas", |o| replicas_in(o.process_id(), o)), Setup,
        "The global number of this process's first replica: another way to give distributed_process_id.";
}

fn replicas_in(processes: usize, options: &crate::Options) -> Value {
    Value::Whole((processes as u64).saturating_mul(options.whole(row!("replication_factor"))))
}
