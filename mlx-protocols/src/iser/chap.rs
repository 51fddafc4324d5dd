//! CHAP with MD5, the one algorithm that every iSCSI target has.

use core::fmt;

use super::text::{self, Text};
use crate::Error;

/// CHAP_A's number for MD5.
pub(super) const MD5: &str = "5";

/// The identifier of our challenge. The challenge itself is new at each login.
const IDENTIFIER: u8 = 1;

pub(super) const UNPROVEN: Error =
    Error::Status { meaning: "the iSCSI target did not prove that it knows its CHAP secret", code: 0x0201 };

/// A name, and the secret that proves it.
#[derive(Clone, Copy)]
pub struct Credentials<'a> {
    name: &'a str,
    secret: &'a [u8],
}

impl<'a> Credentials<'a> {
    /// The name has 1 to 255 bytes. Whoever sees a login can try guesses at the secret, so make it long and random.
    pub fn new(name: &'a str, secret: &'a [u8]) -> Result<Self, Error> {
        if !(1..=255).contains(&name.len()) || name.contains('\0') {
            return Err(Error::Invalid("a CHAP name has 1 to 255 bytes, and no zero among them"));
        }
        if secret.is_empty() {
            return Err(Error::Invalid("a CHAP secret must not be empty"));
        }
        Ok(Self { name, secret })
    }

    /// The hash of a response, before the challenge goes in.
    fn start(&self, identifier: u8) -> md5::Context {
        let mut hash = md5::Context::new();
        hash.consume([identifier]);
        hash.consume(self.secret);
        hash
    }
}

impl fmt::Debug for Credentials<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("name", &self.name).finish_non_exhaustive()
    }
}

/// What a login proves, and what it has the target prove.
#[derive(Clone, Copy)]
pub struct Chap<'a> {
    own: Credentials<'a>,
    target: Option<Credentials<'a>>,
    seed: [u8; 16],
    challenge: [u8; 16],
}

impl<'a> Chap<'a> {
    /// Proves `own` if the target asks for that. Anyone can pose as the target.
    pub fn one_way(own: Credentials<'a>) -> Self {
        Self { own, target: None, seed: [0; 16], challenge: [0; 16] }
    }

    /// Also has the target prove `target`. The challenges come from `seed`, which must be random, secret, and new
    /// each time.
    pub fn mutual(own: Credentials<'a>, target: Credentials<'a>, seed: [u8; 16]) -> Result<Self, Error> {
        if own.secret == target.secret {
            return Err(Error::Invalid("mutual CHAP needs two different secrets"));
        }
        Ok(Self { target: Some(target), seed, ..Self::one_way(own) })
    }

    pub(super) fn is_mutual(&self) -> bool {
        self.target.is_some()
    }

    /// Answers the target's challenge, and adds ours.
    pub(super) fn respond(&mut self, heard: &[u8], request: &mut Text) -> Result<(), Error> {
        const MALFORMED: Error = Error::Protocol("its CHAP challenge is malformed, or not for MD5");
        let field = |key| text::value(heard, key).ok_or(MALFORMED);
        if text::byte(field("CHAP_A")?) != text::byte(MD5.as_bytes()) {
            return Err(MALFORMED);
        }
        let mut response = self.own.start(text::byte(field("CHAP_I")?).ok_or(MALFORMED)?);
        text::binary(field("CHAP_C")?, |byte| response.consume([byte]))
            .filter(|&bytes| bytes > 0)
            .ok_or(MALFORMED)?;
        request.add("CHAP_N", self.own.name)?;
        request.add_binary("CHAP_R", response.finalize().0)?;
        if self.is_mutual() {
            self.challenge = md5::compute([self.seed, self.challenge].as_flattened()).0;
            request.add("CHAP_I", [b'0' + IDENTIFIER])?;
            request.add_binary("CHAP_C", self.challenge)?;
        }
        Ok(())
    }

    /// Checks the target's answer to our challenge, if it got one.
    pub(super) fn verify(&self, heard: &[u8]) -> Result<(), Error> {
        let Some(target) = self.target else { return Ok(()) };
        let mut expected = target.start(IDENTIFIER);
        expected.consume(self.challenge);
        let mut response = 0_u128;
        let bytes = text::value(heard, "CHAP_R")
            .and_then(|value| text::binary(value, |byte| response = response << 8 | u128::from(byte)));
        // The time that this takes tells nothing of use: a challenge is never asked twice.
        let is_right = bytes == Some(16) && response.to_be_bytes() == expected.finalize().0;
        if is_right && text::value(heard, "CHAP_N") == Some(target.name.as_bytes()) {
            Ok(())
        } else {
            Err(UNPROVEN)
        }
    }
}

impl fmt::Debug for Chap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chap").field("own", &self.own).field("target", &self.target).finish_non_exhaustive()
    }
}
