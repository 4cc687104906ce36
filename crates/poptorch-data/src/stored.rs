//! An array's elements as a file has them, read whole or a few rows at a time.

use std::io::{Read, Write};

use poptorch_tensor::{DType, Tensor, TensorError, TensorType};

use crate::source::Source;
use crate::{FileProblem, Rows};

/// The rows of an array in Fortran order that are rearranged at a time.
const BAND_BYTES: usize = 32 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) ty: TensorType,
    /// Where the elements begin.
    pub(crate) start: u64,
    /// Whether their bytes are in the other order than this machine's.
    pub(crate) is_swapped: bool,
    /// Whether the first axis varies fastest.
    pub(crate) is_fortran: bool,
}

impl Layout {
    /// Row-major, in this machine's byte order, from the start of a file.
    pub(crate) fn plain(ty: TensorType) -> Self {
        Self { ty, start: 0, is_swapped: false, is_fortran: false }
    }

    /// A header is believed, and memory taken, only if the elements end where the `length` bytes do.
    pub(crate) fn filling(self, length: u64) -> Result<Self, FileProblem> {
        match (self.ty.bytes()? as u64, length - self.start) {
            (expected, found) if found < expected => Err(FileProblem::Truncated { expected, found }),
            (expected, found) if found > expected => Err(FileProblem::TrailingBytes { extra: found - expected }),
            _ => Ok(self),
        }
    }

    /// Whether it is small enough to keep in `memory` bytes, or has no rows to stream.
    pub(crate) fn fits_in(&self, memory: usize) -> bool {
        self.ty.shape.is_empty() || self.ty.bytes().is_ok_and(|bytes| bytes <= memory)
    }

    /// The whole array, from a `reader` that has come to its elements.
    pub(crate) fn read(&self, mut reader: impl Read) -> Result<Tensor, FileProblem> {
        let mut tensor = Tensor::zeros(self.ty.clone())?;
        reader.read_exact(tensor.bytes_mut()).map_err(FileProblem::decoding)?;
        self.tidy(&mut tensor);
        Ok(if self.is_fortran { to_row_major(&tensor)? } else { tensor })
    }

    /// The array in `source`: in memory if it has at most `memory` bytes, and otherwise left there.
    pub(crate) fn rows_in(self, source: Source, memory: usize) -> Result<Rows, FileProblem> {
        if self.fits_in(memory) {
            let mut reader = source.reader();
            reader.seek_relative(self.start as i64).map_err(FileProblem::Io)?;
            return Ok(self.read(reader)?.into());
        }
        if self.is_fortran {
            return Self::plain(self.ty.clone()).rows_in(self.rearranged(&source)?, memory);
        }
        Ok(Rows::streamed(self.ty.clone(), move |rows| self.gather(&source, rows).map_err(|it| source.blame(it))))
    }

    fn gather(&self, source: &Source, rows: &[usize]) -> Result<Tensor, FileProblem> {
        let mut tensor = Tensor::zeros(self.of_rows(rows.len()))?;
        let (width, mut room) = (self.of_rows(1).bytes()?, tensor.bytes_mut());
        let read = rows.chunk_by(|first, next| first + 1 == *next).try_for_each(|run| {
            let part = room.split_off_mut(..run.len() * width).expect("the runs make up the rows");
            source.read_at(self.start + run[0] as u64 * width as u64, part)
        });
        source.check_unchanged().and(read)?;
        self.tidy(&mut tensor);
        Ok(tensor)
    }

    /// A row-major copy in a temporary file, as each row is spread over the whole of `source`.
    fn rearranged(&self, source: &Source) -> Result<Source, FileProblem> {
        let (rows, size) = (self.ty.shape[0], self.ty.dtype.size());
        let band = (BAND_BYTES / self.of_rows(1).bytes()?).max(1);
        let mut file = tempfile::tempfile().map_err(FileProblem::Temporary)?;
        for first in (0..rows).step_by(band) {
            let count = band.min(rows - first);
            let mut part = Tensor::zeros(self.of_rows(count))?;
            for (column, run) in part.bytes_mut().chunks_exact_mut(count * size).enumerate() {
                source.read_at(self.start + ((column * rows + first) * size) as u64, run)?;
            }
            self.tidy(&mut part);
            file.write_all(to_row_major(&part)?.bytes()).map_err(FileProblem::Temporary)?;
        }
        Source::of(&source.path, file)
    }

    fn of_rows(&self, rows: usize) -> TensorType {
        TensorType::new(self.ty.dtype, self.ty.shape.with(0, rows))
    }

    fn tidy(&self, tensor: &mut Tensor) {
        let size = tensor.dtype().size();
        if size > 1 && self.is_swapped {
            tensor.bytes_mut().chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        if tensor.dtype() == DType::Bool {
            // NumPy takes any byte but 0 as true.
            tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }
}

/// Reorders a tensor whose bytes were stored with the first axis varying fastest.
fn to_row_major(stored: &Tensor) -> Result<Tensor, TensorError> {
    let (shape, size, source) = (stored.shape(), stored.dtype().size(), stored.bytes());
    let strides: Vec<_> = (0..shape.rank()).map(|axis| size * shape[..axis].iter().product::<usize>()).collect();
    let mut tensor = Tensor::zeros(stored.ty().clone())?;
    let (mut index, mut offset) = (vec![0; shape.rank()], 0);
    for element in tensor.bytes_mut().chunks_exact_mut(size) {
        element.copy_from_slice(&source[offset..][..size]);
        for axis in (0..shape.rank()).rev() {
            if index[axis] + 1 < shape[axis] {
                index[axis] += 1;
                offset += strides[axis];
                break;
            }
            offset -= index[axis] * strides[axis];
            index[axis] = 0;
        }
    }
    Ok(tensor)
}
