//! `poptorch train`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow};
use poptorch_compiler::{EngineError, Error as SessionError, Fault};
use poptorch_ir::Input;
use poptorch_onnx::OnnxModel;
use poptorch_report::{Curves, Page};
use poptorch_train::{Checkpoints, Event, Length, Loss, RowOrder, TrainError, Trainer, Training};

use crate::args::{TrainArgs, TrainingArgs, wrong_call};
use crate::budget::Budget;
use crate::data::{Given, Labelling, listed};
use crate::destinations;
use crate::loss_log::LossLog;
use crate::model::Model;
use crate::obstacles::swallowed_batch;
use crate::progress::{Progress, figure, percent};
use crate::purpose::Purpose;
use crate::ranks::Ranks;
use crate::replica_groups::{Grouped, path_of};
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
    let last =
        last.map_err(|error| advise(error, &args.training)).with_context(unsaved)?.context("no step was taken")?;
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

/// Does everything that can fail before the first step.
fn prepare(args: &TrainArgs, length: Length, ranks: &Ranks) -> Result<(Model, Grouped, Option<Budget>, Trainer)> {
    let optimizer = args.training.optimizer.optimizer()?;
    let options = args.session.training_options(Purpose::Train, &args.training)?;
    let schedule = args.schedule.schedule(length, optimizer.learning_rate())?;
    let is_own_loss = matches!(args.training.loss, Some(Loss::Output(_)));
    let import = if args.keep_half { OnnxModel::graph_for_training } else { OnnxModel::graph_for_training_in_f32 };
    let mut model = Model::open(&args.model, import)?;
    let options = crate::micro_batches::cut(&mut model, options, Some(&args.training))?;
    model.freeze(&args.training.freeze)?;
    let has_spare_input = model.inputs.len() > args.model.inputs.len();
    let labelling = if is_own_loss && !has_spare_input { Labelling::IfNamed } else { Labelling::Needed };
    let mut given = Given::read(&model, &args.model, labelling(&args.training))?;
    if is_own_loss {
        feed_labels(&mut given, &model.inputs)?;
    } else if given.labels.is_none() {
        return Err(wrong_call("training needs --labels, or --loss output:NAME if the model computes its own loss"));
    }
    given.require_all(&model.inputs)?;

    let grouped = args.replica_groups.find(&model, options.replication_factor().saturating_mul(ranks.count()))?;
    if ranks.is_first() {
        check_destinations(args, &model, &given, grouped.count, options.initializers_file())?;
    }

    model.warn_of_training();
    let order = if args.no_shuffle { RowOrder::Stored } else { RowOrder::Shuffled };
    let rows = model.batch_size().unwrap_or(Training::DEFAULT_BATCH_SIZE);
    let mut training = Training::new(std::mem::take(&mut model.graph), given.dataset()?);
    training = training.optimizer(optimizer).options(options).order(order).seed(args.seed);
    training = grouped.apply(ranks.collectives.iter().cloned().fold(training, Training::collectives));
    if let Some(path) = &args.checkpoint {
        let period = args.checkpoint_every.map_or(Length::Epochs(1), |steps| Length::Steps(steps.get()));
        let checkpoints = Checkpoints::new(path).every(period);
        training = training.checkpoints(if args.resume { checkpoints.resume() } else { checkpoints });
    } else if let Some(path) = checkpoint_path(args) {
        training = training.checkpoints(Checkpoints::new(path).only_when_stopped());
    }
    if let Some(labels) = &given.labels {
        training = training.labels(labels.rows.read()?);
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
    let search = |limit| {
        let fit = crate::fit::of_training(training.clone(), rows, &given)?;
        Budget::search(if args.validate.is_some() { fit.with_validation() } else { fit }, limit, &given)
    };
    let budget = args.max_memory.map(search).transpose()?;
    if let Some(budget) = &budget {
        budget.refusal().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
        training = training.options(budget.plan.options.clone()).batch_size(budget.plan.rows);
    }
    let trainer = training.prepare().map_err(|error| {
        let misfits = matches!(error, TrainError::UnsuitableLoss { .. } | TrainError::Labels(_));
        let is_open = misfits && args.model.exported_batch.is_none();
        let graph = is_open.then(|| import(&model.file).ok()).flatten();
        let types: Vec<_> = given.inputs.iter().map(|(name, array)| (name.as_str(), array.rows.ty().clone())).collect();
        match graph.and_then(|graph| swallowed_batch(&graph, &types)) {
            Some(cause) => anyhow!("{error}\n  in `{}`, {cause}", args.model.path.display()),
            None => blame(error, &given),
        }
    })?;
    record_preprocessing(args, given, trainer.loss(), &mut model.file)?;
    Ok((model, grouped, budget, trainer))
}

/// Has the model that is saved say how its data was prepared, and what its classes are.
fn record_preprocessing(args: &TrainArgs, given: Given, loss: &Loss, file: &mut OnnxModel) -> Result<()> {
    let Given { mut preprocessing, has_text_labels, .. } = given;
    let is_regression = matches!(loss, Loss::Mse | Loss::L1);
    if is_regression && has_text_labels {
        return Err(wrong_call(format!("the labels are text, which the loss {loss} cannot take; use cross-entropy")));
    }
    if is_regression {
        preprocessing.classes.clear();
    }
    preprocessing.classifies = loss.takes_classes() || !preprocessing.classes.is_empty();
    if is_safetensors(&args.save) && preprocessing.matters() {
        tracing::warn!("weights alone keep neither class names nor scaling; give --save an .onnx, and --save-weights");
    }
    preprocessing.save_in(file);
    Ok(())
}

/// Checks that each file can be written, and would destroy neither a source nor another result.
fn check_destinations(
    args: &TrainArgs,
    model: &Model,
    given: &Given,
    groups: usize,
    data_file: Option<&Path>,
) -> Result<()> {
    let data = || given.paths.iter().map(AsRef::as_ref).chain(model.file.data_files());
    let (source, first_weights) = (Some(args.model.path.as_path()), args.model.weights.as_deref());
    // A model may replace the model, and weights the weights.
    let mut files = Vec::new();
    for group in 0..groups {
        let kept = if is_safetensors(&args.save) { source } else { first_weights };
        files.push(("--save", path_of(group, &args.save), [kept, None]));
        files.extend(args.save_weights.iter().map(|path| ("--save-weights", path_of(group, path), [source, None])));
        let data_file = data_file.map(|file| args.save.with_file_name("").join(path_of(group, file)));
        files.extend(data_file.map(|path| ("saveInitializersToFile", path, [source, first_weights])));
    }
    for (flag, path) in [("--log", &args.log), ("--html", &args.html), ("--checkpoint", &args.checkpoint)] {
        files.extend(path.clone().map(|path| (flag, path, [source, first_weights])));
    }
    files.iter().enumerate().try_for_each(|(at, (flag, path, kept))| {
        let earlier = files[..at].iter().map(|(_, path, _)| path.as_path());
        destinations::check(flag, path, data().chain(kept.iter().flatten().copied()).chain(earlier))
    })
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
        (error @ TrainError::Labels(_), Some(labels)) => {
            let classes = Some(&given.preprocessing.classes).filter(|_| given.has_text_labels);
            let classes =
                classes.map_or_else(String::new, |it| format!(", whose {} classes are {}", it.len(), listed(it)));
            Error::new(error).context(format!("in {}{classes}", labels.origin()))
        }
        (error, _) => error.into(),
    }
}
