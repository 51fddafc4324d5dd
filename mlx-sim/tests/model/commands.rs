//! Delivery of commands, and the rejections that firmware makes of their contents.

use std::time::Duration;

use mlx_core::hal::DmaKind;
use mlx_regs::capability::{GeneralCapabilities, QueryCapabilities, SetCapabilities};
use mlx_regs::command::{CommandEntry, Nop};
use mlx_regs::completion::DestroyCompletionQueue;
use mlx_regs::event::{DestroyEventQueue, EventType};
use mlx_regs::function::QueryAdapter;
use mlx_regs::init::offset;
use mlx_regs::opcode::DeliveryStatus as Delivery;
use mlx_regs::port::{PortLoopback, PortMtu, PortSpeed, RegisterAccess};
use mlx_regs::resource::{FreeProtectionDomain, FreeTransportDomain};
use mlx_regs::work_queue::{
    DestroyReceiveInterface, DestroyReceiveQueue, DestroySendInterface, QueueState, WorkQueueType,
};
use mlx_regs::{Opcode, Status};
use mlx_sim::Profile;
use zerocopy::{FromBytes, IntoBytes};

use crate::bench::{Bench, options, with};
use crate::queues::Nic;

/// Posts a command with two mailboxes each way, after `spoil` has had its way with it.
fn delivery(bench: &Bench, spoil: impl FnOnce(&mut CommandEntry)) -> Delivery {
    let mut entry = bench.prepare(&[Nop::default().as_bytes(), &[0; 600]].concat(), 616);
    spoil(&mut entry);
    bench.post(0, entry);
    assert!(!bench.entry(0).ownership());
    bench.entry(0).status()
}

#[test]
fn each_delivery_check_has_its_status() {
    let bench = &Bench::booted(Profile::Cx4Lx, options());
    assert_eq!(delivery(bench, |_| ()), Delivery::OK);
    assert_eq!(delivery(bench, |entry| _ = entry.set_kind(6)), Delivery::BAD_TYPE);
    assert_eq!(delivery(bench, |entry| entry.as_mut_bytes()[2] = 1), Delivery::RESERVED_BITS_SET);
    assert_eq!(delivery(bench, |entry| _ = entry.set_inlen(4)), Delivery::BAD_INPUT_LENGTH);
    assert_eq!(delivery(bench, |entry| _ = entry.set_outlen(0)), Delivery::BAD_OUTPUT_LENGTH);
    assert_eq!(
        delivery(bench, |entry| _ = entry.set_in_ptr(bench.input.address() + 0x240)),
        Delivery::INPUT_MISALIGNED
    );
    assert_eq!(
        delivery(bench, |entry| _ = entry.set_out_ptr(bench.output.address() + 512)),
        Delivery::OUTPUT_MISALIGNED
    );
    assert_eq!(delivery(bench, |entry| _ = entry.set_out_ptr(0)), Delivery::BAD_BLOCK_NUMBER);
    for chain in [bench.input, bench.output] {
        assert_eq!(delivery(bench, |_| chain.write(1024 + 0x23b, &[0])), Delivery::BAD_BLOCK_NUMBER);
        assert_eq!(delivery(bench, |_| chain.write(1024 + 0x23d, &[0])), Delivery::BAD_TOKEN);
    }

    let mut entry = bench.prepare(Nop::default().as_bytes(), 16);
    entry.sign();
    bench.queue.write(0, with!(entry, set_token(1)).as_bytes());
    bench.write32(offset::COMMAND_DOORBELL, 1);
    assert_eq!(bench.entry(0).status(), Delivery::BAD_SIGNATURE);
    bench.assert_clean();
}

fn set_general(bench: &Bench, change: impl FnOnce(&mut GeneralCapabilities)) -> Status {
    let mut command = SetCapabilities::default();
    *command.capability_mut() = *bench.run(with!(QueryCapabilities::default(), set_op_mod(1))).capability();
    change(GeneralCapabilities::mut_from_prefix(command.capability_mut()).unwrap().0);
    bench.status(command, &[])
}

#[test]
fn mailbox_signatures_count_once_the_driver_asks_for_them() {
    let bench = &Bench::booted(Profile::Cx4Lx, options());
    assert_eq!(set_general(bench, |general| _ = general.set_cmdif_checksum(3)), Status::OK);
    assert_eq!(delivery(bench, |_| ()), Delivery::BAD_SIGNATURE);
}

#[test]
fn capabilities_are_set_whole_within_their_maximum_and_before_the_start() {
    let bench = &Bench::booted(Profile::Cx4Lx, options().roce(false));
    assert_eq!(set_general(bench, |general| _ = general.set_log_max_qp(23)), Status::OK);
    assert_eq!(set_general(bench, |general| _ = general.set_log_max_qp(24)), Status::BAD_PARAMETER);
    assert_eq!(set_general(bench, |general| _ = general.set_uar_4k(true)), Status::BAD_PARAMETER);
    assert_eq!(bench.exchange(&SetCapabilities::default().as_bytes()[..272], 16)[0], Status::BAD_PARAMETER.0);
    assert_eq!(
        bench.status(with!(QueryCapabilities::default(), set_op_mod(4 << 1)), &[]),
        Status::BAD_PARAMETER
    );
    assert_eq!(set_general(&Bench::running(Profile::Cx4Lx, options()), |_| ()), Status::BAD_SYSTEM_STATE);
}

#[test]
fn unknown_opcodes_and_short_messages_are_rejected_and_logged() {
    let nic = Nic::new();
    assert_eq!(
        nic.exchange(with!(Nop::default(), set_opcode(Opcode::CREATE_DCT)).as_bytes(), 16)[0],
        Status::BAD_OPCODE.0
    );
    assert_eq!(nic.exchange(&nic.key_command().as_bytes()[..64], 16)[0], Status::BAD_INPUT_LENGTH.0);
    assert_eq!(nic.exchange(QueryAdapter::default().as_bytes(), 16)[0], Status::BAD_OUTPUT_LENGTH.0);
    let opcodes: Vec<_> = nic.card.rejections().iter().map(|record| record.opcode).collect();
    assert_eq!(opcodes, [Opcode::CREATE_DCT, Opcode::CREATE_MKEY, Opcode::QUERY_ADAPTER]);

    let mut log = Vec::new();
    nic.card.write_log(&mut log).unwrap();
    let lines: Vec<serde_json::Value> =
        str::from_utf8(&log).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(lines.len(), nic.card.commands().len());
    assert_eq!(lines[0]["in"], "01040000000000000000000000000000");
}

#[test]
fn a_late_command_ends_with_an_event_for_its_slot() {
    let mut nic = Nic::with(Profile::Cx4Lx, options().late(true));
    nic.events.ring = nic.allocate(4096, DmaKind::Coherent);
    nic.events.ring.write(0, &[1; 4096]);
    let mut command = nic.event_command();
    command.event_bitmask_mut()[0].set(1 << EventType::COMMAND.0);
    nic.events.number = nic.run_with(command, &nic.events.ring.pages()).eq_number().into();

    nic.post(5, nic.prepare(Nop::default().as_bytes(), 16));
    nic.card.advance(Duration::from_micros(100));
    assert!(nic.entry(5).ownership());
    nic.card.advance(Duration::from_micros(100));
    assert!(!nic.entry(5).ownership());
    let events = nic.take_events();
    assert_eq!((events.len(), &events[0].event_data()[..4]), (1, &[0, 0, 0, 1 << 5][..]));
}

#[test]
fn objects_in_use_cannot_be_destroyed() {
    let nic = Nic::new();
    let statuses = [
        nic.status(with!(FreeProtectionDomain::default(), set_pd(nic.protection)), &[]),
        nic.status(with!(FreeTransportDomain::default(), set_transport_domain(nic.transport)), &[]),
        nic.status(with!(DestroyEventQueue::default(), set_eq_number(nic.events.number as u8)), &[]),
        nic.status(with!(DestroyCompletionQueue::default(), set_cqn(nic.completions.number)), &[]),
        nic.status(with!(DestroySendInterface::default(), set_tisn(nic.send_interface)), &[]),
        nic.status(with!(DestroyReceiveQueue::default(), set_rqn(nic.receive.number)), &[]),
        nic.status(with!(DestroyReceiveInterface::default(), set_tirn(nic.receive_interface)), &[]),
    ];
    assert_eq!(statuses, [Status::BAD_RESOURCE_STATE; 7]);
    assert_eq!(
        nic.status(with!(FreeProtectionDomain::default(), set_pd(nic.transport)), &[]),
        Status::BAD_RESOURCE
    );
}

#[test]
fn bad_queue_contexts_are_rejected() {
    let nic = Nic::new();
    let (before, pages) = (nic.card.live_objects(), nic.send.ring.pages());
    let (events, completions, send, receive) =
        (nic.event_command(), nic.completion_command(), nic.send_command(), nic.receive_command());
    let bad_parameters = [
        nic.status(with!(events, eq_context_entry_mut().set_intr(64)), &pages),
        nic.status(with!(events, eq_context_entry_mut().set_log_eq_size(23)), &pages),
        nic.status(events, &(nic.send.ring.address() + 64).to_be_bytes()),
        nic.status(with!(completions, cq_context_mut().set_log_cq_size(23)), &pages),
        nic.status(with!(completions, cq_context_mut().set_dbr_addr(nic.send.record.address() + 2)), &pages),
        nic.status(
            with!(completions, cq_context_mut().set_cqe_comp_en(true).set_cqe_compression_layout(1)),
            &pages,
        ),
        nic.status(with!(send, ctx_mut().set_state(QueueState::READY)), &pages),
        nic.status(with!(send, ctx_mut().wq_mut().set_log_wq_stride(4)), &pages),
        nic.status(with!(send, ctx_mut().wq_mut().set_log_wq_sz(16)), &pages),
        nic.status(with!(receive, ctx_mut().wq_mut().set_wq_type(WorkQueueType::LINKED_LIST)), &pages),
        nic.status(with!(receive, ctx_mut().wq_mut().set_log_wq_stride(3)), &pages),
        nic.move_send_queue(QueueState::READY, QueueState(2)),
    ];
    assert_eq!(bad_parameters, [Status::BAD_PARAMETER; 12]);
    let bad_resources = [
        nic.status(with!(events, eq_context_entry_mut().set_uar_page(0)), &pages),
        nic.status(with!(completions, cq_context_mut().set_c_eqn_or_apu_element(0)), &pages),
        nic.status(with!(send, ctx_mut().set_tis_num_0(0)), &pages),
        nic.status(with!(receive, ctx_mut().set_cqn(0)), &pages),
        nic.status(with!(nic.key_command(), memory_key_mkey_entry_mut().set_pd(0)), &[]),
    ];
    assert_eq!(bad_resources, [Status::BAD_RESOURCE; 5]);
    assert_eq!(
        nic.status(with!(send, ctx_mut().wq_mut().set_log_wq_sz(7)), &pages),
        Status::BAD_INPUT_LENGTH
    );
    assert_eq!(nic.move_receive_queue(QueueState::RESET, QueueState::READY), Status::BAD_RESOURCE_STATE);
    assert_eq!(nic.card.live_objects(), before);
    nic.assert_clean();
}

#[test]
fn port_registers_check_their_values() {
    let (nic, write) = (Nic::new(), RegisterAccess::WRITE);
    let mtu = |mtu| with!(PortMtu::ZERO, set_local_port(1).set_admin_mtu(mtu));
    assert_eq!(nic.register(write, mtu(10_000)).unwrap().oper_mtu(), 10_000);
    assert_eq!(nic.register(write, mtu(10_001)), Err(Status::BAD_PARAMETER));
    assert_eq!(nic.register(write, with!(mtu(1522), set_local_port(0))), Err(Status::BAD_PARAMETER));

    let speed =
        |modes| with!(PortSpeed::ZERO, set_local_port(1).set_proto_mask(4).set_eth_proto_admin(modes));
    let before = nic.register(RegisterAccess::READ, speed(0)).unwrap().eth_proto_oper();
    let after = nic.register(write, speed(1 << 12)).unwrap();
    // The link keeps its speed until it restarts.
    assert_eq!((after.eth_proto_admin(), after.eth_proto_oper()), (1 << 12, before));
    assert_eq!(nic.register(write, speed(1 << 20)), Err(Status::BAD_PARAMETER));

    let loopback = with!(PortLoopback::ZERO, set_local_port(1));
    assert!(nic.register(write, loopback).is_ok());
    assert_eq!(Nic::with(Profile::Cx4LxVf, options()).register(write, loopback), Err(Status::BAD_PARAMETER));
}
