//! Checks the vertices of one compute step.

use std::ops::Range;

use poptorch_primitive::{AxisKind, Primitive};
use poptorch_tensor::{DType, TensorType};

use super::{Checked, check_tile, check_tiles, require};
use crate::ipu::{Blocks, Method, TileProgram, TileVariable, Vertex, Work};
use crate::{Operand, Storage, VariableId};

/// Notes what `work` writes, and says whether it has any vertex.
pub(super) fn check_work(program: &TileProgram, work: &Work, writes: &mut Writes) -> Checked<bool> {
    match work {
        Work::Blocks(blocks) => {
            let name = blocks.computation.primitive().name();
            check_blocks(program, blocks).map_err(|problem| format!("in its {name}, {problem}"))?;
            let has_gaps = blocks.grid.splits().iter().any(|split| split.covered() < split.size());
            match blocks.grid.count() {
                0 => return Ok(false),
                _ if has_gaps => blocks.outputs().iter().for_each(|output| writes.variables.push(output.variable)),
                _ => blocks.outputs().iter().for_each(|output| writes.all_of(output, blocks.partials())),
            }
        }
        Work::Vertex(vertex) => {
            check_vertex(program, vertex).map_err(|problem| format!("vertex `{}`{problem}", vertex.name))?;
            vertex.outputs.iter().for_each(|(_, output)| writes.all_of(output, 1));
        }
    }
    Ok(true)
}

fn check_vertex(program: &TileProgram, vertex: &Vertex) -> Checked {
    check_tile(vertex.tile, program.target()).map_err(|problem| format!(" {problem}"))?;
    let inputs = vertex.inputs.iter().map(|(field, input)| (field, program.holder(input, 0)));
    let outputs = vertex.outputs.iter().map(|(field, output)| (field, check_output(program, output, 0)));
    inputs.chain(outputs).try_for_each(|(field, checked)| {
        checked.map(drop).map_err(|problem| format!(" on tile {}: field `{field}` {problem}", vertex.tile))
    })
}

fn check_blocks(program: &TileProgram, blocks: &Blocks) -> Checked {
    let (types, found) = (blocks.computation.operands(), blocks.operands.len());
    require(found == types.len(), || {
        format!("there are {found} operands; give its {} inputs, then its outputs", blocks.computation.inputs().len())
    })?;
    check_grid(blocks)?;
    check_tiles(&blocks.grid, program.target()).map_err(|problem| format!("the grid {problem}"))?;
    let mut stored = Vec::new();
    for (at, (operand, ty)) in blocks.operands.iter().zip(types).enumerate() {
        let shift = blocks.partials().saturating_sub(1).saturating_mul(ty.shape.elements());
        let variable = match at < blocks.inputs().len() {
            true => program.holder(operand, 0),
            false => check_output(program, operand, shift),
        };
        let dtype = variable.and_then(|variable| check_type(variable, operand, ty));
        stored.push(dtype.map_err(|problem| format!("operand {at} {problem}"))?);
    }
    check_method(blocks, &stored)
}

fn check_grid(blocks: &Blocks) -> Checked {
    let (shape, space) = (blocks.grid.shape(), blocks.computation.whole().shape());
    require(shape == space, || format!("the grid cuts {shape} but the iteration space is {space}; cut that shape"))?;
    for (at, (split, axis)) in blocks.grid.splits().iter().zip(blocks.computation.space()).enumerate() {
        let is_cut = split.count() > 0 && split.longest() < axis.size || split.count() > 1;
        require(axis.kind != AxisKind::Whole || !is_cut, || {
            format!("axis {at} cannot be cut; give it one whole part")
        })?;
    }
    require(blocks.partials() <= 1 || blocks.outputs().len() == 1, || {
        "a summed axis is cut, but partial results need a single output; leave that axis whole".into()
    })
}

/// Returns the type in which the operand is stored.
fn check_type(variable: &TileVariable, operand: &Operand, ty: &TensorType) -> Checked<DType> {
    let (stored, shape) = (variable.ty.dtype, operand.layout.shape());
    let is_narrow = ty.dtype == DType::F32 && stored.is_half();
    require((stored == ty.dtype || is_narrow) && *shape == ty.shape, || {
        format!("must be {ty} but is {stored}{shape} of `{}`; connect one of that type and shape", variable.name)
    })?;
    Ok(stored)
}

fn check_method(blocks: &Blocks, stored: &[DType]) -> Checked {
    match (blocks.method, blocks.computation.primitive()) {
        (_, Primitive::Call(_)) => Err("there is no function to run; make it a vertex or a host step".into()),
        (Method::Copy, Primitive::Map(map)) if map.expr.is_identity() && stored[0] == stored[1] => Ok(()),
        (Method::Copy, _) => Err("an exchange cannot compute or convert; use `Method::Vector`".into()),
        (Method::Vector, _) | (Method::Amp | Method::AmpSwapped, Primitive::Contraction(_)) => Ok(()),
        (Method::Amp | Method::AmpSwapped, _) => {
            Err("the matrix unit has no product to do; use `Method::Vector`".into())
        }
    }
}

pub(super) fn check_output<'a>(program: &'a TileProgram, output: &Operand, shift: usize) -> Checked<&'a TileVariable> {
    let variable @ TileVariable { name, storage, .. } = program.holder(output, shift)?;
    require(!matches!(storage, Storage::Constant(_) | Storage::Input(_)), || {
        format!("writes `{name}`, which is read-only; write to scratch, state or an output")
    })?;
    require(output.layout.is_injective(), || {
        format!("puts two results in one element of `{name}`; do not write through a broadcast")
    })?;
    Ok(variable)
}

/// What one step writes.
#[derive(Default)]
pub(super) struct Writes {
    variables: Vec<VariableId>,
    /// Elements that are sure to be written, each by one operand. There may be more.
    certain: Vec<(VariableId, Range<isize>)>,
}

impl Writes {
    /// Notes that every element of `output` is written, and of the further partial results after it.
    pub(super) fn all_of(&mut self, output: &Operand, partials: usize) {
        let (id, extent, elements) = (output.variable, output.layout.extent(), output.layout.shape().elements());
        self.variables.push(id);
        if extent.len() > elements {
            self.certain.extend([extent.start, extent.end - 1].map(|corner| (id, corner..corner + 1)));
        } else if elements > 0 {
            self.certain.push((id, extent.start..extent.start + (elements * partials) as isize));
        }
    }

    /// The variables that are written, unless an element is sure to be written twice.
    pub(super) fn finish(mut self, program: &TileProgram) -> Checked<Vec<VariableId>> {
        self.certain.sort_by_key(|(id, elements)| (*id, elements.start));
        match self.certain.windows(2).find(|pair| pair[0].0 == pair[1].0 && pair[1].1.start < pair[0].1.end) {
            Some([_, (id, twice)]) => Err(format!(
                "it writes element {} of `{}` twice; give each vertex elements of its own",
                twice.start,
                program.variable(*id).name
            )),
            _ => Ok(self.variables),
        }
    }
}
