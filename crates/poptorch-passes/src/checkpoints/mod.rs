//! Recomputation on request: the forward pass keeps a few tensors, from which the backward pass makes the rest again.
//!
//! It copies primitives after they are fused, so the second run rounds exactly as the first did.

mod cuts;

use std::collections::HashSet;

use poptorch_ir::{Graph, GraphError, Node, NodeId, Rewriter, Role, TensorId};
use poptorch_options::Recomputation;
use poptorch_primitive::Primitive;

use self::cuts::Link;
use crate::dead::remove_dead;
use crate::query::{storage, ty};
use crate::schedule::schedule;
use crate::spread::work;

const NORMS: &[&str] = &["batch_norm", "batch_norm_training", "group_norm", "layer_norm", "rms_norm"];

/// The stretch between two stage boundaries or checkpoints that `node` is in. Nothing is fused across those.
pub(crate) fn section(node: &Node) -> Option<&str> {
    node.attribute("recomputation", "section")
}

/// Marks, in a forward pass of ops, the sections and whatever else `mode` will need to know of them.
pub(crate) fn mark(mut graph: Graph, mode: Recomputation, is_spread: bool) -> Graph {
    if mode == Recomputation::NormOnly {
        let norms: Vec<_> =
            work(&graph).filter(|(_, node)| NORMS.contains(&node.kind().name())).map(|it| it.0).collect();
        norms.into_iter().for_each(|norm| graph.mark_recomputed(norm));
    }
    let has_checkpoints = !matches!(mode, Recomputation::None | Recomputation::NormOnly);
    if !is_spread && !has_checkpoints {
        return graph;
    }
    let (mut passed, mut is_after_mark, mut marked) = (0, false, HashSet::new());
    let sections = work(&graph).map(|(id, node)| {
        // An op may have become several, and a view that bears a mark may be taken more than once.
        let is_mark = has_checkpoints && node.is_checkpoint() && marked.insert((node.kind().name(), node.inputs()));
        passed += usize::from(std::mem::replace(&mut is_after_mark, is_mark) && !is_mark);
        let placement = node.placement().filter(|_| is_spread || mode == Recomputation::Pipeline).unwrap_or_default();
        (id, format!("{} {} {passed}", placement.ipu, placement.stage.unwrap_or(0)))
    });
    for (id, section) in sections.collect::<Vec<_>>() {
        graph.annotate(id, "recomputation", "section", &section);
    }
    graph
}

/// Has the backward pass run again the fused primitives that `mode` and the marks choose.
pub(crate) fn run_again(graph: Graph, mode: Recomputation) -> Result<Graph, GraphError> {
    let is_automatic = !matches!(mode, Recomputation::None | Recomputation::NormOnly);
    if graph.loss().is_none() || (!is_automatic && !work(&graph).any(|(_, node)| node.is_recomputed())) {
        return Ok(graph);
    }
    // A twin is made where its first reader stands, so the updates must already stand where they will run.
    let graph = schedule(&graph)?;
    let loss = graph.loss().expect("scheduling keeps the loss");
    let is_trained = |state| graph.state(state).is_some_and(|state| state.role != Role::Buffer);
    let trained: HashSet<_> = graph.updates().filter(|&(state, _)| is_trained(state)).map(|(_, value)| value).collect();
    let is_early = graph.ancestors(graph.results().filter(|result| !trained.contains(result)));
    let (leads_to_loss, mut is_dropped) = (graph.ancestors([loss]), vec![false; graph.tensor_count()]);
    let forward = work(&graph).filter(|(id, node)| leads_to_loss[id.index()] && !is_view(node));
    let forward: Vec<_> = forward.map(|(id, _)| id).collect();

    let uses = Uses::of(&graph, &forward, &is_early);
    let stretches = stretches(&graph, &forward, &uses, mode);
    let last_section = section(graph.node(graph.producer(storage(&graph, loss))));
    let changing: HashSet<_> = graph.updates().map(|(state, _)| state).filter(|&state| !is_trained(state)).collect();
    for (at, node) in forward.iter().map(|&id| graph.node(id)).enumerate() {
        // The backward pass follows the last stretch at once, and one op alone has nothing between its ends.
        let is_last = stretches[at] == stretches[forward.len() - 1] && section(node) == last_section;
        let is_alone = [at.wrapping_sub(1), at + 1].iter().all(|&other| stretches.get(other) != Some(&stretches[at]));
        let is_chosen = node.is_recomputed() || (is_automatic && !is_last && !is_alone);
        // Every update waits for the last node that can fault, so a late one would keep all the gradients alive.
        let is_repeatable = node.primitive().is_some_and(|primitive| !primitive.can_fault())
            && node.inputs().iter().all(|&input| !changing.contains(&storage(&graph, input)));
        // So would a scatter whose indices are not the very ones that a gather has checked.
        let outputs = node.outputs().iter().filter(|&&output| !ty(&graph, output).dtype.is_integer());
        for output in outputs.map(|output| output.index()).filter(|_| is_chosen && is_repeatable) {
            let is_handed_on = uses.leaves_section[output] || stretches[uses.last[output].max(at)] != stretches[at];
            is_dropped[output] = !is_handed_on;
        }
    }
    graph.results().for_each(|result| is_dropped[storage(&graph, result).index()] = false);

    let mut twins =
        Twins { graph: &graph, rewriter: Rewriter::new(&graph), made: vec![None; is_dropped.len()], is_dropped };
    for (id, node) in graph.nodes() {
        // A view may stand long before its reader, which makes a twin of it when it needs one.
        if is_early[id.index()] || node.primitive().is_none() || is_view(node) {
            twins.rewriter.copy(id);
        } else {
            twins.make_inputs_of(node)?;
            let outputs = twins.apply(id)?;
            twins.rewriter.replace(id, &outputs);
        }
    }
    remove_dead(&twins.rewriter.finish()?)
}

fn is_view(node: &Node) -> bool {
    matches!(node.primitive(), Some(Primitive::View(_)))
}

/// Who reads each stored tensor.
struct Uses {
    /// The place of its last reader among the forward nodes.
    last: Vec<usize>,
    leaves_section: Vec<bool>,
    is_read_late: Vec<bool>,
}

impl Uses {
    fn of(graph: &Graph, forward: &[NodeId], is_early: &[bool]) -> Self {
        let none = vec![false; graph.tensor_count()];
        let mut uses = Self { last: vec![0; none.len()], leaves_section: none.clone(), is_read_late: none };
        for (at, node) in forward.iter().map(|&id| graph.node(id)).enumerate() {
            for tensor in node.inputs().iter().map(|&input| storage(graph, input)) {
                uses.last[tensor.index()] = at;
                uses.leaves_section[tensor.index()] |= section(graph.node(graph.producer(tensor))) != section(node);
            }
        }
        let late = graph.nodes().filter(|(id, _)| !is_early[id.index()]).flat_map(|(_, node)| node.inputs());
        late.for_each(|&input| uses.is_read_late[storage(graph, input).index()] = true);
        uses
    }
}

/// For each forward node, the number of automatic cuts before it.
fn stretches(graph: &Graph, forward: &[NodeId], uses: &Uses, mode: Recomputation) -> Vec<usize> {
    let (mut links, mut ending, mut alive) = (Vec::new(), vec![0; forward.len()], 0_u128);
    for (at, &id) in forward.iter().enumerate() {
        let mut kept = 0;
        for &output in graph.node(id).outputs() {
            let bytes = ty(graph, output).bytes().unwrap_or(usize::MAX) as u128;
            kept += if uses.is_read_late[output.index()] { bytes } else { 0 };
            (alive, ending[uses.last[output.index()].max(at)]) =
                (alive + bytes, ending[uses.last[output.index()].max(at)] + bytes);
        }
        alive -= ending[at];
        links.push(Link { kept, alive });
    }
    let has_checkpoints = work(graph).filter_map(|(_, node)| section(node)).any(|section| !section.ends_with(" 0"));
    let cuts = match mode {
        Recomputation::Standard => cuts::in_shrinking_runs(&links),
        Recomputation::RecomputeAll if !has_checkpoints => cuts::for_least_memory(&links),
        _ => Vec::new(),
    };
    (0..forward.len()).map(|at| cuts.partition_point(|&cut| cut < at)).collect()
}

/// The second copies of tensors, each made where the backward pass first needs it.
struct Twins<'a> {
    graph: &'a Graph,
    rewriter: Rewriter<'a>,
    is_dropped: Vec<bool>,
    made: Vec<Option<TensorId>>,
}

impl Twins<'_> {
    fn make_inputs_of(&mut self, node: &Node) -> Result<(), GraphError> {
        let (graph, mut wanted, mut missing) = (self.graph, node.inputs().to_vec(), std::collections::BTreeSet::new());
        while let Some(tensor) = wanted.pop() {
            let is_missing = self.is_dropped[storage(graph, tensor).index()] && self.made[tensor.index()].is_none();
            if is_missing && missing.insert(graph.producer(tensor)) {
                wanted.extend(graph.node(graph.producer(tensor)).inputs());
            }
        }
        for id in missing {
            for (old, new) in graph.node(id).outputs().iter().zip(self.apply(id)?) {
                self.made[old.index()] = Some(new).filter(|_| self.is_dropped[storage(graph, *old).index()]);
            }
        }
        Ok(())
    }

    /// Adds the primitive of the old `node` on the twins of its inputs, where they have any.
    fn apply(&mut self, id: NodeId) -> Result<Vec<TensorId>, GraphError> {
        let node = self.graph.node(id);
        let late = |&input: &TensorId| self.made[input.index()].unwrap_or_else(|| self.rewriter.get(input));
        let inputs: Vec<_> = node.inputs().iter().map(late).collect();
        let primitive = node.primitive().expect("only primitives are run again");
        self.rewriter.builder_for(id).primitive(primitive.clone(), &inputs)
    }
}
