//! `poptorch demo`.

use std::io;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use poptorch_compiler::{AdamW, BatchNorm, Builder, Conv, DType, Dim, Graph, GraphError, Pool, Tensor};
use poptorch_data::{Dataset, check_writable};
use poptorch_onnx::Export;
use poptorch_train::{Length, Training};

use crate::args::DemoArgs;
use crate::progress::{Progress, percent};
use crate::purpose::Purpose;
use crate::report::{Format, Report};
use crate::weights::is_safetensors;

const DIGITS: &[u8] = include_bytes!("../data/digits.csv.gz");
const CREDIT: &str = "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, \
                      UCI Machine Learning Repository, CC BY 4.0";
const SIDE: usize = 8;
const DARKEST: f32 = 16.0;

/// Each learning rate, and the epoch up to which it is used. Smaller steps at the end let the weights settle.
const SCHEDULE: [(f64, u64); 2] = [(0.005, 6), (0.0005, 8)];

pub(crate) fn demo(args: &DemoArgs, format: Format) -> Result<Report> {
    let (start, options) = (Instant::now(), args.session.options(Purpose::Train)?);
    args.save.as_ref().map(check_writable).transpose()?;
    let ((images, labels), graph) = (digits()?, network(args.seed)?);
    let training = Training::new(graph.clone(), Dataset::new([("image", images)])?).labels(labels);
    let training = training.optimizer(AdamW::new(SCHEDULE[0].0)).options(options);
    let mut trainer = training.batch_size(32).hold_back(0.2).seed(args.seed).prepare()?;

    let [.., (_, epochs)] = SCHEDULE;
    let progress = Progress::new(trainer.steps_in(Length::Epochs(epochs)), trainer.steps_in(Length::Epochs(1)), format);
    let mut last = None;
    for (learning_rate, until) in SCHEDULE {
        trainer.session_mut().set_learning_rate(learning_rate)?;
        last = trainer.run(Length::Epochs(until), |event| {
            progress.show(event);
            ControlFlow::Continue(())
        })?;
    }
    let score = last.and_then(|epoch| epoch.validation).context("the held-back digits were not scored")?;
    let accuracy = score.accuracy.context("the held-back digits have no accuracy")?;

    let (seconds, rows) = (start.elapsed().as_secs_f64(), trainer.data().rows());
    let mut report = Report::default();
    report.key("test_accuracy", accuracy).key("test_loss", score.loss).key("test_rows", score.rows);
    report.key("rows", rows).key("epochs", epochs).key("seconds", seconds).key("data", CREDIT);
    report.row("data", CREDIT).row("trained", format!("{epochs} epochs on {rows} digits in {seconds:.2} s"));
    report.row("test accuracy", format!("{} of {} held-back digits", percent(accuracy), score.rows));
    if let Some(path) = &args.save {
        match is_safetensors(path) {
            true => trainer.session().save_weights(path)?,
            false => Export::new(&graph).weights(trainer.session().weights().iter()).save(path)?,
        }
        report.row("saved", path.display());
    }
    Ok(report)
}

fn network(seed: u64) -> Result<Graph, GraphError> {
    let mut g = Builder::with_seed(seed);
    let mut x = g.input("image", DType::F32, [Dim::open("batch"), 1.into(), SIDE.into(), SIDE.into()])?;
    for (layer, channels, filters) in [(1, 1, 32), (2, 32, 32)] {
        x = g.conv_layer(&format!("conv{layer}"), x, channels, filters, &[3, 3], Conv::default().padding(1))?;
        x = g.batch_norm_layer(&format!("norm{layer}"), x, filters, BatchNorm::default())?;
        x = g.relu(x)?;
    }
    x = g.pool(x, Pool::max(&[2, 2]).strides(&[2]))?;
    x = g.flatten(x, 1)?;
    x = g.linear("head", x, 32 * (SIDE / 2) * (SIDE / 2), 10)?;
    g.output("logits", x)?;
    Ok(g.finish())
}

/// The images, scaled to 0 to 1, and their labels.
fn digits() -> Result<(Tensor, Tensor)> {
    let text = io::read_to_string(GzDecoder::new(DIGITS))?;
    let (mut pixels, mut labels) = (Vec::new(), Vec::<i64>::new());
    for line in text.lines() {
        let (image, label) = line.rsplit_once(',').context("a digit has no label")?;
        for pixel in image.split(',') {
            pixels.push(pixel.parse::<f32>()? / DARKEST);
        }
        labels.push(label.parse()?);
    }
    Ok((Tensor::new([labels.len(), 1, SIDE, SIDE], &pixels)?, Tensor::new([labels.len()], &labels)?))
}
