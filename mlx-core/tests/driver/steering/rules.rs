//! Rules: their life, their counters, and their limits.

use std::net::{Ipv4Addr, Ipv6Addr};

use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Destination, Filter, ReceiveConfig, Rewrite, RssConfig, Rule, TcpFlags};
use mlx_core::{Config, Device, Error, Vport};
use mlx_interposer::Interposer;
use mlx_regs::Opcode;
use mlx_sim::{Card, Profile};

use super::{Flow, Sorter};
use crate::bench_top::{ETHERNET, On, small};
use crate::safety::abandon;

/// Matches just [`Flow::numbered`].
pub(super) fn for_flow(number: u16) -> Rule {
    Rule::new().udp().source_port(1000 + number)
}

#[test]
fn rules_come_and_go_without_disturbing_other_frames() {
    for profile in ETHERNET {
        let (mut sorter, mut device) = Sorter::slow(profile);
        device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
        // Each flow's queue, now and after the change under way. The last has no rule.
        let mut queues = [[Some(0); 2]; 5];
        let traffic = |queues: [[Option<usize>; 2]; 5]| {
            move |sorter: &mut Sorter| {
                for (number, allowed) in (0..).zip(queues) {
                    assert!(
                        allowed.contains(&sorter.queue_of(Flow::numbered(number))),
                        "flow {number} on {profile}"
                    );
                }
            }
        };
        let mut handles = Vec::new();
        for (number, queue) in [Some(1), Some(2), None, Some(3)].into_iter().enumerate() {
            let destination = queue.map_or(Destination::DROP, |queue| (&sorter.queues[queue]).into());
            let rule = for_flow(number as u16).priority(number as u8 / 2);
            queues[number][1] = queue;
            handles.push(sorter.during(device.add_rule(destination, rule), traffic(queues)).unwrap());
            queues[number] = [queue; 2];
            traffic(queues)(&mut sorter);
            assert_eq!(handles[number].rule(), rule);
        }
        for (number, handle) in handles.into_iter().enumerate() {
            queues[number][1] = Some(0);
            sorter.during(device.remove_rule(handle), traffic(queues)).unwrap();
            queues[number] = [Some(0); 2];
            traffic(queues)(&mut sorter);
        }
        sorter.finish(device);
    }
}

#[test]
fn rules_outlive_the_filter_and_its_queue() {
    let (mut sorter, mut device) = Sorter::new(Profile::Cx4LxRecorded);
    let everything = Filter::new().promiscuous(true);
    device.steer(&sorter.queues[3], everything).on(&sorter.card).unwrap();
    let rule = device.add_rule(&sorter.queues[1], for_flow(1)).on(&sorter.card).unwrap();
    let queues = |sorter: &mut Sorter| [0, 1].map(|number| sorter.queue_of(Flow::numbered(number)));
    sorter.queues.pop();
    device.settle().on(&sorter.card).unwrap();
    assert_eq!(queues(&mut sorter), [None, Some(1)]);
    device.steer(&sorter.queues[2], everything).on(&sorter.card).unwrap();
    assert_eq!(queues(&mut sorter), [Some(2), Some(1)]);
    drop(rule);
    device.settle().on(&sorter.card).unwrap();
    assert_eq!(queues(&mut sorter), [Some(2), Some(2)]);
    sorter.finish(device);
}

#[test]
fn a_rule_counts_what_it_takes_even_to_drop_it() {
    let (mut sorter, mut device) = Sorter::new(Profile::Cx4Lx);
    device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
    let rules = [(1, Destination::DROP), (2, (&sorter.queues[1]).into())]
        .map(|(number, to)| device.add_rule(to, for_flow(number).counted(true)).on(&sorter.card).unwrap());
    for number in [0, 1, 1, 2, 1, 2] {
        sorter.arrival(Flow::numbered(number));
    }
    let length = Flow::numbered(0).frame().len() as u64;
    for (rule, frames) in rules.into_iter().zip([3, 2]) {
        let counters = device.rule_counters(&rule).on(&sorter.card).unwrap();
        assert_eq!(counters.frames, frames);
        // A card may count each frame's checksum too.
        assert!([length, length + 4].contains(&(counters.bytes / frames)), "{counters:?}");
    }
    sorter.finish(device);
}

#[test]
fn a_rule_whose_adding_is_dropped_is_not_in_force() {
    for steps in 0.. {
        let (mut sorter, mut device) = Sorter::slow(Profile::Cx4Lx);
        device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
        let ended =
            abandon(device.add_rule(&sorter.queues[1], for_flow(1).counted(true)), steps, &sorter.card);
        if steps % 2 == 0 {
            device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
        }
        let rule = device.add_rule(&sorter.queues[2], for_flow(2)).on(&sorter.card).unwrap();
        let queues = [0, 1, 2].map(|number| sorter.queue_of(Flow::numbered(number)));
        assert_eq!(queues, [Some(0), Some(0), Some(2)], "after {steps} steps");
        drop(rule);
        sorter.finish(device);
        if ended {
            break;
        }
    }
}

#[test]
fn a_rule_that_cannot_work_is_refused_with_the_reason() {
    let (sorter, mut device) = Sorter::new(Profile::Cx4LxRecorded);
    let (rule, v4, v6) = (Rule::new(), Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
    let one_version = "a rule's addresses and ethertype must be of one IP version";
    for (rule, reason) in [
        (rule.counted(true), "this function does not support counting a rule's frames (flow_counter)"),
        (rule.priority(8), "a rule's priority must be from 0 to 7, not 8"),
        (rule.tag(0), "a rule's tag must be from 1 to 16777215, not 0"),
        (rule.tag(1 << 24), "a rule's tag must be from 1 to 16777215, not 16777216"),
        (rule.vlan(4096), "a VLAN id must be from 0 to 4095, not 4096"),
        (rule.ethertype(0x8100), "a rule's ethertype is the one after the VLAN tags: match a tag by its id"),
        (rule.source_ip(v4, 33), "the length of a prefix must be from 0 to 32, not 33"),
        (rule.destination_ip(v6, 129), "the length of a prefix must be from 0 to 128, not 129"),
        (rule.source_ip(v4, 8).destination_ip(v6, 8), one_version),
        (rule.source_ip(v4, 8).ethertype(0x86dd), one_version),
        (
            rule.tcp().ethertype(0x0806),
            "a rule on the IP protocol cannot have an ethertype other than IPv4 or IPv6",
        ),
        (rule.protocol(0), "a rule on IP protocol 0 must give an address or an ethertype"),
        (rule.destination_port(80), "a rule on ports must be for TCP or UDP"),
        (rule.dscp(64), "a DSCP must be from 0 to 63, not 64"),
        (rule.dscp(0), "a rule on DSCP 0 must give an address, a protocol or an ethertype"),
        (rule.udp().tcp_flags(TcpFlags::SYN, TcpFlags::NONE), "a rule on TCP flags must be for TCP"),
        (
            rule.tcp().tcp_flags(TcpFlags::SYN, TcpFlags::SYN | TcpFlags::ACK),
            "a TCP flag cannot be both set and clear",
        ),
        (rule.vni(1).fragments(true), "a rule on fragments cannot test ports, TCP flags or a tunnel"),
        (rule.vni(1 << 24), "a VNI must be from 0 to 16777215, not 16777216"),
        (rule.tcp().vni(1), "a rule on VXLAN must be for UDP"),
        (rule.inner(rule.priority(1)), "the rule for an inner frame can only test its headers"),
        (rule.vlan(1).decapsulate().pop_vlan(), "a rule that pops a VLAN tag must match its id"),
        (rule.push_vlan(1, 8), "a VLAN priority must be from 0 to 7, not 8"),
        (rule.rewrite(Rewrite::new().source_port(1)), "a rule that sets a port must be for TCP or UDP"),
        (
            rule.source_ip(v6, 8).tcp().rewrite(Rewrite::new().source_ip(v4)),
            "a rule that sets an IP address must match that IP version, by an address or an ethertype",
        ),
        (
            rule.source_ip(v6, 8).protocol(58).rewrite(Rewrite::new().source_ip(v6)),
            "a rule that sets an IP address must be for TCP, UDP or IPv4's ICMP",
        ),
    ] {
        assert_eq!(sorter.refusal(device.add_rule(&sorter.queues[0], rule)), reason);
    }
    let handle = device.add_rule(Destination::DROP, rule).on(&sorter.card).unwrap();
    assert_eq!(sorter.refusal(device.rule_counters(&handle)), "the rule is not a counted one");

    let (other, mut stranger) = Sorter::new(Profile::Cx4Lx);
    let wrong = Error::WrongDevice.to_string();
    assert_eq!(other.refusal(stranger.add_rule(&sorter.queues[0], rule)), wrong);
    assert_eq!(other.refusal(stranger.rule_counters(&handle)), wrong);
    assert_eq!(other.refusal(stranger.remove_rule(handle)), wrong);
}

#[test]
fn no_fragment_matches_a_rule_on_ports() {
    let (mut sorter, mut device) = Sorter::new(Profile::Cx4LxRecorded);
    device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
    // A fragment's ports may read as zero.
    let rules = [0, 9].map(|port| {
        device.add_rule(Destination::DROP, Rule::new().udp().destination_port(port)).on(&sorter.card).unwrap()
    });
    // Whole, the first fragment, and the last.
    for (flags_and_offset, arrivals) in [(0u16, 0), (0x2000, 1), (0x0010, 1)] {
        let mut frame = Flow::numbered(0).frame();
        frame[20..22].copy_from_slice(&flags_and_offset.to_be_bytes());
        sorter.card.receive(&frame);
        assert_eq!(sorter.queues[0].receive(&mut sorter.burst), Ok(arrivals));
        sorter.burst.clear();
    }
    drop(rules);
    sorter.finish(device);
}

#[test]
fn a_missing_capability_is_named() {
    let (sorter, mut device) = Sorter::new(Profile::Cx4Lx);
    let rule = Rule::new();
    let mut reasons = Vec::from_iter(
        [
            rule.vni(1),
            rule.inner(rule.tcp()),
            rule.decapsulate(),
            rule.vlan(1).pop_vlan(),
            rule.source_vport(Vport::UPLINK).push_vlan(1, 0),
            rule.udp().rewrite(Rewrite::new().source_port(1)),
        ]
        .map(|rule| sorter.refusal(device.add_rule(&sorter.queues[0], rule))),
    );
    reasons.push(sorter.refusal(device.create_hairpin()));
    reasons
        .push(sorter.refusal(device.create_rss_group(&sorter.queues, RssConfig::new().inner_headers(true))));
    let names = reasons.iter().map(|reason| reason.rsplit('(').next().unwrap().trim_end_matches(')'));
    let expected = "outer_vxlan_vni inner_ip_protocol decap pop_vlan push_vlan max_modify_header_actions hairpin inner_ip_version";
    assert_eq!(Vec::from_iter(names).join(" "), expected);
    sorter.finish(device);
}

#[test]
fn a_card_whose_tables_hold_no_rule_refuses_one() {
    /// In the reply with the flow tables' capabilities.
    const LOG_MAX_FT_SIZE: usize = 0x10 + 0x40 + 4;
    for log_size in [0, 1] {
        let card = Card::with_options(Profile::Cx4Lx, small());
        let (hal, _bus) = Interposer::new(&card, move |exchange| {
            if exchange.opcode() == Opcode::QUERY_HCA_CAP && exchange.op_mod() >> 1 == 7 {
                exchange.output[LOG_MAX_FT_SIZE] = log_size;
            }
        });
        let mut device = Device::open(hal, Config::new()).on(&card).unwrap();
        let pool = device.create_pool(PoolConfig::new(512)).unwrap();
        let queue = device.create_receive_queue(&pool, ReceiveConfig::new().depth(16)).on(&card).unwrap();
        let refusal = device.add_rule(&queue, Rule::new().udp()).on(&card).unwrap_err();
        assert!(refusal.to_string().contains("room for a rule"), "{refusal}");
    }
}
