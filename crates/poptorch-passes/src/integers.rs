//! Keeps 64-bit integers in 32 bits, and stops at one that does not fit.

use poptorch_ir::{Builder, Graph, GraphError, Node, Rewriter, Role, TensorId};
use poptorch_primitive::{Expr, FloatCheck, Map, Primitive, Term};
use poptorch_tensor::DType;

use crate::dead::remove_dead;
use crate::query::ty;

/// Narrows each such input, state and result of a primitive. Arithmetic is still done in 64 bits, so a value that
/// overflows is found where it is stored. The host sees the model's own types.
///
/// Constants stay wide, as the largest integer often stands for "none". So does whatever seeds random numbers.
pub(crate) fn narrow_integers(graph: &Graph) -> Result<Graph, GraphError> {
    let stays_wide = seeding(graph);
    let (mut rewriter, mut narrow) = (Rewriter::new(graph), vec![None; graph.tensor_count()]);
    for (id, node) in graph.nodes() {
        let mut inputs = rewriter.inputs(id);
        for (at, old) in node.inputs().iter().enumerate().filter(|&(at, _)| takes_any_integer(node, at)) {
            inputs[at] = narrow[old.index()].unwrap_or(inputs[at]);
        }
        match node.primitive() {
            Some(view @ Primitive::View(_)) => {
                if let Some(source) = narrow[node.inputs()[0].index()] {
                    let seen = rewriter.builder_for(id).primitive(view.clone(), &[source])?[0];
                    narrow[node.outputs()[0].index()] = Some(seen);
                }
                rewriter.copy(id);
                continue;
            }
            Some(primitive) => {
                let builder = rewriter.builder_for(id);
                let outputs = builder.primitive(reading(builder.graph(), primitive, &inputs)?, &inputs)?;
                rewriter.replace(id, &outputs);
            }
            None => rewriter.copy(id),
        }
        let is_exempt = |old: TensorId| stays_wide[old.index()] || graph.constant(old).is_some();
        for &old in node.outputs().iter().filter(|&&old| !is_exempt(old)) {
            let wide_type = ty(graph, old).dtype;
            let Some(dtype) = narrow_type(wide_type) else { continue };
            let wide = rewriter.get(old);
            let builder = rewriter.builder_for(id);
            let checked = checked(builder, wide, dtype)?;
            narrow[old.index()] = Some(checked);
            // An update has to name the state itself.
            if graph.state(old).is_none() {
                let widened = builder.map(&[checked], &[Term::arg(0).cast(wide_type)])?[0];
                rewriter.bind(old, widened);
            }
        }
    }
    remove_dead(&rewriter.finish()?)
}

fn narrow_type(dtype: DType) -> Option<DType> {
    match dtype {
        DType::I64 => Some(DType::I32),
        DType::U64 => Some(DType::U32),
        _ => None,
    }
}

fn checked(builder: &mut Builder, wide: TensorId, dtype: DType) -> Result<TensorId, GraphError> {
    let narrow = builder.map(&[wide], &[Term::arg(0).cast(dtype)])?[0];
    Ok(builder.primitive(FloatCheck::default().into(), &[narrow, wide])?[0])
}

fn takes_any_integer(node: &Node, input: usize) -> bool {
    match node.primitive() {
        Some(Primitive::Map(_)) => true,
        Some(Primitive::Gather(_) | Primitive::ScatterAdd(_) | Primitive::CrossEntropy(_)) => input == 1,
        Some(Primitive::GatherElements(_) | Primitive::Scatter(_)) => input == 1,
        _ => false,
    }
}

/// `primitive`, made to widen whichever of `inputs` have been narrowed.
fn reading(graph: &Graph, primitive: &Primitive, inputs: &[TensorId]) -> Result<Primitive, GraphError> {
    let dtypes: Vec<_> = inputs.iter().map(|&input| ty(graph, input).dtype).collect();
    let Primitive::Map(map) = primitive else { return Ok(primitive.clone()) };
    let args: Vec<_> = map.expr.args().iter().enumerate().map(|(at, &dtype)| Term::arg(at).cast(dtype)).collect();
    let expr = Expr::new(&dtypes, &map.expr.apply(&args))
        .map_err(|problem| GraphError::Op { op: primitive.name().into(), problem: Box::new(problem.into()) })?;
    Ok(Map::new(&map.shape, expr).into())
}

/// For each tensor, whether it is the random state, is mixed into it, or is made from it as another such state.
fn seeding(graph: &Graph) -> Vec<bool> {
    let is_seed = |tensor| graph.state(tensor).is_some_and(|state| state.role == Role::Random);
    let is_random = |node: &Node| matches!(node.primitive(), Some(Primitive::Random(_)));
    let (mut seeds, mut drawn_from) = (vec![false; graph.tensor_count()], Vec::new());
    for (_, node) in graph.nodes() {
        let follows = node.inputs().iter().any(|input| seeds[input.index()]);
        for &output in node.outputs() {
            seeds[output.index()] = is_seed(output) || (follows && ty(graph, output).dtype == DType::U64);
        }
        drawn_from.extend(node.inputs().iter().filter(|input| is_random(node) || seeds[input.index()]));
    }
    let is_mixed_in = graph.ancestors(drawn_from);
    for (_, node) in graph.nodes().filter(|(id, _)| is_mixed_in[id.index()]) {
        node.outputs().iter().for_each(|output| seeds[output.index()] = true);
    }
    seeds
}
