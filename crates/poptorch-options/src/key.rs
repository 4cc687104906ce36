//! A row of the table.

use std::fmt;

use crate::domain::Domain;
use crate::table::{Row, SECTIONS};
use crate::value::Value;
use crate::{OptionError, Options};

/// One option, as command lines and files know it.
#[derive(Debug)]
pub struct Key {
    pub(crate) name: &'static str,
    pub(crate) aliases: &'static [&'static str],
    pub(crate) section: &'static str,
    pub(crate) domain: Domain,
    pub(crate) initial: Initial,
    pub(crate) support: Support,
    pub(crate) help: &'static str,
}

/// The value of an option that the user has not set.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Initial {
    Is(&'static str),
    /// The session chooses, as described.
    Auto(&'static str),
    /// It follows from other options, as described. A different value wins, with a warning.
    Derived(&'static str, fn(&Options) -> Value),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Support {
    /// It decides what a step computes.
    Effect,
    /// It has effect, but a saved executable does not depend on it.
    Setup,
    Needless,
    Sdk,
}

/// What setting an option achieves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It takes effect.
    Effective,
    /// It is a hint that cannot change a result, and that this design makes needless. Any value in range is accepted.
    Needless,
    /// It needs Graphcore's closed SDK, so a session refuses any value but the default.
    ClosedSdk,
}

/// The type of an option's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// True or false.
    Bool,
    /// A whole number, or a choice among names that have numbers.
    Integer,
    /// A floating-point number.
    Float,
    /// Text.
    String,
    /// A list or a set.
    List,
    /// Names with values.
    Map,
}

impl Key {
    /// Every option, section by section.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        SECTIONS.iter().copied().flatten()
    }

    /// The option that has `name` as its name or as an alias.
    pub fn find(name: &str) -> Result<&'static Self, OptionError> {
        Self::locate(name).map(|(_, key)| key)
    }

    /// The name by which it is set.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its other names.
    pub fn aliases(&self) -> &'static [&'static str] {
        self.aliases
    }

    /// The heading that it is listed under.
    pub fn section(&self) -> &'static str {
        self.section
    }

    /// What it does.
    pub fn help(&self) -> &'static str {
        self.help
    }

    /// The type of its value.
    pub fn kind(&self) -> Kind {
        self.domain.kind()
    }

    /// What setting it achieves.
    pub fn status(&self) -> Status {
        match self.support {
            Support::Effect | Support::Setup => Status::Effective,
            Support::Needless => Status::Needless,
            Support::Sdk => Status::ClosedSdk,
        }
    }

    /// The values that it takes, in words.
    pub fn range(&self) -> String {
        let auto = if self.default_rule().is_some() { "auto or " } else { "" };
        format!("{auto}{}", self.domain.describe())
    }

    /// The value that it has until it is set, as text that [`Options::set`] accepts.
    pub fn default_value(&self) -> String {
        if let Initial::Is(text) = self.initial { text.into() } else { "auto".into() }
    }

    /// What `auto` stands for, if that is the default.
    pub fn default_rule(&self) -> Option<&'static str> {
        match self.initial {
            Initial::Is(_) => None,
            Initial::Auto(rule) | Initial::Derived(rule, _) => Some(rule),
        }
    }

    pub(crate) fn locate(name: &str) -> Result<(Row, &'static Self), OptionError> {
        let found = Row::all().find(|(_, key)| key.name == name || key.aliases.contains(&name));
        found.ok_or_else(|| OptionError::UnknownKey { key: name.into(), suggestion: nearest(name) })
    }

    pub(crate) fn parse(&self, text: &str) -> Result<Value, OptionError> {
        // An empty string is how PopTorch leaves a string unset.
        let is_auto = text == "auto" || (text.is_empty() && self.kind() == Kind::String);
        // PopTorch's number for "ask the system".
        let is_auto = is_auto || (matches!(self.domain, Domain::IpuVersion) && text.parse() == Ok(u64::MAX));
        if is_auto && self.default_rule().is_some() {
            return Ok(Value::Auto);
        }
        self.domain.parse(text).ok_or_else(|| self.refusal(text))
    }

    pub(crate) fn refusal(&self, value: &str) -> OptionError {
        OptionError::Value { key: self.name, value: value.into(), expected: self.range() }
    }
}

/// The key that `name` is most likely a slip for. Letter pairs catch a dropped word, and edits a typo.
fn nearest(name: &str) -> Option<&'static str> {
    let letters = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let given = letters(name);
    let likeness =
        |known: &str| strsim::sorensen_dice(&given, known).max(strsim::normalized_damerau_levenshtein(&given, known));
    let names = Key::all().flat_map(|key| [&key.name].into_iter().chain(key.aliases));
    let scored = names.map(|&name| (likeness(&letters(name)), name)).filter(|&(score, _)| score >= 0.55);
    // Of equals, the first wins.
    scored.min_by(|a, b| b.0.total_cmp(&a.0)).map(|(_, name)| name)
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Effective => "has effect",
            Self::Needless => "needless hint",
            Self::ClosedSdk => "needs the closed SDK",
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Bool => "bool",
            Self::Integer => "integer",
            Self::Float => "float",
            Self::String => "string",
            Self::List => "list",
            Self::Map => "map",
        })
    }
}
