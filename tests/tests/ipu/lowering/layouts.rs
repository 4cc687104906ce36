//! The layouts of tensors that no op computes.

use std::sync::atomic::Ordering;

use poptorch_compiler::{AdamW, Builder, DType, GraphError, Lamb, Optimizer, Sgd, TensorId, TensorType};
use poptorch_model::Profile;
use poptorch_opx::ipu::{Calls, CreatorType, Settings};
use poptorch_passes::{Accumulation, Pipeline};
use poptorch_program::Storage;
use poptorch_program::ipu::{IpuTarget, Mapping, TileProgram, TileProgramBuilder};

use super::scripted::{Scripted, sum};
use super::{Built, TILES, checked, cut, find, graph, input, lower, ramp, tiles, weight};

fn settings(opxs: impl IntoIterator<Item = Scripted>) -> Settings {
    opxs.into_iter().zip(["test.a", "test.b:1", "test.c"]).fold(checked(), |all, (opx, name)| all.with_opx(name, opx))
}

#[test]
fn a_weight_gets_its_matmuls_layout_through_a_transpose_and_a_slice() {
    const DEPTH: usize = 96;
    const COLUMNS: usize = 64;
    let product = |right: fn(&mut Builder) -> Result<TensorId, GraphError>| {
        let build = |g: &mut Builder| {
            let (x, w) = (input(g, "x", &[8, DEPTH])?, right(g)?);
            g.matmul(x, w).and_then(|y| g.output("y", y))
        };
        lower(&graph(build), &checked())
    };
    let direct = product(|g| weight(g, "w", &[DEPTH, COLUMNS]));
    let viewed = product(|g| {
        let flipped = weight(g, "w", &[COLUMNS + 8, DEPTH]).and_then(|w| g.transpose(w, &[1, 0]))?;
        cut(g, flipped, 1, 3, 3 + COLUMNS as i64)
    });
    let (wanted, found) = (tiles(&direct, "w"), tiles(&viewed, "w"));
    for (at, &tile) in wanted.iter().enumerate() {
        assert_eq!(found[(3 + at % COLUMNS) * DEPTH + at / COLUMNS], tile, "element {at}");
    }
    let exchange = |program: &TileProgram| Profile::new(program).exchange_bytes();
    assert_eq!(exchange(&viewed), exchange(&direct));
    let (saved, weight_bytes) = (exchange(&mapped_linearly(&viewed, "w")) - exchange(&viewed), DEPTH * COLUMNS * 4);
    assert!(saved as usize > weight_bytes * 3 / 4, "{saved} of {weight_bytes}");
}

/// The same steps, with one variable mapped without regard to them.
fn mapped_linearly(program: &TileProgram, name: &str) -> TileProgram {
    let mut builder = TileProgramBuilder::new(program.target().clone()).unwrap();
    for (_, x) in program.variables() {
        let mapping = if x.name == name { Mapping::linear(&x.ty, program.target(), 0) } else { x.mapping.clone() };
        builder.variable(&x.name, x.storage.clone(), x.ty.clone(), mapping);
    }
    builder.routine("step", program.routines()[0].steps.clone());
    builder.finish().unwrap()
}

#[test]
fn creators_go_by_priority_then_coverage_then_schedule() {
    let with = |tile, priority| Scripted { priority, ..Scripted::on(tile) };
    let dead_end = Scripted { kind: CreatorType::DeadEnd, ..Scripted::on(1) };
    for (case, first, second, reads, expected) in [
        ("the earlier", with(1, 0.0), with(2, 0.0), [0..6, 0..6], [1, 1, 1, 1, 1, 1]),
        ("the higher priority", with(1, 0.0), with(2, 1.0), [0..6, 0..6], [2, 2, 2, 2, 2, 2]),
        ("the wider", with(1, 0.0), with(2, 0.0), [0..2, 0..6], [2, 2, 2, 2, 2, 2]),
        ("priority before coverage", with(1, 1.0), with(2, 0.0), [1..3, 0..6], [2, 1, 1, 2, 2, 2]),
        ("parts, and the rest linear", with(1, 0.0), with(2, 0.0), [0..2, 1..4], [1, 2, 2, 2, 0, 0]),
        ("a dead end", dead_end, with(2, -1.0), [0..6, 0..6], [2, 2, 2, 2, 2, 2]),
    ] {
        let graph = graph(|g| {
            let w = weight(g, "w", &[6])?;
            let mut readers = reads.iter().zip(["a", "b"]);
            readers
                .try_for_each(|(read, op)| cut(g, w, 0, read.start, read.end).and_then(|x| sum(g, op, &[x])).map(drop))
        });
        assert_eq!(tiles(&lower(&graph, &settings([first, second])), "w"), expected, "{case}");
    }
}

#[test]
fn layouts_unwind_through_views_maps_concatenation_and_calls() {
    type Way = fn(&mut Builder, TensorId) -> Result<TensorId, GraphError>;
    let ways: [(&str, Way); 9] = [
        ("reshape", |g, w| g.reshape(w, [3, 2, 2])),
        ("a reshape that copies", |g, w| g.transpose(w, &[1, 0]).and_then(|w| g.reshape(w, [12]))),
        ("reversed", |g, w| g.slice(w, [-1], [-100], [1], [-1])),
        ("broadcast", |g, w| g.expand(w, [2, 3, 4])),
        ("map", |g, w| g.relu(w)),
        ("concatenation", |g, w| input(g, "x", &[3, 2]).and_then(|x| g.concat(&[x, w], 1))),
        ("padding", |g, w| g.pad(w, [1, 0, 0, 2])),
        ("carried through a loop", |g, w| Ok(g.repeat(2, &[w], |g, _, x| Ok(vec![g.softmax(x[0], 1)?]))?[0])),
        ("out of a branch", |g, w| {
            let condition = g.input("condition", DType::Bool, [1])?;
            Ok(g.if_else(condition, |g| Ok(vec![g.relu(w)?]), |g| Ok(vec![g.softmax(w, 1)?]))?[0])
        }),
    ];
    for (case, way) in ways {
        let graph =
            graph(|g| weight(g, "w", &[3, 4]).and_then(|w| way(g, w)).and_then(|x| sum(g, "a", &[x])).map(drop));
        let program = lower(&graph, &settings([Scripted { priority: 1.0, ..Scripted::on(9) }]));
        assert_eq!(tiles(&program, "w"), [9; 12], "{case}");
    }
}

#[test]
fn a_loop_delegates_to_the_ops_inside_it() {
    let graph = graph(|g| {
        let (x, w) = (input(g, "x", &[6])?, weight(g, "w", &[6])?);
        let apply = |g: &mut Builder, op, x| {
            Ok::<_, GraphError>(g.custom(poptorch_compiler::Custom::new("test", op, 1), &[x])?[0])
        };
        let body = |g: &mut Builder, _, carried: &[TensorId]| {
            let (a, b) = (apply(g, "a", carried[0])?, apply(g, "b", w)?);
            Ok(vec![g.add(a, b)?])
        };
        g.repeat(3, &[x], body).and_then(|y| g.output("y", y[0]))
    });
    let program = lower(&graph, &settings([Scripted::on(5), Scripted::on(7)]));
    assert_eq!([tiles(&program, "x"), tiles(&program, "loop"), tiles(&program, "w")], [[5; 6], [5; 6], [7; 6]]);
}

#[test]
fn creators_wait_for_what_they_depend_on() {
    type Build = fn(&mut Builder, TensorId, TensorId) -> Built;
    let needing =
        |needs: &[&[usize]]| Scripted { needs: needs.iter().map(|set| set.to_vec()).collect(), ..Scripted::on(1) };
    let fallback = || Scripted { priority: -1.0, ..Scripted::on(12) };
    let cases: [(&str, Build, Vec<Scripted>, [usize; 2]); 4] = [
        (
            "on a weight that is used later",
            |g, v, w| sum(g, "a", &[v, w]).and_then(|_| sum(g, "b", &[w])).map(drop),
            vec![needing(&[&[1]]), Scripted::on(4)],
            [5, 4],
        ),
        (
            "on a computed tensor",
            |g, v, w| {
                let computed = g.relu(w)?;
                sum(g, "b", &[computed]).and_then(|_| sum(g, "a", &[v, computed])).map(drop)
            },
            vec![needing(&[&[1]]), Scripted::on(7)],
            [8, 7],
        ),
        (
            "on the second set, as the first comes too late",
            |g, v, w| {
                let late = sum(g, "c", &[v])?;
                sum(g, "a", &[v, late, w]).and_then(|_| sum(g, "b", &[w])).map(drop)
            },
            vec![needing(&[&[1], &[2]]), Scripted::on(4), fallback()],
            [5, 4],
        ),
        (
            "a cycle, which a creator with no needs breaks",
            |g, v, w| sum(g, "a", &[v, w]).and_then(|_| sum(g, "a", &[w, v])).and_then(|_| sum(g, "b", &[w])).map(drop),
            vec![needing(&[&[1]]), fallback()],
            [13, 12],
        ),
    ];
    for (case, build, opxs, expected) in cases {
        let graph = graph(|g| {
            let (v, w) = (weight(g, "v", &[2])?, weight(g, "w", &[2])?);
            build(g, v, w)
        });
        let program = lower(&graph, &settings(opxs));
        assert_eq!([tiles(&program, "v")[0], tiles(&program, "w")[0]], expected, "{case}");
    }
}

#[test]
fn equivalent_creators_are_asked_once() {
    let graph = graph(|g| {
        let w = weight(g, "w", &[6])?;
        (0..3).try_for_each(|part| cut(g, w, 0, 2 * part, 2 * part + 2).and_then(|x| sum(g, "a", &[x])).map(drop))
    });
    let opx = Scripted::on(3);
    assert_eq!(tiles(&lower(&graph, &settings([opx.clone()])), "w"), [3; 6]);
    assert_eq!(opx.creations.load(Ordering::Relaxed), 1);
}

#[test]
fn each_linear_tensor_starts_after_the_last() {
    let graph = graph(|g| {
        let [a, b, c] = [("a", 32 * 5), ("b", 3), ("c", 32 * 12)];
        [a, b, c].into_iter().try_for_each(|(name, size)| weight(g, name, &[size]).map(drop))
    });
    let program = lower(&graph, &checked());
    let starts = |name| tiles(&program, name).into_iter().step_by(32).collect::<Vec<_>>();
    assert_eq!([starts("a"), starts("b"), starts("c")].concat(), (0..18).map(|tile| tile % TILES).collect::<Vec<_>>());
}

#[test]
fn what_no_creator_covers_is_spread() {
    let graph =
        graph(|g| weight(g, "w", &[17, 64]).and_then(|w| cut(g, w, 0, 4, 5)).and_then(|x| sum(g, "a", &[x])).map(drop));
    let program = lower(&graph, &settings([Scripted::on(3)]));
    let expected: Vec<_> = (0..TILES).map(|tile| if tile == 3 { 128 } else { 64 }).collect();
    assert_eq!(find(&program, &Storage::State("w".into())).1.mapping.elements_per_tile(TILES), expected);
}

#[test]
fn an_external_output_is_laid_out_by_its_consumer() {
    let graph = graph(|g| {
        let x = g.constant(ramp(&TensorType::new(DType::F32, [6])));
        sum(g, "a", &[x]).and_then(|y| sum(g, "b", &[y])).map(drop)
    });
    let program = lower(&graph, &settings([Scripted { is_external: true, ..Scripted::on(2) }, Scripted::on(11)]));
    let first = graph.outputs().next().unwrap().0;
    assert_eq!([tiles(&program, "constant"), tiles(&program, first)], [[2; 6], [11; 6]]);
}

#[test]
fn optimizer_state_and_accumulators_copy_their_weight() {
    let mut g = Builder::new();
    let x = input(&mut g, "x", &[8, 96]).unwrap();
    let hidden = g.linear("first", x, 96, 64).and_then(|x| g.relu(x)).unwrap();
    let loss = g.linear("second", hidden, 64, 96).and_then(|y| g.mse(y, x)).unwrap();
    g.set_loss(loss).unwrap();
    let (model, adam) = (g.finish(), Optimizer::from(AdamW::new(0.1)));
    for (optimizer, moments) in [
        (Sgd::new(0.1).momentum(0.9).into(), 1),
        (adam.clone().with_max_grad_norm(1.0), 2),
        (adam, 2),
        (Lamb::new(0.1).into(), 2),
    ] {
        let pipeline = Pipeline::training(&optimizer);
        let whole = pipeline.run(&model, &[]).unwrap();
        let (micro_batch, update) = pipeline.run_accumulating(&model, &[], Accumulation::Mean(2)).unwrap();
        for routines in [&[("step", &whole)][..], &[("micro-batch", &micro_batch), ("update", &update)]] {
            let target = IpuTarget::default().with_tiles(TILES);
            let program = poptorch_opx::ipu::lower(routines, &target, &checked(), Calls::default()).unwrap();
            for (_, weight) in model.states() {
                let is_follower = |name: &str| name.ends_with(&format!("___{}", weight.name));
                let states = program
                    .variables()
                    .filter(|(_, x)| matches!(&x.storage, Storage::State(name) if is_follower(name)));
                let followers: Vec<_> = states.map(|(_, x)| &x.name).collect();
                assert_eq!(followers.len(), moments + routines.len() - 1, "{followers:?}");
                for name in followers {
                    assert!(tiles(&program, name) == tiles(&program, &weight.name), "{name} with {optimizer:?}");
                }
            }
        }
    }
}

#[test]
fn a_long_chain_of_dependencies_is_laid_out_without_deep_recursion() {
    let graph = graph(|g| {
        let weights = (0..3000).map(|at| weight(g, &format!("w{at}"), &[2])).collect::<Result<Vec<_>, _>>()?;
        let mut sums = weights.windows(2).enumerate();
        sums.try_for_each(|(at, pair)| g.add(pair[0], pair[1]).and_then(|y| g.output(&format!("y{at}"), y)))
    });
    let program = super::try_lower(&graph, &Settings::default()).unwrap();
    assert_eq!(tiles(&program, "w0"), tiles(&program, "w1"));
}
