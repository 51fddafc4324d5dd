//! Multicast groups. Only the card is told: no IGMP or MLD report is sent.

use std::ffi::{c_int, c_void};
use std::net::IpAddr;

use libc::sockaddr;
use mlx_core::infiniband::{DATAGRAM_PORT_KEY, Route};
use mlx_core::rdma::Gid;

use super::connect::address_of;
use super::event::Event;
use super::{Id, socket_address};
use crate::abi::*;
use crate::boundary::{Errno, INVALID, Result, ensure, status};

const EVERY_MEMBER: u32 = 0xff_ffff;

impl Id {
    fn join(&self, group: IpAddr, receives: bool, context: *mut c_void) -> Result<()> {
        self.context()?;
        ensure(group.is_multicast() && !self.is_connected_kind(), INVALID)?;
        let mut driver = self.adapter.driver()?;
        let (record, mut route) = (driver.ids.of(self)?, Route::to_ip(group));
        ensure(record.groups.iter().all(|other| other.0 != group), Errno(libc::EADDRINUSE))?;
        record.groups.push((group, receives));
        route.traffic_class = record.traffic_class;
        let event = Event::new(record.id, RDMA_CM_EVENT_MULTICAST_JOIN, 0);
        let mut event = event.destination(address_of(&route), EVERY_MEMBER, DATAGRAM_PORT_KEY);
        event.c.param.ud.private_data = context.cast();
        event.post();
        drop(driver);
        self.complete()
    }

    /// Attaches its queue pair, as the program hears that it has joined.
    pub(super) fn attach(&self, group: ibv_gid) -> Result<()> {
        let group = Gid(group.raw);
        let receives = self.adapter.driver()?.ids.of(self)?.groups.contains(&(group.ip(), true));
        self.queue_pair().filter(|_| receives).map_or(Ok(()), |qp| qp.set_membership(group, true))
    }

    fn leave(&self, group: IpAddr) -> Result<()> {
        let mut driver = self.adapter.driver()?;
        let groups = &mut driver.ids.of(self)?.groups;
        groups.remove(groups.iter().position(|other| other.0 == group).ok_or(Errno(libc::EADDRNOTAVAIL))?);
        // A JOIN that is yet to be read has a pointer of the program's, which it may now free.
        self.channel().events.extract(|event| {
            let is_join =
                event.c.event == RDMA_CM_EVENT_MULTICAST_JOIN && std::ptr::eq(event.id.pointer(), self);
            // SAFETY: that event has these parameters.
            is_join && Gid(unsafe { event.c.param.ud.ah_attr.grh.dgid.raw }).ip() == group
        });
        drop(driver);
        self.queue_pair().map_or(Ok(()), |qp| qp.set_membership(group.into(), false))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(id: &Id, group: *const sockaddr, context: *mut c_void) -> c_int {
    // SAFETY: it is the program's address.
    status(|| id.join(unsafe { socket_address::read(group) }?.ip(), true, context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    id: &Id,
    wanted: &rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let has_flags = wanted.comp_mask & RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS != 0;
        let kind = if has_flags { wanted.join_flags } else { RDMA_MC_JOIN_FLAG_FULLMEMBER };
        ensure(wanted.comp_mask & !RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS == RDMA_CM_JOIN_MC_ATTR_ADDRESS, INVALID)?;
        ensure(kind <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, INVALID)?;
        // SAFETY: it is the program's address.
        id.join(
            unsafe { socket_address::read(wanted.addr) }?.ip(),
            kind == RDMA_MC_JOIN_FLAG_FULLMEMBER,
            context,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: &Id, group: *const sockaddr) -> c_int {
    // SAFETY: it is the program's address.
    status(|| id.leave(unsafe { socket_address::read(group) }?.ip()))
}
