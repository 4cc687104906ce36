use poptorch_ir::Builder;
use poptorch_model::Profile;
use poptorch_primitive::{Contraction, Conv, Expr, Product, Window};
use poptorch_program::ipu::cost::ProductTypes;
use poptorch_program::ipu::{IpuTarget, Mapping, Method};
use poptorch_tensor::DType::{F16, F32};
use poptorch_tensor::Shape;

use super::estimate::stages;
use super::placement::Placement;
use super::problem::Problem;
use super::search::plan;
use crate::LowerError;
use crate::ipu::{Calls, Settings, lower};

const TILE: f64 = 638_976.0;

fn problem(product: Product, left: &[usize], right: &[usize]) -> Problem {
    let [left, right]: [Shape; 2] = [left.into(), right.into()];
    let result = product.shape(&left, &right).unwrap();
    Problem::new(&product, [left, right, result], ProductTypes::new([F16; 2], Some(F16)), |_, _| false).unwrap()
}

fn conv(groups: usize) -> Conv {
    Conv::new(vec![Window::new(3, 1, 1, (1, 1)); 2], groups)
}

fn large_problems() -> Vec<Problem> {
    let (image, filters) = ([16, 128, 28, 28], [128, 128, 3, 3]);
    vec![
        problem(Product::Matmul, &[4096, 4096], &[4096, 4]),
        problem(Product::Matmul, &[4096, 4096], &[4096, 4096]),
        problem(Product::Matmul, &[1024, 1024], &[1024, 65_536]),
        problem(Product::Matmul, &[8, 12, 256, 64], &[8, 12, 64, 256]),
        problem(Product::Conv(conv(1)), &image, &filters),
        problem(Product::Conv(conv(32)), &image, &[128, 4, 3, 3]),
        problem(Product::ConvInputGrad(conv(1), image.into()), &image, &filters),
        problem(Product::ConvFilterGrad(conv(1)), &image, &image),
    ]
}

#[test]
fn a_plan_keeps_to_its_memory_and_is_no_quicker_for_less() {
    for problem in large_problems() {
        let estimates = [1.0, 0.6, 0.2, 0.1].map(|proportion| {
            let estimate = plan(&problem, &IpuTarget::bow(), proportion).estimate;
            assert!(estimate.bytes as f64 <= proportion * TILE, "{problem:?} in {proportion}");
            estimate
        });
        assert!(estimates.is_sorted_by_key(|estimate| estimate.cycles), "{problem:?}: {estimates:?}");
    }
}

#[test]
fn a_bound_that_cannot_be_met_is_doubled_and_at_last_dropped() {
    let (problem, target) = (&large_problems()[1], IpuTarget::bow());
    let least = plan(problem, &target, 0.0).estimate.bytes as f64;
    let proportion = least / TILE / 6.0;
    assert_eq!(plan(problem, &target, proportion), plan(problem, &target, 8.0 * proportion));
    assert!(plan(problem, &target, proportion).estimate.bytes as f64 >= least);
    let hopeless = plan(problem, &target.with_tiles(1), 0.6);
    assert_eq!((hopeless.parts, hopeless.serial), (vec![1; 3], None));
}

#[test]
fn the_vector_unit_takes_what_would_leave_the_matrix_unit_idle() {
    for (case, problem, is_vector) in [
        ("depthwise", problem(Product::Conv(conv(256)), &[8, 256, 28, 28], &[256, 1, 3, 3]), true),
        ("matrix by vector", problem(Product::Matmul, &[4096, 4096], &[4096, 1]), true),
        ("dense", problem(Product::Conv(conv(1)), &[8, 256, 28, 28], &[256, 256, 3, 3]), false),
    ] {
        assert_eq!(plan(&problem, &IpuTarget::bow(), 0.6).method == Method::Vector, is_vector, "{case}");
    }
}

#[test]
fn factors_and_sums_are_spread_evenly() {
    for problem in large_problems() {
        let plan = plan(&problem, &IpuTarget::bow(), 0.6);
        let placement = Placement::new(problem, plan, 0..1472);
        for (home, shape) in placement.homes.iter().zip(&placement.problem.shapes) {
            assert_eq!((&home.shape(), home.covered()), (shape, shape.elements()));
            let most = Mapping::from(home.clone()).elements_per_tile(1472).into_iter().max().unwrap();
            assert!(most <= 3 * shape.elements() / 1472 / 2 + 128, "{most} of {shape}: {:?}", placement.plan);
        }
    }
}

#[test]
fn deep_sums_take_more_stages() {
    for (depth, expected) in [(1, &[][..]), (15, &[1]), (16, &[4, 1]), (124, &[11, 1]), (125, &[25, 5, 1])] {
        assert_eq!(stages(depth).map(|stage| stage.left).collect::<Vec<_>>(), expected, "{depth}");
    }
}

/// The estimate also charges for the share of each factor that a tile already has, so it may be a little higher.
#[test]
fn the_estimate_is_what_the_profile_shows() {
    for mut problem in large_problems().into_iter().skip(1) {
        problem.types = ProductTypes::new([F32; 2], None);
        let mut g = Builder::new();
        let factors = [0, 1].map(|at| g.input(["a", "b"][at], F32, problem.shapes[at].iter().copied()).unwrap());
        let product = Contraction::new(problem.product.clone(), Expr::identity(F32));
        g.primitive(product.into(), &factors).and_then(|results| g.output("y", results[0])).unwrap();
        let (target, settings) = (IpuTarget::bow(), Settings::default().with_synthetic_data(true));
        let program = lower::<LowerError>(&[("main", g.graph())], &target, &settings, Calls::default()).unwrap();
        let (shown, plan) = (Profile::new(&program).cycles(), plan(&problem, &target, 0.6));
        let ratio = shown as f64 / plan.estimate.cycles as f64;
        assert!((0.85..=1.02).contains(&ratio), "{shown} cycles for {plan:?}");
    }
}
