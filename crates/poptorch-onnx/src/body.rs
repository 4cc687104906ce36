//! Subgraphs. Each is imported once, as a graph whose inputs have no types yet, and is inlined when they have.

use std::collections::HashSet;

use poptorch_ir::{Graph, TensorId};

use crate::error::{ModelProblem, Result};
use crate::import::{Form, Importer};
use crate::node::Node;
use crate::proto::{AttributeKind, GraphProto};

/// Rules may look at a captured constant of up to this many elements while the subgraph is imported.
const SEEN_ELEMENTS: usize = 64;

/// The outer values that a node's subgraphs read.
pub(crate) struct Captures<'a> {
    names: Vec<&'a str>,
    pub(crate) values: Vec<TensorId>,
}

/// An imported subgraph. Its inputs are its arguments, then the captures.
pub(crate) struct Body {
    pub(crate) graph: Graph,
    /// What each output is.
    pub(crate) forms: Vec<Form>,
}

impl<'a> Node<'_, 'a> {
    /// A graph attribute.
    pub(crate) fn subgraph(&mut self, name: &'static str) -> Result<Option<&'a GraphProto>> {
        Ok(self.attribute(name, AttributeKind::Graph)?.and_then(|attribute| attribute.g.as_deref()))
    }

    /// The outputs of `graph`, an attribute of this node, whose inputs are the tensors `arguments`.
    pub(crate) fn inline(&mut self, graph: &'a GraphProto, arguments: &[TensorId]) -> Result<Vec<TensorId>> {
        let captures = self.captures(&[graph])?;
        let body = self.body(&vec![Form::Tensor; arguments.len()], &captures, |inner, x| inner.subgraph(graph, x))?;
        let (operands, count) = ([arguments, &captures.values].concat(), arguments.len() + captures.values.len());
        let (operands, forms) = (self.with_random_state(operands, &[&body])?, body.forms.clone());
        let outputs = self.later_on_all(&operands, forms.len(), move |g, x| g.inline(&body.graph, &x[..count]))?;
        Ok(self.importer.with_forms(outputs, forms))
    }

    pub(crate) fn captures(&self, graphs: &[&'a GraphProto]) -> Result<Captures<'a>> {
        let (mut seen, reader) = (HashSet::new(), format!("a subgraph of node `{}`", self.proto.title()));
        let names: Vec<_> =
            graphs.iter().flat_map(|graph| graph.captures()).filter(|name| seen.insert(*name)).collect();
        let values = names.iter().map(|name| self.importer.value(name, &reader)).collect::<Result<_>>()?;
        Ok(Captures { names, values })
    }

    /// The graph whose outputs `build` makes from `arguments`, with an importer that knows the `captures` by name.
    pub(crate) fn body(
        &mut self,
        arguments: &[Form],
        captures: &Captures<'a>,
        build: impl FnOnce(&mut Importer<'a>, &[TensorId]) -> Result<Vec<TensorId>>,
    ) -> Result<Body> {
        let mut inner = self.importer.nested();
        let arguments = arguments.iter().map(|&form| inner.stand_in(form)).collect::<Result<Vec<_>>>()?;
        for (&name, &outer) in captures.names.iter().zip(&captures.values) {
            let input = inner.stand_in(self.importer.form(outer))?;
            let small = self.graph().constant(outer).filter(|value| value.shape().elements() <= SEEN_ELEMENTS);
            let value = small.map_or(input, |value| inner.builder.constant(value.clone()));
            inner.outer.insert(name, value);
        }
        let outputs = build(&mut inner, &arguments);
        self.importer.take_problems(&mut inner);
        let outputs = outputs?;
        for (number, &output) in outputs.iter().enumerate() {
            inner.builder.output(&number.to_string(), output)?;
        }
        let forms = outputs.iter().map(|&output| inner.form(output)).collect();
        Ok(Body { graph: inner.builder.finish(), forms })
    }

    /// `operands`, followed by the random state if any of `bodies` draws from it.
    pub(crate) fn with_random_state(&mut self, mut operands: Vec<TensorId>, bodies: &[&Body]) -> Result<Vec<TensorId>> {
        if bodies.iter().any(|body| body.graph.random_state().is_some()) {
            operands.push(self.random_state()?);
        }
        Ok(operands)
    }
}

impl<'a> Importer<'a> {
    /// Adds the nodes of `graph`, whose inputs are `arguments`, and gives its outputs.
    pub(crate) fn subgraph(&mut self, graph: &'a GraphProto, arguments: &[TensorId]) -> Result<Vec<TensorId>> {
        let initialised: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
        let names = graph.input.iter().map(|input| input.name());
        // Old files list their initializers as inputs too.
        let names: Vec<_> =
            names.filter(|name| graph.input.len() == arguments.len() || !initialised.contains(name)).collect();
        if names.len() != arguments.len() {
            let (found, given) = (names.len(), arguments.len());
            return Err(ModelProblem::invalid(format!("a subgraph takes {found} inputs, but is given {given}")));
        }
        self.read = graph.reads().collect();
        self.define(names.iter().copied(), Ok(arguments.to_vec()))?;
        for tensor in graph.initializer.iter().filter(|tensor| !names.contains(&tensor.name())) {
            let value = tensor.value().map(|value| vec![self.builder.constant(value)]);
            self.define([tensor.name()], value)?;
        }
        self.add_nodes(graph)?;
        graph.output.iter().map(|output| self.value(output.name(), "a subgraph's output")).collect()
    }
}
