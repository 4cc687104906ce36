//! Convolutions and pools, and their gradients, which some ops are made of.

use poptorch_primitive::{Conv, Pool, Pooling, Rounding, Span, Window};
use poptorch_tensor::{DType, Shape};

use super::primitives::slice;
use super::walk::Value;
use super::writer::{Draft, Wire, Writer};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pads {
    /// Those of the windows.
    Explicit,
    /// This `auto_pad`.
    Same(&'static str),
}

pub(super) fn slide<'a>(node: Draft<'a>, windows: &[Window], pads: Pads) -> Draft<'a> {
    let node = node.ints("strides", windows.iter().map(|window| window.stride));
    let node = node.ints("dilations", windows.iter().map(|window| window.dilation));
    let (before, after) = (windows.iter().map(|it| it.padding.0), windows.iter().map(|it| it.padding.1));
    match pads {
        Pads::Explicit => node.ints("pads", before.chain(after)),
        Pads::Same(side) => node.text("auto_pad", side),
    }
}

pub(super) fn pool(w: &Writer, x: Wire, pool: &Pool, pads: Pads) -> Option<Wire> {
    let is_wide = |window: &Window| window.padding.0.max(window.padding.1) >= window.size;
    if pads == Pads::Explicit && pool.rounding == Rounding::Floor && pool.windows.iter().any(is_wide) {
        return padded_first(w, x, pool);
    }
    let y = match pool.pooling {
        Pooling::Max => pooling(w.node("MaxPool", &[x]), pool, pads).one(),
        Pooling::Average => pooling(w.node("AveragePool", &[x]), pool, pads).one(),
        Pooling::AverageWithPadding => {
            pooling(w.node("AveragePool", &[x]), pool, pads).int("count_include_pad", 1).one()
        }
        _ => return None,
    };
    // The opset does not yet say that a last window which starts after the input is dropped.
    let rounds_up = pool.rounding == Rounding::Ceil && pads == Pads::Explicit;
    let overhanging = (2..).zip(&pool.windows).filter(|(_, it)| rounds_up && it.padding.1 + it.stride > it.span());
    Some(overhanging.fold(y, |y, (axis, window)| {
        let reach = w.op("Add", &[w.size(x, axis), w.ints([window.padding.0 + window.stride - 1])]);
        w.op("Slice", &[y, w.ints([0]), w.op("Div", &[reach, w.ints([window.stride])]), w.ints([axis])])
    }))
}

fn pooling<'a>(node: Draft<'a>, pool: &Pool, pads: Pads) -> Draft<'a> {
    let node = node.ints("kernel_shape", pool.windows.iter().map(|window| window.size));
    slide(node, &pool.windows, pads).flag("ceil_mode", pool.rounding == Rounding::Ceil && pads == Pads::Explicit)
}

/// ONNX Runtime refuses padding as wide as a window has taps, which a dilated one may well have.
fn padded_first(w: &Writer, x: Wire, padded: &Pool) -> Option<Wire> {
    let side = |amount: fn(&Window) -> usize| [0, 0].into_iter().chain(padded.windows.iter().map(amount));
    let amounts = w.ints(side(|window| window.padding.0).chain(side(|window| window.padding.1)));
    let windows = padded.windows.iter().map(|it| Window::new(it.size, it.stride, it.dilation, (0, 0))).collect();
    let bare = Pool::new(padded.pooling, windows, Rounding::Floor);
    let filler = if padded.pooling == Pooling::Max { w.scalar(x.dtype, x.dtype.range().0) } else { Wire::NONE };
    let pooled = |x| pool(w, w.op("Pad", &[x, amounts, filler]), &bare, Pads::Explicit);
    match padded.pooling {
        Pooling::Average => {
            Some(w.op("Div", &[pooled(x)?, pooled(w.op("Expand", &[w.scalar(x.dtype, 1.0), w.shape(x)]))?]))
        }
        _ => pooled(x),
    }
}

/// The gradient of a convolution's input, whose shape is `input`.
pub(super) fn input_gradient(
    w: &Writer,
    conv: &Conv,
    (dy, output): (Wire, &Shape),
    filters: Wire,
    input: &Shape,
) -> Wire {
    let bare: Vec<_> = conv.windows.iter().map(|it| Window::new(it.size, it.stride, it.dilation, (0, 0))).collect();
    let whole = slide(w.node("ConvTranspose", &[dy, filters]), &bare, Pads::Explicit).int("group", conv.groups).one();
    // That covers the padded input up to the end of the last window. A negative amount crops.
    let before = conv.windows.iter().map(|window| -(window.padding.0 as i64));
    let after = (2..).zip(&conv.windows).map(|(axis, window)| {
        let covered = output[axis].saturating_sub(1) * window.stride + window.span();
        (input[axis] + window.padding.0) as i64 - covered as i64
    });
    let (before, after): (Vec<_>, Vec<_>) = (before.collect(), after.collect());
    let added =
        [0, 0].into_iter().chain(before.iter().map(|_| 0)).chain([0, 0]).chain(after.iter().map(|&it| it.max(0)));
    let whole = if after.iter().any(|&amount| amount > 0) { w.op("Pad", &[whole, w.ints(added)]) } else { whole };
    if before.iter().all(|&amount| amount == 0) && after.iter().all(|&amount| amount >= 0) {
        return whole;
    }
    let mut spans = Span::whole(input);
    spans[2..].iter_mut().zip(&conv.windows).for_each(|(span, window)| span.start = window.padding.0);
    slice(w, whole, &spans)
}

/// The gradient of a convolution's filters: a convolution in which the batch is the channels, and `dy` the filters.
pub(super) fn filter_gradient(w: &Writer, conv: &Conv, x: &Value, dy: &Value, filters: &Shape) -> Wire {
    let (rank, shape) = (x.rank(), &x.ty.shape);
    let (batch, each, positions) = (shape[0], shape[1] / conv.groups, &shape[2..]);
    let grouped = w.reshape(x.wire, &[&[batch, conv.groups, each], positions].concat());
    let swapped = w.transpose(grouped, [2, 1, 0].into_iter().chain(3..=rank));
    let input = w.reshape(swapped, &[&[each, conv.groups * batch], positions].concat());
    let flip = |x| w.transpose(x, [1, 0].into_iter().chain(2..rank));
    let windows: Vec<_> =
        conv.windows.iter().map(|it| Window::new(it.size, it.dilation, it.stride, it.padding)).collect();
    let taps = slide(w.node("Conv", &[input, flip(dy.wire)]), &windows, Pads::Explicit).int("group", conv.groups).one();
    slice(w, flip(taps), &Span::whole(filters))
}

pub(super) fn pool_gradient(w: &Writer, pool: &Pool, x: &Value, dy: &Value) -> Wire {
    let (dtype, input, output) = (x.ty.dtype, &x.ty.shape, &dy.ty.shape);
    if pool.pooling == Pooling::Max {
        let winners = pooling(w.node("MaxPool", &[x.wire]), pool, Pads::Explicit).many(&[None, Some(DType::I64)])[1];
        let [winners, dy] = [winners, dy.wire].map(|each| w.reshape(each, &[output.elements()]));
        let zeros = w.expand(w.scalar(dtype, 0.0), &[input.elements()]);
        return w.reshape(w.node("ScatterElements", &[zeros, winners, dy]).text("reduction", "add").one(), input);
    }
    // A window's count of taps is the product of its counts along each axis.
    let shares = (2..).zip(&pool.windows).fold(dy.wire, |shares, (axis, window)| {
        let (before, after) = if pool.pooling == Pooling::Average { (0, 0) } else { window.padding };
        let counted = -(before as isize)..(input[axis] + after) as isize;
        let count = |at| (0..window.size).filter(|&tap| counted.contains(&window.position(at, tap))).count().max(1);
        let counts = w.unsqueeze(w.ints((0..output[axis]).map(count)), 1..x.rank() - axis);
        w.op("Div", &[shares, w.cast(counts, dtype)])
    });
    let filters: Vec<_> = [input[1], 1].into_iter().chain(pool.windows.iter().map(|window| window.size)).collect();
    let (conv, ones) = (Conv::new(pool.windows.clone(), input[1]), w.expand(w.scalar(dtype, 1.0), &filters));
    input_gradient(w, &conv, (shares, output), ones, input)
}
