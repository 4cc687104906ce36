/// Why there could be no search. That nothing fits is an answer, and no error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum FitError {
    #[error("the option `device` is cpu, which has no tiles; give it a memory budget, or choose `ipu-model`")]
    NoTiles,
    #[error("the device `{device}` has tiles, and a memory budget is for the CPU; leave out one of the two")]
    BudgetOnTiles { device: &'static str },
    #[error("the search was stopped")]
    Stopped,
    #[error(transparent)]
    Compiler(#[from] poptorch_compiler::Error),
}
