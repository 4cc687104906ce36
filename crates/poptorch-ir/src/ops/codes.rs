//! The integers of a quantised model.
//!
//! They are computed as floats, and most readers turn them into floats again. Specialisation gives those readers the
//! first floats, so the work stays on the vector path and a gradient passes straight through.

use poptorch_primitive::{PrimitiveError, Term};
use poptorch_tensor::DType;
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Kind, Rules};
use crate::emit::Emitter;
use crate::{Builder, GraphError, NodeKind, Op, OpError, TensorId};

/// A constant of narrow integers with more elements than this is widened in each step, so that it stays small.
const WIDENED_ONCE: usize = 1 << 16;

impl Builder {
    /// The sum of one or two `parts` as integers of `dtype`. The parts are floats, which the caller promises to be
    /// whole numbers that fit `dtype`; two can hold a sum that one would round.
    ///
    /// A [`cast`](Self::cast) of the result to floats has the gradient of that sum, even after reshapes, slices,
    /// gathers and max pools. Training refuses a gradient that any other work on the integers would lose.
    pub fn codes(&mut self, parts: &[TensorId], dtype: DType) -> Result<TensorId, GraphError> {
        self.apply(Codes { to: dtype }, parts)
    }

    /// The result of `op`, if it is a cast from codes to floats that is better not made as it stands.
    pub(crate) fn cast_of_codes(&mut self, op: &Op, inputs: &[TensorId]) -> Result<Option<TensorId>, GraphError> {
        let (Kind::Cast(cast), &[x]) = (&op.0, inputs) else { return Ok(None) };
        let Some(ty) = self.graph.ty(x).filter(|ty| ty.dtype.is_integer() && cast.to.is_float()).cloned() else {
            return Ok(None);
        };
        if self.graph.constant(x).is_some() && ty.dtype.size() <= 2 && ty.shape.elements() > WIDENED_ONCE {
            let widened = Some(poptorch_tensor::TensorType::new(cast.to, ty.shape));
            return Ok(Some(self.graph.push(NodeKind::Op(op.clone()), inputs, [widened], self.origin.clone())[0]));
        }
        self.floats_behind(x, cast.to)
    }

    fn floats_behind(&mut self, mut x: TensorId, dtype: DType) -> Result<Option<TensorId>, GraphError> {
        let mut moves = Vec::new();
        let parts = loop {
            let node = self.graph.node(self.graph.producer(x));
            match node.kind() {
                NodeKind::Op(op) if op.makes_codes() => break node.inputs().to_vec(),
                NodeKind::Op(op) if op.only_moves() => moves.push((op.clone(), node.inputs().to_vec())),
                _ => return Ok(None),
            }
            x = node.inputs()[0];
        };
        let working = if dtype == DType::F64 { dtype } else { DType::F32 };
        let mut floats = self.cast(parts[0], working)?;
        for &part in &parts[1..] {
            let part = self.cast(part, working)?;
            floats = self.add(floats, part)?;
        }
        for (op, mut inputs) in moves.into_iter().rev() {
            inputs[0] = floats;
            floats = self.apply_many(op, &inputs)?[0];
        }
        self.cast(floats, dtype).map(Some)
    }
}

impl Op {
    /// Whether this is [`codes`](Builder::codes), whose integers stand for floats that may have a gradient.
    pub fn makes_codes(&self) -> bool {
        matches!(self.0, Kind::Codes(_))
    }

    /// Whether each element of its result is one of its first operand.
    fn only_moves(&self) -> bool {
        use Kind::{Expand, Flatten, Gather, Pool, Reshape, Slice, Squeeze, Transpose, Unsqueeze};
        match &self.0 {
            Expand(_) | Flatten(_) | Gather(_) | Reshape(_) | Slice(_) | Squeeze(_) | Transpose(_) | Unsqueeze(_) => {
                true
            }
            Pool(pool) => pool.pooling == poptorch_primitive::Pooling::Max,
            _ => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Codes {
    pub(crate) to: DType,
}

impl Rules for Codes {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        if !(1..=2).contains(&inputs.len()) {
            return Err(PrimitiveError::OperandCount { expected: inputs.len().clamp(1, 2), found: inputs.len() }.into());
        }
        if !self.to.is_integer() {
            return Err(PrimitiveError::ElementType { what: "the result", expected: "integers", found: self.to }.into());
        }
        if let Some(found) = inputs.iter().map(|&part| cx.dtype(part)).find(|dtype| !dtype.is_float()) {
            return Err(PrimitiveError::ElementType { what: "each part", expected: "a float", found }.into());
        }
        let part = |at| Term::arg(at).cast(self.to);
        cx.map_terms(inputs, &[(1..inputs.len()).fold(part(0), |sum, at| sum + part(at))])
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NoGradient)
    }
}
