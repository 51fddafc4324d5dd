//! What the server and a crowd of clients each have: a card, and the queues that all their connections share.

use std::net::IpAddr;
use std::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::infiniband::{Management, ManagementConfig};
use mlx_core::rdma::{
    AddressConfig, Domain, Idle, LocalAddress, QueuePair, QueuePairConfig, Reliable, SharedCompletionConfig,
    SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::{Config, Device, Error, EventQueue, EventQueueConfig};

pub(crate) const PORT: u16 = 6379;
const RECEIVES: usize = 1024;
const LONGEST_MESSAGE: usize = 256;

pub(crate) struct Station<H: Hal> {
    pub(crate) device: Device<H>,
    pub(crate) management: Management<H>,
    pub(crate) events: EventQueue,
    pub(crate) completions: SharedCompletionQueue<H>,
    pub(crate) receives: SharedReceiveQueue<H, Reliable>,
    pub(crate) ip: IpAddr,
    domain: Domain,
    address: LocalAddress,
}

impl<H: Hal> Station<H> {
    pub(crate) async fn open(hal: H, ip: IpAddr, connections: usize) -> Result<Self, Error> {
        let mut device = Device::open(hal, Config::new()).await?;
        let domain = device.create_domain().await?;
        let address = device.create_address(AddressConfig::Roce(ip)).await?;
        let events = device.create_event_queue(EventQueueConfig::new(0)).await?;
        let config = ManagementConfig::roce(&address).connections(connections).notify(&events);
        let management = device.create_management(config).await?;
        // There is room for the longest answer and a roll call to each.
        let config = SharedCompletionConfig::new(8 * connections, RECEIVES).notify(&events);
        let completions = device.create_shared_completions(config).await?;
        let config = SharedReceiveConfig::new(RECEIVES).complete_on(&completions);
        let mut receives = device.create_shared_receives(&domain, config).await?;
        for buffer in device.create_buffers(RECEIVES, LONGEST_MESSAGE)? {
            receives.receive(0, buffer)?;
        }
        Ok(Self { device, management, events, completions, receives, ip, domain, address })
    }

    /// One whose completions carry `index`. The SRQ may run dry in a rush, so its peer never gives up on that.
    pub(crate) async fn create_pair(&mut self, index: usize) -> Result<QueuePair<H, Reliable, Idle>, Error> {
        let config = QueuePairConfig::reliable().send_depth(16).blue_flame(false).cookie(index as u64);
        let config = config.retry(Duration::from_millis(250), 7).receiver_retries(None);
        let config = config.shared_receives(&self.receives).complete_on(&self.completions);
        self.device.create_queue_pair(&self.domain, &self.address, config).await
    }

    pub(crate) fn now(&self) -> Duration {
        self.device.hal().now()
    }

    pub(crate) async fn close(mut self) -> Result<(), Error> {
        self.management.close(&mut self.device).await?;
        self.device.close().await
    }
}
