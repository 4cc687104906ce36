//! From a graph with open shapes to one in which every shape is known.

use std::collections::HashMap;

use poptorch_primitive::Primitive;
use poptorch_tensor::{Tensor, TensorType};

use crate::node::Tensors;
use crate::{Builder, Dim, Graph, GraphError, Input, NodeKind, Op, OpError, Rewriter, TensorId};

/// A folded constant may be this large, or as large as its operands. A larger one is cheaper to compute than keep.
const FOLDED_ELEMENTS: usize = 1 << 16;

impl Graph {
    /// This graph for inputs of the given types, with shape arithmetic and other constant ops folded away.
    ///
    /// An input with no open dimension may be left out. State never folds.
    pub fn specialise(&self, inputs: &[(&str, TensorType)]) -> Result<Self, GraphError> {
        if let Some((name, _)) = inputs.iter().find(|(name, _)| self.inputs().all(|(_, input)| input.name != *name)) {
            return Err(GraphError::unknown_name("input", name, self.inputs().map(|(_, input)| input.name.as_str())));
        }
        let (mut rewriter, mut dimensions) = (Rewriter::new(self), HashMap::new());
        for (id, node) in self.nodes() {
            let operands = rewriter.inputs(id);
            let builder = rewriter.builder_for(id);
            builder.is_specialising = true;
            let outputs = match node.kind() {
                NodeKind::Input(input) => {
                    let given = inputs.iter().find(|(name, _)| *name == input.name).map(|(_, ty)| ty.clone());
                    let ty = given.or_else(|| input.fixed_type()).ok_or_else(|| input.missing())?;
                    input.check(&ty, &mut dimensions)?;
                    Tensors::from_slice(&[builder.input(&input.name, ty.dtype, ty.shape.iter().copied())?])
                }
                NodeKind::Op(op) => builder.apply_many(op.clone(), &operands)?,
                _ => {
                    rewriter.copy(id);
                    continue;
                }
            };
            rewriter.replace(id, &outputs);
        }
        rewriter.finish()
    }
}

impl Builder {
    pub(crate) fn apply_or_fold(&mut self, op: &Op, inputs: &[TensorId]) -> Result<Tensors, OpError> {
        let (apart, outputs) = op.expand_apart(&self.graph, inputs)?;
        let elements = |graph: &Graph, tensors: &[TensorId]| {
            tensors
                .iter()
                .filter_map(|&tensor| graph.ty(tensor))
                .fold(0_usize, |sum, ty| sum.saturating_add(ty.shape.elements()))
        };
        let is_small = elements(&apart, &outputs) <= elements(&self.graph, inputs).max(FOLDED_ELEMENTS);
        if is_small && let Some(values) = constant_values(&apart, &outputs)? {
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

    /// `dimensions` holds the input that first fixed each named dimension, and to what.
    fn check<'a>(
        &'a self,
        ty: &TensorType,
        dimensions: &mut HashMap<&'a str, (&'a str, usize)>,
    ) -> Result<(), GraphError> {
        let mismatch = |cure| GraphError::InputMismatch {
            name: self.name.clone(),
            expected: self.to_string(),
            found: ty.clone().into(),
            cure,
        };
        if ty.dtype != self.dtype {
            return Err(mismatch("convert it to that element type"));
        }
        if ty.shape.rank() != self.dims.len() {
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
                        return Err(GraphError::DimensionConflict { dimension: dimension.clone(), first, second });
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}
