//! Folders of images, in the order of torchvision's `ImageFolder`.

mod decode;
mod listing;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{panic, thread};

use poptorch_tensor::{DType, Tensor, TensorType};

pub use self::decode::Framing;
use crate::rows::IN_MEMORY;
use crate::source::Source;
use crate::{DataError, FileProblem, Labels, Rows};

/// The image files below a folder. Each of its own folders is a class. Hidden entries are left out.
#[derive(Clone, Debug)]
pub struct Images {
    folder: PathBuf,
    /// From the folder, in order.
    files: Arc<[PathBuf]>,
    /// The folders in it, each with the number of its images. Loose images come before those.
    classes: Vec<(String, usize)>,
    /// The one image, if that was given in place of a folder.
    lone: Option<Source>,
}

impl Images {
    pub(crate) fn in_folder(folder: &Path) -> Result<Self, DataError> {
        let listing::Listing { files, classes } = listing::list(folder)?;
        match files.is_empty() {
            true => Err(DataError::reading(folder, FileProblem::NoImages)),
            false => Ok(Self { folder: folder.into(), files: files.into(), classes, lone: None }),
        }
    }

    pub(crate) fn lone(source: Source) -> Self {
        Self { folder: PathBuf::new(), files: [source.path.clone()].into(), classes: Vec::new(), lone: Some(source) }
    }

    /// Each image's path from the folder.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Each image's class. Every class must have an image, and every image a class.
    pub fn labels(&self) -> Result<Labels, DataError> {
        if let Some((class, _)) = self.classes.iter().find(|(_, count)| *count == 0) {
            return Err(DataError::reading(&self.folder.join(class), FileProblem::NoImages));
        }
        let numbers = (0..).zip(&self.classes).flat_map(|(number, &(_, count))| std::iter::repeat_n(number, count));
        let numbers: Vec<i64> = numbers.collect();
        if numbers.len() < self.files.len() {
            return Err(DataError::reading(&self.folder.join(&self.files[0]), FileProblem::NoClass));
        }
        let classes = self.classes.iter().map(|(name, _)| name.clone()).collect();
        Ok(Labels { values: Tensor::new([numbers.len()], &numbers)?, classes: Some(classes) })
    }

    /// The height and the width, upright, which all the images must share.
    pub fn size(&self) -> Result<[usize; 2], DataError> {
        let first = self.with_file(0, decode::size)?;
        for row in 1..self.files.len() {
            self.with_file(row, |source| match decode::size(source)? {
                size if size == first => Ok(()),
                size => Err(FileProblem::MixedSizes { size, other: self.files[0].clone(), other_size: first }),
            })?;
        }
        Ok(first)
    }

    /// The pixels, as `u8`. If they come to over 64 MiB, they are decoded as they are needed.
    pub fn pixels(&self, framing: Framing) -> Result<Rows, DataError> {
        let ty = TensorType::new(DType::U8, framing.shape(self.files.len()));
        let (images, is_small) = (self.clone(), ty.bytes()? <= IN_MEMORY);
        let rows = Rows::streamed(ty, move |rows| images.decode(rows, framing));
        Ok(if is_small { rows.read()?.into() } else { rows })
    }

    fn decode(&self, rows: &[usize], framing: Framing) -> Result<Tensor, DataError> {
        let mut tensor = Tensor::zeros(TensorType::new(DType::U8, framing.shape(rows.len())))?;
        let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let (share, width) = (rows.len().div_ceil(threads).max(1), framing.shape(1).elements());
        let work = |rows: &[usize], room: &mut [u8]| {
            let mut pairs = rows.iter().zip(room.chunks_exact_mut(width));
            pairs.try_for_each(|(&row, room)| self.with_file(row, |source| framing.decode(source, room)))
        };
        thread::scope(|scope| {
            let shares = rows.chunks(share).zip(tensor.bytes_mut().chunks_mut(share * width));
            let workers: Vec<_> = shares.map(|(rows, room)| scope.spawn(move || work(rows, room))).collect();
            workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
        Ok(tensor)
    }

    fn with_file<T>(&self, row: usize, work: impl FnOnce(&Source) -> Result<T, FileProblem>) -> Result<T, DataError> {
        let path = self.folder.join(&self.files[row]);
        let open = || Source::of(&path, std::fs::File::open(&path).map_err(FileProblem::Io)?);
        let source = self.lone.clone().map_or_else(open, Ok);
        source.and_then(|source| work(&source)).map_err(|problem| DataError::reading(&path, problem))
    }
}
