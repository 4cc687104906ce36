use poptorch_primitive::{Computation, Contraction, Expr, Layout, Map, Primitive, Product, Term};
use poptorch_tensor::DType::{self, BF16, F16, F32, F64, I32};
use poptorch_tensor::TensorType;

use super::*;
use crate::ipu::{Blocks, Grid, IpuTarget, IpuVersion, Method};
use crate::{Operand, VariableId};

fn on_one_tile(primitive: impl Into<Primitive>, dtype: DType, inputs: &[&[usize]]) -> Blocks {
    let inputs = inputs.iter().map(|&shape| TensorType::new(dtype, shape)).collect();
    let computation = Computation::new(primitive.into(), inputs).unwrap();
    let operand = |(at, ty): (usize, &TensorType)| Operand::new(VariableId::new(at), Layout::row_major(&ty.shape));
    let operands = computation.operands().iter().enumerate().map(operand).collect();
    let grid = Grid::on_tile(&computation.whole().shape(), 0);
    Blocks::new(computation, operands, grid)
}

fn cycles(target: &IpuTarget, blocks: &Blocks, stored: DType) -> f64 {
    block_cycles(target, blocks, &vec![stored; blocks.operands.len()], &blocks.computation.whole()) as f64
}

fn matmul(dtype: DType, partials: Option<DType>, [m, k, n]: [usize; 3]) -> Blocks {
    let mut contraction = Contraction::new(Product::Matmul, Expr::identity(dtype));
    contraction.partials = partials;
    on_one_tile(contraction, dtype, &[&[m, k], &[k, n]]).with_method(Method::Amp)
}

fn addition(dtype: DType, elements: usize) -> Blocks {
    let add = Expr::new(&[dtype; 2], &[Term::arg(0) + Term::arg(1)]).unwrap();
    on_one_tile(Map::new([elements], add), dtype, &[&[elements], &[elements]])
}

fn assert_near(found: f64, measured: f64, tolerance: f64, case: impl std::fmt::Debug) {
    assert!((found / measured - 1.0).abs() <= tolerance, "{case:?}: {found} against {measured}");
}

/// Measured on a Bow, in the notebooks of TessellateIPU.
#[test]
fn single_vertices_take_their_measured_time() {
    let bow = IpuTarget::bow();
    for (rows, measured) in [(16, 402.0), (64, 584.0), (256, 1352.0), (1024, 4424.0)] {
        assert_near(cycles(&bow, &matmul(F32, Some(F16), [rows, 16, 16]), F16), measured, 0.05, rows);
    }
    assert_near(cycles(&bow, &addition(F32, 1024), F32), 1860.0 - 45.0, 0.05, "addition");
}

/// Measured on a GC2 by Jia et al.
#[test]
fn the_smallest_transfers_take_their_measured_time() {
    let gc2 = IpuTarget::new(IpuVersion::Ipu1);
    let nanoseconds = |cycles: u64| cycles as f64 * 1e9 / gc2.clock_hz as f64;
    let word = Traffic { received_bytes: 4, received_messages: 1, ..Traffic::default() };
    assert_near(nanoseconds(gc2.sync_cycles + exchange_cycles(&gc2, &word)), 133.0, 0.01, "between tiles");
    assert_near(nanoseconds(link_cycles(&gc2, 4)), 633.0, 0.01, "between chips");
    assert_eq!([exchange_cycles(&gc2, &Traffic::default()), link_cycles(&gc2, 0), host_cycles(&gc2, 0)], [0; 3]);
}

#[test]
fn long_products_approach_the_published_peaks() {
    for (name, stored, partials, peak) in [
        ("ipu1", F32, None, 31.1),
        ("ipu1", F16, None, 124.5),
        ("ipu1", F16, Some(F16), 124.5),
        ("ipu2", F16, Some(F16), 250.0),
        ("ipu21", F32, None, 70.0),
        ("ipu21", F16, Some(F16), 280.0),
        ("bow", F16, Some(F16), 350.0),
    ] {
        let (target, blocks) = (IpuTarget::named(name).unwrap(), matmul(F32, partials, [60_000, 1024, 16]));
        let seconds = cycles(&target, &blocks, stored) / target.clock_hz as f64;
        assert_near(flops(&blocks) as f64 * target.tiles() as f64 / seconds / 1e12, peak, 0.02, (name, stored));
    }
}

#[test]
fn types_without_a_matrix_unit_cost_more() {
    let of = |dtype, stored| cycles(&IpuTarget::bow(), &matmul(dtype, None, [64; 3]), stored);
    let costs = [of(F32, F16), of(F32, F32), of(F32, BF16), of(I32, I32), of(F64, F64)];
    assert!(costs.is_sorted_by(|a, b| a < b), "{costs:?}");
}

#[test]
fn casts_around_half_arithmetic_are_free() {
    let widened = Expr::new(&[F16; 2], &[(Term::arg(0).cast(F32) + Term::arg(1).cast(F32)).cast(F16)]).unwrap();
    let widened = on_one_tile(Map::new([1200], widened), F16, &[&[1200], &[1200]]);
    // 11 + 6 * (26 + 3 * 200 / 4), by the vendor's formula.
    for blocks in [widened, addition(F32, 1200), addition(F16, 1200)] {
        assert_eq!(cycles(&IpuTarget::bow(), &blocks, F16), 1067.0);
    }
}

#[test]
fn neighbours_receive_shared_data_at_twice_the_rate() {
    let cycles = |paired_bytes| {
        exchange_cycles(&IpuTarget::bow(), &Traffic { received_bytes: 8000, paired_bytes, ..Traffic::default() })
    };
    assert_eq!(cycles(0) - cycles(8000), 1000);
}

#[test]
fn an_addition_has_its_published_sizes() {
    let [short, long] = [10, 1000].map(|elements| vertex_code(&addition(F32, elements), &[F32; 3]));
    assert_eq!((short.bytes, vertex_state_bytes(3), short.key), (140, 16, long.key));
    assert_ne!(short.key, vertex_code(&addition(F32, 10), &[F16; 3]).key);
}
