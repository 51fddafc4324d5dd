//! Hosts that break the rules, beside one that keeps them.

use std::time::Duration;

use mlx_core::rdma::{Access, RemoteRegion, Request};
use mlx_protocols::nvme::wire::{
    self, QueueRequest, Response, Status, Submission, connect, opcode, property,
};
use mlx_protocols::{Link, LinkConfig, Loan, Remote};
use zerocopy::IntoBytes;

use super::*;
use crate::support::with_nodes;

const STRANGER: &str = "nqn.2026-01.example:stranger";

/// A queue that sends whatever it is told to.
struct Raw(Link<SimHal>, u16);

impl Raw {
    async fn with(node: &mut Node<'_>, request: QueueRequest) -> Result<Self, Error> {
        let (mut link, remote) = (Link::new(), Remote::Port((FAR, PORT).into()));
        link.connect(node, &remote, LinkConfig::new(8, 16, 512), request.as_bytes()).await?;
        Ok(Self(link, request.queue.get()))
    }

    async fn new(node: &mut Node<'_>, queue: u16) -> Self {
        Self::with(node, QueueRequest::new(queue, 7, 0)).await.unwrap()
    }

    async fn response(&mut self, node: &mut Node<'_>) -> Result<Response, Error> {
        let message = self.0.next_message(node, Duration::from_secs(60), "a response").await?;
        let response = Response::parse(&message);
        self.0.repost(message);
        response
    }

    async fn ask(&mut self, node: &mut Node<'_>, command: Submission) -> Result<Status, Error> {
        self.0.send(command.as_bytes())?;
        Ok(self.response(node).await?.status())
    }

    async fn ask_with(
        &mut self,
        node: &mut Node<'_>,
        command: Submission,
        data: &[u8],
    ) -> (Response, Vec<u8>) {
        let mut loan = Loan::new();
        loan.prepare(node, &self.0).await.unwrap();
        let data =
            self.0.lend(&mut loan, filled(node, data), Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        self.0.send(command.with_data(data).as_bytes()).unwrap();
        (self.response(node).await.unwrap(), self.0.take_back(node, &mut loan).await.unwrap().to_vec())
    }

    async fn connect(
        &mut self,
        node: &mut Node<'_>,
        subsystem: &str,
        host: &str,
        controller: u16,
    ) -> Response {
        let mut data = [0; connect::BYTES];
        connect::CONTROLLER.set(&mut data, controller);
        wire::put(&mut data, connect::SUBSYSTEM, subsystem.as_bytes());
        wire::put(&mut data, connect::HOST, host.as_bytes());
        let command = Submission::fabrics(opcode::CONNECT, [u32::from(self.1) << 16, 7, 0, 0, 0, 0]);
        self.ask_with(node, command, &data).await.0
    }

    /// An admin queue whose controller is enabled, and that's id.
    async fn admin(node: &mut Node<'_>, subsystem: &str, host: &str) -> (Self, u16) {
        let mut admin = Self::new(node, 0).await;
        let response = admin.connect(node, subsystem, host, connect::ANY_CONTROLLER).await;
        assert_eq!(
            admin.ask(node, configure(property::ENABLE | property::ENTRY_SIZES)).await,
            Ok(Status::SUCCESS)
        );
        (admin, response.result.get() as u16)
    }
}

fn configure(value: u32) -> Submission {
    Submission::fabrics(opcode::PROPERTY_SET, [0, property::CONFIGURATION, value, 0, 0, 0])
}

fn transfer(opcode: u8, block: u64, blocks: u32) -> Submission {
    Submission::new(opcode, 1, [block as u32, (block >> 32) as u32, blocks - 1, 0, 0, 0])
}

/// Runs `misbehave`, and then shows that the disk is as it was, and that the good host has not noticed.
fn beside_a_good_host(misbehave: impl AsyncFnOnce(&mut Node<'_>)) {
    with_nodes(|rig, near, far| {
        let (hosts, store) = ([name(HOST), name("second")], Shared::new());
        let mut target = Target::new(far, config(Hosts::Only(&hosts)), store.clone()).unwrap();
        let host = async {
            let mut disk = open(near).await.unwrap();
            misbehave(near).await;
            assert!(store.0.borrow().cache == Shared::new().0.borrow().cache);
            assert!(*disk.read(near, 3, filled(near, &[0; BLOCK])).await.unwrap() == store.medium(3, BLOCK));
            assert_eq!(disk.reconnections(), 0);
        };
        rig.run(host, serve(&mut target, far));
    });
}

#[test]
fn a_stranger_learns_nothing_and_reaches_nothing() {
    beside_a_good_host(async |node| {
        for (host, entries) in [(STRANGER, 0), (HOST, 1)] {
            let (mut discovery, id) = Raw::admin(node, Nqn::DISCOVERY, host).await;
            let read_log = Submission::new(opcode::GET_LOG_PAGE, 0, [0x70 | 511 << 16, 0, 0, 0, 0, 0]);
            let (response, log) = discovery.ask_with(node, read_log, &[0xff; 2048]).await;
            assert_eq!((response.status(), log[8]), (Status::SUCCESS, entries));
            assert_eq!(log[1280..].starts_with(SUBSYSTEM.as_bytes()), entries == 1);
            // A discovery controller has no I/O queues, under either name.
            let mut io = Raw::new(node, 1).await;
            for subsystem in [Nqn::DISCOVERY, SUBSYSTEM] {
                assert_ne!(io.connect(node, subsystem, host, id).await.status(), Status::SUCCESS);
            }
        }
        // The good host's controller is the first.
        let mut io = Raw::new(node, 2).await;
        assert_eq!(io.connect(node, SUBSYSTEM, STRANGER, 1).await.status(), Status::CONNECT_HOST);
        assert_eq!(io.connect(node, SUBSYSTEM, "second", 1).await.status(), Status::CONNECT_PARAMETER);
        assert_eq!(
            io.connect(node, SUBSYSTEM, &"x".repeat(256), 1).await.status(),
            Status::CONNECT_PARAMETER
        );
        for opcode in [opcode::READ, opcode::WRITE] {
            let (response, data) = io.ask_with(node, transfer(opcode, 0, 1), &[0; BLOCK]).await;
            assert_eq!((response.status(), data), (Status::OUT_OF_SEQUENCE, vec![0; BLOCK]));
        }
    });
}

#[test]
fn queues_that_never_connect_keep_nobody_out() {
    beside_a_good_host(async |node| {
        let mut idlers = Vec::new();
        for _ in 0..8 {
            idlers.push(Raw::new(node, 0).await);
        }
        open(node).await.unwrap();
        assert_eq!(idlers[0].0.check(node), Err(Error::Disconnected));
        for (queue, depth, reason) in [(5, 7, 3), (0, 32, 4), (1, 65, 4), (1, 0, 4), (1, u16::MAX, 4)] {
            let refusal = Raw::with(node, QueueRequest::new(queue, depth, 0)).await.err();
            assert!(
                matches!(refusal, Some(Error::Rejected { data, .. }) if data[2] == reason),
                "{refusal:?}"
            );
        }
    });
}

#[test]
fn a_host_that_opens_all_its_queues_first_is_refused_and_loses_none() {
    beside_a_good_host(async |node| {
        let (_admin, id) = Raw::admin(node, SUBSYSTEM, HOST).await;
        let mut queues = Vec::new();
        for number in 1..=3 {
            queues.push(Raw::new(node, number).await);
        }
        let refusal = Raw::with(node, QueueRequest::new(4, 7, 0)).await.err();
        assert!(matches!(refusal, Some(Error::Rejected { data, .. }) if data[2] == 6), "{refusal:?}");
        for queue in &mut queues {
            assert_eq!(queue.connect(node, SUBSYSTEM, HOST, id).await.status(), Status::SUCCESS);
        }
    });
}

#[test]
fn a_key_that_is_lent_to_one_peer_opens_nothing_to_another() {
    with_nodes(|rig, near, far| {
        let (config, lent) = (LinkConfig::new(1, 16, 32), std::cell::Cell::new(None));
        far.listen(9).unwrap();
        let lender = async {
            let (mut links, mut loan) = ([Link::new(), Link::new()], Loan::new());
            for link in &mut links {
                link.connect(near, &Remote::Port((FAR, 9).into()), config, &[]).await.unwrap();
            }
            loan.prepare(near, &links[0]).await.unwrap();
            lent.set(Some(links[0].lend(&mut loan, filled(near, &[0; 4]), Access::REMOTE_WRITE).unwrap()));
            links[0].next_message(near, Duration::from_secs(60), "the end").await.unwrap();
            assert_eq!(*links[0].take_back(near, &mut loan).await.unwrap(), *b"good");
        };
        rig.run(lender, async {
            let mut links = Vec::new();
            while lent.get().is_none() {
                if let Some(incoming) = far.next_request(9) {
                    links.push(Link::new());
                    links.last_mut().unwrap().accept(far, incoming, config, &[]).await.unwrap();
                }
                far.pause().await.unwrap();
            }
            for (link, data) in links.iter_mut().zip([b"good", b"evil"]) {
                link.pair().unwrap().post(Request::write(data, lent.get().unwrap())).unwrap();
                while link.poll().is_none() {
                    far.pause().await.unwrap();
                }
                assert_eq!(link.has_failed(), data == b"evil");
            }
            links[0].send(b"end").unwrap();
            std::future::pending::<()>().await;
        });
    });
}

#[test]
fn wrong_commands_fail_and_wrong_keys_end_only_their_own_queue() {
    beside_a_good_host(async |node| {
        let (mut admin, id) = Raw::admin(node, SUBSYSTEM, HOST).await;
        let new_queue = async |node: &mut Node<'_>, number| {
            let mut io = Raw::new(node, number).await;
            assert_eq!(io.connect(node, SUBSYSTEM, HOST, id).await.status(), Status::SUCCESS);
            io
        };
        let mut io = new_queue(node, 1).await;
        for opcode in [opcode::READ, opcode::WRITE] {
            for (command, bytes, status) in [
                (transfer(opcode, BLOCKS, 1), BLOCK, Status::OUT_OF_RANGE),
                (transfer(opcode, u64::MAX, 2), 2 * BLOCK, Status::OUT_OF_RANGE),
                (transfer(opcode, 0, 2), BLOCK, Status::INVALID_LENGTH),
                (transfer(opcode, 0, 1), 2 * BLOCK, Status::INVALID_LENGTH),
                (transfer(opcode, 0, 64), 64 * BLOCK, Status::INVALID_FIELD),
                (Submission::new(opcode, 2, [0; 6]), BLOCK, Status::INVALID_NAMESPACE),
                (Submission::new(opcode | 0x80, 1, [0; 6]), BLOCK, Status::INVALID_OPCODE),
            ] {
                let (response, data) = io.ask_with(node, command, &vec![7; bytes]).await;
                assert_eq!((response.status(), data), (status, vec![7; bytes]));
            }
        }
        let nowhere = RemoteRegion { address: 0, length: BLOCK as u64, key: 0x1234 };
        assert!(io.ask(node, transfer(opcode::WRITE, 0, 1).with_data(nowhere)).await.is_err());

        let mut io = new_queue(node, 2).await;
        io.0.send(&[0; 10]).unwrap();
        assert_eq!(io.response(node).await.err(), Some(Error::Disconnected));

        // It never takes a response, and goes on sending.
        let mut io = new_queue(node, 3).await;
        while io.0.send(transfer(opcode::FLUSH, 0, 1).as_bytes()).and(io.0.check(node)).is_ok() {
            while io.0.poll().is_some() {}
            node.pause().await.unwrap();
        }

        let mut io = new_queue(node, 4).await;
        assert_eq!(admin.ask(node, configure(0)).await, Ok(Status::SUCCESS));
        assert!(io.ask(node, transfer(opcode::FLUSH, 0, 1)).await.is_err());
    });
}
