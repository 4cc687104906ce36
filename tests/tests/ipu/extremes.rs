//! Shapes at the edges of what the planners are for: thin products, large windows, long filters and many indices.

use poptorch_compiler::DType::{F16, F32, I64};
use poptorch_compiler::{
    Builder, Compiler, Conv, DType, Mode, PartialsType, Pool, ReducedAxes, SyntheticData, Tensor, TensorId, TensorType,
};
use poptorch_model::{Advice, Profile};
use poptorch_primitive::Primitive;
use poptorch_program::ipu::{Action, Work};
use poptorch_tests::{Built, Case};

use crate::agree::{TILES, Trial, bold_optimizer, options};
use crate::calibration::{on, profile};

type Types<'a> = &'a [(DType, &'a [usize])];
type Build = fn(&mut Builder, &[TensorId]) -> Built;

/// The profile on a Bow of one op on inputs of these types, with half partials and no host transfer.
fn of_op(inputs: Types, build: impl FnOnce(&mut Builder, &[TensorId]) -> Built) -> Profile {
    let mut g = Builder::new();
    let input = |(at, &(dtype, shape)): (usize, &(DType, &[usize]))| {
        g.input(["a", "b"][at], dtype, shape.iter().copied()).unwrap()
    };
    let inputs: Vec<_> = inputs.iter().enumerate().map(input).collect();
    build(&mut g, &inputs).and_then(|y| g.output("y", y)).unwrap();
    profile(g, on("bow").with_matmul_partials(PartialsType::Half).with_synthetic_data(SyntheticData::Zeros))
}

#[test]
fn a_narrower_product_is_hardly_ever_slower() {
    for (dtype, rows, depth) in [(F16, 4096, 4096), (F32, 4096, 4096), (F16, 2047, 3001), (F32, 1000, 1000)] {
        let mut slowest = 0;
        for columns in (1..=20).chain([23, 31, 32, 33, 47, 63, 64]) {
            let factors = [(dtype, &[rows, depth][..]), (dtype, &[depth, columns])];
            let cycles = of_op(&factors, |g, x| g.matmul(x[0], x[1])).cycles();
            assert!(slowest <= cycles + cycles / 10, "{dtype} {rows} {depth} {columns}: {cycles} after {slowest}");
            slowest = slowest.max(cycles);
        }
    }
}

#[test]
fn only_the_arithmetic_that_was_asked_for_counts() {
    let cases: [(&str, Types, Build, u64); 6] = [
        ("partial sums", &[(F16, &[4096, 4096]), (F16, &[4096, 4])], |g, x| g.matmul(x[0], x[1]), 2 * 4096 * 4096 * 4),
        ("slices", &[(F32, &[8192, 8192]), (F32, &[8192, 8192])], |g, x| g.matmul(x[0], x[1]), 2 << 39),
        ("a gather", &[(F16, &[1_000_000, 16]), (I64, &[65_536])], |g, x| g.gather(x[0], x[1], 0), 0),
        ("stages", &[(F32, &[1 << 20])], |g, x| g.reduce_sum(x[0], [0], ReducedAxes::Drop), 1 << 20),
        ("a pool", &[(F32, &[1, 1, 1024, 1024])], |g, x| g.pool(x[0], Pool::max(&[512, 512]).strides(&[256])), 9 << 18),
        ("integers", &[(I64, &[64, 64]), (I64, &[64, 64])], |g, x| g.matmul(x[0], x[1]), 0),
    ];
    for (case, inputs, build, flops) in cases {
        assert_eq!(of_op(inputs, build).cost().flops, flops, "{case}");
    }
}

#[test]
fn large_windows_and_long_filters_fit() {
    let cases: [(&str, &[&[usize]], Build); 5] = [
        ("side by side", &[&[1, 3, 1024, 1024]], |g, x| g.pool(x[0], Pool::average(&[512, 512]).strides(&[512]))),
        ("overlapping", &[&[1, 3, 1024, 1024]], |g, x| g.pool(x[0], Pool::max(&[512, 512]).strides(&[200]).padding(7))),
        ("one long axis", &[&[1, 1, 1_000_000]], |g, x| g.pool(x[0], Pool::average(&[333_331]).strides(&[333_331]))),
        ("a filter", &[&[1, 1, 400_000], &[1, 1, 200_000]], |g, x| g.conv(x[0], x[1], None, Conv::default())),
        ("a square", &[&[1, 1, 800, 800], &[2, 1, 512, 512]], |g, x| g.conv(x[0], x[1], None, Conv::default())),
    ];
    for (case, shapes, build) in cases {
        let mut g = Case::new(F32);
        let zeros = |shape: &[usize]| Tensor::zeros(TensorType::new(F32, shape)).unwrap();
        let weights: Vec<_> =
            ["x", "w"].iter().zip(shapes).map(|(name, x)| g.weight(name, zeros(x)).unwrap()).collect();
        build(&mut g, &weights).and_then(|y| g.conclude(&[y])).unwrap();
        let session = Compiler::new(g.graph().clone()).options(on("ipu2")).optimizer(bold_optimizer()).build().unwrap();
        for mode in [Mode::Inference, Mode::Training] {
            assert_eq!(session.ipu_profile(mode, &[]).unwrap().refusal(), None, "{case}, {mode:?}");
        }
    }
}

#[test]
fn a_window_that_cannot_be_cut_is_named_in_the_advice() {
    let profile = of_op(&[(F32, &[1, 1, 900_000])], |g, x| g.pool(x[0], Pool::max(&[400_000]).strides(&[250_000])));
    assert_eq!(profile.advice()[..2], [Advice::SmallerWindows, Advice::SmallerInputs]);
}

#[test]
fn advice_asks_for_less_memory_only_while_there_is_less_to_be_had() {
    let mut g = Builder::new();
    let [a, b] = [("a", [100_000, 1024]), ("b", [1024, 1024])].map(|(name, shape)| g.input(name, F32, shape).unwrap());
    g.matmul(a, b).and_then(|y| g.tanh(y)).and_then(|y| g.output("y", y)).unwrap();
    for (proportion, expected) in [(0.6, [true, false]), (0.2, [false, true]), (0.0, [false, false])] {
        let settings = format!("device=ipu-model tiles_per_ipu=1200 available_memory_proportion={proportion}");
        let session = Compiler::new(g.graph().clone()).options(options(&settings)).build().unwrap();
        let advice = session.ipu_profile(Mode::Inference, &[]).unwrap().advice();
        let found = [Advice::LowerMemoryProportion, Advice::LeastMemory].map(|it| advice.contains(&it));
        assert!(found == expected && advice.contains(&Advice::SmallerBatch), "{proportion}: {advice:?}");
    }
}

#[test]
fn large_windows_give_the_cpus_numbers() {
    let cases: [(&[usize], Pool); 7] = [
        (&[1, 2, 70, 83], Pool::average(&[33, 40]).strides(&[33, 40])),
        (&[1, 1, 70, 83], Pool::max(&[35, 80]).strides(&[35, 5])),
        (&[2, 1, 4001], Pool::max(&[1999]).strides(&[1999])),
        (&[1, 2, 61, 57], Pool::max(&[37, 35]).strides(&[11, 13]).padding(5)),
        (&[1, 2, 61, 57], Pool::average(&[37, 35]).strides(&[11, 13]).padding(5).ceil_mode()),
        (&[1, 1, 70, 83], Pool::average(&[33, 40]).strides(&[33, 40]).ceil_mode()),
        (&[1, 1, 15, 16, 17], Pool::max(&[11, 10, 12]).strides(&[3])),
    ];
    for (shape, pool) in cases {
        for dtype in [F32, F16] {
            let mut g = Case::new(dtype);
            // Whole numbers tie, and the gradient must go to the first of them.
            let values = (0..shape.iter().product::<usize>()).map(|at| ((at * at % 1009 / 100) as f64).into());
            let x = g.weight("x", Tensor::from_scalars(TensorType::new(dtype, shape), values).unwrap()).unwrap();
            g.pool(x, pool.clone()).and_then(|y| g.conclude(&[y])).unwrap();
            let trial = Trial::new(g.graph(), &g.inputs);
            TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(&format!("{pool:?} in {dtype}"), tiles)));
        }
    }
}

#[test]
fn slices_of_taps_give_the_cpus_numbers() {
    let conv = Conv::default;
    let cases: [(&[usize], &[usize], Conv); 4] = [
        (&[1, 1, 340], &[1, 1, 301], conv()),
        (&[2, 4, 420], &[6, 2, 200], conv().groups(2).strides(&[7]).dilations(&[2]).padding(9)),
        (&[1, 2, 15, 21], &[3, 2, 13, 19], conv().strides(&[1, 2]).padding(1)),
        // The first and the last slices fall only on padding.
        (&[1, 1, 20], &[2, 1, 700], conv().padding(345)),
    ];
    for (image, filters, conv) in cases {
        for dtype in [F32, F16] {
            let (mut g, case) = (Case::new(dtype), format!("{filters:?} in {dtype}"));
            let (x, w, bias) = (g.w(image), g.w(filters), g.w(&filters[..1]));
            g.conv(x, w, Some(bias), conv.clone()).and_then(|y| g.relu(y)).and_then(|y| g.conclude(&[y])).unwrap();
            let trial = Trial { settings: "available_memory_proportion=0.002", ..Trial::new(g.graph(), &g.inputs) };
            TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(&case, tiles)));
            let program = trial.session("device=ipu-model").tile_program(Mode::Inference, &[]).unwrap();
            let has_loop = program.moments().iter().any(|step| matches!(step.action, Action::Serial(_)));
            assert!(has_loop || dtype == F16, "{case}");
        }
    }
}

#[test]
fn many_indices_are_shared_among_teams_of_tiles() {
    let large = of_op(&[(F16, &[1_000_000, 16]), (I64, &[65_536])], |g, x| g.gather(x[0], x[1], 0));
    // Were every tile to see every index, it would take over a million.
    assert!(large.fits() && large.cycles() < 400_000, "{large}");

    let mut g = Case::new(F32);
    let indices: Vec<i64> = (0..1201).map(|at| at * at % 8002 - 4001).collect();
    let (table, indices) = (g.w(&[4001, 3]), g.given(Tensor::new([1201], &indices).unwrap()));
    g.gather(table, indices, 0).and_then(|y| g.conclude(&[y])).unwrap();
    let trial = Trial::new(g.graph(), &g.inputs);
    TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees("teams", tiles)));
    let session = Compiler::new(g.graph().clone()).options(options("device=ipu-model")).build().unwrap();
    let program = session.tile_program(Mode::Inference, &[]).unwrap();
    let cuts_indices = |work: &Work| {
        let Work::Blocks(blocks) = work else { return false };
        matches!(blocks.computation.primitive(), Primitive::Gather(_)) && blocks.grid.splits()[0].count() > 1
    };
    let has_teams = |action: &Action| match action {
        Action::Compute(works) => works.iter().filter(|work| cuts_indices(work)).count() > 1,
        _ => false,
    };
    assert!(program.moments().iter().any(|step| has_teams(&step.action)), "{program}");
}
