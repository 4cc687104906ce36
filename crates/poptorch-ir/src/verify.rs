//! The invariants of a graph.

use std::collections::HashSet;

use poptorch_tensor::TensorType;

use crate::{Graph, GraphError, Node, NodeId, NodeKind, OpError, TensorId};

impl Graph {
    /// Checks the order of nodes, every recorded type against its node's rule, the names, the loss and the updates.
    pub fn verify(&self) -> Result<(), GraphError> {
        let mut names = HashSet::new();
        for (id, node) in self.nodes() {
            let malformed = |problem| GraphError::Malformed { line: self.line(id), problem };
            self.verify_node(id, node).map_err(malformed)?;
            if matches!(node.kind(), NodeKind::Input(_) | NodeKind::State(_))
                && !names.insert(self.name(node.outputs[0]))
            {
                return Err(malformed("its name is taken".into()));
            }
        }
        self.loss().map_or(Ok(()), |loss| self.check_loss(loss))?;
        let mut updated = HashSet::new();
        self.updates().try_for_each(|(state, value)| self.check_update(state, value, !updated.insert(state)))
    }

    fn verify_node(&self, id: NodeId, node: &Node) -> Result<(), String> {
        if node.inputs.iter().any(|&input| self.producer(input) >= id) {
            return Err("it reads a tensor before that is made".into());
        }
        let expected: Vec<Option<TensorType>> = match node.kind() {
            NodeKind::Input(input) => vec![input.fixed_type()],
            NodeKind::State(state) => vec![Some(state.ty.clone())],
            NodeKind::Constant(value) => vec![Some(value.ty().clone())],
            NodeKind::Op(op) if op.rules().as_composite().is_some() => return Ok(()),
            NodeKind::Op(op) => match op.infer(self, &node.inputs) {
                Err(OpError::Unregistered { .. }) => return Ok(()),
                types => types.map_err(|problem| problem.to_string())?,
            },
            NodeKind::Primitive(primitive) => {
                let types: Option<Vec<_>> = node.inputs.iter().map(|&input| self.ty(input).cloned()).collect();
                let outputs = primitive.infer(&types.ok_or("a primitive's operand has an open shape")?);
                outputs.map_err(|problem| problem.to_string())?.into_iter().map(Some).collect()
            }
        };
        let agrees = node.outputs.iter().map(|&output| self.ty(output)).eq(expected.iter().map(Option::as_ref));
        if agrees { Ok(()) } else { Err(format!("its rule gives {expected:?}")) }
    }

    pub(crate) fn check_loss(&self, loss: TensorId) -> Result<(), GraphError> {
        let is_single_float = self.ty(loss).is_none_or(|ty| ty.dtype.is_float() && ty.shape.elements() == 1);
        if is_single_float { Ok(()) } else { Err(GraphError::Loss { tensor: self.describe(loss) }) }
    }

    pub(crate) fn check_update(&self, state: TensorId, value: TensorId, is_repeat: bool) -> Result<(), GraphError> {
        let fits = self.state(state).is_some_and(|state| self.ty(value).is_none_or(|ty| *ty == state.ty));
        if fits && !is_repeat {
            return Ok(());
        }
        Err(GraphError::Update { state: self.describe(state), value: self.describe(value) })
    }
}
