//! Weights in a file of their own.

use std::fs;
use std::path::Path;

use poptorch_compiler::{DType, Tensor};
use poptorch_onnx::{Export, OnnxModel};
use poptorch_tests::{Case, floats};

#[test]
fn a_named_data_file_is_written_with_its_model_or_not_at_all() {
    let mut g = Case::new(DType::F32);
    let (x, w) = (g.x(&[300]), g.w(&[300]));
    g.mul(x, w).and_then(|y| g.output("y", y)).unwrap();
    let (folder, weight) = (tempfile::tempdir().unwrap(), |seed| floats(DType::F32, &[300], seed));
    let (path, data) = (folder.path().join("new.onnx"), folder.path().join("w.bin"));
    let holds = |expected: Tensor| {
        let graph = OnnxModel::open(&path).unwrap().graph().unwrap();
        assert_eq!(graph.states().next().unwrap().1.value().unwrap(), expected);
        assert_eq!(fs::read(&data).unwrap(), expected.bytes());
    };
    Export::new(g.graph()).weights([("w0", &weight(1))]).data_file(Some("w.bin".as_ref())).save(&path).unwrap();
    holds(weight(1));

    let template = OnnxModel::open(&path).unwrap().without_weights(["w0"]);
    let save =
        |path: &Path, file: &Path, seed| template.clone().data_file(Some(file)).save(path, [("w0", &weight(seed))]);
    save(&path, &data, 2).unwrap();
    for outside in ["../w.bin", "new.onnx", "."] {
        let message = save(&path, outside.as_ref(), 3).unwrap_err().to_string();
        assert!(message.contains("another file in the model's folder"), "{message}");
    }
    save(&path, "absent/w.bin".as_ref(), 3).unwrap_err();
    fs::create_dir(folder.path().join("taken")).unwrap();
    save(&folder.path().join("taken"), &data, 3).unwrap_err();
    holds(weight(2));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
}
