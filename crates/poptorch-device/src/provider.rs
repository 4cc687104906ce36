//! What a source of devices implements.

use std::fmt::Debug;

use crate::{Description, DeviceError, DeviceKind};

/// A source of devices, such as a driver. A [`DeviceManager`](crate::DeviceManager) asks its providers in order.
///
/// `Ok(None)` leaves the question to the next provider, and an error ends it. The manager applies sync patterns and
/// tile counts, and does the waiting and the logging.
pub trait Provider: Debug + Send + Sync {
    /// All its devices, whether free or in use.
    fn enumerate(&self) -> Result<Vec<Description>, DeviceError>;

    /// Takes one of its own devices, without waiting, or gives `None` if any part of it is in use.
    fn try_attach(&self, device: &Description) -> Result<Option<Box<dyn Attachment>>, DeviceError>;

    /// Whether any part of one of its own devices is held, or `None` if it cannot tell.
    fn is_in_use(&self, _device: &Description) -> Result<Option<bool>, DeviceError> {
        Ok(None)
    }

    /// The IPU device with this id.
    fn device(&self, id: usize) -> Result<Option<Description>, DeviceError> {
        Ok(self.enumerate()?.into_iter().find(|device| device.kind() == DeviceKind::Ipu && device.id() == id))
    }

    /// A device of a kind that needs no hardware, from options as keys and values.
    fn create_host_device(
        &self,
        _kind: DeviceKind,
        _options: &[(&str, &str)],
    ) -> Result<Option<Description>, DeviceError> {
        Ok(None)
    }

    /// An offline IPU with the figures and settings of `device`.
    fn offline_from_device(&self, _device: &Description) -> Result<Option<Description>, DeviceError> {
        Ok(None)
    }

    /// So many offline IPUs of the kind that `system` names.
    fn offline_from_system(&self, _system: &str, _ipus: usize) -> Result<Option<Description>, DeviceError> {
        Ok(None)
    }
}

/// The hold on a device. Dropping it lets the device go.
pub trait Attachment: Debug + Send {
    /// The driver's version, as `x.y.z`.
    fn driver_version(&self) -> String;
}
