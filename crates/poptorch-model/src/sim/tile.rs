//! One tile's private memory.

use std::ops::Range;

use poptorch_tensor::{Tensor, TensorError, TensorType};

/// What fresh memory holds. It is NaN in every float type.
const POISON: u8 = 0xff;

/// Tells one step's writes from another's.
pub(super) type Stamp = u32;

const NEVER_WRITTEN: Stamp = 0;

/// The shares of variables and the operand buffers that one tile holds.
#[derive(Debug, Default)]
pub(super) struct Tile {
    /// By address.
    shares: Vec<Share>,
    free_addresses: Vec<usize>,
    share_bytes: usize,
    buffer_bytes: usize,
    peak_bytes: usize,
}

/// A tile's elements of one variable.
#[derive(Debug, Default)]
pub(super) struct Share {
    bytes: Vec<u8>,
    element_size: usize,
    /// When each element was last written. Only the simulator's checks know of it, so it is not counted.
    stamps: Vec<Stamp>,
    unwritten: usize,
}

impl Tile {
    /// Makes room for some elements, and returns their address. `None` if the host has no memory for them.
    pub(super) fn allocate(&mut self, elements: usize, element_size: usize) -> Option<usize> {
        let (bytes, stamps) = (filled(POISON, elements * element_size)?, filled(NEVER_WRITTEN, elements)?);
        self.share_bytes += bytes.len();
        self.note_peak();
        let address = self.free_addresses.pop().unwrap_or_else(|| {
            self.shares.push(Share::default());
            self.shares.len() - 1
        });
        self.shares[address] = Share { bytes, element_size, stamps, unwritten: elements };
        Some(address)
    }

    pub(super) fn free(&mut self, address: usize) {
        self.share_bytes -= std::mem::take(&mut self.shares[address]).bytes.len();
        self.free_addresses.push(address);
    }

    /// A buffer that takes up memory here until [`end_step`](Self::end_step).
    pub(super) fn buffer(&mut self, ty: TensorType) -> Result<Tensor, TensorError> {
        let buffer = poisoned(ty)?;
        self.buffer_bytes += buffer.bytes().len();
        self.note_peak();
        Ok(buffer)
    }

    pub(super) fn end_step(&mut self) {
        self.buffer_bytes = 0;
    }

    pub(super) fn share(&self, address: usize) -> &Share {
        &self.shares[address]
    }

    pub(super) fn share_mut(&mut self, address: usize) -> &mut Share {
        &mut self.shares[address]
    }

    pub(super) fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }

    pub(super) fn reset_peak(&mut self) {
        self.peak_bytes = self.share_bytes;
    }

    /// Sets the stamp of everything that has been written, so that the later ones can be used again.
    pub(super) fn restamp(&mut self, stamp: Stamp) {
        let stamps = self.shares.iter_mut().flat_map(|share| &mut share.stamps);
        stamps.filter(|old| **old != NEVER_WRITTEN).for_each(|old| *old = stamp);
    }

    fn note_peak(&mut self) {
        self.peak_bytes = self.peak_bytes.max(self.share_bytes + self.buffer_bytes);
    }
}

impl Share {
    /// Copies `elements` out, and says whether all had been written.
    #[inline]
    pub(super) fn read(&self, elements: Range<usize>, to: &mut [u8]) -> bool {
        to.copy_from_slice(&self.bytes[elements.start * self.element_size..elements.end * self.element_size]);
        self.unwritten == 0 || !self.stamps[elements].contains(&NEVER_WRITTEN)
    }

    /// Copies `elements` in, and says whether none had been written under this `stamp` already.
    #[inline]
    pub(super) fn write(&mut self, elements: Range<usize>, from: &[u8], stamp: Stamp) -> bool {
        self.bytes[elements.start * self.element_size..elements.end * self.element_size].copy_from_slice(from);
        let mut is_first = true;
        for old in &mut self.stamps[elements] {
            self.unwritten -= usize::from(*old == NEVER_WRITTEN);
            is_first &= *old != stamp;
            *old = stamp;
        }
        is_first
    }
}

/// A tensor that shows it if anything relies on what it starts with.
pub(super) fn poisoned(ty: TensorType) -> Result<Tensor, TensorError> {
    let mut tensor = Tensor::zeros(ty)?;
    tensor.bytes_mut().fill(POISON);
    Ok(tensor)
}

fn filled<T: Clone>(value: T, count: usize) -> Option<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).ok()?;
    values.resize(count, value);
    Some(values)
}
