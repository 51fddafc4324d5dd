//! Management datagrams (MADs) to an InfiniBand port that listens, connects, looks a service up and asks the SA.

#![no_main]

mod port;

use std::task::Poll;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::infiniband::fabric::Mad;
use mlx_core::infiniband::{ConnectionEvent as Event, ConnectionId, Offer};
use mlx_core::regs::connection::{ConnectMessage, Disconnect};
use mlx_core::regs::management::{Attribute, ManagementClass as Class, Method, PathRecord, SubnetPacket};
use mlx_fuzz::direct::finish;
use mlx_fuzz::kept::Kept;
use mlx_fuzz::{Patch, pick};
use mlx_interposer::{Exchange, Frozen};
use zerocopy::{FromBytes, IntoBytes, transmute};

use self::port::{MANAGER, OWN_PAIR, PEER, Port, SERVICE, Sent};

const PEERS_ID: u32 = 77;
/// Where a connection message and an SA's record start.
const BODY: usize = 24;
const RECORD: usize = 56;
const PATH_MTU: usize = RECORD + 0x36;
const GROUP_MTU: usize = RECORD + 0x26;

#[derive(Arbitrary, Debug)]
struct Arrival {
    message: Message,
    /// Whether it comes from a third port, and on the other of the two queue pairs.
    is_strangers: bool,
    is_astray: bool,
    /// Whether the program says yes to what it is then asked.
    agrees: bool,
    cut: Option<u8>,
    patches: Vec<Patch>,
}

#[derive(Arbitrary, Debug)]
enum Message {
    /// The port's own request or look-up, turned round.
    Request,
    LookUp,
    /// Any other of the connection manager's, in answer to the port's last message, its request or its look-up.
    Connection {
        kind: u8,
        to: u8,
    },
    Path,
    Group,
    /// A request of some class, which may have come by a directed route.
    Other {
        class: u8,
        method: u8,
        hops: u8,
    },
}

thread_local! {
    static PORT: Kept<(), (Frozen<Port>, Sent)> = Kept::default();
}

fuzz_target!(|input: Vec<Arrival>| PORT.with(|kept| kept.with((), Port::start, |(port, sent)| {
    let (port, mut last) = (port.restore(agent), sent.request);
    // Enough to make a connection from either side, and then change or end it. `management` has longer histories.
    input.iter().take(3).for_each(|arrival| take(port, sent, &mut last, arrival));
})));

/// Firmware answers with the request.
fn agent(exchange: &mut Exchange) {
    if exchange.input.len() == exchange.output.len() {
        exchange.output[16..].copy_from_slice(&exchange.input[16..]);
        exchange.output[16 + 3] = Method::GET_RESPONSE.0;
    }
}

fn body<T: FromBytes>(mad: &Mad) -> T {
    T::read_from_prefix(&mad[BODY..]).unwrap().0
}

/// A sound datagram, and the LID of the port that would send it.
fn compose(message: &Message, sent: &Sent, last: &Mad) -> (Mad, u16) {
    let answer = |mut mad: Mad, mtu: usize| {
        (mad[3], mad[mtu]) = (Method::GET_RESPONSE.0, 4);
        (mad, MANAGER)
    };
    match *message {
        Message::Request => (sent.turned_request, PEER),
        Message::LookUp => (sent.look_up, PEER),
        Message::Connection { kind, to } => {
            let (earlier, mut mad) = (pick(&[last, &sent.request, &sent.look_up], to), [0; 256]);
            let (ids, kind) = (body::<Disconnect>(earlier), ConnectMessage(0x11 + u16::from(kind % 10)));
            let theirs = Some(ids.remote_comm_id()).filter(|&id| id != 0).unwrap_or(PEERS_ID);
            let mut reply =
                *{ Disconnect::ZERO }.set_local_comm_id(theirs).set_remote_comm_id(ids.local_comm_id());
            match kind {
                ConnectMessage::FOUND => reply.set_local_comm_id(ids.local_comm_id()),
                ConnectMessage::DISCONNECT => reply.set_remote_qpn_eecn(OWN_PAIR),
                _ => &mut reply,
            };
            mad[..BODY].copy_from_slice(&earlier[..BODY]);
            mad[BODY..].copy_from_slice(reply.as_bytes());
            mad[16..18].copy_from_slice(&kind.0.to_be_bytes());
            if kind == ConnectMessage::ALTERNATE {
                mad[BODY + 8..].copy_from_slice(&sent.proposal.as_bytes()[8..]);
            }
            (mad, PEER)
        }
        Message::Path => answer(sent.path, PATH_MTU),
        Message::Group => answer(sent.group, GROUP_MTU),
        Message::Other { class, method, hops } => {
            let mut packet = SubnetPacket::ZERO;
            packet.set_base_version(1).set_class_version(1).set_method(Method(method & 0x87));
            packet.set_mgmt_class(Class(pick(&[0x81, 1, 3, 4, 7, 9, 0x21, 0x30], class)));
            packet.set_hop_cnt(hops).set_hop_ptr(hops).set_dr_slid(!0).set_dr_dlid(!0);
            (transmute!(packet), MANAGER)
        }
    }
}

fn take(port: &mut Port, sent: &Sent, last: &mut Mad, arrival: &Arrival) {
    let (mut mad, lid) = compose(&arrival.message, sent, last);
    // Most changes should fall where the fields are.
    arrival
        .patches
        .iter()
        .take(8)
        .enumerate()
        .for_each(|(index, patch)| patch.apply(&mut mad[..if index % 2 == 0 { 96 } else { 256 }]));
    let (header, lid): (SubnetPacket, _) = (transmute!(mad), if arrival.is_strangers { 99 } else { lid });
    let (before, pending) = (port.management.counters(), port.pending());
    let length = arrival.cut.map_or(mad.len(), usize::from);
    port.lanes.deliver(header.mgmt_class().is_subnet_management() != arrival.is_astray, lid, &mad[..length]);
    finish(port.management.serve(&mut port.device)).unwrap();

    let (counters, answers) = (port.management.counters(), port.lanes.take_sent());
    let is_malformed = length != mad.len() || arrival.is_astray || header.base_version() != 1;
    assert_eq!(counters.received, before.received + 1);
    assert!(!is_malformed || (counters.malformed == before.malformed + 1 && answers.is_empty()));
    assert!(header.method().0 & 0x80 == 0 || answers.is_empty(), "a response was answered");
    for ((was, is), question) in pending.into_iter().zip(port.pending()).zip([&sent.path, &sent.group]) {
        let is_answer =
            !is_malformed && lid == MANAGER && mad[1] == question[1] && mad[3] == Method::GET_RESPONSE.0;
        // The transaction and the attribute, and a status other than busy.
        let is_its = mad[8..18] == question[8..18] && mad[4..6] != [0, 1];
        assert_eq!(is, was && !(is_answer && is_its));
    }
    if let (true, Poll::Ready(Ok(route))) = (pending[0], port.management.answer(&port.path)) {
        let record = PathRecord::read_from_prefix(&mad[RECORD..]).unwrap().0;
        assert_eq!((route.lid, route.gid.0, header.status().0), (record.dlid(), *record.dgid(), 0));
        assert!((256..=4096).contains(&route.mtu));
    }
    if let Poll::Ready(Ok(group)) = port.management.answer(&port.group) {
        assert!((256..=4096).contains(&group.mtu()));
    }
    while let Some((id, event)) = port.management.next_event() {
        assert!(!is_malformed && (header.mgmt_class(), header.method()) == (Class::CONNECTION, Method::SEND));
        check(port, sent, (id, event), (&mad, header.attr_id(), lid));
        react(port, id, event, arrival.agrees);
    }
    let mut said = answers.into_iter().chain(port.lanes.take_sent());
    *last = said.rfind(|mad| mad[1] == Class::CONNECTION.0).unwrap_or(*last);
}

/// An event follows only from its own kind of message, and only the peer can move the port's own exchanges.
fn check(
    port: &Port,
    sent: &Sent,
    (id, event): (ConnectionId, Event),
    (mad, kind, lid): (&Mad, Attribute, u16),
) {
    use ConnectMessage as Kind;
    let causes: &[_] = match event {
        Event::Requested { .. } | Event::ServiceRequested { .. } => &[Kind::REQUEST],
        Event::LookedUp { .. } => &[Kind::LOOK_UP],
        Event::Accepted => &[Kind::REPLY],
        Event::Established => &[Kind::READY],
        Event::Rejected(_) => &[Kind::REJECT, Kind::FOUND],
        Event::Found(_) => &[Kind::FOUND],
        // A peer that offers a queue pair again has forgotten its last connection.
        Event::Disconnected => &[Kind::DISCONNECT, Kind::DISCONNECTED, Kind::REQUEST, Kind::REPLY],
        Event::AlternateProposed => &[Kind::ALTERNATE],
        _ => &[],
    };
    assert!(causes.contains(&Kind(kind.0)), "{event:?} after {kind:?}");
    if matches!(event, Event::Accepted | Event::Found(_)) {
        let ids = body::<Disconnect>(mad);
        let (named, own) = match event {
            Event::Accepted => (ids.remote_comm_id(), &sent.request),
            _ => (ids.local_comm_id(), &sent.look_up),
        };
        assert_eq!((lid, named), (PEER, body::<Disconnect>(own).local_comm_id()));
    }
    if let Event::ServiceRequested { service, .. } = event {
        let (route, most) = (port.management.peer(id).unwrap().route, port.management.port().unwrap().mtu);
        assert!(service == SERVICE && (256..=most).contains(&route.mtu));
    }
}

fn react(Port { management, .. }: &mut Port, id: ConnectionId, event: Event, agrees: bool) {
    let offer = Offer { queue_pair: OWN_PAIR, ..Offer::default() };
    match event {
        Event::Requested { .. } | Event::ServiceRequested { .. } if agrees => {
            management.accept_detached(id, offer, &[])
        }
        Event::LookedUp { .. } if agrees => management.introduce_detached(id, (OWN_PAIR, 1), &[]),
        Event::Accepted if agrees => management.confirm_detached(id),
        Event::Requested { .. }
        | Event::ServiceRequested { .. }
        | Event::LookedUp { .. }
        | Event::Accepted => management.reject(id, &[]),
        Event::AlternateProposed if agrees => management.refuse_alternate(id),
        Event::Established if !agrees => management.disconnect(id),
        _ => Ok(()),
    }
    .unwrap();
}
