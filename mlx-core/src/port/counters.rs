//! The counters of the port, of the function's virtual port, and of its receive queues.

use mlx_regs::counter::{self, EthernetCounters, QueryQueueCounters, QueryVportCounters, TrafficCounter};
use mlx_regs::physical::{BitErrorCounters, CounterGroup, InterfaceCounters, PhysicalCounters};
use zerocopy::transmute;

use super::LOCAL_PORT;
use crate::device::Control;
use crate::hal::Hal;
use crate::{Device, Error};

/// What has crossed the physical port in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct PortTraffic {
    /// The good frames.
    pub frames: u64,
    /// Their bytes, with their frame check sequences.
    pub bytes: u64,
    /// Those of them that were multicast.
    pub multicast: u64,
    /// Those of them that were broadcast.
    pub broadcast: u64,
    /// The pause frames.
    pub pause: u64,
    /// The good frames that the port dropped.
    pub discarded: u64,
}

/// The counters of the physical port, for all functions on it. The driver never clears them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct PortCounters {
    /// From the wire.
    pub received: PortTraffic,
    /// To the wire.
    pub sent: PortTraffic,
    /// The frames that arrived with a wrong frame check sequence.
    pub checksum_errors: u64,
    /// The frames that arrived longer than the MTU allows.
    pub too_long: u64,
    /// The frames that arrived with an invalid symbol.
    pub symbol_errors: u64,
    /// How often the link has gone down.
    pub link_losses: u32,
    /// The bits that FEC has mended, if the card counts them.
    pub corrected_bits: Option<u64>,
}

/// A number of frames, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Count {
    /// The frames.
    pub frames: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// What has crossed a virtual port in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct VportTraffic {
    /// To one station.
    pub unicast: Count,
    /// To a group.
    pub multicast: Count,
    /// To every station.
    pub broadcast: Count,
    /// What the virtual port dropped as faulty.
    pub errors: Count,
}

/// The counters of this function alone. They include frames that steering or a full queue then dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct VportCounters {
    /// To the function.
    pub received: VportTraffic,
    /// From the function.
    pub sent: VportTraffic,
}

impl<H: Hal> Device<H> {
    /// Reads the counters of the physical port.
    pub async fn port_counters(&mut self) -> Result<PortCounters, Error> {
        let control = self.ethernet().await?;
        let capabilities = super::capabilities(control).await?;
        // Firmware that is too old to say has them.
        let present = capabilities.registers().ppcnt() || !control.info.general.pcam_reg();
        Error::require(present, "the counters of the physical port (ppcnt of PCAM)")?;

        let mut counters =
            ethernet_counters(&transmute!(counter_group(control, CounterGroup::ETHERNET).await?));
        let group: InterfaceCounters = transmute!(counter_group(control, CounterGroup::INTERFACE).await?);
        counters.received.discarded = wide(group.if_in_discards_high(), group.if_in_discards_low());
        counters.sent.discarded = wide(group.if_out_discards_high(), group.if_out_discards_low());
        let group: PhysicalCounters = transmute!(counter_group(control, CounterGroup::PHYSICAL).await?);
        counters.link_losses = group.link_down_events();
        if capabilities.features().ppcnt_statistical_group() {
            let group: BitErrorCounters = transmute!(counter_group(control, CounterGroup::BIT_ERRORS).await?);
            counters.corrected_bits =
                Some(wide(group.phy_corrected_bits_high(), group.phy_corrected_bits_low()));
        }
        Ok(counters)
    }

    /// Reads the counters of the function's virtual port.
    pub async fn vport_counters(&mut self) -> Result<VportCounters, Error> {
        of_vport(self.ethernet().await?, &QueryVportCounters::default()).await
    }

    /// Reads how many frames the card has dropped since bring-up because a receive queue had no buffer.
    /// The count wraps around.
    pub async fn out_of_buffer(&mut self) -> Result<u32, Error> {
        let control = self.ethernet().await?;
        let set = control.common.queue_counters;
        Error::require(set != 0, "counting dropped frames, as firmware gave it no counter set (max_qp_cnt)")?;
        Ok(control.call(QueryQueueCounters::default().set_counter_set_id(set)).await?.out_of_buffer())
    }
}

pub(crate) async fn of_vport(
    control: &mut Control,
    query: &QueryVportCounters,
) -> Result<VportCounters, Error> {
    Error::require(control.info.general.vport_counters(), "counters of its own (vport_counters)")?;
    let reply = control.call(query).await?;
    let count = |counter: &TrafficCounter| Count { frames: counter.packets(), bytes: counter.octets() };
    Ok(VportCounters {
        received: VportTraffic {
            unicast: count(reply.received_eth_unicast()),
            multicast: count(reply.received_eth_multicast()),
            broadcast: count(reply.received_eth_broadcast()),
            errors: count(reply.received_errors()),
        },
        sent: VportTraffic {
            unicast: count(reply.transmitted_eth_unicast()),
            multicast: count(reply.transmitted_eth_multicast()),
            broadcast: count(reply.transmitted_eth_broadcast()),
            errors: count(reply.transmit_errors()),
        },
    })
}

pub(crate) async fn counter_group(
    control: &mut Control,
    group: CounterGroup,
) -> Result<[u8; EthernetCounters::SIZE], Error> {
    let mut selector = counter::PortCounters::ZERO;
    Ok(*control.read_register(selector.set_local_port(LOCAL_PORT).set_grp(group.0)).await?.counter_set())
}

pub(crate) fn wide(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn ethernet_counters(group: &EthernetCounters) -> PortCounters {
    PortCounters {
        received: PortTraffic {
            frames: wide(group.a_frames_received_ok_high(), group.a_frames_received_ok_low()),
            bytes: wide(group.a_octets_received_ok_high(), group.a_octets_received_ok_low()),
            multicast: wide(
                group.a_multicast_frames_received_ok_high(),
                group.a_multicast_frames_received_ok_low(),
            ),
            broadcast: wide(
                group.a_broadcast_frames_received_ok_high(),
                group.a_broadcast_frames_received_ok_low(),
            ),
            pause: wide(
                group.a_pause_mac_ctrl_frames_received_high(),
                group.a_pause_mac_ctrl_frames_received_low(),
            ),
            discarded: 0,
        },
        sent: PortTraffic {
            frames: wide(group.a_frames_transmitted_ok_high(), group.a_frames_transmitted_ok_low()),
            bytes: wide(group.a_octets_transmitted_ok_high(), group.a_octets_transmitted_ok_low()),
            multicast: wide(
                group.a_multicast_frames_xmitted_ok_high(),
                group.a_multicast_frames_xmitted_ok_low(),
            ),
            broadcast: wide(
                group.a_broadcast_frames_xmitted_ok_high(),
                group.a_broadcast_frames_xmitted_ok_low(),
            ),
            pause: wide(
                group.a_pause_mac_ctrl_frames_transmitted_high(),
                group.a_pause_mac_ctrl_frames_transmitted_low(),
            ),
            discarded: 0,
        },
        checksum_errors: wide(
            group.a_frame_check_sequence_errors_high(),
            group.a_frame_check_sequence_errors_low(),
        ),
        too_long: wide(group.a_frame_too_long_errors_high(), group.a_frame_too_long_errors_low()),
        symbol_errors: wide(
            group.a_symbol_error_during_carrier_high(),
            group.a_symbol_error_during_carrier_low(),
        ),
        ..PortCounters::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_counter_comes_from_its_own_place() {
        // Counter n of the group holds n in both halves.
        let bytes: [u8; EthernetCounters::SIZE] =
            core::array::from_fn(|at| if at % 4 == 3 { at as u8 / 8 } else { 0 });
        let PortCounters { received, sent, checksum_errors, too_long, symbol_errors, .. } =
            ethernet_counters(&transmute!(bytes));
        let flow = |flow: PortTraffic| [flow.frames, flow.bytes, flow.multicast, flow.broadcast, flow.pause];
        let both_halves = |place: u32| wide(place, place);
        assert_eq!(flow(received), [1, 5, 8, 9, 17].map(both_halves));
        assert_eq!(flow(sent), [0, 4, 6, 7, 18].map(both_halves));
        assert_eq!([checksum_errors, too_long, symbol_errors], [2, 12, 13].map(both_halves));
    }
}
