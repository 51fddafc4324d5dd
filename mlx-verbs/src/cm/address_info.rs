//! `rdma_getaddrinfo`. The stock one would ask the kernel for its devices, and `ibacm` for routes.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::ptr;

use libc::{addrinfo, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use super::address::optional;
use super::socket_address;
use crate::abi::*;
use crate::boundary::{INVALID, Result, ensure, guarded};

/// As the stock library allocates them, since programs put addresses of their own in.
fn allocate(address: Option<SocketAddr>) -> (*mut sockaddr, u32) {
    let Some(address) = address else { return (ptr::null_mut(), 0) };
    // SAFETY: the allocation, if there is one, holds the storage.
    let place = unsafe { libc::calloc(1, size_of::<sockaddr_storage>()).cast::<sockaddr_storage>().as_mut() };
    let Some(place) = place else {
        std::alloc::handle_alloc_error(std::alloc::Layout::new::<sockaddr_storage>())
    };
    *place = socket_address::write(address);
    (
        ptr::from_mut(place).cast(),
        if address.is_ipv4() { size_of::<sockaddr_in>() } else { size_of::<sockaddr_in6>() } as u32,
    )
}

/// The inner error is `getaddrinfo`'s.
///
/// # Safety
///
/// The pointers are null, or valid.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<Result<rdma_addrinfo, c_int>> {
    let is_passive = hints.ai_flags & RAI_PASSIVE != 0;
    let is_datagram =
        hints.ai_qp_type == IBV_QPT_UD || hints.ai_qp_type == 0 && hints.ai_port_space == RDMA_PS_UDP;
    // SAFETY: the caller's promise; zeros are an `addrinfo`; and a successful look-up gives a list.
    let (named, source, destination) = unsafe {
        let (mut wanted, mut list, mut named): (addrinfo, _, _) = (std::mem::zeroed(), ptr::null_mut(), None);
        wanted.ai_flags = if is_passive { libc::AI_PASSIVE } else { 0 }
            | if hints.ai_flags & RAI_NUMERICHOST != 0 { libc::AI_NUMERICHOST } else { 0 };
        wanted.ai_family = hints.ai_family;
        wanted.ai_socktype = if is_datagram { libc::SOCK_DGRAM } else { libc::SOCK_STREAM };
        if !node.is_null() || !service.is_null() {
            match libc::getaddrinfo(node, service, &raw const wanted, &raw mut list) {
                0 => named = socket_address::read((*list).ai_addr).ok(),
                failure => return Ok(Err(failure)),
            }
            libc::freeaddrinfo(list);
        }
        let given = |address, length| if length == 0 { Ok(None) } else { optional(address) };
        (named, given(hints.ai_src_addr, hints.ai_src_len)?, given(hints.ai_dst_addr, hints.ai_dst_len)?)
    };
    let (source, destination) =
        if is_passive { (named.or(source), destination) } else { (source, named.or(destination)) };
    let ((ai_src_addr, ai_src_len), (ai_dst_addr, ai_dst_len)) = (allocate(source), allocate(destination));
    let (qp_type, space) = if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    let or = |given: u32, usual: u32| if given == 0 { usual } else { given };
    Ok(Ok(rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: named
            .map_or(hints.ai_family, |named| if named.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }),
        ai_qp_type: or(hints.ai_qp_type, qp_type),
        ai_port_space: or(hints.ai_port_space, space),
        ai_src_len,
        ai_dst_len,
        ai_src_addr,
        ai_dst_addr,
        ..Default::default()
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    to: &mut *mut rdma_addrinfo,
) -> c_int {
    let outcome = guarded(|| {
        ensure(!node.is_null() || !service.is_null() || hints.is_some(), INVALID)?;
        // SAFETY: they are the program's.
        let found = unsafe { look_up(node, service, hints.unwrap_or(&rdma_addrinfo::default())) }?;
        Ok(found.map(|found| *to = Box::into_raw(Box::new(found))).err().unwrap_or(0))
    });
    outcome.map_err(|error| error.raise()).unwrap_or(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    while !list.is_null() {
        // SAFETY: it is from `rdma_getaddrinfo`, and each address in it from `malloc`.
        unsafe {
            let info = Box::from_raw(list);
            [info.ai_src_addr, info.ai_dst_addr].into_iter().for_each(|address| libc::free(address.cast()));
            list = info.ai_next;
        }
    }
}
