//! Weights and buffers in the caller's memory, and weights that are compiled in.

use poptorch_compiler::{BufferMut, Builder, Compiler, DType, Error, Mode, Session, StepIo, StreamError, WeightsIo};

use crate::scale::{options, tensor, trainer, values};

/// `y = exp(w) * x + shift + fixed`, in which the last two are buffers.
fn session(settings: &str) -> Result<Session, Error> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [2])?;
    let w = g.weight("w", tensor(&[1], &[0.0]))?;
    let mut y = g.exp(w).and_then(|scale| g.mul(scale, x))?;
    for name in ["shift", "fixed"] {
        y = g.buffer(name, tensor(&[1], &[10.0])).and_then(|buffer| g.add(y, buffer))?;
    }
    g.output("y", y)?;
    Compiler::new(g.finish()).options(options(settings)).build()
}

fn y(session: &Session) -> Vec<f64> {
    values(&session.infer(&StepIo::new().input("x", &tensor(&[2], &[1.0, 2.0]))).unwrap()["y"])
}

fn table<'a>(names: &[&'a str], memory: &'a mut [f32]) -> WeightsIo<'a> {
    let mut host = WeightsIo::new();
    for (name, value) in names.iter().zip(memory.chunks_mut(1)) {
        host.register(name, BufferMut::new(&[1], value).unwrap()).unwrap();
    }
    host
}

#[test]
fn weights_move_only_when_copied() {
    let (mut session, mut memory) = (session("").unwrap(), [7.0; 2]);
    session.copy_weights_to_host(&mut table(&["shift", "w"], &mut memory)).unwrap();
    assert_eq!(memory, [10.0, 0.0]);
    memory[0] = 100.0;
    assert_eq!(y(&session), [21.0, 22.0]);
    session.copy_weights_to_device(&table(&["shift", "w"], &mut memory)).unwrap();
    assert_eq!((y(&session), session.cached_programs()), (vec![111.0, 112.0], 1));
}

#[test]
fn a_wrong_table_moves_nothing() {
    let (mut session, mut memory, mut long) = (session("").unwrap(), [7.0; 2], [7.0_f32; 2]);
    let mut host = table(&["shift"], &mut memory);
    host.register("w", BufferMut::new(&[2], &mut long).unwrap()).unwrap();
    assert!(matches!(session.copy_weights_to_host(&mut host), Err(Error::Stream(StreamError::Mismatch { .. }))));
    assert!(matches!(session.copy_weights_to_device(&host), Err(Error::WeightMismatch { .. })));
    assert!(matches!(session.copy_weights_to_host(&mut table(&["shift", "v"], &mut memory)), Err(Error::Graph(_))));
    assert_eq!((memory, y(&session)), ([7.0; 2], vec![21.0, 22.0]));
}

#[test]
fn only_the_listed_buffers_are_uploaded_apart() {
    let mut memory = [1.0, 100.0, 1000.0];
    let host = table(&["w", "shift", "fixed"], &mut memory);
    for settings in ["updatableNamedBuffers=shift", "updatableNamedBuffers=shift constantWeights=true"] {
        let mut session = session(settings).unwrap();
        assert_eq!(y(&session), [21.0, 22.0]);
        session.copy_named_buffers_to_device(&host).unwrap();
        assert_eq!(y(&session), [111.0, 112.0], "{settings}");
        let error = session.copy_named_buffers_to_device(&WeightsIo::new());
        assert_eq!(error, Err(StreamError::NotRegistered { name: "shift".into() }.into()));
    }
    assert_eq!(session("").unwrap().copy_named_buffers_to_device(&host), Err(Error::NoNamedBuffers));
    let message = session("updatableNamedBuffers=w").unwrap_err().to_string();
    assert_eq!(message, "the model has no buffer for `updatableNamedBuffers` named `w`; it has `shift`, `fixed`");
}

#[test]
fn constant_weights_are_folded_and_cannot_change() {
    let x = tensor(&[2], &[1.0, 2.0]);
    let [mut plain, mut folded] = [false, true].map(|on| session(&format!("constantWeights={on}")).unwrap());
    let ops = |session: &mut Session| session.profile(Mode::Inference, &StepIo::new().input("x", &x)).unwrap().len();
    assert_eq!((ops(&mut plain), ops(&mut folded)), (2, 1));
    let change = [("w", tensor(&[1], &[1.0]))].into_iter().collect();
    assert_eq!(folded.set_weights(&change), Err(Error::ConstantWeight { name: "w".into() }));
    folded.set_weights(&plain.weights()).unwrap();
    assert_eq!(y(&folded), [21.0, 22.0]);
    assert_eq!(trainer("constantWeights=true").build().unwrap_err(), Error::ConstantWeightsInTraining);
}
