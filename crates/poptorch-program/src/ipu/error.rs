/// Why a target, a mapping or a tile program is not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum TileError {
    #[error("the target's {figure} is {found}; give a number from 1 to {most}")]
    Target { figure: &'static str, found: u64, most: u64 },
    #[error("variable `{name}`: {problem}")]
    Variable { name: String, problem: String },
    #[error("step `{label}`: {problem}")]
    Step { label: String, problem: String },
    #[error("the operand cannot be used so: {0}")]
    View(String),
    #[error("vertex `{vertex}` has two fields named `{field}`; rename one, or connect them as a list or an in-out")]
    Field { vertex: String, field: String },
    #[error("{0}")]
    Sharing(String),
}
