//! Which initializers are trained. ONNX does not say, so the exporter's records decide, and failing those their uses.

mod constants;
mod fixed;
mod purpose;
mod tie;
mod torch;
mod untie;
mod uses;
mod warnings;

use std::collections::HashMap;

use poptorch_ir::Role;

use self::fixed::Surroundings;
use self::purpose::Purpose;
pub(crate) use self::torch::layer_name;
use self::torch::{Kind, Signature, folded_from};
use self::untie::Owner;
pub(crate) use self::uses::subgraphs;
use self::uses::{Paths, Use, has_purpose};
use self::warnings::Findings;
use crate::proto::{ModelProto, TensorProto, ValueInfoProto};

/// The initializers that are state. All others are constants.
#[derive(Clone, Debug)]
pub(crate) struct Weights {
    roles: HashMap<String, Role>,
    /// Whether the exporter recorded which tensors are parameters, so that none has to be guessed.
    pub(crate) are_recorded: bool,
    pub(crate) warnings: Vec<String>,
}

impl Weights {
    /// Also gives each weight exactly one initializer, which changes nothing that `model` computes.
    pub(crate) fn choose(model: &mut ModelProto) -> Self {
        let signature = Signature::of(model.main());
        let is_torch = model.producer_name() == "pytorch";
        let is_torchscript = is_torch && model.main().metadata_props.is_empty();
        let constants = constants::promote(model, signature.as_ref(), is_torch);
        untie::copy_aliases(model, is_torchscript);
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
        let findings = Findings { signature: signature.as_ref(), roles: &roles, ownership, constants, ties, fixed };
        Self { are_recorded: signature.is_some(), warnings: findings.warnings(graph, &uses), roles }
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
