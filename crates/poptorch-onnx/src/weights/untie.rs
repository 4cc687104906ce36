//! Giving each parameter an initializer of its own.
//!
//! Exporters store equal tensors once. In a new model every batch norm's scale and running variance are then one
//! tensor of ones, which inference does not notice and training must not inherit.

use std::collections::{HashMap, HashSet};

use super::fixed::is_uniform;
use super::purpose::Purpose;
use super::torch::{Argument, Signature};
use super::uses::{Use, uses};
use crate::lossless::Lossless;
use crate::proto::{Dimension, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto};

/// Whose tensor a node reads.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Owner {
    /// The module's tensor of this name.
    Named(String),
    /// Nobody's: it is a number in the model's code.
    Constant,
    /// That of the layer with these initializers, at this input.
    Layer { initializers: Vec<String>, input: usize },
    /// That of this node alone, at this input.
    Node { node: usize, input: usize },
    /// The same as for every other such use.
    Shared,
}

/// Replaces each `Identity` of an initializer by a copy, where it stands for another tensor of the same value.
///
/// `is_torchscript` says that the exporter was TorchScript's, which merges tensors in just that way.
pub(super) fn copy_aliases(model: &mut ModelProto, is_torchscript: bool) {
    let graph = model.main();
    let (uses, mut sources) = (uses(model), floats(graph));
    let (mut copies, mut replaced) = (Vec::new(), HashSet::new());
    for (at, node) in graph.node.iter().enumerate().filter(|(_, node)| node.op_type() == "Identity") {
        let ([from], [to]) = (&node.input[..], &node.output[..]) else { continue };
        let Some(&source) = sources.get(from.as_str()) else { continue };
        sources.insert(to, source);
        let is_statistic = uses.get(to.as_str()).into_iter().flatten().any(|at| at.purpose == Purpose::Statistic);
        // A name that the exporter made up is that of a folded weight, which each use of one layer folds anew.
        let is_parameter = is_torchscript && !to.starts_with('/') && (!to.starts_with("onnx::") || is_uniform(source));
        if (is_statistic || is_parameter) && graph.output.iter().all(|output| output.name() != to) {
            copies.push(renamed(source, to));
            replaced.insert(at);
        }
    }
    let mut positions = 0..;
    model.main_mut().node.retain(|_| positions.next().is_some_and(|at| !replaced.contains(&at)));
    add_initializers(model, copies);
}

/// What [`split_shared`] found.
#[derive(Default)]
pub(super) struct Ownership {
    /// The owner of every float initializer that is read.
    pub(super) owners: HashMap<String, Owner>,
    /// The copies that were made for a layer although the layers might have been meant to share.
    pub(super) guessed: Vec<String>,
}

/// Splits each initializer that has several owners.
pub(super) fn split_shared(model: &mut ModelProto, signature: Option<&Signature>) -> Ownership {
    let graph = model.main();
    let (uses, floats) = (uses(model), floats(graph));
    let nodes_outputs = graph.node.iter().flat_map(|node| &node.output).cloned();
    let declared = graph.initializer.iter().map(|tensor| tensor.name()).chain(graph.input.iter().map(|at| at.name()));
    let mut taken: HashSet<_> = declared.map(String::from).chain(nodes_outputs).collect();
    let (mut found, mut copies, mut rewired) = (Ownership::default(), Vec::new(), Vec::new());
    for tensor in graph.initializer.iter().filter(|tensor| tensor.is_float()) {
        let Some(uses) = uses.get(tensor.name()) else { continue };
        let only_layers_read_it =
            uses.iter().all(|at| at.purpose == Purpose::Parameter || !at.purpose.takes_gradient());
        let may_be_merged = uses.len() > 1 && only_layers_read_it && is_uniform(tensor);
        let mut groups: Vec<(Owner, Vec<Use>)> = Vec::new();
        for &at in uses {
            let node = &graph.node[at.node];
            let recorded = signature.zip(at.input).and_then(|(all, input)| recorded_owner(all, node, input, &floats));
            let owner = recorded.unwrap_or_else(|| likely_owner(node, at, may_be_merged, &floats));
            match groups.iter_mut().find(|(known, _)| *known == owner) {
                Some((_, group)) => group.push(at),
                None => groups.push((owner, vec![at])),
            }
        }
        // A use that cannot be traced, such as one through a view that was optimised away, is of the tensor itself.
        let itself = Owner::Named(tensor.name().into());
        groups.sort_by_key(|(owner, group)| match owner {
            _ if *owner == itself => 0,
            Owner::Shared => 1,
            _ if *owner == Owner::Constant || group[0].purpose == Purpose::Statistic => 3,
            _ => 2,
        });
        found.owners.insert(tensor.name().into(), groups[0].0.clone());
        for (owner, group) in groups.into_iter().skip(1).filter(|(owner, _)| *owner != Owner::Shared) {
            let wanted = if let Owner::Named(name) = &owner { name } else { tensor.name() };
            let name = claim(&mut taken, wanted);
            copies.push(renamed(tensor, &name));
            rewired.extend(group.into_iter().filter_map(|at| Some((at.node, at.input?, name.clone()))));
            if matches!(owner, Owner::Layer { .. }) {
                found.guessed.push(name.clone());
            }
            found.owners.insert(name, owner);
        }
    }
    for (node, input, name) in rewired {
        model.main_mut().node[node].input[input] = name;
    }
    add_initializers(model, copies);
    found
}

type Floats<'a> = HashMap<&'a str, &'a Lossless<TensorProto>>;

fn floats(graph: &GraphProto) -> Floats<'_> {
    graph.initializer.iter().filter(|tensor| tensor.is_float()).map(|tensor| (tensor.name(), tensor)).collect()
}

/// The owner according to the PyTorch call that `node` came from.
fn recorded_owner(signature: &Signature, node: &NodeProto, input: usize, floats: &Floats) -> Option<Owner> {
    let (arguments, name) = (signature.arguments(node), node.input[input].as_str());
    let tensors = arguments.iter().filter_map(|argument| match *argument {
        Argument::Tensor(name) => Some(name),
        _ => None,
    });
    let position = match node.op_type() {
        "BatchNormalization" | "Conv" | "ConvTranspose" | "MatMul" => Some(input),
        "LayerNormalization" | "GroupNormalization" | "RMSNormalization" => Some(input + 1),
        // `linear` takes its arguments in Gemm's order, and `addmm` does not.
        "Gemm" if arguments.first() == Some(&Argument::Computed) => Some(input),
        _ => None,
    };
    let argument = match position {
        Some(position) => *arguments.get(position)?,
        None if tensors.clone().any(|tensor| tensor == name) => Argument::Tensor(name),
        // A tensor that the call takes and the file lacks was merged or folded into this one.
        None => match tensors.rev().find(|tensor| !floats.contains_key(tensor)) {
            Some(tensor) if Purpose::of(node, input) != Purpose::Setting => Argument::Tensor(tensor),
            _ => *arguments.get(input).filter(|argument| **argument == Argument::Literal)?,
        },
    };
    match argument {
        Argument::Tensor(name) => Some(Owner::Named(name.into())),
        // A convolution gains a bias when a batch norm is folded into it.
        Argument::Literal if matches!(node.op_type(), "Conv" | "ConvTranspose" | "Gemm") => None,
        Argument::Literal => Some(Owner::Constant),
        Argument::Computed => None,
    }
}

/// The owner according to the graph alone.
fn likely_owner(node: &NodeProto, at: Use, may_be_merged: bool, floats: &Floats) -> Owner {
    let Some(input) = at.input else { return Owner::Shared };
    match at.purpose {
        Purpose::Setting | Purpose::Shape => return Owner::Constant,
        Purpose::Statistic => {}
        Purpose::Parameter if may_be_merged => {}
        _ => return Owner::Shared,
    }
    // Nodes with the very same initializers are one layer applied twice, unless a repeat shows that they were merged.
    let initializers: Vec<_> = node.input.iter().filter(|name| floats.contains_key(name.as_str())).cloned().collect();
    if initializers.iter().collect::<HashSet<_>>().len() == initializers.len() {
        Owner::Layer { initializers, input }
    } else {
        Owner::Node { node: at.node, input }
    }
}

/// `wanted`, numbered if it is taken.
fn claim(taken: &mut HashSet<String>, wanted: &str) -> String {
    let (mut name, mut number) = (wanted.to_owned(), 0);
    while !taken.insert(name.clone()) {
        number += 1;
        name = format!("{wanted}.{number}");
    }
    name
}

fn renamed(tensor: &Lossless<TensorProto>, name: &str) -> Lossless<TensorProto> {
    let mut copy = tensor.clone();
    copy.name = Some(name.into());
    copy
}

pub(super) fn add_initializers(model: &mut ModelProto, tensors: Vec<Lossless<TensorProto>>) {
    // Before IR version 4 every initializer had to be an input too.
    if model.ir_version() < 4 {
        model.main_mut().input.extend(tensors.iter().map(|tensor| {
            let dims = tensor.dims.iter().map(|&size| Dimension { dim_value: Some(size), dim_param: None });
            ValueInfoProto::of_tensor(tensor.name(), tensor.data_type(), dims).into()
        }));
    }
    model.main_mut().initializer.extend(tensors);
}
