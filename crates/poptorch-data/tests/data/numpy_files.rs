//! Reading what NumPy wrote (see `fixtures/make.py`), and writing the same.

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use poptorch_data::{Contents, DataError, read_tensors, write_npy, write_npz};
use poptorch_tensor::{DType, Tensor, TensorType};

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub(crate) fn counting(dtype: DType) -> Tensor {
    Tensor::new([2, 3, 4], &(0..24).collect::<Vec<i64>>()).unwrap().cast(dtype).unwrap()
}

fn named(path: &Path) -> Vec<(String, Tensor)> {
    let Contents::Named(tensors) = read_tensors(path).unwrap() else { panic!("{path:?} has no names") };
    tensors
}

fn read_bytes(bytes: &[u8]) -> Result<Contents, DataError> {
    let mut file = tempfile::Builder::new().suffix("-data.bin").tempfile().unwrap();
    file.write_all(bytes).unwrap();
    read_tensors(file.path())
}

fn npy_with_shape(shape: &str) -> Vec<u8> {
    let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes()].concat()
}

pub(crate) fn zip_of(name: &str, bytes: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(bytes).unwrap();
    archive.finish().unwrap().into_inner()
}

#[test]
fn every_type_is_read_in_either_byte_and_axis_order() {
    let tensors = named(&fixture("types.npz"));
    assert_eq!(tensors.len(), 2 * (DType::ALL.len() - 1));
    for (name, tensor) in tensors {
        assert_eq!(tensor, counting(name.split(' ').next().unwrap().parse().unwrap()), "{name}");
    }
}

#[test]
fn every_header_version_is_read_whatever_the_extension() {
    for name in ["version1.npy", "version2.npy", "version3.npy"] {
        let contents = read_bytes(&fs::read(fixture(name)).unwrap()).unwrap();
        assert_eq!(contents, Contents::Single(counting(DType::F32)), "{name}");
    }
}

#[test]
fn zip64_scalars_empty_arrays_and_untidy_booleans_are_read() {
    let expected = [
        ("scalar".to_owned(), Tensor::scalar(DType::F64, -2.5)),
        ("empty".to_owned(), Tensor::zeros(TensorType::new(DType::I32, [0, 3])).unwrap()),
        ("mask".to_owned(), Tensor::from_bools([3], &[false, true, true]).unwrap()),
    ];
    assert_eq!(named(&fixture("zip64.npz")), expected);
}

#[test]
fn unreadable_files_are_named_with_a_cure() {
    for (name, expected) in [
        ("pickled.npy", "pickled Python objects, which a tensor cannot; make the rows"),
        ("strings.npy", "strings, which a tensor cannot; number them"),
        ("strings.npz", "array `labels`: it holds strings"),
        ("complex.npy", "complex numbers, which a tensor cannot; save `array.real`"),
        ("dates.npy", "dates or durations"),
        ("structured.npy", "a structured array, which a tensor cannot; save each field"),
        ("absent.npy", "no such file; check the path"),
        ("make.py", "not one that is read here; save arrays with"),
        (".", "names a folder"),
    ] {
        let message = read_tensors(fixture(name)).unwrap_err().to_string();
        assert!(message.contains(fixture(name).to_str().unwrap()) && message.contains(expected), "{message}");
    }
}

#[test]
fn headers_are_not_trusted() {
    let promise = npy_with_shape("(1000000000,)");
    let mut lying_zip = zip_of("x.npy", &promise);
    let directory = lying_zip.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    for at in [22, directory + 24] {
        lying_zip[at..at + 4].copy_from_slice(&(4_000_000_000 + promise.len() as u32).to_le_bytes());
    }
    for (case, bytes, expected) in [
        ("empty", vec![], "the file is empty"),
        ("no data", promise, "promises 4000000000 bytes of data but 0 follow"),
        ("two arrays", fs::read(fixture("version1.npy")).unwrap().repeat(2), "224 bytes follow"),
        ("overflow", npy_with_shape("(0, 99999999999, 99999999999)"), "impossibly large"),
        ("negative", npy_with_shape("(-1,)"), "malformed"),
        ("nested", npy_with_shape(&"(".repeat(50_000)), "malformed"),
        ("long header", [b"\x93NUMPY\x02\x00\xff\xff\xff\xff", &[b' '; 70_000][..]].concat(), "too long"),
        ("future version", b"\x93NUMPY\x04\x00".to_vec(), "format version"),
        ("lying zip", lying_zip, "array `x`: it is damaged or cut short (it claims more bytes"),
        ("checkpoint", zip_of("model/data.pkl", b"\x80\x02"), "not NumPy's"),
    ] {
        let message = read_bytes(&bytes).unwrap_err().to_string();
        assert!(message.contains("-data.bin") && message.contains(expected), "{case}: {message}");
    }
}

#[test]
fn a_file_cut_anywhere_is_an_error() {
    for name in ["version1.npy", "version2.npy", "zip64.npz"] {
        let bytes = fs::read(fixture(name)).unwrap();
        for length in 4..bytes.len() {
            let message = read_bytes(&bytes[..length]).unwrap_err().to_string();
            assert!(message.contains("cut short"), "{name} at {length}: {message}");
        }
    }
}

#[test]
fn a_flipped_bit_in_an_archive_never_changes_a_value() {
    let stored = fs::read(fixture("zip64.npz")).unwrap();
    let deflated = zip_of("x.npy", &fs::read(fixture("version1.npy")).unwrap());
    for bytes in [stored, deflated] {
        let Ok(Contents::Named(original)) = read_bytes(&bytes) else { panic!("the archive is sound") };
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << (at % 8);
            if let Ok(Contents::Named(tensors)) = read_bytes(&damaged) {
                assert!(tensors.iter().all(|(_, read)| original.iter().any(|(_, old)| old == read)), "byte {at}");
            }
        }
    }
}

#[test]
fn what_is_written_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    let mut tensors = [named(&fixture("types.npz")), named(&fixture("zip64.npz"))].concat();
    for (name, tensor) in &tensors {
        write_npy(&path, tensor).unwrap();
        assert_eq!(read_tensors(&path).unwrap(), Contents::Single(tensor.clone()), "{name}");
    }
    for name in ["/fc/Gemm_output_0", "../x", "a\\b", "C:/x", "folder/", "größe", "y.npy", ""] {
        tensors.push((name.into(), counting(DType::F32)));
    }
    for tensors in [tensors, vec![]] {
        write_npz(&path, tensors.clone()).unwrap();
        assert_eq!(named(&path), tensors);
    }
}

#[test]
fn what_numpy_could_not_load_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    let (plain, bf16, long) = (counting(DType::F32), counting(DType::BF16), "x".repeat(1 << 16));
    for (result, expected) in [
        (write_npy(&path, &bf16), "NumPy has no bf16 type; cast"),
        (write_npz(&path, [("x", &plain), ("y", &bf16)]), "array `y`: NumPy has no bf16"),
        (write_npz(&path, [("x", &plain), ("x", &plain)]), "array `x`: its name is used twice"),
        (write_npz(&path, [("x", &plain), ("x.npy", &plain)]), "confuse"),
        (write_npz(&path, [("x.npy", &plain), ("x", &plain)]), "confuse"),
        (write_npz(&path, [("a\0b", &plain)]), "NUL"),
        (write_npz(&path, [(long, &plain)]), "too long"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(!path.exists());
}
