//! Sampling at positions that the graph computes.

use poptorch_ir::{Border, Builder, Composer, GridSample, Interpolation, Nearest, TensorId};

use super::sliding::{Sweep, Sweeps};
use super::{along, count, known_sizes, table, with};
use crate::node::Node;
use crate::ops::layers::sizes;
use crate::ops::{Built, Outputs, one};

pub(super) fn grid_sample(n: &mut Node) -> Outputs {
    let [x, grid] = n.operands()?;
    let modes = if n.opset < 20 { ["bilinear", "nearest", "bicubic"] } else { ["linear", "nearest", "cubic"] };
    let mut sample = GridSample::new(match n.choice("mode", &modes)? {
        "nearest" => Interpolation::Nearest(Nearest::HalfEven),
        "bicubic" | "cubic" => Interpolation::Cubic(-0.75),
        _ => Interpolation::Linear,
    });
    sample = match n.choice("padding_mode", &["zeros", "border", "reflection"])? {
        "zeros" => sample,
        "border" => sample.border(Border::Edge),
        _ => sample.border(Border::Reflect),
    };
    if n.flag("align_corners")? {
        sample = sample.align_corners();
    }
    one(n.grid_sample(x, grid, sample))
}

pub(super) fn affine_grid(n: &mut Node) -> Outputs {
    let (operands, aligns_corners) = (n.operands()?, n.flag("align_corners")?);
    n.later(operands, [], 1, move |g, [theta, size], []| {
        let (size, [batch, rank, columns]) = (known_sizes(g, "size", size)?, g.dims_of("theta", theta)?);
        if size.len() != rank + 2 || size[0] != batch || columns != rank + 1 {
            return Err(g.refuse(format!("the size {size:?} needs a theta of shape [batch, axes, axes + 1]")));
        }
        let (wide, spread) = (g.widened_float(theta)?, [&[batch][..], &vec![1; rank], &[rank]].concat());
        let column = |g: &mut Composer, at: usize| {
            let column = g.slice(wide, [at as i64], [at as i64 + 1], [2], [])?;
            g.reshaped(column, &spread)
        };
        let mut grid = column(g, rank)?;
        for (axis, &count) in size[2..].iter().enumerate() {
            let coordinate = |at: usize| match aligns_corners {
                true => 2.0 * at as f64 / (count.max(2) - 1) as f64 - 1.0,
                false => (2 * at + 1) as f64 / count as f64 - 1.0,
            };
            let coordinates = table(g, g.dtype(wide), &along(rank + 2, axis + 1, count), coordinate)?;
            let direction = column(g, rank - 1 - axis)?;
            let steps = g.mul(coordinates, direction)?;
            grid = g.add(grid, steps)?;
        }
        Ok(vec![g.in_type_of(grid, theta)?])
    })
}

pub(super) fn deform_conv(n: &mut Node) -> Outputs {
    let (operands, optional, sweeps) = (n.operands()?, [n.optional(3), n.optional(4)], Sweeps::read(n)?);
    let (groups, offset_groups) = (count(n, "group", Some(1))?, count(n, "offset_group", Some(1))?);
    let kernel = sizes(n, "kernel_shape", None)?;
    n.later(operands, optional, 1, move |g, [x, filters, offsets], [bias, mask]| {
        let (dims, bank) = (g.dims(x), g.dims(filters));
        let ([batch, channels, image @ ..], [outputs, each, taps @ ..]) = (&dims[..], &bank[..]) else {
            return Err(g.refuse("the input must be [batch, channels, positions…], and the filters of the same rank"));
        };
        let (batch, sweeps) = (*batch, sweeps.over(g, image, taps)?);
        let divides = outputs.is_multiple_of(groups) && channels.is_multiple_of(offset_groups);
        if *channels != each * groups || !divides || kernel.as_ref().is_some_and(|kernel| kernel != taps) {
            return Err(g.refuse("its channels and filters do not fit `group`, `offset_group` and `kernel_shape`"));
        }
        let (windows, taps): (Vec<_>, usize) =
            (sweeps.iter().map(|sweep| sweep.windows).collect(), taps.iter().product());
        let result = |channels: usize| [&[batch, channels][..], &windows].concat();
        let (of_offsets, of_mask) = (result(offset_groups * taps * image.len()), result(offset_groups * taps));
        for (what, x, shape) in
            [("offsets", Some(offsets), of_offsets), ("mask", mask, of_mask), ("bias", bias, vec![*outputs])]
        {
            if x.is_some_and(|x| *g.dims(x) != *shape) {
                return Err(g.refuse(format!("the {what} must have the shape {shape:?}")));
            }
        }
        let (images, count) = (batch * offset_groups, windows.iter().product());
        let (wide, grid) = (g.widened_float(x)?, displaced(g, offsets, images, &sweeps)?);
        let wide = g.reshaped(wide, &[&[images, channels / offset_groups], image].concat())?;
        let mut samples = g.grid_sample(wide, grid, GridSample::new(Interpolation::Linear).in_pixels())?;
        if let Some(mask) = mask {
            let (mask, shape) = (g.widened_float(mask)?, g.dims(samples).with(1, 1));
            let mask = g.reshaped(mask, &shape)?;
            samples = g.mul(samples, mask)?;
        }
        let (samples, filters) =
            (g.reshaped(samples, &[batch, groups, each * taps, count])?, g.widened_float(filters)?);
        let filters = g.reshaped(filters, &[groups, outputs / groups, each * taps])?;
        let y = g.matmul(filters, samples)?;
        let mut y = g.reshaped(y, &result(*outputs))?;
        if let Some(bias) = bias {
            let bias = g.widened_float(bias)?;
            let bias = g.reshaped(bias, &along(dims.rank(), 1, *outputs))?;
            y = g.add(y, bias)?;
        }
        Ok(vec![g.in_type_of(y, x)?])
    })
}

/// The grid `[images, taps…, windows…, coordinates]` of each tap's own position plus its offset.
fn displaced(g: &mut Composer, offsets: TensorId, images: usize, sweeps: &[Sweep]) -> Built {
    let (taps, windows): (Vec<_>, Vec<_>) = sweeps.iter().map(|sweep| (sweep.taps, sweep.windows)).unzip();
    let offsets = g.widened_float(offsets)?;
    let offsets = g.reshaped(offsets, &[images, taps.iter().product(), sweeps.len(), windows.iter().product()])?;
    let mut coordinates = Vec::new();
    for (axis, sweep) in sweeps.iter().enumerate().rev() {
        let offset = g.slice(offsets, [axis as i64], [axis as i64 + 1], [2], [])?;
        let offset = g.reshaped(offset, &[&[images][..], &taps, &windows].concat())?;
        let padded = sweep.positions(g, axis, sweeps.len())?;
        let own = with(g, Builder::sub, padded, sweep.padding.0 as f64)?;
        let own = g.cast_like(own, offset)?;
        let coordinate = g.add(own, offset)?;
        coordinates.push(g.unsqueeze(coordinate, [-1])?);
    }
    g.concat(&coordinates, -1)
}
