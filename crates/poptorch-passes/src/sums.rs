//! A gradient that many readers add to, made in one piece.
//!
//! Each slice of a tensor gives its gradient as a whole tensor that is mostly zeros, and each time step of a recurrent
//! layer gives its weight's as a thin product. Adding those up moves far more memory than they take to compute.

use poptorch_ir::{Builder, Graph, GraphError, Rewriter, TensorId};
use poptorch_primitive::{Assemble, BinaryOp, Contraction, ExprNode, Primitive, Product, Span, Term};

use crate::dead::remove_dead;
use crate::query::{made_by, ty, use_counts};

/// Joins the terms of each sum that fill different slices of zeros, and those that are thin matrix products.
pub(crate) fn merge_sums(graph: Graph) -> Result<Graph, GraphError> {
    let uses = use_counts(&graph);
    let (mut merged, mut is_inner) = (vec![None; graph.nodes().len()], vec![false; graph.tensor_count()]);
    for (id, node) in graph.nodes().rev() {
        let sum = node.outputs()[0];
        if is_inner[sum.index()] || addends(&graph, sum).is_none() {
            continue;
        }
        let (mut pending, mut terms) = (vec![sum], Terms::default());
        while let Some(term) = pending.pop() {
            let is_own = term == sum || uses[term.index()] == 1;
            match addends(&graph, term).filter(|_| is_own) {
                Some([a, b]) => {
                    is_inner[term.index()] = true;
                    pending.extend([b, a]);
                }
                None if is_own && terms.take(&graph, term) => {}
                None => terms.others.push(term),
            }
        }
        merged[id.index()] = terms.worth_merging();
    }
    if merged.iter().all(Option::is_none) {
        return Ok(graph);
    }
    let mut rewriter = Rewriter::new(&graph);
    for (id, _) in graph.nodes() {
        let Some(terms) = &merged[id.index()] else {
            rewriter.copy(id);
            continue;
        };
        let new = |old: &[TensorId]| old.iter().map(|&old| rewriter.get(old)).collect();
        let terms = Terms {
            slices: new(&terms.slices),
            products: new(&terms.products),
            others: new(&terms.others),
            places: Vec::new(),
        };
        let sum = terms.add_to(rewriter.builder_for(id))?;
        rewriter.replace(id, &[sum]);
    }
    remove_dead(&rewriter.finish()?)
}

fn addends(graph: &Graph, sum: TensorId) -> Option<[TensorId; 2]> {
    let (Primitive::Map(map), &[a, b]) = made_by(graph, sum)? else { return None };
    let adds = matches!(map.expr.nodes(), [_, _, (ExprNode::Binary(BinaryOp::Add, 0, 1), _)]);
    (adds && map.expr.outputs() == [2]).then_some([a, b])
}

#[derive(Clone, Default)]
struct Terms {
    slices: Vec<TensorId>,
    /// Where the `slices` are not zero.
    places: Vec<Vec<Span>>,
    products: Vec<TensorId>,
    others: Vec<TensorId>,
}

impl Terms {
    /// Adds `term` to the slices or to the products, if it can join them.
    fn take(&mut self, graph: &Graph, term: TensorId) -> bool {
        match made_by(graph, term) {
            Some((Primitive::Assemble(Assemble { places, .. }), _))
                if places.len() == 1 && self.places.iter().all(|other| are_apart(&places[0], other)) =>
            {
                self.places.extend(places.iter().cloned());
                self.slices.push(term);
            }
            Some((Primitive::Contraction(it), &[a, _])) if is_thin(it, &ty(graph, a).shape, &ty(graph, term).shape) => {
                self.products.push(term);
            }
            _ => return false,
        }
        true
    }

    fn worth_merging(mut self) -> Option<Self> {
        // Two products are cheaper as one's epilogue.
        for (terms, fewest) in [(&mut self.slices, 2), (&mut self.products, 3)] {
            if terms.len() < fewest {
                self.others.append(terms);
            }
        }
        (self.slices.len() + self.products.len() > 0).then_some(self)
    }

    fn add_to(self, builder: &mut Builder) -> Result<TensorId, GraphError> {
        let mut terms = self.others;
        if let Some(&first) = self.slices.first() {
            let (graph, mut parts) = (builder.graph(), Vec::new());
            for &term in &self.slices {
                if let Some((Primitive::Assemble(assemble), inputs)) = made_by(graph, term) {
                    parts.extend(assemble.places.iter().cloned().zip(inputs.iter().copied()));
                }
            }
            // In order, lowering sees that they leave no zeros.
            parts.sort_by_key(|(place, _)| place.iter().map(|span| span.start).collect::<Vec<_>>());
            let (places, inputs): (_, Vec<_>) = parts.into_iter().unzip();
            terms.extend(builder.primitive(Assemble::new(&ty(graph, first).shape, places).into(), &inputs)?);
        }
        let products: Vec<_> = self.products.iter().filter_map(|&term| made_by(builder.graph(), term)).collect();
        if let Some(product) = products.first().map(|(product, _)| Primitive::clone(product)) {
            let [lefts, rights] = [0, 1].map(|at| products.iter().map(|(_, factors)| factors[at]).collect::<Vec<_>>());
            let factors = [joined(builder, &lefts, 1)?, joined(builder, &rights, 0)?];
            terms.extend(builder.primitive(product, &factors)?);
        }
        terms[1..]
            .iter()
            .try_fold(terms[0], |sum, &term| Ok(builder.map(&[sum, term], &[Term::arg(0) + Term::arg(1)])?[0]))
    }
}

/// Whether it is a bare product of matrices that are much smaller than their product.
fn is_thin(contraction: &Contraction, left: &[usize], product: &[usize]) -> bool {
    let (&[rows, depth], &[_, columns]) = (left, product) else { return false };
    let is_bare =
        contraction.product == Product::Matmul && contraction.partials.is_none() && contraction.epilogue.is_identity();
    is_bare && contraction.serial.is_none() && depth.saturating_mul(rows + columns) < rows * columns / 2
}

fn are_apart(place: &[Span], other: &[Span]) -> bool {
    let bounds = |span: &Span| {
        let last = span.start as isize + (span.count as isize - 1) * span.step;
        (last.min(span.start as isize), last.max(span.start as isize))
    };
    place
        .iter()
        .zip(other)
        .any(|(a, b)| a.count == 0 || b.count == 0 || bounds(a).1 < bounds(b).0 || bounds(b).1 < bounds(a).0)
}

fn joined(builder: &mut Builder, matrices: &[TensorId], axis: usize) -> Result<TensorId, GraphError> {
    let mut shape = ty(builder.graph(), matrices[0]).shape.with(axis, 0);
    let place = |&matrix: &TensorId| {
        let mut place = Span::whole(&ty(builder.graph(), matrix).shape);
        place[axis].start = shape[axis];
        shape[axis] += place[axis].count;
        place
    };
    let places = matrices.iter().map(place).collect();
    Ok(builder.primitive(Assemble::new(shape, places).into(), matrices)?[0])
}
