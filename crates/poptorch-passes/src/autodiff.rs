//! Reverse-mode differentiation. The ops bring their own rules; this pass orders them and adds up what they give.

use poptorch_ir::{Graph, NodeKind, Rewriter, Role, TensorId};
use poptorch_optim::Optimizer;
use poptorch_primitive::{Expr, Primitive, Term};

use crate::PassError;
use crate::anchors::replace_outputs;
use crate::loss_scale::Scaling;
use crate::query::ty;

/// The graph with its backward pass, and in it each weight that the loss reaches, paired with its gradient. All
/// gradients carry the loss scale of `optimizer`, except that the `anchored` outputs become their own, unscaled.
pub(crate) fn differentiate(
    graph: &Graph,
    optimizer: Option<&Optimizer>,
    anchored: &[(String, TensorId)],
) -> Result<(Graph, Vec<(TensorId, TensorId)>), PassError> {
    let loss = graph.loss().ok_or(PassError::NoLoss)?;
    let varies = varying_tensors(graph, anchored);
    let is_quantised = |tensor: TensorId| varies[tensor.index()] && !ty(graph, tensor).dtype.is_float();
    let mut rewriter = Rewriter::new(graph);
    graph.nodes().for_each(|(id, _)| rewriter.copy(id));

    // For each old tensor, the sum so far of its gradient, in the new graph.
    let mut gradients: Vec<Option<TensorId>> = vec![None; graph.tensor_count()];
    let (mut scaling, seed) = Scaling::begin(rewriter.builder_for(graph.producer(loss)), graph, loss, optimizer)?;
    gradients[loss.index()] = varies[loss.index()].then_some(seed);

    for (id, node) in graph.nodes().rev() {
        let of_outputs: Vec<_> = node.outputs().iter().map(|output| gradients[output.index()]).collect();
        if of_outputs.iter().all(Option::is_none) {
            continue;
        }
        if let Some(&codes) = node.inputs().iter().find(|&&input| is_quantised(input)) {
            return Err(PassError::Quantised { tensor: graph.describe(codes) });
        }
        for (number, input) in node.inputs().iter().enumerate().filter(|(_, input)| varies[input.index()]) {
            let Some(part) = rewriter.gradient(id, number, &of_outputs)? else { continue };
            let part = scaling.pass(rewriter.builder_for(id), id, part)?;
            gradients[input.index()] = Some(match gradients[input.index()] {
                Some(sum) => rewriter.builder_for(id).map(&[sum, part], &[Term::arg(0) + Term::arg(1)])?[0],
                None => part,
            });
        }
    }
    let mut returned = Vec::with_capacity(anchored.len());
    for (anchor, tensor) in anchored {
        // What a constant feeds may have been folded, and would be missing from its gradient.
        let gradient = gradients[tensor.index()].filter(|_| graph.constant(*tensor).is_none());
        let none = || PassError::NoGradient { anchor: anchor.clone(), tensor: graph.describe(*tensor) };
        let builder = rewriter.builder_for(graph.producer(*tensor));
        returned.push((anchor.clone(), scaling.remove(builder, *tensor, gradient.ok_or_else(none)?)?));
    }
    scaling.track_named(rewriter.graph(), &gradients)?;
    scaling.end(rewriter.builder_for(graph.producer(loss)))?;

    let weights = graph.states().filter(|(_, state)| state.role == Role::Weight);
    let trained: Vec<_> =
        weights.filter_map(|(state, _)| Some((rewriter.get(state), gradients[state.index()]?))).collect();
    if trained.is_empty() {
        return Err(PassError::NothingToTrain);
    }
    Ok((replace_outputs(rewriter.finish()?, &returned)?, trained))
}

/// What `gradient` adds up, if it is the sum of two of its own type.
pub(crate) fn terms(graph: &Graph, gradient: TensorId) -> Option<[TensorId; 2]> {
    let node = graph.node(graph.producer(gradient));
    let (Primitive::Map(map), &[sum, part]) = (node.primitive()?, node.inputs()) else { return None };
    let whole = ty(graph, gradient);
    let addition = Expr::new(&[whole.dtype; 2], &[Term::arg(0) + Term::arg(1)]).ok()?;
    (map.expr == addition && [sum, part].iter().all(|&term| ty(graph, term) == whole)).then_some([sum, part])
}

/// For each tensor, whether a path leads to it from a weight or an `anchored` tensor: of floats, of their quantised
/// codes, or of integers made from those. Integers of 64 bits are positions, which have no gradient to lose.
fn varying_tensors(graph: &Graph, anchored: &[(String, TensorId)]) -> Vec<bool> {
    let mut varies = vec![false; graph.tensor_count()];
    for (_, node) in graph.nodes() {
        let follows_weight = match node.kind() {
            NodeKind::State(state) => state.role == Role::Weight,
            NodeKind::Op(op) if op.is_detach() => false,
            _ => node.inputs().iter().any(|input| varies[input.index()]),
        };
        let follows_codes = matches!(node.kind(), NodeKind::Op(op) if op.makes_codes())
            || node.inputs().iter().any(|&input| varies[input.index()] && ty(graph, input).dtype.is_integer());
        for &output in node.outputs() {
            let dtype = ty(graph, output).dtype;
            let is_code = follows_weight && follows_codes && dtype.is_integer() && dtype.size() < 8;
            let is_anchored = anchored.iter().any(|&(_, tensor)| tensor == output);
            varies[output.index()] = is_code || ((follows_weight || is_anchored) && dtype.is_float());
        }
    }
    varies
}
