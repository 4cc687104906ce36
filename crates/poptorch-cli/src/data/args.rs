//! The flags that say how data is to be read.

use clap::{Args, ValueEnum};
use poptorch_data::{DataError, Decimal, FileProblem, Header, TableHints, TableProblem};

use crate::args::values::{finite, positive, share};

#[derive(Args)]
#[command(next_help_heading = "Preparing data")]
pub(crate) struct DataArgs {
    /// Divide the data by this, such as 255 for pixels [default: 255 for image files, otherwise 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) divide_by: Option<f64>,
    /// Then subtract this: one number, or one for each channel or column
    #[arg(long, value_name = "M,..", value_delimiter = ',', value_parser = finite, allow_hyphen_values = true)]
    pub(super) mean: Vec<f64>,
    /// Then divide by this: one number, or one for each channel or column
    #[arg(long, value_name = "S,..", value_delimiter = ',', value_parser = positive)]
    pub(super) std: Vec<f64>,
    /// Keep images' proportions and take this share of their middle, such as 0.875 [default: stretch them]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub(super) crop: Option<f64>,
    /// Feed these columns of a table, in this order [default: all but the labels and an unnamed index]
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', conflicts_with = "ignore_columns")]
    pub(super) columns: Vec<String>,
    /// Leave out these columns of a table. `first` and `last` name columns too
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    pub(super) ignore_columns: Vec<String>,
    /// Whether tables have a row of names [default: as their first rows show]
    #[arg(long)]
    header: Option<Answer>,
    /// The decimal mark in tables [default: as their cells show]
    #[arg(long)]
    decimal: Option<Mark>,
    /// Do not apply the preprocessing that was saved with the model
    #[arg(long)]
    pub(super) raw: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Answer {
    Yes,
    No,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mark {
    Point,
    Comma,
}

impl DataArgs {
    /// `names` are likely to be in a header, besides those that the flags give.
    pub(super) fn hints<'a>(&'a self, names: impl Iterator<Item = &'a str>) -> TableHints {
        let mut hints = TableHints::default();
        hints.header = self.header.map(|answer| if answer == Answer::Yes { Header::Present } else { Header::Absent });
        hints.decimal = self.decimal.map(|mark| if mark == Mark::Point { Decimal::Point } else { Decimal::Comma });
        hints.names = self.columns.iter().chain(&self.ignore_columns).cloned().chain(names.map(String::from)).collect();
        hints
    }

    pub(super) fn scaling_flag(&self) -> Option<&'static str> {
        first_given([
            ("--divide-by", self.divide_by.is_some()),
            ("--mean", !self.mean.is_empty()),
            ("--std", !self.std.is_empty()),
        ])
    }

    pub(super) fn table_flag(&self) -> Option<&'static str> {
        first_given([
            ("--columns", !self.columns.is_empty()),
            ("--ignore-columns", !self.ignore_columns.is_empty()),
            ("--header", self.header.is_some()),
            ("--decimal", self.decimal.is_some()),
        ])
    }

    /// One of the flags that were given, if any was.
    pub(crate) fn any_given(&self) -> Option<&'static str> {
        let others = [("--crop", self.crop.is_some()), ("--raw", self.raw)];
        self.scaling_flag().or(self.table_flag()).or(first_given(others))
    }
}

pub(crate) fn first_given<const N: usize>(flags: [(&'static str, bool); N]) -> Option<&'static str> {
    flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
}

/// How the cure that `error` ends in is spelt here, as the library knows of no flags.
pub(crate) fn advice(error: &anyhow::Error) -> &'static str {
    let Some(DataError::Read { problem, .. }) = error.downcast_ref() else { return "" };
    match problem {
        FileProblem::MixedSizes { .. } => ", with --shape",
        FileProblem::Table(problem) => match &**problem {
            TableProblem::DecimalInDoubt { .. } => ", with --decimal point or --decimal comma",
            TableProblem::MaybeHeader { .. } => ", with --header yes or --header no",
            TableProblem::Cell { cure, .. } if cure.ends_with("column out") => {
                " with --ignore-columns; if it holds the labels, --text-labels reads them as names"
            }
            TableProblem::Cell { cure, .. } if cure.ends_with("as names") => " with --text-labels",
            _ => "",
        },
        _ => "",
    }
}
