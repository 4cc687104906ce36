//! Gradient accumulation: each micro-batch adds its gradients to state, from which another graph updates the weights.

use poptorch_ir::{Builder, Graph, GraphError, Role, State, TensorId};
use poptorch_optim::Optimizer;
use poptorch_primitive::Term;
use poptorch_tensor::{DType, TensorType};

use crate::PassError;
use crate::autodiff::terms;

/// The number of micro-batches that a running mean holds.
const COUNT: &str = "AccumCount___";

/// How the gradients of the micro-batches between two updates are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulation {
    /// They are added.
    Sum,
    /// They are added, and the update divides by this number of micro-batches.
    Mean(usize),
    /// The accumulator holds their mean so far, and so never outgrows one gradient.
    RunningMean,
}

impl Accumulation {
    /// The `f64` state that tells a running mean how many times the next gradient's weight it already holds.
    pub const COUNT: &str = COUNT;

    /// Whether `state` is an accumulator. Every update leaves those at zero, and zeroing them discards what they hold.
    pub fn owns(state: &State) -> bool {
        state.accumulated_weight().is_some() || (state.role == Role::Optimizer && state.name == COUNT)
    }

    /// Adds each of `gradients` to its weight's accumulator, by a map that can become an epilogue. Returns the graph of
    /// the update, which reads and zeroes the accumulators.
    pub(crate) fn split(
        self,
        micro_batch: &mut Builder,
        gradients: &[(TensorId, TensorId)],
        optimizer: &Optimizer,
    ) -> Result<Graph, PassError> {
        let mut update = Builder::new();
        let share = (self == Self::RunningMean).then(|| count(micro_batch, &mut update)).transpose()?;
        let mut totals = Vec::with_capacity(gradients.len());
        for &(weight, gradient) in gradients {
            let weight = micro_batch.graph().state(weight).expect("only weights are trained").clone();
            let dtype = optimizer.accumulator_type(weight.ty.dtype);
            let working = if [dtype, weight.ty.dtype].contains(&DType::F64) { DType::F64 } else { DType::F32 };
            let ty = TensorType::new(dtype, &weight.ty.shape);
            let [so_far, part, weighting] = [0, 1, 2].map(|arg| Term::arg(arg).cast(working));
            micro_batch.set_label(Some(&weight.name));
            update.set_label(Some(&weight.name));

            let mut sums = Vec::new();
            for (number, gradient) in parts_by_ipu(micro_batch.graph(), gradient).into_iter().enumerate() {
                let accumulator = State::accumulator(&weight.name, number, ty.clone());
                let state = micro_batch.state(accumulator.clone())?;
                let (operands, next) = match share {
                    Some(share) => {
                        // Rounded once, so that the map over the weight stays on the vector path.
                        let share = micro_batch.map(&[share], &[Term::arg(0).cast(working)])?[0];
                        (vec![state, gradient, share], (1.0 - weighting.clone()) * &so_far + weighting.clone() * &part)
                    }
                    None => (vec![state, gradient], &so_far + &part),
                };
                let next = micro_batch.map(&operands, &[next.cast(dtype)])?[0];
                micro_batch.update(state, next)?;
                sums.push(emptied(&mut update, accumulator)?);
            }
            let mut total = sums[0];
            for &other in &sums[1..] {
                total = update.map(&[total, other], &[(&so_far + &part).cast(dtype)])?[0];
            }
            if let Self::Mean(micro_batches) = self {
                let own = if weight.ty.dtype == DType::F64 { DType::F64 } else { DType::F32 };
                total = update.map(&[total], &[(so_far / micro_batches as f64).cast(own)])?[0];
            }
            totals.push((update.state(weight)?, total));
        }
        micro_batch.set_label(None);
        optimizer.update(&mut update, &totals)?;
        Ok(update.finish())
    }
}

/// The terms of `gradient` that different IPUs make, the earliest stage's first. Each is accumulated where it is made,
/// or that of a shared weight would wait in a pipeline's stash for all the stages in between.
fn parts_by_ipu(graph: &Graph, mut gradient: TensorId) -> Vec<TensorId> {
    let ipu = |tensor: TensorId| graph.node(graph.producer(tensor)).placement().map(|it| it.ipu);
    let mut parts = Vec::new();
    while let Some([later, own]) = terms(graph, gradient).filter(|&[later, own]| ipu(later) != ipu(own)) {
        parts.push(own);
        gradient = later;
    }
    parts.push(gradient);
    parts
}

/// Counts the micro-batches, and returns the present one's share in their mean.
fn count(micro_batch: &mut Builder, update: &mut Builder) -> Result<TensorId, GraphError> {
    let count = State::zeros(COUNT, Role::Optimizer, TensorType::new(DType::F64, []));
    emptied(update, count.clone())?;
    let (count, next) = (micro_batch.state(count)?, Term::arg(0) + 1.0);
    let values = micro_batch.map(&[count], &[next.clone(), 1.0 / next])?;
    micro_batch.update(count, values[0])?;
    Ok(values[1])
}

/// Declares `state`, which is zero after the step.
fn emptied(builder: &mut Builder, state: State) -> Result<TensorId, GraphError> {
    let (zero, state) = (Term::constant(state.ty.dtype, 0.0), builder.state(state)?);
    let zeros = builder.map(&[state], &[zero])?[0];
    builder.update(state, zeros)?;
    Ok(state)
}
