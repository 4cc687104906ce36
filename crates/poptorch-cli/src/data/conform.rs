//! Bringing an array to an input's shape, scale and element type.

use anyhow::{Result, bail};
use poptorch_data::Rows;
use poptorch_ir::{Dim, Input};
use poptorch_tensor::DType;

use super::preprocessing::Recipe;
use super::{Array, Kind};

pub(super) fn conform(array: &Array, input: &Input, recipe: &Recipe) -> Result<Rows> {
    let Some(mut rows) = reshaped(array, input)? else {
        bail!(
            "{} is {}, but input `{}` takes {input}; reshape or transpose it to that shape, with a row for each \
             example on the first axis",
            array.origin(),
            array.rows.ty(),
            input.name
        );
    };
    if let Some(scaling) = recipe.scaling() {
        rows = rows.scale(&scaling)?;
    }
    Ok(rows.cast(input.dtype, &array.origin())?)
}

/// Axes of size 1 may come and go. A table's row fills any shape, and bytes go between a row and a grey image.
fn reshaped(array: &Array, input: &Input) -> Result<Option<Rows>> {
    let (shape, dims) = (array.rows.shape(), &input.dims[..]);
    let agrees = dims.iter().zip(shape.iter()).skip(1).all(|(dim, &size)| dim.size().is_none_or(|n| n == size));
    if !input.has_rank() || (shape.rank() == dims.len() && agrees) {
        return Ok(Some(array.rows.clone()));
    }
    let Some((own, wanted)) = shape.get(1..).zip(dims.get(1..)) else { return Ok(None) };
    let squeezed = |sizes: &[usize]| sizes.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    // Open dimensions take the array's own sizes, in order.
    let mut spare = squeezed(own).into_iter();
    let sizes = wanted.iter().map(|dim| match Dim::size(dim) {
        Some(1) => Some(1),
        size => size.or(spare.next()),
    });
    let Some(sizes) = sizes.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let (from, to) = (squeezed(own), squeezed(&sizes));
    let is_flattening = from.len() + to.len() <= 3 && array.rows.dtype() == DType::U8;
    let elements = |sizes: &[usize]| sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
    let is_clear = from == to || (elements(&from) == elements(&to) && (array.kind != Kind::Array || is_flattening));
    Ok(is_clear.then(|| array.rows.reshape_rows(&sizes)).transpose()?)
}
