//! One replica's view of a step: it adds its gradients to those of the others, and may keep only shards of the state.
//!
//! With sharded optimizer state, gradients are reduce-scattered, each replica updates its shard, and the new weights
//! are all-gathered. A sharded accumulator holds what all the replicas have accumulated, not one replica's part.

use std::collections::{BTreeMap, HashMap, HashSet};

use poptorch_ir::{Builder, Graph, GraphError, Node, NodeId, NodeKind, Rewriter, State, TensorId};
use poptorch_options::TensorClass;
use poptorch_primitive::{Call, Map, Primitive, Reduce, Reduction, Term, View};
use poptorch_program::ipu::Collective;
use poptorch_program::ipu::CollectiveKind::{self, AllGather, AllReduce, OwnShard, ReduceScatter};
use poptorch_tensor::{DType, Shape, TensorType};

use super::locations::is_sharded;
use super::{Execution, class_of};

/// What the callee of a collective starts with. The number of replicas follows.
const CALLEE: &str = "replicas ";

/// The collective that `primitive` stands for, if it does.
pub(in crate::ipu) fn collective_of(primitive: &Primitive) -> Option<Collective> {
    let Primitive::Call(call) = primitive else { return None };
    let replicas = call.callee.strip_prefix(CALLEE)?.parse().ok()?;
    let kind = [AllReduce, ReduceScatter, AllGather, OwnShard].into_iter().find(|kind| kind.name() == call.name)?;
    Some(Collective::new(kind, replicas))
}

/// The update of one replica among several; `None` if there is only one. `ipus` says where each state is.
pub(super) fn replicate_update(
    graph: &Graph,
    execution: &Execution,
    ipus: &HashMap<String, usize>,
) -> Result<Option<Graph>, GraphError> {
    (execution.options.replication_factor() > 1).then(|| rewrite(graph, execution, Some(ipus))).transpose()
}

/// Some of a micro-batch, which gathers sharded state before it reads it; `None` if it has no such state.
pub(super) fn gather_shards(graph: &Graph, execution: &Execution) -> Result<Option<Graph>, GraphError> {
    let has_shards = graph.states().any(|(_, state)| is_sharded(state, &execution.options));
    has_shards.then(|| rewrite(graph, execution, None)).transpose()
}

/// `ipus` is present for an update.
fn rewrite(graph: &Graph, execution: &Execution, ipus: Option<&HashMap<String, usize>>) -> Result<Graph, GraphError> {
    let mut bare = graph.clone();
    bare.retain_outputs(|_| false);
    bare.clear_loss();
    bare.clear_updates();
    let (wholes, shards, states, partial, updates) = Default::default();
    let (rewriter, is_update) = (Rewriter::new(&bare), ipus.is_some());
    let mut replica = Replica { graph, execution, is_update, rewriter, wholes, shards, states, partial, updates };
    graph.states().try_for_each(|(tensor, state)| replica.declare(tensor, state))?;
    if let Some(ipus) =
        ipus.filter(|_| execution.options.grouped_collectives() || execution.options.merged_collectives())
    {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (tensor, state) in graph.states() {
            let Some(&kind) = replica.partial.get(&tensor) else { continue };
            let alone = (!execution.options.merged_collectives()).then_some(tensor);
            groups.entry((ipus.get(&state.name), alone, kind.name())).or_default().push(tensor);
        }
        groups.values().try_for_each(|group| replica.reduce(group))?;
    }
    // An accumulator that is reduced is zeroed there and then.
    let is_reduced = |state: TensorId| is_update && graph.state(state).is_some_and(|it| is_partial(it, execution));
    let (zeroed, written): (Vec<_>, Vec<_>) = graph.updates().partition(|&(state, _)| is_reduced(state));
    let zeros: HashSet<_> =
        zeroed.iter().map(|it| it.1).filter(|zero| written.iter().all(|it| it.1 != *zero)).collect();
    let is_needed = graph.ancestors(graph.results().filter(|result| !zeros.contains(result)));
    let mut by_maker: HashMap<_, Vec<_>> = HashMap::new();
    written.into_iter().for_each(|update| by_maker.entry(graph.producer(update.1)).or_default().push(update));
    for (id, node) in graph.nodes().filter(|(id, _)| is_needed[id.index()]) {
        replica.carry(id, node)?;
        by_maker.remove(&id).into_iter().flatten().try_for_each(|(state, value)| replica.write(state, value))?;
    }

    let outputs = graph.outputs().map(|(name, tensor)| Ok((name, replica.whole(tensor)?)));
    let outputs = outputs.collect::<Result<Vec<_>, GraphError>>()?;
    let loss = graph.loss().map(|loss| replica.whole(loss)).transpose()?;
    let mut builder = Builder::from(replica.rewriter.finish()?);
    outputs.into_iter().try_for_each(|(name, tensor)| builder.output(name, tensor))?;
    loss.map_or(Ok(()), |loss| builder.set_loss(loss))?;
    replica.updates.into_iter().try_for_each(|(state, value)| builder.update(state, value))?;
    Ok(builder.finish())
}

/// Whether `state` holds only this replica's gradients.
fn is_partial(state: &State, execution: &Execution) -> bool {
    class_of(state) == Some(TensorClass::Accumulator) && !is_sharded(state, &execution.options)
}

/// Each old tensor becomes a whole one, a shard, or both. Each form is made from the other when it is first needed.
struct Replica<'a> {
    graph: &'a Graph,
    execution: &'a Execution,
    is_update: bool,
    rewriter: Rewriter<'a>,
    wholes: HashMap<TensorId, TensorId>,
    /// With whether the tensor was made as a shard, so that work on it had best be too.
    shards: HashMap<TensorId, (TensorId, bool)>,
    states: HashMap<TensorId, TensorId>,
    /// The accumulators that have yet to be reduced, and how.
    partial: HashMap<TensorId, CollectiveKind>,
    updates: Vec<(TensorId, TensorId)>,
}

impl<'a> Replica<'a> {
    fn declare(&mut self, tensor: TensorId, state: &State) -> Result<(), GraphError> {
        let (options, sharded) = (&self.execution.options, self.shard_type(tensor));
        let builder = self.rewriter.builder_for(self.graph.producer(tensor));
        let ty = if is_sharded(state, options) { sharded } else { state.ty.clone() };
        let new = builder.state(State::zeros(&state.name, state.role, ty))?;
        self.states.insert(tensor, new);
        if is_sharded(state, options) {
            self.shards.insert(tensor, (new, true));
        } else if self.is_update && is_partial(state, self.execution) {
            let weight = state.accumulated_weight().expect("only accumulators are partial");
            let is_akin =
                |other: &State| other.name == weight || other.name.split_once("___").is_some_and(|it| it.1 == weight);
            let has_shards = self.graph.states().any(|(_, other)| is_akin(other) && is_sharded(other, options));
            self.partial.insert(tensor, if has_shards { ReduceScatter } else { AllReduce });
        } else {
            self.wholes.insert(tensor, new);
        }
        Ok(())
    }

    /// Reduces some accumulators of one kind in one collective, and zeroes them.
    fn reduce(&mut self, accumulators: &[TensorId]) -> Result<(), GraphError> {
        let (kind, mut given) = (self.partial[&accumulators[0]], Vec::new());
        for &old in accumulators {
            given.push(self.divided_if(self.execution.accumulates_means, old, self.states[&old])?);
        }
        for (&old, total) in accumulators.iter().zip(self.collective(kind, accumulators, &given)?) {
            self.partial.remove(&old);
            match kind {
                AllReduce => _ = self.wholes.insert(old, total),
                _ => _ = self.shards.insert(old, (total, true)),
            }
            let (state, zero) = (self.states[&old], Term::constant(self.ty(old).dtype, 0.0));
            let zeros = self.builder(old).map(&[state], &[zero])?[0];
            self.updates.push((state, zeros));
        }
        Ok(())
    }

    fn carry(&mut self, id: NodeId, node: &Node) -> Result<(), GraphError> {
        let Some(primitive) = node.primitive() else {
            if !matches!(node.kind(), NodeKind::State(_)) {
                self.rewriter.copy(id);
                self.wholes.insert(node.outputs()[0], self.rewriter.get(node.outputs()[0]));
            }
            return Ok(());
        };
        for input in node.inputs() {
            if self.partial.contains_key(input) {
                self.reduce(&[*input])?;
            }
        }
        let first = node.outputs()[0];
        let has_shard =
            self.is_update && node.inputs().iter().any(|input| self.shards.get(input).is_some_and(|it| it.1));
        match primitive {
            Primitive::View(View::Reshape(_)) if has_shard => {
                _ = self.shards.insert(first, self.shards[&node.inputs()[0]])
            }
            Primitive::Map(map) if has_shard => {
                let outputs = self.on_shards(id, Map::new(self.shard_type(first).shape, map.expr.clone()).into())?;
                self.shards.extend(node.outputs().iter().zip(outputs).map(|(&old, new)| (old, (new, true))));
            }
            // Padding adds nothing to the norms and counts that optimizers take.
            Primitive::Reduce(it)
                if has_shard && it.reduction == Reduction::Sum && self.ty(first).shape.elements() == 1 =>
            {
                let part = self.on_shards(id, Reduce::new(Reduction::Sum, &[0], it.expr.clone()).into())?;
                let total = self.collective(AllReduce, &[first], &part)?;
                self.wholes.insert(first, total[0]);
            }
            _ => {
                let inputs = node.inputs().iter().map(|&input| self.whole(input)).collect::<Result<Vec<_>, _>>()?;
                let outputs = self.rewriter.builder_for(id).primitive(primitive.clone(), &inputs)?;
                self.rewriter.replace(id, &outputs);
                self.wholes.extend(node.outputs().iter().copied().zip(outputs));
            }
        }
        Ok(())
    }

    fn on_shards(&mut self, id: NodeId, primitive: Primitive) -> Result<Vec<TensorId>, GraphError> {
        let inputs =
            self.graph.node(id).inputs().iter().map(|&input| self.shard(input)).collect::<Result<Vec<_>, _>>()?;
        self.rewriter.builder_for(id).primitive(primitive, &inputs)
    }

    fn write(&mut self, state: TensorId, value: TensorId) -> Result<(), GraphError> {
        let new = match self.graph.state(state).is_some_and(|state| is_sharded(state, &self.execution.options)) {
            false => self.whole(value)?,
            true if self.is_update => self.shard(value)?,
            true => {
                let own = self.whole(value)?;
                let own = self.divided_if(self.execution.accumulates_means, state, own)?;
                self.collective(ReduceScatter, &[value], &[own])?[0]
            }
        };
        self.updates.push((self.states[&state], new));
        Ok(())
    }

    fn whole(&mut self, old: TensorId) -> Result<TensorId, GraphError> {
        if let Some(&whole) = self.wholes.get(&old) {
            return Ok(whole);
        }
        let whole = self.collective(AllGather, &[old], &[self.shards[&old].0])?[0];
        // Every replica adds its gradient to this, and the results are summed, so each takes its share of the old sum.
        let is_sum = self.graph.state(old).and_then(class_of) == Some(TensorClass::Accumulator);
        let whole = self.divided_if(is_sum && !self.is_update && !self.execution.accumulates_means, old, whole)?;
        Ok(*self.wholes.entry(old).or_insert(whole))
    }

    fn shard(&mut self, old: TensorId) -> Result<TensorId, GraphError> {
        if let Some(&(shard, _)) = self.shards.get(&old) {
            return Ok(shard);
        }
        // A broadcast scalar stays one, which also keeps zeros out of a divisor's padding.
        let viewed = |&tensor: &TensorId| {
            let node = self.graph.node(self.graph.producer(tensor));
            matches!(node.primitive(), Some(Primitive::View(_))).then(|| node.inputs()[0])
        };
        let single = std::iter::successors(Some(old), viewed).find(|&tensor| self.ty(tensor).shape.elements() == 1);
        let shard = if let Some(source) = single {
            let (single, shape) = (self.whole(source)?, self.shard_type(old).shape);
            let scalar = self.builder(old).primitive(View::Reshape(Shape::default()).into(), &[single])?;
            self.builder(old).primitive(View::Broadcast(shape).into(), &scalar)?[0]
        } else {
            self.collective(OwnShard, &[old], &[self.wholes[&old]])?[0]
        };
        self.shards.insert(old, (shard, false));
        Ok(shard)
    }

    /// A collective of the `given` tensors, whose results stand for the `old` ones.
    fn collective(
        &mut self,
        kind: CollectiveKind,
        old: &[TensorId],
        given: &[TensorId],
    ) -> Result<Vec<TensorId>, GraphError> {
        let ty = |&old: &TensorId| {
            if matches!(kind, AllReduce | AllGather) { self.ty(old).clone() } else { self.shard_type(old) }
        };
        let callee = format!("{CALLEE}{}", self.execution.options.replication_factor());
        let call = Call::new(kind.name(), callee, &old.iter().map(ty).collect::<Vec<_>>());
        self.builder(old[0]).primitive(call.into(), given)
    }

    /// `new`, which stands for `old`, over the number of replicas if that is `wanted`.
    fn divided_if(&mut self, wanted: bool, old: TensorId, new: TensorId) -> Result<TensorId, GraphError> {
        let (dtype, replicas) = (self.ty(old).dtype, self.execution.options.replication_factor() as f64);
        let share = (Term::arg(0).cast(if dtype == DType::F64 { dtype } else { DType::F32 }) / replicas).cast(dtype);
        Ok(if wanted { self.builder(old).map(&[new], &[share])?[0] } else { new })
    }

    /// The builder for what is derived from `old`. A state has no label, so its name serves.
    fn builder(&mut self, old: TensorId) -> &mut Builder {
        let builder = self.rewriter.builder_for(self.graph.producer(old));
        self.graph.state(old).into_iter().for_each(|state| builder.set_label(Some(&state.name)));
        builder
    }

    fn ty(&self, old: TensorId) -> &'a TensorType {
        self.graph.ty(old).expect("a scheduled graph has all its types")
    }

    fn shard_type(&self, old: TensorId) -> TensorType {
        let (ty, replicas) = (self.ty(old), self.execution.options.replication_factor());
        TensorType::new(ty.dtype, [Collective::new(OwnShard, replicas).shard_elements(ty.shape.elements())])
    }
}
