//! The list of devices, and their contexts.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::ptr::{self, NonNull};

use super::events::AsyncEvent;
use super::object::{Alive, Objects, thread_safe};
use super::{completion, poll, post, query, queue_pair, shared_receive};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::boundary::{INVALID, Result, ensure, guarded, pointer, status};
use crate::channel::Channel;

/// That of Linux's first such card, which programs' own configurations name.
pub(crate) const DEVICE_NAME: &CStr = c"mlx5_0";

/// The vendors' libraries look behind a device for their own table of functions, and refuse one that has none.
#[repr(C)]
struct Listed(ibv_device, [usize; 8]);
thread_safe!(Listed, Context);

static DEVICE: Listed = {
    const fn text<const LEN: usize>(text: &CStr) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        bytes.split_at_mut(text.count_bytes()).0.copy_from_slice(text.to_bytes());
        bytes
    }
    // It has no place in sysfs, where that name may be another card's.
    let (nowhere, name) = (text(c"/nonexistent"), text(DEVICE_NAME));
    let device = ibv_device {
        _ops: [ptr::null(); 2],
        node_type: IBV_NODE_CA,
        transport_type: 0,
        name,
        dev_name: name,
        dev_path: nowhere,
        ibdev_path: nowhere,
    };
    Listed(device, [0; 8])
};

/// An `ibv_context`.
#[repr(C)]
pub struct Context {
    c: ibv_context,
    pub(crate) adapter: &'static Adapter,
    pub(crate) objects: Objects,
    pub(super) events: Channel<AsyncEvent>,
}

/// The headers find the extended functions just before a context.
#[repr(C)]
struct Extended(verbs_context, Context);

impl Context {
    pub(crate) fn open() -> Result<NonNull<Self>> {
        let (adapter, events) = (Adapter::get()?, Channel::new()?);
        let ops = ibv_context_ops {
            query_device: query::ibv_query_device as Function,
            query_port: query::ibv_query_port as Function,
            poll_cq: poll::poll_cq as Function,
            req_notify_cq: completion::req_notify_cq as Function,
            post_srq_recv: post::post_srq_recv as Function,
            post_send: post::post_send as Function,
            post_recv: post::post_recv as Function,
            ..Default::default()
        };
        let extended = verbs_context {
            query_port: query::query_port as Function,
            modify_cq: completion::modify_cq as Function,
            create_cq_ex: completion::create_cq_ex as Function,
            query_device_ex: query::query_device_ex as Function,
            create_qp_ex: queue_pair::create_qp_ex as Function,
            get_srq_num: shared_receive::get_srq_num as Function,
            create_srq_ex: shared_receive::create_srq_ex as Function,
            open_xrcd: shared_receive::open_xrcd as Function,
            close_xrcd: shared_receive::close_xrcd as Function,
            sz: size_of::<verbs_context>() + size_of::<ibv_context>(),
            ..Default::default()
        };
        let c = ibv_context {
            device: &DEVICE.0,
            ops,
            // Programs may duplicate it. It takes no commands.
            cmd_fd: events.descriptor(),
            async_fd: events.descriptor(),
            num_comp_vectors: 1,
            abi_compat: usize::MAX,
            ..Default::default()
        };
        let mut driver = adapter.driver()?;
        let whole =
            Box::leak(Box::new(Extended(extended, Self { c, adapter, objects: Objects::default(), events })));
        const { assert!(offset_of!(Extended, 1) == size_of::<verbs_context>()) };
        // SAFETY: the context lies within the allocation, and `ibv_close_device` removes it from the list.
        unsafe {
            let context = NonNull::from(whole).byte_add(offset_of!(Extended, 1)).cast();
            driver.registry.contexts.push(Alive::new(context));
            Ok(context)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut [*const ibv_device; 2] {
    count.into_iter().for_each(|count| *count = 1);
    Box::into_raw(Box::new([&raw const DEVICE.0, ptr::null()]))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: Option<Box<[*const ibv_device; 2]>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *const ibv_device) -> *const c_char {
    DEVICE_NAME.as_ptr()
}

/// The kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *const ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *const ibv_device) -> u64 {
    guarded(Adapter::get).map_or(0, |adapter| adapter.guid.to_be())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *const ibv_device) -> *mut Context {
    pointer(|| ensure(ptr::eq(device, &DEVICE.0), INVALID).and_then(|()| Context::open()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    status(|| {
        // SAFETY: it is the program's context.
        let open = unsafe { context.as_ref() }.ok_or(INVALID)?;
        let mut driver = open.adapter.driver()?;
        driver.registry.contexts.retain(|other| other.pointer() != context);
        let had_objects = !open.objects.is_empty();
        open.objects.clear(&mut driver);
        // SAFETY: it is from `Context::open`. Only the handles that were left point to it, and `destroy` finds none of
        // them among its objects, so nothing reaches its events.
        unsafe {
            match had_objects {
                true => ptr::drop_in_place(&raw mut (*context).events),
                false => drop(Box::from_raw(context.byte_sub(offset_of!(Extended, 1)).cast::<Extended>())),
            }
        }
        Ok(())
    })
}

/// Linux copies pinned pages for a child at once, since 5.12, and the model pins none.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}
