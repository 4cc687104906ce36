//! What a step returns besides the model's outputs, and how often.

use poptorch_passes::Anchored;

use crate::{Builder, Error, Graph, GraphError, Returned, TensorId};

/// A tensor for [`Compiler::anchor`](crate::Compiler::anchor) to return. A [`TensorId`] and a name convert to it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Anchor {
    /// The tensor itself.
    Value(TensorId),
    /// The gradient of one micro-batch's loss with respect to a weight, an input or any other float, unscaled.
    Gradient(TensorId),
    /// The value of a weight or buffer after the update.
    Updated(TensorId),
    /// The tensor of this name; or its gradient, after `Gradient___`; or its updated value, after `UpdatedVar___`.
    Named(String),
}

impl From<TensorId> for Anchor {
    fn from(tensor: TensorId) -> Self {
        Self::Value(tensor)
    }
}

impl From<&str> for Anchor {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

/// What a session knows of a model's outputs beyond what the graph says.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Returns {
    /// The outputs that are anchors, with what they stand for unless that is their value.
    pub(crate) anchors: Vec<(String, Option<Anchored>)>,
    /// The outputs that have a mode of their own. The last entry of a name counts.
    pub(crate) modes: Vec<(String, Returned)>,
}

impl Returns {
    /// Adds `anchors` to the outputs of `graph`.
    pub(crate) fn new(
        graph: &mut Graph,
        anchors: Vec<(String, Anchor)>,
        modes: Vec<(String, Returned)>,
    ) -> Result<Self, Error> {
        let mut returns = Self { anchors: Vec::new(), modes };
        for (name, anchor) in anchors {
            let (tensor, anchored) = resolve(graph, &anchor)?;
            let mut builder = Builder::from(std::mem::take(graph));
            builder.output(&name, tensor)?;
            *graph = builder.finish();
            returns.anchors.push((name, anchored));
        }
        let outputs = || graph.outputs().map(|(name, _)| name);
        match returns.modes.iter().find(|(name, _)| outputs().all(|known| known != name)) {
            Some((name, _)) => Err(GraphError::unknown_name("output", name, outputs()).into()),
            None => Ok(returns),
        }
    }

    pub(crate) fn is_anchor(&self, output: &str) -> bool {
        self.anchors.iter().any(|(name, _)| name == output)
    }

    /// What `output` stands for, if it is an anchor that only training has.
    pub(crate) fn anchored(&self, output: &str) -> Option<Anchored> {
        self.anchors.iter().find(|(name, _)| name == output)?.1
    }

    pub(crate) fn mode(&self, output: &str) -> Option<Returned> {
        self.modes.iter().rfind(|(name, _)| name == output).map(|&(_, returned)| returned)
    }
}

fn resolve(graph: &Graph, anchor: &Anchor) -> Result<(TensorId, Option<Anchored>), GraphError> {
    let name = match anchor {
        Anchor::Value(tensor) => return Ok((*tensor, None)),
        Anchor::Gradient(tensor) => return Ok((*tensor, Some(Anchored::Gradient))),
        Anchor::Updated(tensor) => return Ok((*tensor, Some(Anchored::Updated))),
        Anchor::Named(name) => name,
    };
    let prefixes = [("Gradient___", Anchored::Gradient), ("UpdatedVar___", Anchored::Updated)];
    let prefixed = prefixes.into_iter().find_map(|(prefix, kind)| Some((name.strip_prefix(prefix)?, Some(kind))));
    let (name, anchored) = prefixed.unwrap_or((name, None));
    // Inputs, state and outputs come first, as only their names are sure to be their own.
    let named = || {
        let sources = graph.inputs().map(|(tensor, _)| tensor).chain(graph.states().map(|(tensor, _)| tensor));
        let computed = graph.nodes().filter(|(_, node)| !node.inputs().is_empty());
        let with_name = |tensor| Some((graph.name(tensor)?, tensor));
        let computed = computed.flat_map(|(_, node)| node.outputs()).copied().filter_map(with_name);
        sources.filter_map(with_name).chain(graph.outputs()).chain(computed)
    };
    let found = named().find(|(known, _)| *known == name).map(|(_, tensor)| (tensor, anchored));
    found.ok_or_else(|| GraphError::unknown_name("tensor", name, named().map(|(name, _)| name)))
}
