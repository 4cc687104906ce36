//! The search for a plan, against trying every plan.

use poptorch_compiler::{Builder, Compiler, DType, DeviceKind, Dim, Mode, Options, Tensor, TensorType};
use poptorch_fit::{Fit, FitError, Step};
use poptorch_tests::{Built, assert_close, floats, io};

use super::{Model, adam, types};
use crate::agree::options;

fn perceptron(widths: &'static [usize]) -> Model {
    let build = |g: &mut Builder| -> Built<()> {
        let mut x = g.input("x", DType::F32, [Dim::open("batch"), widths[0].into()])?;
        for (layer, sizes) in widths.windows(2).enumerate() {
            let y = g.linear(&format!("fc{layer}"), x, sizes[0], sizes[1])?;
            x = g.tanh(y)?;
        }
        let target = g.input("target", DType::F32, [Dim::open("batch"), widths[widths.len() - 1].into()])?;
        let loss = g.mse(x, target)?;
        g.output("y", x).and_then(|()| g.set_loss(loss))
    };
    let mut g = Builder::new();
    build(&mut g).unwrap();
    let batch = move |rows: usize, seed: u64| {
        let [x, target] = [0, widths.len() - 1].map(|at| floats(DType::F32, &[rows, widths[at]], seed + at as u64));
        vec![("x".into(), x), ("target".into(), target)]
    };
    Model { graph: g.finish(), batch: Box::new(batch) }
}

fn search(model: &Model, rows: usize, settings: &str) -> Fit<'static> {
    let compiler = Compiler::new(model.graph.clone()).optimizer(adam());
    Fit::new(Step::new(compiler, Mode::Training, types(&(model.batch)(rows, 0)))).options(options(settings))
}

/// Every way to put so many layers in order on so many IPUs, none of which is idle.
fn placements(layers: usize, ipus: usize) -> impl Iterator<Item = String> {
    let cuts = (0..1_u32 << (layers - 1)).filter(move |cuts| cuts.count_ones() as usize == ipus - 1);
    cuts.map(move |cuts| {
        (0..layers).map(|layer| (cuts % (1 << layer)).count_ones().to_string()).collect::<Vec<_>>().join(",")
    })
}

/// The least time of any plan on chip that fits.
fn exhaustive(model: &Model, layers: usize, ipus: usize, batch: usize, tiles: usize) -> Option<f64> {
    let (mut plans, inputs) = (Vec::new(), (model.batch)(batch, 0));
    for (placement, rows) in placements(layers, ipus).flat_map(|it| (1..=batch).map(move |rows| (it.clone(), rows))) {
        let count = batch / rows;
        let modes = ["Sharded", "Pipelined"].into_iter().take(1 + usize::from(ipus > 1 && count >= 2 * ipus - 1));
        for mode in modes.filter(|_| count * rows == batch) {
            let spread = format!("execution_mode={mode} accumulateOuterFragmentSettings.schedule=Scheduler");
            for recomputation in ["None", "Pipeline", "RecomputeAll"] {
                for (proportion, slices) in [(0.6, 1), (0.15, 1), (0.05, 1), (0.6, 2)] {
                    plans.extend((rows % slices == 0).then(|| {
                        format!(
                            "device=ipu-model threads=1 tiles_per_ipu={tiles} num_ipus={ipus} placement={placement} {} \
                             gradient_accumulation={count} autoRecomputation={recomputation} \
                             available_memory_proportion={proportion} batchSerializationSettings.factor={slices}",
                            if ipus > 1 { &spread } else { "" }
                        )
                    }));
                }
            }
        }
    }
    let profile = |settings: &String| {
        model.session(Some(&adam()), settings).unwrap().ipu_profile(Mode::Training, &types(&inputs)).unwrap()
    };
    plans.iter().map(profile).filter(|profile| profile.fits()).map(|profile| profile.seconds()).reduce(f64::min)
}

#[test]
fn it_finds_the_fewest_ipus_and_a_plan_within_a_twentieth_of_the_best() {
    for (widths, batch, tiles, least_ipus) in [
        (&[24, 700, 24, 8][..], 128, 1, 1),
        (&[64, 200, 160, 200, 10], 12, 1, 2),
        (&[200, 96, 200, 64, 300, 10], 4, 1, 2),
    ] {
        let (model, layers) = (perceptron(widths), widths.len() - 1);
        let found = search(&model, batch, &format!("tiles_per_ipu={tiles}")).on_ipus().unwrap();
        let (best, ipus) = (found.best(), found.best().options().num_ipus());
        assert!(best.fits() && ipus >= least_ipus, "{widths:?}: {found}");
        assert_eq!(best.rows() * best.options().gradient_accumulation(), batch);
        assert!(ipus == 1 || exhaustive(&model, layers, ipus - 1, batch, tiles).is_none(), "{widths:?}: {found}");
        let least = exhaustive(&model, layers, ipus, batch, tiles).unwrap_or_else(|| panic!("no other fits: {found}"));
        assert!(best.seconds() <= 1.05 * least, "{widths:?}: {least} s is possible, against\n{found}");
    }
}

/// Trains under the saved form of `options`, and plainly on the CPU.
fn assert_trains_as_plain(model: &Model, options: &Options, batch: usize) {
    let saved = Options::from_toml(&options.to_toml()).unwrap();
    let mut planned = Compiler::new(model.graph.clone()).optimizer(adam()).options(saved).build().unwrap();
    let mut plain = model.session(Some(&adam()), "").unwrap();
    for step in 0..3 {
        let inputs = (model.batch)(batch, step);
        let losses = [&mut planned, &mut plain].map(|it| Tensor::scalar(DType::F32, it.train(&io(&inputs)).unwrap()));
        assert_close("the loss", &losses[0], &losses[1]);
    }
}

#[test]
fn the_plan_is_the_same_on_any_threads_and_its_options_give_it_again() {
    let model = perceptron(&[100, 160, 120, 200, 64, 10]);
    let [found, again] =
        [1, 3].map(|threads| search(&model, 16, &format!("tiles_per_ipu=1 threads={threads}")).on_ipus().unwrap());
    assert_eq!(found.to_string(), again.to_string());
    let saved = Options::from_toml(&found.best().options().to_toml()).unwrap();
    let session = Compiler::new(model.graph.clone()).optimizer(adam()).options(saved).build().unwrap();
    let profile = session.ipu_profile(Mode::Training, &types(&(model.batch)(16, 0))).unwrap();
    assert_eq!((profile.seconds(), profile.tile_bytes()), (found.best().seconds(), found.profile().tile_bytes()));
    assert_trains_as_plain(&model, &found.best().options().clone().with_device(DeviceKind::Sim), 16);

    let error = session.ipu_profile(Mode::Training, &types(&(model.batch)(32, 0))).unwrap_err();
    assert!(error.to_string().contains("`micro_batch_size`"), "{error}");
}

#[test]
fn what_is_set_stays_and_tensors_leave_the_chip_only_if_they_must() {
    let model = perceptron(&[100; 10]);
    let fixed = search(&model, 8, "tiles_per_ipu=4 num_ipus=3 autoRecomputation=RecomputeAll").on_ipus().unwrap();
    let options = fixed.best().options();
    assert_eq!((options.num_ipus(), options.get("autoRecomputation").unwrap()), (3, "RecomputeAll".into()));
    let [free, cramped] = ["", "num_ipus=1"].map(|it| search(&model, 8, &format!("tiles_per_ipu=1 {it}")).on_ipus());
    let (free, cramped) = (free.unwrap(), cramped.unwrap());
    assert!(free.best().fits() && free.profile().off_chip_memory() == 0, "{free}");
    assert!(cramped.best().fits() && cramped.profile().off_chip_memory() > 0, "{cramped}");
}

#[test]
fn if_nothing_fits_it_names_the_tensor_in_the_way() {
    let found = search(&perceptron(&[8, 600, 600, 8]), 4, "tiles_per_ipu=1").on_ipus().unwrap();
    assert!(!found.best().fits() && found.best().fullness() > 1.0);
    assert!(
        found.reasons().iter().any(|reason| reason.contains("In the way") && reason.contains("[600,600]")),
        "{found}"
    );
}

#[test]
fn inference_keeps_its_rows() {
    let step = Step::new(
        Compiler::new(perceptron(&[300; 4]).graph),
        Mode::Inference,
        [("x", TensorType::new(DType::F32, [32, 300]))],
    );
    let found = Fit::new(step).options(options("tiles_per_ipu=1")).on_ipus().unwrap();
    let best = found.best();
    assert_eq!((best.options().num_ipus(), best.rows() * best.options().device_iterations()), (3, 32), "{found}");
    assert!(best.fits(), "{found}");
}

#[test]
fn a_budget_on_the_cpu_is_kept_with_the_same_losses() {
    let (model, batch) = (perceptron(&[32; 13]), 2048);
    let within = |bytes: u64| search(&model, batch, "threads=1").within(bytes).unwrap();
    let plain = within(u64::MAX);
    assert_eq!((plain.fits, plain.rows, plain.peak_bytes), (true, batch, plain.plain_bytes));
    for share in [0.8, 0.2] {
        let budget = (share * plain.peak_bytes as f64) as u64;
        let plan = within(budget);
        assert!(plan.fits && plan.peak_bytes <= budget && (plan.rows == batch) == (share > 0.5), "{plan}");
        assert_trains_as_plain(&model, &plan.options, batch);
    }
    assert!(!within(1000).fits);
    assert!(matches!(search(&model, 4, "device=sim").within(1000), Err(FitError::BudgetOnTiles { .. })));
    assert!(matches!(search(&model, 4, "device=cpu").on_ipus(), Err(FitError::NoTiles)));
}
