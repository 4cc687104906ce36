//! From the flags of `train` to a trainer.

use std::path::Path;

use anyhow::{Result, anyhow};
use poptorch_ir::Input;
use poptorch_onnx::OnnxModel;
use poptorch_train::{Checkpoints, Length, Loss, RowOrder, TrainError, Trainer, Training};

use super::{blame, checkpoint_path};
use crate::args::{TrainArgs, wrong_call};
use crate::budget::Budget;
use crate::data::{Given, Labelling};
use crate::destinations;
use crate::model::Model;
use crate::obstacles::swallowed_batch;
use crate::purpose::Purpose;
use crate::ranks::Ranks;
use crate::replica_groups::{Grouped, path_of};
use crate::weights::is_safetensors;

/// Does everything that can fail before the first step.
pub(super) fn prepare(
    args: &TrainArgs,
    length: Length,
    ranks: &Ranks,
) -> Result<(Model, Grouped, Option<Budget>, Trainer)> {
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
