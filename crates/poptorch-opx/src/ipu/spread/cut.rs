//! Makes a graph of each part. What passes between them is a *link*: an output of one, and an input of later ones.

use std::collections::{HashMap, HashSet};

use poptorch_ir::{Builder, Graph, GraphError, NodeKind, Rewriter, TensorId};
use poptorch_options::TensorClass;

use super::slots::{NEAR_PHASES, Slots, is_copied, root};
use super::{Execution, Keeping, Link};

pub(super) fn cut(
    graph: &Graph,
    slots: &Slots,
    execution: &Execution,
    is_pipelined: bool,
    links: &mut HashMap<String, Link>,
) -> Result<Vec<Graph>, GraphError> {
    let mut bare = graph.clone();
    bare.retain_outputs(|_| false);
    bare.clear_loss();
    bare.clear_updates();
    let piece = |_| Piece { rewriter: Rewriter::new(&bare), has: HashSet::new(), outputs: Vec::new() };
    let pieces = slots.slots.iter().map(piece).collect();
    let writers = graph.updates().map(|(state, _)| state).zip(slots.of_updates.iter().copied()).collect();
    let mut cutter = Cutter {
        graph,
        slots,
        execution,
        is_pipelined,
        pieces,
        loaders: HashMap::new(),
        writers,
        names: HashMap::new(),
        links,
    };

    let mut work: Vec<_> = graph.nodes().filter_map(|(id, _)| Some((slots.of_nodes[id.index()]?, id))).collect();
    work.sort_unstable();
    let mut updates: Vec<_> = slots.of_updates.iter().copied().zip(graph.updates()).collect();
    updates.sort_by_key(|&(slot, _)| slot);
    let mut results = vec![Results::default(); slots.slots.len()];
    // Slot by slot, so that an input is loaded by the first that needs it.
    for (slot, results) in results.iter_mut().enumerate() {
        for &(_, id) in &work[work.partition_point(|it| it.0 < slot)..work.partition_point(|it| it.0 <= slot)] {
            graph.node(id).inputs().iter().try_for_each(|&input| cutter.bring(slot, input).map(drop))?;
            cutter.pieces[slot].rewriter.copy(id);
            cutter.pieces[slot].has.extend(graph.node(id).outputs());
        }
        let is_here =
            |&tensor: &TensorId| slots.of_nodes[graph.producer(root(graph, tensor)).index()].unwrap_or(0) == slot;
        for (name, tensor) in graph.outputs().filter(|(_, tensor)| is_here(tensor)) {
            let output = (name.into(), cutter.bring(slot, tensor)?);
            cutter.pieces[slot].outputs.push(output);
        }
        results.loss = graph.loss().filter(is_here).map(|loss| cutter.bring(slot, loss)).transpose()?;
        for &(_, (state, value)) in updates.iter().filter(|(own, _)| *own == slot) {
            results.updates.push((cutter.bring(slot, state)?, cutter.bring(slot, value)?));
        }
    }
    let finish = |(piece, results): (Piece, Results)| {
        let mut builder = Builder::from(piece.rewriter.finish()?);
        piece.outputs.iter().try_for_each(|(name, tensor)| builder.output(name, *tensor))?;
        results.loss.map_or(Ok(()), |loss| builder.set_loss(loss))?;
        results.updates.into_iter().try_for_each(|(state, value)| builder.update(state, value))?;
        Ok(builder.finish())
    };
    cutter.pieces.into_iter().zip(results).map(finish).collect()
}

struct Piece<'a> {
    rewriter: Rewriter<'a>,
    /// The old tensors that stand in it.
    has: HashSet<TensorId>,
    outputs: Vec<(String, TensorId)>,
}

#[derive(Clone, Default)]
struct Results {
    loss: Option<TensorId>,
    updates: Vec<(TensorId, TensorId)>,
}

struct Cutter<'a> {
    graph: &'a Graph,
    slots: &'a Slots,
    execution: &'a Execution,
    is_pipelined: bool,
    pieces: Vec<Piece<'a>>,
    /// The slot that streams each input from the host.
    loaders: HashMap<TensorId, usize>,
    /// The slot that writes each state, after which its old value comes by a link.
    writers: HashMap<TensorId, usize>,
    names: HashMap<(TensorId, Keeping), String>,
    links: &'a mut HashMap<String, Link>,
}

impl Cutter<'_> {
    /// What the old `tensor` is in the piece of `slot`.
    fn bring(&mut self, slot: usize, tensor: TensorId) -> Result<TensorId, GraphError> {
        let id = self.graph.producer(tensor);
        if !self.pieces[slot].has.contains(&tensor) {
            let node = self.graph.node(id);
            let maker = match node.kind() {
                NodeKind::Input(_) => *self.loaders.entry(tensor).or_insert(slot),
                NodeKind::State(_) => self.writers.get(&tensor).map_or(slot, |&written| written.min(slot)),
                _ if is_copied(node) => slot,
                _ => self.slots.of_nodes[id.index()].expect("all work has a slot"),
            };
            if maker == slot {
                node.inputs().iter().try_for_each(|&input| self.bring(slot, input).map(drop))?;
                self.pieces[slot].rewriter.copy(id);
            } else {
                self.link(tensor, maker, slot)?;
            }
            self.pieces[slot].has.insert(tensor);
        }
        Ok(self.pieces[slot].rewriter.get(tensor))
    }

    fn link(&mut self, tensor: TensorId, from: usize, to: usize) -> Result<(), GraphError> {
        let (graph, sender, receiver) = (self.graph, self.slots.slots[from], self.slots.slots[to]);
        let (id, ty) = (graph.producer(tensor), graph.ty(tensor).expect("a scheduled graph has all its types"));
        let waits_long = match sender.phase.zip(receiver.phase) {
            Some((early, late)) => late > early + NEAR_PHASES,
            None => receiver.is_backward && !sender.is_backward,
        };
        let keeping = Keeping::of(waits_long.then_some(TensorClass::Activation), ty, &self.execution.options);
        let name = self.names.entry((tensor, keeping)).or_insert_with(|| {
            // No name from a model has a NUL in it.
            let (name, sent) = (format!("\0{}", self.links.len()), self.pieces[from].rewriter.get(tensor));
            let shown = graph.name(tensor).map(Into::into).or_else(|| graph.node(id).provenance());
            let shown = shown.unwrap_or(graph.node(id).kind().name().into()).into_owned();
            self.links.insert(name.clone(), Link { name: shown, depth: 1, keeping });
            self.pieces[from].outputs.push((name.clone(), sent));
            name
        });
        if let Some(link) = self.links.get_mut(name).filter(|_| self.is_pipelined) {
            link.depth = link.depth.max(to - from + 1);
        }
        let rewriter = &mut self.pieces[to].rewriter;
        let received = rewriter.builder_for(id).input(name, ty.dtype, ty.shape.iter().copied())?;
        rewriter.bind(tensor, received);
        Ok(())
    }
}
