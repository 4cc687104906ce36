//! `poptorch fit`.

use std::io::Write;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use poptorch_compiler::{Compiler, Mode, Options};
use poptorch_data::write_atomically;
use poptorch_fit::{Fit, Found, Plan, Progress, Step};
use poptorch_report::{Page, Table};
use poptorch_train::Training;
use serde_json::{Value, json};

use crate::args::FitArgs;
use crate::budget::Budget;
use crate::data::Given;
use crate::progress::percent;
use crate::purpose::Purpose;
use crate::report::{Report, harmless};
use crate::train::blame;
use crate::workload::{self, Amount, TrainingWork, Workload};
use crate::{destinations, profile};

pub(crate) fn fit(args: &FitArgs) -> Result<Report> {
    let (start, step) = (Instant::now(), &args.profile);
    let optimizer = workload::optimizer(&step.training)?;
    let purpose = if optimizer.is_some() { Purpose::TimeTraining } else { Purpose::TimeInference };
    let options = match args.max_memory {
        Some(_) => step.session.training_options(purpose, &step.training)?,
        None => profile::options(step, purpose)?,
    };
    let workload = Workload::open(&step.model, &step.training, options)?;
    let mut taken = workload.data_files();
    if let Some(path) = &args.save_options {
        destinations::check("--save-options", path, step.model.files().chain(taken.iter().copied()))?;
        taken.push(path);
    }
    step.files.check(&step.model, &taken)?;
    let (fit, given) = match optimizer {
        Some(optimizer) => {
            let TrainingWork { training, batch_size, given, .. } =
                workload.training(&step.training, optimizer, 0, Amount::Sample)?;
            (of_training(training, batch_size, &given)?, given)
        }
        None => of_inference(workload)?,
    };
    let (mut report, options) = match args.max_memory {
        Some(limit) => on_cpu(Budget::search(fit, limit, &given)?),
        None => on_ipus(args, &search(fit.time_limit(Duration::from_secs_f64(args.seconds)))?)?,
    };
    report.key("search_seconds", start.elapsed().as_secs_f64());
    if let Some(options) = options {
        let settings = options.user_settings().map(|(key, value)| (key.to_owned(), Value::from(value)));
        report.key("options", Value::Object(settings.collect()));
        match &args.save_options {
            Some(path) => {
                write_atomically(path, |file| file.write_all(options.to_toml().as_bytes()))?;
                report.note(format!("\nGive --options {} to `profile` or `train` for this plan.", path.display()))
            }
            None => report.note("\nAdd --save-options FILE to keep this plan."),
        };
    }
    Ok(report)
}

/// The search over `training`, whose batches have so many `rows`.
pub(crate) fn of_training(training: Training, rows: usize, given: &Given) -> Result<Fit<'static>> {
    let options = training.options_for_micro_batches();
    let step = move |rows: usize| {
        let (compiler, data) = training.clone().batch_size(rows).into_compiler()?;
        Ok(Step::new(compiler, Mode::Training, data.batch_types(rows)))
    };
    let first = step(rows).map_err(|error| blame(error, given))?;
    Ok(Fit::new(first).options(options).other_sizes(move |rows| Ok(step(rows)?)))
}

fn of_inference(workload: Workload) -> Result<(Fit<'static>, Given)> {
    let (inputs, options) = (workload.inference_inputs()?, workload.options().clone());
    let (graph, given) = workload.inference_graph(&inputs)?;
    let step = Step::new(Compiler::new(graph), Mode::Inference, inputs.batch_types());
    Ok((Fit::new(step).options(options), given))
}

/// Searches, with a line on standard error if that is a terminal.
fn search(fit: Fit<'static>) -> Result<Found> {
    let style =
        ProgressStyle::with_template("{spinner} {elapsed} {pos} plans {wide_msg}").expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    let show = move |Progress { tried, best, .. }: Progress| {
        bar.set_position(tried as u64);
        bar.set_message(best.to_string());
        ControlFlow::Continue(())
    };
    Ok(fit.watched_by(show).on_ipus()?)
}

/// The report, and the options if they fit.
fn on_cpu(budget: Budget) -> (Report, Option<Options>) {
    let (mut report, plan) = (Report::default(), &budget.plan);
    budget.add_to(&mut report);
    let micro_batches = plan.options.gradient_accumulation() * plan.options.device_iterations();
    report.key("fits", plan.fits).key("batch_size", plan.rows).key("micro_batches", micro_batches).key("device", "cpu");
    budget.refusal().into_iter().for_each(|reason| report.fail(reason));
    (report, plan.fits.then_some(budget.plan.options))
}

/// The same, with the figures of `profile` itself under the plan's options.
fn on_ipus(args: &FitArgs, found: &Found) -> Result<(Report, Option<Options>)> {
    let best = found.best();
    let mut report = profile::with_options(&args.profile, best.options().clone(), Some(found))?;
    let keys = |plan: &Plan| json!({"plan": plan.summary(), "seconds": plan.seconds(), "fullness": plan.fullness(), "fits": plan.fits()});
    report.key("plan", best.summary()).key("plans_tried", found.tried()).key("reasons", found.reasons());
    report.key("runners_up", found.runners_up().iter().map(keys).collect::<Vec<_>>());
    report.note("");
    found.to_string().lines().for_each(|line| _ = report.note(harmless(line)));
    found.refusal().into_iter().for_each(|reason| report.fail(reason));
    Ok((report, best.fits().then(|| best.options().clone())))
}

/// `page` with the plan, the reasons for it and the runners-up.
pub(crate) fn shown_on(page: Page, found: &Found) -> Page {
    let title = if found.best().fits() { "The plan, and the runners-up" } else { "The closest plans" };
    let table = Table::new(title, ["Plan", "Time", "Fullest tile"]).with_note(&found.reasons().join(" "));
    let row = |(at, plan): (usize, &Plan)| {
        let mark = if at == 0 && plan.fits() { "Chosen: " } else { "" };
        [format!("{mark}{}", plan.summary()), format!("{:.3} ms", 1e3 * plan.seconds()), percent(plan.fullness())]
    };
    let plans = [found.best()].into_iter().chain(found.runners_up());
    page.with_fact("Plan", found.best().summary()).with_table(plans.enumerate().map(row).fold(table, Table::with_row))
}
