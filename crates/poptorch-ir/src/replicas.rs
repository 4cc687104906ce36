//! Weights of which each group of replicas has its own.

use poptorch_tensor::{DType, Tensor, TensorType};

use crate::{Builder, Graph, GraphError, NodeKind, Rewriter, Role, State, TensorId};

/// The name of the state that [`Builder::replica_number`] declares.
pub const REPLICA_NUMBER: &str = "Replica___";

impl Builder {
    /// The `i64` scalar that holds the number of the replica which runs the micro-batch, counted through all ranks. It
    /// is declared if it is not yet, and a session supplies its value.
    pub fn replica_number(&mut self) -> Result<TensorId, GraphError> {
        let known =
            self.graph.states().find(|(_, state)| state.name == REPLICA_NUMBER && state.role == Role::Optimizer);
        match known.map(|(tensor, _)| tensor) {
            Some(tensor) => Ok(tensor),
            None => self.state(State::zeros(REPLICA_NUMBER, Role::Optimizer, TensorType::new(DType::I64, []))),
        }
    }
}

impl Graph {
    /// This graph with a copy of the weight `name` for each group of replicas, along a new first axis. Replica `r` reads
    /// the copy `groups[r]`, whose gradient is multiplied by `gain`.
    pub fn with_weight_per_group(&self, name: &str, groups: &[usize], gain: f64) -> Result<Self, GraphError> {
        let weights = || self.states().filter(|(_, state)| state.role == Role::Weight);
        let Some((weight, state)) = weights().find(|(_, state)| state.name == name) else {
            return Err(GraphError::unknown_name("weight", name, weights().map(|(_, state)| state.name.as_str())));
        };
        let count = groups.iter().max().map_or(1, |last| last + 1);
        let copies = state.value()?.reshape([&[1], &state.ty.shape[..]].concat())?.select_rows(&vec![0; count])?;
        let groups = Tensor::new([groups.len()], &groups.iter().map(|&group| group as i64).collect::<Vec<_>>())?;

        let mut rewriter = Rewriter::new(self);
        for (id, node) in self.nodes() {
            match node.kind() {
                NodeKind::State(state) if state.name == REPLICA_NUMBER => {
                    let number = rewriter.builder_for(id).replica_number()?;
                    rewriter.replace(id, &[number]);
                }
                _ if id == self.producer(weight) => {
                    let g = rewriter.builder_for(id);
                    let (all, number) = (g.weight(name, copies.clone())?, g.replica_number()?);
                    let (groups, gain) = (g.constant(groups.clone()), g.constant(Tensor::scalar(state.ty.dtype, gain)));
                    let group = g.gather(groups, number, 0)?;
                    let own = g.gather(all, group, 0)?;
                    // The difference is zero, so the gain reaches only the gradient.
                    let value = g.detach(own)?;
                    let zero = g.sub(own, value)?;
                    let zero = g.mul(zero, gain)?;
                    let own = g.add(value, zero)?;
                    g.suggest_name(own, &format!("{name} of a replica"));
                    rewriter.replace(id, &[own]);
                }
                _ => rewriter.copy(id),
            }
        }
        rewriter.finish()
    }
}
