//! Choosing a table's columns.

use anyhow::{Context, Result, bail, ensure};
use poptorch_data::{Labels, Rows, Table};
use poptorch_ir::Input;
use poptorch_tensor::DType;

use super::args::DataArgs;
use super::listed;
use super::preprocessing::Recipe;

/// The column with this name, or at this end of the table.
pub(super) fn find(table: &Table, name: &str) -> Result<Option<usize>> {
    Ok(table.find(name)?.or_else(|| match name {
        "first" => table.data_columns().first().copied(),
        "last" | "-1" => table.data_columns().last().copied(),
        _ => None,
    }))
}

/// The column called `names`, or else one for each name in that list.
pub(super) fn find_all(table: &Table, names: &str) -> Result<Option<Vec<usize>>> {
    match find(table, names)? {
        Some(column) => Ok(Some(vec![column])),
        None => names.split(',').map(|name| find(table, name)).collect(),
    }
}

pub(super) fn describe(table: &Table) -> String {
    match table.names().iter().all(String::is_empty) {
        true => format!("{} columns without names, of which `first` and `last` can be chosen", table.names().len()),
        false => format!("the columns {}", listed(table.names().iter().filter(|name| !name.is_empty()))),
    }
}

/// The targets in `columns`, with their classes if they are text.
pub(super) fn labels(table: &Table, columns: &[usize], are_text: bool) -> Result<(Rows, Option<Labels>)> {
    let labels = match *columns {
        [column] if are_text => table.classes(column)?,
        [column] => table.labels(column)?,
        _ if are_text => bail!("--text-labels needs one column of labels; name just one"),
        _ => return Ok((table.numbers(columns, DType::F64)?, None)),
    };
    Ok((labels.values.clone().into(), Some(labels)))
}

/// The numbers that feed `input`, from the columns that are not `taken` as labels. Notes their names in `recipe`.
pub(super) fn features(
    table: &Table,
    taken: &[usize],
    input: &Input,
    args: &DataArgs,
    recipe: &mut Recipe,
) -> Result<Rows> {
    let named = |names: &[String], cure: &str| -> Result<Vec<usize>> {
        let absent = |name| format!("there is no column `{name}`, only {}; {cure}", describe(table));
        names.iter().map(|name| find(table, name)?.with_context(|| absent(name))).collect()
    };
    let has_names = table.names().iter().any(|name| !name.is_empty());
    let ignored = named(&args.ignore_columns, "check --ignore-columns")?;
    let mut columns = match (&args.columns[..], &recipe.columns[..]) {
        ([_, ..], _) => named(&args.columns, "check --columns")?,
        (_, [_, ..]) if has_names => named(&recipe.columns, "the model was trained on it, so add it, or add --raw")?,
        _ => table.data_columns().into_iter().filter(|column| !taken.contains(column)).collect(),
    };
    columns.retain(|column| !ignored.contains(column));
    let names: Vec<_> = columns.iter().map(|&column| table.names()[column].clone()).collect();
    let width = input.dims.iter().skip(1).try_fold(1_usize, |width, dim| width.checked_mul(dim.size()?));
    ensure!(
        !columns.is_empty() && width.is_none_or(|width| width == columns.len()),
        "it has {} columns of data{}, but input `{}` takes {input}; choose them with --columns or --ignore-columns",
        columns.len(),
        if has_names { format!(" ({})", listed(&names)) } else { String::new() },
        input.name
    );
    let are_distinct =
        columns.iter().zip(&names).all(|(&at, name)| table.find(name).is_ok_and(|found| found == Some(at)));
    recipe.columns = if are_distinct { names } else { Vec::new() };
    numbers(table, &columns, input)
}

/// 16-bit floats are rounded only after any scaling.
pub(super) fn numbers(table: &Table, columns: &[usize], input: &Input) -> Result<Rows> {
    Ok(table.numbers(columns, if input.dtype.is_half() { DType::F32 } else { input.dtype })?)
}
