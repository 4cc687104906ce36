//! Scans, sorts, and the gathers and scatters of elements: their numbers and their faults.

use poptorch_compiler::{Combine, DType, Order, ReducedAxes, Tensor, TensorId};
use poptorch_tests::{Built, Case, io};

use crate::agree::{TILES, Trial};

type Build = fn(&mut Case, TensorId) -> Built;

const SHAPE: [usize; 2] = [37, 23];

/// Indices that repeat, and of which some count from the end.
fn indices(g: &mut Case, shape: [usize; 2], size: i64) -> TensorId {
    let values: Vec<_> = (0..(shape[0] * shape[1]) as i64).map(|at| at * at % (2 * size) - size).collect();
    g.given(Tensor::new(shape, &values).unwrap())
}

fn scatter(g: &mut Case, x: TensorId, (count, size): (usize, i64), combine: Combine) -> Built {
    let (indices, updates) = (indices(g, [30, count], size), g.w(&[30, count]));
    g.scatter_elements(x, indices, updates, 1, combine)
}

fn gather(g: &mut Case, x: TensorId, size: i64) -> Built {
    let indices = indices(g, [50, 23], size);
    g.gather_elements(x, indices, 0)
}

fn concluded(dtype: DType, build: Build) -> Case {
    let mut g = Case::new(dtype);
    let x = g.w(&SHAPE);
    build(&mut g, x).and_then(|y| g.conclude(&[y])).unwrap();
    g
}

#[test]
fn the_simulator_gives_the_cpus_numbers() {
    let cases: &[(&str, Build)] = &[
        ("running sums", |g, x| g.cumsum(x, 0)),
        ("running products", |g, x| g.sin(x).and_then(|x| g.cumprod(x, 1))),
        ("running maxima", |g, x| g.cummax(x, 1)),
        ("running log-sum-exps", |g, x| g.log_cumsum_exp(x, 0)),
        ("a sort", |g, x| Ok(g.sort(x, 0, Order::Ascending)?.0)),
        ("the greatest three", |g, x| Ok(g.top_k(x, [3], 1, Order::Descending)?.0)),
        ("the least", |g, x| g.argmin(x, 1, ReducedAxes::Keep).and_then(|least| g.gather_elements(x, least, 1))),
        ("a gather", |g, x| gather(g, x, 37)),
        ("replacements", |g, x| scatter(g, x, (9, 23), Combine::Replace)),
        ("no replacements", |g, x| scatter(g, x, (0, 23), Combine::Replace)),
        ("scattered products", |g, x| scatter(g, x, (9, 23), Combine::Mul)),
        ("scattered maxima", |g, x| scatter(g, x, (40, 23), Combine::Max)),
        ("a triangle", |g, x| g.tril(x, [-2])),
        ("more counting than folds", |g, x| {
            let (numbers, x) = (g.iota(DType::F32, 37 * 23 * 80)?, g.tile(x, [80, 1])?);
            let wave =
                g.cos(numbers).and_then(|wave| g.reshape(wave, [-1, 23])).and_then(|wave| g.cast_like(wave, x))?;
            g.mul(wave, x)
        }),
        ("bits", |g, x| {
            let bits = g.cast(x, DType::F32).and_then(|x| g.bit_cast(x, DType::I32))?;
            let signs = g.sign(bits).and_then(|signs| g.cast_like(signs, x))?;
            g.mul(signs, x)
        }),
    ];
    for &(case, build) in cases {
        for dtype in [DType::F32, DType::F16] {
            let g = concluded(dtype, build);
            let trial = Trial::new(g.graph(), &g.inputs);
            TILES.into_iter().for_each(|tiles| assert!(trial.assert_agrees(&format!("{case} in {dtype}"), tiles)));
        }
    }
}

#[test]
fn an_index_out_of_range_stops_the_step() {
    let cases: [Build; 2] = [|g, x| gather(g, x, 38), |g, x| scatter(g, x, (9, 24), Combine::Add)];
    for g in cases.map(|build| concluded(DType::F32, build)) {
        for device in ["", "device=sim tiles_per_ipu=7"] {
            let error = Trial::new(g.graph(), &g.inputs).session(device).train(&io(&g.inputs)).unwrap_err();
            assert!(error.to_string().contains("is out of range for an axis"), "{error}");
        }
    }
}
