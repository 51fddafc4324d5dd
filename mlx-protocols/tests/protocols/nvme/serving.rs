//! What works while nothing breaks.

use std::time::Duration;

use mlx_core::rdma::RdmaError;
use mlx_protocols::nvme::{Ending, TargetEvent};

use super::*;
use crate::support::{NEAR, with_nodes};

#[test]
fn every_byte_arrives_and_an_idle_disk_stays_connected() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        let host = async {
            let mut disk = open(near).await.unwrap();
            let geometry = *disk.geometry();
            assert_eq!((geometry.block_size, geometry.blocks, geometry.most_bytes), (512, BLOCKS, 16 << 10));
            write_and_read(&mut disk, near, &store, 7, |_| {}).await;
            rig.pace.set(Duration::from_millis(200));
            let start = near.now();
            while near.now() < start + Duration::from_secs(90) {
                disk.serve(near).await.unwrap();
                turn().await;
            }
            assert_eq!((disk.trouble(), disk.reconnections()), (None, 0));
            disk.close(near).await.unwrap();
            turn().await;
        };
        rig.run(host, serve(&mut target, far));
        let left = TargetEvent::Left { host: name(HOST), ending: Ending::Link(Error::Disconnected) };
        let events = Vec::from_iter(std::iter::from_fn(|| target.next_event()));
        assert_eq!(events, [TargetEvent::Admitted { host: name(HOST), from: NEAR.into() }, left]);
    });
}

#[test]
fn fua_a_flush_and_a_shutdown_reach_the_medium_and_a_failed_flush_is_never_forgotten() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        let host = async {
            let mut disk = open(near).await.unwrap();
            disk.write(near, 1, filled(near, &[1; BLOCK])).await.unwrap();
            assert_eq!(store.medium(1, BLOCK), [1; BLOCK]);
            disk.run(near, Io::write_cached(1, filled(near, &[2; BLOCK]))).await.result.unwrap();
            assert_eq!(store.medium(1, BLOCK), [1; BLOCK]);
            disk.run(near, Io::flush()).await.result.unwrap();
            assert_eq!(store.medium(1, BLOCK), [2; BLOCK]);
            disk.run(near, Io::write_cached(1, filled(near, &[3; BLOCK]))).await.result.unwrap();
            disk.close(near).await.unwrap();
            assert_eq!(store.medium(1, BLOCK), [3; BLOCK]);

            let mut disk = open(near).await.unwrap();
            store.0.borrow_mut().fails = true;
            assert_status(disk.read(near, 0, filled(near, &[0; BLOCK])).await, 0x281);
            assert_status(disk.run(near, Io::flush()).await.result, 0x280);
            store.0.borrow_mut().fails = false;
            assert_status(disk.run(near, Io::flush()).await.result, 0x280);
            assert_status(disk.write(near, 0, filled(near, &[0; BLOCK])).await, 0x280);
            assert!(disk.close(near).await.is_err());
        };
        rig.run(host, serve(&mut target, far));
        assert_eq!(rig.alone(target.close(far)), Err(StoreError::Medium));
    });
}

#[test]
fn only_the_named_hosts_subsystem_and_namespace_are_served() {
    with_nodes(|rig, near, far| {
        let hosts = [name(HOST)];
        let mut target = Target::new(far, config(Hosts::Only(&hosts)), Shared::new()).unwrap();
        let host = async {
            let mut open = async |initiator| Disk::open(near, initiator, DiskConfig::new()).await;
            assert_status(open(initiator(SUBSYSTEM, 1, "nqn.2026-01.example:hos")).await, 0x184);
            assert_status(open(initiator("other", 1, HOST)).await, 0x182);
            assert_status(open(initiator(SUBSYSTEM, 2, HOST)).await, 0xb);
            let elsewhere = Initiator::new((FAR, 9).into(), name(SUBSYSTEM), 1, name(HOST));
            assert!(matches!(open(elsewhere).await, Err(Error::Rejected { .. })));
            let mut disks = Vec::new();
            for _ in 0..3 {
                disks.push(open(initiator(SUBSYSTEM, 1, HOST)).await.unwrap());
            }
            // All six places are taken.
            assert_status(open(initiator(SUBSYSTEM, 1, HOST)).await, 6);
        };
        rig.run(host, serve(&mut target, far));
    });
}

#[test]
fn an_impossible_io_is_refused_with_its_buffer() {
    with_nodes(|rig, near, far| {
        let foreign = far.buffer(BLOCK).unwrap();
        let (mut target, _) = target(far);
        let host = async {
            let mut disk = open(near).await.unwrap();
            for (block, bytes) in [(0, 100), (0, 32 << 10), (BLOCKS - 1, 2 * BLOCK), (u64::MAX, BLOCK)] {
                let refused = disk.submit(Io::read(block, near.buffer(bytes).unwrap())).unwrap_err();
                assert!(matches!(refused.error, Error::Invalid(_)) && refused.returned.buffer.is_some());
            }
            let done = disk.run(near, Io::read(0, foreign)).await;
            assert_eq!((done.result, done.buffer.is_some()), (Err(RdmaError::WrongDomain.into()), true));
            (0..32).for_each(|_| disk.submit(Io::flush()).unwrap());
            assert_eq!(disk.submit(Io::flush()).unwrap_err().error, RdmaError::Full.into());
            for _ in 0..32 {
                next_done(&mut disk, near).await.result.unwrap();
            }
            assert_eq!(disk.reconnections(), 0);
        };
        rig.run(host, serve(&mut target, far));
    });
}
