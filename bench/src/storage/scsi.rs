//! The SRP and iSER initiators, with targets that call every command good.

use mlx_core::rdma::Request;
use mlx_protocols::scsi::Lun;
use mlx_protocols::{Link, LinkConfig, Remote, iser, srp};

use super::*;

const PORT: u16 = iser::PORT;
const READ: u8 = 0x28;
const READ_CAPACITY: u8 = 0x9e;
/// SRP's credits, and iSCSI's window.
const WINDOW: u8 = 128;

/// The offsets of a command's fields.
struct Layout {
    cdb: usize,
    address: usize,
    key: usize,
    length: usize,
}

const SRP: Layout = Layout { cdb: 32, address: 48, key: 56, length: 60 };
const ISER: Layout = Layout { cdb: 60, address: 20, key: 16, length: 48 };

fn word(message: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(*message[at..].first_chunk().unwrap())
}

impl Layout {
    fn data(&self, command: &[u8]) -> RemoteRegion {
        let address = u64::from_be_bytes(*command[self.address..].first_chunk().unwrap());
        RemoteRegion { address, key: word(command, self.key), length: word(command, self.length).into() }
    }

    fn check_read(&self, command: &[u8], data: RemoteRegion) {
        assert_eq!((command[self.cdb], command[self.cdb + 8], self.data(command)), (READ, 8, data));
    }
}

fn answer_srp(command: &[u8]) -> Vec<u8> {
    [&[0xc1, 0, 0, 0, 0, 0, 0, 1], &command[8..16], &[0; 20]].concat()
}

fn answer_iser(request: &[u8]) -> Vec<u8> {
    let (opcode, flags, text) = match request[28..30] {
        [0x43, 0x87] => (0x23, 0x87, "RDMAExtensions=Yes\0"),
        [0x43, stages] => (0x23, stages, ""),
        _ => (0x21, 0x80, ""),
    };
    let mut answer = [&[0; 76], text.as_bytes()].concat();
    (answer[0], answer[28], answer[29], answer[35]) = (0x10, opcode, flags, text.len() as u8);
    answer[36..48].copy_from_slice(&request[36..48]);
    let number = word(request, 52);
    answer[52..64]
        .copy_from_slice([number, number, number + u32::from(WINDOW)].map(u32::to_be_bytes).as_flattened());
    answer
}

/// Sees an initiator through its login. All that the disk says of itself is zeros, but for its capacity.
async fn greet(node: &mut Node, layout: &Layout, answer: fn(&[u8]) -> Vec<u8>) {
    node.listen(PORT).unwrap();
    let incoming = loop {
        node.pause().await.unwrap();
        if let Some(incoming) = node.next_request(PORT) {
            break incoming;
        }
    };
    let (mut link, mut srp_login) = (Link::new(), [0; 26]);
    (srp_login[0], srp_login[7], srp_login[19], srp_login[25]) = (0xc0, WINDOW, 64, 2);
    link.accept(node, incoming, LinkConfig::new(8, 1024, 64), &srp_login).await.unwrap();
    loop {
        let request = link.next_message(node, Duration::from_secs(9), "a request").await.unwrap();
        if request[layout.cdb] == READ_CAPACITY {
            let capacity = (1023_u128 << 64 | 512 << 32).to_be_bytes();
            link.pair().unwrap().post(Request::write(&capacity[..], layout.data(&request))).unwrap();
        }
        link.send(&answer(&request)).unwrap();
        link.repost(request);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_srp_read(reader: &mut Reader<srp::Initiator>) {
    reader.step();
}

/// Linux's SRP target invalidates no key.
pub(super) fn srp() -> Box<dyn Row> {
    let answer = |command: &[u8], data| {
        SRP.check_read(command, data);
        (answer_srp(command), false)
    };
    let initiator =
        srp::Initiator::new(Remote::Port((PEER, PORT).into()), srp::PortId::of_linux_target(1), Lun(0));
    initiator_row(
        initiator,
        async |node| greet(node, &SRP, answer_srp).await,
        Box::new(answer),
        step_srp_read,
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_iser_read(reader: &mut Reader<iser::Initiator<'static>>) {
    reader.step();
}

pub(super) fn iser() -> Box<dyn Row> {
    let answer = |command: &[u8], data| {
        ISER.check_read(command, data);
        (answer_iser(command), true)
    };
    let initiator = iser::Initiator::new("iqn.a", (PEER, PORT).into(), "iqn.b", Lun(0)).unwrap();
    initiator_row(
        initiator,
        async |node| greet(node, &ISER, answer_iser).await,
        Box::new(answer),
        step_iser_read,
    )
}
