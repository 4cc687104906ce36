//! Loops, conditionals, host calls and custom ops, as they are built, printed and read back.

use poptorch_ir::{Attributes, Builder, CallError, Custom, CustomOp, Graph, GraphError, OpVersion, VersionPolicy};
use poptorch_tensor::{DType, Tensor, TensorType, TensorView, TensorViewMut};

use crate::text::assert_round_trip;

/// Adds the attribute `amount` to each element, but gives no more than `limit`.
struct Raise;

impl CustomOp for Raise {
    fn version(&self) -> OpVersion {
        OpVersion::new("test", "raise", 1)
    }

    fn infer(&self, inputs: &[TensorType], attributes: &Attributes) -> Result<Vec<TensorType>, CallError> {
        attributes.int("amount")?;
        Ok(inputs.to_vec())
    }

    fn run(
        &self,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
        settings: &Attributes,
    ) -> Result<(), CallError> {
        let (amount, limit) = (settings.int("amount")? as f64, settings.float("limit")?);
        let pairs = outputs[0].values_mut::<f64>()?.iter_mut().zip(inputs[0].values::<f64>()?);
        pairs.for_each(|(y, x)| *y = limit.min(x + amount));
        Ok(())
    }
}

fn raise(amount: i64) -> Custom {
    Custom::new("test", "raise", 1).attribute("amount", amount).attribute("limit", f64::INFINITY)
}

/// `y` is `x`, raised by 1, then three times by 10, and then reversed.
pub(crate) fn with_user_code() -> Graph {
    let mut g = Builder::new();
    g.registry_mut().add_op(Raise).unwrap();
    let reverse = |inputs: &[TensorView], outputs: &mut [TensorViewMut]| {
        outputs[0].values_mut::<f64>()?.iter_mut().zip(inputs[0].values()?.iter().rev()).for_each(|(y, x)| *y = *x);
        Ok(())
    };
    g.registry_mut().add_host_function("reverse", reverse).unwrap();
    let x = g.input("x", DType::F64, [2]).unwrap();
    let y = g.custom(raise(1), &[x]).unwrap();
    let y = g.repeat(3, &y, |g, _, carried| g.scope("inner", |g| g.custom(raise(10), carried))).unwrap();
    let y = g.host_call("reverse", &y, &[TensorType::new(DType::F64, [2])]).unwrap();
    g.output("y", y[0]).unwrap();
    g.finish()
}

#[test]
fn calls_parse_back_and_run_once_they_have_their_registry() {
    let (model, x) = (with_user_code(), [("x", Tensor::new([2], &[1.0, 2.0]).unwrap())]);
    for graph in [model.expand().unwrap(), model.clone()] {
        assert_round_trip(&graph);
        let mut parsed: Graph = graph.to_string().parse().unwrap();
        let message = parsed.evaluate(&x).unwrap_err().to_string();
        assert!(message.contains("no custom op `test.raise` of version 1 or lower is registered"), "{message}");
        *parsed.registry_mut() = model.registry().clone();
        parsed.check_registry(VersionPolicy::Strict).unwrap();
        assert_eq!(parsed.evaluate(&x).unwrap().outputs[0].1.values::<f64>().unwrap(), [33.0, 32.0]);
    }
}

#[test]
fn mistakes_are_named_and_leave_the_builder_sound() {
    let mut g = Builder::from(with_user_code());
    let (x, flag) = (g.graph().tensor("x").unwrap(), g.input("flag", DType::Bool, [1]).unwrap());
    let state = g.buffer("state", Tensor::new([2], &[0.0; 2]).unwrap()).unwrap();
    let nothing = |result: Result<(), GraphError>| result.map(|()| Vec::new());
    for (result, expected) in [
        (g.repeat(2, &[x], |_, _, _| Ok(vec![])), "it gives 0 tensors but carries 1"),
        (g.repeat(2, &[x], |_, trip, _| Ok(vec![trip])), "turns carried tensor 0 from f64[2] into i64[]"),
        (g.repeat(2, &[], |g, trip, _| nothing(g.output("trip", trip))), "cannot set an output"),
        (g.repeat(2, &[], |g, _, _| nothing(g.update(state, x))), "cannot set an output"),
        (g.repeat(2, &[x], |g, trip, _| Ok(vec![g.add(x, trip)?])), "it mixes f64 with i64"),
        (g.if_else(x, |_| Ok(vec![x]), |_| Ok(vec![x])), "f64[2] must be a single boolean"),
        (g.if_else(flag, |_| Ok(vec![x]), |_| Ok(vec![])), "one gives 1 tensors and the other 0"),
        (g.if_else(flag, |_| Ok(vec![x]), |_| Ok(vec![flag])), "result 0 is f64[2] in one and bool[1] in the other"),
        (g.host_call("revers", &[x], &[]), "no host function `revers` is registered; add it to the graph's registry, "),
        (g.custom(Custom::new("test", "raise", 1), &[x]), "raise of `x` f64[2]: attributes: `amount` must be given"),
        (g.custom(raise(1), &[x, x]), "it is 1, but `infer` gives 2 types"),
        (g.custom(Custom::new("test", "raise", 2), &[x]), "domain `test` is used at opsets 1 and 2"),
        (nothing(g.registry_mut().add_op(Raise)), "`test.raise:1` is registered already"),
        (nothing(g.registry_mut().add_host_function("reverse", |_, _| Ok(()))), "`reverse` is registered already"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    g.update(state, x).unwrap();
    g.graph().verify().unwrap();
    assert_eq!((g.graph().inputs().count(), g.graph().outputs().len()), (2, 1));
}

#[test]
fn a_recorded_gradient_survives_the_text_form_and_specialisation() {
    let mut g = Builder::new();
    let [x, unused] = ["x", "unused"].map(|name| g.input(name, DType::F64, [2]).unwrap());
    let fixed = g.constant(Tensor::new([2], &[7.0, 8.0]).unwrap());
    let backward = |g: &mut Builder, dy: &[_]| {
        let total = g.add(dy[0], dy[1])?;
        Ok(vec![None, Some(g.mul(total, x)?)])
    };
    let y = g.with_gradient(&[unused, x], &[fixed, fixed], backward).unwrap();
    let refused = g.without_gradient(&[x], &[fixed], "it is made up").unwrap();
    g.output("y", y[1]).unwrap();
    g.output("refused", refused[0]).unwrap();
    let model = g.finish();
    assert_round_trip(&model);

    let mut g = Builder::from(model.to_string().parse::<Graph>().unwrap().specialise(&[]).unwrap());
    let [x, unused] = ["x", "unused"].map(|name| g.graph().tensor(name).unwrap());
    let outputs: Vec<_> = g.graph().outputs().map(|(_, output)| output).collect();
    let message = g.pull_back(&[(outputs[1], x)], &[x]).unwrap_err().to_string();
    assert!(message.contains("it is made up"), "{message}");
    let slopes = g.pull_back(&[(outputs[0], x)], &[unused, x]).unwrap();
    assert_eq!(slopes[0], None);
    g.output("slope", slopes[1].unwrap()).unwrap();
    let given = Tensor::new([2], &[2.0, 3.0]).unwrap();
    let results = g.finish().evaluate(&[("x", given.clone()), ("unused", given)]).unwrap().outputs;
    assert_eq!(results[0].1.values::<f64>().unwrap(), [7.0, 8.0]);
    assert_eq!(results[2].1.values::<f64>().unwrap(), [4.0, 9.0]);
}
