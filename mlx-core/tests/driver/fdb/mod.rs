//! Rules in the FDB of a DPU, whose host runs this driver too.

mod packet;
mod random;

use std::net::{Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::eswitch::{SwitchConfig, Vxlan};
use mlx_core::ethernet::{
    Destination, Filter, Outlet, ReceiveConfig, ReceiveQueue, Rewrite, Rule, SendConfig, SendQueue,
};
use mlx_core::regs::Opcode;
use mlx_core::regs::steering::{self, CreateFlowGroup, DestinationType};
use mlx_core::{Config, Device, Error, Event, MacAddress, Operation, Vport};
use mlx_sim::{Card, ObjectKind, Profile, SimHal, TestWire};
use zerocopy::FromBytes;

use self::packet::Packet;
use crate::bench_top::{On, assert_clean, bytes, open, small};

const NEAR: MacAddress = MacAddress([2, 0, 0, 0, 1, 1]);
const FAR: MacAddress = MacAddress([2, 0, 0, 0, 1, 2]);

/// Where a frame comes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Wire,
    Software,
    HostQueue(usize),
}

struct Host {
    card: Card,
    device: Device<SimHal>,
    tx: SendQueue<SimHal>,
    /// The filter leads to the first.
    rx: [ReceiveQueue<SimHal>; 2],
    burst: Burst,
}

struct Dpu {
    card: Card,
    wire: TestWire,
    device: Device<SimHal>,
    missed: ReceiveQueue<SimHal>,
    burst: Burst,
    host: Host,
}

/// Runs an operation of the host's, which may wait for its manager.
fn served<T>(
    cards: [&Card; 2],
    manager: &mut Device<SimHal>,
    operation: impl Future<Output = Result<T, Error>>,
) -> T {
    let mut operation = pin!(operation);
    for _ in 0..100_000 {
        if let Poll::Ready(outcome) = operation.as_mut().step() {
            return outcome.unwrap();
        }
        if manager.poll() == Some(Event::SwitchChanged) {
            manager.follow_switch().on(cards[0]).unwrap();
        }
        cards.iter().for_each(|card| card.advance(Duration::from_millis(1)));
    }
    panic!("the host's operation did not end");
}

impl Dpu {
    fn new() -> Self {
        let card = Card::with_options(Profile::BlueFieldDpu, small().renumbering(true));
        let (wire, host, config) = (card.test_wire(), card.host().unwrap(), Config::new().recoverable());
        let (mut device, receive) =
            (Device::open(card.hal(), config).on(&card).unwrap(), ReceiveConfig::new().depth(8));
        let pool = device.create_pool(PoolConfig::new(128)).unwrap();
        let missed = device.create_receive_queue(&pool, receive).on(&card).unwrap();
        device.steer(Destination::DROP, Filter::new().promiscuous(true)).on(&card).unwrap();
        device.start_switch(SwitchConfig::new().representors(&missed)).on(&card).unwrap();
        let host = served([&card, &host], &mut device, async {
            let mut device = Device::open(host.hal(), config).await?;
            let pool = device.create_pool(PoolConfig::new(256))?;
            let tx = device.create_send_queue(&pool, SendConfig::new().depth(64)).await?;
            let rx = [
                device.create_receive_queue(&pool, receive).await?,
                device.create_receive_queue(&pool, receive).await?,
            ];
            device.steer(&rx[0], Filter::new().promiscuous(true)).await?;
            Ok(Host { card: host.clone(), device, tx, rx, burst: pool.burst(8)? })
        });
        let dpu = Self { burst: pool.burst(8).unwrap(), card, wire, device, missed, host };
        dpu.await_links();
        dpu
    }

    fn await_links(&self) {
        [&self.card, &self.host.card].iter().for_each(|card| card.advance(Duration::from_secs(5)));
    }

    /// Resets the manager, which takes the host down too.
    fn recover(&mut self) {
        let Self { card, device, missed, host, .. } = self;
        device.recover().on(card).unwrap();
        missed.recover(device).on(card).unwrap();
        device.follow_switch().on(card).unwrap();
        served([card, &host.card], device, async {
            host.device.recover().await?;
            for queue in &mut host.rx {
                queue.recover(&mut host.device).await?;
            }
            host.tx.recover(&mut host.device).await
        });
        self.await_links();
    }

    /// Sends a frame from the wire or the host, and gives its copies in the order of their places.
    fn pass(&mut self, source: Vport, frame: &[u8]) -> Vec<(Place, Vec<u8>)> {
        let Self { wire, missed, burst, host, .. } = self;
        if source == Vport::UPLINK {
            wire.inject(frame);
        } else {
            host.burst.push(frame).unwrap();
            assert_eq!(host.tx.send(&mut host.burst), Ok(1));
            host.card.advance(Duration::from_micros(50));
        }
        let mut copies = Vec::from_iter(wire.take().into_iter().map(|frame| (Place::Wire, frame)));
        let mut collect = |place, queue: &mut ReceiveQueue<SimHal>, burst: &mut Burst| {
            queue.receive(burst).unwrap();
            copies.extend(burst.iter().map(|frame| (place, bytes(frame))));
            burst.clear();
        };
        collect(Place::Software, missed, burst);
        for (index, queue) in host.rx.iter_mut().enumerate() {
            collect(Place::HostQueue(index), queue, &mut host.burst);
        }
        copies
    }

    fn places(&mut self, source: Vport, packet: &Packet) -> Vec<Place> {
        self.pass(source, &packet.bytes()).into_iter().map(|copy| copy.0).collect()
    }

    fn finish(self) {
        let Self { card, mut device, missed, burst, host, .. } = self;
        let host_card = host.card.clone();
        served([&card, &host_card], &mut device, async move {
            let Host { device, tx, rx, burst, .. } = host;
            drop((tx, rx, burst));
            device.close().await
        });
        drop((missed, burst));
        assert_eq!(device.close().on(&card), Ok(()));
        assert_eq!((card.rejections(), host_card.rejections()), (vec![], vec![]));
        assert_clean(&card);
    }
}

fn vxlan() -> Vxlan {
    Vxlan::new(42, (NEAR, Ipv4Addr::new(203, 0, 113, 1)), (FAR, Ipv4Addr::new(203, 0, 113, 2)))
}

#[test]
fn a_rule_keeps_its_tunnel_and_rules_share_a_termination_table() {
    let (mut dpu, packet) = (Dpu::new(), Packet::udp(7));
    let live = |dpu: &Dpu, kind| dpu.card.live_objects().iter().filter(|object| object.kind == kind).count();
    let from_wire = |port| Rule::new().source_vport(Vport::UPLINK).udp().destination_port(port);
    let dropping = dpu.device.add_rule(Outlet::DROP_IN_SWITCH, from_wire(6)).on(&dpu.card).unwrap();
    let (tables, tunnel) =
        (live(&dpu, ObjectKind::FlowTable), dpu.device.create_tunnel(vxlan()).on(&dpu.card).unwrap());
    let [one, other] =
        [7, 8].map(|port| dpu.device.add_rule(&tunnel, from_wire(port)).on(&dpu.card).unwrap());
    drop(tunnel);
    dpu.device.remove_rule(other).on(&dpu.card).unwrap();
    assert_eq!((live(&dpu, ObjectKind::FlowTable), live(&dpu, ObjectKind::Reformat)), (tables + 1, 1));
    assert_eq!(dpu.places(Vport::UPLINK, &packet), [Place::Wire]);
    assert_eq!(dpu.places(Vport::UPLINK, &Packet::udp(6)), []);
    dpu.device.remove_rule(one).on(&dpu.card).unwrap();
    assert_eq!((live(&dpu, ObjectKind::FlowTable), live(&dpu, ObjectKind::Reformat)), (tables, 0));
    assert_eq!(dpu.places(Vport::UPLINK, &packet), [Place::Software]);
    drop(dropping);
    dpu.finish();
}

#[test]
fn software_writes_the_header_that_the_card_does() {
    let (mut dpu, frame) = (Dpu::new(), Packet::udp(7).bytes());
    let ipv6 = Vxlan::new(1, (NEAR, Ipv6Addr::LOCALHOST), (FAR, Ipv6Addr::from_bits(2))).vlan(5).port(8472);
    for vxlan in [vxlan().dscp(46).ttl(3), ipv6.dscp(63)] {
        let tunnel = dpu.device.create_tunnel(vxlan).on(&dpu.card).unwrap();
        let rule = dpu.device.add_rule(&tunnel, Rule::new().source_vport(Vport::HOST)).on(&dpu.card).unwrap();
        let [(Place::Wire, mut by_card)] = <[_; 1]>::try_from(dpu.pass(Vport::HOST, &frame)).unwrap() else {
            panic!()
        };
        let source_port = by_card.len() - frame.len() - 16;
        by_card[source_port..][..2].copy_from_slice(&[0xc0, 0]);
        assert_eq!(by_card, [vxlan.header(frame.len(), &mut [0; _]).unwrap(), &frame].concat());
        dpu.device.remove_rule(rule).on(&dpu.card).unwrap();
    }
    dpu.finish();
}

#[test]
fn what_the_switch_cannot_do_is_refused_with_the_reason() {
    fn reason<T: std::fmt::Debug>(card: &Card, operation: impl Future<Output = Result<T, Error>>) -> String {
        operation.on(card).unwrap_err().to_string()
    }
    let (mut dpu, rule, to_host) = (Dpu::new(), Rule::new(), Outlet::from(Vport::HOST));
    let (wire, Dpu { card, device, missed, host, .. }) = (Outlet::from(Vport::UPLINK), &mut dpu);
    for (outlet, rule, expected) in [
        (wire.clone().mirror(&*missed), rule, "a rule cannot send frames both to a queue and to a vport"),
        (
            wire.clone().mirror(Vport::HOST).mirror(Vport::EMBEDDED_CPU),
            rule,
            "a rule can have only one mirror",
        ),
        (wire.clone(), rule, "a rule that leads to the wire must match a source vport"),
        (
            wire.clone().mirror(Vport::HOST),
            rule.rewrite(Rewrite::new().source_mac(NEAR)),
            "a rule that rewrites cannot mirror beside the wire, unless that is by a tunnel",
        ),
        (
            to_host.clone(),
            rule.vlan(1).pop_vlan().push_vlan(2, 0),
            "a rule cannot both pop and push a VLAN tag: rewrite the id instead",
        ),
        (
            (&*missed).into(),
            rule.decapsulate(),
            "this function does not support decapsulation in its own tables while those of its e-switch have tunnels (decap)",
        ),
        (to_host.clone(), rule.tag(1), "a rule in the e-switch cannot tag frames"),
        (to_host.clone(), rule.push_vlan(1, 0), "a rule that pushes a VLAN tag must match a source vport"),
        (Outlet::DROP_IN_SWITCH, rule.decapsulate(), "a rule that drops frames cannot change them"),
    ] {
        assert_eq!(reason(card, device.add_rule(outlet, rule)), expected);
    }
    let mixed = Vxlan::new(1, (NEAR, Ipv4Addr::LOCALHOST), (FAR, Ipv6Addr::LOCALHOST));
    assert_eq!(reason(card, device.create_tunnel(mixed)), "a tunnel's two ends must be of one IP version");
    assert!(reason(&host.card, host.device.add_rule(to_host.clone(), rule)).ends_with("(eswitch_manager)"));
    dpu.finish();

    let card = &Card::with_options(Profile::Cx4Lx, small());
    let mut device = open(card);
    assert_eq!(reason(card, device.add_rule(to_host.clone(), rule)), "the e-switch has not been started");
    device.start_switch(SwitchConfig::new()).on(card).unwrap();
    assert!(reason(card, device.create_tunnel(vxlan())).ends_with("(reformat, decap)"));
    let turning = device.add_rule(wire.clone(), rule.source_vport(Vport::UPLINK));
    assert!(reason(card, turning).ends_with("(termination_table_raw_traffic)"));
    let _plain = device.add_rule(wire, rule.source_vport(Vport::HOST).counted(true)).on(card).unwrap();
    assert_eq!(device.close().on(card), Ok(()));

    let card = &Card::with_options(Profile::Cx5, small());
    let mut device = open(card);
    let hairpin = device.create_hairpin().on(card).unwrap();
    let _own = device.add_rule(&hairpin, rule.decapsulate()).on(card).unwrap();
    device.start_switch(SwitchConfig::new()).on(card).unwrap();
    assert!(reason(card, device.create_tunnel(vxlan())).ends_with("its own tables decapsulate (decap)"));
    let _plain = device.add_rule(to_host, rule.udp()).on(card).unwrap();
    assert_eq!(device.close().on(card), Ok(()));
}

#[test]
fn where_an_e_switch_spans_both_ports_a_vport_is_named_with_its_manager() {
    let card = &Card::with_options(Profile::Cx6Dx, small());
    let (wire, mut device) = (card.test_wire(), open(card));
    device.start_switch(SwitchConfig::new()).on(card).unwrap();
    device.steer(Destination::DROP, Filter::new().promiscuous(true)).on(card).unwrap();
    let before = card.commands().len();
    let _rule = device.add_rule(Vport::UPLINK, Rule::new().source_vport(Vport::UPLINK)).on(card).unwrap();
    let inputs = |opcode| {
        card.commands().split_off(before).into_iter().filter(move |it| it.opcode == opcode).map(|it| it.input)
    };
    let mut groups =
        inputs(Opcode::CREATE_FLOW_GROUP).map(|input| CreateFlowGroup::read_from_prefix(&input).unwrap().0);
    assert!(groups.next_back().unwrap().source_eswitch_owner_vhca_id_valid());
    let items = inputs(Opcode::SET_FLOW_TABLE_ENTRY)
        .map(|input| steering::Destination::read_from_suffix(&input).unwrap().1);
    let to_vports = items.filter(|it| it.destination_type() == DestinationType::VPORT);
    assert_eq!(Vec::from_iter(to_vports.map(|it| it.destination_eswitch_owner_vhca_id_valid())), [true]);
    card.advance(Duration::from_secs(5));
    wire.inject(&Packet::udp(7).bytes());
    assert_eq!(wire.take(), [Packet::udp(7).bytes()]);
}
