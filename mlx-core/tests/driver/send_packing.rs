//! Multi-packet requests and inlined frames.

use mlx_core::Error;
use mlx_core::dma::{Burst, Checksums, Offloads};
use mlx_core::ethernet::SendConfig;
use mlx_sim::{InlineMode, Options, Profile, TestWire};

use crate::bench_top::{On, Station, frame, padded, small};
use crate::packets::Layer::{Ethernet, Ipv4, Tag, Udp};
use crate::packets::Packet;

const PLAIN: SendConfig<'_> = SendConfig::new().depth(64);

fn no_inline_header() -> Options {
    small().inline_mode(InlineMode::NONE)
}

fn station(profile: Profile, options: Options, config: SendConfig<'_>) -> Result<(Station, TestWire), Error> {
    let mut station = Station::new(profile, options);
    station.tx = station.device.create_send_queue(&station.pool, config).on(&station.card)?;
    let wire = station.card.test_wire();
    station.pass_time();
    Ok((station, wire))
}

#[test]
fn any_mix_of_frames_leaves_the_same_however_it_is_packed() {
    let packed = PLAIN.multi_packet(true);
    for (profile, options, config) in [
        (Profile::Cx5, small(), PLAIN),
        (Profile::Cx5, small(), PLAIN.inline_up_to(256)),
        (Profile::Cx5, small(), PLAIN.multi_packet(false)),
        (Profile::Cx5, small(), PLAIN.multi_packet(false).inline_up_to(100)),
        (Profile::Cx4Lx, no_inline_header(), packed),
        (Profile::Cx4LxRecorded, no_inline_header(), packed.inline_up_to(64)),
        (Profile::Cx4, small(), PLAIN),
        (Profile::Cx4, small(), PLAIN.inline_up_to(256)),
        (Profile::Cx4Lx, small().inline_mode(InlineMode::TCP_UDP), PLAIN.inline_up_to(128)),
    ] {
        // A late card reads the ring last, and so shows a request that was overwritten too early.
        let (mut station, wire) = station(profile, options.late(true), config.all_offloads()).unwrap();
        let (mut random, mut expected) = (fastrand::Rng::with_seed(5), Vec::new());
        let (mut length, mut kind, mut volume) = (22, 0, 0);
        for seed in 0..6000 {
            // Runs of frames that are alike, as requests need them.
            if random.u8(..6) == 0 {
                length = if random.bool() { random.usize(..40) } else { random.usize(..400) };
                kind = random.u8(..8);
            }
            let payload = &frame(400, seed)[..length];
            let packet = Packet::new(&[Ethernet, Ipv4(0), Udp], payload);
            let summed = Offloads::new().checksums(Checksums::All);
            let (sent, offloads, arrives) = match kind {
                0 => (
                    packet.unsummed(),
                    summed.insert_vlan(1),
                    Packet::new(&[Ethernet, Tag(1), Ipv4(0), Udp], payload).bytes(),
                ),
                1 | 2 => (packet.unsummed(), summed, packet.bytes()),
                3 => (frame(14 + length, seed), Offloads::new(), frame(14 + length, seed)),
                _ => (packet.unsummed(), Offloads::new(), packet.unsummed()),
            };
            while station.burst.is_full() || random.u8(..20) == 0 {
                if station.tx.send(&mut station.burst).unwrap() == 0 {
                    station.pass_time();
                }
            }
            let mut added = station.burst.add(sent.len()).unwrap();
            added.copy_from(&sent);
            added.set_offloads(offloads);
            volume += sent.len() as u64;
            expected.push(padded(arrives));
        }
        while !station.burst.is_empty() {
            station.tx.send(&mut station.burst).unwrap();
            station.pass_time();
        }
        assert!(wire.take() == expected, "{profile} with {config:?}");
        assert_eq!((station.tx.counters().frames, station.tx.counters().bytes), (6000, volume));
        station.finish();
    }
}

/// A burst remembers that its frames need no checks, and must forget it at each kind of change.
#[test]
fn a_frame_that_changed_since_it_was_received_or_allocated_is_checked_again() {
    let changes: [fn(&mut Burst); 8] = [
        |burst| burst.get_mut(1).unwrap().set_len(13).unwrap(),
        |burst| burst.iter_mut().nth(1).unwrap().trim_front(1490).unwrap(),
        |burst| assert!(burst.get_mut(1).unwrap().prepend(19).is_ok()),
        |burst| burst.get_mut(1).unwrap().set_offloads(Offloads::new().segment(1)),
        |burst| burst.join(1).unwrap(),
        |burst| {
            let mut packet = burst.take(1).unwrap();
            packet.frame_mut().set_len(1519).unwrap();
            burst.truncate(1);
            burst.push_packet(packet).unwrap();
        },
        |burst| (burst.truncate(1), burst.push(&[0; 13]).unwrap(), burst.push(&[0; 60]).unwrap()).0,
        |burst| (burst.truncate(1), burst.push(&[0; 1519]).unwrap(), burst.push(&[0; 60]).unwrap()).0,
    ];
    for (profile, received) in
        [Profile::Cx4, Profile::Cx5].into_iter().flat_map(|profile| [(profile, false), (profile, true)])
    {
        let (mut station, wire) = station(profile, small(), PLAIN).unwrap();
        for (number, change) in changes.iter().enumerate() {
            for frame in (0..3).map(|seed| frame(1500, seed)) {
                if received { wire.inject(&frame) } else { station.burst.push(&frame).unwrap() }
            }
            station.rx.receive(&mut station.burst).unwrap();
            change(&mut station.burst);
            assert_eq!(station.tx.send(&mut station.burst), Ok(1), "change {number}");
            assert!(station.tx.send(&mut station.burst).is_err(), "change {number}");
            station.burst.clear();
        }
        station.finish();
    }
}

/// These are the figures of docs/performance.md.
#[test]
fn packing_saves_bus_traffic() {
    for (profile, options, config, reads, bytes) in [
        (Profile::Cx4, small(), PLAIN, 64, 32 * (64 + 46)),
        (Profile::Cx4, small(), PLAIN.inline_up_to(64), 32, 32 * 128),
        (Profile::Cx4Lx, no_inline_header(), PLAIN, 64, 32 * (64 + 64)),
        (Profile::Cx4Lx, no_inline_header(), PLAIN.multi_packet(true), 38, 11 * 64 + 32 * 64),
        (Profile::Cx5, small(), PLAIN, 33, 9 * 64 + 32 * 64),
        (Profile::Cx5, small(), PLAIN.inline_up_to(64), 3, 43 * 64),
    ] {
        let (mut station, wire) = station(profile, options, config).unwrap();
        station.burst.allocate(32, 64).unwrap();
        assert_eq!((station.tx.send(&mut station.burst), wire.take().len()), (Ok(32), 32));
        let bus = station.card.take_bus_counters();
        assert_eq!((bus.doorbells, bus.writes, bus.bytes_written), (1, 1, 64));
        assert_eq!((bus.reads, bus.bytes_read), (reads, bytes), "{profile} with {config:?}");
    }
}

#[test]
fn packing_that_the_card_lacks_is_refused() {
    for (profile, options) in
        [(Profile::Cx4, small()), (Profile::Cx4Lx, small()), (Profile::Cx4LxVf, no_inline_header())]
    {
        assert!(matches!(
            station(profile, options, PLAIN.multi_packet(true)),
            Err(Error::Unsupported { .. })
        ));
    }
    assert!(matches!(
        station(Profile::Cx5, small(), PLAIN.inline_up_to(257)),
        Err(Error::OutOfRange { maximum: 256, .. })
    ));
}
