//! Tied weights that an exporter stored twice.

use std::collections::{HashMap, HashSet};

use poptorch_tensor::Tensor;

use super::fixed::is_made_up;
use super::purpose::Purpose;
use super::torch::{Signature, folded_from};
use super::uses::{has_purpose, uses};
use crate::proto::{ModelProto, NodeProto};

#[derive(Default)]
pub(super) struct Ties {
    /// The weights that now also stand for a transposed copy, although only their values show that they were tied.
    pub(super) guessed: Vec<String>,
    /// The embeddings that equal another matrix, and are trained apart from it.
    pub(super) duplicated: Vec<String>,
}

struct Matrix<'a> {
    name: &'a str,
    value: Tensor,
    is_table: bool,
    /// Whether the exporter may have computed it from another.
    is_derived: bool,
}

/// Replaces each matrix that the exporter made by transposing another with a `Transpose` of that.
pub(super) fn tie_again(model: &mut ModelProto, signature: Option<&Signature>, is_torch: bool) -> Ties {
    let (graph, uses) = (model.main(), uses(model));
    let matrices = graph.initializer.iter().filter(|tensor| tensor.is_float() && tensor.dims.len() == 2);
    let matrices = matrices.filter_map(|tensor| {
        let (name, uses) = (tensor.name(), uses.get(tensor.name())?);
        let is_table = has_purpose(uses, Purpose::Table);
        let is_derived = signature.map_or(!is_torch || is_made_up(name), |all| all.kind(name).is_none());
        let value = tensor.value().ok().filter(is_distinctive)?;
        Some(Matrix { name, value, is_table, is_derived: is_derived && has_purpose(uses, Purpose::Parameter) })
    });
    let matrices: Vec<_> = matrices.collect();
    // Transposing moves neither the first element nor the last.
    let mut alike = HashMap::<_, Vec<_>>::new();
    matrices.iter().for_each(|matrix| alike.entry(corners(&matrix.value)).or_default().push(matrix));
    let infos: HashMap<_, _> = graph.value_info.iter().map(|info| (info.name(), &**info)).collect();

    let (mut ties, mut nodes) = (Ties::default(), Vec::new());
    for copy in &matrices {
        let others = || alike[&corners(&copy.value)].iter().filter(|other| other.name != copy.name);
        let recorded: Option<Vec<_>> = infos.get(copy.name).and_then(|info| folded_from(info)).map(Iterator::collect);
        let may_be_source = |other: &&&Matrix| match &recorded {
            Some(sources) => sources.contains(&other.name),
            None => other.is_table || (is_torch && !other.is_derived),
        };
        let mut sources = others().filter(|_| copy.is_derived && !copy.is_table).filter(may_be_source);
        if let Some(source) = sources.find(|other| is_transpose(&other.value, &copy.value)) {
            ties.guessed.extend(recorded.is_none().then(|| source.name.into()));
            let (input, output) = (vec![source.name.into()], vec![copy.name.into()]);
            nodes.push(NodeProto { input, output, op_type: Some("Transpose".into()), ..NodeProto::default() });
        } else if copy.is_table && signature.is_none() && others().any(|other| other.value == copy.value) {
            ties.duplicated.push(copy.name.into());
        }
    }
    let (graph, gone) = (model.main_mut(), nodes.iter().map(|node| node.output[0].as_str()).collect::<HashSet<_>>());
    graph.initializer.retain(|tensor| !gone.contains(tensor.name()));
    graph.input.retain(|input| !gone.contains(input.name()));
    graph.node.splice(..0, nodes.into_iter().map(Into::into));
    ties
}

/// Whether it has too many different values to equal another matrix by chance, as ones or an identity might.
fn is_distinctive(value: &Tensor) -> bool {
    const FEWEST_VALUES: usize = 4;
    let mut seen = HashSet::new();
    value.bytes().chunks_exact(value.dtype().size()).any(|element| seen.insert(element) && seen.len() >= FEWEST_VALUES)
}

fn corners(value: &Tensor) -> (&[u8], &[u8], usize) {
    let (bytes, size) = (value.bytes(), value.dtype().size());
    (&bytes[..size], &bytes[bytes.len() - size..], bytes.len())
}

fn is_transpose(a: &Tensor, b: &Tensor) -> bool {
    a.dtype() == b.dtype()
        && a.shape().iter().rev().eq(b.shape().iter())
        && match a.dtype().size() {
            2 => is_transpose_of::<2>(a, b),
            4 => is_transpose_of::<4>(a, b),
            _ => is_transpose_of::<8>(a, b),
        }
}

fn is_transpose_of<const SIZE: usize>(a: &Tensor, b: &Tensor) -> bool {
    /// So many rows of `a` stay in the cache while their columns are read.
    const BAND: usize = 32;
    let (rows, columns) = (a.shape()[0], a.shape()[1]);
    let (a, b) = (a.bytes().as_chunks::<SIZE>().0, b.bytes().as_chunks::<SIZE>().0);
    (0..rows).step_by(BAND).all(|first| {
        let band = || first..rows.min(first + BAND);
        (0..columns).all(|column| band().all(|row| a[row * columns + column] == b[column * rows + row]))
    })
}
