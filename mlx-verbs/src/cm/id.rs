//! Making, moving and ending ids.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, NonNull};

use mlx_core::infiniband::Route;
use mlx_core::rdma::Gid;

use super::event::{Event, acknowledge};
use super::record::{Key, Record, Stage};
use super::{EventChannel, address, socket_address};
use crate::abi::*;
use crate::adapter::{Adapter, Driver};
use crate::boundary::{Errno, INVALID, LACKING, Result, ensure, pointer, status};
use crate::channel::Unacknowledged;
use crate::lock::lock;
use crate::verbs::object::{Alive, thread_safe};
use crate::verbs::query::mtu_code;
use crate::verbs::{Context, Pd, Qp};

/// The context and the PD that every id has, for as long as the process lasts.
#[derive(Clone, Copy)]
pub(crate) struct Defaults {
    context: Alive<Context>,
    pd: Alive<Pd>,
}

/// An `rdma_cm_id`.
#[repr(C)]
pub struct Id {
    pub(super) c: rdma_cm_id,
    pub(super) adapter: &'static Adapter,
    pub(super) defaults: Defaults,
    /// Whether it has a channel of its own, on which each call waits for its event.
    pub(super) is_synchronous: Cell<bool>,
    /// For the queue pairs of a listening endpoint's connections.
    pub(super) for_requests: Cell<Option<ibv_qp_init_attr>>,
    path: Cell<ibv_sa_path_rec>,
    pub(super) unacknowledged: Unacknowledged,
}

thread_safe!(Id);

impl Defaults {
    fn of(adapter: &Adapter) -> Result<Self> {
        let mut known = lock(&adapter.cm_defaults);
        if let Some(defaults) = *known {
            return Ok(defaults);
        }
        // SAFETY: they are never destroyed.
        unsafe {
            let context = Alive::new(Context::open()?);
            Ok(*known.insert(Self { context, pd: Alive::new(Pd::create(&context)?) }))
        }
    }
}

impl Id {
    /// Without a `channel` it is synchronous.
    pub(super) fn create(
        channel: *const EventChannel,
        context: *mut c_void,
        space: u32,
    ) -> Result<Alive<Self>> {
        ensure(matches!(space, RDMA_PS_TCP | RDMA_PS_UDP), LACKING)?;
        let adapter = Adapter::get()?;
        // On InfiniBand an IP address is IPoIB's, which the process does not run.
        ensure(adapter.network.is_some(), LACKING)?;
        let (defaults, mut driver) = (Defaults::of(adapter)?, adapter.driver()?);
        let own = if channel.is_null() { EventChannel::create()?.as_ptr() } else { channel };
        let id = Self::enter(adapter, defaults, &mut driver, own, space);
        id.c.context.set(context);
        id.is_synchronous.set(channel.is_null());
        Ok(id)
    }

    pub(super) fn enter(
        adapter: &'static Adapter,
        defaults: Defaults,
        driver: &mut Driver,
        channel: *const EventChannel,
        ps: u32,
    ) -> Alive<Self> {
        let qp_type = if ps == RDMA_PS_TCP { IBV_QPT_RC } else { IBV_QPT_UD };
        let c = rdma_cm_id { channel: channel.into(), ps, qp_type, ..Default::default() };
        let (is_synchronous, for_requests, path, unacknowledged) = Default::default();
        let id = Box::leak(Box::new(Self {
            c,
            adapter,
            defaults,
            is_synchronous,
            for_requests,
            path,
            unacknowledged,
        }));
        // SAFETY: `destroy` removes its record and its events, and waits for those that the program has.
        let id = unsafe { Alive::new(id.into()) };
        driver.ids.records.insert(id.key(), Record::new(id));
        id
    }

    pub(super) fn key(&self) -> Key {
        ptr::from_ref(self).addr()
    }

    pub(super) fn channel(&self) -> &EventChannel {
        // SAFETY: an id always has a channel, and only its own is ever freed, once it has left that.
        unsafe { &*self.c.channel.get() }
    }

    pub(super) fn queue_pair(&self) -> Option<&Qp> {
        // SAFETY: it is null, or the program's handle.
        unsafe { self.c.qp.get().as_ref() }
    }

    pub(super) fn context(&self) -> Result<&Context> {
        // SAFETY: it is null, or the one that is never closed.
        unsafe { self.c.verbs.get().as_ref() }.ok_or(INVALID)
    }

    pub(super) fn is_connected_kind(&self) -> bool {
        self.c.ps == RDMA_PS_TCP
    }

    /// Shows the program its own address, and the device if that is the device's.
    pub(super) fn show_source(&self, source: SocketAddr) {
        self.c.route.src.set(socket_address::write(source));
        if Some(source.ip()) == self.adapter.network.map(|network| network.0) {
            self.c.verbs.set(self.defaults.context.pointer());
            self.c.port_num.set(1);
            self.c
                .pd
                .set(Some(self.c.pd.get()).filter(|pd| !pd.is_null()).unwrap_or(self.defaults.pd.pointer()));
            self.c.route.sgid.set(gid_of(source.ip()));
            self.c.route.pkey.set(u16::MAX);
        }
    }

    pub(super) fn show_destination(&self, destination: SocketAddr) {
        self.c.route.dst.set(socket_address::write(destination));
        self.c.route.dgid.set(gid_of(destination.ip()));
    }

    pub(super) fn show_route(&self, route: &Route) {
        const EXACTLY: u8 = 2;
        self.path.set(ibv_sa_path_rec {
            dgid: self.c.route.dgid.get(),
            sgid: self.c.route.sgid.get(),
            flow_label: route.flow_label.to_be(),
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: u16::MAX,
            sl: route.service_level,
            mtu_selector: EXACTLY,
            mtu: mtu_code(route.mtu.into()) as u8,
            ..Default::default()
        });
        self.c.route.path_rec.set(self.path.as_ptr());
        self.c.route.num_paths.set(1);
    }

    /// For the id of a request, as the program gets it.
    pub(super) fn inherit(&self, listener: &Self) -> Result<()> {
        self.c.context.set(listener.c.context.get());
        if listener.is_synchronous.get() { self.migrate(ptr::null()) } else { Ok(()) }
    }

    pub(super) fn release_event(&self) {
        // SAFETY: it is null, or an event that the program leaves to the id.
        let _none = unsafe { acknowledge(self.c.event.replace(ptr::null_mut())) };
    }

    /// If it is synchronous, waits for the event that ends the call. Outside a guard, the thread may be cancelled.
    pub(super) fn complete(&self) -> Result<()> {
        if !self.is_synchronous.get() {
            return Ok(());
        }
        self.release_event();
        self.c.event.set(self.channel().next()?);
        // SAFETY: it has just been taken.
        match unsafe { &*self.c.event.get() } {
            rdma_cm_event { status: 0, .. } => Ok(()),
            rdma_cm_event { event: RDMA_CM_EVENT_REJECTED, .. } => Err(Errno(libc::ECONNREFUSED)),
            rdma_cm_event { status, .. } => Err(Errno(status.abs())),
        }
    }

    fn take_events(&self) -> impl Iterator<Item = Box<Event>> + use<> {
        self.channel().events.extract(|event| ptr::eq(event.owner.pointer(), self)).into_iter()
    }

    fn migrate(&self, channel: *const EventChannel) -> Result<()> {
        let was_synchronous = self.is_synchronous.get();
        ensure(!was_synchronous || !channel.is_null(), INVALID)?;
        let driver = self.adapter.driver()?;
        let (new, events) =
            (if channel.is_null() { EventChannel::create()?.as_ptr() } else { channel }, self.take_events());
        let old = self.c.channel.replace(new);
        for event in events {
            // The id of a request that the program is yet to hear of goes along, with its own events.
            let (id, is_request) = (event.id, !ptr::eq(event.id.pointer(), self));
            let later = is_request.then(|| id.take_events());
            id.c.channel.set(new);
            event.post();
            later.into_iter().flatten().for_each(Event::post);
        }
        drop(driver);
        self.is_synchronous.set(channel.is_null());
        if was_synchronous {
            self.release_event();
            // SAFETY: it was this id's alone.
            drop(unsafe { Box::from_raw(old.cast_mut()) });
        }
        Ok(())
    }

    /// Takes it out of the driver's sight. Its peer is told.
    fn retire(&self, driver: &mut Driver) {
        let Some(record) = driver.ids.remove(self.key()) else { return };
        if let Some(management) = &mut driver.management {
            // If the device has failed, there is nobody to tell.
            let _ = record.connection.map(|connection| management.disconnect(connection));
            let port = record.port().filter(|_| record.stage == Stage::Listening);
            port.into_iter().for_each(|port| management.stop_listening_for(address::listener(port)));
        }
        for request in self.take_events().filter(|event| event.c.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            request.id.retire(driver);
            // SAFETY: the program has never seen that id.
            drop(unsafe { Box::from_raw(request.id.pointer().cast_mut()) });
        }
    }

    /// # Safety
    ///
    /// `id` is the program's, which does not use it again.
    pub(super) unsafe fn destroy(id: *const Self) -> Result<()> {
        // SAFETY: the caller's promise.
        let this = unsafe { id.as_ref() }.ok_or(INVALID)?;
        this.retire(&mut *this.adapter.driver()?);
        this.release_event();
        this.unacknowledged.wait();
        // SAFETY: nothing points to either any more.
        unsafe {
            if this.is_synchronous.get() {
                drop(Box::from_raw(this.c.channel.get().cast_mut()));
            }
            drop(Box::from_raw(id.cast_mut()));
        }
        Ok(())
    }
}

pub(super) fn gid_of(ip: IpAddr) -> ibv_gid {
    ibv_gid { raw: Gid::from(ip).0 }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: *const EventChannel,
    to: &mut *const Id,
    context: *mut c_void,
    space: u32,
) -> c_int {
    status(|| Id::create(channel, context, space).map(|id| *to = id.pointer()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *const Id) -> c_int {
    // SAFETY: it is the program's.
    status(|| unsafe { Id::destroy(id) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: &Id, channel: *const EventChannel) -> c_int {
    status(|| id.migrate(channel).map(|()| id.unacknowledged.wait()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(id: &Id, level: u32, name: u32, value: Option<&u8>, length: usize) -> c_int {
    status(|| {
        let mut driver = id.adapter.driver()?;
        let (record, first) = (driver.ids.of(id)?, value.ok_or(INVALID)?);
        // SAFETY: the program's value has that length.
        let value = unsafe { std::slice::from_raw_parts(first, length) };
        match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class]) => record.traffic_class = class,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[timeout @ ..32]) => record.timeout = Some(timeout),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => record.shares_port = value != [0; 4],
            // The device has one address, and so one family.
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => {}
            (RDMA_OPTION_ID, ..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => return Err(INVALID),
            _ => return Err(LACKING),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(mut count: Option<&mut c_int>) -> *mut [*const Context; 2] {
    count.iter_mut().for_each(|count| **count = 0);
    pointer(|| {
        let context = Defaults::of(Adapter::get()?)?.context.pointer();
        count.into_iter().for_each(|count| *count = 1);
        Ok(NonNull::from(Box::leak(Box::new([context, ptr::null()]))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_list: Option<Box<[*const Context; 2]>>) {}
