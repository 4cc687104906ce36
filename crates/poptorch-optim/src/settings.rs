//! What a compiled update depends on.

use crate::attribute::Key;
use crate::{Attribute, Optimizer};

impl Optimizer {
    /// Each setting that is compiled into an update, with its value. Of a variable attribute, that is only that it is
    /// variable. Optimizers for which these are equal can share a program.
    pub fn program_settings(&self) -> Vec<(String, String)> {
        self.settings_shown_by(compiled)
    }

    /// Each setting with its present value, whether that is compiled in or not.
    pub fn settings(&self) -> Vec<(String, String)> {
        self.settings_shown_by(|attribute| attribute.value.to_string())
    }

    fn settings_shown_by(&self, show: fn(Attribute) -> String) -> Vec<(String, String)> {
        // Spelt out, so that a new field cannot be forgotten. `trained` follows from the model.
        let Self {
            kind,
            defaults,
            groups,
            max_grad_norm,
            types,
            is_tensorflow,
            automatic,
            has_f32_loss_scale,
            trained: _,
        } = self;
        let mut settings = vec![("type".into(), kind.to_string())];
        let optional = [
            // An update states the first value of the scale that it adapts, even if the attribute is variable.
            ("first loss scale", automatic.as_ref().map(|_| defaults.get(Key::LossScaling).value.to_string())),
            ("max_grad_norm", max_grad_norm.is_finite().then(|| max_grad_norm.to_string())),
            ("variant", is_tensorflow.then(|| "TensorFlow".into())),
            ("loss scale type", has_f32_loss_scale.then(|| "f32".into())),
            ("tracked tensors", automatic.as_ref().filter(|a| !a.tensors.is_empty()).map(|a| a.tensors.join(", "))),
            (
                "automatic loss scaling",
                automatic
                    .as_ref()
                    .map(|a| format!("{} {} {} {:?}", a.bin_edge, a.threshold, a.update_period, a.tracked)),
            ),
        ];
        let types = types.named().map(|(name, dtype)| (name, dtype.map(|dtype| dtype.name().into())));
        settings.extend(optional.into_iter().chain(types).filter_map(|(name, value)| Some((name.into(), value?))));
        settings.extend(defaults.iter().map(|(key, value)| (key.name().into(), show(value))));
        for (number, group) in groups.iter().enumerate() {
            let mut weights = group.weights.to_vec();
            weights.sort_unstable();
            settings.push((format!("group {number}"), weights.join(", ")));
            settings.extend(group.maximizes.then(|| (format!("maximize in group {number}"), "true".into())));
            let attributes = group.attributes.iter();
            settings.extend(attributes.map(|(key, value)| (format!("{} in group {number}", key.name()), show(value))));
        }
        settings
    }
}

fn compiled(attribute: Attribute) -> String {
    if attribute.is_constant() { attribute.value.to_string() } else { "variable".into() }
}
