//! What a side can listen for: addresses, service ids, datagram services and partitions.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mlx_core::Error;
use mlx_core::infiniband::fabric::{Config, Member, Membership, Policy, Ports};
use mlx_core::infiniband::{
    ConnectConfig, ConnectionEvent as Event, DATAGRAM_PORT_KEY, Listener, RejectReason, Route,
};
use mlx_core::rdma::{
    AddressConfig, Datagram, Idle, LocalAddress, QueuePair, QueuePairConfig, RdmaError, Reliable, Request,
};
use mlx_sim::{Impairment, Profile, SimHal};

use crate::bench_top::{On, small};
use crate::connections::{PORT, complete, on_each_link};
use crate::finish;
use crate::migration::exchange;
use crate::rig::{self, Host, Subnet, ip, ipv6};

const SERVICE: u64 = 0x1000_0000_0000_0048;

fn add_address(host: &mut Host<'_>, config: AddressConfig) -> LocalAddress {
    let address = host.device.create_address(config).on(&host.card).unwrap();
    host.management.add_address(&address).unwrap();
    address
}

fn idle_on(host: &mut Host<'_>, address: &LocalAddress) -> QueuePair<SimHal, Reliable, Idle> {
    host.device.create_queue_pair(&host.domain, address, QueuePairConfig::reliable()).on(&host.card).unwrap()
}

/// Connects queue pairs on these addresses, uses them, and disconnects.
fn converse(subnet: &mut Subnet<'_>, addresses: &[LocalAddress; 2], config: ConnectConfig<'_>) {
    let [client, server] = [0, 1].map(|host| idle_on(&mut subnet.hosts[host], &addresses[host]));
    let asking = subnet.hosts[0].management.connect_with(&client, config).unwrap();
    let (asked, _) = subnet.event(1);
    assert_eq!(subnet.hosts[1].management.peer(asked).unwrap().own_gid, addresses[1].gid());

    let other = subnet.hosts[1].idle();
    let Host { management, device, card, .. } = &mut subnet.hosts[1];
    let refused = management.accept(device, asked, other, &[]).on(card).unwrap_err();
    assert!(matches!(refused.error, Error::Rdma(RdmaError::BadAddress(_))), "{refused}");

    let mut pairs = complete(subnet, (asking, client), (asked, server)).map(|end| end.1);
    exchange(subnet, &mut pairs).unwrap();
    subnet.hosts[1].management.disconnect(asked).unwrap();
    assert_eq!([subnet.event(0).1, subnet.event(1).1], [Event::Disconnected; 2]);
    assert!(subnet.hosts.iter().all(|host| host.management.counters().repeated == 0));
}

#[test]
fn a_service_id_takes_92_bytes_and_no_ip_header() {
    on_each_link(|subnet| {
        subnet.hosts[1].management.listen_for(Listener::Service(SERVICE)).unwrap();
        let (route, idle, data) = (subnet.route(0, 1), subnet.hosts[0].idle(), Vec::from_iter(1..=93));
        let config = ConnectConfig::to_service(&route, SERVICE);
        let outcome = subnet.hosts[0].management.connect_with(&idle, config.data(&data));
        assert!(matches!(outcome, Err(Error::Rdma(RdmaError::TooLarge { most: 92, .. }))), "{outcome:?}");
        let asking = subnet.hosts[0].management.connect_with(&idle, config.data(&data[..92])).unwrap();
        let (asked, request) = subnet.event(1);
        assert!(
            matches!(request, Event::ServiceRequested { service: SERVICE, gid, .. } if gid == idle.endpoint().gid)
        );
        assert_eq!(subnet.hosts[1].management.peer_data(asked), &data[..92]);
        let listening = subnet.hosts[1].idle();
        let mut pairs = complete(subnet, (asking, idle), (asked, listening)).map(|end| end.1);
        exchange(subnet, &mut pairs).unwrap();

        subnet.hosts[1].management.stop_listening_for(Listener::Service(SERVICE));
        let idle = subnet.hosts[0].idle();
        subnet.hosts[0].management.connect_with(&idle, config).unwrap();
        assert_eq!(subnet.event(0).1, Event::Rejected(RejectReason::INVALID_SERVICE_ID));
        assert_eq!(subnet.hosts[1].management.next_refusal().unwrap().service, SERVICE);
    });
}

#[test]
fn one_management_listens_on_several_addresses() {
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true));
    subnet.pass(Duration::from_secs(5));
    subnet.hosts[1].management.listen(PORT).unwrap();
    type Address = fn(usize) -> (IpAddr, u16);
    let kinds: [Address; 4] =
        [|host| (ip(host + 10), 0), |host| (ipv6(host), 0), |host| (ip(host), 7), |host| (ipv6(host), 7)];
    for kind in kinds {
        let addresses = [0, 1].map(|host| {
            let (ip, vlan) = kind(host);
            let config = if vlan == 0 { AddressConfig::Roce(ip) } else { AddressConfig::RoceVlan(ip, vlan) };
            add_address(&mut subnet.hosts[host], config)
        });
        let ends = (SocketAddr::new(kind(0).0, 1), SocketAddr::new(kind(1).0, PORT));
        converse(&mut subnet, &addresses, ConnectConfig::to_port(&Route::to_ip(kind(1).0), ends));
    }

    // A listener for one address, and an address that the management was not given.
    let Host { management, device, card, .. } = &mut subnet.hosts[1];
    management.listen_for(Listener::Port((ip(11), 1).into())).unwrap();
    let stranger = device.create_address(AddressConfig::Roce(ip(20))).on(card).unwrap();
    for (to, port, reason) in
        [(1, 1, RejectReason::INVALID_SERVICE_ID), (20, PORT, RejectReason::INVALID_GID)]
    {
        let (idle, ends) =
            (subnet.hosts[0].idle(), (SocketAddr::new(ip(0), 1), SocketAddr::new(ip(to), port)));
        subnet.hosts[0].management.connect(&idle, &Route::to_ip(ip(to)), ends, &[]).unwrap();
        assert_eq!(subnet.event(0).1, Event::Rejected(reason));
        assert_eq!(
            subnet.hosts[1].management.next_refusal().map(|it| (it.reason, it.ends)),
            Some((reason, Some(ends)))
        );
    }
    assert_eq!(subnet.hosts[0].management.add_address(&stranger), Err(Error::WrongDevice));
    drop(stranger);
    finish(subnet);
}

/// With `set_deth_sqpn`, the two hosts cannot reach each other in the default partition.
#[test]
fn connections_and_refusals_keep_to_their_partition() {
    for sends_for_qp1 in [true, false] {
        let mut memory = rig::manager_memory();
        let mut subnet = Subnet::star(3, &rig::options().sends_for_qp1(sends_for_qp1));
        let default = if sends_for_qp1 { Ports::Manager } else { Ports::All };
        let members = [(0x7fff, default), (5, Ports::All), (6, Ports::All)]
            .map(|(key, ports)| Member::new(key, ports, Membership::Full));
        subnet.hosts[2].manage(&mut memory, Config::new());
        let policy = Policy { members: Some(&members), ..Policy::default() };
        subnet.hosts[2].manager.as_mut().unwrap().configure(Config::new(), &policy).unwrap();
        subnet.come_up();
        subnet.hosts[1].management.listen_for(Listener::Service(SERVICE)).unwrap();
        let [five, six] = [5, 6].map(|key| {
            let gid = subnet.hosts[1].port().gid;
            let query = subnet.hosts[0].management.find_route_in(gid, key).unwrap();
            subnet.answer(0, &query).unwrap()
        });

        let addresses =
            [0, 1].map(|host| add_address(&mut subnet.hosts[host], AddressConfig::InfinibandPartition(5)));
        converse(&mut subnet, &addresses, ConnectConfig::to_service(&five, SERVICE));

        let address = add_address(&mut subnet.hosts[0], AddressConfig::InfinibandPartition(6));
        let idle = idle_on(&mut subnet.hosts[0], &address);
        let management = &mut subnet.hosts[0].management;
        assert!(management.connect_with(&idle, ConnectConfig::to_service(&five, SERVICE)).is_err());
        management.connect_with(&idle, ConnectConfig::to_service(&six, SERVICE)).unwrap();
        assert_eq!(subnet.event(0).1, Event::Rejected(RejectReason::UNSUPPORTED));
        drop((idle, address, addresses));
        finish(subnet);
    }
}

fn datagrams(host: &mut Host<'_>) -> QueuePair<SimHal, Datagram> {
    drop(host.idle());
    let Host { device, card, domain, address, .. } = host;
    let config = QueuePairConfig::datagram(DATAGRAM_PORT_KEY);
    let mut idle = device.create_queue_pair(domain, address.as_ref().unwrap(), config).on(card).unwrap();
    idle.receive(0, device.create_buffers(1, 8).unwrap().next().unwrap()).unwrap();
    device.activate(idle).on(card).unwrap()
}

#[test]
fn a_datagram_service_is_found_or_refused() {
    on_each_link(|subnet| {
        let (route, ends) = (subnet.route(0, 1), (SocketAddr::new(ip(0), 1), SocketAddr::new(ip(1), PORT)));
        let [mut client, mut server] = [0, 1].map(|host| datagrams(&mut subnet.hosts[host]));
        let config = ConnectConfig::to_port(&route, ends).data(&[7; 180]);
        // What listens for connections at that port has no datagram service.
        subnet.hosts[0].management.look_up(&client, config).unwrap();
        assert_eq!(subnet.event(0).1, Event::Rejected(RejectReason::INVALID_SERVICE_ID));

        subnet.hosts[1].management.listen_for(Listener::DatagramPort(ends.1)).unwrap();
        let asking = subnet.hosts[0].management.look_up(&client, config).unwrap();
        let (asked, _) = subnet.event(1);
        subnet.hosts[1].management.reject(asked, b"no").unwrap();
        assert_eq!(subnet.event(0), (asking, Event::Rejected(RejectReason::CONSUMER_DEFINED)));
        assert_eq!(subnet.hosts[0].management.peer_data(asking)[..3], *b"no\0");

        let asking = subnet.hosts[0].management.look_up(&client, config).unwrap();
        let (asked, event) = subnet.event(1);
        assert!(matches!(event, Event::LookedUp { ends: Some(told), .. } if told == ends), "{event:?}");
        assert_eq!(subnet.hosts[1].management.peer_data(asked), [7; 180]);
        // The first answer is lost, and the program is not asked again.
        subnet.hosts[1].card.impair(Impairment::seeded(0).loss(1.0));
        subnet.hosts[1].management.introduce(asked, &server, &[9; 136]).unwrap();
        subnet.hosts[1].card.impair(Impairment::seeded(0));
        let (_, Event::Found(path)) = subnet.event(0) else { panic!("it was not found") };
        assert_eq!(subnet.hosts[0].management.peer_data(asking), [9; 136]);
        assert_eq!(
            (subnet.hosts[1].management.next_event(), subnet.hosts[0].management.counters().repeated),
            (None, 1)
        );
        client.post(Request::send_to(b"hello", &client.destination(path).unwrap())).unwrap();
        assert_eq!(*subnet.until(|_| server.poll().unwrap()).buffer.unwrap(), *b"hello");
    });
}
