//! The Rust in the README and the docs. Each piece stands here word for word, inside a test that gives it a context.
#![allow(unused_variables, unused_mut, reason = "a piece may name what it goes on to explain")]

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use poptorch_compiler::*;
use poptorch_onnx::Export;
use poptorch_program::ipu::{Codelet, Field, IpuTarget, Step, TileProgramBuilder};
use poptorch_report::{Ceilings, Page, Trace};

type Outcome = Result<(), Box<dyn Error>>;

#[test]
fn every_piece_of_the_docs_is_here() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let (own, mut count) = (squeezed(include_str!("docs.rs")), 0);
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
    for page in pages.filter(|page| page.extension().unwrap() == "md").chain([root.join("README.md")]) {
        for piece in fs::read_to_string(&page).unwrap().split("```rust\n").skip(1) {
            let piece = piece.split_once("```").unwrap().0;
            assert!(own.contains(&squeezed(piece)), "{} has a piece that no test runs:\n{piece}", page.display());
            count += 1;
        }
    }
    assert!(count > 10);
}

/// Runs them in a process of its own, whose folder is a temporary one.
#[test]
fn the_pieces_that_write_files_run() -> Outcome {
    const MARK: &str = "POPTORCH_TESTS_IN_SCRATCH_FOLDER";
    if env::var_os(MARK).is_some() {
        return write_files();
    }
    let (folder, mut again) = (tempfile::tempdir()?, Command::new(env::current_exe()?));
    let output = again.arg("the_pieces_that_write_files_run").env(MARK, "1").current_dir(&folder).output()?;
    assert!(output.status.success(), "{output:?}");
    assert_eq!(fs::read_dir(&folder)?.count(), 5);
    Ok(())
}

/// A classifier of two features, with so many `rows` of data.
fn classifier(rows: usize) -> Result<(Graph, Tensor, Tensor), Box<dyn Error>> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
    let labels = g.input("labels", DType::I64, [Dim::open("batch")])?;
    let hidden = g.linear("fc1", x, 2, 4)?;
    let logits = g.linear("fc2", hidden, 4, 2)?;
    let loss = g.cross_entropy(logits, labels)?;
    g.output("logits", logits).and_then(|()| g.set_loss(loss))?;
    Ok((g.finish(), Tensor::new([rows, 2], &vec![0.5_f32; 2 * rows])?, Tensor::new([rows], &vec![1_i64; rows])?))
}

#[rustfmt::skip]
fn write_files() -> Outcome {
    let (graph, x, labels) = classifier(16)?;
    let io = StepIo::new().input("x", &x).input("labels", &labels);
    let trainer = |device| Compiler::new(graph.clone()).optimizer(Sgd::new(0.1)).options(Options::default().with_device(device));
    let (mut session, mut cpu_session) = (trainer(DeviceKind::IpuModel).build()?, trainer(DeviceKind::Cpu).build()?);
    Export::new(&graph).weights(session.weights().iter()).save("model.onnx")?;

    let types = [("x", x.ty().clone()), ("labels", labels.ty().clone())];
    let profile = session.ipu_profile(Mode::Training, &types)?;
    Page::of_profile("my model", &profile).with_fact("Batch", "16 rows").save("report.html")?;
    Trace::of_profile(&profile).save("trace.json")?;

    let ops = cpu_session.profile(Mode::Training, &io)?;
    Page::of_ops("my model", &ops, &Ceilings::measure(cpu_session.options())?).save("cpu.html")?;

    let mut session = Compiler::new(graph.clone()).build()?;
    session.prepare(Mode::Inference, &io)?;
    session.save_executable("model.exe", b"any metadata")?;

    let mut session = Compiler::new(graph).build()?;
    let metadata = session.load_executable("model.exe")?;
    assert_eq!(metadata, b"any metadata");
    Ok(())
}

#[test]
#[rustfmt::skip]
fn the_pieces_on_sessions_run() -> Outcome {
    let (graph, x, labels) = classifier(320)?;
    let options = Options::default().with_device_iterations(10).with_gradient_accumulation(4);
    let mut session = Compiler::new(graph)
        .optimizer(AdamW::new(0.01))
        .options(options)
        .anchor("saliency", "Gradient___x")
        .output_mode("logits", Returned::All)
        .build()?;
    // With 320 rows: ten updates, each from four micro-batches of 8.
    let mut outputs = Outputs::new();
    let loss = session.train_into(&StepIo::new().input("x", &x).input("labels", &labels), &mut outputs)?;
    assert_eq!(outputs["logits"].shape().elements(), 640);

    let (graph, batch) = (classifier(1)?.0, StepIo::new().input("x", &x).input("labels", &labels));
    let optimizer = AdamW::new(1e-3)
        .max_grad_norm(1.0)
        .group(ParameterGroup::new(["fc1.bias", "fc2.bias"]).weight_decay(0.0));
    let mut session = Compiler::new(graph).optimizer(optimizer).build()?;
    session.train(&batch)?;
    session.set_learning_rate(1e-4)?;
    let state = session.optimizer_state()?;
    assert!(state.len() >= 8);

    let (graph, own_rows, collectives) = (classifier(1)?.0, batch, Arc::new(ThreadCollectives::connect(1).remove(0)));
    let mut session = Compiler::new(graph).optimizer(AdamW::new(0.001)).collectives(collectives).build()?;
    let mean_loss = session.train(&own_rows)?;

    let graph = classifier(1)?.0;
    let mut options = Options::default().with_device_iterations(8).with_output_mode(OutputMode::Sum);
    options.set("accumulationFactor", "4")?;
    let session = Compiler::new(graph).optimizer(AdamW::new(0.01)).options(options).build()?;
    assert_eq!(session.options().gradient_accumulation(), 4);
    Ok(())
}

fn fetch(ids: &[i64]) -> Result<Vec<f32>, CallError> {
    Ok(vec![0.0; 64 * ids.len()])
}

struct Polar;

impl CustomOp for Polar {
    fn version(&self) -> OpVersion {
        OpVersion::new("geometry", "polar", 1)
    }

    fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
        Ok(inputs[..1].to_vec())
    }

    fn run(&self, _: &[TensorView], _: &mut [TensorViewMut], _: &Attributes) -> Result<(), CallError> {
        Err("this test only builds a graph".into())
    }
}

#[test]
#[rustfmt::skip]
fn the_pieces_on_building_run() -> Outcome {
    let (mut g, steps) = (Builder::new(), 5);
    let x = g.input("x", DType::F32, [8, 64])?;
    g.set_location(Some(Location::new("model.py", 12)));
    g.set_attribute("owner", "team", "search");
    let y = g.scope("encoder", |g| g.linear("fc", x, 64, 8))?;
    g.clear_attribute("owner", "team")?;

    let xs = g.input("xs", DType::F32, [5.into(), Dim::open("batch"), 96.into()])?;
    let first = g.input("first", DType::F32, [Dim::open("batch"), 96.into()])?;
    let flag = g.input("flag", DType::Bool, [0; 0])?;
    // xs is [steps, batch, 96], and the batch may be open.
    let last = g.repeat(steps, &[first], |g, trip, carried| {
        let (x, h) = (g.gather(xs, trip, 0)?, g.linear("cell", carried[0], 96, 96)?);
        let sum = g.add(x, h)?;
        Ok(vec![g.tanh(sum)?])
    })?;
    let y = g.if_else(flag, |g| Ok(vec![g.relu(last[0])?]), |_| Ok(vec![last[0]]))?;

    let ids = g.input("ids", DType::I64, [8])?;
    g.registry_mut().add_host_function("lookup", |inputs, outputs| {
        outputs[0].values_mut::<f32>()?.copy_from_slice(&fetch(inputs[0].values::<i64>()?)?);
        Ok(())
    })?;
    let rows = g.host_call("lookup", &[ids], &[TensorType::new(DType::F32, [8, 64])])?;

    let (radius, angle) = (x, rows[0]);
    g.registry_mut().add_op(Polar)?;
    let point = g.custom(Custom::new("geometry", "polar", 3).attribute("scale", 1.5), &[radius, angle])?;
    Ok(g.finish().verify()?)
}

#[test]
#[rustfmt::skip]
fn the_piece_on_tile_programs_runs() -> Outcome {
    let mut program = TileProgramBuilder::new(IpuTarget::default().with_tiles(1))?;
    let [weights, factor] = [("weights", &[4, 2][..]), ("factor", &[1])].map(|(name, shape)| {
        program.unmapped(name, poptorch_program::Storage::State(name.into()), TensorType::new(DType::F32, shape))
    });
    program.map_to_tile(&weights, 0).and_then(|()| program.map_to_tile(&factor, 0))?;
    let scale = Codelet::new("scale", |fields| {
        let factor = fields.input::<f32>("factor")?[0];
        fields.output::<f32>("row")?.iter_mut().for_each(|value| *value *= factor);
        Ok(())
    });
    let row = weights.at(0, 3)?;
    let vertex = scale.connect(program.tile_of(&row)?, [Field::input("factor", factor), Field::in_out("row", row)])?;
    program.routine("main", vec![Step::compute("scale", [vertex.with_cycles(40)])]);
    Ok(program.finish().map(drop)?)
}

#[rustfmt::skip]
mod readme {
    use poptorch_compiler::{AdamW, Builder, Compiler, DType, Dim, Error, StepIo, Tensor};

    fn main() -> Result<(), Error> {
        let mut g = Builder::new();
        let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
        let labels = g.input("labels", DType::I64, [Dim::open("batch")])?;
        let hidden = g.linear("hidden", x, 2, 16)?;
        let hidden = g.relu(hidden)?;
        let logits = g.linear("head", hidden, 16, 2)?;
        let loss = g.cross_entropy(logits, labels)?;
        g.output("logits", logits)?;
        g.set_loss(loss)?;
        let mut session = Compiler::new(g.finish()).optimizer(AdamW::new(0.05)).build()?;

        let x = Tensor::new([4, 2], &[0.0_f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
        let labels = Tensor::new([4], &[0_i64, 1, 1, 0])?;
        for step in 1..=50 {
            let loss = session.train(&StepIo::new().input("x", &x).input("labels", &labels))?;
            println!("step {step}: loss {loss:.4}");
        }
        println!("{:?}", session.infer(&StepIo::new().input("x", &x))?["logits"]);
        Ok(())
    }

    #[test]
    fn its_program_runs() {
        main().unwrap();
    }
}
