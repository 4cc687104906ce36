//! The memory that one running step has to itself.

use std::ptr;

use poptorch_program::{ComputeSet, Program, Storage, VariableId};

use crate::chain::{Lives, Local};
use crate::exchange::Shared;
use crate::pages::Pages;
use crate::plan::{ALIGNMENT, Need, Plan, plan};
use crate::reuse::Readers;
use crate::stream::Stream;

/// Prefetchers stop at a page's edge, so threads that keep to their own pages never pull at each other's lines.
const PAGE: usize = 4096;

/// Enough for most models, so that not even their first step allocates.
const STREAMS: usize = 16;

/// Where everything lies in a workspace: a locker for each thread, then the arena, whose end is the least used.
#[derive(Debug)]
pub(crate) struct MemoryMap {
    arena: Plan,
    /// For each variable, its place in a locker if it has none in the arena.
    pub(crate) locals: Vec<Option<Local>>,
    /// For each set, where in the arena its second operand is packed, and whether that is done just before it.
    pub(crate) reused: Vec<Option<(usize, bool)>>,
    /// A locker holds the kernels' scratch, then the local variables, then one set's operands.
    kernel_scratch: usize,
    room_bytes: usize,
    locker_bytes: usize,
    threads: usize,
}

impl MemoryMap {
    pub(crate) fn new(program: &Program, readers: Vec<Readers>, kernel_scratch: usize, threads: usize) -> Self {
        let Lives { in_arena, locals, room_bytes } = Lives::new(program);
        let needs = program.variables().zip(in_arena).map(|((_, variable), live)| match live {
            Some(live) if variable.storage == Storage::Scratch => {
                Need { bytes: variable.ty.shape.elements() * variable.ty.dtype.size(), live }
            }
            _ => Need { bytes: 0, live: 0..=0 },
        });
        let (readers, packs): (Vec<_>, Vec<_>) = readers.into_iter().map(|Readers { sets, need }| (sets, need)).unzip();
        let mut arena = plan(&needs.chain(packs).collect::<Vec<_>>());
        arena.bytes = round_up(arena.bytes, PAGE);
        let kernel_scratch = round_up(kernel_scratch, ALIGNMENT);
        let operands = program.sets().iter().map(|set| set.operands().len()).max().unwrap_or(0);
        let locker_bytes =
            round_up(kernel_scratch.saturating_add(room_bytes).saturating_add(operands * size_of::<*mut u8>()), PAGE);
        let lockers = locker_bytes.saturating_mul(threads);
        arena.offsets.iter_mut().for_each(|offset| *offset = offset.saturating_add(lockers));
        let mut reused = vec![None; program.sets().len()];
        for (sets, &offset) in readers.iter().zip(&arena.offsets[program.variables().len()..]) {
            sets.iter().for_each(|&set| reused[set] = Some((offset, set == sets[0])));
        }
        Self { arena, locals, reused, kernel_scratch, room_bytes, locker_bytes, threads }
    }

    /// Saturates at `usize::MAX`, which no system grants.
    pub(crate) fn bytes(&self) -> usize {
        self.arena.bytes.saturating_add(self.locker_bytes.saturating_mul(self.threads))
    }
}

fn round_up(bytes: usize, multiple: usize) -> usize {
    bytes.checked_next_multiple_of(multiple).unwrap_or(usize::MAX)
}

#[derive(Debug)]
pub(crate) struct Workspace {
    /// Absent between steps, if they are shared.
    pages: Option<Pages>,
    /// Where the pages began when `operands` was last filled in.
    base: *mut u8,
    /// The start of each operand's variable, set after set. An entry for a port holds only while that is bound.
    pub(crate) operands: Vec<*mut u8>,
    /// For each set, its second operand in the [`Packs`](crate::Packs) of this `edition`, if that is there.
    pub(crate) packed: Vec<Option<*const u8>>,
    pub(crate) edition: Option<u64>,
    /// For each variable, whether the present step has bound it.
    pub(crate) is_bound: Vec<bool>,
    /// Those of the present step, if it iterates.
    pub(crate) streams: Vec<Stream>,
    /// What the present step combines with other ranks.
    pub(crate) shared: Vec<Shared>,
    /// Room for a chunk of each variable that has ever needed it.
    pub(crate) staging: Vec<(VariableId, Pages)>,
}

// SAFETY: it owns its pages, and its other pointers are followed only by a step that borrows what they point to.
unsafe impl Send for Workspace {}

/// One thread's part of a workspace.
pub(crate) struct Locker {
    pub(crate) kernel_scratch: *mut u8,
    /// For the variables that are local to a chain.
    pub(crate) room: *mut u8,
    /// Room for the operands of any one set.
    pub(crate) operands: *mut *mut u8,
}

impl Workspace {
    pub(crate) fn new(program: &Program) -> Box<Self> {
        let operands = program.sets().iter().flat_map(ComputeSet::operands);
        let operands = operands.map(|operand| match &program.variable(operand.variable).storage {
            // A tensor's bytes stay where they are when the program moves.
            Storage::Constant(value) => value.bytes().as_ptr().cast_mut(),
            _ => ptr::null_mut(),
        });
        let (is_bound, streams) = (vec![false; program.variables().len()], Vec::with_capacity(STREAMS));
        Box::new(Self {
            operands: operands.collect(),
            packed: vec![None; program.sets().len()],
            edition: None,
            is_bound,
            streams,
            shared: Vec::new(),
            staging: Vec::new(),
            pages: None,
            base: ptr::null_mut(),
        })
    }

    #[inline]
    pub(crate) fn has_pages(&self) -> bool {
        self.pages.is_some()
    }

    /// Lays the arena and the lockers of `memory`, which is the map of `program`, in `pages`.
    pub(crate) fn move_into(&mut self, pages: Pages, program: &Program, memory: &MemoryMap) {
        assert!(pages.len() >= memory.bytes());
        if std::mem::replace(&mut self.base, pages.at(0)) != pages.at(0) {
            let operands = program.sets().iter().flat_map(ComputeSet::operands);
            for (start, operand) in self.operands.iter_mut().zip(operands) {
                if program.variable(operand.variable).storage == Storage::Scratch {
                    *start = pages.at(memory.arena.offsets[operand.variable.index()]);
                }
            }
        }
        self.pages = Some(pages);
    }

    pub(crate) fn move_out(&mut self) -> Option<Pages> {
        self.pages.take()
    }

    /// The address of byte `offset` of its pages.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.base.wrapping_add(offset)
    }

    /// `memory` is the map from which this workspace was made.
    pub(crate) fn locker(&self, memory: &MemoryMap, thread: usize) -> Locker {
        assert!(thread < memory.threads);
        let start = thread * memory.locker_bytes;
        let room = self.at(start + memory.kernel_scratch);
        Locker { kernel_scratch: self.at(start), room, operands: room.wrapping_add(memory.room_bytes).cast() }
    }
}
