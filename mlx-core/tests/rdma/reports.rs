//! Failures that users of other RDMA drivers reported on real cards.

use mlx_core::hal::DeviceAddress;
use mlx_core::rdma::{
    Access, AddressConfig, CompletionSyndrome, Extent, Outcome, QueuePairConfig, RdmaError, Request,
    SharedReceiveConfig,
};
use mlx_core::regs::address::{RoceNetwork, RoceVersion, SetRoceAddress};
use mlx_core::regs::completion::CreateCompletionQueue;
use mlx_core::regs::resource::CreateMemoryKey;
use mlx_core::regs::{Opcode, Status};
use mlx_core::{Error, MacAddress};
use mlx_sim::{Card, Profile};
use zerocopy::{FromBytes, IntoBytes};

use crate::bench_top::open;
use crate::rig::{On, assert_clean, cause, contents, ip, on_roce, pattern, small, with_rig};

/// Firmware's refusal said only "bad parameter":
/// lore.kernel.org/all/CAHex0cpt_0zU7A1h3scMuZp97faYV5uKi_U06D_GYCe7zHaqxw@mail.gmail.com.
#[test]
fn a_multicast_source_mac_is_refused_in_words() {
    let mac = [3, 0, 0, 0, 0, 9];
    let card = Card::with_options(Profile::Cx4Lx, small().mac(mac));
    let mut device = open(&card);
    let error = device.create_address(AddressConfig::Roce(ip(1))).on(&card).unwrap_err();
    assert_eq!(error, Error::Rdma(RdmaError::MulticastMacAddress(MacAddress(mac))));
    assert!(error.to_string().contains("03:00:00:00:00:09, is a multicast"), "{error}");
    assert_eq!(card.rejections(), []);

    // What the card would have said.
    let (mut command, mut reply) = (SetRoceAddress::default(), [0; 16]);
    let address = command.roce_address_mut().set_source_mac_47_32(0x300).set_source_mac_31_0(9);
    *address.set_roce_version(RoceVersion::V2).set_roce_l3_type(RoceNetwork::IPV6).source_l3_address_mut() =
        [0x20; 16];
    // SAFETY: the command names no memory.
    let refusal = unsafe { device.execute(command.as_bytes(), &mut reply) }.on(&card);
    assert!(matches!(refusal, Err(Error::Refused { status: Status::BAD_PARAMETER, syndrome: 0x6_3c66, .. })));
    device.close().on(&card).unwrap();
    assert_clean(&card);
}

/// A page size overflowed, and the first page missed the start: github.com/linux-rdma/rdma-core/commit/8dd405f45.
#[test]
fn unaligned_regions_across_2_gib_and_over_4_gib_reach_the_right_bytes() {
    const GIB: u64 = 1 << 30;
    const BYTES: usize = 8 << 20;
    // The edge in the commit's example, a few MiB after the platform's first address.
    const EDGE: u64 = 0x6_0000_0000;
    with_rig(Profile::Cx4Lx, small().address_base(EDGE - BYTES as u64 / 2), |rig| {
        let node = &mut rig.b;
        let mut memory = node.device.create_memory(BYTES).unwrap();
        let whole =
            node.device.register(&node.domain, &[memory.whole()], Access::ALL).on(&node.card).unwrap();
        let (shift, pages) = last_key(&node.card);
        let first = pages[0] + whole.remote().address % (1 << shift);
        let edge = (EDGE - first) as usize;
        assert!((5000..BYTES - 5000).contains(&edge), "{first:#x}");

        // Before the edge and after it. All but the first reach far beyond what is allocated, and is used.
        for (before, after) in
            [(4097, 4099), (0xd70_f000, 0x18f_1000), (2 * GIB + 1, 4099), (5 * GIB + 3, 4 * GIB + 5)]
        {
            let (mut a, _b) = rig.reliable();
            let node = &mut rig.b;
            memory.write(0, &vec![0; BYTES]).unwrap();
            // SAFETY: no request names a byte outside `memory`, which outlives the region.
            let extent = unsafe { Extent::foreign(DeviceAddress(EDGE - before), before + after) };
            let region = node.device.register(&node.domain, &[extent], Access::ALL).on(&node.card).unwrap();
            let (shift, pages) = last_key(&node.card);
            assert_eq!(pages[0], (EDGE - before) >> shift << shift);
            assert!(shift == 31 || before + after <= 1 << shift, "pages of 2^{shift} bytes");

            let (bytes, near_edge) = (pattern(8196, before), region.remote().at(before - 4097));
            rig.done(&mut a, Request::write(rig.a.buffer(&bytes), near_edge));
            assert!(
                contents(&memory)
                    == [&vec![0; edge - 4097], &bytes[..], &vec![0; BYTES - edge - 4099]].concat()
            );
            assert_eq!(*rig.run(&mut a, Request::read(rig.a.room(8196), near_edge)).buffer.unwrap(), bytes);
            let beyond = Request::write(b"x", region.remote().at(before + after));
            assert_eq!(cause(&rig.run(&mut a, beyond)), CompletionSyndrome::REMOTE_ACCESS);
            rig.b.device.deregister(region).on(&rig.b.card).unwrap();
        }
    });
}

/// The page shift and the pages of the key that was created last.
fn last_key(card: &Card) -> (u8, Vec<u64>) {
    let created = card.commands().into_iter().rfind(|command| command.opcode == Opcode::CREATE_MKEY).unwrap();
    let (command, list) = CreateMemoryKey::ref_from_prefix(&created.input).unwrap();
    let pages = list.as_chunks().0.iter().map(|&page| u64::from_be_bytes(page)).collect();
    (command.memory_key_mkey_entry().log_page_size(), pages)
}

/// Addresses lost their upper bits: github.com/snabbco/snabb/commit/680355e2b.
#[test]
fn every_kind_of_memory_works_at_the_highest_addresses() {
    with_rig(Profile::Cx4Lx, small().address_base(0xfedc_ba98_0000_0000), |rig| {
        let (mut a, mut b) = rig.reliable();
        let (memory, region) = rig.b.region(&[0; 16], Access::ALL);
        let mut fast =
            rig.b.device.create_fast_region(&rig.b.domain, &[memory.whole()]).on(&rig.b.card).unwrap();
        b.register(0, &mut fast, &[memory.part(8, 8).unwrap()], Access::ALL).unwrap();
        rig.next(&mut b).outcome.unwrap();
        rig.done(&mut a, Request::write(rig.a.buffer(&[1; 8]), region.remote()));
        rig.run(&mut a, Request::fetch_and_add(fast.remote(), u64::MAX)).outcome.unwrap();
        assert_eq!(contents(&memory), [[1; 8], [0xff; 8]].concat());
        rig.carries(&mut a, &mut b, 5000);
    });
}

/// Requests were posted before the card knew that earlier completions had been read:
/// lore.kernel.org/all/20231114215846.5902-12-saeed@kernel.org. In another driver it never learnt that, which
/// showed at the first wrap: github.com/snabbco/snabb/commit/e367b6b69.
#[test]
fn a_full_ring_never_overruns_a_completion_queue_of_its_size() {
    on_roce(|rig| {
        // With no receives of its own, the queue pair has just one completion for each block.
        let create = rig.a.device.create_shared_receives(&rig.a.domain, SharedReceiveConfig::new(1));
        let (shared, config) = (create.on(&rig.a.card).unwrap(), QueuePairConfig::reliable().send_depth(64));
        let (a, b) = (rig.a.idle(config.shared_receives(&shared)), rig.b.idle(config));
        let created = rig.a.card.commands().into_iter().rfind(|it| it.opcode == Opcode::CREATE_CQ).unwrap();
        assert_eq!(
            CreateCompletionQueue::ref_from_prefix(&created.input).unwrap().0.cq_context().log_cq_size(),
            6
        );
        let ((mut a, _b), (_memory, region)) = (rig.connect(a, b), rig.b.region(&[0], Access::ALL));
        // This card completes a request before its doorbell returns, so the completion queue is always full.
        for id in 0..66_000 {
            if id >= 64 {
                assert_eq!(
                    a.poll().unwrap().map(|end| (end.id, end.outcome)),
                    Some((id - 64, Ok(Outcome::Done)))
                );
            }
            a.post(Request::write(b"x", region.remote()).id(id)).unwrap();
        }
    });
}
