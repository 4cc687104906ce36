//! The environment variables that bear on devices.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::DeviceError;
use crate::settings::{describe_range, parse_count};

/// Where a [`DeviceManager`](crate::DeviceManager) reads environment variables. An empty variable counts as unset.
#[derive(Clone, Debug)]
pub struct Environment {
    fixed: Option<Arc<BTreeMap<String, OsString>>>,
}

impl Environment {
    /// The process's own variables, read anew at each request.
    pub fn process() -> Self {
        Self { fixed: None }
    }

    /// These variables and no others.
    pub fn fixed<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self { fixed: Some(Arc::new(variables.collect())) }
    }

    pub(crate) fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(|value| value.to_string_lossy().into_owned())
    }

    pub(crate) fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(PathBuf::from)
    }

    /// Whether `name` is an integer other than 0.
    pub(crate) fn is_on(&self, name: &'static str) -> Result<bool, DeviceError> {
        let number = self.parse(name, "an integer: 0 for off, 1 for on", |text| text.parse::<i64>().ok())?;
        Ok(number.is_some_and(|number| number != 0))
    }

    pub(crate) fn count(&self, name: &'static str, range: RangeInclusive<usize>) -> Result<Option<usize>, DeviceError> {
        self.parse(name, &describe_range(&range), |text| parse_count(text, &range))
    }

    /// The kind of IPU that is modelled or simulated unless the options name one.
    pub(crate) fn model_version(&self) -> Result<String, DeviceError> {
        let expected = "one of ipu1, ipu2, ipu21, bow, ipu:FILE";
        let known = |text: &str| crate::version::is_version(text).then(|| text.to_owned());
        Ok(self.parse("POPTORCH_IPU_MODEL_VERSION", expected, known)?.unwrap_or_else(|| crate::version::DEFAULT.into()))
    }

    /// The pause between tries to attach.
    pub(crate) fn retry_period(&self, usual: Duration) -> Result<Duration, DeviceError> {
        let milliseconds = self.count("POPTORCH_IPU_RETRY_MS", 1..=3_600_000)?;
        Ok(milliseconds.map_or(usual, |milliseconds| Duration::from_millis(milliseconds as u64)))
    }

    fn parse<T>(
        &self,
        name: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, DeviceError> {
        let Some(value) = self.text(name) else { return Ok(None) };
        parse(&value).map(Some).ok_or_else(|| DeviceError::Variable { name, value, expected: expected.into() })
    }

    fn get(&self, name: &str) -> Option<OsString> {
        let value = match &self.fixed {
            Some(variables) => variables.get(name).cloned(),
            None => env::var_os(name),
        };
        value.filter(|value| !value.is_empty())
    }
}
