//! Session options: gathering them from flags and a file, and `poptorch options`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use poptorch_options::{Key, Kind, Options};
use serde_json::json;

use crate::args::wrong_call;
use crate::report::Report;

/// The options of `file`, with `flags` set on top.
pub(crate) fn gather<'a>(file: Option<&Path>, flags: impl Iterator<Item = &'a (String, String)>) -> Result<Options> {
    let mut options = file.map_or_else(|| Ok(Options::default()), read)?;
    let mut earlier = HashMap::new();
    for (name, value) in flags {
        options.set(name, value).map_err(wrong_call)?;
        // Lists and maps grow with each flag.
        if let Some(key) = Key::find(name).ok().filter(|key| !matches!(key.kind(), Kind::List | Kind::Map)) {
            let value = options.get(name)?;
            if earlier.insert(key.name(), value.clone()).is_some_and(|other| other != value) {
                return Err(wrong_call(format!("the option `{}` is given two values; keep one", key.name())));
            }
        }
    }
    options.check().map_err(wrong_call)?;
    options.user_settings().for_each(|(key, value)| tracing::info!("option {key} = {value}"));
    Ok(options)
}

fn read(file: &Path) -> Result<Options> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read the options in {}", file.display()))?;
    Options::from_toml(&text).map_err(|error| wrong_call(format!("{}: {error}", file.display())))
}

/// Lists every option, or describes the one called `name`.
pub(crate) fn list(name: Option<&str>) -> Result<Report> {
    let mut report = Report::default();
    let keys = match name {
        Some(name) => vec![Key::find(name).map_err(wrong_call)?],
        None => Key::all().collect(),
    };
    match keys[..] {
        [key] => describe(key, &mut report),
        _ => tabulate(&keys, &mut report),
    }
    let described = keys.iter().map(|key| {
        json!({
            "key": key.name(),
            "aliases": key.aliases(),
            "section": key.section(),
            "kind": key.kind().to_string(),
            "default": key.default_value(),
            "default_rule": key.default_rule(),
            "range": key.range(),
            "status": key.status().to_string(),
            "help": key.help(),
        })
    });
    report.key("options", described.collect::<Vec<_>>());
    Ok(report)
}

fn describe(key: &Key, report: &mut Report) {
    let rule = key.default_rule().map_or_else(String::new, |rule| format!(" ({rule})"));
    report
        .row("key", [&[key.name()], key.aliases()].concat().join(", "))
        .row("values", key.range())
        .row("default", default(key) + &rule)
        .row("status", key.status())
        .note(key.help());
}

fn tabulate(keys: &[&Key], report: &mut Report) {
    for section in keys.chunk_by(|a, b| a.section() == b.section()) {
        let width = section.iter().map(|key| key.name().len()).max().unwrap_or(0);
        report.note(format!("{:width$}    {:7}  {:20}  default", section[0].section(), "kind", "status"));
        for key in section {
            report.note(format!("  {:width$}  {:7}  {:20}  {}", key.name(), key.kind(), key.status(), default(key)));
        }
        report.note("");
    }
    report.note("Set one with --option KEY=VALUE. `poptorch options KEY` describes it.");
}

fn default(key: &Key) -> String {
    Some(key.default_value()).filter(|text| !text.is_empty()).unwrap_or_else(|| "(empty)".into())
}
