//! What a saved model records of how its data was prepared, so that later commands prepare theirs alike.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use poptorch_data::Scaling;
use poptorch_onnx::OnnxModel;
use serde::{Deserialize, Serialize};

use super::Array;
use super::args::DataArgs;
use crate::report::harmless;

const VERSION: u32 = 1;

/// The JSON under [`KEY`](Self::KEY) in the model's `metadata_props`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Preprocessing {
    version: u32,
    /// Whether the first output of floats scores classes.
    pub(crate) classifies: bool,
    /// Their names, if the labels were text.
    pub(crate) classes: Vec<String>,
    pub(super) inputs: BTreeMap<String, Recipe>,
}

/// How one input's data is prepared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Recipe {
    /// A table's columns, in the order in which the model takes them.
    pub(super) columns: Vec<String>,
    /// An image's height and width.
    pub(super) size: Option<[usize; 2]>,
    pub(super) crop: Option<f64>,
    /// Whether the data was bytes.
    pub(super) of_pixels: bool,
    pub(super) divide_by: Option<f64>,
    pub(super) mean: Vec<f64>,
    pub(super) std: Vec<f64>,
}

impl Preprocessing {
    pub(crate) const KEY: &str = "poptorch.preprocessing";

    pub(super) fn of(model: &OnnxModel) -> Result<Self> {
        let Some(text) = model.metadata(Self::KEY) else { return Ok(Self::default()) };
        let damaged = || format!("the model's metadata `{}` is damaged; restore the file, or add --raw", Self::KEY);
        let saved: serde_json::Value = serde_json::from_str(text).with_context(damaged)?;
        let version = saved["version"].as_u64().with_context(damaged)?;
        ensure!(
            version == u64::from(VERSION),
            "the model's preprocessing has format version {version}, and this release reads only {VERSION}; \
             use the release that saved it, or add --raw"
        );
        let saved: Self = serde_json::from_value(saved).with_context(damaged)?;
        let mut divisors = saved.inputs.values().flat_map(|recipe| recipe.std.iter().chain(&recipe.divide_by));
        ensure!(divisors.all(|&divisor| divisor > 0.0), damaged());
        Ok(saved)
    }

    pub(crate) fn save_in(&self, model: &mut OnnxModel) {
        if *self != Self::default() || model.metadata(Self::KEY).is_some() {
            let text = serde_json::to_string(&Self { version: VERSION, ..self.clone() });
            model.set_metadata(Self::KEY, &text.expect("its keys are text"));
        }
    }

    pub(super) fn without_recipes(self) -> Self {
        Self { inputs: BTreeMap::new(), ..self }
    }

    /// Whether weights without it would be easy to misuse.
    pub(crate) fn matters(&self) -> bool {
        !self.classes.is_empty() || self.scalings().next().is_some()
    }

    /// Each input that is scaled, and its formula.
    pub(crate) fn scalings(&self) -> impl Iterator<Item = String> {
        self.inputs.iter().filter(|(_, recipe)| recipe.scaling().is_some()).map(|(name, recipe)| {
            let parts = [("divided by", recipe.divide_by.as_slice()), ("less", &recipe.mean), ("over", &recipe.std)];
            let parts = parts.into_iter().filter(|(_, numbers)| !numbers.is_empty());
            let parts: Vec<_> = parts.map(|(word, numbers)| format!("{word} {numbers:?}")).collect();
            format!("`{name}` {}", parts.join(", "))
        })
    }
}

impl Recipe {
    /// With the scaling that the flags give in place of its own.
    pub(super) fn scaled_by(self, args: &DataArgs) -> Self {
        let or = |flag: &[f64], own: Vec<f64>| if flag.is_empty() { own } else { flag.into() };
        let divide_by = args.divide_by.or(self.divide_by);
        Self { divide_by, mean: or(&args.mean, self.mean), std: or(&args.std, self.std), ..self }
    }

    /// Floats for a model that was trained on bytes may have been scaled in any way, which only the user knows.
    pub(super) fn for_array(self, array: &Array, args: &DataArgs) -> Result<Self> {
        if !self.of_pixels || !array.rows.dtype().is_float() {
            return Ok(self);
        }
        let (origin, divisor) = (harmless(&array.origin()), self.divide_by.unwrap_or(1.0));
        ensure!(
            args.scaling_flag().is_some() || (self.mean.is_empty() && self.std.is_empty()),
            "{origin} holds floats, but the model was trained on bytes that were then normalised; add --raw if these \
             are normalised already, --divide-by 1 if they are only divided, or else --divide-by {divisor}"
        );
        if args.divide_by.is_none() && divisor != 1.0 {
            tracing::warn!(
                "{origin} holds floats, which are taken to be divided already, as the model's bytes were in training; \
                 if they are not, add --divide-by {divisor}"
            );
        }
        Ok(Self { divide_by: None, ..self })
    }

    pub(super) fn scaling(&self) -> Option<Scaling> {
        let mut scaling = Scaling::default();
        (scaling.divisor, scaling.mean, scaling.deviation) = (self.divide_by, self.mean.clone(), self.std.clone());
        (scaling != Scaling::default()).then_some(scaling)
    }
}
