/// A block's working memory, dealt out from the front. A copy deals out the same memory again.
#[derive(Clone, Copy)]
pub(crate) struct Scratch {
    next: *mut u8,
    left: usize,
}

impl Scratch {
    pub(crate) fn new(start: *mut u8, bytes: usize) -> Self {
        Self { next: start, left: bytes }
    }

    /// What [`take`](Self::take) uses up. It saturates far below overflow, so that sizes can be added.
    pub(crate) fn bytes_of<T>(count: usize) -> usize {
        count.saturating_mul(size_of::<T>()).min(usize::MAX >> 8).next_multiple_of(64)
    }

    /// Room for `count` values, aligned to 64 bytes.
    pub(crate) fn take<T>(&mut self, count: usize) -> *mut T {
        let (start, bytes) = (self.next, Self::bytes_of::<T>(count));
        self.left = self.left.checked_sub(bytes).expect("a kernel announces all the scratch that it takes");
        self.next = start.wrapping_add(bytes);
        start.cast()
    }
}
