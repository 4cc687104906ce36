//! How the tensors that a file stores relate to the names in the module's `state_dict`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::constants::was_node;
use super::fixed::is_made_up;
use super::torch::{Kind, Signature, folded_from, function, layer_name};
use crate::proto::{GraphProto, ModelProto};

/// How the names start that simplifiers and optimisers give to numbers.
const LIFTED: [&str; 4] = ["Constant_", "const_", "ortshared_", "_v_"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    /// Each name that the file lacks because the tensor is stored under another, with that other.
    pub(crate) tied: BTreeMap<String, String>,
    /// Those of them that only their place suggests to be tied.
    pub(crate) guessed: BTreeSet<String>,
    /// The names that the file lacks although the module computes with them.
    pub(crate) folded_away: HashSet<String>,
    /// The tensors that keep their names although a batch norm was folded into them.
    pub(crate) altered: BTreeSet<String>,
}

impl Names {
    pub(super) fn of(graph: &GraphProto, signature: &Signature) -> Self {
        let stored: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
        let (mut names, mut by_layer) = (Self::default(), HashMap::<_, Vec<_>>::new());
        let mut used: HashSet<_> = graph.value_info.iter().filter_map(|info| folded_from(info)).flatten().collect();
        for node in &graph.node {
            used.extend(signature.tensors_taken(node));
            by_layer.entry(layer_name(node)).or_default().extend(signature.tensors_taken(node));
            if function(node).contains("batch_norm") && matches!(node.op_type(), "Conv" | "ConvTranspose" | "Gemm") {
                names.altered.extend(node.input.iter().skip(1).filter(|name| stored.contains(name.as_str())).cloned());
            }
        }
        let all = signature.tensors(Kind::Parameter).chain(signature.tensors(Kind::Buffer));
        let (folded, unused): (Vec<_>, Vec<_>) =
            all.filter(|name| !stored.contains(name)).partition(|name| used.contains(name));
        names.folded_away = folded.into_iter().map(String::from).collect();

        // A tied tensor is traced under one of its names, which the layer that owns another of them then takes.
        for (name, (layer, leaf)) in unused.iter().filter_map(|&name| Some((name, name.rsplit_once('.')?))) {
            let mut taken = by_layer.get(&Some(layer)).into_iter().flatten();
            let other = taken.find(|other| stored.contains(**other) && other.rsplit('.').next() == Some(leaf));
            names.tied.extend(other.map(|&other| (name.into(), other.into())));
        }
        // The head of a language model owns a second name for the bias of its tied output layer, and never takes it.
        let sides = names.tied.iter().flat_map(|(name, other)| [name, other]);
        let layers: BTreeSet<_> = sides.filter_map(|name| name.strip_suffix(".weight")).map(String::from).collect();
        for (name, head) in unused.iter().filter_map(|&name| Some((name, name.strip_suffix(".bias")?))) {
            let children = layers.iter().filter(|layer| layer.rsplit_once('.').is_some_and(|(owner, _)| owner == head));
            let mut biases = children.map(|layer| format!("{layer}.bias")).filter(|bias| stored.contains(&**bias));
            if let (false, Some(bias), None) = (names.tied.contains_key(name), biases.next(), biases.next()) {
                names.tied.insert(name.into(), bias);
                names.guessed.insert(name.into());
            }
        }
        names
    }
}

/// Whether TorchScript's exporter wrote the file. One of dynamo's may have lost its records, but not its nodes' names.
pub(super) fn is_traced(model: &ModelProto) -> bool {
    let graph = model.main();
    model.producer_name() == "pytorch"
        && graph.metadata_props.is_empty()
        && graph.node.iter().all(|node| !node.name().starts_with("node_"))
}

/// Whether an initializer of a traced file has the name of a parameter or a buffer.
pub(super) fn is_modules_own(name: &str) -> bool {
    !is_made_up(name) && !was_node(name) && !LIFTED.iter().any(|start| name.starts_with(start))
}
