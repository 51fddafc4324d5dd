//! XDR (RFC 4506): big-endian words, and bytes padded to a word.

use crate::Error;

/// The most bytes that a send takes inline. Every server receives 1,024.
const LONGEST_CALL: usize = 988;
const CUT: Error = Error::Protocol("an NFS reply is cut short");

#[derive(Default)]
pub(crate) struct Writer {
    bytes: heapless::Vec<u8, LONGEST_CALL>,
    overflowed: bool,
}

impl Writer {
    pub(crate) fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        let padded = self.bytes.len() + bytes.len().next_multiple_of(4);
        self.overflowed |=
            self.bytes.extend_from_slice(bytes).is_err() || self.bytes.resize(padded, 0).is_err();
        self
    }

    pub(crate) fn words(&mut self, words: &[u32]) -> &mut Self {
        words.iter().fold(self, |writer, word| writer.fixed(&word.to_be_bytes()))
    }

    pub(crate) fn hyper(&mut self, value: u64) -> &mut Self {
        self.fixed(&value.to_be_bytes())
    }

    pub(crate) fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.words(&[bytes.len() as u32]).fixed(bytes)
    }

    pub(crate) fn position(&self) -> usize {
        self.bytes.len()
    }

    /// Fills in a word that was not known when its turn came.
    pub(crate) fn set_word(&mut self, position: usize, word: u32) {
        if let Some(place) = self.bytes.get_mut(position..).and_then(|rest| rest.first_chunk_mut()) {
            *place = word.to_be_bytes();
        }
    }

    pub(crate) fn bytes(&self) -> Result<&[u8], Error> {
        if self.overflowed { Err(Error::Invalid("an NFS call is too long")) } else { Ok(&self.bytes) }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(CUT)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub(crate) fn word(&mut self) -> Result<u32, Error> {
        self.fixed().map(u32::from_be_bytes)
    }

    pub(crate) fn hyper(&mut self) -> Result<u64, Error> {
        self.fixed().map(u64::from_be_bytes)
    }

    pub(crate) fn flag(&mut self) -> Result<bool, Error> {
        match self.word()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Error::Protocol("an NFS reply has a boolean that is neither")),
        }
    }

    pub(crate) fn opaque(&mut self) -> Result<&'a [u8], Error> {
        let length = self.word()? as usize;
        let (bytes, rest) = self.0.split_at_checked(length).ok_or(CUT)?;
        self.0 = rest.get(length.wrapping_neg() % 4..).ok_or(CUT)?;
        Ok(bytes)
    }

    /// The first word of a bitmap, and whether a later one has a bit set.
    pub(crate) fn bitmap(&mut self) -> Result<(u32, bool), Error> {
        (0..self.word()?).try_fold((0, false), |(first, more), index| {
            self.word().map(|word| if index == 0 { (word, more) } else { (first, more || word != 0) })
        })
    }
}
