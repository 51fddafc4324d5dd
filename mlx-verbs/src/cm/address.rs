//! Binding, listening, and finding the way to a peer.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::Poll;

use libc::sockaddr;
use mlx_core::Operation;
use mlx_core::infiniband::{Listener, Management, ManagementConfig, Route};
use mlx_hal_linux::Sleep;

use super::event::Event;
use super::record::{Key, Port, Stage};
use super::{Id, socket_address};
use crate::abi::*;
use crate::adapter::Driver;
use crate::boundary::{Errno, INVALID, Result, ensure, status};
use crate::platform::Platform;

/// The most connections at once. Each takes about 2 KiB from the first one on.
const CONNECTIONS: usize = 4096;
const NOT_OURS: Errno = Errno(libc::EADDRNOTAVAIL);

pub(super) fn listener((space, port): Port) -> Listener {
    let any = (Ipv6Addr::UNSPECIFIED, port).into();
    if space == RDMA_PS_TCP { Listener::Port(any) } else { Listener::DatagramPort(any) }
}

/// Starts the connection manager, unless it runs.
pub(super) fn manager(driver: &mut Driver) -> Result<&mut Management<Platform>> {
    let management = match driver.management.take() {
        Some(management) => management,
        None => {
            let config = ManagementConfig::roce(driver.address.as_ref().ok_or(INVALID)?);
            let config = config.connections(CONNECTIONS).notify(&driver.event_queues[0]);
            let mut management = driver.device.create_management(config).wait(&mut Sleep)?;
            management.arm()?;
            management
        }
    };
    Ok(driver.management.insert(management))
}

impl Id {
    fn own_ip(&self) -> Result<IpAddr> {
        self.adapter.network.map(|network| network.0).ok_or(Errno(libc::ENODEV))
    }

    /// As in Linux, the loopback address stands for the device's; but not on a fabric of such addresses.
    fn meaning(&self, ip: IpAddr) -> Result<IpAddr> {
        let own = self.own_ip()?;
        Ok(if ip.is_unspecified() || ip.is_loopback() && !own.is_loopback() { own } else { ip })
    }

    fn bind_within(&self, driver: &mut Driver, mut source: SocketAddr) -> Result<()> {
        driver.ids.at(self, &[Stage::Idle])?;
        ensure(source.ip().is_loopback() || self.meaning(source.ip())? == self.own_ip()?, NOT_OURS)?;
        source.set_port(driver.ids.claim_port(self, source.port())?);
        let record = driver.ids.of(self)?;
        (record.stage, record.source) = (Stage::Bound, Some(source));
        self.show_source(source);
        Ok(())
    }

    pub(super) fn bind(&self, source: SocketAddr) -> Result<()> {
        self.bind_within(&mut *self.adapter.driver()?, source)
    }

    fn listen(&self) -> Result<()> {
        let driver = &mut *self.adapter.driver()?;
        if driver.ids.of(self)?.stage == Stage::Idle {
            self.bind_within(driver, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let port = driver.ids.at(self, &[Stage::Bound])?.port().ok_or(INVALID)?;
        ensure(driver.ids.holders(port).count() == 1, Errno(libc::EADDRINUSE))?;
        manager(driver)?.listen_for(listener(port))?;
        driver.ids.listeners.insert(port, self.key());
        driver.ids.of(self).map(|record| record.stage = Stage::Listening)
    }

    pub(super) fn resolve_address(&self, source: Option<SocketAddr>, destination: SocketAddr) -> Result<()> {
        let (own, mut driver) = (self.own_ip()?, self.adapter.driver()?);
        if driver.ids.of(self)?.stage == Stage::Idle {
            self.bind_within(&mut driver, source.unwrap_or((own, 0).into()))?;
        }
        manager(&mut driver)?;
        let (record, ip) = (driver.ids.at(self, &[Stage::Bound])?, self.meaning(destination.ip())?);
        record.source.iter_mut().for_each(|source| source.set_ip(own));
        (record.stage, record.destination) = (Stage::Resolving, Some((ip, destination.port()).into()));
        driver.ids.resolving.insert(self.key());
        resolve(&mut driver, self.key());
        drop(driver);
        self.complete()
    }

    pub(super) fn resolve_route(&self) -> Result<()> {
        let mut driver = self.adapter.driver()?;
        let mtu = driver.addressed()?.1.mtu() as u16;
        let record = driver.ids.at(self, &[Stage::Resolved])?;
        let route = record.route.as_mut().ok_or(INVALID)?;
        (route.mtu, route.traffic_class, record.stage) = (mtu, record.traffic_class, Stage::Routed);
        self.show_route(route);
        Event::new(record.id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0).post();
        drop(driver);
        self.complete()
    }
}

/// Tells the program of an id's neighbour, if the search for that has ended.
pub(super) fn resolve(driver: &mut Driver, key: Key) -> Option<()> {
    let record = driver.ids.records.get(&key)?;
    let (source, destination) = (record.source?, record.destination?);
    let found = match destination.ip() {
        ip if ip.is_ipv4() != source.is_ipv4() => Err(Errno(libc::ENETUNREACH)),
        ip if ip.is_multicast() => Ok(Route::to_ip(ip)),
        ip => {
            let Poll::Ready(found) = driver.neighbour(ip) else { return None };
            found.map(|mac| Route::roce(ip, mac))
        }
    };
    driver.ids.resolving.remove(&key);
    let record = driver.ids.records.get_mut(&key)?;
    match found {
        Ok(route) => {
            (record.stage, record.route) = (Stage::Resolved, Some(route));
            record.id.show_source(source);
            record.id.show_destination(destination);
            Event::new(record.id, RDMA_CM_EVENT_ADDR_RESOLVED, 0).post();
        }
        Err(error) => {
            record.stage = Stage::Bound;
            Event::new(record.id, RDMA_CM_EVENT_ADDR_ERROR, -error.0).post();
        }
    }
    Some(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: &Id, source: *const sockaddr) -> c_int {
    // SAFETY: it is the program's address.
    status(|| id.bind(unsafe { socket_address::read(source) }?))
}

/// The driver holds as many requests as it has room for connections.
#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: &Id, _backlog: c_int) -> c_int {
    status(|| id.listen())
}

/// The search takes up to three seconds, whatever the program's timeout.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_resolve_addr(
    id: &Id,
    source: *const sockaddr,
    destination: *const sockaddr,
    _timeout: c_int,
) -> c_int {
    // SAFETY: they are the program's addresses.
    status(|| unsafe { id.resolve_address(optional(source)?, socket_address::read(destination)?) })
}

/// An address that may be null, or have no family.
///
/// # Safety
///
/// As for [`socket_address::read`].
pub(super) unsafe fn optional(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    // SAFETY: the caller's promise.
    match unsafe { socket_address::read(address) } {
        Err(INVALID) => Ok(None),
        other => other.map(Some),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: &Id, _timeout: c_int) -> c_int {
    status(|| id.resolve_route())
}

fn port_of(address: libc::sockaddr_storage) -> u16 {
    // SAFETY: the storage holds any family.
    unsafe { socket_address::read((&raw const address).cast()) }.map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: &Id) -> u16 {
    port_of(id.c.route.src.get())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: &Id) -> u16 {
    port_of(id.c.route.dst.get())
}
