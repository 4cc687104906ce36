//! The update of SGD.

use poptorch_ir::GraphError;
use poptorch_primitive::Term;

use crate::attribute::Key;
use crate::coefficient::Coefficient::{Plain, Undamped, VelocityRate};
use crate::state::Moment;
use crate::update::Update;

pub(crate) fn update(mut update: Update) -> Result<(), GraphError> {
    let (weight, gradient) = (update.weight(), update.gradient()?);
    let new = if update.keeps(Moment::Combined) {
        with_combined_velocity(&mut update, &weight, gradient)?
    } else if update.keeps(Moment::First) {
        with_velocity(&mut update, &weight, gradient)?
    } else {
        let direction = update.plus_decay(gradient, &weight)?;
        weight - update.get(Key::LearningRate)? * direction
    };
    update.finish(new)
}

fn with_velocity(update: &mut Update, weight: &Term, gradient: Term) -> Result<Term, GraphError> {
    let gradient = update.plus_decay(gradient, weight)?;
    let gradient = update.times(gradient, Plain(Key::VelocityScaling))?;
    let mut added = gradient.clone();
    if update.counts_steps() {
        let [share] = update.per_step([Undamped, Plain(Key::Momentum)], |taken, [undamped, momentum]| {
            (momentum.equal(0.0).select(&taken, &taken + 1.0), [taken.equal(0.0).select(1.0, undamped)])
        })?;
        added = added * share;
    }
    let (old, momentum) = (update.moment(Moment::First)?, update.get(Key::Momentum)?);
    let velocity = &old.value * &momentum + added;
    update.set_velocity(&old, &velocity, &momentum);
    descend(update, weight, &gradient, &velocity)
}

/// The state holds all of the next velocity but that step's gradient.
fn with_combined_velocity(update: &mut Update, weight: &Term, gradient: Term) -> Result<Term, GraphError> {
    let decayed = update.plus_decay(gradient.clone(), weight)?;
    let decayed = update.times(decayed, Plain(Key::VelocityScaling))?;
    let mut added = update.times(gradient, Plain(Key::VelocityScaling))?;
    if update.counts_steps() {
        let [step] = update.per_step([], |taken, []| (&taken + 1.0, [taken]))?;
        // No earlier step has left the first one its weight decay.
        added = step.equal(0.0).select(&decayed, update.times(added, Undamped)?);
    }
    let old = update.moment(Moment::Combined)?;
    let velocity = &old.value + added;
    let new = descend(update, weight, &decayed, &velocity)?;
    let kept = velocity * update.get(Key::Momentum)?;
    let pulled = update.times(new.clone(), Plain(Key::VelocityScaling))?;
    let pulled = update.times(pulled, Undamped)?;
    let next = update.plus_decay(kept, &pulled)?;
    update.set(&old, next);
    Ok(new)
}

/// The new weight. `gradient` and `velocity` both carry the velocity scaling.
fn descend(update: &mut Update, weight: &Term, gradient: &Term, velocity: &Term) -> Result<Term, GraphError> {
    let direction = match update.attributes().is_nesterov() {
        true => gradient + velocity * update.get(Key::Momentum)?,
        false => velocity.clone(),
    };
    Ok(weight - update.coefficient(VelocityRate)? * direction)
}
