//! Resize, and Upsample, which it replaced.

use poptorch_ir::{Alignment, Composer, GraphError, Interpolation, Nearest, Resize, TensorId};

use super::{axes_or_all, known_floats, known_sizes, signed};
use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs};
use crate::proto::AttributeKind;

pub(super) fn upsample(n: &mut Node) -> Outputs {
    let [x] = n.operands()?;
    let scales = if n.opset < 9 {
        let scales = n.attribute("scales", AttributeKind::Floats)?;
        let scales = &n.given("scales", scales)?.floats;
        n.constant(poptorch_tensor::Tensor::new([scales.len()], scales)?)
    } else {
        n.required(1)?
    };
    let is_nearest = n.choice("mode", &["nearest", "linear", "bilinear"])? == "nearest";
    n.later([x, scales], [], 1, move |g, [mut x, scales], []| {
        let scales = known_floats(g, "scales", scales)?;
        check_count(g, "scales", scales.len(), g.dims(x).rank())?;
        // The specification does not say which element is nearest. ONNX Runtime rounds up along an axis that shrinks.
        for (nearest, shrinks) in [(Nearest::Ceil, true), (Nearest::Floor, false)] {
            let scales: Vec<_> = scales.iter().map(|&by| if (by < 1.0) == shrinks { by } else { 1.0 }).collect();
            let sizes: Vec<_> = g.dims(x).iter().zip(&scales).map(|(&size, &by)| scaled(size, by)).collect();
            let resize = Resize::new(if is_nearest { Interpolation::Nearest(nearest) } else { Interpolation::Linear });
            check_scales(g, &scales)?;
            x = g.resize(x, &signed(&sizes)[..], resize.alignment(Alignment::Origin).scales(&scales))?;
        }
        Ok(vec![x])
    })
}

pub(super) fn resize(n: &mut Node) -> Outputs {
    if n.opset < 11 {
        return upsample(n);
    }
    let ([x], roi, scales, sizes) = (n.operands()?, n.optional(1), n.optional(2), n.optional(3));
    let settings = Settings::read(n)?;
    let roi = roi.filter(|_| matches!(settings.alignment, Alignment::Crop { .. }));
    n.later([x], [roi, scales, sizes], 1, move |g, [x], optional| {
        // An empty tensor stands for an input that is left out.
        let [roi, scales, sizes] = optional.map(|operand| operand.filter(|&operand| g.dims(operand).elements() > 0));
        Ok(vec![settings.apply(g, x, roi, scales, sizes)?])
    })
}

struct Settings {
    resize: Resize,
    alignment: Alignment,
    axes: Option<Vec<i64>>,
    policy: &'static str,
}

impl Settings {
    fn read(n: &mut Node) -> Result<Self> {
        let nearest = match n.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])? {
            "round_prefer_floor" => Nearest::HalfDown,
            "round_prefer_ceil" => Nearest::HalfUp,
            "floor" => Nearest::Floor,
            _ => Nearest::Ceil,
        };
        let coefficient = n.float("cubic_coeff_a")?.unwrap_or(-0.75);
        let mut resize = Resize::new(match n.choice("mode", &["nearest", "linear", "cubic"])? {
            "nearest" => Interpolation::Nearest(nearest),
            "linear" => Interpolation::Linear,
            _ => Interpolation::Cubic(coefficient),
        });
        if n.flag("exclude_outside")? {
            resize = resize.exclude_outside();
        }
        if n.opset >= 18 && n.flag("antialias")? {
            resize = resize.antialias();
        }
        let (axes, policy) = match n.opset {
            ..18 => (None, "stretch"),
            _ => (n.ints("axes")?, n.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?),
        };
        let axes = axes.filter(|axes| !axes.is_empty()).map(<[_]>::to_vec);
        Ok(Self { resize, alignment: alignment(n)?, axes, policy })
    }

    fn apply(
        &self,
        g: &mut Composer,
        x: TensorId,
        roi: Option<TensorId>,
        scales: Option<TensorId>,
        sizes: Option<TensorId>,
    ) -> Built {
        let (mut dims, axes) = (g.dims(x), axes_or_all(g, x, self.axes.as_deref())?);
        let old: Vec<_> = axes.iter().map(|&axis| dims[axis]).collect();
        let targets: Vec<(usize, f64)> = match (scales, sizes) {
            (Some(scales), None) => {
                let scales = known_floats(g, "scales", scales)?;
                check_count(g, "scales", scales.len(), axes.len())?;
                check_scales(g, &scales)?;
                old.iter().zip(scales).map(|(&size, scale)| (scaled(size, scale), scale)).collect()
            }
            (None, Some(sizes)) => {
                let sizes = known_sizes(g, "sizes", sizes)?;
                check_count(g, "sizes", sizes.len(), axes.len())?;
                let ratios = sizes.iter().zip(&old).map(|(&new, &old)| new as f64 / old as f64);
                let common = match self.policy {
                    "not_larger" => ratios.clone().reduce(f64::min),
                    "not_smaller" => ratios.clone().reduce(f64::max),
                    _ => None,
                };
                match common {
                    Some(scale) => old.iter().map(|&size| ((size as f64 * scale).round() as usize, scale)).collect(),
                    None => sizes.iter().copied().zip(ratios).collect(),
                }
            }
            _ => return Err(g.refuse("it needs either `scales` or `sizes`, and not both")),
        };
        let (mut scales, mut alignment) = (vec![1.0; dims.rank()], self.alignment.clone());
        axes.iter().zip(targets).for_each(|(&axis, target)| (dims[axis], scales[axis]) = target);
        if let Alignment::Crop { bounds, .. } = &mut alignment {
            let roi = roi.ok_or_else(|| g.refuse("tf_crop_and_resize needs the input `roi`"))?;
            let roi = known_floats(g, "roi", roi)?;
            check_count(g, "roi", roi.len(), 2 * axes.len())?;
            *bounds = vec![(0.0, 1.0); dims.rank()];
            axes.iter().enumerate().for_each(|(at, &axis)| bounds[axis] = (roi[at], roi[axes.len() + at]));
        }
        g.resize(x, &signed(&dims)[..], self.resize.clone().alignment(alignment).scales(&scales))
    }
}

fn alignment(n: &mut Node) -> Result<Alignment> {
    let mut modes = vec!["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"];
    // Opset 13 dropped this mode, but converters from TensorFlow go on writing it.
    modes.push("tf_half_pixel_for_nn");
    modes.extend((n.opset >= 19).then_some("half_pixel_symmetric"));
    let outside = n.float("extrapolation_value")?.unwrap_or(0.0);
    Ok(match n.choice("coordinate_transformation_mode", &modes)? {
        "half_pixel" => Alignment::HalfPixel,
        "pytorch_half_pixel" => Alignment::HalfPixelOrFirst,
        "half_pixel_symmetric" => Alignment::HalfPixelCentred,
        "tf_half_pixel_for_nn" => Alignment::HalfPixelUnshifted,
        "align_corners" => Alignment::Corners,
        "asymmetric" => Alignment::Origin,
        _ => Alignment::Crop { bounds: Vec::new(), outside },
    })
}

/// The product is rounded to `f32`, as in ONNX Runtime, so that 10 times the `f32` nearest to 0.7 is 7 and not 6.
fn scaled(size: usize, scale: f64) -> usize {
    if scale == 1.0 { size } else { (size as f64 * scale) as f32 as usize }
}

fn check_scales(g: &Composer, scales: &[f64]) -> Result<(), GraphError> {
    let are_valid = scales.iter().all(|&scale| scale > 0.0 && scale.is_finite());
    are_valid.then_some(()).ok_or_else(|| g.refuse(format!("its scales {scales:?} must be finite and above 0")))
}

fn check_count(g: &Composer, what: &str, found: usize, needed: usize) -> Result<(), GraphError> {
    (found == needed).then_some(()).ok_or_else(|| g.refuse(format!("`{what}` has {found} numbers but needs {needed}")))
}
