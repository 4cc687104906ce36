//! Zeroed memory, straight from the system.

use std::ptr::NonNull;

use memmap2::MmapMut;

use crate::EngineError;

const HUGE_PAGE: usize = 2 << 20;

/// A run of zeroed bytes that starts on a page. A page takes memory only once it is touched.
#[derive(Debug)]
pub(crate) struct Pages {
    start: NonNull<u8>,
    bytes: usize,
    _mapping: MmapMut,
}

// SAFETY: `start` points into the mapping, which it owns.
unsafe impl Send for Pages {}

impl Pages {
    pub(crate) fn new(bytes: usize) -> Result<Self, EngineError> {
        // Huge pages spare a step its TLB misses, and spread it evenly over a physically indexed cache.
        let is_huge = cfg!(target_os = "linux") && bytes >= HUGE_PAGE / 2;
        let length = match is_huge {
            true => bytes.checked_next_multiple_of(HUGE_PAGE).and_then(|bytes| bytes.checked_add(HUGE_PAGE)),
            false => Some(bytes.max(1)),
        };
        let mapping = length.and_then(|length| MmapMut::map_anon(length).ok());
        let mut mapping = mapping.ok_or(EngineError::OutOfMemory { bytes })?;
        let skipped = if is_huge { mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        #[cfg(target_os = "linux")]
        if is_huge {
            // Only a hint, which a system without huge pages refuses.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, skipped, in_huge_pages(bytes));
        }
        Ok(Self { start: NonNull::from(&mut mapping[skipped..]).cast(), bytes, _mapping: mapping })
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes
    }

    /// The address of byte `offset`.
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(offset)
    }
}

/// A last huge page that is partly used wastes memory, and matters little beside several whole ones.
#[cfg(target_os = "linux")]
fn in_huge_pages(bytes: usize) -> usize {
    if bytes < 8 * HUGE_PAGE { bytes.next_multiple_of(HUGE_PAGE) } else { bytes / HUGE_PAGE * HUGE_PAGE }
}
