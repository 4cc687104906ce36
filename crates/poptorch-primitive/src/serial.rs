//! The wish that a matrix product be made in pieces.

use poptorch_tensor::DType;
use serde::{Deserialize, Serialize};

/// Which size is cut in the product of `[m, k]` by `[k, n]`. The names are PopTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SerialisationMode {
    /// `m`, the rows.
    InputChannels,
    /// `k`, which is summed over.
    ReducingDim,
    /// `n`, the columns.
    OutputChannels,
}

/// Asks the passes to make a [`Contraction`](crate::Contraction) of matrices in pieces. Its meaning stays the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Serial {
    /// Which size is cut.
    pub mode: SerialisationMode,
    /// The number of pieces.
    pub factor: usize,
    /// A narrower type in which the sum so far goes from one piece to the next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carried: Option<DType>,
}

impl Serial {
    /// `factor` pieces along the size that `mode` names.
    pub fn new(mode: SerialisationMode, factor: usize, carried: Option<DType>) -> Self {
        Self { mode, factor, carried }
    }

    /// The same cut in a product in which two sizes have changed places.
    #[must_use]
    pub fn swapped(self, a: SerialisationMode, b: SerialisationMode) -> Self {
        let swap = [(a, b), (b, a)].into_iter().find(|&(from, _)| from == self.mode);
        Self { mode: swap.map_or(self.mode, |(_, to)| to), ..self }
    }
}
