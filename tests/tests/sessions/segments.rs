//! Steps whose shapes depend on their data.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use poptorch_compiler::{
    Builder, Compiler, DType, Dim, Error, Graph, Mode, Options, ReducedAxes, Session, Sgd, StepIo, Tensor, TensorId,
};

fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

fn options(pairs: &[(&str, &str)]) -> Options {
    let mut options = Options::default();
    pairs.iter().for_each(|(key, value)| options.set(key, value).unwrap());
    options
}

/// As many of the first elements of `x` as `counted` has positive ones.
fn head(g: &mut Builder, x: TensorId, counted: TensorId) -> TensorId {
    let zero = g.constant(Tensor::scalar(DType::F32, 0.0));
    let count = g.less(zero, counted).and_then(|is| g.cast(is, DType::I64)).unwrap();
    let count = g.reduce_sum(count, [], ReducedAxes::Keep).unwrap();
    g.slice(x, [0], count, [], []).unwrap()
}

/// The output that `build` makes from `x` and `w * x`, where `w` starts as 2, and its sum as the loss.
fn model(build: impl FnOnce(&mut Builder, TensorId, TensorId) -> TensorId) -> Graph {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("n")]).unwrap();
    let scaled = g.weight("w", Tensor::scalar(DType::F32, 2.0)).and_then(|w| g.mul(w, x)).unwrap();
    let y = build(&mut g, x, scaled);
    let loss = g.reduce_sum(y, [], ReducedAxes::Drop).unwrap();
    g.output("y", y).and_then(|()| g.set_loss(loss)).unwrap();
    g.finish()
}

fn session(graph: Graph, pairs: &[(&str, &str)]) -> Session {
    Compiler::new(graph).optimizer(Sgd::new(0.25)).options(options(pairs)).build().unwrap()
}

fn infer(session: &Session, x: &[f32]) -> Tensor {
    session.infer(&StepIo::new().input("x", &vector(x))).unwrap()["y"].clone()
}

fn train(session: &mut Session, x: &[f32]) -> Result<f64, Error> {
    session.train(&StepIo::new().input("x", &vector(x)))
}

fn weight(session: &Session) -> f32 {
    session.weight("w").unwrap().values::<f32>().unwrap()[0]
}

#[test]
fn each_step_has_the_sizes_of_its_own_data_whatever_is_cached() {
    let graph = model(|g, _, scaled| {
        let first = head(g, scaled, scaled);
        head(g, scaled, first)
    });
    for capacity in ["1", "16"] {
        let session = session(graph.clone(), &[("max_cached_programs", capacity)]);
        for (x, expected) in [
            (&[1.0, 2.0, 3.0], &[2.0, 4.0, 6.0][..]),
            (&[1.0, -2.0, 3.0], &[2.0]),
            (&[1.0, 2.0, -3.0], &[2.0, 4.0]),
            (&[-1.0, -2.0, -3.0], &[]),
            (&[5.0, -2.0, 3.0], &[10.0]),
        ] {
            assert_eq!(infer(&session, x), vector(expected), "{x:?}");
            assert_eq!(graph.evaluate(&[("x", vector(x))]).unwrap().outputs[0].1, vector(expected), "{x:?}");
            let loss = session.evaluate(&StepIo::new().input("x", &vector(x))).unwrap().loss;
            assert_eq!(loss, f64::from(expected.iter().sum::<f32>()), "{x:?}");
        }
    }
}

#[test]
fn fifty_segments_are_one_cached_program_and_are_specialised_once() {
    let specialised = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&specialised);
    let graph = model(|g, _, scaled| {
        let y = (0..50).fold(scaled, |y, _| head(g, y, y));
        let counting = move |_: &mut poptorch_ir::Composer, y: &[TensorId]| {
            count.fetch_add(1, Relaxed);
            Ok(y.to_vec())
        };
        g.defer("count", "", &[y], 1, counting).unwrap()[0]
    });
    let session = session(graph, &[("max_cached_programs", "1")]);
    for x in [1.0, 2.0, 3.0] {
        assert_eq!(infer(&session, &[x, 1.0, -1.0]), vector(&[2.0 * x, 2.0]));
    }
    assert_eq!((session.cached_programs(), specialised.load(Relaxed)), (1, 1));
}

#[test]
fn later_segments_take_what_earlier_ones_made_and_independent_sizes_share_one() {
    let graph = model(|g, x, scaled| {
        let hidden = g.exp(scaled).unwrap();
        let sizes = [hidden, x].map(|counted| {
            let count = g.cast(counted, DType::I64).unwrap();
            g.reduce_max(count, [], ReducedAxes::Keep).unwrap()
        });
        let parts = sizes.map(|size| g.slice(hidden, [0], size, [], []).unwrap());
        g.concat(&parts, 0).unwrap()
    });
    let mut texts = Vec::new();
    let segmented = graph.specialise_in_segments(&[("x", vector(&[0.0; 3]).ty().clone())], |segment, _| {
        texts.extend((!segment.gives.is_empty()).then(|| segment.graph.to_string()));
        Ok::<_, Error>(Tensor::new([1], &[2_i64])?)
    });
    let last = segmented.unwrap().last.graph.to_string();
    assert!(texts.len() == 1 && texts[0].contains("exp") && !last.contains("exp"), "{texts:?}\n{last}");
}

#[test]
fn training_follows_the_weights_that_decide_the_sizes() {
    let mut session = session(model(|g, _, scaled| head(g, scaled, scaled)), &[]);
    session.prepare(Mode::Training, &StepIo::new().input("x", &vector(&[4.0, 8.0, -1.0]))).unwrap();
    // Two elements count while the weight is positive, and one after that.
    assert_eq!((train(&mut session, &[4.0, 8.0, -1.0]), weight(&session)), (Ok(24.0), -1.0));
    assert_eq!((train(&mut session, &[4.0, 8.0, -1.0]), weight(&session)), (Ok(-4.0), -2.0));
}

#[test]
fn micro_batches_must_agree_on_their_sizes_unless_they_are_given_one_by_one() {
    let pairs = [("gradient_accumulation", "2"), ("meanAccumulationAndReplicationReductionStrategy", "Running")];
    let mut session = session(model(|g, _, scaled| head(g, scaled, scaled)), &pairs);
    assert_eq!((train(&mut session, &[1.0, -1.0, 3.0, -1.0]), weight(&session)), (Ok(4.0), 1.5));
    let error = train(&mut session, &[1.0, -1.0, 3.0, 1.0]).unwrap_err().to_string();
    assert!(error.contains("gives [1] where micro-batch 1 gives [2]") && weight(&session) == 1.5, "{error}");
    let (a, b) = (vector(&[1.0, -1.0]), vector(&[2.0, 1.0]));
    let loss = session.train_micro_batches(&[&a, &b].map(|x| (StepIo::new().input("x", x), 1.0)));
    assert_eq!((loss, weight(&session)), (Ok(3.0), 1.0));
}

#[test]
fn device_iterations_train_unless_the_weights_decide_the_sizes() {
    let pairs = [("device_iterations", "2")];
    let mut by_data = session(model(|g, x, scaled| head(g, scaled, x)), &pairs);
    assert_eq!((train(&mut by_data, &[4.0, -1.0, 2.0, -1.0]), weight(&by_data)), (Ok(5.0), 0.5));
    let mut by_weight = session(model(|g, _, scaled| head(g, scaled, scaled)), &pairs);
    assert_eq!(train(&mut by_weight, &[4.0, -1.0, 2.0, -1.0]), Err(Error::SizesFromChangingState { name: "w".into() }));
    assert_eq!(infer(&by_weight, &[4.0, -1.0, 2.0, -1.0]), vector(&[8.0, 4.0]));
}

#[test]
fn the_sizes_and_the_step_see_the_same_random_numbers() {
    let graph = model(|g, _, scaled| {
        let dropped = g.dropout(scaled, 0.5).unwrap();
        let zero = g.constant(Tensor::scalar(DType::F32, 0.0));
        let is_kept = g.less(zero, dropped).unwrap();
        g.compress(dropped, is_kept, 0).unwrap()
    });
    let mut session = Compiler::new(graph).optimizer(Sgd::new(0.0)).build().unwrap();
    let (x, mut outputs, mut sizes) = (vector(&[1.0; 200]), poptorch_compiler::Outputs::new(), Vec::new());
    for _ in 0..6 {
        session.train_into(&StepIo::new().input("x", &x), &mut outputs).unwrap();
        let kept = outputs["y"].values::<f32>().unwrap();
        assert!((60..140).contains(&kept.len()) && kept.iter().all(|&value| value == 4.0), "{kept:?}");
        sizes.push(kept.len());
    }
    assert!(sizes.iter().any(|&size| size != sizes[0]), "{sizes:?}");
}

#[test]
fn a_dropout_in_a_body_drops_only_in_training_and_anew_on_each_trip() {
    let mut body = Builder::new();
    let [_, x] = ["trip", "x"].map(|name| body.input(name, DType::F32, [Dim::Rest]).unwrap());
    let (yes, dropped) = (body.constant(Tensor::scalar(DType::Bool, true)), body.dropout(x, 0.5).unwrap());
    body.output("goes on", yes).and_then(|()| body.output("dropped", dropped)).unwrap();
    let body = body.finish();
    let graph = model(|g, _, scaled| {
        let operands = [g.constant(Tensor::scalar(DType::Bool, true)), scaled, g.random_state().unwrap()];
        g.defer("loop", "", &operands, 1, move |g, x| g.iterate(&body, 2, x[0], &[], &x[1..2])).unwrap()[0]
    });
    let (mut session, mut outputs) = (session(graph, &[]), poptorch_compiler::Outputs::new());
    assert_eq!(infer(&session, &[1.0; 64]).values::<f32>().unwrap(), [2.0; 128]);
    session.train_into(&StepIo::new().input("x", &vector(&[1.0; 64])), &mut outputs).unwrap();
    let (first, second) = outputs["y"].values::<f32>().unwrap().split_at(64);
    assert!(first != second && first.contains(&0.0) && first.iter().all(|value| [0.0, 4.0].contains(value)));
}

#[test]
fn nothing_is_stored_for_such_a_model_and_ipus_refuse_it() {
    let (graph, folder) = (model(|g, x, scaled| head(g, scaled, x)), tempfile::tempdir().unwrap());
    let cache = [("enableEngineCaching", "true"), ("cachePath", folder.path().to_str().unwrap())];
    for (x, expected) in [([1.0, 2.0], &[2.0, 4.0][..]), ([1.0, -2.0], &[2.0])] {
        let session = session(graph.clone(), &cache);
        assert_eq!(infer(&session, &x), vector(expected));
        assert_eq!(session.save_executable(folder.path().join("saved"), &[]), Err(Error::SizesInExecutable));
    }
    let error = train(&mut session(graph, &[("device", "ipu-model")]), &[1.0]).unwrap_err().to_string();
    assert!(error.contains("depends on the data") && error.contains("CPU"), "{error}");
}
