//! Random tensors and dropout.
//!
//! Each of these ops is given a key as it is added, and reads the graph's one random state. Its numbers follow from
//! those two alone, so a gradient draws the same ones again, and no pass takes two of the ops for one.

use std::ops::Range;

use poptorch_primitive::{self as primitive, Distribution, PrimitiveError};
use poptorch_tensor::{DType, Shape, TensorType};
use serde::{Deserialize, Serialize};

use super::{Backward, Expansion, Gradient, Kind, Rules, one};
use crate::emit::{Emitted, Emitter, counting_type, exactly};
use crate::error::invalid;
use crate::{Builder, Graph, GraphError, Ints, NodeKind, OpError, Rewriter, Role, State, TensorId};

/// The name of the state that [`Builder::random_state`] declares.
pub const RANDOM_STATE: &str = "poptorch.random_state";

impl Builder {
    /// Floats drawn evenly from `range`, anew in every step.
    pub fn random_uniform(
        &mut self,
        dtype: DType,
        shape: impl Into<Ints>,
        range: Range<f64>,
    ) -> Result<TensorId, GraphError> {
        self.random(dtype, shape.into(), Law::Uniform { low: range.start, high: range.end })
    }

    /// Floats drawn from a normal distribution with this mean and standard deviation, anew in every step.
    pub fn random_normal(
        &mut self,
        dtype: DType,
        shape: impl Into<Ints>,
        mean: f64,
        deviation: f64,
    ) -> Result<TensorId, GraphError> {
        self.random(dtype, shape.into(), Law::Normal { mean, deviation })
    }

    /// In a training step, zeroes each element of `x` with probability `ratio` and divides the others by `1 - ratio`.
    /// Inference and evaluation leave `x` as it is.
    pub fn dropout(&mut self, x: TensorId, ratio: f64) -> Result<TensorId, GraphError> {
        self.drop_out(x, ratio, When::Training)
    }

    /// A [`dropout`](Self::dropout) that drops in every mode.
    pub fn dropout_training(&mut self, x: TensorId, ratio: f64) -> Result<TensorId, GraphError> {
        self.drop_out(x, ratio, When::Always)
    }

    /// The `u64[2]` that holds the seed and the step's number, declared if it is not yet. A session supplies its value.
    pub fn random_state(&mut self) -> Result<TensorId, GraphError> {
        match self.graph.random_state() {
            Some(state) => Ok(state),
            None => self.state(State::zeros(RANDOM_STATE, Role::Random, TensorType::new(DType::U64, [2]))),
        }
    }

    fn random(&mut self, dtype: DType, shape: Ints, law: Law) -> Result<TensorId, GraphError> {
        law.check(dtype).map_err(|problem| self.refusal("random", problem))?;
        let inputs = [self.ints(shape)?, self.random_state()?];
        self.apply(Random { dtype, law, key: self.unused_key() }, &inputs)
    }

    fn drop_out(&mut self, x: TensorId, ratio: f64, when: When) -> Result<TensorId, GraphError> {
        check_ratio(ratio).map_err(|problem| self.refusal("dropout", problem))?;
        let inputs = [x, self.random_state()?];
        self.apply(Dropout { ratio, when, key: self.unused_key() }, &inputs)
    }

    /// Settings are checked at once, even where the op itself has to wait for its shapes.
    fn refusal(&self, op: &str, problem: OpError) -> GraphError {
        self.blame(op, &[], problem)
    }

    fn unused_key(&self) -> u64 {
        let keys = self.graph.nodes().filter_map(|(_, node)| match node.kind() {
            NodeKind::Op(op) => op.0.highest_key(),
            _ => None,
        });
        keys.max().map_or(0, |key| key.wrapping_add(1))
    }
}

impl Kind {
    fn highest_key(&self) -> Option<u64> {
        match self {
            Self::Random(Random { key, .. }) | Self::Dropout(Dropout { key, .. }) => Some(*key),
            _ => self.nested().filter_map(Self::highest_key).max(),
        }
    }

    pub(crate) fn has_dropout(&self) -> bool {
        matches!(self, Self::Dropout(_)) || self.nested().any(Self::has_dropout)
    }

    pub(crate) fn start_dropping(&mut self) {
        match self {
            Self::Dropout(dropout) => dropout.when = When::Always,
            _ => self.nested_mut().for_each(Self::start_dropping),
        }
    }
}

impl Graph {
    /// The state that its random ops read, if it has any.
    pub fn random_state(&self) -> Option<TensorId> {
        self.states().find(|(_, state)| state.role == Role::Random).map(|(state, _)| state)
    }

    /// This graph with every dropout at work, as in a training step.
    pub fn with_dropout(&self) -> Result<Self, GraphError> {
        let mut rewriter = Rewriter::new(self);
        for (id, node) in self.nodes() {
            let mut op = match node.kind() {
                NodeKind::Op(op) if op.0.has_dropout() => op.clone(),
                _ => {
                    rewriter.copy(id);
                    continue;
                }
            };
            op.0.start_dropping();
            let inputs = rewriter.inputs(id);
            let outputs = rewriter.builder_for(id).apply_many(op, &inputs)?;
            rewriter.replace(id, &outputs);
        }
        rewriter.finish()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Law {
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, deviation: f64 },
}

impl Law {
    fn check(self, dtype: DType) -> Result<(), OpError> {
        check_float("the result", dtype)?;
        let fits = |value: f64| dtype.cast(value.into()).to_f64().is_finite();
        match self {
            Self::Uniform { low, high } if !(fits(low) && fits(high) && fits(high - low) && low <= high) => {
                Err(invalid("range", format!("{low}..{high} must not fall, and its ends and width must fit {dtype}")))
            }
            Self::Normal { mean, .. } if !fits(mean) => Err(invalid("mean", format!("{mean} must fit {dtype}"))),
            Self::Normal { deviation, .. } if !(fits(deviation) && deviation >= 0.0) => {
                Err(invalid("deviation", format!("{deviation} must not be negative, and must fit {dtype}")))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Random {
    dtype: DType,
    law: Law,
    key: u64,
}

impl Rules for Random {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [sizes, state] = exactly(inputs)?;
        self.law.check(self.dtype)?;
        let sizes = cx.ints("shape", sizes)?;
        let shape: Option<Shape> = sizes.iter().map(|&size| usize::try_from(size).ok()).collect();
        let shape = shape.ok_or_else(|| invalid("shape", format!("{sizes:?} has a negative size")))?;
        let (dtype, working) = (self.dtype, counting_type(self.dtype));
        let mut draw = |distribution| cx.single(primitive::Random::new(&shape, distribution, self.key), &[state]);
        one(match self.law {
            Law::Uniform { low, high } => {
                let (unit, end) = (draw(Distribution::Uniform)?, dtype.cast(high.into()).to_f64());
                cx.map([unit], |[unit]| {
                    // Rounding can reach the end of the range, which is not part of it.
                    let value = (unit.cast(working) * (high - low) + low).cast(dtype).cast(working);
                    value.less(end).select(&value, dtype.cast(low.into()).to_f64()).cast(dtype)
                })
            }
            Law::Normal { mean, deviation } => {
                let unit = draw(Distribution::Normal)?;
                cx.map([unit], |[unit]| (unit.cast(working) * deviation + mean).cast(dtype))
            }
        })
    }

    fn gradient(&self, _: &mut Emitter, _: &Backward) -> Gradient {
        Ok(None)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum When {
    Training,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Dropout {
    ratio: f64,
    when: When,
    key: u64,
}

impl Dropout {
    pub(crate) fn is_idle(&self) -> bool {
        self.when == When::Training || self.ratio == 0.0
    }

    fn mask(&self, cx: &mut Emitter, x: TensorId, state: TensorId) -> Emitted {
        if self.is_idle() {
            return Ok(x);
        }
        let unit = cx.single(primitive::Random::new(cx.shape(x), Distribution::Uniform, self.key), &[state])?;
        // A tensor of its own, so that the backward pass keeps a byte for each element and not a float.
        let is_dropped = cx.map([unit], |[unit]| unit.less(self.ratio))?;
        let (dtype, scale) = (cx.dtype(x), if self.ratio < 1.0 { 1.0 / (1.0 - self.ratio) } else { 0.0 });
        cx.map([is_dropped, x], |[is_dropped, x]| {
            is_dropped.select(0.0, x.cast(counting_type(dtype)) * scale).cast(dtype)
        })
    }
}

impl Rules for Dropout {
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion {
        let [x, state] = exactly(inputs)?;
        check_ratio(self.ratio)?;
        check_float("the operand", cx.dtype(x))?;
        one(self.mask(cx, x, state))
    }

    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient {
        self.mask(cx, at.dy, at.inputs[1]).map(Some)
    }
}

fn check_ratio(ratio: f64) -> Result<(), OpError> {
    let problem = || invalid("ratio", format!("{ratio} is not a probability; give a number from 0 to 1"));
    (0.0..=1.0).contains(&ratio).then_some(()).ok_or_else(problem)
}

fn check_float(what: &'static str, found: DType) -> Result<(), PrimitiveError> {
    if found.is_float() { Ok(()) } else { Err(PrimitiveError::ElementType { what, expected: "a float", found }) }
}
