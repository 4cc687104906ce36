//! Models built from the protobuf structs, written to files, loaded, and run by plain loops.

mod files;
mod ops;
mod saving;
mod weights;

use std::path::{Path, PathBuf};

use poptorch_ir::Graph;
use poptorch_tensor::{DType, Tensor};
use prost::Message;

use crate::lossless::Lossless;
use crate::proto::*;
use crate::tensor::ELEMENT_TYPES;
use crate::{OnnxError, OnnxModel};

/// A model under construction, whose output is `y`.
#[derive(Clone)]
struct Model(Lossless<ModelProto>);

impl Model {
    fn new(opset: i64) -> Self {
        let opset_import = vec![OperatorSetIdProto { domain: None, version: Some(opset) }.into()];
        Self(ModelProto { ir_version: Some(10), opset_import, ..Default::default() }.into()).output("y")
    }

    /// `dims` is a list such as `batch,3`.
    fn input(mut self, name: &str, dims: &str) -> Self {
        let dimension = |text: &str| match text.parse() {
            Ok(size) => Dimension { dim_value: Some(size), dim_param: None },
            Err(_) => Dimension { dim_value: None, dim_param: Some(text.into()) },
        };
        self.0.main_mut().input.push(ValueInfoProto::of_tensor(name, 1, dims.split(',').map(dimension)).into());
        self
    }

    fn output(mut self, name: &str) -> Self {
        self.0.main_mut().output.push(ValueInfoProto { name: Some(name.into()), ..Default::default() }.into());
        self
    }

    fn initializer(self, name: &str, value: &Tensor) -> Self {
        self.stored(stored(name, value))
    }

    fn stored(mut self, tensor: TensorProto) -> Self {
        self.0.main_mut().initializer.push(tensor.into());
        self
    }

    /// `text` is such as `y,z = Op(a,,b) axis=1 alpha=0.5 pads=[1,1] mode=edge`.
    fn node(mut self, text: &str) -> Self {
        let (outputs, call) = text.split_once(" = ").unwrap();
        let (op, rest) = call.split_once('(').unwrap();
        let (inputs, attributes) = rest.split_once(')').unwrap();
        let names = |list: &str| list.split_terminator(',').map(String::from).collect();
        let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
        let node = NodeProto {
            input: names(inputs),
            output: names(outputs),
            op_type: Some(op.into()),
            domain: Some(domain.into()),
            attribute: attributes.split_whitespace().map(|text| attribute(text).into()).collect(),
            ..Default::default()
        };
        self.0.main_mut().node.push(node.into());
        self
    }

    fn write(&self, folder: &Path) -> PathBuf {
        let path = folder.join("model.onnx");
        std::fs::write(&path, self.0.encode_to_vec()).unwrap();
        path
    }

    fn open(&self) -> OnnxModel {
        OnnxModel::open(self.write(tempfile::tempdir().unwrap().path())).unwrap()
    }

    fn graph(&self) -> Graph {
        self.open().graph().unwrap()
    }

    fn error(&self) -> String {
        self.open().graph().unwrap_err().to_string()
    }
}

fn attribute(text: &str) -> AttributeProto {
    let (name, value) = text.split_once('=').unwrap();
    let of_kind =
        |kind: AttributeKind| AttributeProto { name: Some(name.into()), kind: Some(kind as i32), ..Default::default() };
    if let Some(list) = value.strip_prefix('[').and_then(|list| list.strip_suffix(']')) {
        let ints = list.split_terminator(',').map(|value| value.parse().unwrap()).collect();
        return AttributeProto { ints, ..of_kind(AttributeKind::Ints) };
    }
    match (value.parse(), value.parse()) {
        (Ok(int), _) => AttributeProto { i: Some(int), ..of_kind(AttributeKind::Int) },
        (_, Ok(float)) => AttributeProto { f: Some(float), ..of_kind(AttributeKind::Float) },
        _ => AttributeProto { s: Some(value.into()), ..of_kind(AttributeKind::String) },
    }
}

/// A tensor's description without its data.
fn described(name: &str, dtype: DType, shape: &[usize]) -> TensorProto {
    let data_type = ELEMENT_TYPES.iter().find(|(_, known)| *known == dtype).map(|(code, _)| *code);
    let dims = shape.iter().map(|&size| size as i64).collect();
    TensorProto { name: Some(name.into()), data_type, dims, ..Default::default() }
}

fn stored(name: &str, value: &Tensor) -> TensorProto {
    TensorProto { raw_data: Some(value.bytes().to_vec().into()), ..described(name, value.dtype(), value.shape()) }
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

fn filled(shape: &[usize], value: f32) -> Tensor {
    floats(shape, &vec![value; shape.iter().product()])
}

fn ints(values: &[i64]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

fn load(path: &Path) -> Result<Graph, OnnxError> {
    OnnxModel::open(path)?.graph()
}

fn run(graph: &Graph, x: &Tensor) -> Tensor {
    graph.evaluate(&[("x", x.clone())]).unwrap().outputs.swap_remove(0).1
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, case: &str) {
    let is_close = found.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-4);
    assert!(found.ty() == expected.ty() && is_close, "{case}: {found:?} is not {expected:?}");
}

#[track_caller]
fn assert_mentions(message: &str, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
