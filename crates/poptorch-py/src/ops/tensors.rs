//! Ops that make, rearrange, index, reduce and sort tensors.

use poptorch_ir::{Border, Builder, Combine, Order, ReducedAxes};
use pyo3::PyResult;

use super::{Applied, Call, many, one};

pub(super) const BORDERS: &[(&str, Border)] =
    &[("edge", Border::Edge), ("reflect", Border::Reflect), ("wrap", Border::Wrap)];

const COMBINATIONS: &[(&str, Combine)] = &[
    ("replace", Combine::Replace),
    ("add", Combine::Add),
    ("mul", Combine::Mul),
    ("max", Combine::Max),
    ("min", Combine::Min),
];

pub(super) fn apply(g: &mut Builder, call: &Call) -> Applied {
    let (x, ints, axis) = (|at| call.operand(at), |key| call.ints(key), || call.get::<i64>("axis"));
    let combine = || call.choice("combine", COMBINATIONS);
    one(match call.name {
        "iota" => g.iota(call.dtype()?, call.get("count")?),
        "random_uniform" => g.random_uniform(call.dtype()?, &ints("shape")?[..], call.get("low")?..call.get("high")?),
        "random_normal" => g.random_normal(call.dtype()?, &ints("shape")?[..], 0.0, 1.0),

        "reshape" => g.reshape(x(0)?, &ints("shape")?[..]),
        "transpose" => g.transpose(x(0)?, &ints("order")?),
        "expand" => g.expand(x(0)?, &ints("shape")?[..]),
        "slice" => g.slice(x(0)?, [call.get("start")?], [call.get("end")?], [axis()?], [call.get("step")?]),
        "concat" => g.concat(&call.rest(0)?, axis()?),
        "pad" => g.pad(x(0)?, &ints("amounts")?[..]),
        "pad_with" => g.pad_with(x(0)?, &ints("amounts")?[..], call.choice("border", BORDERS)?),
        "tile" => g.tile(x(0)?, &ints("repeats")?[..]),
        "flip" => g.flip(x(0)?, axis()?),
        "unfold" => g.unfold(x(0)?, axis()?, call.get("size")?, call.get("step")?),
        "triu" => g.triu(x(0)?, [call.get("diagonal")?]),
        "tril" => g.tril(x(0)?, [call.get("diagonal")?]),
        "one_hot" => g.one_hot(x(0)?, [call.get("classes")?]),

        "gather" => g.gather(x(0)?, x(1)?, axis()?),
        "gather_elements" => g.gather_elements(x(0)?, x(1)?, axis()?),
        "scatter" => g.scatter(x(0)?, x(1)?, x(2)?, axis()?, combine()?),
        "scatter_elements" => g.scatter_elements(x(0)?, x(1)?, x(2)?, axis()?, combine()?),

        "reduce_sum" => g.reduce_sum(x(0)?, &ints("axes")?[..], reduced(call)?),
        "reduce_mean" => g.reduce_mean(x(0)?, &ints("axes")?[..], reduced(call)?),
        "reduce_product" => g.reduce_product(x(0)?, &ints("axes")?[..], reduced(call)?),
        "reduce_max" => g.reduce_max(x(0)?, &ints("axes")?[..], reduced(call)?),
        "reduce_min" => g.reduce_min(x(0)?, &ints("axes")?[..], reduced(call)?),
        "reduce_log_sum_exp" => g.reduce_log_sum_exp(x(0)?, &ints("axes")?[..], reduced(call)?),
        "cumsum" => g.cumsum(x(0)?, axis()?),
        "cumprod" => g.cumprod(x(0)?, axis()?),
        "cummax" => g.cummax(x(0)?, axis()?),
        "log_cumsum_exp" => g.log_cumsum_exp(x(0)?, axis()?),

        "argmax" => g.argmax(x(0)?, axis()?, reduced(call)?),
        "argmin" => g.argmin(x(0)?, axis()?, reduced(call)?),
        "argsort" => g.argsort(x(0)?, axis()?, order(call)?),
        "top_k" => return many(g.top_k(x(0)?, [call.get("k")?], axis()?, order(call)?).map(<[_; 2]>::from)),
        _ => return Ok(None),
    })
}

fn reduced(call: &Call) -> PyResult<ReducedAxes> {
    Ok(if call.flag("keep")? { ReducedAxes::Keep } else { ReducedAxes::Drop })
}

fn order(call: &Call) -> PyResult<Order> {
    Ok(if call.flag("descending")? { Order::Descending } else { Order::Ascending })
}
