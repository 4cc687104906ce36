//! What a replacement may change: only what compiled programs read from state.

use std::fmt::Display;

use crate::{Attribute, Optimizer, OptimizerError, ParameterGroup};

const REBUILD: &str = "build a new session for it";
const MAKE_VARIABLE: &str = "give it as `Attribute::variable` in both optimizers";

impl Optimizer {
    /// `new`, tied to the same model and loss-scaling options, if it differs only in the values of variable attributes.
    /// Programs that were compiled for `self` then serve it too, once its [`hyperparameters`](Self::hyperparameters)
    /// are written.
    pub fn replaced_by(&self, new: Self) -> Result<Self, OptimizerError> {
        new.check_settings()?;
        keep("its type", self.kind, new.kind)?;
        keep("the TensorFlow variant", self.is_tensorflow, new.is_tensorflow)?;
        keep("max_grad_norm", self.max_grad_norm, new.max_grad_norm)?;
        for ((what, old), (_, new)) in self.types.named().into_iter().zip(new.types.named()) {
            let [old, new] = [old, new].map(|dtype| dtype.map_or("the default", |dtype| dtype.name()));
            keep(what, old, new)?;
        }
        if new.automatic.is_some() && new.automatic != self.automatic {
            keep("automatic loss scaling", format!("{:?}", self.automatic), format!("{:?}", new.automatic))?;
        }
        if new.has_f32_loss_scale {
            keep("ensureFp32LossScaleTensor", self.has_f32_loss_scale, true)?;
        }
        keep("the number of parameter groups", self.groups.len(), new.groups.len())?;
        self.keep_attributes(&new, None)?;
        for (number, (old_group, new_group)) in self.groups.iter().zip(&new.groups).enumerate() {
            let kept = keep_weights(old_group, new_group)
                .and_then(|()| keep("maximize", old_group.maximizes, new_group.maximizes))
                .and_then(|()| self.keep_attributes(&new, Some(number)));
            kept.map_err(|problem| problem.in_group(number))?;
        }
        Ok(Self { defaults: new.defaults, groups: new.groups, ..self.clone() })
    }

    fn keep_attributes(&self, new: &Self, group: Option<usize>) -> Result<(), OptimizerError> {
        let (old, new) = (self.attributes_of(group), new.attributes_of(group));
        for ((key, old), (_, new)) in old.iter().zip(new.iter()) {
            if (old.is_constant() || new.is_constant()) && old != new {
                let cure = if key == crate::attribute::Key::Nesterov { REBUILD } else { MAKE_VARIABLE };
                let (what, old, new) = (key.name().into(), describe(old), describe(new));
                return Err(OptimizerError::Replacement { what, old, new, cure });
            }
        }
        Ok(())
    }
}

fn describe(attribute: Attribute) -> String {
    format!("a {} {}", if attribute.is_constant() { "constant" } else { "variable" }, attribute.value)
}

fn keep_weights(old: &ParameterGroup, new: &ParameterGroup) -> Result<(), OptimizerError> {
    if old.weights == new.weights {
        return Ok(());
    }
    let [old, new] = [old, new].map(|group| {
        let mut names = group.weights.to_vec();
        names.sort_unstable();
        format!("{names:?}")
    });
    keep("the list of weights", old, new)
}

fn keep<T: PartialEq + Display>(what: &str, old: T, new: T) -> Result<(), OptimizerError> {
    if old == new {
        return Ok(());
    }
    Err(OptimizerError::Replacement { what: what.into(), old: old.to_string(), new: new.to_string(), cure: REBUILD })
}
