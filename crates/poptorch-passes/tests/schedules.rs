//! Whole training steps as text. Every line that is not a view is a pass over memory, so a new one needs a reason.

use expect_test::expect_file;
use poptorch_ir::{BatchNorm, Builder, Conv, Graph, GraphError, Pool, TensorId};
use poptorch_optim::{AdamW, Sgd};
use poptorch_passes::Pipeline;
use poptorch_tensor::DType;

fn classifier(shape: &[usize], layers: impl FnOnce(&mut Builder, TensorId) -> Result<TensorId, GraphError>) -> Graph {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, shape.iter().copied()).unwrap();
    let labels = g.input("labels", DType::I64, [shape[0]]).unwrap();
    let logits = layers(&mut g, x).unwrap();
    let loss = g.cross_entropy(logits, labels).unwrap();
    g.set_loss(loss).unwrap();
    g.output("logits", logits).unwrap();
    let mut graph = g.finish();
    graph.take_state();
    graph
}

fn perceptron() -> Graph {
    classifier(&[8, 20], |g, x| {
        let x = g.linear("fc1", x, 20, 16)?;
        let x = g.relu(x)?;
        g.linear("fc2", x, 16, 10)
    })
}

fn convolutional() -> Graph {
    classifier(&[8, 1, 12, 12], |g, mut x| {
        for (name, channels, filters) in [("conv1", 1, 4), ("conv2", 4, 6)] {
            x = g.conv_layer(name, x, channels, filters, &[3, 3], Conv::default().padding(1))?;
            x = g.relu(x)?;
            x = g.pool(x, Pool::max(&[2, 2]))?;
        }
        let x = g.flatten(x, 1)?;
        g.linear("fc", x, 54, 10)
    })
}

fn normalised() -> Graph {
    classifier(&[8, 3, 6, 6], |g, x| {
        let x = g.conv_layer("conv", x, 3, 4, &[3, 3], Conv::default())?;
        let x = g.batch_norm_layer("norm", x, 4, BatchNorm::default())?;
        let x = g.relu(x)?;
        let x = g.flatten(x, 1)?;
        g.linear("fc", x, 64, 10)
    })
}

#[test]
fn a_perceptron_trains_with_adamw() {
    let step = Pipeline::training(&AdamW::new(0.001).into()).run(&perceptron(), &[]).unwrap();
    expect_file!["schedules/perceptron_adamw.txt"].assert_eq(&step.to_string());
}

#[test]
fn a_convolutional_net_trains_with_momentum() {
    let step = Pipeline::training(&Sgd::new(0.1).momentum(0.9).into()).run(&convolutional(), &[]).unwrap();
    expect_file!["schedules/convolutional_momentum.txt"].assert_eq(&step.to_string());
}

#[test]
fn a_batch_norm_trains() {
    let step = Pipeline::training(&Sgd::new(0.1).into()).run(&normalised(), &[]).unwrap();
    expect_file!["schedules/batch_norm_sgd.txt"].assert_eq(&step.to_string());
}

#[test]
fn a_batch_norm_is_an_epilogue_in_inference() {
    let mut graph = normalised();
    graph.clear_loss();
    let step = Pipeline::inference().run(&graph, &[]).unwrap();
    expect_file!["schedules/batch_norm_inference.txt"].assert_eq(&step.to_string());
}
