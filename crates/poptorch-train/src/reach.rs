//! How far gradients get, found without compiling a step.

use poptorch_ir::{Graph, GraphError, NodeKind, Rewriter, Role, TensorId};

/// What the gradient of a model's loss, or of its outputs if it has none, meets on its way to the weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reach {
    /// The weights that it reaches, or would without the obstacles.
    pub reached: Vec<String>,
    /// The other weights, which are not trained.
    pub idle: Vec<String>,
    /// An error for each op on the way that has no gradient.
    pub obstacles: Vec<GraphError>,
}

impl Reach {
    /// Follows the gradient through `graph`, which has been [specialised](Graph::specialise).
    pub fn of(graph: &Graph) -> Self {
        let is_float = |x: TensorId| graph.ty(x).is_some_and(|ty| ty.dtype.is_float());
        let (mut rewriter, mut varies) = (Rewriter::new(graph), vec![false; graph.tensor_count()]);
        for (id, node) in graph.nodes() {
            rewriter.copy(id);
            let follows_weight = match node.kind() {
                NodeKind::State(state) => state.role == Role::Weight,
                NodeKind::Op(op) if op.is_detach() => false,
                _ => node.inputs().iter().any(|x| varies[x.index()]),
            };
            node.outputs().iter().for_each(|&output| varies[output.index()] = follows_weight && is_float(output));
        }

        let (mut has_gradient, mut obstacles) = (vec![false; graph.tensor_count()], Vec::new());
        let outputs = graph.outputs().map(|(_, output)| output).filter(|_| graph.loss().is_none());
        outputs.chain(graph.loss()).for_each(|root| has_gradient[root.index()] = varies[root.index()]);
        for (id, node) in graph.nodes().rev() {
            // A tensor has the type of its gradient, so it can stand in for that.
            let stand_in = |&output: &TensorId| has_gradient[output.index()].then(|| rewriter.get(output));
            let gradients: Vec<_> = node.outputs().iter().map(stand_in).collect();
            if gradients.iter().all(Option::is_none) {
                continue;
            }
            let mut obstacle = None;
            for (number, input) in node.inputs().iter().enumerate().filter(|(_, x)| varies[x.index()]) {
                let gradient = rewriter.gradient(id, number, &gradients);
                has_gradient[input.index()] |= !matches!(gradient, Ok(None));
                obstacle = obstacle.or(gradient.err());
            }
            obstacles.extend(obstacle);
        }
        obstacles.reverse();

        let weights = |is_reached: bool| {
            let all = graph.states().filter(|(_, state)| state.role == Role::Weight);
            all.filter(|(x, _)| has_gradient[x.index()] == is_reached).map(|(_, state)| state.name.clone()).collect()
        };
        Self { reached: weights(true), idle: weights(false), obstacles }
    }

    /// The first few [`idle`](Self::idle) weights, for a message, if there are any.
    pub fn idle_names(&self) -> Option<String> {
        const SHOWN: usize = 8;
        let names: Vec<_> = self.idle.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
        let more =
            if self.idle.len() > SHOWN { format!(" and {} more", self.idle.len() - SHOWN) } else { String::new() };
        (!names.is_empty()).then(|| names.join(", ") + &more)
    }
}
