//! Finding what `--labels` names.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use poptorch_data::{DataFile, Labels, TableHints};

use super::join::join;
use super::matching::file_and_key;
use super::{Array, File, Kind, keys, listed, tables};
use crate::args::{TrainingArgs, wrong_call};
use crate::report::harmless;

const USUAL_NAMES: [&str; 2] = ["labels", "label"];

/// The targets, and their classes' names if they were text. A model's `known` classes keep their numbers.
///
/// Without `--labels`, an image folder among `files` gives its classes if they `are_needed`.
pub(super) fn find(
    args: &TrainingArgs,
    files: &mut [File],
    hints: &TableHints,
    known: &[String],
    are_needed: bool,
) -> Result<Option<(Array, Vec<String>)>> {
    let folder = files.iter().find(|file| matches!(file.contents, DataFile::Images(_))).filter(|_| are_needed);
    let (mut array, labels) = match (args.labels.as_deref(), folder) {
        (Some(source), _) => among(source, files, args)?.map_or_else(|| in_own_file(source, files, hints, args), Ok)?,
        (None, Some(folder)) => whole(folder, args, None)?,
        (None, None) => return Ok(None),
    };
    array.check_readable()?;
    if args.text_labels && array.kind == Kind::Array {
        return Err(wrong_call("--text-labels applies only to a table's column; leave it out"));
    }
    let Some(labels) = labels.filter(|labels| labels.classes.is_some()) else { return Ok(Some((array, Vec::new()))) };
    let renumbered = labels.numbered_as(known);
    if renumbered.is_none() && !known.is_empty() {
        tracing::warn!("the labels replace the model's classes, which were {}", harmless(&listed(known)));
    }
    let Labels { values, classes, .. } = renumbered.unwrap_or(labels);
    let classes = classes.unwrap_or_default();
    warn_of_twins(&classes);
    array.rows = values.into();
    Ok(Some((array, classes)))
}

type Found = (Array, Option<Labels>);

/// The array or the columns called `source` in the files of `--input`.
fn among(source: &str, files: &mut [File], args: &TrainingArgs) -> Result<Option<Found>> {
    let mut found: Option<Found> = None;
    for file in files {
        let own = match &file.contents {
            DataFile::Table(table) => {
                let Some(columns) = tables::find_all(table, source)? else { continue };
                let (rows, labels) = tables::labels(table, &columns, args.text_labels)?;
                file.label_columns = columns;
                (Array { key: Some(source.into()), ..file.array(rows, Kind::Table) }, labels)
            }
            _ => match file.arrays().into_iter().find(|array| array.key.as_deref() == Some(source)) {
                Some(array) => (array, None),
                None => continue,
            },
        };
        if let Some((other, _)) = found.as_ref().filter(|(other, _)| other.path != own.0.path) {
            bail!("--labels could be {} or {}; save the labels in a file of their own", other.origin(), own.0.origin());
        }
        found = Some(own);
    }
    Ok(found)
}

fn in_own_file(source: &str, inputs: &[File], hints: &TableHints, args: &TrainingArgs) -> Result<Found> {
    let held = inputs.iter().map(|file| match &file.contents {
        DataFile::Table(table) => tables::describe(table),
        _ => keys(&file.arrays()),
    });
    let held = held.filter(|held| !held.is_empty()).collect::<Vec<_>>().join(" and ");
    ensure!(
        file_and_key(Path::new(source)).0.exists() || held.is_empty(),
        "--labels `{source}` is neither a file nor an array or column of the input files, which hold {held}; \
         check the name"
    );
    let mut hints = hints.clone();
    hints.names.extend(USUAL_NAMES.map(String::from));
    let file = File::open(Path::new(source), &hints)?;
    let folder = inputs.iter().find_map(|input| match &input.contents {
        DataFile::Images(images) => Some(images.files()),
        _ => None,
    });
    let join = match (&file.contents, folder) {
        (DataFile::Table(table), Some(images)) => join(table, images).with_context(|| format!("in `{source}`"))?,
        _ => None,
    };
    let (mut array, mut labels) = whole(&file, args, join.as_ref().map(|join| join.column))?;
    if let Some(join) = join {
        let values = array.rows.select(&join.rows)?;
        labels.iter_mut().for_each(|labels| labels.values = values.clone());
        array.rows = values.into();
    } else if let Some(images) = folder.filter(|images| images.len() > 1) {
        let first: Vec<_> = images.iter().take(3).map(|path| path.display().to_string()).collect();
        tracing::warn!(
            "the labels go to the images in the order of their names, which begin {}; a table with a column of \
             those names would be matched by them",
            harmless(&listed(&first))
        );
    }
    Ok((array, labels))
}

/// The labels of a file that holds nothing else, but perhaps a `key_column`.
fn whole(file: &File, args: &TrainingArgs, key_column: Option<usize>) -> Result<Found> {
    match &file.contents {
        DataFile::Images(images) => {
            let labels = images.labels()?;
            Ok((file.array(labels.values.clone().into(), Kind::Images), Some(labels)))
        }
        DataFile::Table(table) => {
            let named = table.find(USUAL_NAMES[0])?.or(table.find(USUAL_NAMES[1])?);
            let mut columns = named.map_or_else(|| table.data_columns(), |column| vec![column]);
            columns.retain(|&column| Some(column) != key_column);
            let (rows, labels) = tables::labels(table, &columns, args.text_labels)?;
            Ok((file.array(rows, Kind::Table), labels))
        }
        _ => {
            let (mut arrays, path) = (file.chosen_arrays(), file.path.display());
            let known = keys(&arrays);
            if arrays.len() > 1 {
                arrays.retain(|array| array.key.as_deref() == Some("labels"));
            }
            let lone = arrays.pop().with_context(|| {
                format!("`{path}` has no lone array for --labels; give it to --input, and --labels one of its names: {known}")
            });
            Ok((lone?, None))
        }
    }
}

fn warn_of_twins(classes: &[String]) {
    let mut folded: Vec<_> = classes.iter().map(|name| (name.to_lowercase(), name)).collect();
    folded.sort();
    if let Some([(_, first), (_, second)]) = folded.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        let [first, second] = [first, second].map(|name| harmless(name));
        tracing::warn!("`{first}` and `{second}` are two classes; if they are one, spell them alike");
    }
}
