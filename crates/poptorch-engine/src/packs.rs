//! Weights in the form in which products read them fastest, kept for as long as they do not change.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};

use poptorch_kernels::Packing;
use poptorch_program::Storage;
use poptorch_tensor::Tensor;

use crate::Executable;
use crate::pages::Pages;
use crate::plan::ALIGNMENT;
use crate::workspace::Workspace;

/// The steps that run on the same weights before they are packed, so that a few steps cost no time and no memory.
const STEPS_BEFORE: u32 = 3;
/// Programs of one model mostly pack a weight alike.
const MOST_FORMS: usize = 4;
static EDITIONS: AtomicU64 = AtomicU64::new(1);

/// Packed copies of the state that steps only read. Steps of several executables share them.
///
/// Their owner must [`clear`](Self::clear) them whenever that state changes or moves.
#[derive(Debug)]
pub struct Packs {
    /// No other packs have it, nor did these before they were last cleared.
    edition: u64,
    steps: AtomicU32,
    limit: usize,
    shelf: Mutex<Shelf>,
}

#[derive(Debug, Default)]
struct Shelf {
    /// By the original's address: the number of its pages, and its offset there.
    places: HashMap<(usize, Packing), (usize, usize)>,
    pages: Vec<Pages>,
    bytes: usize,
    /// Held so that no other tensor can come to have their addresses.
    constants: Vec<Tensor>,
    /// The entries that these have room for.
    room: usize,
}

impl Shelf {
    /// Makes room for a new workspace's copies, so that the step that packs them takes nothing from the heap.
    #[cold]
    fn make_room(&mut self, copies: usize) {
        self.room = (self.room + copies).min(MOST_FORMS * copies).max(self.room);
        self.places.reserve(self.room.saturating_sub(self.places.len()));
        self.pages.reserve(self.room.saturating_sub(self.pages.len()));
        self.constants.reserve(self.room.saturating_sub(self.constants.len()));
    }
}

impl Packs {
    /// Packs that take no more than `limit` bytes. Weights beyond that are read as they are.
    pub fn new(limit: usize) -> Self {
        Self { edition: EDITIONS.fetch_add(1, Relaxed), steps: 0.into(), limit, shelf: Mutex::default() }
    }

    /// Frees the copies.
    #[inline]
    pub fn clear(&mut self) {
        if *self.steps.get_mut() > 0 {
            (self.edition, self.steps) = (EDITIONS.fetch_add(1, Relaxed), 0.into());
            let shelf = self.shelf.get_mut().unwrap_or_else(PoisonError::into_inner);
            shelf.places.clear();
            shelf.pages.clear();
            shelf.constants.clear();
            shelf.bytes = 0;
        }
    }

    /// Points `workspace` at the copies for its step, which are made if it is time. Returns whether there are any.
    ///
    /// # Safety
    /// `workspace` was made for `executable`, and all its state is bound.
    #[inline]
    pub(crate) unsafe fn serve(&self, executable: &Executable, workspace: &mut Workspace) -> bool {
        if workspace.edition != Some(self.edition) {
            if executable.packable.is_empty() {
                return false;
            }
            if workspace.edition.is_none() {
                self.shelf.lock().unwrap_or_else(PoisonError::into_inner).make_room(executable.packable.len());
                workspace.edition = Some(0);
            }
            if self.steps.fetch_add(1, Relaxed) < STEPS_BEFORE {
                return false;
            }
            // SAFETY: promised by the caller.
            unsafe { self.stock(executable, workspace) };
            workspace.edition = Some(self.edition);
        }
        true
    }

    #[cold]
    unsafe fn stock(&self, executable: &Executable, workspace: &mut Workspace) {
        let shelf = &mut *self.shelf.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = executable.packable.iter().filter_map(|&set| {
            let bound = &executable.sets[set];
            Some((set, workspace.operands[bound.operands.start + 1], bound.kernel.packing()?))
        });
        let (number, mut bytes) = (shelf.pages.len(), 0);
        for (_, original, packing) in wanted.clone() {
            let size = packing.bytes().next_multiple_of(ALIGNMENT);
            if let Entry::Vacant(place) = shelf.places.entry((original.addr(), packing.clone()))
                && shelf.bytes + bytes + size <= self.limit
            {
                place.insert((number, bytes));
                bytes += size;
            }
        }
        if let Some(pages) = (bytes > 0).then(|| Pages::new(bytes).ok()).flatten() {
            let mut filled = 0;
            for (set, original, packing) in wanted.clone() {
                if shelf.places.get(&(original.addr(), packing.clone())) == Some(&(number, filled)) {
                    // SAFETY: the operand is bound, and these zeros are the packing's own.
                    unsafe { packing.fill(original, pages.at(filled)) };
                    filled += packing.bytes().next_multiple_of(ALIGNMENT);
                    let variable = executable.program.variable(executable.program.sets()[set].inputs()[1].variable);
                    if let Storage::Constant(value) = &variable.storage {
                        shelf.constants.push(value.clone());
                    }
                }
            }
            shelf.pages.push(pages);
            shelf.bytes += bytes;
        } else {
            // Without the memory, steps go on as before.
            shelf.places.retain(|_, place| place.0 != number);
        }
        for (set, original, packing) in wanted {
            let place = shelf.places.get(&(original.addr(), packing.clone()));
            workspace.packed[set] = place.map(|&(pages, offset)| shelf.pages[pages].at(offset).cast_const());
        }
    }
}
