//! `poptorch run`.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use poptorch_compiler::{Compiler, Options, Outputs, StepIo};
use poptorch_data::{Batch, Dataset, Order, load_ahead, write_npy, write_npz};
use poptorch_ir::Graph;
use poptorch_tensor::Tensor;
use poptorch_train::{TrainError, open_batch};
use serde_json::json;

use crate::args::{RunArgs, wrong_call};
use crate::data::{Given, Labelling, listed, predictions};
use crate::destinations;
use crate::model::Model;
use crate::purpose::{Purpose, batches_per_step};
use crate::report::{Report, harmless};
use crate::unbatched;

pub(crate) fn run(args: &RunArgs) -> Result<Report> {
    let (start, options) = (Instant::now(), args.session.options(Purpose::Run)?);
    let mut model = Model::open(&args.model, poptorch_onnx::OnnxModel::graph)?;
    let options = crate::micro_batches::cut(&mut model, options, None)?;
    let mut given = Given::read(&model, &args.model, Labelling::None)?;
    given.require_all(&model.inputs)?;
    let used = given.paths.iter().map(AsRef::as_ref).chain(args.model.files());
    destinations::check("--output", &args.output, used.chain(model.file.data_files()))?;

    if model.batch_size().is_none() && batches_per_step(&options) == 1 {
        model.asked_batch_size = rows_at_a_time(&given);
    }
    let threshold = predictions::threshold(&model.graph);
    if batches_per_step(&options) > 1 || !model.takes_at_once(&given) {
        unbatched::build_in(&mut model, &mut given)?;
    }
    let has_no_rows = given.inputs.iter().all(|(_, array)| array.rows.shape().first() == Some(&0));
    let outputs = match model.batch_size() {
        rows if batches_per_step(&options) > 1 => in_groups(model.graph, options, &given, rows),
        Some(rows) if !model.takes_at_once(&given) && !has_no_rows => {
            in_batches(model.graph, options, &given.dataset()?, rows)
        }
        _ => at_once(model.graph, options, &given.tensors()?),
    };
    let outputs = outputs.with_context(|| format!("cannot run `{}`", args.model.path.display()))?;
    match predictions::is_table(&args.output) {
        true => predictions::save(&args.output, &outputs, &given, threshold)?,
        false if args.output.extension().is_some_and(|end| end == "npy") => {
            match outputs.iter().collect::<Vec<_>>()[..] {
                [(_, output)] => write_npy(&args.output, output)?,
                _ => return Err(wrong_call("an .npy file holds one array; give --output a name that ends in .npz")),
            }
        }
        false => write_npz(&args.output, outputs.iter())?,
    }

    let mut report = Report::default();
    let described = outputs.iter().map(|(name, tensor)| {
        report.row(name, tensor.ty());
        (name, json!({ "dtype": tensor.dtype().name(), "shape": tensor.shape()[..] }))
    });
    let described: serde_json::Value = described.collect();
    report.key("outputs", described).key("seconds", start.elapsed().as_secs_f64());
    given.preprocessing.scalings().for_each(|scaling| _ = report.row("scaled", scaling));
    if !given.preprocessing.classes.is_empty() {
        report.key("classes", given.preprocessing.classes.clone()).row("classes", listed(&given.preprocessing.classes));
    }
    report.note(format!("saved in {}", args.output.display()));
    Ok(report)
}

/// The batch size for data that is not to be run all at once, although nothing says so.
fn rows_at_a_time(given: &Given) -> Option<usize> {
    const IMAGES: usize = 32;
    const MOST_AT_ONCE: usize = 256 << 20;
    const BATCH_BYTES: usize = 8 << 20;
    if !given.image_files.is_empty() {
        return (given.image_files.len() > IMAGES).then_some(IMAGES);
    }
    let (_, largest) = given.inputs.iter().max_by_key(|(_, array)| array.rows.ty().bytes().ok())?;
    let bytes = largest.rows.ty().bytes().ok().filter(|&bytes| bytes > MOST_AT_ONCE)?;
    let rows = largest.rows.shape()[0].div_ceil(bytes.div_ceil(BATCH_BYTES));
    (rows < largest.rows.shape()[0]).then_some(rows).inspect(|rows| {
        tracing::warn!(
            "{} is large, and runs {rows} rows at a time; if the model lets rows affect each other, give --batch-size",
            harmless(&largest.origin())
        );
    })
}

fn at_once(graph: Graph, options: Options, inputs: &[(&str, Tensor)]) -> Result<Outputs> {
    let io: StepIo = inputs.iter().map(|(name, tensor)| (*name, tensor)).collect();
    Ok(Compiler::new(graph).options(options).build()?.infer(&io)?)
}

/// Runs several batches in each step. Without a `batch_size`, one step's batches share all the rows.
fn in_groups(graph: Graph, options: Options, given: &Given, batch_size: Option<usize>) -> Result<Outputs> {
    let (batches, iterations, replicas) =
        (batches_per_step(&options), options.device_iterations(), options.replication_factor());
    let cause = format!("with `device_iterations` = {iterations} and `replication_factor` = {replicas}");
    let data = given.dataset().map_err(|error| {
        wrong_call(format!("{cause}, the inputs are cut into batches, which fails {error:#}; leave both at 1"))
    })?;
    let rows = data.rows();
    let batch_size = batch_size.unwrap_or(rows.div_ceil(batches));
    if !rows.is_multiple_of(batch_size.saturating_mul(batches)) {
        return Err(wrong_call(format!(
            "{cause}, a step takes {batches} batches of {batch_size}, and {rows} rows do not come out in whole steps; \
             leave both at 1, or choose them and --batch-size so that their product divides {rows}"
        )));
    }
    in_batches(graph, options, &data, batch_size)
}

/// Runs batches of `batch_size` rows, and joins the outputs along their first axes.
fn in_batches(graph: Graph, options: Options, data: &Dataset, batch_size: usize) -> Result<Outputs> {
    // Even where every batch would fit, only an open batch shows which axis of an output holds the rows.
    let graph = open_batch(&graph, &data.batch_types(data.rows())).map_err(|error| match error {
        TrainError::FixedBatch { fixed, reason, .. } => anyhow!(
            "it takes exactly {fixed} rows, and {} cannot be run in batches of {batch_size}, because {reason}; \
             give {fixed} rows, or export it with an open batch dimension (`dynamic_shapes` in `torch.onnx.export`)",
            data.rows()
        ),
        other => other.into(),
    })?;
    let specialised = |rows| match graph.specialise(&data.batch_types(rows)) {
        Err(error) if error.needs_data() => Err(anyhow!(
            "its shapes depend on the data, so the outputs of several batches cannot be joined; \
             run all the rows at once, without --batch-size, `device_iterations` or `replication_factor`"
        )),
        graph => Ok(graph?),
    };
    let (one, whole) = (specialised(batch_size)?, specialised(data.rows())?);
    let (mut joined, batches) = (Vec::new(), batches_per_step(&options));
    for ((name, part), (_, all)) in one.outputs().zip(whole.outputs()) {
        let (part, all) = one.ty(part).zip(whole.ty(all)).context("an output has no shape")?;
        let scales = part.shape.first().zip(all.shape.first()).is_some_and(|(a, b)| a * data.rows() == b * batch_size);
        let can_join = scales && part.shape[1..] == all.shape[1..];
        if !can_join && batches > 1 {
            return Err(wrong_call(format!(
                "output `{name}` is {part} for {batch_size} rows, so its batches cannot be joined along the first \
                 axis; leave `device_iterations` and `replication_factor` at 1, and run all the rows at once"
            )));
        }
        ensure!(
            can_join,
            "output `{name}` is {part} for {batch_size} rows, so its batches cannot be joined along the first axis; \
             run all the rows at once, without --batch-size, in a model with an open batch dimension"
        );
        joined.push((name.to_owned(), Tensor::zeros(all.clone())?, 0));
    }
    drop((one, whole));

    let session = Compiler::new(graph).options(options).build()?;
    let mut add = |batch: Batch| {
        let outputs = session.infer(&batch.iter().collect::<StepIo>())?;
        for (name, all, filled) in &mut joined {
            let part = outputs[name.as_str()].bytes();
            let room = all.bytes_mut().get_mut(*filled..*filled + part.len());
            room.with_context(|| format!("output `{name}` does not grow with the rows"))?.copy_from_slice(part);
            *filled += part.len();
        }
        anyhow::Ok(())
    };
    load_ahead(data, data.batches(batch_size * batches, Order::Sequential)?, |mut batches| {
        (&mut batches).try_for_each(|batch| add(batch?))
    })?;
    for (name, all, filled) in &joined {
        ensure!(*filled == all.bytes().len(), "output `{name}` lacks some rows; run all the rows at once");
    }
    Ok(joined.into_iter().map(|(name, tensor, _)| (name, tensor)).collect())
}
