use std::fmt;
use std::str::FromStr;

use crate::TrainError;

/// What training minimises. Each is a mean over the batch.
///
/// It prints and parses as `cross-entropy`, `nll`, `bce`, `mse`, `l1` or `output:NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Cross-entropy of logits for class numbers. If the model ends in a softmax, the logits in front of it are used.
    CrossEntropy,
    /// Negative log-likelihood for class numbers, of a model that ends in a log-softmax.
    Nll,
    /// Binary cross-entropy of logits for targets from 0 to 1. If the model ends in a sigmoid, the logits in front of
    /// it are used.
    Bce,
    /// Squared error.
    Mse,
    /// Absolute error.
    L1,
    /// The output of this name, for a model that computes its own loss.
    Output(String),
}

impl Loss {
    const NAMED: [Self; 5] = [Self::CrossEntropy, Self::Nll, Self::Bce, Self::Mse, Self::L1];

    /// Whether its labels are class numbers, rather than values shaped like the model's output.
    pub fn takes_classes(&self) -> bool {
        matches!(self, Self::CrossEntropy | Self::Nll)
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CrossEntropy => f.write_str("cross-entropy"),
            Self::Nll => f.write_str("nll"),
            Self::Bce => f.write_str("bce"),
            Self::Mse => f.write_str("mse"),
            Self::L1 => f.write_str("l1"),
            Self::Output(name) => write!(f, "output:{name}"),
        }
    }
}

impl FromStr for Loss {
    type Err = TrainError;

    fn from_str(text: &str) -> Result<Self, TrainError> {
        let output = text.strip_prefix("output:").filter(|name| !name.is_empty());
        let named = || Self::NAMED.into_iter().find(|loss| loss.to_string() == text);
        output.map(|name| Self::Output(name.into())).or_else(named).ok_or(TrainError::UnknownLoss { name: text.into() })
    }
}
