//! The time of each op, and the table of `bench --per-op`.

use std::cmp::Reverse;

use anyhow::Result;
use poptorch_compiler::{Mode, OpProfile, Session, StepIo};
use poptorch_tensor::TensorType;
use serde_json::{Value, json};

use crate::bench::milliseconds;
use crate::report::Report;

/// Enough steps for a steady median.
const MOST_STEPS: usize = 31;

/// Profiles up to `steps` steps, and gives the ops in order, each with its median time.
pub(crate) fn medians(session: &mut Session, mode: Mode, ios: &[StepIo], steps: usize) -> Result<Vec<OpProfile>> {
    let profiles = ios.iter().cycle().take(steps.min(MOST_STEPS)).map(|io| session.profile(mode, io));
    let profiles = profiles.collect::<Result<Vec<_>, _>>()?;
    let median = |at: usize| {
        let mut runs: Vec<&OpProfile> = profiles.iter().filter_map(|profile| profile.get(at)).collect();
        runs.sort_by_key(|op| op.time);
        runs[runs.len() / 2].clone()
    };
    Ok((0..profiles[0].len()).map(median).collect())
}

/// Adds `ops` to `report`, slowest first.
pub(crate) fn add(report: &mut Report, ops: &[OpProfile]) {
    let mut ops: Vec<_> = ops.iter().collect();
    ops.sort_by_key(|op| Reverse(op.time));

    let total: f64 = ops.iter().map(|op| milliseconds(op.time)).sum();
    let kind_width = ops.iter().map(|op| op.primitive.len()).fold("op".len(), usize::max);
    let layer_width = ops.iter().map(|op| op.label.chars().count()).fold("layer".len(), usize::max);
    let line = |time: &str, share: &str, kind: &str, layer: &str, types: &str| {
        format!("{time:>9} {share:>6}  {kind:kind_width$}  {layer:layer_width$}  {types}")
    };
    report.note("").note(line("ms", "share", "op", "layer", "types"));
    let mut entries = Vec::new();
    for op in ops {
        let (time, inputs, outputs) = (milliseconds(op.time), names(&op.inputs), names(&op.outputs));
        let (share, types) = (100.0 * time / total, format!("{} -> {}", inputs.join(" "), outputs.join(" ")));
        report.note(line(&format!("{time:.4}"), &format!("{share:.1}%"), op.primitive, &op.label, &types));
        entries.push(json!({
            "op": op.primitive, "layer": op.label, "median_ms": time, "inputs": inputs, "outputs": outputs,
            "flops": op.flops, "bytes": op.bytes,
        }));
    }
    report.key("per_op", Value::from(entries));
}

fn names(types: &[TensorType]) -> Vec<String> {
    types.iter().map(ToString::to_string).collect()
}
