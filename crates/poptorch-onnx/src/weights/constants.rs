//! Weights that a file keeps as constants.

use std::collections::HashSet;

use super::fixed::{Surroundings, is_uniform};
use super::purpose::Purpose;
use super::torch::{Kind, Signature};
use super::untie::add_initializers;
use super::uses::{Use, Uses, has_purpose, producers, uses};
use crate::lossless::Lossless;
use crate::proto::{ModelProto, NodeProto, TensorProto};

/// Ops that may stand between a weight and its layer, and the most of them that do.
const VIEWS: &[&str] = &["Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];
const MOST_VIEWS: usize = 4;

/// Layers whose bias may be an `Add` of its own.
const LAYERS: &[&str] = &["Conv", "ConvTranspose", "Gemm", "MatMul"];

#[derive(Default)]
pub(super) struct Constants {
    /// Those that are a layer's weights or statistics. They are all initializers now.
    promoted: HashSet<String>,
    /// Those that may be weights too, and are not trained.
    pub(super) left: Vec<String>,
}

impl Constants {
    /// Whether `name` is that of a promoted constant, or of a numbered copy of one.
    pub(super) fn is_promoted(&self, name: &str) -> bool {
        let original = name.rsplit_once('.').filter(|(_, number)| number.parse::<usize>().is_ok());
        self.promoted.contains(name) || original.is_some_and(|(name, _)| self.promoted.contains(name))
    }
}

/// Whether a simplifier made this initializer of a Constant node, whose name it kept.
pub(super) fn was_node(name: &str) -> bool {
    name.contains("Constant_") && name.contains("output_")
}

/// Turns the Constant nodes that are plainly a layer's weights into initializers.
pub(super) fn promote(model: &mut ModelProto, signature: Option<&Signature>, is_torch: bool) -> Constants {
    let (graph, uses) = (model.main(), uses(model));
    let around = Surroundings { graph, producers: producers(graph), is_torch };
    let floats = graph.initializer.iter().filter(|tensor| tensor.is_float());
    let (former, proper): (Vec<_>, Vec<_>) = floats.cloned().partition(|tensor| was_node(tensor.name()));
    // PyTorch writes every parameter as an initializer, so beside those a constant is a fixed filter or the like.
    let are_fixed = is_torch && proper.iter().any(|tensor| feeds_layer(&around, &uses, tensor, tensor.name(), 0));

    let (mut found, mut moved) = (Constants::default(), Vec::new());
    let nodes = graph.node.iter().filter_map(|node| Some((value_of(node)?, true)));
    for (tensor, is_node) in nodes.chain(former.into_iter().map(|tensor| (tensor, false))) {
        let (name, Some(direct)) = (tensor.name(), uses.get(tensor.name())) else { continue };
        let is_recorded = matches!(signature.and_then(|all| all.kind(name)), Some(Kind::Parameter | Kind::Buffer));
        let is_free = || !around.is_scaffolding(&tensor, direct) && !around.looks_fixed(&tensor, direct);
        let is_layers = feeds_layer(&around, &uses, &tensor, name, 0) && is_free();
        if is_recorded || (is_layers && !are_fixed) {
            found.promoted.insert(name.into());
            moved.extend(is_node.then_some(tensor));
        } else if are_fixed {
            let is_doubtful = is_layers && signature.is_none() && has_purpose(direct, Purpose::Parameter);
            found.left.extend((is_doubtful && !is_uniform(&tensor)).then(|| name.into()));
        } else if tensor.dims.iter().any(|&size| size > 1) && has_purpose(direct, Purpose::Operand) && is_free() {
            found.left.push(name.into());
        }
    }
    if found.promoted.is_empty() && !are_fixed {
        found.left.clear();
    }
    let names: HashSet<_> = moved.iter().map(|tensor| tensor.name()).collect();
    let is_moved = |node: &NodeProto| node.output.first().is_some_and(|name| names.contains(name.as_str()));
    model.main_mut().node.retain(|node| node.op_type() != "Constant" || !is_moved(node));
    add_initializers(model, moved);
    found
}

/// The floats of a Constant node, as an initializer.
fn value_of(node: &NodeProto) -> Option<Lossless<TensorProto>> {
    let ("Constant", [name], [attribute]) = (node.op_type(), &node.output[..], &node.attribute[..]) else {
        return None;
    };
    let mut tensor = match attribute.name() {
        "value" => attribute.t.clone().filter(|tensor| tensor.is_float())?,
        "value_floats" => {
            let (dims, float_data) = (vec![attribute.floats.len() as i64], attribute.floats.clone());
            TensorProto { dims, float_data, data_type: Some(1), ..TensorProto::default() }.into()
        }
        _ => return None,
    };
    tensor.name = Some(name.clone());
    Some(tensor)
}

/// Whether a layer takes `name`, which is `tensor` after so many `views`, as a weight, a bias or a statistic.
fn feeds_layer(around: &Surroundings, uses: &Uses, tensor: &TensorProto, name: &str, views: usize) -> bool {
    let long_axes = tensor.dims.iter().filter(|&&size| size > 1).count();
    let feeds = |at: &Use| {
        let node = &around.graph.node[at.node];
        match (at.purpose, node.op_type(), &node.output[..]) {
            (Purpose::Parameter | Purpose::Statistic, ..) => true,
            (Purpose::Table, ..) => long_axes == 2,
            (Purpose::Operand, "Add", _) => long_axes <= 1 && LAYERS.iter().any(|op| around.follows(node, op)),
            (Purpose::Operand, op, [view]) if VIEWS.contains(&op) && views < MOST_VIEWS => {
                feeds_layer(around, uses, tensor, view, views + 1)
            }
            _ => false,
        }
    };
    !tensor.dims.is_empty() && uses.get(name).is_some_and(|all| all.iter().any(feeds))
}
