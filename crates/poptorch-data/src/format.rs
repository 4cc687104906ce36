//! Telling a file's format from its first bytes.

use crate::{FileProblem, idx, npy};

pub(crate) const SNIFFED_BYTES: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Npy,
    Zip,
    Idx,
    Safetensors,
    Gzip,
    Image,
    Text,
}

/// Files that are mistaken for data: how each starts, what it is, and the cure.
const LOOKALIKES: [(&[u8], &str, &str); 11] = [
    (b"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (b"\x80\x02", PICKLE, UNPICKLE),
    (b"\x80\x03", PICKLE, UNPICKLE),
    (b"\x80\x04", PICKLE, UNPICKLE),
    (b"\x80\x05", PICKLE, UNPICKLE),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook", "save the sheet as CSV"),
    (b"PAR1\x15", "a Parquet file", "save the table as CSV, or its columns with `numpy.savez`"),
    (b"\x89HDF", "an HDF5 file", "save its arrays with `numpy.savez`"),
    (b"<!", "a web page", "download the raw file"),
    (b"\xfd7zXZ", "an xz archive", "unpack it first"),
    (b"\x28\xb5\x2f\xfd", "a zstd archive", "unpack it first"),
];
const PICKLE: &str = "a Python pickle, which is never run";
const UNPICKLE: &str = "save data with `numpy.savez`, and weights with `safetensors.torch.save_file`";

impl Format {
    pub(crate) fn detect(start: &[u8]) -> Result<Self, FileProblem> {
        let is_control = |&byte: &u8| byte < b' ' && !matches!(byte, b'\t' | b'\n' | b'\r');
        let is_text = !start.iter().any(is_control);
        match start {
            [] => Err(FileProblem::Empty),
            _ if start.starts_with(npy::MAGIC) || npy::MAGIC.starts_with(start) => Ok(Self::Npy),
            // Its first bytes are a length, which may look like any other format's.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            // A zip file opens with its first entry, or with its end record if it has none.
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Ok(Self::Zip),
            [0x1f, 0x8b, ..] => Ok(Self::Gzip),
            [0, 0, code, ..] if idx::element_type(*code).is_some() => Ok(Self::Idx),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Ok(Self::Text),
            // Pixels may all happen to be letters.
            [b'P', b'5' | b'6', b'\n', b'#' | b'1'..=b'9', ..] => Ok(Self::Image),
            _ if is_image(start) && !is_text => Ok(Self::Image),
            _ => match LOOKALIKES.iter().find(|(magic, ..)| start.starts_with(magic)) {
                Some(&(_, found, cure)) => Err(FileProblem::Lookalike { found, cure }),
                None if is_text => Ok(Self::Text),
                None => Err(FileProblem::Foreign),
            },
        }
    }
}

/// Whether a file that begins so is an image, if only of a format that cannot be decoded.
pub(crate) fn is_image(start: &[u8]) -> bool {
    const MAGICS: [&[u8]; 5] = [b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*"];
    MAGICS.iter().any(|magic| start.starts_with(magic))
        || matches!(start, [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..] | [b'P', b'4'..=b'6', b'\n', ..])
        || matches!(start.get(8..12), Some(b"WEBP" | b"heic" | b"avif"))
}
