//! Matrix products.

use poptorch_primitive::{Contraction, Expr, PrimitiveError, Product, Serial, SerialisationMode, Span};
use poptorch_tensor::{DType, Shape};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Rules, Serialisation, broadcast_part, one};
use crate::emit::{Emitted, Emitter, broadcast_shapes, exactly, two_or_three};
use crate::error::invalid;
use crate::{Builder, GraphError, OpError, TensorId};

impl Builder {
    /// The matrix product under NumPy's rules: leading axes broadcast, and a vector is a row or a column.
    pub fn matmul(&mut self, a: TensorId, b: TensorId) -> Result<TensorId, GraphError> {
        self.apply(Matmul::default(), &[a, b])
    }

    /// `alpha * a * b + beta * c` for matrices `a` and `b`; `c` is broadcast.
    pub fn gemm(&mut self, a: TensorId, b: TensorId, c: Option<TensorId>, gemm: Gemm) -> Result<TensorId, GraphError> {
        self.apply(gemm, &[&[a, b], c.as_slice()].concat())
    }
}

/// A product with no epilogue.
pub(super) fn contract(cx: &mut Emitter, product: Product, a: TensorId, b: TensorId) -> Emitted {
    cx.single(Contraction::new(product, Expr::identity(cx.dtype(a))), &[a, b])
}

fn flip(cx: &mut Emitter, matrices: TensorId) -> Emitted {
    let mut order: Vec<_> = (0..cx.shape(matrices).rank()).collect();
    let last = order.len() - 1;
    order.swap(last - 1, last);
    cx.transpose(matrices, order)
}

/// How a product and its gradients are computed, where that differs from the usual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Manner {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) serialisation: Option<Serialisation>,
    /// The type of the running sums.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) partials: Option<DType>,
}

impl Manner {
    fn is_usual(&self) -> bool {
        *self == Self::default()
    }

    fn product(self, cx: &mut Emitter, [a, b]: [TensorId; 2]) -> Emitted {
        let product = cx.single(self.contraction(cx, a), &[a, b])?;
        let Some(Serialisation { mode, factor, .. }) = self.serialisation else { return Ok(product) };
        let (shape, from_end, what) = match mode {
            SerialisationMode::InputChannels => (cx.shape(a), 2, "rows (input_channels)"),
            SerialisationMode::ReducingDim => (cx.shape(a), 1, "terms of each sum (reducing_dim)"),
            _ => (cx.shape(b), 1, "columns (output_channels)"),
        };
        match shape[shape.rank() - from_end] {
            size if size.is_multiple_of(factor) => Ok(product),
            size => Err(invalid(
                "serialisation",
                format!("the factor {factor} does not divide the {size} {what}; choose a divisor of {size}"),
            )),
        }
    }

    /// The gradient of `operands[input]` in their product.
    fn gradient(self, cx: &mut Emitter, [a, b]: [TensorId; 2], input: usize, dy: TensorId) -> Emitted {
        let (factors, summed) = match input {
            0 => ([dy, flip(cx, b)?], SerialisationMode::OutputChannels),
            _ => ([flip(cx, a)?, dy], SerialisationMode::InputChannels),
        };
        let mut contraction = self.contraction(cx, dy);
        contraction.serial = contraction.serial.map(|serial| serial.swapped(summed, SerialisationMode::ReducingDim));
        cx.single(contraction, &factors)
    }

    fn contraction(self, cx: &Emitter, operand: TensorId) -> Contraction {
        let mut contraction = Contraction::new(Product::Matmul, Expr::identity(cx.dtype(operand)));
        let serial =
            |it: Serialisation| Serial::new(it.mode, it.factor, cx.widened_from.filter(|_| !it.keep_precision));
        (contraction.partials, contraction.serial) = (self.partials, self.serialisation.map(serial));
        contraction
    }
}

/// The rows of `a` and the columns of `b` that make the `wanted` part of their product.
fn factor_parts([a, b]: [&Shape; 2], wanted: &[Span]) -> [Vec<Span>; 2] {
    [(a, 1), (b, 2)].map(|(factor, from_end)| {
        let (mut part, depth) = (broadcast_part(factor, wanted), factor.rank() - from_end);
        part[depth] = Span::new(0, factor[depth], 1);
        part
    })
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Matmul {
    #[serde(default, skip_serializing_if = "Manner::is_usual")]
    pub(super) manner: Manner,
}

/// A NumPy product, as one of two stacks of matrices.
struct Stacks {
    /// Each operand's shape as a stack, before it is broadcast.
    own: [Shape; 2],
    batch: Shape,
    result: Shape,
}

impl Stacks {
    fn new(a: &Shape, b: &Shape) -> Result<Self, OpError> {
        let scalar = |what| PrimitiveError::Rank { what, expected: 1, found: 0 };
        let (&depth, a_outer) = a.split_last().ok_or(scalar("the left operand"))?;
        let (right, columns) = match **b {
            [] => return Err(scalar("the right operand").into()),
            [rows] => (Shape::from([rows, 1]), None),
            [.., columns] => (b.clone(), Some(columns)),
        };
        if right.rank() == 2 {
            // One tall product is faster than many short ones, and its gradient needs no sum.
            let (left, result) = ([a_outer.iter().product(), depth].into(), a_outer.iter().copied().chain(columns));
            return Ok(Self { own: [left, right], batch: Shape::default(), result: result.collect() });
        }
        let left = if a_outer.is_empty() { [1, depth].into() } else { a.clone() };
        let batch = broadcast_shapes(&left[..left.rank() - 2], &right[..right.rank() - 2])?;
        let result = batch.iter().chain(a_outer.last()).copied().chain(columns).collect();
        Ok(Self { own: [left, right], batch, result })
    }

    fn stack_of(&self, rows: &Shape, columns: &Shape) -> Shape {
        self.batch.iter().copied().chain([rows[rows.rank() - 2], columns[columns.rank() - 1]]).collect()
    }

    fn operands(&self, cx: &mut Emitter, inputs: [TensorId; 2]) -> Result<[TensorId; 2], OpError> {
        let mut stacked = |input: TensorId, own: &Shape| {
            let matrices = cx.reshape(input, own)?;
            cx.broadcast(matrices, &self.stack_of(own, own))
        };
        Ok([stacked(inputs[0], &self.own[0])?, stacked(inputs[1], &self.own[1])?])
    }
}

impl Rules for Matmul {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        let [a, b] = *operands else { return None };
        // The factor of a serialisation might not divide a part.
        (a.rank().min(b.rank()) >= 2 && self.manner.serialisation.is_none())
            .then(|| factor_parts([a, b], wanted).into())
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [a, b] = exactly(inputs)?;
        let stacks = Stacks::new(&cx.shape(a), &cx.shape(b))?;
        if self.manner.serialisation.is_some() && cx.shape(a).rank().min(cx.shape(b).rank()) < 2 {
            return Err(invalid("serialisation", "an operand is a vector; give each at least 2 axes"));
        }
        let operands = stacks.operands(cx, [a, b])?;
        let product = self.manner.product(cx, operands)?;
        one(cx.reshape(product, &stacks.result))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        let [a, b] = exactly(at.inputs)?;
        let stacks = Stacks::new(&cx.shape(a), &cx.shape(b))?;
        let operands = stacks.operands(cx, [a, b])?;
        let dy = cx.reshape(at.dy, &stacks.stack_of(&stacks.own[0], &stacks.own[1]))?;
        let wide = self.manner.gradient(cx, operands, at.input, dy)?;
        let own = cx.sum_to(wide, &stacks.own[at.input])?;
        cx.reshape(own, &cx.shape(at.x())).map(Some)
    }
}

/// The settings of [`Builder::gemm`]. By default nothing is transposed and both factors are 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gemm {
    transposed: [bool; 2],
    alpha: f64,
    beta: f64,
    #[serde(default, skip_serializing_if = "Manner::is_usual")]
    pub(super) manner: Manner,
}

impl Default for Gemm {
    fn default() -> Self {
        Self { transposed: [false; 2], alpha: 1.0, beta: 1.0, manner: Manner::default() }
    }
}

impl Gemm {
    /// Transposes `a` first.
    pub fn transpose_a(mut self) -> Self {
        self.transposed[0] = true;
        self
    }

    /// Transposes `b` first.
    pub fn transpose_b(mut self) -> Self {
        self.transposed[1] = true;
        self
    }

    /// Scales the product.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Scales `c`.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    fn oriented(&self, cx: &mut Emitter, input: usize, matrix: TensorId) -> Emitted {
        match cx.shape(matrix).rank() {
            2 if self.transposed[input] => flip(cx, matrix),
            2 => Ok(matrix),
            found => Err(PrimitiveError::Rank { what: "each factor", expected: 2, found }.into()),
        }
    }
}

fn scaled(cx: &mut Emitter, x: TensorId, factor: f64) -> Emitted {
    let dtype = cx.dtype(x);
    let working = if dtype.is_float() { dtype } else { DType::F64 };
    if factor == 1.0 { Ok(x) } else { cx.map([x], |[x]| (x.cast(working) * factor).cast(dtype)) }
}

impl Rules for Gemm {
    fn needs(&self, operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        if self.manner.serialisation.is_some() {
            return None;
        }
        let oriented =
            |at: usize| operands[at].iter().copied().cycle().skip(self.transposed[at].into()).take(2).collect();
        let mut parts = factor_parts([&oriented(0), &oriented(1)], wanted);
        parts.iter_mut().zip(self.transposed).for_each(|(part, is_flipped)| part.rotate_left(is_flipped.into()));
        Some(parts.into_iter().chain(operands.get(2).map(|c| broadcast_part(c, wanted))).collect())
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let (a, b, c) = two_or_three(inputs)?;
        let (a, b) = (self.oriented(cx, 0, a)?, self.oriented(cx, 1, b)?);
        let product = self.manner.product(cx, [a, b])?;
        let product = scaled(cx, product, self.alpha)?;
        // As in BLAS, a zero `beta` means that `c` is not read, so a NaN in it does not spread.
        let Some(c) = c.filter(|_| self.beta != 0.0) else { return one(Ok(product)) };
        let c = scaled(cx, c, self.beta)?;
        let c = cx.broadcast(c, &cx.shape(product))?;
        one(cx.map([product, c], |[product, c]| product + c))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        if at.input == 2 {
            if self.beta == 0.0 {
                return Ok(None);
            }
            let summed = cx.sum_to(at.dy, &cx.shape(at.x()))?;
            return scaled(cx, summed, self.beta).map(Some);
        }
        let operands = [self.oriented(cx, 0, at.inputs[0])?, self.oriented(cx, 1, at.inputs[1])?];
        let dy = scaled(cx, at.dy, self.alpha)?;
        let gradient = self.manner.gradient(cx, operands, at.input, dy)?;
        self.oriented(cx, at.input, gradient).map(Some)
    }
}
