use crate::{Buffer, BufferMut, StreamError};

/// The caller's own memory for a model's weights or buffers, by name, in the order in which it was registered.
///
/// Nothing moves between it and a session but on an explicit copy.
#[derive(Debug, Default)]
pub struct WeightsIo<'a> {
    buffers: Vec<(&'a str, BufferMut<'a>)>,
}

impl<'a> WeightsIo<'a> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the memory of the weight `name`, which must not have any yet.
    pub fn register(&mut self, name: &'a str, buffer: BufferMut<'a>) -> Result<(), StreamError> {
        if self.get(name).is_some() {
            return Err(StreamError::RegisteredTwice { name: name.into() });
        }
        self.buffers.push((name, buffer));
        Ok(())
    }

    /// Gives the weight `name` other memory of the same type and shape, and returns what it had.
    pub fn replace(&mut self, name: &str, buffer: BufferMut<'a>) -> Result<BufferMut<'a>, StreamError> {
        let entry = self.buffers.iter_mut().find(|(known, _)| *known == name);
        let (_, old) = entry.ok_or_else(|| StreamError::NotRegistered { name: name.into() })?;
        buffer.as_buffer().check_type(name, &old.as_buffer().ty())?;
        Ok(std::mem::replace(old, buffer))
    }

    /// The memory of the weight `name`.
    pub fn get(&self, name: &str) -> Option<Buffer<'_>> {
        self.iter().find(|(known, _)| *known == name).map(|(_, buffer)| buffer)
    }

    /// The weights with their names, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&'a str, Buffer<'_>)> {
        self.buffers.iter().map(|(name, buffer)| (*name, buffer.as_buffer()))
    }

    /// The weights' bytes for writing, with their names, in order.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&'a str, &mut [u8])> {
        self.buffers.iter_mut().map(|(name, buffer)| (*name, buffer.bytes_mut()))
    }
}
