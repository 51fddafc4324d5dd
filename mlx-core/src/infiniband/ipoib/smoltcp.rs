//! An IPoIB interface as a network device of the smoltcp stack.

use core::fmt;

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::Ipoib;
use super::link::Link;
use super::wire::HEADER;
use crate::hal::Hal;

/// The stack reads the MTU once, so make its interface when [`Ipoib::mtu`] is known. Before that it is told the
/// usual 2044, or that of connected mode. Give the stack and the interface the same addresses.
impl<H: Hal> phy::Device for Ipoib<H> {
    type RxToken<'a> = IpoibReceiveToken<'a>;
    type TxToken<'a> = IpoibSendToken<'a, H>;

    fn receive(&mut self, _now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        self.fetch();
        Some((IpoibReceiveToken(self.lent.as_deref()?.get(HEADER..)?), IpoibSendToken(&mut self.link)))
    }

    fn transmit(&mut self, _now: Instant) -> Option<Self::TxToken<'_>> {
        self.link.has_room().then_some(IpoibSendToken(&mut self.link))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit =
            self.mtu().or(self.link.connected.as_ref().map(|it| it.mtu)).unwrap_or(2048 - HEADER);
        capabilities
    }
}

/// A received packet, lent to smoltcp.
#[derive(Debug)]
pub struct IpoibReceiveToken<'a>(&'a [u8]);

impl phy::RxToken for IpoibReceiveToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

/// smoltcp's leave to send one packet.
pub struct IpoibSendToken<'a, H: Hal>(&'a mut Link<H>);

impl<H: Hal> phy::TxToken for IpoibSendToken<'_, H> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        self.0.send(length, write)
    }
}

impl<H: Hal> fmt::Debug for IpoibSendToken<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IpoibSendToken").field(&self.0.own).finish()
    }
}
