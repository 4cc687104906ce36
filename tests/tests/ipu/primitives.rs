//! Each way in which a primitive other than a product is mapped: its numbers, its faults and its balance.

use poptorch_compiler::{Compiler, DType, Mode, Pool, ReducedAxes, Tensor, TensorId, TensorType};
use poptorch_program::ipu::{Action, Lifetime, TileProgram};
use poptorch_tests::{Built, Case, io};

use crate::agree::{TILES, Trial, options};

type Build = fn(&mut Case) -> Built;

fn concluded(dtype: DType, build: Build) -> Case {
    let mut g = Case::new(dtype);
    build(&mut g).and_then(|y| g.conclude(&[y])).unwrap();
    g
}

fn integers(g: &mut Case, values: &[i64]) -> TensorId {
    g.given(Tensor::new([values.len()], values).unwrap())
}

fn gather(g: &mut Case, shape: &[usize], indices: &[i64], axis: i64) -> Built {
    let (table, indices) = (g.w(shape), integers(g, indices));
    g.gather(table, indices, axis)
}

fn cross_entropy(g: &mut Case, classes: usize, labels: &[i64]) -> Built {
    let (scores, labels) = (g.w(&[labels.len(), classes]), integers(g, labels));
    g.cross_entropy(scores, labels)
}

fn mean(g: &mut Case, shape: &[usize], axes: &[i64]) -> Built {
    let x = g.w(shape);
    g.reduce_mean(x, axes, ReducedAxes::Drop)
}

fn on(g: &mut Case, shape: &[usize], op: impl FnOnce(&mut Case, TensorId) -> Built) -> Built {
    let x = g.w(shape);
    op(g, x)
}

#[test]
fn each_mapping_gives_the_cpus_numbers_and_the_models_counts() {
    let cases: &[(&str, Build)] = &[
        ("a table cut by rows", |g| gather(g, &[5003, 6], &[0, 5002, -1, 714, 715, 714, -5003, 2500], 0)),
        ("a table of one column", |g| gather(g, &[9001], &[9000, 0, 33, 33], 0)),
        ("a table cut along an inner axis", |g| gather(g, &[3, 2001, 2], &[2000, 0, -700, 0], 1)),
        ("a wide table", |g| gather(g, &[5, 3001], &[4, 0, 4], 0)),
        ("a small table with many indices", |g| gather(g, &[2, 5], &[[0, 1, -1]; 200].concat(), 0)),
        ("byte indices", |g| {
            let (table, indices) = (g.w(&[5003, 6]), g.given(Tensor::new([3], &[255_u8, 0, 200]).unwrap()));
            g.gather(table, indices, 0)
        }),
        ("padding of padding", |g| {
            let (x, bias) = (g.x(&[7, 4]), g.w(&[7]));
            g.pad(x, [0, 0, 1, 1]).and_then(|x| g.pad(x, [0, 1, 0, 1])).and_then(|x| g.add(x, bias))
        }),
        ("no indices", |g| gather(g, &[700, 3], &[], 0)),
        ("a long softmax", |g| on(g, &[2, 20_011], |g, x| g.softmax(x, 1))),
        ("a long softmax on an outer axis", |g| on(g, &[9001, 2], |g, x| g.log_softmax(x, 0))),
        ("a long softmax with masked scores", |g| {
            let mask = (0..9001).map(|at| if at % 3 == 0 { 0.0 } else { f64::NEG_INFINITY }.into());
            let (x, dtype) = (g.w(&[2, 9001]), g.values(&[]).dtype());
            let mask = g.given(Tensor::from_scalars(TensorType::new(dtype, [9001]), mask).unwrap());
            g.add(x, mask).and_then(|x| g.softmax(x, 1))
        }),
        ("many short softmaxes", |g| on(g, &[301, 7, 5], |g, x| g.softmax(x, 1))),
        ("many classes", |g| cross_entropy(g, 20_011, &[20_010, -100, 0])),
        ("many classes of log-probabilities", |g| {
            let (scores, labels) = (g.w(&[3, 9001]), integers(g, &[-100, 9000, 17]));
            g.nll(scores, labels)
        }),
        ("a mean of everything", |g| mean(g, &[60_001], &[0])),
        ("means of columns", |g| mean(g, &[9001, 3], &[0])),
        ("means of channels", |g| mean(g, &[9, 5, 31, 17], &[0, 2, 3])),
        ("a sum of nothing", |g| on(g, &[0, 50], |g, x| g.reduce_sum(x, [0], ReducedAxes::Drop))),
        ("an empty map", |g| on(g, &[3, 0], |g, x| g.tanh(x))),
        ("a scalar", |g| on(g, &[], |g, x| g.tanh(x))),
        ("halos", |g| on(g, &[1, 2, 61, 47], |g, x| g.pool(x, Pool::max(&[3, 3]).strides(&[2]).padding(1)))),
        ("an overhang", |g| on(g, &[1, 1, 2003], |g, x| g.pool(x, Pool::average(&[5]).strides(&[4]).ceil_mode()))),
    ];
    for &(case, build) in cases {
        for dtype in [DType::F32, DType::F16] {
            let g = concluded(dtype, build);
            let trial = Trial::new(g.graph(), &g.inputs);
            TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(&format!("{case} in {dtype}"), tiles)));
        }
    }
}

#[test]
fn faults_are_the_cpus_and_change_no_weight() {
    let cases: &[(&str, Build)] = &[
        ("index 5003 is out of range for an axis of size 5003", |g| gather(g, &[5003, 6], &[1, 5003], 0)),
        ("index -5004 is out of range", |g| gather(g, &[5003, 6], &[-5004], 0)),
        ("index 4294967296 is out of range", |g| gather(g, &[5003, 6], &[1 << 32], 0)),
        ("index 5 is out of range", |g| gather(g, &[5, 3001], &[5], 0)),
        ("label 20011 in row 1 is out of range", |g| cross_entropy(g, 20_011, &[3, 20_011])),
        ("label -1 in row 0 is out of range", |g| cross_entropy(g, 20_011, &[-1, 3])),
        ("label 10 in row 2 is out of range", |g| cross_entropy(g, 10, &[1, 3, 10])),
    ];
    for &(expected, build) in cases {
        let g = concluded(DType::F32, build);
        let trial = Trial::new(g.graph(), &g.inputs);
        let of_cpu = trial.session("").train(&io(&g.inputs)).unwrap_err().to_string();
        for tiles in TILES {
            let mut sim = trial.session(&format!("device=sim tiles_per_ipu={tiles}"));
            let (before, error) = (sim.weights(), sim.train(&io(&g.inputs)).unwrap_err().to_string());
            assert!(error.contains(expected) && of_cpu.contains(expected), "{tiles} tiles: {error}");
            assert_eq!(sim.weights(), before, "{expected}");
        }
    }
}

#[test]
fn a_tight_memory_proportion_slices_the_indices() {
    let indices: Vec<_> = (0..301).map(|at| at * at % 20_011).collect();
    let mut g = Case::new(DType::F32);
    gather(&mut g, &[20_011, 4], &indices, 0).and_then(|y| g.conclude(&[y])).unwrap();
    for (settings, expected) in [("", vec![]), ("available_memory_proportion=0=0.002", vec!["gather", "scatter_add"])] {
        let trial = Trial { settings, ..Trial::new(g.graph(), &g.inputs) };
        let program = trial.session("device=ipu-model").tile_program(Mode::Training, &[]).unwrap();
        let loops = program.moments().into_iter().filter(|step| matches!(step.action, Action::Serial(_)));
        assert_eq!(loops.map(|step| &*step.op).collect::<Vec<_>>(), expected);
        TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(settings, tiles)));
    }
}

#[test]
fn a_table_that_is_cut_by_rows_gives_its_values_bit_for_bit() {
    let specials = [-0.0, f64::NEG_INFINITY, f64::INFINITY, f64::NAN, -3.0];
    for dtype in [DType::F32, DType::F16, DType::I64, DType::Bool] {
        let values = (0..20_000).map(|at| specials[at % specials.len()].into());
        let table = Tensor::from_scalars(TensorType::new(dtype, [20_000]), values).unwrap();
        let (rows, mut g) = ([0, 19_996, 7002, 13_003, 4], Case::new(dtype));
        let (x, indices) = (g.given(table.clone()), integers(&mut g, &rows.map(|row| row as i64)));
        g.gather(x, indices, 0).and_then(|y| g.output("y", y)).unwrap();
        let outputs = Trial::new(g.graph(), &g.inputs).session("device=sim").infer(&io(&g.inputs)).unwrap();
        assert_eq!(outputs["y"].bytes(), table.select_rows(&rows).unwrap().bytes(), "{dtype}");
    }
}

#[test]
fn a_confident_loss_over_many_classes_keeps_its_digits() {
    let mut g = Case::new(DType::F32);
    let scores: Vec<_> = (0..20_000).map(|class| if class == 7 { 40.0_f32 } else { 0.0 }).collect();
    let (scores, labels) = (g.given(Tensor::new([1, 20_000], &scores).unwrap()), integers(&mut g, &[7]));
    g.cross_entropy(scores, labels).and_then(|loss| g.output("loss", loss)).unwrap();
    let outputs = Trial::new(g.graph(), &g.inputs).session("device=sim").infer(&io(&g.inputs)).unwrap();
    let (found, expected) = (outputs["loss"].scalars().next().unwrap().to_f64(), 19_999.0 * (-40.0_f64).exp());
    assert!((found / expected - 1.0).abs() < 1e-5, "{found} is not {expected}");
}

/// The program of a graph that may be far too large to run.
fn lowered(mode: Mode, build: Build) -> TileProgram {
    let g = concluded(DType::F32, build);
    let compiler = Compiler::new(g.graph().clone()).options(options("device=ipu-model"));
    compiler.optimizer(crate::agree::bold_optimizer()).build().unwrap().tile_program(mode, &[]).unwrap()
}

fn zeros(g: &mut Case, name: &str, shape: &[usize]) -> Built {
    g.weight(name, Tensor::zeros(TensorType::new(DType::F32, shape)).unwrap())
}

fn embedding(g: &mut Case, words: usize) -> Built {
    let (table, tokens) = (zeros(g, "table", &[words, 768])?, g.input("tokens", DType::I64, [512])?);
    g.gather(table, tokens, 0)
}

#[test]
fn large_tensors_are_spread_over_all_the_tiles() {
    let cases: &[(&str, Build)] = &[
        ("BERT's embedding", |g| embedding(g, 30_522)),
        ("GPT-2's embedding", |g| embedding(g, 50_257)),
        ("a softmax of few rows", |g| zeros(g, "x", &[16, 50_257]).and_then(|x| g.softmax(x, 1))),
        ("a cross-entropy of few rows", |g| {
            let (scores, labels) = (zeros(g, "x", &[16, 50_257])?, g.input("labels", DType::I64, [16])?);
            g.cross_entropy(scores, labels)
        }),
        ("an outer sum of small vectors", |g| {
            let (column, row) = (zeros(g, "column", &[1000, 1])?, zeros(g, "row", &[1000])?);
            g.add(column, row)
        }),
        ("a slice that lies on few tiles", |g| {
            let rows = zeros(g, "x", &[30_000, 1000]).and_then(|x| g.slice(x, [0], [600], [0], [1]))?;
            g.tanh(rows)
        }),
    ];
    for &(case, build) in cases {
        let program = lowered(Mode::Training, build);
        let large: Vec<_> =
            program.variables().filter(|(_, variable)| variable.ty.shape.elements() > 500_000).collect();
        assert!(!large.is_empty(), "{case}");
        for (_, variable) in large {
            let most = variable.mapping.elements_per_tile(1472).into_iter().max().unwrap() as f64;
            let fair = variable.ty.shape.elements() as f64 / 1472.0;
            assert!(most < 1.15 * fair, "{case}: a tile has {most} elements of {}, not {fair}", variable.name);
        }
    }
}

#[test]
fn a_chain_of_maps_runs_in_place_and_exchanges_nothing() {
    let mut g = Case::new(DType::F32);
    let (x, other) = (g.x(&[300, 70]), g.x(&[300, 70]));
    let y = g.tanh(x).and_then(|x| g.add(x, other)).and_then(|x| g.relu(x)).and_then(|x| g.neg(x));
    y.and_then(|y| g.output("y", y)).unwrap();
    let session = Trial::new(g.graph(), &g.inputs).session("device=ipu-model enable_fusion=false");
    assert_eq!(session.ipu_profile(Mode::Inference, &[]).unwrap().exchange_bytes(), 0);
    let program = session.tile_program(Mode::Inference, &[]).unwrap();
    let steps = program.moments().into_iter().filter(|step| matches!(step.action, Action::Compute(_))).count();
    let variables = program.lifetimes().into_iter().filter(|lifetime| *lifetime != Lifetime::Never).count();
    assert_eq!((steps, variables), (4, 4), "two inputs, one temporary and the output:\n{program}");
}
