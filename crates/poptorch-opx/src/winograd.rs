//! Cuts for the convolutions that a CPU may compute in Winograd's tiles.
//!
//! That kernel starts its tiles at a block's corner. Positions are therefore cut between tiles only, or the bits of a
//! result would depend on the number of threads. The kernel declines some small shapes, which these cuts suit as well.

use poptorch_primitive::{Computation, Primitive, Product, Window};
use poptorch_program::{CpuTarget, Cut};
use poptorch_tensor::DType;

/// The positions along each side of a tile.
pub(crate) const SIDE: usize = 4;
/// The terms of a filter's gradient that outweigh transforming, writing and adding a partial result.
pub(crate) const PARTIAL_TERMS: usize = 3072;
/// The kernel takes nothing with fewer channels or filters.
const LEAST_CHANNELS: usize = 16;
/// Each block transforms its filters, which costs about as much as multiplying them by this many tiles.
const FILTER_TRANSFORM: f64 = 5.0;
/// Each block transforms its images, which costs about as much as multiplying them by this many filters.
const IMAGE_TRANSFORM: f64 = 7.0;

/// True of everything that the kernel may take.
pub(crate) fn applies(computation: &Computation) -> bool {
    let Primitive::Contraction(contraction) = computation.primitive() else { return false };
    let (conv, other_image) = match &contraction.product {
        Product::Conv(conv) | Product::ConvInputGrad(conv, _) => (conv, &computation.outputs()[0]),
        Product::ConvFilterGrad(conv) => (conv, &computation.inputs()[1]),
        _ => return false,
    };
    let image = &computation.inputs()[0];
    let is_plain = |window: &Window| (window.size, window.stride, window.dilation) == (3, 1, 1);
    (conv.windows.len(), conv.groups, image.dtype, contraction.partials) == (2, 1, DType::F32, None)
        && conv.windows.iter().all(is_plain)
        && image.shape[1].min(other_image.shape[1]) >= LEAST_CHANNELS
}

/// Cuts the result's axes so that the last thread ends soonest, into about `most` blocks at most.
pub(crate) fn cut(product: &Product, cuts: &mut Vec<Cut>, most: usize, cpu: &CpuTarget) {
    let is_filter_grad = matches!(product, Product::ConvFilterGrad(_));
    let (row_axes, column_axis): (&[(usize, usize)], _) =
        if is_filter_grad { (&[(1, 16)], 0) } else { (&[(0, 1), (2, SIDE), (3, SIDE)], 1) };
    let grid = |(row_parts, column_parts): (usize, usize)| {
        let (mut cuts, mut made) = (cuts.clone(), 1);
        cuts[column_axis] = Cut::new(cuts[column_axis].size(), column_parts, cpu.tile.1);
        for &(axis, grain) in row_axes {
            cuts[axis] = Cut::new(cuts[axis].size(), row_parts.div_ceil(made), grain);
            made *= cuts[axis].parts();
        }
        cuts
    };
    let time = |cuts: &Vec<Cut>| {
        let rows: f64 = match is_filter_grad {
            true => cuts[1].longest() as f64 + IMAGE_TRANSFORM,
            false => {
                let tiles = row_axes.iter().map(|&(axis, grain)| cuts[axis].longest().div_ceil(grain) as f64);
                tiles.product::<f64>() + FILTER_TRANSFORM
            }
        };
        let rounds = cuts.iter().map(Cut::parts).product::<usize>().div_ceil(cpu.threads) as f64;
        // More blocks let an early thread help a late one, which is worth a little more transforming.
        (rounds + 0.05) * rows * (cuts[column_axis].longest() as f64 + IMAGE_TRANSFORM)
    };
    let grids = (1..=most).flat_map(|rows| (1..=most / rows).map(move |columns| (rows, columns)));
    if let Some(best) = grids.map(grid).min_by(|a, b| time(a).total_cmp(&time(b))) {
        *cuts = best;
    }
}
