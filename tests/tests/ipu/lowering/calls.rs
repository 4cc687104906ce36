//! Loops, conditionals, host functions and custom ops, against plain loops.

use std::sync::{Arc, Mutex};

use poptorch_compiler::{Builder, DType, GraphError, TensorId, TensorType};
use poptorch_program::ipu::{Action, Work};

use super::scripted::sum;
use super::{checked, graph, input, lower, outline, simulate, try_lower, weight};

type Results = Result<Vec<TensorId>, GraphError>;

#[test]
fn loops_and_conditionals_give_what_plain_loops_do() {
    type Build = fn(&mut Builder, TensorId, TensorId) -> Results;
    let cases: [(&str, Build); 9] = [
        ("in place", |g, x, w| g.repeat(3, &[x], |g, _, c| Ok(vec![g.add(c[0], w)?]))),
        ("no trips", |g, x, w| g.repeat(0, &[x], |g, _, c| Ok(vec![g.add(c[0], w)?]))),
        ("a product", |g, x, w| g.repeat(2, &[x], |g, _, c| Ok(vec![g.matmul(c[0], w)?]))),
        ("a swap", |g, x, w| g.repeat(3, &[x, w], |_, _, c| Ok(vec![c[1], c[0]]))),
        ("the old value too", |g, x, w| g.repeat(4, &[x, w], |g, _, c| Ok(vec![g.add(c[0], c[1])?, c[0]]))),
        ("a capture that dies", |g, x, w| {
            g.repeat(3, &[w], |g, _, c| Ok(vec![g.neg(x).and_then(|x| g.add(x, c[0]))?]))
        }),
        ("nested, with the trips' numbers", |g, x, _| {
            g.repeat(3, &[x], |g, outer, c| {
                g.repeat(2, c, |g, inner, c| {
                    let step = g.mul(outer, inner).and_then(|step| g.cast(step, DType::F32))?;
                    Ok(vec![g.add(c[0], step)?])
                })
            })
        }),
        ("each branch in turn", |g, x, w| {
            g.repeat(2, &[x], |g, trip, c| {
                let is_later = g.cast(trip, DType::Bool)?;
                g.if_else(is_later, |g| Ok(vec![g.mul(c[0], w)?]), |g| Ok(vec![g.transpose(c[0], &[1, 0])?]))
            })
        }),
        ("halves", |g, x, w| {
            let (x, w) = (g.cast(x, DType::F16)?, g.cast(w, DType::F16)?);
            let wide = g.cast(w, DType::F32)?;
            g.repeat(2, &[x, wide], |g, _, c| Ok(vec![g.add(c[0], w)?, g.add(c[1], wide)?]))
        }),
    ];
    for (case, build) in cases {
        let graph = graph(|g| {
            let (x, w) = (input(g, "x", &[12, 12]).and_then(|x| g.relu(x))?, weight(g, "w", &[12, 12])?);
            let results = build(g, x, w)?;
            results.iter().enumerate().try_for_each(|(at, &y)| g.output(&format!("{case} {at}"), y))
        });
        let program = lower(&graph, &checked());
        assert!(program.moments().iter().any(|step| matches!(step.action, Action::Repeat { .. })), "{case}");
        if case == "in place" {
            assert_eq!(outline(&program), "load map copy loop map copy store");
        }
    }
}

#[test]
fn host_calls_run_in_order_and_in_every_trip() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let graph = graph(|g| {
        g.registry_mut().add_host_function("double", move |inputs, outputs| {
            let value = inputs[0].values::<f32>()?[0];
            log.lock().unwrap().push(value);
            outputs[0].values_mut::<f32>()?[0] = 2.0 * value;
            Ok(())
        })?;
        let ty = [TensorType::new(DType::F32, [1])];
        let x = input(g, "x", &[1])?;
        let last = g.repeat(3, &[x], |g, _, carried| g.host_call("double", carried, &ty))?;
        g.host_call("double", &last, &ty)?;
        g.host_call("double", &[x], &ty).and_then(|y| g.output("y", y[0]))
    });
    simulate(&graph, &try_lower(&graph, &checked()).unwrap()).1.unwrap();
    assert_eq!(*seen.lock().unwrap(), [-4.0, -8.0, -16.0, -32.0, -4.0]);
}

#[test]
fn a_custom_op_without_an_opx_is_one_vertex() {
    let graph = graph(|g| {
        let x = input(g, "x", &[20, 20])?;
        let narrow = g.cast(x, DType::BF16).and_then(|x| g.cast(x, DType::F32))?;
        g.transpose(x, &[1, 0]).and_then(|flipped| sum(g, "a", &[narrow, flipped])).map(drop)
    });
    let program = lower(&graph, &Default::default());
    let step = program.moments().into_iter().find(|step| &*step.op == "test.a:1").unwrap();
    assert!(matches!(&step.action, Action::Compute(work) if matches!(work[..], [Work::Vertex(_)])));
}
