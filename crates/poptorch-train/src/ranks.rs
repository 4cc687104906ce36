//! What the loop itself has to agree on with other ranks.

use poptorch_compiler::{Bucket, RankError};

use crate::{TrainError, Trainer};

impl Trainer {
    /// Refuses ranks that would stop at different steps.
    pub(crate) fn agree_on_length(&self, steps: u64) -> Result<(), TrainError> {
        let first = self.as_first_rank(|| Ok(Some(steps.to_string().into_bytes())))?.unwrap_or_default();
        let first = String::from_utf8_lossy(&first);
        let difference =
            (first != steps.to_string()).then(|| format!("the number of steps is {steps}, and {first} on rank 0"));
        match self.session.collectives().map(|all| all.first_complaint(difference)).transpose()?.flatten() {
            Some((rank, difference)) => Err(RankError::Differ { rank, difference }.into()),
            None => Ok(()),
        }
    }

    /// Whether `is_so` on any rank.
    pub(crate) fn on_any_rank(&self, is_so: bool) -> Result<bool, TrainError> {
        let mut count = [f32::from(is_so)];
        self.session.collectives().map_or(Ok(()), |all| all.all_reduce(Bucket::F32(&mut count)))?;
        Ok(count[0] > 0.0)
    }

    /// Has only rank 0 do `work`, and gives every rank its result, or an error.
    pub(crate) fn as_first_rank(
        &self,
        work: impl FnOnce() -> Result<Option<Vec<u8>>, TrainError>,
    ) -> Result<Option<Vec<u8>>, TrainError> {
        let Some(all) = self.session.collectives() else { return work() };
        let own = if all.rank() == 0 { work() } else { Ok(None) };
        let complaint = all.first_complaint(own.as_ref().err().map(ToString::to_string));
        match (own?, complaint?) {
            (_, Some((rank, problem))) => Err(RankError::Failed { rank, problem }.into()),
            (result, None) => Ok(all.first_message(result)?.map(|(_, bytes)| bytes)),
        }
    }
}
