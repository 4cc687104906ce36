//! From any graph to an ONNX file.
//!
//! An op that has a counterpart in ONNX is written as that. Any other is written through its parts, down to
//! primitives, all of which have one.

mod control;
mod encode;
mod expr;
mod images;
mod indexing;
mod layers;
mod primitives;
mod rules;
mod sequences;
mod tensors;
pub(crate) mod verbatim;
mod walk;
mod windows;
mod writer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use poptorch_ir::{Dim, Graph, Input, Role, TensorId};
use poptorch_tensor::{Tensor, TensorType};

use self::walk::Value;
use self::writer::{Block, Port, Writer};
use crate::error::{ModelProblem, OnnxError, Result};
use crate::lossless::Lossless;
use crate::proto::ModelProto;
use crate::save;

/// Sizes to try for open dimensions: for the first axis of an input, and for the others. Nothing of them reaches the
/// file. They only show each tensor's element type and number of axes, which a graph with open dimensions leaves out.
///
/// A size of 0 is tried only for unnamed dimensions, which is what a file's declared 0 becomes.
const SAMPLE_SIZES: [(usize, usize); 12] =
    [(2, 32), (2, 224), (2, 2), (32, 32), (2, 512), (24, 24), (1, 32), (1, 224), (1, 1), (2, 0), (0, 32), (0, 0)];

/// Writes any [`Graph`] as an ONNX file that computes its outputs as inference does.
///
/// Inputs, outputs, weights and buffers keep their names, and open dimensions stay open. What only training needs is
/// left out: dropout, updates, and the loss and its labels unless an output depends on them.
///
/// ```
/// use poptorch_ir::{Builder, Dim};
/// use poptorch_onnx::{Export, OnnxModel};
/// use poptorch_tensor::{DType, Tensor};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.onnx");
/// let mut g = Builder::new();
/// let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
/// let y = g.linear("fc", x, 2, 1)?;
/// g.output("y", y)?;
///
/// // After training, these would be `session.weights().iter()`.
/// let (weight, bias) = (Tensor::new([1, 2], &[3.0_f32, 4.0])?, Tensor::new([1], &[0.5_f32])?);
/// Export::new(&g.finish()).weights([("fc.weight", &weight), ("fc.bias", &bias)]).save(&path)?;
///
/// let results = OnnxModel::open(&path)?.graph()?.evaluate(&[("x", Tensor::new([1, 2], &[1.0_f32, 2.0])?)])?;
/// assert_eq!(results.outputs[0].1.values::<f32>()?, [11.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Export<'a> {
    graph: &'a Graph,
    weights: Vec<(String, Tensor)>,
    data_file: Option<PathBuf>,
    metadata: Vec<(String, String)>,
}

impl<'a> Export<'a> {
    /// An export of `graph`, with the first values of its weights and buffers.
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, weights: Vec::new(), data_file: None, metadata: Vec::new() }
    }

    /// Replaces the weights and buffers so named.
    pub fn weights<'b>(mut self, weights: impl IntoIterator<Item = (&'b str, &'b Tensor)>) -> Self {
        self.weights.extend(weights.into_iter().map(|(name, value)| (name.into(), value.clone())));
        self
    }

    /// Keeps the tensors of a kilobyte or more in `file`, if that is given, as ONNX's external data. It has to lie in
    /// the model's folder, from which a relative path counts, and is replaced if it exists.
    pub fn data_file(self, file: Option<&Path>) -> Self {
        Self { data_file: file.map(Into::into), ..self }
    }

    /// Adds an entry to the model's `metadata_props`.
    pub fn metadata(mut self, key: &str, value: &str) -> Self {
        self.metadata.push((key.into(), value.into()));
        self
    }

    /// The version of the standard operator set that the file uses.
    pub fn opset(&self) -> i64 {
        encode::OPSET
    }

    /// Writes the file, whole or not at all. A model too large for one keeps its tensors in a new `.data` file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), OnnxError> {
        let path = path.as_ref();
        let mut model = self.model().map_err(|problem| OnnxError::saving(path, problem))?;
        self.metadata.iter().for_each(|(key, value)| model.set_metadata(key, value));
        save::write_to(model, path, self.data_file.as_deref())
    }

    fn model(&self) -> Result<Lossless<ModelProto>> {
        if self.graph.outputs().len() == 0 {
            return Err(ModelProblem::NoOutputs);
        }
        let weights = self.checked_weights()?;
        let first = translate(self.graph, &weights, SAMPLE_SIZES[0]);
        if self.graph.inputs().all(|(_, input)| input.fixed_type().is_some()) {
            // Lists pass from op to op, and are gone only once the whole graph is specialised.
            return first.or_else(|problem| match (self.graph.specialise(&[]), problem) {
                (Ok(whole), _) => translate(&whole, &weights, SAMPLE_SIZES[0]),
                (Err(_), ModelProblem::NeedsFixedShapes { op }) => Err(walk::needs_data(op)),
                (Err(_), problem) => Err(problem),
            });
        }
        let Err(ModelProblem::Graph(problem)) = first else { return first };
        let mut others = SAMPLE_SIZES[1..].iter().map(|&sizes| translate(self.graph, &weights, sizes));
        let fitting = others.find(|outcome| !matches!(outcome, Err(ModelProblem::Graph(_))));
        fitting.unwrap_or(Err(ModelProblem::NoSampleSizes { problem }))
    }

    fn checked_weights(&self) -> Result<HashMap<&str, &Tensor>> {
        let types: HashMap<_, _> = self.graph.states().map(|(_, state)| (state.name.as_str(), &state.ty)).collect();
        let checked = self.weights.iter().map(|(name, value)| match types.get(name.as_str()) {
            None => Err(ModelProblem::UnknownWeight { name: name.clone() }),
            Some(&ty) if ty != value.ty() => {
                let (expected, found) = (ty.clone().into(), value.ty().clone().into());
                Err(ModelProblem::WeightType { name: name.clone(), expected, found })
            }
            Some(_) => Ok((name.as_str(), value)),
        });
        checked.collect()
    }
}

fn translate(graph: &Graph, weights: &HashMap<&str, &Tensor>, sizes: (usize, usize)) -> Result<Lossless<ModelProto>> {
    let w = Writer::default();
    let is_needed = graph.ancestors(graph.outputs().map(|(_, output)| output));
    let is_trained_on = graph.ancestors(graph.results());
    let is_label = |input: TensorId| {
        let at = graph.producer(input).index();
        is_trained_on[at] && !is_needed[at]
    };

    let (mut sources, mut inputs, mut named_sizes) = (HashMap::new(), Vec::new(), HashMap::new());
    for (id, input) in graph.inputs().filter(|&(id, _)| !is_label(id)) {
        if !input.has_rank() {
            return Err(ModelProblem::UnknownRank { name: input.name.clone() });
        }
        let wire = w.named(&input.name, input.dtype);
        let ty = sample_type(input, sizes, &mut named_sizes);
        sources.insert(id, Value::new(wire, ty, input.fixed_type().is_none()));
        inputs.push(Port { wire, dims: input.dims.clone() });
    }
    for (id, state) in graph.states().filter(|(_, state)| state.role != Role::Random) {
        let value = weights.get(state.name.as_str()).map_or_else(|| state.value(), |&value| Ok(value.clone()))?;
        sources.insert(id, Value::new(w.initializer(&state.name, value), state.ty.clone(), false));
    }

    let mut outputs = Vec::new();
    for ((name, _), value) in graph.outputs().zip(walk::walk(&w, graph, sources)?) {
        let wire = w.output(name, value.wire).ok_or_else(|| ModelProblem::OutputName { name: name.into() })?;
        let declared = inputs.iter().find(|input| input.wire == wire).cloned();
        outputs.push(declared.unwrap_or(Port { wire, ..value.port() }));
    }
    Ok(encode::model(&w, Block { inputs, steps: w.take_steps(), outputs }))
}

fn sample_type<'a>(input: &'a Input, sizes: (usize, usize), named: &mut HashMap<&'a str, usize>) -> TensorType {
    let shape = input.dims.iter().enumerate().map(|(axis, dim)| {
        let sample = if axis == 0 { sizes.0 } else { sizes.1 };
        match dim {
            Dim::Open(name) => *named.entry(name).or_insert(sample.max(1)),
            _ => dim.size().unwrap_or(sample),
        }
    });
    TensorType::new(input.dtype, shape.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use poptorch_ir::Builder;
    use poptorch_tensor::DType;

    use super::*;

    #[test]
    fn a_model_too_large_for_one_file_keeps_its_weights_and_constants_beside_it() {
        let mut g = Builder::new();
        let x = g.input("x", DType::F32, [1, 30]).unwrap();
        let shift = g.constant(Tensor::new([300], &[0.5_f32; 300]).unwrap());
        g.linear("fc", x, 30, 300).and_then(|y| g.add(y, shift)).and_then(|y| g.output("y", y)).unwrap();
        let (folder, given) = (tempfile::tempdir().unwrap(), [("x", Tensor::new([1, 30], &[1.0_f32; 30]).unwrap())]);
        let path = folder.path().join("large.onnx");
        save::write(Export::new(g.graph()).model().unwrap(), &path, 0).unwrap();

        let model = crate::OnnxModel::open(&path).unwrap();
        assert!(path.metadata().unwrap().len() < 1200 && model.data_files().count() == 1);
        assert_eq!(model.graph().unwrap().evaluate(&given), g.graph().evaluate(&given));
    }
}
