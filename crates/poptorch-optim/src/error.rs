use poptorch_ir::GraphError;

/// Why an optimizer cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OptimizerError {
    #[error("the optimizer's {setting} is {value}; it must be {expected}")]
    Setting { setting: &'static str, value: f64, expected: &'static str },
    #[error("{tensor} cannot be trained; only a weight of a float type can")]
    NotTrainable { tensor: String },
    #[error("the gradient of {weight} is {gradient}; it must have the weight's type and shape")]
    Gradient { weight: String, gradient: String },
    #[error(transparent)]
    Graph(#[from] GraphError),
}

pub(crate) fn check_not_negative(setting: &'static str, value: f64) -> Result<(), OptimizerError> {
    if value.is_finite() && value >= 0.0 {
        return Ok(());
    }
    Err(OptimizerError::Setting { setting, value, expected: "a finite number, 0 or more" })
}

pub(crate) fn check_fraction(setting: &'static str, value: f64) -> Result<(), OptimizerError> {
    if (0.0..1.0).contains(&value) {
        return Ok(());
    }
    Err(OptimizerError::Setting { setting, value, expected: "at least 0 and less than 1" })
}
