//! Loops and conditionals. A body is compiled once, however often it runs.

use poptorch_primitive::PrimitiveError;
use poptorch_tensor::{DType, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use super::body::Body;
use super::{Callee, token_type};
use crate::emit::Emitter;
use crate::error::invalid;
use crate::ops::{Backward, Expansion, Gradient, Kind, Rules};
use crate::{Builder, Graph, GraphError, Op, OpError, Registry, TensorId};

impl Builder {
    /// Runs `body` `trips` times, first on `initial` and then on its own results, and gives the last of those.
    ///
    /// `body` is called once, here, with the trip's number, an `i64` scalar that counts from 0, and the tensors that
    /// are carried along, whose types it must keep. It can use any tensor made before the loop, and declare weights.
    /// The ids of the tensors that it makes mean nothing outside it. A loop has no gradient.
    ///
    /// ```
    /// # use poptorch_ir::Builder;
    /// # use poptorch_tensor::{DType, Tensor};
    /// let mut g = Builder::new();
    /// let x = g.input("x", DType::F32, [2])?;
    /// let power = g.repeat(9, &[x], |g, _trip, carried| Ok(vec![g.mul(carried[0], x)?]))?;
    /// g.output("tenth_power", power[0])?;
    /// let results = g.finish().evaluate(&[("x", Tensor::new([2], &[2.0_f32, -1.0])?)])?;
    /// assert_eq!(results.outputs[0].1.values::<f32>()?, [1024.0, 1.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn repeat(
        &mut self,
        trips: u64,
        initial: &[TensorId],
        body: impl Fn(&mut Self, TensorId, &[TensorId]) -> Result<Vec<TensorId>, GraphError>,
    ) -> Result<Vec<TensorId>, GraphError> {
        self.looped(Looping::Counted, trips, initial, body)
    }

    /// As [`repeat`](Self::repeat), in any way of `looping`.
    pub(crate) fn looped(
        &mut self,
        looping: Looping,
        trips: u64,
        initial: &[TensorId],
        body: impl Fn(&mut Self, TensorId, &[TensorId]) -> Result<Vec<TensorId>, GraphError>,
    ) -> Result<Vec<TensorId>, GraphError> {
        self.check_own(initial)?;
        let count = initial.len() + looping.stacked();
        let types = [Some(trip_type())].into_iter().chain(initial.iter().map(|&x| self.graph.ty(x).cloned())).collect();
        let mut captures = Vec::new();
        let mut body = self.nest(types, &mut captures, |g, arguments| body(g, arguments[0], &arguments[1..]))?;
        if body.result_count() != count {
            let problem = format!("it gives {} tensors but carries {}", body.result_count(), initial.len());
            return Err(self.blame("loop", initial, invalid("body", problem)));
        }
        if let Some(at) = captures.iter().position(|&captured| Some(captured) == self.graph.random_state()) {
            body.reseed(1 + initial.len() + at);
        }
        self.control(Loop { trips, looping, body }.into(), &[initial, &captures].concat(), count)
    }

    /// The results of `then` if `condition`, a single boolean, is true, and otherwise those of `otherwise`.
    ///
    /// Only the branch that is taken runs, so the other's host calls are not made and its faults do not happen. Both
    /// must give the same types. They are built as the body of a [`repeat`](Self::repeat) is, and have no gradient.
    pub fn if_else(
        &mut self,
        condition: TensorId,
        then: impl Fn(&mut Self) -> Result<Vec<TensorId>, GraphError>,
        otherwise: impl Fn(&mut Self) -> Result<Vec<TensorId>, GraphError>,
    ) -> Result<Vec<TensorId>, GraphError> {
        self.check_own(&[condition])?;
        let mut captures = Vec::new();
        let then = self.nest(Vec::new(), &mut captures, |g, _| then(g))?;
        let otherwise = self.nest(Vec::new(), &mut captures, |g, _| otherwise(g))?;
        let (count, choice) = (then.result_count(), If { then, otherwise });
        choice.check_counts().map_err(|problem| self.blame("if", &[condition], problem))?;
        self.control(choice.into(), &[&[condition], &captures[..]].concat(), count)
    }

    /// The first `count` outputs of `op`, which is left out if it does nothing.
    fn control(&mut self, op: Kind, inputs: &[TensorId], count: usize) -> Result<Vec<TensorId>, GraphError> {
        if count == 0 && !op.has_effects() {
            return Ok(Vec::new());
        }
        Ok(self.apply_many(Op(op), inputs)?[..count].to_vec())
    }
}

impl Kind {
    /// As [`Graph::bodies`].
    pub(crate) fn bodies(
        &self,
        registry: &Registry,
        operands: &[(TensorType, Option<Tensor>)],
    ) -> Result<Vec<Graph>, GraphError> {
        let trip = [(trip_type(), None)];
        let (bodies, given, varying) = match self {
            Self::Loop(Loop { body, looping, .. }) => {
                (vec![body], [&trip, operands].concat(), (1 + body.result_count()).saturating_sub(looping.stacked()))
            }
            Self::If(choice) => (vec![&choice.then, &choice.otherwise], operands.iter().skip(1).cloned().collect(), 0),
            _ => return Ok(Vec::new()),
        };
        let types: Vec<_> = given.iter().map(|(ty, _)| ty).collect();
        let constants: Vec<_> = (0..).zip(&given).map(|(at, (_, it))| it.as_ref().filter(|_| at >= varying)).collect();
        bodies.into_iter().map(|body| body.as_graph(registry, &types, &constants)).collect()
    }
}

fn trip_type() -> TensorType {
    TensorType::new(DType::I64, [])
}

/// What a loop does besides carrying tensors along.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Looping {
    #[default]
    Counted,
    /// It ends early once the first tensor that it carries, a single boolean, is false.
    While,
    /// Its body has so many more results, each of which is stacked along a new first axis.
    Stacking(usize),
}

impl Looping {
    pub(super) fn stacked(self) -> usize {
        if let Self::Stacking(count) = self { count } else { 0 }
    }

    fn is_plain(&self) -> bool {
        matches!(self, Self::Counted | Self::Stacking(0))
    }
}

/// Its operands are the first values of what it carries, then what its body captures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Loop {
    trips: u64,
    #[serde(default, skip_serializing_if = "Looping::is_plain")]
    looping: Looping,
    pub(super) body: Body,
}

impl Rules for Loop {
    fn output_count(&self) -> usize {
        self.body.result_count() + usize::from(self.body.has_effects())
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let carried = self.body.result_count().saturating_sub(self.looping.stacked());
        let too_few = PrimitiveError::OperandCount { expected: carried, found: inputs.len() };
        let (initial, captures) = inputs.split_at_checked(carried).ok_or(too_few)?;
        let arguments: Vec<_> = [trip_type()].into_iter().chain(initial.iter().map(|&x| cx.ty(x).clone())).collect();
        let (body, mut types) = self.body.expand(cx, "body", &arguments, captures)?;
        if let Some((number, before, after)) = first_difference(&arguments[1..], &types) {
            let problem =
                format!("it turns carried tensor {number} from {before} into {after}, but must keep its type");
            return Err(invalid("body", problem));
        }
        for ty in &mut types[carried..] {
            ty.shape =
                [usize::try_from(self.trips).unwrap_or(usize::MAX)].iter().chain(ty.shape.iter()).copied().collect();
            ty.bytes()?;
        }
        types.extend(self.body.has_effects().then(token_type));
        let (trips, looping, body) = (self.trips, self.looping, body.to_string());
        let callee = match looping.is_plain() {
            true => Callee::Loop { trips, carried, body },
            false => Callee::Scan { trips, carried, looping, body },
        };
        cx.primitive(callee.call("loop", &types), inputs)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NoGradient)
    }
}

/// Its operands are the condition, then what either branch captures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct If {
    pub(super) then: Body,
    pub(super) otherwise: Body,
}

impl If {
    fn has_effects(&self) -> bool {
        self.then.has_effects() || self.otherwise.has_effects()
    }

    fn check_counts(&self) -> Result<(), OpError> {
        match (self.then.result_count(), self.otherwise.result_count()) {
            (a, b) if a == b => Ok(()),
            (a, b) => Err(invalid("branches", format!("one gives {a} tensors and the other {b}; they must agree"))),
        }
    }
}

impl Rules for If {
    fn output_count(&self) -> usize {
        self.then.result_count() + usize::from(self.has_effects())
    }

    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        self.check_counts()?;
        let (&condition, captures) =
            inputs.split_first().ok_or(PrimitiveError::OperandCount { expected: 1, found: 0 })?;
        if cx.dtype(condition) != DType::Bool || cx.shape(condition).elements() != 1 {
            let problem = format!("{} must be a single boolean; to choose by element, use `select`", cx.ty(condition));
            return Err(invalid("condition", problem));
        }
        // A condition on shapes may guard a branch that makes no sense for these ones.
        let known = cx.value(condition).map(|value| value.scalars().all(|value| value.is_true()));
        let branch = |holds: bool| match known.unwrap_or(holds) {
            true => self.then.expand(cx, "first branch", &[], captures),
            false => self.otherwise.expand(cx, "second branch", &[], captures),
        };
        let ((then, mut types), (otherwise, others)) = (branch(true)?, branch(false)?);
        if let Some((number, a, b)) = first_difference(&types, &others) {
            return Err(invalid("branches", format!("result {number} is {a} in one and {b} in the other")));
        }
        let callee = Callee::If { results: types.len(), then: then.to_string(), otherwise: otherwise.to_string() };
        types.extend(self.has_effects().then(token_type));
        cx.primitive(callee.call("if", &types), inputs)
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Err(OpError::NoGradient)
    }
}

fn first_difference<'a>(a: &'a [TensorType], b: &'a [TensorType]) -> Option<(usize, &'a TensorType, &'a TensorType)> {
    a.iter().zip(b).enumerate().find(|(_, (a, b))| a != b).map(|(number, (a, b))| (number, a, b))
}
