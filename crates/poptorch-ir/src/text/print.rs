use std::collections::HashSet;
use std::fmt::{self, Write};

use poptorch_tensor::Tensor;
use serde_json::Value;

use super::{PRIMITIVE_PREFIX, word};
use crate::{Graph, Node, NodeId, NodeKind, TensorId};

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.print(f, values)
    }
}

impl Graph {
    /// The text form with `*` in place of each tensor's values, and those tensors in order. That keeps every bit, and
    /// is quick for large ones. [`from_outline`](Self::from_outline) puts the two together again.
    pub fn outline(&self) -> (String, Vec<Tensor>) {
        let (mut text, mut tensors) = (String::new(), Vec::new());
        let set_aside = |f: &mut dyn Write, tensor: &Tensor| {
            tensors.push(tensor.clone());
            f.write_str(" = *")
        };
        self.print(&mut text, set_aside).expect("every op can be printed");
        (text, tensors)
    }

    fn print(&self, f: &mut dyn Write, mut values: impl FnMut(&mut dyn Write, &Tensor) -> fmt::Result) -> fmt::Result {
        let printer = Printer::new(self);
        for (_, node) in self.nodes() {
            printer.node(f, node)?;
            match node.kind() {
                NodeKind::Constant(value) => values(f, value)?,
                NodeKind::State(state) => state.initial.as_ref().map_or(Ok(()), |value| values(f, value))?,
                _ => {}
            }
            writeln!(f)?;
        }
        for (name, tensor) in self.outputs() {
            writeln!(f, "output {} {}", Value::from(name), printer.name(tensor))?;
        }
        if let Some(loss) = self.loss() {
            writeln!(f, "loss {}", printer.name(loss))?;
        }
        self.updates()
            .try_for_each(|(state, value)| writeln!(f, "update {} {}", printer.name(state), printer.name(value)))
    }

    /// One node's line, without its values.
    pub(crate) fn line(&self, node: NodeId) -> String {
        let mut line = String::new();
        Printer::new(self)
            .node(&mut line, self.node(node))
            .map_or_else(|_| self.node(node).kind().name().into(), |()| line)
    }
}

struct Printer<'a> {
    graph: &'a Graph,
    names: Vec<String>,
}

impl<'a> Printer<'a> {
    /// Inputs and state keep their names. Another tensor whose name is taken goes by its number.
    fn new(graph: &'a Graph) -> Self {
        let sources: HashSet<_> = graph.inputs().map(|(id, _)| id).chain(graph.states().map(|(id, _)| id)).collect();
        let mut taken: HashSet<_> = sources.iter().filter_map(|&source| graph.name(source)).collect();
        let names = graph.nodes().flat_map(|(_, node)| node.outputs()).map(|&tensor| {
            match graph.name(tensor).filter(|name| sources.contains(&tensor) || taken.insert(name)) {
                Some(name) => format!("%{}", word(name)),
                None => format!("%{}", tensor.index()),
            }
        });
        Self { graph, names: names.collect() }
    }

    fn name(&self, tensor: TensorId) -> &str {
        &self.names[tensor.index()]
    }

    fn node(&self, f: &mut dyn Write, node: &Node) -> fmt::Result {
        node.outputs().iter().try_for_each(|&output| write!(f, "{} ", self.name(output)))?;
        let (prefix, described) = match node.kind() {
            NodeKind::Input(input) => return write!(f, "= input {input}"),
            NodeKind::State(state) => return write!(f, "= {} {}", state.role.name(), state.ty),
            NodeKind::Constant(value) => return write!(f, "= constant {}", value.ty()),
            NodeKind::Op(op) => ("", serde_json::to_value(&op.0)),
            NodeKind::Primitive(primitive) => (PRIMITIVE_PREFIX, serde_json::to_value(primitive)),
        };
        // Both serialise as `{"name": {attributes}}`.
        let described = described.map_err(|_| fmt::Error)?;
        let (name, attributes) = described.as_object().and_then(|outer| outer.iter().next()).ok_or(fmt::Error)?;
        write!(f, "= {prefix}{name}")?;
        node.inputs().iter().try_for_each(|&input| write!(f, " {}", self.name(input)))?;
        attributes.as_object().into_iter().flatten().try_for_each(|(key, value)| write!(f, " {key}={value}"))?;
        node.label().map_or(Ok(()), |label| write!(f, " @{}", word(label)))?;
        if let Some(mut notes) = node.origin.as_deref().cloned() {
            notes.label = None;
            if !notes.is_empty() {
                write!(f, " #{}", serde_json::json!(notes))?;
            }
        }
        let types = node.outputs().iter().filter_map(|&output| self.graph.ty(output));
        types.enumerate().try_for_each(|(at, ty)| write!(f, "{} {ty}", if at == 0 { " :" } else { "" }))
    }
}

fn values(f: &mut dyn Write, tensor: &Tensor) -> fmt::Result {
    f.write_str(" = [")?;
    tensor.scalars().enumerate().try_for_each(|(at, value)| write!(f, "{}{value}", if at == 0 { "" } else { "," }))?;
    f.write_str("]")
}
