//! Whether stored graphs have the inputs, outputs and state of the step that they claim to be for.

use poptorch_ir::{RANDOM_STATE, REPLICA_NUMBER, Role, State};

use crate::task::{Source, StepGraphs, Task};
use crate::{Graph, TensorType};

/// The first way in which `graphs` are no step of `task` on inputs of `types`.
pub(super) fn misfit(task: &Task, types: &[TensorType], graphs: &StepGraphs) -> Option<String> {
    let own = &graphs.micro_batch;
    let is_given = |name: &str| task.check_input_names([name].into_iter()).is_ok();
    let is_returned = |name: &str| own.outputs().any(|(known, _)| known == name);
    let is_kept = |state: &State| match state.role {
        Role::Random => state.name == RANDOM_STATE,
        Role::Optimizer if task.mode.trains() || state.name == REPLICA_NUMBER => true,
        _ => task.graph.states().any(|(_, known)| known.name == state.name),
    };
    if types.len() != task.inputs.len() || graphs.update.is_some() != task.accumulation.is_some() {
        return Some("a program has other parts than its step".into());
    }
    let strays = own.inputs().filter(|(_, input)| !is_given(&input.name));
    if let Some((_, input)) = strays.chain(graphs.update.iter().flat_map(Graph::inputs)).next() {
        return Some(format!("it has a stray input `{}`", input.name));
    }
    let mut computed = task.outputs.iter().filter(|(_, source)| matches!(source, Source::Program(_)));
    if let Some((name, _)) = computed.find(|(name, _)| !is_returned(name)) {
        return Some(format!("it lacks the output `{name}`"));
    }
    let stray = graphs.iter().flat_map(Graph::states).find(|(_, state)| !is_kept(state));
    stray.map(|(_, state)| format!("it has a stray state `{}`", state.name))
}
