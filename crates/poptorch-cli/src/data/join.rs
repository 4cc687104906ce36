//! Finding images in a table, by their names.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use poptorch_data::Table;

/// Where a table names the images.
pub(super) struct Join {
    pub(super) column: usize,
    /// Each image's row.
    pub(super) rows: Vec<usize>,
}

/// By the first column that has their paths or names, with or without the extensions, if there is one beside others.
pub(super) fn join(table: &Table, images: &[PathBuf]) -> Result<Option<Join>> {
    for column in (0..table.names().len()).filter(|_| table.names().len() > 1) {
        let Ok(cells) = table.classes(column) else { continue };
        let (names, numbers) = (cells.classes.unwrap_or_default(), cells.values.values::<i64>()?);
        let mut rows_of = HashMap::<&str, Vec<usize>>::new();
        let paths: Vec<_> = names.iter().map(|name| name.replace('\\', "/")).collect();
        for (row, &number) in numbers.iter().enumerate() {
            endings(&paths[number as usize]).for_each(|ending| rows_of.entry(ending).or_default().push(row));
        }
        let find = |image: &Path| endings(&image.to_string_lossy().replace('\\', "/")).find_map(|it| rows_of.get(it));
        // Numbers may be the stems of a few names by chance.
        let has_stems = names.len() == numbers.len() && !table.names()[column].is_empty();
        let find_stem = |image: &Path| find(&image.with_extension("")).filter(|_| has_stems);
        let found: Vec<_> = images.iter().map(|image| find(image).or_else(|| find_stem(image))).collect();
        if images.iter().all(|image| find(image).is_none()) && 2 * found.iter().flatten().count() <= images.len() {
            continue;
        }
        let row_of = |(image, rows): (&PathBuf, Option<&Vec<usize>>)| match rows.map_or(&[][..], Vec::as_slice) {
            [row] => Ok(*row),
            rows => bail!("the image `{}` has {} rows; give each image one", image.display(), rows.len()),
        };
        let rows = images.iter().zip(found).map(row_of).collect::<Result<Vec<_>>>()?;
        let used = rows.iter().collect::<HashSet<_>>().len();
        ensure!(used == rows.len(), "several images have the same name; name each with its folder");
        if used < numbers.len() {
            tracing::warn!("{} rows of the labels name no image, and are not used", numbers.len() - used);
        }
        return Ok(Some(Join { column, rows }));
    }
    Ok(None)
}

/// `path`, and what is left of it after each folder.
fn endings(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('/').map(|(at, _)| &path[at + 1..]))
}
