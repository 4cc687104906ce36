//! One compute step: an exchange, the vertices, and another exchange.

use poptorch_primitive::{CallError, Function, Layout, Primitive, Region, View};
use poptorch_program::ipu::{Method, Step, Vertex, Work};
use poptorch_program::{Operand, VariableId};
use poptorch_tensor::{Tensor, TensorType};

use super::SimError;
use super::kernel::Kernels;
use super::machine::{Machine, Selection};
use super::tile::poisoned;

/// Nothing is written until every vertex has run, so all see the values from before the step.
pub(super) fn compute(machine: &mut Machine, step: &Step, works: &[Work]) -> Result<(), SimError> {
    let mut superstep = Superstep { machine, step, results: Vec::new() };
    for work in works {
        match work {
            Work::Blocks(blocks) => {
                let mut kernels = Kernels::new(blocks);
                (0..blocks.grid.count()).try_for_each(|number| superstep.block(&mut kernels, number))?;
            }
            Work::Vertex(vertex) => superstep.vertex(vertex)?,
            _ => return Err(SimError::of_call(step, &step.op, "the simulator knows no such work".into())),
        }
    }
    superstep.finish()
}

struct Superstep<'a> {
    machine: &'a mut Machine,
    step: &'a Step,
    results: Vec<(Connection, Tensor)>,
}

/// What joins a vertex to the elements of one operand.
struct Connection {
    tile: usize,
    selection: Selection,
    /// Whether they are all on the vertex's tile, so that it needs neither a buffer nor the exchange.
    is_local: bool,
}

impl Superstep<'_> {
    fn block(&mut self, kernels: &mut Kernels, number: usize) -> Result<(), SimError> {
        let blocks = kernels.blocks();
        let ((block, tile), shift) = (blocks.grid.block(number), blocks.output_shift(number));
        let (mut inputs, mut outputs, mut connections) = (Vec::new(), Vec::new(), Vec::new());
        for (at, operand) in blocks.operands.iter().enumerate() {
            let is_input = at < blocks.inputs().len();
            let layout = operand.layout.restrict(&blocks.distinct_region(at, &block));
            let shift = if is_input { 0 } else { shift };
            let connection = self.connect(tile, operand.variable, &layout, shift, kernels.order(at));
            let is_buffered = !connection.is_local && (!is_input || blocks.method != Method::Copy);
            let room = self.room(&connection, &layout, is_buffered)?;
            if is_input {
                inputs.push(self.fetch(&connection, room)?);
            } else {
                outputs.push(room);
                connections.push(connection);
            }
        }
        let outputs = kernels.run(&block, inputs, outputs).map_err(|error| SimError::of_kernel(self.step, error))?;
        self.results.extend(connections.into_iter().zip(outputs));
        Ok(())
    }

    fn vertex(&mut self, vertex: &Vertex) -> Result<(), SimError> {
        let (mut inputs, mut outputs, mut connections) = (Vec::new(), Vec::new(), Vec::new());
        for (_, operand) in &vertex.inputs {
            let (connection, room) = self.field(vertex.tile, operand)?;
            let (distinct, shape) = (self.fetch(&connection, room)?, operand.layout.shape());
            inputs.push(match distinct.shape() == shape {
                true => distinct,
                false => Primitive::View(View::Broadcast(shape.clone()))
                    .evaluate(&[distinct])
                    .map_err(|problem| SimError::of_call(self.step, &vertex.name, problem.into()))?
                    .remove(0),
            });
        }
        for (_, operand) in &vertex.outputs {
            let (connection, room) = self.field(vertex.tile, operand)?;
            outputs.push(room);
            connections.push(connection);
        }
        call(&vertex.function, &inputs, &mut outputs)
            .map_err(|problem| SimError::of_call(self.step, &vertex.name, problem))?;
        self.results.extend(connections.into_iter().zip(outputs));
        Ok(())
    }

    /// Connects a field, and makes room for its distinct elements in row-major order.
    fn field(
        &mut self,
        tile: usize,
        Operand { variable, layout, .. }: &Operand,
    ) -> Result<(Connection, Tensor), SimError> {
        let axes = layout.shape().iter().zip(layout.strides());
        let distinct: Region = axes.map(|(&size, &stride)| 0..if stride == 0 { size.min(1) } else { size }).collect();
        let layout = layout.restrict(&distinct);
        let connection = self.connect(tile, *variable, &layout, 0, &Vec::from_iter(0..distinct.len()));
        let room = self.room(&connection, &layout, !connection.is_local)?;
        Ok((connection, room))
    }

    fn connect(&self, tile: usize, variable: VariableId, layout: &Layout, shift: usize, order: &[usize]) -> Connection {
        let selection = self.machine.select(variable, layout, shift, order);
        Connection { tile, is_local: selection.is_on(tile), selection }
    }

    /// A buffer on the tile, or else a stand-in for the vertex's own loads and stores, which takes no tile memory.
    fn room(&mut self, connection: &Connection, layout: &Layout, is_buffered: bool) -> Result<Tensor, SimError> {
        let dtype = self.machine.program().variable(connection.selection.variable).ty.dtype;
        let ty = TensorType::new(dtype, layout.shape());
        Ok(if is_buffered { self.machine.tile(connection.tile).buffer(ty) } else { poisoned(ty) }?)
    }

    fn fetch(&mut self, connection: &Connection, mut room: Tensor) -> Result<Tensor, SimError> {
        let Connection { tile, selection, is_local } = connection;
        let is_written = match is_local {
            true => selection.read_in_place(self.machine.tile(*tile), room.bytes_mut()),
            false => self.machine.receive(*tile, selection, room.bytes_mut()),
        };
        if is_written { Ok(room) } else { Err(unwritten(self.machine, self.step, selection.variable)) }
    }

    fn finish(self) -> Result<(), SimError> {
        for (Connection { tile, selection, is_local }, result) in self.results {
            let is_first = match is_local {
                true => self.machine.write_in_place(tile, &selection, result.bytes()),
                false => self.machine.send(tile, &selection, result.bytes()),
            };
            if !is_first {
                return Err(overlap(self.machine, self.step, selection.variable));
            }
        }
        self.machine.end_step();
        Ok(())
    }
}

pub(super) fn call(function: &Function, inputs: &[Tensor], outputs: &mut [Tensor]) -> Result<(), CallError> {
    let inputs: Vec<_> = inputs.iter().map(Tensor::view).collect();
    function.call(&inputs, &mut Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut)))
}

pub(super) fn unwritten(machine: &Machine, step: &Step, variable: VariableId) -> SimError {
    SimError::Unwritten { label: step.label.to_string(), variable: machine.program().variable(variable).name.clone() }
}

pub(super) fn overlap(machine: &Machine, step: &Step, variable: VariableId) -> SimError {
    SimError::Overlap { label: step.label.to_string(), variable: machine.program().variable(variable).name.clone() }
}
