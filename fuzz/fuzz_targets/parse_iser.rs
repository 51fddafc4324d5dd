//! An iSER target's login responses, with their text and CHAP, and then its other PDUs.

#![no_main]
#![expect(dead_code, reason = "the initiator uses the rest")]

// These files name what they use by its place in `mlx-protocols`.
#[path = "../../mlx-protocols/src/iser"]
mod iser {
    pub(crate) mod chap;
    pub(crate) mod login;
    pub(crate) mod session;
    pub(crate) mod text;
    pub(crate) mod wire;

    /// Returns whether the login is complete, and gives every message to the session.
    pub(crate) fn run(mut chap: Option<chap::Chap<'_>>, responses: &[Vec<u8>], messages: &[Vec<u8>]) -> bool {
        use crate::scsi::{Lun, Transport};
        let mut session = session::Session::new(Lun(0));
        let mut login = login::Login::new(&mut session, ("iqn.a", "iqn.b"), [0; 6], chap.as_mut()).unwrap();
        let end = responses.iter().find_map(|response| {
            let request = login.request();
            assert!(request.len() <= 988 && request.len().is_multiple_of(4));
            Some(login.hear(response)).filter(|heard| *heard != Ok(false))
        });
        for message in messages {
            session::Session::is_farewell(message);
            super::check(message, session.decode(message));
        }
        end == Some(Ok(true))
    }
}
#[path = "../../mlx-protocols/src/scsi"]
mod scsi {
    pub(crate) mod command;
    pub(crate) mod status;
    pub(crate) mod task;

    pub(crate) use self::{command::*, status::*, task::*};
}

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_fuzz::{Patch, pick};
use mlx_protocols::{Error, block};

use self::block::Answer;
use self::iser::chap::{Chap, Credentials};
use self::scsi::Heard;

/// The flags and text of a login that succeeds, but for its proof, which is wrong.
const HONEST: [(u8, &str); 4] = [
    (0x00, "AuthMethod=CHAP\0"),
    (0x00, "CHAP_A=5\0CHAP_I=7\0CHAP_C=0bAP8=\0"),
    (0x81, "CHAP_N=it\0CHAP_R=0x00112233445566778899aabbccddeeff\0"),
    (0x87, "RDMAExtensions=Yes\0HeaderDigest=None\0IFMarker=No\0"),
];

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    is_mutual: bool,
    /// For each response, more text and then changes.
    changes: [(&'a [u8], Vec<Patch>); 4],
    messages: Vec<Message<'a>>,
}

#[derive(Arbitrary, Debug)]
enum Message<'a> {
    Raw(&'a [u8]),
    /// A sound PDU of any kind that a target sends, and changes to it.
    Spoiled {
        kind: u8,
        status: u8,
        sense: &'a [u8],
        patches: Vec<Patch>,
    },
}

impl Message<'_> {
    fn bytes(&self) -> Vec<u8> {
        match *self {
            Self::Raw(bytes) => bytes.into(),
            Self::Spoiled { kind, status, sense, ref patches } => {
                let data = [&(sense.len() as u16).to_be_bytes(), sense].concat();
                let mut message = pdu(pick(&[0x21, 0x20, 0x26, 0x32, 0x3f], kind), 0x80, &data);
                message[31] = status;
                patches.iter().for_each(|patch| patch.apply(&mut message));
                message
            }
        }
    }
}

/// The iSER header and the iSCSI header, and then `data`.
fn pdu(opcode: u8, flags: u8, data: &[u8]) -> Vec<u8> {
    let mut message = [&[0; 76], data].concat();
    (message[0], message[28], message[29]) = (0x10, opcode, flags);
    message[32..36].copy_from_slice(&(data.len() as u32).to_be_bytes());
    message
}

fn check(message: &[u8], heard: Result<Heard, Error>) {
    if let Ok(Heard::Reply(reply)) = heard
        && let Answer::Done { tag, result: Ok(()) } = reply.answer()
    {
        assert_eq!(tag.to_be_bytes()[4..], message[44..48]);
        // A response without an overflow, which is good or recovered by its sense data.
        assert!(matches!(
            (message[28] & 0x3f, message[29] & 4, message[30], message[31]),
            (0x21, 0, 0, 0 | 2)
        ));
    }
}

fuzz_target!(|input: Input| {
    let responses = HONEST.iter().zip(&input.changes).map(|(&(flags, text), (more, patches))| {
        let mut message = pdu(0x23, flags, &[text.as_bytes(), more].concat());
        patches.iter().copied().for_each(|patch| patch.apply(&mut message));
        message
    });
    let (own, target) = (Credentials::new("us", b"ours").unwrap(), Credentials::new("it", b"its").unwrap());
    let chap = if input.is_mutual { Chap::mutual(own, target, [9; 16]).unwrap() } else { Chap::one_way(own) };
    let messages = Vec::from_iter(input.messages.iter().take(4).map(Message::bytes));
    let is_complete = iser::run(Some(chap), &Vec::from_iter(responses), &messages);
    let is_honest = input.changes.iter().all(|(more, patches)| more.is_empty() && patches.is_empty());
    assert!(if input.is_mutual { !is_complete } else { is_complete || !is_honest });
});
