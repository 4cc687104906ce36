//! Bringing an array to the element type and the scale that a model takes.

use std::ops::{Div, Sub};

use poptorch_tensor::{DType, Element, Scalar, Tensor, TensorType};

use crate::{DataError, Rows};

/// Turns each value `x` into `(x / divisor - mean) / deviation`, as torchvision's `ToTensor` and `Normalize` do.
///
/// The lists are empty, or have one entry, or one for each channel. Channels are on axis 1, or else on the last.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Scaling {
    /// Such as 255, for pixels.
    pub divisor: Option<f64>,
    /// What is subtracted next.
    pub mean: Vec<f64>,
    /// What that is divided by.
    pub deviation: Vec<f64>,
}

impl Rows {
    /// The same values as `dtype`. Floats may be rounded. A value that cannot be held is an error, which for a streamed
    /// array comes when its row is read; `name` is what that calls the array.
    pub fn cast(&self, dtype: DType, name: &str) -> Result<Self, DataError> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let name = name.to_owned();
        self.map(TensorType::new(dtype, self.shape()), move |tensor, rows| {
            let converted = cast(&tensor, dtype)?;
            let Some((at, value)) = first_lost(&tensor, &converted) else { return Ok(converted) };
            let row = at / (tensor.shape().elements() / tensor.shape().first().unwrap_or(&1));
            Err(DataError::Unrepresentable {
                name: name.clone(),
                row: rows.map_or(row, |rows| rows[row]),
                value,
                dtype,
            })
        })
    }

    /// The values under `scaling`, as `f64` if they are that, and otherwise as `f32`.
    pub fn scale(&self, scaling: &Scaling) -> Result<Self, DataError> {
        let shape = self.shape();
        // For each list, how many neighbouring elements share an entry.
        let run = |list: &[f64]| match list.len() {
            0 | 1 => Ok(usize::MAX),
            count if shape.get(1) == Some(&count) => Ok(shape[2..].iter().product::<usize>().max(1)),
            count if shape.rank() > 1 && shape.last() == Some(&count) => Ok(1),
            count => Err(DataError::Channels { count, shape: shape.clone() }),
        };
        let (runs, scaling) = ([run(&scaling.mean)?, run(&scaling.deviation)?], scaling.clone());
        let dtype = if self.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        self.map(TensorType::new(dtype, shape), move |tensor, _| {
            let mut tensor = cast(&tensor, dtype)?;
            match dtype {
                DType::F64 => scaling.apply(tensor.values_mut()?, runs, |value| value),
                _ => scaling.apply(tensor.values_mut()?, runs, |value| value as f32),
            }
            Ok(tensor)
        })
    }
}

impl Scaling {
    fn apply<T: Copy + Sub<Output = T> + Div<Output = T>>(&self, values: &mut [T], runs: [usize; 2], of: fn(f64) -> T) {
        let mut each = |list: &[f64], run: usize, subtracts: bool| {
            for (part, by) in values.chunks_mut(run).zip(list.iter().map(|&by| of(by)).cycle()) {
                part.iter_mut().for_each(|value| *value = if subtracts { *value - by } else { *value / by });
            }
        };
        each(self.divisor.as_slice(), usize::MAX, false);
        each(&self.mean, runs[0], true);
        each(&self.deviation, runs[1], false);
    }
}

/// The commonest conversions run as plain loops, since streamed data goes through them in every epoch.
fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor, DataError> {
    fn to_f32<T: Element>(tensor: &Tensor, convert: impl Fn(T) -> f32) -> Result<Tensor, DataError> {
        let mut floats = Tensor::zeros(TensorType::new(DType::F32, tensor.shape()))?;
        floats.values_mut()?.iter_mut().zip(tensor.values()?).for_each(|(to, &from)| *to = convert(from));
        Ok(floats)
    }
    match (tensor.dtype(), dtype) {
        (DType::U8, DType::F32) => to_f32::<u8>(tensor, f32::from),
        (DType::F64, DType::F32) => to_f32(tensor, |value: f64| value as f32),
        _ => Ok(tensor.cast(dtype)?),
    }
}

fn first_lost(old: &Tensor, new: &Tensor) -> Option<(usize, Scalar)> {
    if new.values::<f32>().is_ok_and(|values| values.iter().fold(true, |all, value| all & value.is_finite())) {
        return None;
    }
    let mut pairs = old.scalars().zip(new.scalars()).enumerate();
    pairs.find(|&(_, (old, held))| !holds(new.dtype(), old, held)).map(|(at, (old, _))| (at, old))
}

/// Whether `held`, which is `value` as a `dtype`, is the same up to a float's rounding.
pub(crate) fn holds(dtype: DType, value: Scalar, held: Scalar) -> bool {
    match (value, held) {
        _ if dtype.is_float() => held.to_f64().is_finite() || !value.to_f64().is_finite(),
        (Scalar::Int(value), Scalar::Int(held)) => value == held,
        _ => value.to_f64() == held.to_f64(),
    }
}
