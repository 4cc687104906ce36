//! Options as TOML.

use toml::de::{DeTable, DeValue};
use toml_writer::{ToTomlKey, ToTomlValue};

use crate::domain::Domain;
use crate::options::locate_as;
use crate::value::Value;
use crate::{Key, Kind, OptionError, Options};

const VERSION_KEY: &str = "format_version";
const VERSION: u32 = 1;

impl Options {
    /// Reads options from TOML. A file with no `format_version` has version 1.
    ///
    /// Keys with dots may be written as tables. A choice is its name or its number; a list is an array.
    ///
    /// ```
    /// # use poptorch_options::{Options, OutputMode};
    /// let options = Options::from_toml("output_mode = 'Sum'\n[automaticLossScalingSettings]\nenabled = true")?;
    /// assert_eq!((options.output_mode(), options.automatic_loss_scaling()), (Some(OutputMode::Sum), true));
    /// # Ok::<(), poptorch_options::OptionError>(())
    /// ```
    pub fn from_toml(text: &str) -> Result<Self, OptionError> {
        let table = DeTable::parse(text).map_err(|error| OptionError::Toml { problem: error.to_string() })?;
        let mut settings = Vec::new();
        flatten("", table.get_ref(), &mut settings);
        if let Some(at) = settings.iter().position(|(_, key, _)| key == VERSION_KEY) {
            let found = spell(VERSION_KEY, settings.remove(at).2)?.1;
            if found != VERSION.to_string() {
                return Err(OptionError::FormatVersion { found, known: VERSION });
            }
        }
        // In the file's order, because the last wins.
        settings.sort_by_key(|&(offset, ..)| offset);
        let mut options = Self::default();
        settings.into_iter().try_for_each(|(_, key, value)| options.read_setting(&key, value))?;
        Ok(options)
    }

    /// The keys that the user set, as TOML that [`from_toml`](Self::from_toml) reads back.
    pub fn to_toml(&self) -> String {
        let mut text = format!("{VERSION_KEY} = {VERSION}\n");
        for (&row, value) in &self.given {
            let value = match value {
                Value::Flag(flag) => flag.to_toml_value(),
                Value::Real(number) => number.to_toml_value(),
                // TOML's integers are signed, so a larger one goes as a string.
                Value::Whole(number) if matches!(row.key().domain, Domain::Whole(..)) && *number <= i64::MAX as u64 => {
                    number.to_toml_value()
                }
                Value::Items(items) => items.to_toml_value(),
                Value::Entries(entries) => {
                    let entries = entries.iter().map(|(k, v)| format!("{} = {}", k.to_toml_key(), v.to_toml_value()));
                    format!("{{ {} }}", entries.collect::<Vec<_>>().join(", "))
                }
                _ => self.print(row).to_toml_value(),
            };
            text += &format!("{} = {value}\n", row.key().name);
        }
        text
    }

    fn read_setting(&mut self, name: &str, value: &DeValue) -> Result<(), OptionError> {
        if let DeValue::Array(items) = value {
            locate_as(Kind::List, name)?;
            self.set(name, "")?;
            return items.iter().try_for_each(|item| self.insert_item(name, &spell(name, item.get_ref())?.1));
        }
        let (found, text) = spell(name, value)?;
        // Anything else is an entry of a map, or is unknown.
        if let Ok(key) = Key::find(name) {
            let is_beyond_toml = text.parse::<u64>().is_ok_and(|number| number > i64::MAX as u64);
            let is_word = (text == "auto" && key.default_rule().is_some()) || matches!(key.domain, Domain::Choice(..));
            match (key.kind(), found) {
                (Kind::Float, Kind::Integer) => {}
                (_, Kind::Float | Kind::Integer) if matches!(key.domain, Domain::PerIpu(_)) => {}
                (Kind::Integer, Kind::String) if is_beyond_toml => {}
                (_, Kind::String) if is_word => {}
                _ => _ = locate_as(found, name)?,
            }
        }
        self.set(name, &text)
    }
}

/// Lists everything but filled tables, with its offset in the file and its dotted key.
fn flatten<'a>(prefix: &str, table: &'a DeTable<'a>, settings: &mut Vec<(usize, String, &'a DeValue<'a>)>) {
    for (key, value) in table {
        let name = format!("{prefix}{}", key.get_ref());
        let prefix = format!("{name}.");
        match value.get_ref() {
            DeValue::Table(inner) if !inner.is_empty() || Key::all().any(|key| key.name.starts_with(&prefix)) => {
                flatten(&prefix, inner, settings);
            }
            other => settings.push((key.span().start, name, other)),
        }
    }
}

/// A single value's kind, and its text for [`Options::set`].
fn spell(key: &str, value: &DeValue) -> Result<(Kind, String), OptionError> {
    Ok(match value {
        DeValue::Boolean(flag) => (Kind::Bool, flag.to_string()),
        DeValue::Integer(number) => {
            let decimal = i128::from_str_radix(number.as_str(), number.radix());
            (Kind::Integer, decimal.map_or_else(|_| number.to_string(), |number| number.to_string()))
        }
        DeValue::Float(number) => (Kind::Float, number.as_str().into()),
        DeValue::String(text) => (Kind::String, text.to_string()),
        DeValue::Table(table) if table.is_empty() => (Kind::Map, String::new()),
        other => {
            let problem =
                format!("`{key}` cannot hold this {}; give a number, a string, true or false", other.type_str());
            return Err(OptionError::Toml { problem });
        }
    })
}
