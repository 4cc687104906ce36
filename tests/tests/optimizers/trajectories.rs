//! Fifty steps of each optimizer, against what `fixtures/make.py` records.

use poptorch_compiler::{
    Adam, AdamW, Attribute, DType, Lamb, Optimizer, OptimizerType, Options, ParameterGroup, RmsProp, Sgd,
};

use crate::model::{assert_within, flat, session_with, train};

const RATE: f64 = 0.01;

/// The name of the expected values, the optimizer, and its replacement from step 30, whose rates are yet to be lowered.
pub(crate) fn cases() -> Vec<(&'static str, Optimizer, Optimizer)> {
    let v = Attribute::variable;
    let biases = || ParameterGroup::new(["b1", "b2"]);
    let sgd = || Sgd::new(RATE).momentum(0.9).weight_decay(0.1);
    let tensorflow = || RmsProp::new(RATE).tensorflow_variant().alpha(0.9).epsilon(1e-3).weight_decay(0.01);
    let biases_apart = biases().learning_rate(0.02).weight_decay(0.0).betas(0.5, 0.9);
    let steady: Vec<(_, Optimizer)> = vec![
        ("sgd", Sgd::new(RATE).into()),
        ("sgd", Sgd::new(RATE).combined_velocity().loss_scaling(1000.0).into()),
        ("sgd", Sgd::new(RATE).max_grad_norm(1e6).into()),
        ("sgd_undamped", Sgd::new(RATE).dampening(0.5).weight_decay(0.1).into()),
        ("sgd_undamped", Sgd::new(RATE).dampening(0.5).weight_decay(0.1).momentum(v(0.0)).into()),
        ("sgd_damped", sgd().dampening(0.3).into()),
        ("sgd_damped", sgd().dampening(v(0.3)).velocity_scaling(v(50.0)).loss_scaling(8.0).into()),
        ("sgd_damped", sgd().dampening(0.3).combined_velocity().velocity_scaling(50.0).loss_scaling(8.0).into()),
        ("sgd_nesterov", sgd().nesterov().into()),
        ("sgd_nesterov", sgd().nesterov().combined_velocity().velocity_scaling(4.0).loss_scaling(8.0).into()),
        ("sgd_clipped", sgd().max_grad_norm(0.8).into()),
        ("sgd_clipped", sgd().max_grad_norm(0.8).loss_scaling(v(512.0)).into()),
        ("sgd_groups", Sgd::new(RATE).momentum(0.9).group(biases().learning_rate(0.05).momentum(0.0)).into()),
        ("adam", Adam::new(RATE).weight_decay(0.1).into()),
        ("adam_clipped", Adam::new(RATE).weight_decay(0.1).max_grad_norm(0.8).into()),
        ("adamw", AdamW::new(RATE).into()),
        ("adamw_groups", AdamW::new(RATE).weight_decay(0.2).group(biases_apart).into()),
        ("adamw_no_bias", AdamW::new(RATE).without_bias_correction().into()),
        ("lamb", Lamb::new(RATE).into()),
        ("lamb_limited", Lamb::new(RATE).max_weight_norm(v(1.0)).max_grad_norm(0.8).into()),
        ("lamb_no_bias", Lamb::new(RATE).without_bias_correction().into()),
        ("adamw", Lamb::new(RATE).max_weight_norm(0.0).into()),
        ("rmsprop", RmsProp::new(RATE).into()),
        ("rmsprop_clipped", RmsProp::new(RATE).momentum(0.5).weight_decay(0.1).max_grad_norm(0.8).into()),
        ("rmsprop_centered", RmsProp::new(RATE).centered().alpha(v(0.9)).momentum(v(0.5)).epsilon(1e-3).into()),
        ("rmsprop_tf", tensorflow().into()),
        ("rmsprop_tf_centered", tensorflow().centered().momentum(0.9).into()),
    ];
    let varied = |momentum, decay| Sgd::new(RATE).momentum(v(momentum)).weight_decay(v(decay));
    let late = |momentum| Sgd::new(RATE).momentum(v(momentum)).dampening(0.3);
    let adam =
        |beta1, beta2, eps, decay| Adam::new(RATE).betas(v(beta1), v(beta2)).epsilon(v(eps)).weight_decay(v(decay));
    let changed = [
        ("sgd_changed", varied(0.9, 0.1).loss_scaling(v(1.0)).into(), varied(0.5, 0.3).loss_scaling(v(64.0)).into()),
        ("sgd_late_momentum", late(0.0).into(), late(0.9).into()),
        ("sgd1_changed", varied(0.9, 0.1).combined_velocity().into(), varied(0.5, 0.1).combined_velocity().into()),
        ("adam_changed", adam(0.9, 0.999, 1e-8, 0.0).into(), adam(0.5, 0.9, 0.01, 0.1).into()),
    ];
    steady.into_iter().map(|(name, optimizer)| (name, optimizer.clone(), optimizer)).chain(changed).collect()
}

pub(crate) fn follow(dtype: DType, options: &Options, tolerance: f64) {
    for (name, first, second) in cases() {
        let case = format!("{name} as {} in {dtype}", first.optimizer_type());
        let mut session = session_with(dtype, first, options.clone());
        let mut losses = train(&mut session, 0..30);
        session.set_optimizer(second.with_learning_rates_scaled(0.3)).unwrap();
        assert_eq!(session.cached_programs(), 2, "{case}");
        losses.extend(train(&mut session, 30..50));
        assert_eq!(session.cached_programs(), 2, "{case}: one program for each batch size, and none for the change");

        let mut rows = include_str!("fixtures/expected.txt").lines().map(|line| line.split(' '));
        let row = rows.find_map(|mut row| (row.next() == Some(name)).then_some(row)).unwrap();
        let found: Vec<_> = losses.into_iter().skip(4).step_by(5).chain(flat(&session.weights())).collect();
        assert_within(tolerance, &found, &row.map(|text| text.parse().unwrap()).collect::<Vec<_>>(), &case);
    }
}

#[test]
fn every_optimizer_follows_its_reference_in_f32() {
    follow(DType::F32, &Options::default(), 1e-5);
}

#[test]
fn every_optimizer_follows_its_reference_in_f64() {
    follow(DType::F64, &Options::default(), 1e-9);
}

#[test]
fn automatic_loss_scaling_changes_no_trajectory() {
    follow(DType::F32, &Options::default().with_automatic_loss_scaling(true), 1e-5);
}

#[test]
fn the_cases_cover_all_nine_types() {
    let types: std::collections::HashSet<OptimizerType> = cases().iter().map(|case| case.1.optimizer_type()).collect();
    assert_eq!(types.len(), 9);
}

#[test]
fn a_constant_learning_rate_gives_the_same_steps_and_cannot_be_changed() {
    let [mut constant, mut variable] =
        [Attribute::constant(RATE), RATE.into()].map(|rate| crate::model::session(AdamW::new(rate)));
    assert_within(1e-6, &train(&mut constant, 0..9), &train(&mut variable, 0..9), "losses");
    let message = constant.set_learning_rate(0.5).unwrap_err().to_string();
    assert!(message.contains("learningRate") && message.contains("Attribute::variable"), "{message}");
    assert_eq!(constant.optimizer().unwrap().learning_rate(), RATE);
}
