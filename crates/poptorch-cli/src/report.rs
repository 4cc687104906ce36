//! A command's results, as a table or as JSON.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Table,
    Json,
}

#[derive(Default)]
pub(crate) struct Report {
    keys: Map<String, Value>,
    rows: Vec<(String, String)>,
    /// Lines that follow the table.
    notes: Vec<String>,
    /// Why the command fails once the report is printed.
    failure: Option<String>,
}

/// `text` with escapes in place of the characters by which a name from a file could steer a terminal or forge a line.
pub(crate) fn harmless(text: &str) -> String {
    let is_directional =
        |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let shown =
        |c: char| if c.is_control() || is_directional(c) { c.escape_default().collect() } else { String::from(c) };
    text.chars().map(shown).collect()
}

impl Report {
    /// Adds a key to the JSON.
    pub(crate) fn key(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.keys.insert(key.into(), value.into());
        self
    }

    /// Adds a row to the table.
    pub(crate) fn row(&mut self, heading: &str, text: impl Display) -> &mut Self {
        self.rows.push((harmless(heading), harmless(&text.to_string())));
        self
    }

    /// Adds a line below the table.
    pub(crate) fn note(&mut self, line: impl Into<String>) -> &mut Self {
        self.notes.push(line.into());
        self
    }

    /// Makes the answer no: the report is printed, and then this error.
    pub(crate) fn fail(&mut self, reason: String) {
        self.failure = Some(reason);
    }

    pub(crate) fn print(self, format: Format) -> Result<()> {
        let width = self.rows.iter().map(|(heading, _)| heading.chars().count()).max().unwrap_or(0);
        let rows = self.rows.iter().map(|(heading, text)| format!("{heading:width$}  {text}"));
        let text = match format {
            Format::Table => rows.chain(self.notes).collect::<Vec<_>>().join("\n"),
            Format::Json => Value::from(self.keys).to_string(),
        };
        match writeln!(io::stdout(), "{text}") {
            // A reader such as `head` may leave early. The work is done all the same.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write the results to standard output"),
        }?;
        self.failure.map_or(Ok(()), |reason| Err(anyhow!(reason)))
    }
}
