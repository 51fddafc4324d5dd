//! An RDS peer's private data, fragments and acknowledgements, among our own sending and lost connections.

#![no_main]
#![expect(dead_code, reason = "the endpoint uses the rest")]

#[path = "../../mlx-protocols/src/rds/inbox.rs"]
mod inbox;
#[path = "../../mlx-protocols/src/rds/outbox.rs"]
mod outbox;
#[path = "../../mlx-protocols/src/rds/wire.rs"]
mod wire;

use std::net::IpAddr;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
// For its options of AddressSanitizer.
use mlx_fuzz as _;
// Those files name it by its place in `mlx-protocols`.
use mlx_protocols::Error;

use self::inbox::Inbox;
use self::outbox::Outbox;
use self::wire::{FRAGMENT, Greeting, Header, MAP_BYTES};

const LONGEST: usize = 9000;
static DATA: [u8; 1 << 16] = [1; 1 << 16];

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Greet(IpAddr, IpAddr, &'a [u8]),
    Raw(&'a [u8]),
    /// Fields that are small enough to match one another.
    Fragment {
        sequence: u8,
        ack: u8,
        port: u8,
        length: u16,
        flags: u8,
        bytes: u16,
    },
    Send(u16),
    Transmit,
    Interrupt,
    GiveUp,
}

fuzz_target!(|steps: Vec<Step<'_>>| {
    let (mut inbox, mut outbox) = (Inbox::new(vec![0; LONGEST], vec![0; MAP_BYTES]), Outbox::<&[u8]>::new());
    let (mut added, mut ended, mut highest_sent) = (0, 0, 0);
    for step in steps {
        let mut packet = None;
        match step {
            Step::Greet(from, to, data) => {
                let own = Greeting { from, to, version: wire::VERSION, service: 0 };
                let data = [&own.encode()[..own.encode().len() - 20], data].concat();
                let greeting = Greeting::parse(&data, from, to);
                assert!(greeting.is_none_or(|it| matches!(it.version, [3, 1] | [4, 0 | 1])));
                assert_eq!(Greeting::parse(&own.encode(), from, to), Some(own));
            }
            Step::Raw(bytes) => packet = Header::parse(bytes).ok(),
            Step::Fragment { sequence, ack, port, length, flags, bytes } => {
                let header = Header::new(sequence.into(), (port.into(), port.into()), length.into(), flags);
                packet = Some((header.sealed(ack.into()), &DATA[..bytes.into()]));
            }
            Step::Send(bytes) if !outbox.is_full() => {
                outbox.add((1, 1), Some(&DATA[..bytes.into()]), added);
                added += 1;
            }
            Step::Send(_) => {}
            Step::Transmit => {
                if let Some((header, data)) = outbox.next_packet() {
                    assert!(data.len() <= FRAGMENT.min(header.length.get() as usize));
                    highest_sent = header.sequence.get().max(highest_sent);
                }
            }
            Step::Interrupt => {
                inbox.interrupt();
                outbox.interrupt();
            }
            Step::GiveUp => outbox.fail(Error::Disconnected),
        }
        if let Some((header, data)) = packet
            && outbox.acknowledge(header.ack.get()).is_ok()
            && let Ok(Some(whole)) = inbox.take(header, data)
        {
            let length = whole.length.get() as usize;
            assert_eq!(inbox.message(&whole).map(<[u8]>::len), (length <= LONGEST).then_some(length));
        }
        while let Some(message) = outbox.take_ended() {
            assert_eq!(message.id, Some(ended));
            // The first message has the sequence number 2.
            assert!(message.result.unwrap().is_err() || ended + 2 <= highest_sent);
            ended += 1;
        }
    }
});
