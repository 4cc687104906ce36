//! `poptorch train`.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow};
use poptorch_compiler::{EngineError, Error as SessionError, Fault};
use poptorch_ir::Input;
use poptorch_train::{Event, Length, Loss, RowOrder, TrainError, Trainer, Training};

use crate::args::{TrainArgs, TrainingArgs, wrong_call};
use crate::destinations;
use crate::inputs::Given;
use crate::loss_log::LossLog;
use crate::model::Model;
use crate::progress::{Progress, figure, percent};
use crate::purpose::Purpose;
use crate::report::{Format, Report};

pub(crate) fn train(args: &TrainArgs, format: Format) -> Result<Report> {
    let start = Instant::now();
    let length = match args.steps {
        Some(steps) => Length::Steps(steps.get()),
        None => Length::Epochs(args.epochs.map_or(1, |epochs| epochs.get())),
    };
    let (model, mut trainer) = prepare(args, length)?;
    let (steps, unsaved) = (trainer.steps_in(length), || format!("`{}` was not written", args.save.display()));
    let mut log = args.log.as_deref().map(LossLog::create).transpose()?;
    let progress = Progress::new(steps, trainer.steps_in(Length::Epochs(1)), format);
    let mut logged = Ok(());
    let last = trainer.run(length, |event| {
        progress.show(event);
        if let (Event::Step(step), Some(log)) = (event, &mut log) {
            logged = log.record(step.number, step.loss);
        }
        if logged.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    drop(progress);
    logged.with_context(unsaved)?;
    let last =
        last.map_err(|error| advise(error, &args.training)).with_context(unsaved)?.context("no step was taken")?;
    model.file.save(&args.save, trainer.session().weights().iter())?;
    log.map(LossLog::finish).transpose()?;

    let (seconds, rows, batch_size) = (start.elapsed().as_secs_f64(), trainer.data().rows(), trainer.batch_size());
    let mut report = Report::default();
    report.key("steps", steps).key("epochs", last.number).key("rows", rows).key("batch_size", batch_size);
    report.key("loss_function", trainer.loss().to_string()).key("loss", last.loss);
    report.row("trained", format!("{steps} steps on {rows} rows, {batch_size} at a time, in {seconds:.2} s"));
    report.row("loss", format!("{} ({})", figure(last.loss), trainer.loss()));
    if let Some(score) = last.validation {
        report.key("validation_loss", score.loss).row("validation loss", figure(score.loss));
        if let Some(accuracy) = score.accuracy {
            report.key("validation_accuracy", accuracy);
            report.row("validation accuracy", format!("{} of {} rows", percent(accuracy), score.rows));
        }
    }
    report.key("seconds", seconds).row("saved", args.save.display());
    Ok(report)
}

/// Does everything that can fail before the first step.
fn prepare(args: &TrainArgs, length: Length) -> Result<(Model, Trainer)> {
    let optimizer = args.training.optimizer.optimizer()?;
    let options = args.session.training_options(Purpose::Train, &args.training)?;
    let schedule = args.schedule.schedule(length, optimizer.learning_rate())?;
    let is_own_loss = matches!(args.training.loss, Some(Loss::Output(_)));
    if args.training.labels.is_none() && !is_own_loss {
        return Err(wrong_call("training needs --labels, or --loss output:NAME if the model computes its own loss"));
    }
    let mut model = Model::open(&args.model, poptorch_onnx::OnnxModel::graph_for_training)?;
    model.freeze(&args.training.freeze)?;
    let mut given = Given::read(&model.inputs, &args.model.inputs, args.training.labels.as_deref())?;
    if is_own_loss {
        feed_labels(&mut given, &model.inputs)?;
    }
    given.require_all(&model.inputs)?;

    let data = || given.paths.iter().map(AsRef::as_ref).chain(model.file.data_files());
    destinations::check("--save", &args.save, data())?;
    if let Some(log) = &args.log {
        destinations::check("--log", log, data().chain([args.model.path.as_path(), &args.save]))?;
    }

    model.warn_of_training();
    let order = if args.no_shuffle { RowOrder::Stored } else { RowOrder::Shuffled };
    let mut training = Training::new(std::mem::take(&mut model.graph), given.dataset()?);
    training = training.optimizer(optimizer).options(options).order(order).seed(args.seed);
    if let Some(labels) = &given.labels {
        training = training.labels(labels.tensor.clone());
    }
    if let Some(loss) = &args.training.loss {
        training = training.loss(loss.clone());
    }
    if let Some(rows) = model.asked_batch_size {
        training = training.batch_size(rows);
    }
    if let Some(schedule) = schedule {
        training = training.schedule(schedule);
    }
    if let Some(fraction) = args.validate {
        training = training.hold_back(fraction);
    }
    Ok((model, training.prepare().map_err(|error| blame(error, &given))?))
}

/// A model that computes its own loss takes its labels as an input: the one that has no other data.
pub(crate) fn feed_labels(given: &mut Given, inputs: &[Input]) -> Result<()> {
    let Some(labels) = given.labels.take() else { return Ok(()) };
    match given.missing(inputs)[..] {
        [input] => given.feed(input, labels),
        // An .npz file has already fed the input of that name.
        [] if given.inputs.iter().any(|(_, array)| array.origin() == labels.origin()) => Ok(()),
        _ => Err(wrong_call(
            "with --loss output:NAME, --labels needs exactly one input without data; use --input NAME=FILE instead",
        )),
    }
}

/// Adds the loss scale to the cures for divergence, unless the data is to blame.
pub(crate) fn advise(error: TrainError, training: &TrainingArgs) -> Error {
    let has_diverged = match &error {
        TrainError::NonFiniteLoss { culprit, .. }
        | TrainError::NonFiniteWeight { culprit, .. }
        | TrainError::NonFiniteValidation { culprit, .. } => culprit.is_none(),
        TrainError::Compiler(error) => matches!(
            **error,
            SessionError::Engine(EngineError::Fault { fault: Fault::Infinity | Fault::NotANumber, .. })
        ),
        _ => false,
    };
    if has_diverged { anyhow!("{error}{}", training.optimizer.scale_advice()) } else { error.into() }
}

/// Adds the file that holds the labels to an error about them.
pub(crate) fn blame(error: TrainError, given: &Given) -> Error {
    match (error, &given.labels) {
        (error @ TrainError::Labels(_), Some(labels)) => Error::new(error).context(format!("in {}", labels.origin())),
        (error, _) => error.into(),
    }
}
