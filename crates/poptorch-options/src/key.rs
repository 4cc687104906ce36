//! A row of the table, and the kinds of value that a row can take.

use crate::table::KEYS;
use crate::{OptionError, Options};

/// One option, as command lines and files know it.
#[derive(Debug)]
pub struct Key {
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) range: fn() -> String,
    pub(crate) read: fn(&Options) -> String,
    pub(crate) write: fn(&mut Options, &str) -> Option<()>,
}

impl Key {
    /// Every option.
    pub fn all() -> impl ExactSizeIterator<Item = &'static Self> {
        KEYS.iter()
    }

    /// The option called `name`.
    pub fn find(name: &str) -> Result<&'static Self, OptionError> {
        let found = Self::all().find(|key| key.name == name);
        found.ok_or_else(|| OptionError::UnknownKey { key: name.into(), suggestion: nearest(name) })
    }

    /// The name by which it is set.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What it does.
    pub fn help(&self) -> &'static str {
        self.help
    }

    /// The values that it takes, in words.
    pub fn range(&self) -> String {
        (self.range)()
    }

    /// The value that it has until it is set.
    pub fn default_value(&self) -> String {
        self.read(&Options::default())
    }

    pub(crate) fn read(&self, options: &Options) -> String {
        (self.read)(options)
    }

    pub(crate) fn write(&self, options: &mut Options, value: &str) -> Result<(), OptionError> {
        let refusal = || OptionError::Value { key: self.name, value: value.into(), expected: self.range() };
        (self.write)(options, value).ok_or_else(refusal)
    }
}

/// The key that `name` is most likely a slip for. Letter pairs catch a dropped word, and edits a typo.
fn nearest(name: &str) -> Option<&'static str> {
    let letters = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let given = letters(name);
    let likeness =
        |known: &str| strsim::sorensen_dice(&given, known).max(strsim::normalized_damerau_levenshtein(&given, known));
    let scored = Key::all().map(|key| (likeness(&letters(key.name)), key.name));
    scored.filter(|&(score, _)| score >= 0.55).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// A whole number from the first to the second.
pub(crate) struct Count(pub(crate) usize, pub(crate) usize);

impl Count {
    pub(crate) fn describe(&self) -> String {
        format!("a whole number from {} to {}", self.0, self.1)
    }

    pub(crate) fn print(&self, value: usize) -> String {
        value.to_string()
    }

    pub(crate) fn parse(&self, text: &str) -> Option<usize> {
        text.parse().ok().filter(|count| (self.0..=self.1).contains(count))
    }
}

/// A count, or `auto` to leave it to the session.
pub(crate) struct CountOrAuto(pub(crate) Count);

impl CountOrAuto {
    pub(crate) fn describe(&self) -> String {
        format!("auto or {}", self.0.describe())
    }

    pub(crate) fn print(&self, value: Option<usize>) -> String {
        value.map_or_else(|| "auto".into(), |count| self.0.print(count))
    }

    pub(crate) fn parse(&self, text: &str) -> Option<Option<usize>> {
        if text == "auto" { Some(None) } else { self.0.parse(text).map(Some) }
    }
}

/// One of a few words, which between them name every value of `T`.
pub(crate) struct Choice<'a, T>(pub(crate) &'a [(&'static str, T)]);

impl<T: Copy + PartialEq> Choice<'_, T> {
    pub(crate) fn describe(&self) -> String {
        format!("one of {}", self.0.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", "))
    }

    pub(crate) fn print(&self, value: T) -> String {
        self.0.iter().find(|(_, known)| *known == value).expect("every value has a word").0.into()
    }

    pub(crate) fn parse(&self, text: &str) -> Option<T> {
        self.0.iter().find(|(word, _)| *word == text).map(|&(_, value)| value)
    }
}
