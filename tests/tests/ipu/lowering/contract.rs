//! The services that an Opx gets, and what happens to one that breaks the contract.

use poptorch_compiler::{Builder, Custom, DType, Graph, Tensor, TensorType};
use poptorch_model::SimError;
use poptorch_opx::ipu::{Calls, CreatorType, GrowCx, Opx, OpxError, Settings, Site, ViewChanger};
use poptorch_primitive::{Span, View};
use poptorch_program::Operand;
use poptorch_program::ipu::{Action, IpuTarget};

use super::scripted::{Scripted, add, place, sum};
use super::{TILES, checked, graph, input, lower, outline, ramp, simulate, try_lower, weight};

/// The layer `layer` adds up `count` uses of a scratch tensor, which is read again afterwards.
fn with_live_input(count: usize) -> Graph {
    graph(|g| {
        let x = input(g, "x", &[4]).and_then(|x| g.relu(x))?;
        g.set_label(Some("layer"));
        let total = sum(g, "a", &vec![x; count])?;
        g.set_label(None);
        g.mul(x, total).and_then(|y| g.output("y", y))
    })
}

fn padded(storage: usize, start: usize, count: usize) -> Option<ViewChanger> {
    Some(ViewChanger::new([storage], [View::Slice(vec![Span::new(start, count, 1)])]))
}

#[test]
fn a_broken_contract_names_the_op_and_the_operands() {
    let returns_input = || Scripted::growing(|cx| Ok(vec![cx.inputs()[0].clone()]));
    for (opx, expected) in [
        (returns_input(), "output 0 overlaps input 0, which is still needed; copy it, or declare it in `aliases`"),
        (
            Scripted { kind: CreatorType::Unwind, ..Scripted::on(1) },
            "its Opx says that it can unwind output 0 to input 0; implement `unwind_layout`",
        ),
        (Scripted::growing(|_| Ok(vec![])), "its Opx returned 0 outputs; return all 1"),
        (
            Scripted::growing(|cx| Ok(vec![cx.zeros(&TensorType::new(DType::F32, [5]))?])),
            "its Opx returned f32[5] as output 0; return f32[4]",
        ),
        (Scripted::growing(|_| Err(OpxError::Failed("it is tired".into()))), "it is tired"),
        (Scripted::on(TILES), "its Opx's mapping for input 0 does not fit shape [4] and the target"),
        (Scripted { needs: vec![vec![7]], ..Scripted::on(1) }, "its Opx makes input 0 depend on input 7"),
        (
            Scripted { changer: padded(8, 0, 3), ..Scripted::on(1) },
            "its Opx's view changer does not lead from [8] to [4]",
        ),
        (Scripted { changer: padded(8, 6, 4), ..Scripted::on(1) }, "does not lie inside shape [8]"),
    ] {
        let graph = graph(|g| {
            let x = input(g, "x", &[4])?;
            let total = g.scope("layer", |g| sum(g, "a", &[x]))?;
            sum(g, "b", &[total]).map(drop)
        });
        let settings = checked().with_opx("test.a", opx).with_opx("test.b", Scripted::on(2));
        let message = try_lower(&graph, &settings).unwrap_err().to_string();
        assert!(message.starts_with("test.a:1 `layer`: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn what_an_opx_promises_it_must_implement() {
    struct Boastful(CreatorType, usize);
    impl Opx for Boastful {
        fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
            Ok(vec![place(cx)])
        }
        fn creator_type(&self, _: &Site, _: usize) -> CreatorType {
            self.0
        }
        fn parts(&self, _: &Site) -> usize {
            self.1
        }
    }
    for (opx, method) in
        [(Boastful(CreatorType::Create, 0), "`create_input`"), (Boastful(CreatorType::DeadEnd, 1), "`grow_part`")]
    {
        let message = try_lower(&with_live_input(1), &checked().with_opx("test.a", opx)).unwrap_err().to_string();
        assert!(message.ends_with(method), "{message}");
    }
}

#[test]
fn an_alias_is_allowed_if_declared_for_any_use_of_a_repeated_input() {
    for (case, aliased_input, checks, is_allowed) in [
        ("undeclared", None, true, false),
        ("unchecked", None, false, true),
        ("the first", Some(0), true, true),
        ("the second", Some(1), true, true),
    ] {
        let opx = Scripted { aliased_input, ..Scripted::growing(|cx| Ok(vec![cx.inputs()[1].clone()])) };
        let settings = Settings::default().with_alias_checking(checks).with_opx("test.a", opx);
        assert_eq!(try_lower(&with_live_input(2), &settings).is_ok(), is_allowed, "{case}");
    }
}

#[test]
fn an_alias_keeps_its_input_from_being_overwritten() {
    let graph = graph(|g| {
        let x = input(g, "x", &[4]).and_then(|x| g.relu(x))?;
        let (same, negated) = (g.custom(Custom::new("test", "a", 1), &[x])?[0], g.neg(x)?);
        g.sub(same, negated).and_then(|y| g.output("y", y))
    });
    let opx = Scripted::growing(|cx| Ok(vec![cx.inputs()[0].clone()]));
    lower(&graph, &Settings::default().with_opx("test.a", opx));
}

#[test]
fn modify_checking_catches_an_op_that_spoils_a_live_input() {
    let spoils = Scripted::growing(|cx| {
        let x = cx.inputs()[0].clone();
        let output = cx.clone_and_copy(&x)?;
        cx.fill_zeros(&x)?;
        Ok(vec![output])
    });
    let (live, settings) = (with_live_input(1), checked().with_opx("test.a", spoils));
    let outcome = |settings: &Settings| simulate(&live, &try_lower(&live, settings).unwrap()).1;
    assert_eq!(
        outcome(&settings),
        Err(SimError::Changed { label: "layer".into(), operand: "input 0 (f32[4])".into() })
    );
    assert_eq!(outcome(&settings.clone().with_modify_checking(false)), Ok(()));
    let dying = graph(|g| input(g, "x", &[4]).and_then(|x| g.relu(x)).and_then(|x| sum(g, "a", &[x])).map(drop));
    lower(&dying, &settings);
}

#[test]
fn the_services_make_constants_zeros_and_broadcasts() {
    let opx = Scripted::growing(|cx| {
        let (x, ty) = (cx.inputs()[0].clone(), cx.computation().inputs()[0].clone());
        let [up, down] = [2.0, -2.0].map(|value| cx.constant(Tensor::scalar(DType::F32, value)));
        let terms = [x, cx.zeros(&ty)?, cx.broadcast(&up, &ty.shape)?, cx.broadcast(&down, &ty.shape)?];
        let output = place(cx);
        cx.compute([add(&terms, &output)?]);
        Ok(vec![output])
    });
    lower(&with_live_input(1), &checked().with_opx("test.a", opx));
}

#[test]
fn broadcasting_to_a_lower_rank_is_a_shape_error() {
    let opx = Scripted::growing(|cx| Ok(vec![cx.broadcast(&cx.inputs()[0], &[])?]));
    let message = try_lower(&with_live_input(1), &checked().with_opx("test.a", opx)).unwrap_err().to_string();
    assert!(message.contains("[4] does not broadcast to []"), "{message}");
}

#[test]
fn unplaced_operands_belong_on_the_ops_tiles() {
    let opx = Scripted::growing(|cx| {
        Err(OpxError::Failed(format!("{:?}", [cx.tiles(), cx.operand_tiles(0), cx.operand_tiles(1)])))
    });
    let (graph, target) = (with_live_input(1), IpuTarget::default().with_tiles(4).with_ipus(2));
    let calls: Calls = Calls::new(graph.registry(), |body| Ok(body.clone()));
    let error = poptorch_opx::ipu::lower(&[("step", &graph)], &target, &checked().with_opx("test.a", opx), calls);
    assert_eq!(error.unwrap_err().to_string(), "test.a:1 `layer`: [0..4, 0..4, 0..4]");
}

#[test]
fn parts_run_in_one_step() {
    let opx = Scripted { parts: 4, ..Scripted::growing(|cx| Ok(vec![place(cx)])) };
    let program = lower(&with_live_input(2), &Settings::default().with_opx("test.a", opx));
    let steps: Vec<_> = program.moments().into_iter().filter(|step| &*step.label == "layer").collect();
    assert!(
        matches!(steps[..], [step] if matches!(&step.action, Action::Compute(work) if work.len() == 4)),
        "{program}"
    );
}

#[test]
fn a_view_changer_pads_inputs_and_constants_with_zeros_but_not_state() {
    // It adds the padding to the tensor, which gives the tensor only if that is zeros.
    let grow = |cx: &mut GrowCx| {
        let (mut terms, output) = (cx.inputs().to_vec(), place(cx));
        terms
            .extend(cx.input_storage(0).map(|all| Operand::new(all.variable, all.layout.slice(&[Span::new(5, 3, 1)]))));
        cx.compute([add(&terms, &output)?]);
        Ok(vec![output])
    };
    let settings = checked().with_opx("test.a", Scripted { changer: padded(8, 1, 3), ..Scripted::growing(grow) });
    type Source = fn(&mut Builder) -> poptorch_compiler::TensorId;
    let sources: [(Source, &str, usize); 3] = [
        (|g| input(g, "x", &[3]).unwrap(), "x storage", 8),
        (|g| g.constant(ramp(&TensorType::new(DType::F32, [3]))), "constant", 8),
        (|g| weight(g, "w", &[3]).unwrap(), "w", 3),
    ];
    for (source, name, elements) in sources {
        let graph = graph(|g| {
            let x = source(g);
            sum(g, "a", &[x]).map(drop)
        });
        assert_eq!(super::tiles(&lower(&graph, &settings), name), vec![1; elements], "{name}");
    }
}

#[test]
fn a_concatenation_is_made_inside_its_padding() {
    let graph = graph(|g| {
        let (a, b) = (input(g, "a", &[2, 3])?, input(g, "b", &[2, 5])?);
        let padded = g.concat(&[a, b], 1).and_then(|x| g.pad(x, [1, 2, 0, 1]))?;
        sum(g, "a", &[padded]).map(drop)
    });
    assert_eq!(outline(&lower(&graph, &checked())), "load fill assemble test.a:1 store");
}

#[test]
fn storage_that_a_producer_leaves_unused_is_not_taken_for_the_tensor() {
    let graph = graph(|g| {
        let padded = input(g, "x", &[3]).and_then(|x| sum(g, "a", &[x])).and_then(|x| g.pad(x, [1, 2]))?;
        g.output("y", padded)
    });
    let elsewhere = Scripted::growing(|cx| Ok(vec![cx.clone_and_copy(&cx.inputs()[0].clone())?]));
    lower(&graph, &checked().with_opx("test.a", Scripted { is_external: true, ..elsewhere }));
}

#[test]
fn bad_settings_and_graphs_are_refused() {
    let refusal = |graph: &Graph, settings: Settings| try_lower(graph, &settings).unwrap_err().to_string();
    let plain = with_live_input(1);
    assert!(refusal(&plain, checked().with_available_memory_proportion(f64::NAN)).contains("from 0 to 1"));
    let mut unregistered = plain.clone();
    *unregistered.registry_mut() = Default::default();
    assert!(refusal(&unregistered, checked()).contains("custom op `test.a`"));
    let mut g = Builder::new();
    input(&mut g, "x", &[2]).and_then(|x| g.relu(x)).and_then(|y| g.output("y", y)).unwrap();
    assert!(refusal(&g.finish(), checked()).contains("expand the graph"));
    let [short, long] = [2, 3].map(|size| graph(|g| weight(g, "w", &[size]).map(drop)));
    let error =
        poptorch_opx::ipu::lower(&[("a", &short), ("b", &long)], &IpuTarget::default(), &checked(), Calls::default());
    assert_eq!(
        error.unwrap_err().to_string(),
        "state `w` is f32[2] in one routine and f32[3] in another; give it one type"
    );
}
