//! Which initializers are trained. ONNX does not say, so the exporter's records decide, and failing those their uses.

mod torch;
mod untie;
mod uses;
mod warnings;

use std::collections::HashMap;

use poptorch_ir::Role;

pub(crate) use self::torch::layer_name;
use self::torch::{Kind, Signature, folded_from};
use self::untie::Owner;
use self::uses::{Purpose, Use};
use crate::proto::{ModelProto, TensorProto, ValueInfoProto};

/// The initializers that are state. All others are constants.
#[derive(Clone, Debug)]
pub(crate) struct Weights {
    roles: HashMap<String, Role>,
    pub(crate) warnings: Vec<String>,
}

impl Weights {
    /// Also separates the tensors that the exporter merged, which changes nothing that `model` computes.
    pub(crate) fn choose(model: &mut ModelProto) -> Self {
        let signature = Signature::of(model.main());
        let is_torchscript = model.producer_name() == "pytorch" && model.main().metadata_props.is_empty();
        untie::copy_aliases(model, is_torchscript);
        let ownership = untie::split_shared(model, signature.as_ref());

        let graph = model.main();
        let (uses, shape_sources) = (uses::uses(graph), uses::shape_sources(graph));
        let infos: HashMap<_, _> = graph.value_info.iter().map(|info| (info.name(), &**info)).collect();
        let role = |tensor: &TensorProto| {
            let name = tensor.name();
            let (owner, uses) = (ownership.owners.get(name)?, uses.get(name)?);
            match &signature {
                _ if shape_sources.contains(name) => None,
                _ if uses.iter().any(|at| at.purpose == Purpose::Statistic) => Some(Role::Buffer),
                Some(signature) => recorded_role(signature, name, owner, infos.get(name).copied(), uses),
                None => likely_role(tensor, owner, uses, is_torchscript),
            }
        };
        let roles = graph.initializer.iter().filter_map(|tensor| Some((tensor.name().into(), role(tensor)?))).collect();
        let warnings = warnings::find(graph, signature.as_ref(), &roles, &ownership);
        Self { roles, warnings }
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
    // Simplifiers turn Constant nodes into initializers under their old names.
    let was_node = tensor.name().contains("Constant_") && tensor.name().contains("output_");
    // TorchScript's exporter keeps numbers in Constant nodes, so there a scalar initializer is the module's own.
    let is_number = tensor.dims.is_empty() && !is_layer_parameter(uses) && !is_torchscript;
    (*owner != Owner::Constant && !was_node && !is_number).then_some(Role::Weight)
}

fn is_layer_parameter(uses: &[Use]) -> bool {
    uses.iter().any(|at| at.purpose == Purpose::Parameter)
}
