//! The ways in which each primitive can be computed in pieces.

use poptorch_ir::{Graph, Node};
use poptorch_primitive::{Assemble, Contraction, Map, Primitive, Product, Reduction, Runs, Span, View};
use poptorch_tensor::Shape;

use crate::query::ty;

/// How a tensor is cut: `axis` is seen as `[outer, pieces, inner]`, and a piece takes one position of the middle.
///
/// `outer` is above 1 where a reshape has merged the axis into an earlier one, as in `[steps * batch, features]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Cut {
    pub(super) axis: usize,
    pub(super) outer: usize,
    pub(super) pieces: usize,
}

impl Cut {
    pub(super) fn new(axis: usize, pieces: usize) -> Self {
        Self { axis, outer: 1, pieces }
    }

    pub(super) fn piece_of(self, shape: &Shape) -> Shape {
        shape.with(self.axis, shape[self.axis] / self.pieces)
    }

    /// `shape` with `outer` as an axis of its own, and the place of piece `number` in that.
    pub(super) fn place(self, shape: &Shape, number: usize) -> (Shape, Vec<Span>) {
        let (mut unmerged, mut axis) = (shape.to_vec(), self.axis);
        if self.outer > 1 {
            unmerged.splice(axis..=axis, [self.outer, shape[axis] / self.outer]);
            axis += 1;
        }
        let (mut place, inner) = (Span::whole(&unmerged), unmerged[axis] / self.pieces);
        place[axis] = Span::new(number * inner, inner, 1);
        (unmerged.into(), place)
    }

    /// Which elements of `shape`, in row-major order, the piece `number` has.
    pub(super) fn run_in(self, shape: &Shape, number: usize) -> Runs {
        let length = shape[self.axis..].iter().product::<usize>() / (self.outer * self.pieces);
        Runs::new(length as u64, self.pieces as u64, number as u64)
    }

    fn along(self, axis: usize) -> Self {
        Self { axis, ..self }
    }

    /// The same pieces after a reshape, unless that spreads their numbers over two axes.
    fn reshaped(self, old: &Shape, new: &Shape) -> Option<Self> {
        let (all_outer, mut before) = (old[..self.axis].iter().product::<usize>() * self.outer, 1);
        new.iter().enumerate().find_map(|(axis, &size)| {
            let outer = all_outer.is_multiple_of(before).then(|| all_outer / before);
            before *= size;
            outer.filter(|outer| size.is_multiple_of(outer * self.pieces)).map(|outer| Self { axis, outer, ..self })
        })
    }

    /// The same pieces of what `spans` pick from `shape`, if they pick as much of each.
    fn picked(self, shape: &Shape, spans: &[Span]) -> Option<Self> {
        let (span, round) = (spans[self.axis], shape[self.axis] / self.outer);
        let is_aligned = span.step == 1 && span.start.is_multiple_of(round) && span.count.is_multiple_of(round);
        is_aligned.then(|| Self { outer: span.count / round, ..self })
    }

    /// The inverse of [`picked`](Self::picked).
    fn placed(self, shape: &Shape, spans: &[Span]) -> Option<Self> {
        let whole = Self { outer: shape[self.axis] / (spans[self.axis].count / self.outer), ..self };
        let fits = shape[self.axis].is_multiple_of(spans[self.axis].count / self.outer);
        (fits && whole.picked(shape, spans) == Some(self)).then_some(whole)
    }

    fn shrink(self, spans: &[Span]) -> Vec<Span> {
        let mut spans = spans.to_vec();
        spans[self.axis] = Span::new(spans[self.axis].start / self.pieces, spans[self.axis].count / self.pieces, 1);
        spans
    }
}

/// How one node is computed in pieces.
#[derive(Clone, Debug)]
pub(super) struct Way {
    /// `None` for an operand that every piece reads whole.
    pub(super) inputs: Vec<Option<Cut>>,
    pub(super) result: Outcome,
    pub(super) pieces: usize,
}

/// What the pieces give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    /// Each a piece of every output.
    Pieces(Cut),
    /// Each a partial result for the whole of the one output.
    Partial(Reduction),
}

impl Way {
    /// The way in which `node` reads its operand number `input` in these pieces.
    pub(super) fn reading(graph: &Graph, node: &Node, input: usize, cut: Cut) -> Option<Self> {
        let shape = &ty(graph, node.inputs()[input]).shape;
        let summing = |inputs, reduction| {
            is_cuttable(graph, node).then_some(Self { inputs, result: Outcome::Partial(reduction), pieces: cut.pieces })
        };
        let along = |axis| Some(cut.along(axis));
        let result = match node.primitive()? {
            Primitive::Reduce(reduce) if reduce.axes.contains(&cut.axis) => {
                return summing(vec![Some(cut); node.inputs().len()], reduce.reduction);
            }
            Primitive::Contraction(it) if input < 2 && is_summed(it, shape.rank(), input, cut.axis) => {
                let last = shape.rank() - 1;
                let axes = if it.product == Product::Matmul { [last, last - 1] } else { [0, 0] };
                return summing(axes.map(along).into(), Reduction::Sum).filter(|_| it.epilogue.is_identity());
            }
            Primitive::ScatterAdd(scatter) if input == 1 || cut.axis == scatter.axis => {
                return summing(vec![along(scatter.axis), along(0)], Reduction::Sum);
            }
            Primitive::Gather(gather) if input == 1 => cut.along(gather.axis),
            Primitive::View(View::Transpose(order)) => cut.along(order.iter().position(|&axis| axis == cut.axis)?),
            Primitive::View(View::Reshape(new)) if shape.elements() > 0 => cut.reshaped(shape, new)?,
            Primitive::View(View::Broadcast(new)) => cut.along(cut.axis + new.rank() - shape.rank()),
            Primitive::View(View::Slice(spans)) if shape.elements() > 0 => cut.picked(shape, spans)?,
            Primitive::Assemble(it) if shape.elements() > 0 => cut.placed(&it.shape, &it.places[input])?,
            _ => cut,
        };
        Self::making(graph, node, result).filter(|way| way.inputs[input] == Some(cut))
    }

    /// The way in which `node` makes its outputs in these pieces.
    pub(super) fn making(graph: &Graph, node: &Node, cut: Cut) -> Option<Self> {
        let shape = |tensor| &ty(graph, tensor).shape;
        let made = shape(node.outputs()[0]);
        if !is_cuttable(graph, node) || !made.get(cut.axis)?.is_multiple_of(cut.outer * cut.pieces) {
            return None;
        }
        let all_if = |holds: bool| holds.then(|| vec![Some(cut); node.inputs().len()]);
        let inputs = match node.primitive()? {
            Primitive::Map(_) | Primitive::FloatCheck(_) | Primitive::BitCast(_) => all_if(true)?,
            Primitive::Reduce(it) => all_if(!it.axes.contains(&cut.axis))?,
            Primitive::Softmax(it) => all_if(cut.axis != it.axis)?,
            Primitive::Scan(it) => all_if(cut.axis != it.axis)?,
            Primitive::Argsort(it) => all_if(cut.axis != it.axis)?,
            Primitive::GatherElements(it) => all_if(cut.axis != it.axis)?,
            Primitive::Scatter(it) => all_if(cut.axis != it.axis)?,
            Primitive::Pool(_) | Primitive::PoolGrad(_) => all_if(cut.axis < 2)?,
            Primitive::CrossEntropy(_) => all_if(cut.axis == 0)?,
            Primitive::Random(_) => vec![None],
            Primitive::Gather(it) if cut.axis == it.axis => vec![None, Some(cut.along(0))],
            Primitive::Gather(_) => vec![Some(cut), None],
            Primitive::ScatterAdd(it) if cut.axis != it.axis => vec![Some(cut), None],
            Primitive::Contraction(it) => {
                let mut inputs = all_if(true)?;
                match it.product {
                    Product::Matmul if cut.axis + 1 == made.rank() => inputs[0] = None,
                    Product::Matmul if cut.axis + 2 == made.rank() => inputs[1] = None,
                    Product::Matmul => {}
                    Product::Conv(_) | Product::ConvInputGrad(..) if cut.axis == 0 => inputs[1] = None,
                    _ => return None,
                }
                inputs
            }
            Primitive::View(View::Transpose(order)) => vec![Some(cut.along(order[cut.axis]))],
            Primitive::View(View::Reshape(_)) => vec![Some(cut.reshaped(made, shape(node.inputs()[0]))?)],
            Primitive::View(View::Slice(spans)) => vec![Some(cut.placed(shape(node.inputs()[0]), spans)?)],
            Primitive::View(View::Broadcast(_)) => {
                let old = shape(node.inputs()[0]);
                let axis = (cut.axis + old.rank()).checked_sub(made.rank());
                vec![axis.filter(|&axis| old[axis] > 1).map(|axis| cut.along(axis))]
            }
            Primitive::Assemble(it) => {
                it.places.iter().map(|place| cut.picked(made, place).map(Some)).collect::<Option<_>>()?
            }
            _ => return None,
        };
        Some(Self { inputs, result: Outcome::Pieces(cut), pieces: cut.pieces })
    }

    /// How the outputs are cut, unless they are summed.
    pub(super) fn output(&self) -> Option<Cut> {
        if let Outcome::Pieces(cut) = self.result { Some(cut) } else { None }
    }

    /// What `primitive` is for the piece `number`.
    pub(super) fn piece(&self, primitive: &Primitive, number: usize, outputs: &Shape) -> Primitive {
        let Some(cut) = self.output() else { return primitive.clone() };
        let (mut primitive, shape) = (primitive.clone(), cut.piece_of(outputs));
        match &mut primitive {
            Primitive::Map(Map { shape: own, .. })
            | Primitive::View(View::Reshape(own) | View::Broadcast(own))
            | Primitive::Contraction(Contraction { product: Product::ConvInputGrad(_, own), .. }) => *own = shape,
            Primitive::Random(random) => random.shape = shape,
            Primitive::View(View::Slice(spans)) => *spans = cut.shrink(spans),
            Primitive::Assemble(it) => *it = Assemble::new(shape, it.places.iter().map(|it| cut.shrink(it)).collect()),
            Primitive::CrossEntropy(it) => it.rows.push(cut.run_in(outputs, number)),
            _ => {}
        }
        primitive
    }
}

/// Empty tensors take no memory, and have no pieces to tell apart.
fn is_cuttable(graph: &Graph, node: &Node) -> bool {
    node.inputs().iter().chain(node.outputs()).all(|&tensor| ty(graph, tensor).shape.elements() > 0)
}

fn is_summed(contraction: &Contraction, rank: usize, factor: usize, axis: usize) -> bool {
    match contraction.product {
        Product::Matmul => axis + 1 + factor == rank,
        Product::ConvFilterGrad(_) => axis == 0,
        _ => false,
    }
}
