//! A SCSI target for SRP and iSER that does as a test tells it. It spells the formats out by their offsets.

use std::cell::RefCell;
use std::collections::VecDeque;

use mlx_core::hal::Hal;
use mlx_core::rdma::{Outcome, RemoteRegion, Request};
use mlx_protocols::{Error, Link, LinkConfig, Node};

pub(super) const PORT: u16 = 3260;
pub(super) const BLOCKS: usize = 256;
/// SRP's credits, and iSCSI's window.
pub(super) const WINDOW: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wire {
    Srp,
    Iser,
}

/// What the target does with a command, in place of the right thing.
#[derive(Clone, Debug)]
pub(super) enum Twist {
    /// Fails it with this key, ASC and ASCQ.
    Sense([u8; 3]),
    Status(u8),
    Silence,
    /// Forgets its cache, and disconnects.
    LosePower,
    /// Forgets its cache, and says so.
    Reset,
    /// Changes those bytes of the response.
    Forge(Vec<(usize, u8)>),
    /// Sends only that much of the response.
    Cut(usize),
    AnswerTwice,
    /// Invalidates the key of the next command.
    InvalidateAnother,
    /// Writes a byte more than the buffer holds.
    Overrun,
    /// Writes to the last command's buffer.
    WriteLate,
    /// Sends this first.
    Say(Vec<u8>),
}

/// What a test sets and sees.
pub(super) struct Unit {
    pub(super) medium: Vec<u8>,
    cache: Vec<u8>,
    pub(super) has_cache: bool,
    pub(super) has_fua: bool,
    pub(super) serial: u8,
    pub(super) is_removable: bool,
    pub(super) is_stopped: bool,
    pub(super) is_protected: bool,
    /// The response codes for the next resets of the unit. Later ones succeed.
    pub(super) reset_codes: VecDeque<u8>,
    /// Each is for the next command with that opcode.
    pub(super) twists: VecDeque<(u8, Twist)>,
    pub(super) most_waiting: usize,
    /// The initiator's messages that were neither commands nor logins.
    pub(super) heard: Vec<Vec<u8>>,
}

impl Unit {
    pub(super) fn new() -> Self {
        let medium = Vec::from_iter((0..BLOCKS * 512).map(|at| (at % 251) as u8));
        let (cache, twists, heard) = (medium.clone(), VecDeque::new(), Vec::new());
        Self {
            medium,
            cache,
            has_cache: true,
            has_fua: true,
            serial: 1,
            is_removable: false,
            is_stopped: false,
            is_protected: false,
            reset_codes: VecDeque::new(),
            twists,
            most_waiting: 0,
            heard,
        }
    }

    /// The data of a command that writes nothing.
    fn data_in(&mut self, cdb: &[u8]) -> Option<Vec<u8>> {
        Some(match (cdb[0], cdb[2]) {
            (0x00, _) => vec![],
            (0x12, 0) => [&[0, u8::from(self.is_removable) << 7][..], &[0; 34]].concat(),
            (0x1b, _) => {
                self.is_stopped = cdb[4] != 1;
                vec![]
            }
            (0x12, 0x83) => vec![0, 0x83, 0, 5, 1, 3, 0, 1, self.serial],
            (0x12, 0xb0) => vec![0, 0xb0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 64],
            (0x1a, 8) => {
                let flags = u8::from(self.is_protected) << 7 | u8::from(self.has_fua) << 4;
                vec![6, 0, flags, 0, 8, 1, u8::from(self.has_cache) << 2]
            }
            (0x9e, _) => [(BLOCKS as u64 - 1).to_be_bytes(), (512_u64 << 32).to_be_bytes()].concat(),
            (0x28, _) => self.cache[range(cdb)].to_vec(),
            (0x35, _) => {
                self.medium.clone_from(&self.cache);
                vec![]
            }
            _ => return None,
        })
    }

    fn write(&mut self, cdb: &[u8], data: &[u8]) {
        let is_forced = cdb[1] & 8 != 0;
        assert!(self.has_fua || !is_forced, "the unit takes no FUA");
        self.cache[range(cdb)].copy_from_slice(data);
        if is_forced || !self.has_cache {
            self.medium[range(cdb)].copy_from_slice(data);
        }
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn range(cdb: &[u8]) -> std::ops::Range<usize> {
    let start = number(&cdb[2..6]) as usize * 512;
    start..start + number(&cdb[7..9]) as usize * 512
}

struct Connection<'c, 'd, H: Hal> {
    node: &'c mut Node<'d, H>,
    link: &'c mut Link<H>,
    unit: &'c RefCell<Unit>,
    wire: Wire,
    waiting: VecDeque<Vec<u8>>,
    answered: u32,
    statuses: u32,
    last: Option<RemoteRegion>,
}

/// Serves one connection after another.
pub(super) async fn serve<H: Hal>(node: &mut Node<'_, H>, wire: Wire, unit: &RefCell<Unit>) {
    let mut link = Link::new();
    loop {
        node.pause().await.unwrap();
        let Some(incoming) = node.next_request(PORT) else { continue };
        let mut answer = vec![0; 52];
        (answer[0], answer[7], answer[19], answer[22], answer[25]) = (0xc0, WINDOW as u8, 64, 1, 2);
        if wire == Wire::Srp && node.request_data(&incoming)[32..48] != [7; 16] {
            node.reject(incoming, &[0xc2, 0, 0, 0, 0, 1, 0, 3]);
            continue;
        }
        link.accept(node, incoming, LinkConfig::new(64, 1024, 256), &answer).await.unwrap();
        let (waiting, link) = (VecDeque::new(), &mut link);
        let mut connection =
            Connection { node, link, unit, wire, waiting, answered: 0, statuses: 0, last: None };
        while connection.step().await.is_ok() {}
        link.close(node, drop).await;
    }
}

impl<H: Hal> Connection<'_, '_, H> {
    /// Queues the messages that have come, and returns the data of a finished RDMA read.
    async fn listen(&mut self) -> Result<Option<Vec<u8>>, Error> {
        self.node.pause().await?;
        let mut fetched = None;
        while let Some(completion) = self.link.poll() {
            match (completion.outcome, completion.buffer) {
                (Ok(Outcome::Received(_)), Some(buffer)) => {
                    self.waiting.push_back(buffer.to_vec());
                    self.link.repost(buffer);
                }
                (Ok(_), Some(buffer)) if completion.id == 1 => fetched = Some(buffer.to_vec()),
                _ => {}
            }
        }
        let most = &mut self.unit.borrow_mut().most_waiting;
        *most = self.waiting.len().max(*most);
        self.link.check(self.node).map(|()| fetched)
    }

    /// The tag, the CDB and the buffer of a command.
    fn parse(&self, message: &[u8]) -> Option<(Vec<u8>, Vec<u8>, RemoteRegion)> {
        let region = |address: usize, key: usize, length: usize| RemoteRegion {
            address: number(message.get(address..address + 8).unwrap_or_default()),
            key: number(message.get(key..key + 4).unwrap_or_default()) as u32,
            length: number(message.get(length..length + 4).unwrap_or_default()),
        };
        match self.wire {
            Wire::Srp if message[0] == 2 => {
                Some((message[8..16].into(), message[32..48].into(), region(48, 56, 60)))
            }
            Wire::Iser if message[28] == 1 => {
                let data = if message[0] & 8 != 0 { region(8, 4, 48) } else { region(20, 16, 48) };
                Some((message[44..48].into(), message[60..76].into(), data))
            }
            _ => None,
        }
    }

    fn iscsi(&mut self, opcode: u8, flags: u8, tag: &[u8], data: &[u8]) -> Vec<u8> {
        let mut message = vec![0; 76];
        (message[0], message[28], message[29], message[35]) = (0x10, opcode, flags, data.len() as u8);
        message[44..48].copy_from_slice(tag);
        let numbers = [self.statuses, 1 + self.answered, WINDOW + self.answered];
        message[52..64].copy_from_slice(numbers.map(u32::to_be_bytes).as_flattened());
        self.statuses += 1;
        [&message, data].concat()
    }

    fn response(&mut self, tag: &[u8], status: u8, sense: &[u8], left: u32) -> Vec<u8> {
        self.answered += 1;
        let (has_sense, is_short) = (u8::from(!sense.is_empty()), u8::from(left != 0));
        if self.wire == Wire::Srp {
            let flags = [0, 0, has_sense << 1 | is_short << 5, status];
            let counts = [0, left, sense.len() as u32, 0].map(u32::to_be_bytes);
            return [&[0xc1, 0, 0, 0, 0, 0, 0, 1], tag, &flags, counts.as_flattened(), sense].concat();
        }
        let data = if sense.is_empty() { vec![] } else { [&[0, sense.len() as u8], sense].concat() };
        let mut message = self.iscsi(0x21, 0x80 | is_short << 1, tag, &data);
        message[31] = status;
        message[72..76].copy_from_slice(&left.to_be_bytes());
        message
    }

    fn converse(&mut self, message: Vec<u8>) -> Result<(), Error> {
        let answer = match (self.wire, message.get(28)) {
            (Wire::Iser, Some(0x43)) => {
                let text: &[u8] =
                    if message[29] == 0x81 { b"AuthMethod=None\0" } else { b"RDMAExtensions=Yes\0" };
                let mut answer = self.iscsi(0x23, message[29], &message[44..48], text);
                answer[36..42].copy_from_slice(&message[36..42]);
                return self.link.send(&answer);
            }
            (Wire::Srp, _) if message[0] == 1 => {
                let code = self.unit.borrow_mut().reset_codes.pop_front().unwrap_or(0);
                let mut answer = self.response(&message[8..16], 0, &[], 0);
                (answer[18], answer[35]) = (1, 4);
                Some([&answer[..], &[0, 0, 0, code]].concat())
            }
            (Wire::Iser, Some(0x46)) => Some(self.iscsi(0x26, 0x80, &message[44..48], &[])),
            _ => None,
        };
        self.unit.borrow_mut().heard.push(message);
        answer.map_or(Ok(()), |answer| self.link.send(&answer))
    }

    fn put(&mut self, data: &[u8], to: RemoteRegion) -> Result<(), Error> {
        let mut buffer = self.node.buffer(data.len())?;
        buffer.copy_from_slice(data);
        let to = RemoteRegion { length: data.len() as u64, ..to };
        Ok(self.link.pair()?.post(Request::write(buffer, to))?)
    }

    async fn step(&mut self) -> Result<(), Error> {
        self.listen().await?;
        let Some(message) = self.waiting.pop_front() else { return Ok(()) };
        let Some((tag, cdb, data)) = self.parse(&message) else { return self.converse(message) };
        if self.wire == Wire::Iser {
            assert_eq!(number(&message[52..56]), u64::from(self.answered + 1), "CmdSN");
        }
        assert_eq!(
            message[29] & 7,
            u8::from(self.wire == Wire::Iser),
            "only simple tasks are safe under Linux"
        );
        let twist =
            self.unit.borrow_mut().twists.pop_front_if(|twist| twist.0 == cdb[0]).map(|twist| twist.1);
        if let Some(Twist::LosePower | Twist::Reset) = twist {
            let unit = &mut *self.unit.borrow_mut();
            unit.cache.clone_from(&unit.medium);
        }
        // Like Linux's, it greets a session with a unit attention.
        let mut sense = (self.answered == 0).then_some([6, 0x29, 0]);
        sense = sense.or((self.unit.borrow().is_stopped && cdb[0] != 0x1b).then_some([2, 0x04, 2]));
        match &twist {
            Some(Twist::Sense(given)) => sense = Some(*given),
            Some(Twist::Reset) => sense = Some([6, 0x29, 0]),
            Some(Twist::Silence) => loop {
                self.listen().await?;
            },
            Some(Twist::LosePower) => return Err(Error::Disconnected),
            Some(Twist::Overrun) => self.put(&vec![0xee; data.length as usize + 1], data)?,
            Some(Twist::WriteLate) => self.put(&[0xee; 512], self.last.unwrap())?,
            Some(Twist::Say(words)) => self.link.send(words)?,
            _ => {}
        }
        let mut response = match (&twist, sense) {
            (Some(Twist::Status(status)), _) => self.response(&tag, *status, &[], 0),
            (_, Some([key, code, qualifier])) => self.response(&tag, 2, &[0x72, key, code, qualifier], 0),
            (_, None) => self.carry_out(&tag, &cdb, data).await?,
        };
        self.last = Some(data);
        let mut closed = Some(data).filter(|data| self.wire == Wire::Iser && data.length != 0);
        match twist {
            Some(Twist::Forge(bytes)) => bytes.into_iter().for_each(|(at, byte)| response[at] = byte),
            Some(Twist::Cut(length)) => response.truncate(length),
            Some(Twist::AnswerTwice) => self.link.send(&response)?,
            Some(Twist::InvalidateAnother) => {
                while self.waiting.is_empty() {
                    self.listen().await?;
                }
                closed = self.parse(&self.waiting[0]).map(|next| next.2);
            }
            _ => {}
        }
        match closed {
            Some(data) => Ok(self.link.pair()?.post(Request::send_and_invalidate(&response[..], data))?),
            None => self.link.send(&response),
        }
    }

    async fn carry_out(&mut self, tag: &[u8], cdb: &[u8], data: RemoteRegion) -> Result<Vec<u8>, Error> {
        if cdb[0] == 0x2a {
            let buffer = self.node.buffer(data.length as usize)?;
            self.link.pair()?.post(Request::read(buffer, data).id(1))?;
            let fetched = loop {
                if let Some(fetched) = self.listen().await? {
                    break fetched;
                }
            };
            self.unit.borrow_mut().write(cdb, &fetched);
            return Ok(self.response(tag, 0, &[], 0));
        }
        let Some(bytes) = self.unit.borrow_mut().data_in(cdb) else {
            return Ok(self.response(tag, 2, &[0x72, 5, 0x20, 0], 0));
        };
        if !bytes.is_empty() {
            self.put(&bytes, data)?;
        }
        Ok(self.response(tag, 0, &[], data.length as u32 - bytes.len() as u32))
    }
}
