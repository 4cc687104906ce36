//! The options that choose other formulas and types, against plain loops written here.

use poptorch_compiler::{BatchNorm, Compiler, DType, Mode, Options, Session, Sgd, Tensor, TensorId};
use poptorch_ir::{LayerNorm, Recurrent, RecurrentOperands};
use poptorch_tests::{Built, Case, Classifier, assert_close, floats, io};

use crate::values;

const DEVICES: [&str; 2] = ["device=cpu", "device=sim tiles_per_ipu=4"];

fn options(settings: &str) -> Options {
    let mut options = Options::default();
    settings.split_whitespace().filter_map(|it| it.split_once('=')).for_each(|(key, it)| options.set(key, it).unwrap());
    options
}

fn session(g: &Case, settings: &str) -> Session {
    Compiler::new(g.graph().clone()).options(options(settings)).build().unwrap()
}

/// `op` of `x` under `settings`.
fn result(settings: &str, x: &Tensor, op: impl Fn(&mut Case, TensorId) -> Built) -> Tensor {
    let mut g = Case::new(x.dtype());
    let x = g.given(x.clone());
    op(&mut g, x).and_then(|y| g.output("y", y)).unwrap();
    session(&g, settings).infer(&io(&g.inputs)).unwrap()["y"].clone()
}

fn singles(shape: &[usize], values: impl IntoIterator<Item = f64>) -> Tensor {
    Tensor::new(shape, &values.into_iter().map(|value| value as f32).collect::<Vec<_>>()).unwrap()
}

fn unit_parameters(g: &mut Case, channels: usize) -> [TensorId; 2] {
    [1.0, 0.0].map(|value| g.constant(singles(&[channels], vec![value; channels])))
}

#[test]
fn an_unshifted_softmax_is_right_until_it_overflows() {
    let (small, large) = (singles(&[1, 3], [0.5, -1.0, 2.0]), singles(&[1, 3], [100.0; 3]));
    let total: f64 = values(&small).iter().map(|x| x.exp()).sum();
    for device in DEVICES {
        let settings = &format!("{device} enableNonStableSoftmax=true");
        let (plain, log) = (|g: &mut Case, x| g.softmax(x, 1), |g: &mut Case, x| g.log_softmax(x, 1));
        let expected = || values(&small).into_iter().map(|x| x.exp() / total);
        assert_close(device, &result(settings, &small, plain), &singles(&[1, 3], expected()));
        assert_close(device, &result(settings, &small, log), &singles(&[1, 3], expected().map(f64::ln)));
        assert!(values(&result(settings, &large, plain)).iter().all(|p| p.is_nan()), "{device}");
        assert_close(device, &result(device, &large, plain), &singles(&[1, 3], [1.0 / 3.0; 3]));
    }
}

#[test]
fn a_one_pass_variance_is_right_until_it_cancels() {
    type Norm = fn(&mut Case, TensorId) -> Built;
    let norms: [(&str, Norm); 3] = [
        ("layer", |g, x| g.layer_norm(x, None, None, LayerNorm::default().epsilon(0.25))),
        ("group", |g, x| {
            let parameters = unit_parameters(g, 1);
            g.group_norm(x, parameters, 1, 0.25)
        }),
        ("batch", |g, x| {
            let [one, zero] = unit_parameters(g, 1);
            Ok(g.batch_norm_training(x, [one, zero, zero, one], BatchNorm::default().epsilon(0.25))?[0])
        }),
    ];
    // Around 16384 the squares are multiples of 16 or 32 in an f32, so a variance of 1 is lost.
    for (mean, stable, variance) in [(3.0, false, 1.0), (16384.0, true, 1.0), (16384.0, false, 0.0_f64)] {
        let x = singles(&[1, 1, 2], [mean - 1.0, mean + 1.0]);
        let expected = singles(&[1, 1, 2], [-1.0, 1.0].map(|centred| centred / (variance + 0.25).sqrt()));
        for ((name, norm), device) in norms.into_iter().flat_map(|norm| DEVICES.map(|device| (norm, device))) {
            let settings = format!("{device} enableStableNorm={stable}");
            assert_close(&format!("{name} norm, {mean}, {settings}"), &result(&settings, &x, norm), &expected);
        }
    }
}

#[test]
fn the_other_formulas_train_as_the_usual_ones_do() {
    let model = Classifier::perceptron(6, 8);
    let [expected, found] = ["", "enableStableNorm=false enableSupportedDataTypeCasting=true"].map(|settings| {
        let mut session = model.session_with(Sgd::new(0.1), options(settings));
        (0..5).for_each(|seed| _ = session.train(&io(&model.batch(16, seed))).unwrap());
        session.weights()
    });
    expected.iter().for_each(|(name, value)| assert_close(name, &found[name], value));
}

#[test]
fn strided_groups_take_channels_a_stride_apart() {
    let x = floats(DType::F32, &[1, 6, 5], 0);
    let all = values(&x);
    let expected = all.iter().enumerate().map(|(at, value)| {
        let group = || all.iter().enumerate().filter(|(other, _)| other / 5 % 2 == at / 5 % 2).map(|(_, x)| *x);
        let mean = crate::mean(group());
        (value - mean) / (crate::mean(group().map(|x| (x - mean).powi(2))) + 1e-5).sqrt()
    });
    let found = result("groupNormStridedChannelGrouping=true", &x, |g, x| {
        let parameters = unit_parameters(g, 6);
        g.group_norm(x, parameters, 2, 1e-5)
    });
    assert_close("strided groups", &found, &singles(&[1, 6, 5], expected));
}

#[test]
fn narrowed_integers_keep_their_values_or_stop_the_step() {
    for device in DEVICES {
        let squares = |narrows: bool, x: [i64; 2]| {
            let mut g = Case::new(DType::F32);
            let x = g.given(Tensor::new([2], &x).unwrap());
            g.mul(x, x).and_then(|y| g.output("y", y)).unwrap();
            let session = session(&g, &format!("{device} enableSupportedDataTypeCasting={narrows}"));
            let outputs = session.infer(&io(&g.inputs)).map_err(|error| error.to_string())?;
            Ok::<_, String>(outputs["y"].values::<i64>().unwrap().to_vec())
        };
        assert_eq!(squares(true, [-3, 46340]), Ok(vec![9, 46340 * 46340]));
        assert_eq!(squares(false, [-3, 46341]), Ok(vec![9, 46341 * 46341]));
        for (x, culprit) in [(46341, 46341 * 46341), (-(1 << 31) - 1, -(1_i64 << 31) - 1)] {
            let message = squares(true, [1, x]).unwrap_err();
            assert!(message.contains(&format!("integer {culprit} does not fit in 32 bits")), "{message}");
        }
    }
}

#[test]
fn narrowed_integers_leave_the_random_numbers_alone() {
    let model = Classifier::with_dropout(8);
    let [expected, found] = ["", "enableSupportedDataTypeCasting=true"].map(|settings| {
        let mut session = model.session(options(settings).with_random_seed(u64::MAX));
        session.train(&io(&model.batch(4, 0))).unwrap()
    });
    assert_eq!(found, expected);
}

#[test]
fn an_lstm_takes_its_options() {
    // Each gate's sum is 2048 + 1 - 2048, with 15 zeros after each term. Sums of 16 bits lose the 1.
    let terms = |first: [f64; 3]| (0..48).map(move |at| if at % 16 == 0 { first[at / 16] } else { 0.0 });
    let half = |shape: &[usize], values: Vec<f64>| singles(shape, values).cast(DType::F16).unwrap();
    let mut g = Case::new(DType::F16);
    let x = g.given(half(&[1, 1, 48], terms([2048.0, 1.0, -2048.0]).collect()));
    let input = g.weight("input", half(&[1, 4, 48], vec![1.0; 4 * 48])).unwrap();
    let hidden = g.weight("hidden", half(&[1, 4, 1], vec![1.0; 4])).unwrap();
    let states = g.recurrent(x, RecurrentOperands::new(input, hidden), Recurrent::lstm()).unwrap();
    g.output("y", states[2]).unwrap();
    for (partials, sum) in [("float", 1.0_f64), ("half", 0.0)] {
        let outputs = session(&g, &format!("lstmOptions=partialsType={partials}")).infer(&io(&g.inputs)).unwrap();
        assert_eq!(outputs["y"], half(&[1, 1, 1], vec![sum.tanh() / (1.0 + (-sum).exp())]), "{partials}");
    }
    let settings = "device=sim tiles_per_ipu=1 lstmOptions=availableMemoryProportion=0.25,partialsType=half";
    let limited = session(&g, settings);
    assert_eq!(values(&limited.infer(&io(&g.inputs)).unwrap()["y"]), [0.0]);
    let step = limited.step_graphs(Mode::Inference, &io(&g.inputs)).unwrap().remove(0);
    let (_, product) = step.nodes().find(|(_, node)| node.kind().name() == "matmul").unwrap();
    assert!(product.attributes().any(|it| it == ("available_memory", "proportion", "0.25")), "{step}");
}
