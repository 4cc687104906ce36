//! Stochastic rounding: a value goes to one of its two 16-bit neighbours, to each the more often the nearer it is.

use poptorch_ir::{Builder, Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::{Distribution, Primitive, Random, Term, UnaryOp};
use poptorch_tensor::DType;

use crate::query::ty;
use crate::widen::widened_outputs;

/// The keys of a model's own random ops count up from 0, and stay below this.
const FIRST_KEY: u64 = 1 << 63;

/// Makes each map round stochastically where it stores a wider float as an `f16` or a `bf16`.
///
/// After [`widen`](crate::widen::widen), that is wherever a 16-bit result is rounded.
pub(crate) fn round_stochastically(graph: &Graph) -> Result<Graph, GraphError> {
    let mut builder = Builder::from(graph.clone());
    let state = builder.random_state()?;
    let graph = &builder.finish();
    // An update that is a program of its own has no loss, and the same step number as its last micro-batch.
    let (mut rewriter, mut key) = (Rewriter::new(graph), FIRST_KEY | u64::from(graph.loss().is_none()) << 62);
    rewriter.copy(graph.producer(state));
    for (id, node) in graph.nodes().filter(|(id, _)| *id != graph.producer(state)) {
        let values = match node.primitive() {
            Some(Primitive::Map(map)) => widened_outputs(&map.expr).unwrap_or_default(),
            _ => Vec::new(),
        };
        if node.inputs().is_empty() || values.iter().all(|value| value.unrounded.is_none()) {
            rewriter.copy(id);
            continue;
        }
        let terms: Vec<_> = values.into_iter().map(|value| value.unrounded.unwrap_or(value.stored)).collect();
        let (inputs, state) = (rewriter.inputs(id), rewriter.get(state));
        let builder = rewriter.builder_for(id);
        let mut outputs = builder.map(&inputs, &terms)?;
        for (output, &old) in outputs.iter_mut().zip(node.outputs()) {
            let wanted = ty(graph, old);
            if ty(builder.graph(), *output).dtype != wanted.dtype {
                key += 1;
                let noise = Random::new(&wanted.shape, Distribution::Uniform, key);
                let noise = builder.primitive(noise.into(), &[state])?[0];
                *output = round(builder, *output, noise, wanted.dtype)?;
            }
        }
        rewriter.replace(id, &outputs);
    }
    rewriter.finish()
}

fn round(builder: &mut Builder, x: TensorId, noise: TensorId, narrow: DType) -> Result<TensorId, GraphError> {
    // For `bf16` the spacing stops at the least normal `f32`, as a step counts anything smaller as zero.
    let (fraction_bits, least, greatest) = if narrow == DType::F16 { (10, -14, 15) } else { (7, -119, 127) };
    let (value, chance) = (Term::arg(0), Term::arg(1).cast(ty(builder.graph(), x).dtype));
    let binade = value.unary(UnaryOp::Binade).max(2_f64.powi(least)).min(2_f64.powi(greatest));
    let spacing = binade * 2_f64.powi(-fraction_bits);
    let steps = value / &spacing;
    let below = steps.unary(UnaryOp::Floor);
    let chosen = chance.less(steps - &below).select(&below + 1.0, &below);
    Ok(builder.map(&[x, noise], &[(chosen * spacing).cast(narrow)])?[0])
}
