//! Plays the card between steps, and checks every descriptor, frame and doorbell, as `peers/dpdk.c` does.

use std::ops::Range;

use mlx_interposer::{Bus, EntryRing, WorkRing};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode, MiniEntry};
use mlx_regs::work_queue::{CreateReceiveQueue, CreateSendQueue};
use mlx_regs::work_request::{ControlSegment, DataSegment, EthernetSegment, SendOpcode};
use mlx_sim::Profile;
use zerocopy::IntoBytes;

use crate::measure::cpu;
use crate::workload::{Twist, Workload};
use crate::{BUFFER_SIZE, LENGTH};

/// The flags of a sound UDP datagram over IPv4: `hds_ip_ext`, then `l4_l3_hdr_type`.
const FLAGS: [u8; 2] = [0x07, 0x28];
/// The strides of a striding request. A frame takes one.
const STRIDES: u32 = 512;

/// The tag fills the frame around its headers' fixed fields, so that both the inline header and the rest identify it.
pub(crate) fn frame(tag: u32, twist: Twist) -> [u8; LENGTH] {
    let words: [u32; LENGTH / 4] = std::array::from_fn(|index| tag.wrapping_add(index as u32));
    let mut frame: [u8; LENGTH] = zerocopy::transmute!(words);
    let tags: &[u8] = if twist == Twist::DoubleTags { &[0x88, 0xa8, 0, 1, 0x81, 0x00, 0, 2] } else { &[] };
    let length = (LENGTH - 14 - tags.len()) as u8;
    frame[12..][..tags.len()].copy_from_slice(tags);
    frame[12 + tags.len()..][..12].copy_from_slice(&[0x08, 0x00, 0x45, 0, 0, length, 0, 0, 0, 0, 64, 17]);
    frame
}

pub(crate) fn hash(tag: u32) -> u32 {
    tag.wrapping_mul(2_654_435_761) | 1
}

/// The tag of the frame that a buffer holds until something is written into it.
pub(crate) fn tag_of(buffer: *const u8) -> u32 {
    buffer.addr() as u32
}

struct SendRing {
    ring: WorkRing,
    user_index: u32,
    /// The next block.
    position: u16,
}

pub(crate) struct Responder {
    workload: &'static Workload,
    bus: Bus,
    key: u32,
    receive: WorkRing,
    user_index: u32,
    send: Vec<SendRing>,
    /// The frames ever delivered, or the steps that pushed. A frame's tag is that number.
    next_tag: u32,
    /// The buffers of the last step delivered.
    delivered_to: Vec<u64>,
}

impl Responder {
    pub(crate) fn new(bus: &Bus, workload: &'static Workload) -> Self {
        let mut responder = Self {
            workload,
            key: bus.memory_key(),
            receive: bus.receive_ring(),
            user_index: bus.commands::<CreateReceiveQueue>().pop().unwrap().0.ctx().user_index(),
            send: Vec::new(),
            next_tag: 0,
            delivered_to: vec![0; workload.frames()],
            bus: bus.clone(),
        };
        assert_eq!(
            responder.receive.capacity(),
            if workload.twist == Twist::Striding { 4 } else { workload.ring }
        );
        responder.add_send_queue();
        responder
    }

    /// Serves the one that was made last too.
    pub(crate) fn add_send_queue(&mut self) {
        let user_index = self.bus.commands::<CreateSendQueue>().pop().unwrap().0.ctx().user_index();
        let ring = self.bus.send_ring();
        assert_eq!(ring.capacity(), self.workload.ring);
        self.send.push(SendRing { ring, user_index, position: 0 });
    }

    /// The tags of the last step delivered.
    pub(crate) fn last_tags(&self) -> Range<u32> {
        self.next_tag - self.workload.frames() as u32..self.next_tag
    }

    /// The tag of the frame that the next step is to push.
    pub(crate) fn next_push(&mut self) -> u32 {
        self.next_tag += 1;
        self.next_tag
    }

    /// The sum that an application which read the last step must have computed.
    pub(crate) fn expected_sum(&self) -> u64 {
        assert_eq!(self.receive.completions.unread(), 0);
        let fixed = LENGTH as u64 + u64::from(u16::from_le_bytes(FLAGS));
        self.last_tags().map(|tag| fixed + u64::from(hash(tag))).sum()
    }

    pub(crate) fn deliver_step(&mut self) {
        let twist = self.workload.twist;
        self.next_tag += self.workload.frames() as u32;
        let mut entries = Vec::with_capacity(self.workload.frames());
        for (index, tag) in self.last_tags().enumerate() {
            let mut entry = CompletionEntry::ZERO;
            entry.set_rss_hash_result(hash(tag)).set_rss_hash_type(0x44).set_byte_cnt(LENGTH as u32);
            entry.set_hds_ip_ext(FLAGS[0]).set_l4_l3_hdr_type(FLAGS[1]).set_wqe_counter(tag as u16);
            entry.set_opcode(CompletionOpcode::RECEIVED).set_user_index(self.user_index);
            let address = if twist == Twist::Striding {
                let (request, stride) = ((tag / STRIDES) as u16, tag % STRIDES);
                entry.set_wqe_id(request).set_wqe_counter(stride as u16).set_strides(1);
                self.posted(request, 1..2, STRIDES as usize * LENGTH) + u64::from(stride) * LENGTH as u64
            } else {
                self.posted(tag as u16, 0..self.workload.scatter(), BUFFER_SIZE)
            };
            // SAFETY: the buffer is posted.
            unsafe { self.bus.write(address, &frame(tag, twist)) };
            self.delivered_to[index] = address;
            entries.push(entry);
        }

        let ring = &mut self.receive.completions;
        if twist == Twist::Compressed {
            return compress(ring, &entries);
        }
        for (entry, &address) in entries.iter_mut().zip(&self.delivered_to) {
            let place = ring.address(ring.produced());
            ring.push(entry.set_owner(ring.owner()));
            for line in [address, place].into_iter().filter(|_| twist == Twist::Cold) {
                // SAFETY: the bus checks that the address is allocated.
                unsafe { cpu::evict(self.bus.pointer(line, 1)) };
            }
        }
    }

    /// Checks that a request is posted, with buffers of `size` in those segments. Returns the first one's address.
    fn posted(&self, request: u16, segments: Range<usize>, size: usize) -> u64 {
        let posted = self.receive.posted().wrapping_sub(request);
        assert!((1..=self.receive.capacity()).contains(&posted.into()), "{posted} requests are posted");
        let check = |_, index| {
            let buffer: DataSegment = self.receive.segment(request, index);
            assert_eq!((buffer.byte_count() as usize, buffer.lkey()), (size, self.key));
            self.bus.pointer(buffer.addr(), size);
            buffer.addr()
        };
        segments.rev().fold(0, check)
    }

    /// Expects one step's bursts, each with one completion, for its last request, and the last one's doorbell.
    pub(crate) fn transmit_step(&mut self) {
        let (twist, mut buffers) = (self.workload.twist, Vec::with_capacity(self.workload.frames()));
        assert_eq!(self.receive.completions.unread(), 0);
        for queue in 0..self.send.len() {
            // The places in the step of the frames that this queue sends.
            let is_mine = |&index: &usize| {
                twist != Twist::Split
                    || (hash(self.last_tags().start + index as u32) & Workload::HASH_BIT != 0) == (queue == 1)
            };
            let places: Vec<_> = (0..self.workload.frames()).filter(is_mine).collect();
            assert!(twist == Twist::SharedCompletions || self.send[queue].ring.completions.unread() == 0);
            let (mut left, mut last) = (&places[..], 0);
            while !left.is_empty() {
                last = self.send[queue].position;
                self.transmit(queue, &mut left, &mut buffers);
            }
            let SendRing { ring, position, .. } = &self.send[queue];
            assert_eq!(*position, ring.posted());
            assert_eq!(ring.take_doorbell(), ring.segment::<ControlSegment>(last, 0).as_bytes()[..8]);
        }
        buffers.sort_unstable();
        assert!(buffers.is_sorted_by(|a, b| a < b), "a buffer was sent twice");
    }

    /// Checks and completes a queue's next request, which has the first frames at the places that are `left`.
    fn transmit(&mut self, queue: usize, left: &mut &[usize], buffers: &mut Vec<u64>) {
        let (SendRing { ring, position, .. }, Workload { twist, profile, burst, .. }) =
            (&self.send[queue], self.workload);
        let (position, first) = (*position, left[0]);
        assert_ne!(position, ring.posted(), "a frame was not sent");
        let segments = usize::from(ring.segment::<ControlSegment>(position, 0).segments());
        // What a ConnectX-4 wants inside the request, and how much of that is the frame's.
        let (inline, inlined): (usize, usize) = match (profile, twist) {
            (Profile::Cx4, Twist::DoubleTags) => (22, 22),
            (Profile::Cx4, Twist::InsertVlan) => (18, 14),
            (Profile::Cx4, _) => (18, 18),
            _ => (0, 0),
        };
        let gather_list = (30 + inline).div_ceil(16)..segments;
        let is_joined = *twist == Twist::OneJoined && first == Workload::JOINED;
        let is_packed = inline == 0 && gather_list.len() > 1;
        assert!(is_packed || gather_list.len() == 1 + usize::from(is_joined));

        let (mut ethernet, mut last) = (EthernetSegment::ZERO, first);
        for index in gather_list.clone() {
            last = *left.split_off_first().expect("more was sent than expected");
            let (data, skipped) =
                (ring.segment::<DataSegment>(position, index), if last == first { inlined } else { 0 });
            assert_eq!((data.byte_count() as usize, data.lkey()), (LENGTH - skipped, self.key));
            let buffer = data.addr() - skipped as u64;
            let expected = frame(self.tag_at(last, buffer), *twist);
            assert_eq!(self.bus.read::<[u8; LENGTH]>(buffer), expected, "the frame is not the one expected");
            let flags = if *twist == Twist::MixedChecksums && last % 2 == 1 { 0xc0 } else { 0 };
            assert!(last == first || ethernet.cs_flags() == flags);
            ethernet.set_cs_flags(flags);
            if skipped != 0 {
                let tag = [[0x81, 0x00], Workload::TAG.to_be_bytes()];
                let header =
                    [&expected[..12], &tag.as_flattened()[..inline - inlined], &expected[12..inlined]]
                        .concat();
                ethernet
                    .set_inline_hdr_sz(inline as u16)
                    .inline_hdr_start_mut()
                    .copy_from_slice(&header[..2]);
                for (index, bytes) in header[2..].chunks(16).enumerate() {
                    assert!(ring.segment::<[u8; 16]>(position, 2 + index).starts_with(bytes));
                }
            }
            buffers.push(buffer);
        }
        assert_eq!(ring.segment::<EthernetSegment>(position, 1), ethernet);

        let mut control = ControlSegment::ZERO;
        control.set_opcode(if is_packed { SendOpcode::ENHANCED_MPSW } else { SendOpcode::SEND });
        control.set_index(position).set_queue_number(ring.number).set_segments(segments as u8);
        control.set_signalled(left.is_empty() || (last + 1).is_multiple_of(*burst));
        assert_eq!(ring.segment::<ControlSegment>(position, 0), control);
        let send = &mut self.send[queue];
        if control.signalled() {
            let shared = *twist == Twist::SharedCompletions;
            let completions = if shared { &mut self.receive.completions } else { &mut send.ring.completions };
            let mut entry = CompletionEntry::ZERO;
            entry
                .set_wqe_counter(position)
                .set_opcode(CompletionOpcode::SENT)
                .set_user_index(send.user_index);
            completions.push(entry.set_owner(completions.owner()));
        }
        send.position = position.wrapping_add(segments.div_ceil(4) as u16);
    }

    /// The tag of the frame at that place of the step, which is being sent from `buffer`.
    fn tag_at(&self, place: usize, buffer: u64) -> u32 {
        match self.workload.twist {
            Twist::Push => return self.next_tag,
            _ if !self.workload.receives => return tag_of(self.bus.pointer(buffer, LENGTH)),
            Twist::Striding | Twist::Smoltcp => assert_ne!(buffer, self.delivered_to[place]),
            _ => assert_eq!(buffer, self.delivered_to[place]),
        }
        self.last_tags().start + place as u32
    }
}

/// Writes the entries as one compressed run: a title and arrays, among places that stay as they were.
fn compress(ring: &mut EntryRing<CompletionEntry>, entries: &[CompletionEntry]) {
    let mut places: Vec<_> =
        (0..entries.len() as u32).map(|ahead| ring.entry(ring.produced() + ahead)).collect();
    places[0] = entries[0];
    places[0]
        .set_format(CompletionEntry::COMPRESSED)
        .set_byte_cnt(entries.len() as u32)
        .set_owner(ring.owner());
    for (array, entries) in entries.as_chunks::<{ MiniEntry::PER_ARRAY }>().0.iter().enumerate() {
        let minis = entries.map(|it| {
            *{ MiniEntry::ZERO }.set_rx_hash_result(it.rss_hash_result()).set_byte_cnt(it.byte_cnt())
        });
        places[MiniEntry::array_offset((array * MiniEntry::PER_ARRAY) as u32) as usize] =
            zerocopy::transmute!(minis);
    }
    places.iter().for_each(|place| ring.push(place));
}
