//! Two dynamic queue pairs that are ready to send, and the card's side of their rings.

use std::time::Duration;

use arbitrary::Arbitrary;
use mlx_core::rdma::dynamic::{Attributes, Capacity, DynamicConfig, DynamicQueuePair, State, Transport};
use mlx_core::rdma::{
    Access, AddressConfig, DatagramAddress, Endpoint, Path, Reliable, SharedCompletionConfig,
    SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::regs::completion::CompletionEntry;
use mlx_core::regs::event::EventEntry;
use mlx_core::{Device, EventQueue, EventQueueConfig, Operation};
use mlx_fuzz::direct::{Stage, take_over};
use mlx_interposer::{EntryRing, Frozen, Interposer, WorkRing};
use mlx_sim::Profile;

pub const CAPACITY: Capacity =
    Capacity { sends: 8, receives: 4, send_spans: 3, receive_spans: 2, inline: 60 };
/// The states from a reset to sending.
pub const WAY_UP: [State; 3] = [State::Idle, State::Receiving, State::Ready];

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub transport: Transport,
    pub receives: Receives,
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Receives {
    Own,
    /// Their own, which complete on a second CQ.
    OwnApart,
    Shared,
    /// From an SRQ that has a CQ to itself.
    SharedApart,
}

pub struct Rig {
    pub device: Device<Interposer>,
    pub pairs: [DynamicQueuePair<Interposer>; 2],
    pub queue: SharedCompletionQueue<Interposer>,
    pub apart: Option<SharedCompletionQueue<Interposer>>,
    pub shared: Option<(SharedReceiveQueue<Interposer, Reliable>, WorkRing)>,
    pub sends: [WorkRing; 2],
    /// That of `queue`, and that of the receives if they complete apart.
    pub completions: [Option<EntryRing<CompletionEntry>>; 2],
    pub events: EntryRing<EventEntry>,
    _woken: EventQueue,
    pub path: Path,
    pub destination: DatagramAddress,
}

impl Rig {
    pub fn start(Shape { transport, receives }: Shape) -> Frozen<Self> {
        let (stage, mut device) = Stage::start(Profile::Cx4Infiniband);
        let (delay, mut events) = (&mut stage.card.delay(), stage.bus.event_ring());
        let woken = device.create_event_queue(EventQueueConfig::new(1)).wait(delay).unwrap();
        let domain = device.create_domain().wait(delay).unwrap();
        let address = device.create_address(AddressConfig::Infiniband).wait(delay).unwrap();
        let mut peer = Endpoint::new(address.gid(), 1);
        peer.lid = *address.lids().start();
        let (path, destination) = (Path::to(peer), address.destination(Path::to(peer)).unwrap());

        let config = SharedCompletionConfig::unguarded(32).notify(&woken);
        let mut create = || device.create_shared_completions(config).wait(delay);
        let (queue, apart) = (create().unwrap(), (receives == Receives::OwnApart).then(|| create().unwrap()));
        let config = SharedReceiveConfig::new(CAPACITY.receives).spans(CAPACITY.receive_spans);
        let config = match receives {
            Receives::Shared => Some(config.complete_on(&queue)),
            Receives::SharedApart => Some(config.notify(&woken)),
            _ => None,
        };
        let shared = config.map(|config| device.create_shared_receives(&domain, config).wait(delay).unwrap());
        let is_extended = transport == Transport::ExtendedSender;
        let extended = is_extended.then(|| device.create_extended_domain().wait(delay).unwrap());

        let [(one, (first, apart_ring)), (other, (second, _))] = [(); 2].map(|()| {
            let config = DynamicConfig {
                transport,
                capacity: CAPACITY,
                sends_on: Some(&queue),
                receives_on: apart.as_ref(),
                shared_receives: shared.as_ref(),
                extended: extended.as_ref(),
                blocks_own_multicast: false,
            };
            let mut pair = device.create_dynamic_queue_pair(&domain, &address, config).wait(delay).unwrap();
            let Capacity { sends, send_spans, inline, .. } = pair.capacity();
            assert!(
                sends >= CAPACITY.sends && send_spans >= CAPACITY.send_spans && inline >= CAPACITY.inline
            );
            for state in WAY_UP {
                device.modify(&mut pair, needed(transport, state, path)).wait(delay).unwrap();
            }
            (pair, stage.bus.queue_pair())
        });
        drop((domain, address, extended));
        assert_eq!(stage.card.violations(), []);
        while device.poll().is_some() {}
        let page = take_over(&mut events);
        let rig = Self {
            device,
            pairs: [one, other],
            queue,
            apart,
            shared: shared.map(|shared| (shared, stage.bus.shared_receives().1)),
            // The second CQ that the sending end of XRC names is a placeholder.
            completions: [Some(first.completions.clone()), apart_ring.filter(|_| !is_extended)],
            sends: [first, second],
            events,
            _woken: woken,
            path,
            destination,
        };
        // SAFETY: the rig has every handle that is left, none is taken out or replaced, and the rings' heap is constant.
        unsafe { stage.freeze(rig, Duration::ZERO, Some(page)) }
    }
}

/// What the step up to `state` requires.
pub fn needed(transport: Transport, state: State, path: Path) -> Attributes {
    let (is_datagram, bare) =
        (transport == Transport::Datagram, Attributes { state: Some(state), ..Attributes::default() });
    let reliably = matches!(transport, Transport::Reliable | Transport::ExtendedSender).then_some(1);
    match state {
        State::Idle => Attributes {
            partition_index: Some(0),
            port: Some(1),
            queue_key: is_datagram.then_some(1),
            access: (!is_datagram).then_some(Access::ALL),
            ..bare
        },
        State::Receiving if !is_datagram => Attributes {
            path: Some(path),
            mtu: Some(1024),
            peer: Some(1),
            first_received: Some(0),
            answered_reads: reliably,
            receiver_delay: reliably,
            ..bare
        },
        State::Ready => Attributes {
            first_sent: Some(0),
            timeout: reliably,
            retries: reliably,
            receiver_retries: reliably,
            reads: reliably,
            ..bare
        },
        _ => bare,
    }
}
