//! Managing the port: speed, flow control, FEC, the module, temperature, counters and their events.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig};
use mlx_core::port::{
    Count, Fec, FlowControl, LinkDownReason, ModuleAccess, ModuleFault, ModuleKind, ModulePage, ModuleState,
    Speed, SpeedChoice, Speeds,
};
use mlx_core::regs::Opcode;
use mlx_core::{CompletionConfig, Device, Error, Event, Operation};
use mlx_sim::{Card, InlineMode, ObjectKind, Profile, SimHal};

use crate::bench_top::{ETHERNET, On, Station, frame, frame_to, open, small};

/// Runs an operation of a station's device.
macro_rules! ask {
    ($station:expr, $($call:tt)*) => {
        $station.device.$($call)*.on(&$station.card)
    };
}

fn events(device: &mut Device<SimHal>) -> Vec<Event> {
    std::iter::from_fn(|| device.poll()).collect()
}

/// A station whose link is up, with no event waiting.
fn wired(profile: Profile) -> Station {
    let mut station = Station::new(profile, small());
    station.card.test_wire();
    assert_eq!(events(&mut station.device), [Event::LinkUp]);
    station
}

fn cabled(near: Profile, far: Profile) -> (Station, Station) {
    let (near, far) = (Station::new(near, small()), Station::new(far, small()));
    near.card.connect(&far.card);
    (near, far)
}

#[track_caller]
fn assert_lacks<T: std::fmt::Debug>(outcome: Result<T, Error>, capability: &str) {
    assert!(
        matches!(outcome, Err(Error::Unsupported { feature }) if feature.contains(capability)),
        "{outcome:?}"
    );
}

#[test]
fn two_ports_agree_on_their_fastest_common_speed() {
    use Speed::{Gbps1, Gbps10, Gbps25, Gbps50, Gbps100};
    // The ConnectX-5 is set through the extended link modes, and the others through the original ones.
    for profile in [Profile::Cx4, Profile::Cx5] {
        let (mut near, mut far) = cabled(profile, Profile::Cx4Lx);
        let speeds = ask!(near, speeds()).unwrap();
        assert_eq!(speeds.supported, Speeds::from([Gbps1, Gbps10, Gbps25, Gbps50]));
        assert_eq!((speeds.allowed, speeds.partner), (speeds.supported, [Gbps1, Gbps10, Gbps25].into()));

        for (choice, allowed, link) in [
            (SpeedChoice::Among([Gbps1, Gbps10, Gbps100].into()), [Gbps1, Gbps10].into(), Ok(10_000)),
            (SpeedChoice::Forced(Gbps1), [Gbps1].into(), Ok(1_000)),
            (SpeedChoice::Among([Gbps50].into()), [Gbps50].into(), Err(LinkDownReason::NO_COMMON_SPEED)),
            (SpeedChoice::Any, speeds.supported, Ok(25_000)),
        ] {
            ask!(near, set_speed(choice)).unwrap();
            let speeds = ask!(near, speeds()).unwrap();
            assert_eq!(
                (speeds.allowed, speeds.autonegotiation),
                (allowed, !matches!(choice, SpeedChoice::Forced(_)))
            );
            for end in [&mut near, &mut far] {
                assert_eq!(ask!(end, link()).unwrap().speed_mbps, link.ok(), "{choice:?} on {profile}");
                assert_eq!(ask!(end, link_down_reason()), Ok(link.err()));
            }
        }
        assert_lacks(ask!(near, set_speed(SpeedChoice::Forced(Gbps100))), "eth_proto_capability");
        assert_lacks(ask!(near, set_speed(SpeedChoice::Among(Speeds::default()))), "eth_proto_capability");
        near.finish();
        far.finish();
    }
}

#[test]
fn only_a_change_restarts_the_link_and_a_disabled_port_stays_so() {
    let mut station = wired(Profile::Cx4Lx);
    for expected in [&[Event::LinkDown, Event::LinkUp][..], &[]] {
        ask!(station, set_speed(SpeedChoice::Forced(Speed::Gbps10))).unwrap();
        assert_eq!(events(&mut station.device), expected);
        ask!(station, set_fec(Some(Fec::Firecode))).unwrap();
        assert_eq!(events(&mut station.device), expected);
        ask!(station, set_flow_control(FlowControl::Priority { send: 8, obey: 8 })).unwrap();
        assert_eq!(events(&mut station.device), expected);
    }
    assert_eq!(ask!(station, port_counters()).unwrap().link_losses, 3);

    ask!(station, set_port_enabled(false)).unwrap();
    ask!(station, set_speed(SpeedChoice::Any)).unwrap();
    assert_eq!(ask!(station, link_down_reason()), Ok(Some(LinkDownReason::DISABLED)));
    station.finish();
}

#[test]
fn a_change_that_is_dropped_at_any_step_leaves_the_port_enabled() {
    let mut dropped_while_down = 0;
    for steps in 1..1000 {
        let mut station = Station::new(Profile::Cx4Lx, small().late(true));
        station.card.test_wire();
        let finished = {
            let mut change = pin!(station.device.set_speed(SpeedChoice::Forced(Speed::Gbps10)));
            (0..steps).any(|_| {
                station.card.advance(Duration::from_millis(1));
                change.as_mut().step().is_ready()
            })
        };
        station.pass_time();
        dropped_while_down += usize::from(
            station.device.poll().is_some() && !finished && {
                events(&mut station.device).last() == Some(&Event::LinkDown)
            },
        );
        assert!(ask!(station, link()).unwrap().up, "after {steps} steps");
        station.finish();
        if finished {
            return assert_ne!(dropped_while_down, 0);
        }
    }
    panic!("the change never ended");
}

#[test]
fn flow_control_goes_from_any_kind_to_any_other() {
    let kinds = [
        FlowControl::Off,
        FlowControl::Pause { send: true, obey: false },
        FlowControl::Pause { send: false, obey: true },
        FlowControl::Priority { send: 0x81, obey: 0x08 },
        FlowControl::Priority { send: 0, obey: 0xff },
    ];
    let mut station = wired(Profile::Cx4LxRecorded);
    assert_eq!(ask!(station, flow_control()), Ok(FlowControl::Pause { send: true, obey: true }));
    for kind in kinds.iter().flat_map(|&from| kinds.iter().flat_map(move |&to| [from, to])) {
        ask!(station, set_flow_control(kind)).unwrap();
        assert_eq!(ask!(station, flow_control()), Ok(kind));
    }
    station.finish();
}

#[test]
fn both_ends_need_the_same_fec() {
    let (mut near, mut far) = cabled(Profile::Cx4Lx, Profile::Cx5);
    for (code, active) in
        [(None, Fec::ReedSolomon), (Some(Fec::Off), Fec::Off), (Some(Fec::Firecode), Fec::Firecode)]
    {
        ask!(near, set_fec(code)).unwrap();
        assert_eq!(ask!(near, fec()).map(|fec| (fec.configured, fec.active)), Ok((code, Some(active))));
        assert_eq!(ask!(far, fec()).map(|fec| (fec.configured, fec.active)), Ok((None, Some(active))));
    }
    ask!(far, set_fec(Some(Fec::ReedSolomon))).unwrap();
    assert_eq!(ask!(far, fec()).unwrap().configured, Some(Fec::ReedSolomon));
    assert_eq!(ask!(near, link_down_reason()), Ok(Some(LinkDownReason::FEC_MISMATCH)));
    for code in [Fec::LowLatency, Fec::Other { bit: 200 }] {
        assert_lacks(ask!(near, set_fec(Some(code))), "fec_override_cap");
    }
    near.finish();
    far.finish();
}

#[test]
fn each_kind_of_module_tells_its_identity() {
    let mut cmis = vec![0; 256];
    cmis[0] = 0x18;
    cmis[129..190]
        .copy_from_slice(b"\x1b[2J\xff VENDOR    \x01\x02\x03PART-NUMBER-0016R1SERIAL-NUMBER-1624022901");
    let unknown = [&[0x7f][..], &[b'x'; 255]].concat();
    for (profile, memory, kind, oui, texts) in [
        (
            Profile::Cx4LxRecorded,
            None,
            ModuleKind::SFP,
            [2, 2, 0xc9],
            ["MLX SIM", "MODEL-SFP28", "A1", "SIM0000025", "240229"],
        ),
        (
            Profile::Cx5,
            None,
            ModuleKind::QSFP28,
            [2, 2, 0xc9],
            ["MLX SIM", "MODEL-QSFP28", "B2", "SIM0000100", "240229"],
        ),
        (
            Profile::Cx5,
            Some(cmis),
            ModuleKind::QSFP_DD,
            [1, 2, 3],
            [r"\x1b[2J\xff VENDOR", "PART-NUMBER-0016", "R1", "SERIAL-NUMBER-16", "24022901"],
        ),
        (Profile::Cx5, Some(unknown), ModuleKind(0x7f), [0; 3], [""; 5]),
    ] {
        let mut station = Station::new(profile, small());
        if memory.is_some() {
            station.card.set_module(memory);
        }
        let module = ask!(station, module()).unwrap().unwrap();
        let read = [module.vendor, module.part_number, module.revision, module.serial_number, module.date];
        assert_eq!((module.kind, module.vendor_oui), (kind, oui));
        assert_eq!(read.map(|text| text.to_string()), texts);
        station.finish();
    }
}

#[test]
fn any_piece_of_a_module_can_be_read() {
    let mut station = Station::new(Profile::Cx4Lx, small());
    let mut random = fastrand::Rng::with_seed(5);
    let mut memory = vec![0; 640];
    random.fill(&mut memory);
    for (kind, page, lower, upper) in [
        (ModuleKind::SFP, ModulePage::Main(0), 0, 128),
        (ModuleKind::SFP, ModulePage::Diagnostics(0), 256, 384),
        (ModuleKind::QSFP28, ModulePage::Main(3), 0, 512),
    ] {
        memory[0] = kind.0;
        station.card.set_module(Some(memory.clone()));
        let expected = [&memory[lower..][..128], &memory[upper..][..128]].concat();
        let pieces = (0..30).map(|_| random.usize(..256)).collect::<Vec<_>>();
        for (offset, end) in
            pieces.into_iter().map(|offset| (offset, random.usize(offset..=256))).chain([(0, 256), (9, 9)])
        {
            let mut read = vec![0; end - offset];
            ask!(station, read_module(page, offset as u8, &mut read)).unwrap();
            assert_eq!(read, expected[offset..end], "{page:?} from {offset}");
        }
    }
    assert_eq!(
        ask!(station, read_module(ModulePage::Main(4), 128, &mut [0])),
        Err(Error::Module(ModuleAccess::NO_RESPONSE))
    );
    let too_long = ask!(station, read_module(ModulePage::Main(0), 250, &mut [0; 7]));
    assert!(matches!(too_long, Err(Error::OutOfRange { requested: 7, maximum: 6, .. })), "{too_long:?}");
    station.finish();
}

#[test]
fn a_module_that_leaves_or_fails_takes_the_link_down_and_says_why() {
    let mut station = wired(Profile::Cx4Lx);
    let (memory, module) = (station.card.module(), |state, fault| Event::Module { state, fault });
    station.card.set_module(None);
    assert_eq!(events(&mut station.device), [module(ModuleState::UNPLUGGED, None), Event::LinkDown]);
    assert_eq!((ask!(station, module()), ask!(station, module_temperature())), (Ok(None), Ok(None)));
    assert_eq!(ask!(station, link_down_reason()), Ok(Some(LinkDownReason::NO_MODULE)));

    station.card.set_module(memory);
    assert_eq!(events(&mut station.device), [module(ModuleState::PLUGGED, None), Event::LinkUp]);
    station.card.unplug();
    assert_eq!(ask!(station, link_down_reason()), Ok(Some(LinkDownReason::NO_PARTNER)));

    station.card.fail_module(ModuleFault::BUS_STUCK);
    assert_eq!(
        events(&mut station.device),
        [Event::LinkDown, module(ModuleState::ERROR, Some(ModuleFault::BUS_STUCK))]
    );
    assert_eq!(ask!(station, module()), Err(Error::Module(ModuleAccess::I2C_ERROR)));
    let reason = ask!(station, link_down_reason()).unwrap().unwrap();
    assert_eq!(reason.to_string(), "the module's memory cannot be read");
    station.finish();
}

#[test]
fn temperatures_are_signed_and_too_much_heat_is_an_event() {
    let mut station = Station::new(Profile::Cx4Lx, small());
    let hot = Event::Overheating { chip: true, module: false };
    for (eighths, millicelsius, event) in
        [(-41, -5_125, None), (840, 105_000, None), (841, 105_125, Some(hot))]
    {
        station.card.set_temperature(eighths);
        let reading = ask!(station, temperature()).unwrap();
        assert_eq!((reading.millicelsius, reading.critical_millicelsius), (millicelsius, Some(105_000)));
        assert_eq!(station.device.poll(), event);
    }
    assert_eq!(ask!(station, module_temperature()).unwrap().unwrap().millicelsius, 36_500);
    let mut memory = station.card.module().unwrap();
    memory[256 + 96] = 90;
    station.card.set_module(Some(memory));
    assert_eq!(events(&mut station.device)[1..], [Event::Overheating { chip: false, module: true }]);
    station.finish();
}

#[test]
fn a_function_names_what_it_lacks_without_a_refused_command() {
    let mut old = Station::new(Profile::Cx4LxRecorded, small());
    assert_lacks(ask!(old, fec()), "PCAM");
    assert_lacks(ask!(old, set_fec(None)), "PCAM");
    assert_lacks(ask!(old, link_down_reason()), "pcam_reg");
    assert_lacks(ask!(old, temperature()), "MCAM");
    assert_lacks(ask!(old, module_temperature()), "MCAM");
    assert_eq!(ask!(old, port_counters()).unwrap().corrected_bits, None);
    old.finish();

    let mut guest = Station::new(Profile::Cx4LxVf, small());
    assert_lacks(ask!(guest, set_speed(SpeedChoice::Any)), "virtual function");
    assert_lacks(ask!(guest, set_flow_control(FlowControl::Off)), "virtual function");
    assert_lacks(ask!(guest, set_fec(None)), "virtual function");
    assert_lacks(ask!(guest, module()), "virtual function");
    assert_lacks(ask!(guest, link_down_reason()), "virtual function");
    guest.finish();
}

#[test]
fn the_counters_count_each_kind_of_frame() {
    for profile in ETHERNET {
        let mut station = Station::new(profile, small());
        let wire = station.card.test_wire();
        station
            .device
            .steer(&station.rx, mlx_core::ethernet::Filter::new().all_multicast(true))
            .on(&station.card)
            .unwrap();
        let (own, other, group, all) =
            (station.card.mac(), [2, 9, 9, 9, 9, 9], [1, 0, 0x5e, 0, 0, 1], [0xff; 6]);
        [own, own, own, all, all].iter().for_each(|&to| wire.inject(&frame_to(to, 100, 0)));
        wire.inject(&frame_to(own, 1600, 0));
        (0..4).for_each(|_| station.card.receive_damaged());
        [other, group, group].iter().for_each(|&to| station.send(&frame_to(to, 200, 0)));

        let port = ask!(station, port_counters()).unwrap();
        let flows =
            [port.received, port.sent].map(|flow| (flow.frames, flow.bytes, flow.multicast, flow.broadcast));
        assert_eq!(flows, [(5, 5 * 104, 0, 2), (3, 3 * 204, 2, 0)], "{profile}");
        assert_eq!((port.too_long, port.checksum_errors, port.link_losses), (1, 4, 0));

        let vport = ask!(station, vport_counters()).unwrap();
        let count = |frames, length| Count { frames, bytes: frames * length };
        let flows = [vport.received, vport.sent].map(|flow| [flow.unicast, flow.multicast, flow.broadcast]);
        assert_eq!(
            flows,
            [[3, 0, 2].map(|frames| count(frames, 100)), [1, 2, 0].map(|frames| count(frames, 200))]
        );
        station.finish();
    }
}

#[test]
fn frames_that_find_no_buffer_are_counted() {
    for profile in ETHERNET {
        let mut station = wired(profile);
        assert_eq!(ask!(station, out_of_buffer()), Ok(0));
        (0..100).for_each(|seed| station.card.receive(&frame_to(station.card.mac(), 60, seed)));
        assert_eq!((station.receive().len(), ask!(station, out_of_buffer())), (64, Ok(36)), "{profile}");
        station.finish();
    }
}

/// Waiting for counters in the packet loop cost Snabb packets: github.com/snabbco/snabb/commit/22af8471f.
#[test]
fn frames_keep_arriving_while_slow_counters_are_read() {
    let mut station = Station::new(Profile::Cx4Lx, small().late(true));
    station.card.test_wire();
    let Station { card, device, rx, burst, .. } = &mut station;
    let mut arrived = 0;
    let (before, dropped) = {
        let mut reading = pin!(async { (device.port_counters().await, device.out_of_buffer().await) });
        loop {
            let now = card.now();
            for _ in 0..32 {
                let frame = frame(60, arrived);
                card.receive(&frame);
                assert_eq!(rx.receive(burst), Ok(1));
                assert_eq!(burst.iter().map(crate::bench_top::bytes).collect::<Vec<_>>(), [frame]);
                burst.clear();
                arrived += 1;
            }
            if let Poll::Ready((port, dropped)) = reading.as_mut().step() {
                break (port.unwrap().received.frames, dropped);
            }
            // A command takes 150 µs, and each look at the clock a little.
            assert!(card.now() - now < Duration::from_micros(100), "a step waited");
            assert!(arrived < 100_000, "the reading never ended");
        }
    };
    // Each command alone outlasts the ring of 64.
    assert!(64 < before && before + 64 < arrived, "{before} of {arrived}");
    assert_eq!(dropped, Ok(0));
    station.finish();
}

#[test]
fn a_queue_that_the_card_gives_up_is_named() {
    let mut station = Station::new(Profile::Cx4LxRecorded, small());
    for (kind, queue) in
        [(ObjectKind::SendQueue, station.tx.id()), (ObjectKind::ReceiveQueue, station.rx.id())]
    {
        let object = station.card.live_objects().into_iter().find(|object| object.kind == kind).unwrap();
        assert!(station.card.fail_queue(object));
        assert_eq!(events(&mut station.device), [Event::QueueFailed { queue }]);
    }
    station.finish();
}

#[test]
fn each_input_of_a_shared_ring_on_a_shared_completion_queue_is_counted_and_named() {
    let mut station = wired(Profile::Cx4Lx);
    let Station { card, device, pool, .. } = &mut station;
    let completions = device.create_completion_queue(CompletionConfig::new(2, 64)).on(card).unwrap();
    let config = ReceiveConfig::new().depth(64).share(&completions);
    let tx = device.create_send_queue(pool, SendConfig::new().depth(64).share(&completions));
    let tx = tx.on(card).unwrap();
    let rx = device.create_shared_receive_queue(pool, config, 2).on(card).unwrap();
    device.steer(rx.input(1).unwrap(), Filter::new()).on(card).unwrap();
    (0..70).for_each(|seed| card.receive(&frame_to(card.mac(), 60, seed)));
    assert_eq!(device.out_of_buffer().on(card), Ok(6));

    let kinds = [ObjectKind::SendQueue, ObjectKind::ReceiveQueue, ObjectKind::ReceivePool];
    for (kind, queue) in kinds.into_iter().zip([tx.id(), rx.id(), rx.id()]) {
        let objects = card.live_objects().into_iter().filter(|object| object.kind == kind);
        assert!(card.fail_queue(objects.max_by_key(|object| object.number).unwrap()));
        assert_eq!(events(device), [Event::QueueFailed { queue }]);
    }
    drop((completions, tx, rx));
    station.finish();
}

#[test]
fn page_requests_are_told_but_push_out_no_other_event() {
    let mut station = wired(Profile::Cx4Lx);
    for count in [5, -3] {
        station.card.request_pages(count);
        ask!(station, settle()).unwrap();
        assert_eq!(events(&mut station.device), [Event::PagesRequested { count }]);
    }
    station.card.unplug();
    for _ in 0..20 {
        station.card.request_pages(1);
        ask!(station, settle()).unwrap();
    }
    assert_eq!(events(&mut station.device), [Event::LinkDown]);
    station.finish();
}

#[test]
fn only_events_that_firmware_has_are_asked_for() {
    for (profile, optional) in [(Profile::Cx4LxRecorded, 0), (Profile::Cx4Lx, 1 << 0x16 | 1 << 0x17)] {
        let card = Card::with_options(profile, small());
        let _device = open(&card);
        let create = card.commands().into_iter().find(|command| command.opcode == Opcode::CREATE_EQ).unwrap();
        let mask = u64::from_be_bytes(*create.input[0x58..].first_chunk().unwrap());
        let of_queue_pairs = if cfg!(feature = "rdma") { 0b1111 << 0x10 | 1 << 1 | 1 << 7 } else { 0 };
        assert_eq!(mask, 1 << 4 | 1 << 5 | 1 << 9 | 1 << 0xb | optional | of_queue_pairs, "{profile}");
    }
}

#[test]
fn a_port_that_trusts_dscp_gets_the_ip_header_inline() {
    let mut packet = frame(100, 1);
    packet[12..24].copy_from_slice(&[8, 0, 0x45, 0xb8, 0, 86, 0, 0, 0, 0, 64, 253]);
    for (profile, mode) in
        [(Profile::Cx4Lx, InlineMode::IP), (Profile::Cx4, InlineMode::IP), (Profile::Cx5, InlineMode::NONE)]
    {
        let card = Card::with_options(profile, small());
        card.trust_dscp();
        let mut station = Station::on(card.hal(), card, 1500, PoolConfig::new(512)).looped();
        assert_eq!(station.device.info().inline_mode, mode);
        station.send(&packet);
        assert_eq!(station.receive(), [packet.clone()], "{profile}");
        station.finish();
    }

    // The model refuses the send of a driver that has not noticed.
    let mut station = Station::new(Profile::Cx4Lx, small()).looped();
    station.card.trust_dscp();
    station.send(&packet);
    assert_eq!(station.receive(), Vec::<Vec<u8>>::new());
}

#[test]
fn a_flapping_link_hides_no_other_event_and_says_what_was_merged() {
    let mut station = wired(Profile::Cx4Lx);
    station.card.inject(mlx_sim::Fault::FirmwareWarning(mlx_core::regs::init::HealthSyndrome::HIGH_TEMP_ERR));
    station.pass_time();
    ask!(station, settle()).unwrap();
    for enabled in [false, true].repeat(50) {
        ask!(station, set_port_enabled(enabled)).unwrap();
        station.pass_time();
    }
    let seen = events(&mut station.device);
    let [Event::EventsMerged { count }, Event::FirmwareWarning(_), changes @ ..] = &seen[..] else {
        panic!("{seen:?}")
    };
    assert_eq!((*count as usize + changes.len(), changes.last()), (100, Some(&Event::LinkUp)));
    station.finish();
}

#[test]
fn a_full_ring_of_events_is_reported() {
    let mut station = wired(Profile::Cx4Lx);
    (0..5000).for_each(|_| station.card.set_temperature(i16::MAX));
    assert!(events(&mut station.device).contains(&Event::EventsLost));
}
