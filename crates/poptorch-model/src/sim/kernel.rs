//! The vertex of one block: a CPU kernel that is given nothing but the block's own operands.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use poptorch_engine::in_step_float_mode;
use poptorch_kernels::{Cpu, Kernel, KernelError};
use poptorch_primitive::{Computation, Layout, Map, Primitive, Product, Region, View};
use poptorch_program::ipu::Blocks;
use poptorch_tensor::{DType, Element, Shape, Tensor, TensorError, TensorType, bf16, f16};

use super::tile::poisoned;

/// The kernels that run the blocks of one primitive.
pub(super) struct Kernels<'a> {
    blocks: &'a Blocks,
    /// The order of each operand's axes in its buffer. It is the variable's own, so that whole runs are copied.
    orders: Vec<Shape>,
    /// Binding costs more than a small block does, so blocks that differ only in their origin share a kernel.
    by_shape: HashMap<Shape, Kernel>,
}

impl<'a> Kernels<'a> {
    pub(super) fn new(blocks: &'a Blocks) -> Self {
        let orders = blocks.operands.iter().map(|operand| operand.layout.order()).collect();
        Self { blocks, orders, by_shape: HashMap::new() }
    }

    pub(super) fn blocks(&self) -> &'a Blocks {
        self.blocks
    }

    pub(super) fn order(&self, operand: usize) -> &[usize] {
        &self.orders[operand]
    }

    /// Runs `block` on buffers of its distinct elements, each of its variable's type, and returns the outputs.
    pub(super) fn run(
        &mut self,
        block: &Region,
        mut inputs: Vec<Tensor>,
        mut outputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>, KernelError> {
        let computation = &self.blocks.computation;
        let stored: Vec<_> = outputs.iter().map(Tensor::dtype).collect();
        for (input, ty) in inputs.iter_mut().zip(computation.inputs()) {
            *input = converted(input, ty.dtype)?;
        }
        for (output, ty) in outputs.iter_mut().zip(computation.outputs()).filter(|(x, ty)| x.dtype() != ty.dtype) {
            *output = poisoned(TensorType::new(ty.dtype, output.shape()))?;
        }
        let mut run = |kernel: &Kernel, block| in_step_float_mode(|| kernel.run_on(block, &inputs, &mut outputs));
        let at_origin = Region::whole(&block.shape());
        match self.by_shape.entry(block.shape()) {
            Entry::Occupied(known) => run(known.get(), &at_origin),
            Entry::Vacant(unknown) => match cut_out(computation, block) {
                Some(part) => run(unknown.insert(bind(self.blocks, &self.orders, &part, &at_origin)?), &at_origin),
                None => run(&bind(self.blocks, &self.orders, computation, block)?, block),
            },
        }?;
        Ok(outputs.iter().zip(stored).map(|(output, dtype)| converted(output, dtype)).collect::<Result<_, _>>()?)
    }
}

/// A computation that does the work of `block` and no more, if where the block lies makes no difference.
fn cut_out(computation: &Computation, block: &Region) -> Option<Computation> {
    let primitive = match computation.primitive() {
        Primitive::Map(map) => Map::new(block.shape(), map.expr.clone()).into(),
        same @ Primitive::Reduce(_) => same.clone(),
        same @ Primitive::Contraction(contraction) if contraction.product == Product::Matmul => same.clone(),
        _ => return None,
    };
    let inputs = computation.inputs().iter().enumerate();
    let inputs = inputs.map(|(at, ty)| TensorType::new(ty.dtype, computation.region(at, block).shape()));
    Computation::new(primitive, inputs.collect()).ok()
}

fn bind(blocks: &Blocks, orders: &[Shape], computation: &Computation, block: &Region) -> Result<Kernel, KernelError> {
    let layout = |(at, ty): (usize, &TensorType)| {
        let (mut shape, mut region) = (ty.shape.clone(), computation.region(at, block));
        for axis in (0..shape.rank()).filter(|&axis| blocks.operands[at].layout.strides()[axis] == 0) {
            (shape[axis], region[axis]) = (1, 0..1);
        }
        let held = Layout::holding(&shape, &region, &orders[at]);
        let repeated = (shape != ty.shape).then(|| View::Broadcast(ty.shape.clone()).apply(&held));
        repeated.flatten().unwrap_or(held)
    };
    let layouts: Vec<_> = computation.operands().iter().enumerate().map(layout).collect();
    Kernel::new(computation, &layouts, &block.shape(), &Cpu::detect())
}

/// Widens a 16-bit float, or rounds to one.
fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor, TensorError> {
    fn map<A: Element, B: Element>(tensor: &Tensor, convert: impl Fn(A) -> B) -> Result<Tensor, TensorError> {
        Tensor::new(tensor.shape(), &Vec::from_iter(tensor.values()?.iter().copied().map(convert)))
    }
    match (tensor.dtype(), dtype) {
        (DType::F16, DType::F32) => map(tensor, f16::to_f32),
        (DType::BF16, DType::F32) => map(tensor, bf16::to_f32),
        (DType::F32, DType::F16) => map(tensor, f16::from_f32),
        (DType::F32, DType::BF16) => map(tensor, bf16::from_f32),
        _ => tensor.cast(dtype),
    }
}
