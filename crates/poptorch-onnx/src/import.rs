//! From an ONNX graph to the IR's.

use std::collections::{BTreeMap, HashMap, HashSet};

use poptorch_ir::{Builder, Dim, Graph, State, TensorId};
use poptorch_tensor::DType;

use crate::error::{ModelProblem, Result, Unsupported};
use crate::node::Node;
use crate::ops::Parts;
use crate::proto::{Dimension, ModelProto, NodeProto, TensorProto, ValueInfoProto};
use crate::tensor::element_type;
use crate::weights::{Weights, layer_name};

/// Before opset 7, ops broadcast by other rules.
const OLDEST_OPSET: i64 = 7;
const NEWEST_OPSET: i64 = 29;

pub(crate) fn import(model: &ModelProto, weights: &Weights) -> Result<Graph> {
    // A model may use other domains only; its ops are then listed as unsupported.
    let (graph, opset) = (model.main(), model.opset().unwrap_or_default());
    if model.opset().is_some() && !(OLDEST_OPSET..=NEWEST_OPSET).contains(&opset) {
        return Err(ModelProblem::Opset { found: opset, oldest: OLDEST_OPSET, newest: NEWEST_OPSET });
    }
    if graph.output.is_empty() {
        return Err(ModelProblem::invalid("its graph has no outputs"));
    }
    let mut importer = Importer { read: graph.reads().collect(), ..Importer::default() };
    let initialised: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
    for input in graph.input.iter().filter(|input| !initialised.contains(input.name())) {
        let declared = declare_input(&mut importer.builder, input);
        importer.define([input.name()], declared.map(|input| vec![input]))?;
    }
    for tensor in &graph.initializer {
        if importer.read.contains(tensor.name()) {
            let declared = declare_initializer(&mut importer.builder, tensor, weights);
            importer.define([tensor.name()], declared.map(|tensor| vec![tensor]))?;
        }
    }
    for values in graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref()) {
        importer.define([values.name()], Err(ModelProblem::unsupported("sparse initializers", values.name())))?;
    }
    for node in &graph.node {
        let outputs = importer.translate(node, model.opset_of(node.domain()).unwrap_or(0));
        importer.define(node.output.iter().map(String::as_str), outputs)?;
    }
    importer.finish(graph.output.iter().map(|output| output.name()))
}

/// The graph so far. It goes on past a failure, so that everything unsupported is found in one run.
#[derive(Default)]
pub(crate) struct Importer<'a> {
    pub(crate) builder: Builder,
    /// The names of the values that anything reads.
    pub(crate) read: HashSet<&'a str>,
    /// The latest value of each buffer that a training step changes.
    pub(crate) updates: BTreeMap<TensorId, TensorId>,
    /// The values that are sequences, which only `SequenceAt` may read.
    pub(crate) sequences: HashMap<&'a str, Parts>,
    values: HashMap<&'a str, TensorId>,
    unsupported: Vec<Unsupported>,
    first_failure: Option<ModelProblem>,
}

impl<'a> Importer<'a> {
    pub(crate) fn refuse(&mut self, new: Unsupported) {
        match self.unsupported.iter_mut().find(|known| known.feature == new.feature) {
            Some(known) => known.count += new.count,
            None => self.unsupported.push(new),
        }
    }

    fn translate(&mut self, node: &'a NodeProto, opset: i64) -> Result<Vec<TensorId>> {
        let reader = format!("node `{}`", node.title());
        let operand = |name: &String| (!name.is_empty()).then(|| self.value(name, &reader)).transpose();
        let inputs = node.input.iter().map(operand).collect::<Result<_>>()?;
        let mut as_tensors = node.input.iter().skip(usize::from(node.op_type() == "SequenceAt"));
        if as_tensors.any(|name| self.sequences.contains_key(name.as_str())) {
            return Err(ModelProblem::unsupported(format!("op {} of a sequence", node.op_type()), node.title()));
        }
        self.builder.set_label(Some(layer_name(node).unwrap_or(node.title())));
        Node::new(self, node, opset, inputs).translate()
    }

    fn value(&self, name: &str, reader: &str) -> Result<TensorId> {
        let undefined = || ModelProblem::invalid(format!("{reader} reads `{name}`, which nothing before it defines"));
        self.values.get(name).copied().ok_or_else(undefined)
    }

    /// Gives `names` the values that were made for them, or stand-ins if there are none.
    fn define(&mut self, names: impl IntoIterator<Item = &'a str>, made: Result<Vec<TensorId>>) -> Result<()> {
        let values = made.unwrap_or_else(|problem| {
            match problem {
                ModelProblem::Unsupported(features) => features.into_iter().for_each(|feature| self.refuse(feature)),
                _ => _ = self.first_failure.get_or_insert(problem),
            }
            Vec::new()
        });
        for (at, name) in names.into_iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let value = match values.get(at) {
                Some(&value) => value,
                // Its shape is open, so no op that reads it fails because of it.
                None if self.read.contains(name) => self.builder.input(name, DType::F32, [Dim::Any])?,
                None => continue,
            };
            self.builder.suggest_name(value, name);
            if self.values.insert(name, value).is_some() {
                return Err(ModelProblem::invalid(format!("`{name}` is defined twice")));
            }
        }
        Ok(())
    }

    fn finish(mut self, outputs: impl Iterator<Item = &'a str>) -> Result<Graph> {
        if !self.unsupported.is_empty() {
            return Err(ModelProblem::Unsupported(self.unsupported));
        }
        if let Some(problem) = self.first_failure {
            return Err(problem);
        }
        for name in outputs {
            if self.sequences.contains_key(name) {
                return Err(ModelProblem::unsupported("an output that is a sequence", name));
            }
            self.builder.output(name, self.value(name, "the graph's output")?)?;
        }
        for (buffer, value) in self.updates {
            self.builder.update(buffer, value)?;
        }
        Ok(self.builder.finish())
    }
}

fn declare_input(builder: &mut Builder, input: &ValueInfoProto) -> Result<TensorId> {
    let name = input.name();
    let ty = input.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref());
    let ty = ty.ok_or_else(|| ModelProblem::unsupported("an input that is not a dense tensor", name))?;
    let dtype = element_type(ty.elem_type().into(), name)?;
    let shape = ty.shape.as_ref().ok_or_else(|| ModelProblem::UnknownRank { name: name.into() })?;
    Ok(builder.input(name, dtype, shape.dim.iter().map(|dim| dimension(dim)))?)
}

fn dimension(dim: &Dimension) -> Dim {
    match (dim.dim_value.map(usize::try_from), dim.dim_param()) {
        (Some(Ok(size)), _) => Dim::Fixed(size),
        // These spell "unknown"; as names they would force unrelated axes to be equal.
        (_, "" | "?" | "-1" | "None") => Dim::Any,
        (_, name) => Dim::open(name),
    }
}

fn declare_initializer(builder: &mut Builder, tensor: &TensorProto, weights: &Weights) -> Result<TensorId> {
    let value = tensor.value()?;
    Ok(match weights.role(tensor.name()) {
        Some(role) => builder.state(State::new(tensor.name(), role, value))?,
        None => builder.constant(value),
    })
}
