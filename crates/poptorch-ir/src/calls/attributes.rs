//! The settings of one use of a custom op.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::OpError;
use crate::error::invalid;

/// The settings of one use of a custom op, by name. Reading one that is absent, or of another kind, is an error.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes(pub(super) BTreeMap<String, AttributeValue>);

/// One of [`Attributes`]: an `i64`, an `f64`, a slice of either, or a `&str`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttributeValue(Value);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Value {
    Int(i64),
    Ints(Vec<i64>),
    Float(Float),
    Floats(Vec<Float>),
    Text(String),
}

/// Written as a string, because JSON has no number for infinity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Float(f64);

impl From<Float> for String {
    fn from(float: Float) -> Self {
        format!("{:?}", float.0)
    }
}

impl TryFrom<String> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl Attributes {
    /// Whether `name` was given.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The integer called `name`.
    pub fn int(&self, name: &str) -> Result<i64, OpError> {
        if let Some(Value::Int(value)) = self.get(name) { Ok(*value) } else { Err(missing(name, "an integer")) }
    }

    /// The list of integers called `name`.
    pub fn ints(&self, name: &str) -> Result<&[i64], OpError> {
        if let Some(Value::Ints(list)) = self.get(name) { Ok(list) } else { Err(missing(name, "a list of integers")) }
    }

    /// The float called `name`.
    pub fn float(&self, name: &str) -> Result<f64, OpError> {
        if let Some(Value::Float(value)) = self.get(name) { Ok(value.0) } else { Err(missing(name, "a float")) }
    }

    /// The list of floats called `name`.
    pub fn floats(&self, name: &str) -> Result<impl ExactSizeIterator<Item = f64> + use<'_>, OpError> {
        let Some(Value::Floats(list)) = self.get(name) else { return Err(missing(name, "a list of floats")) };
        Ok(list.iter().map(|value| value.0))
    }

    /// The text called `name`.
    pub fn text(&self, name: &str) -> Result<&str, OpError> {
        if let Some(Value::Text(text)) = self.get(name) { Ok(text) } else { Err(missing(name, "text")) }
    }

    fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).map(|attribute| &attribute.0)
    }
}

fn missing(name: &str, kind: &str) -> OpError {
    invalid("attributes", format!("`{name}` must be given, as {kind}"))
}

impl From<i64> for AttributeValue {
    fn from(value: i64) -> Self {
        Self(Value::Int(value))
    }
}

impl From<&[i64]> for AttributeValue {
    fn from(list: &[i64]) -> Self {
        Self(Value::Ints(list.into()))
    }
}

impl From<f64> for AttributeValue {
    fn from(value: f64) -> Self {
        Self(Value::Float(Float(value)))
    }
}

impl From<&[f64]> for AttributeValue {
    fn from(list: &[f64]) -> Self {
        Self(Value::Floats(list.iter().copied().map(Float).collect()))
    }
}

impl From<&str> for AttributeValue {
    fn from(text: &str) -> Self {
        Self(Value::Text(text.into()))
    }
}
