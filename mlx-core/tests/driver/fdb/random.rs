//! Random rules with random actions, in the FDB and in the host's own tables, held against plain code that knows
//! nothing of tables, masks or bytes.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use mlx_core::eswitch::Vxlan;
use mlx_core::ethernet::{Destination, Outlet, Rewrite, Rule, RuleHandle, TcpFlags};
use mlx_core::{MacAddress, Vport};

use super::packet::{Ip, Packet, TCP, UDP, VXLAN_PORT};
use super::{Dpu, FAR, NEAR, Place};
use crate::bench_top::On;

/// Each field has few values, so that rules overlap and frames miss them narrowly.
fn address(random: &mut Rng, is_ipv4: bool) -> IpAddr {
    let last = random.u8(1..3);
    if is_ipv4 {
        [10, 0, 0, last].into()
    } else {
        [0x2001, 0xdb8, 0, last.into(), 0, 7, 0, last.into()].into()
    }
}

fn plain_packet(random: &mut Rng) -> Packet {
    let is_ipv4 = random.bool();
    let ip = Ip {
        ends: [(); 2].map(|()| SocketAddr::new(address(random, is_ipv4), random.choice([7, 53]).unwrap())),
        protocol: random.choice([TCP, UDP]).unwrap(),
        dscp: random.choice([0, 46]).unwrap(),
        ttl: random.u8(2..),
        is_fragment: random.u8(..6) == 0,
        is_syn: random.bool(),
        is_ack: random.bool(),
    };
    Packet {
        macs: [2, 4].map(|first| [first, 0, 0, 0, 0, random.u8(..2)]),
        tags: Vec::from_iter(random.bool().then(|| random.u16(..8) << 13 | random.u16(7..9))),
        ip: (random.u8(..10) != 0).then_some(ip),
        inner: None,
    }
}

fn random_packet(random: &mut Rng) -> Packet {
    let mut packet = plain_packet(random);
    if let Some(ip) = packet.ip.as_mut().filter(|_| random.u8(..3) == 0) {
        (ip.protocol, ip.is_fragment) = (UDP, false);
        ip.ends[1].set_port(VXLAN_PORT);
        packet.inner = Some((random.u32(1..3) << 20 | 5, Box::new(plain_packet(random))));
    }
    packet
}

type Test = Box<dyn Fn(&Packet) -> bool>;
type Change = Box<dyn Fn(&mut Packet)>;

/// A rule, and the same as plain tests and changes.
#[derive(Default)]
struct Drawn {
    rule: Rule,
    tests: Vec<Test>,
    changes: Vec<Change>,
    pops: bool,
    /// What the tests make sure of.
    has_tag: bool,
    has_version: bool,
    has_protocol: bool,
}

impl Drawn {
    fn test(&mut self, rule: Rule, test: impl Fn(&Packet) -> bool + 'static) {
        self.rule = rule;
        self.tests.push(Box::new(test));
    }

    fn test_ip(&mut self, rule: Rule, test: impl Fn(Ip) -> bool + 'static) {
        self.test(rule, move |packet| packet.ip.is_some_and(&test));
    }

    /// Tests on some headers of a packet.
    fn like(like: &Packet, random: &mut Rng) -> Self {
        let (mut it, mut chosen) = (Self::default(), |in_ten: u8| random.u8(..10) < in_ten);
        let (mac, tag, ethertype) =
            (like.macs[1], like.tags.first().map(|tag| tag & 0xfff), like.ethertype());
        if chosen(2) {
            it.test(it.rule.destination_mac(MacAddress(mac)), move |packet| packet.macs[1] == mac);
        }
        if chosen(4) {
            it.has_tag = tag.is_some();
            let rule = tag.map_or(it.rule.untagged(), |id| it.rule.vlan(id));
            it.test(rule, move |packet| packet.tags.first().map(|tag| tag & 0xfff) == tag);
        }
        if chosen(6) {
            it.has_version = like.ip.is_some();
            it.test(it.rule.ethertype(ethertype), move |packet| packet.ethertype() == ethertype);
        }
        let Some(like) = like.ip else { return it };
        let (source, port) = (like.ends[0].ip(), like.ends[0].port());
        if chosen(2) {
            it.has_version = true;
            it.test_ip(it.rule.source_ip(source, if source.is_ipv4() { 32 } else { 64 }), move |ip| {
                ip.ends[0].ip() == source
            });
        }
        if chosen(3) && (like.dscp != 0 || it.has_version) {
            it.test_ip(it.rule.dscp(like.dscp), move |ip| ip.dscp == like.dscp);
        }
        if like.is_fragment || chosen(1) {
            let rule = it.rule.fragments(like.is_fragment);
            it.test(rule, move |packet| packet.ip.is_some_and(|ip| ip.is_fragment) == like.is_fragment);
        }
        if chosen(6) {
            it.has_protocol = true;
            it.test_ip(it.rule.protocol(like.protocol), move |ip| ip.protocol == like.protocol);
        }
        if it.has_protocol && !like.is_fragment && chosen(3) {
            it.test_ip(it.rule.source_port(port), move |ip| !ip.is_fragment && ip.ends[0].port() == port);
        }
        if it.has_protocol && !like.is_fragment && like.protocol == TCP && chosen(4) {
            let (set, clear) =
                if like.is_syn { (TcpFlags::SYN, TcpFlags::ACK) } else { (TcpFlags::ACK, TcpFlags::SYN) };
            let test = move |ip: Ip| !ip.is_fragment && (ip.is_syn, ip.is_ack) == (like.is_syn, !like.is_syn);
            it.test_ip(it.rule.tcp_flags(set, clear), test);
        }
        it
    }

    /// Changes that its tests allow. Those that need whole packets add a test.
    fn change(&mut self, like: &Packet, random: &mut Rng) -> Rewrite {
        let (is_ipv4, is_whole) = (like.ethertype() == 0x0800, like.ip.is_some_and(|ip| !ip.is_fragment));
        let (address, side, mac) =
            (address(random, is_ipv4), random.usize(..2), [6, 5, 4, 3, 2, random.u8(..)]);
        let (mut rewrite, mut needs_whole) = (Rewrite::new(), false);
        let mut add = |possible: bool, change: Change| {
            (possible && random.u8(..3) == 0).then(|| self.changes.push(change)).is_some()
        };
        let of_ip = |change: Box<dyn Fn(&mut Ip)>| -> Change {
            Box::new(move |packet| change(packet.ip.as_mut().unwrap()))
        };
        if add(true, Box::new(move |packet| packet.macs[side] = mac)) {
            rewrite = [Rewrite::source_mac, Rewrite::destination_mac][side](rewrite, MacAddress(mac));
        }
        if add(self.has_tag, Box::new(|packet| packet.tags[0] = packet.tags[0] & 0xf000 | 8)) {
            rewrite = rewrite.vlan(8);
        }
        if add(self.has_version, of_ip(Box::new(|ip| ip.dscp = 46))) {
            rewrite = rewrite.dscp(46);
        }
        if add(self.has_version, of_ip(Box::new(|ip| ip.ttl -= 1))) {
            rewrite = rewrite.decrement_ttl();
        }
        if add(
            self.has_version && self.has_protocol && is_whole,
            of_ip(Box::new(move |ip| ip.ends[side].set_ip(address))),
        ) {
            (rewrite, needs_whole) =
                (if side == 0 { rewrite.source_ip(address) } else { rewrite.destination_ip(address) }, true);
        }
        if add(self.has_protocol && is_whole, of_ip(Box::new(move |ip| ip.ends[side].set_port(53)))) {
            (rewrite, needs_whole) =
                ([Rewrite::source_port, Rewrite::destination_port][side](rewrite, 53), true);
        }
        self.test(self.rule, move |packet| !needs_whole || packet.ip.is_some_and(|ip| !ip.is_fragment));
        rewrite
    }

    fn change_all(&mut self, like: &Packet, random: &mut Rng) -> (bool, Rewrite) {
        let pops = self.has_tag && random.bool();
        if pops {
            self.has_tag = false;
            self.changes.push(Box::new(|packet| _ = packet.tags.remove(0)));
        }
        (pops, self.change(like, random))
    }

    fn new(random: &mut Rng, changes: bool) -> Self {
        let like = random_packet(random);
        let (mut it, mut changed) = (Self::like(&like, random), None);
        if let Some((vni, inner_like)) = like.inner.clone().filter(|_| random.u8(..4) != 0) {
            let mut inner = Self::like(&inner_like, random);
            it.rule = it.rule.inner(inner.rule);
            if random.bool() {
                it.test(it.rule.vni(vni), move |packet| packet.tunnelled().is_some_and(|it| it.0 == vni));
            }
            if changes && random.bool() {
                changed = Some(inner.change_all(&inner_like, random));
                it.rule = it.rule.decapsulate();
                it.changes.push(Box::new(|packet| *packet = *packet.inner.take().unwrap().1));
                it.changes.extend(inner.changes);
            }
            let passes = move |packet: &Packet| inner.tests.iter().all(|test| test(packet));
            it.test(it.rule, move |packet| packet.tunnelled().is_some_and(|it| passes(&it.1)));
        }
        if let Some((pops, rewrite)) = changed.or_else(|| changes.then(|| it.change_all(&like, random))) {
            it.pops = pops;
            it.rule = if pops { it.rule.pop_vlan() } else { it.rule }.rewrite(rewrite);
        }
        it
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Vport(Vport),
    Tunnel(usize),
    Queue(usize),
}

struct InForce {
    drawn: Drawn,
    handle: RuleHandle,
    source: Option<Vport>,
    priority: u8,
    ways: Vec<Way>,
    frames: Cell<u64>,
}

/// The rule that takes a packet, if any does. It is `Err` if two have the right to.
fn winner<'a>(rules: &'a [InForce], source: Vport, packet: &Packet) -> Result<Option<&'a InForce>, ()> {
    let passes = |rule: &&InForce| {
        rule.source.is_none_or(|it| it == source) && rule.drawn.tests.iter().all(|test| test(packet))
    };
    let highest = rules.iter().filter(passes).map(|rule| rule.priority).max();
    let mut winners = rules.iter().filter(passes).filter(|rule| Some(rule.priority) == highest);
    let first = winners.next();
    winners.next().map_or(Ok(first), |_| Err(()))
}

const TUNNELS: [[&str; 2]; 2] =
    [["192.0.2.1:0", "192.0.2.2:4789"], ["[2001:db8::a]:0", "[2001:db8::b]:4789"]];

/// The frame without its outer UDP source port, which the card picks. A tunnel's has no checksum.
fn without_entropy(mut frame: Vec<u8>) -> Vec<u8> {
    if frame[..6] == FAR.0 {
        let udp = if frame[12] == 8 { 34 } else { 54 };
        frame[udp..][..2].fill(0);
    }
    frame
}

type Copies = Vec<(Place, Vec<u8>)>;

/// The copies of a packet, and the rules that count it.
fn predict(
    [fdb, own]: &[Vec<InForce>; 2],
    source: Vport,
    mut packet: Packet,
) -> Result<(Copies, Vec<&InForce>), ()> {
    let (mut copies, mut takers) = (Vec::new(), Vec::new());
    let mut follow = |rules, packet: &mut Packet, otherwise| {
        let Some(rule) = winner(rules, source, packet)? else { return Ok(vec![otherwise]) };
        rule.drawn.changes.iter().for_each(|change| change(packet));
        takers.push(rule);
        Ok(rule.ways.clone())
    };
    for way in follow(fdb, &mut packet, Way::Vport(Vport::EMBEDDED_CPU))? {
        let mut packet = packet.clone();
        match way {
            Way::Vport(Vport::UPLINK) => copies.push((Place::Wire, packet.bytes())),
            Way::Vport(Vport::HOST) => {
                for way in follow(own, &mut packet, Way::Queue(0))? {
                    let Way::Queue(index) = way else { unreachable!() };
                    copies.push((Place::HostQueue(index), packet.bytes()));
                }
            }
            Way::Tunnel(index) => {
                let (ip, length) =
                    (Some(Ip::udp(TUNNELS[index].map(|end| end.parse().unwrap()))), packet.bytes().len());
                let inner = Some((index as u32, Box::new(packet)));
                let mut frame = Packet { macs: [NEAR.0, FAR.0], tags: Vec::new(), ip, inner }.bytes();
                let checksum = frame.len() - length - 10;
                frame[checksum..][..2].fill(0);
                copies.push((Place::Wire, frame));
            }
            _ => copies.push((Place::Software, packet.bytes())),
        }
    }
    copies.sort();
    Ok((copies, takers))
}

#[test]
fn the_card_switches_and_changes_frames_as_plain_code_does() {
    let (mut changed, mut untouched, mut in_doubt) = (0, 0, 0);
    for seed in 0..8 {
        let (random, mut dpu, mut rules) =
            (&mut Rng::with_seed(seed), Dpu::new(), [Vec::<InForce>::new(), Vec::new()]);
        let tunnels = [0, 1].map(|index| {
            let [local, remote] = TUNNELS[index].map(|end| end.parse::<SocketAddr>().unwrap().ip());
            dpu.device
                .create_tunnel(Vxlan::new(index as u32, (NEAR, local), (FAR, remote)))
                .on(&dpu.card)
                .unwrap()
        });
        for round in 0..100 {
            let is_own = random.u8(..3) == 0;
            let (list, Dpu { card, device, host, .. }) = (&mut rules[usize::from(is_own)], &mut dpu);
            let outlet = |way: &Way| match *way {
                Way::Vport(vport) => Outlet::from(vport),
                Way::Tunnel(index) => (&tunnels[index]).into(),
                Way::Queue(index) => (&host.rx[index]).into(),
            };
            let (card, device) = if is_own { (&host.card, &mut host.device) } else { (&*card, device) };
            if random.usize(..20) < list.len() {
                let rule = list.swap_remove(random.usize(..list.len()));
                assert_eq!(
                    device.rule_counters(&rule.handle).on(card).unwrap().frames,
                    rule.frames.get(),
                    "seed {seed}"
                );
                device.remove_rule(rule.handle).on(card).unwrap();
            } else {
                let in_fdb = [Vport::UPLINK, Vport::HOST, Vport::EMBEDDED_CPU]
                    .map(Way::Vport)
                    .into_iter()
                    .chain([0, 1].map(Way::Tunnel));
                let mut ways = if is_own { vec![Way::Queue(0), Way::Queue(1)] } else { in_fdb.collect() };
                random.shuffle(&mut ways);
                ways.truncate(random.choice([0, 1, 1, 1, 2, 2]).unwrap());
                // A rewrite cannot be for the bare wire and a mirror.
                let is_bare = ways.contains(&Way::Vport(Vport::UPLINK));
                let changes = !(ways.is_empty() || is_bare && ways.len() == 2);
                let (mut drawn, priority) =
                    (Drawn::new(random, changes), random.u8(..=Rule::HIGHEST_PRIORITY));
                let needs_source = is_bare || ways.iter().any(|way| matches!(way, Way::Tunnel(_)));
                let sources =
                    &[Some(Vport::UPLINK), Some(Vport::HOST), None][..3 - usize::from(needs_source)];
                let source = random.choice(sources).unwrap().filter(|_| !is_own);
                let mut rule = source
                    .map_or(drawn.rule, |vport| drawn.rule.source_vport(vport))
                    .priority(priority)
                    .counted(true);
                if source.is_some() && !ways.is_empty() && !drawn.pops && random.u8(..3) == 0 {
                    rule = rule.push_vlan(7, 5);
                    drawn.changes.push(Box::new(|packet| packet.tags.insert(0, 5 << 13 | 7)));
                }
                let nowhere = if is_own { Destination::DROP.into() } else { Outlet::DROP_IN_SWITCH };
                let outlet = ways.iter().map(outlet).reduce(Outlet::mirror).unwrap_or(nowhere);
                let handle = device
                    .add_rule(outlet, rule)
                    .on(card)
                    .unwrap_or_else(|error| panic!("{error}: {rule:?}"));
                list.push(InForce { drawn, handle, source, priority, ways, frames: Cell::new(0) });
            }
            if round == 60 {
                dpu.recover();
                rules.iter().flatten().for_each(|rule| rule.frames.set(0));
            }
            for _ in 0..20 {
                let (source, packet) =
                    (random.choice([Vport::UPLINK, Vport::HOST]).unwrap(), random_packet(random));
                let Ok((expected, takers)) = predict(&rules, source, packet.clone()) else {
                    in_doubt += 1;
                    continue;
                };
                let frame = packet.bytes();
                let mut seen = Vec::from_iter(
                    dpu.pass(source, &frame).into_iter().map(|(place, it)| (place, without_entropy(it))),
                );
                seen.sort();
                let taken_by = Vec::from_iter(takers.iter().map(|rule| (&rule.handle, &rule.ways)));
                assert_eq!(seen, expected, "seed {seed}: {packet:?} from {source:?} under {taken_by:?}");
                takers.iter().for_each(|rule| rule.frames.set(rule.frames.get() + 1));
                *if seen.iter().any(|copy| copy.1 != frame) { &mut changed } else { &mut untouched } += 1;
            }
        }
        drop((rules, tunnels));
        dpu.finish();
    }
    assert!(
        changed > 4000 && untouched > 4000 && in_doubt < 2000,
        "the draw is lopsided: {changed}, {untouched}, {in_doubt}"
    );
}
