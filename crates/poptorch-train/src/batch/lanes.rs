//! The axes along which an op treats each position apart from the others.

use poptorch_ir::{Graph, Node, NodeKind, TensorId};
use poptorch_tensor::Shape;
use serde_json::Value;

/// One axis of an op's output, as its operands see it.
pub(super) struct Lane {
    /// For each of the first operands, its own axis, unless every position reads all of it.
    pub(super) axes: Vec<Option<usize>>,
    /// Whether an operand may have the size 1 there.
    pub(super) broadcasts: bool,
}

/// An op of a specialised graph.
#[derive(Clone, Copy)]
pub(super) struct Typed<'a> {
    pub(super) graph: &'a Graph,
    pub(super) node: &'a Node,
}

pub(super) fn shape(graph: &Graph, x: TensorId) -> &Shape {
    &graph.ty(x).expect("every tensor of a specialised graph has a type").shape
}

impl<'a> Typed<'a> {
    pub(super) fn name(self) -> &'static str {
        self.node.kind().name()
    }

    pub(super) fn is_reshaping(self) -> bool {
        matches!(self.name(), "reshape" | "flatten" | "squeeze" | "unsqueeze")
    }

    pub(super) fn is_elementwise(self) -> bool {
        matches!(self.node.kind(), NodeKind::Op(op) if op.is_elementwise())
            || matches!(self.name(), "cast_like" | "codes" | "detach" | "dropout")
    }

    /// The operands whose values it reads.
    pub(super) fn operands(self) -> &'a [TensorId] {
        if self.name() == "cast_like" { &self.node.inputs()[..1] } else { self.node.inputs() }
    }

    pub(super) fn operand_shape(self, at: usize) -> &'a Shape {
        shape(self.graph, self.node.inputs()[at])
    }

    pub(super) fn output_shape(self) -> &'a Shape {
        shape(self.graph, self.node.outputs()[0])
    }

    /// The values of an operand that shapes the op.
    pub(super) fn ints(self, at: usize) -> Vec<i64> {
        let value = self.node.inputs().get(at).and_then(|&x| self.graph.constant(x));
        let clamped = |number: i128| number.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        value.into_iter().flat_map(|value| value.scalars()).map(|number| clamped(number.to_i128())).collect()
    }

    /// The setting `axis`, as one of the first operand's.
    pub(super) fn axis(self) -> Option<usize> {
        Some(from_start(self.setting("axis").as_i64()?, self.operand_shape(0).rank()))
    }

    /// The axes that a slice cuts, in the order of its bounds.
    pub(super) fn sliced_axes(self) -> Vec<usize> {
        let (listed, rank) = (self.ints(3), self.operand_shape(0).rank());
        if listed.is_empty() { (0..self.ints(1).len()).collect() } else { all_from_start(&listed, rank) }
    }

    /// The first position along `axis` that a slice with positive steps takes.
    pub(super) fn slice_start(self, axis: usize) -> usize {
        let at = self.sliced_axes().iter().position(|&cut| cut == axis);
        let (start, size) = (at.map_or(0, |at| self.ints(1)[at]), self.operand_shape(0)[axis] as i64);
        (if start < 0 { start + size } else { start }).clamp(0, size) as usize
    }

    /// Nothing if positions along `axis` of the output affect each other, or if the op is not known here.
    pub(super) fn lane(self, axis: usize) -> Option<Lane> {
        let (rank, count) = (self.output_shape().rank(), self.operands().len());
        let first_rank = self.operands().first().map_or(0, |&x| shape(self.graph, x).rank());
        let aligned = |at: usize| (axis + self.operand_shape(at).rank()).checked_sub(rank);
        let broadcast = |count| Some(Lane { axes: (0..count).map(aligned).collect(), broadcasts: true });
        let exact = |axes: &[Option<usize>]| Some(Lane { axes: axes.to_vec(), broadcasts: false });
        let first_if = |holds: bool| exact(&[Some(axis)]).filter(|_| holds);
        match self.name() {
            "dropout" | "expand" => broadcast(1),
            _ if self.is_elementwise() => broadcast(count),
            "fill" => exact(&[]),
            "bit_cast" | "pad" => first_if(axis < first_rank),
            "batch_norm" | "batch_norm_training" => first_if(axis != 1),
            "conv" | "conv_transpose" | "prelu" => first_if(axis == 0),
            "pool" | "global_pool" => first_if(axis < 2),
            "class_losses" if axis == 0 => exact(&[Some(0), Some(0)]),
            "softmax" | "scan" | "argsort" | "unfold" => first_if(axis != self.axis()? && axis < first_rank),
            "concat" | "gather_elements" | "scatter_elements" if axis != self.axis()? => {
                exact(&vec![Some(axis); count])
            }
            "layer_norm" | "rms_norm" => {
                let is_normalised = match self.setting("axes") {
                    Value::Array(_) => all_from_start(&self.listed("axes")?, rank).contains(&axis),
                    first => axis >= from_start(first.as_i64()?, rank),
                };
                broadcast(count).filter(|_| !is_normalised)
            }
            "transpose" => {
                let order = all_from_start(&self.listed("order")?, rank);
                exact(&[Some(order.get(axis).copied().unwrap_or(rank - 1 - axis))])
            }
            "slice" => {
                let step =
                    self.sliced_axes().iter().position(|&cut| cut == axis).and_then(|at| self.ints(4).get(at).copied());
                first_if(step.is_none_or(|step| step == 1))
            }
            "reduce" => {
                let reduced = all_from_start(&self.ints(1), first_rank);
                let mut kept = (0..first_rank).filter(|axis| !reduced.is_empty() && !reduced.contains(axis));
                exact(&[Some(if rank == first_rank { kept.find(|&kept| kept == axis) } else { kept.nth(axis) }?)])
            }
            "gather" => match (self.axis()?, self.operand_shape(1).rank()) {
                (picked, _) if axis < picked => exact(&[Some(axis), None]),
                (picked, indices) if axis < picked + indices => exact(&[None, Some(axis - picked)]),
                (_, indices) => exact(&[Some(axis + 1 - indices), None]),
            },
            "matmul" => self.of_matmul(axis),
            "gemm" => {
                let is_transposed = self.setting("transposed")[axis].as_bool()?;
                let own = Some(if is_transposed { 1 - axis } else { axis });
                let factors = if axis == 0 { [own, None] } else { [None, own] };
                Some(Lane { axes: factors.into_iter().chain((2..count).map(aligned)).collect(), broadcasts: true })
            }
            _ => None,
        }
    }

    fn of_matmul(self, axis: usize) -> Option<Lane> {
        let ranks = [0, 1].map(|at| self.operand_shape(at).rank());
        let stacked = ranks[0].max(ranks[1]).saturating_sub(2);
        let axes = match axis.checked_sub(stacked) {
            None => ranks.map(|rank| (axis + rank.saturating_sub(2)).checked_sub(stacked)),
            Some(0) if ranks[0] > 1 => [Some(ranks[0] - 2), None],
            Some(_) => [None, Some(ranks[1].checked_sub(1)?)],
        };
        Some(Lane { axes: axes.to_vec(), broadcasts: true })
    }

    fn setting(self, name: &str) -> Value {
        let NodeKind::Op(op) = self.node.kind() else { return Value::Null };
        let settings: Value = serde_json::from_str(&op.settings()).unwrap_or_default();
        settings[name].clone()
    }

    fn listed(self, name: &str) -> Option<Vec<i64>> {
        self.setting(name).as_array()?.iter().map(Value::as_i64).collect()
    }
}

fn from_start(axis: i64, rank: usize) -> usize {
    axis.rem_euclid(rank.max(1) as i64) as usize
}

pub(super) fn all_from_start(axes: &[i64], rank: usize) -> Vec<usize> {
    axes.iter().map(|&axis| from_start(axis, rank)).collect()
}
