//! The backward pass computes again what is cheaper to compute than to keep.
//!
//! That is elementwise work on a tensor that is kept anyway, such as a norm's scaled result or an activation, and
//! attention's probabilities, which follow from its far smaller queries and keys.

use std::collections::HashSet;

use poptorch_ir::{Graph, GraphError, Node, Rewriter, TensorId};
use poptorch_primitive::{BinaryOp, ExprNode, Primitive, Product, Reduction};

use crate::dead::remove_dead;
use crate::query::{forward_nodes, made_by, storage, ty};

/// A tensor with fewer elements is kept.
pub(crate) const LEAST_ELEMENTS: usize = 64 << 10;
/// The most primitives that are run again for one tensor.
const MAX_STEPS: usize = 6;
/// The deepest product that is: as wide as heads come.
const MAX_DEPTH: usize = 256;

pub(crate) fn recompute(graph: Graph) -> Result<Graph, GraphError> {
    let Some(is_forward) = forward_nodes(&graph) else { return Ok(graph) };
    let is_early = |tensor: TensorId| is_forward[graph.producer(tensor).index()];
    let mut is_kept = vec![false; graph.tensor_count()];
    let late_operands = graph.nodes().filter(|(id, _)| !is_forward[id.index()]).flat_map(|(_, node)| node.inputs());
    late_operands.for_each(|&operand| is_kept[storage(&graph, operand).index()] = true);
    let sensitive = graph.nodes().filter(|(_, node)| needs_exact_operands(&graph, node));
    let compared = sensitive.flat_map(|(_, node)| node.inputs().iter().copied());
    let exact: HashSet<_> = graph.results().chain(compared).map(|tensor| storage(&graph, tensor)).collect();

    // For each early tensor that is not kept, what it would take to have it again.
    let mut costs: Vec<Option<Cost>> = vec![None; graph.tensor_count()];
    let mut is_dropped = false;
    for (_, node) in graph.nodes() {
        let &[tensor] = node.outputs() else { continue };
        if is_early(tensor) && ty(&graph, tensor).shape.elements() >= LEAST_ELEMENTS && !exact.contains(&tensor) {
            let cost = cost(&graph, tensor, &is_kept, &costs);
            let is_worth_it = cost.is_some_and(|cost| !cost.lacks_softmax);
            is_dropped |= is_worth_it && is_kept[tensor.index()];
            costs[tensor.index()] = cost.filter(|_| is_worth_it || !is_kept[tensor.index()]);
        }
    }
    if !is_dropped {
        return Ok(graph);
    }
    let mut twins = Twins { graph: &graph, rewriter: Rewriter::new(&graph), made: vec![None; costs.len()], costs };
    for (id, node) in graph.nodes() {
        match node.primitive() {
            Some(primitive) if !is_forward[id.index()] => {
                let inputs = node.inputs().iter().map(|&input| twins.late(input)).collect::<Result<Vec<_>, _>>()?;
                let outputs = twins.rewriter.builder_for(id).primitive(primitive.clone(), &inputs)?;
                twins.rewriter.replace(id, &outputs);
            }
            _ => twins.rewriter.copy(id),
        }
    }
    remove_dead(&twins.rewriter.finish()?)
}

/// Whether the last bits of a node's operands matter: it compares two values, or picks values out, to which others may
/// later be compared. A second copy is fused with other work, so it may round differently and fall on the other side.
fn needs_exact_operands(graph: &Graph, node: &Node) -> bool {
    let nodes = match node.primitive() {
        Some(Primitive::Map(map)) => map.expr.nodes(),
        Some(Primitive::Reduce(reduce)) if reduce.reduction == Reduction::Sum => reduce.expr.nodes(),
        Some(Primitive::Reduce(_) | Primitive::Argsort(_) | Primitive::Scan(_)) => return true,
        Some(Primitive::Gather(_) | Primitive::GatherElements(_) | Primitive::Scatter(_)) => return true,
        _ => return false,
    };
    let varies = |at: usize| match nodes[at].0 {
        ExprNode::Constant(_) => false,
        ExprNode::Arg(number) => graph.constant(storage(graph, node.inputs()[number])).is_none(),
        _ => true,
    };
    nodes.iter().any(|&(step, _)| {
        matches!(step, ExprNode::Binary(BinaryOp::Equal | BinaryOp::Less | BinaryOp::LessEqual, a, b) if varies(a) && varies(b))
    })
}

#[derive(Clone, Copy)]
struct Cost {
    steps: usize,
    /// Whether it takes a product that no softmax has followed yet, which is not attention's.
    lacks_softmax: bool,
}

/// `None` if `tensor` cannot be had again cheaply.
fn cost(graph: &Graph, tensor: TensorId, is_kept: &[bool], costs: &[Option<Cost>]) -> Option<Cost> {
    let (primitive, inputs) = made_by(graph, tensor)?;
    let bytes = |tensor: TensorId| ty(graph, tensor).bytes().unwrap_or(usize::MAX);
    let mut total = Cost { steps: 1, lacks_softmax: false };
    let mut large: Vec<_> = inputs.iter().map(|&input| storage(graph, input)).collect();
    large.sort_unstable();
    large.dedup();
    for &input in &large {
        let is_at_hand = is_kept[input.index()] || made_by(graph, input).is_none() || 8 * bytes(input) <= bytes(tensor);
        let cost = costs[input.index()].or(is_at_hand.then_some(Cost { steps: 0, lacks_softmax: false }))?;
        total = Cost { steps: total.steps + cost.steps, lacks_softmax: total.lacks_softmax || cost.lacks_softmax };
    }
    large.retain(|&input| bytes(input) > bytes(tensor) / 4);
    total.lacks_softmax = match primitive {
        // A mask may be as large as the scores.
        Primitive::Map(_) if !primitive.can_fault() && (large.len() <= 1 || total.lacks_softmax) => total.lacks_softmax,
        Primitive::Softmax(_) if total.lacks_softmax => false,
        Primitive::Contraction(it) if it.product == Product::Matmul => {
            let left = &ty(graph, inputs[0]).shape;
            (left.rank() > 2 && left[left.rank() - 1] <= MAX_DEPTH).then_some(true)?
        }
        _ => return None,
    };
    (total.steps <= MAX_STEPS).then_some(total)
}

/// The second copies of tensors, each made where the backward pass first needs it.
struct Twins<'a> {
    graph: &'a Graph,
    rewriter: Rewriter<'a>,
    costs: Vec<Option<Cost>>,
    made: Vec<Option<TensorId>>,
}

impl Twins<'_> {
    /// What the backward pass reads for the old `tensor`.
    fn late(&mut self, tensor: TensorId) -> Result<TensorId, GraphError> {
        let again = made_by(self.graph, tensor).filter(|_| self.costs[storage(self.graph, tensor).index()].is_some());
        let Some((primitive, inputs)) = again else { return Ok(self.rewriter.get(tensor)) };
        if let Some(twin) = self.made[tensor.index()] {
            return Ok(twin);
        }
        let inputs = inputs.iter().map(|&input| self.late(input)).collect::<Result<Vec<_>, _>>()?;
        let twin = self.rewriter.builder_for(self.graph.producer(tensor)).primitive(primitive.clone(), &inputs)?[0];
        Ok(*self.made[tensor.index()].insert(twin))
    }
}
