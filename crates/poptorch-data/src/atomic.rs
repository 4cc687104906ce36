//! Writing a file whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Seek};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use crate::{DataError, FileProblem};

/// Replaces the file at `path` with what `write` writes. On any failure the old file stays as it was.
///
/// The new file has the old one's permissions, or else those of any new file. A symbolic link is followed. A device or
/// a pipe is not replaced: it is sent the bytes once they are complete.
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<(), DataError> {
    let path = path.as_ref();
    let written = Destination::find(path).and_then(|destination| {
        match destination {
            Destination::File { target, permissions } => replace(&target, permissions, write),
            Destination::Stream => send(path, write),
        }
        .map_err(FileProblem::Io)
    });
    written.map_err(|problem| DataError::writing(path, problem))
}

/// Finds out ahead of long work whether [`write_atomically`] could write to `path`. Leaves nothing behind.
pub fn check_writable(path: impl AsRef<Path>) -> Result<(), DataError> {
    let path = path.as_ref();
    let checked = Destination::find(path).and_then(|destination| match destination {
        Destination::File { target, .. } => temporary_beside(&target).map(drop).map_err(FileProblem::Io),
        Destination::Stream => Ok(()),
    });
    checked.map_err(|problem| DataError::writing(path, problem))
}

enum Destination {
    /// An ordinary file, with its permissions if it exists.
    File { target: PathBuf, permissions: Option<Permissions> },
    /// Something like `/dev/null`, which a rename would destroy.
    Stream,
}

impl Destination {
    fn find(path: &Path) -> Result<Self, FileProblem> {
        let permissions = match fs::metadata(path) {
            Ok(old) if old.is_dir() => return Err(FileProblem::Folder),
            Ok(old) if !old.is_file() => return Ok(Self::Stream),
            Ok(old) if old.permissions().readonly() => return Err(FileProblem::ReadOnly),
            Ok(old) => Some(old.permissions()),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => None,
            Err(error) => return Err(FileProblem::Io(error)),
        };
        // Unlike `canonicalize`, this follows a link to a file not yet made. `metadata` has already refused cycles.
        let mut target = path.to_owned();
        while let Ok(next) = fs::read_link(&target) {
            target = folder_of(&target).join(next);
        }
        // `file_name` overlooks a final `/` or `/.`.
        let text = target.as_os_str().as_encoded_bytes();
        if !target.file_name().is_some_and(|name| text.ends_with(name.as_encoded_bytes())) {
            return Err(FileProblem::Folder);
        }
        if !folder_of(&target).is_dir() {
            return Err(FileProblem::MissingFolder { folder: folder_of(&target).into() });
        }
        Ok(Self::File { target, permissions })
    }
}

fn replace(
    target: &Path,
    permissions: Option<Permissions>,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let (file, temporary) = match unnamed::create_in(folder_of(target)) {
        Some(file) => (file, None),
        None => temporary_beside(target).map(|(file, temporary)| (file, Some(temporary)))?,
    };
    if let Some(permissions) = permissions {
        file.set_permissions(permissions)?;
    }
    let file = fill(file, write)?;
    file.sync_all()?;
    let link = || made_beside(target, |path| unnamed::link(&file, path)).map(|((), temporary)| temporary);
    temporary.map_or_else(link, Ok)?.persist(target)?;
    // This makes the rename outlast a power cut. Not every system can sync a folder, and the file is whole either way.
    let _ = File::open(folder_of(target)).and_then(|folder| folder.sync_all());
    Ok(())
}

fn send(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<()> {
    let mut staged = fill(tempfile::tempfile()?, write)?;
    staged.rewind()?;
    io::copy(&mut staged, &mut File::options().write(true).open(path)?).map(drop)
}

fn fill(file: File, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<File> {
    let mut writer = BufWriter::new(file);
    write(&mut writer)?;
    Ok(writer.into_inner()?)
}

/// A new file in the same folder, as a rename cannot cross disks. It is removed when its path is dropped.
fn temporary_beside(target: &Path) -> io::Result<(File, TempPath)> {
    // `create_new` gives the usual permissions, where tempfile's own files are private to their owner.
    made_beside(target, |path| File::create_new(path))
}

fn made_beside<T>(target: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, TempPath)> {
    tempfile::Builder::new().prefix(".poptorch-").make_in(folder_of(target), make).map(NamedTempFile::into_parts)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Files that get a name only once they are whole, so that a process which is killed leaves no part of one behind.
#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    /// `None` if the file system cannot do it.
    pub(super) fn create_in(folder: &Path) -> Option<File> {
        let file = open(folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::from(0o666)).ok()?.into();
        Path::new(&handle(&file)).exists().then_some(file)
    }

    pub(super) fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(linkat(CWD, handle(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub(super) fn create_in(_: &Path) -> Option<File> {
        None
    }

    pub(super) fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
