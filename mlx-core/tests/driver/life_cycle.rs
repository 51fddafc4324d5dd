//! Bring-up, firmware's pages and teardown.

use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig};
use mlx_core::regs::{Opcode, Status};
use mlx_core::{CommandObserver, CommandRecord, Config, Device, Error, EventQueueConfig, Stage};
use mlx_sim::{Card, Options, Profile};

use crate::bench_top::{ETHERNET, On, Station, assert_clean, open, small};
use crate::unreliable::{Switches, Unreliable};

#[test]
fn every_profile_comes_up_and_leaves_nothing_behind() {
    for &profile in Profile::ETHERNET {
        for late in [false, true] {
            let station = Station::new(profile, Options::new().late(late));
            let info = station.device.info();
            assert_eq!(info.mac.0, station.card.mac());
            assert_eq!(info.is_physical(), !profile.is_virtual_function(), "{profile}");
            assert_eq!(info.embedded_cpu, matches!(profile, Profile::BlueField | Profile::BlueFieldDpu));
            assert_eq!(station.device.firmware_pages(), station.card.pages_held());
            station.finish();
        }
    }
}

#[test]
fn the_recorded_card_reports_its_identity() {
    let card = Card::new(Profile::Cx4LxRecorded);
    let device = open(&card);
    assert_eq!(device.info().firmware.to_string(), "14.12.1220");
    assert_eq!(&device.info().board_id, b"MT_2430110027\0\0\0");
    assert_eq!(device.info().max_mtu, 9978);
}

#[test]
fn stepping_goes_through_the_stages_in_order_without_waiting() {
    let card = Card::with_options(Profile::Cx4Lx, Options::new().late(true));
    let mut bring_up = Device::open(card.hal(), Config::new());
    let mut stages = vec![bring_up.stage()];
    let device = loop {
        let before = card.now();
        let step = bring_up.step();
        assert!(card.now() - before < Duration::from_millis(1), "{:?} waited", bring_up.stage());
        stages.push(bring_up.stage());
        if let Poll::Ready(device) = step {
            break device.unwrap();
        }
        card.advance(Duration::from_millis(1));
    };
    stages.dedup();
    assert!(stages.is_sorted(), "{stages:?}");
    assert_eq!((stages[0], stages[stages.len() - 1], stages.len()), (Stage::Reset, Stage::EnablePort, 36));
    assert!(matches!(bring_up.step(), Poll::Ready(Err(Error::AlreadyFinished))));

    let mut teardown = device.close();
    assert!((0..1_000_000).any(|_| teardown.step() == Poll::Ready(Ok(()))));
    assert_clean(&card);
}

/// Firmware that asks for a negative count: github.com/snabbco/snabb/commit/5c3cd679d.
#[test]
fn start_up_takes_negative_zero_and_large_page_counts() {
    for (boot, init, held) in [(-3, -1, 0), (0, 0, 0), (6, 12_868, 12_874), (1, 512, 513)] {
        let card = Card::with_options(Profile::Cx4Lx, Options::new().boot_pages(boot).init_pages(init));
        let device = open(&card);
        assert_eq!(card.pages_held(), held);
        device.close().on(&card).unwrap();
        assert_clean(&card);
    }
}

#[test]
fn later_page_requests_are_served_both_ways() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let mut device = open(&card);
    let mut expected = card.pages_held() as i32;
    for change in [1500, -700, 3, -803, 1] {
        card.request_pages(change);
        let events: Vec<_> = (0..100).filter_map(|_| device.poll()).collect();
        assert_eq!(events, [mlx_core::Event::PagesRequested { count: change }]);
        expected += change;
        assert_eq!((card.pages_held() as i32, device.firmware_pages() as i32), (expected, expected));
    }
    device.close().on(&card).unwrap();
    assert_clean(&card);
}

#[test]
fn a_command_that_waits_for_pages_gets_them() {
    let mut station = Station::new(Profile::Cx4Lx, small().late(true));
    let held = station.card.pages_held();
    station.card.stall_for_pages(9);
    station.device.set_mtu(1400).on(&station.card).unwrap();
    assert_eq!(station.card.pages_held(), held + 9);
    station.finish();
}

#[test]
fn pages_that_return_a_few_at_a_time_all_return() {
    Station::new(Profile::Cx4Lx, small().reclaim_limit(3)).finish();
}

#[test]
fn a_card_that_another_driver_left_running_is_taken_over() {
    for profile in ETHERNET {
        let station = Station::new(profile, small());
        let card = station.card.clone();
        std::mem::forget(station);
        open(&card).close().on(&card).unwrap();
        assert_eq!((card.violations(), card.live_objects()), (vec![], vec![]));
    }
}

#[test]
fn the_observer_sees_each_command_as_the_card_did() {
    struct Recorder(Mutex<Vec<(Vec<u8>, Vec<u8>)>>);

    impl CommandObserver for Recorder {
        fn observe(&self, record: &mut CommandRecord<'_>) {
            self.0.lock().unwrap().push((record.input().collect(), record.output().collect()));
        }
    }

    static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));
    let card = Card::new(Profile::Cx4Lx);
    Device::open(card.hal(), Config::new().observer(&RECORDER)).on(&card).unwrap().close().on(&card).unwrap();
    let seen_by_card: Vec<_> =
        card.commands().into_iter().map(|command| (command.input, command.output)).collect();
    assert!(*RECORDER.0.lock().unwrap() == seen_by_card);
}

#[test]
fn a_raw_command_gets_its_reply_or_its_refusal() {
    let card = Card::with_options(Profile::Cx4LxRecorded, small());
    let mut device = open(&card);
    let (mut input, mut output) = ([0; 16], [0xee; 272]);
    input[..2].copy_from_slice(&Opcode::QUERY_ADAPTER.0.to_be_bytes());
    // SAFETY: the command only reads.
    unsafe { device.execute(&input, &mut output) }.on(&card).unwrap();
    assert_eq!(&output[256..269], b"MT_2430110027");

    input[..2].copy_from_slice(&[0x7f, 0xff]);
    // SAFETY: there is no such command.
    let error = unsafe { device.execute(&input, &mut output) }.on(&card).unwrap_err();
    assert!(
        matches!(error, Error::Refused { opcode: Opcode(0x7fff), status: Status::BAD_OPCODE, .. }),
        "{error}"
    );
    assert_eq!(output[0], Status::BAD_OPCODE.0);
}

#[test]
fn the_memory_worked_out_beforehand_is_enough_and_close() {
    for (depth, mtu, queues) in [(64, 1500, 1), (1024, 9000, 3), (32_768, 1500, 1)] {
        let (card, switches) = (Card::new(Profile::Cx4Lx), Switches::default());
        let config = Config::new().mtu(mtu).firmware_memory_limit(52 << 20);
        let (buffers, events) = (PoolConfig::new(300), EventQueueConfig::new(1));
        let (send, receive) = (SendConfig::new().depth(depth), ReceiveConfig::new().depth(depth));
        let mut needs =
            config.memory().plus(buffers.memory(64)).plus(events.memory()).plus(Burst::memory(32));

        let mut device = Device::open(switches.hal(&card), config).on(&card).unwrap();
        let pool = device.create_pool(buffers).unwrap();
        let _kept = (pool.burst(32).unwrap(), device.create_event_queue(events).on(&card).unwrap());
        let mut kept = Vec::new();
        for _ in 0..queues {
            let rx = device.create_receive_queue(&pool, receive).on(&card).unwrap();
            device.steer(&rx, Filter::new().all_multicast(true).promiscuous(true)).on(&card).unwrap();
            kept.push((rx, device.create_send_queue(&pool, send).on(&card).unwrap()));
            needs = needs.plus(send.memory()).plus(receive.memory(&buffers, mtu));
        }
        device.close().on(&card).unwrap();

        let used = switches.get();
        let private = needs.private + size_of::<Unreliable>();
        assert_eq!(used.packets.peak, needs.packets);
        for (used, planned) in [(used.coherent.peak, needs.coherent), (used.private.peak, private)] {
            assert!((used..2 * used).contains(&planned), "{used} bytes used, {planned} planned");
        }
    }
}
