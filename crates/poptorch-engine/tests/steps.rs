//! Hand-built programs, run through the engine's public interface.

use std::hint::black_box;
use std::num::NonZeroUsize;

use poptorch_engine::{Engine, EngineError, Executable, Iterations};
use poptorch_hostio::{Batching, Returned};
use poptorch_kernels::Cpu;
use poptorch_primitive::{Computation, Expr, Fault, Gather, Layout, Map, Primitive, Reduce, Reduction, Term};
use poptorch_program::{ComputeSet, Cut, Operand, Partition, ProgramBuilder, Storage, VariableId};
use poptorch_tensor::{DType, Tensor, TensorType};

const LENGTH: usize = 1000;

/// A program on vectors of `LENGTH` elements, whose sets are each cut into seven blocks.
#[derive(Default)]
struct Vectors {
    program: ProgramBuilder,
    types: Vec<TensorType>,
}

impl Vectors {
    fn variable(&mut self, storage: Storage, dtype: DType) -> VariableId {
        self.types.push(TensorType::new(dtype, [LENGTH]));
        self.program.variable(storage, TensorType::new(dtype, [LENGTH]))
    }

    fn push(&mut self, label: &str, primitive: Primitive, inputs: &[VariableId], output: VariableId) {
        let types = inputs.iter().map(|input| self.types[input.index()].clone()).collect();
        let computation = Computation::new(primitive, types).unwrap();
        let operands = inputs.iter().chain([&output]).zip(computation.operands());
        let operands = operands.map(|(&variable, ty)| Operand::new(variable, Layout::row_major(&ty.shape))).collect();
        let partition = Partition::new(computation.space().iter().map(|axis| Cut::new(axis.size, 7, 1)));
        self.program.push(ComputeSet::new(label, computation, operands, partition));
    }

    fn map(&mut self, term: Term, input: VariableId, output: VariableId) {
        self.push("map", Map::new([LENGTH], Expr::new(&[DType::F32], &[term]).unwrap()).into(), &[input], output);
    }

    /// The engine is gone by the time that the executable runs.
    fn load(self, threads: usize) -> Executable {
        let engine = Engine::new(NonZeroUsize::new(threads).unwrap(), Cpu::detect()).unwrap();
        engine.load(self.program.finish().unwrap()).unwrap()
    }
}

fn vector(element: impl Fn(usize) -> f32) -> Tensor {
    Tensor::new([LENGTH], &(0..LENGTH).map(element).collect::<Vec<_>>()).unwrap()
}

/// `y = term(…term(x))`, `depth` times over.
fn chain(depth: usize, term: impl Fn() -> Term, threads: usize) -> (Executable, VariableId, VariableId) {
    let mut vectors = Vectors::default();
    let x = vectors.variable(Storage::Input("x".into()), DType::F32);
    let y = (1..=depth).fold(x, |input, at| {
        let output =
            vectors.variable(if at < depth { Storage::Scratch } else { Storage::Output("y".into()) }, DType::F32);
        vectors.map(term(), input, output);
        output
    });
    (vectors.load(threads), x, y)
}

fn apply((executable, x, y): &(Executable, VariableId, VariableId), input: &Tensor) -> Tensor {
    let mut output = vector(|_| f32::NAN);
    let mut step = executable.step().unwrap();
    step.bind(*x, input.bytes()).unwrap();
    step.bind_mut(*y, output.bytes_mut()).unwrap();
    step.run().unwrap();
    output
}

#[test]
fn many_callers_share_an_executable_whose_arena_is_reused() {
    for threads in [1, 2, 5] {
        let chain = chain(40, || Term::arg(0) + 1.0, threads);
        assert!(chain.0.workspace_bytes() < 20 * LENGTH * 4 + threads * (64 << 10));
        assert_eq!(chain.0.peak_bytes(), chain.0.workspace_bytes() + 2 * LENGTH * 4);
        std::thread::scope(|scope| {
            for caller in 0..3 {
                let chain = &chain;
                scope.spawn(move || {
                    for start in (0..10).map(|step| caller * 100 + step) {
                        let output = apply(chain, &vector(|at| (start + at) as f32));
                        assert_eq!(output, vector(|at| (start + at + 40) as f32), "{threads} threads");
                    }
                });
            }
        });
    }
}

#[test]
fn each_partial_sum_goes_to_its_own_place() {
    let mut vectors = Vectors::default();
    let x = vectors.variable(Storage::Input("x".into()), DType::F32);
    let y = vectors.variable(Storage::Output("y".into()), DType::F32);
    vectors.push("sum", Reduce::new(Reduction::Sum, &[0], Expr::identity(DType::F32)).into(), &[x], y);
    let sums = apply(&(vectors.load(3), x, y), &vector(|_| 1.0));
    assert_eq!(sums.values::<f32>().unwrap()[..7], [142.0, 143.0, 143.0, 143.0, 143.0, 143.0, 143.0]);
    assert!(sums.values::<f32>().unwrap()[7].is_nan());
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn subnormals_are_zero_during_a_step_and_only_then() {
    for (case, input, factor) in [("a result", f32::MIN_POSITIVE, 0.5), ("an operand", f32::MIN_POSITIVE / 2.0, 8.0)] {
        let chain = chain(1, || Term::arg(0) * factor, 3);
        for _ in 0..50 {
            assert_eq!(apply(&chain, &vector(|_| input)), vector(|_| 0.0), "{case}");
        }
        assert_ne!((black_box(input) * black_box(factor as f32)).to_bits(), 0, "{case}");
    }
}

#[test]
fn the_first_fault_is_reported_and_later_sets_do_not_run() {
    let mut vectors = Vectors::default();
    let table = vectors.variable(Storage::Constant(vector(|at| at as f32)), DType::F32);
    let indices = vectors.variable(Storage::Input("indices".into()), DType::I64);
    let found = vectors.variable(Storage::Scratch, DType::F32);
    let state = vectors.variable(Storage::State("w".into()), DType::F32);
    vectors.push("lookup", Gather::new(0).into(), &[table, indices], found);
    vectors.map(Term::arg(0) + 1.0, found, state);
    let (executable, mut w) = (vectors.load(3), vector(|_| -1.0));
    let run = |first_bad: i64, w: &mut Tensor| {
        let values: Vec<_> = (0..LENGTH as i64).map(|at| if at < first_bad { 5 } else { 5000 + at }).collect();
        let values = Tensor::new([LENGTH], &values).unwrap();
        let mut step = executable.step().unwrap();
        step.bind(indices, values.bytes()).unwrap();
        step.bind_mut(state, w.bytes_mut()).unwrap();
        step.run_timed()
    };
    for first_bad in (0..LENGTH as i64).step_by(20) {
        let fault = Fault::Index { index: (5000 + first_bad).into(), size: LENGTH };
        assert_eq!(run(first_bad, &mut w), Err(EngineError::Fault { label: "lookup".into(), fault }));
        assert_eq!(w, vector(|_| -1.0));
    }
    assert_eq!(run(LENGTH as i64, &mut w).unwrap().len(), 2);
    assert_eq!(w, vector(|_| 6.0));
}

#[test]
fn a_wrong_buffer_is_refused_before_anything_runs() {
    let chain = chain(2, || Term::arg(0) + 1.0, 1);
    let (executable, x, y) = &chain;
    let scratch = executable.program().variables().nth(1).unwrap().0;
    let room = Tensor::zeros(TensorType::new(DType::U8, [LENGTH * 4 + 1])).unwrap();
    // An earlier step's buffers must not count as bound.
    apply(&chain, &vector(|_| 0.0));
    for (variable, bytes, message) in [
        (*x, 0..LENGTH * 4 - 4, "`x` f32[1000] takes 4000 bytes but its buffer has 3996"),
        (*x, 1..LENGTH * 4 + 1, "must start at a multiple of 4 bytes"),
        (*y, 0..LENGTH * 4, "a step writes `y` f32[1000]"),
        (scratch, 0..LENGTH * 4, "takes no buffer"),
        (*x, 0..LENGTH * 4, "`y` f32[1000] has no buffer"),
    ] {
        let mut step = executable.step().unwrap();
        let error = step.bind(variable, &room.bytes()[bytes]).and_then(|()| step.run()).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn an_arena_that_no_system_has_is_an_error() {
    let mut vectors = Vectors::default();
    let x = vectors.variable(Storage::Input("x".into()), DType::F32);
    let huge = vectors.program.variable(Storage::Scratch, TensorType::new(DType::F32, [usize::MAX / 32]));
    vectors.map(Term::arg(0), x, huge);
    let loaded = Engine::new(NonZeroUsize::MIN, Cpu::detect()).unwrap().load(vectors.program.finish().unwrap());
    assert!(matches!(loaded, Err(EngineError::OutOfMemory { .. })));
}

#[test]
fn iterations_stream_whole_buffers_and_refuse_others() {
    let (executable, x, y) = chain(2, || Term::arg(0) * 3.0, 3);
    let batching = Batching::new(2, 1, 1).unwrap();
    let begin = || Iterations::new(executable.step().unwrap(), None, &batching);
    let given = [vector(|at| at as f32), vector(|_| 1.0)].map(|chunk| chunk.bytes().to_vec()).concat();
    let mut sum = vector(|_| f32::NAN);

    let mut iterations = begin();
    iterations.feed(x, &given).and_then(|()| iterations.drain(y, sum.bytes_mut(), Returned::Sum)).unwrap();
    assert_eq!(iterations.run(None), Ok(None));
    assert_eq!(sum, vector(|at| 9.0 * at as f32 + 9.0));

    assert!(matches!(begin().feed(x, &given[1..]), Err(EngineError::BufferSize { .. })));
    assert!(matches!(begin().feed(y, &given), Err(EngineError::ReadOnlyBuffer { .. })));
    assert!(matches!(begin().drain(y, sum.bytes_mut(), Returned::All), Err(EngineError::BufferSize { .. })));
    assert!(matches!(begin().drain(y, sum.bytes_mut(), Returned::Every(0)), Err(EngineError::Stream(_))));
    // The streams of an earlier step are gone, though its workspace is reused.
    assert!(matches!(begin().run(None), Err(EngineError::Unbound { .. })));
}
