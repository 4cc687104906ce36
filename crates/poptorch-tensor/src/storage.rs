//! Zeroed, aligned memory for a tensor's elements.

use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// A cache line, so that no vector load of a tensor's start straddles two.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; 64]);

/// At least as many bytes as were asked for.
pub(crate) enum Storage {
    Heap(Vec<Line>),
    /// A mapping, and where in it the first huge page starts. Those spare a step its misses in the address cache.
    Pages(MmapMut, usize),
}

impl Storage {
    /// `None` if the memory cannot be had.
    pub(crate) fn zeroed(bytes: usize) -> Option<Self> {
        #[cfg(all(target_os = "linux", not(miri)))]
        if bytes >= HUGE_PAGE {
            let mapping = MmapMut::map_anon(bytes.checked_add(HUGE_PAGE)?).ok()?;
            let start = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
            // Only a hint, which a system without huge pages refuses. A last one that is partly used would waste memory.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, start, bytes / HUGE_PAGE * HUGE_PAGE);
            return Some(Self::Pages(mapping, start));
        }
        bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(size_of::<Line>())).ok().map(Self::Heap)
    }

    /// Room for one element.
    pub(crate) fn line() -> Self {
        Self::Heap(vec![Line([0; 64])])
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Pages(mapping, start) => &mapping[*start..][..mapping.len() - HUGE_PAGE],
        }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice_mut(lines),
            Self::Pages(mapping, start) => {
                let length = mapping.len() - HUGE_PAGE;
                &mut mapping[*start..][..length]
            }
        }
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        let (bytes, line) = (self.bytes(), Line([0; 64]));
        // Where no mapping is granted, the heap has its say.
        let mut copy = Self::zeroed(bytes.len()).unwrap_or_else(|| Self::Heap(vec![line; bytes.len().div_ceil(64)]));
        copy.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        copy
    }
}
