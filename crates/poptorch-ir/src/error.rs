use poptorch_primitive::PrimitiveError;
use poptorch_tensor::{Shape, TensorError, TensorType};

/// Why a graph could not be built, specialised, read or evaluated.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum GraphError {
    /// `op` names the op, its layer and its operands.
    #[error("{op}: {problem}")]
    Op { op: String, problem: Box<OpError> },
    #[error("the name `{name}` is used twice; give each input, weight and output a name of its own")]
    DuplicateName { name: String },
    #[error("the model has no {what} named `{name}`; it has {known}")]
    UnknownName { what: &'static str, name: String, known: String },
    #[error("a tensor from another graph was used; a tensor belongs to the builder that returned it")]
    ForeignTensor,
    #[error("input `{name}` was not given; the model needs it as {expected}")]
    MissingInput { name: String, expected: String },
    #[error("input `{name}` is {found} but the model takes {expected}; {cure}")]
    InputMismatch { name: String, expected: String, found: Box<TensorType>, cure: &'static str },
    #[error(
        "`{dimension}` is {} in input `{}` but {} in input `{}`; they must agree",
        .first.1, .first.0, .second.1, .second.0
    )]
    DimensionConflict { dimension: String, first: (String, usize), second: (String, usize) },
    #[error("the loss {tensor} must be a single float; reduce it with a mean or a sum")]
    Loss { tensor: String },
    #[error("{state} cannot be updated with {value}; only a weight or buffer can be, once, by a tensor of its type")]
    Update { state: String, value: String },
    #[error("attribute `{attribute}` has no key `{key}` to clear; set it first")]
    AttributeNotSet { attribute: String, key: String },
    #[error("`{name}` is registered already; give the new one another name or version")]
    AlreadyRegistered { name: String },
    #[error("a loop or a branch cannot set an output, the loss or an update; return the tensor, and set it outside")]
    ResultInBody,
    #[error("line {line}: {problem}")]
    Parse { line: usize, problem: String },
    #[error("the graph is malformed, which is a bug in the code that made it: {problem}\n    {line}")]
    Malformed { line: String, problem: String },
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

impl GraphError {
    /// An [`UnknownName`](Self::UnknownName) that lists the first few of the `known` names.
    pub fn unknown_name<'a>(what: &'static str, name: &str, known: impl Iterator<Item = &'a str>) -> Self {
        const SHOWN: usize = 12;
        let mut known: Vec<_> = known.take(SHOWN + 1).map(|name| format!("`{name}`")).collect();
        if let Some(last) = known.get_mut(SHOWN) {
            *last = "and more".into();
        }
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        Self::UnknownName { what, name: name.into(), known }
    }
}

/// Why an op does not apply to its operands.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OpError {
    #[error("shapes {left} and {right} do not broadcast; counted from the end, sizes must be equal or 1")]
    Broadcast { left: Box<Shape>, right: Box<Shape> },
    #[error(
        "its {what} must be known when the model is compiled, but depends on the data; \
         compute it from constants and shapes only, or run the model on the CPU"
    )]
    NotConstant { what: &'static str },
    #[error("an operand's shape is still open; specialise the graph first")]
    OpenShape,
    #[error("it is made of other ops; specialise the graph first")]
    NotSpecialised,
    #[error("it has no gradient; freeze the weights in front of it, or detach its operand")]
    NoGradient,
    #[error("in its {part}, {problem}")]
    Nested { part: &'static str, problem: Box<GraphError> },
    #[error("no {wanted} is registered; add it to the graph's registry, which has {known}")]
    Unregistered { wanted: String, known: String },
    #[error("domain `{domain}` is used at opsets {first} and {second}; use one opset for all of its ops")]
    TwoOpsets { domain: String, first: u32, second: u32 },
    #[error(
        "`{op}` holds only until opset {last_opset}, but the model uses {opset}; \
         register a newer version, or turn `strictOpVersions` off to use this one"
    )]
    Outdated { op: String, last_opset: u32, opset: u32 },
    /// A custom op's own objection.
    #[error("{problem}")]
    Refused { problem: String },
    /// A host function, a custom op, or something in a loop or a branch failed as it ran.
    #[error("`{name}` failed: {problem}")]
    Failed { name: String, problem: String },
    #[error(transparent)]
    Primitive(#[from] PrimitiveError),
}

impl OpError {
    pub(crate) fn is_fault(&self) -> bool {
        matches!(self, Self::Primitive(PrimitiveError::Fault(_)))
    }
}

impl From<TensorError> for OpError {
    fn from(error: TensorError) -> Self {
        Self::Primitive(error.into())
    }
}

pub(crate) fn invalid(attribute: &'static str, problem: impl Into<String>) -> OpError {
    PrimitiveError::Attribute { attribute, problem: problem.into() }.into()
}
