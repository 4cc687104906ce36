use std::sync::Arc;

use poptorch_compiler::{AdamW, Collectives, Compiler, Identity, Mode, Optimizer, Options, ReplicaGroups, Session};
use poptorch_data::{DataError, Dataset};
use poptorch_ir::{Graph, Node};
use poptorch_tensor::{DType, Tensor, TensorType};

use crate::accumulation::{Deal, for_groups, stand_in_step, with_group_defaults};
use crate::finite::first_non_finite;
use crate::objective::Objective;
use crate::{Checkpoints, Loss, Schedule, TrainError, Trainer, fixed_batch_size, open_batch};

/// A model, its data, and how to train it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Training {
    graph: Graph,
    inputs: Dataset,
    labels: Option<Tensor>,
    loss: Option<Loss>,
    setup: Setup,
    schedule: Option<Schedule>,
    batch_size: Option<usize>,
    order: RowOrder,
    seed: u64,
    held_back: Option<f64>,
    checkpoints: Option<Checkpoints>,
}

/// What the session is made of, besides the model.
#[derive(Clone, Debug)]
struct Setup {
    optimizer: Optimizer,
    options: Options,
    collectives: Option<Arc<dyn Collectives>>,
    grouped: Vec<(String, ReplicaGroups)>,
}

/// The order in which an epoch visits the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowOrder {
    /// Another in each epoch, chosen by the seed.
    Shuffled,
    /// As they are stored.
    Stored,
}

impl Training {
    /// The batch size of a model that leaves it open.
    pub const DEFAULT_BATCH_SIZE: usize = 32;

    /// Training of `graph` on `inputs`, which holds a tensor for each of its inputs. A loss that it has is replaced.
    pub fn new(graph: Graph, inputs: Dataset) -> Self {
        Self {
            graph,
            inputs,
            labels: None,
            loss: None,
            setup: Setup {
                optimizer: AdamW::new(0.001).into(),
                options: Options::default(),
                collectives: None,
                grouped: Vec::new(),
            },
            schedule: None,
            batch_size: None,
            order: RowOrder::Shuffled,
            seed: 0,
            held_back: None,
            checkpoints: None,
        }
    }

    /// The targets for the model's first output of floats. They may be of any type, and may have or lack axes of
    /// size 1. A class number of -100 leaves its position out of the loss, as in PyTorch.
    ///
    /// Classes are on the output's axis 1, or on its last if the labels have the shape of the other axes.
    pub fn labels(self, labels: Tensor) -> Self {
        Self { labels: Some(labels), ..self }
    }

    /// By default cross-entropy for labels that are class numbers, and otherwise mse.
    pub fn loss(self, loss: Loss) -> Self {
        Self { loss: Some(loss), ..self }
    }

    /// By default AdamW with PyTorch's settings.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { setup: Setup { optimizer: optimizer.into(), ..self.setup }, ..self }
    }

    /// Scales all of the optimizer's learning rates, which must be variable, step by step.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// The session's options. With [`Options::gradient_accumulation`], replicas or several ranks, so many
    /// batches make one weight update, in which each counts by its rows; an epoch's last takes the batches that are left.
    ///
    /// Unless `broadcast_buffers` is set, each replica keeps its own buffers, and the first one's are the model's.
    pub fn options(self, options: Options) -> Self {
        Self { setup: Setup { options, ..self.setup }, ..self }
    }

    /// Trains as one of the ranks that `collectives` connect. Each is given the same model, settings and whole data, and
    /// takes its own share of every update's rows. [`prepare`](Self::prepare) refuses ranks that differ.
    pub fn collectives(mut self, collectives: Arc<dyn Collectives>) -> Self {
        self.setup.collectives = Some(collectives);
        self
    }

    /// As [`Compiler::replica_groups`]. Held-back rows are scored with the first group's copy.
    pub fn replica_groups(mut self, weight: impl Into<String>, groups: ReplicaGroups) -> Self {
        self.setup.grouped.push((weight.into(), groups));
        self
    }

    /// Saves checkpoints, and perhaps resumes from one. Changes made through [`Trainer::session_mut`] to anything but
    /// weights, optimizer state and random state are not saved.
    pub fn checkpoints(self, checkpoints: Checkpoints) -> Self {
        Self { checkpoints: Some(checkpoints), ..self }
    }

    /// The rows in each step; an epoch's last takes those that are left. By default the model's own if that is fixed,
    /// and otherwise 32. For a fixed batch size, [`open_batch`] says which others can be used.
    pub fn batch_size(self, rows: usize) -> Self {
        Self { batch_size: Some(rows), ..self }
    }

    /// By default [`RowOrder::Shuffled`].
    pub fn order(self, order: RowOrder) -> Self {
        Self { order, ..self }
    }

    /// Chooses the order of the rows and which are held back, and is the session's random seed unless the options set
    /// one. By default 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Keeps a random `fraction` of the rows out of training, and scores them after each epoch.
    pub fn hold_back(self, fraction: f64) -> Self {
        Self { held_back: Some(fraction), ..self }
    }

    /// Checks every label, and compiles the model for each size of batch that it will meet.
    pub fn prepare(self) -> Result<Trainer, TrainError> {
        let (mut graph, inputs) = (self.graph, self.inputs);
        graph.clear_loss();
        let fixed = fixed_batch_size(&graph);
        let batch_size =
            self.batch_size.or(self.setup.options.micro_batch_size()).or(fixed).unwrap_or(Self::DEFAULT_BATCH_SIZE);
        let split = |data: Dataset| match self.held_back {
            Some(fraction) => data.split(fraction, self.seed).map(|(kept, held_back)| (kept, Some(held_back))),
            None => Ok((data, None)),
        };
        // The batches' sizes are needed before the labels can be checked, so a stand-in for the data is split first.
        let stand_in = Tensor::zeros(TensorType::new(DType::U8, [inputs.rows()]))?;
        let (kept, held_back) = split(Dataset::new([("rows", stand_in)])?)?;
        let mut sizes = Vec::new();
        for part in held_back.iter().chain([&kept]) {
            sizes.extend(batch_sizes(part, batch_size)?);
        }
        if let Some(&rows) = sizes.iter().rfind(|&&rows| fixed.is_some_and(|fixed| fixed != rows)) {
            graph = open_batch(&graph, &inputs.batch_types(rows))?;
        }

        let culprit = first_non_finite(&inputs);
        let Objective { graph, data, loss, classes } =
            Objective::new(graph, inputs, self.labels, self.loss, batch_size.min(kept.rows()))?;
        let (data, held_back) = split(data)?;
        check_lone_row(&graph, &data, batch_size)?;
        let schedule = self.schedule.map(|schedule| (schedule, self.setup.optimizer.clone()));
        let deal = self.setup.deal(batch_size);
        let mut session = self.setup.compiler(graph, self.seed, data.rows(), deal)?.build()?;
        for (mode, part) in held_back.iter().map(|part| (Mode::Evaluation, part)).chain([(Mode::Training, &data)]) {
            for rows in batch_sizes(part, batch_size)? {
                let micro_batches = if mode == Mode::Training { deal.own_batches() } else { deal.input_groups };
                let step = stand_in_step(part, rows.saturating_mul(micro_batches))?;
                session.prepare(mode, &step.iter().map(|(name, zeros)| (*name, zeros)).collect())?;
            }
        }
        let (order, seed) = (self.order, self.seed);
        let mut trainer = Trainer {
            session,
            data,
            held_back,
            loss,
            classes,
            deal,
            order,
            seed,
            culprit,
            schedule,
            steps: 0,
            checkpoints: self.checkpoints,
            identity: Identity::default(),
            first_weights: String::new(),
            has_saved: false.into(),
            resumed: None,
            latest: None,
        };
        if let Some((schedule, optimizer)) = &trainer.schedule {
            schedule.check(trainer.steps_per_epoch())?;
            // A constant rate is refused now, and not when the decay begins.
            let slower = optimizer.clone().with_learning_rates_scaled(0.5);
            optimizer.replaced_by(slower).map_err(poptorch_compiler::Error::from)?;
        }
        trainer.identity = trainer.join_ranks()?;
        trainer.open_checkpoints()?;
        Ok(trainer)
    }

    /// The session that would train on full batches, and the data with the labels as that session takes them.
    ///
    /// Nothing is compiled, and the data may have fewer rows than a batch. This suits questions about a step, such as
    /// whether it fits on an IPU. What belongs to the loop plays no part: the schedule, the order and held-back rows.
    pub fn into_session(self) -> Result<(Session, Dataset), TrainError> {
        let (compiler, data) = self.into_compiler()?;
        Ok((compiler.build()?, data))
    }

    /// Its options, with those that the loop would add if each batch were cut into several.
    pub fn options_for_micro_batches(&self) -> Options {
        let options = self.setup.options.clone();
        with_group_defaults(options.clone(), options.replication_factor() > options.input_group_size())
    }

    /// As [`into_session`](Self::into_session), before the session is built.
    pub fn into_compiler(self) -> Result<(Compiler, Dataset), TrainError> {
        let (mut graph, inputs) = (self.graph, self.inputs);
        graph.clear_loss();
        let fixed = fixed_batch_size(&graph);
        let batch_size =
            self.batch_size.or(self.setup.options.micro_batch_size()).or(fixed).unwrap_or(Self::DEFAULT_BATCH_SIZE);
        batch_sizes(&inputs, batch_size).map(drop)?;
        if fixed.is_some_and(|fixed| fixed != batch_size) {
            graph = open_batch(&graph, &inputs.batch_types(batch_size))?;
        }
        let Objective { graph, data, .. } = Objective::new(graph, inputs, self.labels, self.loss, batch_size)?;
        if batch_size == 1 {
            check_lone_row(&graph, &data, batch_size)?;
        }
        let deal = self.setup.deal(batch_size);
        Ok((self.setup.compiler(graph, self.seed, deal.rows(), deal)?, data))
    }
}

impl Setup {
    fn deal(&self, batch_size: usize) -> Deal {
        let place = self.collectives.iter().map(|all| (all.rank(), all.ranks()));
        Deal::new(
            &place.fold(self.options.clone(), |options, (rank, ranks)| options.with_process(rank, ranks)),
            batch_size,
        )
    }

    /// What builds the session for so many `rows` of data.
    fn compiler(self, graph: Graph, seed: u64, rows: usize, deal: Deal) -> Result<Compiler, TrainError> {
        let has_seed = self.options.is_set("random_seed") == Ok(true);
        let options =
            for_groups(if has_seed { self.options } else { self.options.with_random_seed(seed) }, rows, deal)?;
        let compiler = Compiler::new(graph).optimizer(self.optimizer).options(options);
        let compiler = self.collectives.into_iter().fold(compiler, Compiler::collectives);
        Ok(self.grouped.into_iter().fold(compiler, |compiler, (name, groups)| compiler.replica_groups(name, groups)))
    }
}

/// The one or two sizes of the batches that `data` is cut into.
fn batch_sizes(data: &Dataset, batch_size: usize) -> Result<impl Iterator<Item = usize> + use<>, DataError> {
    let rest = data.rows().checked_rem(batch_size).ok_or(DataError::ZeroBatchSize)?;
    Ok([batch_size.min(data.rows())].into_iter().chain((rest > 0 && rest < data.rows()).then_some(rest)))
}

/// A batch norm turns a lone value into its bias, whatever the value is. That matters little once in an epoch.
fn check_lone_row(graph: &Graph, data: &Dataset, batch_size: usize) -> Result<(), TrainError> {
    if (data.rows() - 1) % batch_size + 1 > 1 {
        return Ok(());
    }
    let graph = crate::objective::specialise(graph, data, 1)?;
    let is_lone = |node: &&Node| {
        matches!(node.kind().name(), "batch_norm" | "batch_norm_training")
            && graph.ty(node.inputs()[0]).is_some_and(|ty| ty.shape.get(1) == Some(&ty.shape.elements()))
    };
    let Some(node) = graph.nodes().map(|(_, node)| node).find(is_lone) else { return Ok(()) };
    let layer = node.label().unwrap_or_default();
    if batch_size.min(data.rows()) == 1 {
        return Err(TrainError::LoneRow { layer: layer.into() });
    }
    tracing::warn!(
        "each epoch's last batch has one row, which skews the statistics of batch norm `{layer}`; \
         choose another batch size"
    );
    Ok(())
}
