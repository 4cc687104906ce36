//! From an ONNX graph to the IR's.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use poptorch_ir::{Builder, Dim, Graph, State, TensorId};
use poptorch_tensor::DType;

use crate::error::{ModelProblem, Result, Unsupported};
use crate::functions::{self, Reach};
use crate::node::Node;
use crate::ops::takes_any_form;
use crate::proto::{Dimension, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, is_standard};
use crate::spelt_out::{self, Statistics};
use crate::tensor::element_type;
use crate::weights::{Weights, layer_name};

/// Before opset 7, ops broadcast by other rules.
const OLDEST_OPSET: i64 = 7;
const NEWEST_OPSET: i64 = 29;

pub(crate) fn import(model: &ModelProto, weights: &Weights) -> Result<Graph> {
    import_with_statistics(model, weights).map(|(graph, _)| graph)
}

pub(crate) fn import_with_statistics(model: &ModelProto, weights: &Weights) -> Result<(Graph, Statistics)> {
    let mut model = Cow::Borrowed(model);
    if !model.functions.is_empty() {
        functions::inline(model.to_mut(), Reach::All)?;
        model.to_mut().main_mut().visit_graphs(&mut crate::arrange::sort_nodes);
    }
    let model = &*crate::ops::widen_narrow_types(&model);
    // A model may use other domains only; its ops are then listed as unsupported.
    let (graph, opset) = (model.main(), model.opset().unwrap_or_default());
    if model.opset().is_some() && !(OLDEST_OPSET..=NEWEST_OPSET).contains(&opset) {
        return Err(ModelProblem::Opset { found: opset, oldest: OLDEST_OPSET, newest: NEWEST_OPSET });
    }
    if graph.output.is_empty() {
        return Err(ModelProblem::invalid("its graph has no outputs"));
    }
    let mut importer = Importer { model: Some(model), read: graph.reads().collect(), ..Importer::default() };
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
    importer.add_nodes(graph)?;
    let mut imported = importer.finish(graph.output.iter().map(|output| output.name()))?;
    // Exporters give one name to axes that differ, and other runtimes never compare them.
    imported.loosen_dimensions();
    spelt_out::fuse(imported, weights)
}

/// What a value is. Whether a sequence is optional makes no difference to what may read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Form {
    Tensor,
    Optional,
    Sequence,
}

impl Form {
    fn name(self) -> &'static str {
        match self {
            Self::Tensor => "a tensor",
            Self::Optional => "an optional",
            Self::Sequence => "a sequence",
        }
    }
}

/// The graph so far. It goes on past a failure, so that everything unsupported is found in one run.
#[derive(Default)]
pub(crate) struct Importer<'a> {
    pub(crate) builder: Builder,
    /// The names of the values that anything reads.
    pub(crate) read: HashSet<&'a str>,
    /// The latest value of each buffer that a training step changes.
    pub(crate) updates: BTreeMap<TensorId, TensorId>,
    /// What a subgraph captures.
    pub(crate) outer: HashMap<&'a str, TensorId>,
    model: Option<&'a ModelProto>,
    is_nested: bool,
    forms: HashMap<TensorId, Form>,
    values: HashMap<&'a str, TensorId>,
    unsupported: Vec<Unsupported>,
    first_failure: Option<ModelProblem>,
}

impl<'a> Importer<'a> {
    pub(crate) fn refuse(&mut self, new: Unsupported) {
        match self.unsupported.iter_mut().find(|known| known.feature == new.feature) {
            Some(known) => known.add(new),
            None => self.unsupported.push(new),
        }
    }

    /// An importer for one of its subgraphs.
    pub(crate) fn nested(&self) -> Self {
        Self { model: self.model, is_nested: true, ..Self::default() }
    }

    pub(crate) fn take_problems(&mut self, nested: &mut Self) {
        nested.unsupported.drain(..).for_each(|feature| self.refuse(feature));
        self.first_failure = self.first_failure.take().or(nested.first_failure.take());
    }

    pub(crate) fn add_nodes(&mut self, graph: &'a GraphProto) -> Result<()> {
        graph.node.iter().try_for_each(|node| {
            let outputs = self.translate(node);
            self.define(node.output.iter().map(String::as_str), outputs)
        })
    }

    fn translate(&mut self, node: &'a NodeProto) -> Result<Vec<TensorId>> {
        let (op, reader, own_opset) = (node.op_type(), format!("node `{}`", node.title()), functions::own_opset(node));
        let operand = |name: &String| (!name.is_empty()).then(|| self.value(name, &reader)).transpose();
        let inputs: Vec<_> = node.input.iter().map(operand).collect::<Result<_>>()?;
        let opset = own_opset.or_else(|| self.model?.opset_of(node.domain())).unwrap_or(0);
        let as_tensors = inputs.iter().enumerate().filter(|(at, _)| !takes_any_form(op, *at));
        let obstacle = match as_tensors.filter_map(|(_, &x)| Some(self.form(x?))).max() {
            Some(form @ (Form::Optional | Form::Sequence)) => format!("of {}", form.name()),
            _ if own_opset.is_some()
                && is_standard(node.domain())
                && !(OLDEST_OPSET..=NEWEST_OPSET).contains(&opset) =>
            {
                format!("in a function of opset {opset}")
            }
            // Nothing has told its statistics from weights, or could update them.
            _ if op == "BatchNormalization" && own_opset.is_some() => "in a function of another opset".into(),
            _ if op == "BatchNormalization"
                && self.is_nested
                && node.output.iter().skip(1).any(|name| !name.is_empty()) =>
            {
                "in training mode inside a subgraph".into()
            }
            _ => {
                self.builder.set_label(Some(layer_name(node).unwrap_or(node.title())));
                return Node::new(self, node, opset, inputs).translate();
            }
        };
        Err(ModelProblem::unsupported(format!("op {op} {obstacle}"), node.title()))
    }

    pub(crate) fn value(&self, name: &str, reader: &str) -> Result<TensorId> {
        let undefined = || {
            ModelProblem::invalid(format!("{reader} reads `{name}`, which nothing defines, or only a cycle of nodes"))
        };
        self.values.get(name).or_else(|| self.outer.get(name)).copied().ok_or_else(undefined)
    }

    pub(crate) fn form(&self, value: TensorId) -> Form {
        self.forms.get(&value).copied().unwrap_or(Form::Tensor)
    }

    /// Notes what `values` are, and gives them back.
    pub(crate) fn with_forms(&mut self, values: Vec<TensorId>, forms: impl IntoIterator<Item = Form>) -> Vec<TensorId> {
        self.forms.extend(values.iter().copied().zip(forms));
        values
    }

    /// An input of no known type, so that no op that reads it fails because of it.
    pub(crate) fn stand_in(&mut self, form: Form) -> Result<TensorId> {
        let name = format!("poptorch.unknown{}", self.builder.graph().tensor_count());
        let input = self.builder.input(&name, DType::F32, [Dim::Rest])?;
        Ok(self.with_forms(vec![input], [form])[0])
    }

    /// Gives `names` the values that were made for them, or stand-ins if there are none.
    pub(crate) fn define(
        &mut self,
        names: impl IntoIterator<Item = &'a str>,
        made: Result<Vec<TensorId>>,
    ) -> Result<()> {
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
                None if self.read.contains(name) => self.stand_in(Form::Tensor)?,
                None => continue,
            };
            self.builder.suggest_name(value, name);
            if self.values.insert(name, value).is_some() {
                return Err(ModelProblem::invalid(format!("`{name}` is defined twice")));
            }
        }
        Ok(())
    }

    fn finish(mut self, outputs: impl Iterator<Item = &'a str> + Clone) -> Result<Graph> {
        for name in outputs.clone() {
            if let Some(form) =
                self.values.get(name).map(|&value| self.form(value)).filter(|&form| form != Form::Tensor)
            {
                self.refuse(Unsupported::once(format!("an output that is {}", form.name()), name));
            }
        }
        if !self.unsupported.is_empty() {
            return Err(ModelProblem::Unsupported(self.unsupported));
        }
        if let Some(problem) = self.first_failure {
            return Err(problem);
        }
        for name in outputs {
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
    let what = match &input.ty {
        Some(ty) if ty.sequence_type.is_some() => Form::Sequence.name(),
        Some(ty) if ty.optional_type.is_some() => Form::Optional.name(),
        _ => "not a dense tensor",
    };
    let ty = ty.ok_or_else(|| ModelProblem::unsupported(format!("an input that is {what}"), name))?;
    let dtype = element_type(ty.elem_type().into(), name)?;
    let Some(shape) = &ty.shape else { return Ok(builder.input(name, dtype, [Dim::Rest])?) };
    Ok(builder.input(name, dtype, shape.dim.iter().map(|dim| dimension(dim)))?)
}

pub(crate) fn dimension(dim: &Dimension) -> Dim {
    match (dim.dim_value.map(usize::try_from), dim.dim_param()) {
        // Some converters write 0 for an open size.
        (Some(Ok(size @ 1..)), _) => Dim::Fixed(size),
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
