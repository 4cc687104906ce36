//! The model against published measurements, through the whole compiler.
//!
//! `UPDATE_EXPECT=1` refreshes the tables in `docs/ipu-model.md`.

use std::fmt::Write;
use std::path::Path;

use poptorch_compiler::DType::{self, F16, F32};
use poptorch_compiler::{
    Builder, Compiler, DeviceKind, Mode, Options, PartialsType, SyntheticData, Tensor, TensorType,
};
use poptorch_model::Profile;

/// `[size, size]` by `[size, columns]` on a Bow, in TFLOP/s, and where that was published.
const MEASURED: [(DType, usize, usize, f64, &str); 17] = [
    (F16, 1024, 4, 6.0, "PopSparse"),
    (F16, 1024, 64, 46.0, "PopSparse"),
    (F16, 1024, 1024, 120.0, "PopSparse"),
    (F16, 1024, 16384, 223.0, "PopSparse"),
    (F16, 4096, 4, 18.0, "PopSparse"),
    (F16, 4096, 16, 61.0, "PopSparse"),
    (F16, 4096, 256, 175.0, "PopSparse"),
    (F16, 4096, 1024, 197.7, "SpMM notebook"),
    (F16, 4096, 2048, 211.0, "SpMM notebook"),
    (F32, 1024, 4, 3.7, "PopSparse"),
    (F32, 1024, 64, 21.0, "PopSparse"),
    (F32, 1024, 1024, 44.0, "PopSparse"),
    (F32, 1024, 16384, 59.0, "PopSparse"),
    (F32, 4096, 4, 7.1, "PopSparse"),
    (F32, 4096, 64, 41.0, "PopSparse"),
    (F32, 4096, 512, 52.4, "SpMM notebook"),
    (F32, 4096, 4096, 59.0, "PopSparse"),
];

/// `C += A x B` in `f16` with `f32` partials, by the vendor's simulator: cycles, all bytes, and the fullest tile's.
const SIMULATED: [(&str, [usize; 3], [u64; 3]); 6] = [
    ("ipu2", [200, 64, 10_000], [10_128, 37_024_768, 218_712]),
    ("ipu2", [200, 512, 30_000], [123_952, 256_639_880, 245_816]),
    ("ipu2", [1000, 256, 10_000], [93_032, 302_783_576, 240_472]),
    ("ipu2", [1000, 512, 30_000], [506_247, 621_957_560, 460_824]),
    ("ipu1", [1000, 256, 20_000], [254_923, 247_687_912, 231_448]),
    ("ipu1", [1000, 256, 30_000], [494_187, 299_205_292, 272_664]),
];

#[derive(Clone, Copy, Debug)]
enum Left {
    Input,
    Weight,
}

#[test]
fn matmuls_run_at_their_measured_rates() {
    let mut table =
        String::from("| Type | Product | Measured | Modelled | Error | Source |\n|---|---|---|---|---|---|\n");
    for left in [Left::Weight, Left::Input] {
        let mut errors = Vec::new();
        for (dtype, size, columns, measured, source) in MEASURED {
            let modelled = rate("bow", dtype, size, columns, left);
            let error = error(modelled, measured);
            assert!(error.abs() <= 35.0, "{dtype} {size} by {columns}, {left:?}: {modelled} against {measured}");
            errors.push(error.abs());
            if let Left::Input = left {
                let product = format!("[{size}, {size}] x [{size}, {columns}]");
                writeln!(table, "| {dtype} | {product} | {measured} | {modelled:.1} | {error:+.0}% | {source} |")
                    .unwrap();
            }
        }
        errors.sort_by(f64::total_cmp);
        let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
        assert!(median < 10.0, "{left:?}: the median error is {median}%");
        if let Left::Input = left {
            writeln!(table, "\nThe median error is {median:.1}%, and the largest {worst:.1}%.").unwrap();
        }
    }
    assert_documented("measured", &table);
}

#[test]
fn the_fitted_constant_predicts_rows_that_it_was_not_fitted_to() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let trials = [0, 4, 8, 12, 16, 20, 24, 32].map(|pause| {
        std::fs::write(&file, format!("version = 'bow'\nmessage_cycles = {pause}")).unwrap();
        let target = format!("ipu:{}", file.path().display());
        let of_row =
            |(dtype, size, columns, measured, _)| error(rate(&target, dtype, size, columns, Left::Input), measured);
        (pause, MEASURED.map(of_row))
    });
    let mut table = String::from("| Left out | Best fit to the rest | Median error | Largest |\n|---|---|---|---|\n");
    type IsLeftOut = fn(DType, usize, usize) -> bool;
    let folds: [(&str, IsLeftOut); 6] = [
        ("f16", |dtype, _, _| dtype == F16),
        ("f32", |dtype, _, _| dtype == F32),
        ("Size 1024", |_, size, _| size == 1024),
        ("Size 4096", |_, size, _| size == 4096),
        ("Up to 64 columns", |_, _, columns| columns <= 64),
        ("Over 64 columns", |_, _, columns| columns > 64),
    ];
    for (name, is_left_out) in folds {
        let rows = |errors: &[f64; 17], left_out: bool| -> Vec<_> {
            let chosen = MEASURED.iter().zip(errors).filter(|(row, _)| is_left_out(row.0, row.1, row.2) == left_out);
            chosen.map(|(_, error)| error.abs()).collect()
        };
        let squares = |errors| rows(errors, false).iter().map(|error| error * error).sum::<f64>();
        let (pause, errors) = trials.iter().min_by(|a, b| squares(&a.1).total_cmp(&squares(&b.1))).unwrap();
        let mut errors = rows(errors, true);
        errors.sort_by(f64::total_cmp);
        let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
        assert!(worst <= 35.0, "{name}: {errors:?}");
        writeln!(table, "| {name} | {pause} cycles | {median:.0}% | {worst:.0}% |").unwrap();
    }
    assert_documented("left out", &table);
}

#[test]
fn the_largest_measured_matmuls_fit() {
    for (dtype, size, columns) in [(F16, 1024, 65_536), (F16, 4096, 8192), (F32, 1024, 32_768), (F32, 4096, 4096)] {
        for partials in [PartialsType::Float, PartialsType::Half] {
            for data in [SyntheticData::Off, SyntheticData::Zeros] {
                let options = on("bow").with_matmul_partials(partials).with_synthetic_data(data);
                let profile = profile(matmul(dtype, size, columns, Left::Input), options);
                assert!(profile.fits(), "{dtype} {size} by {columns}, {partials:?}, {data:?}:\n{profile}");
            }
        }
    }
}

#[test]
fn rates_rise_smoothly_with_the_columns_and_stay_below_the_peak() {
    for (dtype, peak) in [(F16, 348.6), (F32, 87.1)] {
        for (size, doublings) in [(256, 15), (2048, 12), (8192, 7)] {
            let rates: Vec<_> =
                (0..doublings).map(|doubling| rate("bow", dtype, size, 4 << doubling, Left::Input)).collect();
            let is_smooth = rates.windows(2).all(|pair| (0.9..=2.05).contains(&(pair[1] / pair[0])));
            assert!(is_smooth && rates.iter().all(|&rate| rate < peak), "{dtype} {size}: {rates:.1?}");
        }
    }
}

#[test]
fn accumulating_matmuls_are_near_the_vendors_simulator() {
    let mut table = String::from(
        "| Target | M, K, N | Cycles | Modelled | All tiles, MB | Modelled | Fullest tile, kB | Modelled |\n\
         |---|---|---|---|---|---|---|---|\n",
    );
    for (target, [m, k, n], [cycles, bytes, fullest]) in SIMULATED {
        let mut g = Builder::new();
        let [a, b, c] =
            [("a", [m, k]), ("b", [k, n]), ("c", [m, n])].map(|(name, shape)| g.input(name, F16, shape).unwrap());
        g.matmul(a, b).and_then(|product| g.add(c, product)).and_then(|sum| g.output("sum", sum)).unwrap();
        let profile = profile(g, on(target).with_synthetic_data(SyntheticData::Zeros));
        let (own_cycles, own_bytes) = (profile.cycles(), profile.tile_bytes().iter().sum::<u64>());
        for (own, theirs) in [(own_cycles, cycles), (own_bytes, bytes)] {
            assert!(error(own as f64, theirs as f64).abs() <= 35.0, "{m}, {k}, {n}: {own} against {theirs}");
        }
        assert_eq!(profile.fits(), fullest <= profile.target().bytes_per_tile as u64, "{m}, {k}, {n}");
        let [bytes, own_bytes] = [bytes, own_bytes].map(|bytes| bytes / 1_000_000);
        let [fullest, own_fullest] = [fullest, profile.max_tile_bytes()].map(|bytes| bytes / 1000);
        let memory = format!("{bytes} | {own_bytes} | {fullest} | {own_fullest}");
        writeln!(table, "| {target} | {m}, {k}, {n} | {cycles} | {own_cycles} | {memory} |").unwrap();
    }
    assert_documented("simulated", &table);
}

/// By how many per cent `modelled` is too high.
pub(crate) fn error(modelled: f64, measured: f64) -> f64 {
    100.0 * (modelled / measured - 1.0)
}

fn rate(target: &str, dtype: DType, size: usize, columns: usize, left: Left) -> f64 {
    let options = on(target).with_matmul_partials(PartialsType::Half).with_synthetic_data(SyntheticData::Zeros);
    let seconds = profile(matmul(dtype, size, columns, left), options).seconds();
    2.0 * (size * size * columns) as f64 / seconds / 1e12
}

fn matmul(dtype: DType, size: usize, columns: usize, left: Left) -> Builder {
    let mut g = Builder::new();
    let a = match left {
        Left::Input => g.input("a", dtype, [size, size]),
        Left::Weight => g.weight("a", Tensor::zeros(TensorType::new(dtype, [size, size])).unwrap()),
    };
    let b = g.input("b", dtype, [size, columns]).unwrap();
    g.matmul(a.unwrap(), b).and_then(|product| g.output("product", product)).unwrap();
    g
}

pub(crate) fn on(target: &str) -> Options {
    Options::default().with_device(DeviceKind::IpuModel).with_ipu_version(target)
}

pub(crate) fn profile(g: Builder, options: Options) -> Profile {
    Compiler::new(g.graph().clone()).options(options).build().unwrap().ipu_profile(Mode::Inference, &[]).unwrap()
}

/// Checks, or refreshes, the text between the page's two comments that carry `name`.
pub(crate) fn assert_documented(name: &str, text: &str) {
    static PAGE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = PAGE.lock();
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/ipu-model.md");
    let (page, mark) = (std::fs::read_to_string(&path).unwrap(), format!("<!-- {name} -->\n"));
    let [before, documented, after] = page.split(&mark).collect::<Vec<_>>()[..] else { panic!("no two {mark}") };
    if std::env::var_os("UPDATE_EXPECT").is_some() {
        std::fs::write(&path, [before, text, after].join(&mark)).unwrap();
    } else {
        assert_eq!(documented, text, "the page is out of date; run this test with UPDATE_EXPECT=1");
    }
}
