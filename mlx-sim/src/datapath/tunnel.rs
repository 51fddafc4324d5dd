//! Finds the packet inside VXLAN or GRE.

use std::collections::BTreeSet;

use mlx_regs::capability::EthernetCapabilities;

use super::packet::{Headers, UDP, half_word};

const GRE: u8 = 47;
pub(crate) const VXLAN_BYTES: usize = 8;
/// GRE's checksum, key and sequence number, of four bytes each.
const GRE_OPTIONS: u16 = 0xb000;
const BRIDGED_ETHERNET: u16 = 0x6558;

/// The tunnels that a function sees through.
pub(crate) struct Tunnels<'a> {
    pub(crate) capabilities: &'a EthernetCapabilities,
    pub(crate) vxlan_ports: &'a BTreeSet<u16>,
}

impl Tunnels<'_> {
    /// Where the tunnel's payload starts, and its headers, whose offsets count from there.
    pub(crate) fn inner(&self, frame: &[u8], trust_length: bool) -> Option<(usize, Headers)> {
        let outer = Headers::parse(frame, trust_length);
        let ip = outer.ip.filter(|ip| !ip.fragment)?;
        let (start, kind) = match ip.protocol {
            UDP if self.vxlan_ports.contains(&half_word(frame, ip.payload + 2)) => {
                (outer.transport?.header_end + VXLAN_BYTES, BRIDGED_ETHERNET)
            }
            GRE if self.capabilities.tunnel_stateless_gre() => {
                let options = Some(half_word(frame, ip.payload)).filter(|bits| bits & !GRE_OPTIONS == 0)?;
                (ip.payload + 4 + 4 * options.count_ones() as usize, half_word(frame, ip.payload + 2))
            }
            _ => return None,
        };
        let payload = frame.get(start..ip.end)?;
        let headers = match kind {
            BRIDGED_ETHERNET => Headers::parse(payload, trust_length),
            ethertype => Headers::from_network(payload, ethertype, 0, trust_length),
        };
        Some((start, headers))
    }
}
