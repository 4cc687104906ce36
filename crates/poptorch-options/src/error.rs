use crate::Kind;

/// Why an option could not be set, read or honoured.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OptionError {
    #[error("there is no option `{key}`; {}", advice(*.suggestion))]
    UnknownKey { key: String, suggestion: Option<&'static str> },
    #[error("option `{key}` cannot be `{value}`; give {expected}")]
    Value { key: &'static str, value: String, expected: String },
    #[error("option `{key}` is of kind {expected}, not {found}; give {range}")]
    Kind { key: &'static str, expected: Kind, found: Kind, range: String },
    #[error("option `{key}` cannot be `{value}` while `{other}` is `{other_value}`; {cure}")]
    Conflict { key: &'static str, value: String, other: &'static str, other_value: String, cure: &'static str },
    #[error("option `{key}` needs Graphcore's closed Poplar SDK; leave it unset")]
    ClosedSdk { key: &'static str },
    #[error("the options are not valid TOML: {problem}")]
    Toml { problem: String },
    #[error("the options have format_version {found}, and this release reads only {known}; use a newer release")]
    FormatVersion { found: String, known: u32 },
}

fn advice(suggestion: Option<&str>) -> String {
    match suggestion {
        Some(key) => format!("did you mean `{key}`?"),
        None => "`poptorch options` lists them all".into(),
    }
}
