//! The subnet manager on the driver.

use std::collections::HashSet;
use std::time::Duration;

use mlx_core::infiniband::fabric::layouts::{Attribute, ManagementClass, Method, PortInfo, SubnetPacket};
use mlx_core::infiniband::fabric::{Address, Config, Event, Role, Routing, Transport};
use mlx_core::infiniband::fabric::{
    Congestion, Member, Membership, Policy, Ports, Problem, Protection, broadcast_group,
};
use mlx_core::infiniband::{
    ConnectConfig, ConnectionEvent, IpoibConfig, LogicalState, ManagementConfig, RejectReason,
};
use mlx_core::rdma::RdmaError;
use mlx_sim::{Card, Fabric, Impairment, Profile};

use crate::bench_top::{On, open};
use crate::rig::{Host, Subnet, ip, manager_memory, options, packet};
use crate::{finish, on_one_switch};

/// Switches in a ring, with a host on each.
fn ring<'m>(switches: usize, unaided: bool) -> Subnet<'m> {
    let fabric = Fabric::new();
    let ports: Vec<_> = (0..switches).map(|_| fabric.add_switch(4)).collect();
    (0..switches).for_each(|index| fabric.link(ports[index][1], ports[(index + 1) % switches][2]));
    let options = options().agent_answers_unaided(unaided).coherent_packets(false);
    Subnet::new(fabric, ports.iter().map(|ports| ports[0]).collect(), &options)
}

#[test]
fn ports_come_up_whether_or_not_firmware_answers_unaided() {
    for unaided in [true, false] {
        let mut memory = manager_memory();
        let mut subnet = ring(3, unaided);
        subnet.pass(Duration::from_secs(5));
        assert!(
            subnet.hosts.iter().all(|host| (host.port().state, host.port().lid) == (LogicalState::INIT, 0))
        );
        subnet.hosts[0].manage(&mut memory, Config::new().lanes(4).subnet_prefix(0xfec0 << 48));
        subnet.come_up();

        let ports: Vec<_> = subnet.hosts.iter().map(Host::port).collect();
        assert_eq!(ports.iter().map(|port| port.lid).collect::<HashSet<_>>().len(), 3);
        for (host, port) in subnet.hosts.iter_mut().zip(&ports).skip(1) {
            assert_eq!((port.manager_lid, port.width, port.speed_mbps), (ports[0].lid, 4, 100_000));
            assert_eq!(u128::from_be_bytes(port.gid.0), 0xfec0 << 112 | u128::from(port.guid));
            assert_eq!(host.management.counters().for_agent == 0, unaided);
            assert!(host.device.partitions().on(&host.card).unwrap().eq([0xffff]));
        }
        finish(subnet);
    }
}

#[test]
fn two_cards_need_no_switch() {
    let mut memory = manager_memory();
    let mut subnet = Subnet::pair(Profile::Cx4Infiniband, &options().late(true));
    subnet.hosts[1].manage(&mut memory, Config::new());
    subnet.come_up();
    subnet.start_ipoib();
    subnet.deliver((0, 1), &packet(ip(0), ip(1), b"back to back"));
    let Host { device, card, .. } = &mut subnet.hosts[0];
    let counters = device.infiniband_counters().on(card).unwrap();
    assert!(counters.sent.frames > 0 && counters.received.frames > 0, "{counters:?}");
    finish(subnet);
}

#[test]
fn a_host_that_is_plugged_in_again_keeps_its_lid_and_its_groups() {
    on_one_switch(3, |subnet| {
        subnet.start_ipoib();
        let lid = subnet.hosts[2].port().lid;
        subnet.fabric.unplug(subnet.ports[2]);
        // The switch's trap brings this about, long before the next sweep is due.
        subnet.pass(Duration::from_secs(1));
        assert!(subnet.hosts[0].reports.iter().any(|event| matches!(event, Event::Went(_))));
        assert_eq!((subnet.hosts[2].port().state, subnet.hosts[2].port().width), (LogicalState::DOWN, 0));
        subnet.fabric.attach(&subnet.hosts[2].card, subnet.ports[2]);
        subnet.come_up();
        assert_eq!(subnet.hosts[2].port().lid, lid);
        subnet.deliver((1, 2), &packet(ip(1), [192, 0, 2, 255].into(), b"broadcast"));
    });
}

#[test]
fn a_subnet_comes_up_over_links_that_lose_and_repeat() {
    let mut memory = manager_memory();
    let mut subnet = ring(3, false);
    for (seed, host) in (1..).zip(&subnet.hosts) {
        host.card.impair(Impairment::seeded(seed).loss(0.1).duplication(0.1).reordering(0.1));
    }
    subnet.hosts[0].manage(&mut memory, Config::new());
    subnet.come_up();
    subnet.start_ipoib();
    subnet.deliver((1, 2), &packet(ip(1), ip(2), b"at last"));
    let counters = subnet.hosts[0].manager.as_ref().unwrap().counters();
    assert!(counters.retries > 0 && counters.unexpected > 0, "{counters:?}");
    finish(subnet);
}

#[test]
fn a_standby_takes_over_and_hosts_join_their_groups_again() {
    let (mut first, mut second) = (manager_memory(), manager_memory());
    let mut subnet = Subnet::star(3, &options());
    let config = Config::new().sweep_period(Duration::from_secs(1));
    subnet.hosts[0].manage(&mut first, config.priority(5));
    subnet.hosts[1].manage(&mut second, config.priority(1));
    let role = |subnet: &Subnet<'_>| subnet.hosts[1].manager.as_ref().unwrap().role();
    subnet.come_up();
    subnet.until(|subnet| matches!(role(subnet), Role::Standby(_)).then_some(()));
    subnet.start_ipoib();

    let host = &mut subnet.hosts[0];
    host.manager.take().unwrap().stop(&mut host.management).unwrap();
    subnet.come_up();
    assert_eq!(role(&subnet), Role::Master);
    subnet.deliver((2, 0), &packet(ip(2), [192, 0, 2, 255].into(), b"broadcast"));
    assert_eq!(subnet.hosts[2].port().manager_lid, subnet.hosts[1].port().lid);
    finish(subnet);
}

#[test]
fn shortest_paths_deadlock_a_ring_and_the_chosen_routing_does_not() {
    const SWITCHES: usize = 5;
    const PACKETS: usize = 12;
    for routing in [Routing::MinHop, Routing::Auto] {
        let mut memory = manager_memory();
        let mut subnet = ring(SWITCHES, true);
        subnet.hosts[0].manage(&mut memory, Config::new().routing(routing));
        subnet.come_up();
        subnet.start_ipoib();
        let flows = (0..SWITCHES).map(|from| (from, (from + 2) % SWITCHES));
        flows.clone().for_each(|(from, to)| subnet.deliver((from, to), &packet(ip(from), ip(to), b"first")));

        subnet.fabric.pause(true);
        for (from, to) in flows {
            subnet.hosts[to].packets.clear();
            for _ in 0..PACKETS {
                assert_eq!(subnet.hosts[from].interface().send(&packet(ip(from), ip(to), b"more")), Ok(true));
            }
        }
        subnet.fabric.pause(false);
        subnet.pass(Duration::from_millis(20));
        let all_arrived = subnet.hosts.iter().all(|host| host.packets.len() == PACKETS);
        assert_eq!([all_arrived, subnet.fabric.waiting() == 0], [routing == Routing::Auto; 2], "{routing}");
        finish(subnet);
    }
}

#[test]
fn datagrams_that_make_no_sense_are_counted_and_do_no_harm() {
    on_one_switch(3, |subnet| {
        let (victim, before) = (subnet.hosts[1].port().lid, subnet.hosts[1].management.counters());
        // The base version, the class, its version and the method.
        for header in [[9, 3, 2, 1], [1, 7, 99, 3], [1, 3, 2, 0x81], [1, 0x30, 1, 1]] {
            let mut mad = [0; 256];
            mad[..4].copy_from_slice(&header);
            assert_eq!(subnet.hosts[2].management.send(Address::new(victim, 1), &mad), Ok(true));
        }
        subnet.pass(Duration::from_millis(20));
        let after = subnet.hosts[1].management.counters();
        assert_eq!((after.malformed - before.malformed, after.unexpected - before.unexpected), (2, 2));
        assert_eq!(subnet.route(1, 2).lid, subnet.hosts[2].port().lid);
    });
}

#[test]
fn management_and_interfaces_take_no_more_memory_than_they_say() {
    let card = Card::with_options(Profile::Cx4Infiniband, options());
    let mut device = open(&card);
    let (management, ipoib) =
        (ManagementConfig::infiniband().connections(300), IpoibConfig::new().neighbours(500));
    let before = card.allocations();
    let _made = (
        device.create_management(management).on(&card).unwrap(),
        device.create_ipoib(ipoib).on(&card).unwrap(),
    );
    let (after, needs) = (card.allocations(), management.memory(64).plus(ipoib.memory(64)));
    let most = needs.coherent + needs.packets;
    assert!((most * 8 / 10..=most).contains(&(after.dma_bytes - before.dma_bytes)), "{needs:?} {after:?}");
    assert!(after.private_bytes - before.private_bytes <= needs.private, "{needs:?} {after:?}");
}

#[test]
fn a_management_follows_a_moved_partition_and_a_new_one_withdraws_old_claims() {
    on_one_switch(2, |subnet| {
        let (route, stale) = (subnet.route(0, 1), subnet.hosts[0].idle());
        let mut request = SubnetPacket::ZERO;
        request.set_base_version(1).set_mgmt_class(ManagementClass::DIRECTED).set_class_version(1);
        request.set_method(Method::SET).set_attr_id(Attribute::PARTITION_TABLE);
        request.set_dr_slid(0xffff).set_dr_dlid(0xffff).data_mut()[..4]
            .copy_from_slice(&[0x80, 1, 0xff, 0xff]);
        let Host { management, device, card, manager, .. } = &mut subnet.hosts[0];
        *manager = None;
        management.send(Address::DIRECTED, &zerocopy::transmute!(request)).unwrap();
        (0..3).for_each(|_| management.serve(device).on(card).unwrap());
        assert_eq!(management.counters().partition_moves, 1);
        // The peer is no member of the partition that now has the first place.
        let outcome = subnet.hosts[0].management.connect_with(&stale, ConnectConfig::to_service(&route, 1));
        assert_eq!(outcome, Err(RdmaError::PartitionMoved.into()));
        subnet.hosts[0].address = None;
        let idle = subnet.hosts[0].idle();
        subnet.hosts[0].management.connect_with(&idle, ConnectConfig::to_service(&route, 1)).unwrap();
        assert_eq!(subnet.event(0).1, ConnectionEvent::Rejected(RejectReason::INVALID_SERVICE_ID));
        drop((idle, stale));

        let Host { management, mut device, card, domain, .. } = subnet.hosts.remove(0);
        drop((management, domain));
        let mut management = device.create_management(ManagementConfig::infiniband()).on(&card).unwrap();
        request.set_method(Method::GET).set_attr_id(Attribute::PORT_INFO).set_attr_mod(1);
        management.send(Address::DIRECTED, &zerocopy::transmute!(request)).unwrap();
        management.serve(&mut device).on(&card).unwrap();
        let mut reply = [0; _];
        management.receive(&mut reply).unwrap().unwrap();
        let reply: SubnetPacket = zerocopy::transmute!(reply);
        let info: PortInfo = zerocopy::transmute!(*reply.data());
        assert!(info.lid() != 0 && !info.is_sm());
    });
}

#[test]
fn a_switch_that_holds_few_requests_drops_none_unless_the_manager_is_told_to_send_more() {
    for (config, loses) in [(Config::new(), false), (Config::new().in_flight(32), true)] {
        let mut memory = manager_memory();
        let mut subnet = Subnet::star(3, &options().switch_holds_requests(4));
        subnet.hosts[0].manage(&mut memory, config);
        subnet.come_up();
        assert_eq!(subnet.hosts[0].manager.as_ref().unwrap().counters().retries > 0, loses);
        finish(subnet);
    }
}

#[test]
fn however_switches_and_ports_differ_one_master_is_left_after_its_cable_was_out() {
    for seed in 0..24 {
        let (mut first, mut second) = (manager_memory(), manager_memory());
        let fabric = Fabric::new();
        let (left, right) = (fabric.add_switch(4), fabric.add_switch(4));
        fabric.link(left[3], right[3]);
        let mut subnet = Subnet::new(fabric, vec![left[0], right[0], right[1]], &options().seed(seed));
        let config = Config::new().sweep_period(Duration::from_secs(1)).lanes(4);
        subnet.hosts[0].manage(&mut first, config.priority(5));
        subnet.come_up();
        subnet.hosts[1].manage(&mut second, config);
        let roles = |subnet: &Subnet<'_>| [0, 1].map(|at| subnet.hosts[at].manager.as_ref().unwrap().role());
        subnet.start_ipoib();

        subnet.fabric.unplug(left[0]);
        subnet.until(|subnet| (roles(subnet) == [Role::Master; 2]).then_some(()));
        subnet.fabric.attach(&subnet.hosts[0].card, left[0]);
        subnet.until(|subnet| matches!(roles(subnet), [Role::Master, Role::Standby(_)]).then_some(()));
        subnet.deliver((2, 0), &packet(ip(2), [192, 0, 2, 255].into(), b"broadcast"));
        assert_eq!(subnet.hosts[2].port().manager_lid, subnet.hosts[0].port().lid, "seed {seed}");
        finish(subnet);
    }
}

#[test]
fn a_port_claims_no_manager_once_its_management_is_gone() {
    let is_sm = |device: &mut mlx_core::Device<mlx_sim::SimHal>, card: &mlx_sim::Card| {
        let (mut command, mut request) =
            (mlx_core::regs::infiniband::ProcessManagementDatagram::default(), SubnetPacket::ZERO);
        request.set_base_version(1).set_mgmt_class(ManagementClass::LID_ROUTED).set_class_version(1);
        request.set_method(Method::GET).set_attr_id(Attribute::PORT_INFO).set_attr_mod(1);
        *command.set_port(1).mad_mut() = zerocopy::transmute!(request);
        let mut output = [0; 16 + 256];
        // SAFETY: it only reads the port.
        unsafe { device.execute(zerocopy::IntoBytes::as_bytes(&command), &mut output) }.on(card).unwrap();
        <PortInfo as zerocopy::FromBytes>::ref_from_prefix(&output[16 + 64..]).unwrap().0.is_sm()
    };
    for ib_virt in [true, false] {
        let mut memory = crate::rig::manager_memory();
        let mut subnet = crate::rig::Subnet::star(2, &crate::rig::options().ib_virt(ib_virt));
        subnet.hosts[0].manage(&mut memory, mlx_core::infiniband::fabric::Config::new());
        subnet.come_up();
        let Host { management, mut device, card, .. } = subnet.hosts.remove(0);
        assert!(is_sm(&mut device, &card));
        drop(management);
        assert!(!is_sm(&mut device, &card));
    }
}

/// Has a host's port ask its own agent, or its switch's, and returns the reply.
fn ask_agent(subnet: &mut Subnet<'_>, hops: u8, method: Method, key: u64) -> Option<PortInfo> {
    let mut request = SubnetPacket::ZERO;
    request.set_base_version(1).set_mgmt_class(ManagementClass::DIRECTED).set_class_version(1).set_mkey(key);
    request.set_method(method).set_attr_id(Attribute::PORT_INFO).set_hop_cnt(hops).initial_path_mut()[1] = 1;
    let (management, mut reply) = (&mut subnet.hosts[1].management, [0; _]);
    management.advertise_manager(true).unwrap();
    management
        .send(Address::DIRECTED, &zerocopy::transmute!(*request.set_dr_slid(0xffff).set_dr_dlid(0xffff)))
        .unwrap();
    subnet.pass(Duration::from_millis(5));
    subnet.hosts[1].management.receive(&mut reply).unwrap()?;
    let reply: SubnetPacket = zerocopy::transmute!(reply);
    Some(zerocopy::transmute!(*reply.data()))
}

#[test]
fn cards_and_switches_hold_to_their_m_key_until_its_lease_ends() {
    for (protection, shown) in
        [(Protection::Readable, Some(7)), (Protection::Hidden, Some(0)), (Protection::Silent, None)]
    {
        let mut memory = manager_memory();
        let mut subnet = Subnet::star(3, &options());
        subnet.hosts[0].manage(&mut memory, Config::new().management_key(7, protection, 2));
        subnet.come_up();
        subnet.start_ipoib();
        let manager = subnet.hosts[0].manager.take();
        let keys = |subnet: &mut Subnet<'_>, method, key| {
            [0, 1].map(|hops| ask_agent(subnet, hops, method, key).map(|port| port.mkey()))
        };
        assert_eq!(keys(&mut subnet, Method::GET, 7), [Some(7); 2]);
        assert_eq!(keys(&mut subnet, Method::GET, 8), [shown; 2]);
        assert_eq!(keys(&mut subnet, Method::SET, 8), [None; 2]);
        subnet.hosts[1].management.advertise_manager(false).unwrap();
        subnet.hosts[0].manager = manager;
        subnet.pass(Duration::from_secs(3));
        let is_named = |event: &&Event| matches!(event, Event::Problem(Problem::WrongKey(_)));
        assert!(subnet.hosts[0].reports.iter().filter(is_named).count() >= 2);
        subnet.deliver((1, 2), &packet(ip(1), ip(2), b"unharmed"));

        subnet.hosts[0].manager = None;
        assert_eq!(keys(&mut subnet, Method::GET, 8), [shown; 2], "the manager has renewed the lease");
        keys(&mut subnet, Method::SET, 8);
        subnet.pass(Duration::from_secs(3));
        assert_eq!(keys(&mut subnet, Method::GET, 8), [Some(7); 2]);
    }
}

#[test]
fn a_policy_reaches_cards_and_switches_however_they_differ() {
    for seed in 0..8 {
        let mut memory = manager_memory();
        let mut subnet = Subnet::star(3, &options().seed(seed));
        let server = Member::new(0x7fff, Ports::Guid(subnet.hosts[0].port().guid), Membership::Full);
        let policy = Policy {
            members: Some(&[server, Member::new(5, Ports::All, Membership::Limited)]),
            groups: &[broadcast_group(0x7fff)],
            congestion: Some(&Congestion::default()),
            ..Policy::default()
        };
        subnet.hosts[0].manage(&mut memory, Config::new());
        let config =
            Config::new().lmc(2).lanes(2).watch_errors(true).management_key(7, Protection::Silent, 0);
        subnet.hosts[0].manager.as_mut().unwrap().configure(config, &policy).unwrap();
        subnet.come_up();
        subnet.start_ipoib();
        subnet.deliver((1, 0), &packet(ip(1), ip(0), b"to the server"));
        for to in [ip(2), [192, 0, 2, 255].into()] {
            subnet.hosts[1].interface().send(&packet(ip(1), to, b"to another limited member")).unwrap();
        }
        subnet.pass(Duration::from_secs(1));
        assert_eq!(subnet.hosts[2].packets, [[0; 0]; 0], "seed {seed}");

        let Host { device, card, .. } = &mut subnet.hosts[2];
        assert!(device.partitions().on(card).unwrap().eq([0x7fff, 5]));
        let Host { manager, reports, .. } = &subnet.hosts[0];
        let is_problem =
            |event: &&Event| matches!(event, Event::Problem(problem) if *problem != Problem::NoLink);
        assert_eq!(reports.iter().find(is_problem), None, "seed {seed}");
        assert!(
            manager
                .as_ref()
                .unwrap()
                .nodes()
                .flat_map(|node| node.ports())
                .all(|port| port.errors().is_some())
        );
        finish(subnet);
    }
}
