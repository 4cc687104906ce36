//! Memory for chains, whose blocks may be at different sets at one time.

use std::ops::{Range, RangeInclusive};

use poptorch_program::{Program, VariableId};

use crate::plan::{ALIGNMENT, Need, plan};

/// A variable that lives in one chain alone. Each thread holds only the slab of the block that it is working on.
#[derive(Debug)]
pub(crate) struct Local {
    /// For each block, where the variable would start, in bytes from the start of the thread's room.
    pub(crate) starts: Box<[isize]>,
}

/// Where variables live, with chains taken into account.
#[derive(Debug)]
pub(crate) struct Lives {
    /// For each variable, the sets during which it needs a place in the arena.
    pub(crate) in_arena: Vec<Option<RangeInclusive<usize>>>,
    /// For each variable, whether it is local instead.
    pub(crate) locals: Vec<Option<Local>>,
    /// What each thread needs for those.
    pub(crate) room_bytes: usize,
}

impl Lives {
    pub(crate) fn new(program: &Program) -> Self {
        let in_arena = program.liveness();
        let mut lives = Self { locals: in_arena.iter().map(|_| None).collect(), in_arena, room_bytes: 0 };
        for (sets, chain) in program.chains() {
            lives.place(program, &chain.locals().collect::<Vec<_>>());
            for operand in program.sets()[sets.clone()].iter().flat_map(|set| set.operands()) {
                if let Some(live) = &mut lives.in_arena[operand.variable.index()] {
                    *live = sets.start.min(*live.start())..=(sets.end - 1).max(*live.end());
                }
            }
        }
        lives
    }

    /// Moves the `locals` of one chain from the arena to the threads' rooms.
    fn place(&mut self, program: &Program, locals: &[(VariableId, &[Range<isize>])]) {
        let size = |variable: VariableId| program.variable(variable).ty.dtype.size();
        let need = |&(variable, slabs): &(VariableId, &[Range<isize>])| Need {
            bytes: slabs.iter().map(Range::len).max().unwrap_or(0) * size(variable),
            live: self.in_arena[variable.index()].take().expect("a local variable is used"),
        };
        let room = plan(&locals.iter().map(need).collect::<Vec<_>>());
        self.room_bytes = self.room_bytes.max(room.bytes.next_multiple_of(ALIGNMENT));
        for (&(variable, slabs), offset) in locals.iter().zip(room.offsets) {
            let starts = slabs.iter().map(|slab| offset as isize - slab.start * size(variable) as isize).collect();
            self.locals[variable.index()] = Some(Local { starts });
        }
    }
}
