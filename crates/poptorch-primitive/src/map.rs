//! Elementwise maps, and reductions of their results.

use poptorch_tensor::{DType, Scalar, Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_axis, check_same_type, check_shape, invalid};
use crate::expr::Values;
use crate::{Axis, AxisKind, BinaryOp, Elements, Expr, Fault, PrimitiveError, Region};

/// Applies an expression at every position of a shape, which all operands have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Map {
    /// The shape of every operand.
    pub shape: Shape,
    /// One argument for each input, one result for each output.
    pub expr: Expr,
}

impl Map {
    /// A map of `expr` over `shape`.
    pub fn new(shape: impl Into<Shape>, expr: Expr) -> Self {
        Self { shape: shape.into(), expr }
    }
}

impl Rules for Map {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        check_args(&self.expr, inputs, &self.shape)?;
        Ok(self.expr.output_types().map(|dtype| TensorType::new(dtype, &self.shape)).collect())
    }

    fn region(&self, _: &[TensorType], _: usize, block: &Region) -> Region {
        block.clone()
    }

    fn loops(&self, _: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let mut values = Values::new();
        block.try_for_each(|index| {
            self.expr.evaluate(&mut values, |arg| data.read(arg, index))?;
            for (output, &node) in (self.expr.args().len()..).zip(self.expr.outputs()) {
                data.write(output, index, values[node]);
            }
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        self.expr.can_fault()
    }
}

pub(crate) fn check_args(expr: &Expr, inputs: &[TensorType], shape: &[usize]) -> Result<(), PrimitiveError> {
    if inputs.len() != expr.args().len() {
        return Err(PrimitiveError::OperandCount { expected: expr.args().len(), found: inputs.len() });
    }
    inputs.iter().zip(expr.args()).try_for_each(|(input, &arg)| {
        check_same_type(input.dtype, arg)?;
        check_shape("each elementwise operand", &input.shape, shape)
    })
}

/// How many values become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The greatest, or NaN if any is.
    Max,
    /// The least, or NaN if any is.
    Min,
}

impl Reduction {
    /// The function that takes in one more value.
    pub fn op(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }

    /// The result for no values.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => dtype.cast(Scalar::Int(0)),
            Self::Product => dtype.cast(Scalar::Int(1)),
            Self::Max => dtype.range().0,
            Self::Min => dtype.range().1,
        }
    }
}

/// Applies an expression at every position and reduces the results. The reduced axes stay, with size 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Reduce {
    /// How the results combine.
    pub reduction: Reduction,
    /// The axes that are reduced.
    pub axes: Vec<usize>,
    /// One argument for each input, of which there is at least one, and one result.
    pub expr: Expr,
}

impl Reduce {
    /// A reduction of `expr` along `axes`.
    pub fn new(reduction: Reduction, axes: &[usize], expr: Expr) -> Self {
        Self { reduction, axes: axes.to_vec(), expr }
    }
}

impl Rules for Reduce {
    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let ([first, ..], &[result]) = (inputs, self.expr.outputs()) else {
            return Err(invalid("expression", "a reduction needs at least one input and exactly one result"));
        };
        check_args(&self.expr, inputs, &first.shape)?;
        let dtype = self.reduction.op().result_type(self.expr.nodes()[result].1)?;
        let mut shape = first.shape.clone();
        for &axis in &self.axes {
            check_axis(axis, shape.rank())?;
            shape[axis] = 1;
        }
        Ok(vec![TensorType::new(dtype, shape)])
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        let mut space = Axis::parallel(&operands[0].shape);
        self.axes.iter().for_each(|&axis| space[axis].kind = AxisKind::Reduced);
        space
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        let mut region = block.clone();
        if operand == operands.len() - 1 {
            self.axes.iter().for_each(|&axis| region[axis] = 0..1);
        }
        region
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let (output, mut values) = (operands.len() - 1, Values::new());
        self.region(operands, output, block).try_for_each(|kept| {
            let mut line: Region = kept.iter().map(|&at| at..at + 1).collect();
            self.axes.iter().for_each(|&axis| line[axis] = block[axis].clone());
            let mut total = self.reduction.identity(operands[output].dtype);
            line.try_for_each(|index| {
                self.expr.evaluate(&mut values, |arg| data.read(arg, index))?;
                total = self.reduction.op().apply(total, values[self.expr.outputs()[0]])?;
                Ok(())
            })?;
            data.write(output, kept, total);
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        self.expr.can_fault()
    }
}
