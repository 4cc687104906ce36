//! Finding NaN and infinity, to name the cause of a run that fails.

use poptorch_data::Dataset;
use poptorch_tensor::Tensor;

/// The first input in memory, and its first row, that holds either.
pub(crate) fn first_non_finite(inputs: &Dataset) -> Option<(String, usize)> {
    inputs.iter().find_map(|(name, array)| Some((name.into(), non_finite_row(array.in_memory()?)?)))
}

/// The first row that holds either. A scalar has only row 0.
pub(crate) fn non_finite_row(tensor: &Tensor) -> Option<usize> {
    let position = match tensor.values::<f32>() {
        Ok(values) => values.iter().position(|value| !value.is_finite()),
        Err(_) if tensor.dtype().is_float() => tensor.scalars().position(|value| !value.to_f64().is_finite()),
        Err(_) => None,
    };
    Some(position? / (tensor.shape().elements() / tensor.shape().first().unwrap_or(&1)))
}
