//! Recording a port's datagrams as InfiniBand packets, in the form that Wireshark reads: ERF in pcap.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use byteorder::BigEndian;
use mlx_core::regs::erf::RecordHeader;
use mlx_fabric::{Address, Mad, Transport};
use pcap_file::pcap::{PcapHeader, RawPcapPacket};
use pcap_file::{DataLink, Endianness};
use zerocopy::IntoBytes;

use super::Attachment;
use super::outlet::Outlet;
use crate::output_file::OutputFile;

const UNRELIABLE_SEND: u8 = 0x64;
const GENERAL_SERVICES_KEY: u32 = 0x8001_0000;
/// The local route, base and datagram headers, the MAD, and the two checksums.
const PACKET: u16 = 8 + 12 + 8 + 256 + 4 + 2;
/// Up to 64 MiB wait for a slow reader.
const BATCH_BYTES: usize = 64 << 10;
const BATCHES: usize = 1024;

pub(super) struct Tap<A> {
    pub(super) port: A,
    /// An empty batch ends the file.
    file: Option<Outlet<Vec<u8>>>,
    /// Whole records.
    batch: Vec<u8>,
}

/// Writes batches until one fails. What followed half a record could not be read.
fn writer(path: PathBuf) -> impl FnMut(Vec<u8>) -> Result<()> {
    let (mut file, mut failure): (Option<OutputFile>, Option<String>) = (None, None);
    let mut write = move |batch: Vec<u8>| {
        let mut open = match file.take() {
            Some(open) => open,
            None => {
                let (mut new, mut header) = (OutputFile::in_place(&path)?, Vec::new());
                PcapHeader { datalink: DataLink::ERF, endianness: Endianness::Big, ..PcapHeader::default() }
                    .write_to(&mut header)?;
                new.write_header(&header)?;
                new
            }
        };
        if batch.is_empty() {
            return open.finish();
        }
        open.write(&batch)?;
        open.flush().map(|()| file = Some(open))
    };
    move |batch| {
        failure = failure.take().or_else(|| write(batch).err().map(|error| format!("{error:#}")));
        failure.as_ref().map_or(Ok(()), |failure| Err(anyhow!("{failure}; the capture ends here")))
    }
}

impl<A> Tap<A> {
    pub(super) fn new(port: A, path: Option<&Path>) -> Result<Self> {
        let file =
            path.map(|path| Outlet::new(path.display(), BATCHES, writer(path.to_owned()))).transpose()?;
        Ok(Self { port, file, batch: Vec::new() })
    }

    pub(super) fn flush(&mut self) {
        if let Some(file) = self.file.as_ref().filter(|_| !self.batch.is_empty()) {
            file.send(std::mem::take(&mut self.batch));
        }
    }

    /// Returns the name of the file, unless it is whole.
    pub(super) fn finish(&mut self) -> Option<String> {
        self.flush();
        let file = self.file.take()?;
        file.send(Vec::new());
        file.finish()
    }

    /// A transport sees neither its own LID nor the checksums, so those are zero.
    fn record(&mut self, peer: Address, sent: bool, mad: &Mad) {
        if self.file.is_none() {
            return;
        }
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (own, peer) = ((0, peer.queue_pair.min(1)), (peer.lid, peer.queue_pair));
        let (from, to) = if sent { (own, peer) } else { (peer, own) };
        let (lane, key) = if to.1 == 0 { (15, 0) } else { (0, GENERAL_SERVICES_KEY) };
        let headers = [
            lane << 28 | 2 << 16 | u32::from(to.0),
            u32::from(PACKET / 4) << 16 | u32::from(from.0),
            u32::from(UNRELIABLE_SEND) << 24 | 0xffff,
            to.1,
            0,
            key,
            from.1,
        ];
        let header = RecordHeader::infiniband(time, u8::from(!sent), PACKET);
        let data = [header.as_bytes(), &headers.map(u32::to_be_bytes).concat(), mad, &[0; 6]].concat();
        let record = RawPcapPacket {
            ts_sec: time.as_secs() as u32,
            ts_frac: time.subsec_micros(),
            incl_len: data.len() as u32,
            orig_len: data.len() as u32,
            data: data.into(),
        };
        record.write_to::<_, BigEndian>(&mut self.batch).expect("a vector takes any bytes");
        if self.batch.len() >= BATCH_BYTES {
            self.flush();
        }
    }
}

impl<A: Attachment> Transport for Tap<A> {
    type Error = anyhow::Error;

    fn send(&mut self, to: Address, mad: &Mad) -> Result<bool> {
        let sent = self.port.send(to, mad)?;
        if sent {
            self.record(to, true, mad);
        }
        Ok(sent)
    }

    fn receive(&mut self, mad: &mut Mad) -> Result<Option<Address>> {
        Ok(self.port.receive(mad)?.inspect(|&from| self.record(from, false, mad)))
    }

    fn advertise_manager(&mut self, present: bool) -> Result<()> {
        self.port.advertise_manager(present)
    }
}
