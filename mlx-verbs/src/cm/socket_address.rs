//! Between C's socket addresses and Rust's.

use std::net::{Ipv6Addr, SocketAddr};

use libc::{AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::boundary::{Errno, INVALID, Result};

/// # Safety
///
/// `address` is null, or as long as its family says.
pub(crate) unsafe fn read(address: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref().map_or(libc::AF_UNSPEC, |address| address.sa_family.into()) {
            AF_INET => {
                let sockaddr_in { sin_addr, sin_port, .. } = address.cast::<sockaddr_in>().read_unaligned();
                Ok((sin_addr.s_addr.to_ne_bytes(), u16::from_be(sin_port)).into())
            }
            AF_INET6 => {
                let sockaddr_in6 { sin6_addr, sin6_port, .. } =
                    address.cast::<sockaddr_in6>().read_unaligned();
                Ok((Ipv6Addr::from(sin6_addr.s6_addr).to_canonical(), u16::from_be(sin6_port)).into())
            }
            libc::AF_UNSPEC => Err(INVALID),
            _ => Err(Errno(libc::EAFNOSUPPORT)),
        }
    }
}

pub(crate) fn write(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: zeros are a value of it.
    let mut storage: sockaddr_storage = unsafe { std::mem::zeroed() };
    let (place, port) = (&raw mut storage, address.port().to_be());
    match address {
        SocketAddr::V4(address) => {
            // SAFETY: the storage is large and aligned enough for every family.
            let c = unsafe { &mut *place.cast::<sockaddr_in>() };
            (c.sin_family, c.sin_port, c.sin_addr.s_addr) =
                (AF_INET as u16, port, address.ip().to_bits().to_be());
        }
        SocketAddr::V6(address) => {
            // SAFETY: as above.
            let c = unsafe { &mut *place.cast::<sockaddr_in6>() };
            (c.sin6_family, c.sin6_port, c.sin6_addr.s6_addr) =
                (AF_INET6 as u16, port, address.ip().octets());
        }
    }
    storage
}
