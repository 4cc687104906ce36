//! Loops and conditionals.

use poptorch_compiler::{Builder, Compiler, DType, Dim, Mode, Options, ReducedAxes, Sgd, Tensor};

use crate::{assert_near, infer, session_for, step_io, values, wave};

fn flag(holds: bool) -> (&'static str, Tensor) {
    ("flag", Tensor::from_bools([], &[holds]).unwrap())
}

#[test]
fn a_recurrent_layer_with_an_open_batch_is_its_plain_loop() {
    const WIDTH: usize = 96;
    let mut g = Builder::new();
    let xs = g.input("xs", DType::F32, [3.into(), Dim::open("batch"), WIDTH.into()]).unwrap();
    let first = g.input("h", DType::F32, [Dim::open("batch"), WIDTH.into()]).unwrap();
    let last = g.repeat(3, &[first], |g, trip, carried| {
        let (x, h) = (g.gather(xs, trip, 0)?, g.linear("cell", carried[0], WIDTH, WIDTH)?);
        let sum = g.add(x, h)?;
        Ok(vec![g.tanh(sum)?])
    });
    g.output("y", last.unwrap()[0]).unwrap();
    let mut session = Compiler::new(g.finish()).options(Options::default().with_threads(2)).build().unwrap();
    // The largest batch is shared between the threads, and the last sees new weights.
    for (batch, is_reweighted) in [(0, false), (1, false), (200, false), (1, true)] {
        if is_reweighted {
            session.set_weights(&[("cell.bias", wave(&[WIDTH], 2.0))].into_iter().collect()).unwrap();
        }
        let [weight, bias] = ["cell.weight", "cell.bias"].map(|name| values(session.weight(name).unwrap()));
        let inputs = [("xs", wave(&[3, batch, WIDTH], 0.0)), ("h", wave(&[batch, WIDTH], 1.0))];
        let (xs, mut h) = (values(&inputs[0].1), values(&inputs[1].1));
        for trip in 0..3 {
            let next = |at: usize| {
                let (row, unit) = (at / WIDTH, at % WIDTH);
                let sum: f64 = (0..WIDTH).map(|k| h[row * WIDTH + k] * weight[unit * WIDTH + k]).sum();
                (xs[trip * h.len() + at] + sum + bias[unit]).tanh()
            };
            h = (0..h.len()).map(next).collect();
        }
        assert_near(&infer(&session, &inputs).unwrap(), &h, 1e-5);
    }
}

#[test]
fn a_loop_compiles_to_the_same_few_ops_however_many_trips_it_makes() {
    for trips in [0, 1, 10_000] {
        let mut g = Builder::new();
        let [a, b] = ["a", "b"].map(|name| g.input(name, DType::I64, [1]).unwrap());
        let last = g.repeat(trips, &[a, b], |g, trip, pair| Ok(vec![pair[1], g.add(pair[0], trip)?])).unwrap();
        let y = g.concat(&last, 0).unwrap();
        let session = session_for(g, y);
        let inputs = [("a", Tensor::new([1], &[5_i64]).unwrap()), ("b", Tensor::new([1], &[-3_i64]).unwrap())];
        let (a, b) = (0..trips).fold((5.0, -3.0), |(a, b), trip| (b, a + trip as f64));
        assert_eq!(infer(&session, &inputs).unwrap(), [a, b]);
        assert_eq!(session.step_graphs(Mode::Inference, &step_io(&inputs)).unwrap()[0].nodes().len(), 4);
    }
}

#[test]
fn loops_and_branches_nest_and_read_views_and_shapes_from_outside() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::Any, Dim::Any]).unwrap();
    let flipped = g.transpose(x, &[1, 0]).unwrap();
    let shape = g.shape(flipped).unwrap();
    let y = g.repeat(3, &[flipped], |g, outer, carried| {
        g.repeat(2, carried, |g, inner, carried| {
            let is_below = g.less(inner, outer)?;
            let ones = g.ones(DType::F32, shape)?;
            g.if_else(is_below, |g| Ok(vec![g.add(carried[0], flipped)?]), |g| Ok(vec![g.sub(ones, carried[0])?]))
        })
    });
    let y = g.transpose(y.unwrap()[0], &[1, 0]).unwrap();
    let inputs = [("x", wave(&[2, 3], 0.0))];
    let trips = || (0..3).flat_map(|outer| (0..2).map(move |inner| inner < outer));
    let plain = |x: f64| trips().fold(x, |y, is_below| if is_below { y + x } else { 1.0 - y });
    let expected: Vec<_> = values(&inputs[0].1).into_iter().map(plain).collect();
    g.output("y", y).unwrap();
    assert_near(&values(&g.graph().evaluate(&inputs).unwrap().outputs[0].1), &expected, 1e-6);
    assert_near(&infer(&Compiler::new(g.finish()).build().unwrap(), &inputs).unwrap(), &expected, 1e-6);
}

#[test]
fn only_the_branch_that_is_taken_can_fault() {
    for divisor_is_constant in [false, true] {
        let mut g = Builder::new();
        let holds = g.input("flag", DType::Bool, [0_usize; 0]).unwrap();
        let (six, zero) = (g.constant(Tensor::scalar(DType::I32, 6.0)), Tensor::scalar(DType::I32, 0.0));
        let zero = if divisor_is_constant { g.constant(zero) } else { g.buffer("zero", zero).unwrap() };
        let y = g.if_else(holds, |g| g.scope("ratio", |g| Ok(vec![g.div(six, zero)?])), |_| Ok(vec![six])).unwrap();
        let session = session_for(g, y[0]);
        let message = infer(&session, &[flag(true)]).unwrap_err();
        assert!(message.starts_with("`if` failed: `ratio`: an integer is divided by zero"), "{message}");
        assert_eq!(infer(&session, &[flag(false)]).unwrap(), [6.0]);
    }
}

#[test]
fn a_condition_on_shapes_guards_a_branch_that_does_not_fit_them() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::Any]).unwrap();
    let (length, two) = (g.shape(x).unwrap(), g.constant(Tensor::scalar(DType::I64, 2.0)));
    let is_long = g.less(two, length).unwrap();
    let y = g.if_else(is_long, |g| Ok(vec![g.unfold(x, 0, 3, 1)?]), |_| Ok(vec![x])).unwrap();
    let session = session_for(g, y[0]);
    let run = |x: &[f32]| infer(&session, &[("x", Tensor::new([x.len()], x).unwrap())]).unwrap();
    assert_eq!(run(&[1.0, 2.0]), [1.0, 2.0]);
    assert_eq!(run(&[1.0, 2.0, 3.0, 4.0]), [1.0, 2.0, 3.0, 2.0, 3.0, 4.0]);
}

#[test]
fn a_gradient_through_either_is_an_error_but_layers_behind_them_train() {
    for op in ["loop", "if"] {
        let mut g = Builder::new();
        let holds = g.input("flag", DType::Bool, [0_usize; 0]).unwrap();
        let [inner, outer] = ["inner", "outer"].map(|name| g.weight(name, Tensor::scalar(DType::F32, 2.0)).unwrap());
        let square = |g: &mut Builder| Ok(vec![g.mul(inner, inner)?]);
        let y = if op == "if" { g.if_else(holds, square, square) } else { g.repeat(2, &[inner], |g, _, _| square(g)) };
        let loss = g.mul(y.unwrap()[0], outer).unwrap();
        g.set_loss(loss).unwrap();
        let mut graph = g.finish();
        let mut session = Compiler::new(graph.clone()).optimizer(Sgd::new(0.25)).build().unwrap();
        let message = session.train(&step_io(&[flag(true)])).unwrap_err().to_string();
        assert!(message.starts_with(op) && message.contains("it has no gradient; freeze"), "{message}");

        graph.freeze(|name| name == "inner");
        let mut session = Compiler::new(graph).optimizer(Sgd::new(0.25)).build().unwrap();
        assert_eq!(session.train(&step_io(&[flag(true)])).unwrap(), 8.0);
        assert_eq!(values(session.weight("outer").unwrap()), [1.0]);
    }
}

#[test]
fn every_trip_and_every_op_draws_numbers_of_its_own() {
    let mut g = Builder::new();
    let draw = |g: &mut Builder| g.random_uniform(DType::F32, [1], 0.0..1.0);
    let history = g.zeros(DType::F32, [9]).unwrap();
    let history = g.repeat(3, &[history], |g, _, carried| {
        g.repeat(3, carried, |g, _, carried| {
            let parts = [g.slice(carried[0], [1], [9], [], [])?, draw(g)?];
            Ok(vec![g.concat(&parts, 0)?])
        })
    });
    let branch = |g: &mut Builder| Ok(vec![draw(g)?]);
    let holds = g.constant(Tensor::from_bools([], &[true]).unwrap());
    let parts = [history.unwrap()[0], g.if_else(holds, branch, branch).unwrap()[0], draw(&mut g).unwrap()];
    let y = g.concat(&parts, 0).unwrap();
    let session = session_for(g, y);
    let mut drawn = [infer(&session, &[]).unwrap(), infer(&session, &[]).unwrap()].concat();
    drawn.sort_by(f64::total_cmp);
    drawn.dedup();
    assert_eq!(drawn.len(), 22);
}

#[test]
fn a_dropout_in_a_loop_drops_only_in_training() {
    let mut g = Builder::new();
    let (ones, w) = (g.ones(DType::F32, [4]).unwrap(), g.weight("w", Tensor::scalar(DType::F32, 1.0)).unwrap());
    let kept = g.repeat(2, &[ones], |g, _, carried| Ok(vec![g.dropout(carried[0], 1.0)?])).unwrap();
    let count = g.reduce_sum(kept[0], [], ReducedAxes::Drop).unwrap();
    let loss = g.add(count, w).unwrap();
    g.set_loss(loss).unwrap();
    let mut session = Compiler::new(g.finish()).optimizer(Sgd::new(0.1)).build().unwrap();
    assert_eq!(session.evaluate(&step_io(&[])).unwrap().loss, 5.0);
    assert_eq!(session.train(&step_io(&[])).unwrap(), 1.0);
}

#[test]
fn a_body_follows_the_options_for_precision_or_refuses_them() {
    for (dtype, options, x, expected) in [
        (DType::F16, Options::default(), 16.0, Ok(vec![2.0])),
        (DType::F16, Options::default().with_stochastic_rounding(true), 16.0, Err("not yet available inside a loop")),
        (
            DType::F32,
            Options::default().with_floating_point_checks(true),
            -1.0,
            Err("in trip 0, `root`: it made a NaN"),
        ),
    ] {
        let mut g = Builder::new();
        let input = g.input("x", dtype, [0_usize; 0]).unwrap();
        let y = g.repeat(2, &[input], |g, _, x| g.scope("root", |g| Ok(vec![g.sqrt(x[0])?]))).unwrap();
        g.output("y", y[0]).unwrap();
        let session = Compiler::new(g.finish()).options(options).build().unwrap();
        match (infer(&session, &[("x", Tensor::scalar(dtype, x))]), expected) {
            (Err(message), Err(expected)) => assert!(message.contains(expected), "{message}"),
            (found, expected) => assert_eq!(found, expected.map_err(String::from)),
        }
    }
}

#[test]
fn threads_that_run_one_loop_at_once_do_not_mix() {
    let mut g = Builder::new();
    let x = g.input("x", DType::I64, [1]).unwrap();
    let y = g.repeat(500, &[x], |g, _, sum| Ok(vec![g.add(sum[0], x)?])).unwrap();
    let session = &session_for(g, y[0]);
    std::thread::scope(|scope| {
        for x in 1..=4_i64 {
            let inputs = [("x", Tensor::new([1], &[x]).unwrap())];
            scope.spawn(move || (0..20).for_each(|_| assert_eq!(infer(session, &inputs).unwrap(), [501.0 * x as f64])));
        }
    });
}
