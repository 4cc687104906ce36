//! The forms that data takes, and files that are not what they should be.

use std::fs;

use poptorch_tensor::f16;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

#[test]
fn typed_fields_hold_data_too() {
    let empty = |dtype| described("w", dtype, &[2]);
    for (tensor, expected) in [
        (TensorProto { float_data: vec![1.5, -2.0], ..empty(DType::F32) }, Tensor::new([2], &[1.5_f32, -2.0])),
        (TensorProto { double_data: vec![0.1, 2.0], ..empty(DType::F64) }, Tensor::new([2], &[0.1, 2.0])),
        (TensorProto { int64_data: vec![i64::MIN, 2], ..empty(DType::I64) }, Tensor::new([2], &[i64::MIN, 2])),
        (TensorProto { uint64_data: vec![u64::MAX, 2], ..empty(DType::U64) }, Tensor::new([2], &[u64::MAX, 2])),
        (TensorProto { int32_data: vec![-3, 2], ..empty(DType::I8) }, Tensor::new([2], &[-3_i8, 2])),
        (TensorProto { int32_data: vec![0, 1], ..empty(DType::Bool) }, Tensor::from_bools([2], &[false, true])),
        (
            TensorProto { int32_data: vec![0x3c00, 0xc000], ..empty(DType::F16) },
            Tensor::new([2], &[1.0, -2.0].map(f16::from_f32)),
        ),
    ] {
        let graph = Model::new(13).stored(tensor).node("y = Identity(w)").graph();
        assert_eq!(graph.evaluate(&[]).unwrap().outputs[0].1, expected.unwrap());
    }
}

#[test]
fn a_shape_without_its_data_takes_no_memory() {
    for dims in [vec![1 << 40], vec![i64::MAX, i64::MAX], vec![-1], vec![3]] {
        let tensor = TensorProto { dims, ..stored("w", &filled(&[2], 1.0)) };
        assert_mentions(&Model::new(13).stored(tensor).node("y = Relu(w)").error(), &["not valid", "`w`"]);
    }
}

#[test]
fn an_initializer_that_is_also_an_input_need_not_be_given() {
    let model = Model::new(8).input("x", "2").input("w", "2").initializer("w", &floats(&[2], &[2.0, 3.0]));
    assert_eq!(run(&model.node("y = Mul(x,w)").graph(), &filled(&[2], 2.0)), floats(&[2], &[4.0, 6.0]));
}

/// `y = x * w`, with `w` in another file.
pub(super) fn with_external_data(entries: &[(&str, &str)]) -> Model {
    let external_data = entries.iter().map(|(key, value)| entry(key, value)).collect();
    let tensor = TensorProto { external_data, data_location: Some(1), ..described("w", DType::F32, &[2]) };
    Model::new(13).input("x", "2").stored(tensor).node("y = Mul(x,w)")
}

#[test]
fn external_data_is_read_from_the_models_folder_alone() {
    let root = tempfile::tempdir().unwrap();
    let (folder, elsewhere) = (root.path().join("model"), root.path().join("other.bin"));
    fs::create_dir_all(folder.join("parts")).unwrap();
    for file in [&folder.join("parts/w.bin"), &elsewhere] {
        fs::write(file, floats(&[3], &[1.0, 2.0, 3.0]).bytes()).unwrap();
    }
    let load = |entries: &[_]| load(&with_external_data(entries).write(&folder));
    let here = ("location", "parts/w.bin");
    for (entries, expected) in [(&[here][..], [1.0, 2.0]), (&[here, ("offset", "4"), ("length", "8")], [2.0, 3.0])] {
        assert_eq!(run(&load(entries).unwrap(), &filled(&[2], 1.0)), floats(&[2], &expected));
    }
    for (entries, expected) in [
        (&[("location", "gone.bin")][..], &["gone.bin", "copy that file"][..]),
        (&[("location", "parts")], &["parts", "not an ordinary file"]),
        (&[here, ("offset", "8")], &["w.bin", "has 12 bytes", "ends at byte 16"]),
        (&[here, ("length", "18446744073709551615")], &["w.bin", "cut short"]),
        (&[here, ("length", "4")], &["`w`", "does not fit"]),
        (&[here, ("offset", "-1")], &["offset `-1`"]),
        (&[], &["does not name the file"]),
        (&[("location", "../other.bin")], &["outside the model's folder"]),
        (&[("location", elsewhere.to_str().unwrap())], &["outside the model's folder"]),
    ] {
        assert_mentions(&load(entries).unwrap_err().to_string(), expected);
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_only_to_where_the_model_is() {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| root.path().join(name));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let model = with_external_data(&[("location", "w.bin")]);
    fs::write(blobs.join("hash"), filled(&[2], 3.0).bytes()).unwrap();
    symlink("../blobs/hash", snapshot.join("w.bin")).unwrap();
    symlink(model.write(&blobs), snapshot.join("cached.onnx")).unwrap();
    assert_eq!(run(&load(&snapshot.join("cached.onnx")).unwrap(), &filled(&[2], 1.0)), filled(&[2], 3.0));
    assert_mentions(&load(&model.write(&snapshot)).unwrap_err().to_string(), &["outside the model's folder"]);
}

#[test]
fn other_files_are_named_with_a_cure() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.onnx");
    assert_mentions(&load(&path).unwrap_err().to_string(), &["net.onnx", "no such file"]);
    assert_mentions(&load(folder.path()).unwrap_err().to_string(), &["names a folder"]);
    for (contents, expected) in [
        (&b""[..], "is empty"),
        (b"a,b\n1,2\n", "not an ONNX model"),
        (b"PK\x03\x04\0\0\x08\x08", "torch.onnx.export"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x3a\xff\xff\xff\xff\xff\xff\xff\x7f", "cut short"),
    ] {
        fs::write(&path, contents).unwrap();
        assert_mentions(&load(&path).unwrap_err().to_string(), &["net.onnx", expected]);
    }
}

#[test]
fn damaged_files_never_panic() {
    let model = Model::new(18).input("x", "n,1,4,4").initializer("w", &filled(&[2, 1, 3, 3], 0.5));
    let model = model.initializer("one", &filled(&[2], 1.0)).initializer("shape", &ints(&[0, -1]));
    let nodes = [
        "a = Conv(x,w,one) kernel_shape=[3,3] pads=[1,1,1,1] strides=[1,1] group=1",
        "v = Identity(one)",
        "b = BatchNormalization(a,one,one,one,v) epsilon=0.5",
        "c = MaxPool(b) kernel_shape=[2,2] dilations=[2,2] ceil_mode=1",
        "d = Reshape(c,shape)",
        "e,f = Split(d) axis=1 num_outputs=2",
        "g = Gemm(e,f) transB=1",
        "h = Pad(g,pads)",
        "y = Softmax(h) axis=-1",
    ];
    let bytes = nodes.into_iter().fold(model.initializer("pads", &ints(&[0, 1, 0, 1])), Model::node).0.encode_to_vec();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged.onnx");
    let loads = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let graph = load(&path).inspect_err(|error| assert_mentions(&error.to_string(), &["damaged.onnx"]));
        graph.is_ok_and(|graph| graph.specialise(&[("x", "f32[2,1,4,4]".parse().unwrap())]).is_ok())
    };
    assert!(loads(&bytes));
    assert_eq!((0..bytes.len()).find(|&length| loads(&bytes[..length])), None);
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let survivors = (0..5000).filter(|_| {
        let mut damaged = bytes.clone();
        (0..random.random_range(1..4)).for_each(|_| damaged[random.random_range(0..bytes.len())] = random.random());
        loads(&damaged)
    });
    assert!((1..5000).contains(&survivors.count()), "a changed weight still loads, and a changed name does not");
}
