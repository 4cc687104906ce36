//! Batch and matmul serialisation follow the plain run, and save memory.

use poptorch_compiler::{
    BatchNorm, Builder, Compiler, Conv, DType, Graph, Mode, Pool, ReducedAxes, Serialisation, SerialisationMode,
    Session, Sgd, Tensor, TensorId,
};
use poptorch_ir::{Attention, LayerNorm, Placement, Recurrent, RecurrentOperands};
use poptorch_primitive::Primitive;
use poptorch_tests::{Built, Case, Inputs, assert_close, floats, io, random_graph};

use crate::agree::{Trial, options};

const FACTOR: &str = "batchSerializationSettings.factor";
const SIM: &str = "device=sim tiles_per_ipu=4";

/// A classifier of `x` into 4 classes, with its data.
struct Model {
    graph: Graph,
    inputs: Inputs,
}

impl Model {
    fn new(shape: &[usize], body: impl FnOnce(&mut Builder, TensorId) -> Built) -> Self {
        let mut g = Case::new(DType::F32);
        let (x, labels) = (g.x(shape), (0..shape[0] as i64).map(|row| row * 7 % 4).collect::<Vec<_>>());
        let labels = g.given(Tensor::new([shape[0]], &labels).unwrap());
        let logits = body(&mut g, x).unwrap();
        let loss = g.cross_entropy(logits, labels).unwrap();
        g.output("logits", logits).and_then(|()| g.set_loss(loss)).unwrap();
        Self { graph: g.graph().clone(), inputs: g.inputs }
    }

    fn perceptron(batch: usize, width: usize) -> Self {
        Self::new(&[batch, 8], |g, x| {
            let x = g.linear("fc1", x, 8, width)?;
            let x = g.tanh(x)?;
            let x = g.dropout(x, 0.25)?;
            g.linear("fc2", x, width, 4)
        })
    }

    fn convolutional(batch: usize, side: usize, filters: usize) -> Self {
        Self::new(&[batch, 2, side, side], |g, x| {
            let x = g.conv_layer("conv1", x, 2, filters, &[3, 3], Conv::default().padding(1))?;
            let x = g.batch_norm_layer("norm", x, filters, BatchNorm::default())?;
            let x = g.tanh(x)?;
            let x = g.conv_layer("conv2", x, filters, filters, &[3, 3], Conv::default().padding(1))?;
            let x = g.dropout(x, 0.25)?;
            let x = g.pool(x, Pool::average(&[side / 2, side / 2]))?;
            let x = g.flatten(x, 1)?;
            g.linear("fc1", x, 4 * filters, 4)
        })
    }

    /// Its rows are `[steps * batch]`, as in PyTorch's `MultiheadAttention`, so a slice is no run of them.
    fn attention(batch: usize, steps: usize) -> Self {
        let (b, s) = (batch as i64, steps as i64);
        Self::new(&[batch, steps, 8], |g, x| {
            let x = g.transpose(x, &[1, 0, 2])?;
            let rows = g.reshape(x, [s * b, 8])?;
            let mut heads = |name| {
                let projected = g.linear(name, rows, 8, 8)?;
                let split = g.reshape(projected, [s, b, 2, 4])?;
                g.transpose(split, &[1, 2, 0, 3])
            };
            let operands = [heads("query")?, heads("key")?, heads("value")?];
            let mixed = g.attention(operands, &[], Attention::default().causal(0))?;
            let mixed = g.transpose(mixed, &[2, 0, 1, 3])?;
            let mixed = g.reshape(mixed, [s * b, 8])?;
            let mixed = g.linear("fc1", mixed, 8, 8)?;
            let mixed = g.dropout(mixed, 0.25)?;
            let x = g.add(mixed, rows)?;
            let x = g.layer_norm(x, None, None, LayerNorm::default())?;
            let x = g.reshape(x, [s, b, 8])?;
            let x = g.reduce_mean(x, [0], ReducedAxes::Drop)?;
            g.linear("fc2", x, 8, 4)
        })
    }

    fn recurrent() -> Self {
        Self::new(&[8, 3, 2], |g, x| {
            let [input, hidden] = [2, 4].map(|n| g.weight(&format!("w{n}"), floats(DType::F32, &[1, 16, n], 1)));
            let states = g.recurrent(x, RecurrentOperands::new(input?, hidden?), Recurrent::lstm().batch_first())?;
            let last = g.reshape(states[1], [8, 4])?;
            g.linear("fc1", last, 4, 4)
        })
    }

    fn session(&self, settings: &str) -> Session {
        let compiler = Compiler::new(self.graph.clone()).options(options(settings));
        compiler.optimizer(Sgd::new(0.05).momentum(0.5)).build().unwrap()
    }

    fn refusal(&self, settings: &str) -> String {
        let session = Compiler::new(self.graph.clone()).options(options(settings)).build();
        session.and_then(|session| session.infer(&io(&self.inputs))).unwrap_err().to_string()
    }

    /// The primitives of a step that are called `name`, counted.
    fn count(&self, settings: &str, mode: Mode, name: &str) -> usize {
        let graphs = self.session(settings).step_graphs(mode, &io(&self.inputs)).unwrap();
        // A saved executable holds this text.
        let read: Graph = graphs[0].to_string().parse().unwrap();
        assert!(read.nodes().zip(graphs[0].nodes()).all(|((_, a), (_, b))| a.primitive() == b.primitive()));
        graphs[0].nodes().filter(|(_, node)| node.kind().name() == name).count()
    }

    /// The peak bytes on the CPU, and on the fullest of 16 tiles.
    fn memory(&self, settings: &str, mode: Mode) -> [f64; 2] {
        let cpu = self.session(&format!("threads=1 {settings}")).prepare(mode, &io(&self.inputs)).unwrap().peak_bytes;
        let types: Vec<_> = self.inputs.iter().map(|(name, value)| (name.as_str(), value.ty().clone())).collect();
        let ipu = self.session(&format!("device=ipu-model tiles_per_ipu=16 {settings}")).ipu_profile(mode, &types);
        [cpu as f64, ipu.unwrap().max_tile_bytes() as f64]
    }

    fn assert_follows_the_plain_run(&self, case: &str, levers: &[String]) {
        let run = |settings: &str| {
            let mut session = self.session(settings);
            let losses: Vec<_> = (0..20).map(|_| session.train(&io(&self.inputs)).unwrap() as f32).collect();
            let logits = session.infer(&io(&self.inputs)).unwrap()["logits"].clone();
            let weights = session.weights().into_iter().map(|(_, value)| value);
            weights.chain([Tensor::new([20], &losses).unwrap(), logits]).collect::<Vec<_>>()
        };
        let (expected, products) = (run(""), self.count("", Mode::Training, "matmul"));
        for lever in levers {
            assert!(self.count(lever, Mode::Training, "matmul") > products, "{case}: {lever} cuts nothing");
            for device in ["", SIM] {
                let (what, found) = (format!("{case}, {lever} {device}"), run(&format!("{lever} {device}")));
                found.iter().zip(&expected).for_each(|(found, expected)| assert_close(&what, found, expected));
            }
        }
    }
}

fn levers() -> Vec<String> {
    let modes = ["input_channels", "reducing_dim", "output_channels"];
    let both = format!("{FACTOR}=2 serialized_matmuls=fc1=output_channels:2,fc*=input_channels:2");
    modes
        .map(|mode| format!("serialized_matmuls=fc*={mode}:2"))
        .into_iter()
        .chain([format!("{FACTOR}=4"), both])
        .collect()
}

#[test]
fn a_perceptron_follows_the_plain_run() {
    let mut levers = levers();
    levers.push(format!("{FACTOR}=2 enable_fusion=false"));
    Model::perceptron(16, 12).assert_follows_the_plain_run("perceptron", &levers);
}

#[test]
fn a_convolutional_net_follows_the_plain_run() {
    Model::convolutional(8, 4, 3).assert_follows_the_plain_run("convolutional", &levers());
}

#[test]
fn an_attention_block_follows_the_plain_run() {
    Model::attention(4, 3).assert_follows_the_plain_run("attention", &levers());
}

#[test]
fn an_lstm_follows_the_plain_run() {
    Model::recurrent().assert_follows_the_plain_run("LSTM", &[format!("{FACTOR}=2")]);
}

#[test]
fn random_graphs_follow_the_plain_run_in_slices() {
    let count = std::env::var("POPTORCH_RANDOM_GRAPHS").map_or(200, |count| count.parse().unwrap());
    let mut sliced = 0;
    for seed in 0..count {
        let g = random_graph(DType::F32, seed, 3 + seed as usize % 11);
        let (trial, case) = (Trial::new(g.graph(), &g.inputs), format!("seed {seed}:\n{}", g.graph()));
        let mut plain = trial.session("");
        let mode = if plain.prepare(Mode::Training, &io(&g.inputs)).is_ok() { Mode::Training } else { Mode::Inference };
        let step = plain.step_graphs(mode, &io(&g.inputs)).unwrap().remove(0);
        let mut rows = step.inputs().filter_map(|(_, input)| input.dims.first()?.size());
        let Some(batch) = rows.find(|&rows| rows > 1) else { continue };
        let settings = format!("{FACTOR}={}", if batch % 2 == 0 { 2 } else { batch });
        let mut cut = trial.session(&settings);
        sliced += u64::from(cut.step_graphs(mode, &io(&g.inputs)).unwrap()[0].nodes().len() > step.nodes().len());
        let [expected, found] = [&mut plain, &mut cut].map(|session| {
            let outputs = session.infer(&io(&g.inputs)).unwrap_or_else(|error| panic!("{error}: {case}"));
            (mode == Mode::Training).then(|| session.train(&io(&g.inputs)).unwrap());
            let weights = session.weights();
            outputs.iter().chain(weights.iter()).map(|(_, value)| value.clone()).collect::<Vec<_>>()
        });
        found.iter().zip(&expected).for_each(|(found, expected)| assert_close(&case, found, expected));
        if seed % 8 == 0 {
            Trial { settings: &settings, ..trial }.assert_agrees(&case, 7);
        }
    }
    assert!(sliced > count / 3, "many graphs must be cut, but only {sliced} are");
}

/// `cargo test --workspace --test ipu memory_falls -- --nocapture` prints the figures of docs/serialisation.md.
#[test]
fn memory_falls() {
    let batch = &*format!("{FACTOR}=8");
    let (rows, columns) = ("serialized_matmuls=fc*=input_channels:8", "serialized_matmuls=fc1=output_channels:8");
    let (wide, images, text) =
        (Model::perceptron(1024, 1024), Model::convolutional(32, 32, 16), Model::attention(32, 128));
    for (case, model, mode, lever, most) in [
        ("perceptron", &wide, Mode::Inference, batch, 0.35),
        ("perceptron", &wide, Mode::Training, batch, 0.3),
        ("perceptron", &wide, Mode::Inference, columns, 0.35),
        ("perceptron", &wide, Mode::Training, columns, 0.75),
        ("perceptron", &wide, Mode::Training, rows, 0.3),
        ("convolutional", &images, Mode::Inference, batch, 0.3),
        ("convolutional", &images, Mode::Training, batch, 0.65),
        ("attention", &text, Mode::Inference, batch, 0.75),
        ("attention", &text, Mode::Training, batch, 0.35),
    ] {
        let (plain, cut) = (model.memory("", mode), model.memory(lever, mode));
        let report = format!("{case}, {mode:?}, {lever}: from {plain:?} to {cut:?}");
        println!("{report}");
        assert!(cut.iter().zip(plain).all(|(cut, plain)| *cut < most * plain), "{report}");
    }
}

#[test]
fn slices_are_joined_where_the_placement_changes() {
    for (key, option) in [("ipu", "VirtualGraph"), ("stage", "PipelineStage"), ("phase", "ExecutionPhase")] {
        let model = Model::new(&[8, 8], |g, x| {
            g.set_attribute("placement", key, "0");
            let x = g.linear("fc1", x, 8, 16)?;
            g.set_attribute("placement", key, "1");
            g.linear("fc2", x, 16, 4)
        });
        let [joining, passing] = [true, false].map(|joins| {
            let settings = format!("{FACTOR}=2 batchSerializationSettings.concatOn{option}Change={joins}");
            let step = model.session(&settings).step_graphs(Mode::Inference, &io(&model.inputs)).unwrap().remove(0);
            let work = || step.nodes().map(|(_, node)| node).filter(|node| node.primitive().is_some());
            assert!(work().all(|node| node.attributes().any(|(_, own, _)| own == key)), "{step}");
            let products = work().filter(|node| node.kind().name() == "matmul");
            products.map(|node| node.label().unwrap().to_owned()).collect::<Vec<_>>()
        });
        assert_eq!(joining, ["fc1", "fc1", "fc2", "fc2"], "{option}");
        assert_eq!(passing, ["fc1", "fc2", "fc1", "fc2"], "{option}");
    }
}

#[test]
fn slices_follow_the_plain_run_with_the_other_strategies() {
    let mut model = Model::new(&[4, 8], |g, x| {
        let x = g.linear("fc1", x, 8, 12)?;
        let x = g.tanh(x)?;
        let x = g.dropout(x, 0.25)?;
        g.set_placement(Placement::on_ipu(1).in_phase(1));
        g.linear("fc2", x, 12, 4)
    });
    let rows: Vec<_> = (0..16).map(|row| row * row % 7 % 4).collect();
    model.inputs.iter_mut().for_each(|(_, value)| *value = value.select_rows(&rows).unwrap());
    let run = |settings: &str| {
        let mut session = model.session(&format!("gradient_accumulation=4 {settings}"));
        (0..20)
            .for_each(|_| _ = session.train(&io(&model.inputs)).unwrap_or_else(|error| panic!("{settings}: {error}")));
        session.weights()
    };
    let expected = run("");
    for mode in ["Sharded", "Pipelined", "Phased"] {
        for lever in [
            "autoRecomputation=RecomputeAll",
            "batchSerializationSettings.concatOnVirtualGraphChange=false \
             batchSerializationSettings.concatOnPipelineStageChange=false \
             batchSerializationSettings.concatOnExecutionPhaseChange=false",
            "serialized_matmuls=fc*=output_channels:2",
        ] {
            let settings = format!("{SIM} num_ipus=2 execution_mode={mode} {FACTOR}=2 {lever}");
            let found = run(&settings);
            expected.iter().for_each(|(name, value)| assert_close(&settings, &found[name], value));
        }
    }
}

#[test]
fn a_marked_product_and_its_gradients_are_cut_along_the_same_size() {
    use SerialisationMode::{InputChannels, OutputChannels, ReducingDim};
    for (mode, sizes) in [(InputChannels, [2, 12, 18]), (ReducingDim, [4, 6, 18]), (OutputChannels, [6, 6, 12])] {
        let mut g = Case::new(DType::F32);
        let (a, b) = (g.w(&[5, 6, 12]), g.w(&[5, 12, 18]));
        let y = g.matmul(a, b).unwrap();
        g.serialise_matmul(y, Serialisation::new(mode, 3)).and_then(|()| g.conclude(&[y])).unwrap();
        let trial = Trial::new(g.graph(), &g.inputs);
        for (settings, expected) in [("", vec![sizes; 9]), ("enableSerializedMatmuls=false", vec![[6, 12, 18]; 3])] {
            let step = trial.session(settings).step_graphs(Mode::Training, &io(&g.inputs)).unwrap().remove(0);
            let products = step.nodes().filter(|(_, node)| matches!(node.primitive(), Some(Primitive::Contraction(_))));
            let found = products.map(|(_, node)| {
                let [a, b] = [0, 1].map(|at| &step.ty(node.inputs()[at]).unwrap().shape);
                let mut sizes = [a[1], a[2], b[2]];
                sizes.sort_unstable();
                sizes
            });
            assert_eq!(found.collect::<Vec<_>>(), expected, "{mode:?} {settings}");
        }
    }
}

#[test]
fn keep_precision_adds_the_pieces_in_f32() {
    // An f16 holds 2048 and 2050, but not 2049.
    let terms = Tensor::new([1, 3], &[2048.0_f32, 1.0, 1.0]).unwrap().cast(DType::F16).unwrap();
    let thirds = Serialisation::new(SerialisationMode::ReducingDim, 3);
    for (serialisation, expected) in [(thirds, 2048.0), (thirds.keep_precision(), 2050.0)] {
        let mut g = Case::new(DType::F16);
        let ones = Tensor::new([3, 1], &[1.0_f32; 3]).unwrap().cast(DType::F16).unwrap();
        let (a, b) = (g.given(terms.clone()), g.given(ones));
        let y = g.matmul(a, b).unwrap();
        g.serialise_matmul(y, serialisation).and_then(|()| g.output("y", y)).unwrap();
        for device in ["", SIM] {
            let outputs = Trial::new(g.graph(), &g.inputs).session(device).infer(&io(&g.inputs)).unwrap();
            assert_eq!(outputs["y"].scalars().next().unwrap().to_f64(), expected, "{device}");
        }
    }
}

#[test]
fn the_available_memory_reaches_a_product_and_its_gradients() {
    let model = Model::new(&[8, 8], |g, x| {
        let x = g.linear("fc1", x, 8, 16)?;
        let x = g.linear("fc2", x, 16, 4)?;
        let seen = g.reshape(x, [2, 16])?;
        g.set_available_memory(seen, 0.25).map(|()| x)
    });
    let step = model.session("").step_graphs(Mode::Training, &io(&model.inputs)).unwrap().remove(0);
    let products = step.nodes().map(|(_, node)| node).filter(|node| node.kind().name() == "matmul");
    let marked = products.filter(|node| node.attributes().any(|it| it == ("available_memory", "proportion", "0.25")));
    assert_eq!(marked.map(|node| node.label().unwrap()).collect::<Vec<_>>(), ["fc2"; 3]);
}

#[test]
fn less_available_memory_makes_one_product_take_less() {
    let [plain, limited] = [0.6, 0.0].map(|proportion| {
        let model = Model::new(&[256, 512], |g, x| {
            let x = g.linear("fc1", x, 512, 256)?;
            g.set_available_memory(x, proportion)?;
            g.linear("fc2", x, 256, 4)
        });
        model.memory("", Mode::Inference)[1]
    });
    assert!(limited < plain, "from {plain} to {limited}");
}

#[test]
fn mistakes_are_named_with_their_cures() {
    let mut model = Model::perceptron(6, 12);
    for (settings, words) in [
        (&*format!("{FACTOR}=4"), &["factor` is 4", "micro-batch of 6", "`x0`", "a divisor of 6"][..]),
        ("serialized_matmuls=fc1=output_channels:5", &["`fc1`", "factor 5", "12 columns", "a divisor of 12"]),
        ("serialized_matmuls=head=output_channels:2", &["`head`", "`fc1`, `fc2`"]),
    ] {
        let message = model.refusal(settings);
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
    let message = options("").set("serialized_matmuls", "fc1=columns:2").unwrap_err().to_string();
    assert!(message.contains("MODE:FACTOR") && message.contains("output_channels"), "{message}");

    model.inputs[1].1 = Tensor::new([6], &[0_i64, 1, 2, 3, 9, 0]).unwrap();
    for device in ["", SIM] {
        let mut session = model.session(&format!("{FACTOR}=3 {device}"));
        let (before, message) = (session.weights(), session.train(&io(&model.inputs)).unwrap_err().to_string());
        assert!(message.contains("label 9 in row 4") && session.weights() == before, "{message}");
    }

    let mut g = Case::new(DType::F32);
    let (matrix, vector) = (g.x(&[4, 4]), g.x(&[4]));
    let (y, halves) = (g.matmul(matrix, vector).unwrap(), Serialisation::new(SerialisationMode::ReducingDim, 2));
    for (result, words) in [
        (g.serialise_matmul(y, halves), "at least 2 axes"),
        (g.serialise_matmul(matrix, halves), "no matrix product made it"),
        (g.set_available_memory(y, 1.5), "from 0 to 1"),
    ] {
        assert!(result.unwrap_err().to_string().contains(words), "{words}");
    }
}
