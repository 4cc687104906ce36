//! One node as an op's rule sees it. Whatever the rule does not ask for is reported as unsupported.

use std::ops::{Deref, DerefMut};

use poptorch_ir::{Builder, TensorId};
use poptorch_tensor::{DType, Tensor};

use crate::error::{ModelProblem, Result, Unsupported};
use crate::import::Importer;
use crate::ops;
use crate::proto::{AttributeKind, AttributeProto, NodeProto, is_standard};

/// A node being imported. It dereferences to the builder.
pub(crate) struct Node<'i, 'a> {
    pub(crate) importer: &'i mut Importer<'a>,
    pub(crate) proto: &'a NodeProto,
    pub(crate) opset: i64,
    pub(crate) inputs: Vec<Option<TensorId>>,
    inputs_asked: usize,
    attributes_asked: Vec<&'static str>,
}

impl<'i, 'a> Node<'i, 'a> {
    pub(crate) fn new(
        importer: &'i mut Importer<'a>,
        proto: &'a NodeProto,
        opset: i64,
        inputs: Vec<Option<TensorId>>,
    ) -> Self {
        Self { importer, proto, opset, inputs, inputs_asked: 0, attributes_asked: Vec::new() }
    }

    /// Adds the node's ops to the graph, and returns its outputs.
    pub(crate) fn translate(mut self) -> Result<Vec<TensorId>> {
        let (proto, opset) = (self.proto, self.opset);
        let op = match proto.domain() {
            domain if is_standard(domain) => proto.op_type().into(),
            domain => format!("{domain}.{}", proto.op_type()),
        };
        let unsupported = |feature| Err(ModelProblem::unsupported(feature, proto.title()));
        let outputs = match ops::find(&op) {
            None => return unsupported(format!("op {op}")),
            Some((since, _)) if opset < since => return unsupported(format!("op {op} before opset {since}")),
            Some((_, rule)) => rule(&mut self)?,
        };
        for attribute in &proto.attribute {
            if !self.attributes_asked.contains(&attribute.name()) {
                self.refuse(format!("the attribute `{}` at opset {opset}", attribute.name()));
            }
        }
        if let Some(at) = (self.inputs_asked..self.inputs.len()).find(|&at| self.inputs[at].is_some()) {
            self.refuse(format!("input {} at opset {opset}", at + 1));
        }
        if let Some(at) = (outputs.len()..proto.output.len()).find(|&at| self.is_read(at)) {
            self.refuse(format!("output {}", at + 1));
        }
        Ok(outputs)
    }

    /// Notes a feature that is not supported. The rule goes on, so that its other obstacles are found too.
    pub(crate) fn refuse(&mut self, feature: impl AsRef<str>) {
        let feature = format!("{} with {}", self.proto.op_type(), feature.as_ref());
        self.importer.refuse(Unsupported::once(feature, self.proto.title()));
    }

    pub(crate) fn invalid(&self, detail: impl AsRef<str>) -> ModelProblem {
        ModelProblem::invalid(format!("{} node `{}` {}", self.proto.op_type(), self.proto.title(), detail.as_ref()))
    }

    /// Whether anything reads the output at this position.
    pub(crate) fn is_read(&self, output: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| self.importer.read.contains(name.as_str()))
    }

    pub(crate) fn optional(&mut self, at: usize) -> Option<TensorId> {
        self.inputs_asked = self.inputs_asked.max(at + 1);
        self.inputs.get(at).copied().flatten()
    }

    pub(crate) fn required(&mut self, at: usize) -> Result<TensorId> {
        self.optional(at).ok_or_else(|| self.invalid(format!("lacks input {}", at + 1)))
    }

    /// The first `N` inputs.
    pub(crate) fn operands<const N: usize>(&mut self) -> Result<[TensorId; N]> {
        let mut operands = [self.required(0)?; N];
        for (at, operand) in operands.iter_mut().enumerate() {
            *operand = self.required(at)?;
        }
        Ok(operands)
    }

    /// Every input, of which there is at least one.
    pub(crate) fn all_operands(&mut self) -> Result<Vec<TensorId>> {
        (0..self.inputs.len().max(1)).map(|at| self.required(at)).collect()
    }

    /// A list of integers that was an attribute until it became input `at` in opset `since`.
    pub(crate) fn list(&mut self, name: &'static str, at: usize, since: i64) -> Result<Option<TensorId>> {
        if self.opset >= since {
            return Ok(self.optional(at));
        }
        self.ints(name)?.map(|values| self.vector(values)).transpose()
    }

    /// `value`, which the node must have given as `name`.
    pub(crate) fn given<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.invalid(format!("lacks `{name}`")))
    }

    pub(crate) fn attribute(&mut self, name: &'static str, kind: AttributeKind) -> Result<Option<&'a AttributeProto>> {
        self.attributes_asked.push(name);
        match self.proto.attribute.iter().find(|attribute| attribute.name() == name) {
            Some(found) if found.kind() != kind as i32 => Err(self.invalid(format!("needs `{name}` as {kind:?}"))),
            found => Ok(found.map(Deref::deref)),
        }
    }

    pub(crate) fn int(&mut self, name: &'static str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeKind::Int)?.map(AttributeProto::i))
    }

    /// An attribute of 0 or 1. Any other value is refused.
    pub(crate) fn given_flag(&mut self, name: &'static str) -> Result<Option<bool>> {
        let value = self.int(name)?;
        if let Some(other) = value.filter(|value| !matches!(value, 0 | 1)) {
            self.refuse(format!("{name}={other}"));
        }
        Ok(value.map(|value| value != 0))
    }

    /// A switch that the specification defines as on for every value but 0, its default.
    pub(crate) fn is_nonzero(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.int(name)?.is_some_and(|value| value != 0))
    }

    /// A flag that is true unless it is given.
    pub(crate) fn flag_or_true(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.given_flag(name)?.unwrap_or(true))
    }

    /// A flag that is false unless it is given.
    pub(crate) fn flag(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.given_flag(name)?.unwrap_or(false))
    }

    pub(crate) fn float(&mut self, name: &'static str) -> Result<Option<f64>> {
        Ok(self.attribute(name, AttributeKind::Float)?.map(|attribute| attribute.f().into()))
    }

    pub(crate) fn ints(&mut self, name: &'static str) -> Result<Option<&'a [i64]>> {
        Ok(self.attribute(name, AttributeKind::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    pub(crate) fn tensor(&mut self, name: &'static str) -> Result<Option<Tensor>> {
        let tensor = self.attribute(name, AttributeKind::Tensor)?.and_then(|attribute| attribute.t.as_ref());
        let value = tensor.map(|tensor| tensor.value()).transpose();
        // Such a tensor seldom has a name of its own.
        value.map_err(|problem| match problem {
            ModelProblem::Unsupported(found) => ModelProblem::unsupported(&found[0].feature, self.proto.title()),
            _ => self.invalid(format!("has a `{name}` whose data does not fit its shape")),
        })
    }

    /// A string attribute, which is refused unless it is among `supported`. The first of those is its default.
    pub(crate) fn choice(&mut self, name: &'static str, supported: &[&'static str]) -> Result<&'static str> {
        let Some(attribute) = self.attribute(name, AttributeKind::String)? else { return Ok(supported[0]) };
        let found = supported.iter().find(|value| value.as_bytes() == attribute.s());
        if found.is_none() {
            self.refuse(format!("{name}={}", String::from_utf8_lossy(attribute.s())));
        }
        Ok(found.unwrap_or(&supported[0]))
    }

    pub(crate) fn vector(&mut self, values: &[i64]) -> Result<TensorId> {
        Ok(self.constant(Tensor::new([values.len()], values)?))
    }

    /// A scalar of the element type of `like`.
    pub(crate) fn scalar(&mut self, value: f64, like: TensorId) -> Result<TensorId> {
        if let Some(dtype) = self.graph().ty(like).map(|ty| ty.dtype) {
            return Ok(self.constant(Tensor::scalar(dtype, value)));
        }
        let wide = self.constant(Tensor::scalar(DType::F64, value));
        Ok(self.cast_like(wide, like)?)
    }

    pub(crate) fn known_shape(&self, x: TensorId) -> Option<&[usize]> {
        self.graph().ty(x).map(|ty| &ty.shape[..])
    }

    /// Whether `x` is a constant that holds only zeros, whatever type it has been cast to since.
    pub(crate) fn is_zero(&self, x: TensorId) -> bool {
        self.before_casts(x).is_some_and(|value| value.scalars().all(|value| !value.is_true()))
    }

    /// The value of a constant with one element, whatever type it has been cast to since.
    pub(crate) fn constant_scalar(&self, x: TensorId) -> Option<f64> {
        Some(self.before_casts(x).filter(|value| value.shape().elements() == 1)?.scalars().next()?.to_f64())
    }

    fn before_casts(&self, mut x: TensorId) -> Option<&Tensor> {
        let graph = self.graph();
        while matches!(graph.node(graph.producer(x)).kind().name(), "cast" | "cast_like") {
            x = graph.node(graph.producer(x)).inputs()[0];
        }
        graph.constant(x)
    }
}

impl Deref for Node<'_, '_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.importer.builder
    }
}

impl DerefMut for Node<'_, '_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.importer.builder
    }
}
