//! Computing only the part of a tensor that is read, such as the first token of an encoder's last layer.

use poptorch_primitive::{Layout, Primitive, Span, View};
use poptorch_tensor::{DType, Shape, Tensor};

use crate::emit::axis_of;
use crate::ops::Kind;
use crate::{Builder, Graph, GraphError, Node, NodeId, NodeKind, Op, Rewriter, TensorId};

type Part = Vec<Span>;

impl Graph {
    /// This specialised graph with its slices moved as early as the ops before them allow; `None` if none can move.
    ///
    /// It is for a graph that has yet to be differentiated, whose backward pass then shrinks as well.
    pub fn narrowed(&self) -> Result<Option<Self>, GraphError> {
        let plans = self.plans();
        if !plans.iter().flatten().any(|plan| matches!(plan.how, How::Again(_) | How::Dropout(_))) {
            return Ok(None);
        }
        let mut rewriter = Rewriter::new(self);
        for (id, node) in self.nodes() {
            let Some(Plan { how, needs, made }) = &plans[id.index()] else {
                rewriter.copy(id);
                continue;
            };
            let mut inputs = rewriter.inputs(id);
            for ((input, &old), need) in inputs.iter_mut().zip(node.inputs()).zip(needs) {
                let has_it = plans[self.producer(old).index()].as_ref().is_some_and(|plan| plan.made == *need);
                if !has_it {
                    *input = slice(rewriter.builder_for(id), *input, need)?;
                }
            }
            let (builder, sizes) = (rewriter.builder_for(id), ints(made, |span| span.count as i64));
            let part = match how {
                How::Again(op) | How::Transposed(op) => builder.apply_many(Op::clone(op), &inputs)?[0],
                How::Reshaped => builder.reshape(inputs[0], &sizes[..])?,
                How::Dropout(op) => {
                    // The mask is drawn whole, so that each element keeps its random number.
                    let whole = ints(&Span::whole(self.shape_of(node.outputs()[0])), |span| span.count as i64);
                    let one = builder.constant(Tensor::scalar(DType::F32, 1.0));
                    let ones = builder.expand(one, &whole[..])?;
                    let mask = builder.apply_many(Op::clone(op), &[ones, inputs[1]])?[0];
                    slice(builder, mask, made).and_then(|mask| builder.mul(inputs[0], mask))?
                }
            };
            rewriter.replace(id, &[part]);
        }
        rewriter.finish().map(Some)
    }

    /// For each node, how it makes the part that all its readers want, if it reads only a part of anything for that.
    fn plans(&self) -> Vec<Option<Plan<'_>>> {
        let whole = |tensor: TensorId| Span::whole(self.shape_of(tensor));
        let mut wanted: Vec<Option<Part>> = vec![None; self.tensor_count()];
        self.results().for_each(|result| wanted[result.index()] = Some(whole(result)));
        let mut plans: Vec<_> = self.nodes().map(|_| None).collect();
        for (id, node) in self.nodes().rev() {
            let plan = wanted[node.outputs()[0].index()].take().and_then(|wanted| self.plan(id, wanted));
            for (at, &input) in node.inputs().iter().enumerate() {
                let need = plan.as_ref().and_then(|plan| plan.needs.get(at).cloned()).unwrap_or_else(|| whole(input));
                let known = &mut wanted[input.index()];
                *known = Some(if known.as_ref().is_none_or(|known| *known == need) { need } else { whole(input) });
            }
            plans[id.index()] = plan;
        }
        plans
    }

    fn plan(&self, id: NodeId, made: Part) -> Option<Plan<'_>> {
        let node = self.node(id);
        let (NodeKind::Op(op), &[output]) = (node.kind(), node.outputs()) else { return None };
        let (shape, operand) = (self.shape_of(output), self.shape_of(*node.inputs().first()?));
        let picks = matches!(op.0, Kind::Slice(_) | Kind::Gather(_));
        if shape.elements() == 0 || (!picks && made == Span::whole(shape)) {
            return None;
        }
        let (how, need) = match &op.0 {
            Kind::Gather(gather) => (How::Reshaped, self.picked(node, gather.axis, &made)?),
            Kind::Reshape(_) | Kind::Flatten(_) | Kind::Squeeze(_) | Kind::Unsqueeze(_) => {
                (How::Reshaped, before_reshape(&made, shape, operand)?)
            }
            Kind::Slice(_) | Kind::Transpose(_) => {
                let (apart, outputs) = op.expand_apart(self, node.inputs()).ok()?;
                match apart.node(apart.producer(outputs[0])).primitive()? {
                    Primitive::View(View::Slice(spans)) => {
                        (How::Reshaped, spans.iter().zip(&made).map(within).collect())
                    }
                    Primitive::View(View::Transpose(order)) => {
                        let mut need = made.clone();
                        order.iter().zip(&made).for_each(|(&axis, &span)| need[axis] = span);
                        (How::Transposed(op), need)
                    }
                    _ => return None,
                }
            }
            Kind::Dropout(dropout) if dropout.is_idle() => (How::Reshaped, made.clone()),
            Kind::Dropout(_) if self.ty(output)?.dtype == DType::F32 => (How::Dropout(op), made.clone()),
            _ => {
                let operands: Vec<_> = node.inputs().iter().map(|&input| self.shape_of(input)).collect();
                return Some(Plan { needs: op.rules().needs(&operands, &made)?, how: How::Again(op), made });
            }
        };
        Some(Plan { how, needs: vec![need], made })
    }

    /// What a gather of one constant index reads to make a part of its result.
    fn picked(&self, gather: &Node, axis: i64, made: &[Span]) -> Option<Part> {
        let (table, index) = (self.shape_of(gather.inputs()[0]), self.constant(gather.inputs()[1])?);
        let axis = axis_of(axis, table.rank()).ok().filter(|_| index.shape().elements() == 1)?;
        let (position, size) = (index.scalars().next()?.to_i128(), table[axis] as i128);
        let start = (-size..size).contains(&position).then(|| position.rem_euclid(size) as usize)?;
        Some([&made[..axis], &[Span::new(start, 1, 1)], &made[axis + index.shape().rank()..]].concat())
    }

    fn shape_of(&self, tensor: TensorId) -> &Shape {
        &self.ty(tensor).expect("every tensor of a specialised graph has a type").shape
    }
}

/// How a node makes one part of its output from parts of its first operands.
struct Plan<'a> {
    how: How<'a>,
    needs: Vec<Part>,
    made: Part,
}

enum How<'a> {
    Again(&'a Op),
    /// As `Again`, but it saves no work.
    Transposed(&'a Op),
    /// The first operand's part has the very elements.
    Reshaped,
    Dropout(&'a Op),
}

fn ints(spans: &[Span], each: impl Fn(&Span) -> i64) -> Vec<i64> {
    spans.iter().map(each).collect()
}

fn slice(builder: &mut Builder, x: TensorId, part: &[Span]) -> Result<TensorId, GraphError> {
    if part == Span::whole(builder.graph().shape_of(x)) {
        return Ok(x);
    }
    // An end before the first position cannot be written as -1, which is the last.
    let end = |span: &Span| Some(span.start as i64 + span.count as i64 * span.step as i64).filter(|&end| end >= 0);
    let (starts, ends) = (ints(part, |span| span.start as i64), ints(part, |span| end(span).unwrap_or(i64::MIN / 2)));
    builder.slice(x, &starts[..], &ends[..], [], &ints(part, |span| span.step as i64)[..])
}

/// The `inner` span of what the `outer` one picks.
fn within((outer, inner): (&Span, &Span)) -> Span {
    let start = outer.start.wrapping_add_signed(inner.start as isize * outer.step);
    Span::new(start, inner.count, if inner.count > 1 { inner.step * outer.step } else { 1 })
}

/// The part of a tensor of shape `old` that becomes `part` of the shape `new`, if spans can pick it.
fn before_reshape(part: &[Span], new: &Shape, old: &Shape) -> Option<Part> {
    let picked = Layout::row_major(new).slice(part);
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (&count, &stride) in picked.shape().iter().zip(picked.strides()).rev().filter(|(count, _)| **count > 1) {
        let stride = usize::try_from(stride).ok()?;
        match runs.last_mut() {
            Some((inner, step)) if *inner * *step == stride => *inner *= count,
            _ => runs.push((count, stride)),
        }
    }
    // Each old axis, from the innermost out, takes what it can of the next evenly spaced run.
    let (mut runs, mut spans, mut stride) = (runs.into_iter().peekable(), Vec::new(), 1);
    for &size in old.iter().rev() {
        let mut span = Span::new(picked.offset() as usize / stride % size, 1, 1);
        if let Some((count, distance)) = runs.peek_mut().filter(|(_, distance)| *distance < stride * size) {
            let step = distance.is_multiple_of(stride).then_some(*distance / stride)?;
            if span.start + (*count - 1) * step < size {
                span = Span::new(span.start, *count, step as isize);
                runs.next();
            } else if span.start < step && size.is_multiple_of(step) && count.is_multiple_of(size / step) {
                span = Span::new(span.start, size / step, step as isize);
                (*count, *distance) = (*count / span.count, stride * size);
            } else {
                return None;
            }
        }
        spans.push(span);
        stride *= size;
    }
    spans.reverse();
    runs.peek().is_none().then_some(spans)
}
