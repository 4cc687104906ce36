//! Working out from a table's first rows how it was written.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use super::number::{Decimal, is_missing, is_number};
use super::{Header, TableHints, is_called, records};
use crate::source::Source;
use crate::{FileProblem, TableProblem};

/// Of two that do equally well, the earlier is taken.
const DELIMITERS: [u8; 5] = *b"\t;,| ";
/// For a table of one column, which no cell has.
const NO_DELIMITER: u8 = 0x1f;
const SAMPLE_ROWS: usize = 200;
const SAMPLE_CELLS: usize = 100_000;

#[derive(Clone, Debug)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    /// The header's cells, or as many empty ones as a row has.
    pub(super) names: Vec<String>,
    /// The lines up to this one hold no data.
    pub(super) last_skipped: u64,
}

struct Row {
    line: u64,
    cells: Vec<String>,
    /// Whether spaces part the cells, so that the mark of a comment is a cell of its own.
    is_spaced: bool,
}

/// The first rows under one delimiter.
struct Sample {
    delimiter: u8,
    rows: Vec<Row>,
    /// The commonest number of cells.
    width: usize,
}

impl Dialect {
    pub(super) fn of(source: &Source, hints: &TableHints) -> Result<Self, FileProblem> {
        let sample = Sample::best(source, hints)?;
        let short = sample.short_header().filter(|_| hints.header != Some(Header::Absent) && sample.delimiter == b' ');
        let header = short.map_or_else(|| sample.header(hints), |row| Ok(Some(row)))?;
        let is_title = |row: &&Row| sample.is_title(row) || row.is_remark();
        let last_skipped = header.or_else(|| sample.rows.iter().take_while(is_title).last()).map_or(0, |row| row.line);
        let mut names = header.map_or_else(Vec::new, |row| row.names().map(String::from).collect());
        names.splice(..0, short.map(|_| String::new()));
        names.resize(
            sample.width.max(names.iter().rposition(|name| !name.is_empty()).map_or(0, |at| at + 1)),
            String::new(),
        );
        // Delimiters at the ends of the lines make columns of nothing.
        let data = || sample.rows.iter().filter(|row| row.line > last_skipped);
        while names.last().is_some_and(String::is_empty) && data().all(|row| row.cell(names.len() - 1).is_empty()) {
            names.pop();
        }
        if data().next().is_none() {
            return Err(TableProblem::NoRows.into());
        }
        Ok(Self { delimiter: sample.delimiter, names, last_skipped })
    }

    /// The mark that the first cell of `columns` to show one has.
    pub(super) fn decimal(&self, source: &Source, columns: &[usize]) -> Result<Option<Decimal>, FileProblem> {
        let mut shown = None;
        records::for_each(records::text(source), self.delimiter, |record| {
            let cells =
                columns.iter().filter_map(|&at| record.cells.get(at)).filter(|_| record.line > self.last_skipped);
            let mark_of = |cell: &&str| [Decimal::Point, Decimal::Comma].into_iter().find(|it| it.is_shown_by(cell));
            shown = cells.filter(|cell| cell.contains(['.', ','])).find_map(mark_of);
            Ok(shown.is_none())
        })?;
        // Semicolons are what spreadsheets write where the comma is taken.
        Ok(shown.or((self.delimiter != b';').then_some(Decimal::Point)))
    }
}

impl Row {
    fn cell(&self, at: usize) -> &str {
        self.cells.get(at).map_or("", String::as_str)
    }

    /// `numpy.savetxt` writes its header as a comment.
    fn names(&self) -> impl Iterator<Item = &str> {
        let cells = self.cells.iter().skip(usize::from(self.cell(0) == "#" && self.cells.len() > 1 && self.is_spaced));
        cells.enumerate().map(|(at, cell)| if at == 0 { cell.strip_prefix("# ").unwrap_or(cell) } else { cell })
    }

    fn is_remark(&self) -> bool {
        self.cell(0).starts_with("# ") || (self.cell(0) == "#" && self.is_spaced) || self.cell(0).starts_with("sep=")
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

impl Sample {
    /// Under the delimiter that makes the largest share of the cells numbers.
    fn best(source: &Source, hints: &TableHints) -> Result<Self, FileProblem> {
        let (mut best, mut failure) = (None::<(f64, Self)>, None);
        for delimiter in DELIMITERS.into_iter().chain([NO_DELIMITER]) {
            let sample = match Self::read(records::text(source), delimiter) {
                Ok(sample) => sample,
                Err(problem) => {
                    failure = failure.or(Some(problem));
                    continue;
                }
            };
            let (cells, numbers) = (sample.whole_rows().flat_map(|row| &row.cells).filter(|cell| !cell.is_empty()))
                .fold((0.0, 0.0), |(cells, numbers), cell| (cells + 1.0, numbers + f64::from(is_number(cell))));
            let share = numbers / f64::max(cells, 1.0);
            let is_candidate = match delimiter {
                // Text has spaces too.
                b' ' => sample.width > 1 && share > 0.5 && best.is_none(),
                b',' if hints.decimal == Some(Decimal::Comma) && sample.may_be_one_column() => false,
                NO_DELIMITER => best.is_none() && failure.is_none(),
                _ => sample.width > 1,
            };
            if is_candidate && best.as_ref().is_none_or(|(most, _)| share > *most) {
                best = Some((share, sample));
            }
        }
        best.map(|(_, sample)| sample).ok_or_else(|| failure.unwrap_or(TableProblem::NoRows.into()))
    }

    fn read(text: impl Read, delimiter: u8) -> Result<Self, FileProblem> {
        let (mut rows, mut cells, mut widths) = (Vec::new(), 0, BTreeMap::<usize, usize>::new());
        let read = records::for_each(text, delimiter, |record| {
            cells += record.cells.len();
            *widths.entry(record.cells.len()).or_default() += 1;
            let own = record.cells.into_iter().map(String::from).collect();
            rows.push(Row { line: record.line, cells: own, is_spaced: delimiter == b' ' });
            Ok(rows.len() < SAMPLE_ROWS && (cells < SAMPLE_CELLS || rows.len() < 8))
        });
        let width = widths.into_iter().max_by_key(|&(_, count)| count).map_or(0, |(width, _)| width);
        read.map(|()| Self { delimiter, rows, width })
    }

    fn whole_rows(&self) -> impl DoubleEndedIterator<Item = &Row> {
        self.rows.iter().filter(|row| row.cells.len() == self.width)
    }

    /// Whether each row that commas cut in two is also one number with a decimal comma.
    fn may_be_one_column(&self) -> bool {
        let mut cut = self.rows.iter().filter(|row| row.cells.len() > 1);
        cut.all(|row| Decimal::Comma.read(&row.cells.join(",")).is_some())
    }

    /// The header of R's `write.table`, which has no cell above the rows' numbers.
    fn short_header(&self) -> Option<&Row> {
        let (first, rest) = self.rows.split_first()?;
        let is_numbered = rest.len() > 1 && (1..).zip(rest).all(|(number, row)| row.cell(0) == number.to_string());
        let is_text = !first.cells.iter().any(|cell| is_number(cell)) && !first.is_remark();
        (is_numbered && is_text && first.cells.len() > 1 && first.cells.len() + 1 == self.width).then_some(first)
    }

    /// Text that fills few cells. A row of data with cells missing has a number.
    fn is_title(&self, row: &Row) -> bool {
        2 * row.filled() <= self.width && !row.cells.iter().any(|cell| is_number(cell))
    }

    fn header(&self, hints: &TableHints) -> Result<Option<&Row>, FileProblem> {
        if hints.header == Some(Header::Absent) {
            return Ok(None);
        }
        // The later half is past any title and header.
        let later: Vec<_> = self.whole_rows().rev().take((self.whole_rows().count() / 2).max(1)).collect();
        let count = |at: usize, test: fn(&str) -> bool| later.iter().filter(|row| test(row.cell(at))).count();
        let numeric: Vec<_> = (0..self.width).filter(|&at| 2 * count(at, is_number) > later.len()).collect();
        let used = (0..self.width).filter(|&at| count(at, str::is_empty) < later.len()).count();
        let is_data = |row: &Row| 2 * numeric.iter().filter(|&&at| is_number(row.cell(at))).count() >= numeric.len();
        let is_full = |row: &Row| row.filled() + usize::from(row.cell(0).is_empty()) >= used;
        let first_data = self.rows.iter().position(|row| is_full(row) && is_data(row) && !row.is_remark());
        let candidates = || self.rows.iter().take(first_data.map_or(usize::MAX, |at| at + 1));

        let is_hinted = |name: &str| !is_number(name) && hints.names.iter().any(|hint| is_called(name, hint));
        let is_as_wide = |row: &&Row| row.names().count() == self.width || (is_full(row) && row.filled() <= self.width);
        let mut wide = candidates().filter(is_as_wide).filter(|row| !row.cell(0).starts_with("sep="));
        if let Some(row) = wide.clone().find(|row| row.names().any(is_hinted) && (is_full(row) || !self.is_title(row)))
        {
            return Ok(Some(row));
        }
        let Some(first) = wide.find(|row| is_full(row)) else { return Ok(None) };
        let named = hints.names.iter().filter(|&name| first.cells.contains(name)).collect::<BTreeSet<_>>().len();
        // A title that fills the width is set off by an empty line.
        let is_set_off = |row: &&Row| !is_data(row) && self.rows.iter().all(|other| other.line + 1 != row.line);
        if let Some(row) =
            wide.find(|row| is_full(row) && is_set_off(row) && !row.cells.iter().any(|it| is_missing(it)))
        {
            return Ok(Some(row));
        }
        let recurs = |at: usize| self.rows.iter().filter(|row| row.cell(at) == first.cell(at)).count() > 1;
        let is_stray = |at: usize| !first.cell(at).is_empty() && !recurs(at);
        let is_header = match self.counted_columns(first) {
            _ if hints.header == Some(Header::Present) || named >= (self.width - 1).max(2) => true,
            // pandas names columns 0, 1, 2 and so on, unless it is told their names.
            Some(columns)
                if first.cell(0).is_empty() || columns.clone().all(|at| count(at, has_mark) == later.len()) =>
            {
                true
            }
            Some(columns) if columns.len() > 2 || (columns.len() == 2 && (columns.end..self.width).any(is_stray)) => {
                return Err(TableProblem::MaybeHeader { line: first.line }.into());
            }
            _ if self.may_name_by_numbers(first, &numeric) => {
                return Err(TableProblem::MaybeHeader { line: first.line }.into());
            }
            _ if numeric.is_empty() => self.rows.len() > 1 && !(0..self.width).any(recurs),
            _ => !is_data(first) && !numeric.iter().all(|&at| is_missing(first.cell(at))),
        };
        Ok(is_header.then_some(first))
    }

    /// Whether `first` looks like years or wavelengths: its numbers rise by even steps, as no other row's do, or they
    /// rise beside text that is none of its column's classes.
    fn may_name_by_numbers(&self, first: &Row, numeric: &[usize]) -> bool {
        let steps = |row: &Row| -> Option<Vec<f64>> {
            let values = numeric.iter().map(|&at| Some(Decimal::Point.read(row.cell(at))?.to_f64()));
            let values = values.collect::<Option<Vec<_>>>()?;
            let steps: Vec<_> = values.windows(2).map(|pair| pair[1] - pair[0]).collect();
            (!steps.is_empty() && steps.iter().all(|&step| step > 0.0)).then_some(steps)
        };
        let is_even = |row: &Row| steps(row).is_some_and(|it| it.len() > 2 && it.iter().all(|&step| step == it[0]));
        let others = || self.whole_rows().filter(|row| row.line > first.line);
        let is_no_class = |at: usize| {
            let classes: BTreeSet<_> = others().map(|row| row.cell(at)).collect();
            !classes.contains(first.cell(at)) && 3 * classes.len() <= others().count()
        };
        let has_stray_text = || (0..self.width).any(|at| !numeric.contains(&at) && is_no_class(at));
        others().next().is_some()
            && ((is_even(first) && !others().any(is_even)) || (steps(first).is_some() && has_stray_text()))
    }

    /// The columns, past an empty first one, in which `row` counts from 0 until it has no more numbers.
    fn counted_columns(&self, row: &Row) -> Option<std::ops::Range<usize>> {
        let start = usize::from(row.cell(0).is_empty());
        let end = start + (start..self.width).take_while(|&at| row.cell(at) == (at - start).to_string()).count();
        (end > start && !(end..self.width).any(|at| is_number(row.cell(at)))).then_some(start..end)
    }
}

fn has_mark(cell: &str) -> bool {
    is_number(cell) && cell.contains(['.', ',', 'e', 'E'])
}
