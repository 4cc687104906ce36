//! Each wrong description, and each replacement that a compiled program could not serve, is refused by name.

use poptorch_ir::Graph;
use poptorch_optim::{
    Adam, AdamW, Attribute, AutomaticLossScaling, Lamb, Optimizer, OptimizerError, OptimizerType, ParameterGroup,
    RmsProp, Sgd,
};
use poptorch_tensor::DType;

fn model() -> Graph {
    "%a = weight f32[2]\n%b = weight f32[2]".parse().unwrap()
}

fn group(weight: &str) -> ParameterGroup {
    ParameterGroup::new([weight])
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, OptimizerError>, expected: &str) {
    let message = result.expect_err(expected).to_string();
    assert!(message.contains(expected), "`{message}` lacks `{expected}`");
}

#[test]
fn settings_out_of_range_are_named() {
    let mut never = AutomaticLossScaling::default();
    never.update_period = 0;
    let rows: Vec<(Optimizer, &str)> = vec![
        (Sgd::new(-0.1).into(), "learningRate is -0.1; it must be a finite number, 0 or more"),
        (Sgd::new(Attribute::constant(0.0)).into(), "learningRate is 0; it must be above 0 if it is constant"),
        (Optimizer::from(AdamW::new(0.1)).with_learning_rate(f64::NAN), "learningRate is NaN"),
        (Sgd::new(0.1).momentum(-1.0).into(), "momentum is -1"),
        (Sgd::new(0.1).dampening(-1.0).into(), "dampening is -1"),
        (Sgd::new(0.1).momentum(0.9).dampening(1.0).into(), "dampening is 1; it must be other than a constant 1"),
        (Sgd::new(0.1).momentum(0.9).dampening(0.1).nesterov().into(), "dampening is 0.1; it must be 0 with nesterov"),
        (Sgd::new(0.1).nesterov().into(), "momentum is 0; it must be above 0 with nesterov"),
        (Sgd::new(0.1).velocity_scaling(0.0).into(), "velocityScaling is 0"),
        (Sgd::new(0.1).loss_scaling(0.0).into(), "lossScaling is 0"),
        (Sgd::new(0.1).loss_scaling(f64::NAN).into(), "lossScaling is NaN"),
        (Sgd::new(0.1).weight_decay(f64::INFINITY).into(), "weightDecay is inf"),
        (AdamW::new(0.1).betas(1.0, 0.9).into(), "beta1 is 1; it must be at least 0 and less than 1"),
        (Adam::new(0.1).betas(0.9, -0.5).into(), "beta2 is -0.5"),
        (AdamW::new(0.1).epsilon(0.0).into(), "eps is 0"),
        (AdamW::new(0.1).weight_decay(-1.0).into(), "weightDecay is -1"),
        (Lamb::new(0.1).max_weight_norm(-1.0).into(), "maxWeightNorm is -1"),
        (RmsProp::new(0.1).alpha(-0.1).into(), "alpha is -0.1"),
        (Sgd::new(0.1).max_grad_norm(f64::NAN).into(), "max_grad_norm is NaN"),
        (Adam::new(0.1).max_grad_norm(0.0).into(), "max_grad_norm is 0; it must be above 0"),
        (RmsProp::new(0.1).max_grad_norm(-1.0).into(), "max_grad_norm is -1"),
        (Adam::new(0.1).second_moment_type(DType::I32).into(), "second_moment_type is i32"),
        (Optimizer::from(Sgd::new(0.1)).with_automatic_loss_scaling(never), "updatePeriod is 0"),
        (Sgd::new(0.1).group(group("a").momentum(-1.0)).into(), "in parameter group 0, the optimizer's momentum is -1"),
        (Sgd::new(0.1).group(group("a")).group(group("a")).into(), "`a` is in parameter group 0 and again in group 1"),
        (Sgd::new(0.1).group(group("c")).into(), "no weight named `c`"),
        (AdamW::new(0.1).without_bias_correction().group(group("a").alpha(0.5)).into(), "ADAMW_NO_BIAS has no attri"),
        (Lamb::new(0.1).without_bias_correction().group(group("a").alpha(0.5)).into(), "LAMB_NO_BIAS has no attribute"),
        (RmsProp::new(0.1).centered().group(group("a").betas(0.5, 0.5)).into(), "RMSPROP_CENTERED has no attribute `b"),
    ];
    for (optimizer, expected) in rows {
        assert_refused(optimizer.for_model(&model()), expected);
    }
}

#[test]
fn a_weight_cannot_have_the_name_of_a_hyperparameter() {
    let model: Graph = "%learningRate___f32 = weight f32[]".parse().unwrap();
    assert_refused(Optimizer::from(Sgd::new(0.1)).for_model(&model), "learningRate___f32");
}

#[test]
fn named_attributes_are_each_needed_once() {
    let built = Optimizer::from(RmsProp::new(0.1).centered().momentum(Attribute::variable(0.5)));
    let all: Vec<_> = built.attributes().collect();
    let parse =
        |named: &[(&str, Attribute)]| Optimizer::from_attributes(OptimizerType::RmsPropCentered, named.to_vec());
    assert_eq!(parse(&all).as_ref(), Ok(&built));
    assert_refused(parse(&all[1..]), "RMSPROP_CENTERED needs the attribute `learningRate`");
    assert_refused(parse(&[&all[..], &all[..1]].concat()), "`learningRate` is given twice");
    assert_refused(parse(&[("beta1", 0.9.into())]), "no attribute `beta1`; it has learningRate, weightDecay, alpha");
    assert_eq!(group("a").attributes([("eps", 0.5.into())]), Ok(group("a").epsilon(0.5)));
    assert_refused(group("a").attributes([("lossScaling", 2.0.into())]), "group has no attribute `lossScaling`");
}

#[test]
fn a_replacement_changes_only_variable_values() {
    let bare = |rate: f64| Sgd::new(rate).momentum(Attribute::variable(0.9));
    let old = Optimizer::from(bare(0.1).group(group("a").weight_decay(0.1))).for_model(&model()).unwrap();
    let like = |sgd: Sgd| Optimizer::from(sgd.group(group("a").weight_decay(0.1)));
    assert_eq!(old.replaced_by(like(bare(0.0).momentum(Attribute::variable(0.5)))).unwrap().learning_rate(), 0.0);
    for (new, expected) in [
        (AdamW::new(0.1).without_bias_correction().into(), "keep its type, but changes it from SGD2 to ADAMW_NO_BIAS"),
        (like(bare(0.1).combined_velocity()), "from SGD2 to SGD1"),
        (like(bare(0.1).max_grad_norm(1.0)), "keep max_grad_norm"),
        (like(bare(0.1).first_moment_type(DType::F16)), "keep first_moment_type"),
        (like(bare(0.1).momentum(0.9)), "keep momentum, but changes it from a variable 0.9 to a constant 0.9"),
        (like(bare(0.1).weight_decay(0.5)), "keep weightDecay, but changes it from a constant 0 to a constant 0.5"),
        (like(bare(0.1).nesterov()), "keep nesterov"),
        (like(bare(-1.0)), "learningRate is -1"),
        (bare(0.1).into(), "keep the number of parameter groups"),
        (bare(0.1).group(group("b").weight_decay(0.1)).into(), "keep the list of weights"),
        (bare(0.1).group(group("a").weight_decay(0.2)).into(), "in parameter group 0, a replacement optimizer must"),
    ] {
        assert_refused(old.replaced_by(new), expected);
    }
    let plain = Optimizer::from(RmsProp::new(0.1));
    assert_refused(plain.replaced_by(RmsProp::new(0.1).tensorflow_variant().into()), "keep the TensorFlow variant");
}
