//! Keeping an IPoIB interface in its partition, whose key a manager may add, move or take away at any time.

use super::link::Link;
use crate::device::Control;
use crate::hal::Hal;
use crate::rdma::RdmaError;
use crate::rdma::address::find_partition;
use crate::{Device, Error};

/// Where the port's table has the key, if it does.
pub(super) async fn index_of(control: &mut Control, key: u16) -> Result<Option<u16>, Error> {
    match find_partition(control, key).await {
        Err(Error::Rdma(RdmaError::NoSuchPartition(_))) => Ok(None),
        found => found.map(Some),
    }
}

impl<H: Hal> Link<H> {
    /// Whether the queue pair's place in the port's table holds the right key. If not, it may hold another
    /// partition's, so nothing is sent or believed.
    pub(super) fn is_in_partition(&self) -> bool {
        self.partition_index.is_some()
    }

    pub(super) async fn follow_partition(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        let index = index_of(device.control().await, self.partition).await?;
        if index != self.partition_index {
            self.partition_index = None;
            self.close_connections();
            self.detach_groups(device).await?;
            if let Some(index) = index {
                // As in Linux, the queue pair is reset, and so keeps the number that neighbours know.
                self.lane.move_to(device, index).await?;
            }
            self.partition_index = index;
        }
        Ok(())
    }
}
