//! The vocabulary in which ops write their expansions and gradients.

use std::sync::Arc;

use poptorch_primitive::{Expr, Map, Primitive, PrimitiveError, Reduce, Reduction, Term, View};
use poptorch_tensor::{DType, Shape, Tensor, TensorType};

use crate::node::Tensors;
use crate::origin::Origin;
use crate::{Graph, NodeKind, OpError, Registry, TensorId};

/// What emitting one tensor gives.
pub(crate) type Emitted = Result<TensorId, OpError>;

/// Appends primitives to a graph. Every tensor that it is shown has a known type.
pub(crate) struct Emitter<'a> {
    graph: &'a mut Graph,
    origin: Option<Arc<Origin>>,
    /// The operand that was found not to be a constant, if one was.
    pub(crate) unknown: std::cell::Cell<Option<TensorId>>,
    /// The 16-bit type from which the op's operands have been widened, if they have.
    pub(crate) widened_from: Option<DType>,
}

impl<'a> Emitter<'a> {
    pub(crate) fn new(graph: &'a mut Graph, origin: Option<Arc<Origin>>) -> Self {
        Self { graph, origin, unknown: None.into(), widened_from: None }
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.graph.registry
    }

    pub(crate) fn formulas(&self) -> crate::Formulas {
        self.graph.formulas
    }

    pub(crate) fn ty(&self, tensor: TensorId) -> &TensorType {
        self.graph.ty(tensor).expect("callers check that operands have types before they emit")
    }

    pub(crate) fn dtype(&self, tensor: TensorId) -> DType {
        self.ty(tensor).dtype
    }

    pub(crate) fn shape(&self, tensor: TensorId) -> Shape {
        self.ty(tensor).shape.clone()
    }

    pub(crate) fn value(&self, tensor: TensorId) -> Option<&Tensor> {
        self.graph.constant(tensor)
    }

    /// The values of an operand that shapes the op.
    pub(crate) fn ints(&self, what: &'static str, tensor: TensorId) -> Result<Vec<i64>, OpError> {
        let Some(value) = self.value(tensor) else {
            self.unknown.set(Some(tensor));
            return Err(OpError::NotConstant { what });
        };
        if !value.dtype().is_integer() {
            return Err(PrimitiveError::ElementType { what, expected: "integers", found: value.dtype() }.into());
        }
        Ok(value.scalars().map(|value| i64::try_from(value.to_i128()).unwrap_or(i64::MAX)).collect())
    }

    pub(crate) fn constant(&mut self, value: Tensor) -> TensorId {
        let ty = Some(value.ty().clone());
        self.graph.push(NodeKind::Constant(value), &[], [ty], None)[0]
    }

    /// A tensor of type `ty` that holds `value` everywhere, and takes no memory.
    pub(crate) fn full(&mut self, ty: &TensorType, value: f64) -> Emitted {
        let scalar = self.constant(Tensor::scalar(ty.dtype, value));
        self.broadcast(scalar, &ty.shape)
    }

    pub(crate) fn primitive(
        &mut self,
        primitive: impl Into<Primitive>,
        inputs: &[TensorId],
    ) -> Result<Tensors, OpError> {
        let primitive = primitive.into();
        let types = primitive.infer(&inputs.iter().map(|&input| self.ty(input).clone()).collect::<Vec<_>>())?;
        Ok(self.graph.push(NodeKind::Primitive(primitive), inputs, types.into_iter().map(Some), self.origin.clone()))
    }

    /// A primitive with one output.
    pub(crate) fn single(&mut self, primitive: impl Into<Primitive>, inputs: &[TensorId]) -> Emitted {
        Ok(self.primitive(primitive, inputs)?[0])
    }

    pub(crate) fn cast(&mut self, x: TensorId, dtype: DType) -> Emitted {
        if self.dtype(x) == dtype { Ok(x) } else { self.map([x], |[x]| x.cast(dtype)) }
    }

    pub(crate) fn reshape(&mut self, x: TensorId, shape: &[usize]) -> Emitted {
        if *self.ty(x).shape == *shape { Ok(x) } else { self.single(View::Reshape(shape.into()), &[x]) }
    }

    pub(crate) fn broadcast(&mut self, x: TensorId, shape: &[usize]) -> Emitted {
        if *self.ty(x).shape == *shape { Ok(x) } else { self.single(View::Broadcast(shape.into()), &[x]) }
    }

    pub(crate) fn transpose(&mut self, x: TensorId, order: Vec<usize>) -> Emitted {
        let is_identity = order.iter().copied().eq(0..self.ty(x).shape.rank());
        if is_identity { Ok(x) } else { self.single(View::Transpose(order), &[x]) }
    }

    /// A vector with one entry for each channel of `like`, shaped to broadcast along that tensor's second axis.
    pub(crate) fn per_channel(&mut self, what: &'static str, vector: TensorId, like: TensorId) -> Emitted {
        let shape = self.shape(like);
        let channels = shape[axis_of(1, shape.rank())?];
        check_shape(what, &self.shape(vector), &[channels])?;
        self.reshape(vector, &Shape::from(vec![1; shape.rank()]).with(1, channels))
    }

    /// An elementwise function of `inputs`, which are broadcast together.
    pub(crate) fn map<const N: usize>(&mut self, inputs: [TensorId; N], f: impl FnOnce([Term; N]) -> Term) -> Emitted {
        Ok(self.map_terms(&inputs, &[f(std::array::from_fn(Term::arg))])?[0])
    }

    pub(crate) fn map_terms(&mut self, inputs: &[TensorId], outputs: &[Term]) -> Result<Tensors, OpError> {
        let shape = self.common_shape(inputs)?;
        // An operand that is not read must not be kept alive: many gradients ignore the op's input or its output.
        let (expr, used) = self.expr(inputs, outputs)?.without_unused_args();
        let inputs = used.into_iter().map(|arg| self.broadcast(inputs[arg], &shape)).collect::<Result<Tensors, _>>()?;
        self.primitive(Map::new(shape, expr), &inputs)
    }

    /// A reduction of an elementwise function of `inputs`. The reduced axes stay, with size 1.
    pub(crate) fn reduce<const N: usize>(
        &mut self,
        reduction: Reduction,
        axes: &[usize],
        inputs: [TensorId; N],
        f: impl FnOnce([Term; N]) -> Term,
    ) -> Emitted {
        let (shape, expr) = (self.common_shape(&inputs)?, self.expr(&inputs, &[f(std::array::from_fn(Term::arg))])?);
        let inputs = inputs.into_iter().map(|input| self.broadcast(input, &shape)).collect::<Result<Tensors, _>>()?;
        self.single(Reduce::new(reduction, axes, expr), &inputs)
    }

    /// The mean of an elementwise function of `inputs`, in the type of the first. The reduced axes stay, with size 1.
    pub(crate) fn mean<const N: usize>(
        &mut self,
        axes: &[usize],
        inputs: [TensorId; N],
        f: impl FnOnce([Term; N]) -> Term,
    ) -> Emitted {
        let (shape, dtype) = (self.common_shape(&inputs)?, self.dtype(inputs[0]));
        let total = self.reduce(Reduction::Sum, axes, inputs, |args| f(args).cast(counting_type(dtype)))?;
        let count: f64 = axes.iter().map(|&axis| shape[axis] as f64).product();
        self.map([total], |[total]| (total / count).cast(dtype))
    }

    /// The variance of `x` about its `mean`. The reduced axes stay, with size 1.
    pub(crate) fn variance(&mut self, axes: &[usize], x: TensorId, mean: TensorId) -> Emitted {
        if !self.formulas().one_pass_variance {
            // A second pass, because the mean of squares less the squared mean cancels badly.
            return self.mean(axes, [x, mean], |[x, mean]| (&x - &mean) * (&x - &mean));
        }
        let squares = self.mean(axes, [x], |[x]| &x * &x)?;
        self.map([squares, mean], |[squares, mean]| (squares - &mean * &mean).max(0.0))
    }

    /// `x` divided by a number of elements.
    pub(crate) fn share(&mut self, x: TensorId, count: f64) -> Emitted {
        let dtype = self.dtype(x);
        self.map([x], |[x]| (x.cast(counting_type(dtype)) / count).cast(dtype))
    }

    pub(crate) fn sum(&mut self, x: TensorId, axes: &[usize]) -> Emitted {
        if axes.is_empty() { Ok(x) } else { self.reduce(Reduction::Sum, axes, [x], |[x]| x) }
    }

    /// The gradient of a broadcast from `shape`.
    pub(crate) fn sum_to(&mut self, gradient: TensorId, shape: &[usize]) -> Emitted {
        let summed = self.sum(gradient, &grown_axes(shape, &self.shape(gradient)))?;
        self.reshape(summed, shape)
    }

    /// As [`sum_to`](Self::sum_to), for an elementwise function of `inputs`.
    pub(crate) fn sum_of_to<const N: usize>(
        &mut self,
        inputs: [TensorId; N],
        f: impl FnOnce([Term; N]) -> Term,
        shape: &[usize],
    ) -> Emitted {
        let axes = grown_axes(shape, &self.common_shape(&inputs)?);
        let summed = if axes.is_empty() { self.map(inputs, f) } else { self.reduce(Reduction::Sum, &axes, inputs, f) }?;
        self.reshape(summed, shape)
    }

    fn expr(&self, inputs: &[TensorId], outputs: &[Term]) -> Result<Expr, OpError> {
        Ok(Expr::new(&inputs.iter().map(|&input| self.dtype(input)).collect::<Vec<_>>(), outputs)?)
    }

    fn common_shape(&self, inputs: &[TensorId]) -> Result<Shape, OpError> {
        inputs.iter().try_fold(Shape::default(), |shape, &input| broadcast_shapes(&shape, &self.ty(input).shape))
    }
}

/// The axes of `wide` that a broadcast from `shape` adds or lengthens.
fn grown_axes(shape: &[usize], wide: &[usize]) -> Shape {
    let narrow = |axis: usize| axis.checked_sub(wide.len() - shape.len()).map_or(1, |axis| shape[axis]);
    (0..wide.len()).filter(|&axis| narrow(axis) != wide[axis]).collect()
}

/// The type for a count or a total of values of `dtype`, which may be too narrow for one even if their mean fits.
pub(crate) fn counting_type(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_float() && dtype.size() < 4 => DType::F32,
        _ if dtype.is_integer() && dtype.size() < 8 => DType::I64,
        _ => dtype,
    }
}

pub(crate) fn broadcast_shapes(left: &[usize], right: &[usize]) -> Result<Shape, OpError> {
    Shape::from(left)
        .broadcast(right)
        .ok_or_else(|| OpError::Broadcast { left: Box::new(left.into()), right: Box::new(right.into()) })
}

/// `axis`, which counts from the end if it is negative.
pub(crate) fn axis_of(axis: i64, rank: usize) -> Result<usize, OpError> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    Ok(usize::try_from(from_start).ok().filter(|&at| at < rank).ok_or(PrimitiveError::Axis { axis, rank })?)
}

/// `axes` counted from the start, none of which may repeat.
pub(crate) fn axes_of(axes: &[i64], rank: usize) -> Result<Vec<usize>, OpError> {
    let resolved = axes.iter().map(|&axis| axis_of(axis, rank)).collect::<Result<Vec<_>, _>>()?;
    if (1..resolved.len()).any(|at| resolved[..at].contains(&resolved[at])) {
        return Err(crate::error::invalid("axes", format!("{axes:?} names an axis twice")));
    }
    Ok(resolved)
}

pub(crate) fn check_shape(what: &'static str, found: &[usize], expected: &[usize]) -> Result<(), OpError> {
    if found == expected {
        return Ok(());
    }
    Err(PrimitiveError::Shape { what, expected: Box::new(expected.into()), found: Box::new(found.into()) }.into())
}

pub(crate) fn exactly<const N: usize>(inputs: &[TensorId]) -> Result<[TensorId; N], OpError> {
    Ok(inputs.try_into().map_err(|_| PrimitiveError::OperandCount { expected: N, found: inputs.len() })?)
}

/// Two operands and an optional third.
pub(crate) fn two_or_three(inputs: &[TensorId]) -> Result<(TensorId, TensorId, Option<TensorId>), OpError> {
    match *inputs {
        [a, b] => Ok((a, b, None)),
        _ => exactly(inputs).map(|[a, b, c]| (a, b, Some(c))),
    }
}
