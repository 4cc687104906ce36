//! Follows the batch axis from the inputs through the whole step.

use poptorch_ir::{Graph, Node, Role};
use poptorch_primitive::Primitive;

use super::plan::Plan;
use super::ways::{Cut, Way};
use crate::PassError;
use crate::query::ty;

/// How a micro-batch is cut into slices, which go through the step one after another.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct BatchSlices {
    factor: usize,
    /// The rows of a full micro-batch, if that is known, and else 0.
    full: usize,
    inputs: Vec<String>,
    joined_at: Vec<String>,
}

impl BatchSlices {
    /// `factor` slices of the first axis of these `inputs`. The first that has several rows gives the batch's size, and
    /// those with another number of rows stay whole.
    pub fn new(factor: usize, inputs: impl IntoIterator<Item = String>) -> Self {
        Self { factor: factor.max(1), full: 0, inputs: inputs.into_iter().collect(), joined_at: Vec::new() }
    }

    /// Lets a micro-batch of fewer than so many `rows`, such as an epoch's last, have as many slices as divide it.
    pub fn of_full_batch(self, rows: usize) -> Self {
        Self { full: rows, ..self }
    }

    /// Joins the slices between two ops that differ in this `key` of their attribute `placement`.
    pub fn joined_at(mut self, key: &str) -> Self {
        self.joined_at.push(key.into());
        self
    }

    pub(super) fn plan<'a>(&'a self, graph: &'a Graph) -> Result<Plan<'a>, PassError> {
        let (mut plan, mut offers) = (Plan::new(graph, &self.joined_at), self.offers_of_inputs(graph)?);
        for (id, node) in graph.nodes() {
            let way = plan.following(node, |tensor| offers[tensor.index()]).filter(|way| saves(&plan, node, way));
            if let Some(way) = &way {
                node.outputs().iter().for_each(|output| offers[output.index()] = way.output());
            }
            plan.ways[id.index()] = way;
        }
        let is_tallied = tallied(&plan);
        plan.ways.iter_mut().zip(is_tallied).filter(|(_, is_tallied)| *is_tallied).for_each(|(way, _)| *way = None);
        plan.spread_backwards(|_, _, _| true);
        Ok(plan)
    }

    /// For each tensor, its slices if it is an input that has the batch.
    fn offers_of_inputs(&self, graph: &Graph) -> Result<Vec<Option<Cut>>, PassError> {
        let rows_of = |name: &String| {
            let (tensor, _) = graph.inputs().find(|(_, input)| input.name == *name)?;
            Some((tensor, name.clone(), *ty(graph, tensor).shape.first()?))
        };
        let inputs: Vec<_> = self.inputs.iter().filter_map(rows_of).collect();
        let mut offers = vec![None; graph.tensor_count()];
        let first = inputs.iter().find(|(.., rows)| *rows > 1).or(inputs.first());
        let Some((_, input, batch)) = first.cloned().filter(|_| self.factor > 1) else { return Ok(offers) };
        let factor = (1..=self.factor.min(batch)).rfind(|&slices| batch.is_multiple_of(slices)).unwrap_or(1);
        if !batch.is_multiple_of(self.factor) && batch >= self.full {
            return Err(PassError::BatchSlices { input, batch, factor: self.factor });
        }
        let batched = inputs.iter().filter(|(.., rows)| *rows == batch && factor > 1);
        batched.for_each(|(tensor, ..)| offers[tensor.index()] = Some(Cut::new(0, factor)));
        Ok(offers)
    }
}

/// A weight's gradient is added up slice by slice only if that takes less memory than to keep what it is made from.
fn saves(plan: &Plan, node: &Node, way: &Way) -> bool {
    let sum = ty(plan.graph, node.outputs()[0]).shape.elements();
    match node.primitive() {
        _ if way.output().is_some() => true,
        Some(Primitive::Contraction(_)) => sum <= plan.cut_elements(node, way),
        // It has no epilogue to add in, so every slice's table is kept.
        Some(Primitive::ScatterAdd(_)) => sum.saturating_mul(way.pieces) <= plan.cut_elements(node, way),
        _ => true,
    }
}

/// For each node, whether it leads to a total of the data alone that a product needs, such as the number of labels that
/// count. If that were found slice by slice, no backward pass could begin until every forward pass had ended.
fn tallied(plan: &Plan) -> Vec<bool> {
    let graph = plan.graph;
    let is_product = |node: &Node| matches!(node.primitive(), Some(Primitive::Contraction(_)));
    let products = graph.nodes().filter(|(_, node)| is_product(node));
    let leads_to_product = graph.ancestors(products.map(|(_, node)| node.outputs()[0]));
    let (mut is_of_model, mut totals) = (Vec::new(), Vec::new());
    for (id, node) in graph.nodes() {
        let is_weight = graph.state(node.outputs()[0]).is_some_and(|state| state.role == Role::Weight);
        let follows = node.inputs().iter().any(|&input| is_of_model[graph.producer(input).index()]);
        is_of_model.push(is_weight || is_product(node) || follows);
        let is_total = plan.ways[id.index()].as_ref().is_some_and(|way| way.output().is_none());
        if is_total && leads_to_product[id.index()] && !is_of_model[id.index()] {
            totals.push(node.outputs()[0]);
        }
    }
    graph.ancestors(totals)
}
