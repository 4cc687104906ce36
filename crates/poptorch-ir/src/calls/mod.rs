//! The ops that expand to one [`Call`]: loops, conditionals, host calls and custom ops.
//!
//! A call with effects gives one more output, an empty token, which the next such call reads. So the order of effects
//! is plain data flow that no pass can upset, and no two such calls ever look alike.

mod attributes;
mod bind;
mod body;
pub(crate) mod control;
pub(crate) mod custom;
pub(crate) mod host;
pub(crate) mod own_gradient;
mod registry;

use poptorch_primitive::{Call, Primitive};
use poptorch_tensor::{DType, TensorType};
use serde::{Deserialize, Serialize};

pub use attributes::{AttributeValue, Attributes};
pub use bind::Called;
pub(crate) use body::{INLINED_ELEMENTS, mix};
pub use custom::{Custom, CustomGradient, CustomOp};
pub use registry::{OpVersion, Registry, VersionPolicy};

use self::own_gradient::{OwnGradient, Rule};
use crate::error::invalid;
use crate::ops::{Gradient, Kind, Routine};
use crate::{Graph, Node, NodeKind, Op, TensorId};

/// What [`Call::callee`] holds, as JSON. Nested graphs are specialised, expanded, and in the text form.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Callee {
    Host { function: String },
    Custom { op: Custom },
    Routine { routine: Routine },
    Loop { trips: u64, carried: usize, body: String },
    Scan { trips: u64, carried: usize, looping: control::Looping, body: String },
    If { results: usize, then: String, otherwise: String },
}

impl Callee {
    pub(crate) fn call(&self, name: &str, outputs: &[TensorType]) -> Call {
        Call::new(name, serde_json::json!(self).to_string(), outputs)
    }
}

fn token_type() -> TensorType {
    TensorType::new(DType::Bool, [0])
}

impl Graph {
    /// The token of each node with effects, in order. Keeping these keeps every host call.
    pub(crate) fn effects(&self) -> impl DoubleEndedIterator<Item = TensorId> + '_ {
        self.nodes().filter_map(|(_, node)| self.token(node))
    }

    fn token(&self, node: &Node) -> Option<TensorId> {
        let last = *node.outputs().last()?;
        let has_effects = match node.kind() {
            NodeKind::Op(op) => op.0.has_effects(),
            // A result that merely has a token's type is kept when it need not be, which does no harm.
            NodeKind::Primitive(Primitive::Call(_)) => self.ty(last) == Some(&token_type()),
            _ => false,
        };
        has_effects.then_some(last)
    }
}

/// A `gradient` that a user's rule gave for `x`, if it has that type.
fn checked_gradient(graph: &Graph, gradient: TensorId, x: TensorId) -> Gradient {
    if graph.ty(gradient) != graph.ty(x) {
        let (found, x) = (graph.describe(gradient), graph.describe(x));
        return Err(invalid("gradient", format!("{found} was given for {x}; their types must agree")));
    }
    Ok(Some(gradient))
}

impl Kind {
    fn has_effects(&self) -> bool {
        match self {
            Self::HostCall(_) => true,
            // Those of its rule are the backward pass's.
            Self::OwnGradient(_) => false,
            _ => self.nested().any(Self::has_effects),
        }
    }

    /// The ops directly inside a loop, a conditional or a recorded gradient.
    pub(crate) fn nested(&self) -> impl Iterator<Item = &Self> {
        let bodies = match self {
            Self::Loop(repeat) => [Some(&repeat.body), None],
            Self::If(choice) => [Some(&choice.then), Some(&choice.otherwise)],
            Self::OwnGradient(OwnGradient { rule: Rule::Recorded(body), .. }) => [Some(body), None],
            _ => [None, None],
        };
        bodies.into_iter().flatten().flat_map(body::Body::ops)
    }

    pub(crate) fn nested_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        let bodies = match self {
            Self::Loop(repeat) => [Some(&mut repeat.body), None],
            Self::If(choice) => [Some(&mut choice.then), Some(&mut choice.otherwise)],
            Self::OwnGradient(OwnGradient { rule: Rule::Recorded(body), .. }) => [Some(body), None],
            _ => [None, None],
        };
        bodies.into_iter().flatten().flat_map(body::Body::ops_mut)
    }
}

impl Op {
    /// The op's name in messages, which for a host call or a custom op is the user's.
    pub(crate) fn title(&self) -> &str {
        match &self.0 {
            Kind::HostCall(call) => &call.function,
            Kind::CustomCall(applied) => &applied.op.name,
            Kind::Deferred(deferred) => &deferred.name,
            _ => self.name(),
        }
    }
}
