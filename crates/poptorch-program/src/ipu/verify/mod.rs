//! The checks that a finished program has passed. None takes longer for more elements.

mod coverage;
mod flow;
mod work;

use std::collections::HashSet;

use poptorch_primitive::Layout;
use poptorch_tensor::TensorType;

use super::{Grid, IpuTarget, Split, TileError, TileProgram, TileVariable};
use crate::{Operand, Storage, VariableId};

/// What is wrong, and its cure. The caller adds the name of the variable or the step.
type Checked<T = ()> = Result<T, String>;

impl TileProgram {
    /// Checks a [draft](super::TileProgramBuilder::draft). A finished program has passed.
    ///
    /// Reads before writes are found variable by variable, and writes that overlap where it is cheap. The simulator
    /// finds both element by element.
    pub fn check(&self) -> Result<(), TileError> {
        let mut seen = HashSet::new();
        for (_, variable) in self.variables() {
            let pieces = variable.mapping.pieces();
            let is_new = pieces.len() < 2 || seen.insert((pieces.as_ptr(), variable.ty.shape.elements()));
            check_value(variable).map_err(|problem| of_variable(variable, problem))?;
            if variable.is_off_chip {
                let is_allowed = matches!(variable.storage, Storage::Scratch | Storage::State(_));
                require(is_allowed, || "only state and scratch can be off chip; keep it on tiles".into())
                    .map_err(|problem| of_variable(variable, problem))?;
            } else if is_new {
                check_mapping(variable, self.target())?;
            }
        }
        flow::check(self)
    }

    pub(super) fn declared(&self, id: VariableId) -> Checked<&TileVariable> {
        let foreign = || "is of another program; use the variables that this program's builder gave".into();
        if id.index() < self.variables().len() { Ok(self.variable(id)) } else { Err(foreign()) }
    }

    /// The variable inside which `operand` lies, even when it is moved on by `shift`.
    pub(super) fn holder(&self, operand: &Operand, shift: usize) -> Checked<&TileVariable> {
        let variable = self.declared(operand.variable)?;
        require(!variable.is_off_chip, || format!("is in `{}`, which is off chip; fetch it first", variable.name))?;
        TensorType::new(variable.ty.dtype, operand.layout.shape())
            .bytes()
            .map_err(|error| format!("is too large: {error}"))?;
        require(lies_inside(&operand.layout, shift, variable.ty.shape.elements()), || {
            let cure =
                if shift > 0 { "make room for every partial result" } else { "take a slice that lies inside it" };
            format!("reaches outside `{}`, which is {}; {cure}", variable.name, variable.ty)
        })?;
        Ok(variable)
    }
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(problem()) }
}

fn of_variable(variable: &TileVariable, problem: String) -> TileError {
    TileError::Variable { name: variable.name.clone(), problem }
}

fn check_value(TileVariable { storage, ty, .. }: &TileVariable) -> Checked {
    ty.bytes().map_err(|error| error.to_string())?;
    match storage {
        Storage::Constant(value) => require(value.ty() == ty, || {
            format!("it is {ty} but its value is {}; declare it with its value's type", value.ty())
        }),
        _ => Ok(()),
    }
}

/// Every element is on one tile that exists.
pub(super) fn check_mapping(variable: &TileVariable, target: &IpuTarget) -> Result<(), TileError> {
    check_pieces(variable, target)?;
    let (pieces, elements) = (variable.mapping.pieces(), variable.ty.shape.elements());
    let covered = pieces.iter().map(Grid::covered).fold(0, usize::saturating_add);
    let problem = if covered < elements {
        format!("only {covered} of its {elements} elements are mapped; give each one a tile")
    } else if covered > elements || (pieces.len() > 1 && !coverage::is_exact(pieces, elements)) {
        "the pieces of its mapping overlap; give each element exactly one tile".into()
    } else {
        return Ok(());
    };
    Err(of_variable(variable, problem))
}

/// The mapping, which need not be complete, is safe to ask about.
pub(super) fn check_pieces(variable: &TileVariable, target: &IpuTarget) -> Result<(), TileError> {
    let check = |piece: &Grid| {
        require(piece.shape().elements() == variable.ty.shape.elements(), || {
            format!("it is {} but its mapping cuts {}; map as many elements as it has", variable.ty, piece.shape())
        })?;
        check_tiles(piece, target).map_err(|problem| format!("its mapping {problem}"))
    };
    let checked = check_value(variable).and_then(|()| variable.mapping.pieces().iter().try_for_each(check));
    checked.map_err(|problem| of_variable(variable, problem))
}

fn check_tiles(grid: &Grid, target: &IpuTarget) -> Checked {
    check_tile(grid.tiles().end - 1, target)?;
    let mut offsets = grid.splits().iter().map(Split::furthest);
    let furthest = offsets.try_fold(grid.tiles().len(), |sum, offset| sum.checked_add(offset?));
    require(furthest.is_some(), || "has tile offsets that overflow; keep them below the number of tiles".into())
}

pub(super) fn check_tile(tile: usize, target: &IpuTarget) -> Checked {
    require(tile < target.tiles(), || {
        format!("reaches tile {tile} but the target's last is {}; use tiles that it has", target.tiles() - 1)
    })
}

/// As [`Layout::extent`] would say, but safe from overflow. The shape's size has been checked.
fn lies_inside(layout: &Layout, shift: usize, elements: usize) -> bool {
    let reaches =
        || layout.shape().iter().zip(layout.strides()).map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
    let lowest = layout.offset() as i128 + reaches().map(|reach| reach.min(0)).sum::<i128>();
    let highest = layout.offset() as i128 + reaches().map(|reach| reach.max(0)).sum::<i128>() + shift as i128;
    layout.strides().len() == layout.shape().rank()
        && (layout.shape().contains(&0) || (lowest >= 0 && highest < elements as i128))
}
