use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use poptorch_primitive::{Primitive, Term};
use poptorch_tensor::{DType, Tensor};

use crate::emit::Emitter;
use crate::node::Tensors;
use crate::ops::Kind;
use crate::origin::Origin;
use crate::{Dim, Graph, GraphError, Input, NodeKind, Op, OpError, Role, State, TensorId};

/// Makes a [`Graph`], one op at a time. An op is checked as it is added if its operands' shapes are known, and
/// otherwise when the graph is specialised.
#[derive(Debug)]
pub struct Builder {
    pub(crate) graph: Graph,
    /// What the next node is given. Its label is made of `scopes` and `layer`.
    pub(crate) origin: Option<Arc<Origin>>,
    pub(crate) scopes: Vec<String>,
    pub(crate) layer: Option<String>,
    /// Absent where equal constants have to stay apart.
    pub(crate) constants: Option<HashMap<Tensor, TensorId>>,
    /// Whether ops fold, and composite ones turn into their parts, as they are added.
    pub(crate) is_specialising: bool,
    /// Whether it makes the body of a loop that is compiled once, where no value can be pinned.
    pub(crate) is_rolling: bool,
    /// The first tensor of the outermost body that is being built, if one is.
    pub(crate) body_start: Option<usize>,
    /// Present if the values of tensors can be asked for.
    pub(crate) pins: Option<Box<crate::segments::Pins>>,
    pub(crate) inlining: crate::inline::Inlining,
    pub(crate) seed: u64,
    pub(crate) source_names: HashSet<String>,
}

/// A list of integers that shapes an op: given outright, or computed by the graph.
#[derive(Clone, Debug)]
pub struct Ints(Result<TensorId, Vec<i64>>);

impl From<TensorId> for Ints {
    fn from(tensor: TensorId) -> Self {
        Self(Ok(tensor))
    }
}

impl From<&[i64]> for Ints {
    fn from(values: &[i64]) -> Self {
        Self(Err(values.to_vec()))
    }
}

impl<const N: usize> From<[i64; N]> for Ints {
    fn from(values: [i64; N]) -> Self {
        values[..].into()
    }
}

/// Goes on building a finished graph, to add a loss to an imported model, say. Its tensor ids stay valid.
impl From<Graph> for Builder {
    fn from(graph: Graph) -> Self {
        let names = graph.inputs().map(|(_, input)| &input.name).chain(graph.states().map(|(_, state)| &state.name));
        let tensors = graph.nodes().rev().map(|(_, node)| node.outputs[0]);
        let constants = tensors.filter_map(|tensor| Some((graph.constant(tensor)?.clone(), tensor))).collect();
        Self { source_names: names.cloned().collect(), constants: Some(constants), graph, ..Self::default() }
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self { constants: Some(HashMap::new()), ..Self::verbatim() }
    }
}

impl Builder {
    /// A builder whose layers draw their first weights from seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder whose layers draw their first weights from `seed`.
    pub fn with_seed(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// A builder that adds exactly the nodes that it is asked for, as reading or rewriting a graph must.
    pub(crate) fn verbatim() -> Self {
        let (graph, scopes, source_names) = Default::default();
        Self {
            graph,
            origin: None,
            scopes,
            layer: None,
            constants: None,
            is_specialising: false,
            is_rolling: false,
            body_start: None,
            pins: None,
            inlining: Default::default(),
            seed: 0,
            source_names,
        }
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The finished graph.
    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Declares a tensor that the caller gives at each step.
    pub fn input<D: Into<Dim>>(
        &mut self,
        name: &str,
        dtype: DType,
        dims: impl IntoIterator<Item = D>,
    ) -> Result<TensorId, GraphError> {
        let input = Input { name: name.into(), dtype, dims: dims.into_iter().map(Into::into).collect() };
        let ty = input.fixed_type();
        ty.as_ref().map(|ty| ty.bytes()).transpose()?;
        self.claim(name)?;
        Ok(self.graph.push(NodeKind::Input(input), &[], [ty], None)[0])
    }

    /// Declares a tensor that the optimizer trains.
    pub fn weight(&mut self, name: &str, value: Tensor) -> Result<TensorId, GraphError> {
        self.state(State::new(name, Role::Weight, value))
    }

    /// Declares a tensor that lasts from step to step but is not trained.
    pub fn buffer(&mut self, name: &str, value: Tensor) -> Result<TensorId, GraphError> {
        self.state(State::new(name, Role::Buffer, value))
    }

    /// Declares state of any role.
    pub fn state(&mut self, state: State) -> Result<TensorId, GraphError> {
        state.ty.bytes()?;
        if let Some(value) = state.initial.as_ref().filter(|value| *value.ty() != state.ty) {
            return Err(GraphError::Update {
                state: format!("`{}` {}", state.name, state.ty),
                value: value.ty().to_string(),
            });
        }
        self.claim(&state.name)?;
        let ty = Some(state.ty.clone());
        Ok(self.graph.push(NodeKind::State(state), &[], [ty], None)[0])
    }

    /// A tensor that never changes. Values of one type, shape and bytes are added only once, so `0.0` is not `-0.0`.
    pub fn constant(&mut self, value: Tensor) -> TensorId {
        let mut emitter = Emitter::new(&mut self.graph, None);
        match &mut self.constants {
            Some(constants) => *constants.entry(value).or_insert_with_key(|value| emitter.constant(value.clone())),
            None => emitter.constant(value),
        }
    }

    /// Returns `tensor` to the caller under `name`.
    pub fn output(&mut self, name: &str, tensor: TensorId) -> Result<(), GraphError> {
        self.check_own(&[tensor])?;
        if self.graph.outputs().any(|(known, _)| known == name) {
            return Err(GraphError::DuplicateName { name: name.into() });
        }
        self.graph.outputs.push((name.into(), tensor));
        Ok(())
    }

    /// Makes `tensor`, a single float, what training minimises.
    pub fn set_loss(&mut self, tensor: TensorId) -> Result<(), GraphError> {
        self.check_own(&[tensor])?;
        self.graph.check_loss(tensor)?;
        self.graph.loss = Some(tensor);
        Ok(())
    }

    /// Gives `state` the new `value` at the end of each training step. Within a step it keeps its old one.
    pub fn update(&mut self, state: TensorId, value: TensorId) -> Result<(), GraphError> {
        self.check_own(&[state, value])?;
        self.graph.check_update(state, value, self.graph.tensors[state.index()].is_updated)?;
        self.graph.tensors[state.index()].is_updated = true;
        self.graph.updates.push((state, value));
        Ok(())
    }

    /// Names a tensor in messages and in the text form. One that has a name keeps it.
    pub fn suggest_name(&mut self, tensor: TensorId, name: &str) {
        if let Some(info) = self.graph.tensors.get_mut(tensor.index()) {
            info.name.get_or_insert_with(|| name.into());
        }
    }

    /// Adds a primitive, whose operands' shapes must be known. Primitives have no gradient.
    pub fn primitive(&mut self, primitive: Primitive, inputs: &[TensorId]) -> Result<Vec<TensorId>, GraphError> {
        self.emit(primitive.name(), inputs, |cx| Ok(cx.primitive(primitive, inputs)?.to_vec()))
    }

    /// Adds one elementwise primitive that computes `outputs`, in which argument `i` is `inputs[i]`, broadcast.
    pub fn map(&mut self, inputs: &[TensorId], outputs: &[Term]) -> Result<Vec<TensorId>, GraphError> {
        self.emit("map", inputs, |cx| Ok(cx.map_terms(inputs, outputs)?.to_vec()))
    }

    /// Runs `emit`, and blames what goes wrong on the op `name` of `inputs`.
    pub(crate) fn emit<T>(
        &mut self,
        name: &str,
        inputs: &[TensorId],
        emit: impl FnOnce(&mut Emitter) -> Result<T, OpError>,
    ) -> Result<T, GraphError> {
        self.check_own(inputs)?;
        let result = match inputs.iter().all(|&input| self.graph.ty(input).is_some()) {
            true => emit(&mut Emitter::new(&mut self.graph, self.origin.clone())),
            false => Err(OpError::OpenShape),
        };
        result.map_err(|problem| self.blame(name, inputs, problem))
    }

    /// `problem`, as met by the op `name` on `inputs` in the present layer.
    pub(crate) fn blame(&self, name: &str, inputs: &[TensorId], problem: OpError) -> GraphError {
        self.graph.blame(name, self.origin.as_deref(), inputs, problem)
    }

    /// Adds an op with one output.
    pub(crate) fn apply(&mut self, op: impl Into<Kind>, inputs: &[TensorId]) -> Result<TensorId, GraphError> {
        Ok(self.apply_many(Op(op.into()), inputs)?[0])
    }

    pub(crate) fn apply_many(&mut self, op: Op, inputs: &[TensorId]) -> Result<Tensors, GraphError> {
        self.check_own(inputs)?;
        let types = match (op.rules().as_composite(), self.is_specialising) {
            (Some(parts), true) => return self.compose(op.title(), parts, inputs),
            (Some(parts), false) => Ok(self.infer_composite(op.title(), parts, inputs)),
            (None, true) => {
                if let Some(floats) = self.cast_of_codes(&op, inputs)? {
                    return Ok(Tensors::from_slice(&[floats]));
                }
                return self.apply_pinning(&op, inputs).map_err(|problem| self.blame(op.title(), inputs, problem));
            }
            (None, false) => op.infer(&self.graph, inputs),
        };
        let types = types.map_err(|problem| self.blame(op.title(), inputs, problem))?;
        Ok(self.graph.push(NodeKind::Op(op), inputs, types, self.origin.clone()))
    }

    pub(crate) fn ints(&mut self, ints: impl Into<Ints>) -> Result<TensorId, GraphError> {
        ints.into().0.or_else(|values| Ok(self.constant(Tensor::new([values.len()], &values)?)))
    }

    fn claim(&mut self, name: &str) -> Result<(), GraphError> {
        self.source_names
            .insert(name.into())
            .then_some(())
            .ok_or_else(|| GraphError::DuplicateName { name: name.into() })
    }

    pub(crate) fn check_own(&self, tensors: &[TensorId]) -> Result<(), GraphError> {
        let count = self.graph.tensor_count();
        tensors.iter().all(|tensor| tensor.index() < count).then_some(()).ok_or(GraphError::ForeignTensor)
    }
}
