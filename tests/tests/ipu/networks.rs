//! Whole networks on the simulator, forward and in training.

use poptorch_compiler::{AdamW, BatchNorm, Conv, DType, Mode, Pool, ReducedAxes, Sgd, Tensor, TensorId};
use poptorch_primitive::Primitive;
use poptorch_program::Storage;
use poptorch_program::ipu::{Action, Work};
use poptorch_tests::{Built, Case, Classifier};

use crate::agree::{TILES, Trial};

#[test]
fn classifiers_give_the_cpus_numbers_and_the_models_counts() {
    for (case, model, rows, settings) in [
        ("a perceptron", Classifier::perceptron(96, 130), 24, ""),
        ("an unfused perceptron", Classifier::perceptron(20, 33), 9, "enable_fusion=false"),
        ("dropout", Classifier::with_dropout(70), 17, "random_seed=5"),
        ("convolutions", Classifier::convolutional(12, 6), 5, ""),
        ("accumulation", Classifier::perceptron(40, 50), 24, "gradient_accumulation=3"),
        ("float checks", Classifier::with_dropout(40), 8, "enableFloatingPointChecks=true"),
    ] {
        let inputs = model.batch(rows, 1);
        let optimizer = AdamW::new(0.01).epsilon(1e-2).into();
        let trial = Trial { optimizer, settings, steps: 2, ..Trial::new(&model.graph, &inputs) };
        TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(case, tiles)));
    }
}

#[test]
fn networks_of_each_float_type_give_the_cpus_numbers_and_the_models_counts() {
    for (case, g, settings) in [
        ("an f32 transformer", transformer(DType::F32), ""),
        ("an f16 transformer", transformer(DType::F16), ""),
        ("an unfused bf16 transformer", transformer(DType::BF16), "enable_fusion=false"),
        ("f16 convolutions", convolutional(DType::F16), ""),
        ("stochastic rounding", convolutional(DType::F16), "enableStochasticRounding=true"),
    ] {
        let optimizer = Sgd::new(0.1).momentum(0.9).into();
        let trial = Trial { optimizer, settings, steps: 2, ..Trial::new(g.graph(), &g.inputs) };
        TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(case, tiles)));
    }
}

#[test]
fn products_of_halves_read_variables_of_halves() {
    let mut frozen = Case::new(DType::F16);
    let (x, value) = (frozen.x(&[8, 40]), frozen.values(&[40, 24]));
    let weight = frozen.constant(value);
    frozen.matmul(x, weight).and_then(|y| frozen.output("y", y)).unwrap();
    for (case, g, mode) in [
        ("a transformer", transformer(DType::F16), Mode::Training),
        ("convolutions", convolutional(DType::F16), Mode::Training),
        ("a folded constant", frozen, Mode::Inference),
    ] {
        let session = Trial::new(g.graph(), &g.inputs).session("device=ipu-model");
        let (program, mut products) = (session.tile_program(mode, &[]).unwrap(), 0);
        for step in program.moments() {
            let Action::Compute(works) = &step.action else { continue };
            for work in works {
                let Work::Blocks(blocks) = work else { continue };
                let Primitive::Contraction(_) = blocks.computation.primitive() else { continue };
                for factor in blocks.inputs()[..2].iter().map(|factor| program.variable(factor.variable)) {
                    assert_eq!(factor.ty.dtype, DType::F16, "{case}: {} of {}", factor.name, step.label);
                }
                products += 1;
            }
        }
        assert!(products > 0, "{case}");
        for (_, constant) in
            program.variables().filter(|(_, variable)| matches!(variable.storage, Storage::Constant(_)))
        {
            assert!(constant.ty.dtype != DType::F32 || constant.ty.shape.elements() == 1, "{case}: {}", constant.name);
        }
    }
}

/// An embedding, one block with attention, layer norms and dropout, and a head that shares the embedding.
fn transformer(dtype: DType) -> Case {
    const BATCH: usize = 2;
    const LENGTH: usize = 9;
    const WIDTH: usize = 24;
    const HEADS: i64 = 3;
    const WORDS: usize = 301;
    let mut g = Case::new(dtype);
    let mut build = || -> Built<()> {
        let words = |step: usize| (0..BATCH * LENGTH).map(|at| (at * at * step % WORDS) as i64).collect::<Vec<_>>();
        let (tokens, table) = (g.given(Tensor::new([BATCH, LENGTH], &words(7)).unwrap()), g.w(&[WORDS, WIDTH]));
        let (x, positions) = (g.gather(table, tokens, 0)?, g.w(&[LENGTH, WIDTH]));
        let x = g.add(x, positions)?;
        let normal = layer_norm(&mut g, x)?;
        let mut heads = |order: &[i64]| {
            let projected = project(&mut g, normal, WIDTH)?;
            let split = g.reshape(projected, [BATCH as i64, LENGTH as i64, HEADS, -1])?;
            g.transpose(split, order)
        };
        let (queries, keys, values) = (heads(&[0, 2, 1, 3])?, heads(&[0, 2, 3, 1])?, heads(&[0, 2, 1, 3])?);
        let attention = g.matmul(queries, keys).and_then(|scores| g.softmax(scores, -1))?;
        let mixed = g.dropout(attention, 0.2).and_then(|attention| g.matmul(attention, values))?;
        let mixed = g.transpose(mixed, &[0, 2, 1, 3]).and_then(|x| g.reshape(x, [BATCH as i64, LENGTH as i64, -1]))?;
        let x = project(&mut g, mixed, WIDTH).and_then(|mixed| g.add(x, mixed))?;
        let hidden = layer_norm(&mut g, x).and_then(|x| project(&mut g, x, 2 * WIDTH)).and_then(|x| g.gelu(x))?;
        let hidden = project(&mut g, hidden, WIDTH).and_then(|x| g.dropout(x, 0.1))?;
        let x = g.add(x, hidden).and_then(|x| g.reshape(x, [-1, WIDTH as i64]))?;
        let logits = g.transpose(table, &[1, 0]).and_then(|head| g.matmul(x, head))?;
        let labels = g.given(Tensor::new([BATCH * LENGTH], &words(11)).unwrap());
        let loss = g.cross_entropy(logits, labels)?;
        g.output("logits", logits).and_then(|()| g.set_loss(loss))
    };
    build().unwrap();
    g
}

/// A product with a weight, scaled so that values keep their size.
fn project(g: &mut Case, x: TensorId, outputs: usize) -> Built {
    let (inputs, dtype) = (*g.shape_of(x).last().unwrap(), g.graph().ty(x).unwrap().dtype);
    let (weight, bias) = (g.w(&[inputs, outputs]), g.w(&[outputs]));
    let scale = g.constant(Tensor::scalar(dtype, (inputs as f64).powf(-0.5)));
    g.matmul(x, weight).and_then(|x| g.add(x, bias)).and_then(|x| g.mul(x, scale))
}

fn layer_norm(g: &mut Case, x: TensorId) -> Built {
    let (width, dtype) = (*g.shape_of(x).last().unwrap(), g.graph().ty(x).unwrap().dtype);
    let (scale, shift, epsilon) = (g.w(&[width]), g.w(&[width]), g.constant(Tensor::scalar(dtype, 1e-3)));
    let centred = g.reduce_mean(x, [-1], ReducedAxes::Keep).and_then(|mean| g.sub(x, mean))?;
    let variance = g.mul(centred, centred).and_then(|squares| g.reduce_mean(squares, [-1], ReducedAxes::Keep))?;
    let deviation = g.add(variance, epsilon).and_then(|variance| g.sqrt(variance))?;
    g.div(centred, deviation).and_then(|x| g.mul(x, scale)).and_then(|x| g.add(x, shift))
}

fn convolutional(dtype: DType) -> Case {
    let mut g = Case::new(dtype);
    let mut build = || -> Built<()> {
        let (x, filters, bias) = (g.x(&[5, 3, 12, 12]), g.w(&[6, 3, 3, 3]), g.w(&[6]));
        let x = g.conv(x, filters, Some(bias), Conv::default().padding(1))?;
        let ones = Tensor::new([6], &[1.0_f32; 6]).unwrap().cast(dtype).unwrap();
        let parameters = [g.w(&[6]), g.w(&[6]), g.buffer("mean", ones.clone())?, g.buffer("variance", ones)?];
        let x = g.batch_norm(x, parameters, BatchNorm::default()).and_then(|x| g.tanh(x))?;
        let (x, filters) = (g.pool(x, Pool::average(&[2, 2]))?, g.w(&[4, 3, 3, 3]));
        let x = g.conv(x, filters, None, Conv::default().groups(2)).and_then(|x| g.flatten(x, 1))?;
        let (logits, labels) = (project(&mut g, x, 4)?, g.given(Tensor::new([5], &[0_i64, 1, 2, 3, 0]).unwrap()));
        let loss = g.cross_entropy(logits, labels)?;
        g.output("logits", logits).and_then(|()| g.set_loss(loss))
    };
    build().unwrap();
    g
}
