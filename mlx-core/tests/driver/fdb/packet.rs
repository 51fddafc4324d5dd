//! A frame as its fields, which plain code can test and change. etherparse makes the bytes and their checksums.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpDscp, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader, Ipv6Header, PacketBuilder,
};

pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
pub(super) const VXLAN_PORT: u16 = 4789;

#[derive(Clone, Debug)]
pub(super) struct Packet {
    /// The source, then the destination.
    pub(super) macs: [[u8; 6]; 2],
    /// The priority and id of each 802.1Q tag, outermost first.
    pub(super) tags: Vec<u16>,
    pub(super) ip: Option<Ip>,
    /// The VNI and the frame that a UDP packet carries.
    pub(super) inner: Option<(u32, Box<Packet>)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ip {
    pub(super) ends: [SocketAddr; 2],
    pub(super) protocol: u8,
    pub(super) dscp: u8,
    pub(super) ttl: u8,
    /// A fragment has no ports or flags.
    pub(super) is_fragment: bool,
    pub(super) is_syn: bool,
    pub(super) is_ack: bool,
}

impl Ip {
    pub(super) fn udp(ends: [SocketAddr; 2]) -> Self {
        Self { ends, protocol: UDP, dscp: 0, ttl: 64, is_fragment: false, is_syn: false, is_ack: false }
    }

    fn headers(&self) -> IpHeaders {
        let protocol = IpNumber(self.protocol);
        match self.ends.map(|end| end.ip()) {
            [IpAddr::V4(source), IpAddr::V4(destination)] => {
                let mut header =
                    Ipv4Header::new(0, self.ttl, protocol, source.octets(), destination.octets()).unwrap();
                (header.dscp, header.dont_fragment) = (IpDscp::try_new(self.dscp).unwrap(), false);
                header.more_fragments = self.is_fragment;
                IpHeaders::Ipv4(header, Default::default())
            }
            [IpAddr::V6(source), IpAddr::V6(destination)] => {
                let (source, destination) = (source.octets(), destination.octets());
                let header = Ipv6Header {
                    traffic_class: self.dscp << 2,
                    hop_limit: self.ttl,
                    source,
                    destination,
                    ..Default::default()
                };
                let fragment =
                    self.is_fragment.then(|| Ipv6FragmentHeader::new(protocol, Default::default(), true, 1));
                IpHeaders::Ipv6(header, Ipv6Extensions { fragment, ..Default::default() })
            }
            _ => panic!("{self:?} mixes the versions of IP"),
        }
    }
}

impl Packet {
    pub(super) fn udp(port: u16) -> Self {
        let ends = [([10, 0, 0, 1], 1).into(), ([10, 0, 0, 2], port).into()];
        Self { macs: [[2; 6], [4; 6]], tags: Vec::new(), ip: Some(Ip::udp(ends)), inner: None }
    }

    pub(super) fn ethertype(&self) -> u16 {
        self.ip.map_or(0x88b5, |ip| if ip.ends[0].is_ipv4() { 0x0800 } else { 0x86dd })
    }

    /// The VNI and the inner frame, if a card would see them.
    pub(super) fn tunnelled(&self) -> Option<&(u32, Box<Packet>)> {
        self.inner.as_ref().filter(|_| self.ip.is_some_and(|ip| ip.ends[1].port() == VXLAN_PORT))
    }

    /// Long enough to need no padding.
    pub(super) fn bytes(&self) -> Vec<u8> {
        let payload = match &self.inner {
            Some((vni, inner)) => [&[8, 0, 0, 0], &(vni << 8).to_be_bytes(), &inner.bytes()[..]].concat(),
            None => vec![0x5a; 48],
        };
        let mut frame = [self.macs[1], self.macs[0]].concat();
        frame.extend(
            self.tags
                .iter()
                .flat_map(|&tag| [0x8100, tag])
                .chain([self.ethertype()])
                .flat_map(u16::to_be_bytes),
        );
        let Some(ip) = self.ip else { return [frame, payload].concat() };
        let (network, [source, destination]) =
            (PacketBuilder::ip(ip.headers()), ip.ends.map(|end| end.port()));
        match ip.protocol {
            _ if ip.is_fragment => network.write(&mut frame, IpNumber(ip.protocol), &payload),
            UDP => network.udp(source, destination).write(&mut frame, &payload),
            _ => {
                let segment = network.tcp(source, destination, 0, 100);
                let segment = if ip.is_syn { segment.syn() } else { segment };
                if ip.is_ack { segment.ack(1) } else { segment }.write(&mut frame, &payload)
            }
        }
        .unwrap();
        frame
    }
}
