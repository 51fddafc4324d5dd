//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use mlx_core::hal::{DeviceAddress, Hal, HalError};
use mlx_core::rdma::{Access, Domain, Extent, MemoryRegion};
use mlx_core::{Error, Operation};
use mlx_hal_linux::Sleep;

use super::Context;
use super::object::{Object, destroy, share, thread_safe};
use crate::abi::*;
use crate::adapter::Driver;
use crate::boundary::{Errno, INVALID, LACKING, Result, ensure, number, pointer, say};
use crate::lock::lock;

/// An `ibv_pd`.
#[repr(C)]
pub struct Pd {
    c: ibv_pd,
    pub(super) domain: Domain,
}

/// A region's key, its pages, and where the card finds those.
type Registration = (MemoryRegion, NonNull<[u8]>, DeviceAddress);

#[repr(C)]
struct Mr {
    c: ibv_mr,
    /// Until it is revoked.
    open: Mutex<Option<Registration>>,
    _pd: Arc<Pd>,
}

thread_safe!(Pd, Mr);

impl Object for Pd {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.c.handle)
    }
}

impl Object for Mr {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.c.handle)
    }

    fn retire(&self, driver: &mut Driver) -> Result<()> {
        let Some((region, pages, address)) = lock(&self.open).take() else { return Ok(()) };
        driver.device.deregister(region).wait(&mut Sleep)?;
        // SAFETY: they were mapped for this key alone, which the card has let go of.
        unsafe { driver.device.hal().unmap(pages, address) };
        Ok(())
    }
}

impl Pd {
    pub(crate) fn create(context: &Context) -> Result<NonNull<Self>> {
        let domain = context.adapter.driver()?.device.create_domain().wait(&mut Sleep)?;
        Ok(context.objects.insert(Self { c: ibv_pd { context, handle: context.objects.new_key() }, domain }))
    }

    pub(crate) fn context(&self) -> &Context {
        // SAFETY: a context outlives its objects.
        unsafe { &*self.c.context }
    }
}

/// The rights among `flags`. Any other flag is ignored.
pub(super) fn rights(flags: u32) -> Access {
    let all = [
        (IBV_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
        (IBV_ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
        (IBV_ACCESS_REMOTE_READ, Access::REMOTE_READ),
        (IBV_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    ];
    all.into_iter().filter(|it| flags & it.0 != 0).fold(Access::LOCAL_READ, |rights, it| rights | it.1)
}

/// Fails where the kernel could not pin the pages. The model would crash on those.
fn check_pages(pages: NonNull<[u8]>, writable: bool) -> Result<()> {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: neither call changes what memory holds.
    let is_there = unsafe {
        // Linux before 5.14 lacks that advice, and can tell only whether the pages are mapped.
        match libc::madvise(pages.as_ptr().cast(), 0, advice) {
            0 => libc::madvise(pages.as_ptr().cast(), pages.len(), advice) == 0,
            _ => libc::msync(pages.as_ptr().cast(), pages.len(), libc::MS_ASYNC) == 0,
        }
    };
    ensure(is_there, Errno(libc::EFAULT))
}

fn register(pd: &Pd, start: *mut c_void, length: usize, mut name: u64, flags: u32) -> Result<NonNull<Mr>> {
    const KNOWN: u32 = 2 * IBV_ACCESS_HUGETLB - 1;
    let (context, flags, page) =
        (pd.context(), flags & !IBV_ACCESS_OPTIONAL_RANGE, rustix::param::page_size());
    let writable = flags & IBV_ACCESS_LOCAL_WRITE != 0;
    ensure(flags & !KNOWN == 0 && length != 0, INVALID)?;
    ensure(writable || flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) == 0, INVALID)?;
    ensure(flags & IBV_ACCESS_ON_DEMAND == 0, LACKING)?;
    if flags & IBV_ACCESS_ZERO_BASED != 0 {
        name = 0;
    }
    let offset = start.addr() % page;
    let end =
        start.addr().checked_add(length).and_then(|end| end.checked_next_multiple_of(page)).ok_or(INVALID)?;
    let first = NonNull::new(start.cast::<u8>().wrapping_sub(offset)).ok_or(Errno(libc::EFAULT))?;
    let pages = NonNull::slice_from_raw_parts(first, end - first.addr().get());
    if context.adapter.model.is_some() {
        check_pages(pages, writable)?;
    }
    // SAFETY: it is the program's handle.
    let shared = unsafe { share(pd, context) }?.ok_or(INVALID)?;

    let mut driver = context.adapter.driver()?;
    // SAFETY: they are whole pages, which the program keeps until it has deregistered them.
    let mapped = unsafe {
        // Pinned only for reading, a page that is yet to be written can be the zero page, which the program then leaves.
        driver.device.hal().map(pages).or_else(|error| match &context.adapter.vfio {
            Some(vfio) if !writable => vfio.map_for_reading(pages),
            _ => Err(error),
        })
    };
    let address = mapped.map_err(|error| match error {
        HalError::Other { code: libc::EFAULT, .. } => Errno(libc::EFAULT),
        _ => {
            say(format_args!("cannot register {length} bytes: {error}"));
            Errno(libc::ENOMEM)
        }
    })?;
    // SAFETY: the pages stay mapped until the key is gone.
    let extent = unsafe { Extent::foreign(DeviceAddress(address.0 + offset as u64), length as u64) };
    let region = driver.device.register_at(&pd.domain, &[extent], rights(flags), name).wait(&mut Sleep);
    let region = region.inspect_err(|error| {
        // A command that went unanswered may yet make the key.
        if !matches!(error, Error::Timeout { .. }) {
            // SAFETY: there is no key over them.
            unsafe { driver.device.hal().unmap(pages, address) };
        }
    })?;
    let (key, handle) = (region.remote().key, context.objects.new_key());
    let c = ibv_mr { context, pd, addr: start, length, handle, lkey: key, rkey: key };
    Ok(context.objects.insert(Mr { c, open: Mutex::new(Some((region, pages, address))), _pd: shared }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &Context) -> *mut Pd {
    pointer(|| Pd::create(context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *const Pd) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(pd) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(pd: &Pd, start: *mut c_void, length: usize, flags: u32) -> *mut Mr {
    pointer(|| register(pd, start, length, start.addr() as u64, flags))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova(pd: &Pd, start: *mut c_void, length: usize, name: u64, flags: u32) -> *mut Mr {
    pointer(|| register(pd, start, length, name, flags))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(pd: &Pd, start: *mut c_void, length: usize, name: u64, flags: u32) -> *mut Mr {
    pointer(|| register(pd, start, length, name, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *const Mr) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(mr) })
}
