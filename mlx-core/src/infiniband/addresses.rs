//! The addresses that the connection manager has, and how a datagram leaves from each.
//!
//! On RoCE, queue pair 1 sends from any GID. On InfiniBand a queue pair has one partition, so as in Linux, each further
//! one gets a datagram queue pair that gives 1 as its number. A card without `set_deth_sqpn` sends all in the default.

use mlx_fabric::Mad;

use super::Management;
use super::config::ManagementConfig;
use super::lane::Lane;
use super::management::Books;
use crate::hal::Hal;
use crate::rdma::address::find_partition;
use crate::rdma::management::{default_partition, early_address};
use crate::rdma::{Gid, LocalAddress, Path, RdmaError, SourceAddress};
use crate::{Device, Error, MacAddress};

pub(super) const DEFAULT_PARTITION: u16 = 0xffff;
/// Datagrams in any more go in the default partition.
const MOST_PARTITIONS: usize = 128;

impl Books {
    /// The address that it was made on. That of an InfiniBand port follows the subnet manager.
    pub(super) fn first_address(&self) -> SourceAddress {
        let follow = |port: &super::InfinibandPort| SourceAddress {
            gid: port.gid,
            lid: port.lid,
            lmc: port.lmc,
            mtu: port.mtu,
            ..self.first
        };
        self.port.as_ref().map_or(self.first, follow)
    }

    /// Its own address that is the same as `wanted`, if it has that.
    pub(super) fn address(&self, wanted: &SourceAddress) -> Option<SourceAddress> {
        let found =
            self.added.iter().map(|added| &added.0).chain([&self.first]).find(|own| own.is(wanted))?;
        Some(if found.roce {
            *found
        } else {
            SourceAddress {
                partition: found.partition,
                partition_index: found.partition_index,
                ..self.first_address()
            }
        })
    }

    pub(super) fn neighbour(&self, gid: Gid) -> Option<MacAddress> {
        self.neighbours.iter().find(|neighbour| neighbour.0 == gid).map(|neighbour| neighbour.1)
    }

    /// Returns whether that is news.
    pub(super) fn set_neighbour(&mut self, gid: Gid, mac: MacAddress) -> bool {
        let is_news = self.neighbour(gid) != Some(mac);
        self.neighbours.retain(|neighbour| neighbour.0 != gid);
        if self.neighbours.is_full() {
            self.neighbours.pop_front();
        }
        let _ = self.neighbours.push_back((gid, mac));
        is_news
    }
}

impl<H: Hal> Management<H> {
    /// Lets connections be made on another of the device's addresses too: a RoCE address, or an InfiniBand
    /// partition. The management keeps it. [`Peer`](super::Peer) tells which one a request is for.
    pub fn add_address(&mut self, address: &LocalAddress) -> Result<(), Error> {
        let added = address.share_with(&self.domain)?;
        self.books.added.retain(|other| !other.0.is(&added.0));
        self.books.added.push_or_grow(added)
    }

    /// Whether a datagram can leave from there without a word with the device.
    pub(super) fn can_send_from(&self, own: &SourceAddress) -> bool {
        if own.roce {
            return self
                .books
                .added
                .iter()
                .map(|it| &it.0)
                .chain([&self.books.first])
                .any(|it| it.gid_index == own.gid_index);
        }
        own.partition == DEFAULT_PARTITION || self.partitions.iter().any(|it| it.0 == own.partition)
    }

    fn lane_from(&mut self, own: &SourceAddress) -> &mut Lane<H> {
        let found = self.partitions.iter_mut().find(|it| it.0 == own.partition);
        found.and_then(|it| it.1.as_mut()).unwrap_or(&mut self.general)
    }

    pub(super) fn has_room_from(&mut self, own: &SourceAddress) -> Result<bool, Error> {
        // Nothing arrives on these, so their completions can be taken at any time.
        for lane in
            self.partitions.iter_mut().filter(|it| it.0 == own.partition).filter_map(|it| it.1.as_mut())
        {
            while lane.next()?.is_some() {}
        }
        Ok(self.lane_from(own).spare() > 0)
    }

    pub(super) fn post_from(&mut self, own: &SourceAddress, to: Path, mad: &Mad) -> Result<(), Error> {
        let is_sent = self.lane_from(own).send_copy(to.destination(own).ok(), mad)?;
        self.books.counters.note_sending(is_sent);
        Ok(())
    }

    /// Makes the queue pair that sends in a partition, or notes that there can be none.
    pub(super) async fn open_partition(&mut self, device: &mut Device<H>, key: u16) -> Result<(), Error> {
        let own = SourceAddress { partition: key, ..self.books.first };
        if self.can_send_from(&own) || self.partitions.len() == MOST_PARTITIONS {
            return Ok(());
        }
        self.partitions.reserve(1, self.partitions.len() / 2)?;
        let control = device.control().await;
        let lane = match find_partition(control, key).await {
            Ok(index) if control.info.general.set_deth_sqpn() => {
                let mut address = early_address(control).await?;
                (address.source.partition, address.source.partition_index) = (key, index);
                Some(Lane::open(device, &self.domain, &address, ManagementConfig::PARTITION_LANE).await?)
            }
            Ok(_) | Err(Error::Rdma(RdmaError::NoSuchPartition(_))) => None,
            Err(error) => return Err(error),
        };
        self.partitions.push((key, lane));
        Ok(())
    }

    /// Follows a subnet manager that has changed the port's table of partitions.
    pub(super) async fn follow_partitions(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        let index = default_partition(device.control().await).await?;
        for lane in self.subnet.iter_mut().chain([&mut self.general]) {
            lane.move_to(device, index).await?;
        }
        self.books.counters.partition_moves += u64::from(index != self.books.first.partition_index);
        self.books.first.partition_index = index;
        for at in 0..self.books.added.len() {
            let Some((own, _)) = self.books.added.get_mut(at) else { break };
            let index = match find_partition(device.control().await, own.partition).await {
                Err(Error::Rdma(RdmaError::NoSuchPartition(_))) => u16::MAX,
                found => found?,
            };
            self.books.counters.partition_moves +=
                u64::from(core::mem::replace(&mut own.partition_index, index) != index);
        }
        // These are made again when they are next needed.
        self.partitions.retain(|_| false);
        Ok(())
    }
}
