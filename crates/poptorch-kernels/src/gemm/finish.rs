//! Simple epilogues, which run on a tile while it is in registers and store it where it belongs.
//!
//! They do the very arithmetic of the routine that they stand for, so a result's bits do not depend on which runs.

use crate::lanes::{Activation, Input, Link, Operation};
use crate::simd::Simd;

/// An operand as a matrix. Distances are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub(crate) start: *mut f32,
    pub(crate) down: isize,
    pub(crate) across: isize,
}

/// An operand that is the same in every row: a vector, or one value.
#[derive(Clone, Copy)]
struct Line {
    start: *const f32,
    is_uniform: bool,
}

/// An operand whose neighbours lie along the rows.
#[derive(Clone, Copy, Default)]
struct Rows {
    start: *mut f32,
    down: isize,
}

/// The stages and the output of one product. Stages run in the order of the fields, so a tile dispatches on nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Finish {
    add: Option<Line>,
    multiply_add: Option<[Line; 2]>,
    /// Whether there is any stage from here to `mask`, all of which are rare or read by rows.
    has_middle: bool,
    multiply: Option<Line>,
    multiply_add_rows: Option<(Line, Rows)>,
    multiply_rows: Option<Rows>,
    add_rows: [Option<Rows>; 2],
    mask: Option<(Rows, Line)>,
    at_least: Option<f32>,
    at_most: Option<f32>,
    /// It takes too many registers, so it runs on the tile when that has just been stored.
    activation: Option<Activation>,
    /// The last operand that is read by rows, if any.
    read: Option<Rows>,
    output: Rows,
}

/// Where a tile lies in its product, and how many of its rows and of its last vector's lanes exist.
#[derive(Clone, Copy)]
pub(crate) struct Spot {
    pub(crate) row: usize,
    pub(crate) column: usize,
    pub(crate) rows: usize,
    pub(crate) lanes: usize,
}

impl Spot {
    /// The lanes that exist of a vector that needs a mask. With 16 lanes a mask costs less than the test for one.
    #[inline(always)]
    fn masked<S: Simd, const VECTORS: usize>(self, vector: usize) -> Option<usize> {
        (vector + 1 == VECTORS && (S::LANES == 16 || self.lanes < S::LANES)).then_some(self.lanes)
    }

    #[inline(always)]
    unsafe fn load<S: Simd, const VECTORS: usize>(self, simd: S, row: *const f32, vector: usize) -> S::Vector {
        // SAFETY: promised to `apply`.
        unsafe {
            match self.masked::<S, VECTORS>(vector) {
                Some(lanes) => simd.load_first(row.add(vector * S::LANES), lanes),
                None => simd.load(row.add(vector * S::LANES)),
            }
        }
    }
}

/// Repeats `$work` for each row of a tile. A loop that the compiler left rolled up would put the tile in memory.
macro_rules! for_each_row {
    (|$row:ident| $work:block) => {
        for_each_row!(|$row| $work, 0 1 2 3 4 5)
    };
    (|$row:ident| $work:block, $($number:literal)*) => {{
        const { assert!(ROWS <= [$($number),*].len()) };
        $(if const { $number < ROWS } {
            let $row = $number % ROWS;
            $work
        })*
    }};
}

impl Finish {
    /// Only stores the sums, in rows that are `pitch` apart.
    pub(crate) fn storing(start: *mut f32, pitch: usize) -> Self {
        Self::only(Rows { start, down: pitch as isize })
    }

    fn only(output: Rows) -> Self {
        Self { output, ..Self::default() }
    }

    /// `None` unless there is a stage for each link, with the `argument`s laid out as they are.
    pub(super) fn new<'a>(
        links: impl Iterator<Item = Link<'a>>,
        argument: impl Fn(usize) -> Matrix,
        output: Matrix,
    ) -> Option<Self> {
        let matrix = |input: Input| match input {
            Input::Argument(number) => argument(number),
            Input::Constant(value) => Matrix { start: std::ptr::from_ref(value).cast_mut(), down: 0, across: 0 },
        };
        let line = |input: Option<Input>| match matrix(input?) {
            Matrix { start, down: 0, across: across @ (0 | 1) } => Some(Line { start, is_uniform: across == 0 }),
            _ => None,
        };
        let constant = |input: Option<Input>| if let Input::Constant(&value) = input? { Some(value) } else { None };
        let as_rows = |Matrix { start, down, across }| (across == 1).then_some(Rows { start, down });
        let (mut finish, mut next) = (Self::only(as_rows(output)?), 0);
        for Link { operation, inputs: [a, b] } in links.filter(|link| link.operation != Operation::Copy) {
            let mut rows = |input: Option<Input>| as_rows(matrix(input?)).inspect(|&rows| finish.read = Some(rows));
            let (stage, ()) = match (operation, line(a), line(b)) {
                (Operation::Add, Some(a), _) if next == 0 => (0, finish.add = Some(a)),
                (Operation::MulAdd, Some(a), Some(b)) => (1, finish.multiply_add = Some([a, b])),
                (Operation::Mul, Some(a), _) => (2, finish.multiply = Some(a)),
                (Operation::MulAdd, Some(a), _) => (3, finish.multiply_add_rows = Some((a, rows(b)?))),
                (Operation::Mul, ..) => (4, finish.multiply_rows = Some(rows(a)?)),
                (Operation::Add, ..) => (next.clamp(5, 6), finish.add_rows[next.clamp(5, 6) - 5] = Some(rows(a)?)),
                (Operation::Masked, _, Some(b)) => (7, finish.mask = Some((rows(a)?, b))),
                (Operation::AtLeast, ..) => (8, finish.at_least = Some(constant(a)?)),
                (Operation::AtMost, ..) => (9, finish.at_most = Some(constant(a)?)),
                (Operation::Activate(activation), ..) => (10, finish.activation = Some(activation)),
                _ => return None,
            };
            next = (stage >= next).then_some(stage + 1)?;
            finish.has_middle |= (2..8).contains(&stage);
        }
        Some(finish)
    }

    /// Starts to fetch the lines that a tile will read and write.
    #[inline(always)]
    pub(crate) fn look_ahead<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S, spot: Spot) {
        self.output.fetch::<S, ROWS, VECTORS>(simd, spot);
        if let Some(read) = self.read {
            read.fetch::<S, ROWS, VECTORS>(simd, spot);
        }
    }

    /// # Safety
    /// Every operand is valid for the rows of the tile that exist, which are at least `ROWS - SPARE`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    pub(crate) unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize, const SPARE: usize>(
        &self,
        simd: S,
        mut tile: [[S::Vector; VECTORS]; ROWS],
        spot: Spot,
    ) {
        macro_rules! each {
            (|$x:ident $(, $line:ident)* $(; $rows:ident)?| $value:expr) => {{
                $(let $line = $line.load::<S, VECTORS>(simd, spot);)*
                for_each_row!(|row| {
                    if true $(&& let Some($rows) = $rows.row::<ROWS, SPARE>(spot, row))? {
                        for vector in 0..VECTORS {
                            let $x = tile[row][vector];
                            $(let $line = $line[vector];)*
                            $(let $rows = spot.load::<S, VECTORS>(simd, $rows, vector);)?
                            tile[row][vector] = simd.settle($value);
                        }
                    }
                });
            }};
        }
        // SAFETY: promised by the caller.
        unsafe {
            if let Some(a) = self.add {
                each!(|x, a| simd.add(x, a));
            }
            if let Some([a, b]) = self.multiply_add {
                each!(|x, a, b| simd.mul_add(x, a, b));
            }
            if self.has_middle {
                if let Some(a) = self.multiply {
                    each!(|x, a| simd.mul(x, a));
                }
                if let Some((a, b)) = self.multiply_add_rows {
                    each!(|x, a; b| simd.mul_add(x, a, b));
                }
                if let Some(a) = self.multiply_rows {
                    each!(|x; a| simd.mul(x, a));
                }
                for &a in self.add_rows.iter().flatten() {
                    each!(|x; a| simd.add(x, a));
                }
                if let Some((a, b)) = self.mask {
                    each!(|x, b; a| simd.zero_where(simd.less_equal(a, b), x));
                }
            }
            if let Some(limit) = self.at_least {
                let limit = simd.splat(limit);
                each!(|x| simd.at_least(x, limit));
            }
            if let Some(limit) = self.at_most {
                let limit = simd.splat(limit);
                each!(|x| simd.at_most(x, limit));
            }
            let output = self.output;
            for_each_row!(|row| {
                if let Some(start) = output.row::<ROWS, SPARE>(spot, row) {
                    for vector in 0..VECTORS {
                        match spot.masked::<S, VECTORS>(vector) {
                            Some(lanes) => simd.store_first(start.add(vector * S::LANES), lanes, tile[row][vector]),
                            None => simd.store(start.add(vector * S::LANES), tile[row][vector]),
                        }
                    }
                }
            });
            if let (Some(activation), Some(corner)) = (self.activation, self.output.row::<ROWS, SPARE>(spot, 0)) {
                activation.apply::<S, VECTORS>(simd, corner, self.output.down, [spot.rows, spot.lanes]);
            }
        }
    }
}

impl Line {
    #[inline(always)]
    unsafe fn load<S: Simd, const VECTORS: usize>(self, simd: S, spot: Spot) -> [S::Vector; VECTORS] {
        // SAFETY: promised to `apply`.
        unsafe {
            if self.is_uniform {
                return [simd.splat(*self.start); VECTORS];
            }
            let mut vectors = [simd.splat(0.0); VECTORS];
            for (at, vector) in vectors.iter_mut().enumerate() {
                *vector = spot.load::<S, VECTORS>(simd, self.start.add(spot.column), at);
            }
            vectors
        }
    }
}

impl Rows {
    /// The start of one row of a tile, if it exists.
    #[inline(always)]
    fn row<const ROWS: usize, const SPARE: usize>(self, spot: Spot, row: usize) -> Option<*mut f32> {
        let corner = self.start.wrapping_offset(spot.row as isize * self.down).wrapping_add(spot.column);
        (row + SPARE < ROWS || row < spot.rows).then_some(corner.wrapping_offset(row as isize * self.down))
    }

    #[inline(always)]
    fn fetch<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S, spot: Spot) {
        let mut start =
            self.start.wrapping_offset(spot.row as isize * self.down).wrapping_add(spot.column).cast_const();
        for _ in 0..ROWS {
            for line in 0..(VECTORS * S::LANES).div_ceil(16) {
                simd.prefetch(start.wrapping_add(line * 16).addr());
            }
            start = simd.pinned(start.wrapping_offset(self.down));
        }
    }
}
