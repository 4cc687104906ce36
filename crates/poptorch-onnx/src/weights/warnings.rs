//! What the file leaves in doubt about training, or has lost.

use std::collections::{HashMap, HashSet};

use poptorch_ir::Role;

use super::constants::Constants;
use super::fixed::is_uniform;
use super::is_layer_parameter;
use super::names::{Names, is_modules_own};
use super::purpose::Purpose;
use super::tie::Ties;
use super::torch::{Kind, Signature, argument_texts, folded_from, function, layer_name};
use super::untie::{Owner, Ownership};
use super::uses::{Use, Uses, subgraphs};
use crate::proto::{GraphProto, NodeProto, TensorProto};
use crate::spelt_out::Statistics;

const EXPORT_UNOPTIMISED: &str = "export with `torch.onnx.export(…, dynamo=True, optimize=False)`";

/// TorchScript's exporter and ONNX Runtime leave no record of folding a batch norm but names that start so.
const FOLDED_FILTERS: [&str; 4] = ["onnx::Conv_", "onnx::ConvTranspose_", "ConvBnFusion_W_", "MatMulBnFusion_"];

/// What choosing the weights brought to light.
pub(super) struct Findings<'a> {
    pub(super) signature: Option<&'a Signature>,
    pub(super) roles: &'a HashMap<String, Role>,
    pub(super) names: &'a Names,
    /// Whether the exporter was TorchScript's.
    pub(super) is_traced: bool,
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
        warnings.extend(self.of_settings(graph, uses).into_iter().chain(of_calls(graph).into_iter().flatten()));
        warnings.extend(of_quantised(graph));
        warnings
    }

    /// The weights that nothing shows to be parameters.
    pub(super) fn doubtful(&self, graph: &GraphProto, uses: &Uses) -> Vec<String> {
        let is_doubtful = |name: &&str| {
            let is_conventional = ["weight", "bias", "kernel"].iter().any(|word| name.to_lowercase().contains(word));
            self.roles.get(*name) == Some(&Role::Weight)
                && !(is_conventional || is_layer_parameter(&uses[name]) || self.constants.is_promoted(name))
        };
        let names = graph.initializer.iter().map(|tensor| tensor.name()).filter(|_| self.signature.is_none());
        names.filter(is_doubtful).map(String::from).collect()
    }

    /// TorchScript's exporter keeps numbers in Constant nodes, so its initializers came from the module's tensors.
    fn of_settings(&self, graph: &GraphProto, uses: &Uses) -> Option<String> {
        let is_setting = |at: &Use| {
            at.purpose == Purpose::Setting && matches!(graph.node[at.node].op_type(), "Clip" | "Mod" | "Pad" | "Pow")
        };
        let floats = graph.initializer.iter().filter(|tensor| self.is_traced && tensor.is_float());
        let untrained = floats.map(|tensor| tensor.name()).filter(|&name| {
            !self.roles.contains_key(name)
                && (name.starts_with("onnx::") || is_modules_own(name))
                && uses.get(name).is_some_and(|all| all.iter().any(is_setting))
        });
        warn(untrained.collect(), "some bounds, exponents or other settings may be parameters, and are not trained")
            .map(|warning| format!("{warning}; if they are, {EXPORT_UNOPTIMISED}"))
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

/// What was guessed about the `doubtful` weights, and about arithmetic with the formula of a batch norm.
pub(super) fn of_guesses(doubtful: &[String], statistics: &Statistics, are_recorded: bool) -> Vec<String> {
    let Statistics { updated, fixed } = statistics;
    let trained = doubtful.iter().filter(|name| !updated.contains(*name) && !fixed.contains(*name));
    let cure = if are_recorded { "export the module itself, not its decomposition" } else { EXPORT_UNOPTIMISED };
    let warnings = [
        warn(listed(trained), "the file does not say whether some tensors are parameters, and they are trained")
            .map(|warning| format!("{warning}; freeze any that should stay fixed")),
        warn(listed(updated), "some arithmetic is trained as a batch norm, which updates its mean and variance")
            .map(|warning| format!("{warning}; if it is none, {cure}")),
        warn(
            listed(fixed),
            "some arithmetic like a batch norm's is trained as written, with a fixed mean and variance",
        )
        .map(|warning| format!("{warning}; if it is a batch norm that is not frozen, {cure}")),
    ];
    warnings.into_iter().flatten().collect()
}

/// What PyTorch's calls do in training, and their nodes do not.
fn of_calls(graph: &GraphProto) -> [Option<String>; 2] {
    // Both functions take the setting as their fourth argument.
    let layers = |wanted: &str, off: &str| {
        let calls = graph.node.iter().filter(|node| function(node) == wanted);
        let set = calls.filter(|node| argument_texts(node).nth(3).is_some_and(|text| text != off));
        set.map(|node| layer_name(node).unwrap_or(function(node))).collect()
    };
    [
        warn(layers("instance_norm", "None"), "some instance norms have running statistics, which are not updated")
            .map(|warning| format!("{warning}; build them with `track_running_stats=False`, and export again")),
        warn(layers("embedding", "False"), "some embeddings have `scale_grad_by_freq`, and are trained without it")
            .map(|warning| format!("{warning}; expect larger steps for frequent words")),
    ]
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

fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    names.into_iter().map(String::as_str).collect()
}

fn of_exports(graph: &GraphProto, uses: &Uses, findings: &Findings) -> Vec<String> {
    let &Findings { signature, roles, names, ref ownership, .. } = findings;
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
    lost.retain(|name| !names.guessed.contains(*name));
    if lost.len() <= repeats(Role::Weight) {
        lost.clear();
    }
    lost.retain(|name| !names.tied.contains_key(*name));
    folded.retain(|layer| !names.tied.contains_key(&format!("{layer}.running_var")));
    let is_folded_filter = |name: &str| FOLDED_FILTERS.iter().any(|start| name.starts_with(start));
    folded.extend(weights().map(|tensor| tensor.name()).filter(|name| is_folded_filter(name)));

    let may_be_merged = |tensor: &TensorProto| {
        let uses = &uses[tensor.name()];
        let is_aliased = uses.iter().any(|at| graph.node[at.node].op_type() == "Identity");
        let is_recorded = matches!(ownership.owners[tensor.name()], Owner::Named(_));
        uses.len() > 1 && !is_recorded && (is_aliased || is_uniform(tensor))
    };
    let shared = weights().filter(|tensor| may_be_merged(tensor)).map(|tensor| tensor.name()).collect();
    let split = weights().map(|tensor| tensor.name()).filter(|name| ownership.guessed.iter().any(|copy| copy == name));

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
