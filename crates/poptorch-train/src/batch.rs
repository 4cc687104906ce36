//! Letting a model that was exported for one batch size take others.

use poptorch_ir::{Dim, Graph, GraphError, Node, NodeKind, Rewriter, ZeroSize};
use poptorch_tensor::TensorType;

use crate::TrainError;

/// The number of rows that `graph` takes at a time, if any of its inputs fixes it.
pub fn fixed_batch_size(graph: &Graph) -> Option<usize> {
    graph.inputs().find_map(|(_, input)| input.dims.first()?.size())
}

/// `graph`, made able to take `inputs`, whose first axes may hold another number of rows than it was exported for.
/// If it has a fixed batch size, the result's other axes are those of `inputs`.
///
/// An exporter writes the batch size into the inputs and into reshapes; both are undone. It may also hide in a
/// constant, as in `x.sum(0) / len(x)`, so a model with any op that uses up the rows' axis is refused. A size used
/// only as a number, as in `x / len(x)`, cannot be told from any other constant, and stays.
pub fn open_batch(graph: &Graph, inputs: &[(&str, TensorType)]) -> Result<Graph, TrainError> {
    let needed = inputs.iter().find_map(|(_, ty)| ty.shape.first().copied());
    let Some((fixed, needed)) = fixed_batch_size(graph).zip(needed) else { return Ok(graph.clone()) };
    let with_rows = |rows| -> Vec<_> {
        let resized = |ty: &TensorType| ty.shape.first().map_or(ty.shape.clone(), |_| ty.shape.with(0, rows));
        inputs.iter().map(|(name, ty)| (*name, TensorType::new(ty.dtype, resized(ty)))).collect()
    };
    // This folds the arithmetic that gives reshapes their sizes, and reports what is wrong at any batch size as itself.
    let folded = graph.specialise(&with_rows(fixed))?;
    let refusal = |reason| TrainError::FixedBatch { fixed, needed, reason };
    let opened = rewrite(&folded, fixed)?;
    // Both sizes are above 1, so that nothing is squeezed away or broadcast by accident.
    let [few, many] = [fixed + 1, fixed + 2].map(|rows| opened.specialise(&with_rows(rows)));
    let misfit = |error| match error {
        GraphError::Op { op, .. } => {
            refusal(format!("that size is built into its {}", op.split(" of ").next().unwrap_or_default()))
        }
        other => other.into(),
    };
    let (few, many) = (few.map_err(misfit)?, many.map_err(misfit)?);
    for (a, b) in ops(&few).zip(ops(&many)) {
        let differ = |a: &[_], b: &[_]| a.iter().zip(b).any(|(&a, &b)| few.ty(a) != many.ty(b));
        if differ(a.inputs(), b.inputs()) && !differ(a.outputs(), b.outputs()) {
            let layer = a.label().map_or_else(String::new, |label| format!(" `{label}`"));
            return Err(refusal(format!("its {}{layer} combines the rows", a.kind().name())));
        }
    }
    Ok(opened)
}

fn ops(graph: &Graph) -> impl Iterator<Item = &Node> {
    graph.nodes().map(|(_, node)| node).filter(|node| matches!(node.kind(), NodeKind::Op(_)))
}

fn rewrite(graph: &Graph, fixed: usize) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(graph);
    // Whether each tensor depends on an input. A weight that happens to have `fixed` rows is left alone.
    let mut is_data = vec![false; graph.tensor_count()];
    for (id, node) in graph.nodes() {
        let reads_data = matches!(node.kind(), NodeKind::Input(_)) || node.inputs().iter().any(|x| is_data[x.index()]);
        node.outputs().iter().for_each(|output| is_data[output.index()] = reads_data);
        let operands = rewriter.inputs(id);
        let g = rewriter.builder_for(id);
        let output = match (node.kind(), reshape_sizes(graph, node, fixed).filter(|_| reads_data)) {
            (NodeKind::Input(input), _) => {
                let rows = input.dims.first().map(|_| Dim::Any);
                g.input(&input.name, input.dtype, rows.into_iter().chain(input.dims.iter().skip(1).cloned()))?
            }
            (_, Some(sizes)) => g.reshape_with(operands[0], &sizes[..], ZeroSize::Copied)?,
            _ => {
                rewriter.reapply(id)?;
                continue;
            }
        };
        rewriter.replace(id, &[output]);
    }
    rewriter.finish()
}

/// New sizes for a reshape whose first size is a constant. All but a copied first one are spelled out, so if the rows
/// are anywhere else, the reshape fails rather than mixing them.
fn reshape_sizes(graph: &Graph, node: &Node, fixed: usize) -> Option<Vec<i64>> {
    let (&[x, sizes], "reshape") = (node.inputs(), node.kind().name()) else { return None };
    let first = graph.constant(sizes)?.scalars().next()?.to_i128();
    let (from, to) = (&graph.ty(x)?.shape, &graph.ty(node.outputs()[0])?.shape);
    if first <= 0 || to.elements() == 0 {
        return None;
    }
    let mut sizes: Vec<_> = to.iter().map(|&size| size as i64).collect();
    if from.first() == Some(&to[0]) && to[0] % fixed == 0 {
        sizes[0] = 0;
    }
    Some(sizes)
}
