//! An array that may be too large for memory.

use std::fmt;
use std::sync::Arc;

use poptorch_tensor::{DType, Shape, Tensor, TensorError, TensorType};

use crate::DataError;

/// Data of up to so many bytes is read whole. Anything larger is read batch by batch.
pub(crate) const IN_MEMORY: usize = 64 << 20;

type Load = dyn Fn(&[usize]) -> Result<Tensor, DataError> + Send + Sync;

/// An array with an example in each row of its first axis. It is a [`Tensor`], or is *streamed*: read as it is needed.
///
/// Clones are cheap.
#[derive(Clone)]
pub struct Rows {
    ty: TensorType,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Memory(Tensor),
    /// With the number that `load` knows each row by, unless that is its own.
    Elsewhere {
        load: Arc<Load>,
        numbers: Option<Arc<[usize]>>,
    },
}

impl Rows {
    /// An array of type `ty`, of which `load` gives the rows whose numbers it is given. Any thread may call it.
    pub fn streamed(
        ty: TensorType,
        load: impl Fn(&[usize]) -> Result<Tensor, DataError> + Send + Sync + 'static,
    ) -> Self {
        Self { ty, place: Place::Elsewhere { load: Arc::new(load), numbers: None } }
    }

    /// The element type and shape of the whole.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The size along each axis.
    pub fn shape(&self) -> &Shape {
        &self.ty.shape
    }

    /// The type of a batch of so many `rows`. That of a scalar is its own.
    pub(crate) fn batch_type(&self, rows: usize) -> TensorType {
        let sizes = self.shape().iter().enumerate().map(|(axis, &size)| if axis == 0 { rows } else { size });
        TensorType::new(self.dtype(), sizes.collect::<Shape>())
    }

    /// The tensor, unless it is streamed.
    pub fn in_memory(&self) -> Option<&Tensor> {
        match &self.place {
            Place::Memory(tensor) => Some(tensor),
            Place::Elsewhere { .. } => None,
        }
    }

    /// All of it.
    pub fn read(&self) -> Result<Tensor, DataError> {
        self.in_memory().cloned().map_or_else(|| self.select(&(0..self.count()).collect::<Vec<_>>()), Ok)
    }

    /// The rows with these numbers, in that order.
    pub fn select(&self, rows: &[usize]) -> Result<Tensor, DataError> {
        let load = match &self.place {
            Place::Memory(tensor) => return Ok(tensor.select_rows(rows)?),
            Place::Elsewhere { load, .. } => load,
        };
        if let Some(&row) = rows.iter().find(|&&row| row >= self.count()) {
            return Err(TensorError::RowOutOfRange { row, shape: self.shape().clone() }.into());
        }
        let (tensor, expected) = (load(&self.first_numbers(rows))?, self.batch_type(rows.len()));
        match *tensor.ty() == expected {
            true => Ok(tensor),
            false => Err(DataError::WrongRows { expected: expected.into(), found: tensor.ty().clone().into() }),
        }
    }

    /// What stands for it in a hash: all of it, or evenly spaced rows of an array of over 64 MiB.
    pub fn sample(&self) -> Result<Tensor, DataError> {
        match self.ty.bytes()? {
            ..=IN_MEMORY => self.read(),
            bytes => self.select(&(0..self.count()).step_by(bytes.div_ceil(IN_MEMORY / 4)).collect::<Vec<_>>()),
        }
    }

    /// The same rows, each under another `shape`.
    pub fn reshape_rows(&self, shape: &[usize]) -> Result<Self, DataError> {
        let (dtype, shape) = (self.dtype(), Shape::from([&[self.count()], shape].concat()));
        self.map(TensorType::new(dtype, &shape), move |tensor, rows| {
            Ok(tensor.reshape(shape.with(0, rows.map_or(shape[0], <[_]>::len)))?)
        })
    }

    /// The numbers that `rows` had before a streamed array was [split](crate::Dataset::split).
    pub fn first_numbers(&self, rows: &[usize]) -> Vec<usize> {
        match &self.place {
            Place::Elsewhere { numbers: Some(numbers), .. } => rows.iter().map(|&row| numbers[row]).collect(),
            _ => rows.into(),
        }
    }

    pub(crate) fn subset(&self, rows: &[usize]) -> Result<Self, DataError> {
        let Place::Elsewhere { load, .. } = &self.place else { return Ok(self.select(rows)?.into()) };
        let place = Place::Elsewhere { load: Arc::clone(load), numbers: Some(self.first_numbers(rows).into()) };
        Ok(Self { ty: self.batch_type(rows.len()), place })
    }

    /// The array of type `ty` that `change` makes, which is given all of this one, or some rows and their numbers.
    pub(crate) fn map(
        &self,
        ty: TensorType,
        change: impl Fn(Tensor, Option<&[usize]>) -> Result<Tensor, DataError> + Send + Sync + 'static,
    ) -> Result<Self, DataError> {
        if let Some(tensor) = self.in_memory()
            && ty.bytes()? <= IN_MEMORY.max(tensor.bytes().len())
        {
            return Ok(change(tensor.clone(), None)?.into());
        }
        let before = self.clone();
        Ok(Self::streamed(ty, move |rows| change(before.select(rows)?, Some(rows))))
    }

    fn count(&self) -> usize {
        self.shape().first().copied().unwrap_or(0)
    }
}

impl From<Tensor> for Rows {
    fn from(tensor: Tensor) -> Self {
        Self { ty: tensor.ty().clone(), place: Place::Memory(tensor) }
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.in_memory() {
            Some(tensor) => tensor.fmt(f),
            None => write!(f, "{} (streamed)", self.ty),
        }
    }
}
