use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::Server;
use super::memory::ClientMemory;
use super::message::{ERROR, Header, Message, NO_REPLY};
use super::session::{Access, BAR_REGION, CONFIG_REGION, MSIX, Map, TRIGGER_EVENTFDS, command};
use crate::{AddressMap, Card, Direction};

const PATIENCE: Duration = Duration::from_secs(10);

struct Client {
    server: Server,
    stream: UnixStream,
}

impl Client {
    fn connect() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("mlx-{}-{}.sock", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let path = std::env::temp_dir().join(name);
        let mut server = Server::new();
        server.listen(&path, Card::new("cx4lx".parse().unwrap())).unwrap();
        let stream = UnixStream::connect(&path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert!(server.serve(PATIENCE).unwrap() && !path.exists());
        Self { server, stream }
    }

    fn send(&mut self, command: u16, flags: u32, body: &[u8]) {
        let header = Header { id: 7, command, size: 16 + body.len() as u32, flags, error: 0 };
        self.stream.write_all(&[header.as_bytes(), body].concat()).unwrap();
        assert!(self.server.serve(PATIENCE).unwrap());
    }

    fn ask(&mut self, command: u16, body: &[u8]) -> Result<Vec<u8>, Errno> {
        self.send(command, 0, body);
        let Message { header, body, .. } = Message::receive(&self.stream).unwrap();
        assert_eq!((header.id, header.command), (7, command));
        if header.flags & ERROR == 0 { Ok(body) } else { Err(Errno::from_raw_os_error(header.error as i32)) }
    }
}

const VENDOR_ID: Access = Access { offset: 0, region: CONFIG_REGION, length: 2 };

#[test]
fn a_client_reads_the_vendor_and_its_leaving_ends_the_service() {
    let mut client = Client::connect();
    assert_eq!(client.ask(command::READ, VENDOR_ID.as_bytes()).unwrap()[16..], [0xb3, 0x15]);
    let Client { mut server, stream } = client;
    drop(stream);
    assert!(server.serve(PATIENCE).unwrap());
    assert!(!server.serve(PATIENCE).unwrap());
}

#[test]
fn bad_requests_get_an_error_number() {
    let mut client = Client::connect();
    for (offset, region, length) in
        [(4095, CONFIG_REGION, 2), (u64::MAX, BAR_REGION, 4), (0, 1, 4), (0, BAR_REGION, 1 << 20)]
    {
        assert_eq!(
            client.ask(command::READ, Access { offset, region, length }.as_bytes()),
            Err(Errno::INVAL)
        );
    }
    assert_eq!(client.ask(command::WRITE, VENDOR_ID.as_bytes()), Err(Errno::INVAL));
    assert_eq!(client.ask(command::REGION_INFO, &[0; 3]), Err(Errno::INVAL));
    let vectors = [20, TRIGGER_EVENTFDS, MSIX, u32::MAX, 2];
    assert_eq!(client.ask(command::SET_INTERRUPTS, vectors.as_bytes()), Err(Errno::INVAL));
    let wrapping = Map { size: 32, permissions: 3, offset: 0, address: u64::MAX, length: 2 };
    assert_eq!(client.ask(command::MAP, wrapping.as_bytes()), Err(Errno::INVAL));
    assert_eq!(client.ask(99, &[]), Err(Errno::NOTSUP));
}

#[test]
fn a_posted_write_is_not_answered_even_if_it_fails() {
    let mut client = Client::connect();
    client.send(command::WRITE, NO_REPLY, VENDOR_ID.as_bytes());
    assert!(client.ask(command::READ, VENDOR_ID.as_bytes()).is_ok());
}

#[test]
fn another_protocol_is_an_error() {
    let mut client = Client::connect();
    client.stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(client.server.serve(PATIENCE).unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
fn the_card_reaches_only_what_is_mapped_and_only_as_permitted() {
    let file = File::from(memfd_create("memory", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&(0..=255).collect::<Vec<u8>>(), 0).unwrap();
    let (file, memory) = (file.into(), ClientMemory::default());
    let reach = |address, direction| {
        let mut found = None;
        let mut visit = |bytes: std::ptr::NonNull<[u8]>| {
            // SAFETY: The visit is given at least one mapped byte.
            found = Some((unsafe { bytes.cast::<u8>().read() }, bytes.len()))
        };
        memory.access(address, 1000, direction, &mut visit).ok().and(found)
    };

    assert_eq!(memory.map(0..101, &file, 156, 3), Err(Errno::INVAL));
    memory.map(1000..1100, &file, 50, 1).unwrap();
    assert_eq!(reach(1010, Direction::Read), Some((60, 90)));
    assert_eq!(reach(1010, Direction::Write), None);

    memory.unmap(1020..1030);
    let edges = [999, 1019, 1020, 1029, 1030, 1100].map(|address| reach(address, Direction::Read));
    assert_eq!(edges, [None, Some((69, 1)), None, None, Some((80, 70)), None]);

    memory.map(1010..1040, &file, 0, 2).unwrap();
    assert_eq!(reach(1035, Direction::Write), Some((25, 5)));
    memory.unmap(0..u64::MAX);
    assert_eq!([1000, 1035, 1050].map(|address| reach(address, Direction::Read)), [None; 3]);
}

#[test]
fn the_clock_falls_behind_only_under_endless_work() {
    let passed = |period: Option<u64>| {
        let mut sum = Duration::ZERO;
        super::catch_up(Duration::from_secs(10), || period.map(Duration::from_micros), |step| sum += step);
        sum.as_millis()
    };
    assert_eq!([None, Some(500_000), Some(320), Some(0)].map(passed), [10_000, 10_000, 10, 8]);
}
