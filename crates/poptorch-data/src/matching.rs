//! Pairing the tensors of a file with those of a model, by name.

use std::collections::HashMap;
use std::fmt;

use poptorch_tensor::{Tensor, TensorType};

/// The tensors of `given` that `wanted` names, in its order and converted to its float types, and all that disagrees.
pub fn match_tensors<'a>(
    wanted: impl IntoIterator<Item = (&'a str, &'a TensorType)>,
    given: impl IntoIterator<Item = (String, Tensor)>,
) -> (Vec<(String, Tensor)>, Mismatch) {
    let mut given: HashMap<_, _> = given.into_iter().collect();
    let (mut matched, mut mismatch) = (Vec::new(), Mismatch::default());
    for (name, ty) in wanted {
        match given.remove(name).map(|tensor| convert(tensor, ty)) {
            Some(Ok(tensor)) => matched.push((name.into(), tensor)),
            Some(Err(reason)) => mismatch.misfits.push((name.into(), reason)),
            None => mismatch.missing.push(name.into()),
        }
    }
    mismatch.unexpected = given.into_keys().collect();
    mismatch.unexpected.sort();
    (matched, mismatch)
}

fn convert(tensor: Tensor, ty: &TensorType) -> Result<Tensor, String> {
    if tensor.ty() == ty {
        return Ok(tensor);
    }
    if *tensor.shape() != ty.shape || !tensor.dtype().is_float() || !ty.dtype.is_float() {
        return Err(format!("is {} but the model holds {ty}", tensor.ty()));
    }
    let converted = tensor.cast(ty.dtype).map_err(|error| format!("cannot be converted: {error}"))?;
    let mut pairs = tensor.scalars().zip(converted.scalars()).map(|(old, new)| (old.to_f64(), new.to_f64()));
    let overflow = pairs.find(|(old, new)| old.is_finite() && !new.is_finite());
    drop(pairs);
    overflow.map_or(Ok(converted), |(value, _)| Err(format!("holds {value:e}, too large for the model's {}", ty.dtype)))
}

/// How a file's tensors differ from a model's. It prints as an indented line for each name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The names that only the model has.
    pub missing: Vec<String>,
    /// The names that only the file has.
    pub unexpected: Vec<String>,
    /// The names whose tensors cannot take the place of the model's, each with the reason.
    pub misfits: Vec<(String, String)>,
}

impl Mismatch {
    /// Whether the two agree.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.missing.iter().try_for_each(|name| write!(f, "\n  `{name}` is missing from the file"))?;
        self.unexpected.iter().try_for_each(|name| write!(f, "\n  `{name}` is not in the model"))?;
        self.misfits.iter().try_for_each(|(name, reason)| write!(f, "\n  `{name}` {reason}"))
    }
}
