//! Taking and giving back a session's device.

use crate::{Error, Session};

impl Session {
    /// Attaches the device, which must be detached. A step does so by itself when it needs to.
    ///
    /// IPUs are acquired afresh, so the session may get another device of the same figures.
    pub fn attach_to_device(&mut self) -> Result<(), Error> {
        Ok(self.device.attach()?)
    }

    /// Detaches the device, which must be attached, so that another session or process can have it.
    ///
    /// Weights, optimizer state and compiled programs are kept, and can still be read and written.
    pub fn detach_from_device(&mut self) -> Result<(), Error> {
        Ok(self.device.detach()?)
    }

    /// Whether the session holds its device. An offline IPU is never held.
    pub fn is_attached_to_device(&self) -> bool {
        self.device.is_attached()
    }
}
