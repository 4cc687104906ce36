//! Where a node came from: its scopes and layer, its place in the source, and the attributes that were set for it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use petgraph::graph::NodeIndex;
use serde::{Deserialize, Serialize};

use crate::{Builder, Graph, GraphError, Node, NodeId};

impl Builder {
    /// Runs `build` in a scope, whose name leads the labels of the ops that it adds, as in `encoder/block1/fc`.
    ///
    /// Labels show in messages and profiles. The names of weights do not change.
    pub fn scope<T>(&mut self, name: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        self.scopes.push(name.into());
        let layer = self.layer.take();
        self.set_label(None);
        let built = build(self);
        self.scopes.pop();
        self.set_label(layer.as_deref());
        built
    }

    /// Names the layer that the ops added from now on belong to, for messages and profiles.
    pub fn set_label(&mut self, label: Option<&str>) {
        self.layer = label.map(Into::into);
        let path: Vec<_> = self.scopes.iter().map(String::as_str).chain(label).collect();
        self.origin_mut().label = (!path.is_empty()).then(|| path.join("/"));
    }

    /// Says which line of the model's source the ops added from now on come from, for messages and profiles.
    pub fn set_location(&mut self, location: Option<Location>) {
        self.origin_mut().location = location;
    }

    /// Gives `key` a `value` under `attribute` for the ops added from now on. Attributes are notes for tools that read
    /// the graph, and never change a result.
    pub fn set_attribute(&mut self, attribute: &str, key: &str, value: &str) {
        self.origin_mut().attributes.entry(attribute.into()).or_default().insert(key.into(), value.into());
    }

    /// Undoes [`set_attribute`](Self::set_attribute) for the ops added from now on.
    pub fn clear_attribute(&mut self, attribute: &str, key: &str) -> Result<(), GraphError> {
        let attributes = &mut self.origin_mut().attributes;
        let cleared = attributes.get_mut(attribute).and_then(|pairs| pairs.remove(key));
        attributes.retain(|_, pairs| !pairs.is_empty());
        cleared.map(drop).ok_or_else(|| GraphError::AttributeNotSet { attribute: attribute.into(), key: key.into() })
    }

    fn origin_mut(&mut self) -> &mut Origin {
        Arc::make_mut(self.origin.get_or_insert_default())
    }
}

impl Graph {
    /// Gives `key` a `value` under `attribute` for one node that has been added.
    pub fn annotate(&mut self, node: NodeId, attribute: &str, key: &str, value: &str) {
        let origin = Arc::make_mut(self.nodes[NodeIndex::new(node.index())].origin.get_or_insert_default());
        origin.attributes.entry(attribute.into()).or_default().insert(key.into(), value.into());
    }

    /// Forgets which line of source each node came from.
    pub fn clear_locations(&mut self) {
        for origin in self.nodes.node_weights_mut().filter_map(|node| node.origin.as_mut()) {
            Arc::make_mut(origin).location = None;
        }
    }
}

impl Node {
    /// The scopes and the layer that it came from.
    pub fn label(&self) -> Option<&str> {
        self.origin.as_ref()?.label.as_deref()
    }

    /// The line of source that it came from.
    pub fn location(&self) -> Option<&Location> {
        self.origin.as_ref()?.location.as_ref()
    }

    /// Its label and location as messages and profiles show them, such as `encoder/fc (model.py:12)`.
    pub fn provenance(&self) -> Option<Cow<'_, str>> {
        self.origin.as_ref()?.describe()
    }

    /// The value of `key` under `attribute`, if it has one.
    pub fn attribute(&self, attribute: &str, key: &str) -> Option<&str> {
        Some(self.origin.as_ref()?.attributes.get(attribute)?.get(key)?)
    }

    /// Each attribute, key and value that was set when it was added, sorted by attribute and then by key.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        let attributes = self.origin.iter().flat_map(|origin| &origin.attributes);
        attributes.flat_map(|(attribute, pairs)| pairs.iter().map(move |(key, value)| (&**attribute, &**key, &**value)))
    }
}

/// A line in a model's source, in whatever language that is written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Location {
    /// The file's path.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
}

impl Location {
    /// Line number `line` of `file`.
    pub fn new(file: impl Into<String>, line: u32) -> Self {
        Self { file: file.into(), line }
    }

    /// The line of Rust that calls this.
    #[track_caller]
    pub fn caller() -> Self {
        let caller = std::panic::Location::caller();
        Self::new(caller.file(), caller.line())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Origin {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    location: Option<Location>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<String, BTreeMap<String, String>>,
}

impl Origin {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn describe(&self) -> Option<Cow<'_, str>> {
        match (&self.label, &self.location) {
            (Some(label), Some(location)) => Some(format!("{label} ({location})").into()),
            (None, Some(location)) => Some(location.to_string().into()),
            (label, None) => label.as_deref().map(Into::into),
        }
    }
}
