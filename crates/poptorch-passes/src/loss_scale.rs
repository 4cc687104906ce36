//! What loss scaling adds to the backward pass.

use poptorch_ir::{Builder, Graph, GraphError, NodeId, TensorId};
use poptorch_optim::{LossScale, Optimizer, TrackedGradients};
use poptorch_tensor::Tensor;

use crate::PassError;
use crate::query::{made_by, storage, ty};

/// Gives the backward pass its first gradient, and is shown all the others.
pub(crate) struct Scaling<'a> {
    /// The graph that is differentiated.
    forward: &'a Graph,
    loss: TensorId,
    scale: Option<LossScale<'a>>,
    tracked: Vec<TensorId>,
}

impl<'a> Scaling<'a> {
    /// Also returns the gradient of the `loss`, which is 1 unless `optimizer` scales it.
    pub(crate) fn begin(
        builder: &mut Builder,
        forward: &'a Graph,
        loss: TensorId,
        optimizer: Option<&'a Optimizer>,
    ) -> Result<(Self, TensorId), PassError> {
        let ty = ty(forward, loss);
        let scale = optimizer.map(|optimizer| optimizer.scale_loss(builder, ty)).transpose()?.flatten();
        let seed = match &scale {
            Some(scale) => scale.seed(),
            None => builder.constant(Tensor::scalar(ty.dtype, 1.0).reshape(&ty.shape).map_err(GraphError::from)?),
        };
        Ok((Self { forward, loss, scale, tracked: Vec::new() }, seed))
    }

    /// What to use for `gradient`, which the forward graph's `node` gives one of its operands.
    pub(crate) fn pass(
        &mut self,
        builder: &mut Builder,
        node: NodeId,
        mut gradient: TensorId,
    ) -> Result<TensorId, GraphError> {
        let Some(scale) = &self.scale else { return Ok(gradient) };
        if node == self.forward.producer(self.loss) {
            gradient = scale.complete(builder, gradient)?;
        }
        let name = self.forward.node(node).kind().name();
        let is_tracked = match scale.tracked() {
            Some(TrackedGradients::Products) => matches!(name, "matmul" | "gemm") || name.contains("conv"),
            Some(TrackedGradients::Named) => false,
            tracked => tracked.is_some(),
        };
        let (graph, stored) = (builder.graph(), storage(builder.graph(), gradient));
        if is_tracked && made_by(graph, stored).is_some() && stored != storage(graph, scale.seed()) {
            self.tracked.push(stored);
        }
        Ok(gradient)
    }

    /// Tracks the tensors that the optimizer names, given the finished `gradients` of the forward graph's in `graph`.
    pub(crate) fn track_named(&mut self, graph: &Graph, gradients: &[Option<TensorId>]) -> Result<(), PassError> {
        for name in self.scale.iter().flat_map(LossScale::tracked_names) {
            let gradient = self.forward.tensor(name).ok().and_then(|tensor| gradients[tensor.index()]);
            self.tracked.push(storage(graph, gradient.ok_or_else(|| PassError::Untracked { name: name.clone() })?));
        }
        Ok(())
    }

    /// `gradient`, which is that of the forward graph's `tensor`, as it would be with no scale.
    pub(crate) fn remove(
        &self,
        builder: &mut Builder,
        tensor: TensorId,
        gradient: TensorId,
    ) -> Result<TensorId, GraphError> {
        let Some(scale) = &self.scale else { return Ok(gradient) };
        if tensor == self.loss {
            // Its gradient is the seed, which may hold only part of the scale.
            let one = poptorch_primitive::Term::constant(ty(self.forward, tensor).dtype, 1.0);
            return Ok(builder.map(&[gradient], &[one])?[0]);
        }
        scale.remove(builder, gradient)
    }

    pub(crate) fn end(mut self, builder: &mut Builder) -> Result<(), GraphError> {
        self.tracked.sort_unstable();
        self.tracked.dedup();
        self.scale.map_or(Ok(()), |scale| scale.track(builder, &self.tracked))
    }
}
