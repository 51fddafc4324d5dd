//! Regions of every shape, fast registration, and the lifetime of what a peer can write.

use mlx_core::hal::{DmaKind, Hal};
use mlx_core::rdma::{
    Access, CompletionSyndrome, Extent, Outcome, QueuePairConfig, RdmaError, RemoteRegion, Request,
};
use mlx_core::{Error, QueueError};
use mlx_sim::{Card, Profile};

use crate::rig::{Node, On, assert_clean, cause, contents, message, on_each_link, on_roce, pattern, small};

#[test]
fn memory_is_copied_at_every_alignment() {
    on_roce(|rig| {
        let (mut memory, mut expected) = (rig.a.device.create_memory(40).unwrap(), [0; 40]);
        for (offset, length) in
            (0..=40).flat_map(|offset| (0..=40 - offset).map(move |length| (offset, length)))
        {
            let (bytes, mut back) = (pattern(length, offset as u64), vec![0; length]);
            memory.write(offset, &bytes).unwrap();
            expected[offset..][..length].copy_from_slice(&bytes);
            memory.read(offset, &mut back).unwrap();
            assert_eq!((back, contents(&memory)), (bytes, expected.to_vec()));
        }
        assert!(memory.write(40, &[0]).is_err() && memory.read(usize::MAX, &mut [0; 2]).is_err());
        assert!(memory.part(1, 40).is_err());
    });
}

#[test]
fn a_scattered_unaligned_region_is_one_run_of_bytes() {
    on_each_link(|rig| {
        let (mut a, _b) = rig.reliable();
        let node = &mut rig.b;
        let [one, two] = [(); 2].map(|()| node.device.create_memory(4 * 4096).unwrap());
        let extents = [two.part(8191, 4097), one.part(4096, 8192), two.part(0, 7)].map(Result::unwrap);
        let region = node.device.register(&node.domain, &extents, Access::ALL).on(&node.card).unwrap();
        let backwards =
            node.device.register(&node.domain, &[extents[2], extents[1]], Access::ALL).on(&node.card);
        assert_eq!(backwards.unwrap_err(), Error::Rdma(RdmaError::Misaligned(1)));

        let bytes = pattern(region.remote().length as usize, 6);
        rig.done(
            &mut a,
            Request::write(rig.a.buffer(&bytes), RemoteRegion::from_bytes(region.remote().to_bytes())),
        );
        assert_eq!(contents(&one), [&[0; 4096][..], &bytes[4097..][..8192], &[0; 4096]].concat());
        assert_eq!(contents(&two), [&bytes[12_289..], &[0; 8184], &bytes[..4097], &[0; 4096]].concat());
    });
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_region_can_be_larger_than_4_gib() {
    const MIB: usize = 1 << 20;
    on_roce(|rig| {
        let (mut a, _b) = rig.reliable();
        let node = &mut rig.b;
        // The same memory many times over, so that the test needs no more than this.
        let (body, end) =
            (node.device.create_memory(64 * MIB).unwrap(), node.device.create_memory(MIB).unwrap());
        let extents = [vec![body.whole(); 64], vec![end.whole()]].concat();
        let region = node.device.register(&node.domain, &extents, Access::ALL).on(&node.card).unwrap();
        assert_eq!(region.remote().length, (4096 + 1) << 20);
        assert!(matches!(region.span(0, 1 << 31), Err(RdmaError::TooLarge { .. })));

        rig.done(&mut a, Request::write(b"across", region.remote().at((4 << 30) - 2)));
        let (mut before, mut after) = ([0; 2], [0; 4]);
        body.read(64 * MIB - 2, &mut before).unwrap();
        end.read(0, &mut after).unwrap();
        assert_eq!((&before, &after), (b"ac", b"ross"));
    });
}

#[test]
fn foreign_memory_is_reached_by_its_device_address() {
    on_roce(|rig| {
        let (mut a, _b) = rig.reliable();
        let layout = std::alloc::Layout::from_size_align(8192, 4096).unwrap();
        let bar = rig.b.device.hal().allocate_dma(layout, DmaKind::Coherent).unwrap();
        // SAFETY: the memory is freed only after the region is deregistered.
        let extent = unsafe { Extent::foreign(bar.address, 8192) };
        let region =
            rig.b.device.register(&rig.b.domain, &[extent], Access::REMOTE_WRITE).on(&rig.b.card).unwrap();
        rig.done(&mut a, Request::write(b"GPU", region.remote().at(4095)));
        rig.b.device.deregister(region).on(&rig.b.card).unwrap();
        // SAFETY: the bytes are within the allocation, which the card has let go of.
        unsafe {
            assert_eq!(bar.pointer.add(4095).cast::<[u8; 3]>().read(), *b"GPU");
            rig.b.device.hal().free_dma(bar, layout, DmaKind::Coherent);
        }
    });
}

#[test]
fn a_fast_region_opens_and_closes_between_other_requests() {
    on_each_link(|rig| {
        let (mut a, mut b) = rig.reliable();
        let node = &mut rig.b;
        let memory = node.device.create_memory(208 * 4096).unwrap();
        let mut fast =
            node.device.create_fast_region(&node.domain, &[memory.whole()]).on(&node.card).unwrap();
        let pages: Vec<_> = (0..104).rev().map(|page| memory.part(page * 8192, 4096).unwrap()).collect();
        let first = [memory.part(5, 300_000).unwrap()];
        for (round, extents) in [&first[..], &pages].into_iter().cycle().take(6).enumerate() {
            let earlier = fast.remote();
            b.register(1, &mut fast, extents, Access::REMOTE_WRITE).unwrap();
            assert_ne!(fast.remote().key, earlier.key);
            a.receive(0, rig.a.room(RemoteRegion::BYTES)).unwrap();
            b.post(Request::send(&fast.remote().to_bytes()).signalled(false)).unwrap();
            let registered = rig.next(&mut b);
            assert_eq!((registered.id, registered.outcome), (1, Ok(Outcome::Done)));
            let remote = RemoteRegion::from_bytes(rig.next(&mut a).buffer.unwrap()[..].try_into().unwrap());

            rig.done(&mut a, Request::write(&[round as u8 + 1], remote.at(remote.length - 1)));
            assert_eq!(contents(&memory)[if round % 2 == 0 { 300_004 } else { 4095 }], round as u8 + 1);
            if round % 3 == 0 {
                b.receive(0, rig.b.room(1)).unwrap();
                rig.done(&mut a, Request::send_and_invalidate(b"", remote));
                assert_eq!(message(&rig.next(&mut b)).invalidated, Some(remote.key));
            } else {
                b.invalidate(2, &fast).unwrap();
                assert_eq!(rig.next(&mut b).outcome, Ok(Outcome::Done));
            }
        }
        assert_eq!(
            cause(&rig.run(&mut a, Request::write(b"x", fast.remote()))),
            CompletionSyndrome::REMOTE_ACCESS
        );
    });
}

#[test]
fn a_fast_region_takes_only_its_own_memory_and_domain() {
    on_roce(|rig| {
        let (mut a, mut b) = rig.reliable();
        let node = &mut rig.b;
        let [memory, other] = [(); 2].map(|()| node.device.create_memory(4096).unwrap());
        let mut fast =
            node.device.create_fast_region(&node.domain, &[memory.whole()]).on(&node.card).unwrap();
        let (own, closed) = (memory.whole(), fast.remote());
        assert_eq!(
            b.register(0, &mut fast, &[own, other.whole()], Access::ALL),
            Err(RdmaError::WrongMemory(1))
        );
        assert!(matches!(
            b.register(0, &mut fast, &[own; 105], Access::ALL),
            Err(RdmaError::TooLarge { most: 104, .. })
        ));
        assert_eq!(a.register(0, &mut fast, &[own], Access::ALL), Err(RdmaError::WrongDomain));
        assert_eq!((a.invalidate(0, &fast), fast.remote()), (Err(RdmaError::WrongDomain), closed));

        for _ in 0..2 {
            b.register(0, &mut fast, &[own], Access::LOCAL_WRITE).unwrap();
        }
        // The key must outlast the requests that name it.
        drop((fast, memory));
        node.device.settle().on(&node.card).unwrap();
        assert_eq!(rig.next(&mut b).outcome, Ok(Outcome::Done));
        assert_eq!(cause(&rig.next(&mut b)), CompletionSyndrome::WINDOW_BIND);
    });
}

#[test]
fn memory_stays_allocated_while_a_peer_can_write_it() {
    on_roce(|rig| {
        let (mut a, mut b) = rig.reliable();
        let held = rig.b.card.allocations().dma;
        let (memory, region) = rig.b.region(&[0; 64], Access::ALL);
        let remote = region.remote();
        b.receive(0, rig.b.room(64)).unwrap();
        // The device has not run since, so the card still has all of these.
        drop((memory, region, b));
        rig.done(&mut a, Request::write(b"late", remote));
        rig.done(&mut a, Request::send(b"late"));
        assert_eq!(rig.b.card.allocations().dma, held + 2);
        rig.b.device.settle().on(&rig.b.card).unwrap();
        assert!(rig.b.card.allocations().dma < held);
    });
}

#[test]
fn everything_can_outlive_its_device_or_be_forgotten() {
    for (close, forget) in [(true, false), (false, false), (true, true)] {
        let mut node = Node::on(Card::with_options(Profile::Cx4Lx, small()), 1);
        let (mut pair, region) =
            (node.datagrams(QueuePairConfig::datagram(1)), node.region(&[0; 8], Access::ALL));
        pair.receive(0, node.room(8)).unwrap();
        let (spare, to) = (node.room(8), pair.destination(pair.endpoint()).unwrap());
        let Node { card, device, domain, address } = node;
        if close {
            device.close().on(&card).unwrap();
        } else {
            drop(device);
        }
        let refused = pair.post(Request::send_to(spare, &to)).unwrap_err();
        assert_eq!(refused.error, RdmaError::Queue(QueueError::Closed));
        assert_eq!(pair.receive(0, refused.returned.unwrap()).unwrap_err().error, refused.error);
        assert_eq!(
            (pair.poll().err(), pair.batch().err()),
            (Some(QueueError::Closed), Some(QueueError::Closed))
        );
        if forget {
            std::mem::forget((pair, region));
            assert_eq!((card.violations(), card.live_objects()), (vec![], vec![]));
        } else {
            drop((domain, address, region, pair));
            assert_clean(&card);
        }
    }
}
