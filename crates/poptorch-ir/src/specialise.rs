//! From a graph with open shapes to one in which every shape is known.

use std::borrow::Cow;
use std::collections::HashMap;
use std::iter::repeat_n;

use poptorch_primitive::Primitive;
use poptorch_tensor::{Tensor, TensorType};

use crate::calls::INLINED_ELEMENTS;
use crate::emit::Emitter;
use crate::node::Tensors;
use crate::ops::Kind;
use crate::segments::Pins;
use crate::{Builder, Dim, Graph, GraphError, Input, NodeKind, Op, OpError, Rewriter, TensorId};

/// A folded constant may be this large. A larger one would be slow to make, and a second copy of a fixed weight.
const FOLDED_ELEMENTS: usize = 1 << 16;

type Lent = Option<Box<Pins>>;

impl Graph {
    /// This graph for inputs of the given types, with shape arithmetic and other constant ops folded away.
    ///
    /// An input with no open dimension may be left out. State never folds. If a shape depends on the data, the error
    /// [says so](GraphError::needs_data).
    pub fn specialise(&self, inputs: &[(&str, TensorType)]) -> Result<Self, GraphError> {
        Ok(self.specialise_with(inputs, None)?.0)
    }

    /// Asks `pins` for the values that are no constants, and hands them back.
    pub(crate) fn specialise_with(
        &self,
        inputs: &[(&str, TensorType)],
        pins: Lent,
    ) -> Result<(Self, Lent), GraphError> {
        let mut conflict = None;
        // Axes of one name that differ are the likeliest cause of whatever went wrong after them.
        self.specialise_noting(inputs, pins, &mut conflict)
            .map_err(|error| conflict.filter(|_| !error.needs_data()).unwrap_or(error))
    }

    fn specialise_noting(
        &self,
        inputs: &[(&str, TensorType)],
        pins: Lent,
        conflict: &mut Option<GraphError>,
    ) -> Result<(Self, Lent), GraphError> {
        if let Some((name, _)) = inputs.iter().find(|(name, _)| self.inputs().all(|(_, input)| input.name != *name)) {
            return Err(GraphError::unknown_name("input", name, self.inputs().map(|(_, input)| input.name.as_str())));
        }
        let (mut rewriter, mut dimensions) = (Rewriter::new(self), HashMap::new());
        let reads = if pins.is_some() { self.read_counts() } else { Vec::new() };
        rewriter.builder().pins = pins;
        for (id, node) in self.nodes() {
            let operands = rewriter.inputs(id);
            let builder = rewriter.builder_for(id);
            builder.is_specialising = true;
            builder.begin_op();
            let outputs = match node.kind() {
                NodeKind::Input(input) => {
                    let given = inputs.iter().find(|(name, _)| *name == input.name).map(|(_, ty)| ty.clone());
                    let ty = given.or_else(|| input.fixed_type()).ok_or_else(|| input.missing())?;
                    if let Some(found) = input.check(&ty, &mut dimensions)? {
                        conflict.get_or_insert(if self.has_loose_dimensions { found } else { return Err(found) });
                    }
                    Tensors::from_slice(&[builder.input(&input.name, ty.dtype, ty.shape.iter().copied())?])
                }
                NodeKind::Op(op) => builder.apply_many(op.clone(), &operands)?,
                _ => {
                    rewriter.copy(id);
                    continue;
                }
            };
            rewriter.replace(id, &outputs);
            let counts = node.outputs().iter().map(|old| reads.get(old.index()).copied().unwrap_or(0));
            rewriter.builder().hold(outputs.iter().zip(counts).flat_map(|(&new, count)| repeat_n(new, count)));
            rewriter.builder().release(operands);
        }
        let builder = rewriter.builder();
        for (buffer, value) in std::mem::take(&mut builder.inlining.statistics) {
            builder.update(buffer, value)?;
        }
        let pins = builder.pins.take();
        Ok((rewriter.finish()?, pins))
    }
}

impl Builder {
    /// Adds or folds `op`, with constants in place of the operands that shape it.
    pub(crate) fn apply_pinning(&mut self, op: &Op, inputs: &[TensorId]) -> Result<Tensors, OpError> {
        if inputs.iter().any(|&x| self.is_handle(x)) {
            return Err(OpError::Refused { problem: "it takes only tensors, not a list or an absent value".into() });
        }
        let (mut inputs, mut op) = (self.with_pinned(inputs), Cow::Borrowed(op));
        if self.graph.is_for_training && op.0.has_dropout() {
            op.to_mut().0.start_dropping();
        }
        loop {
            let what = match self.apply_or_fold(&op, &inputs) {
                Err(OpError::NotConstant { what }) if self.pins.is_some() => what,
                outcome => return outcome,
            };
            let at = self.unknown_operand(&op, &inputs)?.ok_or(OpError::NotConstant { what })?;
            let value = self.pin(what, inputs[at], &[])?;
            inputs[at] = self.constant(value);
        }
    }

    /// The position of an operand whose value `op` lacks. A body does not say which, so any that may serve is tried.
    fn unknown_operand(&self, op: &Op, inputs: &[TensorId]) -> Result<Option<usize>, OpError> {
        let (mut apart, operands) = self.graph.standing_in(inputs)?;
        let mut cx = Emitter::new(&mut apart, None);
        _ = op.expand(&mut cx, &operands);
        let may_shape = |&x: &TensorId| {
            let is_small = |ty: &TensorType| ty.dtype.is_integer() && ty.shape.elements() <= INLINED_ELEMENTS;
            self.graph.constant(x).is_none() && self.graph.state(x).is_none() && self.graph.ty(x).is_some_and(is_small)
        };
        let named = operands.iter().position(|&operand| Some(operand) == cx.unknown.get());
        Ok(named.or_else(|| inputs.iter().rposition(may_shape)))
    }

    pub(crate) fn apply_or_fold(&mut self, op: &Op, inputs: &[TensorId]) -> Result<Tensors, OpError> {
        let (apart, outputs) = op.expand_apart(&self.graph, inputs)?;
        let elements = |graph: &Graph, tensors: &[TensorId]| {
            tensors
                .iter()
                .filter_map(|&tensor| graph.ty(tensor))
                .fold(0_usize, |sum, ty| sum.saturating_add(ty.shape.elements()))
        };
        let is_small = elements(&apart, &outputs) <= FOLDED_ELEMENTS;
        // Even a constant can have a gradient of its own.
        let may_fold = is_small && !matches!(op.0, Kind::OwnGradient(_));
        if may_fold && let Some(values) = constant_values(&apart, &outputs)? {
            return Ok(values.into_iter().map(|value| self.constant(value)).collect());
        }
        let types = outputs.iter().map(|&output| apart.ty(output).cloned());
        Ok(self.graph.push(NodeKind::Op(op.clone()), inputs, types, self.origin.clone()))
    }
}

/// The values of `outputs` in a graph of primitives, unless they depend on an input or a call.
fn constant_values(graph: &Graph, outputs: &[TensorId]) -> Result<Option<Vec<Tensor>>, OpError> {
    let needed = graph.ancestors(outputs.iter().copied());
    let calls = graph.nodes().any(|(_, node)| matches!(node.primitive(), Some(Primitive::Call(_))));
    if calls || graph.inputs().any(|(input, _)| needed[graph.producer(input).index()]) {
        return Ok(None);
    }
    graph.interpret(outputs, &[]).map(Some).map_err(|(_, problem)| problem)
}

impl Input {
    /// The error for a step that needs this input and was not given it.
    pub fn missing(&self) -> GraphError {
        GraphError::MissingInput { name: self.name.clone(), expected: self.to_string() }
    }

    /// `dimensions` holds the input that first fixed each named dimension, and to what. Gives any conflict with that.
    fn check<'a>(
        &'a self,
        ty: &TensorType,
        dimensions: &mut HashMap<&'a str, (&'a str, usize)>,
    ) -> Result<Option<GraphError>, GraphError> {
        let mismatch = |cure| GraphError::InputMismatch {
            name: self.name.clone(),
            expected: self.to_string(),
            found: ty.clone().into(),
            cure,
        };
        if ty.dtype != self.dtype {
            return Err(mismatch("convert it to that element type"));
        }
        let mut conflict = None;
        if ty.shape.rank() != self.dims.len() && self.has_rank() {
            return Err(mismatch("reshape it to that many axes"));
        }
        for (axis, (dim, &size)) in self.dims.iter().zip(ty.shape.iter()).enumerate().rev() {
            match dim {
                Dim::Fixed(fixed) if *fixed != size && axis == 0 => {
                    return Err(mismatch("give that many rows, or export the model with an open batch dimension"));
                }
                Dim::Fixed(fixed) if *fixed != size => return Err(mismatch("give data of that shape")),
                Dim::Open(dimension) => {
                    let first = *dimensions.entry(dimension).or_insert((&self.name, size));
                    if first.1 != size {
                        let (first, second) = ((first.0.into(), first.1), (self.name.clone(), size));
                        conflict = Some(GraphError::DimensionConflict { dimension: dimension.clone(), first, second });
                    }
                }
                _ => {}
            }
        }
        Ok(conflict)
    }
}
