//! The RoCE address among the host's interfaces, where libfabric looks for the addresses that it can use.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr;
use std::sync::{LazyLock, Mutex};

use libc::{ifaddrs, sockaddr_storage};

use crate::adapter::Adapter;
use crate::boundary::{LACKING, Result, guarded, status_of};
use crate::cm::socket_address;
use crate::lock::lock;
use crate::verbs::DEVICE_NAME;

type List = unsafe extern "C" fn(*mut *mut ifaddrs) -> c_int;

/// It changes nothing in a process that has not opened the device, or whose host has the address too.
#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut ifaddrs) -> c_int {
    // SAFETY: the next definition is the C library's, which has this type.
    static STOCK: LazyLock<Option<List>> = LazyLock::new(|| unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"getifaddrs".as_ptr()))
    });
    let Some(stock) = *STOCK else { return status_of(Err(LACKING)) };
    // SAFETY: the caller's pointer is passed on, and then points to a list.
    unsafe {
        let status = stock(list);
        if status == 0 && !(*list).is_null() {
            let _ = guarded(|| append(*list));
        }
        status
    }
}

/// # Safety
///
/// `entry` starts a list of the C library's. That frees the list as one block, and so leaves our entry alone.
unsafe fn append(mut entry: *mut ifaddrs) -> Result<()> {
    /// Each with its address. A child of `fork` may have another.
    static ENTRIES: Mutex<Vec<(IpAddr, usize)>> = Mutex::new(Vec::new());
    let Some((ip, prefix)) = Adapter::opened().and_then(|adapter| adapter.network) else { return Ok(()) };
    // SAFETY: the caller's promise.
    unsafe {
        loop {
            let is_loopback = (*entry).ifa_flags & libc::IFF_LOOPBACK as u32 != 0;
            if !is_loopback && socket_address::read((*entry).ifa_addr).is_ok_and(|it| it.ip() == ip) {
                return Ok(());
            } else if (*entry).ifa_next.is_null() {
                break;
            }
            entry = (*entry).ifa_next;
        }
        let mut entries = lock(&ENTRIES);
        let known = entries.iter().find(|it| it.0 == ip).map(|it| ptr::with_exposed_provenance_mut(it.1));
        (*entry).ifa_next = known.unwrap_or_else(|| {
            let new = leak_entry(ip, prefix);
            entries.push((ip, new.expose_provenance()));
            new
        });
    }
    Ok(())
}

fn leak_entry(ip: IpAddr, prefix: u8) -> *mut ifaddrs {
    let leak = |ip: IpAddr| {
        Box::into_raw(Box::<sockaddr_storage>::new(socket_address::write((ip, 0).into()))).cast()
    };
    let mask = !u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    Box::into_raw(Box::new(ifaddrs {
        ifa_next: ptr::null_mut(),
        ifa_name: DEVICE_NAME.as_ptr().cast_mut(),
        ifa_flags: (libc::IFF_UP | libc::IFF_RUNNING) as u32,
        ifa_addr: leak(ip),
        ifa_netmask: leak(match ip {
            IpAddr::V4(_) => Ipv4Addr::from_bits((mask >> 96) as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(mask).into(),
        }),
        ifa_ifu: ptr::null_mut(),
        ifa_data: ptr::null_mut(),
    }))
}
