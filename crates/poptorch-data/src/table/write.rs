//! Writing a table that a spreadsheet opens as it was meant.

use std::borrow::Cow;
use std::io::Write;
use std::path::Path;

use csv::WriterBuilder;
use poptorch_tensor::{DType, Scalar, Tensor};

use super::number::is_number;
use crate::{DataError, write_atomically};

/// One or more columns of a table that is to be written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Column {
    /// A name, and a cell of text for each row.
    Text(String, Vec<String>),
    /// A name for each value in a row of the tensor, and the tensor.
    Numbers(Vec<String>, Tensor),
}

/// Writes `columns` side by side, whole or not at all. Tabs part the cells if `path` ends in `.tsv`, and else commas.
///
/// Text that a spreadsheet would take for a formula, a date or another number gets an apostrophe in front, which
/// [`Table`](crate::Table) takes off again. A file that is not all ASCII gets a byte-order mark.
pub fn write_csv(path: impl AsRef<Path>, columns: &[Column]) -> Result<(), DataError> {
    let (first, rows) = columns.first().ok_or(DataError::NoData)?.title_and_rows();
    if let Some((other, other_rows)) = columns.iter().map(Column::title_and_rows).find(|&(_, count)| count != rows) {
        return Err(DataError::RowCounts { first: first.into(), first_rows: rows, other: other.into(), other_rows });
    }
    let is_tsv = path.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tsv"));
    write_atomically(path, |file| {
        if !columns.iter().all(Column::is_ascii) {
            file.write_all("\u{feff}".as_bytes())?;
        }
        let mut writer = WriterBuilder::new().delimiter(if is_tsv { b'\t' } else { b',' }).from_writer(file);
        writer.write_record(columns.iter().flat_map(Column::names).map(|name| guarded(name).into_owned()))?;
        (0..rows).try_for_each(|row| writer.write_record(columns.iter().flat_map(|column| column.cells(row))))?;
        writer.flush()
    })
}

impl Column {
    fn names(&self) -> &[String] {
        match self {
            Self::Text(name, _) => std::slice::from_ref(name),
            Self::Numbers(names, _) => names,
        }
    }

    fn is_ascii(&self) -> bool {
        let cells = if let Self::Text(_, cells) = self { &cells[..] } else { &[] };
        self.names().iter().chain(cells).all(|text| text.is_ascii())
    }

    fn title_and_rows(&self) -> (&str, usize) {
        let rows = match self {
            Self::Text(_, cells) => cells.len(),
            Self::Numbers(names, tensor) => tensor.shape().elements().div_ceil(names.len().max(1)),
        };
        (self.names().first().map_or("", String::as_str), rows)
    }

    fn cells(&self, row: usize) -> Vec<String> {
        let (width, tensor) = match self {
            Self::Text(_, cells) => return vec![guarded(&cells[row]).into()],
            Self::Numbers(names, tensor) => (names.len(), tensor),
        };
        let dtype = tensor.dtype();
        let text = |bytes: &[u8]| match dtype.read(bytes) {
            Scalar::Float(value) if dtype == DType::F64 => format!("{value:?}"),
            Scalar::Float(value) => format!("{:?}", value as f32),
            other => other.to_string(),
        };
        tensor.bytes()[row * width * dtype.size()..].chunks_exact(dtype.size()).take(width).map(text).collect()
    }
}

fn guarded(text: &str) -> Cow<'_, str> {
    if needs_guard(text) { format!("'{text}").into() } else { text.into() }
}

pub(super) fn unguarded(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| needs_guard(text)).unwrap_or(cell)
}

/// A small whole number shows as it is written, so it needs none.
fn needs_guard(text: &str) -> bool {
    let is_plain = text.parse::<u32>().is_ok_and(|number| number.to_string() == text);
    let is_figures = text.contains(|c: char| c.is_ascii_digit()) && !text.contains(char::is_alphabetic);
    let is_formula = text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\'']);
    is_formula || (!is_plain && (is_figures || is_number(text)))
}
