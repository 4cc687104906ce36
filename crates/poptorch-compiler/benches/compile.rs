//! The time from a model's graph to a program that is ready to run, whole and phase by phase.
#![allow(missing_docs, reason = "criterion's macros make undocumented functions")]

use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use poptorch_compiler::{
    AdamW, Builder, Compiler, Conv, DType, Device, Dim, Graph, GraphError, Mode, Optimizer, Options, Pool, StepIo,
    Tensor, TensorId, TensorType,
};
use poptorch_passes::Pipeline;

const BATCH: usize = 64;

type Body = fn(&mut Builder, TensorId) -> Result<TensorId, GraphError>;

fn perceptron(g: &mut Builder, x: TensorId) -> Result<TensorId, GraphError> {
    let x = g.flatten(x, 1)?;
    let x = g.linear("fc1", x, 784, 512).and_then(|x| g.relu(x))?;
    let x = g.linear("fc2", x, 512, 256).and_then(|x| g.relu(x))?;
    g.linear("head", x, 256, 10)
}

fn convolutional(g: &mut Builder, mut x: TensorId) -> Result<TensorId, GraphError> {
    for (name, channels, filters) in [("conv1", 1, 16), ("conv2", 16, 32)] {
        x = g.conv_layer(name, x, channels, filters, &[3, 3], Conv::default().padding(1))?;
        x = g.relu(x).and_then(|x| g.pool(x, Pool::max(&[2, 2])))?;
    }
    let x = g.flatten(x, 1)?;
    g.linear("head", x, 32 * 7 * 7, 10)
}

fn classifier(body: Body) -> Result<Graph, GraphError> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 1.into(), 28.into(), 28.into()])?;
    let labels = g.input("labels", DType::I64, [Dim::open("batch")])?;
    let loss = body(&mut g, x).and_then(|logits| g.cross_entropy(logits, labels))?;
    g.set_loss(loss)?;
    Ok(g.finish())
}

fn compile(criterion: &mut Criterion) {
    let types =
        [("x", TensorType::new(DType::F32, [BATCH, 1, 28, 28])), ("labels", TensorType::new(DType::I64, [BATCH]))];
    let inputs = types.clone().map(|(name, ty)| (name, Tensor::zeros(ty).unwrap()));
    let io: StepIo = inputs.iter().map(|(name, value)| (*name, value)).collect();
    let optimizer = Optimizer::from(AdamW::new(0.001));
    let (pipeline, device) = (Pipeline::training(&optimizer), Device::open(&Options::default()).unwrap());
    for (name, body) in [("perceptron", perceptron as Body), ("convolutional", convolutional)] {
        let graph = classifier(body).unwrap();
        let step = pipeline.run(&graph, &types).unwrap();
        let lower = || poptorch_opx::lower(&step, device.target()).unwrap();
        let session = || Compiler::new(graph.clone()).optimizer(optimizer.clone()).build().unwrap();

        let mut group = criterion.benchmark_group(name);
        group.bench_function("passes", |b| b.iter(|| pipeline.run(&graph, &types).unwrap()));
        group.bench_function("lower", |b| b.iter(lower));
        group.bench_function("load", |b| {
            b.iter_batched(lower, |program| device.load(program).unwrap(), BatchSize::PerIteration);
        });
        group.bench_function("whole", |b| {
            b.iter_batched_ref(
                session,
                |session| session.prepare(Mode::Training, &io).unwrap(),
                BatchSize::PerIteration,
            );
        });
    }
}

criterion_group!(benches, compile);
criterion_main!(benches);
