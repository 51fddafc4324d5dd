//! iSCSI's login: the security stage, and then the operational one.

use zerocopy::IntoBytes;

use super::chap::{self, Chap};
use super::session::Session;
use super::text::{self, Text};
use super::wire::{self, Header, IMMEDIATE};
use crate::Error;

const TRANSIT: u8 = 0x80;
const CONTINUES: u8 = 0x40;
const SECURITY: u8 = 0;
const OPERATIONAL: u8 = 1;
const FULL_FEATURE: u8 = 3;

/// A login with mutual CHAP takes four.
const MOST_EXCHANGES: u8 = 16;

/// Whether the target must agree to an offer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Agreement,
    Nothing,
}

/// Every key that is negotiated. No data travels in a PDU: the target fetches all that is written.
const OFFERS: [(&str, &str, Need); 16] = [
    ("RDMAExtensions", "Yes", Need::Agreement),
    ("HeaderDigest", "None", Need::Agreement),
    ("DataDigest", "None", Need::Agreement),
    ("InitialR2T", "Yes", Need::Agreement),
    ("ImmediateData", "No", Need::Agreement),
    ("ErrorRecoveryLevel", "0", Need::Agreement),
    ("InitiatorRecvDataSegmentLength", "1024", Need::Nothing),
    ("TargetRecvDataSegmentLength", "8192", Need::Nothing),
    ("MaxConnections", "1", Need::Nothing),
    ("MaxBurstLength", "16776192", Need::Nothing),
    ("FirstBurstLength", "65536", Need::Nothing),
    ("MaxOutstandingR2T", "1", Need::Nothing),
    ("DefaultTime2Wait", "0", Need::Nothing),
    ("DefaultTime2Retain", "0", Need::Nothing),
    ("DataPDUInOrder", "Yes", Need::Nothing),
    ("DataSequenceInOrder", "Yes", Need::Nothing),
];

/// Keys of the target that want no answer.
const DECLARATIONS: [&str; 6] = [
    "TargetAlias",
    "TargetAddress",
    "TargetPortalGroupTag",
    "MaxRecvDataSegmentLength",
    "MaxOutstandingUnexpectedPDUs",
    "AuthMethod",
];

/// What the last request asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaited {
    Method,
    Challenge,
    Proof,
    /// The end of the security stage, in which nothing is left to say.
    Transit,
    Parameters,
}

/// One login, between a request and its response.
pub(super) struct Login<'l, 'a> {
    session: &'l mut Session,
    chap: Option<&'l mut Chap<'a>>,
    /// The ISID.
    id: [u8; 6],
    awaited: Awaited,
    text: Text,
    exchanges: u8,
    has_rdma: bool,
}

impl<'l, 'a> Login<'l, 'a> {
    pub(super) fn new(
        session: &'l mut Session,
        (initiator, target): (&str, &str),
        id: [u8; 6],
        chap: Option<&'l mut Chap<'a>>,
    ) -> Result<Self, Error> {
        // Linux hangs up without a word if there is no method in common, so both are offered, the wanted one first.
        let methods = if chap.is_some() { "CHAP,None" } else { "None,CHAP" };
        let mut text = Text::default();
        for (key, value) in [
            ("InitiatorName", initiator),
            ("TargetName", target),
            ("SessionType", "Normal"),
            ("AuthMethod", methods),
        ] {
            text.add(key, value)?;
        }
        Ok(Self { session, chap, id, awaited: Awaited::Method, text, exchanges: 0, has_rdma: false })
    }

    /// The current stage and the next, as the flags have them.
    fn stages(&self) -> u8 {
        match self.awaited {
            Awaited::Challenge => SECURITY << 2,
            // A target that needs no proof would go on at once, and give none.
            Awaited::Method if self.chap.as_ref().is_some_and(|chap| chap.is_mutual()) => SECURITY << 2,
            Awaited::Parameters => TRANSIT | OPERATIONAL << 2 | FULL_FEATURE,
            Awaited::Method | Awaited::Proof | Awaited::Transit => TRANSIT | SECURITY << 2 | OPERATIONAL,
        }
    }

    /// The message to send next.
    pub(super) fn request(&self) -> heapless::Vec<u8, { Header::BYTES + text::LONGEST }> {
        let text = self.text.as_bytes();
        // A TSIH of 0 asks for a new session, which ends any older one with these names and this ISID.
        let [a, b, c, d, e, f] = self.id;
        let header = Header {
            lengths: (text.len() as u32).into(),
            lun: [a, b, c, d, e, f, 0, 0],
            ..self.session.header(wire::LOGIN | IMMEDIATE, self.stages(), 0)
        };
        let padding = core::iter::repeat_n(&0, text.len().wrapping_neg() % 4);
        header.as_bytes().iter().chain(text).chain(padding).copied().collect()
    }

    /// Takes the response. Returns whether the login is complete.
    pub(super) fn hear(&mut self, message: &[u8]) -> Result<bool, Error> {
        let (header, heard) = Header::parse(message)?;
        let transits = self.check(header)?;
        self.session.acknowledge(header);
        self.session.move_window(header)?;
        self.text = Text::default();
        for pair in text::pairs(heard) {
            let (key, value) = pair?;
            self.weigh(key, value)?;
        }
        self.awaited = match self.awaited {
            Awaited::Parameters if transits && self.has_rdma => return Ok(true),
            Awaited::Parameters if transits => return Err(Error::Protocol("it did not agree to use iSER")),
            Awaited::Parameters => Awaited::Parameters,
            _ => match self.authenticate(heard, transits)? {
                Awaited::Transit if transits => {
                    OFFERS.iter().try_for_each(|(key, value, _)| self.text.add(key, value))?;
                    Awaited::Parameters
                }
                awaited => awaited,
            },
        };
        Ok(false)
    }

    /// Returns whether the target goes on to the next stage.
    fn check(&mut self, header: &Header) -> Result<bool, Error> {
        if header.opcode() != wire::LOGIN_RESPONSE {
            return Err(Error::Protocol("it did not answer the iSCSI login"));
        }
        if let code @ 1.. = u16::from_be_bytes(header.tail().code) {
            return Err(refusal(code));
        }
        if header.flags & CONTINUES != 0 {
            return Err(Error::Protocol(
                "it spreads a login response over several PDUs, which is not supported",
            ));
        }
        let transits = header.flags & TRANSIT != 0;
        // The next stage counts only in a transit.
        let stages = if transits { TRANSIT | 0x0f } else { 0x0c };
        let is_ours = header.tag == 0 && header.lun.starts_with(&self.id) && header.status == 0;
        if !is_ours || (header.flags ^ self.stages()) & stages != 0 {
            return Err(Error::Protocol("its login response is for another login, version or stage"));
        }
        self.exchanges += 1;
        if self.exchanges > MOST_EXCHANGES {
            return Err(Error::Protocol("its login does not come to an end"));
        }
        Ok(transits)
    }

    /// Checks the target's answer to an offer, or answers its own offer.
    fn weigh(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        let offer = OFFERS.iter().find(|offer| offer.0.as_bytes() == key);
        match offer {
            Some(_) if self.awaited != Awaited::Parameters => {
                Err(Error::Protocol("it sent an operational key in the login's security stage"))
            }
            Some(&("RDMAExtensions", offered, _)) => {
                self.has_rdma = value == offered.as_bytes();
                Ok(())
            }
            // A target that does not know such a key, or finds it irrelevant, cannot act on it.
            Some(&(_, offered, Need::Agreement))
                if ![offered, "Irrelevant", "NotUnderstood"].iter().any(|fine| fine.as_bytes() == value) =>
            {
                Err(Error::Protocol("it wants digests, unsolicited data or error recovery"))
            }
            Some(_) => Ok(()),
            None if key.starts_with(b"CHAP_") || DECLARATIONS.iter().any(|known| known.as_bytes() == key) => {
                Ok(())
            }
            // Older targets offer markers.
            None if matches!(key, b"IFMarker" | b"OFMarker") => self.text.add(key, "No"),
            None if matches!(key, b"IFMarkInt" | b"OFMarkInt") => self.text.add(key, "Reject"),
            None => self.text.add(key, "NotUnderstood"),
        }
    }

    /// One step of the security stage. Only a target that has proved all that it must gets to [`Awaited::Transit`].
    fn authenticate(&mut self, heard: &[u8], transits: bool) -> Result<Awaited, Error> {
        match (self.awaited, self.chap.as_deref_mut(), text::value(heard, "AuthMethod")) {
            (Awaited::Method, Some(_), Some(b"CHAP")) if !transits => {
                self.text.add("CHAP_A", chap::MD5).map(|()| Awaited::Challenge)
            }
            (Awaited::Method, Some(chap), _) if chap.is_mutual() => Err(chap::UNPROVEN),
            (Awaited::Method, _, None | Some(b"None")) => Ok(Awaited::Transit),
            // Linux picks CHAP and goes on without it, if it needs no proof.
            (Awaited::Method, Some(_), Some(b"CHAP")) => Ok(Awaited::Transit),
            (Awaited::Method, ..) => Err(refusal(AUTHENTICATION_FAILED)),
            (Awaited::Challenge, Some(chap), _) => {
                chap.respond(heard, &mut self.text).map(|()| Awaited::Proof)
            }
            (Awaited::Proof, Some(chap), _) => chap.verify(heard).map(|()| Awaited::Transit),
            _ => Ok(Awaited::Transit),
        }
    }
}

const AUTHENTICATION_FAILED: u16 = 0x0201;

/// `code` is the status class, and then its detail.
fn refusal(code: u16) -> Error {
    let meaning = match code {
        0x0100..=0x01ff => "the iSCSI target has moved to another address",
        AUTHENTICATION_FAILED => "the iSCSI target wants another CHAP name or secret",
        0x0202 => "the iSCSI target does not admit this initiator",
        0x0203 | 0x0204 => "there is no iSCSI target of that name",
        // Linux says this for a name that it does not know, too.
        0x0301 => "no iSCSI target of that name is available at this address",
        0x0302 => "the iSCSI target lacks resources",
        _ => "the iSCSI target refused the login",
    };
    Error::Status { meaning, code: code.into() }
}

#[cfg(test)]
mod tests;
