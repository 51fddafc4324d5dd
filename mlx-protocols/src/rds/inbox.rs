//! What comes from one peer: fragments are joined, and repeated messages left out.

use super::wire::{ACK_REQUIRED, CONGESTION_MAP, FRAGMENT, Header, MAP_BYTES, RETRANSMITTED};
use crate::Error;

#[derive(Debug)]
pub(crate) struct Inbox<B> {
    message: B,
    /// The peer's ports that have too much to read.
    congested: B,
    /// The first header of the message that is coming, and how many bytes have.
    partial: Option<(Header, usize)>,
    /// It outlasts connections.
    next_sequence: u64,
    /// The last message on this connection.
    pub(crate) ack: u64,
    pub(crate) is_ack_required: bool,
}

impl<B: core::ops::DerefMut<Target = [u8]>> Inbox<B> {
    pub(crate) fn new(message: B, mut congested: B) -> Self {
        congested.fill(0);
        Self { message, congested, partial: None, next_sequence: 0, ack: 0, is_ack_required: false }
    }

    /// The connection has ended.
    pub(crate) fn interrupt(&mut self) {
        self.congested.fill(0);
        (self.partial, self.ack, self.is_ack_required) = (None, 0, false);
    }

    /// From now on it is another peer's.
    pub(crate) fn forget(&mut self) {
        self.next_sequence = 0;
    }

    pub(crate) fn has_heard(&self) -> bool {
        self.next_sequence != 0
    }

    pub(crate) fn is_congested(&self, port: u16) -> bool {
        self.congested.get(usize::from(port / 8)).is_some_and(|bits| bits >> (port % 8) & 1 == 1)
    }

    /// The message that `take` has last announced, unless it was too long to keep.
    pub(crate) fn message(&self, header: &Header) -> Option<&[u8]> {
        self.message.get(..header.length.get() as usize)
    }

    /// Takes a packet in. Returns the header of a new message that is now whole.
    pub(crate) fn take(&mut self, header: Header, data: &[u8]) -> Result<Option<Header>, Error> {
        if header.from_port == 0 && header.to_port == 0 && data.is_empty() {
            // An acknowledgement alone, which may come between fragments.
            return Ok(None);
        }
        let identity = |header: &Header| (header.sequence, header.length, header.from_port, header.to_port);
        let (first, have) = self.partial.take().unwrap_or((header, 0));
        if identity(&first) != identity(&header) {
            return Err(Error::Protocol("an RDS fragment is of another message"));
        }
        let (length, is_map) = (first.length.get() as usize, first.flags == CONGESTION_MAP);
        if is_map && length != MAP_BYTES {
            return Err(Error::Protocol("an RDS congestion map has a wrong length"));
        }
        let data = data.get(..FRAGMENT.min(length - have));
        let data = data.ok_or(Error::Protocol("an RDS fragment is shorter than its header says"))?;
        let store = if is_map { &mut self.congested } else { &mut self.message };
        if let Some(place) = store.get_mut(have..have + data.len()) {
            place.copy_from_slice(data);
        }
        if have + data.len() < length {
            self.partial = Some((first, have + data.len()));
            return Ok(None);
        }
        if is_map {
            return Ok(None);
        }
        self.ack = first.sequence.get();
        self.is_ack_required |= first.flags & ACK_REQUIRED != 0;
        // A low number that is not marked as repeated is from a peer that has restarted.
        if self.ack < self.next_sequence && first.flags & RETRANSMITTED != 0 {
            return Ok(None);
        }
        self.next_sequence = self.ack.saturating_add(1);
        Ok(Some(first))
    }
}
