//! `poptorch bench`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use poptorch_compiler::{Compiler, Mode, Optimizer, Options, Outputs, Session, StepIo};
use poptorch_data::{Dataset, Order};
use poptorch_options::SyntheticData;
use poptorch_tensor::{Shape, Tensor, TensorType};
use poptorch_train::{Loss, Training, open_batch};

use crate::args::{BenchArgs, wrong_call};
use crate::inputs::Given;
use crate::made_up::{Maker, type_of};
use crate::model::Model;
use crate::per_op;
use crate::purpose::{Purpose, batches_per_step};
use crate::report::Report;
use crate::train::{advise, blame, feed_labels};

/// Training takes turns among this many batches, so that no step finds its data in the cache or repeats the last.
const BATCHES: usize = 4;
/// The rows in a training batch when nothing else says.
const TRAINING_ROWS: usize = 32;
/// Long enough for caches to fill and for the clock rate to rise.
const WARM_UP: Duration = Duration::from_millis(100);
const FEWEST_STEPS: usize = 3;

pub(crate) fn bench(args: &BenchArgs) -> Result<Report> {
    let optimizer = args.training.optimizer.name.map(|_| args.training.optimizer.optimizer()).transpose()?;
    if let (None, Some(flag)) = (&optimizer, args.training.any_given()) {
        return Err(wrong_call(format!("{flag} applies only to training; add --optimizer, or leave it out")));
    }
    let purpose = if optimizer.is_some() { Purpose::TimeTraining } else { Purpose::TimeInference };
    let options = args.session.training_options(purpose, &args.training)?;
    let model = Model::open(&args.model, poptorch_onnx::OnnxModel::graph)?;
    let given = Given::read(&model.inputs, &args.model.inputs, args.training.labels.as_deref())?;
    if options.synthetic_data() != SyntheticData::Off && !given.paths.is_empty() {
        tracing::warn!("with option `syntheticDataMode`, the files give only shapes; leave it out to time their data");
    }
    match optimizer {
        Some(optimizer) => training(args, model, given, optimizer, options),
        None => inference(args, model, &given, options),
    }
}

fn inference(args: &BenchArgs, model: Model, given: &Given, options: Options) -> Result<Report> {
    let (mut inputs, mut rows) = (given.tensors(), model.asked_batch_size);
    if let Some(wanted) = model.batch_size().filter(|_| !model.takes_at_once(given)) {
        ensure_rows(given, given.dataset()?.rows(), wanted)?;
        inputs.iter_mut().try_for_each(|(_, tensor)| first_rows(tensor, wanted).map(|first| *tensor = first))?;
        rows = Some(wanted);
    }
    let mut maker = Maker::new(args.seed);
    for input in given.missing(&model.inputs) {
        inputs.push((input.name.clone(), maker.input(type_of(input, rows, &model, given)?)?));
    }
    let types: Vec<_> = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.ty().clone())).collect();
    let batch_size = types.iter().find_map(|(_, ty)| ty.shape.first().copied()).unwrap_or(1);
    let batches = batches_per_step(&options);
    let step = inputs.iter().map(|(_, batch)| repeated(batch, batches)).collect::<Result<Vec<_>>>()?;
    let io: StepIo = inputs.iter().map(|(name, _)| name.as_str()).zip(&step).collect();

    let (start, mut graph) = (Instant::now(), model.graph);
    if poptorch_train::fixed_batch_size(&graph).zip(rows).is_some_and(|(fixed, rows)| fixed != rows) {
        graph = open_batch(&graph, &types)?;
    }
    let mut session = Compiler::new(graph).options(options).build()?;
    session.prepare(Mode::Inference, &io)?;
    measure(args, &mut session, Mode::Inference, &[io], batch_size, start.elapsed())
}

fn training(
    args: &BenchArgs,
    mut model: Model,
    mut given: Given,
    optimizer: Optimizer,
    options: Options,
) -> Result<Report> {
    model.freeze(&args.training.freeze)?;
    model.warn_of_training();
    let loss = args.training.loss.as_ref();
    let is_own_loss = matches!(loss, Some(Loss::Output(_)));
    if is_own_loss {
        feed_labels(&mut given, &model.inputs)?;
    }
    let given_rows = match &given.labels {
        _ if !given.inputs.is_empty() => Some(given.dataset()?.rows()),
        labels => labels.as_ref().and_then(|labels| labels.tensor.shape().first().copied()).filter(|&rows| rows > 0),
    };
    let micro_batches = options.gradient_accumulation();
    let share = given_rows.map(|rows| (rows / micro_batches).max(1));
    let batch_size = model.batch_size().or(share).unwrap_or(TRAINING_ROWS);
    let step_rows = batch_size.saturating_mul(micro_batches);
    let available = given_rows.unwrap_or(step_rows.saturating_mul(BATCHES));
    ensure_rows(&given, available, step_rows)?;
    let rows = (available / step_rows).min(BATCHES) * step_rows;

    let (mut maker, mut inputs) = (Maker::new(args.seed), Vec::new());
    for input in &model.inputs {
        let tensor = match given.get(&input.name) {
            Some(tensor) => first_rows(tensor, rows)?,
            None => maker.input(type_of(input, Some(rows), &model, &given)?)?,
        };
        inputs.push((input.name.as_str(), tensor));
    }
    let inputs = Dataset::new(inputs)?;
    let labels = match &given.labels {
        _ if is_own_loss => None,
        Some(labels) => {
            let count = labels.tensor.shape().first().copied().unwrap_or(0);
            ensure!(
                count > 0 && count % available == 0,
                "{} has {count} rows but the inputs have {available}; give a label for each row",
                labels.origin()
            );
            Some(first_rows(&labels.tensor, count / available * rows)?)
        }
        None => {
            let size = poptorch_train::fixed_batch_size(&model.graph).unwrap_or(batch_size);
            let resized = |tensor: &Tensor| TensorType::new(tensor.dtype(), tensor.shape().with(0, size));
            let types: Vec<_> = inputs.iter().map(|(name, tensor)| (name, resized(tensor))).collect();
            Some(maker.labels(&model.graph.specialise(&types)?, loss, size, rows)?)
        }
    };

    let mut training = Training::new(model.graph, inputs).optimizer(optimizer).options(options).batch_size(batch_size);
    if let Some(labels) = labels {
        training = training.labels(labels);
    }
    if let Some(loss) = loss {
        training = training.loss(loss.clone());
    }
    let start = Instant::now();
    let mut trainer = training.prepare().map_err(|error| blame(error, &given))?;
    let compile_time = start.elapsed();
    let batches: Vec<_> = trainer.data().batches(step_rows, Order::Sequential)?.collect();
    let ios: Vec<StepIo> = batches.iter().map(|batch| batch.iter().collect()).collect();
    measure(args, trainer.session_mut(), Mode::Training, &ios, batch_size, compile_time)
}

fn ensure_rows(given: &Given, rows: usize, batch_size: usize) -> Result<()> {
    let origin = || given.labels.as_ref().filter(|_| given.inputs.is_empty()).map_or(given.origins(), |l| l.origin());
    ensure!(
        rows >= batch_size,
        "a batch has {batch_size} rows but there are only {rows} in {}; give more, or a lower --batch-size",
        origin()
    );
    Ok(())
}

fn first_rows(tensor: &Tensor, rows: usize) -> Result<Tensor> {
    Ok(tensor.select_rows(&(0..rows).collect::<Vec<_>>())?)
}

/// `count` copies of `batch`, joined along the first axis. Several scalars make a vector.
fn repeated(batch: &Tensor, count: usize) -> Result<Tensor> {
    let shape = match batch.shape().first() {
        _ if count == 1 => return Ok(batch.clone()),
        Some(rows) => batch.shape().with(0, rows.saturating_mul(count)),
        None => Shape::from([count]),
    };
    let (mut all, bytes) = (Tensor::zeros(TensorType::new(batch.dtype(), shape))?, batch.bytes());
    all.bytes_mut().chunks_exact_mut(bytes.len().max(1)).for_each(|copy| copy.copy_from_slice(bytes));
    Ok(all)
}

fn measure(
    args: &BenchArgs,
    session: &mut Session,
    mode: Mode,
    ios: &[StepIo],
    batch_size: usize,
    compile: Duration,
) -> Result<Report> {
    let peak_bytes = session.prepare(mode, &ios[0])?.peak_bytes;
    let (mut outputs, mut taken) = (Outputs::new(), 0);
    let mut time_while = |goes_on: &dyn Fn(usize, Duration) -> bool| {
        let (mut times, begun) = (Vec::new(), Instant::now());
        while goes_on(times.len(), begun.elapsed()) {
            let (io, start) = (&ios[taken % ios.len()], Instant::now());
            let loss = if mode == Mode::Training {
                session.train(io)
            } else {
                session.infer_into(io, &mut outputs).map(|()| 0.0)
            };
            let loss = loss.map_err(|error| advise(error.into(), &args.training))?;
            times.push(start.elapsed());
            taken += 1;
            ensure!(
                loss.is_finite(),
                "the loss is {loss} at step {taken}, so the times would mislead; lower --lr{}",
                args.training.optimizer.scale_advice()
            );
        }
        Ok(times)
    };
    time_while(&|steps, elapsed| steps == 0 || elapsed < WARM_UP)?;
    let mut times = time_while(&|steps, elapsed| match args.steps {
        Some(wanted) => steps < wanted.get(),
        None => steps < FEWEST_STEPS || elapsed.as_secs_f64() < args.seconds,
    })?;
    times.sort_unstable();

    let [fastest, median, slow] = [0, 5, 9].map(|tenths| milliseconds(times[times.len() * tenths / 10]));
    let batches = batches_per_step(session.options()) * session.options().gradient_accumulation();
    let rows = batches * batch_size;
    let (kind, compile) = (if mode == Mode::Training { "training" } else { "inference" }, milliseconds(compile));
    let (device, steps) = (session.device(), times.len());
    let mut report = Report::default();
    report.key("median_ms", median).key("compile_ms", compile).key("peak_bytes", peak_bytes);
    report.key("min_ms", fastest).key("p90_ms", slow).key("mode", kind).key("steps", steps);
    report.key("batch_size", batch_size).key("rows_per_step", rows).key("threads", device.threads());
    let count = if batches == 1 { "batch".into() } else { format!("{batches} batches") };
    report.row("step", format!("{kind}, {count} of {batch_size}, on {device}"));
    report.row("median", format!("{median:.3} ms of {steps} steps (fastest {fastest:.3}, 90% within {slow:.3})"));
    report.row("throughput", format!("{:.0} rows/s", 1e3 * rows as f64 / median));
    report.row("compile", format!("{compile:.1} ms"));
    report.row("peak memory", indicatif::BinaryBytes(peak_bytes as u64));
    if args.per_op {
        per_op::add(&mut report, session, mode, ios, steps)?;
    }
    Ok(report)
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}
