//! Graphs and lists as parts of a composite op. Both are gone once the graph is specialised.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use poptorch_tensor::{DType, Tensor, TensorType};

use crate::compose::Composed;
use crate::{BatchNorm, Builder, Composer, Graph, GraphError, NodeKind, OpError, Role, TensorId};

/// Beyond any trip of a loop, whose number is mixed into the seed in the same way.
const FIRST_SALT: i64 = 1 << 48;

/// What a builder remembers of the graphs and lists that it has been given.
#[derive(Debug, Default)]
pub(crate) struct Inlining {
    /// The items of each list. An absent value has none at all.
    lists: HashMap<TensorId, Option<Arc<[TensorId]>>>,
    /// How many copies of graphs draw random numbers, each of which must draw its own.
    pub(crate) draws: i64,
    /// The latest running statistics of the batch norms in those graphs.
    pub(crate) statistics: BTreeMap<TensorId, TensorId>,
}

impl Composer<'_> {
    /// Adds a copy of `body` whose inputs are `operands`, whatever types it declares for them, and gives its outputs.
    ///
    /// In a training step its dropouts drop, and its batch norms use and record their batches' statistics. It may have
    /// no state but the [random one](Builder::random_state), which must then be an operand of the op that inlines it.
    pub fn inline(&mut self, body: &Graph, operands: &[TensorId]) -> Result<Vec<TensorId>, GraphError> {
        if body.inputs().count() != operands.len() {
            return Err(self.refuse(format!(
                "its body takes {} values, not {}",
                body.inputs().count(),
                operands.len()
            )));
        }
        self.check_own(operands)?;
        Builder::inline(self, body, operands)
    }

    /// A value that stands for `items`. Only composite ops can take it, and it cannot leave the graph.
    pub fn list(&mut self, items: &[TensorId]) -> Result<TensorId, GraphError> {
        self.check_own(items)?;
        self.hold(items.iter().copied());
        self.handle(Some(items.into()))
    }

    /// The items of `x`, if it is a [`list`](Self::list).
    pub fn items(&self, x: TensorId) -> Option<Vec<TensorId>> {
        Some(self.inlining.lists.get(&x)?.as_ref()?.to_vec())
    }

    /// A value that stands for the lack of one. It is passed around as a [`list`](Self::list) is.
    pub fn absent(&mut self) -> Result<TensorId, GraphError> {
        self.handle(None)
    }

    /// Whether `x` is [`absent`](Self::absent).
    pub fn is_absent(&self, x: TensorId) -> bool {
        self.inlining.lists.get(&x).is_some_and(Option::is_none)
    }

    fn handle(&mut self, items: Option<Arc<[TensorId]>>) -> Result<TensorId, GraphError> {
        if self.body_start.is_some() {
            return Err(self.refuse("a list cannot be made in the body of `repeat` or `if_else`; use a tensor"));
        }
        let ty = TensorType::new(DType::Bool, [0]);
        let handle = self.graph.push(NodeKind::Constant(Tensor::zeros(ty.clone())?), &[], [Some(ty)], None)[0];
        self.inlining.lists.insert(handle, items);
        Ok(handle)
    }
}

impl Builder {
    /// Whether `x` is a list or is absent.
    pub(crate) fn is_handle(&self, x: TensorId) -> bool {
        self.inlining.lists.contains_key(&x)
    }

    /// The last item of `x` if it is a list, and else `x` itself.
    pub(crate) fn last_item(&self, x: TensorId) -> TensorId {
        self.inlining.lists.get(&x).and_then(|items| items.as_ref()?.last().copied()).unwrap_or(x)
    }

    /// As [`Composer::inline`], for one operand for each input.
    pub(crate) fn inline(&mut self, body: &Graph, operands: &[TensorId]) -> Composed {
        let (origin, reads) = (self.origin.clone(), body.read_counts());
        let (mut operands, mut copies) = (operands.iter().copied(), Vec::<TensorId>::new());
        for (_, node) in body.nodes() {
            let inputs: Vec<_> = node.inputs().iter().map(|input| copies[input.index()]).collect();
            self.origin = node.origin.clone().or_else(|| origin.clone());
            self.begin_op();
            let outputs = match node.kind() {
                NodeKind::Input(_) => operands.next().into_iter().collect(),
                NodeKind::Constant(value) => vec![self.constant(value.clone())],
                NodeKind::State(state) if state.role == Role::Random => vec![self.own_random_state()?],
                NodeKind::State(state) => {
                    let problem =
                        format!("it declares `{}`; declare it outside, and give it as an operand", state.name);
                    return Err(self.blame("a body", &[], OpError::Refused { problem }));
                }
                NodeKind::Primitive(primitive) => self.primitive(primitive.clone(), &inputs)?,
                NodeKind::Op(op) => match (op.as_batch_norm(), inputs[..].try_into()) {
                    (Some(norm), Ok(inputs)) if self.graph.is_for_training => vec![self.norm_batch(norm, inputs)?],
                    _ => self.apply_many(op.clone(), &inputs)?.to_vec(),
                },
            };
            for (old, new) in node.outputs().iter().zip(outputs) {
                if let Some(name) = body.name(*old).filter(|_| !node.inputs().is_empty()) {
                    self.suggest_name(new, name);
                }
                self.hold(std::iter::repeat_n(new, reads[old.index()]));
                copies.push(new);
            }
            self.release(inputs);
        }
        self.origin = origin;
        self.release(body.results().map(|result| copies[result.index()]));
        Ok(body.outputs().map(|(_, output)| copies[output.index()]).collect())
    }

    fn own_random_state(&mut self) -> Result<TensorId, GraphError> {
        let state = self.random_state()?;
        self.inlining.draws += 1;
        let salt = self.constant(Tensor::scalar(DType::I64, FIRST_SALT + self.inlining.draws));
        crate::calls::mix(self, state, salt)
    }

    fn norm_batch(&mut self, norm: &BatchNorm, inputs: [TensorId; 5]) -> Result<TensorId, GraphError> {
        let [x, scale, bias, mean, variance] = inputs;
        let latest = |buffer| self.inlining.statistics.get(&buffer).copied().unwrap_or(buffer);
        let parameters = [scale, bias, latest(mean), latest(variance)];
        let [y, new_mean, new_variance] = self.batch_norm_training(x, parameters, norm.clone())?;
        for (old, new) in [(mean, new_mean), (variance, new_variance)] {
            if self.graph.state(old).is_some_and(|state| state.role == Role::Buffer) {
                self.inlining.statistics.insert(old, new);
            }
        }
        Ok(y)
    }
}
