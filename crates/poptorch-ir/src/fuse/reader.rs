//! The questions that patterns ask about how a tensor was made.

use poptorch_tensor::DType;

use super::rank;
use crate::ops::{Kind, Statistic};
use crate::{Graph, NodeKind, Op, ReducedAxes, TensorId};

/// How far back a chain of like ops is followed. No exporter's is longer, and it bounds the search.
pub(super) const DEPTH: usize = 6;

pub(super) struct Reader<'a> {
    pub(super) graph: &'a Graph,
    ranks: Vec<Option<usize>>,
}

/// A constant of one element.
#[derive(Clone, Copy)]
pub(super) struct Number {
    pub(super) value: f64,
    /// The relative error that writing it down in its type explains.
    pub(super) slack: f64,
}

impl Number {
    pub(super) const ONE: Self = Self { value: 1.0, slack: 0.0 };

    fn of_type(value: f64, dtype: DType) -> Self {
        let slack = match dtype {
            DType::BF16 => 4e-3,
            DType::F16 => 5e-4,
            // Code often gives six digits.
            DType::F32 => 1e-6,
            _ => 1e-14,
        };
        Self { value, slack }
    }

    pub(super) fn times(self, other: Self) -> Self {
        Self { value: self.value * other.value, slack: self.slack + other.slack }
    }

    pub(super) fn is_near(self, expected: f64) -> bool {
        (self.value - expected).abs() <= self.slack * expected.abs()
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(graph: &'a Graph) -> Self {
        Self { graph, ranks: rank::of_tensors(graph) }
    }

    pub(super) fn rank(&self, x: TensorId) -> Option<usize> {
        self.ranks[x.index()]
    }

    /// The op that made `x`, and its operands.
    pub(super) fn op(&self, x: TensorId) -> Option<(&'a Kind, &'a [TensorId])> {
        let node = self.graph.node(self.graph.producer(x));
        if let NodeKind::Op(Op(kind)) = &node.kind { Some((kind, &node.inputs)) } else { None }
    }

    /// The operands of `x`, if the op called `name` made it.
    pub(super) fn operands<const N: usize>(&self, name: &str, x: TensorId) -> Option<[TensorId; N]> {
        let node = self.graph.node(self.graph.producer(x));
        (node.kind.name() == name).then(|| node.inputs[..].try_into().ok())?
    }

    pub(super) fn operand(&self, name: &str, x: TensorId) -> Option<TensorId> {
        self.operands(name, x).map(|[operand]| operand)
    }

    /// What `fit` makes of the two operands of the op `name` that made `x`, in the first order that suits it.
    pub(super) fn either<T>(
        &self,
        name: &str,
        x: TensorId,
        fit: impl Fn(TensorId, TensorId) -> Option<T>,
    ) -> Option<T> {
        let [a, b] = self.operands(name, x)?;
        fit(a, b).or_else(|| fit(b, a))
    }

    /// What `x` was before it was cast to a float, or else `x`.
    pub(super) fn uncast(&self, x: TensorId) -> TensorId {
        match self.op(x) {
            Some((Kind::Cast(cast), &[before])) if cast.to.is_float() => before,
            _ => x,
        }
    }

    /// Whether `a` and `b` are one tensor, or were computed alike. Exporters repeat a step for each use.
    pub(super) fn same(&self, a: TensorId, b: TensorId) -> bool {
        self.same_within(DEPTH, a, b)
    }

    fn same_within(&self, depth: usize, a: TensorId, b: TensorId) -> bool {
        let (Some((kind, left)), Some((other, right)), true) = (self.op(a), self.op(b), a != b && depth > 0) else {
            return a == b;
        };
        let is_plain = matches!(kind, Kind::Cast(_) | Kind::Elementwise(_) | Kind::Reduce(_) | Kind::Reshape(_));
        is_plain && kind == other && left.iter().zip(right).all(|(&a, &b)| self.same_within(depth - 1, a, b))
    }

    /// The number `x`, if broadcasting it with `beside` adds no axis.
    pub(super) fn number(&self, x: TensorId, beside: TensorId) -> Option<Number> {
        (self.rank(x)? <= self.rank(beside).unwrap_or(0)).then(|| self.number_within(DEPTH, x))?
    }

    pub(super) fn is_number(&self, x: TensorId, beside: TensorId, value: f64) -> bool {
        self.number(x, beside).is_some_and(|number| number.value == value)
    }

    fn number_within(&self, depth: usize, x: TensorId) -> Option<Number> {
        if let Some(value) = self.graph.constant(x).filter(|value| value.shape().elements() == 1) {
            return Some(Number::of_type(value.scalars().next()?.to_f64(), value.dtype()));
        }
        let (kind, inputs) = self.op(x).filter(|_| depth > 0)?;
        let before = self.number_within(depth - 1, *inputs.first()?)?;
        match kind {
            Kind::Cast(cast) if cast.to.is_float() => {
                Some(Number::of_type(cast.to.cast(before.value.into()).to_f64(), cast.to))
            }
            // Every pattern is of floats, so that is what it becomes.
            Kind::CastLike(_) | Kind::Reshape(_) => Some(before),
            _ => self.operand("sqrt", x).map(|_| Number { value: before.value.sqrt(), slack: before.slack.max(1e-7) }),
        }
    }

    /// `x` as another tensor plus a finite number.
    pub(super) fn shifted(&self, x: TensorId) -> Option<(TensorId, f64)> {
        self.either("add", x, |rest, by| Some((rest, self.number(by, rest)?.value)).filter(|(_, by)| by.is_finite()))
    }

    /// `x` as another tensor times a finite number, which is 1 if nothing else.
    pub(super) fn scaled(&self, mut x: TensorId) -> (TensorId, Number) {
        let mut factor = Number::ONE;
        for _ in 0..DEPTH {
            let product = self.either("mul", x, |rest, by| Some((rest, self.number(by, rest)?)));
            let quotient = self
                .operands("div", x)
                .and_then(|[rest, by]| self.number(by, rest).map(|by| (rest, Number { value: 1.0 / by.value, ..by })));
            match product.or(quotient).map(|(rest, by)| (rest, factor.times(by))) {
                Some((rest, whole)) if whole.value.is_normal() => (x, factor) = (rest, whole),
                _ => break,
            }
        }
        (x, factor)
    }

    /// The base of `x`, if that is raised to `exponent`.
    pub(super) fn power(&self, x: TensorId, exponent: f64) -> Option<TensorId> {
        self.operands("pow", x).filter(|&[base, found]| self.is_number(found, base, exponent)).map(|[base, _]| base)
    }

    /// What `x` is this `statistic` of, and along which axes, if it keeps them.
    pub(super) fn reduced(&self, statistic: Statistic, x: TensorId) -> Option<(TensorId, Vec<i64>)> {
        let (Kind::Reduce(reduce), &[terms, mut axes]) = self.op(x)? else { return None };
        while let Some([before, _]) = self.operands("reshape", axes) {
            axes = before;
        }
        let axes =
            self.graph.constant(axes).filter(|axes| axes.dtype() == DType::I64 && axes.shape().elements() > 0)?;
        let is_wanted = reduce.statistic == statistic && reduce.reduced == ReducedAxes::Keep;
        is_wanted.then(|| (terms, axes.scalars().map(|axis| axis.to_i128() as i64).collect()))
    }
}
