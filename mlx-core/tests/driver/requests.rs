//! A frame gets the same request in a row of its like, among others, alone, and by a plan.

use mlx_core::dma::{Burst, Checksums, Offloads, PoolConfig};
use mlx_core::ethernet::{SendConfig, SendQueue};
use mlx_core::{Config, Device};
use mlx_interposer::{Bus, Interposer, WorkRing};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::work_request::{ControlSegment, DataSegment, EthernetSegment, SendOpcode};
use mlx_sim::{Card, Profile};

use crate::bench_top::{On, frame, small};

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Together,
    Alone,
    /// In two buffers, which always takes a plan.
    Scattered,
}

struct Sender {
    tx: SendQueue<Interposer>,
    burst: Burst,
    ring: WorkRing,
    bus: Bus,
    _device: Device<Interposer>,
}

impl Sender {
    fn new(profile: Profile) -> Self {
        let card = Card::with_options(profile, small());
        let (hal, bus) = Interposer::new(&card, |_| {});
        let mut device = Device::open(hal, Config::new()).on(&card).unwrap();
        let pool = device.create_pool(PoolConfig::new(512)).unwrap();
        let tx = device.create_send_queue(&pool, SendConfig::new().all_offloads()).on(&card).unwrap();
        Self { tx, burst: pool.burst(64).unwrap(), ring: bus.send_ring(), bus, _device: device }
    }

    /// Sends and completes the frames. Returns the Ethernet segment of each, and all its bytes, inline or not.
    fn requests(&mut self, frames: &[(Vec<u8>, Offloads)], way: Way) -> Vec<(EthernetSegment, Vec<u8>)> {
        let mut next = self.ring.posted();
        for group in frames.chunks(if way == Way::Alone { 1 } else { frames.len() }) {
            for (index, (bytes, offloads)) in group.iter().enumerate() {
                let (head, rest) = bytes.split_at(if way == Way::Scattered { 20 } else { bytes.len() });
                self.burst.push(head).unwrap();
                self.burst.get_mut(index).unwrap().set_offloads(*offloads);
                if !rest.is_empty() {
                    self.burst.push(rest).and_then(|()| self.burst.join(index)).unwrap();
                }
            }
            assert_eq!(self.tx.send(&mut self.burst), Ok(group.len()));
        }

        let mut requests = Vec::new();
        while next != self.ring.posted() {
            let (control, ethernet): (ControlSegment, EthernetSegment) =
                (self.ring.segment(next, 0), self.ring.segment(next, 1));
            assert_eq!((control.index(), control.queue_number()), (next, self.ring.number));
            // With its top bit, the field asks for a tag instead.
            let inline =
                usize::from(Some(ethernet.inline_hdr_sz()).filter(|&size| size < 1 << 15).unwrap_or(0));
            let header =
                (1..).flat_map(|index| self.ring.segment::<[u8; 16]>(next, index)).skip(14).take(inline);
            let pieces = ((30 + inline).div_ceil(16)..control.segments().into()).map(|index| {
                let data: DataSegment = self.ring.segment(next, index);
                assert_ne!(data.byte_count(), 0);
                (0..data.byte_count())
                    .map(|at| self.bus.read::<u8>(data.addr() + u64::from(at)))
                    .collect::<Vec<_>>()
            });
            if control.opcode() == SendOpcode::ENHANCED_MPSW {
                requests.extend(pieces.map(|bytes| (ethernet, bytes)));
            } else {
                assert_eq!(control.opcode(), SendOpcode::SEND);
                requests.push((ethernet, header.chain(pieces.flatten()).collect()));
            }
            if control.signalled() {
                let mut entry = CompletionEntry::ZERO;
                entry.set_wqe_counter(next).set_opcode(CompletionOpcode::SENT);
                self.ring.completions.push(entry.set_owner(self.ring.completions.owner()));
            }
            next = next.wrapping_add(control.segments().div_ceil(4).into());
        }
        requests
    }
}

/// UDP over IPv4 or IPv6, behind that many tags.
fn datagram(random: &mut fastrand::Rng, tags: usize) -> Vec<u8> {
    let mut bytes = frame(random.usize(80..100), random.u64(..));
    let mut headers: Vec<u8> =
        (0..tags).flat_map(|_| [[0x81, 0, 0, 1], [0x88, 0xa8, 0, 2]][random.usize(..2)]).collect();
    headers.extend(
        [[0x08, 0x00, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, 17], [0x86, 0xdd, 0x60, 0, 0, 0, 0, 8, 17, 64, 0, 0]]
            [random.usize(..2)],
    );
    bytes[12..][..headers.len()].copy_from_slice(&headers);
    bytes
}

#[test]
fn each_way_of_sending_a_frame_gives_the_same_request() {
    let mut random = fastrand::Rng::with_seed(9);
    for profile in [Profile::Cx4, Profile::Cx5] {
        let mut senders = [Way::Together, Way::Alone, Way::Scattered].map(|way| (Sender::new(profile), way));
        // Enough for the requests' index to wrap.
        while senders[0].0.tx.counters().frames < 70_000 {
            let (mut tags, mut offloads, changes) = (0, Offloads::new(), [1, 4, 200, 200][random.usize(..4)]);
            let frames: Vec<_> = (0..random.usize(1..60))
                .map(|_| {
                    if random.u8(..changes) == 0 {
                        tags = random.usize(..8).saturating_sub(4);
                        offloads =
                            Offloads::new().checksums([Checksums::None, Checksums::All][random.usize(..2)]);
                        if random.u8(..4) == 0 {
                            offloads = offloads.insert_vlan(random.u16(..));
                        }
                    }
                    let mut bytes = datagram(&mut random, tags);
                    if random.u8(..50) == 0 && offloads == Offloads::new() {
                        bytes.truncate(random.usize(27..40));
                    }
                    (bytes, offloads)
                })
                .collect();
            let [together, alone, planned] =
                senders.each_mut().map(|(sender, way)| sender.requests(&frames, *way));
            assert_eq!((planned.len(), &together, &alone), (frames.len(), &planned, &planned), "{profile}");
        }
        let [together, alone, planned] = senders.map(|(sender, _)| sender.tx.counters());
        assert_eq!((together, alone), (planned, planned));
    }
}
