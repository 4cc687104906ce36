//! The step that `bench` and `profile` look at, with made-up data for whatever is not given.

use anyhow::{Result, ensure};
use poptorch_compiler::{Compiler, Graph, Optimizer, Options, Session};
use poptorch_data::{Dataset, Rows};
use poptorch_onnx::OnnxModel;
use poptorch_options::SyntheticData;
use poptorch_tensor::{Shape, Tensor, TensorType};
use poptorch_train::{Loss, Training, open_batch};

use crate::args::{ModelArgs, TrainingArgs, wrong_call};
use crate::data::{Given, Labelling};
use crate::made_up::{Maker, type_of};
use crate::model::Model;
use crate::purpose::batches_per_step;
use crate::train::feed_labels;

/// Enough given labels to tell which loss suits them.
const SAMPLE_ROWS: usize = 64;
/// Each row has a number, which may take more memory than its data.
const MOST_ROWS: usize = 1 << 26;

/// A model, the data that was given for it, and the session's options.
pub(crate) struct Workload {
    model: Model,
    given: Given,
    options: Options,
}

/// The inputs of a step of inference. The made-up ones take no memory until they are asked for.
pub(crate) struct InferenceInputs {
    /// The name and type of each input of one batch, and its value if that was given.
    batch: Vec<(String, TensorType, Option<Tensor>)>,
    batches: usize,
}

/// How much data training gets.
#[derive(Clone, Copy)]
pub(crate) enum Amount {
    /// A few rows, which show the types.
    Sample,
    /// At least one whole step, and at most this many.
    Steps(usize),
}

pub(crate) struct TrainingWork {
    pub(crate) training: Training,
    pub(crate) batch_size: usize,
    /// The rows that go into one weight update.
    pub(crate) step_rows: usize,
    pub(crate) given: Given,
}

/// The optimizer, if the flags ask for training.
pub(crate) fn optimizer(args: &TrainingArgs) -> Result<Option<Optimizer>> {
    let optimizer = args.optimizer.name.map(|_| args.optimizer.optimizer()).transpose()?;
    if let (None, Some(flag)) = (&optimizer, args.any_given()) {
        return Err(wrong_call(format!("{flag} applies only to training; add --optimizer, or leave it out")));
    }
    Ok(optimizer)
}

impl Workload {
    pub(crate) fn open(args: &ModelArgs, training: &TrainingArgs, options: Options) -> Result<Self> {
        let trains = Some(training).filter(|training| training.optimizer.name.is_some());
        let mut model =
            Model::open(args, if trains.is_some() { OnnxModel::graph_for_training } else { OnnxModel::graph })?;
        let options = crate::micro_batches::cut(&mut model, options, trains)?;
        let given = Given::read(&model, args, Labelling::IfNamed(training))?;
        if options.synthetic_data() != SyntheticData::Off && !given.paths.is_empty() {
            tracing::warn!(
                "with option `syntheticDataMode`, the files give only shapes; leave it out to time their data"
            );
        }
        Ok(Self { model, given, options })
    }

    /// The files that hold the data, and the weights that the model keeps outside itself.
    pub(crate) fn data_files(&self) -> Vec<&std::path::Path> {
        self.given.paths.iter().map(AsRef::as_ref).chain(self.model.file.data_files()).collect()
    }

    pub(crate) fn inference_inputs(&self) -> Result<InferenceInputs> {
        let Self { model, given, options } = self;
        let wanted = self.rows_to_take();
        wanted.map_or(Ok(()), |wanted| ensure_rows(given, given.dataset()?.rows(), wanted))?;
        let mut batch = Vec::new();
        for (name, array) in &given.inputs {
            let data = wanted.map_or_else(|| Ok(array.rows.read()?), |wanted| first_rows(&array.rows, wanted))?;
            batch.push((name.clone(), data.ty().clone(), Some(data)));
        }
        for input in given.missing(&model.inputs) {
            batch.push((input.name.clone(), type_of(input, self.inference_rows(), model, given)?, None));
        }
        Ok(InferenceInputs { batch, batches: batches_per_step(options) })
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn inference_session(self, inputs: &InferenceInputs) -> Result<Session> {
        let options = self.options.clone();
        Ok(Compiler::new(self.inference_graph(inputs)?.0).options(options).build()?)
    }

    /// The model as it takes `inputs`, and the data that was given.
    pub(crate) fn inference_graph(self, inputs: &InferenceInputs) -> Result<(Graph, Given)> {
        let (rows, mut graph) = (self.inference_rows(), self.model.graph);
        if poptorch_train::fixed_batch_size(&graph).zip(rows).is_some_and(|(fixed, rows)| fixed != rows) {
            graph = open_batch(&graph, &inputs.batch_types())?;
        }
        Ok((graph, self.given))
    }

    /// The rows of a batch, if the given data has another number.
    fn rows_to_take(&self) -> Option<usize> {
        self.model.batch_size().filter(|_| !self.model.takes_at_once(&self.given))
    }

    fn inference_rows(&self) -> Option<usize> {
        self.rows_to_take().or(self.model.asked_batch_size)
    }

    pub(crate) fn training(
        self,
        args: &TrainingArgs,
        optimizer: Optimizer,
        seed: u64,
        amount: Amount,
    ) -> Result<TrainingWork> {
        let Self { mut model, mut given, options } = self;
        model.freeze(&args.freeze)?;
        model.warn_of_training();
        let loss = args.loss.as_ref();
        let is_own_loss = matches!(loss, Some(Loss::Output(_)));
        if is_own_loss {
            feed_labels(&mut given, &model.inputs)?;
        }
        let given_rows = match &given.labels {
            _ if !given.inputs.is_empty() => Some(given.dataset()?.rows()),
            labels => labels.as_ref().and_then(|labels| labels.rows.shape().first().copied()).filter(|&rows| rows > 0),
        };
        let micro_batches =
            options.gradient_accumulation().saturating_mul(options.replication_factor() / options.input_group_size());
        let share = given_rows.map(|rows| (rows / micro_batches).max(1));
        let batch_size = model.batch_size().or(share).unwrap_or(Training::DEFAULT_BATCH_SIZE);
        let step_rows = batch_size.saturating_mul(micro_batches);
        let (available, rows) = match amount {
            Amount::Sample => (given_rows.unwrap_or(1), given_rows.map_or(1, |rows| rows.min(SAMPLE_ROWS))),
            Amount::Steps(steps) => {
                let available = given_rows.unwrap_or(step_rows.saturating_mul(steps));
                ensure_rows(&given, available, step_rows)?;
                (available, (available / step_rows).min(steps) * step_rows)
            }
        };

        check_count(rows)?;
        let (mut maker, mut inputs) = (Maker::new(seed), Vec::new());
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
                let count = labels.rows.shape().first().copied().unwrap_or(0);
                ensure!(
                    count > 0 && count % available == 0,
                    "{} has {count} rows but the inputs have {available}; give a label for each row",
                    labels.origin()
                );
                Some(first_rows(&labels.rows, count / available * rows)?)
            }
            None => {
                let size = poptorch_train::fixed_batch_size(&model.graph).unwrap_or(batch_size);
                let sample = match model.graph.specialise(&inputs.batch_types(size)) {
                    Err(error) if error.needs_data() => {
                        let batch = inputs.iter().map(|(name, tensor)| Ok((name, first_rows(tensor, size)?)));
                        model.graph.specialise_to(&batch.collect::<Result<Vec<_>>>()?)
                    }
                    sample => sample,
                };
                Some(maker.labels(&sample?, loss, size, rows)?)
            }
        };

        let mut training =
            Training::new(model.graph, inputs).optimizer(optimizer).options(options).batch_size(batch_size);
        if let Some(labels) = labels {
            training = training.labels(labels);
        }
        if let Some(loss) = loss {
            training = training.loss(loss.clone());
        }
        Ok(TrainingWork { training, batch_size, step_rows, given })
    }
}

impl InferenceInputs {
    pub(crate) fn batch_size(&self) -> usize {
        self.batch.iter().find_map(|(_, ty, _)| ty.shape.first().copied()).unwrap_or(1)
    }

    pub(crate) fn batch_types(&self) -> Vec<(&str, TensorType)> {
        self.batch.iter().map(|(name, ty, _)| (name.as_str(), ty.clone())).collect()
    }

    /// The types of a whole step.
    pub(crate) fn types(&self) -> Vec<(&str, TensorType)> {
        self.batch.iter().map(|(name, ty, _)| (name.as_str(), joined(ty, self.batches))).collect()
    }

    /// The data of a whole step.
    pub(crate) fn data(&self, seed: u64) -> Result<Vec<(&str, Tensor)>> {
        let mut maker = Maker::new(seed);
        let step = self.batch.iter().map(|(name, ty, given)| {
            let batch = given.clone().map_or_else(|| maker.input(ty.clone()), Ok)?;
            Ok((name.as_str(), repeated(&batch, self.batches)?))
        });
        step.collect()
    }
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

fn check_count(rows: usize) -> Result<()> {
    ensure!(rows <= MOST_ROWS, "it needs {rows} rows of data, and the limit is {MOST_ROWS}; use a smaller batch");
    Ok(())
}

fn first_rows(array: &Rows, rows: usize) -> Result<Tensor> {
    check_count(rows)?;
    Ok(array.select(&(0..rows).collect::<Vec<_>>())?)
}

/// The type of `count` batches, joined along the first axis. Several scalars make a vector.
fn joined(batch: &TensorType, count: usize) -> TensorType {
    let shape = match batch.shape.first() {
        _ if count == 1 => batch.shape.clone(),
        Some(rows) => batch.shape.with(0, rows.saturating_mul(count)),
        None => Shape::from([count]),
    };
    TensorType::new(batch.dtype, shape)
}

fn repeated(batch: &Tensor, count: usize) -> Result<Tensor> {
    if count == 1 {
        return Ok(batch.clone());
    }
    let (mut all, bytes) = (Tensor::zeros(joined(batch.ty(), count))?, batch.bytes());
    all.bytes_mut().chunks_exact_mut(bytes.len().max(1)).for_each(|copy| copy.copy_from_slice(bytes));
    Ok(all)
}
