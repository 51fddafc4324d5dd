//! RDS endpoints with each other, and with a peer whose packets the test writes.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mlx_core::rdma::{RdmaError, Request};
use mlx_core::regs::init::HealthSyndrome;
use mlx_protocols::rds::{EndpointConfig, Event};
use mlx_protocols::{Error, Link, LinkConfig, Remote};
use mlx_sim::{Fault, SimHal};

use crate::support::{FAR, NEAR, Node, Rig, noise, turn, with_nodes};

const PATIENCE: Duration = Duration::from_secs(40);

#[derive(Debug, PartialEq)]
enum Heard {
    Message(Vec<u8>),
    TooLong(usize),
    Pong,
}

struct Side<'a, 'd> {
    node: &'a mut Node<'d>,
    endpoint: mlx_protocols::rds::Endpoint<SimHal, 1>,
    heard: Vec<Heard>,
    sent: Vec<Result<(), Error>>,
}

impl<'a, 'd> Side<'a, 'd> {
    fn new(node: &'a mut Node<'d>) -> Self {
        let config = EndpointConfig::new().longest_message(20_000).patience(PATIENCE);
        let endpoint = mlx_protocols::rds::Endpoint::new(node, config).unwrap();
        Self { node, endpoint, heard: Vec::new(), sent: Vec::new() }
    }

    fn other(&self) -> IpAddr {
        if self.node.ip() == NEAR { FAR } else { NEAR }
    }

    fn send(&mut self, port: u16, bytes: &[u8]) -> Result<(), Error> {
        let mut buffer = self.node.buffer(bytes.len().max(1)).unwrap();
        buffer.set(bytes).unwrap();
        let to = SocketAddr::new(self.other(), port);
        self.endpoint.send(self.node, (5, to), buffer, 0).map_err(|refused| refused.error)
    }

    async fn until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let other = self.other();
        while !is_done(self) {
            self.endpoint.serve(self.node).await.unwrap();
            // One event a turn, so that an outage finds messages at every stage.
            match self.endpoint.poll() {
                Some(Event::Received { from, port, message }) => {
                    assert_eq!((from, port), ((other, 5).into(), 7));
                    self.heard.push(Heard::Message(message.into()));
                }
                Some(Event::TooLong { bytes, .. }) => self.heard.push(Heard::TooLong(bytes)),
                Some(Event::Pong { .. }) => self.heard.push(Heard::Pong),
                Some(Event::Sent { result, .. }) => self.sent.push(result),
                _ => {}
            }
            turn().await;
        }
    }

    async fn serve_for(&mut self, time: Duration) {
        let end = self.node.now() + time;
        self.until(|side| side.node.now() >= end).await;
    }
}

#[test]
fn both_sides_call_at_once_and_messages_cross_an_outage_and_a_recovery_once_and_in_order() {
    with_nodes(|rig, near, far| {
        rig.pace.set(Duration::from_millis(20));
        let (mut near, mut far) = (Side::new(near), Side::new(far));
        let messages: Vec<_> =
            (0..32).map(|seed| noise([0, 1, 4096, 4097, 20_000][seed % 5], seed as u64)).collect();
        for message in &messages {
            near.send(7, message).and(far.send(7, message)).unwrap();
        }
        assert_eq!(near.send(7, b"more"), Err(RdmaError::Full.into()));
        let main = async {
            near.until(|near| near.heard.len() == 5).await;
            rig.unplug();
            near.serve_for(Duration::from_secs(15)).await;
            rig.plug();
            near.until(|near| near.heard.len() == 20).await;
            rig.near.inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR));
            near.until(|near| near.sent.len() == 32 && near.heard.len() == 32).await;
            near.send(7, &[1; 20_001]).unwrap();
            near.endpoint.ping(near.node, (5, FAR), 0).unwrap();
            near.until(|near| near.sent.len() == 34 && near.heard.len() == 33).await;
        };
        rig.run(main, far.until(|_| false));
        assert_eq!(near.node.generation(), 1);
        assert_eq!((near.heard.pop(), far.heard.pop()), (Some(Heard::Pong), Some(Heard::TooLong(20_001))));
        for (heard, sent) in [(&near.heard, &near.sent), (&far.heard, &far.sent)] {
            assert!(*heard == messages.iter().cloned().map(Heard::Message).collect::<Vec<_>>());
            assert!(sent.len() >= 32 && sent.iter().all(Result::is_ok));
        }

        rig.unplug();
        rig.pace.set(Duration::from_millis(500));
        near.send(7, b"never").unwrap();
        rig.alone(near.serve_for(PATIENCE + Duration::from_secs(3)));
        assert!(matches!(near.sent[34..], [Err(_)]));
    });
}

#[test]
fn a_restarted_side_has_its_repeated_first_message_delivered() {
    with_nodes(|rig, near, far| {
        rig.pace.set(Duration::from_millis(20));
        let (mut near, mut far) = (Side::new(near), Side::new(far));
        (0..5).for_each(|_| near.send(7, b"old").unwrap());
        rig.run(near.until(|near| near.sent.len() == 5), far.until(|_| false));
        rig.run(near.endpoint.close(near.node), far.until(|_| false)).unwrap();

        // The cable is pulled at each turn in turn, and so also just after the message has first been sent.
        for turns in 1..8 {
            let mut near = Side::new(near.node);
            near.send(7, &[turns]).unwrap();
            let main = async {
                near.serve_for(rig.pace.get() * turns.into()).await;
                rig.unplug();
                rig.pace.set(Duration::from_millis(500));
                near.serve_for(Duration::from_secs(15)).await;
                rig.pace.set(Duration::from_millis(20));
                rig.plug();
                near.until(|near| !near.sent.is_empty()).await;
                assert_eq!(near.sent, [Ok(())]);
                near.endpoint.close(near.node).await.unwrap();
            };
            rig.run(main, far.until(|_| false));
            assert_eq!(far.heard[4 + usize::from(turns)..], [Heard::Message(vec![turns])]);
        }
    });
}

/// A packet from port 5 to port 7, with no checksum.
fn packet((sequence, ack): (u64, u64), length: u32, flags: u8, data: &[u8]) -> Vec<u8> {
    let numbers = [sequence, ack].map(u64::to_be_bytes).concat();
    [&numbers[..], &length.to_be_bytes(), &[0, 5, 0, 7, flags], &[0; 23], data].concat()
}

const GREETING: [u8; 12] = [192, 0, 2, 2, 192, 0, 2, 1, 4, 1, 0, 3];

/// Connects to `near` and sends it the packets. It fails unless the connection lasts.
fn play(
    rig: &Rig,
    near: &mut Side<'_, '_>,
    far: &mut Node<'_>,
    greeting: &[u8],
    packets: &[Vec<u8>],
) -> Result<Link<SimHal>, Error> {
    let main = async {
        let mut link = Link::new();
        let answer = link
            .connect(far, &Remote::Port((NEAR, 18_634).into()), LinkConfig::new(32, 4144, 64), greeting)
            .await?;
        assert_eq!(answer[..10], [192, 0, 2, 1, 192, 0, 2, 2, 4, 1]);
        for packet in packets {
            let mut buffer = far.buffer(packet.len())?;
            buffer.copy_from_slice(packet);
            for _ in 0..4 {
                far.pause().await?;
            }
            link.pair()?.post(Request::send(buffer))?;
        }
        for _ in 0..10 {
            far.pause().await?;
        }
        link.check(far).map(|()| link)
    };
    rig.run(main, near.until(|_| false))
}

#[test]
fn a_peer_that_lies_loses_its_connection_and_delivers_nothing() {
    with_nodes(|rig, near, far| {
        let mut near = Side::new(near);
        for (place, byte) in [(3, 9), (7, 9), (8, 5), (11, 0)] {
            let mut greeting = GREETING;
            greeting[place] = byte;
            assert!(
                matches!(play(rig, &mut near, far, &greeting, &[]), Err(Error::Rejected { .. })),
                "{greeting:?}"
            );
        }
        let (first, mut wrong_sum) = (packet((1, 0), 5000, 0, &[1; 4096]), packet((1, 0), 1, 0, &[1]));
        wrong_sum[31] = 1;
        let lies = [
            vec![vec![0; 47]],
            vec![wrong_sum],
            vec![packet((1, 0), 100, 0, &[1; 99])],
            vec![packet((1, 0), u32::MAX, 0, &[1; 100])],
            vec![first.clone(), packet((2, 0), 5000, 0, &[1; 904])],
            vec![first.clone(), packet((1, 0), 4097, 0, &[1])],
            vec![first.clone(), packet((1, 0), 5000, 0, &[1; 903])],
            vec![packet((0, 0), 8, 1, &[0xff; 8])],
            vec![packet((0, 1), 8192, 1, &[0; 4096]), packet((0, 2), 8192, 1, &[0; 4096])],
        ];
        for (number, packets) in lies.iter().enumerate() {
            assert_eq!(
                play(rig, &mut near, far, &GREETING, packets).err(),
                Some(Error::Disconnected),
                "lie {number}"
            );
        }
        assert_eq!(near.heard, []);

        // Port 9 is congested, and message 8 is repeated.
        let mut map = [0; 4096];
        map[1] = 2;
        let maps = [&map, &[0; 4096]].map(|half| packet((0, 0), 8192, 1, half));
        let messages = [(8, 0, b"a"), (8, 4, b"a"), (9, 4, b"b")].map(|it| packet((it.0, 0), 1, it.1, it.2));
        let _link = play(rig, &mut near, far, &GREETING, &[&maps[..], &messages].concat()).unwrap();
        assert_eq!(near.heard, [b"a", b"b"].map(|it| Heard::Message(it.into())));
        assert_eq!([8, 9, 10].map(|port| near.send(port, b"").is_ok()), [true, false, true]);
    });
}
