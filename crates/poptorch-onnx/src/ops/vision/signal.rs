//! Fourier transforms, their windows, and the mel scale.

use std::f64::consts::TAU;

use poptorch_ir::{Composer, Fourier, TensorId};
use poptorch_tensor::DType;

use super::{known_floats, known_size, table};
use crate::error::Result;
use crate::node::Node;
use crate::ops::{Built, Outputs};
use crate::tensor::element_type;

/// Unfolding takes a slice for each frame that overlaps another. Beyond so many, one gather is quicker.
const UNFOLDED_OVERLAP: usize = 16;

pub(super) fn dft(n: &mut Node) -> Outputs {
    let ([x], length) = (n.operands()?, n.optional(1));
    let (fixed_axis, axis) = if n.opset < 20 { (n.int("axis")?.unwrap_or(1), None) } else { (-2, n.optional(2)) };
    let transform = match (n.flag("inverse")?, n.flag("onesided")?) {
        (false, false) => Fourier::Forward,
        (false, true) => Fourier::ForwardOneSided,
        (true, false) => Fourier::Inverse,
        (true, true) => Fourier::InverseOneSided,
    };
    n.later([x], [length, axis], 1, move |g, [x], [length, axis]| {
        let axis = match axis.map(|axis| g.known_ints("axis", axis)).transpose()?.as_deref() {
            None => fixed_axis,
            Some(&[axis]) => axis,
            Some(_) => return Err(g.refuse("its axis must be a single number")),
        };
        let points = g.dims(x)[g.axis(x, axis)?] as i64;
        Ok(vec![match length {
            Some(length) => g.dft(x, axis, length, transform)?,
            None if transform == Fourier::InverseOneSided => g.dft(x, axis, [2 * (points - 1)], transform)?,
            None => g.dft(x, axis, [points], transform)?,
        }])
    })
}

pub(super) fn stft(n: &mut Node) -> Outputs {
    let (operands, optional) = (n.operands()?, [n.optional(2), n.optional(3)]);
    let transform = if n.flag_or_true("onesided")? { Fourier::ForwardOneSided } else { Fourier::Forward };
    n.later(operands, optional, 1, move |g, [x, step], [window, length]| {
        // PyTorch's exporters leave out a real signal's last axis.
        let signal = if g.dims(x).rank() == 2 { g.unsqueeze(x, [2])? } else { x };
        let ([_, points, _], step) = (g.dims_of("the signal", signal)?, known_size(g, "frame_step", step)?);
        let length = match (length, window) {
            (Some(length), _) => known_size(g, "frame_length", length)?,
            (None, Some(window)) => g.dims(window).elements(),
            (None, None) => points,
        };
        if step == 0 || !(1..=points).contains(&length) {
            return Err(g.refuse(format!("frames of {length}, {step} apart, do not fit a signal of {points} points")));
        }
        let signal = g.widened_float(signal)?;
        let mut frames = frames(g, signal, length, step)?;
        if let Some(window) = window {
            if *g.dims(window) != [length] {
                return Err(g.refuse(format!("its window must be a vector of the frame's length, {length}")));
            }
            let window = g.in_type_of(window, frames)?;
            let window = g.reshaped(window, &[length, 1])?;
            frames = g.mul(frames, window)?;
        }
        let y = g.dft(frames, 2, [length as i64], transform)?;
        Ok(vec![g.in_type_of(y, x)?])
    })
}

/// `[batch, frames, length, parts]` from `[batch, points, parts]`.
fn frames(g: &mut Composer, signal: TensorId, length: usize, step: usize) -> Built {
    if length.div_ceil(step) <= UNFOLDED_OVERLAP {
        let frames = g.unfold(signal, 1, length, step)?;
        return g.transpose(frames, &[0, 1, 3, 2]);
    }
    let count = (g.dims(signal)[1] - length) / step + 1;
    let (starts, offsets) = (table(g, DType::I64, &[count, 1], |at| (at * step) as f64)?, g.iota(DType::I64, length)?);
    let positions = g.add(starts, offsets)?;
    g.gather(signal, positions, 1)
}

pub(super) fn hamming_window(n: &mut Node) -> Outputs {
    let (alpha, beta) = match n.opset {
        ..29 => (25.0 / 46.0, 21.0 / 46.0),
        _ => (n.float("alpha")?.unwrap_or(0.54), n.float("beta")?.unwrap_or(0.46)),
    };
    window(n, [alpha, beta, 0.0])
}

/// The window `a - b cos(t) + c cos(2t)` over one turn of `t`.
pub(super) fn window(n: &mut Node, [a, b, c]: [f64; 3]) -> Outputs {
    let (operands, dtype, is_symmetric) = (n.operands()?, output_type(n)?, !n.flag_or_true("periodic")?);
    n.later(operands, [], 1, move |g, [size], []| {
        let size = known_size(g, "size", size)?;
        let step = TAU / (size as f64 - f64::from(is_symmetric));
        let value = |at: usize| a - b * (step * at as f64).cos() + c * (2.0 * step * at as f64).cos();
        Ok(vec![table(g, dtype, &[size], value)?])
    })
}

pub(super) fn mel_weight_matrix(n: &mut Node) -> Outputs {
    let (operands, dtype) = (n.operands()?, output_type(n)?);
    n.later(operands, [], 1, move |g, [bands, length, rate, low, high], []| {
        let (bands, length) = (known_size(g, "num_mel_bins", bands)?, known_size(g, "dft_length", length)?);
        let bins_per_hertz = (length + 1) as f64 / known_size(g, "sample_rate", rate)? as f64;
        let edges = [known_floats(g, "lower_edge_hertz", low)?, known_floats(g, "upper_edge_hertz", high)?].concat();
        let [low, high] = match edges[..] {
            [low, high] if 0.0 <= low && low <= high && (high * bins_per_hertz).floor() <= (length / 2 + 1) as f64 => {
                [low, high].map(|hertz| (hertz / 700.0).ln_1p())
            }
            _ => return Err(g.refuse(format!("its edges {edges:?} must rise from 0 to at most half the sample rate"))),
        };
        // The specification's points stop one step short of the upper edge.
        let hertz = |point: usize| 700.0 * (low + (high - low) * point as f64 / (bands + 2) as f64).exp_m1();
        g.check_table(&[bands])?;
        let points: Vec<_> = (0..bands + 2).map(|point| (hertz(point) * bins_per_hertz).floor()).collect();
        let weight = |at: usize| {
            let (bin, [left, peak, right]) = ((at / bands) as f64, [0, 1, 2].map(|point| points[at % bands + point]));
            match bin - peak {
                0.0 => 1.0,
                ..0.0 => ((bin - left) / (peak - left)).max(0.0),
                _ => ((right - bin) / (right - peak)).max(0.0),
            }
        };
        Ok(vec![table(g, dtype, &[length / 2 + 1, bands], weight)?])
    })
}

fn output_type(n: &mut Node) -> Result<DType> {
    element_type(n.int("output_datatype")?.unwrap_or(1), n.proto.title())
}
