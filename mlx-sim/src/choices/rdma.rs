//! The choices of queue pairs, their transport, and an adapter's InfiniBand port.

use std::time::Duration;

use crate::Profile;

/// Whether no record of a real card gives the profile's capabilities.
fn is_assumed(profile: Profile) -> bool {
    !matches!(profile, Profile::Cx4LxRecorded | Profile::Cx6Dx)
}

super::choices! {
    Rdma in rdma;

    /// An InfiniBand card's firmware answers a subnet manager by itself. If not, the requests arrive on QP0 and
    /// QP1, and the driver must hand them to firmware.
    agent_answers_unaided: bool = [true, false], if Profile::is_infiniband;
    /// The card has `ib_virt`. If not, its port is read through `MAD_IFC` alone, and claims capabilities through PCAP.
    ib_virt: bool = [true, false], if Profile::is_infiniband;
    /// The most payload that the InfiniBand port takes in a packet: 4096, 2048, 1024, 512 or 256 bytes.
    infiniband_mtu: u16 = [4096, 2048], if Profile::is_infiniband;
    /// The InfiniBand link has four lanes of EDR. If not, it has one of QDR, and one virtual lane.
    fast_infiniband_link: bool = [true, false], if Profile::is_infiniband;
    /// A queue pair can keep to the rate of a slower path (`stat_rate_support`).
    static_rates: bool = [false, true], if Profile::is_infiniband;
    /// A datagram queue pair can give 1 as its number, and so send for QP1 in another partition (`set_deth_sqpn`).
    sends_for_qp1: bool = [false, true], if Profile::is_infiniband;
    /// The virtual port's list of unicast addresses starts with its own.
    lists_own_address: bool = [true, false], if Profile::is_virtual_function;
    /// How long after it has failed a queue pair completes the shared receive that it was filling, and says so
    /// by an event. A reset before then loses the receive.
    shared_flush_time: Duration = [Duration::ZERO, Duration::from_micros(500), Duration::from_millis(20)];
    /// The most packets of a queue pair that wait for an acknowledgement: 16 or more.
    unacknowledged_packets: u16 = [64, 16, 1024];
    /// How many times its timeout a queue pair waits for an acknowledgement. InfiniBand allows up to four.
    timeout_factor: u8 = [1, 2, 4];
    /// The code of the longest time that the card says it takes to acknowledge a packet (`local_ca_ack_delay`).
    ack_delay: u8 = [16, 12, 19], if is_assumed;
    /// A datagram that is longer than its receive puts the queue pair in error. If not, only the receive fails.
    long_datagram_stops: bool = [true, false];
    /// The card starts by storing what an atomic operation fetched in the host's byte order, and not big-endian.
    host_order_atomics: bool = [false, true], if is_assumed;
    /// A registration by request may change a key's right to atomic operations (`umr_modify_atomic_disabled`).
    registers_atomics: bool = [true, false], if is_assumed;
    /// What a registration by request must wait for (`umr_fence`): 0 for all, 1 for a small fence, 2 for none.
    registration_fence: u8 = [0, 1, 2], if is_assumed;
}
