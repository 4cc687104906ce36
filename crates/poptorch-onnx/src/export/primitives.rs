//! Every primitive in ONNX's ops. Their shapes are all fixed.

use poptorch_primitive::{
    Argsort, Assemble, BinaryOp, Combine, Contraction, CrossEntropy, Distribution, Order, Primitive, Product, Reduce,
    Reduction, Scan, ScanKind, Scores, SoftmaxKind, Span, View,
};
use poptorch_tensor::{DType, Shape, TensorType};

use super::expr;
use super::walk::Value;
use super::windows::{self, Pads};
use super::writer::{Draft, Wire, Writer};

/// The results of `primitive`, which are of `types`; `None` if ONNX cannot express it.
pub(super) fn write(w: &Writer, primitive: &Primitive, operands: &[Value], types: &[TensorType]) -> Option<Vec<Wire>> {
    let (TensorType { dtype, shape, .. }, index) = (types.first()?, |x: &Value| w.cast(x.wire, DType::I64));
    Some(vec![match (primitive, operands) {
        (Primitive::Map(map), _) => return expr::write(w, &map.expr, operands, shape),
        (Primitive::Contraction(sums), _) => return contraction(w, sums, operands, shape),
        (Primitive::CrossEntropy(loss), [scores, labels]) => {
            return Some(cross_entropy(w, loss, scores, index(labels)));
        }
        (Primitive::Argsort(sort), [x]) => argsort(w, sort, x.wire),
        (Primitive::Assemble(parts), _) => assemble(w, parts, operands),
        // At this opset only integers can be read as another type, and casting does that.
        (Primitive::BitCast(_), [x]) if x.ty.dtype == *dtype || !(x.ty.dtype.is_float() || dtype.is_float()) => x.wire,
        (Primitive::FloatCheck(_), [x, _]) => x.wire,
        (Primitive::Gather(gather), [x, at]) => w.node("Gather", &[x.wire, index(at)]).int("axis", gather.axis).one(),
        (Primitive::GatherElements(gather), [x, at]) => {
            w.node("GatherElements", &[x.wire, index(at)]).int("axis", gather.axis).one()
        }
        (Primitive::Iota(iota), []) => w.count_to(w.scalar(DType::I64, iota.count as i64)),
        (Primitive::Pool(pool), [x]) => windows::pool(w, x.wire, pool, Pads::Explicit)?,
        (Primitive::PoolGrad(gradient), [x, dy]) => windows::pool_gradient(w, &gradient.pool, x, dy),
        (Primitive::Random(random), _) => {
            let is_normal = random.distribution == Distribution::Normal;
            w.op(
                if is_normal { "RandomNormalLike" } else { "RandomUniformLike" },
                &[w.expand(w.scalar(*dtype, 0.0), shape)],
            )
        }
        (Primitive::Reduce(reduce), [first, ..]) => reduction(w, reduce, operands, &first.ty.shape, &types[0])?,
        (Primitive::Scan(scan), [x]) => running_total(w, scan, x.wire, shape)?,
        (Primitive::Scatter(scatter), [x, at, updates]) => {
            let node = w.node("ScatterElements", &[x.wire, index(at), updates.wire]).int("axis", scatter.axis);
            combining(node, scatter.combine)?
        }
        (Primitive::ScatterAdd(scatter), [updates, at]) => {
            let at = w.expand(w.unsqueeze(index(at), 1..shape.rank() - scatter.axis), &updates.ty.shape);
            let node = w.node("ScatterElements", &[w.expand(w.scalar(*dtype, 0.0), shape), at, updates.wire]);
            combining(node.int("axis", scatter.axis), Combine::Add)?
        }
        (Primitive::Softmax(softmax), [x]) => {
            let counterpart = if softmax.kind == SoftmaxKind::Log { "LogSoftmax" } else { "Softmax" };
            w.node(counterpart, &[x.wire]).int("axis", softmax.axis).one()
        }
        (Primitive::View(View::Broadcast(_)), [x]) => w.expand(x.wire, shape),
        (Primitive::View(View::Reshape(_)), [x]) => w.reshape(x.wire, shape),
        (Primitive::View(View::Slice(spans)), [x]) => slice(w, x.wire, spans),
        (Primitive::View(View::Transpose(order)), [x]) => w.transpose(x.wire, order.iter().copied()),
        _ => return None,
    }])
}

/// Finishes a scatter.
pub(super) fn combining(node: Draft, combine: Combine) -> Option<Wire> {
    let reduction = match combine {
        Combine::Replace => return Some(node.one()),
        Combine::Add => "add",
        Combine::Mul => "mul",
        Combine::Max => "max",
        Combine::Min => "min",
        _ => return None,
    };
    Some(node.text("reduction", reduction).one())
}

pub(super) fn slice(w: &Writer, x: Wire, spans: &[Span]) -> Wire {
    // An end of -1 would count from the axis's end.
    let end = |span: &Span| Some(span.start as i64 + span.count as i64 * span.step as i64).filter(|&end| end >= 0);
    let starts = w.ints(spans.iter().map(|span| span.start));
    let ends = w.ints(spans.iter().map(|span| end(span).unwrap_or(i64::MIN)));
    let steps = w.ints(spans.iter().map(|span| span.step));
    if spans.is_empty() { x } else { w.op("Slice", &[x, starts, ends, w.ints(0..spans.len()), steps]) }
}

fn contraction(w: &Writer, sums: &Contraction, operands: &[Value], shape: &Shape) -> Option<Vec<Wire>> {
    let [a, b, others @ ..] = operands else { return None };
    let product = match &sums.product {
        _ if a.ty.shape.elements() == 0 || b.ty.shape.elements() == 0 => w.expand(w.scalar(a.ty.dtype, 0.0), shape),
        Product::Matmul => w.op("MatMul", &[a.wire, b.wire]),
        Product::Conv(conv) => windows::slide(w.node("Conv", &[a.wire, b.wire]), &conv.windows, Pads::Explicit)
            .int("group", conv.groups)
            .one(),
        Product::ConvInputGrad(conv, _) => windows::input_gradient(w, conv, (a.wire, &a.ty.shape), b.wire, shape),
        Product::ConvFilterGrad(conv) => windows::filter_gradient(w, conv, a, b, shape),
        _ => return None,
    };
    let product = Value::new(product, TensorType::new(product.dtype, shape), false);
    expr::write(w, &sums.epilogue, &[&[product], others].concat(), shape)
}

fn reduction(w: &Writer, reduce: &Reduce, operands: &[Value], shape: &Shape, result: &TensorType) -> Option<Wire> {
    if shape.elements() == 0 {
        return Some(w.expand(w.scalar(result.dtype, reduce.reduction.identity(result.dtype)), &result.shape));
    }
    let counterpart = match reduce.reduction {
        Reduction::Sum => "ReduceSum",
        Reduction::Product => "ReduceProd",
        Reduction::Max => "ReduceMax",
        Reduction::Min => "ReduceMin",
        _ => return None,
    };
    let each = expr::write(w, &reduce.expr, operands, shape)?[0];
    Some(if reduce.axes.is_empty() { each } else { w.op(counterpart, &[each, w.ints(reduce.axes.iter().copied())]) })
}

fn assemble(w: &Writer, assemble: &Assemble, parts: &[Value]) -> Wire {
    let (shape, dtype) = (&assemble.shape, parts[0].ty.dtype);
    let placed = parts.iter().zip(&assemble.places).filter(|(part, _)| part.ty.shape.elements() > 0);
    let placed: Vec<_> = placed.map(|(part, place)| (part.wire, &place[..])).collect();
    let joins_along = |axis: usize| {
        let mut whole = Span::whole(shape);
        whole[axis].count = 0;
        let follows = |(_, place): &(Wire, &[Span])| {
            whole[axis] = Span::new(whole[axis].start + whole[axis].count, place[axis].count, 1);
            *place == whole
        };
        placed.iter().all(follows) && whole[axis].start + whole[axis].count == shape[axis]
    };
    if let Some(axis) = (0..shape.rank()).find(|&axis| joins_along(axis)) {
        return w.node("Concat", &placed.iter().map(|&(part, _)| part).collect::<Vec<_>>()).int("axis", axis).one();
    }
    let Some((&(first, place), others)) = placed.split_first() else { return w.expand(w.scalar(dtype, 0.0), shape) };
    others.iter().fold(spread(w, first, place, shape), |below, &(part, place)| {
        let covered = w.expand(w.scalar(DType::Bool, true), &place.iter().map(|span| span.count).collect::<Vec<_>>());
        w.op("Where", &[spread(w, covered, place, shape), spread(w, part, place, shape), below])
    })
}

/// `part` at `place` in a tensor of zeros.
fn spread(w: &Writer, part: Wire, place: &[Span], shape: &Shape) -> Wire {
    if place.is_empty() {
        return part;
    }
    // An axis with gaps gains one zero, which a gather then repeats.
    let before = place.iter().map(|span| if span.step == 1 { span.start } else { 0 });
    let after = place.iter().zip(shape.iter());
    let after = after.map(|(span, size)| if span.step == 1 { size - span.start - span.count } else { 1 });
    let padded = w.op("Pad", &[part, w.ints(before.chain(after))]);
    place.iter().enumerate().filter(|(_, span)| span.step != 1).fold(padded, |x, (axis, span)| {
        let mut sources = vec![span.count; shape[axis]];
        (0..span.count).for_each(|at| sources[span.start.wrapping_add_signed(at as isize * span.step)] = at);
        w.node("Gather", &[x, w.ints(sources)]).int("axis", axis).one()
    })
}

fn cross_entropy(w: &Writer, loss: &CrossEntropy, scores: &Value, labels: Wire) -> Vec<Wire> {
    let (zero, are_logits) = (w.scalar(scores.ty.dtype, 0.0), loss.scores == Scores::Logits);
    let column = w.unsqueeze(labels, [1]);
    let unless_ignored = |x, otherwise| match loss.ignored {
        Some(label) => w.op("Where", &[w.test("Equal", &[column, w.scalar(DType::I64, label)]), otherwise, x]),
        None => x,
    };
    let logarithms = if are_logits { w.op("LogSoftmax", &[scores.wire]) } else { scores.wire };
    let picked = w.node("GatherElements", &[logarithms, unless_ignored(column, w.scalar(DType::I64, 0.0))]);
    let losses = unless_ignored(w.op("Neg", &[picked.int("axis", 1).one()]), zero);
    let classes = w.count_to(w.scalar(DType::I64, scores.ty.shape[1] as i64));
    let targets = w.cast(w.test("Equal", &[column, classes]), zero.dtype);
    let slopes = w.op("Sub", &[if are_logits { w.op("Exp", &[logarithms]) } else { zero }, targets]);
    vec![w.reshape(losses, &scores.ty.shape[..1]), unless_ignored(slopes, zero)]
}

fn argsort(w: &Writer, sort: &Argsort, x: Wire) -> Wire {
    sorted_positions(w, x, w.ints([sort.count]), sort.axis as i64, sort.order)
}

/// The positions of the first `count` values. TopK gives NaN no place in the order, so it stands with infinity.
pub(super) fn sorted_positions(w: &Writer, x: Wire, count: Wire, axis: i64, order: Order) -> Wire {
    let keys = match x.dtype.is_float() {
        true => w.op("Where", &[w.test("IsNaN", &[x]), w.scalar(x.dtype, f64::INFINITY), x]),
        false => x,
    };
    let node = w.node("TopK", &[keys, count]).int("axis", axis).int("largest", order == Order::Descending);
    node.many(&[None, Some(DType::I64)])[1]
}

/// Only sums have an op. For the others, each round doubles the number of values that a position has taken in.
fn running_total(w: &Writer, scan: &Scan, x: Wire, shape: &Shape) -> Option<Wire> {
    if scan.kind == ScanKind::Sum {
        return Some(w.op("CumSum", &[x, w.scalar(DType::I64, scan.axis as i64)]));
    }
    let (size, axis) = (shape[scan.axis], w.ints([scan.axis]));
    let part = |x, start: usize, end: usize| w.op("Slice", &[x, w.ints([start]), w.ints([end]), axis]);
    let mut reaches = std::iter::successors(Some(1), |reach| Some(reach * 2)).take_while(|&reach| reach < size);
    reaches.try_fold(if x.dtype.is_float() && x.dtype.size() < 4 { w.cast(x, DType::F32) } else { x }, |x, reach| {
        let (earlier, later) = (part(x, 0, size - reach), part(x, reach, size));
        let combined = match scan.kind {
            ScanKind::Product => expr::binary(w, BinaryOp::Mul, earlier, later)?,
            ScanKind::Max => expr::binary(w, BinaryOp::Max, earlier, later)?,
            ScanKind::LogSumExp => expr::log_add_exp(w, earlier, later),
            _ => return None,
        };
        Some(w.node("Concat", &[part(x, 0, reach), combined]).int("axis", scan.axis).one())
    })
}
