//! Outputs that stand for tensors which only training makes.

use poptorch_ir::{Builder, Graph, GraphError, TensorId};

use crate::PassError;

/// What a training step returns in place of an output's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Anchored {
    /// The gradient of the loss with respect to it, without the loss scale.
    Gradient,
    /// The value that it, a weight or buffer, has after the step.
    Updated,
}

/// The outputs of `graph` that `anchors` gives this `kind`.
pub(crate) fn outputs_of_kind(
    graph: &Graph,
    anchors: &[(String, Anchored)],
    kind: Anchored,
) -> Vec<(String, TensorId)> {
    let is_wanted = |name: &str| anchors.iter().any(|anchor| anchor.0 == name && anchor.1 == kind);
    graph.outputs().filter(|(name, _)| is_wanted(name)).map(|(name, tensor)| (name.into(), tensor)).collect()
}

/// Makes each output that is [`Anchored::Updated`] the new value of its state.
pub(crate) fn return_updated(graph: Graph, anchors: &[(String, Anchored)]) -> Result<Graph, PassError> {
    let updated = |(anchor, state): (String, TensorId)| match graph.updates().find(|(known, _)| *known == state) {
        Some((_, value)) => Ok((anchor, value)),
        None => Err(PassError::NotUpdated { anchor, tensor: graph.describe(state) }),
    };
    let values: Vec<_> =
        outputs_of_kind(&graph, anchors, Anchored::Updated).into_iter().map(updated).collect::<Result<_, _>>()?;
    Ok(replace_outputs(graph, &values)?)
}

/// Gives these outputs other tensors, and moves them to the end.
pub(crate) fn replace_outputs(mut graph: Graph, outputs: &[(String, TensorId)]) -> Result<Graph, GraphError> {
    if outputs.is_empty() {
        return Ok(graph);
    }
    graph.retain_outputs(|name| outputs.iter().all(|(replaced, _)| replaced != name));
    let mut builder = Builder::from(graph);
    outputs.iter().try_for_each(|(name, tensor)| builder.output(name, *tensor))?;
    Ok(builder.finish())
}
