//! What to try next: for room if the model lacks it, and otherwise for speed.

use poptorch_model::{PipelineCost, Profile};

/// What takes less of the time than this is not worth a hint.
const NOTABLE: f64 = 0.1;

/// The most promising first.
pub(super) fn of(profile: &Profile) -> Vec<String> {
    match profile.fits() {
        true => for_speed(profile),
        false => profile.advice().iter().map(|advice| format!("Try {advice}.")).collect(),
    }
}

fn for_speed(profile: &Profile) -> Vec<String> {
    let (cost, target) = (profile.cost(), profile.target());
    let share = |cycles: u64| cycles as f64 / profile.cycles().max(1) as f64;
    let costs = [
        (
            cost.host_cycles,
            "Host transfer",
            "Stream smaller types, or overlap it on IO tiles; `--synthetic-data` gives the time without it.",
        ),
        (cost.off_chip_cycles, "Memory off chip", "Keep more on chip with more IPUs (--ipus), or accumulate more."),
        (cost.collective_cycles, "Combining replicas", "Do it less often, with more accumulation (--accumulate)."),
    ];
    let taking =
        |cycles, what, cure| (share(cycles), format!("{what} takes {} of the time. {cure}", percent(share(cycles))));
    let mut hints: Vec<_> = costs.into_iter().map(|(cycles, what, cure)| taking(cycles, what, cure)).collect();

    let fullness = profile.max_tile_bytes() as f64 / target.bytes_per_tile as f64;
    if fullness < 0.7 {
        let cure = format!(
            "The fullest tile is only {} full, and a larger batch (--batch-size) computes more for what it moves.",
            percent(fullness)
        );
        let moving = cost.exchange_cycles.saturating_add(cost.sync_cycles);
        hints.push((share(moving), format!("Exchange and sync take {} of the time. {cure}", percent(share(moving)))));
    }
    if !profile.tensors().iter().any(|tensor| tensor.ty.dtype.is_half()) {
        let cure = "Products are faster in f16, and move half the bytes: export the model after `model.half()`.";
        hints.push(taking(cost.compute_cycles, "Compute", cure));
    }
    match profile.pipeline() {
        Some(pipeline) => {
            hints.extend(for_pipeline(pipeline, target.ipus));
            let cure = "Make it rarer, with more accumulation (--accumulate).";
            hints.push(taking(profile.cycles().saturating_sub(pipeline.cycles), "The weight update", cure));
        }
        None if target.ipus > 1 => hints.push((
            1.0 - 1.0 / target.ipus as f64,
            "Without a pipeline, the IPUs mostly wait for each other. One needs several micro-batches: \
             `--accumulate` in training, and the option `device_iterations` in inference."
                .into(),
        )),
        None => {}
    }
    hints.retain(|(stake, _)| *stake >= NOTABLE);
    hints.sort_by(|a, b| b.0.total_cmp(&a.0));
    hints.into_iter().map(|(_, hint)| hint).collect()
}

/// Each hint with the share of the pipeline's time that is at stake.
fn for_pipeline(pipeline: &PipelineCost, ipus: usize) -> [(f64, String); 2] {
    let load = |ipu| pipeline.stages.iter().filter(|it| it.ipu == ipu).map(|it| it.cycles as f64).sum::<f64>();
    let slowest = (0..ipus).max_by(|&a, &b| load(a).total_cmp(&load(b))).unwrap_or(0);
    let uneven = 1.0 - (0..ipus).map(load).sum::<f64>() / ipus as f64 / load(slowest).max(1.0);
    let ramps = 1.0 - load(slowest) * pipeline.micro_batches as f64 / pipeline.cycles.max(1) as f64;
    let filling = format!(
        "Filling and draining the pipeline takes {} of its time. More micro-batches thin that out: `--accumulate` in \
         training, and the option `device_iterations` in inference.",
        percent(ramps)
    );
    let waiting = format!(
        "Even in a full pipeline the IPUs wait {} of the time for IPU {slowest}, which has the most to do. Move \
         layers off it.",
        percent(uneven)
    );
    [(ramps, filling), (uneven, waiting)]
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
