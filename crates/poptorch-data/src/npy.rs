//! NumPy's format for one array. npyz handles the header, and the elements are copied in bulk.

use std::io::{Read, Write};
use std::path::Path;

use npyz::{Endianness, NpyHeader, TypeChar, TypeStr, WriterBuilder};
use poptorch_tensor::{DType, Shape, Tensor, TensorType};

use crate::stored::Layout;
use crate::{DataError, FileProblem, write_atomically};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// The most that format version 1 can describe. Only a structured array needs more.
const MAX_HEADER_BYTES: u64 = 1 << 16;

/// NumPy's code for each element type that it shares with us.
const TYPE_CODES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

const STRUCTURED: FileProblem = FileProblem::UnsupportedElements {
    found: "a structured array",
    cure: "save each field as an array of its own with `numpy.savez`",
};

/// Writes `tensor` as an `.npy` file, whole or not at all.
pub fn write_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<(), DataError> {
    let path = path.as_ref();
    let header = header_for(tensor).map_err(|problem| DataError::writing(path, problem))?;
    write_atomically(path, |file| {
        file.write_all(&header)?;
        file.write_all(tensor.bytes())
    })
}

/// The bytes that go before [`Tensor::bytes`] to make an `.npy` file.
pub(crate) fn header_for(tensor: &Tensor) -> Result<Vec<u8>, FileProblem> {
    let dtype = tensor.dtype();
    let (_, code) = TYPE_CODES.iter().find(|(known, _)| *known == dtype).ok_or(FileProblem::NoNumpyType { dtype })?;
    let endianness = if dtype.size() == 1 { Endianness::Irrelevant } else { Endianness::of_machine() };
    let element = format!("{endianness}{code}").parse().expect("the table holds valid codes");
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    let options = npyz::WriteOptions::new_header_only().dtype(npyz::DType::Plain(element)).shape(&shape);
    options.writer(Vec::new()).write_header_only().map_err(FileProblem::Io)
}

/// Reads the header of an array that fills the `length` bytes of `reader`.
pub(crate) fn read_layout(reader: impl Read, length: u64) -> Result<Layout, FileProblem> {
    let mut reader = reader.take(length);
    let header = read_header(&mut reader)?;
    let npyz::DType::Plain(element) = header.dtype() else { return Err(STRUCTURED) };
    let shape: Shape = header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
    let layout = Layout {
        ty: TensorType::new(element_type(&element)?, shape),
        start: length - reader.limit(),
        is_swapped: element.endianness() != Endianness::of_machine(),
        is_fortran: header.order() == npyz::Order::Fortran,
    };
    layout.filling(length)
}

fn read_header(reader: &mut impl Read) -> Result<NpyHeader, FileProblem> {
    let mut header = Vec::new();
    let mut extend = |header: &mut Vec<u8>, count: u64| match reader.take(count).read_to_end(header) {
        Ok(read) if read as u64 == count => Ok(()),
        Ok(_) => Err(FileProblem::damaged("the header is incomplete")),
        Err(error) => Err(FileProblem::decoding(error)),
    };
    extend(&mut header, 8)?;
    match header.strip_prefix(MAGIC) {
        Some([1, 0]) => extend(&mut header, 2)?,
        Some([2 | 3, 0]) => extend(&mut header, 4)?,
        Some(_) => return Err(FileProblem::damaged("the format version is not 1, 2 or 3")),
        None => return Err(FileProblem::Foreign),
    }
    let text_start = header.len();
    let text_length = header[8..].iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    extend(&mut header, text_length.min(MAX_HEADER_BYTES))?;
    screen(&String::from_utf8_lossy(&header[text_start..]))?;
    if text_length > MAX_HEADER_BYTES {
        return Err(FileProblem::damaged("the header is too long"));
    }
    // npyz's own message is a parser's trace of several lines.
    NpyHeader::from_reader(&header[..]).map_err(|_| FileProblem::damaged("the header is malformed"))
}

/// Refuses headers that npyz is not safe on: it recurses into brackets, and multiplies sizes unchecked.
fn screen(text: &str) -> Result<(), FileProblem> {
    if text.contains("'descr': [") {
        return Err(STRUCTURED);
    }
    // One each for the dictionary, the shape, and a date's unit.
    if text.matches(['{', '(', '[']).count() > 3 {
        return Err(FileProblem::damaged("the header is malformed"));
    }
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let product = numbers.try_fold(1_u64, |product, digits| product.checked_mul(digits.parse::<u64>().ok()?.max(1)));
    product.map(drop).ok_or_else(|| FileProblem::damaged("the shape is impossibly large"))
}

fn element_type(element: &TypeStr) -> Result<DType, FileProblem> {
    let code = format!("{}{}", element.type_char(), element.size_field());
    if let Some((dtype, _)) = TYPE_CODES.iter().find(|(_, known)| *known == code) {
        return Ok(*dtype);
    }
    let (found, cure) = match element.type_char() {
        TypeChar::Object => ("pickled Python objects", "make the rows equally long and save `array.astype('float32')`"),
        TypeChar::ByteStr | TypeChar::UnicodeStr => {
            ("strings", "number them, as with `numpy.unique(array, return_inverse=True)`")
        }
        TypeChar::Complex => ("complex numbers", "save `array.real` and `array.imag` instead"),
        TypeChar::DateTime | TypeChar::TimeDelta => ("dates or durations", "save `array.astype('int64')` instead"),
        TypeChar::Float => ("extended-precision floats", "save `array.astype('float64')` instead"),
        _ => ("elements of a type unknown to NumPy, such as bfloat16", "save `array.astype('float32')` instead"),
    };
    Err(FileProblem::UnsupportedElements { found, cure })
}
