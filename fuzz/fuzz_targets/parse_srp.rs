//! An SRP target's messages, and through them a SCSI disk's sense data and descriptions of itself.

#![no_main]
#![expect(dead_code, reason = "the initiator uses the rest")]

// These files name what they use by its place in `mlx-protocols`.
#[path = "../../mlx-protocols/src/scsi"]
mod scsi {
    pub(crate) mod command;
    pub(crate) mod status;
    pub(crate) mod survey;
    pub(crate) mod task;

    pub(crate) use self::{command::*, status::*, task::*};
}
#[path = "../../mlx-protocols/src/srp/wire.rs"]
mod wire;

use libfuzzer_sys::fuzz_target;
// For its options of AddressSanitizer.
use mlx_fuzz as _;
use mlx_protocols::{Error, block};

use self::block::Answer;
use self::scsi::survey::Survey;
use self::scsi::{Ending, Heard, Lun, Transport};

/// A message, and the data of its command.
type Message<'a> = (&'a [u8], &'a [u8]);

fuzz_target!(|input: (&[u8], Vec<Message>)| {
    let (login, messages) = input;
    wire::refusal(login);
    let mut channel = wire::Channel::open(Lun(0), login).unwrap_or_default();
    let (mut survey, mut questions) = (Survey::new(), 0);
    for (message, data) in messages {
        let mut ending = Ending::Good;
        if let Ok(Heard::Reply(reply)) = channel.decode(message) {
            assert_eq!(reply.tag.to_be_bytes(), message[8..16]);
            if let Answer::Done { result: Ok(()), .. } = reply.answer() {
                // Good, or recovered by its sense data, with neither response data nor an overflow.
                assert!(matches!((message[19], message[18] & 0x17), (0, 0 | 2) | (2, 2)));
            }
            assert!(reply.data(&[0; 252], 36).map_or(true, |data| data.len() <= 36));
            ending = reply.ending;
        }
        let answer = if let Ending::Failed(status) = ending { Err(status) } else { Ok(data) };
        questions += usize::from(survey.question().is_some() && survey.learn(answer).is_ok());
        assert!(questions <= 10);
    }
});
