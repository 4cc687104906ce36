//! MNIST's format: two zeros, a type, a rank, and then the sizes and the elements, both big-endian.

use std::io::Read;

use poptorch_tensor::{DType, Shape, TensorType};

use crate::FileProblem;
use crate::stored::Layout;

pub(crate) fn element_type(code: u8) -> Option<DType> {
    let types =
        [(8, DType::U8), (9, DType::I8), (11, DType::I16), (12, DType::I32), (13, DType::F32), (14, DType::F64)];
    types.into_iter().find(|&(known, _)| known == code).map(|(_, dtype)| dtype)
}

/// Reads the header of an array that fills the `length` bytes of `reader`.
pub(crate) fn read_layout(reader: impl Read, length: u64) -> Result<Layout, FileProblem> {
    let mut reader = reader.take(length);
    let mut word = || {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| bytes).map_err(|_| FileProblem::damaged("the header is incomplete"))
    };
    let [_, _, code, rank] = word()?;
    let shape = (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<Shape, FileProblem>>()?;
    let ty = TensorType::new(element_type(code).ok_or(FileProblem::Foreign)?, shape);
    let layout =
        Layout { ty, start: length - reader.limit(), is_swapped: cfg!(target_endian = "little"), is_fortran: false };
    layout.filling(length)
}
