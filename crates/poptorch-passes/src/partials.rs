//! Products of 16-bit floats that keep their partial sums in 16 bits too.

use std::collections::HashSet;

use poptorch_ir::{Graph, GraphError, NodeKind, Rewriter};
use poptorch_primitive::{Primitive, Product};

use crate::query::{storage, ty};
use crate::widen::narrow_source;

/// Expands the ops, and narrows the partial sums of each `chosen` product of 16-bit floats.
pub(crate) fn expand_with_narrow_partials(
    graph: &Graph,
    chosen: impl Fn(&Product) -> bool,
) -> Result<Graph, GraphError> {
    // Once expanded, a model's own cast to `f32` looks like an op's widening of its operand, but it asks for `f32`.
    let (mut rewriter, mut own_casts) = (Rewriter::new(graph), HashSet::new());
    for (id, node) in graph.nodes() {
        rewriter.expand(id)?;
        if matches!(node.kind(), NodeKind::Op(op) if matches!(op.name(), "cast" | "cast_like")) {
            own_casts.insert(rewriter.get(node.outputs()[0]));
        }
    }
    let graph = &rewriter.finish()?;
    let narrow_type = |factor| {
        let source = narrow_source(graph, factor).filter(|_| !own_casts.contains(&storage(graph, factor)));
        source.map(|source| ty(graph, source).dtype)
    };
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        if let (Some(Primitive::Contraction(contraction)), &[a, b, ..]) = (node.primitive(), node.inputs())
            && let Some(narrow) = narrow_type(a).filter(|&of_a| narrow_type(b) == Some(of_a))
            && chosen(&contraction.product)
        {
            let inputs = rewriter.inputs(id);
            let outputs =
                rewriter.builder_for(id).primitive(contraction.clone().with_partials(narrow).into(), &inputs)?;
            rewriter.replace(id, &outputs);
        } else {
            rewriter.copy(id);
        }
    }
    rewriter.finish()
}
