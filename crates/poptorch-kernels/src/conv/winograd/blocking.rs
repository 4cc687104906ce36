//! How a block is cut to fit the caches. No cut changes the order of a sum.

use std::ops::Range;

use super::stack::Stack;
use super::transform::POINTS;
use super::{Direction, SIDE, TAPS};
use crate::gemm::{Ahead, even_part, parts};
use crate::simd::MAX_LANES;
use crate::{Cpu, Scratch};

/// The most channels that are transformed at once.
pub(super) const MAX_RUN: usize = 64;
/// The floats in which operands are rearranged before a transform: the taps of 16 channels, or a tile's input.
const SPARE: usize = MAX_LANES * TAPS * MAX_RUN;
/// A block with no more tiles than this is one band, so nothing is kept from one band to the next.
const FEW_TILES: usize = 72;
/// The tiles of a band when they are a product's rows. With 64 channels they take about 256 KiB.
const BAND_AS_ROWS: usize = 30;
/// The same when they are its depth, which must outweigh loading and storing the sums.
const BAND_AS_DEPTH: usize = 64;
/// Transformed filters that are kept between bands should fit a core's share of the last cache.
const KEPT_BYTES: usize = 4 << 20;
/// One value at every point.
const POINTS_BYTES: usize = POINTS * POINTS * size_of::<f32>();

/// The cuts of the largest block. Smaller ones use the same, so they need no more scratch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocking {
    /// The channels of the first operand that are multiplied at once.
    pub(super) stretch: usize,
    stretches: usize,
    /// The columns of a register tile.
    pub(super) panel: usize,
    /// The columns that go through the epilogue at once, in whole panels.
    pub(super) section: usize,
    /// The columns that share one transform of the input, in whole panels.
    pub(super) group: usize,
    /// The rows of tiles in a band, and the most tiles in each.
    band: [usize; 2],
    /// Whether there may be several bands, so that a whole group's transformed filters are kept.
    keeps: bool,
    finished_floats: usize,
}

/// Rows of tiles that are worked on together. Rows are numbered on from one image to the next.
#[derive(Clone)]
pub(super) struct Band {
    rows: Range<usize>,
    rows_per_image: usize,
    /// The positions across the block that it covers.
    pub(super) across: Range<usize>,
}

/// A block's working memory.
pub(super) struct Buffers<'a> {
    /// Tiles by channels, a stack for each stretch.
    pub(super) inputs: Stack,
    /// Tiles by a panel's columns.
    pub(super) outputs: Stack,
    /// A stretch's channels by a panel's columns; see [`Blocking::slot`].
    pub(super) filters: Stack,
    /// Sums on their way to the epilogue.
    pub(super) finished: *mut f32,
    pub(super) spare: *mut f32,
    pub(super) ahead: Ahead<'a>,
}

impl Blocking {
    /// For tiles that cover `extent`: images, height and width.
    pub(super) fn new(direction: Direction, extent: [usize; 3], channels: usize, columns: usize, cpu: &Cpu) -> Self {
        let (channels, columns) = (channels.max(1), columns.max(1));
        let panel = cpu.tile().1.min(columns.next_multiple_of(cpu.instruction_set().lanes()));
        // One stack of filters takes up to a third of the second-level cache.
        let longest = (cpu.cache_bytes() / 3 / (POINTS_BYTES * panel)).clamp(2 * MAX_LANES, MAX_RUN);
        let stretch = even_part(channels, longest / MAX_LANES * MAX_LANES, MAX_LANES);
        let (rows, across) = ((extent[0] * extent[1].div_ceil(SIDE)).max(1), extent[2].div_ceil(SIDE).max(1));
        let keeps = rows * across > FEW_TILES;
        let (mut band, mut group) = ([rows, across], columns);
        if keeps {
            let tiles = if direction == Direction::FilterGrad { BAND_AS_DEPTH } else { BAND_AS_ROWS };
            let across = even_part(across, tiles, 1);
            band = [even_part(rows, tiles / across, 1), across];
            group = even_part(columns, (KEPT_BYTES / (POINTS_BYTES * channels)).max(MAX_RUN), 1);
        }
        let group = group.next_multiple_of(panel);
        let (section, finished_rows) = match direction {
            Direction::FilterGrad => (panel, stretch * TAPS),
            _ => (group.min(MAX_RUN / panel * panel), band[0] * band[1] * SIDE * SIDE),
        };
        let (stretches, finished_floats) = (channels.div_ceil(stretch), finished_rows * section);
        Self { stretch, stretches, panel, section, group, band, keeps, finished_floats }
    }

    /// The most tiles in a band.
    pub(super) fn tiles(&self) -> usize {
        self.band[0] * self.band[1]
    }

    /// There is at least one, which may be empty.
    pub(super) fn bands(&self, [images, height, width]: [usize; 3]) -> impl Iterator<Item = Band> {
        let ([rows, tiles], rows_per_image) = (self.band, height.div_ceil(SIDE));
        let nothing = (images * height * width == 0).then_some(Band { rows: 0..0, rows_per_image, across: 0..0 });
        let strip = move |across: Range<usize>| {
            parts(0..images * rows_per_image, rows).map(move |rows| Band {
                rows,
                rows_per_image,
                across: across.clone(),
            })
        };
        parts(0..width, tiles * SIDE).flat_map(strip).chain(nothing)
    }

    /// Which stack of filters holds a stretch of the panel that starts at `column` of its group.
    pub(super) fn slot(&self, column: usize, stretch: usize) -> usize {
        if self.keeps { column / self.panel * self.stretches + stretch } else { 0 }
    }

    /// Enough for the buffers and one list of the steps of a depth.
    pub(super) fn scratch_bytes(&self) -> usize {
        let stacks = self.stacks().map(|(stack, count)| stack.floats() * count);
        let floats = stacks.into_iter().chain([self.finished_floats, SPARE]).map(Scratch::bytes_of::<f32>);
        floats.sum::<usize>() + Scratch::bytes_of::<isize>(self.tiles().max(self.stretch)) + Ahead::scratch_bytes()
    }

    /// # Safety
    /// `scratch` is valid, and the part that is taken is used for nothing else.
    pub(super) unsafe fn buffers<'a>(&self, scratch: &mut Scratch) -> Buffers<'a> {
        let [inputs, outputs, filters] = self.stacks().map(|(mut stack, count)| {
            stack.start = scratch.take(stack.floats() * count);
            stack
        });
        let (finished, spare) = (scratch.take(self.finished_floats), scratch.take(SPARE));
        // SAFETY: promised by the caller.
        Buffers { inputs, outputs, filters, finished, spare, ahead: unsafe { Ahead::new(scratch) } }
    }

    /// The shape and the number of the stacks of inputs, outputs and filters.
    fn stacks(&self) -> [(Stack, usize); 3] {
        [
            (Stack::shaped(self.tiles(), self.stretch), self.stretches),
            (Stack::shaped(self.tiles(), self.panel), 1),
            (Stack::shaped(self.stretch, self.panel), self.slot(self.group, 0).max(1)),
        ]
    }
}

impl Band {
    pub(super) fn tiles(&self) -> usize {
        self.rows.len() * self.across.len().div_ceil(SIDE)
    }

    /// The image and the top position of each row of tiles.
    #[inline(always)]
    pub(super) fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        self.rows.clone().map(|row| (row / self.rows_per_image, row % self.rows_per_image * SIDE))
    }

    /// The lines of positions that it covers in images of `height`, numbered on from one image to the next.
    pub(super) fn lines(&self, height: usize) -> Range<usize> {
        let line = |row: usize| row / self.rows_per_image * height + row % self.rows_per_image * SIDE;
        line(self.rows.start)..line(self.rows.end)
    }
}
