//! Memory and cycles of programs that are small enough to add up by hand.

use poptorch_primitive::{Expr, Function};
use poptorch_program::Storage;
use poptorch_program::ipu::{Action, Grid, IpuTarget, Method, Step, Vertex, cost};
use poptorch_tensor::{DType, TensorType};

use super::{Vectors, map, square};
use crate::{MemoryKind, Profile};

fn two_tiles() -> Vectors {
    Vectors::new(IpuTarget::default().with_tiles(2))
}

/// The published time of an `f32` multiplication of `elements`, a multiple of 12.
fn multiply_cycles(elements: u64) -> u64 {
    11 + 6 * (29 + 3 * elements / 12)
}

#[test]
fn a_step_pays_for_an_exchange_only_where_data_moves() {
    // 480 bytes at 4 a cycle, one message, and the latency.
    let exchange = 120 + 4 + 58;
    for (case, from, to, exchanges, data) in [
        ("all local", 0, 0, 0, [960, 0]),
        ("a far input", 1, 0, 1, [960, 480]),
        ("a far output", 0, 1, 1, [960, 480]),
        ("both far", 1, 1, 2, [960, 960]),
    ] {
        let mut program = two_tiles();
        let (x, y) = (program.state("x", 120, from), program.state("y", 120, to));
        let profile = Profile::new(&program.finish(vec![square("layer", &x, &y, 0)]));
        let cost = profile.cost();
        assert_eq!((cost.compute_cycles, cost.flops), (multiply_cycles(120), 120), "{case}");
        assert_eq!((cost.exchange_cycles, cost.sync_cycles), (exchanges * exchange, exchanges * 150), "{case}");
        assert_eq!((profile.exchange_bytes(), profile.data_bytes()), (exchanges * 480, &data[..]), "{case}");
        assert_eq!(profile.seconds(), (multiply_cycles(120) + exchanges * (exchange + 150)) as f64 / 1.325e9, "{case}");
    }
}

#[test]
fn a_copy_from_another_tile_is_the_exchange_alone() {
    let mut program = two_tiles();
    let (x, y) = (program.state("x", 120, 0), program.state("y", 120, 1));
    let copy = map(Expr::identity(DType::F32), &x, &y, 1).with_method(Method::Copy);
    let profile = Profile::new(&program.finish(vec![Step::new("layer", "copy", Action::Compute(vec![copy.into()]))]));
    assert_eq!((profile.cost().compute_cycles, profile.exchange_bytes()), (0, 480));
    assert_eq!(profile.data_bytes(), [480, 480]);
}

#[test]
fn temporaries_share_memory_and_the_peak_is_itemised() {
    let mut program = two_tiles();
    let (weight, moment) = (program.state("weight", 3, 1), program.state("Accl1___weight", 3, 1));
    let [a, b, c] = ["a", "b", "c"].map(|name| program.vector(name, Storage::Scratch, 3, 1));
    let far = program.vector("far", Storage::Scratch, 3, 0);
    program.vector("unused", Storage::Scratch, 1000, 0);
    let pairs = [(&weight, &a), (&a, &b), (&b, &far), (&b, &c), (&c, &moment)];
    let mut steps: Vec<_> = pairs.map(|(from, to)| square("layer", from, to, 1)).into();
    steps.insert(4, square("last", &far, &c, 1));
    let profile = Profile::new(&program.finish(steps));

    let live: Vec<_> = profile.moments().iter().map(|at| (at.temporary_bytes, at.max_tile_temporary_bytes)).collect();
    assert_eq!(live, [(12, 12), (24, 24), (36, 24), (36, 24), (36, 24), (12, 12)]);
    assert_eq!((profile.data_bytes(), profile.worst_tile(), profile.peak_moment()), (&[12, 48][..], 1, Some(1)));
    let held: Vec<_> = profile.tile_memory()[1].kinds().filter(|&(_, bytes)| bytes > 0).collect();
    let expected = [
        (MemoryKind::Weights, 12),
        (MemoryKind::OptimizerState, 12),
        (MemoryKind::Temporaries, 24),
        (MemoryKind::VertexCode, 140),
        (MemoryKind::VertexState, 6 * cost::vertex_state_bytes(2)),
        (MemoryKind::ControlCode, 6 * cost::CONTROL_CODE_BYTES),
        (MemoryKind::ExchangeCode, 2 * cost::EXCHANGE_CODE_BYTES),
        (MemoryKind::Stacks, cost::TILE_BASE_BYTES),
        (MemoryKind::Alignment, 4 * 4),
    ];
    assert_eq!(held, expected);
    assert_eq!(profile.max_tile_bytes(), expected.iter().map(|(_, bytes)| bytes).sum::<u64>());
    let alive: Vec<_> = profile.worst_tile_tensors().iter().map(|tensor| tensor.name.as_str()).collect();
    assert_eq!(alive, ["weight", "Accl1___weight", "a", "b"]);
    assert_eq!(profile.ops().iter().map(|op| &*op.label).collect::<Vec<_>>(), ["layer", "last"]);
}

#[test]
fn control_flow_multiplies_time_but_not_code() {
    let mut program = two_tiles();
    let (x, y, small) = (program.state("x", 120, 1), program.state("y", 120, 0), program.state("small", 12, 0));
    let flag = TensorType::new(DType::Bool, []);
    let condition = program.0.variable("flag", Storage::State("flag".into()), flag, Grid::on_tile(&[], 0).into());
    let (large, small) = (|| vec![square("large", &x, &y, 0)], || vec![square("small", &small, &small, 0)]);
    let cases = [
        ("repeat", Action::Repeat { count: 5, body: large() }, 5, 1),
        ("no trips", Action::Repeat { count: 0, body: large() }, 0, 1),
        ("serial", Action::Serial(vec![large(), large(), large()]), 3, 1),
        ("then", Action::If { condition: condition.clone(), then: large(), otherwise: small() }, 1, 2),
        ("otherwise", Action::If { condition, then: small(), otherwise: large() }, 1, 2),
    ];
    for (case, action, ..) in &cases {
        program.0.routine(*case, vec![Step::new("flow", "flow", action.clone())]);
    }
    let program = program.0.finish().unwrap();
    let vertices: u64 = cases.iter().map(|case| case.3).sum();
    for (number, (case, _, trips, _)) in cases.into_iter().enumerate() {
        let profile = Profile::with_runs(&program, &[vec![0; number], vec![2]].concat());
        assert_eq!(profile.cost().compute_cycles, 2 * trips * multiply_cycles(120), "{case}");
        assert_eq!(profile.exchange_bytes(), 2 * trips * 480, "{case}");
        assert_eq!(profile.memory()[MemoryKind::VertexState], vertices * cost::vertex_state_bytes(2), "{case}");
    }
    assert_eq!(Profile::with_runs(&program, &[usize::MAX]).cycles(), u64::MAX);
}

#[test]
fn streams_cost_host_time_and_vertices_on_one_tile_take_turns() {
    let mut program = Vectors::new(IpuTarget::default().with_ipus(2).with_tiles(2));
    let x = program.vector("x", Storage::Input("x".into()), 1000, 0);
    let vertices = [(1, 70), (2, 50), (2, 40)].map(|(tile, cycles)| {
        Vertex::new("look", Function::new(|_, _| Ok(())), tile).input("x", x.clone()).with_cycles(cycles).into()
    });
    let steps = [Action::Load(vec![x.variable]), Action::Compute(vertices.into())];
    let profile = Profile::new(&program.finish(steps.map(|action| Step::new("layer", "op", action)).into()));
    let cost = profile.cost();
    // 8.81 us of latency, then 4,000 bytes at 12.5 GB/s, at 1.325 GHz.
    assert_eq!((cost.host_bytes, cost.host_cycles), (4000, 11_674 + 424));
    assert_eq!((cost.compute_cycles, cost.exchange_bytes, cost.link_bytes), (90, 12_000, 8000));
    assert_eq!(profile.data_bytes(), [4000, 4000, 8000, 0]);
}
