//! Letting a model that was exported for one batch size take others.

mod lanes;
mod lift;
mod rows;

use poptorch_ir::{Dim, Graph, GraphError, NodeKind, Rewriter};
use poptorch_tensor::TensorType;

use self::lift::Obstacle;
use crate::TrainError;

/// The number of rows that `graph` takes at a time, if any of its inputs fixes it.
pub fn fixed_batch_size(graph: &Graph) -> Option<usize> {
    graph.inputs().find_map(|(_, input)| input.dims.first()?.size())
}

/// `graph` with `rows` along the first axis of each input that leaves it open.
///
/// Some files declare an open batch but have one size built in. Once that is declared, [`open_batch`] can take it out.
pub fn fix_batch(graph: &Graph, rows: usize) -> Result<Graph, GraphError> {
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        match node.kind() {
            NodeKind::Input(input)
                if input.has_rank() && input.dims.first().is_some_and(|dim| dim.size().is_none()) =>
            {
                let dims = [Dim::Fixed(rows)].into_iter().chain(input.dims[1..].iter().cloned());
                let fixed = rewriter.builder_for(id).input(&input.name, input.dtype, dims)?;
                rewriter.replace(id, &[fixed]);
            }
            _ => rewriter.copy(id),
        }
    }
    rewriter.finish()
}

/// `graph`, made able to take `inputs`, whose first axes may hold another number of rows than it was exported for.
/// If it has a fixed batch size, the result's other axes are those of `inputs`.
///
/// The rows are followed through every op, also where they are merged with heads or positions. The size is taken out
/// of reshapes, expansions and slices, and out of constants that are the same for every row. A model is refused if any
/// op other than a batch norm lets one row affect another, or if a constant differs between rows. A size used only as
/// a number, as in `x / len(x)`, cannot be told from any other constant, and stays. From a batch of one, neither can
/// a constant that would differ between rows, such as `arange(len(x))`.
pub fn open_batch(graph: &Graph, inputs: &[(&str, TensorType)]) -> Result<Graph, TrainError> {
    let needed = inputs.iter().find_map(|(_, ty)| ty.shape.first().copied());
    let Some((fixed, needed)) = fixed_batch_size(graph).zip(needed) else { return Ok(graph.clone()) };
    let with_rows = |rows| -> Vec<_> {
        let resized = |ty: &TensorType| ty.shape.first().map_or(ty.shape.clone(), |_| ty.shape.with(0, rows));
        inputs.iter().map(|(name, ty)| (*name, TensorType::new(ty.dtype, resized(ty)))).collect()
    };
    let refusal = |reason| TrainError::FixedBatch { fixed, needed, reason };
    let misfit = |error: GraphError| match &error {
        GraphError::Op { op, .. } => {
            let op = op.split(" of ").next().unwrap_or_default();
            refusal(match error.needs_data() {
                true => format!("its {op} has a size that depends on the data"),
                false => format!("that size is built into its {op}"),
            })
        }
        _ => error.into(),
    };
    // This folds the arithmetic that gives reshapes their sizes, and reports what is wrong at any batch size as itself.
    let folded = graph.specialise(&with_rows(fixed));
    let folded = folded.map_err(|error| if error.needs_data() { misfit(error) } else { error.into() })?;
    // Specialising turns these into selections by a constant mask.
    let triangles = graph.nodes().filter(|(_, node)| node.kind().name() == "triangle");
    let triangles = triangles.filter_map(|(_, node)| folded.tensor(graph.name(node.outputs()[0])?).ok()).collect();
    let opened = lift::lift(&folded, fixed, triangles).map_err(|obstacle| match obstacle {
        Obstacle::Reason(reason) => refusal(reason),
        Obstacle::Graph(error) => misfit(error),
    })?;
    opened.specialise(&with_rows(fixed + 1)).map_err(misfit)?;
    Ok(opened)
}
