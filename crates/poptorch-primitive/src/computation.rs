use poptorch_tensor::{Scalar, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use crate::{
    Argsort, Assemble, BitCast, Call, Contraction, CrossEntropy, Fault, FloatCheck, Gather, GatherElements, Iota,
    Layout, Map, Pool, PoolGrad, PrimitiveError, Random, Reduce, Reduction, Region, Scan, Scatter, ScatterAdd, Softmax,
    View,
};

macro_rules! primitives {
    ($($name:literal $Variant:ident),* $(,)?) => {
        /// The kinds of work into which every op expands.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Primitive {
            $(#[doc = concat!("See [`", stringify!($Variant), "`].")] #[serde(rename = $name)] $Variant($Variant),)*
        }

        $(impl From<$Variant> for Primitive {
            fn from(primitive: $Variant) -> Self {
                Self::$Variant(primitive)
            }
        })*

        impl Primitive {
            /// A short name for messages and profiles.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$Variant(primitive) => primitive.name().unwrap_or($name),)*
                }
            }

            fn rules(&self) -> &dyn Rules {
                match self {
                    $(Self::$Variant(primitive) => primitive,)*
                }
            }
        }
    };
}

primitives! {
    "map" Map,
    "reduce" Reduce,
    "view" View,
    "assemble" Assemble,
    "gather" Gather,
    "scatter_add" ScatterAdd,
    "contraction" Contraction,
    "pool" Pool,
    "pool_grad" PoolGrad,
    "softmax" Softmax,
    "cross_entropy" CrossEntropy,
    "call" Call,
    "random" Random,
    "float_check" FloatCheck,
    "iota" Iota,
    "scan" Scan,
    "argsort" Argsort,
    "gather_elements" GatherElements,
    "scatter" Scatter,
    "bit_cast" BitCast,
}

/// What each primitive defines. Operands are numbered inputs first, then outputs.
pub(crate) trait Rules {
    /// A more exact name than the variant's.
    fn name(&self) -> Option<&'static str> {
        None
    }

    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError>;

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        operands.last().map_or_else(Vec::new, |output| Axis::parallel(&output.shape))
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region;

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault>;

    fn can_fault(&self) -> bool {
        false
    }
}

/// Access to the elements of a computation's operands, numbered inputs first, then outputs.
pub trait Elements {
    /// The element at `index`, counted from the start of the whole tensor.
    fn read(&self, operand: usize, index: &[usize]) -> Scalar;

    /// Stores `value`, converted to the operand's type.
    fn write(&mut self, operand: usize, index: &[usize], value: Scalar);
}

/// One axis of an iteration space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Axis {
    /// The number of positions.
    pub size: usize,
    /// What cutting the axis means.
    pub kind: AxisKind,
}

/// What cutting an axis into blocks means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AxisKind {
    /// The blocks write different elements.
    Parallel,
    /// Each block gives a partial result for the same elements; see [`Computation::partial_reduction`].
    Reduced,
    /// The axis cannot be cut.
    Whole,
}

impl Axis {
    pub(crate) fn parallel(shape: &[usize]) -> Vec<Self> {
        shape.iter().map(|&size| Self { size, kind: AxisKind::Parallel }).collect()
    }

    pub(crate) fn reduced(size: usize) -> Self {
        Self { size, kind: AxisKind::Reduced }
    }

    pub(crate) fn parallel_except(shape: &[usize], whole: usize) -> Vec<Self> {
        let mut space = Self::parallel(shape);
        space[whole].kind = AxisKind::Whole;
        space
    }
}

impl Primitive {
    /// The types of the outputs, or why the primitive does not apply to `inputs`.
    pub fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        inputs.iter().try_for_each(|input| input.bytes().map(drop))?;
        let outputs = self.rules().infer(inputs)?;
        outputs.iter().try_for_each(|output| output.bytes().map(drop))?;
        Ok(outputs)
    }

    /// Whether some values of the operands make it stop with a [`Fault`].
    pub fn can_fault(&self) -> bool {
        self.rules().can_fault()
    }

    /// Runs the plain loops on whole tensors. Sums are kept in `f64` or `i128` and rounded once.
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, PrimitiveError> {
        let computation = Computation::new(self.clone(), inputs.iter().map(|input| input.ty().clone()).collect())?;
        let mut tensors = inputs.to_vec();
        for output in computation.outputs() {
            tensors.push(Tensor::zeros(output.clone())?);
        }
        let layouts = tensors.iter().map(|tensor| Layout::row_major(tensor.shape())).collect();
        let mut data = HostElements { tensors, layouts };
        computation.evaluate_block(&computation.whole(), &mut data)?;
        Ok(data.tensors.split_off(inputs.len()))
    }
}

/// A primitive applied to operands of known types, and checked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Computation {
    primitive: Primitive,
    operands: Vec<TensorType>,
    input_count: usize,
    space: Vec<Axis>,
}

impl Computation {
    /// Applies `primitive` to `inputs`.
    pub fn new(primitive: Primitive, inputs: Vec<TensorType>) -> Result<Self, PrimitiveError> {
        let (input_count, outputs) = (inputs.len(), primitive.infer(&inputs)?);
        let operands = [inputs, outputs].concat();
        let space = primitive.rules().space(&operands);
        Ok(Self { primitive, operands, input_count, space })
    }

    /// The work to be done.
    pub fn primitive(&self) -> &Primitive {
        &self.primitive
    }

    /// The types of the inputs, then of the outputs.
    pub fn operands(&self) -> &[TensorType] {
        &self.operands
    }

    /// The types of the inputs.
    pub fn inputs(&self) -> &[TensorType] {
        &self.operands[..self.input_count]
    }

    /// The types of the outputs.
    pub fn outputs(&self) -> &[TensorType] {
        &self.operands[self.input_count..]
    }

    /// The iteration space.
    pub fn space(&self) -> &[Axis] {
        &self.space
    }

    /// The whole iteration space as one block.
    pub fn whole(&self) -> Region {
        self.space.iter().map(|axis| 0..axis.size).collect()
    }

    /// Whether `block` lies in the iteration space and cuts no axis that must stay whole.
    pub fn admits(&self, block: &Region) -> bool {
        block.len() == self.space.len()
            && block.iter().zip(&self.space).all(|(range, axis)| match axis.kind {
                AxisKind::Whole => *range == (0..axis.size),
                _ => range.start <= range.end && range.end <= axis.size,
            })
    }

    /// The part of an operand that `block` reads or writes, halo included.
    ///
    /// # Panics
    /// May panic if there is no such operand, or unless the computation [`admits`](Self::admits) the block.
    pub fn region(&self, operand: usize, block: &Region) -> Region {
        self.primitive.rules().region(&self.operands, operand, block)
    }

    /// How the results of blocks that share a reduced axis combine, or `None` if they cannot, as after an epilogue.
    pub fn partial_reduction(&self) -> Option<Reduction> {
        match &self.primitive {
            Primitive::Reduce(reduce) => Some(reduce.reduction),
            Primitive::Contraction(contraction)
                if contraction.epilogue.is_identity() && contraction.partials.is_none() =>
            {
                Some(Reduction::Sum)
            }
            _ => None,
        }
    }

    /// Whether each element of this input is read only to make the output elements at the same index, and before they
    /// are written. An output may then take its place in memory.
    pub fn is_elementwise_in(&self, input: usize) -> bool {
        match &self.primitive {
            Primitive::Map(_) => true,
            Primitive::Contraction(_) => input >= 2,
            _ => false,
        }
    }

    /// Runs the plain loops on one block, touching only its [`region`](Self::region) of each operand.
    pub fn evaluate_block(&self, block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        self.primitive.rules().loops(&self.operands, block, data)
    }
}

struct HostElements {
    tensors: Vec<Tensor>,
    layouts: Vec<Layout>,
}

impl Elements for HostElements {
    fn read(&self, operand: usize, index: &[usize]) -> Scalar {
        let dtype = self.tensors[operand].dtype();
        let start = self.layouts[operand].position(index) as usize * dtype.size();
        dtype.read(&self.tensors[operand].bytes()[start..][..dtype.size()])
    }

    fn write(&mut self, operand: usize, index: &[usize], value: Scalar) {
        let dtype = self.tensors[operand].dtype();
        let start = self.layouts[operand].position(index) as usize * dtype.size();
        dtype.write(value, &mut self.tensors[operand].bytes_mut()[start..][..dtype.size()]);
    }
}
