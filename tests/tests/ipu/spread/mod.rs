//! Models on several IPUs, with replicas and the levers on memory, against the plain run on the CPU.

mod combinations;
mod costs;
mod fit;
mod mistakes;
mod recomputation;
mod strategies;

use poptorch_compiler::{
    AdamW, Builder, Compiler, DType, Dim, Graph, Mode, Optimizer, Placement, Profile, Session, Tensor, TensorType,
};
use poptorch_ir::LayerNorm;
use poptorch_tests::{Built, Classifier, Inputs, assert_close, floats, io};

use crate::agree::options;

const STEPS: u64 = 20;
const WORDS: usize = 11;

/// A model, and how to make up its data.
struct Model {
    graph: Graph,
    batch: Box<dyn Fn(usize, u64) -> Inputs>,
}

impl From<Classifier> for Model {
    fn from(classifier: Classifier) -> Self {
        Self { graph: classifier.graph.clone(), batch: Box::new(move |rows, seed| classifier.batch(rows, seed)) }
    }
}

/// An embedding, then residual blocks with norms and dropout, then a head that shares the embedding's table.
///
/// `before` is called in front of each block with its number, and with what the block reads.
fn tower(blocks: usize, width: usize, before: impl Fn(&mut Builder, usize, poptorch_compiler::TensorId)) -> Model {
    let build = |g: &mut Builder| -> Built<()> {
        let words = g.input("words", DType::I64, [Dim::open("batch")])?;
        let gain = g.input("gain", DType::F32, [Dim::open("batch"), 1.into()])?;
        let labels = g.input("labels", DType::I64, [Dim::open("batch")])?;
        let table = g.weight("table", floats(DType::F32, &[WORDS, width], 1))?;
        let mut x = g.gather(table, words, 0)?;
        for block in 0..blocks {
            before(g, block, x);
            let scale = g.weight(&format!("norm{block}"), floats(DType::F32, &[width], 2))?;
            let y = g.rms_norm(x, Some(scale), LayerNorm::default())?;
            let y = g.linear(&format!("fc{block}"), y, width, width)?;
            let y = g.tanh(y)?;
            let y = g.dropout(y, 0.2)?;
            let y = g.mul(y, gain)?;
            x = g.add(x, y)?;
        }
        let turned = g.transpose(table, &[1, 0])?;
        let logits = g.matmul(x, turned)?;
        let loss = g.cross_entropy(logits, labels)?;
        g.output("logits", logits).and_then(|()| g.set_loss(loss))
    };
    let mut g = Builder::new();
    build(&mut g).unwrap();
    let batch = |rows: usize, seed: u64| {
        let ids = |step: usize| (0..rows).map(|row| ((row * step + seed as usize) % WORDS) as i64).collect::<Vec<_>>();
        let [words, labels] = [3, 7].map(|step| Tensor::new([rows], &ids(step)).unwrap());
        vec![("words".into(), words), ("gain".into(), floats(DType::F32, &[rows, 1], seed)), ("labels".into(), labels)]
    };
    Model { graph: g.finish(), batch: Box::new(batch) }
}

fn plain_tower() -> Model {
    tower(4, 9, |_, _, _| ())
}

/// A tower with one block for each of `places`.
fn placed_tower(places: &[Placement]) -> Model {
    tower(places.len(), 9, |g, block, _| g.set_placement(places[block]))
}

/// Its epsilon keeps the rounding of tiny gradients from growing into whole steps.
fn adam() -> Optimizer {
    AdamW::new(0.01).epsilon(1e-3).into()
}

impl Model {
    fn session(&self, optimizer: Option<&Optimizer>, settings: &str) -> Result<Session, poptorch_compiler::Error> {
        let compiler = Compiler::new(self.graph.clone()).options(options(settings));
        optimizer.into_iter().fold(compiler, |compiler, optimizer| compiler.optimizer(optimizer.clone())).build()
    }

    /// One step's data for `session`, in micro-batches of so many rows.
    fn step(&self, session: &Session, mode: Mode, rows: usize, seed: u64) -> Inputs {
        let options = session.options();
        let accumulated = if mode == Mode::Inference { 1 } else { options.gradient_accumulation() };
        let groups = options.replication_factor() / options.input_group_size();
        (self.batch)(rows * accumulated * options.device_iterations() * groups, seed)
    }

    fn profile(
        &self,
        optimizer: Option<&Optimizer>,
        rows: usize,
        settings: &str,
    ) -> Result<Profile, poptorch_compiler::Error> {
        let session = self.session(optimizer, &format!("device=ipu-model tiles_per_ipu=40 {settings}"))?;
        let mode = if optimizer.is_some() { Mode::Training } else { Mode::Inference };
        session.ipu_profile(mode, &types(&self.step(&session, mode, rows, 0)))
    }

    /// Checks that the simulator with `shared` and `own` settings trains and infers as the CPU does with `shared` alone,
    /// and that it counts what the model derives. Returns the profile of training.
    fn assert_follows(&self, optimizer: &Optimizer, shared: &str, own: &str) -> Profile {
        let case = format!("`{shared} {own}`");
        let fail = |error| -> ! { panic!("{error}, with {case}") };
        let shared = format!("threads=1 broadcast_buffers=false output_mode=All {shared}");
        let mut cpu = self.session(Some(optimizer), &shared).unwrap();
        let sim = self.session(Some(optimizer), &format!("device=sim tiles_per_ipu=3 {shared} {own}"));
        let mut sim = sim.unwrap_or_else(|error| fail(error));
        for step in 0..STEPS {
            let inputs = self.step(&cpu, Mode::Training, 3, step);
            let mut outputs = [(); 2].map(|()| poptorch_compiler::Outputs::new());
            let expected = cpu.train_into(&io(&inputs), &mut outputs[0]).unwrap();
            let found = sim.train_into(&io(&inputs), &mut outputs[1]).unwrap_or_else(|error| fail(error));
            let [found, expected] = [found, expected].map(|loss| Tensor::scalar(DType::F32, loss));
            assert_close(&format!("loss {step} with {case}"), &found, &expected);
            assert_close(&format!("logits {step} with {case}"), &outputs[1]["logits"], &outputs[0]["logits"]);
        }
        for (found, expected) in
            [(sim.weights(), cpu.weights()), (sim.optimizer_state().unwrap(), cpu.optimizer_state().unwrap())]
        {
            expected.iter().for_each(|(name, value)| assert_close(&format!("{name} with {case}"), &found[name], value));
        }

        let inputs = self.step(&cpu, Mode::Training, 3, 0);
        let (counts, profile) =
            (sim.sim_counts().unwrap(), sim.ipu_profile(Mode::TrainingWithOutputs, &types(&inputs)).unwrap());
        let (updates, replicas) = (sim.options().device_iterations() as u64, sim.options().replication_factor() as u64);
        assert_eq!(counts.exchange_bytes, updates * replicas * profile.exchange_bytes(), "{case}");
        assert_eq!(counts.data_bytes, profile.data_bytes(), "{case}");
        assert_eq!(counts.pipeline_steps, updates * profile.pipeline().map_or(0, |it| it.steps), "{case}");

        let inputs = self.step(&cpu, Mode::Inference, 3, STEPS);
        let found = sim.infer(&io(&inputs)).unwrap_or_else(|error| fail(error));
        assert_close(&format!("inference with {case}"), &found["logits"], &cpu.infer(&io(&inputs)).unwrap()["logits"]);
        profile
    }
}

fn types(inputs: &Inputs) -> Vec<(&str, TensorType)> {
    inputs.iter().map(|(name, value)| (name.as_str(), value.ty().clone())).collect()
}
