//! What the card does to a frame on its way in, and what it says about it.

use std::time::Duration;

use etherparse::TcpOptionElement::{Noop, Timestamp};
use etherparse::{PacketBuilder, VlanId};
use mlx_core::dma::{PoolConfig, ReceiveInfo};
use mlx_core::ethernet::{Filter, ReceiveConfig};
use mlx_sim::{Card, Fault, Profile, TestWire};

use crate::bench_top::{On, Station, bytes, frame, small};

fn station(profile: Profile, pool: PoolConfig, config: ReceiveConfig<'_>) -> (Station, TestWire) {
    station_on(Card::with_options(profile, small()), pool, config)
}

fn station_on(card: Card, pool: PoolConfig, config: ReceiveConfig<'_>) -> (Station, TestWire) {
    let wire = card.test_wire();
    let mut station = Station::on(card.hal(), card, 1500, pool);
    station.rx =
        station.device.create_receive_queue(&station.pool, config.depth(16)).on(&station.card).unwrap();
    station.device.steer(&station.rx, Filter::new().promiscuous(true)).on(&station.card).unwrap();
    station.pass_time();
    (station, wire)
}

fn arrivals(station: &mut Station) -> Vec<(Vec<u8>, ReceiveInfo)> {
    station.rx.receive(&mut station.burst).unwrap();
    let frames = station.burst.iter().map(|frame| (bytes(frame), *frame.info())).collect();
    station.burst.clear();
    frames
}

/// A TCP segment as etherparse builds it, which makes that crate the judge of merged headers.
#[derive(Clone, Copy, Default)]
struct Segment {
    ipv6: bool,
    vlan: Option<u16>,
    hops: u8,
    acknowledged: u32,
    window: u16,
    push: bool,
    timestamps: Option<(u32, u32)>,
}

impl Segment {
    /// Carries these bytes of an endless stream.
    fn with(self, stream: std::ops::Range<u32>) -> Vec<u8> {
        let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
        macro_rules! network {
            ($link:expr) => {
                if self.ipv6 {
                    $link.ipv6([1; 16], [2; 16], self.hops)
                } else {
                    $link.ipv4([10, 0, 0, 1], [10, 0, 0, 2], self.hops)
                }
            };
        }
        let network = match self.vlan {
            Some(id) => network!(link.single_vlan(VlanId::try_new(id).unwrap())),
            None => network!(link),
        };
        let tcp = network.tcp(1000, 80, stream.start.wrapping_sub(2000), self.window).ack(self.acknowledged);
        let options = self.timestamps.map(|(value, echo)| [Noop, Noop, Timestamp(value, echo)]);
        let tcp = tcp.options(options.as_ref().map_or(&[], |options| &options[..])).unwrap();
        let (payload, mut frame): (Vec<_>, _) =
            (stream.map(|offset| (offset * 7 / 3) as u8).collect(), Vec::new());
        if self.push { tcp.psh() } else { tcp }.write(&mut frame, &payload).unwrap();
        frame
    }
}

#[test]
fn a_stripped_tag_is_reported_and_other_frames_are_left_alone() {
    for profile in [Profile::Cx4LxRecorded, Profile::Cx5] {
        let (mut station, wire) =
            station(profile, PoolConfig::new(256), ReceiveConfig::new().strip_vlan(true));
        let plain = Segment::default().with(0..100);
        wire.inject(&Segment { vlan: Some(0x123), ..Segment::default() }.with(0..100));
        wire.inject(&plain);
        let seen: Vec<_> = arrivals(&mut station)
            .into_iter()
            .map(|(frame, info)| (frame, info.stripped_vlan(), info.l4_ok()))
            .collect();
        assert_eq!(seen, [(plain.clone(), Some(0x123), Some(true)), (plain, None, Some(true))]);
        station.finish();
    }
}

#[test]
fn the_raw_checksum_means_the_same_on_a_card_that_sums_tags_and_padding() {
    for strips in [false, true] {
        let card = Card::with_options(Profile::Cx5, small().full_checksum(true));
        let (mut station, wire) =
            station_on(card, PoolConfig::new(256), ReceiveConfig::new().strip_vlan(strips));
        for (length, tags, padding) in [(1, 0, 6), (2, 0, 5), (301, 0, 0), (301, 1, 0), (3, 2, 7)] {
            let packet = Segment::default().with(5..5 + length);
            let tags = [0x81, 0, 0x21, 0x43].repeat(tags);
            wire.inject(&[&packet[..12], &tags, &packet[12..], &vec![0xa5; padding]].concat());
            let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&packet[14..]).ones_complement();
            assert_eq!(arrivals(&mut station)[0].1.checksum(), Some(!u16::from_be(sum)));
        }
    }
}

#[test]
fn a_ring_without_buffers_does_not_let_its_owner_sleep() {
    let (card, mut device) = Station::new(Profile::Cx4Lx, small()).into_device();
    let events = device.create_event_queue(mlx_core::EventQueueConfig::new(0)).on(&card).unwrap();
    let pool = device.create_pool(PoolConfig::new(4)).unwrap();
    let mut burst = pool.burst(4).unwrap();
    burst.allocate(4, 60).unwrap();
    let mut rx = device.create_receive_queue(&pool, ReceiveConfig::new().notify(&events)).on(&card).unwrap();
    assert_eq!(rx.arm(), Ok(true));
    burst.clear();
    assert_eq!((rx.receive(&mut burst), rx.arm()), (Ok(0), Ok(false)));
}

#[test]
fn the_raw_checksum_is_the_sum_of_the_ip_packet_without_padding() {
    let (mut station, wire) = station(Profile::Cx4Lx, PoolConfig::new(256), ReceiveConfig::new());
    for length in [1, 2, 301] {
        let packet = Segment::default().with(5..5 + length);
        wire.inject(&[&packet[..], &[0xa5; 6]].concat());
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&packet[14..]).ones_complement();
        assert_eq!(arrivals(&mut station)[0].1.checksum(), Some(!u16::from_be(sum)));
    }
    wire.inject(&frame(60, 0));
    assert_eq!(arrivals(&mut station)[0].1.checksum(), None);
}

#[test]
fn a_merged_frame_has_the_last_tcp_timestamps_and_a_time_by_the_cards_clock() {
    let config = ReceiveConfig::new().lro(16_384);
    let (mut station, wire) = station(Profile::Cx4LxRecorded, PoolConfig::new(512), config);
    let at = |time| Segment { timestamps: Some((time, 7 * time)), ..Segment::default() };
    // The last is alone in its frame, and the card does not stamp that either.
    let before = station.device.timestamp().unwrap();
    [at(5).with(0..1400), at(6).with(1400..2800), at(4).with(2800..4200)]
        .iter()
        .for_each(|frame| wire.inject(frame));
    station.pass_time();
    let (frames, findings): (Vec<_>, Vec<_>) = arrivals(&mut station).into_iter().unzip();
    assert!(frames == [at(6).with(0..2800), at(4).with(2800..4200)]);
    let meanwhile = before..=station.device.timestamp().unwrap();
    assert!(findings.iter().all(|info| meanwhile.contains(&info.timestamp())), "{findings:?}");
    station.finish();
}

#[test]
fn merged_segments_are_one_segment_that_the_sender_could_have_sent() {
    for (ipv6, vlan, strip) in
        [(false, None, false), (true, None, false), (false, Some(7), false), (true, Some(7), true)]
    {
        let config = ReceiveConfig::new().lro(16_384).strip_vlan(strip);
        let (mut station, wire) = station(Profile::Cx4LxRecorded, PoolConfig::new(512), config);
        let flow = Segment { ipv6, vlan, ..Segment::default() };
        for (index, (stream, hops)) in
            [(0..1400, 60), (1400..2800, 58), (2800..4200, 59), (4200..4301, 61)].into_iter().enumerate()
        {
            wire.inject(
                &Segment {
                    hops,
                    acknowledged: 90 + index as u32,
                    window: 500 - index as u16,
                    push: index == 3,
                    ..flow
                }
                .with(stream),
            );
        }
        let whole = Segment {
            hops: 58,
            acknowledged: 93,
            window: 497,
            push: true,
            vlan: vlan.filter(|_| !strip),
            ..flow
        }
        .with(0..4301);
        let [(frame, info)] = &arrivals(&mut station)[..] else { panic!("the segments were not merged") };
        assert!(*frame == whole, "{:02x?}\n{:02x?}", &frame[..80], &whole[..80]);
        assert_eq!((info.merged_segments(), info.l4_ok(), info.checksum()), (4, Some(true), None));
        station.finish();
    }
}

#[test]
fn merging_ends_at_the_size_limit_a_gap_or_a_pause() {
    let (mut station, wire) =
        station(Profile::Cx4Lx, PoolConfig::new(128).buffer_size(8192), ReceiveConfig::new().lro(8192));
    let flow = Segment::default();
    (0..7).chain(8..10).for_each(|index| wire.inject(&flow.with(index * 1400..(index + 1) * 1400)));
    wire.inject(&frame(60, 0));
    wire.inject(&flow.with(14_000..15_400));
    station.card.advance(Duration::from_millis(1));
    let expected = [
        flow.with(0..7000),
        flow.with(7000..9800),
        flow.with(11_200..14_000),
        frame(60, 0),
        flow.with(14_000..15_400),
    ];
    assert!(arrivals(&mut station).into_iter().map(|(frame, _)| frame).eq(expected));
    station.finish();
}

#[test]
fn timestamps_count_nanoseconds_also_on_firmware_that_gives_only_megahertz() {
    for profile in [Profile::Cx4LxRecorded, Profile::Cx4Lx] {
        let (mut station, wire) = station(profile, PoolConfig::new(256), ReceiveConfig::new());
        let clock = station.device.clock().unwrap();
        assert_eq!(clock.kilohertz(), 275_000);
        for pause in [Duration::from_micros(3), Duration::from_secs(400 * 86_400)] {
            station.card.advance(pause);
            wire.inject(&frame(60, 0));
            let stamp = arrivals(&mut station)[0].1.timestamp();
            assert_eq!(station.device.timestamp(), Ok(stamp));
            assert!(clock.nanoseconds(stamp).abs_diff(station.card.now().as_nanos() as u64) <= 4);
        }
    }
}

#[test]
fn padding_stays_within_the_frames_own_cache_lines() {
    let config = ReceiveConfig::new().start_padding(true).end_padding(true);
    let card = Card::with_options(Profile::Cx5, small());
    let (wire, mut device) = (card.test_wire(), crate::bench_top::open(&card));
    let pool = device.create_pool(PoolConfig::new(4).headroom(66)).unwrap();
    let mut burst = pool.burst(4).unwrap();
    burst.allocate(4, 2048).unwrap();
    for mut frame in burst.iter_mut() {
        frame.prepend(66).unwrap();
        frame.head_mut().fill(0xee);
    }
    burst.clear();
    let mut rx = device.create_receive_queue(&pool, config.depth(4)).on(&card).unwrap();
    device.steer(&rx, Filter::new().promiscuous(true)).on(&card).unwrap();
    wire.inject(&frame(100, 1));
    assert_eq!(rx.receive(&mut burst), Ok(1));
    // SAFETY: these bytes lie in the frame's buffer, which the burst owns. No safe call shows them as they are.
    let whole = unsafe { std::slice::from_raw_parts(burst.get(0).unwrap().head().as_ptr().sub(66), 266) };
    assert_eq!(whole, [&[0xee; 64][..], &[0; 2], &frame(100, 1), &[0; 26], &[0xee; 74]].concat());
}

#[test]
fn the_inputs_of_a_shared_ring_take_turns_with_its_buffers() {
    let (mut station, wire) = station(Profile::Cx4Lx, PoolConfig::new(256), ReceiveConfig::new());
    let Station { card, device, pool, rx, .. } = &mut station;
    *rx = device.create_shared_receive_queue(pool, ReceiveConfig::new().depth(8), 3).on(card).unwrap();
    assert!(rx.input(3).is_none());
    for round in 0..30 {
        let input = round % 3;
        station
            .device
            .steer(station.rx.input(input).unwrap(), Filter::new().promiscuous(true))
            .on(&station.card)
            .unwrap();
        // Each input can use the whole ring, and no more.
        (0..9).for_each(|seed| wire.inject(&frame(70, seed)));
        let seen = arrivals(&mut station).into_iter().map(|(frame, info)| (frame, info.input()));
        assert!(seen.eq((0..8).map(|seed| (frame(70, seed), input))), "round {round}");
    }
    station.finish();
}

#[test]
fn frames_that_finish_out_of_order_are_delivered_in_order() {
    let mut random = fastrand::Rng::with_seed(9);
    for merging in [true, false] {
        let config = ReceiveConfig::new().depth(16);
        let (mut station, wire) = station(Profile::Cx4Lx, PoolConfig::new(256), config.lro(4096));
        if !merging {
            let Station { card, device, pool, rx, .. } = &mut station;
            *rx = device.create_shared_receive_queue(pool, config, 2).on(card).unwrap();
            device.steer(&*rx, Filter::new().promiscuous(true)).on(card).unwrap();
        }
        for round in 0..200 {
            let frames: Vec<_> = (0..random.u64(1..=14)).map(|index| frame(70, round * 16 + index)).collect();
            let delays: Vec<_> = frames.iter().map(|_| random.bool().then(|| random.u64(100..200))).collect();
            for (frame, delay) in frames.iter().zip(&delays) {
                delay.inspect(|&delay| station.card.inject(Fault::LateReceive(Duration::from_micros(delay))));
                wire.inject(frame);
            }
            let (early, late) = frames.split_at(delays.iter().take_while(|delay| delay.is_none()).count());
            assert_eq!(station.receive(), early, "a buffer that the card has not finished was delivered");
            station.card.advance(Duration::from_millis(1));
            assert_eq!(station.receive(), late);
        }
        station.finish();
    }
}

#[test]
fn a_missing_offload_is_named() {
    let mut station = Station::new(Profile::Cx4LxRecorded, small());
    let Station { card, device, pool, .. } = &mut station;
    let shared = device.create_shared_receive_queue(pool, ReceiveConfig::new(), 2).on(card).unwrap_err();
    assert_eq!(shared.to_string(), "this function does not support shared receive rings (mem_rq_rmp)");
    let mut refusal = |config| device.create_receive_queue(pool, config).on(card).unwrap_err().to_string();
    assert_eq!(
        refusal(ReceiveConfig::new().start_padding(true)),
        "this function does not support start padding (start_pad)"
    );
    assert_eq!(
        refusal(ReceiveConfig::new().lro(65_537)),
        "the longest merged frame must be from 2048 to 65536, not 65537"
    );
    station.finish();
}
