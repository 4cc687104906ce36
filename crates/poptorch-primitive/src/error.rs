use poptorch_tensor::{DType, Shape, TensorError, TensorType};

/// Why a primitive does not apply to its operands.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum PrimitiveError {
    #[error("it takes {expected} operands but was given {found}")]
    OperandCount { expected: usize, found: usize },
    #[error("{what} must be {expected}, not {found}; cast it first")]
    ElementType { what: &'static str, expected: &'static str, found: DType },
    #[error("it mixes {left} with {right}; cast one to the other's type")]
    MixedTypes { left: DType, right: DType },
    #[error("{what} must have {expected} axes but has {found}; reshape it")]
    Rank { what: &'static str, expected: usize, found: usize },
    #[error("{what} must have shape {expected} but has {found}; reshape it or change the layer's size")]
    Shape { what: &'static str, expected: Box<Shape>, found: Box<Shape> },
    #[error("the left operand has {columns} columns but the right one has {rows} rows; transpose or reshape one")]
    InnerDimension { columns: usize, rows: usize },
    #[error("there is no axis {axis} in a tensor with {rank} axes")]
    Axis { axis: i64, rank: usize },
    #[error("{attribute}: {problem}")]
    Attribute { attribute: &'static str, problem: String },
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

/// A value that a primitive cannot work on, found as it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Fault {
    #[error(
        "label {label} in row {row} is out of range: the model has {classes} classes, counted from 0; \
         correct the label or widen the last layer"
    )]
    Label { label: i128, row: usize, classes: usize },
    #[error("index {index} is out of range for an axis of size {size}; correct the index")]
    Index { index: i128, size: usize },
    #[error("an integer is divided by zero; cast the operands to a float type or correct the divisor")]
    DivisionByZero,
    #[error("a call has no plain loops; bind it to a function, as a session or `Graph::evaluate` does")]
    NoFunction,
    #[error("it made a NaN from operands that held none; keep them inside the function's domain")]
    NotANumber,
    #[error(
        "it made an infinity from finite operands, by overflow or division by zero; \
         scale the values down, keep divisors away from zero, or use a wider type"
    )]
    Infinity,
    #[error("the integer {value} does not fit in 32 bits; turn `enableSupportedDataTypeCasting` off to keep all 64")]
    Overflow { value: i128 },
}

pub(crate) fn invalid(attribute: &'static str, problem: impl Into<String>) -> PrimitiveError {
    PrimitiveError::Attribute { attribute, problem: problem.into() }
}

pub(crate) fn exactly<const N: usize>(inputs: &[TensorType]) -> Result<&[TensorType; N], PrimitiveError> {
    inputs.try_into().map_err(|_| PrimitiveError::OperandCount { expected: N, found: inputs.len() })
}

pub(crate) fn check_float(what: &'static str, found: DType) -> Result<(), PrimitiveError> {
    if found.is_float() { Ok(()) } else { Err(PrimitiveError::ElementType { what, expected: "a float", found }) }
}

pub(crate) fn check_integer(what: &'static str, found: DType) -> Result<(), PrimitiveError> {
    if found.is_integer() { Ok(()) } else { Err(PrimitiveError::ElementType { what, expected: "an integer", found }) }
}

pub(crate) fn check_same_type(left: DType, right: DType) -> Result<(), PrimitiveError> {
    if left == right { Ok(()) } else { Err(PrimitiveError::MixedTypes { left, right }) }
}

pub(crate) fn check_rank(what: &'static str, shape: &[usize], expected: usize) -> Result<(), PrimitiveError> {
    if shape.len() == expected { Ok(()) } else { Err(PrimitiveError::Rank { what, expected, found: shape.len() }) }
}

pub(crate) fn check_shape(what: &'static str, found: &[usize], expected: &[usize]) -> Result<(), PrimitiveError> {
    if found == expected {
        return Ok(());
    }
    Err(PrimitiveError::Shape { what, expected: Box::new(expected.into()), found: Box::new(found.into()) })
}

pub(crate) fn check_axis(axis: usize, rank: usize) -> Result<(), PrimitiveError> {
    if axis < rank { Ok(()) } else { Err(PrimitiveError::Axis { axis: axis as i64, rank }) }
}
