//! `poptorch bench`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use poptorch_compiler::{Mode, Optimizer, Outputs, Session, StepIo};
use poptorch_data::Order;
use poptorch_report::{Ceilings, Page, Trace};

use crate::args::BenchArgs;
use crate::per_op;
use crate::purpose::{Purpose, batches_per_step};
use crate::report::Report;
use crate::report_files::title;
use crate::train::{advise, blame};
use crate::workload::{self, Amount, TrainingWork, Workload};

/// Training takes turns among this many batches, so that no step finds its data in the cache or repeats the last.
const BATCHES: usize = 4;
/// Long enough for caches to fill and for the clock rate to rise.
const WARM_UP: Duration = Duration::from_millis(100);
const FEWEST_STEPS: usize = 3;

pub(crate) fn bench(args: &BenchArgs) -> Result<Report> {
    let optimizer = workload::optimizer(&args.training)?;
    let purpose = if optimizer.is_some() { Purpose::TimeTraining } else { Purpose::TimeInference };
    let options = args.session.training_options(purpose, &args.training)?;
    let workload = Workload::open(&args.model, &args.training, options)?;
    args.files.check(&args.model, &workload.data_files())?;
    match optimizer {
        Some(optimizer) => training(args, workload, optimizer),
        None => inference(args, workload),
    }
}

fn inference(args: &BenchArgs, workload: Workload) -> Result<Report> {
    let inputs = workload.inference_inputs()?;
    let data = inputs.data(args.seed)?;
    let io: StepIo = data.iter().map(|(name, tensor)| (*name, tensor)).collect();
    let start = Instant::now();
    let mut session = workload.inference_session(&inputs)?;
    session.prepare(Mode::Inference, &io)?;
    measure(args, &mut session, Mode::Inference, &[io], inputs.batch_size(), start.elapsed())
}

fn training(args: &BenchArgs, workload: Workload, optimizer: Optimizer) -> Result<Report> {
    let TrainingWork { training, batch_size, step_rows, given } =
        workload.training(&args.training, optimizer, args.seed, Amount::Steps(BATCHES))?;
    let start = Instant::now();
    let mut trainer = training.prepare().map_err(|error| blame(error, &given))?;
    let compile_time = start.elapsed();
    let batches: Vec<_> = trainer.data().batches(step_rows, Order::Sequential)?.collect::<Result<_, _>>()?;
    let ios: Vec<StepIo> = batches.iter().map(|batch| batch.iter().collect()).collect();
    measure(args, trainer.session_mut(), Mode::Training, &ios, batch_size, compile_time)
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
    report.key("device", device.kind().name()).key("simulated", device.description().is_simulated());
    let count = if batches == 1 { "batch".into() } else { format!("{batches} batches") };
    let step = format!("{kind}, {count} of {batch_size}, on {device}");
    let spread = format!("{median:.3} ms of {steps} steps (fastest {fastest:.3}, 90% within {slow:.3})");
    report.row("step", &step).row("median", &spread);
    report.row("throughput", format!("{:.0} rows/s", 1e3 * rows as f64 / median));
    report.row("compile", format!("{compile:.1} ms"));
    report.row("peak memory", indicatif::BinaryBytes(peak_bytes as u64));
    args.files.save_graph(session, mode)?;
    if args.per_op || args.files.shows_times() {
        let ops = per_op::medians(session, mode, ios, steps)?;
        if args.per_op {
            per_op::add(&mut report, &ops);
        }
        args.files.save_trace(|| Trace::of_ops(&ops))?;
        args.files.save_page(|| {
            let page = Page::of_ops(&title(&args.model.path), &ops, &Ceilings::measure(session.options())?);
            Ok(page.with_fact("Step", &step).with_fact("Median", &spread))
        })?;
    }
    Ok(report)
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}
