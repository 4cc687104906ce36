//! Loops and conditionals.

use poptorch_ir::{Called, Graph};
use poptorch_primitive::Call;
use poptorch_tensor::{DType, TensorType};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::rules::Applied;
use super::walk::{Value, inline};
use super::writer::{Attribute, Port, Wire, Writer};
use crate::error::{ModelProblem, Result};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Looping {
    #[default]
    Counted,
    /// It ends once the first tensor that it carries is false.
    While,
    /// So many more results of its body are stacked.
    Stacking(usize),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Loop {
    trips: u64,
    #[serde(default)]
    looping: Looping,
    #[serde(rename = "body")]
    _body: IgnoredAny,
}

/// An op that holds `bodies`, or `None` if it is neither a loop nor a conditional.
pub(super) fn write(op: &Applied, bodies: &[Graph]) -> Option<Result<Vec<Wire>>> {
    match (op.op.name(), bodies) {
        ("loop", [body]) => op.settings().map(|it: Loop| repeat(op.w, it.trips, it.looping, body, op.operands)),
        ("if", [then, otherwise]) => Some(choose(op.w, [then, otherwise], op.operands)),
        _ => None,
    }
}

/// A loop or a conditional that has been expanded, or `None` for any other call.
pub(super) fn call(w: &Writer, graph: &Graph, call: &Call, operands: &[Value]) -> Option<Result<Vec<Wire>>> {
    match graph.registry().resolve(call).ok()? {
        Called::Loop { trips, body, .. } => Some(repeat(w, trips, Looping::Counted, &body, operands)),
        Called::If { then, otherwise, .. } => Some(choose(w, [&then, &otherwise], operands)),
        _ => None,
    }
}

/// `body` takes the trip's number, and then `operands`: what is carried, and what is captured.
fn repeat(w: &Writer, trips: u64, looping: Looping, body: &Graph, operands: &[Value]) -> Result<Vec<Wire>> {
    let stacked = if let Looping::Stacking(count) = looping { count } else { 0 };
    let (initial, captures) = operands.split_at(body.outputs().len() - stacked);
    let scalar = |wire: Wire| Value::new(wire, TensorType::new(wire.dtype, []), false);
    let (trip, goes_on) = (scalar(w.wire(DType::I64)), scalar(w.wire(DType::Bool)));
    let condition = |carried: &[Value], otherwise| match looping {
        Looping::While => w.reshape(carried[0].wire, &[]),
        _ => otherwise,
    };
    let carried: Vec<_> = initial.iter().map(|x| Value::new(w.wire(x.ty.dtype), x.ty.clone(), x.is_open)).collect();
    let inputs = [&trip, &goes_on].into_iter().chain(&carried).map(Value::port).collect();
    let body = w.block(inputs, || {
        let results = inline(w, body, &[&[trip], &carried[..], captures].concat())?;
        let goes_on = scalar(condition(&results, goes_on.wire));
        Ok::<_, ModelProblem>([&goes_on].into_iter().chain(&results).map(Value::port).collect())
    })?;
    let limits = [w.scalar(DType::I64, i64::try_from(trips).unwrap_or(i64::MAX)), condition(initial, Wire::NONE)];
    let inputs: Vec<_> = limits.into_iter().chain(initial.iter().map(|x| x.wire)).collect();
    let types = types(&body.outputs[1..]);
    Ok(w.node("Loop", &inputs).with("body", Attribute::Graph(body)).many(&types))
}

/// The first operand is the condition, and each branch takes the others.
fn choose(w: &Writer, [then, otherwise]: [&Graph; 2], operands: &[Value]) -> Result<Vec<Wire>> {
    // A branch that is never taken need not make sense.
    if let Some(condition) = operands[0].constant() {
        let taken = if condition.scalars().all(|value| value.is_true()) { then } else { otherwise };
        return Ok(inline(w, taken, &operands[1..])?.iter().map(|result| result.wire).collect());
    }
    let branch = |graph| {
        w.block(Vec::new(), || {
            inline(w, graph, &operands[1..]).map(|results| results.iter().map(Value::port).collect())
        })
    };
    let (then, otherwise) = (branch(then)?, branch(otherwise)?);
    let types = types(&then.outputs);
    let node = w.node("If", &[operands[0].wire]).with("then_branch", Attribute::Graph(then));
    Ok(node.with("else_branch", Attribute::Graph(otherwise)).many(&types))
}

fn types(ports: &[Port]) -> Vec<Option<DType>> {
    ports.iter().map(|port| Some(port.wire.dtype)).collect()
}
