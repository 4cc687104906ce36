//! `poptorch inspect`.

use std::collections::BTreeMap;

use anyhow::Result;
use poptorch_ir::{Dim, NodeKind, Role};
use poptorch_onnx::{Declared, ModelSummary, OnnxModel};
use poptorch_tensor::TensorType;
use serde_json::{Value, json};

use crate::args::ModelArgs;
use crate::data::{Given, Labelling};
use crate::model::Model;
use crate::obstacles::Obstacles;
use crate::report::{Report, harmless};

pub(crate) fn inspect(args: &ModelArgs) -> Result<Report> {
    let (mut report, mut found) = (Report::default(), Obstacles::default());
    let summary = match OnnxModel::open(&args.path) {
        Ok(file) => examine(crate::weights::load(file, args)?, args, &mut found, &mut report)?,
        Err(error) => {
            // Without its data, the rest of the file may still be readable.
            let Ok((summary, unsupported)) = ModelSummary::without_data(&args.path) else { return Err(error.into()) };
            found.add_error(&error);
            found.add_unsupported(&unsupported);
            summary
        }
    };
    describe(&summary, &mut report);
    judge(&found, &mut report);
    list_state(&summary, &mut report);
    if !found.running.is_empty() {
        report.fail(format!("`{}` cannot run; the report lists why", args.path.display()));
    }
    Ok(report)
}

fn examine(file: OnnxModel, args: &ModelArgs, found: &mut Obstacles, report: &mut Report) -> Result<ModelSummary> {
    let mut summary = file.summary();
    found.warnings.extend(file.training_warnings().map(String::from));
    match file.graph() {
        Ok(graph) => {
            // Importing may find that some weights are statistics.
            let state = graph.states().filter(|(_, state)| matches!(state.role, Role::Weight | Role::Buffer));
            summary.state = state.map(|(_, state)| (state.name.clone(), state.role, state.ty.clone())).collect();
            let mut imported = BTreeMap::<_, usize>::new();
            let ops = graph.nodes().map(|(_, node)| node.kind()).filter(|kind| matches!(kind, NodeKind::Op(_)));
            ops.for_each(|op| *imported.entry(op.name()).or_default() += 1);
            report.key("imported_ops", imported.into_iter().collect::<Value>());
            let model = Model::new(file, graph, args)?;
            found.examine(&model, &Given::read(&model, args, Labelling::None)?)?;
        }
        Err(error) => found.add_error(&error),
    }
    Ok(summary)
}

fn describe(summary: &ModelSummary, report: &mut Report) {
    report.key("producer", summary.producer.clone());
    summary.producer.iter().for_each(|producer| _ = report.row("producer", producer));
    report.key("opsets", summary.opsets.iter().cloned().collect::<Value>());
    report.row("opsets", joined(summary.opsets.iter().map(|(domain, version)| format!("{domain} {version}"))));
    for (key, heading, all) in [("inputs", "input", &summary.inputs), ("outputs", "output", &summary.outputs)] {
        report.key(key, all.iter().map(declared_json).collect::<Value>());
        all.iter().for_each(|declared| _ = report.row(heading, declared_text(declared)));
    }
    let mut ops: Vec<_> = summary.ops.iter().collect();
    ops.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    report.key("ops", ops.iter().map(|&(op, &count)| (op, count)).collect::<Value>());
    report.row("ops", joined(ops.iter().map(|(op, count)| format!("{op} {count}"))));

    for (role, key, heading) in [(Role::Weight, "weights", "trainable"), (Role::Buffer, "buffers", "other state")] {
        let all: Vec<_> = summary.state.iter().filter(|(_, own, _)| *own == role).collect();
        let total = |size: fn(&TensorType) -> usize| all.iter().map(|(.., ty)| size(ty)).fold(0, usize::saturating_add);
        let (values, size) = (total(|ty| ty.shape.elements()), total(bytes));
        let each = all.iter().map(|(name, _, ty)| {
            json!({ "name": name, "dtype": ty.dtype.name(), "shape": ty.shape[..], "bytes": bytes(ty) })
        });
        report.key(key, each.collect::<Value>());
        report.row(heading, format!("{} tensors, {values} values, {size} bytes", all.len()));
        if role == Role::Weight {
            report.key("parameters", values).key("weight_bytes", size);
        }
    }
}

fn judge(found: &Obstacles, report: &mut Report) {
    let can_run = if found.running.is_empty() { found.is_complete.then_some(true) } else { Some(false) };
    let can_train = can_run.map(|can_run| can_run && found.training.is_empty());
    for (key, heading, answer) in [("can_run", "runs", can_run), ("can_train", "trains", can_train)] {
        report.key(key, answer).row(heading, answer.map_or("no obstacle found", |yes| if yes { "yes" } else { "no" }));
    }
    let kinds = [
        ("run", "cannot run", &found.running),
        ("train", "cannot train", &found.training),
        ("batch", "batch size", &found.batching),
    ];
    let mut listed = Vec::new();
    for (to, heading, messages) in kinds {
        for message in messages {
            report.row(heading, message);
            listed.push(json!({ "to": to, "message": message }));
        }
    }
    report.key("obstacles", listed).key("warnings", found.warnings.clone());
    found.warnings.iter().for_each(|warning| _ = report.row("warning", warning));
}

fn list_state(summary: &ModelSummary, report: &mut Report) {
    let width = summary.state.iter().map(|(.., ty)| ty.to_string().len()).max().unwrap_or(0);
    if !summary.state.is_empty() {
        report.note("");
    }
    for (name, role, ty) in &summary.state {
        let role = if *role == Role::Weight { "weight" } else { "buffer" };
        report.note(format!("{role}  {:width$}  {:>10} bytes  {}", ty.to_string(), bytes(ty), harmless(name)));
    }
}

fn bytes(ty: &TensorType) -> usize {
    ty.bytes().unwrap_or(usize::MAX)
}

fn declared_json(declared: &Declared) -> Value {
    let dim = |dim: &Dim| match dim {
        Dim::Open(name) => json!(name),
        dim => json!(dim.size()),
    };
    let shape = declared.dims.as_ref().map(|dims| dims.iter().map(dim).collect::<Value>());
    json!({ "name": declared.name, "dtype": declared.dtype.map(|dtype| dtype.name()), "shape": shape })
}

fn declared_text(declared: &Declared) -> String {
    let dims = declared.dims.as_ref().map(|dims| dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(","));
    let dims = dims.map_or_else(String::new, |dims| format!("[{dims}]"));
    format!("{}  {}{dims}", declared.name, declared.dtype.map_or("?", |dtype| dtype.name()))
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(", ")
}
