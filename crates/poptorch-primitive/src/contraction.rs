//! Sums of products, with the elementwise work that follows them.

use poptorch_tensor::{DType, Scalar, Shape, TensorType};
use serde::{Deserialize, Serialize};

use crate::computation::Rules;
use crate::error::{check_rank, check_same_type, check_shape};
use crate::expr::{Values, add, check_number, multiply};
use crate::map::check_args;
use crate::region::{joined, moved};
use crate::{Axis, Conv, Elements, Expr, Fault, PrimitiveError, Region, Serial};

/// A product of the first two inputs, passed through an expression with the other inputs before it is stored.
///
/// The iteration space is the product's axes, followed by any summed axes that can be cut.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Contraction {
    /// Which elements are multiplied and summed.
    pub product: Product,
    /// Takes the product, then the inputs after the second, which have the product's shape. Gives the outputs.
    pub epilogue: Expr,
    /// A narrower type to which each running sum is rounded after every [`PARTIAL_TERMS`](Self::PARTIAL_TERMS) terms,
    /// and at its end. A convolution's terms may be taken in any order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partials: Option<DType>,
    /// The pieces in which the passes are to make a matrix product.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<Serial>,
}

/// The kinds of [`Contraction`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Product {
    /// `[batch…, m, k]` by `[batch…, k, n]`. The summed axis is `k`.
    Matmul,
    /// An input `[batch, channels, positions…]` by filters `[filters, channels / groups, taps…]`.
    Conv(Conv),
    /// The output's gradient by the filters: the gradient of an input of this shape.
    ConvInputGrad(Conv, Shape),
    /// The input by the output's gradient: the filters' gradient. The summed axes are the batch and the positions.
    ConvFilterGrad(Conv),
}

impl Contraction {
    /// The terms that are added to a sum between two roundings to the type of its [`partials`](Self::partials).
    pub const PARTIAL_TERMS: usize = 16;

    /// A product followed by `epilogue`.
    pub fn new(product: Product, epilogue: Expr) -> Self {
        Self { product, epilogue, partials: None, serial: None }
    }

    /// The same sums, followed by another epilogue.
    pub fn with_epilogue(self, epilogue: Expr) -> Self {
        Self { epilogue, ..self }
    }

    /// The same product, with its running sums rounded to `partials`.
    pub fn with_partials(self, partials: DType) -> Self {
        Self { partials: Some(partials), ..self }
    }

    fn sum(&self, operands: &[TensorType], block: &Region, index: &[usize], data: &dyn Elements) -> Scalar {
        let (mut total, mut terms) = (Scalar::Int(0), 0);
        let round = |total: Scalar| self.partials.map_or(total, |partials| partials.cast(total));
        let mut take = |a: &[usize], b: &[usize]| {
            (total, terms) = (add(total, multiply(data.read(0, a), data.read(1, b))), terms + 1);
            if terms % Self::PARTIAL_TERMS == 0 {
                total = round(total);
            }
        };
        let (a, b, summed) = (&operands[0].shape, &operands[1].shape, &block[index.len()..]);
        match &self.product {
            Product::Matmul => {
                let last = index.len() - 1;
                summed[0].clone().for_each(|k| take(&moved(index, last, k), &moved(index, last - 1, k)));
            }
            Product::Conv(conv) => conv.forward_terms(a, b, index, &mut take),
            Product::ConvInputGrad(conv, _) => conv.input_grad_terms(a, b, index, &mut take),
            Product::ConvFilterGrad(conv) => conv.filter_grad_terms(a, b, summed, index, &mut take),
        }
        operands[0].dtype.cast(round(total))
    }
}

impl Product {
    /// The product's shape, or why operands of shapes `a` and `b` have none.
    pub fn shape(&self, a: &Shape, b: &Shape) -> Result<Shape, PrimitiveError> {
        match self {
            Self::Matmul => {
                check_rank("the left operand", a, a.rank().max(2))?;
                check_rank("the right operand", b, a.rank())?;
                let last = a.rank() - 1;
                if a[last] != b[last - 1] {
                    return Err(PrimitiveError::InnerDimension { columns: a[last], rows: b[last - 1] });
                }
                check_shape("the right operand", b, &joined(&a[..last - 1], &b[last - 1..]))?;
                Ok(a.with(last, b[last]))
            }
            Self::Conv(conv) => conv.output_shape(a, b),
            Self::ConvInputGrad(conv, input) => {
                check_shape("the output's gradient", a, &conv.output_shape(input, b)?)?;
                Ok(input.clone())
            }
            Self::ConvFilterGrad(conv) => {
                let filters = conv.filter_shape(a, b)?;
                check_shape("the output's gradient", b, &conv.output_shape(a, &filters)?)?;
                Ok(filters)
            }
        }
    }
}

impl Rules for Contraction {
    fn name(&self) -> Option<&'static str> {
        Some(match self.product {
            Product::Matmul => "matmul",
            Product::Conv(_) => "conv",
            Product::ConvInputGrad(..) => "conv_input_grad",
            Product::ConvFilterGrad(_) => "conv_filter_grad",
        })
    }

    fn infer(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>, PrimitiveError> {
        let [a, b, others @ ..] = inputs else {
            return Err(PrimitiveError::OperandCount { expected: 2, found: inputs.len() });
        };
        check_same_type(a.dtype, b.dtype)?;
        check_number(a.dtype)?;
        if let Product::ConvInputGrad(_, input) = &self.product {
            TensorType::new(a.dtype, input).bytes()?;
        }
        let shape = self.product.shape(&a.shape, &b.shape)?;
        check_args(&self.epilogue, &[&[TensorType::new(a.dtype, &shape)], others].concat(), &shape)?;
        Ok(self.epilogue.output_types().map(|dtype| TensorType::new(dtype, &shape)).collect())
    }

    fn space(&self, operands: &[TensorType]) -> Vec<Axis> {
        let (a, b) = (&operands[0].shape, &operands[1].shape);
        let mut space = Axis::parallel(&operands[operands.len() - 1].shape);
        match &self.product {
            Product::Matmul => space.push(Axis::reduced(a[a.rank() - 1])),
            Product::ConvFilterGrad(_) => {
                space[2..].iter_mut().for_each(|taps| taps.kind = crate::AxisKind::Whole);
                space.extend(joined(&b[..1], &b[2..]).into_iter().map(Axis::reduced));
            }
            Product::Conv(_) | Product::ConvInputGrad(..) => {}
        }
        space
    }

    fn region(&self, operands: &[TensorType], operand: usize, block: &Region) -> Region {
        let (a, b) = (&operands[0].shape, &operands[1].shape);
        let (product, summed) = block.split_at(a.rank());
        let product = Region::from(product);
        if operand >= 2 {
            return product;
        }
        let [of_a, of_b] = match &self.product {
            Product::Matmul => [1, 2].map(|from_end| product.with(a.rank() - from_end, summed[0].clone())),
            Product::Conv(conv) => conv.forward_regions(a, b, &product),
            Product::ConvInputGrad(conv, _) => conv.input_grad_regions(a, b, &product),
            Product::ConvFilterGrad(conv) => conv.filter_grad_regions(a, b, &product, summed),
        };
        if operand == 0 { of_a } else { of_b }
    }

    fn loops(&self, operands: &[TensorType], block: &Region, data: &mut dyn Elements) -> Result<(), Fault> {
        let (first_output, mut values) = (self.epilogue.args().len() + 1, Values::new());
        self.region(operands, first_output, block).try_for_each(|index| {
            let product = self.sum(operands, block, index, data);
            self.epilogue.evaluate(&mut values, |arg| if arg == 0 { product } else { data.read(arg + 1, index) })?;
            for (output, &node) in (first_output..).zip(self.epilogue.outputs()) {
                data.write(output, index, values[node]);
            }
            Ok(())
        })
    }

    fn can_fault(&self) -> bool {
        self.epilogue.can_fault()
    }
}
