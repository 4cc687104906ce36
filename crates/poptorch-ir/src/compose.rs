//! Ops that are made of other ops, once their operands' shapes are known. Their gradients are those of their parts.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use poptorch_tensor::{DType, Shape, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use crate::emit::{Emitter, axis_of};
use crate::node::Tensors;
use crate::ops::{Backward, Expansion, Gradient, Rules};
use crate::{Builder, GraphError, Op, OpError, TensorId};

/// What composing an op gives: its outputs.
pub(crate) type Composed = Result<Vec<TensorId>, GraphError>;

/// An op that specialisation replaces by others.
pub(crate) trait Composite {
    fn output_count(&self) -> usize {
        1
    }

    /// Checks the operands and computes the outputs by other ops.
    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed;
}

impl<T: Composite> Rules for T {
    fn output_count(&self) -> usize {
        Composite::output_count(self)
    }

    fn expand(&self, _: &mut Emitter, _: &[TensorId]) -> Expansion {
        Err(OpError::NotSpecialised)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NotSpecialised)
    }

    fn is_composite() -> bool {
        true
    }

    fn as_composite(&self) -> Option<&dyn Composite> {
        Some(self)
    }
}

/// The [`Builder`], to which it dereferences, as an op sees it while the graph is specialised: every tensor has a type,
/// and ops on constants and shapes fold as they are added.
#[derive(Debug)]
pub struct Composer<'a> {
    builder: &'a mut Builder,
    op: &'a str,
    inputs: &'a [TensorId],
}

impl Composer<'_> {
    /// The type of `x`.
    ///
    /// # Panics
    /// If `x` is neither one of the op's operands nor was made here.
    pub fn ty(&self, x: TensorId) -> TensorType {
        self.graph.ty(x).expect("every tensor of a specialised graph has a type").clone()
    }

    /// The shape of `x`, as [`ty`](Self::ty) gives it.
    pub fn dims(&self, x: TensorId) -> Shape {
        self.ty(x).shape
    }

    /// The shape of `x`, which messages call `what`, if it has `N` axes.
    pub fn dims_of<const N: usize>(&self, what: &str, x: TensorId) -> Result<[usize; N], GraphError> {
        let dims = self.dims(x);
        dims[..].try_into().map_err(|_| self.refuse(format!("{what} must have {N} axes, but has shape {dims}")))
    }

    /// The element type of `x`, as [`ty`](Self::ty) gives it.
    pub fn dtype(&self, x: TensorId) -> DType {
        self.ty(x).dtype
    }

    /// `axis` of `x` counted from the start, where a negative one counts from the end.
    pub fn axis(&self, x: TensorId, axis: i64) -> Result<usize, GraphError> {
        axis_of(axis, self.dims(x).rank()).map_err(|problem| self.fail(problem))
    }

    /// The value of `x`, which shapes the op. Messages call it `what`.
    ///
    /// If it depends on the data, a [segment](crate::Segment) ends here. An error must be passed on.
    pub fn known(&mut self, what: &'static str, x: TensorId) -> Result<Tensor, GraphError> {
        self.pin(what, x, &[]).map_err(|problem| self.fail(problem))
    }

    /// The [`known`](Self::known) value of `x`, which must hold integers.
    pub fn known_ints(&mut self, what: &'static str, x: TensorId) -> Result<Vec<i64>, GraphError> {
        let value = self.known(what, x)?;
        if !value.dtype().is_integer() {
            return Err(self.refuse(format!("its {what} must be integers, but is {}", value.ty())));
        }
        Ok(value.scalars().map(|value| i64::try_from(value.to_i128()).unwrap_or(i64::MAX)).collect())
    }

    /// A scalar constant of the element type of `like`.
    pub fn number(&mut self, value: f64, like: TensorId) -> TensorId {
        let dtype = self.dtype(like);
        self.constant(Tensor::scalar(dtype, value))
    }

    /// `x` times a number.
    pub fn times(&mut self, x: TensorId, factor: f64) -> Result<TensorId, GraphError> {
        if factor == 1.0 {
            return Ok(x);
        }
        let factor = self.number(factor, x);
        self.mul(x, factor)
    }

    /// `x` in `dtype`, with a cast only if it has another.
    pub fn in_type(&mut self, x: TensorId, dtype: DType) -> Result<TensorId, GraphError> {
        if self.dtype(x) == dtype { Ok(x) } else { self.cast(x, dtype) }
    }

    /// `x` in the element type of `like`.
    pub fn in_type_of(&mut self, x: TensorId, like: TensorId) -> Result<TensorId, GraphError> {
        if self.dtype(x) == self.dtype(like) { Ok(x) } else { self.cast_like(x, like) }
    }

    /// `x` in `f32`, if it is a 16-bit float.
    pub fn widened(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        if self.dtype(x).is_half() { self.cast(x, DType::F32) } else { Ok(x) }
    }

    /// As [`widened`](Self::widened), for an op that takes only floats.
    pub fn widened_float(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        match self.dtype(x) {
            dtype if dtype.is_float() => self.widened(x),
            dtype => Err(self.refuse(format!("it takes floats, but was given {dtype}; cast them"))),
        }
    }

    /// `x` under another shape, in which a 0 is a size like any other.
    pub fn reshaped(&mut self, x: TensorId, dims: &[usize]) -> Result<TensorId, GraphError> {
        if *self.dims(x) == *dims {
            return Ok(x);
        }
        let sizes: Vec<_> = dims.iter().map(|&size| i64::try_from(size).unwrap_or(i64::MAX)).collect();
        self.reshape(x, &sizes[..])
    }

    /// The error that names the op, its layer and its operands, and then gives `problem` and its cure.
    pub fn refuse(&self, problem: impl Into<String>) -> GraphError {
        self.fail(OpError::Refused { problem: problem.into() })
    }

    pub(crate) fn fail(&self, problem: impl Into<OpError>) -> GraphError {
        self.builder.blame(self.op, self.inputs, problem.into())
    }

    /// The op's operands, if it has `N`.
    pub(crate) fn operands<const N: usize>(&self) -> Result<[TensorId; N], GraphError> {
        crate::emit::exactly(self.inputs).map_err(|problem| self.fail(problem))
    }
}

impl Deref for Composer<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        self.builder
    }
}

impl DerefMut for Composer<'_> {
    fn deref_mut(&mut self) -> &mut Builder {
        self.builder
    }
}

impl Builder {
    /// Adds an op with so many `outputs`, for which `build` adds other ops each time the graph is specialised. So it
    /// can look at shapes that are open now, and it has a gradient if its parts have.
    ///
    /// `build` may use only the operands that it is given. Messages call the op `name`. Two ops of one name that differ
    /// in what they build must differ in `key`, which is all that caches and the text form keep of `build`.
    ///
    /// ```
    /// # use poptorch_ir::{Builder, Dim};
    /// # use poptorch_tensor::{DType, Tensor};
    /// let mut g = Builder::new();
    /// let x = g.input("x", DType::F32, [Dim::open("n")])?;
    /// let shares = g.defer("shares", "", &[x], 1, |g, x| {
    ///     let count = g.dims(x[0])[0] as f64;
    ///     let count = g.number(count, x[0]);
    ///     Ok(vec![g.div(x[0], count)?])
    /// })?;
    /// g.output("shares", shares[0])?;
    /// let results = g.finish().evaluate(&[("x", Tensor::new([2], &[1.0_f32, 3.0])?)])?;
    /// assert_eq!(results.outputs[0].1.values::<f32>()?, [0.5, 1.5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn defer(
        &mut self,
        name: &str,
        key: &str,
        inputs: &[TensorId],
        outputs: usize,
        build: impl Fn(&mut Composer, &[TensorId]) -> Result<Vec<TensorId>, GraphError> + Send + Sync + 'static,
    ) -> Result<Vec<TensorId>, GraphError> {
        if outputs == 0 {
            return Ok(Vec::new());
        }
        let deferred = Deferred { name: name.into(), key: key.into(), outputs, build: Build(Some(Arc::new(build))) };
        Ok(self.apply_many(Op(deferred.into()), inputs)?.to_vec())
    }

    /// Adds the parts of the composite `op` to a builder that is specialising.
    pub(crate) fn compose(
        &mut self,
        op: &str,
        parts: &dyn Composite,
        inputs: &[TensorId],
    ) -> Result<Tensors, GraphError> {
        let (origin, expected) = (self.origin.clone(), parts.output_count());
        let outputs = parts.compose(&mut Composer { builder: self, op, inputs }, inputs);
        self.origin = origin;
        let outputs = outputs.and_then(|outputs| self.check_own(&outputs).map(|()| outputs))?;
        if outputs.len() != expected {
            let problem = format!("it gives {} tensors but was declared with {expected}", outputs.len());
            return Err(self.blame(op, inputs, OpError::Refused { problem }));
        }
        Ok(outputs.into_iter().collect())
    }

    /// The types of the outputs of the composite `op`, each `None` if it has to wait for specialisation.
    pub(crate) fn infer_composite(
        &self,
        op: &str,
        parts: &dyn Composite,
        inputs: &[TensorId],
    ) -> Vec<Option<TensorType>> {
        // Specialising meets any error again, and can then name the real operands.
        let types = self.graph.standing_in(inputs).ok().and_then(|(graph, operands)| {
            let mut apart = Self { graph, is_specialising: true, ..Self::verbatim() };
            let outputs = apart.compose(op, parts, &operands).ok()?;
            Some(outputs.iter().map(|&x| apart.graph.ty(x).filter(|_| !apart.is_handle(x)).cloned()).collect())
        });
        types.unwrap_or_else(|| vec![None; parts.output_count()])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Deferred {
    pub(crate) name: String,
    key: String,
    outputs: usize,
    #[serde(skip)]
    build: Build,
}

type BuildFn = dyn Fn(&mut Composer, &[TensorId]) -> Composed + Send + Sync;

/// Absent in a graph that was read from text.
#[derive(Clone, Default)]
struct Build(Option<Arc<BuildFn>>);

/// The key speaks for it.
impl PartialEq for Build {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Build")
    }
}

impl Composite for Deferred {
    fn output_count(&self) -> usize {
        self.outputs
    }

    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed {
        let lost = || g.refuse("its code is not kept in the text form; specialise a graph before printing it");
        let build = self.build.0.as_ref().ok_or_else(lost)?;
        build(g, inputs)
    }
}
