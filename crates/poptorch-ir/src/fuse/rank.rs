//! How many axes tensors have, which is often plain where their sizes are open.

use crate::ops::Kind;
use crate::{Dim, Graph, Node, NodeKind, ReducedAxes, TensorId};

/// The rank of each tensor, where it is certain.
pub(super) fn of_tensors(graph: &Graph) -> Vec<Option<usize>> {
    let mut ranks = vec![None; graph.tensor_count()];
    for (_, node) in graph.nodes() {
        ranks[node.outputs[0].index()] = of_first_output(graph, node, &ranks);
        for &output in node.outputs() {
            ranks[output.index()] = graph.ty(output).map(|ty| ty.shape.rank()).or(ranks[output.index()]);
        }
    }
    ranks
}

fn of_first_output(graph: &Graph, node: &Node, ranks: &[Option<usize>]) -> Option<usize> {
    let op = match &node.kind {
        NodeKind::Input(input) => {
            let is_one_axis = |dim: &Dim| matches!(dim, Dim::Fixed(_) | Dim::Open(_) | Dim::Any);
            return input.dims.iter().all(is_one_axis).then_some(input.dims.len());
        }
        NodeKind::Op(op) => op,
        _ => return None,
    };
    let rank = |at: usize| ranks[node.inputs.get(at)?.index()];
    let greatest = || (0..node.inputs.len()).try_fold(0, |most, at| Some(most.max(rank(at)?)));
    let listed = || length(graph, *node.inputs.get(1)?, ranks);
    match &op.0 {
        Kind::Elementwise(_) | Kind::LayerNorm(_) | Kind::Pow(_) | Kind::RmsNorm(_) => greatest(),
        Kind::BatchNorm(_) | Kind::Cast(_) | Kind::CastLike(_) | Kind::Concat(_) | Kind::Dropout(_) => rank(0),
        Kind::GlobalPool(_) | Kind::Pad(_) | Kind::Pool(_) | Kind::Slice(_) | Kind::Softmax(_) => rank(0),
        Kind::Reduce(reduce) if reduce.reduced == ReducedAxes::Keep => rank(0),
        Kind::Conv(_) => rank(1),
        Kind::Expand(_) => Some(rank(0)?.max(listed()?)),
        Kind::Flatten(_) => Some(2),
        Kind::Gather(_) => (rank(0)? + rank(1)?).checked_sub(1),
        Kind::Gemm(_) => rank(0),
        Kind::Matmul(_) if rank(0)?.min(rank(1)?) >= 2 => greatest(),
        Kind::Reshape(_) => listed(),
        Kind::ShapeOf(_) => Some(1),
        Kind::Transpose(transpose) if !transpose.order.is_empty() => Some(transpose.order.len()),
        Kind::Unsqueeze(_) => Some(rank(0)? + listed()?),
        _ => None,
    }
}

/// The length of a list of sizes or axes, as exporters join them from single sizes.
fn length(graph: &Graph, list: TensorId, ranks: &[Option<usize>]) -> Option<usize> {
    let made_by = |x| graph.node(graph.producer(x));
    let of_part = |part| match (graph.ty(part), made_by(part).kind.name(), made_by(part).inputs()) {
        (Some(ty), ..) => Some(ty.shape.elements()),
        (_, "shape", [x]) => ranks[x.index()],
        (_, "reshape" | "unsqueeze", [x, _]) => (ranks[x.index()] == Some(0)).then_some(1),
        _ => None,
    };
    match made_by(list) {
        node if node.kind.name() == "concat" => node.inputs.iter().map(|&part| of_part(part)).sum(),
        _ => of_part(list),
    }
}
