//! Keeps `f16` and `bf16` on the vector path, where they can be loaded, rounded and stored but not computed with.

use poptorch_ir::{Builder, Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::{Expr, ExprNode, Map, Primitive, Reduce, Term};
use poptorch_tensor::DType;

use crate::query::{made_by, storage, ty, view_chain, view_of};
use crate::views::add_view;

/// Makes each map and reduction compute in `f32`, round at its outputs, and read 16-bit tensors themselves rather than
/// widened copies.
pub(crate) fn widen(graph: &Graph) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        let Some(primitive @ (Primitive::Map(Map { expr, .. }) | Primitive::Reduce(Reduce { expr, .. }))) =
            node.primitive()
        else {
            rewriter.copy(id);
            continue;
        };
        let sources: Vec<_> = node.inputs().iter().map(|&input| narrow_source(graph, input)).collect();
        let is_affected = sources.iter().any(Option::is_some) || expr.nodes().iter().any(|&(_, ty)| ty.is_half());
        let Some(values) = is_affected.then(|| widened_outputs(expr)).flatten() else {
            rewriter.copy(id);
            continue;
        };
        let mut inputs = rewriter.inputs(id);
        for ((input, &old), source) in inputs.iter_mut().zip(node.inputs()).zip(sources) {
            if let Some(source) = source.map(|source| rewriter.get(source)) {
                *input = replay_views(graph, old, source, rewriter.builder_for(id))?;
            }
        }
        let outputs = add_widened(rewriter.builder_for(id), primitive, &inputs, values)?;
        rewriter.replace(id, &outputs);
    }
    rewriter.finish()
}

pub(crate) fn has_narrow_floats(graph: &Graph) -> bool {
    graph.nodes().flat_map(|(_, node)| node.outputs()).any(|&tensor| ty(graph, tensor).dtype.is_half())
}

/// The 16-bit tensor of which `tensor` is a widened copy, or a view of one.
pub(crate) fn narrow_source(graph: &Graph, tensor: TensorId) -> Option<TensorId> {
    let (Primitive::Map(map), &[source]) = made_by(graph, storage(graph, tensor))? else { return None };
    let widens =
        matches!(*map.expr.nodes(), [(ExprNode::Arg(0), from), (ExprNode::Cast(0), DType::F32)] if from.is_half());
    (widens && map.expr.outputs() == [1]).then_some(source)
}

/// `source` seen through the views that make the `old` tensor.
fn replay_views(graph: &Graph, old: TensorId, source: TensorId, builder: &mut Builder) -> Result<TensorId, GraphError> {
    let views: Vec<_> = view_chain(graph, old).filter_map(|at| view_of(graph, at)).collect();
    views.into_iter().rev().try_fold(source, |tensor, (view, _)| add_view(builder, view.clone(), tensor))
}

fn add_widened(
    builder: &mut Builder,
    primitive: &Primitive,
    inputs: &[TensorId],
    outputs: Vec<Value>,
) -> Result<Vec<TensorId>, GraphError> {
    let dtypes: Vec<_> = inputs.iter().map(|&input| ty(builder.graph(), input).dtype).collect();
    let flatten = |terms: &[Term]| {
        Expr::new(&dtypes, terms)
            .map_err(|problem| GraphError::Op { op: primitive.name().into(), problem: Box::new(problem.into()) })
    };
    match primitive {
        Primitive::Reduce(reduce) => {
            let wide = Reduce::new(reduce.reduction, &reduce.axes, flatten(std::slice::from_ref(&outputs[0].wide))?);
            let totals = builder.primitive(wide.into(), inputs)?;
            match reduce.expr.output_types().find(|&dtype| dtype.is_half()) {
                Some(narrow) => builder.map(&totals, &[Term::arg(0).cast(narrow)]),
                None => Ok(totals),
            }
        }
        Primitive::Map(map) => {
            let terms: Vec<_> = outputs.iter().map(|value| value.stored.clone()).collect();
            builder.primitive(Map::new(&map.shape, flatten(&terms)?).into(), inputs)
        }
        other => builder.primitive(other.clone(), inputs),
    }
}

/// One node of an expression.
#[derive(Clone)]
pub(crate) struct Value {
    /// What other nodes read: in `f32` if its own type is narrower.
    wide: Term,
    /// In its own type.
    pub(crate) stored: Term,
    /// What `stored` is rounded from, if it is 16 bits wide and may be inexact.
    pub(crate) unrounded: Option<Term>,
}

/// `None` if there is a kind of node that this pass does not know.
pub(crate) fn widened_outputs(expr: &Expr) -> Option<Vec<Value>> {
    let mut values = Vec::<Value>::new();
    for &(node, dtype) in expr.nodes() {
        let working = if dtype.is_half() { DType::F32 } else { dtype };
        let converted =
            |from: Term, unrounded| Value { wide: from.cast(dtype).cast(working), stored: from.cast(dtype), unrounded };
        let computed =
            |wide: Term| Value { stored: wide.cast(dtype), unrounded: dtype.is_half().then(|| wide.clone()), wide };
        let wide = |operand: usize| &values[operand].wide;
        values.push(match node {
            // The cast widens an operand that has taken the place of its widened copy.
            ExprNode::Arg(arg) => converted(Term::arg(arg), None),
            ExprNode::Constant(bytes) => {
                let value = dtype.read(&bytes[..dtype.size()]);
                Value { wide: Term::constant(working, value), stored: Term::constant(dtype, value), unrounded: None }
            }
            ExprNode::Cast(x) => {
                // An integer reaches the vector path by way of `f32`; an `f64` must not be rounded twice.
                let from = if expr.nodes()[x].1 == DType::F64 { wide(x).clone() } else { wide(x).cast(working) };
                converted(from.clone(), dtype.is_half().then_some(from))
            }
            ExprNode::Unary(op, x) => computed(wide(x).unary(op)),
            ExprNode::Binary(op, a, b) => computed(wide(a).binary(op, wide(b))),
            ExprNode::Select(condition, a, b) => {
                let exact = |at: usize| values[at].unrounded.as_ref().unwrap_or(wide(at)).cast(working);
                let unrounded = dtype.is_half().then(|| wide(condition).select(exact(a), exact(b)));
                let wide = wide(condition).select(wide(a), wide(b));
                Value { stored: unrounded.as_ref().unwrap_or(&wide).cast(dtype), unrounded, wide }
            }
            _ => return None,
        });
    }
    Some(expr.outputs().iter().map(|&output| values[output].clone()).collect())
}
