//! Dropout and the random ops. The session's seed takes the place of each node's own.
//!
//! Numbers are drawn as the node is imported, and never in a late rule, so that each op's key is unique in the graph.

use poptorch_ir::{Builder, Ints, ReducedAxes, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::{Built, Outputs, Table, one};
use crate::error::Result;
use crate::node::Node;
use crate::tensor::element_type;

pub(super) const OPS: Table = &[
    ("Bernoulli", 15, bernoulli),
    ("Dropout", 1, dropout),
    ("Multinomial", 7, multinomial),
    ("RandomNormal", 1, |n| Law::normal(n)?.of_shape(n)),
    ("RandomNormalLike", 1, |n| Law::normal(n)?.like(n)),
    ("RandomUniform", 1, |n| Law::uniform(n)?.of_shape(n)),
    ("RandomUniformLike", 1, |n| Law::uniform(n)?.like(n)),
];

/// It drops in a training step, whatever mode it was exported in, and wherever its training mode is on.
fn dropout(n: &mut Node) -> Outputs {
    const DEFAULT_RATIO: f64 = 0.5;
    let [x] = n.operands()?;
    let (default, ratio, mode) = if n.opset < 12 {
        (n.float("ratio")?.unwrap_or(DEFAULT_RATIO), None, None)
    } else {
        n.int("seed")?;
        (DEFAULT_RATIO, n.optional(1), n.optional(2).filter(|&mode| !n.is_zero(mode)))
    };
    let fixed = ratio.map_or(Some(default), |ratio| n.constant_scalar(ratio));
    match (fixed, mode.map(|mode| n.constant_scalar(mode))) {
        (Some(ratio), _) if !(0.0..=1.0).contains(&ratio) => {
            Err(n.invalid(format!("has the ratio {ratio}, not 0 to 1")))
        }
        (Some(0.0), _) if !n.is_read(1) => Ok(vec![x]),
        (Some(ratio), None) if !n.is_read(1) => one(n.dropout(x, ratio)),
        (Some(ratio), Some(Some(_))) if !n.is_read(1) => one(n.dropout_training(x, ratio)),
        _ => {
            let ratio = ratio.unwrap_or_else(|| n.constant(Tensor::scalar(DType::F32, default)));
            masked_dropout(n, x, ratio, mode)
        }
    }
}

/// A dropout whose mask is read, or whose ratio or mode is computed.
fn masked_dropout(n: &mut Node, x: TensorId, ratio: TensorId, mode: Option<TensorId>) -> Outputs {
    let [zero, unit] = [0.0, 1.0].map(|value| n.constant(Tensor::scalar(DType::F32, value)));
    // A dropout that drops everything shows whether this is a training step.
    let survivor = n.dropout(unit, 1.0)?;
    let mut is_active = n.equal(survivor, zero)?;
    if let Some(mode) = mode {
        let mode = n.reshape(mode, [])?;
        is_active = n.or(is_active, mode)?;
    }
    let (shape, ratio) = (n.shape(x)?, n.reshape(ratio, [])?);
    let (draws, ratio) = (unit_draws(n, shape)?, n.detach(ratio)?);
    let has_float_mask = n.opset < 10;
    n.later([x, ratio, is_active, draws], [], 2, move |g, [x, ratio, is_active, draws], []| {
        let (dtype, wide) = (g.dtype(x), g.widened(x)?);
        if !dtype.is_float() {
            return Err(g.refuse("its operand must be floats; cast it"));
        }
        let (ratio, zero, unit) = (g.cast_like(ratio, wide)?, g.number(0.0, wide), g.number(1.0, wide));
        let (ratio, draws) = (g.select(is_active, ratio, zero)?, g.cast_like(draws, wide)?);
        let (is_kept, share, keeps_any) = (g.less_equal(ratio, draws)?, g.sub(unit, ratio)?, g.less(ratio, unit)?);
        let share = g.select(keeps_any, share, unit)?;
        let scaled = g.div(wide, share)?;
        let y = g.select(is_kept, scaled, zero)?;
        Ok(vec![g.cast(y, dtype)?, if has_float_mask { g.cast(is_kept, dtype)? } else { is_kept }])
    })
}

fn unit_draws(g: &mut Builder, shape: TensorId) -> Built {
    g.random_uniform(DType::F32, shape, 0.0..1.0)
}

/// The type of the result, if the node names one.
fn asked_type(n: &mut Node) -> Result<Option<DType>> {
    n.float("seed")?;
    n.int("dtype")?.map(|code| element_type(code, n.proto.title())).transpose()
}

#[derive(Clone, Copy)]
enum Law {
    Normal { mean: f64, deviation: f64 },
    Uniform { low: f64, high: f64 },
}

impl Law {
    fn normal(n: &mut Node) -> Result<Self> {
        Ok(Self::Normal { mean: n.float("mean")?.unwrap_or(0.0), deviation: n.float("scale")?.unwrap_or(1.0) })
    }

    fn uniform(n: &mut Node) -> Result<Self> {
        Ok(Self::Uniform { low: n.float("low")?.unwrap_or(0.0), high: n.float("high")?.unwrap_or(1.0) })
    }

    fn of_shape(self, n: &mut Node) -> Outputs {
        let (dtype, shape) = (asked_type(n)?.unwrap_or(DType::F32), n.ints("shape")?);
        let shape = n.given("shape", shape)?;
        one(self.draw(n, dtype, shape))
    }

    fn like(self, n: &mut Node) -> Outputs {
        let ([x], dtype) = (n.operands()?, asked_type(n)?);
        let shape = n.shape(x)?;
        if let Some(dtype) = dtype.or(n.graph().ty(x).map(|ty| ty.dtype)) {
            return one(self.draw(n, dtype, shape));
        }
        let draws = self.draw(n, DType::F32, shape)?;
        n.later([x, draws], [], 1, move |g, [x, draws], []| {
            if !g.dtype(x).is_float() {
                return Err(g.refuse("its operand is not floats, so it needs a `dtype`"));
            }
            let y = g.cast_like(draws, x)?;
            let Self::Uniform { low, high } = self else { return Ok(vec![y]) };
            // Rounding can reach the end of the range, which is not part of it.
            let (low, high) = (g.number(low, y), g.number(high, y));
            let is_inside = g.less(y, high)?;
            Ok(vec![g.select(is_inside, y, low)?])
        })
    }

    fn draw(self, g: &mut Builder, dtype: DType, shape: impl Into<Ints>) -> Built {
        match self {
            Self::Normal { mean, deviation } => g.random_normal(dtype, shape, mean, deviation),
            Self::Uniform { low, high } => g.random_uniform(dtype, shape, low..high),
        }
    }
}

fn bernoulli(n: &mut Node) -> Outputs {
    let ([chances], dtype) = (n.operands()?, asked_type(n)?);
    let (shape, wide) = (n.shape(chances)?, n.cast(chances, DType::F32)?);
    let draws = unit_draws(n, shape)?;
    let is_one = n.less(draws, wide)?;
    one(match dtype {
        Some(dtype) => n.cast(is_one, dtype),
        None => n.cast_like(is_one, chances),
    })
}

fn multinomial(n: &mut Node) -> Outputs {
    let ([logits], dtype, samples) = (n.operands()?, asked_type(n)?.unwrap_or(DType::I32), n.int("sample_size")?);
    if !matches!(dtype, DType::I32 | DType::I64) {
        return Err(n.invalid(format!("must give i32 or i64, not {dtype}")));
    }
    let (shape, rest) = (n.shape(logits)?, n.vector(&[samples.unwrap_or(1), 1])?);
    let rows = n.slice(shape, [0], [1], [], [])?;
    let shape = n.concat(&[rows, rest], 0)?;
    let draws = unit_draws(n, shape)?;
    n.later([logits, draws], [], 1, move |g, [logits, draws], []| {
        let [rows, classes] = g.dims_of("its operand", logits)?;
        if classes == 0 {
            return Err(g.refuse("it needs at least one class to draw"));
        }
        let logits = g.cast(logits, DType::F32)?;
        let chances = g.softmax(logits, 1)?;
        let ends = g.cumsum(chances, 1)?;
        let ends = g.reshaped(ends, &[rows, 1, classes])?;
        // The total is 1 only up to rounding, and no draw may fall past the last class that has a chance.
        let total = g.slice(ends, [-1], [i64::MAX], [2], [])?;
        let (draws, is_inner) = (g.mul(draws, total)?, g.less(ends, total)?);
        let is_past = g.less_equal(ends, draws)?;
        let is_past = g.and(is_past, is_inner)?;
        let passed = g.cast(is_past, if classes <= 1 << f32::MANTISSA_DIGITS { DType::F32 } else { dtype })?;
        let class = g.reduce_sum(passed, [2], ReducedAxes::Drop)?;
        Ok(vec![g.cast(class, dtype)?])
    })
}
