use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use poptorch_kernels::{Cpu, Kernel};
use poptorch_primitive::Function;
use poptorch_program::{Block, ComputeSet, Program, Storage, VariableId};

use crate::arenas::{Arenas, SHARED_FROM};
use crate::pages::Pages;
use crate::team::Team;
use crate::workspace::{MemoryMap, Workspace};
use crate::{EngineError, Step, reuse};

/// A program with its kernels bound and its memory planned. Any number of threads can run it at once.
#[derive(Debug)]
pub struct Executable {
    pub(crate) program: Program,
    pub(crate) sets: Vec<BoundSet>,
    /// The sets that gain by a packed copy of their second operand, which is a constant or state that is only read.
    pub(crate) packable: Vec<usize>,
    /// For each variable, what it asks of the caller, if anything.
    pub(crate) ports: Vec<Option<Port>>,
    pub(crate) port_count: usize,
    pub(crate) loss: Option<VariableId>,
    /// Absent if no set has blocks to share, so that a small step wakes nobody.
    pub(crate) team: Option<Arc<Team>>,
    pub(crate) memory: MemoryMap,
    /// Absent if its workspaces are small enough to keep their own.
    arenas: Option<Arc<Arenas>>,
    /// One for each step that has ever run at the same time as the others.
    #[expect(clippy::vec_box, reason = "a step is moved about with its workspace, which a tiny one would feel")]
    idle: Mutex<Vec<Box<Workspace>>>,
}

#[derive(Debug)]
pub(crate) struct BoundSet {
    pub(crate) kernel: Kernel,
    /// What runs in place of the kernel, if the set is a call.
    pub(crate) function: Option<Function>,
    pub(crate) blocks: Vec<Block>,
    /// Its entries in a workspace's table of operands.
    pub(crate) operands: Range<usize>,
    /// The sets that each block goes through from here: more than this one if it starts a chain.
    pub(crate) span: usize,
    pub(crate) is_chained: bool,
}

/// A variable whose buffer the caller lends.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) bytes: usize,
    pub(crate) alignment: usize,
    pub(crate) is_written: bool,
    /// Its entries in a workspace's table of operands.
    pub(crate) uses: Vec<usize>,
}

impl Executable {
    pub(crate) fn new(program: Program, team: Arc<Team>, arenas: Arc<Arenas>, cpu: &Cpu) -> Result<Self, EngineError> {
        let sets = tracing::info_span!("bind").in_scope(|| bind_sets(&program, cpu))?;
        let team = Some(team).filter(|_| sets.iter().any(|set| set.blocks.len() > 1));
        let _span = tracing::info_span!("plan").entered();
        let kernel_scratch = sets.iter().map(|set| set.kernel.scratch_bytes()).max().unwrap_or(0);
        let ports = ports(&program);
        let packable = packable(&program, &sets, &ports);
        let readers = reuse::find(&program, &sets, &packable);
        let memory = MemoryMap::new(&program, readers, kernel_scratch, team.as_ref().map_or(1, |team| team.threads()));
        let arenas = Some(arenas).filter(|_| memory.bytes() >= SHARED_FROM);
        let loss = program.variables().find(|(_, variable)| variable.storage == Storage::Loss).map(|(id, _)| id);
        let executable = Self {
            packable,
            port_count: ports.iter().flatten().count(),
            ports,
            loss,
            program,
            sets,
            team,
            memory,
            arenas,
            idle: Mutex::default(),
        };
        // A lack of memory shows now, and the first step allocates nothing.
        drop(executable.step()?);
        Ok(executable)
    }

    /// The program that it runs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The memory that each running step has to itself: the arena, and the kernels' scratch on every thread.
    pub fn workspace_bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// All the memory that a step uses: its workspace, the constants, and the buffers that it is lent.
    pub fn peak_bytes(&self) -> usize {
        let others = self.program.variables().filter(|(_, variable)| variable.storage != Storage::Scratch);
        let sizes = others.map(|(_, variable)| variable.ty.shape.elements() * variable.ty.dtype.size());
        sizes.fold(self.workspace_bytes(), usize::saturating_add)
    }

    /// Begins a step. This allocates only when more steps are under way than ever before.
    #[inline]
    pub fn step(&self) -> Result<Step<'_>, EngineError> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut workspace = idle.unwrap_or_else(|| Workspace::new(&self.program));
        if !workspace.has_pages() {
            let bytes = self.memory.bytes();
            let pages = self.arenas.as_ref().map_or_else(|| Pages::new(bytes), |arenas| arenas.take(bytes))?;
            workspace.move_into(pages, &self.program, &self.memory);
        }
        Ok(Step::new(self, workspace))
    }

    pub(crate) fn give_back(&self, mut workspace: Box<Workspace>) {
        if let Some(arenas) = &self.arenas {
            workspace.move_out().into_iter().for_each(|pages| arenas.give_back(pages));
        }
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(workspace);
    }
}

fn bind_sets(program: &Program, cpu: &Cpu) -> Result<Vec<BoundSet>, EngineError> {
    let mut operands = 0..0;
    let bind = |set: &ComputeSet| {
        let layouts: Vec<_> = set.operands().iter().map(|operand| operand.layout.clone()).collect();
        let kernel = Kernel::new(set.computation(), &layouts, &set.largest_block(), cpu)
            .map_err(|problem| EngineError::Kernel { label: set.label().into(), problem: problem.into() })?;
        // Working a block out takes divisions that a short step would feel.
        let mut blocks = Vec::new();
        let refusal = |_| EngineError::OutOfMemory { bytes: set.blocks().saturating_mul(size_of::<Block>()) };
        blocks.try_reserve_exact(set.blocks()).map_err(refusal)?;
        blocks.extend((0..set.blocks()).map(|number| set.block(number)));
        operands = operands.end..operands.end + layouts.len();
        Ok(BoundSet { kernel, function: None, blocks, operands: operands.clone(), span: 1, is_chained: false })
    };
    let mut sets = program.sets().iter().map(bind).collect::<Result<Vec<_>, EngineError>>()?;
    for (members, _) in program.chains() {
        sets[members.start].span = members.len();
        sets[members].iter_mut().for_each(|set| set.is_chained = true);
    }
    Ok(sets)
}

fn packable(program: &Program, sets: &[BoundSet], ports: &[Option<Port>]) -> Vec<usize> {
    let is_steady = |variable: VariableId| {
        matches!(program.variable(variable).storage, Storage::State(_) | Storage::Constant(_))
            && ports[variable.index()].as_ref().is_none_or(|port| !port.is_written)
    };
    let gains = |&at: &usize| sets[at].kernel.packing().is_some() && is_steady(program.sets()[at].inputs()[1].variable);
    (0..sets.len()).filter(gains).collect()
}

fn ports(program: &Program) -> Vec<Option<Port>> {
    let ports = program.variables().zip(program.writes()).map(|((_, variable), is_written)| {
        let is_lent = !matches!(variable.storage, Storage::Scratch | Storage::Constant(_));
        let alignment = variable.ty.dtype.size();
        is_lent.then(|| Port { bytes: variable.ty.shape.elements() * alignment, alignment, is_written, uses: vec![] })
    });
    let mut ports: Vec<_> = ports.collect();
    for (entry, operand) in program.sets().iter().flat_map(ComputeSet::operands).enumerate() {
        if let Some(port) = &mut ports[operand.variable.index()] {
            port.uses.push(entry);
        }
    }
    ports
}
