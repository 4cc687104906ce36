//! The store of values, and access to it by string keys.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::domain::Domain;
use crate::key::{Initial, Support};
use crate::table::{Row, row};
use crate::typed::Progress;
use crate::value::Value;
use crate::{Key, Kind, OptionError};

/// How a session compiles and runs its model.
///
/// The `with_` methods take any value; [`check`](Self::check), which a session calls, refuses those out of range. The
/// methods that take a key refuse them at once, and then change nothing.
///
/// Options remember which keys were set, so a key set to its default differs from one left alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// Only what the user set.
    pub(crate) given: BTreeMap<Row, Value>,
    pub(crate) progress: Option<Progress>,
}

static DEFAULTS: LazyLock<Vec<Value>> = LazyLock::new(|| {
    Key::all().map(|key| key.parse(&key.default_value()).expect("a default is in its range")).collect()
});

impl Options {
    /// Sets the option `key` from text. A choice is given by its name or its number, and `auto` unsets.
    ///
    /// A list takes `a,b`, and a map `a=1,b=2` or, under the key `KEY.a`, just `1`. These add to what was set before,
    /// and empty text removes it.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), OptionError> {
        let is_map = |(map, _): &(&str, &str)| Key::find(map).is_ok_and(|map| map.kind() == Kind::Map);
        if let Some((map, name)) = key.split_once('.').filter(is_map) {
            return self.insert_entry(map, name, value);
        }
        let (row, key) = Key::locate(key)?;
        self.put(row, key.parse(value)?);
        Ok(())
    }

    /// Sets an option of kind [`Kind::Bool`].
    pub fn set_bool(&mut self, key: &str, value: bool) -> Result<(), OptionError> {
        self.set_as(Kind::Bool, key, &value.to_string())
    }

    /// Sets an option of kind [`Kind::Integer`].
    pub fn set_integer(&mut self, key: &str, value: u64) -> Result<(), OptionError> {
        self.set_as(Kind::Integer, key, &value.to_string())
    }

    /// Sets an option of kind [`Kind::Float`].
    pub fn set_float(&mut self, key: &str, value: f64) -> Result<(), OptionError> {
        self.set_as(Kind::Float, key, &format!("{value:?}"))
    }

    /// Sets an option of kind [`Kind::String`].
    pub fn set_string(&mut self, key: &str, value: &str) -> Result<(), OptionError> {
        self.set_as(Kind::String, key, value)
    }

    /// Adds one item, which may hold commas, to an option of kind [`Kind::List`]. The first replaces the default.
    pub fn insert_item(&mut self, key: &str, item: &str) -> Result<(), OptionError> {
        let (row, key) = locate_as(Kind::List, key)?;
        self.put(row, key.domain.item(item).ok_or_else(|| key.refusal(item))?);
        Ok(())
    }

    /// Adds or replaces one entry of an option of kind [`Kind::Map`].
    pub fn insert_entry(&mut self, key: &str, name: &str, value: &str) -> Result<(), OptionError> {
        let (row, key) = locate_as(Kind::Map, key)?;
        self.put(row, key.domain.entry(name, value).ok_or_else(|| key.refusal(&format!("{name}={value}")))?);
        Ok(())
    }

    /// The value of the option `key`, whether set, derived or default, as text that [`set`](Self::set) accepts.
    pub fn get(&self, key: &str) -> Result<String, OptionError> {
        Ok(self.print(Key::locate(key)?.0))
    }

    /// Whether the user set `key`, by any of its names or by a method.
    pub fn is_set(&self, key: &str) -> Result<bool, OptionError> {
        Ok(self.given.contains_key(&Key::locate(key)?.0))
    }

    /// The keys that the user set, with their values, in the table's order.
    pub fn user_settings(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.given.keys().map(|&row| (row.key().name, self.print(row)))
    }

    /// The keys that decide what a step computes, with their values. A saved executable is tied to these.
    pub fn program_settings(&self) -> impl Iterator<Item = (&'static str, String)> {
        let keys = Row::all().filter(|(_, key)| matches!(key.support, Support::Effect));
        keys.map(|(row, key)| (key.name, self.print(row)))
    }

    fn set_as(&mut self, kind: Kind, key: &str, text: &str) -> Result<(), OptionError> {
        let (row, key) = locate_as(kind, key)?;
        self.put(row, key.parse(text)?);
        Ok(())
    }

    pub(crate) fn put(&mut self, row: Row, value: Value) {
        if row == row!("patterns_level") {
            self.given.remove(&row!("patterns"));
        }
        let old = self.given.remove(&row).unwrap_or(Value::Auto);
        if value != Value::Auto {
            self.given.insert(row, row.key().domain.merge(old, value));
        }
    }

    pub(crate) fn with(mut self, row: Row, value: Value) -> Self {
        self.put(row, value);
        self
    }

    /// What was set, or else the default, without deriving anything.
    pub(crate) fn stored(&self, row: Row) -> &Value {
        self.given.get(&row).unwrap_or_else(|| &DEFAULTS[row.0])
    }

    /// The value that `row` would have if it were not set.
    pub(crate) fn initial(&self, row: Row) -> Value {
        match row.key().initial {
            Initial::Derived(_, derive) => derive(self),
            _ => DEFAULTS[row.0].clone(),
        }
    }

    pub(crate) fn print(&self, row: Row) -> String {
        row.key().domain.print(&self.given.get(&row).cloned().unwrap_or_else(|| self.initial(row)))
    }

    pub(crate) fn flag(&self, row: Row) -> bool {
        match self.stored(row) {
            Value::Flag(flag) => *flag,
            _ => self.initial(row) == Value::Flag(true),
        }
    }

    /// Zero stands for `auto`.
    pub(crate) fn whole(&self, row: Row) -> u64 {
        if let Value::Whole(number) = self.stored(row) { *number } else { 0 }
    }

    pub(crate) fn text(&self, row: Row) -> Option<&str> {
        if let Value::Text(text) = self.stored(row) {
            Some(text.as_str()).filter(|text| !text.is_empty())
        } else {
            None
        }
    }

    pub(crate) fn items(&self, row: Row) -> &[String] {
        if let Value::Items(items) = self.stored(row) { items } else { &[] }
    }

    pub(crate) fn entry(&self, row: Row, name: &str) -> Option<&str> {
        if let Value::Entries(entries) = self.stored(row) { entries.get(name).map(String::as_str) } else { None }
    }
}

pub(crate) fn locate_as(found: Kind, key: &str) -> Result<(Row, &'static Key), OptionError> {
    let (row, key) = Key::locate(key)?;
    // PopTorch gives the version as a number.
    let is_version_number = matches!(key.domain, Domain::IpuVersion) && found == Kind::Integer;
    if key.kind() != found && !is_version_number {
        return Err(OptionError::Kind { key: key.name, expected: key.kind(), found, range: key.range() });
    }
    Ok((row, key))
}
