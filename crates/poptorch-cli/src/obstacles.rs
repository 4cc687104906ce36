//! What keeps a model from running, from training, or from taking another batch size.

use anyhow::Result;
use poptorch_ir::{Graph, GraphError, Input};
use poptorch_onnx::{ModelProblem, OnnxError, Unsupported};
use poptorch_tensor::{Shape, TensorType};
use poptorch_train::{Reach, TrainError, fixed_batch_size, open_batch};

use crate::data::Given;
use crate::made_up::type_of;
use crate::model::Model;

/// Tried in turn for the open dimensions that nothing fixes, other than the batch.
const LIKELY_SIZES: [usize; 4] = [32, 224, 8, 1024];

/// Tried in turn for an open batch that turns out to have one size built in.
const LIKELY_BATCHES: [usize; 12] = [1, 2, 3, 4, 5, 6, 8, 10, 16, 32, 64, 128];

type Types<'a> = Vec<(&'a str, TensorType)>;

#[derive(Default)]
pub(crate) struct Obstacles {
    pub(crate) running: Vec<String>,
    pub(crate) training: Vec<String>,
    pub(crate) batching: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// Whether the shapes and gradients were looked at.
    pub(crate) is_complete: bool,
}

impl Obstacles {
    pub(crate) fn add_unsupported(&mut self, features: &[Unsupported]) {
        self.running.extend(features.iter().map(|feature| format!("not supported: {feature}")));
    }

    pub(crate) fn add_error(&mut self, error: &OnnxError) {
        match error {
            OnnxError::Load { problem, .. } => match &**problem {
                ModelProblem::Unsupported(features) => self.add_unsupported(features),
                problem => self.running.push(problem.to_string()),
            },
            error => self.running.push(error.to_string()),
        }
    }

    /// Specialises the model, and follows its rows and its gradients.
    pub(crate) fn examine(&mut self, model: &Model, given: &Given) -> Result<()> {
        let Some(types) = self.try_shapes(model, given)? else { return Ok(()) };
        let mut graph = model.graph.clone();
        graph.set_for_training();
        let sample = match graph.specialise(&types) {
            Err(error) if error.needs_data() && given.missing(&model.inputs).is_empty() => {
                graph.specialise_to(&given.tensors()?)
            }
            Err(error) if error.needs_data() => {
                let warning = "some shapes depend on the data, so they and the gradients were not checked; add --input";
                self.warnings.push(warning.into());
                return Ok(());
            }
            sample => sample,
        };
        self.is_complete = true;
        match sample {
            Ok(sample) => self.follow_gradients(&sample),
            Err(error) => self.training.push(error.to_string()),
        }
        Ok(())
    }

    /// Types of the inputs for which the model runs, if any are found.
    fn try_shapes<'a>(&mut self, model: &'a Model, given: &Given) -> Result<Option<Types<'a>>> {
        let (graph, fixed) = (&model.graph, fixed_batch_size(&model.graph));
        let is_sized = |input| given_type(input, given).is_some() || type_of(input, None, model, given).is_ok();
        let is_guess = !model.inputs.iter().all(is_sized);
        let types = |rows: usize, size: usize| -> Types<'a> {
            let each = model.inputs.iter().map(|input| {
                let guess = || {
                    TensorType::new(
                        input.dtype,
                        input.dims.iter().map(|dim| dim.size().unwrap_or(size)).collect::<Shape>(),
                    )
                };
                let ty = given_type(input, given).or_else(|| type_of(input, None, model, given).ok());
                let mut ty = ty.unwrap_or_else(guess);
                // Inputs need not all have rows, so only those whose first axis is like the first input's are changed.
                if !input.dims.is_empty() && (fixed.is_some() || is_batched(graph, &input.name)) {
                    ty.shape[0] = declared_rows(graph, &input.name).unwrap_or(rows);
                }
                (input.name.as_str(), ty)
            });
            each.collect()
        };
        let failure = |types: &Types| graph.specialise(types).err().filter(|error| !error.needs_data());
        let sizes = &LIKELY_SIZES[..if is_guess { LIKELY_SIZES.len() } else { 1 }];
        let first = fixed.or(model.asked_batch_size).unwrap_or(2);
        let batches = [first].into_iter().chain(LIKELY_BATCHES.into_iter().filter(|_| fixed.is_none()));
        let mut tries = batches.flat_map(|rows| sizes.iter().map(move |&size| (rows, size)));
        let Some((rows, size)) = tries.find(|&(rows, size)| failure(&types(rows, size)).is_none()) else {
            let error = failure(&types(first, sizes[0])).as_ref().map(GraphError::to_string).unwrap_or_default();
            match is_guess {
                true => self
                    .warnings
                    .push(format!("no size that was tried suits its open dimensions ({error}); add --shape")),
                false => self.running.push(error),
            }
            return Ok(None);
        };
        let found = types(rows, size);
        // Inputs whose first axes differ have no batch.
        if fixed.is_some() && model.inputs.iter().any(|input| !input.dims.is_empty() && !is_batched(graph, &input.name))
        {
            return Ok(Some(found));
        }
        if fixed.is_some() {
            let resized = |ty: &TensorType| ty.shape.first().map_or(ty.shape.clone(), |_| ty.shape.with(0, rows + 1));
            let more: Types = found.iter().map(|(name, ty)| (*name, TensorType::new(ty.dtype, resized(ty)))).collect();
            match open_batch(graph, &more) {
                Err(TrainError::FixedBatch { reason, .. }) => self.batching.push(format!(
                    "it takes only batches of {rows}, because {reason}; export it with an open batch dimension"
                )),
                Err(error) => self.batching.push(format!("it takes only batches of {rows}: {error}")),
                Ok(_) => {}
            }
        } else if let Some(error) = failure(&types(rows + 1, size)) {
            self.batching.push(format!(
                "its batch is declared open, but it takes {rows} rows and not {}: {error}; or add --exported-batch {rows}",
                rows + 1
            ));
        } else {
            self.batching.extend(swallowed_batch(graph, &found));
        }
        Ok(Some(found))
    }

    fn follow_gradients(&mut self, sample: &Graph) {
        let reach = Reach::of(sample);
        self.training.extend(reach.obstacles.iter().map(GraphError::to_string));
        if reach.reached.is_empty() {
            self.training.push("no gradient leads from an output of floats to a trainable weight".into());
        } else if let Some(names) = reach.idle_names() {
            self.warnings.push(format!("no gradient reaches {names}, which will not be trained"));
        }
    }
}

/// Names the reshape that fits any number of rows by running them together, as one to `[1, -1]` does, if the first
/// output of floats is left with no axis for them.
pub(crate) fn swallowed_batch(graph: &Graph, types: &[(&str, TensorType)]) -> Option<String> {
    let rows = types.iter().find_map(|(_, ty)| ty.shape.first().copied())?;
    let doubled = types.iter().map(|(name, ty)| match ty.shape.first() {
        Some(size) if is_batched(graph, name) => (*name, TensorType::new(ty.dtype, ty.shape.with(0, 2 * size))),
        _ => (*name, ty.clone()),
    });
    let (few, many) = (graph.specialise(types).ok()?, graph.specialise(&doubled.collect::<Types>()).ok()?);
    let shapes = |x| Some((&few.ty(x)?.shape, &many.ty(many.tensor(few.name(x)?).ok()?)?.shape));
    let has_swallowed = |x| {
        shapes(x).is_some_and(|(a, b)| {
            a.first() == b.first() && a != b && !a.iter().zip(b.iter()).any(|(&a, &b)| (a, b) == (rows, 2 * rows))
        })
    };
    let (_, output) = few.outputs().find(|&(_, output)| few.ty(output).is_some_and(|ty| ty.dtype.is_float()))?;
    let is_needed = few.ancestors([output]);
    let (_, node) = few.nodes().rev().find(|(id, node)| {
        let had_rows = || shapes(node.inputs()[0]).is_some_and(|(a, b)| a.first() != b.first());
        is_needed[id.index()] && node.kind().name() == "reshape" && had_rows() && has_swallowed(node.outputs()[0])
    })?;
    let (label, size) = (node.label().unwrap_or_default(), *few.ty(node.outputs()[0])?.shape.first()?);
    shapes(output).filter(|(a, b)| a.first() == b.first()).map(|_| {
        format!(
            "the batch is declared open, but reshape `{label}` turns any number of rows into {size}; \
             if that is the batch size that it was exported for, add --exported-batch {size}"
        )
    })
}

fn given_type(input: &Input, given: &Given) -> Option<TensorType> {
    given.get(&input.name).map(|tensor| tensor.ty().clone())
}

fn declared_rows(graph: &Graph, name: &str) -> Option<usize> {
    graph.inputs().find(|(_, input)| input.name == name).and_then(|(_, input)| input.dims.first()?.size())
}

fn is_batched(graph: &Graph, name: &str) -> bool {
    let first = |wanted: Option<&str>| {
        let mut inputs = graph.inputs().filter(|(_, input)| wanted.is_none_or(|name| input.name == name));
        inputs.find_map(|(_, input)| input.dims.first())
    };
    first(Some(name)) == first(None)
}
