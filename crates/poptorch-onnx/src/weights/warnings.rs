//! What the file leaves in doubt about training, or has lost.

use std::collections::HashMap;

use poptorch_ir::Role;

use super::is_layer_parameter;
use super::torch::{Kind, Signature};
use super::untie::{Owner, Ownership};
use super::uses::{is_uniform, uses};
use crate::proto::{GraphProto, NodeProto, TensorProto};

const EXPORT_UNOPTIMISED: &str = "export with `torch.onnx.export(…, dynamo=True, optimize=False)`";

pub(super) fn find(
    graph: &GraphProto,
    signature: Option<&Signature>,
    roles: &HashMap<String, Role>,
    ownership: &Ownership,
) -> Vec<String> {
    let uses = uses(graph);
    let weights = || graph.initializer.iter().filter(|tensor| roles.get(tensor.name()) == Some(&Role::Weight));
    let nodes = |op: &'static str| graph.node.iter().filter(move |node| node.op_type() == op);

    let absent =
        |kind| signature.into_iter().flat_map(move |all| all.tensors(kind)).filter(|&name| !roles.contains_key(name));
    let mut folded: Vec<_> = absent(Kind::Buffer).filter_map(|name| name.strip_suffix(".running_var")).collect();
    let is_folded = |name: &str| name.rsplit_once('.').is_some_and(|(layer, _)| folded.contains(&layer));
    let mut lost: Vec<_> = absent(Kind::Parameter).filter(|name| !is_folded(name)).collect();
    // A layer that is applied under two names is stored under one, so each repeated use accounts for an absent name.
    let repeats = |role: Role| -> usize {
        let stored = graph.initializer.iter().filter(|tensor| roles.get(tensor.name()) == Some(&role));
        stored.filter_map(|tensor| uses.get(tensor.name())).map(|all| all.len().saturating_sub(1)).sum()
    };
    if 2 * folded.len() <= repeats(Role::Buffer) {
        folded.clear();
    }
    if lost.len() <= repeats(Role::Weight) {
        lost.clear();
    }
    // TorchScript's exporter leaves no record but the names that it makes up.
    folded.extend(weights().map(|tensor| tensor.name()).filter(|name| name.starts_with("onnx::Conv_")));

    let may_be_merged = |tensor: &TensorProto| {
        let uses = &uses[tensor.name()];
        let is_aliased = uses.iter().any(|at| graph.node[at.node].op_type() == "Identity");
        let is_recorded = matches!(ownership.owners[tensor.name()], Owner::Named(_));
        uses.len() > 1 && !is_recorded && (is_aliased || is_uniform(tensor))
    };
    let shared = weights().filter(|tensor| may_be_merged(tensor)).map(|tensor| tensor.name()).collect();
    let split = weights().map(|tensor| tensor.name()).filter(|name| ownership.guessed.iter().any(|copy| copy == name));

    let may_be_fixed = |name: &&str| {
        let is_conventional = ["weight", "bias", "kernel"].iter().any(|word| name.to_lowercase().contains(word));
        signature.is_none() && !is_conventional && !is_layer_parameter(&uses[name])
    };
    let doubtful = weights().map(|tensor| tensor.name()).filter(may_be_fixed).collect();

    let keeps_statistics =
        |node: &NodeProto| node.attribute.iter().any(|given| given.name() == "momentum" && given.f == Some(1.0));
    let stuck = nodes("BatchNormalization").filter(|node| keeps_statistics(node)).map(|node| node.title()).collect();

    let warnings = [
        warn(stuck, "some batch norms never update their running statistics, which is how `momentum=None` is exported")
            .map(|warning| format!("{warning}; give them a momentum, such as 0.1, and export again")),
        warn(folded, "the exporter folded batch norms into other layers, so the model trains without them")
            .map(|warning| format!("{warning}; to keep them, {EXPORT_UNOPTIMISED}")),
        warn(lost, "some parameters are unused, or the exporter dropped them or folded them into other tensors")
            .map(|warning| format!("{warning}; to train them as they are, {EXPORT_UNOPTIMISED}")),
        warn(shared, "several nodes share a weight, which is trained as one but may be several that were equal")
            .map(|warning| format!("{warning}; if so, {EXPORT_UNOPTIMISED}")),
        warn(split.collect(), "layers that share one constant tensor in the file now each train a copy of it")
            .map(|warning| format!("{warning}; if they are meant to share it, {EXPORT_UNOPTIMISED}")),
        warn(doubtful, "the file does not say whether some tensors are parameters, and they are trained")
            .map(|warning| format!("{warning}; freeze any that should stay fixed")),
    ];
    warnings.into_iter().flatten().collect()
}

/// `finding`, with the first few of the `names` that it concerns, if there are any.
fn warn(mut names: Vec<&str>, finding: &str) -> Option<String> {
    const SHOWN: usize = 3;
    names.sort_unstable();
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    (!names.is_empty()).then(|| format!("{finding} ({}{more})", shown.join(", ")))
}
