//! Writes the graph that a plan describes.
//!
//! Cut nodes gather in a *run*, until one needs the whole of something that the run makes. The run is then written once
//! for each piece. Whole nodes go before it, or after it if they depend on it.

use std::collections::HashMap;

use poptorch_ir::{Builder, Graph, GraphError, NodeId, Rewriter, TensorId};
use poptorch_primitive::{Assemble, Contraction, Primitive, Reduction, Runs, Span, Term, View};
use poptorch_tensor::{DType, Shape, Tensor};

use super::plan::Plan;
use super::ways::{Cut, Outcome, Way};
use crate::dead::remove_dead;
use crate::query::{ty, view_of};
use crate::views::add_view;

pub(super) fn cut(plan: &Plan) -> Result<Graph, GraphError> {
    let graph = plan.graph;
    let mut writer = Writer {
        plan,
        rewriter: Rewriter::new(graph),
        run: Vec::new(),
        after: Vec::new(),
        is_pending: vec![false; graph.nodes().len()],
        made: vec![Vec::new(); graph.tensor_count()],
        is_whole: vec![false; graph.tensor_count()],
        slices: HashMap::new(),
    };
    graph.nodes().try_for_each(|(id, _)| writer.add(id))?;
    writer.flush()?;
    graph.results().try_for_each(|result| writer.whole(result).map(drop))?;
    remove_dead(&writer.rewriter.finish()?)
}

struct Writer<'a> {
    plan: &'a Plan<'a>,
    rewriter: Rewriter<'a>,
    run: Vec<(NodeId, &'a Way)>,
    /// The whole nodes that wait for the run.
    after: Vec<NodeId>,
    /// For each node, whether it is in either list.
    is_pending: Vec<bool>,
    /// For each old tensor, its pieces so far; or if they are summed, the sum so far.
    made: Vec<Vec<TensorId>>,
    /// For each old tensor, whether the rewriter has it.
    is_whole: Vec<bool>,
    slices: HashMap<(TensorId, Cut, usize), TensorId>,
}

impl<'a> Writer<'a> {
    fn add(&mut self, id: NodeId) -> Result<(), GraphError> {
        let (plan, node) = (self.plan, self.plan.graph.node(id));
        let waits = node.inputs().iter().enumerate().any(|(number, &input)| {
            self.is_pending[plan.graph.producer(input).index()] && !plan.is_handed_on(id, number)
        });
        match &plan.ways[id.index()] {
            Some(way) => {
                if waits || self.run.first().is_some_and(|(_, first)| first.pieces != way.pieces) {
                    self.flush()?;
                }
                self.run.push((id, way));
            }
            // Calls keep their order, as the host may see it.
            None if waits || (matches!(node.primitive(), Some(Primitive::Call(_))) && !self.after.is_empty()) => {
                self.after.push(id);
            }
            None => return self.copy(id),
        }
        self.is_pending[id.index()] = true;
        Ok(())
    }

    fn flush(&mut self) -> Result<(), GraphError> {
        let (run, after) = (std::mem::take(&mut self.run), std::mem::take(&mut self.after));
        for number in 0..run.first().map_or(0, |(_, way)| way.pieces) {
            run.iter().try_for_each(|&(id, way)| self.write_piece(id, way, number))?;
        }
        run.iter().map(|(id, _)| id).chain(&after).for_each(|id| self.is_pending[id.index()] = false);
        after.into_iter().try_for_each(|id| self.copy(id))
    }

    fn copy(&mut self, id: NodeId) -> Result<(), GraphError> {
        let node = self.plan.graph.node(id);
        node.inputs().iter().try_for_each(|&input| self.whole(input).map(drop))?;
        self.rewriter.copy(id);
        node.outputs().iter().for_each(|output| self.is_whole[output.index()] = true);
        Ok(())
    }

    fn write_piece(&mut self, id: NodeId, way: &Way, number: usize) -> Result<(), GraphError> {
        let (graph, node) = (self.plan.graph, self.plan.graph.node(id));
        let mut inputs = Vec::with_capacity(way.inputs.len());
        for (at, (&input, cut)) in node.inputs().iter().zip(&way.inputs).enumerate() {
            inputs.push(match *cut {
                _ if self.plan.is_handed_on(id, at) => self.made[input.index()][number],
                Some(cut) => self.slice(id, input, cut, number)?,
                None => self.whole(input)?,
            });
        }
        let (first, builder) = (node.outputs()[0], self.rewriter.builder_for(id));
        let (shape, whole) = (&ty(graph, first).shape, node.primitive().expect("only primitives are cut"));
        let (mut primitive, mut carried) = (way.piece(whole, number, shape), None);
        match (&mut primitive, way.output()) {
            (Primitive::Random(_), Some(cut)) => inputs[0] = with_runs(builder, inputs[0], cut.run_in(shape, number))?,
            (Primitive::Contraction(Contraction { serial, .. }), _) if self.plan.honours_marks => {
                carried = serial.take().and_then(|serial| serial.carried);
            }
            _ => {}
        }
        let outputs = builder.primitive(primitive, &inputs)?;
        let Outcome::Partial(reduction) = way.result else {
            node.outputs().iter().zip(outputs).for_each(|(old, new)| self.made[old.index()].push(new));
            return Ok(());
        };
        let is_last = number + 1 == way.pieces;
        let total =
            take_in(builder, reduction, self.made[first.index()].pop(), outputs[0], carried.filter(|_| !is_last))?;
        self.made[first.index()].push(total);
        if is_last {
            self.rewriter.bind(first, total);
            self.is_whole[first.index()] = true;
        }
        Ok(())
    }

    /// A piece for `reader` of an old `tensor` that is not handed to it piece by piece.
    fn slice(&mut self, reader: NodeId, tensor: TensorId, cut: Cut, number: usize) -> Result<TensorId, GraphError> {
        if let Some(&known) = self.slices.get(&(tensor, cut, number)) {
            return Ok(known);
        }
        let (shape, whole) = (&ty(self.plan.graph, tensor).shape, self.whole(tensor)?);
        let (unmerged, place) = cut.place(shape, number);
        let views = [View::Reshape(unmerged), View::Slice(place), View::Reshape(cut.piece_of(shape))];
        let builder = self.rewriter.builder_for(reader);
        let piece = views.into_iter().try_fold(whole, |x, view| add_view(builder, view, x))?;
        self.slices.insert((tensor, cut, number), piece);
        Ok(piece)
    }

    /// All of the old `tensor`, whose pieces are joined when that is first asked for.
    fn whole(&mut self, tensor: TensorId) -> Result<TensorId, GraphError> {
        let (graph, producer) = (self.plan.graph, self.plan.graph.producer(tensor));
        match self.plan.made_in(tensor).filter(|_| !self.is_whole[tensor.index()]) {
            // What it is a view of may be whole already, or far smaller.
            Some(_) if view_of(graph, tensor).is_some() => self.copy(producer)?,
            Some(cut) => {
                let builder = self.rewriter.builder_for(producer);
                let joined = join(builder, &self.made[tensor.index()], cut, &ty(graph, tensor).shape)?;
                self.rewriter.bind(tensor, joined);
                self.is_whole[tensor.index()] = true;
            }
            None => {}
        }
        Ok(self.rewriter.get(tensor))
    }
}

fn join(builder: &mut Builder, pieces: &[TensorId], cut: Cut, shape: &Shape) -> Result<TensorId, GraphError> {
    let (mut parts, mut places) = (Vec::new(), Vec::new());
    for (number, &piece) in pieces.iter().enumerate() {
        let (_, place) = cut.place(shape, number);
        parts.push(add_view(builder, View::Reshape(place.iter().map(|span| span.count).collect()), piece)?);
        places.push(place);
    }
    let joined = builder.primitive(Assemble::new(cut.place(shape, 0).0, places).into(), &parts)?[0];
    add_view(builder, View::Reshape(shape.clone()), joined)
}

/// The `total` so far with one more `partial` result, stored as `carried` if that is given.
fn take_in(
    builder: &mut Builder,
    reduction: Reduction,
    total: Option<TensorId>,
    partial: TensorId,
    carried: Option<DType>,
) -> Result<TensorId, GraphError> {
    let dtype = ty(builder.graph(), partial).dtype;
    let (inputs, term) = match (total, carried) {
        (None, None) => return Ok(partial),
        (None, _) => (vec![partial], Term::arg(0)),
        (Some(total), _) => (vec![partial, total], Term::arg(1).cast(dtype).binary(reduction.op(), Term::arg(0))),
    };
    Ok(builder.map(&inputs, &[term.cast(carried.unwrap_or(dtype))])?[0])
}

/// The operand by which a piece of a random tensor draws the numbers that it has in the whole, whose own is `state`.
fn with_runs(builder: &mut Builder, state: TensorId, runs: Runs) -> Result<TensorId, GraphError> {
    let (known, words) = (ty(builder.graph(), state).shape[0], runs.words());
    let added = builder.constant(Tensor::new([words.len()], &words)?);
    let places = vec![vec![Span::new(0, known, 1)], vec![Span::new(known, words.len(), 1)]];
    Ok(builder.primitive(Assemble::new([known + words.len()], places).into(), &[state, added])?[0])
}
