//! Where a step's outputs go.

use poptorch_tensor::{Tensor, TensorType};

use crate::table::Table;
use crate::{Buffer, BufferMut, Outputs, StreamError};

/// Memory for a step's outputs: [`Outputs`], which makes its own, or [`OutputBuffers`], which is the caller's.
pub trait Destination: sealed::Sealed {
    /// The bytes of each of the `wanted` outputs, with its position among them. An error leaves every byte as it was.
    fn lend<'a>(
        &'a mut self,
        wanted: &[(String, TensorType)],
    ) -> Result<impl Iterator<Item = (usize, &'a mut [u8])>, StreamError>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::Outputs {}
    impl Sealed for super::OutputBuffers<'_> {}
}

/// Keeps its tensors if they already have the right names and types.
impl Destination for Outputs {
    #[inline]
    fn lend<'a>(
        &'a mut self,
        wanted: &[(String, TensorType)],
    ) -> Result<impl Iterator<Item = (usize, &'a mut [u8])>, StreamError> {
        if !self.iter().map(|(name, value)| (name, value.ty())).eq(wanted.iter().map(|(name, ty)| (&**name, ty))) {
            let fresh = wanted.iter().map(|(name, ty)| Tensor::zeros(ty.clone()).map(|value| (name, value)));
            *self = fresh.collect::<Result<_, _>>()?;
        }
        Ok(self.iter_mut().map(|(_, value)| value.bytes_mut()).enumerate())
    }
}

/// The caller's own memory for each output of a step, by name. The step writes it where it is.
///
/// Making one with up to four buffers allocates nothing.
#[derive(Debug, Default)]
pub struct OutputBuffers<'a> {
    buffers: Table<'a, BufferMut<'a>, 4>,
}

impl<'a> OutputBuffers<'a> {
    /// No buffers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// These buffers and one more, as by [`set`](Self::set).
    #[must_use]
    pub fn output(mut self, name: &'a str, buffer: BufferMut<'a>) -> Self {
        self.set(name, buffer);
        self
    }

    /// Gives the output `name` a buffer, in place of any that it had.
    pub fn set(&mut self, name: &'a str, buffer: BufferMut<'a>) {
        self.buffers.set(name, buffer);
    }

    /// The buffer of the output `name`.
    pub fn get(&self, name: &str) -> Option<Buffer<'_>> {
        self.buffers.get(name).map(BufferMut::as_buffer)
    }
}

impl Destination for OutputBuffers<'_> {
    fn lend<'a>(
        &'a mut self,
        wanted: &[(String, TensorType)],
    ) -> Result<impl Iterator<Item = (usize, &'a mut [u8])>, StreamError> {
        let position = |name: &str| wanted.iter().position(|(known, _)| known == name);
        if let Some((name, _)) = self.buffers.iter().find(|(name, _)| position(name).is_none()) {
            let known = wanted.iter().map(|(name, _)| name.clone()).collect();
            return Err(StreamError::UnknownOutput { name: name.into(), known });
        }
        for (name, ty) in wanted {
            let missing = || StreamError::MissingBuffer { name: name.clone(), expected: ty.clone().into() };
            self.get(name).ok_or_else(missing)?.check_type(name, ty)?;
        }
        Ok(self.buffers.iter_mut().filter_map(move |(name, buffer)| Some((position(name)?, buffer.bytes_mut()))))
    }
}
