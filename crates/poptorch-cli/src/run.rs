//! `poptorch run`.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use poptorch_compiler::{Compiler, Options, Outputs, StepIo};
use poptorch_data::{Dataset, Order, write_npz};
use poptorch_ir::Graph;
use poptorch_tensor::{Tensor, TensorType};
use poptorch_train::{TrainError, open_batch};
use serde_json::json;

use crate::args::RunArgs;
use crate::destinations;
use crate::inputs::Given;
use crate::model::Model;
use crate::report::Report;

pub(crate) fn run(args: &RunArgs) -> Result<Report> {
    let (start, options) = (Instant::now(), args.session.options()?);
    let model = Model::open(&args.model, poptorch_onnx::OnnxModel::graph)?;
    let given = Given::read(&model.inputs, &args.model.inputs, None)?;
    given.require_all(&model.inputs)?;
    let used = given.paths.iter().chain([&args.model.path]).map(AsRef::as_ref).chain(model.file.data_files());
    destinations::check("--output", &args.output, used)?;

    let outputs = match model.batch_size() {
        Some(rows) if !model.takes_at_once(&given) => in_batches(model.graph, options, &given.dataset()?, rows),
        _ => at_once(model.graph, options, &given.tensors()),
    };
    let outputs = outputs.with_context(|| format!("cannot run `{}`", args.model.path.display()))?;
    write_npz(&args.output, outputs.iter())?;

    let mut report = Report::default();
    let described = outputs.iter().map(|(name, tensor)| {
        report.row(name, tensor.ty());
        (name, json!({ "dtype": tensor.dtype().name(), "shape": tensor.shape()[..] }))
    });
    let described: serde_json::Value = described.collect();
    report.key("outputs", described).key("seconds", start.elapsed().as_secs_f64());
    report.note(format!("saved in {}", args.output.display()));
    Ok(report)
}

fn at_once(graph: Graph, options: Options, inputs: &[(String, Tensor)]) -> Result<Outputs> {
    let io: StepIo = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    Ok(Compiler::new(graph).options(options).build()?.infer(&io)?)
}

/// Runs `batch_size` rows at a time, and joins the outputs along their first axes.
fn in_batches(graph: Graph, options: Options, data: &Dataset, batch_size: usize) -> Result<Outputs> {
    let types = |rows| -> Vec<_> {
        data.iter()
            .map(|(name, tensor)| (name, TensorType::new(tensor.dtype(), tensor.shape().with(0, rows))))
            .collect()
    };
    // Even where every batch would fit, only an open batch shows which axis of an output holds the rows.
    let graph = open_batch(&graph, &types(data.rows())).map_err(|error| match error {
        TrainError::FixedBatch { fixed, reason, .. } => anyhow!(
            "it takes exactly {fixed} rows, and {} cannot be run in batches of {batch_size}, because {reason}; \
             give {fixed} rows, or export it with an open batch dimension (`dynamic_shapes` in `torch.onnx.export`)",
            data.rows()
        ),
        other => other.into(),
    })?;
    let (one, whole) = (graph.specialise(&types(batch_size))?, graph.specialise(&types(data.rows()))?);
    let mut joined = Vec::new();
    for ((name, part), (_, all)) in one.outputs().zip(whole.outputs()) {
        let (part, all) = one.ty(part).zip(whole.ty(all)).context("an output has no shape")?;
        let scales = part.shape.first().zip(all.shape.first()).is_some_and(|(a, b)| a * data.rows() == b * batch_size);
        ensure!(
            scales && part.shape[1..] == all.shape[1..],
            "output `{name}` is {part} for {batch_size} rows, so its batches cannot be joined along the first axis; \
             run all the rows at once, without --batch-size, in a model with an open batch dimension"
        );
        joined.push((name.to_owned(), Tensor::zeros(all.clone())?, 0));
    }
    drop((one, whole));

    let session = Compiler::new(graph).options(options).build()?;
    for batch in data.batches(batch_size, Order::Sequential)? {
        let outputs = session.infer(&batch.iter().collect::<StepIo>())?;
        for (name, all, filled) in &mut joined {
            let part = outputs[name.as_str()].bytes();
            let room = all.bytes_mut().get_mut(*filled..*filled + part.len());
            room.with_context(|| format!("output `{name}` does not grow with the rows"))?.copy_from_slice(part);
            *filled += part.len();
        }
    }
    Ok(joined.into_iter().map(|(name, tensor, _)| (name, tensor)).collect())
}
