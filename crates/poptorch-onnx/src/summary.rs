//! What a file holds, whether or not it can be imported.

use std::collections::BTreeMap;
use std::path::Path;

use poptorch_ir::{Dim, Role};
use poptorch_tensor::{DType, TensorType};

use crate::error::{ModelProblem, OnnxError, Unsupported};
use crate::lossless::Lossless;
use crate::proto::{ModelProto, NodeProto, ValueInfoProto, is_standard};
use crate::tensor::element_type;
use crate::weights::{Weights, subgraphs};
use crate::{import, load};

/// A model's parts, as [`OnnxModel::summary`](crate::OnnxModel::summary) lists them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelSummary {
    /// The program that wrote the file, if it says.
    pub producer: Option<String>,
    /// Each domain of ops with its version. The standard one is `ai.onnx`.
    pub opsets: Vec<(String, i64)>,
    /// The inputs that have no initializer.
    pub inputs: Vec<Declared>,
    /// The outputs.
    pub outputs: Vec<Declared>,
    /// How many nodes each op has, those in subgraphs and functions included.
    pub ops: BTreeMap<String, usize>,
    /// The name, role and type of each weight and buffer.
    pub state: Vec<(String, Role, TensorType)>,
}

/// An input or output as the file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Declared {
    /// Its name.
    pub name: String,
    /// Its element type, if it is a tensor of one that is supported.
    pub dtype: Option<DType>,
    /// Its size along each axis, if the file gives a shape.
    pub dims: Option<Vec<Dim>>,
}

impl ModelSummary {
    /// The summary of the file at `path`, and what it uses that is not supported, without reading its large tensors or
    /// its data files. Tensors that only their values show to be fixed or tied then count as weights.
    pub fn without_data(path: impl AsRef<Path>) -> Result<(Self, Vec<Unsupported>), OnnxError> {
        let path = path.as_ref();
        let mut model = load::structure(path).map_err(|problem| OnnxError::loading(path, problem))?;
        crate::arrange::arrange(&mut model).map_err(|problem| OnnxError::loading(path, problem))?;
        let weights = Weights::choose(&mut model);
        let unsupported = match import::import(&model, &weights) {
            Err(ModelProblem::Unsupported(features)) => features,
            _ => Vec::new(),
        };
        Ok((Self::of(&model, &weights), unsupported))
    }

    pub(crate) fn of(model: &ModelProto, weights: &Weights) -> Self {
        let (graph, mut ops) = (model.main(), BTreeMap::new());
        count(&graph.node, &mut ops);
        model.functions.iter().for_each(|function| count(&function.node, &mut ops));
        let domain = |domain: &str| if is_standard(domain) { "ai.onnx".into() } else { domain.into() };
        let is_given = |name: &str| graph.initializer.iter().all(|tensor| tensor.name() != name);
        let state = graph.initializer.iter().filter_map(|tensor| {
            Some((
                tensor.name().into(),
                weights.role(tensor.name())?,
                tensor.ty().ok().filter(|ty| ty.bytes().is_ok())?,
            ))
        });
        Self {
            producer: model.producer_name.clone().filter(|name| !name.is_empty()),
            opsets: model.opset_import.iter().map(|set| (domain(set.domain()), set.version())).collect(),
            inputs: graph.input.iter().filter(|input| is_given(input.name())).map(|input| declared(input)).collect(),
            outputs: graph.output.iter().map(|output| declared(output)).collect(),
            ops,
            state: state.collect(),
        }
    }
}

fn count(nodes: &[Lossless<NodeProto>], ops: &mut BTreeMap<String, usize>) {
    for node in nodes {
        let (domain, op) = (node.domain(), node.op_type());
        *ops.entry(if is_standard(domain) { op.into() } else { format!("{domain}.{op}") }).or_default() += 1;
        subgraphs(node).for_each(|graph| count(&graph.node, ops));
    }
}

fn declared(info: &ValueInfoProto) -> Declared {
    let ty = info.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref());
    Declared {
        name: info.name().into(),
        dtype: ty.and_then(|ty| element_type(ty.elem_type().into(), "").ok()),
        dims: ty.and_then(|ty| Some(ty.shape.as_ref()?.dim.iter().map(|dim| import::dimension(dim)).collect())),
    }
}
