//! The update of RMSprop.

use poptorch_ir::GraphError;

use crate::attribute::Key;
use crate::coefficient::Coefficient::Complement;
use crate::state::Moment;
use crate::update::Update;

pub(crate) fn update(mut update: Update) -> Result<(), GraphError> {
    let (weight, gradient) = (update.weight(), update.gradient()?);
    let gradient = update.plus_decay(gradient, &weight)?;
    let (alpha, share) = (update.get(Key::Alpha)?, update.coefficient(Complement(Key::Alpha))?);

    let squares = update.moment(Moment::First)?;
    let mut spread = update.set(&squares, &squares.value * alpha + &gradient * &share * &gradient);
    if update.keeps(Moment::Second) {
        let mean = update.moment(Moment::Second)?;
        let mean = update.set(&mean, &mean.value + (&gradient - &mean.value) * share);
        spread = spread - &mean * &mean;
    }

    let (rate, epsilon) = (update.get(Key::LearningRate)?, update.get(Key::Epsilon)?);
    let is_tensorflow = update.optimizer().is_tensorflow;
    let mut change = match is_tensorflow {
        true => &rate * (gradient / (spread + epsilon).sqrt()),
        false => gradient / (spread.sqrt() + epsilon),
    };
    if update.keeps(Moment::Third) {
        let (velocity, momentum) = (update.moment(Moment::Third)?, update.get(Key::Momentum)?);
        change = &velocity.value * &momentum + change;
        update.set_velocity(&velocity, &change, &momentum);
    }
    update.finish(weight - if is_tensorflow { change } else { rate * change })
}
