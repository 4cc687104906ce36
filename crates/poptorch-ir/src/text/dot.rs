//! A graph as a drawing, in Graphviz's DOT language.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use crate::{Graph, Node, NodeKind, TensorId};

/// A drawing of a graph, which prints as DOT. [`Graph::dot`] makes one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dot<'a> {
    graph: &'a Graph,
    ops: Range<usize>,
    shows_labels: bool,
}

impl Graph {
    /// A drawing of every op, numbered in order, and of the tensors that they read and make.
    pub fn dot(&self) -> Dot<'_> {
        Dot { graph: self, ops: 0..usize::MAX, shows_labels: false }
    }
}

impl Dot<'_> {
    /// Draws only the ops with these numbers.
    pub fn ops(self, ops: Range<usize>) -> Self {
        Self { ops, ..self }
    }

    /// Shows each op's label too.
    pub fn with_labels(self) -> Self {
        Self { shows_labels: true, ..self }
    }

    fn op(&self, f: &mut fmt::Formatter, number: usize, node: &Node) -> fmt::Result {
        let label = node.label().filter(|_| self.shows_labels).map_or_else(String::new, |label| format!("\n{label}"));
        let text = quoted(&format!("{number}. {}{label}", node.kind().name()));
        writeln!(f, "  op{number} [shape=box, label={text}];")?;
        node.inputs().iter().try_for_each(|input| writeln!(f, "  t{} -> op{number};", input.index()))?;
        node.outputs().iter().try_for_each(|output| writeln!(f, "  op{number} -> t{};", output.index()))
    }

    fn tensor(&self, f: &mut fmt::Formatter, tensor: TensorId) -> fmt::Result {
        let (graph, source) = (self.graph, self.graph.node(self.graph.producer(tensor)));
        let mut lines = Vec::new();
        lines.extend((!is_op(source)).then(|| source.kind().name().to_owned()));
        lines.extend(graph.name(tensor).map(str::to_owned));
        lines.extend(graph.ty(tensor).map(ToString::to_string));
        lines.extend(graph.outputs().filter(|output| output.1 == tensor).map(|(name, _)| format!("output {name}")));
        lines.extend((graph.loss() == Some(tensor)).then(|| "loss".to_owned()));
        let updated = graph.updates().filter(|update| update.1 == tensor).filter_map(|(state, _)| graph.name(state));
        lines.extend(updated.map(|name| format!("new {name}")));
        writeln!(f, "  t{} [label={}];", tensor.index(), quoted(&lines.join("\n")))
    }
}

impl fmt::Display for Dot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "digraph {{")?;
        let ops = self.graph.nodes().map(|(_, node)| node).filter(|node| is_op(node)).enumerate();
        let mut tensors = BTreeSet::new();
        for (number, node) in ops.filter(|(number, _)| self.ops.contains(number)) {
            self.op(f, number, node)?;
            tensors.extend(node.inputs().iter().chain(node.outputs()));
        }
        tensors.into_iter().try_for_each(|tensor| self.tensor(f, tensor))?;
        writeln!(f, "}}")
    }
}

fn is_op(node: &Node) -> bool {
    !matches!(node.kind(), NodeKind::Input(_) | NodeKind::State(_) | NodeKind::Constant(_))
}

/// A string that Graphviz shows as `text`. It reads escapes and HTML entities even between quotes.
fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', r"\n");
    format!("\"{}\"", escaped.replace(char::is_control, "\u{fffd}"))
}
