//! Tables of text, as spreadsheets, pandas and NumPy write them.

mod dialect;
mod number;
mod records;
mod write;

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};

use poptorch_tensor::{DType, Scalar, Tensor, TensorType};
use tempfile::{SpooledData, SpooledTempFile};

use self::dialect::Dialect;
pub use self::number::Decimal;
use self::number::{is_missing, is_number};
use self::records::Record;
pub use self::write::{Column, write_csv};
use crate::convert::holds;
use crate::rows::IN_MEMORY;
use crate::source::Source;
use crate::stored::Layout;
use crate::{DataError, FileProblem, Labels, Rows, TableProblem};

/// CSV, TSV or the like, whose delimiter, title and header have been found. Columns are known by position, from 0.
#[derive(Clone, Debug)]
pub struct Table {
    source: Source,
    dialect: Dialect,
    decimal: Option<Decimal>,
}

/// What a table's own text may leave in doubt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableHints {
    /// Whether it has a row of names.
    pub header: Option<Header>,
    /// The mark in its numbers.
    pub decimal: Option<Decimal>,
    /// Names that its header is likely to have.
    pub names: Vec<String>,
}

/// Whether a table has a row of names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Header {
    /// Its first full row is that.
    Present,
    /// It has only data.
    Absent,
}

impl Table {
    pub(crate) fn open(source: Source, hints: &TableHints) -> Result<Self, FileProblem> {
        Ok(Self { dialect: Dialect::of(&source, hints)?, source, decimal: hints.decimal })
    }

    /// Each column's name, which is empty if it has none.
    pub fn names(&self) -> &[String] {
        &self.dialect.names
    }

    /// All the columns but the index that pandas and R put in front.
    pub fn data_columns(&self) -> Vec<usize> {
        let names = self.names();
        let is_index = |name: &&String| name.is_empty() || is_called(name.get(..10).unwrap_or(name), "Unnamed: 0");
        let first = names.iter().take_while(is_index).count();
        (if first < names.len() { first } else { 0 }..names.len()).collect()
    }

    /// The column called `name`, in any letter case. It is an error if several are.
    pub fn find(&self, name: &str) -> Result<Option<usize>, DataError> {
        let those = |test: fn(&str, &str) -> bool| -> Vec<_> {
            (0..self.names().len()).filter(|&at| !name.is_empty() && test(&self.names()[at], name)).collect()
        };
        match (&those(|a, b| a == b)[..], &those(is_called)[..]) {
            (&[at], _) | (_, &[at]) => Ok(Some(at)),
            (_, []) => Ok(None),
            _ => Err(self.source.blame(TableProblem::SameName { name: name.into() }.into())),
        }
    }

    /// The matrix of the numbers in `columns`. If it has over 64 MiB, it is streamed from a temporary file.
    ///
    /// # Panics
    /// If there is no such column. So do the other methods that take one.
    pub fn numbers(&self, columns: &[usize], dtype: DType) -> Result<Rows, DataError> {
        self.read_numbers(columns, dtype).map_err(|problem| self.source.blame(problem))
    }

    /// The targets in `column`: numbers if most cells are, as `i64` if all are written so, and otherwise classes.
    pub fn labels(&self, column: usize) -> Result<Labels, DataError> {
        let (mut balance, mut has_fractions, mut first_gap) = (0_i64, false, None);
        let count = |record: &Record| {
            let cell = record.cells[column];
            balance += if is_missing(cell) {
                0
            } else if is_number(cell) {
                1
            } else {
                -1
            };
            has_fractions |= matches!(Decimal::Point.read(cell), None | Some(Scalar::Float(_))) || cell.contains(',');
            if first_gap.is_none() && matches!(cell, "NA" | "N/A" | "n/a" | "nan" | "null" | "NULL" | "?") {
                let cure = "give the row one, remove the row, or take all labels as names";
                first_gap = Some(self.bad_cell(record, column, "stands for a missing label", cure));
            }
            Ok(())
        };
        self.for_each_row(count).map_err(|problem| self.source.blame(problem))?;
        if balance <= 0 {
            return first_gap.map_or_else(|| self.classes(column), |gap| Err(self.source.blame(gap)));
        }
        let numbers = self.numbers(&[column], if has_fractions { DType::F64 } else { DType::I64 })?;
        Ok(Labels { values: numbers.reshape_rows(&[])?.read()?, classes: None })
    }

    /// The targets in `column` as classes, even where they look like numbers.
    pub fn classes(&self, column: usize) -> Result<Labels, DataError> {
        // Each class is numbered as it is met, and again once all are known.
        let (mut met, mut numbers) = (BTreeMap::<String, usize>::new(), Vec::new());
        let note = |record: &Record| {
            let cell = write::unguarded(record.cells[column]);
            if cell.is_empty() || cell.contains('\n') || ["#N/A", "NaN", "<NA>"].contains(&cell) {
                return Err(self.bad_cell(record, column, "is no label", "give the row one, or remove the row"));
            }
            let next = met.len();
            numbers.push(met.get(cell).copied().unwrap_or_else(|| *met.entry(cell.into()).or_insert(next)));
            Ok(())
        };
        self.for_each_row(note).map_err(|problem| self.source.blame(problem))?;
        let mut sorted = vec![0; met.len()];
        (0..).zip(met.values()).for_each(|(position, &first)| sorted[first] = position);
        let values: Vec<i64> = numbers.into_iter().map(|first| sorted[first]).collect();
        Ok(Labels { values: Tensor::new([values.len()], &values)?, classes: Some(met.into_keys().collect()) })
    }

    fn read_numbers(&self, columns: &[usize], dtype: DType) -> Result<Rows, FileProblem> {
        let decimal = self.decimal.map_or_else(|| self.dialect.decimal(&self.source, columns), |it| Ok(Some(it)))?;
        let (mut spool, mut rows, mut bytes) = (BufWriter::new(SpooledTempFile::new(IN_MEMORY)), 0, [0; 8]);
        self.for_each_row(|record| {
            rows += 1;
            columns.iter().try_for_each(|&column| {
                dtype.write(self.number(record, column, decimal, dtype)?, &mut bytes[..dtype.size()]);
                spool.write_all(&bytes[..dtype.size()]).map_err(FileProblem::Temporary)
            })
        })?;
        let ty = TensorType::new(dtype, [rows, columns.len()]);
        match spool.into_inner().map_err(|error| FileProblem::Temporary(error.into()))?.into_inner() {
            SpooledData::InMemory(bytes) => Ok(Tensor::from_bytes(ty, bytes.get_ref())?.into()),
            SpooledData::OnDisk(file) => Layout::plain(ty).rows_in(Source::of(&self.source.path, file)?, IN_MEMORY),
        }
    }

    fn number(
        &self,
        record: &Record,
        column: usize,
        decimal: Option<Decimal>,
        dtype: DType,
    ) -> Result<Scalar, FileProblem> {
        let (cell, mark) = (record.cells[column], decimal.unwrap_or(Decimal::Point));
        let Some(value) = mark.read(cell) else {
            return Err(match is_number(cell) {
                true => self.bad_cell(record, column, "has another decimal mark than the rest", "use one throughout"),
                false => {
                    self.bad_cell(record, column, "is no number", "mend it, remove the row, or leave the column out")
                }
            });
        };
        let is_in_doubt = mark.would_group(cell) || (decimal.is_none() && mark.other().would_group(cell));
        if is_in_doubt && self.decimal.is_none() {
            let (line, column) = (record.line, self.title_of(column));
            return Err(TableProblem::DecimalInDoubt { line, column, cell: cell.into() }.into());
        }
        match holds(dtype, value, dtype.cast(value)) {
            true => Ok(value),
            false => Err(self.bad_cell(
                record,
                column,
                &format!("does not fit the type {dtype}"),
                "mend it, or remove the row",
            )),
        }
    }

    /// Each row of data has a cell for every column.
    fn for_each_row(&self, mut visit: impl FnMut(&Record) -> Result<(), FileProblem>) -> Result<(), FileProblem> {
        let (Dialect { delimiter, last_skipped, .. }, expected) = (&self.dialect, self.names().len());
        records::for_each(records::text(&self.source), *delimiter, |record| {
            if record.line <= *last_skipped {
                return Ok(true);
            }
            if record.cells.get(expected..).is_none_or(|extra| extra.iter().any(|cell| !cell.is_empty())) {
                return Err(TableProblem::Ragged { line: record.line, found: record.cells.len(), expected }.into());
            }
            // Files that were joined repeat their header, which must not become a class.
            if record.cells[..expected] == *self.names() && !record.cells.iter().any(|cell| is_number(cell)) {
                return Err(TableProblem::SecondHeader { line: record.line }.into());
            }
            visit(&record).map(|()| true)
        })
    }

    fn bad_cell(&self, record: &Record, column: usize, fault: &str, cure: &'static str) -> FileProblem {
        let problem = match record.cells[column] {
            "" => "the cell is empty".into(),
            cell => format!("`{}` {fault}", cell.chars().take(40).collect::<String>().escape_debug()),
        };
        TableProblem::Cell { line: record.line, column: self.title_of(column), problem, cure }.into()
    }

    /// As a spreadsheet's user would find it.
    fn title_of(&self, column: usize) -> String {
        match self.names()[column].as_str() {
            "" => (column + 1).to_string(),
            name => format!("{} (`{name}`)", column + 1),
        }
    }
}

fn is_called(name: &str, wanted: &str) -> bool {
    name.chars().flat_map(char::to_lowercase).eq(wanted.trim().chars().flat_map(char::to_lowercase))
}
