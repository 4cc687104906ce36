//! Rules for ops that resize, pad or normalise images.

use poptorch_ir::{Alignment, Border, Interpolation, Nearest, Padding};
use poptorch_tensor::Tensor;
use serde::Deserialize;

use super::rules::{Applied, Table, settings};
use super::walk::list;
use super::writer::Wire;

pub(super) const RULES: Table =
    &[("conv_transpose", conv_transpose), ("group_norm", group_norm), ("pad_with", pad_with), ("resize", resize)];

fn conv_transpose(op: &Applied) -> Option<Vec<Wire>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sliding {
        strides: Vec<usize>,
        dilations: Vec<usize>,
        padding: Padding,
    }
    settings!(op, sliding: Sliding, groups: usize, output_padding: Vec<usize>, output_size: Option<Vec<usize>>);
    let (Padding::Explicit(pairs), None) = (&sliding.padding, output_size) else { return None };
    let rank = op.operands.first()?.rank() - 2;
    // A single value serves all axes.
    let each = |values: &[usize]| values.iter().copied().cycle().take(rank).collect::<Vec<_>>();
    let (before, after): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    let (strides, added) = (each(&sliding.strides), each(&output_padding));
    let is_allowed = added.iter().zip(&strides).all(|(added, stride)| added < stride);
    let node = op.w.node("ConvTranspose", &op.wires()).ints("strides", strides).ints("output_padding", added);
    let node = node.ints("dilations", each(&sliding.dilations)).ints("pads", [each(&before), each(&after)].concat());
    is_allowed.then(|| vec![node.int("group", groups).one()])
}

fn group_norm(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, groups: Option<usize>, epsilon: f64);
    let x = op.operands.first().filter(|x| x.rank() > 2 && (op.is_single_or_half() || op.is_open()))?;
    let inputs: Vec<_> = op.operands.iter().map(|each| op.w.cast(each.wire, x.ty.dtype)).collect();
    let node = match groups {
        Some(groups) if op.is_single_or_half() => op.w.node("GroupNormalization", &inputs).int("num_groups", groups),
        Some(_) => return None,
        None => op.w.node("InstanceNormalization", &inputs),
    };
    Some(vec![node.float("epsilon", epsilon).one()])
}

fn pad_with(op: &Applied) -> Option<Vec<Wire>> {
    settings!(op, border: Border);
    let [x, amounts] = op.operands else { return None };
    let mode = match border {
        Border::Edge => "edge",
        Border::Reflect => "reflect",
        Border::Wrap => "wrap",
        _ => return None,
    };
    // Runtimes disagree on cropping, and on padding that is wider than the tensor.
    let is_usual = |(&amount, &size): (&i64, &usize)| amount >= 0 && (x.is_open || amount < size as i64);
    let are_usual = amounts.constant_ints().is_none_or(|it| it.iter().zip(x.ty.shape.iter().cycle()).all(is_usual));
    Some(vec![op.w.node("Pad", &[x.wire, list(op.w, amounts).filter(|_| are_usual)?]).text("mode", mode).one()])
}

fn resize(op: &Applied) -> Option<Vec<Wire>> {
    settings!(
        op,
        interpolation: Interpolation,
        alignment: Alignment,
        scales: Option<Vec<f64>>,
        antialias: bool,
        exclude_outside: bool
    );
    let ([x, sizes], w) = (op.operands, op.w) else { return None };
    let (rank, first) = (x.rank(), x.rank() - sizes.ty.shape.elements());
    let (from, to) = (&x.ty.shape, &op.results[0].shape);
    // ONNX Runtime interpolates only images and volumes of `f32`, and filters in its own way.
    let is_image = (rank == 4 || (rank == 5 && interpolation == Interpolation::Linear)) && from[..2] == to[..2];
    let is_usual =
        matches!(interpolation, Interpolation::Nearest(_)) || (is_image && op.is_single_or_half() && !antialias);
    if !(is_usual || (op.is_open() && x.ty.dtype.is_float())) {
        return None;
    }
    let inputs = match scales {
        None => {
            let kept = w.node("Shape", &[x.wire]).int("end", first).typed(poptorch_tensor::DType::I64);
            let sizes = w.node("Concat", &[kept, list(w, sizes)?]).int("axis", 0).one();
            [x.wire, Wire::NONE, Wire::NONE, sizes]
        }
        // ONNX takes scales or sizes, so the sizes must be those that the scales give.
        Some(scales) => {
            let scales: Vec<_> = std::iter::repeat_n(1.0, first).chain(scales).collect();
            let gives_size = |(axis, &scale): (usize, &f64)| {
                let holds_for_all = !op.is_open() || (scale.fract() == 0.0 && sizes.constant().is_none());
                holds_for_all
                    && f64::from(scale as f32) == scale
                    && (from[axis] as f32 * scale as f32) as usize == to[axis]
            };
            let narrow: Vec<_> = scales.iter().map(|&scale| scale as f32).collect();
            let narrow = Tensor::new([rank], &narrow).ok().filter(|_| scales.iter().enumerate().all(gives_size))?;
            [x.wire, Wire::NONE, w.constant(narrow), Wire::NONE]
        }
    };
    let alignment = match alignment {
        Alignment::HalfPixel => "half_pixel",
        Alignment::HalfPixelOrFirst => "pytorch_half_pixel",
        Alignment::HalfPixelCentred => "half_pixel_symmetric",
        Alignment::Origin => "asymmetric",
        Alignment::Corners => "align_corners",
        _ => return None,
    };
    let node = w.node("Resize", &inputs).text("coordinate_transformation_mode", alignment);
    let filtering = |node: super::writer::Draft| node.flag("antialias", antialias).one();
    Some(vec![match interpolation {
        Interpolation::Nearest(Nearest::Floor) => node.text("nearest_mode", "floor").one(),
        Interpolation::Nearest(Nearest::Ceil) => node.text("nearest_mode", "ceil").one(),
        Interpolation::Nearest(Nearest::HalfDown) => node.text("nearest_mode", "round_prefer_floor").one(),
        Interpolation::Nearest(Nearest::HalfUp) => node.text("nearest_mode", "round_prefer_ceil").one(),
        Interpolation::Linear => {
            filtering(node.text("mode", "linear").flag("exclude_outside", exclude_outside && antialias))
        }
        Interpolation::Cubic(a) => {
            filtering(node.text("mode", "cubic").float("cubic_coeff_a", a).flag("exclude_outside", exclude_outside))
        }
        _ => return None,
    }])
}
