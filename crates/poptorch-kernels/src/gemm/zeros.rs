//! Leaves out the steps of the depth at which a tile's rows are all zero, as masked attention's are in long runs.
//!
//! Zero times a finite number adds nothing, so this changes no bit.

use std::ops::Range;

use super::pack::Panels;
use crate::cpu::TILE_ROWS;
use crate::nest::Offsets;
use crate::simd::{Simd, math};

/// The steps that are left when those at both ends are taken off, in whole vectors.
///
/// # Safety
/// The `rows` are valid to read at every step of the `depth`, and so are the `panels`.
#[inline(always)]
pub(super) unsafe fn useful_steps<S: Simd>(
    simd: S,
    rows: &[*const f32; TILE_ROWS],
    depth: Offsets,
    panels: &Panels,
) -> Range<usize> {
    let all = 0..depth.len();
    // SAFETY: promised by the caller.
    unsafe {
        let is_zero = |step: &isize| rows.iter().all(|row| *row.wrapping_offset(*step) == 0.0);
        if !depth.list.first().is_some_and(is_zero) && !depth.list.last().is_some_and(is_zero) {
            return all;
        }
        let steps = simd.compile(
            #[inline(always)]
            || trimmed(simd, rows, depth),
        );
        if steps != all && panels.are_finite(simd, depth.len()) { steps } else { all }
    }
}

#[inline(always)]
unsafe fn trimmed<S: Simd>(simd: S, rows: &[*const f32; TILE_ROWS], depth: Offsets) -> Range<usize> {
    let are_side_by_side = rows.windows(2).all(|pair| pair[1] == pair[0].wrapping_add(1));
    // The steps that one vector has lanes for are as many vectors as there are rows.
    let corners: [_; TILE_ROWS] = match depth.step {
        Some(1) => *rows,
        Some(step) if step == TILE_ROWS as isize && are_side_by_side => {
            std::array::from_fn(|at| rows[0].wrapping_add(at * S::LANES))
        }
        _ => return 0..depth.len(),
    };
    let mut steps = 0..depth.len();
    macro_rules! are_zero {
        ($first:expr) => {{
            let mut total = simd.splat(0.0);
            for corner in corners {
                // SAFETY: promised to `useful_steps`.
                total = simd.add(total, simd.abs(unsafe { simd.load(corner.wrapping_offset(depth.list[$first])) }));
            }
            math::lanes(simd, total)[..S::LANES].iter().fold(0, |bits, lane| bits | lane.to_bits()) == 0
        }};
    }
    while steps.len() >= S::LANES && are_zero!(steps.end - S::LANES) {
        steps.end -= S::LANES;
    }
    while steps.len() >= S::LANES && are_zero!(steps.start) {
        steps.start += S::LANES;
    }
    steps
}
