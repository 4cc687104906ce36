//! Adding a loss to a model.

use poptorch_data::Dataset;
use poptorch_ir::{Builder, Dim, Graph, GraphError, ReducedAxes, TensorId};
use poptorch_tensor::{Tensor, TensorType};

use crate::ending::{Activation, Ending};
use crate::labels::Prediction;
use crate::{Loss, Reach, TrainError, ends_in_linear_layer};

/// The one output that a graph with class labels keeps, from which accuracy is counted.
pub(crate) const SCORES: &str = "scores";

/// A graph with a loss, and data for all of its inputs.
pub(crate) struct Objective {
    pub(crate) graph: Graph,
    pub(crate) data: Dataset,
    pub(crate) loss: Loss,
    /// The input that holds class numbers, if the loss takes them.
    pub(crate) classes: Option<String>,
}

impl Objective {
    /// `batch_size` is one that `graph` can take.
    pub(crate) fn new(
        graph: Graph,
        inputs: Dataset,
        labels: Option<Tensor>,
        loss: Option<Loss>,
        batch_size: usize,
    ) -> Result<Self, TrainError> {
        let (sample, open) = match graph.specialise(&inputs.batch_types(batch_size)) {
            // Other data may take other branches than the sample's.
            Err(error) if error.needs_data() => (specialise(&graph, &inputs, batch_size)?, Some(graph.clone())),
            sample => (sample?, None),
        };
        let (objective, output) = match (loss, labels) {
            (Some(loss @ Loss::Output(_)), Some(_)) => return Err(TrainError::UnusedLabels { loss }),
            (Some(Loss::Output(name)), None) => (Self::from_output(graph, &sample, inputs, name.clone())?, name),
            (_, None) => return Err(TrainError::NoLabels),
            (loss, Some(mut labels)) => {
                let mut prediction = prediction(&sample, loss.as_ref(), batch_size, inputs.rows())?;
                let is_linear = ends_in_linear_layer(&sample, output_named(&sample, &prediction.name)?);
                if loss.as_ref().is_none_or(Loss::takes_classes) && prediction.has_classes_last(&labels, is_linear) {
                    labels = prediction.merge_positions(&labels)?;
                }
                let loss = loss.unwrap_or_else(|| prediction.default_loss(&labels));
                (Self::from_labels(graph, &sample, inputs, &prediction, &labels, loss)?, prediction.name)
            }
        };
        check_reach(sample, open.as_ref(), &output)?;
        Ok(objective)
    }

    fn from_output(mut graph: Graph, sample: &Graph, data: Dataset, name: String) -> Result<Self, TrainError> {
        let (output, loss) = (output_named(&graph, &name)?, Loss::Output(name.clone()));
        if !sample.ty(output_named(sample, &name)?).is_some_and(|ty| ty.dtype.is_float()) {
            let cure = "name an output of floats";
            return Err(TrainError::UnsuitableLoss { loss, output: name, problem: "holds no floats".into(), cure });
        }
        graph.retain_outputs(|_| false);
        let mut g = Builder::from(graph);
        g.set_label(Some("loss"));
        let values = g.reshape(output, [-1])?;
        let mean = g.reduce_mean(values, [0], ReducedAxes::Drop)?;
        g.set_loss(mean)?;
        Ok(Self { graph: g.finish(), data, loss, classes: None })
    }

    fn from_labels(
        mut graph: Graph,
        sample: &Graph,
        inputs: Dataset,
        prediction: &Prediction,
        labels: &Tensor,
        loss: Loss,
    ) -> Result<Self, TrainError> {
        let output = output_named(&graph, &prediction.name)?;
        check_suits(sample, prediction, &loss)?;
        let labels = prediction.conform(labels, &loss)?;
        let ending = Ending::of(&graph, output)?;
        let name = unused_name(&graph);
        graph.retain_outputs(|_| false);

        let mut g = Builder::from(graph);
        g.set_label(Some("loss"));
        let scores = match (&loss, ending.activation, ending.logits) {
            // The same loss as that of the probabilities, but it cannot overflow.
            (Loss::CrossEntropy, Activation::Softmax, Some(logits))
            | (Loss::Bce, Activation::Sigmoid, Some(logits)) => g.cast(logits, prediction.ty.dtype)?,
            _ => output,
        };
        // This also restores the axis that a final `squeeze()` takes from a batch of one row.
        let scores = g.reshape(scores, &any_rows(&prediction.ty.shape)[..])?;
        let targets = g.input(&name, labels.dtype(), [Dim::Any, labels.shape()[1].into()])?;
        let targets = g.reshape(targets, &any_rows(&prediction.label_shape(&loss))[..])?;
        let mean = match loss {
            Loss::CrossEntropy => g.cross_entropy(scores, targets),
            Loss::Nll => g.nll(scores, targets),
            Loss::Bce => g.bce_with_logits(scores, targets),
            Loss::Mse => g.mse(scores, targets),
            Loss::L1 => g.l1(scores, targets),
            Loss::Output(_) => return Err(TrainError::UnusedLabels { loss }),
        }?;
        g.set_loss(mean)?;
        if loss.takes_classes() {
            g.output(SCORES, scores)?;
        }
        let classes = loss.takes_classes().then(|| name.clone());
        Ok(Self {
            graph: g.finish(),
            data: Dataset::new(inputs.into_iter().chain([(name, labels.into())]))?,
            loss,
            classes,
        })
    }
}

/// `graph` for a batch of `rows`. If its shapes depend on the data, they are those for the first rows of `data`.
pub(crate) fn specialise(graph: &Graph, data: &Dataset, rows: usize) -> Result<Graph, TrainError> {
    match graph.specialise(&data.batch_types(rows)) {
        Err(error) if error.needs_data() => {
            let batch = data.select(&(0..data.rows()).cycle().take(rows).collect::<Vec<_>>())?;
            Ok(graph.specialise_to(&batch.iter().map(|(name, tensor)| (name, tensor.clone())).collect::<Vec<_>>())?)
        }
        outcome => Ok(outcome?),
    }
}

/// The sizes for a reshape to `shape`, whatever the number of rows.
fn any_rows(shape: &[usize]) -> Vec<i64> {
    [-1].into_iter().chain(shape[1..].iter().map(|&size| size as i64)).collect()
}

/// The first output of floats. `sample` is specialised to `batch_size` rows.
fn prediction(sample: &Graph, loss: Option<&Loss>, batch_size: usize, rows: usize) -> Result<Prediction, TrainError> {
    let typed = sample.outputs().filter_map(|(name, tensor)| Some((name, sample.ty(tensor)?)));
    let mut floats = typed.filter(|(_, ty)| ty.dtype.is_float());
    let (name, ty) = floats.next().ok_or(TrainError::NoFloatOutput)?;
    if floats.next().is_some() {
        tracing::warn!("the model has several outputs; the labels are compared with the first of floats, `{name}`");
    }
    let Some(leading) = ty.shape.first().filter(|&size| size % batch_size == 0 && ty.shape.elements() > 0) else {
        return Err(TrainError::UnsuitableLoss {
            loss: loss.cloned().unwrap_or(Loss::CrossEntropy),
            output: name.into(),
            problem: format!("is {ty} for a batch of {batch_size} rows"),
            cure: "keep the rows on the output's first axis, or use the loss output:NAME if it is a loss already",
        });
    };
    let ty = TensorType::new(ty.dtype, ty.shape.with(0, leading / batch_size * rows));
    Ok(Prediction { name: name.into(), ty, rows })
}

/// Refuses a loss that would run, but train the model towards something that nobody means.
fn check_suits(sample: &Graph, prediction: &Prediction, loss: &Loss) -> Result<(), TrainError> {
    const STRIP: &str = "export the model without that activation, so that it gives logits";
    let ending = Ending::of(sample, output_named(sample, &prediction.name)?)?;
    let (problem, cure) = match (loss, ending.activation) {
        _ if loss.takes_classes() && prediction.classes() < 2 => {
            ("has only one value per row", "use the loss bce for two classes, or mse for regression")
        }
        (Loss::CrossEntropy, Activation::Softmax) if !is_over_classes(sample, &ending, prediction) => {
            ("ends in a softmax that is rearranged, or is not along the axis of the classes", STRIP)
        }
        (Loss::CrossEntropy, Activation::Sigmoid | Activation::HardSigmoid) => {
            ("ends in a sigmoid", "use the loss bce with one-hot labels, or export the model without the sigmoid")
        }
        (Loss::Nll, activation) if activation != Activation::Logarithm => (
            "does not end in a log-softmax",
            "use the loss cross-entropy, which suits logits, probabilities and log-probabilities",
        ),
        (Loss::Bce, Activation::Softmax | Activation::Logarithm) => {
            ("ends in a softmax or a logarithm", "use the loss cross-entropy with class numbers")
        }
        (Loss::Bce, Activation::Sigmoid) if ending.logits.is_none() => ("is rearranged after its sigmoid", STRIP),
        (Loss::Bce, Activation::HardSigmoid) => ("ends in a hard sigmoid", STRIP),
        _ => return Ok(()),
    };
    let output = prediction.name.clone();
    Err(TrainError::UnsuitableLoss { loss: loss.clone(), output, problem: problem.into(), cure })
}

/// Whether the elements that a final softmax normalises together are those along the output's class axis.
fn is_over_classes(sample: &Graph, ending: &Ending, prediction: &Prediction) -> bool {
    let Some((ty, axis)) = ending.logits.and_then(|logits| sample.ty(logits)).zip(ending.axis) else { return false };
    let size_and_stride = |shape: &[usize], axis: usize| (shape[axis], shape[axis + 1..].iter().product::<usize>());
    size_and_stride(&ty.shape, axis.rem_euclid(ty.shape.rank() as i64) as usize)
        == size_and_stride(&prediction.ty.shape, 1)
}

fn check_reach(mut sample: Graph, open: Option<&Graph>, output: &str) -> Result<(), TrainError> {
    sample.retain_outputs(|name| name == output);
    let mut reach = Reach::of(&sample);
    if let Some(graph) = open {
        let is_read = graph.ancestors([output_named(graph, output)?]);
        let read = graph.states().filter(|(state, _)| is_read[graph.producer(*state).index()]);
        let read: Vec<_> = read.map(|(_, state)| &state.name).collect();
        reach.reached.extend(reach.idle.extract_if(.., |name| read.contains(&&*name)));
    }
    if reach.reached.is_empty() {
        return Err(TrainError::NothingToTrain);
    }
    if let Some(names) = reach.idle_names() {
        tracing::warn!("the loss does not depend on {names}, which will not be trained");
    }
    Ok(())
}

fn output_named(graph: &Graph, name: &str) -> Result<TensorId, GraphError> {
    let found = graph.outputs().find(|(known, _)| *known == name).map(|(_, tensor)| tensor);
    found.ok_or_else(|| GraphError::unknown_name("output", name, graph.outputs().map(|(name, _)| name)))
}

fn unused_name(graph: &Graph) -> String {
    let mut name = String::from("labels");
    while graph.inputs().any(|(_, input)| input.name == name) || graph.states().any(|(_, state)| state.name == name) {
        name.push('_');
    }
    name
}
