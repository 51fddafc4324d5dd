//! The NFS client against a server that is slow, forgetful or dishonest.

mod server;

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::time::Duration;

use mlx_core::rdma::Buffer;
use mlx_core::regs::init::HealthSyndrome;
use mlx_protocols::Error;
use mlx_protocols::nfs::{ClientConfig, Done, Handle, Io, PORT};
use mlx_sim::{Fault, SimHal};

use self::server::{COMMIT, CREATE_SESSION, Connection, GETFH, READ, READDIR, Server, WRITE};
use crate::support::{FAR, Node, Rig, noise, turn, with_nodes};

type Client = mlx_protocols::nfs::Client<SimHal, 8>;

struct Test<'a, 'd> {
    rig: &'a Rig,
    node: &'a mut Node<'d>,
    server: &'a RefCell<Server>,
    client: Client,
    file: Handle,
}

/// Returns whether the server still reaches the last chunk that it was given.
fn with_client(test: impl AsyncFnOnce(&mut Test<'_, '_>)) -> bool {
    let mut reaches = false;
    with_nodes(|rig, node, far| {
        let server = &RefCell::new(Server { credits: 16, most_bytes: usize::MAX, ..Server::default() });
        let mut connection = Connection::default();
        far.listen(PORT).unwrap();
        let config = ClientConfig::new((FAR, PORT).into()).timeout(Duration::from_secs(2));
        let main = async {
            let mut client = Client::open(node, config.patience(Duration::from_secs(30))).await.unwrap();
            let (file, _) = client.look_up(node, None, "a//./b").await.unwrap();
            let mut state = Test { rig, node, server, client, file };
            test(&mut state).await;
            state.client
        };
        let _client = rig.run(main, connection.serve(far, server));
        let chunk = server.borrow().last_chunk.unwrap();
        reaches =
            [READ, WRITE].iter().any(|&it| rig.alone(connection.transfer(far, (it, chunk), &[1])).is_some());
    });
    reaches
}

impl Test<'_, '_> {
    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.node.buffer(bytes.len().max(1)).unwrap();
        buffer.set(bytes).unwrap();
        buffer
    }

    async fn read(&mut self, offset: u64, bytes: usize) -> Result<Vec<u8>, Error> {
        let io = Io::read(&self.file, offset, self.buffer(&vec![0; bytes]));
        let Done { result, buffer, .. } = self.client.run(self.node, io).await;
        let buffer = buffer.expect("the buffer comes back");
        result.map(|()| buffer.to_vec())
    }

    async fn write_cached(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let io = Io::write_cached(&self.file, offset, self.buffer(bytes));
        self.client.run(self.node, io).await.into_buffer().map(drop)
    }

    async fn commit(&mut self) -> Result<(), Error> {
        self.client.run(self.node, Io::commit(&self.file)).await.result
    }

    async fn names(&mut self) -> Result<Vec<u8>, Error> {
        let mut names = Vec::new();
        let listing = self.client.list(self.node, &self.file, |entry| {
            names.extend(entry.name);
            ControlFlow::Continue(())
        });
        listing.await.map(|()| names)
    }

    /// Submits stable writes of all the data at once.
    fn submit(&mut self, data: &[u8]) {
        for (id, part) in (0..).zip(data.chunks(data.len() / 8)) {
            let io = Io::write(&self.file, id * part.len() as u64, self.buffer(part));
            self.client.submit(io.id(id)).unwrap();
        }
    }

    async fn serve_for(&mut self, time: Duration) {
        let end = self.node.now() + time;
        while self.node.now() < end {
            self.client.serve(self.node).await.unwrap();
            turn().await;
        }
    }

    /// Each of the eight ends once, with its buffer.
    async fn results(&mut self) -> Vec<Result<(), Error>> {
        let mut ends = Vec::new();
        while self.client.pending() > 0 {
            self.client.serve(self.node).await.unwrap();
            turn().await;
            ends.extend(self.client.poll());
        }
        ends.sort_by_key(|done| done.id);
        assert!(ends.iter().map(|done| (done.id, done.buffer.is_some())).eq((0..8).map(|id| (id, true))));
        ends.iter().map(|done| done.result).collect()
    }

    /// The next reply that has `operation` is changed.
    fn lie(&self, operation: u32, change: impl Fn(&mut Vec<u32>) + 'static) {
        let mut change = Some(change);
        self.server.borrow_mut().lie = Some(Box::new(move |operations, reply| {
            change.take_if(|_| operations.contains(&operation)).into_iter().for_each(|change| change(reply));
        }));
    }
}

#[test]
fn short_transfers_are_continued_within_credits_and_slots_and_keys_end_with_their_ios() {
    let reaches = with_client(async |test| {
        for (credits, most_waiting) in [(0, 1), (3, 3), (16, 6)] {
            test.server.borrow_mut().credits = credits;
            test.commit().await.unwrap();
            let data = noise(8 * 9001, credits.into());
            test.submit(&data);
            assert!(test.client.submit(Io::commit(&test.file)).is_err(), "it has only eight places");
            assert_eq!(test.results().await, [Ok(()); 8]);
            assert!(test.server.borrow().disk == data);
            assert_eq!(test.server.borrow().most_waiting, most_waiting);
        }
        test.server.borrow_mut().most_bytes = 1001;
        let data = noise(5003, 9);
        test.write_cached(70_000, &data).await.unwrap();
        assert_eq!(test.read(70_000, 6000).await.unwrap(), data);
        assert_eq!(test.read(80_000, 1).await.unwrap(), []);
        assert_eq!(test.read(0, 0).await.unwrap(), []);
        assert!(matches!(test.read(u64::MAX, 1).await, Err(Error::Invalid(_))));
        assert_eq!(test.names().await.unwrap(), b"abc");
        for bad in ["a/../b", "a\0", &"n".repeat(256)] {
            assert!(matches!(test.client.look_up(test.node, None, bad).await, Err(Error::Invalid(_))));
        }
        assert_eq!(test.read(70_000, 3).await.unwrap(), data[..3]);
        assert_eq!(test.client.reconnections(), 0);
    });
    assert!(!reaches);
}

#[test]
fn a_commit_tells_of_every_write_that_the_server_may_have_lost() {
    with_client(async |test| {
        test.write_cached(0, b"lost").await.unwrap();
        test.server.borrow_mut().restart();
        test.write_cached(4, b"kept").await.unwrap();
        assert_eq!(test.commit().await, Err(Error::Unflushed));

        test.write_cached(0, b"lost").await.unwrap();
        test.server.borrow_mut().restart();
        assert_eq!(test.commit().await, Err(Error::Unflushed));

        // Two commits that are under way together stand for the same writes.
        test.write_cached(0, b"lost").await.unwrap();
        test.server.borrow_mut().restart();
        test.client.submit(Io::commit(&test.file)).unwrap();
        assert_eq!(test.commit().await, Err(Error::Unflushed));
        assert_eq!(test.client.poll().unwrap().result, Err(Error::Unflushed));

        test.write_cached(0, b"anew").await.unwrap();
        assert_eq!(test.commit().await, Ok(()));
        test.server.borrow_mut().restart();
        assert_eq!(test.commit().await, Ok(()));
        assert_eq!(test.server.borrow().disk, b"anewkept");

        // The verifier changes between two parts of one write.
        test.lie(WRITE, |reply| *reply.last_mut().unwrap() += 1);
        let data = noise(9000, 1);
        test.write_cached(0, &data).await.unwrap();
        assert!(test.server.borrow().disk == data);

        // It remembers eight files, and writes to a ninth are stable.
        for number in 0..9 {
            test.file = test.client.look_up(test.node, None, "other").await.unwrap().0;
            test.write_cached(0, &[number; 8]).await.unwrap();
            assert_eq!(test.server.borrow().disk[..8] == [number; 8], number == 8);
        }
    });
}

#[test]
fn ios_outlast_an_outage_a_recovery_and_a_busy_or_silent_server_or_else_fail() {
    with_client(async |test| {
        test.rig.pace.set(Duration::from_millis(20));
        let data = noise(8 * 3000, 1);
        test.submit(&data);
        test.serve_for(Duration::from_millis(60)).await;
        test.rig.unplug();
        test.serve_for(Duration::from_secs(12)).await;
        test.rig.plug();
        assert_eq!(test.results().await, [Ok(()); 8]);
        assert!(test.server.borrow().disk == data);
        assert_eq!(test.client.reconnections(), 1);

        let data = noise(8 * 3000, 2);
        test.submit(&data);
        test.rig.near.inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR));
        assert_eq!(test.results().await, [Ok(()); 8]);
        assert!(test.server.borrow().disk == data);
        assert_eq!(test.node.generation(), 1);

        test.lie(READ, Vec::clear);
        test.server.borrow_mut().refusals = vec![10_008, 10_013];
        assert_eq!(test.read(5, 100).await.unwrap(), data[5..105]);
        let mut incarnations = test.server.borrow().incarnations.clone();
        incarnations.dedup();
        assert_eq!((test.client.reconnections(), incarnations.len()), (3, 4));

        test.server.borrow_mut().refusals = vec![28];
        assert!(matches!(test.write_cached(0, b"x").await, Err(Error::Status { code: 28, .. })));
        test.rig.pace.set(Duration::from_millis(200));
        test.server.borrow_mut().refusals = vec![10_008; 1000];
        assert!(matches!(test.read(0, 1).await, Err(Error::Status { code: 10_008, .. })));

        test.rig.unplug();
        test.submit(&data);
        assert!(test.results().await.iter().all(Result::is_err));
        assert!(test.names().await.is_err());
    });
}

#[test]
fn a_lie_fails_the_call_and_leaves_the_client_whole() {
    with_client(async |test| {
        test.rig.pace.set(Duration::from_millis(50));
        test.write_cached(0, &[7; 100]).await.unwrap();
        // The operation, the word of the reply (from its end if negative), what that becomes, and what the error says.
        let lies: [(u32, isize, u32, &str); 19] = [
            (READ, 0, 0xff, "not the reply"),
            (READ, 1, 2, "version"),
            (READ, 4, 1, "not offered"),
            (READ, 6, 2, "not offered"),
            (READ, 7, 1, "another chunk"),
            (READ, 8, 20, "another length"),
            (READ, 10, 1, "another chunk"),
            (READ, 28, 77, "sequence number"),
            (READ, 29, 77, "slot"),
            (READ, -4, WRITE, "other operations"),
            (READ, -2, 2, "boolean"),
            (READ, -1, u32::MAX, "another length"),
            (WRITE, -4, 9, "more than"),
            (WRITE, -4, 0, "nothing"),
            (WRITE, -3, 3, "stable"),
            (COMMIT, 11, u32::MAX, "cut short"),
            (GETFH, -10, u32::MAX, "cut short"),
            (READDIR, -9, 0x2f00_0000, "no file can have"),
            (READDIR, -11, 0, "does not get on"),
        ];
        for (operation, place, word, fault) in lies {
            test.lie(operation, move |reply| {
                let place = place.rem_euclid(reply.len() as isize) as usize;
                reply[place] = word;
            });
            let error = match operation {
                READ => test.read(0, 8).await.err(),
                WRITE => test.write_cached(0, &[7; 8]).await.err(),
                COMMIT => test.commit().await.err(),
                GETFH => test.client.look_up(test.node, None, "").await.err(),
                _ => test.names().await.err(),
            };
            assert!(matches!(error, Some(Error::Protocol(it)) if it.contains(fault)), "{fault}: {error:?}");
        }

        test.lie(CREATE_SESSION, |reply| *reply.iter_mut().nth_back(1).unwrap() = 0);
        assert_eq!(test.read(0, 8).await, Err(Error::Protocol("the NFS session is too small to use")));
        test.lie(READ, |reply| (reply[0], reply[13]) = (reply[0] + 256, reply[0] + 256));
        assert_eq!(test.read(0, 8).await, Err(Error::Protocol("an RPC reply answers no call")));
        assert_eq!(test.read(0, 200).await.unwrap(), [7; 100]);
    });
}
