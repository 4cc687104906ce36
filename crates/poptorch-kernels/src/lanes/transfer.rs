//! Between an operand's memory and a slot.

use poptorch_tensor::DType;

use super::{Chunk, Plane, Values};
use crate::half;
use crate::simd::{Simd, memory};

/// Whether an operand's neighbours lie down the plane's rows, not along them.
#[inline(always)]
pub(super) fn is_crosswise(plane: Plane, operand: usize) -> bool {
    plane.rows.strides[operand] == 1 && plane.rows.size > 2 && plane.columns.strides[operand].abs() > 1
}

/// A row of a broadcast operand, by its start, stride and length, and how often a slot holds it.
#[derive(Clone, Copy)]
pub(super) struct Repetition {
    row: (*mut u8, isize, usize),
    times: usize,
}

impl Repetition {
    #[inline(always)]
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.row == other.row && self.times >= other.times
    }
}

/// One chunk of one operand.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) start: *mut u8,
    dtype: DType,
    row_stride: isize,
    column_stride: isize,
    is_crosswise: bool,
}

impl Place {
    #[inline(always)]
    pub(super) fn new(plane: Plane, operand: usize, dtype: DType, chunk: Chunk) -> Self {
        let (row_stride, column_stride) = (plane.rows.strides[operand], plane.columns.strides[operand]);
        let offset = chunk.row as isize * row_stride + chunk.column as isize * column_stride;
        let start = plane.corners[operand].wrapping_offset(offset * dtype.size() as isize);
        Self { start, dtype, row_stride, column_stride, is_crosswise: is_crosswise(plane, operand) }
    }

    /// Whether it is laid out as a slot is, so that instructions can use it where it lies.
    #[inline(always)]
    pub(super) fn is_dense(&self, chunk: Chunk) -> bool {
        let rows_touch = chunk.height == 1 || self.row_stride == chunk.pitch as isize;
        self.dtype == DType::F32 && self.column_stride == 1 && chunk.width == chunk.pitch && rows_touch
    }

    #[inline(always)]
    pub(super) fn is_uniform(&self) -> bool {
        self.row_stride == 0 && self.column_stride == 0
    }

    /// What a slot holds after loading `chunk`, if that is one row again and again.
    #[inline(always)]
    pub(super) fn repeated(&self, chunk: Chunk) -> Option<Repetition> {
        (self.row_stride == 0)
            .then_some(Repetition { row: (self.start, self.column_stride, chunk.width), times: chunk.height })
    }

    #[inline(always)]
    fn row<T>(&self, row: usize) -> *mut T {
        self.start.wrapping_offset(row as isize * self.row_stride * self.dtype.size() as isize).cast()
    }

    /// # Safety
    /// The chunk is valid to read, and `slot` holds its rows.
    #[inline(always)]
    pub(super) unsafe fn load<S: Simd>(&self, simd: S, Chunk { height, width, pitch, .. }: Chunk, slot: *mut f32) {
        // SAFETY: promised by the caller.
        unsafe {
            if self.dtype != DType::F32 {
                simd.compile(
                    #[inline(always)]
                    || {
                        for row in 0..height {
                            self.convert_row(row, width, slot.add(row * pitch), S::LANES);
                        }
                    },
                );
            } else if self.is_crosswise {
                simd.compile(
                    #[inline(always)]
                    || memory::transpose(simd, (self.row(0), self.column_stride), (height, width), (slot, pitch)),
                );
            } else {
                for row in 0..height {
                    memory::gather(simd, self.row(row), self.column_stride, width, slot.add(row * pitch));
                }
            }
        }
    }

    /// Fills whole vectors, the last by repeating its last value.
    #[inline(always)]
    unsafe fn convert_row(&self, row: usize, width: usize, to: *mut f32, lanes: usize) {
        // SAFETY: promised to `load`.
        unsafe {
            let (from, size) = (self.row::<u8>(row), self.dtype.size());
            let (values, padding) =
                std::slice::from_raw_parts_mut(to, width.next_multiple_of(lanes)).split_at_mut(width);
            match self.dtype {
                DType::Bool => self.widen(row, values, |x: u8| f32::from(x != 0)),
                DType::U8 => self.widen(row, values, |x: u8| f32::from(x)),
                DType::F16 => self.widen(row, values, half::from_f16),
                DType::BF16 => self.widen(row, values, half::from_bf16),
                DType::F64 => self.widen(row, values, |x: f64| x as f32),
                DType::I8 => self.widen(row, values, |x: i8| f32::from(x)),
                DType::U16 => self.widen(row, values, |x: u16| f32::from(x)),
                DType::I16 => self.widen(row, values, |x: i16| f32::from(x)),
                DType::I32 => self.widen(row, values, |x: i32| x as f32),
                DType::I64 => self.widen(row, values, |x: i64| x as f64 as f32),
                dtype => (0..).zip(values.iter_mut()).for_each(|(column, value)| {
                    let from = from.offset(column * self.column_stride * size as isize);
                    *value = DType::F32.cast(dtype.read(std::slice::from_raw_parts(from, size))).to_f64() as f32;
                }),
            }
            padding.fill(values[width - 1]);
        }
    }

    /// A loop of its own for neighbouring elements lets the compiler vectorise it.
    #[inline(always)]
    unsafe fn widen<T: Copy>(&self, row: usize, values: &mut [f32], convert: impl Fn(T) -> f32) {
        let from = self.row::<T>(row);
        // SAFETY: promised to `load`.
        unsafe {
            if self.column_stride == 1 {
                let elements = std::slice::from_raw_parts(from, values.len());
                for (value, &element) in values.iter_mut().zip(elements) {
                    *value = convert(element);
                }
            } else {
                for (column, value) in values.iter_mut().enumerate() {
                    *value = convert(*from.offset(column as isize * self.column_stride));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn narrow<T>(&self, chunk: Chunk, values: Values, convert: impl Fn(f32) -> T) {
        let moves = usize::from(values.step != 0);
        for row in 0..chunk.height {
            // SAFETY: promised to `store`.
            unsafe {
                let (from, to) = (values.start.add(row * chunk.pitch * moves), self.row::<T>(row));
                if self.column_stride == 1 && moves == 1 {
                    for at in 0..chunk.width {
                        to.add(at).write(convert(*from.add(at)));
                    }
                } else {
                    for at in 0..chunk.width {
                        to.offset(at as isize * self.column_stride).write(convert(*from.add(at * moves)));
                    }
                }
            }
        }
    }

    /// # Safety
    /// The chunk is valid to write, and is of booleans or of floats no wider than `f32`. `values` holds its rows.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd>(&self, simd: S, chunk: Chunk, values: Values) {
        if self.dtype != DType::F32 {
            return simd.compile(
                #[inline(always)]
                // SAFETY: promised by the caller.
                || unsafe {
                    match self.dtype {
                        DType::F16 => self.narrow(chunk, values, half::to_f16),
                        DType::BF16 => self.narrow(chunk, values, half::to_bf16),
                        _ => self.narrow(chunk, values, |x| u8::from(x != 0.0)),
                    }
                },
            );
        }
        let Chunk { height, width, pitch, .. } = chunk;
        let moves = usize::from(values.step != 0);
        for row in 0..height {
            // SAFETY: promised by the caller.
            unsafe {
                let (from, to) = (values.start.add(row * pitch * moves), self.row::<f32>(row));
                memory::for_each_vector::<S, 1>(
                    width,
                    [self.column_stride],
                    #[inline(always)]
                    |at, lanes, [stride]| {
                        let value = simd.load(from.add(at as usize * moves));
                        memory::store(simd, to.offset(at * stride), stride, lanes, value);
                    },
                );
            }
        }
    }
}
