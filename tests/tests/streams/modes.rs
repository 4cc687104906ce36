//! Output modes, iterations and input groups against a plain loop.

use poptorch_compiler::{
    Builder, Compiler, DType, Dim, Error, OptionError, Outputs, PassError, Returned, StepIo, StreamError, Tensor,
};
use poptorch_tests::{assert_close, io};

use crate::scale::{RATE, ROWS, W, data, model, options, pass, tensor, trainer, values};

/// Device iterations, accumulation, and the input group of each replica, with the options that say so.
const LAYOUTS: &[(usize, usize, &[usize], &str)] = &[
    (4, 1, &[0], ""),
    (4, 3, &[0], ""),
    (2, 2, &[0, 1, 2], ""),
    (2, 1, &[0, 0], "input_group_size=2"),
    (4, 2, &[0, 0, 1, 1, 2, 2], "input_group_size=2 input_cgt=Consecutive"),
    (4, 2, &[0, 1, 2, 0, 1, 2], "input_group_size=2 input_cgt=Orthogonal"),
];

/// The chunks that `mode` returns of `made`, which is indexed by micro-batch and then by replica.
fn returned(mode: &str, made: &[Vec<Vec<f64>>]) -> Vec<f64> {
    let flat = |micro_batch: &Vec<Vec<f64>>| micro_batch.concat();
    match mode {
        "All" => made.iter().flat_map(flat).collect(),
        "EveryN" => made.iter().skip(1).step_by(2).flat_map(flat).collect(),
        "Final" => flat(made.last().unwrap()),
        _ => made.iter().map(flat).reduce(|sum, next| sum.iter().zip(next).map(|(a, b)| a + b).collect()).unwrap(),
    }
}

fn assert_outputs(case: &str, outputs: &Outputs, mode: &str, made: &[Vec<Vec<f64>>]) {
    let y = returned(mode, made);
    assert_close(case, &outputs["y"], &tensor(&[y.len() / 2, 2], &y));
    let totals: Vec<f64> = y.chunks(2 * ROWS).map(|chunk| chunk.iter().sum()).collect();
    let shape = if totals.len() == 1 { vec![] } else { vec![totals.len()] };
    assert_close(case, &outputs["total"], &tensor(&shape, &totals));
}

#[test]
fn every_mode_and_layout_follows_a_plain_loop() {
    for &(iterations, accumulation, groups, grouping) in LAYOUTS {
        for mode in ["All", "EveryN", "Final", "Sum", "auto"] {
            let (replicas, count) = (groups.len(), groups.iter().max().unwrap() + 1);
            let mode_key = if mode == "auto" { String::new() } else { format!("output_mode={mode}") };
            let case = format!(
                "device_iterations={iterations} gradient_accumulation={accumulation} replication_factor={replicas} \
                 {grouping} {mode_key} output_return_period=2"
            );
            let mut session = trainer(&case).build().unwrap();

            // Inference and evaluation accumulate nothing.
            let given = data(iterations * count);
            let passes = |at: usize| groups.iter().map(|group| pass(&given, at * count + group, W)).collect::<Vec<_>>();
            let made: Vec<Vec<_>> =
                (0..iterations).map(|at| passes(at).into_iter().map(|pass| pass.y).collect()).collect();
            let reading = if mode == "auto" { "All" } else { mode };
            assert_outputs(&case, &session.infer(&io(&given)).unwrap(), reading, &made);
            let evaluation = session.evaluate(&io(&given)).unwrap();
            assert_outputs(&case, &evaluation.outputs, reading, &made);
            let loss: f64 = (0..iterations).flat_map(passes).map(|pass| pass.loss).sum();
            assert!((evaluation.loss - loss / (iterations * replicas) as f64).abs() < 1e-6, "{case}");

            let given = data(iterations * accumulation * count);
            let (mut w, mut loss, mut made) = (W, 0.0, Vec::new());
            for iteration in 0..iterations {
                let mut next = w;
                for at in iteration * accumulation..(iteration + 1) * accumulation {
                    let passes: Vec<_> = groups.iter().map(|group| pass(&given, at * count + group, w)).collect();
                    for pass in &passes {
                        (0..2).for_each(|at| next[at] -= RATE * pass.dw[at] / (accumulation * replicas) as f64);
                        loss += pass.loss / (iterations * accumulation * replicas) as f64;
                    }
                    made.push(passes.into_iter().map(|pass| pass.y).collect());
                }
                w = next;
            }
            let mut outputs = Outputs::new();
            assert!((session.train_into(&io(&given), &mut outputs).unwrap() - loss).abs() < 1e-6, "{case}");
            assert_outputs(&case, &outputs, if mode == "auto" { "Final" } else { mode }, &made);
            assert_close(&case, session.weight("w").unwrap(), &tensor(&[2], &w));

            let mut silent = trainer(&case).build().unwrap();
            assert!((silent.train(&io(&given)).unwrap() - loss).abs() < 1e-6, "{case}");
            assert_close(&case, silent.weight("w").unwrap(), &tensor(&[2], &w));
        }
    }
}

#[test]
fn a_tensor_returned_several_times_has_a_mode_under_each_name() {
    let overrides = [("all", Returned::All), ("some", Returned::Every(2)), ("sum", Returned::Sum)];
    let mut compiler = Compiler::new(model()).options(options("device_iterations=4 output_mode=Final"));
    for (name, returned) in overrides {
        compiler = compiler.anchor(name, "y").output_mode(name, returned);
    }
    let (session, given) = (compiler.build().unwrap(), data(4));
    let made: Vec<_> = (0..4).map(|at| vec![pass(&given, at, W).y]).collect();
    let mut outputs = Outputs::new();
    // The second step must not add to what the first left.
    for _ in 0..2 {
        session.infer_into(&io(&given), &mut outputs).unwrap();
        for (name, mode) in [("y", "Final"), ("all", "All"), ("some", "EveryN"), ("sum", "Sum")] {
            let y = returned(mode, &made);
            assert_close(name, &outputs[name], &tensor(&[y.len() / 2, 2], &y));
        }
    }
}

#[test]
fn constants_are_one_chunk_and_scalar_inputs_are_given_as_vectors() {
    let mut g = Builder::new();
    let x = g.input("x", DType::I8, Vec::<Dim>::new()).unwrap();
    let constant = g.constant(tensor(&[2], &[7.0, 8.0]));
    g.output("constant", constant).and_then(|()| g.output("x", x)).unwrap();
    let (graph, x) = (g.finish(), Tensor::new([3], &[100_i8, 100, 1]).unwrap());
    for (mode, expected) in [("All", x.clone()), ("Sum", Tensor::scalar(DType::I8, -55.0))] {
        let options = options(&format!("device_iterations=3 output_mode={mode}"));
        let session = Compiler::new(graph.clone()).options(options).build().unwrap();
        let outputs = session.infer(&StepIo::new().input("x", &x)).unwrap();
        assert_eq!((values(&outputs["constant"]), &outputs["x"]), (vec![7.0, 8.0], &expected), "{mode}");
    }
}

#[test]
fn layouts_that_cannot_run_are_refused() {
    let error =
        trainer("device_iterations=2 gradient_accumulation=2").build().unwrap().train(&io(&data(2))).unwrap_err();
    assert!(
        matches!(&error, Error::Stream(StreamError::Indivisible { name, chunks: 4, .. }) if name == "x"),
        "{error}"
    );
    for period in [0, 3] {
        let error = trainer("device_iterations=4").output_mode("y", Returned::Every(period)).build().unwrap_err();
        assert!(matches!(&error, Error::Stream(StreamError::Period { name, .. }) if name == "y"), "{error}");
    }
    for settings in ["device_iterations=4 output_mode=EveryN output_return_period=3", "input_group_size=2"] {
        assert!(matches!(trainer(settings).build(), Err(Error::Options(OptionError::Conflict { .. }))), "{settings}");
    }
    let huge = "device_iterations=2000000000 gradient_accumulation=2000000000 replication_factor=2000000000";
    assert!(matches!(trainer(huge).build(), Err(Error::Stream(StreamError::Counts { .. }))));
    let inference = Compiler::new(model()).options(options("gradient_accumulation=2")).build();
    assert_eq!(inference.unwrap_err(), Error::Pass(PassError::AccumulationInInference));
    let error = trainer("").output_mode("z", Returned::All).build().unwrap_err();
    assert_eq!(error.to_string(), "the model has no output named `z`; it has `y`, `total`");
}
