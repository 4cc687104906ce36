//! What the options and the model's own marks come to, between them, for spreading and recomputation.

use poptorch_device::DeviceManager;
use poptorch_hostio::Batching;
use poptorch_ir::Node;
use poptorch_options::{ExecutionMode, Overlap, Recomputation, VirtualGraphMode};

use crate::TensorClass;
use crate::diagnostics::warn;
use crate::task::{Source, StepGraphs, Task};
use crate::{Builder, DeviceKind, Error, Graph, GraphError, Mode, Options, Returned};

/// Moves into `graph` the checkpoints that `options` name, and into `options` the IPUs and overlaps that `graph` asks for.
pub(crate) fn settle(mut graph: Graph, mut options: Options) -> Result<(Graph, Options), Error> {
    if !options.recomputation_checkpoints().is_empty() {
        let mut builder = Builder::from(graph);
        for name in options.recomputation_checkpoints() {
            builder.recomputation_checkpoint(builder.graph().tensor(name)?)?;
        }
        graph = builder.finish();
    }
    let is_automatic = options.recomputation().is_some_and(|mode| mode != Recomputation::None);
    if is_automatic && options.strategy() != Some(ExecutionMode::Phased) && nodes(&graph).any(Node::is_recomputed) {
        return Err(Error::MixedRecomputation);
    }
    let needed = highest_ipu(&graph, &options).map_or(1, |ipu| ipu.saturating_add(1));
    if needed > 1 && !options.is_set("num_ipus")? && DeviceManager::global().kind_for(&options)? != DeviceKind::Cpu {
        options = options.with_num_ipus(needed);
        options.check()?;
    }
    for node in nodes(&graph) {
        if let Some((overlap, name)) =
            overlap(node, "input").zip(node.inputs().first().and_then(|&input| graph.name(input)))
        {
            options = options.with_overlapped_input(name, overlap);
        }
        let returned = graph.outputs().filter(|(_, tensor)| node.outputs().contains(tensor));
        if let Some(overlap) = overlap(node, "output") {
            options = returned.fold(options, |options, (name, _)| options.with_overlapped_output(name, overlap));
        }
    }
    let (inputs, outputs) =
        (|| graph.inputs().map(|(_, input)| &*input.name), || graph.outputs().map(|(name, _)| name));
    if let Some((name, _)) = options.overlapped_inputs().find(|(name, _)| inputs().all(|known| known != *name)) {
        return Err(GraphError::unknown_name("input", name, inputs()).into());
    }
    if let Some((name, _)) = options.overlapped_outputs().find(|(name, _)| outputs().all(|known| known != *name)) {
        return Err(GraphError::unknown_name("output", name, outputs()).into());
    }
    Ok((graph, options))
}

/// How the IPUs take turns in `mode`; `None` if there is one, with no phases.
pub(crate) fn mode_of(mode: Mode, model: &Graph, options: &Options, batching: &Batching) -> Option<ExecutionMode> {
    let (highest, strategy) = (highest_ipu(model, options), options.strategy());
    let is_spread = options.num_ipus() > 1 || highest > Some(0) || !options.placement().is_empty();
    match strategy {
        Some(ExecutionMode::Phased) => strategy,
        _ if !is_spread => None,
        None if highest.is_none() && round_length(mode, batching) == 1 => Some(ExecutionMode::Sharded),
        _ => strategy.or(Some(ExecutionMode::Pipelined)),
    }
}

/// What a training step computes again.
pub(crate) fn recomputation(execution: Option<ExecutionMode>, model: &Graph, options: &Options) -> Recomputation {
    options.recomputation().unwrap_or_else(|| match execution {
        _ if nodes(model).any(Node::is_recomputed) => Recomputation::None,
        Some(ExecutionMode::Pipelined) => Recomputation::Pipeline,
        _ => Recomputation::None,
    })
}

/// The micro-batches of a replica that pass through a pipeline before it drains.
pub(super) fn round_length(mode: Mode, batching: &Batching) -> usize {
    if mode.trains() { batching.accumulation() } else { batching.iterations() }
}

/// Refuses a pipeline that would never be full, and overlapped streams that have nothing to overlap with.
///
/// A session that trains also evaluates and infers, and those may leave its pipeline part empty.
pub(super) fn check(task: &Task, graphs: &StepGraphs, options: &Options, session_trains: bool) -> Result<(), Error> {
    warn_of_idle_settings(options);
    let stages = nodes(&graphs.micro_batch).filter_map(|node| node.placement()?.stage).max();
    let forward = stages.filter(|_| task.execution == Some(ExecutionMode::Pipelined)).map_or(1, |last| last + 1);
    let (stages, key) =
        if task.mode.trains() { (2 * forward - 1, "gradient_accumulation") } else { (forward, "device_iterations") };
    let micro_batches = round_length(task.mode, &task.batching);
    if micro_batches < stages && task.mode.trains() == session_trains {
        return Err(Error::ShortPipeline { key, micro_batches, stages, forward });
    }
    let Some((name, _)) = options.overlapped_inputs().chain(options.overlapped_outputs()).next() else { return Ok(()) };
    let refuse = |name: &str, cure| Err(Error::Overlap { name: name.into(), cure });
    if [task.execution, options.strategy()].contains(&Some(ExecutionMode::Pipelined)) {
        return refuse(name, "a pipeline does not allow that; set `execution_mode` to Sharded");
    }
    let is_dropped = |source: &Source| matches!(source, Source::Program(Returned::Final | Returned::Every(_)));
    let mut overlapped = options.overlapped_outputs();
    match overlapped.find(|(name, _)| task.outputs.iter().any(|(known, source)| known == name && is_dropped(source))) {
        Some((name, _)) => refuse(name, "not every micro-batch returns it; set its output mode to All or Sum"),
        None => Ok(()),
    }
}

fn warn_of_idle_settings(options: &Options) {
    let classes = [TensorClass::Weight, TensorClass::Optimizer, TensorClass::Accumulator];
    let shards = classes.into_iter().any(|class| options.tensor_location(class).replicated_tensor_sharding);
    if shards && options.replication_factor() == 1 {
        warn(options, "with one replica, sharding across replicas saves nothing; raise `replication_factor`".into());
    }
    if let Some(ipu) = options.unoverlapped_ipus().into_iter().find(|&ipu| ipu >= options.num_ipus()) {
        warn(options, format!("`excludedVirtualGraphs` names IPU {ipu}, but a replica has {}", options.num_ipus()));
    }
}

/// Of those that the option `placement` or the model names, if they count.
fn highest_ipu(model: &Graph, options: &Options) -> Option<usize> {
    let heeds_model = !matches!(options.virtual_graph_mode(), Some(VirtualGraphMode::Off | VirtualGraphMode::Auto));
    let own = || nodes(model).filter_map(Node::placement).map(|placement| placement.ipu).max().filter(|_| heeds_model);
    options.placement().into_iter().max().or_else(own)
}

/// The overlap that `node` marks on one `side` of the model, in PopTorch's words.
fn overlap(node: &Node, side: &str) -> Option<Overlap> {
    match node.attribute("overlap", side)? {
        "overlap_accumulation_loop" => Some(Overlap::Accumulation),
        "overlap_device_iteration_loop" => Some(Overlap::Iterations),
        _ => None,
    }
}

fn nodes(graph: &Graph) -> impl Iterator<Item = &Node> {
    graph.nodes().map(|(_, node)| node)
}
