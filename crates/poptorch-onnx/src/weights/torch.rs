//! What PyTorch's dynamo exporter records about the module that a file came from.

use std::collections::HashMap;

use crate::proto::{GraphProto, NodeProto, ValueInfoProto, lookup};

/// The module's parameters, buffers and constant tensors.
pub(super) struct Signature {
    /// Each tensor's name in the module, by its name in the traced program.
    names: HashMap<String, String>,
    kinds: HashMap<String, Kind>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Parameter,
    Buffer,
    Constant,
}

/// An argument of the PyTorch call that a node came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Argument<'a> {
    /// One of the module's tensors.
    Tensor(&'a str),
    /// A number, a list or `None`.
    Literal,
    /// An input, or the result of another call.
    Computed,
}

impl Signature {
    /// Reads lines such as `p_fc_weight: PARAMETER target='fc.weight'`.
    pub(super) fn of(graph: &GraphProto) -> Option<Self> {
        let text = lookup(&graph.metadata_props, "pkg.torch.export.ExportedProgram.graph_signature")?;
        let (mut names, mut kinds) = (HashMap::new(), HashMap::new());
        for (traced, description) in text.lines().filter_map(|line| line.split_once(": ")) {
            let Some((kind, rest)) = description.split_once(" target='") else { continue };
            let name = rest.split('\'').next().unwrap_or(rest);
            let kind = match kind {
                "PARAMETER" => Kind::Parameter,
                "BUFFER" => Kind::Buffer,
                "CONSTANT_TENSOR" => Kind::Constant,
                _ => continue,
            };
            names.insert(traced.into(), name.into());
            kinds.insert(name.into(), kind);
        }
        // Older exporters wrote the signature in another form.
        (!kinds.is_empty() || text.contains("# inputs")).then_some(Self { names, kinds })
    }

    pub(super) fn kind(&self, name: &str) -> Option<Kind> {
        self.kinds.get(name).copied()
    }

    pub(super) fn tensors(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.kinds.iter().filter(move |(_, known)| **known == kind).map(|(name, _)| name.as_str())
    }

    /// The module's tensors that the call behind `node` takes, also in lists.
    pub(super) fn tensors_taken<'a>(&'a self, node: &'a NodeProto) -> impl Iterator<Item = &'a str> {
        let traced = call(node).split('%').filter_map(|rest| rest.split([',', ')', ']', '}']).next());
        traced.filter_map(|traced| self.names.get(traced)).map(String::as_str)
    }

    /// The arguments of the call behind `node`.
    pub(super) fn arguments(&self, node: &NodeProto) -> Vec<Argument<'_>> {
        let argument = |text: &str| match text.strip_prefix('%').and_then(|traced| self.names.get(traced)) {
            Some(name) => Argument::Tensor(name),
            None if text.contains('%') => Argument::Computed,
            None => Argument::Literal,
        };
        argument_texts(node).map(argument).collect()
    }
}

/// The call behind `node`, such as `… = call_function[target=…](args = (%x, %p_fc_weight, None, [1, 1]), kwargs = {})`.
fn call(node: &NodeProto) -> &str {
    lookup(&node.metadata_props, "pkg.torch.onnx.fx_node").unwrap_or_default()
}

/// The ATen function behind `node`, such as `linear`; empty if the file does not say.
pub(super) fn function(node: &NodeProto) -> &str {
    let name = call(node).split_once("target=torch.ops.aten.").and_then(|(_, rest)| rest.split(['.', ']']).next());
    name.unwrap_or_default()
}

/// The arguments of the call behind `node`, as they are written.
pub(super) fn argument_texts(node: &NodeProto) -> impl Iterator<Item = &str> {
    let list = call(node).split_once("(args = (").and_then(|(_, rest)| rest.rsplit_once("), kwargs = "));
    let mut depth = 0_i64;
    let separates = move |character: char| {
        depth += i64::from(matches!(character, '[' | '(')) - i64::from(matches!(character, ']' | ')'));
        character == ',' && depth == 0
    };
    list.map_or("", |(list, _)| list).split(separates).map(str::trim).filter(|text| !text.is_empty())
}

/// The `padding_idx` of the embedding that `node` came from.
pub(crate) fn padding_index(node: &NodeProto) -> Option<u32> {
    argument_texts(node).nth(2).filter(|_| function(node) == "embedding")?.parse().ok()
}

/// The values that the exporter's optimiser computed this one from, if it did.
pub(super) fn folded_from(info: &ValueInfoProto) -> Option<impl Iterator<Item = &str>> {
    lookup(&info.metadata_props, "pkg.onnxscript.optimizer.folded_from").map(quoted)
}

/// The submodule that made `node`, such as `layer1.0.conv1`.
pub(crate) fn layer_name(node: &NodeProto) -> Option<&str> {
    // The scopes run from the root module, whose name is empty, down to the call itself.
    let scopes: Vec<_> = quoted(lookup(&node.metadata_props, "pkg.torch.onnx.name_scopes")?).collect();
    scopes.into_iter().rev().nth(1).filter(|name| !name.is_empty())
}

/// The strings in a Python list such as `['a', 'b']`.
fn quoted(list: &str) -> impl Iterator<Item = &str> {
    list.split('\'').skip(1).step_by(2)
}
