//! What the commands do with an InfiniBand port.

use std::time::Duration;

use anyhow::Result;
use mlx_core::Operation;
use mlx_core::hal::Hal;
use mlx_core::infiniband::{Ipoib, IpoibConfig, Management, ManagementConfig};

use crate::interrupt;
use crate::port::Port;

impl<H: Hal> Port<'_, H> {
    /// The port's management, which can wake [`sleep`](Self::sleep).
    pub(crate) fn management(&mut self) -> Result<Management<H>> {
        self.management_for(0)
    }

    /// The same, with room for that many connections.
    pub(crate) fn management_for(&mut self, connections: usize) -> Result<Management<H>> {
        self.create_events()?;
        let config = ManagementConfig::infiniband().connections(connections);
        let config = self.events.iter().fold(config, ManagementConfig::notify);
        Ok(self.device.create_management(config).wait(self.platform)?)
    }

    /// An interface that can wake it too.
    pub(crate) fn ipoib(&mut self, config: IpoibConfig<'static>) -> Result<Ipoib<H>> {
        self.create_events()?;
        let config = self.events.iter().fold(config, IpoibConfig::notify);
        Ok(self.device.create_ipoib(config).wait(self.platform)?)
    }

    pub(crate) fn serve(&mut self, management: &mut Management<H>) -> Result<()> {
        Ok(management.serve(&mut self.device).wait(self.platform)?)
    }

    /// Serves until a subnet manager has made the port active, or `patience` has run out.
    pub(crate) fn wait_until_active(
        &mut self,
        management: &mut Management<H>,
        patience: Duration,
    ) -> Result<()> {
        let start = self.device.hal().now();
        self.serve(management)?;
        while !management.is_active() && self.device.hal().now().saturating_sub(start) < patience {
            interrupt::check()?;
            self.sleep(Duration::MAX, || management.arm())?;
            self.serve(management)?;
        }
        Ok(())
    }
}
