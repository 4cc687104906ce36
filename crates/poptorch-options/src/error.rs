/// Why an option could not be set or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OptionError {
    #[error("there is no option `{key}`; {}", advice(*.suggestion))]
    UnknownKey { key: String, suggestion: Option<&'static str> },
    #[error("option `{key}` cannot be `{value}`; give {expected}")]
    Value { key: &'static str, value: String, expected: String },
}

fn advice(suggestion: Option<&str>) -> String {
    match suggestion {
        Some(key) => format!("did you mean `{key}`?"),
        None => "`poptorch options` lists them all".into(),
    }
}
