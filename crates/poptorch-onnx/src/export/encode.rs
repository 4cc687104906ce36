//! From numbered values to protobuf: what no output needs goes, and the rest gets names.

use std::collections::{HashMap, HashSet};

use poptorch_ir::Dim;
use poptorch_tensor::{DType, Tensor};

use super::writer::{Attribute, Block, Port, Step, Wire, Writer};
use crate::lossless::Lossless;
use crate::proto::{
    AttributeProto, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto,
};
use crate::tensor::ELEMENT_TYPES;

/// The newest for which ONNX Runtime has every op that is written here; later ones lack its random ops.
pub(super) const OPSET: i64 = 21;
/// The one that came with that opset.
const IR_VERSION: i64 = 10;

pub(super) fn code(dtype: DType) -> i32 {
    ELEMENT_TYPES.iter().find(|(_, known)| *known == dtype).expect("ONNX has every element type").0
}

pub(super) fn model(w: &Writer, mut main: Block) -> Lossless<ModelProto> {
    let mut constants: Vec<_> = w.constants.take().into_iter().collect();
    constants.sort_by_key(|(_, wire)| wire.id);
    let constant = |(value, wire)| {
        let attributes = vec![("value", Attribute::Tensor(value))];
        Step { op: "Constant", label: None, inputs: Vec::new(), outputs: vec![wire], attributes }
    };
    main.steps.splice(..0, constants.into_iter().map(constant));
    let mut read = HashSet::new();
    prune(&mut main, &mut read);

    let names: HashMap<_, _> = w.names.take().into_iter().chain([(String::new(), Wire::NONE)]).collect();
    let mut encoder = Encoder {
        taken: names.keys().map(|name| (name.clone(), 0)).collect(),
        names: names.into_iter().map(|(name, wire)| (wire, name)).collect(),
        hints: w.hints.take(),
    };
    let mut graph = encoder.graph("main", main);
    let initializers = w.initializers.take().into_iter().filter(|(wire, _)| read.contains(wire));
    graph.initializer = initializers.map(|(wire, value)| tensor(Some(encoder.name(wire, "")), &value)).collect();
    let opset = OperatorSetIdProto { domain: Some(String::new()), version: Some(OPSET) };
    let model = ModelProto {
        ir_version: Some(IR_VERSION),
        producer_name: Some("poptorch".into()),
        graph: Some(graph),
        opset_import: vec![opset.into()],
        ..ModelProto::default()
    };
    model.into()
}

/// Drops the nodes that no output depends on, and adds to `read` what the others read.
fn prune(block: &mut Block, read: &mut HashSet<Wire>) {
    read.extend(block.outputs.iter().map(|output| output.wire));
    block.steps.reverse();
    block.steps.retain_mut(|step| {
        if !step.outputs.iter().any(|output| read.contains(output)) {
            return false;
        }
        read.extend(&step.inputs);
        for (_, attribute) in &mut step.attributes {
            if let Attribute::Graph(body) = attribute {
                prune(body, read);
            }
        }
        true
    });
    block.steps.reverse();
}

struct Encoder {
    names: HashMap<Wire, String>,
    hints: HashMap<Wire, String>,
    /// Each name in use, and the last number that was put after it.
    taken: HashMap<String, usize>,
}

impl Encoder {
    fn graph(&mut self, name: &str, block: Block) -> Lossless<GraphProto> {
        let input = block.inputs.iter().map(|port| self.port(port)).collect();
        let node = block.steps.into_iter().map(|step| self.node(step)).collect();
        let output = block.outputs.iter().map(|port| self.port(port)).collect();
        GraphProto { name: Some(name.into()), input, node, output, ..GraphProto::default() }.into()
    }

    fn port(&mut self, port: &Port) -> Lossless<ValueInfoProto> {
        let dims = port.dims.iter().map(|dim| Dimension {
            dim_value: dim.size().map(|size| size as i64),
            dim_param: if let Dim::Open(name) = dim { Some(name.clone()) } else { None },
        });
        ValueInfoProto::of_tensor(&self.name(port.wire, "argument"), code(port.wire.dtype), dims).into()
    }

    fn node(&mut self, step: Step) -> Lossless<NodeProto> {
        let title = step.label.map_or_else(|| step.op.into(), |label| format!("{label}/{}", step.op));
        let node = NodeProto {
            input: step.inputs.iter().map(|&wire| self.name(wire, "")).collect(),
            output: step.outputs.iter().map(|&wire| self.name(wire, &format!("{title}_output"))).collect(),
            name: Some(self.claim(&title)),
            op_type: Some(step.op.into()),
            attribute: step.attributes.into_iter().map(|(name, value)| self.attribute(name, value)).collect(),
            ..NodeProto::default()
        };
        node.into()
    }

    fn attribute(&mut self, name: &str, value: Attribute) -> Lossless<AttributeProto> {
        // The numbers are those of `AttributeProto.AttributeType`.
        let of = |kind| AttributeProto { name: Some(name.into()), kind: Some(kind), ..AttributeProto::default() };
        let attribute = match value {
            Attribute::Copy(attribute) => return *attribute,
            Attribute::Float(value) => AttributeProto { f: Some(value), ..of(1) },
            Attribute::Int(value) => AttributeProto { i: Some(value), ..of(2) },
            Attribute::Text(text) => AttributeProto { s: Some(text.into()), ..of(3) },
            Attribute::Tensor(value) => AttributeProto { t: Some(tensor(None, &value)), ..of(4) },
            Attribute::Graph(body) => AttributeProto { g: Some(self.graph(name, body)), ..of(5) },
            Attribute::Floats(floats) => AttributeProto { floats, ..of(6) },
            Attribute::Ints(ints) => AttributeProto { ints, ..of(7) },
            Attribute::Texts(texts) => AttributeProto { strings: texts.into_iter().map(Into::into).collect(), ..of(8) },
        };
        attribute.into()
    }

    fn name(&mut self, wire: Wire, otherwise: &str) -> String {
        if !self.names.contains_key(&wire) {
            let hint = self.hints.remove(&wire);
            let name = self.claim(hint.as_deref().unwrap_or(otherwise));
            self.names.insert(wire, name);
        }
        self.names[&wire].clone()
    }

    /// `wanted`, numbered if it is taken.
    fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.taken.contains_key(&name) {
            let number = self.taken.entry(wanted.into()).and_modify(|number| *number += 1).or_default();
            name = format!("{wanted}_{number}");
        }
        self.taken.insert(name.clone(), 0);
        name
    }
}

fn tensor(name: Option<String>, value: &Tensor) -> Lossless<TensorProto> {
    let dims = value.shape().iter().map(|&size| size as i64).collect();
    let mut tensor = TensorProto { name, dims, data_type: Some(code(value.dtype())), ..TensorProto::default() };
    tensor.set_data(value);
    tensor.into()
}
