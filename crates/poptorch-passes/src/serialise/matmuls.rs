//! Cuts the marked matrix products, and takes their neighbours along so that what lies between is never whole.

use poptorch_ir::{Graph, Node};
use poptorch_primitive::{Primitive, Product, SerialisationMode};

use super::plan::Plan;
use super::ways::{Cut, Way};
use crate::query::{ty, view_of};

/// A piece is followed through at most this many primitives, views aside: enough for a bias, an activation, a dropout
/// and their gradients. A residual connection would otherwise carry it through every layer.
const REACH: usize = 16;

/// `None` if no product is marked.
pub(super) fn plan(graph: &Graph) -> Option<Plan<'_>> {
    graph.nodes().find_map(|(_, node)| marked(graph, node))?;
    let mut plan = Plan::new(graph, &[]);
    plan.honours_marks = true;
    // For each node, how much further its pieces are followed.
    let mut reach = vec![0_usize; graph.nodes().len()];
    for (id, node) in graph.nodes() {
        let reach_of = |tensor| reach[graph.producer(tensor).index()];
        let follower = || plan.following(node, |tensor| plan.made_in(tensor).filter(|_| reach_of(tensor) > 0));
        let (way, own_reach) = match marked(graph, node) {
            Some(way) => (Some(way), REACH),
            // Pieces are best joined where they are narrow.
            None if is_product(node) => {
                (follower().filter(|way| elements(graph, node) < plan.cut_elements(node, way)), 0)
            }
            None => {
                let inherited = node.inputs().iter().map(|&input| reach_of(input)).max().unwrap_or(0);
                (follower(), inherited.saturating_sub(view_of(graph, node.outputs()[0]).is_none().into()))
            }
        };
        reach[id.index()] = if way.as_ref().is_some_and(|way| way.output().is_some()) { own_reach } else { 0 };
        plan.ways[id.index()] = way;
    }
    // Backwards too, as far as the product that widens what it is given.
    let mut is_beyond = vec![false; graph.nodes().len()];
    plan.spread_backwards(|plan, id, way| {
        let node = graph.node(id);
        if is_product(node) {
            node.inputs().iter().for_each(|&input| is_beyond[graph.producer(input).index()] = true);
        }
        !is_beyond[id.index()] && (!is_product(node) || elements(graph, node) > plan.cut_elements(node, way))
    });
    Some(plan)
}

fn marked(graph: &Graph, node: &Node) -> Option<Way> {
    let Primitive::Contraction(contraction) = node.primitive()? else { return None };
    let serial = contraction.serial.filter(|_| contraction.product == Product::Matmul)?;
    let (input, from_end) = match serial.mode {
        SerialisationMode::InputChannels => (0, 2),
        SerialisationMode::ReducingDim => (0, 1),
        _ => (1, 1),
    };
    let shape = &ty(graph, node.inputs()[input]).shape;
    let axis = shape.rank() - from_end;
    // The op has checked that the factor divides the size, but a slice of the batch has fewer rows.
    let pieces = (2..=serial.factor.min(shape[axis])).rfind(|&pieces| shape[axis].is_multiple_of(pieces))?;
    Way::reading(graph, node, input, Cut::new(axis, pieces))
}

fn is_product(node: &Node) -> bool {
    matches!(node.primitive(), Some(Primitive::Contraction(_)))
}

fn elements(graph: &Graph, node: &Node) -> usize {
    ty(graph, node.outputs()[0]).shape.elements()
}
