//! What the file leaves in doubt about training, or has lost.

use std::collections::{HashMap, HashSet};

use poptorch_ir::Role;

use super::constants::Constants;
use super::fixed::is_uniform;
use super::is_layer_parameter;
use super::tie::Ties;
use super::torch::{Kind, Signature, folded_from};
use super::untie::{Owner, Ownership};
use super::uses::{Uses, subgraphs};
use crate::proto::{GraphProto, NodeProto, TensorProto};

const EXPORT_UNOPTIMISED: &str = "export with `torch.onnx.export(…, dynamo=True, optimize=False)`";

/// What choosing the weights brought to light.
pub(super) struct Findings<'a> {
    pub(super) signature: Option<&'a Signature>,
    pub(super) roles: &'a HashMap<String, Role>,
    pub(super) ownership: Ownership,
    pub(super) constants: Constants,
    pub(super) ties: Ties,
    /// The initializers that are not trained only because of how they look.
    pub(super) fixed: Vec<String>,
}

impl Findings<'_> {
    pub(super) fn warnings(&self, graph: &GraphProto, uses: &Uses) -> Vec<String> {
        let mut warnings = of_exports(graph, uses, self);
        warnings.extend(self.of_ties(graph).into_iter().chain(self.of_untrained(graph, uses)).flatten());
        warnings.extend(of_quantised(graph));
        warnings
    }

    fn of_ties(&self, graph: &GraphProto) -> [Option<String>; 2] {
        let is_weight = |name: &&str| self.roles.get(*name) == Some(&Role::Weight);
        let derived = graph.value_info.iter().filter(|info| is_weight(&info.name()));
        let sources = derived.filter_map(|info| Some(folded_from(info)?.filter(move |&from| from != info.name())));
        let apart = sources.flatten().chain(listed(&self.ties.duplicated)).filter(is_weight).collect();
        [
            warn(listed(&self.ties.guessed), "some weights were also stored transposed, and are trained as one again")
                .map(|warning| format!("{warning}; if they are not meant to be tied, {EXPORT_UNOPTIMISED}")),
            warn(apart, "some weights are stored a second time, and the copies are trained apart")
                .map(|warning| format!("{warning}; if they are tied, {EXPORT_UNOPTIMISED}")),
        ]
    }

    fn of_untrained(&self, graph: &GraphProto, uses: &Uses) -> [Option<String>; 3] {
        let mut inner: Vec<_> = graph.node.iter().flat_map(|node| subgraphs(node)).collect();
        let mut nested = Vec::new();
        while let Some(graph) = inner.pop() {
            let names = graph.initializer.iter().filter(|tensor| tensor.is_float()).map(|tensor| tensor.name());
            nested.extend(names.filter(|name| uses.get(name).is_some_and(|uses| is_layer_parameter(uses))));
            inner.extend(graph.node.iter().flat_map(|node| subgraphs(node)));
        }
        [
            warn(listed(&self.fixed), "some tensors look like masks, fixed tables or states, and are not trained")
                .map(|warning| format!("{warning}; if they are parameters, {EXPORT_UNOPTIMISED}")),
            warn(listed(&self.constants.left), "some Constant nodes may hold weights, and are not trained")
                .map(|warning| format!("{warning}; to train them, store them as initializers")),
            warn(nested, "weights that are stored inside a branch or a loop are not trained")
                .map(|warning| format!("{warning}; to train them, store them in the main graph")),
        ]
    }
}

fn of_quantised(graph: &GraphProto) -> Option<String> {
    let codes = graph.node.iter().filter_map(|node| match node.op_type() {
        "DequantizeLinear" | "DequantizePacked" | "Unpack" => node.input.first(),
        "QAttention" => node.input.get(1),
        "MatMulInteger" | "ConvInteger" | "MatMulNBits" | "DynamicQuantizeMatMul" | "MatMulIntegerToFloat" => {
            node.input.get(1)
        }
        "QLinearMatMul" | "QLinearConv" | "QGemm" => node.input.get(3),
        _ => None,
    });
    let codes: HashSet<_> = codes.map(String::as_str).collect();
    let stored = graph.initializer.iter().filter(|tensor| !tensor.is_float() && codes.contains(tensor.name()));
    warn(stored.map(|tensor| tensor.name()).collect(), "quantised weights are not trained, only those stored as floats")
        .map(|warning| format!("{warning}; to train them, start from the model before it was quantised"))
}

fn listed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

fn of_exports(graph: &GraphProto, uses: &Uses, findings: &Findings) -> Vec<String> {
    let &Findings { signature, roles, ref ownership, ref constants, .. } = findings;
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
    let is_folded_filter = |name: &str| name.starts_with("onnx::Conv_") || name.starts_with("onnx::ConvTranspose_");
    folded.extend(weights().map(|tensor| tensor.name()).filter(|name| is_folded_filter(name)));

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
        signature.is_none() && !is_conventional && !is_layer_parameter(&uses[name]) && !constants.is_promoted(name)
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
    names.dedup();
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    (!names.is_empty()).then(|| format!("{finding} ({}{more})", shown.join(", ")))
}
