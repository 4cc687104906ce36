//! Lowering for IPUs: the Opx contract, the choice of layouts, and calls.

mod calls;
mod contract;
mod layouts;
mod results;
mod scripted;

use std::sync::Arc;

use poptorch_compiler::{Builder, DType, Graph, GraphError, LowerError, Scalar, Tensor, TensorId, TensorType};
use poptorch_model::{Sim, SimError};
use poptorch_opx::ipu::{Calls, Settings};
use poptorch_program::ipu::{Action, IpuTarget, TileProgram, TileVariable};
use poptorch_program::{Storage, VariableId};
use poptorch_tests::assert_close;

type Built = Result<(), GraphError>;

const TILES: usize = 16;

/// An expanded graph, which can use the custom op [`scripted::sum`].
fn graph(build: impl FnOnce(&mut Builder) -> Built) -> Graph {
    let mut g = Builder::new();
    scripted::register(g.registry_mut());
    build(&mut g).unwrap();
    g.finish().specialise(&[]).unwrap().expand().unwrap()
}

fn checked() -> Settings {
    Settings::default().with_alias_checking(true).with_modify_checking(true)
}

fn try_lower(graph: &Graph, settings: &Settings) -> Result<TileProgram, LowerError> {
    let calls = Calls::new(graph.registry(), |body| Ok(body.clone()));
    poptorch_opx::ipu::lower(&[("step", graph)], &IpuTarget::default().with_tiles(TILES), settings, calls)
}

/// The program for `graph`, once it has been seen to give what plain loops do.
fn lower(graph: &Graph, settings: &Settings) -> TileProgram {
    let program = try_lower(graph, settings).unwrap_or_else(|error| panic!("{error}\n{graph}"));
    let (sim, outcome) = simulate(graph, &program);
    outcome.unwrap_or_else(|error| panic!("{error}\n{program}"));
    let given: Vec<_> = graph.inputs().map(|(x, input)| (&*input.name, ramp(graph.ty(x).unwrap()))).collect();
    let expected = graph.evaluate(&given).unwrap();
    let outputs = expected.outputs.into_iter().map(|(name, value)| (Storage::Output(name), value));
    for (storage, value) in outputs.chain(expected.updates.into_iter().map(|(name, x)| (Storage::State(name), x))) {
        assert_close(&format!("{storage:?} in\n{program}"), &sim.read(find(&program, &storage).0).unwrap(), &value);
    }
    program
}

fn simulate(graph: &Graph, program: &TileProgram) -> (Sim, Result<(), SimError>) {
    let mut sim = Sim::new(Arc::new(program.clone())).unwrap();
    for (id, variable) in program.variables() {
        let value = match &variable.storage {
            Storage::Input(_) => ramp(&variable.ty),
            Storage::State(name) => graph.state(graph.tensor(name).unwrap()).unwrap().value().unwrap(),
            _ => continue,
        };
        sim.write(id, value.view()).unwrap();
    }
    let outcome = sim.run(0);
    (sim, outcome)
}

/// Small whole numbers in no simple order, of which the first is not zero.
fn ramp(ty: &TensorType) -> Tensor {
    let values = (0..ty.shape.elements()).map(|at| Scalar::from(((at * 7 + at / 11) % 13) as f64 - 4.0));
    Tensor::from_scalars(ty.clone(), values).unwrap()
}

fn weight(g: &mut Builder, name: &str, shape: &[usize]) -> Result<TensorId, GraphError> {
    g.weight(name, ramp(&TensorType::new(DType::F32, shape)))
}

fn input(g: &mut Builder, name: &str, shape: &[usize]) -> Result<TensorId, GraphError> {
    g.input(name, DType::F32, shape.iter().copied())
}

/// Positions `start..end` along `axis`.
fn cut(g: &mut Builder, x: TensorId, axis: i64, start: i64, end: i64) -> Result<TensorId, GraphError> {
    g.slice(x, [start], [end], [axis], [1])
}

fn find<'a>(program: &'a TileProgram, storage: &Storage) -> (VariableId, &'a TileVariable) {
    program.variables().find(|(_, variable)| variable.storage == *storage).unwrap()
}

/// The tile of each element of the first variable called `name`.
fn tiles(program: &TileProgram, name: &str) -> Vec<usize> {
    let (_, variable) = program.variables().find(|(_, variable)| variable.name == name).unwrap();
    variable.mapping.runs().into_iter().flat_map(|(run, tile)| run.map(move |_| tile)).collect()
}

/// The kind of each step, inner ones too.
fn outline(program: &TileProgram) -> String {
    let steps = program.moments().into_iter().filter(|step| !matches!(step.action, Action::Unchanged { .. }));
    steps.map(|step| &*step.op).collect::<Vec<_>>().join(" ")
}
