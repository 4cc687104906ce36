//! How much an op may ask of the compiler itself, however small its file. Each limit is far above any real model's.

use crate::{Composer, GraphError};

/// Unrolling takes memory for each trip, and a loop may never end.
pub(crate) const MOST_UNROLLED: u64 = 100_000;
const MOST_TABLE_ENTRIES: usize = 1 << 26;

impl Composer<'_> {
    /// Refuses a table of positions or weights of shape `dims`, if that is too large to work out while compiling.
    pub fn check_table(&self, dims: &[usize]) -> Result<(), GraphError> {
        match dims.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1))) {
            Some(..=MOST_TABLE_ENTRIES) => Ok(()),
            _ => Err(self.refuse(format!(
                "it needs a table of shape {dims:?}, and the limit is {MOST_TABLE_ENTRIES} entries; use smaller sizes"
            ))),
        }
    }

    /// Refuses to repeat some ops for each of `count` things, called `what`, if those are too many.
    pub fn check_unrolled(&self, count: usize, what: &str) -> Result<(), GraphError> {
        match count as u64 {
            ..=MOST_UNROLLED => Ok(()),
            _ => Err(self.refuse(format!("it has {count} {what}, and the limit is {MOST_UNROLLED}; run it in parts"))),
        }
    }
}
