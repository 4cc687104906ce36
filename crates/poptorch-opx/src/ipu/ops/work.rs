//! The parts from which the steps of these ops are made.

use poptorch_primitive::{Computation, Expr, Fault, Function, Map, Primitive, Region, Term, View};
use poptorch_program::ipu::{Blocks, Grid, Mapping, Vertex};
use poptorch_program::{Operand, Storage};
use poptorch_tensor::{DType, Scalar, TensorType};

use super::spread::Turns;
use crate::ipu::emit::is_whole;
use crate::ipu::{GrowCx, OpxError};

/// An operand, and the element type that a computation sees, which may be wider than its variable's.
#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) operand: Operand,
    pub(super) dtype: DType,
}

impl Value {
    /// The op's inputs.
    pub(super) fn inputs(cx: &GrowCx) -> Vec<Self> {
        let typed = cx.inputs().iter().zip(cx.computation().inputs());
        typed.map(|(operand, ty)| Self { operand: operand.clone(), dtype: ty.dtype }).collect()
    }

    /// A new variable with the shape of `grid`, and its layout.
    pub(super) fn scratch(cx: &mut GrowCx, purpose: &str, dtype: DType, grid: &Grid) -> Self {
        Self { operand: cx.scratch(purpose, TensorType::new(dtype, grid.shape()), grid.clone().into()), dtype }
    }

    pub(super) fn shape(&self) -> &[usize] {
        self.operand.layout.shape()
    }

    pub(super) fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape())
    }

    /// Repeated to `shape` under NumPy's rules.
    pub(super) fn broadcast(&self, shape: &[usize]) -> Self {
        self.with(viewed(&self.operand, &View::Broadcast(shape.into())).expect("a broadcast is always a layout"))
    }

    /// Under a `shape` that differs only in axes of size 1.
    pub(super) fn squeezed_to(&self, shape: &[usize]) -> Self {
        self.with(viewed(&self.operand, &View::Reshape(shape.into())).expect("axes of size 1 need no strides"))
    }

    /// Only these `positions` along `axis`.
    pub(super) fn part(&self, axis: usize, positions: std::ops::Range<usize>) -> Self {
        let mut region = Region::whole(self.shape());
        region[axis] = positions;
        self.with(Operand::new(self.operand.variable, self.operand.layout.restrict(&region)))
    }

    /// One position of the first axis, without that axis.
    pub(super) fn row(&self, number: usize) -> Self {
        self.part(0, number..number + 1).squeezed_to(&self.shape()[1..])
    }

    fn with(&self, operand: Operand) -> Self {
        Self { operand, dtype: self.dtype }
    }
}

/// `operand` through `view`, if strides can say that.
pub(super) fn viewed(operand: &Operand, view: &View) -> Option<Operand> {
    Some(Operand::new(operand.variable, view.apply(&operand.layout)?))
}

/// `primitive` from `inputs` to `outputs`, cut by `grid`.
pub(super) fn blocks(
    primitive: impl Into<Primitive>,
    inputs: &[Value],
    outputs: &[Operand],
    grid: Grid,
) -> Result<Blocks, OpxError> {
    let computation = Computation::new(primitive.into(), inputs.iter().map(Value::ty).collect())?;
    let operands = inputs.iter().map(|input| &input.operand).chain(outputs).cloned().collect();
    Ok(Blocks::new(computation, operands, grid))
}

/// The `terms` of `inputs` as an expression.
pub(super) fn expr(inputs: &[Value], terms: &[Term]) -> Result<Expr, OpxError> {
    Ok(Expr::new(&inputs.iter().map(|input| input.dtype).collect::<Vec<_>>(), terms)?)
}

/// A map of `terms` over the shape of `grid`, to which `inputs` are broadcast.
pub(super) fn map(inputs: &[&Value], terms: &[Term], outputs: &[Operand], grid: &Grid) -> Result<Blocks, OpxError> {
    let shape = grid.shape();
    let inputs: Vec<_> = inputs.iter().map(|input| input.broadcast(&shape)).collect();
    blocks(Map::new(shape, expr(&inputs, terms)?), &inputs, outputs, grid.clone())
}

/// Where the op's `output` goes: where it is wanted, or else in a new variable with this `mapping`.
pub(super) fn result(cx: &mut GrowCx, output: usize, mapping: impl Into<Mapping>) -> Operand {
    cx.wanted(output).cloned().unwrap_or_else(|| cx.output(output, mapping.into()))
}

/// The same for the output of a map, which may also replace an input that dies and that no `earlier` output took.
pub(super) fn result_in_place(cx: &mut GrowCx, earlier: &[Operand], output: usize, mapping: &Mapping) -> Operand {
    let operand = cx.inputs().len() + output;
    let (dtype, shape) = (cx.stored()[operand], &cx.computation().operands()[operand].shape);
    let is_free = |&(number, input): &(usize, &Operand)| {
        let variable = cx.variable_of(input);
        cx.input_dies(number)
            && (variable.ty.dtype, input.layout.shape(), &variable.mapping) == (dtype, shape, mapping)
            && is_whole(&input.layout, &variable.ty)
            && earlier.iter().all(|taken| taken.variable != input.variable)
    };
    // A result for the host would have to be copied out again.
    let is_scratch = cx.wanted(output).is_none() && matches!(cx.declarations[output], Some((_, Storage::Scratch, _)));
    let dying = cx.inputs().iter().enumerate().find(is_free).filter(|_| is_scratch);
    dying.map(|(_, input)| input.clone()).unwrap_or_else(|| result(cx, output, mapping.clone()))
}

/// Vertices that stop the step at the first element of a vector that `check` refuses, given its position.
pub(super) fn checks(
    cx: &GrowCx,
    name: &str,
    vector: &Value,
    check: impl Fn(Scalar, usize) -> Result<(), Fault> + Clone + Send + Sync + 'static,
) -> Vec<Vertex> {
    const CYCLES_FOR_EACH: u64 = 4;
    let count = vector.shape()[0];
    let grid = cx.grid(&[count], &[super::spread::tiles_for(cx, count)]);
    let vertex = |(region, tile): (Region, usize)| {
        let (positions, check) = (region[0].clone(), check.clone());
        let (part, start) = (vector.part(0, positions.clone()), positions.start);
        let function = Function::new(move |inputs, _| {
            let (dtype, bytes) = (inputs[0].dtype(), inputs[0].bytes());
            let mut values = bytes.chunks(dtype.size()).map(|bytes| dtype.read(bytes)).zip(start..);
            Ok(values.try_for_each(|(value, position)| check(value, position))?)
        });
        let cycles = CYCLES_FOR_EACH * positions.len() as u64;
        Vertex::new(name, function, tile).input("values", part.operand).with_cycles(cycles)
    };
    grid.blocks().map(vertex).collect()
}
