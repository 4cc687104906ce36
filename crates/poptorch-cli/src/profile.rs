//! `poptorch profile`.

use std::path::Path;

use anyhow::{Context, Result};
use poptorch_compiler::{DeviceKind, Mode, Optimizer, Options, Session, StepIo};
use poptorch_device::Description;
use poptorch_fit::Found;
use poptorch_model::{Cost, Counts, Memory, Profile, TensorMemory};
use poptorch_options::SyntheticData;
use poptorch_report::{Page, Trace};
use poptorch_tensor::TensorType;
use serde_json::{Map, Value, json};

use crate::args::{ProfileArgs, wrong_call};
use crate::purpose::Purpose;
use crate::report::Report;
use crate::report_files::title;
use crate::train::{advise, blame};
use crate::workload::{self, Amount, TrainingWork, Workload};

/// No figure depends on the made-up data.
const SEED: u64 = 0;

/// One inference or one weight update.
struct Profiled {
    profile: Profile,
    /// From the simulator, if that is the device.
    counts: Option<Counts>,
    device: Description,
    replicas: usize,
    mode: Mode,
    batch_size: usize,
    micro_batches: usize,
}

pub(crate) fn profile(args: &ProfileArgs) -> Result<Report> {
    let trains = workload::optimizer(&args.training)?.is_some();
    with_options(args, options(args, if trains { Purpose::TimeTraining } else { Purpose::TimeInference })?, None)
}

/// The report under `options`, which are those of the plan that was `found`, if one was.
pub(crate) fn with_options(args: &ProfileArgs, options: Options, found: Option<&Found>) -> Result<Report> {
    let optimizer = workload::optimizer(&args.training)?;
    let is_simulated = options.device() == Some(DeviceKind::Sim);
    let workload = Workload::open(&args.model, &args.training, options)?;
    args.files.check(&args.model, &workload.data_files())?;
    let profiled = match optimizer {
        Some(optimizer) => {
            training(args, workload, optimizer, if is_simulated { Amount::Steps(1) } else { Amount::Sample })
        }
        None => inference(args, workload),
    }?;
    let hint = "Let `poptorch fit` search for the split, batching and recomputation that fit and are fastest.";
    let page = || profiled.page(&args.model.path);
    args.files
        .save_page(|| Ok(found.map_or_else(|| page().with_hint(hint), |found| crate::fit::shown_on(page(), found))))?;
    args.files.save_trace(|| Trace::of_profile(&profiled.profile))?;
    Ok(profiled.report())
}

pub(crate) fn options(args: &ProfileArgs, purpose: Purpose) -> Result<Options> {
    let mut options = args.session.training_options(purpose, &args.training)?;
    if args.synthetic_data && options.synthetic_data() == SyntheticData::Off {
        options = options.with_synthetic_data(SyntheticData::Zeros);
    }
    match options.device() {
        Some(DeviceKind::Cpu) => Err(wrong_call(
            "`profile` and `fit` model an IPU; use --device ipu-model or sim. For the CPU, there are \
             `poptorch bench --per-op` and `poptorch fit --max-memory`",
        )),
        Some(_) => Ok(options),
        None => Ok(options.with_device(DeviceKind::IpuModel)),
    }
}

fn inference(args: &ProfileArgs, workload: Workload) -> Result<Profiled> {
    let inputs = workload.inference_inputs()?;
    let session = workload.inference_session(&inputs)?;
    let mut profiled = Profiled::new(&session, Mode::Inference, &inputs.types(), inputs.batch_size())?;
    args.files.save_graph(&session, Mode::Inference)?;
    if profiled.device.kind() == DeviceKind::Sim {
        let data = inputs.data(SEED)?;
        session.infer(&data.iter().map(|(name, tensor)| (*name, tensor)).collect::<StepIo>())?;
        let runs = session.options().device_iterations() / profiled.micro_batches;
        profiled.counts.insert(counts(&session)?).exchange_bytes /= runs as u64;
    }
    Ok(profiled)
}

fn training(args: &ProfileArgs, workload: Workload, optimizer: Optimizer, amount: Amount) -> Result<Profiled> {
    let TrainingWork { training, batch_size, step_rows, given } =
        workload.training(&args.training, optimizer, SEED, amount)?;
    let (mut session, data) = training.into_session().map_err(|error| blame(error, &given))?;
    let mut profiled = Profiled::new(&session, Mode::Training, &data.batch_types(step_rows), batch_size)?;
    args.files.save_graph(&session, Mode::Training)?;
    if profiled.device.kind() == DeviceKind::Sim {
        let step = data.select(&(0..step_rows).collect::<Vec<_>>())?;
        session.train(&step.iter().collect::<StepIo>()).map_err(|error| advise(error.into(), &args.training))?;
        profiled.counts = Some(counts(&session)?);
    }
    Ok(profiled)
}

/// Those of one replica.
fn counts(session: &Session) -> Result<Counts> {
    let mut counts = session.sim_counts().context("the simulator counted nothing; use --device ipu-model")?;
    counts.exchange_bytes /= session.options().replication_factor() as u64;
    Ok(counts)
}

impl Profiled {
    fn new(session: &Session, mode: Mode, types: &[(&str, TensorType)], batch_size: usize) -> Result<Self> {
        let (profile, device) = (session.ipu_profile(mode, types)?, session.device().description());
        let (replicas, micro_batches) =
            (session.options().replication_factor(), session.options().gradient_accumulation());
        let micro_batches = profile.pipeline().map_or(micro_batches, |pipeline| pipeline.micro_batches as usize);
        Ok(Self { profile, counts: None, device, replicas, mode, batch_size, micro_batches })
    }

    /// The page of `--html`, for the file `model`.
    fn page(&self, model: &Path) -> Page {
        let page = Page::of_profile(&title(model), &self.profile).with_fact("Step", &self.step());
        match self.replicas {
            1 => page,
            replicas => page.with_fact("Replicas", &format!("{replicas}, side by side; the figures are those of one")),
        }
    }

    fn step(&self) -> String {
        let step = match self.mode {
            Mode::Training => "weight update",
            _ if self.profile.pipeline().is_some() => "pass through the pipeline",
            _ => "inference",
        };
        let batches =
            if self.micro_batches == 1 { "a batch".into() } else { format!("{} batches", self.micro_batches) };
        format!("one {step}, on {batches} of {}", self.batch_size)
    }

    fn report(&self) -> Report {
        let (profile, mut report) = (&self.profile, Report::default());
        let kind = if self.mode == Mode::Training { "training" } else { "inference" };
        report.note(format!("step    {}", self.step()));
        if self.replicas > 1 {
            let replicas = self.replicas;
            report.note(format!("        on each of {replicas} replicas, side by side; the figures are one replica's"));
        }
        if self.device.kind() == DeviceKind::Ipu {
            report.note(format!("device  {}", self.device));
        }
        report.note(profile.to_string());

        report.key("fits", profile.fits()).key("seconds", profile.seconds()).key("tflops", profile.tflops());
        for (key, value) in cost_keys(profile.cost()) {
            report.key(&key, value);
        }
        report.key("mode", kind).key("batch_size", self.batch_size).key("micro_batches", self.micro_batches);
        let target = profile.target();
        report.key("device", self.device.kind().name()).key("simulated", self.device.is_simulated());
        report.key("replicas", self.replicas).key("ipu_version", target.name()).key("ipus", target.ipus);
        report.key("tiles", target.tiles_per_ipu).key("bytes_per_tile", target.bytes_per_tile);
        report.key("clock_hz", target.clock_hz);
        report.key("off_chip_memory", profile.off_chip_memory());
        let stages = profile.pipeline().into_iter().flat_map(|pipeline| &pipeline.stages);
        let stages = stages.map(|stage| json!({"name": stage.name, "ipu": stage.ipu, "cycles": stage.cycles}));
        report
            .key("pipeline_steps", profile.pipeline().map(|pipeline| pipeline.steps))
            .key("stages", stages.collect::<Vec<_>>());
        self.add_bytes(&mut report);
        add_lists(profile, &mut report);
        if let Some(refusal) = profile.refusal() {
            report.fail(format!("the model does not fit: {refusal}"));
        }
        report
    }

    /// What the simulator counted takes the place of what the model derived. Code and gaps are always the model's.
    fn add_bytes(&self, report: &mut Report) {
        let profile = &self.profile;
        let derived = (profile.exchange_bytes(), profile.data_bytes());
        let (exchanged, data) = self.counts.as_ref().map_or(derived, |it| (it.exchange_bytes, &it.data_bytes));
        let overheads = profile.tile_bytes().iter().zip(derived.1).map(|(all, data)| all - data);
        let tile_bytes: Vec<_> = overheads.zip(data).map(|(overhead, data)| overhead + data).collect();
        let most_data = data.iter().copied().max().unwrap_or(0);
        report.key("counted", self.counts.is_some()).key("exchange_bytes", exchanged);
        report.key("max_tile_bytes", tile_bytes.iter().copied().max()).key("max_data_bytes", most_data);
        report.key("worst_tile", profile.worst_tile()).key("tiles_over", profile.tiles_over());
        report.key("tile_bytes", tile_bytes).key("data_bytes", data);
        if self.counts.is_some() {
            let verdict = if (exchanged, data) == derived { "as the model derives" } else { "UNLIKE the model" };
            report.note(format!(
                "The simulator counted {exchanged} bytes of exchange and at most {most_data} of data on a tile, \
                 {verdict}."
            ));
        }
    }
}

fn add_lists(profile: &Profile, report: &mut Report) {
    let by_kind = |memory: &Memory| -> Map<_, _> {
        memory.kinds().map(|(kind, bytes)| (kind.name().replace(' ', "_"), bytes.into())).collect()
    };
    report.key("memory", by_kind(&profile.memory()));
    report.key("worst_tile_memory", by_kind(&profile.tile_memory()[profile.worst_tile()]));
    let ops = profile.ops().iter().map(|op| {
        let names = [("layer", &op.label), ("op", &op.op)].map(|(key, name)| (key.to_owned(), Value::from(&**name)));
        Value::Object(names.into_iter().chain(cost_keys(&op.cost)).collect())
    });
    report.key("ops", ops.collect::<Vec<_>>());
    report.key("tensors", profile.tensors().iter().map(tensor_keys).collect::<Vec<_>>());
    report.key("advice", profile.advice().iter().map(ToString::to_string).collect::<Vec<_>>());
}

fn cost_keys(cost: &Cost) -> impl Iterator<Item = (String, Value)> {
    let keys = [
        ("cycles", cost.cycles()),
        ("compute_cycles", cost.compute_cycles),
        ("exchange_cycles", cost.exchange_cycles),
        ("sync_cycles", cost.sync_cycles),
        ("host_cycles", cost.host_cycles),
        ("off_chip_cycles", cost.off_chip_cycles),
        ("collective_cycles", cost.collective_cycles),
        ("exchange_bytes", cost.exchange_bytes),
        ("link_bytes", cost.link_bytes),
        ("off_chip_bytes", cost.off_chip_bytes),
        ("collective_bytes", cost.collective_bytes),
        ("host_bytes", cost.host_bytes),
        ("flops", cost.flops),
    ];
    keys.into_iter().map(|(key, value)| (key.into(), value.into()))
}

fn tensor_keys(tensor: &TensorMemory) -> Value {
    json!({
        "name": tensor.name,
        "type": tensor.ty.to_string(),
        "kind": tensor.kind.name().replace(' ', "_"),
        "bytes": tensor.bytes,
        "tiles": tensor.tiles,
        "max_tile_bytes": tensor.max_tile_bytes,
        "worst_tile_bytes": tensor.worst_tile_bytes,
    })
}
