//! Batch norm, as inference computes it from running statistics.

use super::Layer;
use super::norm::over_root;
use super::reader::{DEPTH, Reader};
use crate::{BatchNorm, Role, TensorId};

/// `(x - mean) / sqrt(variance + epsilon) * scale + bias`, for vectors along the second axis of `x`.
pub(super) fn find(r: &Reader, y: TensorId) -> Option<Layer> {
    r.either("add", y, |scaled, bias| {
        let late_scale = r.either("mul", scaled, |normal, scale| Some((over_deviation(r, normal)?, scale)));
        let (centred, scale, deviation) = match late_scale {
            Some(((centred, deviation), scale)) if r.operands::<2>("sub", centred).is_some() => {
                (centred, scale, deviation)
            }
            // The scale is divided by the deviation first.
            _ => r.either("mul", scaled, |centred, gain| {
                over_deviation(r, plain(r, gain)).map(|(scale, deviation)| (centred, scale, deviation))
            })?,
        };
        let [x, mean] = r.operands("sub", centred)?;
        let parameters = [plain(r, scale), plain(r, bias), plain(r, mean), deviation.variance];
        let channels = r.graph.ty(deviation.variance)?.shape.elements();
        let roles = [Role::Weight, Role::Weight, Role::Buffer, Role::Buffer];
        let is_vector = |(&tensor, role): (&TensorId, Role)| {
            r.graph.state(tensor).is_some_and(|state| state.role == role && *state.ty.shape == [channels])
        };
        let is_per_channel = |operand: TensorId| -> Option<bool> {
            let shape = &r.graph.ty(operand)?.shape;
            let added = r.rank(x)?.checked_sub(shape.rank())?;
            Some(shape.elements() == channels && shape.get(1_usize.checked_sub(added)?) == Some(&channels))
        };
        // These are the operands that are broadcast against `x`, or against what follows from it.
        let normal = r.operands::<2>("mul", scaled)?.into_iter().find(|&normal| reads(r, normal, centred));
        let steps = [Some(centred), normal, Some(scaled), Some(y)];
        let operands = steps.into_iter().flatten().flat_map(|step| r.op(step).map_or(&[][..], |(_, inputs)| inputs));
        let mut broadcast = operands.filter(|&&operand| operand != x && !steps.contains(&Some(operand)));
        let fits = channels > 1
            && parameters.iter().zip(roles).all(is_vector)
            && broadcast.all(|&operand| is_per_channel(operand) == Some(true));
        let norm = BatchNorm::default().epsilon(deviation.epsilon);
        fits.then(|| {
            Layer::new([x].into_iter().chain(parameters), [centred], move |g, x| {
                g.batch_norm(x[0], [x[1], x[2], x[3], x[4]], norm.clone())
            })
        })
    })
}

/// The mean and the variance, if `y` is the step of a batch norm that brings them together.
pub(super) fn statistics(r: &Reader, y: TensorId) -> Option<[TensorId; 2]> {
    let state = |x| Some(plain(r, x)).filter(|&x| r.graph.state(x).is_some());
    let taken_away = |centred| state(r.operands::<2>("sub", centred)?[1]);
    let gain = |gain| over_deviation(r, plain(r, gain)).filter(|&(scale, _)| state(scale).is_some());
    let direct = over_deviation(r, y).and_then(|(centred, deviation)| Some([taken_away(centred)?, deviation.variance]));
    direct.or_else(|| r.either("mul", y, |centred, by| Some([taken_away(centred)?, gain(by)?.1.variance]))).or_else(
        || {
            // As a scale and a shift: `x * gain + (bias - mean * gain)`.
            let [_, shift] = r.operands("sub", y)?;
            r.either("mul", plain(r, shift), |mean, by| Some([state(mean)?, gain(by)?.1.variance]))
        },
    )
}

/// `sqrt(variance + epsilon)`, where the variance is state.
struct Deviation {
    variance: TensorId,
    epsilon: f64,
}

/// What `y` divides by a deviation.
fn over_deviation(r: &Reader, y: TensorId) -> Option<(TensorId, Deviation)> {
    let (dividend, floored) = over_root(r, y, |x| plain(r, x))?;
    let (variance, epsilon) = r.shifted(plain(r, floored))?;
    let variance = plain(r, variance);
    r.graph.state(variance).map(|_| (dividend, Deviation { variance, epsilon }))
}

fn reads(r: &Reader, step: TensorId, operand: TensorId) -> bool {
    r.op(step).is_some_and(|(_, inputs)| inputs.contains(&operand))
}

/// `x` before it was given another shape, or multiplied by 1.
fn plain(r: &Reader, mut x: TensorId) -> TensorId {
    for _ in 0..DEPTH {
        let view = r.operands("reshape", x).or_else(|| r.operands("unsqueeze", x)).map(|[before, _]| before);
        x = view.or_else(|| r.either("mul", x, |rest, by| r.is_number(by, rest, 1.0).then_some(rest))).unwrap_or(x);
    }
    x
}
