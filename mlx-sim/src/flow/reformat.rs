//! Putting frames into VXLAN tunnels, and taking them out.

use std::hash::{DefaultHasher, Hash, Hasher};

use mlx_regs::actions::{AllocateReformat, FreeReformat, ReformatType};
use mlx_regs::steering::FlowTableType;

use crate::ObjectKind;
use crate::datapath::offload::{put, sum};
use crate::datapath::packet::{ADDRESS_BYTES, ETHERNET_BYTES, Headers, UDP};
use crate::datapath::tunnel::{Tunnels, VXLAN_BYTES};
use crate::firmware::{Call, Outcome, ensure};
use crate::model::Model;

/// What the e-switch reports as `max_encap_header_size` and `log_max_packet_reformat_context`.
const LONGEST_HEADER: usize = 128;
const MOST_HEADERS: u64 = 1 << 20;

impl Model {
    pub(crate) fn allocate_reformat(&mut self, call: Call<AllocateReformat>) -> Outcome {
        let context = call.input.packet_reformat_context();
        ensure(self.table_limits(FlowTableType::FDB).reformat(), "the function cannot encapsulate")?;
        ensure(context.reformat_type() == ReformatType::L2_TO_VXLAN, "only VXLAN is modelled")?;
        let (mut header, length) = (
            [&context.reformat_data().to_be_bytes(), call.list].concat(),
            context.reformat_data_size().into(),
        );
        ensure(
            (ETHERNET_BYTES..=header.len().min(LONGEST_HEADER)).contains(&length),
            "the header's length is wrong",
        )?;
        header.truncate(length);
        let udp = Headers::parse(&header, false).transport.filter(|transport| transport.protocol == UDP);
        ensure(udp.is_some_and(|udp| udp.header_end + VXLAN_BYTES == length), "the header is not VXLAN's")?;
        let objects = &mut self.function.objects;
        let number = objects.ledger.create(ObjectKind::Reformat, MOST_HEADERS, Vec::new())?;
        objects.flow.reformats.insert(number, header);
        call.reply.set_packet_reformat_id(number);
        Ok(())
    }

    pub(crate) fn free_reformat(&mut self, call: Call<FreeReformat>) -> Outcome {
        self.function
            .objects
            .ledger
            .destroy(ObjectKind::Reformat.numbered(call.input.packet_reformat_id()))?;
        self.function.objects.flow.reformats.remove(&call.input.packet_reformat_id());
        Ok(())
    }
}

/// A source port that all frames of a flow share, in the range that RFC 7348 recommends.
fn entropy(frame: &[u8]) -> u16 {
    let (headers, mut hasher) = (Headers::parse(frame, true), DefaultHasher::new());
    let addresses = headers.ip.map_or(0..ADDRESS_BYTES, |ip| ip.source.start..ip.destination.end);
    (&frame[addresses], headers.transport.map(|transport| &frame[transport.start..][..4])).hash(&mut hasher);
    0xc000 | hasher.finish() as u16
}

/// Linux leaves the lengths, IPv4's checksum and the source port for the card to fill in.
pub(super) fn encapsulate(frame: &mut Vec<u8>, header: &[u8]) {
    let Headers { network, ip: Some(ip), .. } = Headers::parse(header, false) else { return };
    let port = entropy(frame);
    frame.splice(..0, header.iter().copied());
    let length = frame.len();
    put(frame, ip.payload, port);
    put(frame, ip.payload + 4, (length - ip.payload) as u16);
    if ip.version == 4 {
        put(frame, network + 2, (length - network) as u16);
        put(frame, network + 10, 0);
        let checksum = !sum(&frame[network..ip.header_end], 0);
        put(frame, network + 10, checksum);
    } else {
        put(frame, network + 4, (length - ip.header_end) as u16);
    }
}

/// A frame that is in no tunnel stays as it is.
pub(super) fn decapsulate(frame: &mut Vec<u8>, tunnels: &Tunnels) {
    let (Some((start, inner)), Some(outer)) = (tunnels.inner(frame, true), Headers::parse(frame, true).ip)
    else {
        return;
    };
    if inner.network >= ETHERNET_BYTES && start + ETHERNET_BYTES <= outer.end {
        frame.truncate(outer.end);
        frame.drain(..start);
    }
}
