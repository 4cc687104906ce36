//! `poptorch train`.

mod prepare;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow};
use poptorch_compiler::{EngineError, Error as SessionError, Fault};
use poptorch_data::DataError;
use poptorch_report::{Curves, Page};
use poptorch_train::{Event, Length, TrainError, Trainer};

pub(crate) use self::prepare::feed_labels;
use self::prepare::prepare;
use crate::args::{TrainArgs, TrainingArgs, wrong_call};
use crate::data::{Given, listed};
use crate::destinations;
use crate::loss_log::LossLog;
use crate::progress::{Progress, figure, percent};
use crate::ranks::Ranks;
use crate::replica_groups::path_of;
use crate::report::{Format, Report};
use crate::report_files::title;
use crate::stop::Stop;
use crate::weights::{is_safetensors, warn_of_absent};

pub(crate) fn train(args: &TrainArgs, format: Format, ranks: &Ranks) -> Result<Report> {
    let (start, stop) = (Instant::now(), Stop::listen(ranks.rank())?);
    let length = match args.steps {
        Some(steps) => Length::Steps(steps.get()),
        None => Length::Epochs(args.epochs.map_or(1, |epochs| epochs.get())),
    };
    let (model, grouped, budget, mut trainer) = prepare(args, length, ranks)?;
    let resumed = trainer.resumed_from();
    if let Some(done) = resumed.map(|step| step.number).filter(|&done| done > trainer.steps_in(length)) {
        return Err(wrong_call(format!(
            "the checkpoint is at step {done}, past the {} that are asked for; raise --steps or --epochs",
            trainer.steps_in(length)
        )));
    }
    let is_whole = !is_safetensors(&args.save);
    let weight_files: Vec<_> = [&args.save].into_iter().filter(|_| !is_whole).chain(&args.save_weights).collect();
    let dict = (!weight_files.is_empty()).then(|| model.file.state_dict()).inspect(warn_of_absent).unwrap_or_default();
    // While the file holds the first weights too, a step cannot update them in place.
    let template = model.file.without_weights(trainer.session().weights().iter().map(|(name, _)| name));
    let (steps, unsaved) = (trainer.steps_in(length), || format!("`{}` was not written", args.save.display()));
    let mut log =
        args.log.as_deref().filter(|_| ranks.is_first()).map(|path| LossLog::create(path, resumed)).transpose()?;
    let progress = ranks.is_first().then(|| Progress::new(steps, trainer.steps_in(Length::Epochs(1)), format));
    let (mut logged, mut curves) = (Ok(()), Curves::default());
    let html = args.html.as_deref().filter(|_| ranks.is_first());
    let mut taken = resumed.map_or(0, |step| step.number);
    stop.begin_training();
    let last = trainer.run(length, |event| {
        taken += u64::from(matches!(event, Event::Step(_)));
        progress.iter().for_each(|progress| progress.show(event));
        if let (Event::Step(step), Some(log)) = (event, &mut log) {
            logged = log.record(step.number, step.loss);
        }
        if html.is_some() {
            draw(&mut curves, event);
        }
        if logged.is_ok() && !stop.is_asked() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    drop(progress);
    // A run that diverges has the curves that are most worth a look. A page that fails must not cost the weights.
    let drawn = html.map(|path| page(args, &trainer, &curves, last.as_ref().err()).save(path)).transpose();
    logged.with_context(unsaved)?;
    let explain = |error| match error {
        TrainError::Data(error) if taken > 0 && matches!(*error, DataError::Read { .. }) => {
            anyhow!("{error}\n  as long as the data keeps its rows, {}", way_on(args))
        }
        error => advise(error, &args.training),
    };
    let last = last.map_err(explain).with_context(unsaved)?.context("no step was taken")?;
    if taken < steps {
        return Err(stop.error(format!("stopped after step {taken} of {steps}; {}", way_on(args))));
    }
    let (trained, options) = (trainer.session().weights(), trainer.session().options().clone());
    let (rows, batch_size, loss) = (trainer.data().rows(), trainer.batch_size(), trainer.loss().to_string());
    // Saving copies tensors, and must not add that to the memory of training.
    drop(trainer);
    for group in (0..grouped.count).filter(|_| ranks.is_first()) {
        let weights = grouped.weights_of(group, &trained)?;
        if is_whole {
            let data_file = options.initializers_file().map(|file| path_of(group, file));
            template.clone().data_file(data_file.as_deref()).save(path_of(group, &args.save), weights.iter())?;
        }
        weight_files.iter().try_for_each(|path| dict.save(path_of(group, path), weights.iter()))?;
    }
    log.map(LossLog::finish).transpose()?;
    drawn?;

    let seconds = start.elapsed().as_secs_f64();
    let mut report = Report::default();
    report.key("steps", steps).key("epochs", last.number).key("rows", rows).key("batch_size", batch_size);
    report.key("loss_function", loss.as_str()).key("loss", last.loss);
    report.row("trained", format!("{steps} steps on {rows} rows, {batch_size} at a time, in {seconds:.2} s"));
    let (replicas, ranks) = (options.replication_factor(), ranks.count());
    report.key("replicas", replicas).key("ranks", ranks);
    if replicas > 1 || ranks > 1 {
        report.row(
            "replicas",
            format!("{replicas} in each of {ranks} {}", if ranks == 1 { "process" } else { "processes" }),
        );
    }
    budget.iter().for_each(|budget| budget.add_to(&mut report));
    if let Some(step) = resumed {
        report.key("resumed_from", step.number).row("resumed", format!("after step {}", step.number));
    }
    report.row("loss", format!("{} ({loss})", figure(last.loss)));
    if let Some(score) = last.validation {
        report.key("validation_loss", score.loss).row("validation loss", figure(score.loss));
        if let Some(accuracy) = score.accuracy {
            report.key("validation_accuracy", accuracy);
            report.row("validation accuracy", format!("{} of {} rows", percent(accuracy), score.rows));
        }
    }
    report.key("seconds", seconds);
    (0..grouped.count).for_each(|group| _ = report.row("saved", path_of(group, &args.save).display()));
    Ok(report)
}

/// Where a run that is stopped saves its checkpoint: beside the model, unless a flag says.
fn checkpoint_path(args: &TrainArgs) -> Option<PathBuf> {
    let mut beside = args.save.clone().into_os_string();
    beside.push(".checkpoint");
    args.checkpoint.clone().or_else(|| (!destinations::is_stream(&args.save)).then(|| beside.into()))
}

fn way_on(args: &TrainArgs) -> String {
    let Some(path) = checkpoint_path(args) else { return "nothing is saved, as there is no --checkpoint".into() };
    let flags = match (&args.checkpoint, args.resume) {
        (None, _) => format!(" with --checkpoint {} --resume", path.display()),
        (_, false) => " with --resume".into(),
        _ => String::new(),
    };
    format!("the run is saved in `{}`, and goes on if you repeat the command{flags}", path.display())
}

fn draw(curves: &mut Curves, event: Event) {
    match event {
        Event::Step(step) => curves.add_step(step.number, step.loss, step.learning_rate),
        Event::Epoch(epoch) => {
            let score = epoch.validation;
            curves.add_epoch(epoch.number, epoch.loss, score.map(|it| it.loss), score.and_then(|it| it.accuracy));
        }
        _ => {}
    }
}

fn page(args: &TrainArgs, trainer: &Trainer, curves: &Curves, failure: Option<&TrainError>) -> Page {
    let facts = [
        ("Data", Some(format!("{} rows, {} at a time", trainer.data().rows(), trainer.batch_size()))),
        ("Loss", Some(trainer.loss().to_string())),
        ("Resumed", trainer.resumed_from().map(|step| format!("after step {}, where the curves begin", step.number))),
        ("Stopped", failure.map(ToString::to_string)),
    ];
    let facts = facts.into_iter().filter_map(|(name, text)| Some((name, text?)));
    facts.fold(Page::of_curves(&title(&args.model.path), curves), |page, (name, text)| page.with_fact(name, &text))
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
        (error @ TrainError::Labels(_), Some(labels)) => {
            let classes = Some(&given.preprocessing.classes).filter(|_| given.has_text_labels);
            let classes =
                classes.map_or_else(String::new, |it| format!(", whose {} classes are {}", it.len(), listed(it)));
            Error::new(error).context(format!("in {}{}{classes}", labels.origin(), labels.counting()))
        }
        (error, _) => error.into(),
    }
}
