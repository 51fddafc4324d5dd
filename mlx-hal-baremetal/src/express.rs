//! What PCI Express needs agreed between the two ends of a link.

use crate::config::{Header, register::*};
use crate::{ConfigSpace, Error};

/// A function's PCI Express capability.
pub(crate) struct Express<'a, S> {
    header: &'a Header<S>,
    start: u16,
}

impl<'a, S: ConfigSpace> Express<'a, S> {
    const ROOT_PORT: u32 = 4;
    const DOWNSTREAM_PORT: u32 = 6;

    pub(crate) fn of(header: &'a Header<S>) -> Option<Self> {
        Some(Self { header, start: header.capability(EXPRESS)? })
    }

    fn read(&self, offset: u16) -> u32 {
        self.header.read(self.start + offset)
    }

    fn kind(&self) -> u32 {
        self.read(0) >> 20 & 0xf
    }

    /// Whether the bus behind this bridge is a link, which has one device.
    pub(crate) fn leads_to_a_link(&self) -> bool {
        matches!(self.kind(), Self::ROOT_PORT | Self::DOWNSTREAM_PORT)
    }

    /// Has a root port tell of a function that is still starting, rather than stall the CPU until it gives up.
    pub(crate) fn show_retries(&self) {
        if self.kind() == Self::ROOT_PORT && self.read(ROOT_CONTROL) & CAN_SHOW_RETRIES != 0 {
            self.header
                .write_control(self.start + ROOT_CONTROL, self.read(ROOT_CONTROL) as u16 | SHOW_RETRIES);
        }
    }

    /// Has this bridge pass all 256 function numbers to the device behind it (ARI), if it can and is ours to change.
    /// Returns whether it does.
    pub(crate) fn forward_all_functions(&self, owns_bridge: bool) -> bool {
        if !self.leads_to_a_link() || self.read(DEVICE_CAPABILITIES_2) & ARI_FORWARDING == 0 {
            return false;
        }
        if owns_bridge {
            let control = self.read(DEVICE_CONTROL_2) | ARI_FORWARDING;
            self.header.write_control(self.start + DEVICE_CONTROL_2, control as u16);
        }
        self.read(DEVICE_CONTROL_2) & ARI_FORWARDING != 0
    }

    /// The Max Payload Size, as a power of two times 128 bytes.
    fn payload(&self) -> u32 {
        self.read(DEVICE_CONTROL) >> PAYLOAD_SHIFT & 7
    }

    fn set_payload(&self, payload: u32) {
        let control = self.read(DEVICE_CONTROL) & !(7 << PAYLOAD_SHIFT) | payload << PAYLOAD_SHIFT;
        // In an endpoint, a one there would start a reset.
        self.header.write_control(self.start + DEVICE_CONTROL, control as u16 & !START_RESET);
    }

    /// Takes the Max Payload Size of the bridge above, since either end refuses a packet above its own. As in
    /// Linux, a root port that is ours to change gives way to a function that cannot.
    pub(crate) fn match_payload(&self, bridge: &Self, owns_bridge: bool) -> Result<(), Error> {
        let largest = self.read(DEVICE_CAPABILITIES) & 7;
        if largest < bridge.payload() {
            if !owns_bridge || bridge.kind() != Self::ROOT_PORT {
                let lacks = "the Max Payload Size that its bridge is set to";
                return Err(Error::Unsupported { function: self.header.address, lacks });
            }
            bridge.set_payload(largest);
        }
        self.set_payload(bridge.payload());
        Ok(())
    }
}
