//! Writes the frames that cross a port as a classic pcap file.

use std::io::{self, Write};
use std::time::Duration;

use mlx_regs::erf::RecordHeader;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriteError, PcapWriter};
use pcap_file::{DataLink, Endianness};
use zerocopy::IntoBytes;

use crate::model::Model;
use crate::rdma::link_checksum;

pub(crate) struct Capture {
    /// Or the first error, after which nothing is written.
    writer: Result<PcapWriter<Box<dyn Write + Send>>, PcapWriteError>,
    infiniband: bool,
}

impl Capture {
    pub(crate) fn start(out: Box<dyn Write + Send>, infiniband: bool) -> Self {
        let header = PcapHeader {
            snaplen: 1 << 18,
            datalink: if infiniband { DataLink::ERF } else { DataLink::ETHERNET },
            ts_resolution: PcapTsResolution::NanoSecond,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        Self { writer: PcapWriter::with_header(out, header), infiniband }
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.writer.and_then(|mut writer| writer.flush()).map_err(|error| match error {
            PcapWriteError::Io(error) => error,
            other => io::Error::other(other),
        })
    }
}

fn endace_record(time: Duration, packet: &[u8]) -> Vec<u8> {
    let checksum = link_checksum(packet);
    let header = RecordHeader::infiniband(time, 0, (packet.len() + checksum.len()) as u16);
    [header.as_bytes(), packet, &checksum].concat()
}

impl Model {
    pub(crate) fn record(&mut self, frame: &[u8]) {
        self.bytes_carried += frame.len() as u64;
        let Some(capture) = &mut self.capture else { return };
        let Ok(writer) = &mut capture.writer else { return };
        let data = if capture.infiniband { endace_record(self.now, frame) } else { frame.to_vec() };
        let packet = PcapPacket::new(self.now, data.len() as u32, data).map_err(PcapWriteError::from);
        if let Err(error) = packet.and_then(|packet| writer.write_packet(&packet)) {
            capture.writer = Err(error);
        }
    }
}
