//! Reading and writing the optimizer's state.

use poptorch_compiler::{Adam, AdamW, DType, Lamb, Optimizer, Options, RmsProp, Sgd, Tensor, Weights};

use crate::model::{assert_within, flat, numbers, session, session_with, train};
use crate::trajectories::cases;

fn scalar(value: f64) -> Tensor {
    Tensor::scalar(DType::F32, value)
}

#[test]
fn state_has_its_documented_names_and_types_before_and_after_a_step() {
    let half = DType::F16;
    let rows: [(Optimizer, &str); 9] = [
        (Sgd::new(0.1).into(), ""),
        (Sgd::new(0.1).momentum(0.9).into(), "Accl1___b2 f32[2]"),
        (Sgd::new(0.1).momentum(0.9).combined_velocity().into(), "Accl___b2 f32[2]"),
        (Adam::new(0.1).first_moment_type(half).into(), "Accl1___b2 f16[2], Accl2___b2 f32[2], Step___b2 f32[]"),
        (AdamW::new(0.1).without_bias_correction().into(), "Accl1___b2 f32[2], Accl2___b2 f32[2]"),
        (Lamb::new(0.1).into(), "Accl1___b2 f32[2], Accl2___b2 f32[2], Step___b2 f32[]"),
        (Lamb::new(0.1).without_bias_correction().into(), "Accl1___b2 f32[2], Accl2___b2 f32[2]"),
        (RmsProp::new(0.1).into(), "Accl1___b2 f32[2]"),
        (
            RmsProp::new(0.1).centered().momentum(0.9).second_moment_type(half).into(),
            "Accl1___b2 f32[2], Accl2___b2 f16[2], Accl3___b2 f32[2]",
        ),
    ];
    for (optimizer, expected) in rows {
        let mut session = session(optimizer);
        for _ in 0..2 {
            let state = session.optimizer_state().unwrap();
            let own = state.iter().filter(|(name, _)| name.ends_with("b2"));
            let own: Vec<_> = own.map(|(name, value)| format!("{name} {}", value.ty())).collect();
            assert_eq!((own.join(", "), state.len()), (expected.into(), 4 * own.len()));
            train(&mut session, 0..1);
        }
    }
    let state = session(RmsProp::new(0.1).tensorflow_variant()).optimizer_state().unwrap();
    assert_eq!(numbers(&state["Accl1___b2"]), [1.0, 1.0]);
}

#[test]
fn a_fresh_session_resumes_with_the_same_bits() {
    let adapting = Options::default().with_automatic_loss_scaling(true).with_loss_scaling_update_period(3);
    for (at, (name, optimizer, _)) in cases().into_iter().enumerate() {
        let options = if at % 3 == 0 { adapting.clone() } else { Options::default() };
        let mut whole = session_with(DType::F32, optimizer, options.clone());
        train(&mut whole, 0..7);
        whole.set_learning_rate(0.004).unwrap();

        let mut resumed = session_with(DType::F32, whole.optimizer().unwrap().clone(), options);
        resumed.set_weights(&whole.weights()).unwrap();
        resumed.set_optimizer_state(&whole.optimizer_state().unwrap()).unwrap();
        assert_eq!(train(&mut resumed, 7..12), train(&mut whole, 7..12), "{name}");
        assert_eq!(resumed.weights(), whole.weights(), "{name}");
        assert_eq!(resumed.optimizer_state(), whole.optimizer_state(), "{name}");
    }
}

#[test]
fn each_weight_has_its_own_step_count() {
    let mut session = session(Adam::new(0.01));
    session.set_optimizer_state(&[("Step___b2", scalar(9999.0))].into_iter().collect()).unwrap();
    let before = session.weights();
    train(&mut session, 0..1);
    let state = session.optimizer_state().unwrap();
    assert_eq!([&state["Step___w2"], &state["Step___b2"]], [&scalar(1.0), &scalar(10000.0)]);
    // From moments of 0, a corrected step has the length of the rate, and one without is (1 - β1) / √(1 - β2) of it.
    for (name, length) in [("w2", 0.01), ("b2", 0.01 * 0.1 / 0.001_f64.sqrt())] {
        let moves = numbers(&before[name]).into_iter().zip(numbers(session.weight(name).unwrap()));
        let moves: Vec<_> = moves.map(|(old, new)| (old - new).abs()).collect();
        assert_within(1e-5, &moves, &vec![length; moves.len()], name);
    }
}

#[test]
fn velocity_scaling_keeps_a_velocity_that_f16_would_lose() {
    let velocity = |sgd: Sgd| {
        let mut session = session(sgd.momentum(0.9));
        train(&mut session, 0..1);
        numbers(&session.optimizer_state().unwrap()["Accl1___b2"])
    };
    let (exact, small) = (velocity(Sgd::new(0.01)), Sgd::new(0.01).first_moment_type(DType::F16));
    assert_eq!(velocity(small.clone().velocity_scaling(1e-9)), [0.0, 0.0]);
    let scaled: Vec<_> = velocity(small.velocity_scaling(1024.0)).iter().map(|value| value / 1024.0).collect();
    assert_within(1e-3, &scaled, &exact, "velocity");
}

#[test]
fn sixteen_bit_moments_stay_near_full_ones() {
    for dtype in [DType::F16, DType::BF16] {
        let adam = AdamW::new(0.01);
        let mut sessions = [adam.clone().first_moment_type(dtype).second_moment_type(dtype), adam].map(session);
        let [narrow, full] = sessions.each_mut().map(|session| (train(session, 0..10), flat(&session.weights())).1);
        assert_ne!(narrow, full);
        assert_within(2e-3, &narrow, &full, dtype.name());
    }
}

#[test]
fn wrong_state_is_refused_together_with_the_right() {
    let mut session = session_with(DType::F32, Adam::new(0.01), Options::default().with_automatic_loss_scaling(true));
    let before = session.optimizer_state();
    for (name, value, expected) in [
        ("Accl3___b2", scalar(0.0), "no optimizer state named `Accl3___b2`"),
        ("w1", scalar(0.0), "no optimizer state named `w1`"),
        ("Accl1___b2", scalar(0.0), "`Accl1___b2` is f32[2] but was given as f32[]"),
        ("Step___b2", Tensor::scalar(DType::F64, 1.0), "`Step___b2` is f32[] but was given as f64[]"),
        ("Step___b2", scalar(-1.0), "`Step___b2` was given as -1"),
        ("Step___b2", scalar(f64::NAN), "`Step___b2` was given as NaN"),
        ("LossScale___", scalar(0.0), "`LossScale___` was given as 0"),
    ] {
        let state: Weights = [("Step___w1", scalar(3.0)), (name, value)].into_iter().collect();
        let message = session.set_optimizer_state(&state).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert_eq!(session.optimizer_state(), before);
    }
}
