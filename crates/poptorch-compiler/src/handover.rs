//! Carrying a model's state between sessions whose graphs were traced for different inputs.

use crate::{Error, Session};

impl Session {
    /// Goes on where `other` stands: moves its weights, buffers and optimizer state here, with no copy, and takes its
    /// optimizer's values and its place among the random numbers. After an error nothing has changed.
    ///
    /// Both must have the same weights and options. `other` keeps its programs but not its tensors, so it can do nothing
    /// until it takes over in turn, from whichever session then has them.
    pub fn take_over_from(&mut self, other: &mut Self) -> Result<(), Error> {
        let optimizer = match (&self.optimizer, &other.optimizer) {
            (Some(own), Some(latest)) => Some(own.replaced_by(latest.clone())?),
            (None, None) => None,
            _ => return Err(Error::NoOptimizer),
        };
        self.store.take_from(&mut other.store)?;
        self.optimizer = optimizer;
        self.randomness = other.randomness.state().into();
        self.ranks.has_joined = other.ranks.has_joined;
        self.ranks.edits = std::mem::take(&mut other.ranks.edits);
        Ok(())
    }
}
