//! The JSON form of a graph, for tools. It is only written; the text form is the one that reads back.

use poptorch_tensor::Tensor;
use serde_json::{Value, json};

use crate::{Dim, Graph, Node, NodeKind, TensorId};

/// Rises when a field goes or changes its meaning, but not when one is added.
const VERSION: u32 = 1;

/// Enough for the operands that shape an op.
const MOST_VALUES: usize = 64;

impl Graph {
    /// The graph as a JSON object with a `version`, and its `tensors`, `nodes`, `outputs`, `loss` and `updates`.
    ///
    /// A tensor is referred to by its position in `tensors`. Only small constants come with their values.
    pub fn to_json(&self) -> String {
        let tensors = self.nodes().flat_map(|(_, node)| node.outputs()).map(|&tensor| self.tensor_json(tensor));
        let outputs = self.outputs().map(|(name, tensor)| json!({"name": name, "tensor": tensor.index()}));
        let updates = self.updates().map(|(state, value)| json!({"state": state.index(), "value": value.index()}));
        let graph = json!({
            "version": VERSION,
            "tensors": tensors.collect::<Value>(),
            "nodes": self.nodes().map(|(_, node)| node_json(node)).collect::<Value>(),
            "outputs": outputs.collect::<Value>(),
            "loss": self.loss().map(TensorId::index),
            "updates": updates.collect::<Value>(),
        });
        graph.to_string()
    }

    fn tensor_json(&self, tensor: TensorId) -> Value {
        let (dtype, shape) = match (self.node(self.producer(tensor)).kind(), self.ty(tensor)) {
            (NodeKind::Input(input), _) => (Some(input.dtype), input.dims.iter().map(dim_json).collect()),
            (_, Some(ty)) => (Some(ty.dtype), json!(*ty.shape)),
            (_, None) => (None, Value::Null),
        };
        json!({"name": self.name(tensor), "dtype": dtype, "shape": shape})
    }
}

fn dim_json(dim: &Dim) -> Value {
    match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Open(name) => json!(name),
        Dim::Any => Value::Null,
        Dim::Rest => json!("*"),
    }
}

fn node_json(node: &Node) -> Value {
    let ids = |tensors: &[TensorId]| tensors.iter().map(|tensor| tensor.index()).collect::<Value>();
    let (kind, details) = match node.kind() {
        NodeKind::Op(op) => ("op", work_json(json!(op.0))),
        NodeKind::Primitive(primitive) => ("primitive", work_json(json!(primitive))),
        NodeKind::Constant(value) if value.shape().elements() <= MOST_VALUES => {
            ("constant", json!({"values": values_json(value)}))
        }
        source => (source.name(), Value::Null),
    };
    let mut described = json!({"kind": kind, "inputs": ids(node.inputs()), "outputs": ids(node.outputs())});
    for part in [details, json!(node.origin.as_deref())] {
        part.as_object().into_iter().flatten().for_each(|(key, value)| described[key] = value.clone());
    }
    described
}

/// Ops and primitives serialise as `{"name": {settings}}`.
fn work_json(work: Value) -> Value {
    let named = work.as_object().and_then(|outer| outer.iter().next());
    named.map_or(Value::Null, |(name, settings)| json!({"name": name, "settings": settings}))
}

/// JSON has no number for NaN or infinity, so those are strings.
fn values_json(tensor: &Tensor) -> Value {
    tensor.scalars().map(|value| value.to_string()).map(|text| text.parse().unwrap_or(Value::String(text))).collect()
}
