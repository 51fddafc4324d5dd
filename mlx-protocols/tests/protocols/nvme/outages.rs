//! Lost packets, pulled cables, and cards and targets that start again.

use std::time::Duration;

use mlx_core::rdma::Buffer;
use mlx_core::regs::init::HealthSyndrome;
use mlx_protocols::nvme::{Ending, TargetEvent};
use mlx_sim::{Fault, Impairment};

use super::*;
use crate::support::with_nodes;

const QUICK: Duration = Duration::from_millis(50);

#[test]
fn a_lossy_wire_changes_no_byte() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        rig.pace.set(QUICK);
        for (card, seed) in [(&rig.near, 1), (&rig.far, 2)] {
            card.impair(Impairment::seeded(seed).loss(0.02).duplication(0.02).reordering(0.02));
        }
        let host = async {
            let mut disk = open(near).await.unwrap();
            write_and_read(&mut disk, near, &store, 3, |_| {}).await;
        };
        rig.run(host, serve(&mut target, far));
    });
}

#[test]
fn writes_and_reads_cross_a_pulled_cable() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        rig.pace.set(QUICK);
        let back = std::cell::Cell::new(None);
        let host = async {
            let mut disk = open(near).await.unwrap();
            let pull = |ended| {
                if matches!(ended, 40 | 170) {
                    rig.unplug();
                    back.set(Some(rig.far.now() + Duration::from_secs(40)));
                }
            };
            write_and_read(&mut disk, near, &store, 5, pull).await;
            assert_eq!(disk.reconnections(), 2);
        };
        rig.run(host, async {
            loop {
                if back.get().is_some_and(|back| far.now() > back) {
                    back.set(None);
                    rig.plug();
                }
                target.serve(far).await.unwrap();
                turn().await;
            }
        });
    });
}

#[test]
fn a_lost_write_is_held_until_its_controllers_id_returns_or_its_time_is_up() {
    type Make = fn(u64, Buffer) -> Io;
    let cases: [(Make, _, _); 3] =
        [(Io::read, false, 0..5), (Io::write, true, 0..5), (Io::write, false, 70..75)];
    for (make, id_returns, seconds) in cases {
        with_nodes(|rig, near, far| {
            let (mut target, _) = target(far);
            rig.pace.set(QUICK);
            let host = async {
                let other = if id_returns { None } else { Some(open(near).await.unwrap()) };
                let mut disk = open(near).await.unwrap();
                if let Some(with_lower_id) = other {
                    with_lower_id.close(near).await.unwrap();
                }
                rig.unplug();
                disk.submit(make(0, filled(near, &[1; BLOCK]))).unwrap();
                while disk.trouble().is_none() {
                    disk.serve(near).await.unwrap();
                    turn().await;
                }
                rig.plug();
                let (start, mut was_held) = (near.now(), false);
                while disk.trouble().is_some() {
                    disk.serve(near).await.unwrap();
                    was_held |= disk.trouble() == Some(Error::StrayWrite);
                    turn().await;
                }
                let waited = (near.now() - start).as_secs();
                assert!(seconds.contains(&waited) && was_held == (waited >= 70), "{waited} s, {was_held}");
                next_done(&mut disk, near).await.result.unwrap();
                disk.close(near).await.unwrap();
            };
            rig.run(host, serve(&mut target, far));
        });
    }
}

#[test]
fn closing_tells_of_a_write_that_the_target_may_still_be_at() {
    for has_failed in [false, true] {
        with_nodes(|rig, near, far| {
            let (mut target, _) = target(far);
            rig.pace.set(QUICK);
            let host = async {
                let mut disk = open(near).await.unwrap();
                rig.unplug();
                disk.submit(Io::write(0, filled(near, &[1; BLOCK]))).unwrap();
                if has_failed {
                    next_done(&mut disk, near).await.result.unwrap_err();
                }
                assert_eq!(disk.close(near).await, Err(Error::StrayWrite));
            };
            rig.run(host, serve(&mut target, far));
        });
    }
}

#[test]
fn writes_and_reads_cross_the_recovery_of_either_card() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        rig.pace.set(QUICK);
        let host = async {
            let mut disk = open(near).await.unwrap();
            let crash = |ended| match ended {
                10 | 140 => rig.near.inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR)),
                80 | 210 => rig.far.inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR)),
                _ => {}
            };
            write_and_read(&mut disk, near, &store, 9, crash).await;
            // A crash shows only at the next look at the card's health, and data may move until then.
            while disk.reconnections() < 4 {
                disk.read(near, 0, filled(near, &[0; BLOCK])).await.unwrap();
            }
        };
        rig.run(host, serve(&mut target, far));
        assert_eq!((near.generation(), far.generation()), (2, 2));
    });
}

#[test]
fn a_command_that_firmware_never_answers_leads_to_a_recovery() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        rig.pace.set(QUICK);
        let host = async {
            let mut disk = open(near).await.unwrap();
            rig.near.inject(Fault::HungCommand);
            // The queue pair's reset is the next command.
            rig.far.inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR));
            while disk.reconnections() == 0 {
                let read = disk.read(near, 0, filled(near, &[0; BLOCK])).await.unwrap();
                assert!(*read == store.medium(0, BLOCK));
            }
        };
        rig.run(host, serve(&mut target, far));
        assert_eq!(near.generation(), 1);
    });
}

#[test]
fn without_a_cable_an_io_fails_in_time_and_the_target_lets_the_host_go() {
    with_nodes(|rig, near, far| {
        let (mut target, store) = target(far);
        rig.pace.set(QUICK);
        let host = async {
            let config = DiskConfig::new().patience(Duration::from_secs(30));
            let mut disk = Disk::open(near, initiator(SUBSYSTEM, 1, HOST), config).await.unwrap();
            rig.unplug();
            let start = near.now();
            let done = disk.run(near, Io::write(0, filled(near, &[1; BLOCK]))).await;
            assert!(done.result.is_err() && done.buffer.is_some(), "{done:?}");
            assert!((30..=52).contains(&(near.now() - start).as_secs()));
            disk
        };
        let mut disk = rig.run(host, serve(&mut target, far));
        let last = std::iter::from_fn(|| target.next_event()).last();
        assert_eq!(last, Some(TargetEvent::Left { host: name(HOST), ending: Ending::Silent }));

        rig.plug();
        let buffer = rig.run(disk.read(near, 0, filled(near, &[0; BLOCK])), serve(&mut target, far)).unwrap();
        assert!(*buffer == store.medium(0, BLOCK) && *buffer != [1; BLOCK]);
    });
}

#[test]
fn a_target_that_comes_back_is_not_believed_about_its_cache_or_its_identity() {
    with_nodes(|rig, near, far| {
        rig.pace.set(QUICK);
        let restart = |mut old: Target<'_>, far: &mut Node<'_>, config| {
            rig.alone(old.close(far)).unwrap();
            Target::new(far, config, Shared::new()).unwrap()
        };
        let (mut target, _) = target(far);
        let mut disk = rig.run(open(near), serve(&mut target, far)).unwrap();
        let write = Io::write_cached(0, filled(near, &[1; BLOCK]));
        rig.run(disk.run(near, write), serve(&mut target, far)).result.unwrap();

        let mut target = restart(target, far, config(Hosts::Any));
        let flushes = async {
            (0..2).for_each(|_| disk.submit(Io::flush()).unwrap());
            let both = [next_done(&mut disk, near).await.result, next_done(&mut disk, near).await.result];
            (both, disk.run(near, Io::flush()).await.result)
        };
        assert_eq!(rig.run(flushes, serve(&mut target, far)), ([Err(Error::Unflushed); 2], Ok(())));

        let mut target = restart(target, far, config(Hosts::Any).uuid([7; 16]));
        let write = disk.write(near, 0, filled(near, &[1; BLOCK]));
        assert_eq!(rig.run(write, serve(&mut target, far)).err(), Some(Error::Changed));
        assert_ne!(target.store().medium(0, BLOCK), [1; BLOCK]);
    });
}

#[test]
fn a_card_that_is_gone_fails_every_io() {
    with_nodes(|rig, near, far| {
        let (mut target, _) = target(far);
        rig.pace.set(QUICK);
        let host = async {
            let mut disk = open(near).await.unwrap();
            rig.near.inject(Fault::Removal);
            assert!(disk.read(near, 0, filled(near, &[0; BLOCK])).await.is_err());
            rig.near.heal();
            disk.read(near, 0, filled(near, &[0; BLOCK])).await.unwrap();
        };
        rig.run(host, serve(&mut target, far));
    });
}
