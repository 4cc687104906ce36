//! Looking into one op, for whoever translates a graph to another format.

use poptorch_tensor::{Tensor, TensorType};

use crate::ops::Kind;
use crate::{Builder, Graph, GraphError, NodeId, NodeKind, Op, OpError};

impl Op {
    /// Its attributes, as the JSON object that [`Graph::to_json`] gives under `settings`.
    pub fn settings(&self) -> String {
        let named = serde_json::json!(self.0);
        named.as_object().and_then(|outer| outer.values().next()).unwrap_or(&named).to_string()
    }

    /// Whether it applies one function at each position of its operands, which it broadcasts together.
    pub fn is_elementwise(&self) -> bool {
        matches!(self.0, Kind::Elementwise(_) | Kind::Pow(_) | Kind::Cast(_) | Kind::BitCast(_) | Kind::Codes(_))
    }
}

impl Graph {
    /// `node` in a specialised graph of its own, so a composite op is replaced by its parts.
    ///
    /// `operands` gives the type of each operand, and its value if that is to be built in. The graph has an input for
    /// each of them, whether it is built in or not, and an output for each of the node's.
    ///
    /// A branch on data stays a conditional, if both of its sides give the same types. An op that gives a list
    /// fails with [`OpError::NotSpecialised`], as lists go only when the whole graph is specialised.
    pub fn isolate(&self, node: NodeId, operands: &[(TensorType, Option<Tensor>)]) -> Result<Self, GraphError> {
        let (old, mut g) =
            (self.node(node), Builder { is_specialising: true, is_rolling: true, ..Builder::verbatim() });
        g.graph.registry = self.registry.clone();
        let mut inputs = Vec::new();
        for (number, (ty, value)) in operands.iter().enumerate() {
            let input = g.input(&format!("operand{number}"), ty.dtype, ty.shape.iter().copied())?;
            inputs.push(value.clone().map_or(input, |value| g.constant(value)));
        }
        g.origin = old.origin.clone();
        let NodeKind::Op(op) = &old.kind else {
            let problem = "only an op can be taken on its own".into();
            return Err(g.blame(old.kind.name(), &inputs, OpError::Refused { problem }));
        };
        for (number, output) in g.apply_many(op.clone(), &inputs)?.into_iter().enumerate() {
            if g.is_handle(output) {
                return Err(g.blame(op.title(), &inputs, OpError::NotSpecialised));
            }
            g.output(&format!("result{number}"), output)?;
        }
        Ok(g.finish())
    }

    /// The ops inside `node`, as a graph for a loop's body or for each branch of a conditional; none for other nodes.
    ///
    /// `operands` are as for [`isolate`](Self::isolate). A body has an input for the trip's number, and then for each
    /// operand. A branch has one for each operand after the condition. Neither is specialised.
    pub fn bodies(&self, node: NodeId, operands: &[(TensorType, Option<Tensor>)]) -> Result<Vec<Self>, GraphError> {
        match self.node(node).kind() {
            NodeKind::Op(op) => op.0.bodies(&self.registry, operands),
            _ => Ok(Vec::new()),
        }
    }
}
