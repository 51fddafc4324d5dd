//! What SCSI needs of the protocol that carries it.

use super::command::Task;
use super::status::Ending;
use crate::Error;
use crate::block::Answer;

/// A session's messages, once it is logged in.
pub(crate) trait Transport {
    /// Whether the target has room for another command.
    fn may_send(&self) -> bool;

    /// Writes the command into a zeroed message, and returns its length.
    fn encode(&mut self, task: &Task, message: &mut [u8; 128]) -> usize;

    /// Reads a message. After an error the session is of no further use.
    fn decode(&mut self, message: &[u8]) -> Result<Heard, Error>;
}

/// A message from the target.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Heard {
    Reply(Reply),
    /// The target asks something, and this is the answer to send.
    Question(heapless::Vec<u8, 76>),
    Nothing,
}

/// The end of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(crate) tag: u64,
    pub(crate) ending: Ending,
    pub(crate) residual: Residual,
}

/// How the data that moved compares with the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residual {
    /// That many bytes at the buffer's end were left out.
    Under(u32),
    /// The command had more data than the buffer holds.
    Over,
}

impl Reply {
    /// For a read, write or flush, which succeeds only as a whole.
    pub(crate) fn answer(self) -> Answer {
        let tag = self.tag;
        let result = match self.ending {
            Ending::Good if self.residual == Residual::Under(0) => Ok(()),
            Ending::Good => Err(Error::Protocol("it moved more or less data than the command named")),
            Ending::Failed(status) => Err(status.into()),
            Ending::Again(status) => return Answer::Again { tag, error: status.into() },
            Ending::Changed(status) => return Answer::Changed { tag, error: status.into() },
        };
        Answer::Done { tag, result }
    }

    /// The part of `buffer` that the target filled, when it was asked for up to `asked` bytes.
    pub(crate) fn data(self, buffer: &[u8], asked: u8) -> Result<&[u8], Error> {
        let filled = match self.residual {
            Residual::Under(left) => u32::from(asked).checked_sub(left),
            Residual::Over => Some(asked.into()),
        };
        filled
            .and_then(|filled| buffer.get(..filled as usize))
            .ok_or(Error::Protocol("its residual is greater than the buffer"))
    }
}
