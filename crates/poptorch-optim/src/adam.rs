//! The updates of Adam, AdamW and LAMB.

use poptorch_ir::GraphError;
use poptorch_primitive::{Term, UnaryOp};

use crate::OptimizerType;
use crate::attribute::Key;
use crate::coefficient::Coefficient::{Complement, Decay, Log, Plain};
use crate::emit::sum_over;
use crate::kind::Family;
use crate::state::Moment;
use crate::update::Update;

pub(crate) fn update(mut update: Update) -> Result<(), GraphError> {
    let kind = update.optimizer().kind;
    let (weight, mut gradient) = (update.weight(), update.gradient()?);
    if kind == OptimizerType::Adam {
        gradient = update.plus_decay(gradient, &weight)?;
    }
    let (m, v) = (update.moment(Moment::First)?, update.moment(Moment::Second)?);
    let first = &m.value + (&gradient - &m.value) * update.coefficient(Complement(Key::Beta1))?;
    let second =
        &v.value * update.get(Key::Beta2)? + &gradient * update.coefficient(Complement(Key::Beta2))? * &gradient;
    let (first, second) = (update.set(&m, first), update.set(&v, second));

    let is_lamb = kind.family() == Family::Lamb;
    let (numerator, epsilon) = if kind.corrects_bias() {
        let [size, epsilon] = corrections(&mut update, is_lamb)?;
        (size * first, epsilon)
    } else {
        (if is_lamb { first } else { update.get(Key::LearningRate)? * first }, update.get(Key::Epsilon)?)
    };
    let change = numerator / (second.sqrt() + epsilon);
    if is_lamb {
        let direction = update.plus_decay(change, &weight)?;
        return descend_by_trust(update, direction);
    }
    let decayed = if kind == OptimizerType::Adam { weight } else { update.times(weight, Decay)? };
    update.finish(decayed - change)
}

/// What the first moment is multiplied by, and epsilon. Both bias corrections move into these scalars, which leaves
/// one root and one division for each element. So does the learning rate, but for LAMB.
fn corrections(update: &mut Update, is_lamb: bool) -> Result<[Term; 2], GraphError> {
    let coefficients = [Plain(Key::LearningRate), Plain(Key::Epsilon), Log(Key::Beta1), Log(Key::Beta2)];
    update.per_step(coefficients, |taken, [rate, epsilon, log_beta1, log_beta2]| {
        let step = taken + 1.0;
        // `1 - beta^step`, in a form that keeps its digits in `f32` when beta is near 1.
        let correction = |log_beta: Term| (&step * log_beta).unary(UnaryOp::Expm1).neg();
        let root = correction(log_beta2).sqrt();
        let size = &root / correction(log_beta1);
        (step.clone(), [if is_lamb { size } else { rate * size }, root * epsilon])
    })
}

/// LAMB's step, whose length follows the weight's norm.
fn descend_by_trust(mut update: Update, direction: Term) -> Result<(), GraphError> {
    let direction = update.store(direction)?;
    let (weight, element) = (update.weight_tensor(), Term::arg(0).cast(update.dtype()));
    let weight_squares = sum_over(update.builder(), weight, &element * &element)?;
    let direction_squares = sum_over(update.builder(), direction, &element * &element)?;

    let weight_norm = update.read(weight_squares).sqrt().min(update.get(Key::MaxWeightNorm)?);
    let direction_norm = update.read(direction_squares).sqrt();
    let is_unscaled = weight_norm.equal(0.0).or(direction_norm.equal(0.0));
    let trust = is_unscaled.select(1.0, &weight_norm) / is_unscaled.select(1.0, &direction_norm);
    let size = update.get(Key::LearningRate)? * trust;
    let size = update.store(size)?;

    let new = update.weight() - update.read(size) * update.read(direction);
    update.finish(new)
}
