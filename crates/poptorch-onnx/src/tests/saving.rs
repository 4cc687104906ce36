use std::fs;

use prost::encoding::{fixed32, string, uint64};

use super::files::with_external_data;
use super::*;

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = entries.collect();
    names.sort();
    names
}

#[test]
fn unknown_fields_survive_at_every_level() {
    fn mark(message: &mut impl Message, text: &str) -> Vec<u8> {
        let mut fields = Vec::new();
        string::encode(900, &text.to_owned(), &mut fields);
        uint64::encode(901, &u64::MAX, &mut fields);
        fixed32::encode(902, &7, &mut fields);
        message.merge(&fields[..]).unwrap();
        fields
    }
    let mut model = Model::new(13).input("x", "2").initializer("w", &filled(&[2], 1.0)).node("y = Mul(x,w)");
    let marks = [
        mark(&mut model.0, "model"),
        mark(model.0.graph.as_mut().unwrap(), "graph"),
        mark(&mut model.0.main_mut().node[0], "node"),
        mark(&mut model.0.main_mut().initializer[0], "weight"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.onnx");
    model.open().save(&path, [("w", &filled(&[2], 5.0))]).unwrap();
    let saved = fs::read(&path).unwrap();
    assert!(marks.iter().all(|mark| saved.windows(mark.len()).any(|bytes| bytes == mark)));
    assert_eq!(run(&load(&path).unwrap(), &filled(&[2], 2.0)), filled(&[2], 10.0));
}

#[test]
fn saving_beside_or_over_the_input_spoils_neither() {
    let folder = tempfile::tempdir().unwrap();
    let (data, beside) = (folder.path().join("model.onnx.data"), folder.path().join("new.onnx"));
    fs::write(&data, filled(&[2], 3.0).bytes()).unwrap();
    let original = with_external_data(&[("location", "model.onnx.data")]).write(folder.path());
    let weight_in = |path: &Path| run(&load(path).unwrap(), &filled(&[2], 1.0));

    let model = OnnxModel::open(&original).unwrap();
    model.save(&beside, []).unwrap();
    assert_eq!(weight_in(&original), filled(&[2], 3.0));
    model.save(&original, [("w", &filled(&[2], 4.0))]).unwrap();
    fs::remove_file(data).unwrap();
    assert_eq!([weight_in(&beside), weight_in(&original)], [filled(&[2], 3.0), filled(&[2], 4.0)]);
    assert_eq!(names_in(folder.path()), ["model.onnx", "new.onnx"]);
}

#[test]
fn a_model_over_the_limit_gets_a_data_file_of_its_own() {
    let typed = TensorProto { float_data: vec![2.0; 300], ..described("a", DType::F32, &[300]) };
    let model = Model::new(13).input("x", "1").stored(typed).initializer("b", &filled(&[300], 3.0));
    let model = model.initializer("c", &filled(&[1], 4.0)).node("y = Sum(x,a,b,c)").open();
    let folder = tempfile::tempdir().unwrap();
    let (path, older) = (folder.path().join("big.onnx"), folder.path().join("big.onnx.data"));
    fs::write(&older, "another model's").unwrap();
    crate::save::write(model.proto.clone(), &path, 1000).unwrap();
    assert!(fs::metadata(&path).unwrap().len() < 1000);
    assert_eq!(run(&load(&path).unwrap(), &filled(&[1], 1.0)), filled(&[300], 10.0));
    assert_eq!(fs::read(older).unwrap(), b"another model's");
    assert_eq!(names_in(folder.path()), ["big.onnx", "big.onnx.1.data", "big.onnx.data"]);
}

#[test]
fn graphs_share_the_weights_and_a_template_lets_go_of_them() {
    let model = Model::new(13).input("x", "1").initializer("w", &filled(&[9000], 2.0)).node("y = Mul(x,w)").open();
    let weight = |graph: Graph| graph.states().next().unwrap().1.value().unwrap();
    let mut first = weight(model.graph().unwrap());
    let address = first.bytes().as_ptr();
    assert_eq!(weight(model.graph_for_training_in_f32().unwrap()).bytes().as_ptr(), address);

    let template = model.without_weights(["w"]);
    first.values_mut::<f32>().unwrap().fill(3.0);
    assert_eq!(first.bytes().as_ptr(), address, "the last holder writes in place");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.onnx");
    assert_mentions(&template.save(&path, []).unwrap_err().to_string(), &["`w` was not given"]);
    template.save(&path, [("w", &first)]).unwrap();
    assert_eq!(run(&load(&path).unwrap(), &filled(&[1], 2.0)), filled(&[9000], 6.0));
}

#[test]
fn large_constants_are_not_folded_into_copies() {
    let model = Model::new(13).input("x", "1").initializer("/Constant_output_0", &filled(&[300, 300], 2.0));
    let graph = model.node("t = Neg(/Constant_output_0)").node("y = Mul(x,t)").graph().specialise(&[]).unwrap();
    assert_eq!(graph.nodes().filter(|(_, node)| node.kind().name() == "constant").count(), 1);
    assert_eq!(run(&graph, &filled(&[1], 2.0)), filled(&[300, 300], -4.0));
}

#[test]
fn a_weight_that_half_precision_cannot_hold_is_not_saved() {
    let half = filled(&[2], 1.0).cast(DType::F16).unwrap();
    let model = Model::new(13).initializer("w", &half).node("y = Relu(w)").open();
    let folder = tempfile::tempdir().unwrap();
    let error = model.save(folder.path().join("new.onnx"), [("w", &filled(&[2], 7e4))]).unwrap_err();
    assert_mentions(&error.to_string(), &["`w`", "too large for f16"]);
}

#[test]
fn wrong_weights_write_nothing() {
    let model = Model::new(13).input("x", "2").initializer("w", &filled(&[2], 1.0)).node("y = Mul(x,w)").open();
    let folder = tempfile::tempdir().unwrap();
    for (file, name, value, expected) in [
        ("new.onnx", "v", filled(&[2], 0.0), "no weight or buffer named `v`"),
        ("new.onnx", "w", filled(&[3], 0.0), "`w` is f32[3] but the model holds f32[2]"),
        ("gone/new.onnx", "w", filled(&[2], 0.0), "does not exist"),
    ] {
        let error = model.save(folder.path().join(file), [(name, &value)]).unwrap_err();
        assert_mentions(&error.to_string(), &["new.onnx", expected]);
    }
    assert!(names_in(folder.path()).is_empty());
}

#[test]
fn batch_norms_are_saved_in_inference_mode() {
    let model = Model::new(15).input("x", "1,1").initializer("one", &filled(&[1], 1.0));
    let model = model.initializer("mean", &filled(&[1], 0.0)).initializer("var", &filled(&[1], 1.0));
    let model = model.node("y,m,v = BatchNormalization(x,one,one,mean,var) training_mode=1 epsilon=0.0");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.onnx");
    model.open().save(&path, [("mean", &filled(&[1], 3.0)), ("var", &filled(&[1], 4.0))]).unwrap();
    assert_eq!(run(&load(&path).unwrap(), &filled(&[1, 1], 7.0)), filled(&[1, 1], 3.0));
}

#[test]
fn dropout_drops_in_training_and_is_saved_in_inference_mode() {
    let model = Model::new(13).input("x", "1000").initializer("ratio", &filled(&[], 0.75));
    let model = model.initializer("yes", &Tensor::scalar(DType::Bool, true)).node("y = Dropout(x,ratio,yes)").open();
    let folder = tempfile::tempdir().unwrap();
    let (path, ones) = (folder.path().join("saved.onnx"), filled(&[1000], 1.0));
    model.save(&path, []).unwrap();
    assert_eq!(crate::OnnxModel::open(&path).unwrap().proto.main().node[0].input, ["x", "ratio"]);
    assert_ne!(run(&model.graph().unwrap(), &ones), ones, "training mode drops in inference too");
    for graph in [model.graph_for_training().unwrap(), load(&path).unwrap()] {
        assert_eq!(run(&graph, &ones), ones);
        let dropped = run(&graph.with_dropout().unwrap(), &ones);
        let kept: Vec<_> = dropped.values::<f32>().unwrap().iter().filter(|&&value| value != 0.0).collect();
        assert!((200..300).contains(&kept.len()) && kept.iter().all(|&&value| value == 4.0), "{kept:?}");
    }
}
