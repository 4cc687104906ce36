use crate::{DType, Shape, TensorType};

/// Why a tensor could not be made or read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum TensorError {
    #[error("shape {shape} holds {expected} elements but {found} were given; change the shape or the data")]
    ElementCount { shape: Shape, expected: usize, found: usize },
    #[error("{ty} takes {expected} bytes but {found} were given; check the element type and the shape")]
    ByteCount { ty: TensorType, expected: usize, found: usize },
    #[error("the tensor holds {found}, not {expected}; read it as {found} or cast it first")]
    WrongType { expected: DType, found: DType },
    #[error("the bytes are not aligned for {dtype}; copy them into a tensor")]
    Misaligned { dtype: DType },
    #[error("{ty} does not fit in memory; use a smaller shape")]
    TooLarge { ty: TensorType },
    #[error("a tensor has {rank} axes, and the limit is {}; merge or remove some", Shape::MAX_RANK)]
    Rank { rank: usize },
    #[error("row {row} is outside a tensor of shape {shape}; rows are counted from 0 along the first axis")]
    RowOutOfRange { row: usize, shape: Shape },
    #[error("`{text}` is not {expected}")]
    Parse { text: String, expected: &'static str },
}
