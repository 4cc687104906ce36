//! A host device's options, which come as text.

use std::ops::RangeInclusive;

use crate::{DeviceError, DeviceKind, SyncPattern};

/// Options whose keys are all valid for their device. Of a repeated key, the last wins.
pub(crate) struct Settings<'a>(&'a [(&'a str, &'a str)]);

const SYNC_PATTERNS: [(&str, SyncPattern); 3] = [
    ("full", SyncPattern::Full),
    ("singlePipeline", SyncPattern::SinglePipeline),
    ("replicaAndLadder", SyncPattern::ReplicaAndLadder),
];

impl<'a> Settings<'a> {
    pub(crate) fn new(
        kind: DeviceKind,
        valid: &'static [&'static str],
        options: &'a [(&'a str, &'a str)],
    ) -> Result<Self, DeviceError> {
        match options.iter().find(|(key, _)| !valid.contains(key)) {
            Some(&(key, _)) => Err(DeviceError::UnknownOption { kind, key: key.into(), valid }),
            None => Ok(Self(options)),
        }
    }

    pub(crate) fn text(&self, key: &str) -> Option<&'a str> {
        self.0.iter().rfind(|(given, _)| *given == key).map(|&(_, value)| value)
    }

    pub(crate) fn count(&self, key: &'static str, most: usize) -> Result<Option<usize>, DeviceError> {
        self.parse(key, &describe_range(&(1..=most)), |text| parse_count(text, &(1..=most)))
    }

    pub(crate) fn flag(&self, key: &'static str) -> Result<Option<bool>, DeviceError> {
        self.parse(key, "true or false", |text| text.to_ascii_lowercase().parse().ok())
    }

    pub(crate) fn sync_pattern(&self, key: &'static str) -> Result<Option<SyncPattern>, DeviceError> {
        let expected = format!("one of {}", SYNC_PATTERNS.map(|(name, _)| name).join(", "));
        self.parse(key, &expected, |text| Some(SYNC_PATTERNS.iter().find(|(name, _)| *name == text)?.1))
    }

    fn parse<T>(
        &self,
        key: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, DeviceError> {
        let Some(value) = self.text(key) else { return Ok(None) };
        let refusal = || DeviceError::OptionValue { key, value: value.into(), expected: expected.into() };
        parse(value).map(Some).ok_or_else(refusal)
    }
}

/// Takes digits and nothing else.
pub(crate) fn parse_count(text: &str, range: &RangeInclusive<usize>) -> Option<usize> {
    text.parse().ok().filter(|count| range.contains(count) && !text.starts_with('+'))
}

pub(crate) fn describe_range(range: &RangeInclusive<usize>) -> String {
    format!("a whole number from {} to {}", range.start(), range.end())
}
