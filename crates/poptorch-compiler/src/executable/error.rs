use std::path::PathBuf;

/// Why an executable could not be saved or loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ExecutableError {
    #[error("the session has compiled nothing to save; call `Session::prepare`, or run a step, first")]
    NothingCompiled,
    #[error("{problem}")]
    Write { path: PathBuf, problem: String },
    #[error("cannot read the executable {path}: {problem}")]
    Read { path: PathBuf, problem: String },
    #[error("{path} is not an executable; give a file that `Session::save_executable` wrote")]
    NotAnExecutable { path: PathBuf },
    #[error("{path} has format version {found}, and this release reads only {known}; save it again with this release")]
    FormatVersion { path: PathBuf, found: u32, known: u32 },
    #[error("the executable {path} is damaged ({problem}); save it again")]
    Corrupt { path: PathBuf, problem: String },
    #[error(
        "the executable {path} was made for another session: {what} is {saved} there and {found} here; \
         build the session as it was then, or save the executable again"
    )]
    Mismatch { path: PathBuf, what: String, saved: String, found: String },
}
