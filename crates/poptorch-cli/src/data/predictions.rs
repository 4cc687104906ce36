//! A run's outputs as a table.

use std::path::Path;

use anyhow::{Result, ensure};
use poptorch_compiler::{Graph, Outputs, Tensor};
use poptorch_data::{Column, write_csv};

use super::Given;

pub(crate) fn is_table(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("csv") || end.eq_ignore_ascii_case("tsv"))
}

/// The score above which a model with one output for two classes means the second.
pub(crate) fn threshold(graph: &Graph) -> f64 {
    let mut floats = graph.outputs().filter(|&(_, output)| graph.ty(output).is_none_or(|ty| ty.dtype.is_float()));
    if floats.next().is_some_and(|(_, output)| poptorch_train::ends_in_sigmoid(graph, output)) { 0.5 } else { 0.0 }
}

/// Writes a row for each example: its file if it is an image, its likeliest class if there are any, and its outputs.
pub(crate) fn save(path: &Path, outputs: &Outputs, given: &Given, threshold: f64) -> Result<()> {
    let rows_of = |tensor: &Tensor| tensor.shape().first().copied().unwrap_or(1);
    let rows = outputs.iter().next().map_or(0, |(_, tensor)| rows_of(tensor));
    let mut columns = Vec::new();
    if given.image_files.len() == rows {
        columns.push(Column::Text("file".into(), given.image_files.clone()));
    }
    let (classes, mut is_scored) = (&given.preprocessing.classes, !given.preprocessing.classifies);
    let name_of = |class: usize| classes.get(class).cloned().unwrap_or_else(|| class.to_string());
    for (name, tensor) in outputs.iter() {
        ensure!(
            rows_of(tensor) == rows && tensor.shape().elements() > 0,
            "output `{name}` is {}, which makes no {rows} rows of a table; give --output a name that ends in .npz",
            tensor.ty()
        );
        let width = tensor.shape().elements() / rows;
        let is_first_float = tensor.dtype().is_float() && !std::mem::replace(&mut is_scored, true);
        let has_scores = is_first_float && (width == 1 || tensor.shape()[1..].contains(&width));
        if has_scores {
            let scores: Vec<_> = tensor.scalars().map(|score| score.to_f64()).collect();
            let labels =
                scores.chunks(width).map(|scores| likeliest(scores, threshold).map_or_else(String::new, name_of));
            columns.push(Column::Text("label".into(), labels.collect()));
        }
        let heading = |at: usize| match width {
            1 => name.to_owned(),
            _ => format!("{name}[{}]", if has_scores { name_of(at) } else { at.to_string() }),
        };
        columns.push(Column::Numbers((0..width).map(heading).collect(), tensor.clone()));
    }
    Ok(write_csv(path, &columns)?)
}

/// The first wins a tie. With a NaN there is no answer.
fn likeliest(scores: &[f64], threshold: f64) -> Option<usize> {
    match scores {
        _ if scores.iter().any(|score| score.is_nan()) => None,
        [score] => Some(usize::from(*score > threshold)),
        _ => (0..scores.len()).reduce(|best, class| if scores[class] > scores[best] { class } else { best }),
    }
}
