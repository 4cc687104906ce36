//! Showing a training run as it goes.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use poptorch_train::{Epoch, Event};

use crate::report::Format;

/// A bar on standard error if that is a terminal, and for a table, a line on standard output for each epoch.
pub(crate) struct Progress {
    bar: ProgressBar,
    format: Format,
    /// Only every so many epochs get a line, so that a small dataset does not flood the screen.
    stride: u64,
}

const MOST_LINES: u64 = 100;

impl Progress {
    pub(crate) fn new(steps: u64, steps_per_epoch: u64, format: Format) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} step {pos}/{len}  {msg}  {eta} left");
        let bar = ProgressBar::new(steps).with_style(style.expect("the template is valid"));
        let stride = steps.div_ceil(steps_per_epoch).div_ceil(MOST_LINES);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), format, stride }
    }

    pub(crate) fn show(&self, event: Event) {
        match event {
            Event::Step(step) if !self.bar.is_hidden() => {
                self.bar.set_message(format!("loss {}", figure(step.loss)));
                self.bar.set_position(step.number);
            }
            Event::Epoch(epoch) if self.format == Format::Table && epoch.number % self.stride == 0 => {
                // Training matters more than a reader that has left.
                let _ = self.bar.suspend(|| writeln!(io::stdout(), "{}", line(&epoch)));
            }
            _ => {}
        }
    }
}

fn line(epoch: &Epoch) -> String {
    let mut line = format!("epoch {:<4} loss {}", epoch.number, figure(epoch.loss));
    if let Some(score) = epoch.validation {
        line += &format!("  held back: loss {}", figure(score.loss));
        line.extend(score.accuracy.map(|accuracy| format!("  accuracy {}", percent(accuracy))));
    }
    line
}

/// A loss, to a few significant digits whatever its size.
pub(crate) fn figure(value: f64) -> String {
    if value == 0.0 || (1e-3..1e5).contains(&value.abs()) { format!("{value:.4}") } else { format!("{value:.2e}") }
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
