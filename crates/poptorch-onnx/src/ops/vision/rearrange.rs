//! Ops that trade channels for positions.

use poptorch_ir::{Builder, Combine};
use poptorch_tensor::Shape;

use super::pad::surround;
use super::sliding::Sweeps;
use super::{count, known_sizes, signed, with};
use crate::node::Node;
use crate::ops::Outputs;

pub(super) fn depth_to_space(n: &mut Node) -> Outputs {
    let ([x], block) = (n.operands()?, count(n, "blocksize", None)?);
    let is_depth_first = n.opset < 11 || n.choice("mode", &["DCR", "CRD"])? == "DCR";
    n.later([x], [], 1, move |g, [x], []| {
        let [batch, depth, height, width] = g.dims_of("the input", x)?;
        if !depth.is_multiple_of(block * block) {
            return Err(g.refuse(format!("{depth} channels do not fill blocks of {block} by {block}")));
        }
        let channels = depth / (block * block);
        let (split, order) = match is_depth_first {
            true => ([batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]),
            false => ([batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]),
        };
        let x = g.reshaped(x, &split)?;
        let y = g.transpose(x, &order)?;
        Ok(vec![g.reshaped(y, &[batch, channels, height * block, width * block])?])
    })
}

pub(super) fn space_to_depth(n: &mut Node) -> Outputs {
    let ([x], block) = (n.operands()?, count(n, "blocksize", None)?);
    let is_depth_first = n.opset < 28 || n.choice("mode", &["DCR", "CRD"])? == "DCR";
    n.later([x], [], 1, move |g, [x], []| {
        let [batch, channels, height, width] = g.dims_of("the input", x)?;
        if !height.is_multiple_of(block) || !width.is_multiple_of(block) {
            return Err(g.refuse(format!("an image of {height} by {width} does not divide into blocks of {block}")));
        }
        let x = g.reshaped(x, &[batch, channels, height / block, block, width / block, block])?;
        let y = g.transpose(x, if is_depth_first { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })?;
        Ok(vec![g.reshaped(y, &[batch, channels * block * block, height / block, width / block])?])
    })
}

pub(super) fn col_to_im(n: &mut Node) -> Outputs {
    let (operands, sweeps) = (n.operands()?, Sweeps::read(n)?);
    n.later(operands, [], 1, move |g, [x, image, block], []| {
        let (image, block) = (known_sizes(g, "image_shape", image)?, known_sizes(g, "block_shape", block)?);
        let (sweeps, [batch, depth, columns]) = (sweeps.over(g, &image, &block)?, g.dims_of("the input", x)?);
        let windows = sweeps.iter().fold(1_usize, |count, sweep| count.saturating_mul(sweep.windows));
        let taps = block.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
        if columns != windows || !depth.is_multiple_of(taps) {
            return Err(g.refuse(format!("the input must have the shape [batch, channels * {taps}, {windows}]")));
        }
        let (mut padded, mut targets) = (vec![batch, depth / taps], sweeps[0].positions(g, 0, image.len())?);
        let mut amounts = vec![0; 2 * (image.len() + 2)];
        for (axis, sweep) in sweeps.iter().enumerate() {
            let (before, after) = sweep.padding;
            padded.push(before + image[axis] + after);
            (amounts[axis + 2], amounts[image.len() + axis + 4]) = (-(before as i64), -(after as i64));
            if axis > 0 {
                let rows = with(g, Builder::mul, targets, padded[axis + 2] as f64)?;
                let positions = sweep.positions(g, axis, image.len())?;
                targets = g.add(rows, positions)?;
            }
        }
        let wide = g.widened(x)?;
        let (targets, dtype) = (g.reshaped(targets, &[taps * windows])?, g.dtype(wide));
        let (values, zeros) =
            (g.reshaped(wide, &[batch, padded[1], taps * windows])?, g.zeros(dtype, &signed(&padded)[..])?);
        let zeros = g.reshaped(zeros, &[batch, padded[1], Shape::from(&padded[2..]).elements()])?;
        let sums = g.scatter(zeros, targets, values, 2, Combine::Add)?;
        let sums = g.reshaped(sums, &padded)?;
        let y = surround(g, sums, &amounts, None)?;
        Ok(vec![g.in_type_of(y, x)?])
    })
}
