//! Multicast groups of datagram queue pairs.

use mlx_regs::queue_pair::{AttachToGroup, DetachFromGroup};
use zerocopy::transmute;

use super::untyped::Pair;
use crate::device::{Control, Field, Id, Kind, Recovery, field};
use crate::dma::Lease;
use crate::ethernet::steering::admission;
use crate::hal::Hal;
use crate::rdma::{Datagram, Endpoint, Gid, QueuePair, RdmaError};
use crate::{Device, Error};

const GROUP: Field = field::<AttachToGroup>("multicast_gid");

static MEMBERSHIP: Kind = Kind::new(
    |control, it| {
        let (mut command, (queue_pair, group)) = (DetachFromGroup::default(), parts(it.kept));
        *command.set_qpn(queue_pair).multicast_gid_mut() = group.0;
        control.run(&command)
    },
    Recovery::Lost,
)
.keeping(&[field::<AttachToGroup>("qpn"), GROUP, GROUP.after(4), GROUP.after(8), GROUP.after(12)]);

fn parts([queue_pair, group @ ..]: [u32; 5]) -> (u32, Gid) {
    (queue_pair, Gid(transmute!(group.map(u32::to_be_bytes))))
}

fn find(control: &Control, queue_pair: u32, group: Gid) -> Option<Id> {
    control.held(&MEMBERSHIP).find(|it| parts(it.kept) == (queue_pair, group)).map(|it| it.id)
}

impl<H: Hal> Device<H> {
    /// Has the datagrams that reach this port for `group` delivered to the queue pair, until it leaves or
    /// is dropped. Joining twice is joining once.
    ///
    /// This tells only the card. Switches learn of the group from the subnet administrator on InfiniBand,
    /// and from IGMP or MLD on Ethernet.
    pub async fn join_multicast<T>(
        &mut self,
        queue_pair: &mut QueuePair<H, Datagram, T>,
        group: Gid,
    ) -> Result<(), Error> {
        join(self.control().await, &mut queue_pair.untyped.pair, group).await
    }

    /// Undoes [`join_multicast`](Self::join_multicast), if that was done.
    pub async fn leave_multicast<T>(
        &mut self,
        queue_pair: &mut QueuePair<H, Datagram, T>,
        group: Gid,
    ) -> Result<(), Error> {
        leave(self.control().await, &mut queue_pair.untyped.pair, group).await
    }
}

pub(super) async fn join(control: &mut Control, pair: &mut Lease<Pair>, group: Gid) -> Result<(), Error> {
    let number = pair.sends.number;
    pair.check_changeable(control)?;
    Error::require(control.info.general.max_qp_mcg() != 0, "multicast groups (max_qp_mcg)")?;
    RdmaError::check_address(group.ip().is_multicast(), "the GID is not a group's")?;
    let mut command = AttachToGroup::default();
    *command.set_qpn(number).multicast_gid_mut() = group.0;
    let found = find(control, number, group);
    let membership = match found {
        Some(membership) => membership,
        None => control.create(&MEMBERSHIP, pair.claim(), &command).await?.id,
    };
    admission::pin(control, Endpoint::multicast(group, 0, 0).mac, membership, found.is_none()).await
}

pub(super) async fn leave(control: &mut Control, pair: &mut Lease<Pair>, group: Gid) -> Result<(), Error> {
    pair.check_changeable(control)?;
    let Some(membership) = find(control, pair.sends.number, group) else { return Ok(()) };
    control.destroy(membership).await?;
    admission::renew_groups(control).await
}
