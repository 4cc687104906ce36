//! The caller's own memory, timestamps and synthetic data.

use std::time::Instant;

use poptorch_compiler::{
    Buffer, BufferMut, Builder, Compiler, DType, Error, GraphError, Mode, OutputBuffers, Outputs, Returned, StepIo,
    StreamError, Tensor, TensorError, Timestamps, Transfer,
};
use poptorch_tests::io;

use crate::scale::{ROWS, data, model, options, tensor, trainer, values};

/// Aligned memory in which so many bytes fit after any small offset.
fn memory(bytes: usize) -> Tensor {
    Tensor::new([bytes + 8], &vec![0xAB_u8; bytes + 8]).unwrap()
}

#[test]
fn bytes_at_any_offset_give_the_same_results() {
    let given = data(4);
    for (mode, offset) in
        ["All", "EveryN", "Final", "Sum"].into_iter().flat_map(|mode| [0, 1, 2, 4].map(|at| (mode, at)))
    {
        let settings = format!("device_iterations=4 output_mode={mode} output_return_period=2");
        let mut expected = Outputs::new();
        trainer(&settings).build().unwrap().train_into(&io(&given), &mut expected).unwrap();

        let (x, y, total) = (&given[0].1, &expected["y"], &expected["total"]);
        let [mut raw_x, mut raw_y, mut raw_total] = [x, y, total].map(|tensor| memory(tensor.bytes().len()));
        let span = |tensor: &Tensor| offset..offset + tensor.bytes().len();
        raw_x.bytes_mut()[span(x)].copy_from_slice(x.bytes());
        let io = io(&given).input("x", Buffer::from_bytes(DType::F32, x.shape(), &raw_x.bytes()[span(x)]).unwrap());
        let mut buffers = OutputBuffers::new();
        for (name, like, raw) in [("total", total, &mut raw_total), ("y", y, &mut raw_y)] {
            buffers
                .set(name, BufferMut::from_bytes(DType::F32, like.shape(), &mut raw.bytes_mut()[span(like)]).unwrap());
        }
        trainer(&settings).build().unwrap().train_into(&io, &mut buffers).unwrap();
        for (like, raw) in [(y, raw_y), (total, raw_total)] {
            let mut wanted = memory(like.bytes().len());
            wanted.bytes_mut()[span(like)].copy_from_slice(like.bytes());
            assert_eq!(raw.bytes(), wanted.bytes(), "{mode} at {offset}");
        }
    }
}

#[test]
fn a_wrong_buffer_is_refused_before_anything_runs_however_many_steps_went_before() {
    let (mut session, given) = (trainer("device_iterations=2").build().unwrap(), data(2));
    session.train_into(&io(&given), &mut Outputs::new()).unwrap();
    let before = session.weights();
    let types = session.prepare(Mode::TrainingWithOutputs, &io(&given)).unwrap().outputs;
    assert!(types.iter().map(|(name, ty)| format!("{name} {ty}")).eq(["y f32[3,2]", "total f32[]"]));

    for (name, dtype, shape, message) in [
        ("y", DType::F32, &[2 * ROWS, 2][..], "`y` is f32[3,2] but its buffer is f32[6,2]"),
        ("y", DType::F32, &[2, ROWS], "`y` is f32[3,2] but its buffer is f32[2,3]"),
        ("y", DType::I32, &[ROWS, 2], "`y` is f32[3,2] but its buffer is i32[3,2]"),
        ("z", DType::F32, &[ROWS, 2], "there is a buffer for `z`"),
        ("total", DType::F32, &[], "output `y` has no buffer; give one of f32[3,2]"),
    ] {
        let (mut total, mut bytes) = ([9.0_f32], vec![9; 4 * shape.iter().product::<usize>()]);
        let buffers = OutputBuffers::new().output("total", BufferMut::new(&[], &mut total).unwrap());
        let mut buffers = buffers.output(name, BufferMut::from_bytes(dtype, shape, &mut bytes).unwrap());
        let error = session.train_into(&io(&given), &mut buffers).unwrap_err();
        assert!(matches!(error, Error::Stream(_)) && error.to_string().starts_with(message), "{error}");
        assert!(total == [9.0] && bytes.iter().all(|&byte| byte == 9), "{message}");
    }
    let doubles = given[0].1.cast(DType::F64).unwrap();
    let error = session.train(&io(&given).input("x", &doubles)).unwrap_err();
    assert!(matches!(error, Error::Graph(GraphError::InputMismatch { .. })), "{error}");
    assert!(matches!(Buffer::from_bytes(DType::F32, &[2], &[0; 7]), Err(TensorError::ByteCount { expected: 8, .. })));
    assert_eq!(session.weights(), before);
}

#[test]
fn an_input_and_an_output_of_one_name_have_sizes_of_their_own_in_each_step() {
    let graph = "%x = input f32[n]\n%y = neg %x\noutput x %y".parse().unwrap();
    let session = Compiler::new(graph).options(options("device_iterations=2 output_mode=Final")).build().unwrap();
    for (given, expected) in [(&[1.0, 2.0][..], &[-2.0][..]), (&[1.0, 2.0, 3.0, 4.0], &[-3.0, -4.0]), (&[], &[])] {
        let x = tensor(&[given.len()], given);
        assert_eq!(values(&session.infer(&StepIo::new().input("x", &x)).unwrap()["x"]), expected);
    }
    let scalar = tensor(&[], &[1.0]);
    let error = session.infer(&StepIo::new().input("x", &scalar)).unwrap_err();
    assert!(matches!(error, Error::Stream(StreamError::Indivisible { chunks: 2, .. })), "{error}");
}

#[test]
fn empty_tensors_pass_in_every_mode() {
    for (mode, totals) in [("All", 4), ("EveryN", 2), ("Final", 2), ("Sum", 2)] {
        let settings = format!("device_iterations=2 replication_factor=2 output_mode={mode} output_return_period=2");
        let session = Compiler::new(model()).options(options(&settings)).build().unwrap();
        let io = StepIo::new().input("x", Buffer::from_bytes(DType::F32, &[0, 2], &[]).unwrap());
        let outputs = session.infer(&io).unwrap();
        assert_eq!((&outputs["y"], values(&outputs["total"])), (&tensor(&[0, 2], &[]), vec![0.0; totals]), "{mode}");
    }
}

#[test]
fn timestamps_are_one_for_each_request_and_in_order() {
    let compiler = trainer("device_iterations=4 gradient_accumulation=2").output_mode("y", Returned::Every(2));
    let (mut session, given, times) = (compiler.build().unwrap(), data(8), Timestamps::new());
    // The second step replaces the first one's lists.
    for _ in 0..2 {
        let before = Instant::now();
        session.train_into(&io(&given).timed(&times), &mut Outputs::new()).unwrap();
        let [asked, had] = [Transfer::InputRequested, Transfer::InputComplete].map(|event| times.get(event, "x"));
        let [made, sent] = [Transfer::OutputRequested, Transfer::OutputComplete].map(|event| times.get(event, "y"));
        assert_eq!([asked.len(), had.len(), made.len(), sent.len()], [8, 8, 4, 4]);
        assert_eq!(times.get(Transfer::OutputComplete, "total").len(), 1);
        let pair = |at: usize| [asked[2 * at], had[2 * at], asked[2 * at + 1], had[2 * at + 1], made[at], sent[at]];
        assert!([before].into_iter().chain((0..4).flat_map(pair)).chain([Instant::now()]).is_sorted());
        // A clock of whole milliseconds would give these micro-batches no time at all.
        assert!((0..4).all(|at| sent[at] > asked[2 * at]));
    }
}

#[test]
fn synthetic_data_is_made_once_from_the_seed_and_replaces_the_callers() {
    const COUNT: usize = 4000;
    let mut g = Builder::new();
    for (name, dtype) in [("a", DType::F32), ("b", DType::F32), ("labels", DType::I64)] {
        g.input(name, dtype, [COUNT]).and_then(|input| g.output(name, input)).unwrap();
    }
    let (graph, ignored) = (g.finish(), tensor(&[2 * COUNT], &[7.0; 2 * COUNT]));
    let run = |data: &str, seed: u64, io: &StepIo| {
        let options = options(&format!("device_iterations=2 syntheticDataMode={data} random_seed={seed}"));
        Compiler::new(graph.clone()).options(options).build().unwrap().infer(io)
    };
    for (data, mean, variance) in [("Zeros", 0.0, 0.0), ("RandomNormal", 0.0, 1.0), ("RandomUniform", 0.5, 1.0 / 12.0)]
    {
        let outputs = run(data, 1, &StepIo::new()).unwrap();
        let a = values(&outputs["a"]);
        assert_eq!(a[..COUNT], a[COUNT..], "{data}");
        let moment = |power| a.iter().map(|value| (value - mean).powi(power)).sum::<f64>() / a.len() as f64;
        assert!(moment(1).abs() < 0.05 && (moment(2) - variance).abs() <= 0.1 * variance, "{data}");
        assert!(values(&outputs["labels"]).iter().all(|&label| label == 0.0), "{data}");
        assert_eq!(run(data, 1, &StepIo::new().input("a", &ignored)).unwrap(), outputs, "{data}");
        let is_random = data != "Zeros";
        assert_eq!(run(data, 2, &StepIo::new()).unwrap() != outputs, is_random, "{data}");
        assert_eq!(outputs["a"] != outputs["b"], is_random, "{data}");
    }
    assert!(matches!(run("Off", 1, &StepIo::new()), Err(Error::Graph(GraphError::MissingInput { .. }))));
}
