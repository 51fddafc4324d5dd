//! Completions that cannot be true. The fuzz target `rdma` tries many more.

use mlx_core::rdma::{
    Access, AddressConfig, CompletionSyndrome, QueuePair, QueuePairConfig, Reliable, Request,
    SharedCompletionConfig, Span,
};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::{Config, Device, QueueError};
use mlx_interposer::Interposer;
use mlx_sim::{Card, Profile};

use crate::rig::{On, assert_clean, cause, ip, small};

/// A silent request in blocks 0 and 1, signalled ones in 2 and 3, and a receive.
fn post_work(device: &Device<Interposer>, pair: &mut QueuePair<Interposer, Reliable>, span: Span) {
    pair.post(Request::send(&[0; 60]).id(1).signalled(false)).unwrap();
    pair.post(Request::send(device.create_buffers(1, 8).unwrap().next().unwrap()).id(2)).unwrap();
    pair.post(Request::send(b"").id(3)).unwrap();
    pair.receive(4, span).unwrap();
}

fn entry(opcode: CompletionOpcode, counter: u16) -> CompletionEntry {
    *{ CompletionEntry::ZERO }.set_opcode(opcode).set_wqe_counter(counter)
}

#[test]
fn a_false_completion_is_named_and_a_reset_returns_everything() {
    let (sent, received) = (CompletionOpcode::SENT, CompletionOpcode::RECEIVED);
    let lies = [
        (entry(sent, 1), Some("request counter")),
        (entry(sent, 3), Some("request counter")),
        (entry(CompletionOpcode::SEND_ERROR, 3), Some("request counter")),
        (entry(sent, 4), Some("request counter")),
        (entry(sent, 0xffff), Some("request counter")),
        (*entry(sent, 2).set_format(CompletionEntry::COMPRESSED), Some("format")),
        (*entry(received, 0).set_format(1), Some("format")),
        (*entry(received, 0).set_byte_cnt(11), Some("length")),
        (entry(CompletionOpcode::INVALID, 0), Some("opcode")),
        // This one looks unwritten, and so hides the next.
        (*entry(sent, 2).set_owner(true), None),
    ];
    let card = Card::with_options(Profile::Cx4Lx, small());
    let (hal, bus) = Interposer::new(&card, |_| {});
    let mut device = Device::open(hal, Config::new()).on(&card).unwrap();
    let domain = device.create_domain().on(&card).unwrap();
    let address = device.create_address(AddressConfig::Roce(ip(1))).on(&card).unwrap();
    let memory = device.create_memory(100).unwrap();
    let region = device.register(&domain, &[memory.whole()], Access::LOCAL_WRITE).on(&card).unwrap();
    for (lie, named) in lies {
        let mut idle =
            device.create_queue_pair(&domain, &address, QueuePairConfig::reliable()).on(&card).unwrap();
        let mut ring = bus.queue_pair().0.completions;
        for honest in [false, true] {
            let peer = idle.endpoint();
            let mut pair = device.connect(idle, peer).on(&card).unwrap();
            post_work(&device, &mut pair, region.span(0, 10).unwrap());
            if honest {
                [2, 3].into_iter().for_each(|counter| ring.push(&entry(sent, counter)));
                ring.push(entry(received, 0).set_byte_cnt(10));
                assert_eq!([(); 3].map(|()| pair.poll().unwrap().unwrap().id), [2, 3, 4]);
                break;
            }
            ring.push(&lie);
            ring.push(&entry(sent, 2));
            for _ in 0..2 {
                match pair.poll() {
                    Err(QueueError::Corrupt { field, .. }) => assert_eq!(Some(field), named),
                    other => assert!(matches!((&other, named), (Ok(None), None)), "{other:?} for {lie:?}"),
                }
            }
            let mut left = Vec::new();
            let keep = |end| left.push((cause(&end), end.id, end.buffer.is_some()));
            idle = device.reset(pair, keep).on(&card).unwrap();
            assert_eq!(left, [1, 2, 3, 4].map(|id| (CompletionSyndrome::FLUSHED, id, id == 2)));
        }
    }
    drop((domain, address, memory, region));
    device.close().on(&card).unwrap();
    assert_clean(&card);
}

#[test]
fn on_a_shared_queue_a_false_completion_stops_only_the_queue_pair_that_it_names() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let (hal, bus) = Interposer::new(&card, |_| {});
    let mut device = Device::open(hal, Config::new()).on(&card).unwrap();
    let domain = device.create_domain().on(&card).unwrap();
    let address = device.create_address(AddressConfig::Roce(ip(1))).on(&card).unwrap();
    let queue = device.create_shared_completions(SharedCompletionConfig::new(1, 128)).on(&card).unwrap();
    let [mut wronged, other] = [1, 2].map(|cookie| {
        let config = QueuePairConfig::reliable().complete_on(&queue).cookie(cookie);
        let mut idle = device.create_queue_pair(&domain, &address, config).on(&card).unwrap();
        (0..)
            .zip(device.create_buffers(2, 8).unwrap())
            .for_each(|(id, room)| idle.receive(id, room).unwrap());
        let peer = idle.endpoint();
        device.connect(idle, peer).on(&card).unwrap()
    });
    let mut ring = bus.queue_pair().0.completions;
    for (number, length) in
        [(0xff_ffff, 1), (wronged.number(), 9), (wronged.number(), 1), (other.number(), 1)]
    {
        ring.push(entry(CompletionOpcode::RECEIVED, 0).set_qpn(number).set_byte_cnt(length));
    }
    for named in ["queue pair", "length", "length"] {
        assert!(matches!(queue.poll(), Err(QueueError::Corrupt { field, .. }) if field == named));
    }
    assert_eq!(queue.poll().unwrap().map(|end| (end.cookie, end.id)), Some((Some(2), 0)));
    assert!(wronged.post(Request::send(b"")).is_err());
    let mut left = Vec::new();
    device.reset(wronged, |end| left.push((cause(&end), end.id))).on(&card).unwrap();
    assert_eq!(left, [0, 1].map(|id| (CompletionSyndrome::FLUSHED, id)));
    drop((domain, address, queue, other));
    device.close().on(&card).unwrap();
    assert_clean(&card);
}
