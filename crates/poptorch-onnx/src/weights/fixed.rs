//! Tensors that a gradient reaches, but whose names, values or places show that nobody learnt them.

use std::collections::HashMap;

use poptorch_tensor::Tensor;

use super::purpose::Purpose;
use super::uses::{Use, has_purpose};
use crate::proto::{GraphProto, NodeProto, TensorProto};

/// Last parts of the names that modules give to such buffers.
const BUFFER_NAMES: &[&str] = &["inv_freq", "cos_cached", "sin_cached", "cos_cache", "sin_cache", "mask"];

/// The smallest penalty that is in use for hiding a position from a softmax.
const PENALTY: f64 = 100.0;

/// The graph around a tensor.
pub(super) struct Surroundings<'a> {
    pub(super) graph: &'a GraphProto,
    pub(super) producers: HashMap<&'a str, &'a NodeProto>,
    pub(super) is_torch: bool,
}

impl Surroundings<'_> {
    /// Whether `tensor` is plainly part of how an op was written out, and no tensor of the model's.
    pub(super) fn is_scaffolding(&self, tensor: &TensorProto, uses: &[Use]) -> bool {
        let is_anonymous = self.is_torch && is_made_up(tensor.name());
        // A group norm is exported as an instance norm, with ones and zeros, between two reshapes.
        let fills_norm = |node: &NodeProto| match node.op_type() {
            "InstanceNormalization" => is_anonymous || self.follows(node, "Reshape"),
            "GroupNormalization" | "RMSNormalization" => is_anonymous,
            _ => false,
        };
        let scales_integers = |node: &NodeProto| node.op_type() == "Mul" && self.follows(node, "DynamicQuantizeLinear");
        let nodes = || uses.iter().map(|at| &*self.graph.node[at.node]);
        (nodes().all(fills_norm) && is_uniform(tensor)) || nodes().all(scales_integers)
    }

    /// Whether `tensor` looks like a mask, a table of positions or a first state.
    pub(super) fn looks_fixed(&self, tensor: &TensorProto, uses: &[Use]) -> bool {
        let name = tensor.name();
        let is_named_so = |end: &&str| name.strip_suffix(end).is_some_and(|rest| !rest.ends_with(char::is_alphabetic));
        let is_context = uses.iter().all(|at| at.purpose == Purpose::Context) && (!self.is_torch || is_made_up(name));
        // The values of an embedding are not worth reading through.
        let has_fixed_values =
            |value: Tensor| is_sinusoid(&value) || (!has_purpose(uses, Purpose::Table) && is_mask(&value));
        !has_purpose(uses, Purpose::Parameter)
            && (BUFFER_NAMES.iter().any(is_named_so) || is_context || tensor.value().is_ok_and(has_fixed_values))
    }

    /// Whether any input of `node` comes from an `op`.
    pub(super) fn follows(&self, node: &NodeProto, op: &str) -> bool {
        node.input.iter().any(|name| self.producers.get(name.as_str()).is_some_and(|from| from.op_type() == op))
    }
}

/// Whether one of PyTorch's exporters chose this name, for a tensor that it computed.
pub(super) fn is_made_up(name: &str) -> bool {
    name.starts_with("onnx::") || name.starts_with("val_") || name.starts_with('/') || name.parse::<u64>().is_ok()
}

/// Whether all elements are equal, as in a new bias or scale. Only such tensors are equal to others by chance.
pub(super) fn is_uniform(tensor: &TensorProto) -> bool {
    tensor.value().is_ok_and(|value| {
        let (bytes, size) = (value.bytes(), value.dtype().size());
        bytes.chunks_exact(size).all(|element| element == &bytes[..size])
    })
}

/// Zeros with huge penalties, or a matrix of zeros and ones.
fn is_mask(value: &Tensor) -> bool {
    let numbers = || value.scalars().map(|number| number.to_f64());
    let is_penalty = |number: f64| number <= -PENALTY;
    (numbers().all(|number| number == 0.0 || is_penalty(number)) && numbers().any(is_penalty))
        || (value.shape().iter().filter(|&&size| size > 1).count() >= 2
            && numbers().all(|number| number == 0.0 || number == 1.0)
            && [0.0, 1.0].into_iter().all(|wanted| numbers().any(|number| number == wanted)))
}

/// Sines or cosines of multiples of the position, or the falling frequencies that they are computed from.
fn is_sinusoid(value: &Tensor) -> bool {
    /// The rounding of `bf16`.
    const TOLERANCE: f64 = 4e-3;
    let sizes: Vec<_> = value.shape().iter().copied().filter(|&size| size > 1).collect();
    let numbers = || value.scalars().map(|number| number.to_f64());
    match sizes[..] {
        [3..=usize::MAX] => {
            let ratio = numbers().nth(1).unwrap_or(1.0);
            let next = |(number, before): (f64, f64)| (number - before * ratio).abs() <= 4.0 * TOLERANCE * number;
            numbers().next() == Some(1.0) && ratio < 1.0 && ratio > 0.0 && numbers().skip(1).zip(numbers()).all(next)
        }
        [rows @ 3..=usize::MAX, width] => {
            let first_column = || numbers().step_by(width).take(rows.min(4)).enumerate();
            let follows = |wave: fn(f64) -> f64| first_column().all(|(at, y)| (y - wave(at as f64)).abs() < TOLERANCE);
            follows(f64::sin) || follows(f64::cos)
        }
        _ => false,
    }
}
