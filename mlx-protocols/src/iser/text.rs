//! iSCSI's text: `key=value` pairs, each ended by a zero.

use core::fmt::{self, Write};

use crate::Error;

/// With its header, a login request fits in a WQE.
pub(super) const LONGEST: usize = 896;

/// The pairs in a data segment.
pub(super) fn pairs(text: &[u8]) -> impl Iterator<Item = Result<(&[u8], &[u8]), Error>> {
    text.split(|&byte| byte == 0).filter(|pair| !pair.is_empty()).map(|pair| {
        let mut halves = pair.splitn(2, |&byte| byte == b'=');
        halves.next().zip(halves.next()).ok_or(Error::Protocol("its login has a key without a value"))
    })
}

/// The value of `key`, if it is there.
pub(super) fn value<'a>(text: &'a [u8], key: &str) -> Option<&'a [u8]> {
    pairs(text).flatten().find(|pair| pair.0 == key.as_bytes()).map(|pair| pair.1)
}

/// A decimal or hexadecimal number below 256.
pub(super) fn byte(value: &[u8]) -> Option<u8> {
    let (digits, radix) = match value {
        [b'0', b'x' | b'X', digits @ ..] => (digits, 16),
        digits => (digits, 10),
    };
    let add = |sum: u8, &digit: &u8| {
        sum.checked_mul(radix)?.checked_add(char::from(digit).to_digit(radix.into())? as u8)
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// Gives `take` each byte of a binary value, which is in hexadecimal or base64. Returns how many there were.
pub(super) fn binary(value: &[u8], mut take: impl FnMut(u8)) -> Option<usize> {
    const BASE64: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    // An odd number of hexadecimal digits starts with a zero that is not written.
    let (digits, width, mut held) = match value {
        [b'0', b'x' | b'X', digits @ ..] => (digits, 4, digits.len() % 2 * 4),
        [b'0', b'b' | b'B', digits @ .., b'=', b'='] => (digits, 6, 0),
        [b'0', b'b' | b'B', digits @ .., b'='] | [b'0', b'b' | b'B', digits @ ..] => (digits, 6, 0),
        _ => return None,
    };
    let (mut bits, mut count) = (0_u32, 0);
    for &digit in digits {
        let digit = match width {
            4 => char::from(digit).to_digit(16)?,
            _ => BASE64.iter().position(|&known| known == digit)? as u32,
        };
        (bits, held) = (bits << width | digit, held + width);
        if held >= 8 {
            (held, count) = (held - 8, count + 1);
            take((bits >> held) as u8);
        }
    }
    Some(count)
}

/// The text of a request.
#[derive(Default)]
pub(super) struct Text(heapless::Vec<u8, LONGEST>);

impl Text {
    const FULL: Error = Error::Protocol("its login asks for more answers than fit in a request");

    pub(super) fn add(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<(), Error> {
        self.add_parts([key.as_ref(), b"=", value.as_ref(), b"\0"])
    }

    pub(super) fn add_binary(&mut self, key: &str, value: [u8; 16]) -> Result<(), Error> {
        let mut digits = heapless::String::<34>::new();
        value.iter().try_for_each(|byte| write!(digits, "{byte:02x}")).map_err(|fmt::Error| Self::FULL)?;
        self.add_parts([key.as_bytes(), b"=0x", digits.as_bytes(), b"\0"])
    }

    fn add_parts(&mut self, parts: [&[u8]; 4]) -> Result<(), Error> {
        parts.iter().try_for_each(|part| self.0.extend_from_slice(part)).map_err(|_| Self::FULL)
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(value: &str) -> Option<u64> {
        let mut number = 1;
        binary(value.as_bytes(), |byte| number = number << 8 | u64::from(byte)).map(|_| number)
    }

    #[test]
    fn binary_values_come_in_two_bases() {
        assert_eq!(
            ["0x00fF", "0Xabc", "0bAP8=", "0B/w==", "0bTWFu"].map(decoded),
            [0x100ff, 0x10abc, 0x100ff, 0x1ff, 0x14d616e].map(Some)
        );
        assert_eq!(["12", "0xg0", "0b=A", "0bA==="].map(decoded), [None; 4]);
    }

    #[test]
    fn a_byte_is_a_number_below_256() {
        assert_eq!([&b"0"[..], b"255", b"0xfF"].map(byte), [0, 255, 255].map(Some));
        assert_eq!([&b""[..], b"0x", b"256", b"-1", b"+1", b"1f"].map(byte), [None; 6]);
    }
}
