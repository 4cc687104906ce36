//! A device for a program that is built by hand, whether or not there are IPUs.

use crate::{DeviceError, DeviceKind, DeviceManager, Handle, IpuTarget, Request, SyncPattern};

impl DeviceManager {
    /// The first single IPU that attaches, or else a model of one, attached. It never waits, and logs which it gave.
    ///
    /// Either has `tiles` tiles, or all of them with 0. An IPU with more becomes a virtual device.
    pub fn ipu_or_model(&self, tiles: usize) -> Result<Handle, DeviceError> {
        if let Some(ipu) = self.try_acquire(&Request::ipus(1).with_tiles(tiles))? {
            tracing::info!("using {ipu}");
            return Ok(ipu);
        }
        let tiles = if tiles == 0 { IpuTarget::default().tiles_per_ipu } else { tiles }.to_string();
        let model = self.create_host_device(DeviceKind::IpuModel, &[("tilesPerIPU", &tiles)], SyncPattern::Full)?;
        model.attach()?;
        tracing::info!("using {model}, as no such IPU is free");
        Ok(model)
    }
}
