//! Replacing the calls of a model's own functions by their bodies.

use std::collections::HashMap;

use crate::error::{ModelProblem, Result};
use crate::limits::MOST_NODES;
use crate::lossless::Lossless;
use crate::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, entry, is_standard, lookup};
use crate::scope::Names;

/// The note on an inlined node that gives the opset of its function.
const OWN_OPSET: &str = "poptorch.opset";

const DEEPEST: usize = 100;

type Nodes = Vec<Lossless<NodeProto>>;

/// Which functions are inlined.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// Those of the model's own opsets, so that it can still be saved.
    SameOpsets,
    /// All. The nodes of the others remember their [opset](own_opset).
    All,
}

pub(crate) fn inline(model: &mut ModelProto, reach: Reach) -> Result<()> {
    if model.functions.is_empty() {
        return Ok(());
    }
    let mut graph = std::mem::take(model.main_mut());
    let functions = model.functions.iter().map(|function| (function.key(), &**function)).collect();
    let mut inliner = Inliner { model, functions, reach, names: Names::of(&mut graph), callers: Vec::new(), added: 0 };
    let inlined = inliner.graph(&mut graph);
    *model.main_mut() = graph;
    inlined
}

/// The opset of the function that `node` came from, if that is not the model's.
pub(crate) fn own_opset(node: &NodeProto) -> Option<i64> {
    lookup(&node.metadata_props, OWN_OPSET)?.parse().ok()
}

pub(crate) fn identity(from: &str, to: &str) -> Lossless<NodeProto> {
    let (input, output) = (vec![from.into()], vec![to.into()]);
    NodeProto { op_type: Some("Identity".into()), input, output, ..NodeProto::default() }.into()
}

impl FunctionProto {
    fn key(&self) -> [&str; 3] {
        key(self.domain(), self.name(), self.overload())
    }

    fn opset_of(&self, domain: &str) -> Option<i64> {
        let is_wanted = |found: &str| found == domain || (is_standard(found) && is_standard(domain));
        self.opset_import.iter().find(|set| is_wanted(set.domain())).map(|set| set.version())
    }
}

fn key<'a>(domain: &'a str, name: &'a str, overload: &'a str) -> [&'a str; 3] {
    [if is_standard(domain) { "" } else { domain }, name, overload]
}

struct Inliner<'a> {
    model: &'a ModelProto,
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    reach: Reach,
    names: Names,
    /// The functions whose bodies are being inlined.
    callers: Vec<[&'a str; 3]>,
    added: usize,
}

impl<'a> Inliner<'a> {
    fn graph(&mut self, graph: &mut GraphProto) -> Result<()> {
        for node in std::mem::take(&mut graph.node) {
            self.node(node, &mut graph.node)?;
        }
        Ok(())
    }

    fn node(&mut self, mut node: Lossless<NodeProto>, nodes: &mut Nodes) -> Result<()> {
        node.subgraphs_mut().try_for_each(|graph| self.graph(graph))?;
        let called = self.functions.get(&key(node.domain(), node.op_type(), node.overload())).copied();
        let Some(function) = called.filter(|function| self.reach == Reach::All || self.has_same_opsets(function))
        else {
            nodes.push(node);
            return Ok(());
        };
        self.added += function.node.len().max(1);
        let name = function.name();
        if self.callers.contains(&function.key()) {
            return Err(ModelProblem::invalid(format!("the function `{name}` calls itself")));
        }
        if self.callers.len() == DEEPEST || self.added > MOST_NODES {
            let feature = format!("functions nested over {DEEPEST} deep, or of over {MOST_NODES} nodes in all");
            return Err(ModelProblem::unsupported(feature, name));
        }
        self.callers.push(function.key());
        self.body(function, &node)?.into_iter().try_for_each(|inner| self.node(inner, nodes))?;
        self.callers.pop();
        Ok(())
    }

    fn has_same_opsets(&self, function: &FunctionProto) -> bool {
        function.opset_import.iter().all(|set| {
            let is_local = !is_standard(set.domain()) && self.functions.keys().any(|key| key[0] == set.domain());
            is_local || self.model.opset_of(set.domain()) == Some(set.version())
        })
    }

    /// The nodes of `function`, with the values and attributes of `call`.
    fn body(&mut self, function: &FunctionProto, call: &NodeProto) -> Result<Nodes> {
        check_call(function, call)?;
        let operand = |at: usize| call.input.get(at).cloned().unwrap_or_default();
        let mut names: HashMap<_, _> = function.input.iter().cloned().zip((0..).map(operand)).collect();
        let mut copies = Vec::new();
        for (formal, actual) in function.output.iter().zip(&call.output).filter(|(_, actual)| !actual.is_empty()) {
            match names.get(formal) {
                Some(earlier) => copies.push(identity(earlier, actual)),
                None => _ = names.insert(formal.clone(), actual.clone()),
            }
        }
        let (title, mut nodes) = (call.title(), function.node.clone());
        for node in &mut nodes {
            node.name = Some(format!("{title}/{}", node.title()));
            node.rename(&mut |name| {
                let fresh = |name: &String| self.names.claim(&format!("{title}/{name}"));
                *name = names.entry(name.clone()).or_insert_with_key(fresh).clone();
            });
            self.bind_attributes(node, function, call);
        }
        Ok(nodes.into_iter().chain(copies).collect())
    }

    /// An attribute that refers to one of the function's takes the call's value, or the default, or is left out.
    fn bind_attributes(&self, node: &mut NodeProto, function: &FunctionProto, call: &NodeProto) {
        let inner = node.subgraphs_mut().flat_map(|graph| &mut graph.node);
        inner.for_each(|inner| self.bind_attributes(inner, function, call));
        node.attribute.retain_mut(|attribute| {
            let wanted = attribute.ref_attr_name();
            if wanted.is_empty() {
                return true;
            }
            let mut given = call.attribute.iter().chain(&function.attribute_proto);
            let Some(value) = given.find(|given| given.name() == wanted) else { return false };
            let name = std::mem::replace(attribute, value.clone()).name.take();
            attribute.name = name;
            true
        });
        let opset = function.opset_of(node.domain()).filter(|&own| Some(own) != self.model.opset_of(node.domain()));
        node.metadata_props.extend(opset.filter(|_| self.reach == Reach::All).map(|opset| entry(OWN_OPSET, opset)));
    }
}

fn check_call(function: &FunctionProto, call: &NodeProto) -> Result<()> {
    let defaults = || function.attribute_proto.iter().map(|default| default.name());
    let is_declared = |name| function.attribute.iter().map(String::as_str).chain(defaults()).any(|known| known == name);
    let excess = match call.attribute.iter().find(|attribute| !is_declared(attribute.name())) {
        Some(attribute) => format!("the attribute `{}`", attribute.name()),
        None if call.input.len() > function.input.len() => format!("input {}", function.input.len() + 1),
        None if call.output.len() > function.output.len() => format!("output {}", function.output.len() + 1),
        None => return Ok(()),
    };
    Err(ModelProblem::invalid(format!(
        "node `{}` has {excess}, which the function `{}` lacks",
        call.title(),
        function.name()
    )))
}
