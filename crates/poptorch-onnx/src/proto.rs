//! The parts of `onnx.proto` that this crate reads or changes.

use crate::error::Result;
use crate::lossless::{Lossless, messages};
pub(crate) use crate::stored::TensorProto;

messages! {
    ModelProto {
        1 [int64, optional] ir_version: Option<i64>,
        2 [string, optional] producer_name: Option<String>,
        7 [message, optional] graph: Option<Lossless<GraphProto>>,
        8 [message, repeated] opset_import: Vec<Lossless<OperatorSetIdProto>>,
        14 [message, repeated] metadata_props: Vec<Lossless<Entry>>,
        25 [message, repeated] functions: Vec<Lossless<FunctionProto>>,
    }
    OperatorSetIdProto {
        1 [string, optional] domain: Option<String>,
        2 [int64, optional] version: Option<i64>,
    }
    FunctionProto {
        1 [string, optional] name: Option<String>,
        4 [string, repeated] input: Vec<String>,
        5 [string, repeated] output: Vec<String>,
        6 [string, repeated] attribute: Vec<String>,
        7 [message, repeated] node: Vec<Lossless<NodeProto>>,
        9 [message, repeated] opset_import: Vec<Lossless<OperatorSetIdProto>>,
        10 [string, optional] domain: Option<String>,
        11 [message, repeated] attribute_proto: Vec<Lossless<AttributeProto>>,
        13 [string, optional] overload: Option<String>,
    }
    GraphProto {
        1 [message, repeated] node: Vec<Lossless<NodeProto>>,
        2 [string, optional] name: Option<String>,
        5 [message, repeated] initializer: Vec<Lossless<TensorProto>>,
        11 [message, repeated] input: Vec<Lossless<ValueInfoProto>>,
        12 [message, repeated] output: Vec<Lossless<ValueInfoProto>>,
        13 [message, repeated] value_info: Vec<Lossless<ValueInfoProto>>,
        15 [message, repeated] sparse_initializer: Vec<Lossless<SparseTensorProto>>,
        16 [message, repeated] metadata_props: Vec<Lossless<Entry>>,
    }
    NodeProto {
        1 [string, repeated] input: Vec<String>,
        2 [string, repeated] output: Vec<String>,
        3 [string, optional] name: Option<String>,
        4 [string, optional] op_type: Option<String>,
        5 [message, repeated] attribute: Vec<Lossless<AttributeProto>>,
        7 [string, optional] domain: Option<String>,
        8 [string, optional] overload: Option<String>,
        9 [message, repeated] metadata_props: Vec<Lossless<Entry>>,
    }
    AttributeProto {
        1 [string, optional] name: Option<String>,
        2 [float, optional] f: Option<f32>,
        3 [int64, optional] i: Option<i64>,
        4 [bytes = "vec", optional] s: Option<Vec<u8>>,
        5 [message, optional] t: Option<Lossless<TensorProto>>,
        6 [message, optional] g: Option<Lossless<GraphProto>>,
        7 [float, repeated, packed = "false"] floats: Vec<f32>,
        8 [int64, repeated, packed = "false"] ints: Vec<i64>,
        9 [bytes = "vec", repeated] strings: Vec<Vec<u8>>,
        14 [message, optional] tp: Option<Lossless<TypeProto>>,
        20 [int32, optional] kind: Option<i32>,
        21 [string, optional] ref_attr_name: Option<String>,
        22 [message, optional] sparse_tensor: Option<Lossless<SparseTensorProto>>,
    }
    SparseTensorProto {
        1 [message, optional] values: Option<Lossless<TensorProto>>,
        2 [message, optional] indices: Option<Lossless<TensorProto>>,
        3 [int64, repeated, packed = "false"] dims: Vec<i64>,
    }
    ValueInfoProto {
        1 [string, optional] name: Option<String>,
        2 [message, optional] ty: Option<Lossless<TypeProto>>,
        4 [message, repeated] metadata_props: Vec<Lossless<Entry>>,
    }
    TypeProto {
        1 [message, optional] tensor_type: Option<Lossless<TensorTypeProto>>,
        4 [bytes = "vec", optional] sequence_type: Option<Vec<u8>>,
        9 [bytes = "vec", optional] optional_type: Option<Vec<u8>>,
    }
    TensorTypeProto {
        1 [int32, optional] elem_type: Option<i32>,
        2 [message, optional] shape: Option<Lossless<TensorShapeProto>>,
    }
    TensorShapeProto {
        1 [message, repeated] dim: Vec<Lossless<Dimension>>,
    }
    Dimension {
        1 [int64, optional] dim_value: Option<i64>,
        2 [string, optional] dim_param: Option<String>,
    }
    Entry {
        1 [string, optional] key: Option<String>,
        2 [string, optional] value: Option<String>,
    }
}

/// The values of [`AttributeProto::kind`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum AttributeKind {
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
    Type = 13,
}

/// The value under `key`.
pub(crate) fn lookup<'a>(entries: &'a [Lossless<Entry>], key: &str) -> Option<&'a str> {
    entries.iter().find(|entry| entry.key() == key).map(|entry| entry.value())
}

impl ModelProto {
    pub(crate) fn set_metadata(&mut self, key: &str, value: &str) {
        self.metadata_props.retain(|entry| entry.key() != key);
        self.metadata_props.push(entry(key, value));
    }
}

pub(crate) fn entry(key: &str, value: impl ToString) -> Lossless<Entry> {
    Entry { key: Some(key.into()), value: Some(value.to_string()) }.into()
}

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

type Visitor<'a> = &'a mut dyn FnMut(&mut TensorProto) -> Result<()>;

impl ModelProto {
    /// The main graph.
    pub(crate) fn main(&self) -> &GraphProto {
        self.graph.as_ref().expect("a model with no graph is refused when it is opened")
    }

    pub(crate) fn main_mut(&mut self) -> &mut GraphProto {
        self.graph.get_or_insert_default()
    }

    /// The version of the standard operator set.
    pub(crate) fn opset(&self) -> Option<i64> {
        self.opset_of("")
    }

    /// The version of the operator set of `domain`.
    pub(crate) fn opset_of(&self, domain: &str) -> Option<i64> {
        let is_wanted = |found: &str| found == domain || (is_standard(found) && is_standard(domain));
        self.opset_import.iter().find(|set| is_wanted(set.domain())).map(|set| set.version())
    }

    /// Visits every tensor whose data may be in another file.
    pub(crate) fn visit_tensors(&mut self, visit: Visitor) -> Result<()> {
        self.main_mut().visit_tensors(visit)?;
        self.functions.iter_mut().flat_map(|function| &mut function.node).try_for_each(|node| node.visit_tensors(visit))
    }
}

impl GraphProto {
    /// The name of each value that a node reads or the graph returns, once for each time.
    pub(crate) fn reads(&self) -> impl Iterator<Item = &str> {
        let operands = self.node.iter().flat_map(|node| node.reads());
        operands.chain(self.output.iter().map(|output| output.name())).filter(|name| !name.is_empty())
    }

    fn visit_tensors(&mut self, visit: Visitor) -> Result<()> {
        self.sparse_initializer.iter_mut().try_for_each(|sparse| sparse.visit_tensors(visit))?;
        self.initializer.iter_mut().try_for_each(|tensor| visit(tensor))?;
        self.node.iter_mut().try_for_each(|node| node.visit_tensors(visit))
    }
}

impl NodeProto {
    /// What messages call the node.
    pub(crate) fn title(&self) -> &str {
        let names = [self.name(), self.output.first().map_or("", String::as_str)];
        names.into_iter().find(|name| !name.is_empty()).unwrap_or(self.op_type())
    }

    fn visit_tensors(&mut self, visit: Visitor) -> Result<()> {
        self.attribute.iter_mut().try_for_each(|attribute| {
            attribute.t.iter_mut().try_for_each(|tensor| visit(tensor))?;
            attribute.sparse_tensor.iter_mut().try_for_each(|sparse| sparse.visit_tensors(visit))?;
            attribute.g.iter_mut().try_for_each(|graph| graph.visit_tensors(visit))
        })
    }
}

impl SparseTensorProto {
    fn visit_tensors(&mut self, visit: Visitor) -> Result<()> {
        self.values.iter_mut().chain(&mut self.indices).try_for_each(|tensor| visit(tensor))
    }
}

impl ValueInfoProto {
    /// Declares a tensor whose element type has the code `elem_type`.
    pub(crate) fn of_tensor(name: &str, elem_type: i32, dims: impl IntoIterator<Item = Dimension>) -> Self {
        let shape = TensorShapeProto { dim: dims.into_iter().map(Into::into).collect() };
        let tensor = TensorTypeProto { elem_type: Some(elem_type), shape: Some(shape.into()) };
        let ty = TypeProto { tensor_type: Some(tensor.into()), ..TypeProto::default() };
        Self { name: Some(name.into()), ty: Some(ty.into()), ..Self::default() }
    }
}
