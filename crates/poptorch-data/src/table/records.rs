//! From a file's bytes to its rows of cells.

use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::source::Source;
use crate::{FileProblem, TableProblem};

/// A quote that is never closed makes one row of all the rest.
const LONGEST_ROW: u64 = 16 << 20;

/// A row that is not blank, with its cells trimmed.
pub(super) struct Record<'a> {
    /// Its last line, counted from 1.
    pub(super) line: u64,
    pub(super) cells: Vec<&'a str>,
}

/// The file as UTF-8, in which every line ends with a line feed.
pub(super) fn text(source: &Source) -> impl Read {
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source.reader());
    LineFeeds { inner: decoded, is_after_return: false }.chain(&b"\n"[..])
}

/// Shows `visit` each row of `text`, until it returns `false`.
pub(super) fn for_each(
    text: impl Read,
    delimiter: u8,
    mut visit: impl FnMut(Record) -> Result<bool, FileProblem>,
) -> Result<(), FileProblem> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).terminator(Terminator::Any(b'\n')).has_headers(false).flexible(true);
    let (mut reader, mut record) =
        (builder.from_reader(Ending { inner: text.take(LONGEST_ROW), is_reached: false }), ByteRecord::new());
    while reader.read_byte_record(&mut record).map_err(|error| FileProblem::decoding(error.into()))? {
        let line = reader.position().line() - 1;
        // Only an open quote lets a row run into the end of the text.
        if reader.get_ref().is_reached {
            return Err(TableProblem::Endless { line: record.position().map_or(line, csv::Position::line) }.into());
        }
        reader.get_mut().inner.set_limit(LONGEST_ROW);
        let cells = record.iter().map(|cell| str::from_utf8(cell).map(trimmed));
        let mut cells = cells.collect::<Result<Vec<_>, _>>().map_err(|_| TableProblem::Encoding { line })?;
        if delimiter == b' ' {
            cells.retain(|cell| !cell.is_empty());
        }
        if cells.iter().any(|cell| !cell.is_empty()) && !visit(Record { line, cells })? {
            break;
        }
    }
    Ok(())
}

/// After a space, the parser takes a quote for part of the cell.
fn trimmed(cell: &str) -> &str {
    let bare = cell.trim();
    let unquoted = bare.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).filter(|_| cell.starts_with(' '));
    unquoted.map_or(bare, str::trim)
}

/// Notes when its reader has no more to give.
struct Ending<R> {
    inner: R,
    is_reached: bool,
}

impl<R: Read> Read for Ending<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.inner.read(bytes).inspect(|&count| self.is_reached = count == 0)
    }
}

/// The parser counts only line feeds as lines.
struct LineFeeds<R> {
    inner: R,
    is_after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.inner.read(bytes)?, 0);
            for at in 0..count {
                let byte = bytes[at];
                if !(std::mem::replace(&mut self.is_after_return, byte == b'\r') && byte == b'\n') {
                    bytes[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
