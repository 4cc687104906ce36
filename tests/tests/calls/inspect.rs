//! Names, locations and attributes after compiling, and the compiled forms of the ops that reshape.

use poptorch_compiler::{Builder, Compiler, DType, Dim, Location, Mode, ReducedAxes, Sgd, Tensor, TensorType};

use crate::{assert_near, infer, session_for, step_io, values, wave};

#[test]
fn scopes_locations_and_attributes_reach_faults_profiles_and_the_steps_json() {
    let mut g = Builder::new();
    let index = g.input("index", DType::I64, [Dim::Any]).unwrap();
    let table = g.weight("table", wave(&[3], 0.0)).unwrap();
    g.set_location(Some(Location::new("model.py", 7)));
    g.set_attribute("owner", "team", "search");
    let y = g.scope("embedding", |g| g.gather(table, index, 0)).unwrap();
    let mut session = session_for(g, y);
    let [good, bad] = [2_i64, 3].map(|index| [("index", Tensor::new([1], &[index]).unwrap())]);
    let message = infer(&session, &bad).unwrap_err();
    assert!(message.starts_with("`embedding (model.py:7)`: index 3"), "{message}");
    assert_eq!(session.profile(Mode::Inference, &step_io(&good)).unwrap()[0].label, "embedding (model.py:7)");

    let step = session.step_graphs(Mode::Inference, &step_io(&good)).unwrap().remove(0);
    assert!(step.to_json().contains(r#""attributes":{"owner":{"team":"search"}}"#), "{}", step.to_json());
    assert_eq!(step.ty(step.tensor("y").unwrap()), Some(&TensorType::new(DType::F32, [1])));
    let model = session.graph(Mode::Inference).unwrap();
    assert!(model.tensor_names().eq(["index", "table", "y"]));
    assert_eq!(model.ty(model.tensor("y").unwrap()), None);
    assert!(session.graph(Mode::Training).is_err());
}

#[test]
fn a_session_with_no_ops_has_no_names() {
    let session = Compiler::new(Builder::new().finish()).build().unwrap();
    assert_eq!(session.graph(Mode::Inference).unwrap().tensor_names().count(), 0);
}

#[test]
fn a_slice_of_more_ones_than_32_bits_count_is_computed() {
    let mut g = Builder::new();
    let huge = g.ones(DType::F32, [1 << 17, 1 << 16]).unwrap();
    let y = g.slice(huge, [-1, -2], [i64::MAX; 2], [], []).unwrap();
    assert_eq!(infer(&session_for(g, y), &[]).unwrap(), [1.0; 2]);
}

#[test]
fn a_compiled_unfold_and_its_gradient_are_their_plain_loops() {
    for (length, size, step) in [(40, 5, 2), (41, 3, 7), (12, 4, 4), (9, 9, 1), (30, 7, 1)] {
        let count = (length - size) / step + 1;
        let (first, scales) = (wave(&[2, length, 3], 0.0), wave(&[2, count, 3, size], 1.0));
        let mut g = Builder::new();
        let (x, factors) = (g.weight("x", first.clone()).unwrap(), g.constant(scales.clone()));
        let y = g.unfold(x, 1, size, step).unwrap();
        let scaled = g.mul(y, factors).unwrap();
        let loss = g.reduce_sum(scaled, [], ReducedAxes::Drop).unwrap();
        g.set_loss(loss).unwrap();
        g.output("y", y).unwrap();
        let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(1.0)).build().unwrap();

        let (first, scales) = (values(&first), values(&scales));
        let source = |at: usize| {
            let (offset, channel, window, row) =
                (at % size, at / size % 3, at / size / 3 % count, at / size / 3 / count);
            (row * length + window * step + offset) * 3 + channel
        };
        assert_eq!(infer(&session, &[]).unwrap(), (0..scales.len()).map(|at| first[source(at)]).collect::<Vec<_>>());
        let mut expected = first;
        scales.iter().enumerate().for_each(|(at, scale)| expected[source(at)] -= scale);
        session.train(&step_io(&[])).unwrap();
        assert_near(&values(session.weight("x").unwrap()), &expected, 1e-5);
    }
}
