//! The figures of a step on the CPU.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use poptorch_compiler::{OpProfile, TensorType};
use serde_json::{Value, json};

use crate::Ceilings;
use crate::names::Names;

/// Times are in nanoseconds.
pub(crate) fn figures(ops: &[OpProfile], ceilings: &Ceilings, most_ops: usize) -> Value {
    let floors = |op| ceilings.floors(op).map(|seconds| (seconds * 1e9).round() as u64);
    let time = |op: &OpProfile| u64::try_from(op.time.as_nanos()).unwrap_or(u64::MAX);
    let mut kinds = BTreeMap::<_, (usize, u64, u64)>::new();
    for op in ops {
        let ([arithmetic, data], (count, taken, floor)) = (floors(op), kinds.entry(op.primitive).or_default());
        (*count, *taken) = (*count + 1, taken.saturating_add(time(op)));
        *floor = floor.saturating_add(arithmetic.max(data));
    }

    let (mut names, mut slowest) = (Names::default(), (1_usize..).zip(ops).collect::<Vec<_>>());
    slowest.sort_by_key(|(_, op)| Reverse(op.time));
    let rows = slowest.into_iter().take(most_ops).map(|(place, op)| {
        let [layer, kind, types] = [op.label.as_str(), op.primitive, &types(op)].map(|name| names.number(name));
        let [arithmetic, data] = floors(op);
        json!([place, layer, kind, types, time(op), arithmetic, data, op.flops, op.bytes])
    });
    let rows: Vec<_> = rows.collect();
    json!({
        "kind": "cpu",
        "flopsPerSecond": ceilings.flops_per_second,
        "bandwidths": ceilings.bandwidths,
        "flops": ops.iter().map(|op| op.flops).fold(0, u64::saturating_add),
        "kinds": kinds.into_iter().collect::<Vec<_>>(),
        "opCount": ops.len(),
        "ops": rows,
        "names": names.into_list(),
    })
}

/// An update reads and writes many tensors of one type, so repeats are counted.
pub(crate) fn types(op: &OpProfile) -> String {
    let counted = |run: &[TensorType]| match run.len() {
        1 => run[0].to_string(),
        count => format!("{}×{count}", run[0]),
    };
    let list = |types: &[TensorType]| types.chunk_by(PartialEq::eq).map(counted).collect::<Vec<_>>().join(" ");
    format!("{} → {}", list(&op.inputs), list(&op.outputs))
}
