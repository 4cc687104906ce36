//! Safetensors files, against the library's own reader and writer, and damaged.

use std::fs;

use poptorch_data::{read_safetensors, read_weights, write_safetensors};
use poptorch_tensor::{DType, Tensor, TensorType};
use safetensors::SafeTensors;

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn every_type_and_shape_survives_and_is_aligned() {
    let shapes: [&[usize]; 3] = [&[], &[1, 3], &[0, 2]];
    let tensor = |dtype, shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|at: usize| (at as f64 * 1.5).into());
        (
            format!("{dtype}/{}", shape.len() + shape.iter().sum::<usize>()),
            Tensor::from_scalars(TensorType::new(dtype, shape), values).unwrap(),
        )
    };
    let mut tensors: Vec<_> =
        DType::ALL.iter().flat_map(|&dtype| shapes[..2].iter().map(move |shape| tensor(dtype, shape))).collect();
    tensors.push(tensor(DType::F32, shapes[2]));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("all.safetensors");
    write_safetensors(&path, tensors.iter().map(|(name, tensor)| (name, tensor))).unwrap();

    let bytes = fs::read(&path).unwrap();
    let theirs = SafeTensors::deserialize(&bytes).unwrap();
    for (name, tensor) in &tensors {
        let view = theirs.tensor(name).unwrap();
        assert_eq!(view.dtype().to_string().to_lowercase(), tensor.dtype().name());
        assert_eq!((view.shape(), view.data()), (&tensor.shape()[..], tensor.bytes()), "{name}");
        assert!((view.data().as_ptr().addr() - bytes.as_ptr().addr()).is_multiple_of(tensor.dtype().size()), "{name}");
    }
    fs::write(&path, safetensors::serialize(theirs.tensors(), None).unwrap()).unwrap();
    let found = read_safetensors(&path).unwrap();
    assert!(found.len() == tensors.len() && tensors.iter().all(|tensor| found.contains(tensor)));
}

#[test]
fn a_damaged_file_is_an_error_that_says_how() {
    let entry = |dtype: &str, shape: &str, offsets: &str| {
        format!(r#"{{"w":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}}}"#)
    };
    let (good, folder) = (file(&entry("F32", "2", "0,8"), &[0; 8]), tempfile::tempdir().unwrap());
    let path = folder.path().join("bad.safetensors");
    for (bytes, expected) in [
        (Vec::new(), "the file is empty"),
        (b"PK\x03\x04 and the rest of a checkpoint".to_vec(), "not a safetensors file; save the weights with"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
        (good[..20].to_vec(), "its header claims 54 bytes"),
        (good[..good.len() - 1].to_vec(), "promises 8 bytes of data but 7 follow"),
        ([&good[..], &[0]].concat(), "1 bytes follow the last tensor"),
        ([&[0xff; 4], &good[4..]].concat(), "its header claims"),
        ([&[0xff; 8], &good[8..]].concat(), "not a safetensors file"),
        (file("{]", &[]), "damaged"),
        (file(&entry("F32", "3", "0,8"), &[0; 8]), "damaged"),
        (file(&entry("F32", "1", "4,8"), &[0; 8]), "damaged"),
        (file(&entry("U8", "1099511627776", "0,1099511627776"), &[]), "cut short"),
        (file(&entry("F8_E4M3", "2", "0,2"), &[0; 2]), "array `w`: it holds floats of 8 bits or fewer"),
    ] {
        fs::write(&path, bytes).unwrap();
        let error = read_safetensors(&path).unwrap_err().to_string();
        assert!(error.contains("bad.safetensors") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_name_that_the_format_cannot_hold_writes_nothing() {
    let (tensor, folder) = (Tensor::scalar(DType::F32, 1.0), tempfile::tempdir().unwrap());
    for (names, expected) in [(["a", "a"], "is used twice"), (["a", "__metadata__"], "is reserved")] {
        let error = write_safetensors(folder.path().join("w"), names.map(|name| (name, &tensor))).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn shards_are_read_through_their_index_or_their_folder() {
    let (folder, [a, b]) = (tempfile::tempdir().unwrap(), [1.0, 2.0].map(|value| Tensor::scalar(DType::BF16, value)));
    write_safetensors(folder.path().join("1.safetensors"), [("a", &a)]).unwrap();
    write_safetensors(folder.path().join("2.safetensors"), [("b", &b)]).unwrap();
    let index = folder.path().join("model.safetensors.index.json");
    let list =
        |second: &str| fs::write(&index, format!(r#"{{"weight_map": {{"a": "1.safetensors", {second}}}}}"#)).unwrap();
    list(r#""b": "2.safetensors""#);
    for path in [&index, folder.path()] {
        assert_eq!(read_safetensors(path).unwrap(), [("a".into(), a.clone()), ("b".into(), b.clone())]);
    }
    for (second, expected) in [
        (r#""b": "3.safetensors""#, "3.safetensors`: there is no such file"),
        (r#""b": "1.safetensors""#, "on where `b` is"),
        (r#""b": "../2.safetensors""#, "the shard of `b` is not beside it"),
    ] {
        list(second);
        let error = read_safetensors(&index).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn wrappers_prefixes_go_and_tied_names_come_back() {
    let header = r#"{"__metadata__":{"format":"pt","module._orig_mod.head":"module._orig_mod.embed"},
        "module._orig_mod.embed":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}"#;
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, file(header, &[7])).unwrap();
    for wanted in [&["embed", "head"][..], &["head"], &["embed"], &["_orig_mod.embed"], &["module._orig_mod.embed"]] {
        let expected: Vec<_> = wanted.iter().map(|&name| (name.into(), Tensor::scalar(DType::U8, 7.0))).collect();
        assert_eq!(read_weights(&path, |name| wanted.contains(&name)).unwrap(), expected);
    }
}
