//! Streams, updates and assembling.

use poptorch_compiler::{Builder, DType, TensorId};
use poptorch_model::SimError;
use poptorch_primitive::{Assemble, Span};
use poptorch_program::Storage;

use super::{Built, checked, find, graph, input, lower, outline, ramp, simulate, tiles, try_lower, weight};

#[test]
fn inputs_load_late_and_outputs_store_early() {
    let graph = graph(|g| {
        let (a, b) = (input(g, "a", &[40])?, input(g, "b", &[40])?);
        input(g, "unread", &[3])?;
        let first = g.relu(a)?;
        g.output("first", first)?;
        let second = g.scope("mix", |g| g.add(first, b)).and_then(|x| g.neg(x))?;
        g.output("second", second)
    });
    let program = lower(&graph, &checked());
    assert_eq!(outline(&program), "load map store load map map store");
    let mut names: Vec<_> = program.variables().map(|(_, x)| &*x.name).collect();
    names.sort_unstable();
    assert_eq!(names, ["a", "b", "first", "mix", "second", "unread"]);
    assert_eq!(outline(&lower(&graph, &checked().with_synthetic_data(true))), "map map map");
}

#[test]
fn results_reach_their_places_whatever_they_are() {
    type Build = fn(&mut Builder, TensorId, TensorId, TensorId) -> Built;
    let cases: [(&str, Build, &str); 7] = [
        ("in place", |g, x, v, _| g.add(v, x).and_then(|next| g.update(v, next)), "load map"),
        (
            "in place through a transpose",
            |g, x, v, _| g.relu(x).and_then(|x| g.transpose(x, &[1, 0])).and_then(|next| g.update(v, next)),
            "load map",
        ),
        (
            "from its own transpose",
            |g, _, v, _| g.transpose(v, &[1, 0]).and_then(|x| g.neg(x)).and_then(|next| g.update(v, next)),
            "map copy",
        ),
        (
            "before the old value's last reader",
            |g, x, v, _| {
                g.add(v, x).and_then(|next| g.update(v, next))?;
                g.neg(v).and_then(|y| g.output("y", y))
            },
            "load map map store copy",
        ),
        ("a swap", |g, _, v, w| g.update(v, w).and_then(|()| g.update(w, v)), "copy copy"),
        (
            "sources as outputs",
            |g, x, v, _| g.output("y", x).and_then(|()| g.output("z", v)),
            "load copy store copy store",
        ),
        (
            "one tensor three times",
            |g, x, v, _| g.neg(x).and_then(|y| g.output("y", y).and(g.output("z", y)).and(g.update(v, y))),
            "load map copy store copy store",
        ),
    ];
    for (case, build, expected) in cases {
        let graph = graph(|g| {
            let (x, v) = (input(g, "x", &[6, 6])?, weight(g, "v", &[6, 6])?);
            let w = g.weight("w", poptorch_compiler::Tensor::new([6, 6], &[3.0_f32; 36])?)?;
            build(g, x, v, w)
        });
        assert_eq!(outline(&lower(&graph, &checked())), expected, "{case}");
    }
}

#[test]
fn a_fault_leaves_state_untouched() {
    let graph = graph(|g| {
        let (w, indices) = (weight(g, "w", &[2])?, g.input("indices", DType::I64, [4])?);
        let next = g.neg(w)?;
        g.update(w, next)?;
        g.gather(next, indices, 0).and_then(|y| g.output("y", y))
    });
    let program = try_lower(&graph, &checked()).unwrap();
    let ((sim, outcome), (w, variable)) = (simulate(&graph, &program), find(&program, &Storage::State("w".into())));
    assert!(matches!(outcome, Err(SimError::Fault { .. })), "{outcome:?}");
    assert_eq!(sim.read(w).unwrap(), ramp(&variable.ty));
}

#[test]
fn a_reshape_that_is_no_layout_copies_without_moving_anything() {
    let graph = graph(|g| {
        let flipped = weight(g, "w", &[16, 24]).and_then(|w| g.transpose(w, &[1, 0]))?;
        g.reshape(flipped, [-1]).and_then(|y| g.output("y", y))
    });
    let program = lower(&graph, &checked());
    let before = tiles(&program, "w");
    assert_eq!(tiles(&program, "y"), (0..16 * 24).map(|at| before[at % 16 * 24 + at / 16]).collect::<Vec<_>>());
    assert_eq!(poptorch_model::Profile::new(&program).exchange_bytes(), 0);
}

#[test]
fn assembling_fills_gaps_and_lets_the_last_part_win() {
    for (case, places) in [
        ("side by side", [Span::new(0, 40, 1), Span::new(40, 40, 1)]),
        ("with a gap, and reversed", [Span::new(79, 10, -1), Span::new(3, 40, 1)]),
        ("interleaved", [Span::new(0, 40, 2), Span::new(1, 40, 2)]),
        ("overlapping", [Span::new(0, 50, 1), Span::new(20, 30, 1)]),
        ("with an empty part", [Span::new(0, 0, 1), Span::new(0, 80, 1)]),
    ] {
        let graph = graph(|g| {
            let parts = [input(g, "a", &[places[0].count])?, input(g, "b", &[places[1].count])?];
            let assemble = Assemble::new([80], places.map(|span| vec![span]).into());
            g.primitive(assemble.into(), &parts).and_then(|y| g.output(case, y[0]))
        });
        lower(&graph, &checked());
    }
}
