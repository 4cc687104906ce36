//! A session's optimizer: its options, replacing it, and reading and writing its state.

use poptorch_ir::{Role, State};
use poptorch_optim::{AutomaticLossScaling, TrackedGradients};

use crate::state::Store;
use crate::{Error, Graph, Optimizer, Options, Session, Tensor, Weights};

impl Session {
    /// The optimizer, with the values that the next step will use.
    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.optimizer.as_ref()
    }

    /// Replaces the optimizer by one that differs only in the values of [variable](crate::Attribute::variable)
    /// attributes. Its state is kept, and nothing is compiled again. After an error nothing has changed.
    pub fn set_optimizer(&mut self, optimizer: impl Into<Optimizer>) -> Result<(), Error> {
        let old = self.optimizer.as_ref().ok_or(Error::NoOptimizer)?;
        let new = old.replaced_by(optimizer.into())?;
        self.loss_type.map_or(Ok(()), |loss| new.check_loss_scale(loss))?;
        new.restarted_loss_scale(old).map_or(Ok(()), |scale| write(&mut self.store, &scale))?;
        write_hyperparameters(&mut self.store, &new)?;
        self.optimizer = Some(new);
        Ok(())
    }

    /// Sets the learning rate of the weights whose group has none of its own. Nothing is compiled again.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<(), Error> {
        self.set_optimizer(self.optimizer.clone().ok_or(Error::NoOptimizer)?.with_learning_rate(learning_rate))
    }

    /// The optimizer's moments and step counts, such as `Accl1___w` and `Step___w` for a weight `w`, and the state of
    /// automatic loss scaling. Before the first step they have their first values.
    ///
    /// They are not copied unless they are still held when the next training step changes them.
    pub fn optimizer_state(&self) -> Result<Weights, Error> {
        let optimizer = self.optimizer.as_ref().ok_or(Error::NoOptimizer)?;
        Ok(optimizer.read_state(|name| self.store.get(name))?.into_iter().collect())
    }

    /// Replaces the tensors of [`optimizer_state`](Self::optimizer_state) that `state` names, and keeps the others.
    ///
    /// Nothing is compiled again. After an error nothing has changed.
    pub fn set_optimizer_state(&mut self, state: &Weights) -> Result<(), Error> {
        let optimizer = self.optimizer.as_ref().ok_or(Error::NoOptimizer)?;
        let states = optimizer.write_state(state.iter(), |name| self.store.get(name))?;
        states.iter().try_for_each(|state| self.store.adopt(state))?;
        states.iter().try_for_each(|state| write(&mut self.store, state))
    }
}

/// `optimizer`, checked, tied to `model`, and with the loss scaling that `options` ask for.
pub(crate) fn configure(mut optimizer: Optimizer, model: &Graph, options: &Options) -> Result<Optimizer, Error> {
    if options.automatic_loss_scaling() {
        let mut settings = AutomaticLossScaling::default();
        settings.bin_edge = options.loss_scaling_bin_edge();
        settings.threshold = options.loss_scaling_threshold();
        settings.update_period = options.loss_scaling_update_period() as u64;
        settings.tracked = match options.tracked_gradients() {
            poptorch_options::TrackedGradients::All => TrackedGradients::All,
            poptorch_options::TrackedGradients::ConvAndMatmul => TrackedGradients::Products,
            _ => TrackedGradients::Named,
        };
        for name in options.tracked_tensors() {
            // A training step need not have the outputs, so an output goes by its tensor's own name.
            settings.tensors.push(model.name(model.tensor(name)?).unwrap_or(name).into());
        }
        optimizer = optimizer.with_automatic_loss_scaling(settings);
    } else if options.is_set("automaticLossScalingSettings.enabled")? {
        optimizer = optimizer.without_automatic_loss_scaling();
    }
    if options.f32_loss_scale() {
        optimizer = optimizer.with_f32_loss_scale();
    }
    Ok(optimizer.for_model(model)?)
}

/// Gives the store the values of the variable attributes, in place if it has older ones.
pub(crate) fn write_hyperparameters(store: &mut Store, optimizer: &Optimizer) -> Result<(), Error> {
    optimizer.hyperparameters().try_for_each(|(name, dtype, value)| {
        match store.get_mut(name).filter(|known| known.dtype() == dtype && known.shape().rank() == 0) {
            Some(known) => dtype.write(value.into(), known.bytes_mut()),
            None => store.adopt(&State::new(name, Role::Optimizer, Tensor::scalar(dtype, value)))?,
        }
        Ok(())
    })
}

/// Gives the store `state` at its first value, whether or not it has it.
fn write(store: &mut Store, state: &State) -> Result<(), Error> {
    store.adopt(state)?;
    *store.get_mut(&state.name).expect("it has just been adopted") = state.value()?;
    Ok(())
}
