//! A host that sends a port spoiled copies of the datagrams that it has exchanged with it: those of subnet
//! management, of subnet administration, of the connection manager and of IPoIB.

#![no_main]

#[expect(dead_code, reason = "the driver's tests use the rest")]
#[path = "../../mlx-core/tests/infiniband/rig.rs"]
mod rig;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::Operation;
use mlx_core::infiniband::fabric::{Address, Config, Mad, Transport};
use mlx_core::infiniband::{ConnectConfig, ConnectionEvent, ConnectionId, IpoibConfig, Listener, Route};
use mlx_core::rdma::{Endpoint, QueuePair, QueuePairConfig, Reliable, Request};
use mlx_fuzz::{Patch, assert_memory_respected};
use mlx_regs::erf::RecordHeader;
use mlx_sim::{Profile, SimHal};
use pcap_file::pcap::PcapReader;

use self::rig::{Host, Subnet, ip, ipv6, packet};

type Connection = (ConnectionId, QueuePair<SimHal, Reliable>);

const PORT: u16 = 7174;
const IPOIB_KEY: u32 = 0xb1b;

#[derive(Arbitrary, Debug)]
struct Input {
    /// Whether the manager runs on the hostile host or on the other.
    hostile_manager: bool,
    /// Whether IPoIB is in connected mode, so that its requests and replies are among the datagrams.
    connected: bool,
    /// Which datagram is sent again, its changes, and the tenths of a second that pass then.
    forgeries: Vec<(u8, Vec<Patch>, u8)>,
}

#[derive(Clone, Default)]
struct Capture(Arc<Mutex<Vec<u8>>>);

impl Capture {
    /// The queue pair that each datagram went to, and its bytes.
    fn datagrams(&self) -> Vec<(u32, Vec<u8>)> {
        const DATAGRAM: u8 = 0x64;
        let (file, mut datagrams) = (self.0.lock().unwrap(), Vec::new());
        let mut reader = PcapReader::new(&file[..]).unwrap();
        while let Some(record) = reader.next_packet().transpose().unwrap() {
            let packet = &record.data()[size_of::<RecordHeader>()..];
            let transport = &packet[if packet[1] & 3 == 3 { 48 } else { 8 }..packet.len() - 6];
            if transport[0] == DATAGRAM {
                let to = u32::from_be_bytes([0, transport[5], transport[6], transport[7]]);
                datagrams.push((to, transport[20..].into()));
            }
        }
        datagrams
    }
}

impl Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fuzz_target!(|input: Input| {
    let (mut memory, seen) = (rig::manager_memory(), Capture::default());
    let mut subnet = Subnet::pair(Profile::Cx4Infiniband, &rig::options());
    subnet.hosts = subnet
        .hosts
        .into_iter()
        .map(|host| host.with_room_for(if input.connected { 5 } else { 2 }))
        .collect();
    subnet.hosts[0].card.start_capture(seen.clone());
    subnet.hosts[usize::from(!input.hostile_manager)].manage(&mut memory, Config::new());
    let (route, mut pairs) = behave(&mut subnet, input.connected);
    subnet.hosts[0].card.finish_capture().unwrap();

    let mut to_interface = Endpoint::new(route.gid, subnet.hosts[1].interface().link_address().queue_pair);
    to_interface.queue_key = IPOIB_KEY;
    let Host { device, card, domain, address, .. } = &mut subnet.hosts[0];
    let (delay, config) = (&mut card.delay(), QueuePairConfig::datagram(IPOIB_KEY));
    let idle = device.create_queue_pair(domain, address.as_ref().unwrap(), config).wait(delay).unwrap();
    let mut forger = device.activate(idle).wait(delay).unwrap();
    let destination = forger.destination(route.to(to_interface)).unwrap();

    let seen = seen.datagrams();
    for (index, patches, tenths) in input.forgeries.into_iter().take(24) {
        let (to, mut bytes) = seen[usize::from(index) % seen.len()].clone();
        patches.into_iter().for_each(|patch| patch.apply(&mut bytes));
        if to > 1 {
            let mut buffer = subnet.hosts[0].device.create_buffers(1, 256).unwrap().next().unwrap();
            buffer.set(&bytes).unwrap();
            forger.post(Request::send_to(buffer, &destination)).unwrap();
        } else {
            let mad = Mad::try_from(bytes).unwrap();
            let to = if mad[1] == 0x81 { Address::DIRECTED } else { Address::new(route.lid, to) };
            subnet.hosts[0].management.send(to, &mad).unwrap();
        }
        // What the forgery has changed then has a packet to carry.
        subnet.hosts[1].interface().send(&packet(ip(1), ip(0), &[0; 3000])).unwrap();
        subnet.turn(Duration::from_millis(1));
        while let Some((id, event)) = subnet.hosts[1].management.next_event() {
            let idle = subnet.hosts[1].idle();
            let Host { management, device, card, .. } = &mut subnet.hosts[1];
            match event {
                ConnectionEvent::Requested { .. } | ConnectionEvent::ServiceRequested { .. } => {
                    pairs.extend(
                        management
                            .accept(device, id, idle, &[])
                            .wait(&mut card.delay())
                            .ok()
                            .map(|it| (id, it)),
                    );
                }
                ConnectionEvent::LookedUp { .. } => management.reject(id, &[]).unwrap(),
                ConnectionEvent::AlternateProposed => {
                    // A path that leads nowhere is refused, as is the other host's queue pair.
                    for (_, pair) in pairs.iter_mut().filter(|it| it.0 == id) {
                        let _ = management.load_alternate(device, id, pair).wait(&mut card.delay());
                    }
                }
                ConnectionEvent::Disconnected => management.disconnect(id).unwrap(),
                _ => {}
            }
        }
        subnet.turn(Duration::from_millis(100) * u32::from(tenths));
    }

    drop((forger, pairs));
    for Host { card, device, management, ipoib, domain, address, .. } in subnet.hosts {
        drop((management, ipoib, domain, address));
        device.close().wait(&mut card.delay()).unwrap();
        assert_memory_respected(&card);
        assert!(card.allocations().is_empty());
    }
});

/// Makes one of each kind of exchange, and returns the way to the second host and the queue pairs.
fn behave(subnet: &mut Subnet<'_>, connected: bool) -> (Route, Vec<Connection>) {
    subnet.come_up();
    let config = IpoibConfig::new().depth(16).connections(2);
    subnet.create_interfaces(|_| if connected { config.connected(4096) } else { config });
    subnet.await_interfaces();
    subnet.deliver((0, 1), &packet(ip(0), ip(1), b"four"));
    subnet.deliver((1, 0), &packet(ipv6(1), ipv6(0), b"six"));
    let (route, any) = (subnet.route(0, 1), (ip(1), PORT).into());
    for listener in [Listener::Port(any), Listener::DatagramPort(any), Listener::Service(1)] {
        subnet.hosts[1].management.listen_for(listener).unwrap();
    }
    let to_port = ConnectConfig::to_port(&route, ((ip(0), 1).into(), any)).data(b"hello");
    let mut kept = Vec::new();
    // The first ends, and the second stays for the forgeries to work on.
    for (config, stays) in [(to_port, false), (ConnectConfig::to_service(&route, 1).alternate(&route), true)]
    {
        let client = subnet.hosts[0].idle();
        let asking = subnet.hosts[0].management.connect_with(&client, config).unwrap();
        let (asked, server) = (subnet.event(1).0, subnet.hosts[1].idle());
        let Host { management, device, card, .. } = &mut subnet.hosts[1];
        kept.push((asked, management.accept(device, asked, server, &[]).wait(&mut card.delay()).unwrap()));
        subnet.event(0);
        let Host { management, device, card, .. } = &mut subnet.hosts[0];
        let client = management.confirm(device, asking, client).wait(&mut card.delay()).unwrap();
        assert_eq!(subnet.event(1).1, ConnectionEvent::Established);
        if stays {
            subnet.hosts[0].management.propose_alternate(asking, &route).unwrap();
            subnet.event(1);
            subnet.hosts[1].management.refuse_alternate(asked).unwrap();
        } else {
            subnet.hosts[0].management.disconnect(asking).unwrap();
            subnet.event(1);
        }
        subnet.event(0);
        kept.push((asking, client));
    }

    let Host { management, device, card, domain, address, .. } = &mut subnet.hosts[0];
    let creating = device.create_queue_pair(domain, address.as_ref().unwrap(), QueuePairConfig::datagram(1));
    let asker = creating.wait(&mut card.delay()).unwrap();
    management.look_up(&asker, to_port).unwrap();
    let (asked, _) = subnet.event(1);
    subnet.hosts[1].management.reject(asked, &[]).unwrap();
    subnet.event(0);
    (route, kept)
}
