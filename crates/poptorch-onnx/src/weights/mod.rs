//! Which initializers are trained. ONNX does not say, so the exporter's records decide, and failing those their uses.

mod constants;
mod fixed;
mod names;
mod purpose;
mod tie;
mod torch;
mod untie;
mod uses;
mod warnings;

use std::collections::{HashMap, HashSet};

use poptorch_ir::Role;

use self::fixed::Surroundings;
pub(crate) use self::names::Names;
use self::names::{is_modules_own, is_traced};
use self::purpose::Purpose;
use self::torch::{Kind, Signature, folded_from};
pub(crate) use self::torch::{layer_name, padding_index};
use self::untie::Owner;
pub(crate) use self::uses::subgraphs;
use self::uses::{Paths, Use, has_purpose};
use self::warnings::Findings;
use crate::proto::{ModelProto, TensorProto, ValueInfoProto};
use crate::spelt_out::Statistics;

/// The initializers that are state. All others are constants.
#[derive(Clone, Debug)]
pub(crate) struct Weights {
    roles: HashMap<String, Role>,
    /// Whether the exporter recorded which tensors are parameters, so that none has to be guessed.
    pub(crate) are_recorded: bool,
    pub(crate) names: Names,
    /// In a file from TorchScript's exporter, the initializers of floats that are the module's, state or not.
    pub(crate) traced: HashSet<String>,
    /// The layers that count their batches, as only PyTorch's own norms do.
    counting: HashSet<String>,
    /// The weights that may be buffers.
    doubtful: Vec<String>,
    warnings: Vec<String>,
}

impl Weights {
    /// Also gives each weight exactly one initializer, which changes nothing that `model` computes.
    pub(crate) fn choose(model: &mut ModelProto) -> Self {
        let signature = Signature::of(model.main());
        let is_torch = model.producer_name() == "pytorch";
        let is_torchscript = is_torch && model.main().metadata_props.is_empty();
        let constants = constants::promote(model, signature.as_ref(), is_torch);
        untie::copy_aliases(model, is_torchscript);
        let floats = model.main().initializer.iter().filter(|tensor| tensor.is_float()).map(|tensor| tensor.name());
        let is_traced = is_traced(model);
        let traced = floats.filter(|name| is_traced && is_modules_own(name)).map(String::from).collect();
        let ties = tie::tie_again(model, signature.as_ref(), is_torch);
        let ownership = untie::split_shared(model, signature.as_ref());

        let (graph, uses) = (model.main(), uses::uses(model));
        let paths = Paths::of(graph, &uses);
        let around = Surroundings { graph, producers: uses::producers(graph), is_torch };
        let infos: HashMap<_, _> = graph.value_info.iter().map(|info| (info.name(), &**info)).collect();
        let mut fixed = Vec::new();
        let mut role = |tensor: &TensorProto| {
            let name = tensor.name();
            let (owner, uses) = (ownership.owners.get(name)?, uses.get(name)?);
            match &signature {
                _ if paths.shape_sources.contains(name) => None,
                _ if has_purpose(uses, Purpose::Statistic) => Some(Role::Buffer),
                _ if around.is_scaffolding(tensor, uses) && !matches!(owner, Owner::Named(_)) => None,
                Some(signature) => recorded_role(signature, name, owner, infos.get(name).copied(), uses),
                None if name.ends_with("running_mean") || name.ends_with("running_var") => Some(Role::Buffer),
                None if constants.is_promoted(name) => (*owner != Owner::Constant).then_some(Role::Weight),
                None if !paths.differentiable.contains(name) && !is_layer_parameter(uses) => None,
                None => {
                    let role = likely_role(tensor, owner, uses, is_torchscript)?;
                    let looks_fixed = around.looks_fixed(tensor, uses);
                    fixed.extend(looks_fixed.then(|| name.to_owned()));
                    (!looks_fixed).then_some(role)
                }
            }
        };
        let roles = graph.initializer.iter().filter_map(|tensor| Some((tensor.name().into(), role(tensor)?))).collect();
        let signature = signature.as_ref();
        let names = signature.map(|signature| Names::of(graph, signature)).unwrap_or_default();
        let buffers = signature.into_iter().flat_map(|signature| signature.tensors(Kind::Buffer));
        let counting = buffers.filter_map(|name| name.strip_suffix("num_batches_tracked")).map(String::from).collect();
        let findings =
            Findings { signature, roles: &roles, names: &names, is_traced, ownership, constants, ties, fixed };
        let (warnings, doubtful) = (findings.warnings(graph, &uses), findings.doubtful(graph, &uses));
        Self { roles, are_recorded: signature.is_some(), names, traced, counting, doubtful, warnings }
    }

    /// How training may differ from training the module, given the `statistics` that importing found.
    pub(crate) fn warnings(&self, statistics: &Statistics) -> Vec<String> {
        self.warnings
            .iter()
            .cloned()
            .chain(warnings::of_guesses(&self.doubtful, statistics, self.are_recorded))
            .collect()
    }

    /// Whether the exporter recorded `name` as a running statistic of one of PyTorch's own norms.
    pub(crate) fn is_counted(&self, name: &str) -> bool {
        let layer = name.strip_suffix("running_mean").or_else(|| name.strip_suffix("running_var"));
        layer.is_some_and(|layer| self.counting.contains(layer))
    }

    pub(crate) fn role(&self, name: &str) -> Option<Role> {
        self.roles.get(name).copied()
    }
}

fn recorded_role(
    signature: &Signature,
    name: &str,
    owner: &Owner,
    info: Option<&ValueInfoProto>,
    uses: &[Use],
) -> Option<Role> {
    let owners_kind = if let Owner::Named(owner) = owner { signature.kind(owner) } else { None };
    match (signature.kind(name).or(owners_kind), info.and_then(folded_from)) {
        (Some(Kind::Parameter), _) => Some(Role::Weight),
        (Some(Kind::Buffer), _) => Some(Role::Buffer),
        (Some(Kind::Constant), _) => None,
        (None, Some(mut sources)) => {
            sources.any(|source| signature.kind(source) == Some(Kind::Parameter)).then_some(Role::Weight)
        }
        // The optimiser made it, by merging layers or by lifting a number out of the code.
        (None, None) => (*owner != Owner::Constant && is_layer_parameter(uses)).then_some(Role::Weight),
    }
}

fn likely_role(tensor: &TensorProto, owner: &Owner, uses: &[Use], is_torchscript: bool) -> Option<Role> {
    // TorchScript's exporter keeps numbers in Constant nodes, so there a scalar initializer is the module's own.
    let is_number = tensor.dims.is_empty() && !is_layer_parameter(uses) && !is_torchscript;
    (*owner != Owner::Constant && !constants::was_node(tensor.name()) && !is_number).then_some(Role::Weight)
}

fn is_layer_parameter(uses: &[Use]) -> bool {
    has_purpose(uses, Purpose::Parameter)
}
