//! One client's requests, turned into what a card sees on its bus.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::memory::ClientMemory;
use super::message::{self, LARGEST_ACCESS, MOST_DESCRIPTORS, Message};
use crate::{CONFIG_BYTES, Card, InterruptSink, lock};

pub(super) mod command {
    pub(crate) const VERSION: u16 = 1;
    pub(crate) const MAP: u16 = 2;
    pub(crate) const UNMAP: u16 = 3;
    pub(crate) const DEVICE_INFO: u16 = 4;
    pub(crate) const REGION_INFO: u16 = 5;
    pub(crate) const INTERRUPT_INFO: u16 = 7;
    pub(crate) const SET_INTERRUPTS: u16 = 8;
    pub(crate) const READ: u16 = 9;
    pub(crate) const WRITE: u16 = 10;
    pub(crate) const RESET: u16 = 13;
}

// The protocol takes these numbers from `linux/vfio.h`.
const REGIONS: u32 = 9;
pub(super) const BAR_REGION: u32 = 0;
pub(super) const CONFIG_REGION: u32 = 7;
/// INTx, MSI and MSI-X.
const INTERRUPT_KINDS: u32 = 3;
const INTX: u32 = 0;
pub(super) const MSIX: u32 = 2;
const RESETTABLE_PCI_DEVICE: u32 = 0b11;
const READ_AND_WRITE: u32 = 0b11;
const SIGNALS_EVENTFD: u32 = 1;
/// The server masks it whenever it signals it.
const MASKS_ITSELF: u32 = 0b110;
const MASK: u32 = 1 << 3 | 1;
const UNMASK: u32 = 1 << 4 | 1;
const UNMAP_ALL: u32 = 1 << 1;
const TRIGGER_NOTHING: u32 = 1 << 5 | 1;
pub(super) const TRIGGER_EVENTFDS: u32 = 1 << 5 | 1 << 2;

/// How long a client may stall in the middle of a message.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Map {
    pub(super) size: u32,
    pub(super) permissions: u32,
    pub(super) offset: u64,
    pub(super) address: u64,
    pub(super) length: u64,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Unmap {
    size: u32,
    flags: u32,
    address: u64,
    length: u64,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Access {
    pub(super) offset: u64,
    pub(super) region: u32,
    pub(super) length: u32,
}

struct Vectors {
    /// The eventfd of each MSI-X vector. The client keeps the table, and so does the masking.
    messages: Mutex<Vec<Option<OwnedFd>>>,
    pin: Mutex<Pin>,
}

#[derive(Default)]
struct Pin {
    eventfd: Option<OwnedFd>,
    masked: bool,
}

impl InterruptSink for Vectors {
    fn interrupt(&self, vector: u16) {
        lock(&self.messages).get(usize::from(vector)).into_iter().flatten().for_each(signal);
    }

    fn pin_raised(&self) {
        let pin = &mut *lock(&self.pin);
        if !std::mem::replace(&mut pin.masked, true) {
            pin.eventfd.iter().for_each(signal);
        }
    }
}

fn signal(eventfd: &OwnedFd) {
    // It fails only if the count is full, and then the client has been told already.
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}

pub(super) struct Session {
    stream: UnixStream,
    memory: Arc<ClientMemory>,
    vectors: Arc<Vectors>,
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Session {
    pub(super) fn new(stream: UnixStream, card: &Card) -> io::Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let memory = Arc::new(ClientMemory::default());
        let vectors = Arc::new(Vectors {
            messages: Mutex::new((0..card.vectors()).map(|_| None).collect()),
            pin: Mutex::default(),
        });
        card.attach_memory(memory.clone());
        card.attach_interrupts(vectors.clone());
        Ok(Self { stream, memory, vectors })
    }

    /// Receives one request, and answers it.
    pub(super) fn answer(&self, card: &Card) -> io::Result<()> {
        let Message { header, body, descriptors } = Message::receive(&self.stream)?;
        let result = match header.command {
            command::VERSION => version(&body),
            command::MAP => self.map(&body, descriptors.first()),
            command::UNMAP => self.unmap(&body),
            command::DEVICE_INFO => {
                Ok([16, RESETTABLE_PCI_DEVICE, REGIONS, INTERRUPT_KINDS].as_bytes().to_vec())
            }
            command::REGION_INFO => region_info(card, &body),
            command::INTERRUPT_INFO => interrupt_info(card, &body),
            command::SET_INTERRUPTS => self.set_interrupts(card, &body, descriptors),
            command::READ => read(card, &body),
            command::WRITE => write(card, &body),
            command::RESET => {
                card.reset();
                Ok(Vec::new())
            }
            _ => Err(Errno::NOTSUP),
        };
        message::reply(&self.stream, header, result)
    }

    fn map(&self, body: &[u8], file: Option<&OwnedFd>) -> Result<Vec<u8>> {
        let (map, _) = parse::<Map>(body)?;
        let addresses = map.address..map.address.checked_add(map.length).ok_or(Errno::INVAL)?;
        // What comes without a file, such as a ROM, stays out of the card's reach.
        if let Some(file) = file {
            self.memory.map(addresses, file, map.offset, map.permissions)?;
        }
        Ok(Vec::new())
    }

    fn unmap(&self, body: &[u8]) -> Result<Vec<u8>> {
        let (unmap, _) = parse::<Unmap>(body)?;
        self.memory.unmap(match unmap.flags {
            0 => unmap.address..unmap.address.saturating_add(unmap.length),
            UNMAP_ALL => 0..u64::MAX,
            _ => return Err(Errno::NOTSUP),
        });
        Ok(unmap.as_bytes().to_vec())
    }

    fn set_interrupts(&self, card: &Card, body: &[u8], descriptors: Vec<OwnedFd>) -> Result<Vec<u8>> {
        let ([_size, flags, kind, first, count], _) = parse::<[u32; 5]>(body)?;
        if kind == INTX {
            return self.set_pin(card, flags, descriptors.into_iter().next());
        }
        let mut eventfds = lock(&self.vectors.messages);
        match (kind, flags, count) {
            (MSIX, TRIGGER_NOTHING, 0) => eventfds.fill_with(|| None),
            (_, _, 0) => {}
            // Without descriptors, it turns those vectors off.
            (MSIX, TRIGGER_EVENTFDS, _) => {
                let chosen =
                    eventfds.get_mut(first as usize..).and_then(|rest| rest.get_mut(..count as usize));
                let mut descriptors = descriptors.into_iter();
                chosen.ok_or(Errno::INVAL)?.fill_with(|| descriptors.next());
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(Vec::new())
    }

    fn set_pin(&self, card: &Card, flags: u32, eventfd: Option<OwnedFd>) -> Result<Vec<u8>> {
        match flags {
            TRIGGER_NOTHING | TRIGGER_EVENTFDS => *lock(&self.vectors.pin) = Pin { eventfd, masked: false },
            MASK | UNMASK => lock(&self.vectors.pin).masked = flags == MASK,
            _ => return Err(Errno::INVAL),
        }
        // It is a level, so one that is still raised fires again.
        if card.interrupt_pin() {
            self.vectors.pin_raised();
        }
        Ok(Vec::new())
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(body).map_err(|_| Errno::INVAL)
}

fn version(body: &[u8]) -> Result<Vec<u8>> {
    let ([0, _minor], _) = parse::<[u16; 2]>(body)? else { return Err(Errno::NOTSUP) };
    let limits = format!(r#""max_msg_fds":{MOST_DESCRIPTORS},"max_data_xfer_size":{LARGEST_ACCESS}"#);
    Ok([[0u16, 0].as_bytes(), br#"{"capabilities":{"#, limits.as_bytes(), b"}}\0"].concat())
}

fn region_bytes(card: &Card, region: u32) -> u64 {
    match region {
        BAR_REGION => card.bar_bytes(),
        CONFIG_REGION => CONFIG_BYTES as u64,
        _ => 0,
    }
}

/// No region can be mapped, so that every access reaches the model.
fn region_info(card: &Card, body: &[u8]) -> Result<Vec<u8>> {
    let ([_size, _flags, region @ 0..REGIONS], _) = parse::<[u32; 3]>(body)? else {
        return Err(Errno::INVAL);
    };
    let bytes = region_bytes(card, region);
    let flags = if bytes > 0 { READ_AND_WRITE } else { 0 };
    Ok([[32, flags, region, 0].as_bytes(), [bytes, 0].as_bytes()].concat())
}

fn interrupt_info(card: &Card, body: &[u8]) -> Result<Vec<u8>> {
    let ([_size, _flags, kind @ 0..INTERRUPT_KINDS], _) = parse::<[u32; 3]>(body)? else {
        return Err(Errno::INVAL);
    };
    let (flags, count) = match kind {
        INTX => (MASKS_ITSELF, u32::from(!card.inspect(crate::model::Model::is_virtual))),
        MSIX => (0, card.vectors().into()),
        _ => (0, 0),
    };
    Ok([16, SIGNALS_EVENTFD | flags, kind, count].as_bytes().to_vec())
}

fn parse_access<'a>(card: &Card, body: &'a [u8]) -> Result<(Access, &'a [u8])> {
    let (access, data) = parse::<Access>(body)?;
    let within = access
        .offset
        .checked_add(access.length.into())
        .is_some_and(|end| end <= region_bytes(card, access.region));
    if within && (1..=LARGEST_ACCESS).contains(&(access.length as usize)) {
        Ok((access, data))
    } else {
        Err(Errno::INVAL)
    }
}

fn read(card: &Card, body: &[u8]) -> Result<Vec<u8>> {
    let (access, _) = parse_access(card, body)?;
    let mut data = vec![0; access.length as usize];
    match access.region {
        CONFIG_REGION => card.read_config(access.offset, &mut data),
        _ => card.read_bar(access.offset, &mut data),
    }
    Ok([access.as_bytes(), &data].concat())
}

fn write(card: &Card, body: &[u8]) -> Result<Vec<u8>> {
    let (access, data) = parse_access(card, body)?;
    match access.region {
        _ if data.len() != access.length as usize => return Err(Errno::INVAL),
        CONFIG_REGION => card.write_config(access.offset, data),
        _ => card.write_bar(access.offset, data),
    }
    Ok(access.as_bytes().to_vec())
}
