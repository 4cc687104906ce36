//! Finding the images below a folder.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::format::is_image;
use crate::{DataError, FileProblem};

/// A file with one of these is an image, and an error if it cannot be decoded. Others are told by their contents.
const EXTENSIONS: [&str; 10] = ["bmp", "gif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"];

#[derive(Default)]
pub(super) struct Listing {
    pub(super) files: Vec<PathBuf>,
    pub(super) classes: Vec<(String, usize)>,
}

pub(super) fn list(folder: &Path) -> Result<Listing, DataError> {
    let (mut listing, mut found) = (Listing::default(), Vec::new());
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry.path())) {
        let entry = match entry {
            Err(error) if error.path().is_some_and(|path| path != folder && is_hidden(path)) => continue,
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                return Err(DataError::reading(&path, FileProblem::Io(error.into())));
            }
            Ok(entry) => entry,
        };
        if entry.depth() == 1 && entry.file_type().is_dir() {
            listing.classes.push((entry.file_name().to_string_lossy().into_owned(), 0));
        } else if is_image_file(&entry) {
            let class = listing.classes.len().checked_sub(1).filter(|_| entry.depth() > 1);
            class.into_iter().for_each(|class| listing.classes[class].1 += 1);
            found.push((class, entry.path().strip_prefix(folder).expect("the walk stays below it").to_owned()));
        }
    }
    // torchvision sorts folders by their paths as text, and lists a folder's files before those of its folders.
    found.sort_by_cached_key(|(class, file)| (*class, file.parent().map(|parent| parent.as_os_str().to_owned())));
    listing.files = found.into_iter().map(|(_, file)| file).collect();
    Ok(listing)
}

/// Archives made on macOS unpack with a folder of resource forks.
fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX")
}

fn is_image_file(entry: &DirEntry) -> bool {
    let is_named_so =
        |extension: &std::ffi::OsStr| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known));
    let starts_so = || {
        let mut start = Vec::new();
        File::open(entry.path()).and_then(|file| file.take(16).read_to_end(&mut start)).is_ok() && is_image(&start)
    };
    entry.file_type().is_file() && (entry.path().extension().is_some_and(is_named_so) || starts_so())
}
