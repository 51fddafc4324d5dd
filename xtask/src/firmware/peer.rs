//! The host at the other end of the modelled cable.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use smoltcp::iface::{Config, Interface, SocketSet, SocketStorage};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities};
use smoltcp::socket::{icmp, tcp};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, Icmpv4Packet, Icmpv4Repr, IpCidr, Ipv4Address, Ipv4Packet};

const OWN_ADDRESS: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// From the smallest frame to the largest. In all there are more than the firmware's rings hold.
const PING_SIZES: [usize; 5] = [0, 18, 56, 701, 1472];
const PINGS: usize = 100;
const ECHO_BYTES: usize = 256 << 10;
/// The cable's socket may queue only ten frames, and drops more if this thread is kept waiting.
/// So that a busy machine loses none, few segments are ever in flight.
const WINDOW: usize = 2 * 1460;

/// What the peer does during a run. It returns what it saw.
pub(super) type Script = fn(Cable<'_>) -> Result<String>;

/// The peer's end of the cable of `mlx sim --peer`.
pub(super) struct Cable<'a> {
    socket: UnixDatagram,
    card: PathBuf,
    powered_off: &'a AtomicBool,
    arrived: Option<Vec<u8>>,
}

impl<'a> Cable<'a> {
    pub(super) fn bind(path: &Path, powered_off: &'a AtomicBool) -> Result<Self> {
        let socket = UnixDatagram::bind(path).with_context(|| format!("cannot bind {}", path.display()))?;
        socket.set_read_timeout(Some(Duration::from_millis(10)))?;
        socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        Ok(Self { socket, card: path.with_added_extension("card"), powered_off, arrived: None })
    }

    /// Waits a moment for a frame. Fails once the machine is off and its last frame has been read.
    fn listen(&mut self) -> Result<()> {
        let off = self.powered_off.load(Ordering::Acquire);
        let mut frame = [0; 2048];
        match self.socket.recv(&mut frame) {
            Ok(length) => self.arrived = Some(frame[..length].to_vec()),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                ensure!(!off, "the run ended first");
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn send(&self, frame: &[u8]) {
        // As on a wire, a frame that nothing takes is lost, and the script misses its answer.
        let _ = self.socket.send_to(frame, &self.card);
    }
}

/// Checks that the card sends nothing.
pub(super) fn silent(mut cable: Cable<'_>) -> Result<String> {
    while cable.listen().is_ok() {
        ensure!(cable.arrived.is_none(), "the card sent a frame");
    }
    Ok("passed".into())
}

/// Repeats a broadcast frame until it comes back.
pub(super) fn reflection(mut cable: Cable<'_>) -> Result<String> {
    const EXPERIMENTAL: [u8; 2] = [0x88, 0xb5];
    let frame = [&[0xff; 6][..], &OWN_ADDRESS, &EXPERIMENTAL, &pattern(0, 1000)].concat();
    loop {
        cable.send(&frame);
        cable.listen().context("no frame came back")?;
        if let Some(reply) = &cable.arrived {
            ensure!(*reply == frame, "the frame came back changed");
            return Ok(format!("a frame of {} bytes came back", frame.len()));
        }
    }
}

/// The far end of the virtual switch's tunnel. It sends one flow: a first packet, and twenty once that has been served.
pub(super) fn tunnel_end(mut cable: Cable<'_>) -> Result<String> {
    const ARP: [u8; 9] = [8, 6, 0, 1, 8, 0, 6, 4, 0];
    const ENDS: [[u8; 4]; 2] = [[203, 0, 113, 2], [203, 0, 113, 1]];
    /// Waits for an ARP packet with that operation, and gives its sender.
    fn await_arp(cable: &mut Cable<'_>, operation: u8) -> Result<Vec<u8>> {
        loop {
            cable.listen().context("no ARP packet came")?;
            if let Some(frame) =
                cable.arrived.take().filter(|frame| frame[12..21] == ARP && frame[21] == operation)
            {
                return Ok(frame[6..12].to_vec());
            }
        }
    }
    let switch = await_arp(&mut cable, 1)?;
    let udp = |ends: [[u8; 4]; 2], port: u16, payload: &[u8]| {
        let [ip, udp] = [28, 8].map(|headers| (headers + payload.len() as u16).to_be_bytes());
        let network = [&[8, 0, 0x45, 0][..], &ip, &[0, 0, 0, 0, 64, 17, 0, 0], ends.as_flattened()].concat();
        let mut frame =
            [&switch[..], &OWN_ADDRESS, &network, &[0xc0, 0], &port.to_be_bytes(), &udp, &[0, 0], payload]
                .concat();
        Ipv4Packet::new_unchecked(&mut frame[14..]).fill_checksum();
        frame
    };
    let inner = udp([[10, 0, 0, 2], [10, 0, 0, 3]], 9, &pattern(0, 100));
    let packet = udp(ENDS, 4789, &[&[8, 0, 0, 0, 0, 0, 42, 0], &inner[..]].concat());
    let question =
        [&switch[..], &OWN_ADDRESS, &ARP, &[1], &OWN_ADDRESS, &ENDS[0], &[0; 6], &ENDS[1]].concat();
    // The switch answers in order, and the cable holds few frames.
    for count in [1, 5, 5, 5, 5] {
        (0..count).for_each(|_| cable.send(&packet));
        cable.send(&question);
        await_arp(&mut cable, 2)?;
    }
    Ok("a flow went into the tunnel".into())
}

/// Pings each of the firmware's two stages at its own address, and then uses its TCP echo.
pub(super) fn ping_and_echo(mut cable: Cable<'_>) -> Result<String> {
    let mut interface =
        Interface::new(Config::new(EthernetAddress(OWN_ADDRESS).into()), &mut cable, Instant::now());
    interface.update_ip_addrs(|addresses| {
        addresses.extend([IpCidr::new(Ipv4Address::new(192, 0, 2, 100).into(), 24)])
    });
    let mut host = Host { interface, cable };
    for stage in 1..=2 {
        let firmware = Ipv4Address::new(192, 0, 2, stage);
        host.ping(firmware).with_context(|| format!("stage {stage} does not answer pings"))?;
        host.echo(firmware).with_context(|| format!("stage {stage} does not echo"))?;
    }
    Ok(format!("each of two stages answered {PINGS} pings and echoed {ECHO_BYTES} bytes"))
}

/// Bytes that show loss, repetition and reordering.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (seed..seed + length).map(|at| ((at as u32).wrapping_mul(0x9e37_79b9) >> 24) as u8).collect()
}

struct Host<'a> {
    interface: Interface,
    cable: Cable<'a>,
}

impl Host<'_> {
    fn turn(&mut self, sockets: &mut SocketSet<'_>) -> Result<()> {
        self.interface.poll(Instant::now(), &mut self.cable, sockets);
        self.cable.listen()?;
        self.interface.poll(Instant::now(), &mut self.cable, sockets);
        Ok(())
    }

    /// Sends each request once, so a single lost frame fails the run.
    fn ping(&mut self, firmware: Ipv4Address) -> Result<()> {
        let buffer = || icmp::PacketBuffer::new(vec![icmp::PacketMetadata::EMPTY], vec![0; 2048]);
        let mut socket = icmp::Socket::new(buffer(), buffer());
        let (ident, checksums) = (7, ChecksumCapabilities::default());
        socket.bind(icmp::Endpoint::Ident(ident))?;
        let mut sockets = SocketSet::new(vec![SocketStorage::EMPTY]);
        let handle = sockets.add(socket);
        for (number, size) in PING_SIZES.into_iter().cycle().take(PINGS).enumerate() {
            let (seq_no, data) = (number as u16, &pattern(number, size)[..]);
            let request = Icmpv4Repr::EchoRequest { ident, seq_no, data };
            let bytes =
                sockets.get_mut::<icmp::Socket>(handle).send(request.buffer_len(), firmware.into())?;
            request.emit(&mut Icmpv4Packet::new_unchecked(bytes), &checksums);
            while !sockets.get::<icmp::Socket>(handle).can_recv() {
                self.turn(&mut sockets).with_context(|| format!("ping {number} got no reply"))?;
            }
            let (bytes, sender) = sockets.get_mut::<icmp::Socket>(handle).recv()?;
            let reply = Icmpv4Repr::parse(&Icmpv4Packet::new_checked(bytes)?, &checksums)?;
            let right = sender == firmware.into() && reply == Icmpv4Repr::EchoReply { ident, seq_no, data };
            ensure!(right, "ping {number} got a wrong reply");
        }
        Ok(())
    }

    fn echo(&mut self, firmware: Ipv4Address) -> Result<()> {
        let buffer = || tcp::SocketBuffer::new(vec![0; WINDOW]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        socket.connect(self.interface.context(), (firmware, 7), 49_152)?;
        let mut sockets = SocketSet::new(vec![SocketStorage::EMPTY]);
        let handle = sockets.add(socket);
        let (message, mut sent, mut echoed) = (pattern(0, ECHO_BYTES), 0, Vec::new());
        while sockets.get::<tcp::Socket>(handle).is_open() {
            self.turn(&mut sockets).with_context(|| format!("{} bytes came back", echoed.len()))?;
            let socket = sockets.get_mut::<tcp::Socket>(handle);
            if socket.can_send() {
                sent += socket.send_slice(&message[sent..])?;
            }
            while socket.can_recv() {
                socket.recv(|bytes| (bytes.len(), echoed.extend_from_slice(bytes)))?;
            }
            if echoed.len() >= message.len() {
                socket.close();
            }
        }
        ensure!(echoed == message, "the {} bytes that came back are not those sent", echoed.len());
        Ok(())
    }
}

pub(super) struct Arrived(Vec<u8>);

impl phy::RxToken for Arrived {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &Cable<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        // A wire pads short frames.
        let mut frame = vec![0; length.max(60)];
        let result = write(&mut frame[..length]);
        self.send(&frame);
        result
    }
}

impl phy::Device for Cable<'_> {
    type RxToken<'a>
        = Arrived
    where
        Self: 'a;
    type TxToken<'a>
        = &'a Self
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrived, &Self)> {
        Some((Arrived(self.arrived.take()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}
