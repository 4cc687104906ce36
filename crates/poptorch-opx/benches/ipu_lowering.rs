//! The time to lower graphs of 100 to 10,000 ops for a whole IPU, which should be the same for each op.
#![allow(missing_docs, reason = "criterion's macros make undocumented functions")]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use poptorch_ir::{Builder, Graph, GraphError, Role, State, TensorId};
use poptorch_opx::ipu::{Calls, Settings, lower};
use poptorch_program::ipu::IpuTarget;
use poptorch_tensor::{DType, TensorType};

const BATCH: usize = 32;
const WIDTH: usize = 128;
/// The ops in each kind of layer.
const LAYER_OPS: usize = 5;

type Layer = fn(&mut Builder, TensorId, usize) -> Result<TensorId, GraphError>;

fn weight(g: &mut Builder, name: String, shape: &[usize]) -> Result<TensorId, GraphError> {
    g.state(State::zeros(name, Role::Weight, TensorType::new(DType::F32, shape)))
}

fn residual(g: &mut Builder, x: TensorId, number: usize) -> Result<TensorId, GraphError> {
    let flipped = weight(g, format!("w{number}"), &[WIDTH, WIDTH]).and_then(|w| g.transpose(w, &[1, 0]))?;
    let bias = weight(g, format!("b{number}"), &[WIDTH])?;
    g.matmul(x, flipped).and_then(|y| g.add(y, bias)).and_then(|y| g.relu(y)).and_then(|y| g.add(y, x))
}

/// Every op unwinds, so an unbounded search from each weight would reach the graph's end.
fn elementwise(g: &mut Builder, x: TensorId, number: usize) -> Result<TensorId, GraphError> {
    let scale = weight(g, format!("w{number}"), &[BATCH, WIDTH])?;
    let y = g.mul(x, scale).and_then(|y| g.relu(y)).and_then(|y| g.neg(y))?;
    g.add(y, x).and_then(|y| g.relu(y))
}

fn network(layer: Layer, ops: usize) -> Result<Graph, GraphError> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [BATCH, WIDTH])?;
    let y = (0..ops / LAYER_OPS).try_fold(x, |x, number| layer(&mut g, x, number))?;
    g.output("y", y)?;
    g.finish().expand()
}

fn lowering(criterion: &mut Criterion) {
    let (target, settings) = (IpuTarget::default(), Settings::default());
    for (name, layer) in [("ipu_lowering/residual", residual as Layer), ("ipu_lowering/elementwise", elementwise)] {
        let mut group = criterion.benchmark_group(name);
        for ops in [100, 1000, 10_000] {
            let graph = network(layer, ops).unwrap();
            group.sample_size(10).throughput(Throughput::Elements(ops as u64));
            group.bench_function(BenchmarkId::from_parameter(ops), |b| {
                b.iter(|| lower(&[("step", &graph)], &target, &settings, Calls::default()).unwrap());
            });
        }
    }
}

criterion_group!(benches, lowering);
criterion_main!(benches);
