//! Saving and loading.

use std::fs;
use std::path::Path;

use poptorch_compiler::{
    AdamW, Anchor, Attribute, Attributes, Builder, CallError, Compiler, Custom, CustomOp, DType, Error,
    ExecutableError, InstructionSet, Mode, OpVersion, Optimizer, Options, ParameterGroup, RmsProp, Session, Sgd,
    StepIo, Tensor, TensorType, TensorView, TensorViewMut, executable_metadata,
};
use poptorch_tests::{Classifier, floats, io};
use tempfile::tempdir;

use crate::{Progress, files, infer, line, ones};

/// `line(0.5)` with SGD, prepared for inference and training on one row. Its metadata is `version 1`.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/version-1.poptorch");

fn save(compiler: Compiler, modes: &[Mode], path: &Path) {
    let mut session = compiler.build().unwrap();
    modes.iter().for_each(|&mode| _ = session.prepare(mode, &StepIo::new().input("x", &ones(1))).unwrap());
    session.save_executable(path, b"version 1").unwrap();
}

fn load_error(session: &mut Session, path: &Path) -> ExecutableError {
    let Err(Error::Executable(error)) = session.load_executable(path) else { panic!("it is not refused") };
    assert_eq!(session.cached_programs(), 0);
    error
}

#[test]
fn a_version_1_file_loads_and_gives_the_right_results() {
    let progress = Progress::default();
    let mut session = line(0.5).optimizer(Sgd::new(0.5)).options(progress.watch(Options::default())).build().unwrap();
    assert_eq!(executable_metadata(VERSION_1).unwrap(), b"version 1");
    assert_eq!(session.load_executable(VERSION_1).unwrap(), b"version 1");
    assert_eq!(infer(&session, 1), [2.5, 2.5]);
    // The gradient of the mean of two squares is y itself.
    assert_eq!(session.train(&StepIo::new().input("x", &ones(1))).unwrap(), 6.25);
    assert_eq!(session.weight("w").unwrap().values::<f32>().unwrap(), [0.75, 1.75]);
    assert!(!progress.has_seen_passes());

    assert_eq!(infer(&session, 2), [1.25; 4]);
    assert!(progress.has_seen_passes());
}

#[test]
fn loaded_programs_compute_the_same_bits_as_compiled_ones() {
    let (folder, default) = (tempdir().unwrap(), Options::default);
    let path = folder.path().join("model");
    let (perceptron, convolutional) = (Classifier::perceptron(6, 8), Classifier::convolutional(8, 2));
    for (case, model, options) in [
        ("convolutional", &convolutional, default()),
        ("accumulating", &perceptron, default().with_gradient_accumulation(2).with_device_iterations(2)),
        ("checked", &perceptron, default().with_floating_point_checks(true).with_automatic_loss_scaling(true)),
    ] {
        let (batch, progress) = (model.batch(8, 0), Progress::default());
        let results = |session: &mut Session| {
            let losses = [(); 3].map(|()| session.train(&io(&batch)).unwrap());
            (losses, session.evaluate(&io(&batch)).unwrap(), session.infer(&io(&batch)).unwrap(), session.weights())
        };
        // Neither the learning rate nor the machine is part of an executable.
        let elsewhere = options.clone().with_threads(3).with_instruction_set(InstructionSet::Portable);
        let mut saver = model.session_with(AdamW::new(0.5), elsewhere);
        results(&mut saver);
        saver.save_executable(&path, &[]).unwrap();

        let mut loader = model.session(progress.watch(options.clone()));
        loader.load_executable(&path).unwrap();
        assert_eq!(results(&mut loader), results(&mut model.session(options)), "{case}");
        assert!(!progress.has_seen_passes(), "{case}");
    }
}

#[test]
fn half_precision_random_numbers_and_odd_constants_survive() {
    let odd = [f32::from_bits(0xffc0_1234), -0.0, f32::INFINITY];
    let build = || {
        let mut g = Builder::new();
        let x = g.input("a \"name\"\n", DType::F16, [64]).unwrap();
        let square = g.mul(x, x).unwrap();
        let (constant, indices) = (Tensor::new([3], &odd).unwrap(), g.input("at", DType::I64, [3]).unwrap());
        let constant = g.constant(constant);
        let picked = g.gather(constant, indices, 0).unwrap();
        g.output("square", square).and_then(|()| g.output("picked", picked)).unwrap();
        Compiler::new(g.finish()).options(Options::default().with_stochastic_rounding(true)).build().unwrap()
    };
    let (x, at) = (floats(DType::F16, &[64], 0), Tensor::new([3], &[0_i64, 1, 2]).unwrap());
    let (io, folder) = (StepIo::new().input("a \"name\"\n", &x).input("at", &at), tempdir().unwrap());
    let (saver, mut loader, path) = (build(), build(), folder.path().join("model"));
    let expected = saver.infer(&io).unwrap();
    saver.save_executable(&path, &[]).unwrap();
    loader.load_executable(&path).unwrap();
    let found = loader.infer(&io).unwrap();
    assert_eq!(found["square"], expected["square"]);
    assert!(found["picked"].values::<f32>().unwrap().iter().map(|value| value.to_bits()).eq(odd.map(f32::to_bits)));
}

/// Multiplies by its version.
struct Scale(u32);

impl CustomOp for Scale {
    fn version(&self) -> OpVersion {
        OpVersion::new("test", "scale", self.0)
    }

    fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
        Ok(inputs.to_vec())
    }

    fn run(&self, inputs: &[TensorView], outputs: &mut [TensorViewMut], _: &Attributes) -> Result<(), CallError> {
        let pairs = outputs[0].values_mut::<f32>()?.iter_mut().zip(inputs[0].values::<f32>()?);
        pairs.for_each(|(y, x)| *y = x * self.0 as f32);
        Ok(())
    }
}

#[test]
fn a_loop_of_custom_ops_loads_only_with_the_same_version_of_them() {
    let compiler = |version| {
        let mut g = Builder::new();
        g.registry_mut().add_op(Scale(version)).unwrap();
        let x = g.input("x", DType::F32, [1, 2]).unwrap();
        let y = g.repeat(3, &[x], |g, _, carried| g.custom(Custom::new("test", "scale", 5), carried)).unwrap();
        g.output("y", y[0]).unwrap();
        Compiler::new(g.finish())
    };
    let (folder, mut session) = (tempdir().unwrap(), compiler(2).build().unwrap());
    let path = folder.path().join("model");
    save(compiler(2), &[Mode::Inference], &path);
    session.load_executable(&path).unwrap();
    assert_eq!((infer(&session, 1), session.cached_programs()), (vec![8.0; 2], 1));
    let error = load_error(&mut compiler(3).build().unwrap(), &path).to_string();
    assert!(error.contains("custom op `test.scale:2` is registered there and absent here"), "{error}");
}

#[test]
fn a_file_made_for_another_session_is_refused_with_the_difference() {
    let sgd = || Sgd::new(0.1);
    let trained_by = |optimizer: Optimizer| line(0.5).optimizer(optimizer);
    let usual = || trained_by(sgd().into());
    let scaled = |scale| trained_by(sgd().loss_scaling(Attribute::variable(scale)).into());
    let adaptive = || Options::default().with_automatic_loss_scaling(true);
    let other_model = Compiler::new(Classifier::perceptron(2, 4).graph).optimizer(sgd());
    for (saver, loader, expected) in [
        (usual(), line(0.25).optimizer(sgd()), "the hash of the model's constants is"),
        (usual(), other_model, "weight `w` is f32[2] there and absent here"),
        (usual(), line(0.5), "an optimizer is present there and absent here"),
        (usual(), trained_by(RmsProp::new(0.1).into()), "the optimizer's type is"),
        (usual(), trained_by(sgd().momentum(0.5).into()), "the optimizer's momentum is 0 there and 0.5 here"),
        (usual(), trained_by(sgd().group(ParameterGroup::new(["w"])).into()), "group 0 is absent there and w here"),
        (usual(), trained_by(Optimizer::from(sgd()).with_max_grad_norm(2.0)), "max_grad_norm is absent there and 2"),
        (scaled(2.0).options(adaptive()), scaled(4.0).options(adaptive()), "first loss scale is 2 there and 4 here"),
        (
            usual().anchor("a", "Gradient___w"),
            usual().anchor("a", Anchor::Named("UpdatedVar___w".into())),
            "anchor `a` is Gradient there and Updated here",
        ),
        (
            usual(),
            usual().options(Options::default().with_gradient_accumulation(2)),
            "option `gradient_accumulation` is the default there and 2 here",
        ),
    ] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("model");
        save(saver, &[Mode::Inference, Mode::TrainingWithOutputs], &path);
        let error = load_error(&mut loader.build().unwrap(), &path);
        assert!(matches!(error, ExecutableError::Mismatch { .. }) && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn every_cut_and_every_flipped_byte_is_noticed() {
    let (folder, bytes) = (tempdir().unwrap(), fs::read(VERSION_1).unwrap());
    let (path, mut session) = (folder.path().join("model"), line(0.5).optimizer(Sgd::new(0.5)).build().unwrap());
    let mut error_for = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = load_error(&mut session, &path);
        // Overwriting a file makes some file systems wait for the disk.
        fs::remove_file(&path).unwrap();
        error
    };
    for at in 0..bytes.len() {
        assert!(matches!(error_for(&bytes[..at]), ExecutableError::Corrupt { .. }), "cut at {at}");
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x80;
        match (at, error_for(&flipped)) {
            (0..8, ExecutableError::NotAnExecutable { .. }) => {}
            (8..12, ExecutableError::FormatVersion { known: 1, .. }) => {}
            (12.., ExecutableError::Corrupt { .. }) => {}
            (_, error) => panic!("flipped at {at}: {error}"),
        }
    }
    assert!(matches!(load_error(&mut session, &folder.path().join("absent")), ExecutableError::Read { .. }));
}

#[test]
fn a_save_that_fails_leaves_nothing() {
    let (folder, session) = (tempdir().unwrap(), line(0.5).build().unwrap());
    assert_eq!(session.save_executable(folder.path().join("a"), &[]), Err(ExecutableError::NothingCompiled.into()));
    infer(&session, 1);
    let result = session.save_executable(folder.path().join("absent/a"), &[]);
    assert!(matches!(result, Err(Error::Executable(ExecutableError::Write { .. }))));
    assert!(files(folder.path()).is_empty());
}
