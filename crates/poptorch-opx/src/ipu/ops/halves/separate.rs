//! Undoes the folding and fusion that hide where an `f32` tensor is only a widened copy.

use std::borrow::Cow;

use poptorch_ir::{Builder, Graph, GraphError, NodeKind, Rewriter, TensorId};
use poptorch_primitive::{Expr, ExprNode, Map, Primitive, Term};
use poptorch_tensor::{DType, Tensor};

use super::{dtype, is_conversion};

/// `graph` with every widened copy of a 16-bit tensor made by a map that does nothing else.
pub(in crate::ipu) fn separate(graph: &Graph) -> Result<Cow<'_, Graph>, GraphError> {
    let is_used =
        |&narrow: &DType| graph.nodes().flat_map(|(_, node)| node.outputs()).any(|&x| dtype(graph, x) == narrow);
    let narrow_types: Vec<_> = [DType::F16, DType::BF16].into_iter().filter(is_used).collect();
    if narrow_types.is_empty() {
        return Ok(Cow::Borrowed(graph));
    }
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        let inputs = rewriter.inputs(id);
        let builder = rewriter.builder_for(id);
        let outputs = match node.kind() {
            NodeKind::Constant(value) => match narrow_types.iter().find_map(|&narrow| narrowed(value, narrow)) {
                Some(value) => {
                    let narrow = builder.constant(value);
                    Some(vec![widen(builder, narrow)?])
                }
                None => None,
            },
            NodeKind::Primitive(primitive) => separate_outputs(builder, primitive, &inputs)?,
            _ => None,
        };
        match outputs {
            Some(outputs) => rewriter.replace(id, &outputs),
            None => rewriter.copy(id),
        }
    }
    rewriter.finish().map(Cow::Owned)
}

/// An `f32` constant in `narrow`, if that changes none of its values.
fn narrowed(value: &Tensor, narrow: DType) -> Option<Tensor> {
    let is_exact = value.dtype() == DType::F32 && value.scalars().all(|x| narrow.cast(x) == x);
    is_exact.then(|| value.cast(narrow).ok()).flatten()
}

/// The outputs of a map or a product that stores no widened copy itself, or `None` if it never did.
fn separate_outputs(
    builder: &mut Builder,
    primitive: &Primitive,
    inputs: &[TensorId],
) -> Result<Option<Vec<TensorId>>, GraphError> {
    let expr = match primitive {
        Primitive::Map(map) if !is_conversion(&map.expr) => &map.expr,
        Primitive::Contraction(contraction) => &contraction.epilogue,
        _ => return Ok(None),
    };
    let source = |&output: &usize| match expr.nodes()[output] {
        (ExprNode::Cast(from), DType::F32) if expr.nodes()[from].1.is_half() => from,
        _ => output,
    };
    let sources: Vec<_> = expr.outputs().iter().map(source).collect();
    let Some(terms) = terms(expr).filter(|_| sources != expr.outputs()) else { return Ok(None) };
    // A map's argument is stored already.
    let passed_on = |node: usize| match (primitive, expr.nodes()[node].0) {
        (Primitive::Map(_), ExprNode::Arg(arg)) if !expr.outputs().contains(&node) => Some(inputs[arg]),
        _ => None,
    };
    let mut kept: Vec<_> = sources.iter().copied().filter(|&node| passed_on(node).is_none()).collect();
    kept.sort_unstable();
    kept.dedup();
    let results = if kept.is_empty() {
        Vec::new()
    } else {
        let kept_terms: Vec<_> = kept.iter().map(|&node| terms[node].clone()).collect();
        let expr = Expr::new(expr.args(), &kept_terms).expect("it is part of an expression that was checked");
        add_with_expr(builder, primitive, expr, inputs)?
    };
    let outputs = sources.iter().zip(expr.outputs()).map(|(&source, &output)| {
        let stored = passed_on(source).unwrap_or_else(|| results[kept.partition_point(|&node| node < source)]);
        if source == output { Ok(stored) } else { widen(builder, stored) }
    });
    outputs.collect::<Result<_, _>>().map(Some)
}

fn add_with_expr(
    builder: &mut Builder,
    primitive: &Primitive,
    expr: Expr,
    inputs: &[TensorId],
) -> Result<Vec<TensorId>, GraphError> {
    match primitive {
        Primitive::Contraction(contraction) => {
            builder.primitive(contraction.clone().with_epilogue(expr).into(), inputs)
        }
        Primitive::Map(map) => {
            let (expr, used) = expr.without_unused_args();
            let inputs: Vec<_> = used.into_iter().map(|arg| inputs[arg]).collect();
            builder.primitive(Map::new(&map.shape, expr).into(), &inputs)
        }
        other => builder.primitive(other.clone(), inputs),
    }
}

fn widen(builder: &mut Builder, narrow: TensorId) -> Result<TensorId, GraphError> {
    Ok(builder.map(&[narrow], &[Term::arg(0).cast(DType::F32)])?[0])
}

/// Each node as a term, or `None` if one is of an unknown kind.
fn terms(expr: &Expr) -> Option<Vec<Term>> {
    let mut terms = Vec::<Term>::new();
    for &(node, dtype) in expr.nodes() {
        terms.push(match node {
            ExprNode::Arg(arg) => Term::arg(arg),
            ExprNode::Constant(bytes) => Term::constant(dtype, dtype.read(&bytes[..dtype.size()])),
            ExprNode::Unary(op, x) => terms[x].unary(op),
            ExprNode::Binary(op, a, b) => terms[a].binary(op, &terms[b]),
            ExprNode::Select(condition, a, b) => terms[condition].select(&terms[a], &terms[b]),
            ExprNode::Cast(x) => terms[x].cast(dtype),
            _ => return None,
        });
    }
    Some(terms)
}
