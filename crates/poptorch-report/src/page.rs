//! A page: its figures, wrapped in all that draws them.

use std::fmt;
use std::io::Write;
use std::path::Path;

use poptorch_compiler::OpProfile;
use poptorch_data::{DataError, write_atomically};
use poptorch_model::Profile;
use serde_json::{Value, json};

use crate::names::visible;
use crate::{Ceilings, Curves, cpu, ipu};

const TEMPLATE: &str = include_str!("../web/page.html");
const STYLE: &str = include_str!("../web/page.css");
const SCRIPT: &str = concat!(
    include_str!("../web/format.js"),
    include_str!("../web/elements.js"),
    include_str!("../web/table.js"),
    include_str!("../web/canvas.js"),
    include_str!("../web/chart.js"),
    include_str!("../web/tiles.js"),
    include_str!("../web/timeline.js"),
    include_str!("../web/ipu.js"),
    include_str!("../web/cpu.js"),
    include_str!("../web/curves.js"),
    include_str!("../web/main.js"),
);

/// With the scripts and some tables, this keeps a page under 10 MB.
const MOST_FIGURE_BYTES: usize = 9_500_000;
/// The ops that a page lists if their names leave room. A table of more is slow to sort.
const MOST_OPS: usize = 200_000;

/// One HTML file that needs no other, and no network. It prints as its source.
///
/// Whatever text it is given stays text. However large the model, its figures take under 10 MB: if they would not, the
/// cheapest ops are left out, and the page says so.
#[derive(Clone, Debug)]
#[must_use]
pub struct Page {
    title: String,
    /// JSON, whose `kind` chooses the script that draws it.
    figures: String,
    facts: Vec<[String; 2]>,
    hints: Vec<String>,
    tables: Vec<Table>,
}

/// A table of text under a title, for a [`Page`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    title: String,
    note: String,
    headings: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Page {
    /// Memory, liveness, the timeline and the ops of a step on IPUs, and what to try next.
    pub fn of_profile(title: &str, profile: &Profile) -> Self {
        Self::within_budget(title, profile.ops().len(), |most_ops| ipu::figures(profile, most_ops))
    }

    /// The time of each op of a step on the CPU, against the least that `ceilings` allow.
    pub fn of_ops(title: &str, ops: &[OpProfile], ceilings: &Ceilings) -> Self {
        Self::within_budget(title, ops.len(), |most_ops| cpu::figures(ops, ceilings, most_ops))
    }

    /// The loss, the validation scores and the learning rate of a training run.
    pub fn of_curves(title: &str, curves: &Curves) -> Self {
        Self::new(title, embedded(&curves.figures()))
    }

    /// Adds a line under the title, such as what a step is.
    pub fn with_fact(mut self, name: &str, text: &str) -> Self {
        self.facts.push([name, text].map(visible));
        self
    }

    /// Adds a sentence to what the page says to try next. What stands between backticks is set as code.
    pub fn with_hint(mut self, sentence: &str) -> Self {
        self.hints.push(visible(sentence));
        self
    }

    /// Adds a section, after the summary and any added before.
    pub fn with_table(mut self, table: Table) -> Self {
        self.tables.push(table);
        self
    }

    /// Writes it, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), DataError> {
        write_atomically(path, |file| write!(file, "{self}"))
    }

    fn new(title: &str, figures: String) -> Self {
        Self { title: visible(title), figures, facts: Vec::new(), hints: Vec::new(), tables: Vec::new() }
    }

    /// `figures` takes the most rows that any of its lists may have.
    fn within_budget(title: &str, ops: usize, figures: impl Fn(usize) -> Value) -> Self {
        let mut most = MOST_OPS;
        loop {
            let text = embedded(&figures(most));
            if text.len() <= MOST_FIGURE_BYTES || most < 100 {
                return Self::new(title, text);
            }
            most = most.min(2 * ops.max(100)) / 4 * 3;
        }
    }
}

impl Table {
    /// A table with no rows yet. A column in which every cell is a number, with or without a unit, is aligned to the right.
    pub fn new(title: &str, headings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { title: visible(title), note: String::new(), headings: cells(headings), rows: Vec::new() }
    }

    /// Adds a row, with a cell for each heading.
    pub fn with_row(mut self, row: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.rows.push(cells(row));
        self
    }

    /// Puts a paragraph between the title and the table.
    pub fn with_note(self, note: &str) -> Self {
        Self { note: visible(note), ..self }
    }
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = |it: &Table| json!({"title": it.title, "note": it.note, "headings": it.headings, "rows": it.rows});
        let tables: Vec<_> = self.tables.iter().map(table).collect();
        let about = json!({"title": self.title, "facts": self.facts, "hints": self.hints, "tables": tables});
        // Only the template is searched for slots, so a name that looks like one is left alone.
        let fillings = [STYLE, &embedded(&about), &self.figures, SCRIPT, ""];
        TEMPLATE.split("/* slot */").zip(fillings).try_for_each(|(text, filling)| write!(f, "{text}{filling}"))
    }
}

fn cells(row: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    row.into_iter().map(|cell| visible(cell.as_ref())).collect()
}

/// JSON for a script element, in which only a `<` can begin anything but text.
fn embedded(value: &Value) -> String {
    value.to_string().replace('<', r"\u003c")
}
