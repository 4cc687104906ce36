use std::collections::BTreeMap;

use poptorch_ir::{Builder, Graph, GraphError, NodeKind, Rewriter, Role, TensorId};

/// Makes each batch norm use its batch's statistics, and update the running ones where they are buffers.
pub(crate) fn use_batch_statistics(graph: &Graph) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(graph);
    // A layer that is applied twice blends the second batch into what the first left.
    let mut latest: BTreeMap<TensorId, TensorId> = BTreeMap::new();
    for (id, node) in graph.nodes() {
        let norm = if let NodeKind::Op(op) = node.kind() { op.as_batch_norm() } else { None };
        let (Some(norm), &[x, scale, bias, mean, variance]) = (norm, &rewriter.inputs(id)[..]) else {
            rewriter.copy(id);
            continue;
        };
        let current = |buffer| latest.get(&buffer).copied().unwrap_or(buffer);
        let parameters = [scale, bias, current(mean), current(variance)];
        let [y, new_mean, new_variance] = rewriter.builder_for(id).batch_norm_training(x, parameters, norm.clone())?;
        rewriter.replace(id, &[y]);
        let is_buffer = |tensor| rewriter.graph().state(tensor).is_some_and(|state| state.role == Role::Buffer);
        latest.extend([(mean, new_mean), (variance, new_variance)].into_iter().filter(|&(old, _)| is_buffer(old)));
    }
    let mut builder = Builder::from(rewriter.finish()?);
    latest.into_iter().try_for_each(|(buffer, value)| builder.update(buffer, value))?;
    Ok(builder.finish())
}
