//! Variables on tiles, and the routines that work on them.

use std::collections::BTreeMap;

use poptorch_primitive::Layout;
use poptorch_tensor::TensorType;

use super::placement::Placement;
use super::{IpuTarget, Mapping, Step, TileError};
use crate::{Operand, Storage, VariableId};

/// A row-major tensor, spread over tiles.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TileVariable {
    /// What reports call it.
    pub name: String,
    /// Where its value comes from and goes. State and constants are on the tiles all the time.
    pub storage: Storage,
    /// Its element type and shape.
    pub ty: TensorType,
    /// Which tile keeps each element.
    pub mapping: Mapping,
    /// The values that it holds at once. Above 1 it is a *stash*, of which each micro-batch sees the next value round.
    pub depth: usize,
    /// Whether it is in memory off chip, where only fetches and evictions reach it.
    pub is_off_chip: bool,
}

impl TileVariable {
    /// Whether it is scratch that a later routine may read.
    pub(super) fn is_handed_on(&self) -> bool {
        self.storage == Storage::Scratch && (self.depth > 1 || self.is_off_chip)
    }
}

/// Steps that the host starts together, such as a micro-batch or a weight update.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routine {
    /// What reports call it.
    pub name: String,
    /// What runs, in order.
    pub steps: Vec<Step>,
}

/// Everything that is loaded onto some IPUs. Its routines share the state; scratch does not outlive a routine, unless
/// it is a stash or off chip.
#[derive(Clone, Debug)]
pub struct TileProgram {
    target: IpuTarget,
    variables: Vec<TileVariable>,
    routines: Vec<Routine>,
    stages: Vec<usize>,
}

impl TileProgram {
    /// The IPUs that it is for.
    pub fn target(&self) -> &IpuTarget {
        &self.target
    }

    /// Every variable.
    pub fn variables(&self) -> impl ExactSizeIterator<Item = (VariableId, &TileVariable)> {
        self.variables.iter().enumerate().map(|(at, variable)| (VariableId::new(at), variable))
    }

    /// One variable.
    ///
    /// # Panics
    /// May panic if the id is from another program.
    pub fn variable(&self, id: VariableId) -> &TileVariable {
        &self.variables[id.index()]
    }

    /// The routines, in the order in which they were added.
    pub fn routines(&self) -> &[Routine] {
        &self.routines
    }

    /// The IPU of each stage of its pipeline, if it has one. The stages are its first routines, and at step `n` of the
    /// pipeline stage `k` works on micro-batch `n - k`.
    pub fn stages(&self) -> &[usize] {
        &self.stages
    }
}

/// A [`TileProgram`] in the making.
#[derive(Debug)]
pub struct TileProgramBuilder {
    pub(super) program: TileProgram,
    /// The variables that are mapped slice by slice. They get their mappings at the end, so that each edit is cheap.
    pub(super) placements: BTreeMap<VariableId, Placement>,
}

impl TileProgramBuilder {
    /// An empty program for `target`.
    pub fn new(target: IpuTarget) -> Result<Self, TileError> {
        target.check()?;
        let program = TileProgram { target, variables: Vec::new(), routines: Vec::new(), stages: Vec::new() };
        Ok(Self { program, placements: BTreeMap::new() })
    }

    /// The program so far, which has not been checked, and lacks what was [mapped by slice](Self::map_to_tile).
    pub fn draft(&self) -> &TileProgram {
        &self.program
    }

    /// Declares a variable, and returns all of it as an operand.
    pub fn variable(&mut self, name: impl Into<String>, storage: Storage, ty: TensorType, mapping: Mapping) -> Operand {
        // The strides of a type that is too large would overflow. `finish` refuses it.
        let layout = Layout::row_major(if ty.bytes().is_ok() { &ty.shape } else { &[] });
        let whole = Operand::new(VariableId::new(self.program.variables.len()), layout);
        self.program.variables.push(TileVariable {
            name: name.into(),
            storage,
            ty,
            mapping,
            depth: 1,
            is_off_chip: false,
        });
        whole
    }

    /// Declares scratch that holds the values of `depth` micro-batches, at least 2, for the later stages of a pipeline.
    pub fn stash(&mut self, name: impl Into<String>, ty: TensorType, mapping: Mapping, depth: usize) -> Operand {
        let whole = self.variable(name, Storage::Scratch, ty, mapping);
        self.program.variables[whole.variable.index()].depth = depth.max(2);
        whole
    }

    /// Declares state, or scratch of some [`depth`](TileVariable::depth), in memory off chip.
    pub fn off_chip(&mut self, name: impl Into<String>, storage: Storage, ty: TensorType, depth: usize) -> VariableId {
        let id = self.variable(name, storage, ty, Mapping::new([])).variable;
        let variable = &mut self.program.variables[id.index()];
        (variable.depth, variable.is_off_chip) = (depth.max(1), true);
        id
    }

    /// Adds the next [stage](TileProgram::stages) of a pipeline, in front of any routines that are none.
    pub fn stage(&mut self, name: impl Into<String>, ipu: usize, steps: Vec<Step>) {
        self.program.routines.insert(self.program.stages.len(), Routine { name: name.into(), steps });
        self.program.stages.push(ipu);
    }

    /// Adds a routine, and returns its number.
    pub fn routine(&mut self, name: impl Into<String>, steps: Vec<Step>) -> usize {
        self.program.routines.push(Routine { name: name.into(), steps });
        self.program.routines.len() - 1
    }

    /// [Checks](TileProgram::check) the program.
    pub fn finish(self) -> Result<TileProgram, TileError> {
        let Self { mut program, placements } = self;
        for (id, placement) in placements {
            program.variables[id.index()].mapping = placement.mapping(program.variable(id), &program);
        }
        program.check().map(|()| program)
    }
}
