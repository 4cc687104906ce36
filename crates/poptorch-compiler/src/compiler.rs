use std::sync::Arc;

use poptorch_ir::VersionPolicy;
use poptorch_opx::ipu::{Opx, Settings};

use crate::anchor::Returns;
use crate::ranks::{self, Ranks};
use crate::weights::check_named_buffers;
use crate::{Anchor, Collectives, Error, Graph, Optimizer, Options, PassError, ReplicaGroups, Returned, Session};

/// Gathers what a [`Session`] is made of.
#[derive(Clone, Debug)]
#[must_use]
pub struct Compiler {
    graph: Graph,
    optimizer: Option<Optimizer>,
    options: Options,
    anchors: Vec<(String, Anchor)>,
    modes: Vec<(String, Returned)>,
    lowering: Settings,
    collectives: Option<Arc<dyn Collectives>>,
    grouped: Vec<(String, ReplicaGroups)>,
}

impl Compiler {
    /// Starts from a model, with the default options and no optimizer.
    pub fn new(graph: Graph) -> Self {
        let (options, lowering, collectives, grouped) = Default::default();
        Self { graph, optimizer: None, options, anchors: Vec::new(), modes: Vec::new(), lowering, collectives, grouped }
    }

    /// Lets the session train, by `optimizer`. The model must have a loss.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: Some(optimizer.into()), ..self }
    }

    /// Replaces the options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Returns one more tensor, as the output `name`.
    ///
    /// Only [`Session::train_into`] gives gradients and updated values. Inference also leaves out a tensor that depends
    /// on an input which only the loss needs.
    pub fn anchor(mut self, name: impl Into<String>, anchor: impl Into<Anchor>) -> Self {
        self.anchors.push((name.into(), anchor.into()));
        self
    }

    /// Sets which micro-batches' values of one output or anchor are `returned`, whatever the option `output_mode` says.
    pub fn output_mode(mut self, output: impl Into<String>, returned: Returned) -> Self {
        self.modes.push((output.into(), returned));
        self
    }

    /// Lowers a custom op for IPUs by `opx`, and not as one vertex on one tile. The CPU still runs its function.
    ///
    /// `op` is `domain.name:version`, or `domain.name` for every version.
    pub fn opx(self, op: impl Into<String>, opx: impl Opx + 'static) -> Self {
        Self { lowering: self.lowering.with_opx(op, opx), ..self }
    }

    /// Makes the session one of the ranks that `collectives` connect. They must all take the same training steps, each
    /// on its own rows, and then follow one session that has all their replicas. See [`Session::join_ranks`].
    pub fn collectives(self, collectives: Arc<dyn Collectives>) -> Self {
        Self { collectives: Some(collectives), ..self }
    }

    /// Gives each of the `groups` of replicas its own copy of `weight`, which only their gradients train. In the
    /// session's weights, the copies lie along a new first axis.
    pub fn replica_groups(mut self, weight: impl Into<String>, groups: ReplicaGroups) -> Self {
        let weight = weight.into();
        self.grouped.retain(|(known, _)| *known != weight);
        self.grouped.push((weight, groups));
        self
    }

    /// Checks the settings, opens the device and takes over the model's weights.
    ///
    /// Programs are compiled later, as the shapes of the inputs become known; see [`Session::prepare`].
    pub fn build(mut self) -> Result<Session, Error> {
        self.options = ranks::placed(self.options, self.collectives.as_deref())?;
        self.options.check()?;
        self.optimizer.as_ref().map_or(Ok(()), Optimizer::validate)?;
        if self.optimizer.is_some() && self.graph.loss().is_none() {
            return Err(Error::NoLoss);
        }
        if self.optimizer.is_none() && self.options.gradient_accumulation() > 1 {
            return Err(PassError::AccumulationInInference.into());
        }
        if self.optimizer.is_some() && self.options.constant_weights() {
            return Err(Error::ConstantWeightsInTraining);
        }
        let policy = if self.options.strict_op_versions() { VersionPolicy::Strict } else { VersionPolicy::FallBack };
        self.graph.check_registry(policy)?;
        crate::serialise::serialiser(&self.graph, &self.options).check(&self.graph)?;
        check_named_buffers(&self.graph, &self.options)?;
        let returns = Returns::new(&mut self.graph, self.anchors, self.modes)?;
        if let (None, Some((anchor, _))) = (&self.optimizer, returns.anchors.iter().find(|(_, kind)| kind.is_some())) {
            return Err(Error::AnchorWithoutOptimizer { anchor: anchor.clone() });
        }
        for (weight, groups) in &self.grouped {
            self.graph = groups.apply(&self.graph, weight, &self.options)?;
        }
        let (graph, options) = crate::ipu::execution::settle(self.graph, self.options)?;
        let session = Session::new(graph, &returns, self.optimizer, options, self.lowering)?;
        Ok(Session { ranks: Ranks::new(self.collectives), ..session })
    }
}
