//! Receive rings whose requests have several buffers.

use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::ReceiveConfig;
use mlx_sim::{Card, Profile};

use crate::bench_top::{On, Station, frame, open, small};

#[test]
fn a_default_queue_holds_no_more_buffers_for_a_jumbo_mtu() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let mut device = open(&card);
    for (config, depth, held) in [
        (ReceiveConfig::new(), 1024, 1024),
        (ReceiveConfig::new().mtu(9000), 128, 640),
        (ReceiveConfig::new().lro(65_536), 32, 1024),
        (ReceiveConfig::new().mtu(9000).depth(512), 512, 2560),
    ] {
        let pool = device.create_pool(PoolConfig::new(4096)).unwrap();
        let rx = device.create_receive_queue(&pool, config).on(&card).unwrap();
        assert_eq!((rx.depth(), rx.posted(), 4096 - pool.available()), (depth, depth, held));
    }
}

/// The smaller pools cannot fill the ring, and would be stuck in the requests that short frames leave behind.
#[test]
fn frames_of_any_length_arrive_whole_from_a_pool_of_any_size() {
    let mut random = fastrand::Rng::with_seed(17);
    for (buffers, coherent) in [(5, true), (6, false), (23, true), (64 * 5, false), (512, true)] {
        let card = Card::with_options(Profile::Cx4Lx, small().coherent_packets(coherent));
        let mut station = Station::on(card.hal(), card, 9000, PoolConfig::new(buffers));
        let wire = station.card.test_wire();
        station.pass_time();
        for round in 0..150 {
            station.rx.refill(&mut station.burst).unwrap();
            assert_eq!(station.rx.posted(), (buffers / 5).min(64), "{buffers} buffers, round {round}");
            let frames: Vec<_> = (0..random.usize(1..=station.rx.posted().min(20)))
                .map(|_| {
                    let lengths = [60, 60, 60, 2048, 2049, 4096, 9014, random.usize(60..9014)];
                    frame(lengths[random.usize(..8)], random.u64(..))
                })
                .collect();
            frames.iter().for_each(|frame| wire.inject(frame));
            assert_eq!(station.receive(), frames);
        }
        station.finish();
    }
}
