//! A server of one file, written from the RFCs and with none of the client's code. It can be told to misbehave.

use std::cell::RefCell;
use std::collections::VecDeque;

use mlx_core::rdma::{Buffer, Outcome, RemoteRegion, Request};
use mlx_protocols::nfs::PORT;
use mlx_protocols::{Link, LinkConfig};
use mlx_sim::SimHal;

use crate::support::Node;

pub(super) const COMMIT: u32 = 5;
pub(super) const GETFH: u32 = 10;
pub(super) const READ: u32 = 25;
pub(super) const READDIR: u32 = 26;
pub(super) const WRITE: u32 = 38;
pub(super) const CREATE_SESSION: u32 = 43;
const SEQUENCE: u32 = 53;

/// Changes the words of a reply. It is given the call's operations. An empty reply is not sent.
pub(super) type Lie = Box<dyn FnMut(&[u32], &mut Vec<u32>)>;

#[derive(Default)]
pub(super) struct Server {
    pub(super) cache: Vec<u8>,
    pub(super) disk: Vec<u8>,
    pub(super) verifier: u32,
    pub(super) credits: u32,
    /// It moves no more in one call.
    pub(super) most_bytes: usize,
    /// The next READs and WRITEs get these statuses.
    pub(super) refusals: Vec<u32>,
    pub(super) lie: Option<Lie>,
    /// The verifiers of EXCHANGE_ID.
    pub(super) incarnations: Vec<Vec<u32>>,
    pub(super) most_waiting: usize,
    pub(super) names: u32,
    pub(super) last_chunk: Option<RemoteRegion>,
    /// The last sequence number of each slot. There are none without a session.
    pub(super) slots: Vec<u32>,
}

impl Server {
    pub(super) fn restart(&mut self) {
        (self.cache, self.verifier, self.slots) = (self.disk.clone(), self.verifier + 1, Vec::new());
    }
}

struct Words(VecDeque<u32>);

impl Words {
    fn take(&mut self, count: usize) -> Vec<u32> {
        self.0.drain(..count).collect()
    }

    fn word(&mut self) -> u32 {
        self.take(1)[0]
    }

    fn hyper(&mut self) -> u64 {
        u64::from(self.word()) << 32 | u64::from(self.word())
    }

    fn opaque(&mut self) -> Vec<u32> {
        let bytes = self.word() as usize;
        self.take(bytes.div_ceil(4))
    }

    /// A list of up to one chunk, of one segment.
    fn chunk(&mut self) -> Option<RemoteRegion> {
        (self.word() == 1).then(|| {
            let (_, key, length) = (self.word(), self.word(), self.word().into());
            (RemoteRegion { key, length, address: self.hyper() }, self.word()).0
        })
    }
}

#[derive(Default)]
pub(super) struct Connection {
    pub(super) link: Link<SimHal>,
    calls: VecDeque<Words>,
}

impl Connection {
    pub(super) async fn serve(&mut self, node: &mut Node<'_>, server: &RefCell<Server>) {
        loop {
            node.pause().await.unwrap();
            if let Some(incoming) = node.next_request(PORT) {
                self.calls.clear();
                let _ = self.link.accept(node, incoming, LinkConfig::new(16, 1024, 512), &[]).await;
            }
            self.poll();
            let most_waiting = self.calls.len().max(server.borrow().most_waiting);
            server.borrow_mut().most_waiting = most_waiting;
            if let Some(call) = self.calls.pop_front() {
                self.answer(node, server, call).await;
            }
        }
    }

    /// Gives the buffer of a transfer that has succeeded.
    fn poll(&mut self) -> Option<Buffer> {
        loop {
            let completion = self.link.poll()?;
            if let (Ok(Outcome::Received(_)), Some(call)) = (completion.outcome, &completion.buffer) {
                self.calls
                    .push_back(Words(call.as_chunks().0.iter().map(|&it| u32::from_be_bytes(it)).collect()));
                self.link.repost(completion.buffer?);
            } else if completion.outcome.is_ok() {
                return completion.buffer;
            }
        }
    }

    /// Writes `data` there, or reads its length from there.
    pub(super) async fn transfer(
        &mut self,
        node: &mut Node<'_>,
        (operation, at): (u32, RemoteRegion),
        data: &[u8],
    ) -> Option<Buffer> {
        let mut buffer = node.buffer(data.len()).unwrap();
        buffer.copy_from_slice(data);
        let request = if operation == READ { Request::write(buffer, at) } else { Request::read(buffer, at) };
        self.link.pair().ok()?.post(request).ok()?;
        loop {
            if let Some(buffer) = self.poll() {
                return Some(buffer);
            }
            self.link.check(node).ok()?;
            node.pause().await.unwrap();
        }
    }

    async fn answer(&mut self, node: &mut Node<'_>, server: &RefCell<Server>, mut call: Words) -> Option<()> {
        let xid = call.take(4)[0];
        let (source, sink) = (call.chunk(), call.chunk());
        assert_eq!(call.take(8), [0, xid, 0, 2, 100_003, 4, 1, 1]);
        call.opaque();
        assert_eq!(call.take(4), [0, 0, 0, 1]);
        let (mut operations, mut results, mut status, mut written) = (Vec::new(), Vec::new(), 0, 0);
        for _ in 0..call.word() {
            let operation = call.word();
            let refusal =
                matches!(operation, READ | WRITE).then(|| server.borrow_mut().refusals.pop()).flatten();
            let result = match (refusal, source.or(sink).filter(|_| matches!(operation, READ | WRITE))) {
                (Some(status), _) => Err(status),
                (None, Some(chunk)) => {
                    let (result, bytes) = self.move_data(node, server, (operation, chunk), &mut call).await?;
                    written = bytes;
                    Ok(result)
                }
                (None, None) => operate(&mut server.borrow_mut(), operation, &mut call),
            };
            status = result.clone().err().unwrap_or(0);
            operations.push(operation);
            results.extend([operation, status].into_iter().chain(result.unwrap_or_default()));
            if status != 0 {
                break;
            }
        }
        let server = &mut *server.borrow_mut();
        let mut reply = vec![xid, 1, server.credits, 0, 0];
        reply.extend(
            sink.iter().flat_map(|it| [1, 1, it.key, written, (it.address >> 32) as u32, it.address as u32]),
        );
        reply.extend(
            [0, 0, xid, 1, 0, 0, 0, 0, status, 0, operations.len() as u32].into_iter().chain(results),
        );
        server.lie.iter_mut().for_each(|lie| lie(&operations, &mut reply));
        let reply: Vec<_> = reply.iter().flat_map(|word| word.to_be_bytes()).collect();
        if reply.is_empty() { None } else { self.link.send(&reply).ok() }
    }

    async fn move_data(
        &mut self,
        node: &mut Node<'_>,
        server: &RefCell<Server>,
        (operation, chunk): (u32, RemoteRegion),
        call: &mut Words,
    ) -> Option<(Vec<u32>, u32)> {
        let (_, offset) = (call.take(4), call.hyper() as usize);
        let stability = if operation == WRITE { call.word() } else { 0 };
        assert_eq!(u64::from(call.word()), chunk.length);
        assert!(chunk.length <= 8192, "it is more than the session allows");
        let bytes = server.borrow().most_bytes.min(chunk.length as usize);
        server.borrow_mut().last_chunk = Some(chunk);
        if operation == READ {
            let data: Vec<_> = server.borrow().cache.iter().skip(offset).take(bytes).copied().collect();
            if !data.is_empty() {
                self.transfer(node, (READ, chunk), &data).await?;
            }
            let at_end = offset + data.len() >= server.borrow().cache.len();
            return Some((vec![at_end.into(), data.len() as u32], data.len() as u32));
        }
        let data = self.transfer(node, (WRITE, chunk), &vec![0; bytes]).await?;
        let Server { cache, disk, verifier, .. } = &mut *server.borrow_mut();
        for store in [Some(cache), (stability == 2).then_some(disk)].into_iter().flatten() {
            store.resize(store.len().max(offset + bytes), 0);
            store[offset..][..bytes].copy_from_slice(&data);
        }
        Some((vec![bytes as u32, stability, 0, *verifier], 0))
    }
}

fn operate(server: &mut Server, operation: u32, call: &mut Words) -> Result<Vec<u32>, u32> {
    let attributes = [1, 0x12, 12, 1, 0, server.cache.len() as u32];
    Ok(match operation {
        COMMIT => {
            server.disk = server.cache.clone();
            vec![0, server.verifier]
        }
        9 => attributes.into(),
        // Each name gives another handle of the one file.
        GETFH => vec![4, server.names],
        15 | 22 => {
            server.names += u32::from(!call.opaque().is_empty());
            vec![]
        }
        24 | 44 | 57 | 58 => vec![],
        // "a" to "c", one to a reply.
        READDIR => {
            let next = call.hyper() as u32 + 1;
            [&[0, 7, 1, 0, next, 1, (0x60 + next) << 24], &attributes[..], &[0, (next == 3).into()]].concat()
        }
        42 => {
            server.incarnations.push(call.take(2));
            vec![0, 1, 1, 0x10000]
        }
        CREATE_SESSION => {
            server.slots = vec![0; 6];
            vec![9, 9, 9, 9, 1, 0, 0, 10_000, 10_000, 0, 8, 6, 0]
        }
        SEQUENCE => {
            let asked = call.take(8);
            if server.slots.is_empty() {
                return Err(10_052);
            }
            server.slots[asked[5] as usize] += 1;
            assert_eq!(server.slots[asked[5] as usize], asked[4], "the sequence number");
            [&asked[..6], &[5, 5, 0]].concat()
        }
        _ => panic!("operation {operation}"),
    })
}
