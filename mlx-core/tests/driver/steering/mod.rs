//! Which frames arrive, and on which queue.

mod filter;
mod memory;
mod offloads;
mod random_rules;
mod rss;
mod rules;
mod scale;
mod threads;

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use etherparse::{IpNumber, PacketBuilder};
use mlx_core::dma::{Burst, Pool, PoolConfig, ReceiveInfo};
use mlx_core::ethernet::{ReceiveConfig, ReceiveQueue};
use mlx_core::{Config, Device, Operation};
use mlx_sim::{Card, Options, Profile, SimHal, TestWire};

use crate::bench_top::{On, assert_clean, bytes, small};

const OWN: [u8; 6] = [2, 0, 0, 0, 0, 0x10];
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const CUSTOMER_TAG: u16 = 0x8100;
const SERVICE_TAG: u16 = 0x88a8;
const EXPERIMENTAL: u16 = 0x88b5;

/// The headers that the frames of a flow share.
#[derive(Clone, Copy, Debug)]
struct Flow {
    source_mac: [u8; 6],
    destination_mac: [u8; 6],
    /// The type and the id.
    tag: Option<(u16, u16)>,
    /// The protocol, the source and the destination. Only TCP and UDP use the ports.
    ip: Option<(u8, SocketAddr, SocketAddr)>,
}

impl Flow {
    const PLAIN: Self = Self { source_mac: [2, 0, 0, 0, 0, 1], destination_mac: OWN, tag: None, ip: None };

    fn new(protocol: u8, source: &str, destination: &str) -> Self {
        Self { ip: Some((protocol, source.parse().unwrap(), destination.parse().unwrap())), ..Self::PLAIN }
    }

    /// One of many UDP flows.
    fn numbered(number: u16) -> Self {
        Self::new(UDP, &format!("10.0.0.1:{}", 1000 + number), "10.0.0.2:9")
    }

    fn reversed(self) -> Self {
        Self { ip: self.ip.map(|(protocol, source, destination)| (protocol, destination, source)), ..self }
    }

    /// A frame that needs no padding.
    fn frame(&self) -> Vec<u8> {
        self.carrying(&[0x5a; 46])
    }

    /// A VXLAN packet of this flow, which is UDP.
    fn tunnelling(&self, vni: u32, inner: &[u8]) -> Vec<u8> {
        self.carrying(&[&[8, 0, 0, 0], &(vni << 8).to_be_bytes(), inner].concat())
    }

    fn carrying(&self, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        if let Some((protocol, source, destination)) = self.ip {
            let link = PacketBuilder::ethernet2(self.source_mac, self.destination_mac);
            let network = match (source.ip(), destination.ip()) {
                (IpAddr::V4(source), IpAddr::V4(destination)) => {
                    link.ipv4(source.octets(), destination.octets(), 64)
                }
                (IpAddr::V6(source), IpAddr::V6(destination)) => {
                    link.ipv6(source.octets(), destination.octets(), 64)
                }
                _ => panic!("{self:?} mixes the versions of IP"),
            };
            match protocol {
                TCP => network.tcp(source.port(), destination.port(), 0, 100).write(&mut frame, payload),
                UDP => network.udp(source.port(), destination.port()).write(&mut frame, payload),
                other => network.write(&mut frame, IpNumber(other), payload),
            }
            .unwrap();
        } else {
            frame =
                [&self.destination_mac[..], &self.source_mac, &EXPERIMENTAL.to_be_bytes(), payload].concat();
        }
        frame.splice(
            12..12,
            self.tag.into_iter().flat_map(|(kind, id)| [kind, id]).flat_map(u16::to_be_bytes),
        );
        frame
    }
}

/// A card with its link up and four receive queues, to which nothing is steered yet.
struct Sorter {
    card: Card,
    wire: TestWire,
    pool: Pool,
    queues: Vec<ReceiveQueue<SimHal>>,
    burst: Burst,
}

impl Sorter {
    fn new(profile: Profile) -> (Self, Device<SimHal>) {
        Self::with(profile, small(), ReceiveConfig::new())
    }

    /// Commands take time, so frames can arrive between any two.
    fn slow(profile: Profile) -> (Self, Device<SimHal>) {
        Self::with(profile, small().late(true), ReceiveConfig::new())
    }

    fn with(profile: Profile, options: Options, config: ReceiveConfig<'_>) -> (Self, Device<SimHal>) {
        let card = Card::with_options(profile, options.mac(OWN));
        let wire = card.test_wire();
        let mut device = Device::open(card.hal(), Config::new().recoverable()).on(&card).unwrap();
        let pool = device.create_pool(PoolConfig::new(512)).unwrap();
        let queues =
            (0..4).map(|_| device.create_receive_queue(&pool, config.depth(8)).on(&card).unwrap()).collect();
        card.advance(Duration::from_secs(5));
        (Self { burst: pool.burst(8).unwrap(), card, wire, pool, queues }, device)
    }

    /// Sends a frame in, and sees that it arrives whole and at most once.
    #[track_caller]
    fn arrival(&mut self, flow: Flow) -> Option<(usize, ReceiveInfo)> {
        self.arrival_of(&flow.frame())
    }

    #[track_caller]
    fn arrival_of(&mut self, frame: &[u8]) -> Option<(usize, ReceiveInfo)> {
        let mut arrivals = Vec::new();
        self.card.receive(frame);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.receive(&mut self.burst).unwrap();
            for arrived in self.burst.iter() {
                assert_eq!(bytes(arrived), frame);
                arrivals.push((index, *arrived.info()));
            }
            self.burst.clear();
        }
        assert!(arrivals.len() <= 1, "{frame:x?} arrived more than once");
        arrivals.pop()
    }

    #[track_caller]
    fn queue_of(&mut self, flow: Flow) -> Option<usize> {
        self.arrival(flow).map(|(queue, _)| queue)
    }

    /// Resets the function, and starts the queues again.
    fn recover(&mut self, device: &mut Device<SimHal>) {
        device.recover().on(&self.card).unwrap();
        self.queues.iter_mut().for_each(|queue| queue.recover(device).on(&self.card).unwrap());
        self.card.advance(Duration::from_secs(5));
    }

    /// Runs `operation`, and `traffic` after each of its steps.
    fn during<T>(&mut self, operation: impl Future<Output = T>, mut traffic: impl FnMut(&mut Self)) -> T {
        let mut operation = pin!(operation);
        for _ in 0..100_000 {
            let outcome = operation.as_mut().step();
            traffic(self);
            if let Poll::Ready(outcome) = outcome {
                return outcome;
            }
            self.card.advance(Duration::from_micros(100));
            traffic(self);
        }
        panic!("the operation did not end");
    }

    /// The reason for which `operation` is refused, before the card has heard of it.
    #[track_caller]
    fn refusal<T: std::fmt::Debug>(
        &self,
        operation: impl Future<Output = Result<T, mlx_core::Error>>,
    ) -> String {
        let commands = self.card.commands().len();
        let reason = operation.on(&self.card).unwrap_err().to_string();
        assert_eq!(self.card.commands().len(), commands, "commands were posted before: {reason}");
        reason
    }

    #[track_caller]
    fn finish(self, device: Device<SimHal>) {
        let Self { card, pool, queues, burst, .. } = self;
        drop((pool, queues, burst));
        assert_eq!(device.close().on(&card), Ok(()));
        assert_eq!(card.rejections(), []);
        assert_clean(&card);
    }
}
