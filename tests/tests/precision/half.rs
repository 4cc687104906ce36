use poptorch_compiler::{
    AdamW, BatchNorm, Compiler, Conv, DType, Gemm, Graph, Mode, Options, Pool, Sgd, StepIo, Tensor,
};
use poptorch_kernels::{Cpu, InstructionSet, Kernel};
use poptorch_passes::{Pipeline, Precision};
use poptorch_primitive::{Computation, Layout, Primitive};
use poptorch_tests::{Built, Case, io};

use crate::{full, session_of, values};

/// The spacing of a type's values just above 1.
fn epsilon(dtype: DType) -> f64 {
    2_f64.powi(if dtype == DType::F16 { -10 } else { -7 })
}

fn largest(tensor: &Tensor) -> f64 {
    values(tensor).into_iter().map(f64::abs).fold(0.0, f64::max)
}

fn assert_within(what: &str, found: &[f64], expected: &Tensor, tolerance: impl Fn(f64) -> f64) {
    assert_eq!(found.len(), expected.shape().elements(), "{what}");
    for (found, expected) in found.iter().zip(values(expected)) {
        assert!((found - expected).abs() <= tolerance(expected), "{found} is not {expected}: {what}");
    }
}

/// A result may be one value away. PyTorch rounds inside some gradients, so those are measured against their largest.
#[test]
fn results_and_gradients_are_pytorchs() {
    for text in include_str!("half.txt").split("\n\n") {
        let graph: Graph = text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"));
        let constant = |name: &str| {
            let mut tensors = graph.nodes().map(|(_, node)| node.outputs()[0]);
            graph.constant(tensors.find(|&tensor| graph.name(tensor) == Some(name)).unwrap()).unwrap()
        };
        let mut session = Compiler::new(graph.clone()).optimizer(Sgd::new(1.0)).build().unwrap();
        let (expected, before) = (constant("expected"), session.weights());
        let epsilon = epsilon(expected.dtype());
        for found in [&session.infer(&StepIo::new()).unwrap()["y"], &graph.evaluate(&[]).unwrap().outputs[0].1] {
            assert_eq!(found.ty(), expected.ty(), "{text}");
            assert_within(text, &values(found), expected, |value| epsilon * value.abs());
        }
        session.train(&StepIo::new()).unwrap();
        for (name, after) in session.weights().iter() {
            let found: Vec<_> = values(&before[name]).iter().zip(values(after)).map(|(old, new)| old - new).collect();
            let expected = constant(&format!("gradient_{name}"));
            assert_within(&format!("{name} of\n{text}"), &found, expected, |_| 2.0 * epsilon * largest(expected));
        }
    }
}

/// A small convolutional classifier, all in `dtype`.
fn network(dtype: DType) -> Case {
    let mut g = Case::new(dtype);
    let mut build = || -> Built<()> {
        let (x, filters, bias) = (g.x(&[5, 3, 9, 9]), g.w(&[6, 3, 3, 3]), g.w(&[6]));
        let x = g.conv(x, filters, Some(bias), Conv::default().padding(1))?;
        let (mean, variance) = (g.buffer("mean", full(dtype, 6, 0.0))?, g.buffer("variance", full(dtype, 6, 4.0))?);
        let parameters = [g.w(&[6]), g.w(&[6]), mean, variance];
        let x = g.batch_norm(x, parameters, BatchNorm::default())?;
        let gated = g.gelu(x)?;
        let x = g.add(x, gated)?;
        let x = g.pool(x, Pool::average(&[3, 3]))?;
        let x = g.flatten(x, 1)?;
        let x = g.dropout(x, 0.25)?;
        let (weight, bias) = (g.w(&[4, 54]), g.w(&[4]));
        let logits = g.gemm(x, weight, Some(bias), Gemm::default().transpose_b())?;
        let labels = g.given(Tensor::new([5], &[0_i64, 1, 2, 3, 0]).unwrap());
        let loss = g.cross_entropy(logits, labels)?;
        g.output("logits", logits).and_then(|()| g.set_loss(loss))
    };
    build().unwrap();
    g
}

#[test]
fn a_network_follows_the_plain_loops_on_every_instruction_set() {
    for dtype in [DType::F16, DType::BF16] {
        let (g, optimizer) = (network(dtype), Sgd::new(0.5));
        let given: Vec<_> = g.inputs.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
        let types: Vec<_> = given.iter().map(|(name, value)| (*name, value.ty().clone())).collect();
        let logits = g.graph().evaluate(&given).unwrap().outputs.remove(0).1;
        let step = Pipeline::training(&optimizer.clone().into()).without_fusion().run(g.graph(), &types).unwrap();
        let updates = step.evaluate(&given).unwrap().updates;
        for set in InstructionSet::ALL.iter().filter(|set| set.is_available()) {
            let mut options = Options::default();
            options.set("instruction_set", set.name()).unwrap();
            let compiler = Compiler::new(g.graph().clone()).optimizer(optimizer.clone()).options(options);
            let mut session = compiler.build().unwrap();
            let check = |name: &str, found: &Tensor, expected: &Tensor| {
                let tolerance = epsilon(dtype) * largest(expected);
                assert_within(&format!("{name}, {dtype}, {set}"), &values(found), expected, |_| tolerance);
            };
            check("logits", &session.infer(&io(&g.inputs)).unwrap()["logits"], &logits);
            session.train(&io(&g.inputs)).unwrap();
            for (name, found) in session.weights().iter() {
                check(name, found, &updates.iter().find(|(known, _)| known == name).unwrap().1);
            }
        }
    }
}

#[test]
fn nothing_larger_than_a_scalar_runs_as_plain_loops() {
    for (dtype, precision) in
        [(DType::F16, Precision::default()), (DType::BF16, Precision::default().with_stochastic_rounding())]
    {
        let g = network(dtype);
        let types: Vec<_> = g.inputs.iter().map(|(name, value)| (name.as_str(), value.ty().clone())).collect();
        let pipeline = Pipeline::training(&AdamW::new(0.01).into()).with_precision(precision);
        let step = pipeline.run(g.graph(), &types).unwrap();
        for (_, node) in step.nodes() {
            let Some(primitive) = node.primitive().filter(|work| !matches!(work, Primitive::View(_))) else { continue };
            let inputs = node.inputs().iter().map(|&input| step.ty(input).unwrap().clone()).collect();
            let work = Computation::new(primitive.clone(), inputs).unwrap();
            let layouts: Vec<_> = work.operands().iter().map(|ty| Layout::row_major(&ty.shape)).collect();
            let kernel = Kernel::new(&work, &layouts, &work.whole().shape(), &Cpu::detect()).unwrap();
            assert!(kernel.is_tuned() || work.whole().elements() == 1, "{work:?}");
        }
    }
}

#[test]
fn a_network_learns() {
    for dtype in [DType::F16, DType::BF16] {
        let g = network(dtype);
        let mut session = Compiler::new(g.graph().clone()).optimizer(AdamW::new(0.02)).build().unwrap();
        let losses: Vec<_> = (0..80).map(|_| session.train(&io(&g.inputs)).unwrap()).collect();
        assert!(crate::mean(losses[70..].iter().copied()) < 0.1 * losses[0], "{dtype}: {losses:?}");
    }
}

#[test]
fn a_chain_of_ops_is_one_pass_that_rounds_after_each() {
    let mut session = session_of(Options::default(), |g| {
        let (x, large) = (g.input("x", DType::F16, [3])?, g.constant(Tensor::scalar(DType::F16, 2048.0)));
        let sum = g.add(x, large)?;
        g.sub(sum, large)
    });
    let x = Tensor::new([3], &[0.5_f32, 1.5, 3.0]).unwrap().cast(DType::F16).unwrap();
    let io = StepIo::new().input("x", &x);
    assert_eq!(values(&session.infer(&io).unwrap()["y"]), [0.0, 2.0, 4.0]);
    assert_eq!(session.profile(Mode::Inference, &io).unwrap().len(), 1);
}

#[test]
fn partial_sums_are_floats_unless_half_is_asked_for() {
    // 2048 first, then terms of which sixteen make 0.5: too little to move a sum in f16, whose step there is 2.
    let terms = (0..16 * 65).map(|at| {
        if at == 0 {
            2048.0
        } else if at < 16 {
            0.0
        } else {
            1.0 / 32.0
        }
        .into()
    });
    let x = Tensor::from_scalars(poptorch_compiler::TensorType::new(DType::F16, [16 * 65]), terms).unwrap();
    let ones = full(DType::F16, 16 * 65, 1.0);
    for (key, value, expected) in [
        ("partialsTypeMatMuls", "float", [2080.0, 2080.0, 2080.0]),
        ("partialsTypeMatMuls", "half", [2048.0, 2080.0, 2080.0]),
        ("matmulOptions", "partialsType=half", [2048.0, 2080.0, 2080.0]),
        ("convolutionOptions", "partialsType=half", [2080.0, 2048.0, 2080.0]),
    ] {
        let sums = ["matmul", "convolution", "matmul after a cast to f32"].map(|case| {
            let mut options = Options::default();
            options.set(key, value).unwrap();
            let session = session_of(options, |g| {
                let (x, w) = (g.input("x", DType::F16, [16 * 65])?, g.input("w", DType::F16, [16 * 65])?);
                match case {
                    "matmul" => g.matmul(x, w),
                    "convolution" => {
                        let (x, w) = (g.reshape(x, [1, -1, 1])?, g.reshape(w, [1, -1, 1])?);
                        g.conv(x, w, None, Conv::default())
                    }
                    _ => {
                        let (x, w) = (g.cast(x, DType::F32)?, g.cast(w, DType::F32)?);
                        g.matmul(x, w)
                    }
                }
            });
            values(&session.infer(&StepIo::new().input("x", &x).input("w", &ones)).unwrap()["y"])[0]
        });
        assert_eq!(sums, expected, "{key}={value}");
    }
}
