//! Loss scaling: where the backward pass starts, and how the scale adapts to the gradients that it meets.

use poptorch_ir::{Builder, GraphError, Role, State, TensorId};
use poptorch_primitive::{Term, View};
use poptorch_tensor::{DType, Tensor, TensorType};

use crate::attribute::Key;
use crate::coefficient::{Coefficient, WHOLE_MODEL};
use crate::emit::{shared_state, sum_over, total, ty};
use crate::optimizer::working_type;
use crate::{Optimizer, OptimizerError};

pub(crate) const SCALE: &str = "LossScale___";

const ABOVE: &str = "LossScaleAbove___";
const SEEN: &str = "LossScaleSeen___";

/// The greatest power of two that an `f16` holds.
const MOST_F16_SCALE: f64 = 32768.0;
/// Gradients that stay 0 would double the scale for ever, and ones that stay NaN would halve it to nothing.
const SCALE_RANGE: (f64, f64) = (1.0 / 16384.0, 4294967296.0);

/// How the loss scale adapts. It starts at the optimizer's loss scaling.
///
/// After every `update_period` steps it is halved if more than `threshold` of the tracked gradients' elements lay
/// beyond `bin_edge` times the maximum of their type, and doubled otherwise. A step in which a weight's gradient is not
/// finite changes neither weights nor moments, and halves it at once.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AutomaticLossScaling {
    /// From 0 to 1; by default 0.125.
    pub bin_edge: f64,
    /// From 0 to 1; by default 1e-7.
    pub threshold: f64,
    /// From 1 to 2²⁴; by default 1.
    pub update_period: u64,
    /// The gradients that are looked at; by default all.
    pub tracked: TrackedGradients,
    /// The names of the tensors for [`TrackedGradients::Named`].
    pub tensors: Vec<String>,
}

/// The gradients by which [`AutomaticLossScaling`] judges the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrackedGradients {
    /// Each that the backward pass computes.
    All,
    /// Those of the operands of convolutions and matrix products.
    Products,
    /// Those of the [`tensors`](AutomaticLossScaling::tensors) that are named.
    Named,
}

impl Default for AutomaticLossScaling {
    fn default() -> Self {
        Self { bin_edge: 0.125, threshold: 1e-7, update_period: 1, tracked: TrackedGradients::All, tensors: Vec::new() }
    }
}

impl AutomaticLossScaling {
    /// The names of the counts that micro-batches add to. Only their ratio matters, so ranks may average them.
    pub const COUNTS: [&str; 2] = [ABOVE, SEEN];

    pub(crate) fn check(&self) -> Result<(), OptimizerError> {
        if (self.tracked == TrackedGradients::Named) == self.tensors.is_empty() {
            return Err(OptimizerError::TrackedTensors { count: self.tensors.len() });
        }
        let rows = [
            ("binEdgeLocation", self.bin_edge, 0.0..=1.0, "from 0 to 1"),
            ("thresholdUpperCountProportion", self.threshold, 0.0..=1.0, "from 0 to 1"),
            ("updatePeriod", self.update_period as f64, 1.0..=16777216.0, "from 1 to 16777216"),
        ];
        match rows.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((setting, value, _, expected)) => Err(OptimizerError::Setting { setting, value, expected }),
            None => Ok(()),
        }
    }
}

/// The loss scale in one backward pass. [`Optimizer::scale_loss`] makes it.
#[derive(Debug)]
pub struct LossScale<'a> {
    optimizer: &'a Optimizer,
    seed: TensorId,
    /// The part of the scale that the seed's type cannot hold.
    rest: Option<TensorId>,
    ceiling: f64,
}

impl Optimizer {
    /// Lets the loss scale adapt.
    #[must_use]
    pub fn with_automatic_loss_scaling(self, settings: AutomaticLossScaling) -> Self {
        Self { automatic: Some(settings), ..self }
    }

    /// Lets the scale of an `f16` loss exceed what an `f16` holds.
    #[must_use]
    pub fn with_f32_loss_scale(self) -> Self {
        Self { has_f32_loss_scale: true, ..self }
    }

    /// Keeps the loss scale fixed.
    #[must_use]
    pub fn without_automatic_loss_scaling(self) -> Self {
        Self { automatic: None, ..self }
    }

    /// Refuses a loss scaling that the backward pass from a loss of type `loss` could not start with. Whoever changes a
    /// variable scale, or runs a program that was compiled for another, must ask again.
    pub fn check_loss_scale(&self, loss: DType) -> Result<(), OptimizerError> {
        let value = self.defaults.get(Key::LossScaling).value;
        let is_split = loss == DType::F16 && self.has_f32_loss_scale;
        let seed = if is_split { value.min(MOST_F16_SCALE) } else { value };
        let holds = |dtype: DType, value: f64| (dtype.cast(value.into()).to_f64() - value).abs() <= value / 1024.0;
        let expected = if loss == DType::F16 && !is_split && value > most(DType::F16) {
            "at most 65504 for an f16 loss, unless ensureFp32LossScaleTensor is set"
        } else if !holds(loss, seed) || !holds(working_type(loss), value) {
            "a number that the type of the loss can hold, such as a power of two"
        } else {
            return Ok(());
        };
        Err(OptimizerError::Setting { setting: Key::LossScaling.name(), value, expected })
    }

    /// Adds what the backward pass from a loss of type `loss` starts with. It is `None` if the scale is always 1.
    pub fn scale_loss(
        &self,
        builder: &mut Builder,
        loss: &TensorType,
    ) -> Result<Option<LossScale<'_>>, OptimizerError> {
        let scaling = self.defaults.get(Key::LossScaling);
        let is_narrow = loss.dtype == DType::F16;
        self.check_loss_scale(loss.dtype)?;
        let scale = match self.scaling_states() {
            Some([scale, ..]) => shared_state(builder, scale)?,
            None if scaling.is_always(1.0) => return Ok(None),
            None if scaling.is_constant() => builder.constant(Tensor::scalar(DType::F64, scaling.value)),
            None => shared_state(builder, Coefficient::Plain(Key::LossScaling).state(WHOLE_MODEL, scaling.value))?,
        };
        let whole = Term::arg(0).cast(working_type(loss.dtype));
        let (seed, rest) = if is_narrow && self.has_f32_loss_scale {
            let seed = whole.min(MOST_F16_SCALE).cast(DType::F16);
            let parts = builder.map(&[scale], &[seed.clone(), whole / seed.cast(DType::F32)])?;
            (parts[0], Some(parts[1]))
        } else {
            (builder.map(&[scale], &[whole.cast(loss.dtype)])?[0], None)
        };
        let seed = builder.primitive(View::Reshape(loss.shape.clone()).into(), &[seed])?[0];
        let ceiling = if is_narrow && rest.is_none() { MOST_F16_SCALE } else { SCALE_RANGE.1 };
        Ok(Some(LossScale { optimizer: self, seed, rest, ceiling }))
    }

    /// The adapted scale at its first value, if this optimizer's loss scaling is not that of the one it has `replaced`.
    pub fn restarted_loss_scale(&self, replaced: &Self) -> Option<State> {
        let has_changed = self.defaults.get(Key::LossScaling) != replaced.defaults.get(Key::LossScaling);
        has_changed.then(|| self.scaling_states()).flatten().map(|[scale, ..]| scale)
    }

    /// The adapted scale; then, since it last changed, the elements beyond the edge, all elements, and the steps.
    pub(crate) fn scaling_states(&self) -> Option<[State; 4]> {
        let first = self.defaults.get(Key::LossScaling).value;
        let states = [(SCALE, first), (ABOVE, 0.0), (SEEN, 0.0), ("LossScaleAge___", 0.0)];
        let state = |(name, value)| State::new(name, Role::Optimizer, Tensor::scalar(DType::F32, value));
        self.automatic.as_ref().map(|_| states.map(state))
    }

    fn scaling_tensors(&self, builder: &mut Builder) -> Result<Vec<TensorId>, GraphError> {
        self.scaling_states().into_iter().flatten().map(|state| shared_state(builder, state)).collect()
    }

    /// Updates the scale. Returns one over this step's scale, and how many elements of `gradients` are not finite.
    pub(crate) fn adapt_scale(
        &self,
        settings: &AutomaticLossScaling,
        builder: &mut Builder,
        gradients: &[TensorId],
    ) -> Result<(TensorId, TensorId), GraphError> {
        let overflows = count_beyond(builder, gradients, most)?;
        let states = self.scaling_tensors(builder)?;
        let operands = [take_updates(builder, &states)?, vec![overflows]].concat();
        let [scale, above, seen, age, overflowed] = std::array::from_fn(Term::arg);
        let (age, has_overflowed) = (age + 1.0, Term::from(0.0).less(overflowed));
        let is_due = Term::from(settings.update_period as f64).less_equal(&age).or(&has_overflowed);
        let is_high = (&seen * settings.threshold).less(&above).or(has_overflowed);
        let adapted = is_high.select((&scale * 0.5).max(SCALE_RANGE.0), &scale * 2.0);
        let mut terms = vec![is_due.select(adapted, &scale)];
        terms.extend([above, seen, age].map(|count| is_due.select(0.0, count)));
        let values = builder.map(&operands, &terms)?;
        states.iter().zip(values).try_for_each(|(&state, value)| builder.update(state, value))?;
        Ok((builder.map(&states[..1], &[1.0 / Term::arg(0)])?[0], overflows))
    }
}

impl LossScale<'_> {
    /// The gradient of the loss itself, with the loss's type.
    pub fn seed(&self) -> TensorId {
        self.seed
    }

    /// Gives a gradient of the op that makes the loss whatever part of the scale the [`seed`](Self::seed) lacks.
    pub fn complete(&self, builder: &mut Builder, gradient: TensorId) -> Result<TensorId, GraphError> {
        let (Some(rest), Some(dtype)) = (self.rest, builder.graph().ty(gradient).map(|ty| ty.dtype)) else {
            return Ok(gradient);
        };
        let [part, factor] = [0, 1].map(|arg| Term::arg(arg).cast(working_type(dtype)));
        Ok(builder.map(&[gradient, rest], &[(part * factor).cast(dtype)])?[0])
    }

    /// `gradient`, which has the whole scale, without it.
    ///
    /// # Panics
    /// If it has no type.
    pub fn remove(&self, builder: &mut Builder, gradient: TensorId) -> Result<TensorId, GraphError> {
        let dtype = ty(builder.graph(), gradient).dtype;
        let seed = crate::emit::to_scalar(builder, self.seed)?;
        let operands: Vec<_> = [gradient, seed].into_iter().chain(self.rest).collect();
        let term = |arg| Term::arg(arg).cast(working_type(dtype));
        let unscaled = (1..operands.len()).fold(term(0), |gradient, factor| gradient / term(factor));
        Ok(builder.map(&operands, &[unscaled.cast(dtype)])?[0])
    }

    /// The gradients that [`track`](Self::track) wants to see, if the scale adapts.
    pub fn tracked(&self) -> Option<TrackedGradients> {
        self.optimizer.automatic.as_ref().map(|settings| settings.tracked)
    }

    /// The names of the tensors whose gradients those are, if they are [named](TrackedGradients::Named).
    pub fn tracked_names(&self) -> &[String] {
        self.optimizer.automatic.as_ref().map_or(&[], |settings| &settings.tensors)
    }

    /// Adds the elements of `gradients` to the counts by which the scale adapts, if it does.
    ///
    /// # Panics
    /// If a gradient has no type.
    pub fn track(self, builder: &mut Builder, gradients: &[TensorId]) -> Result<(), GraphError> {
        let Some(settings) = &self.optimizer.automatic else { return Ok(()) };
        builder.set_label(Some("loss scaling"));
        // A gradient must also fit the accumulator that it is added to.
        let edge = |dtype| settings.bin_edge * most(dtype).min(most(self.optimizer.accumulator_type(dtype)));
        let beyond = count_beyond(builder, gradients, edge)?;
        let elements: usize = gradients.iter().map(|&gradient| ty(builder.graph(), gradient).shape.elements()).sum();
        let elements = elements.max(1) as f64;
        let states = self.optimizer.scaling_tensors(builder)?;
        let [scale, above, seen, counted] = std::array::from_fn(Term::arg);
        // A scale that cannot be doubled counts as too high under any threshold.
        let counted = Term::from(self.ceiling / 2.0).less(scale).select(2.0 * elements, counted);
        let counts = builder.map(&[&states[..3], &[beyond]].concat(), &[above + counted, seen + elements])?;
        builder.set_label(None);
        builder.update(states[1], counts[0])?;
        builder.update(states[2], counts[1])
    }
}

/// How many elements of `tensors` are NaN, or lie beyond the `edge` for their type.
fn count_beyond(
    builder: &mut Builder,
    tensors: &[TensorId],
    edge: impl Fn(DType) -> f64,
) -> Result<TensorId, GraphError> {
    let count = |&tensor: &TensorId| {
        let dtype = ty(builder.graph(), tensor).dtype;
        let is_within = Term::arg(0).cast(working_type(dtype)).abs().less_equal(edge(dtype));
        sum_over(builder, tensor, is_within.select(Term::constant(DType::F32, 0.0), 1.0))
    };
    let counts: Vec<_> = tensors.iter().map(count).collect::<Result<_, _>>()?;
    total(builder, &counts, DType::F32)
}

/// The greatest finite value of a float type.
fn most(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => poptorch_tensor::f16::MAX.into(),
        DType::BF16 => poptorch_tensor::bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

/// The values that `states` have after the graph so far, whose updates of them are dropped to make way for new ones.
/// Their tracking is in the same graph as their use, unless gradients are accumulated.
fn take_updates(builder: &mut Builder, states: &[TensorId]) -> Result<Vec<TensorId>, GraphError> {
    let mut graph = std::mem::take(builder).finish();
    let (taken, kept): (Vec<_>, Vec<_>) = graph.updates().partition(|(state, _)| states.contains(state));
    graph.clear_updates();
    *builder = graph.into();
    builder.set_label(Some("loss scaling"));
    kept.into_iter().try_for_each(|(state, value)| builder.update(state, value))?;
    let latest = |state: &TensorId| taken.iter().find(|(known, _)| known == state).map_or(*state, |&(_, value)| value);
    Ok(states.iter().map(latest).collect())
}
