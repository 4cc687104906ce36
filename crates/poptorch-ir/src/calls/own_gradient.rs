//! Values whose gradient is a recorded graph, and not that of the ops that made them.

use poptorch_primitive::PrimitiveError;
use serde::{Deserialize, Serialize};

use super::body::Body;
use crate::emit::Emitter;
use crate::error::invalid;
use crate::ops::{Backward, Expansion, Gradient, Rules};
use crate::{Builder, GraphError, Op, OpError, TensorId};

impl Builder {
    /// Copies of `values`, whose gradient reaches `inputs` by `backward`, and does not reach `values` themselves.
    ///
    /// `backward` is called once, here, with a gradient for each of `values`, which is zero for one that the loss does
    /// not depend on. It gives the gradient for each of `inputs`, or `None` for zero. It is built as the body of a
    /// [`repeat`](Self::repeat) is, but its ops join the backward pass, and cost nothing where there is none.
    ///
    /// ```
    /// # use poptorch_ir::Builder;
    /// # use poptorch_tensor::{DType, Tensor};
    /// let mut g = Builder::specialising();
    /// let x = g.input("x", DType::F32, [2])?;
    /// let rounded = g.round(x)?;
    /// let y = g.with_gradient(&[x], &[rounded], |g, dy| Ok(vec![Some(g.neg(dy[0])?)]))?[0];
    /// let slope = g.pull_back(&[(y, x)], &[x])?[0].expect("the gradient reaches x");
    /// g.output("slope", slope)?;
    /// let results = g.finish().evaluate(&[("x", Tensor::new([2], &[0.5_f32, 4.0])?)])?;
    /// assert_eq!(results.outputs[0].1.values::<f32>()?, [-0.5, -4.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_gradient(
        &mut self,
        inputs: &[TensorId],
        values: &[TensorId],
        backward: impl FnOnce(&mut Self, &[TensorId]) -> Result<Vec<Option<TensorId>>, GraphError>,
    ) -> Result<Vec<TensorId>, GraphError> {
        self.check_own(values)?;
        self.check_own(inputs)?;
        let types = values.iter().map(|&value| self.graph.ty(value).cloned()).collect();
        let (mut captures, mut reached) = (Vec::new(), Vec::new());
        let body = self.nest(types, &mut captures, |g, output_gradients| {
            let gradients = backward(g, output_gradients)?;
            if gradients.len() != inputs.len() {
                let problem = format!("it gives {} gradients for {} inputs", gradients.len(), inputs.len());
                return Err(g.blame("own_gradient", inputs, invalid("backward", problem)));
            }
            reached.extend(inputs.iter().zip(&gradients).filter_map(|(&input, gradient)| gradient.and(Some(input))));
            Ok(gradients.into_iter().flatten().collect())
        })?;
        self.own_gradient(values, Rule::Recorded(body), &[reached, captures].concat())
    }

    /// Copies of `values`, for which a gradient for any of `inputs` is an error that gives this `reason`.
    pub fn without_gradient(
        &mut self,
        inputs: &[TensorId],
        values: &[TensorId],
        reason: &str,
    ) -> Result<Vec<TensorId>, GraphError> {
        self.own_gradient(values, Rule::Refused(reason.into()), inputs)
    }

    fn own_gradient(
        &mut self,
        values: &[TensorId],
        rule: Rule,
        others: &[TensorId],
    ) -> Result<Vec<TensorId>, GraphError> {
        if values.is_empty() {
            return Ok(Vec::new());
        }
        let op = OwnGradient { values: values.len(), rule };
        Ok(self.apply_many(Op(op.into()), &[values, others].concat())?.to_vec())
    }
}

/// Its operands are the values that it hands on, the inputs that get a gradient, and what its rule captures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OwnGradient {
    values: usize,
    pub(super) rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Rule {
    /// From the values' gradients to the inputs'.
    Recorded(Body),
    Refused(String),
}

impl OwnGradient {
    /// Adds the whole rule for each input that is asked for; the copies are merged later, as common subexpressions.
    pub(crate) fn differentiate(
        &self,
        g: &mut Builder,
        input: usize,
        inputs: &[TensorId],
        output_gradients: &[Option<TensorId>],
    ) -> Gradient {
        let Some(number) = input.checked_sub(self.values) else { return Ok(None) };
        let body = match &self.rule {
            Rule::Recorded(body) if number < body.result_count() => body,
            Rule::Recorded(_) => return Ok(None),
            Rule::Refused(reason) => return Err(OpError::Refused { problem: reason.clone() }),
        };
        let mut given = Vec::new();
        for (at, &value) in inputs[..self.values].iter().enumerate() {
            let ty = g.graph.ty(value).cloned().ok_or(OpError::OpenShape)?;
            given.push(match output_gradients.get(at).copied().flatten() {
                Some(gradient) => gradient,
                None => Emitter::new(&mut g.graph, g.origin.clone()).full(&ty, 0.0)?,
            });
        }
        given.extend(inputs.iter().skip(self.values + body.result_count()));

        // The graph is specialised by now, and must stay so.
        let outer = (g.origin.clone(), std::mem::replace(&mut g.is_specialising, true));
        let gradients = body.add_to(g, &given);
        (g.origin, g.is_specialising) = outer;
        let gradient =
            gradients.map_err(|problem| OpError::Nested { part: "gradient", problem: problem.into() })?[number];
        super::checked_gradient(&g.graph, gradient, inputs[input])
    }
}

impl Rules for OwnGradient {
    fn output_count(&self) -> usize {
        self.values
    }

    fn expand(&self, _: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let too_few = PrimitiveError::OperandCount { expected: self.values.max(1), found: inputs.len() };
        Ok(inputs.get(..self.values).filter(|values| !values.is_empty()).ok_or(too_few)?.into())
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NoGradient)
    }
}
