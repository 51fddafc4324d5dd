//! The SCSI that SRP and iSER share: a disk's commands, and what their answers mean.
//!
//! An [`Error::Status`] from a disk has the code `0xSSKKAAQQ`: status, sense key, ASC and ASCQ.

mod command;
mod status;
mod survey;
mod task;

use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::rdma::{Access, RemoteRegion};

pub use self::command::Lun;
pub(crate) use self::command::{Direction, Task};
pub(crate) use self::status::{Ending, Sense};
pub(crate) use self::survey::Unit;
use self::survey::{LONGEST_ANSWER, Survey};
pub(crate) use self::task::{Heard, Reply, Residual, Transport};
use crate::block::{Answer, Geometry, Limits};
use crate::{Error, Link, Loan, Node};

/// How long a unit that is busy or still starting is left alone.
const PAUSE: Duration = Duration::from_millis(100);

/// Reads one message, and answers it if the target wants that.
fn hear<H: Hal>(
    transport: &mut impl Transport,
    message: &[u8],
    link: &mut Link<H>,
) -> Result<Option<Reply>, Error> {
    match transport.decode(message)? {
        Heard::Reply(reply) => Ok(Some(reply)),
        Heard::Question(answer) => link.send(&answer).map(|()| None),
        Heard::Nothing => Ok(None),
    }
}

/// The same for the next message, which must come by `deadline`. `what` names it in a timeout's error.
pub(crate) async fn hear_next<H: Hal>(
    transport: &mut impl Transport,
    node: &mut Node<'_, H>,
    link: &mut Link<H>,
    deadline: Duration,
    what: &'static str,
) -> Result<Option<Reply>, Error> {
    let patience = time_left(node, deadline, what)?;
    let message = link.next_message(node, patience, what).await?;
    let heard = hear(transport, &message, link);
    link.repost(message);
    heard
}

/// What a message means for the reads, writes and flushes under way.
pub(crate) fn answer<H: Hal>(
    transport: &mut impl Transport,
    unit: &mut Unit,
    message: &[u8],
    link: &mut Link<H>,
) -> Result<Answer, Error> {
    let heard = hear(transport, message, link);
    let answer = match heard {
        Ok(reply) => reply.map_or(Answer::Nothing, Reply::answer),
        Err(error) if status::has_sense(&error) => Answer::Changed { tag: u64::MAX, error },
        Err(error) => return Err(error),
    };
    if let Answer::Changed { error, .. } = &answer {
        unit.note(error);
    }
    Ok(answer)
}

/// The time that is left until `deadline`. A target that keeps talking does not extend it.
pub(crate) fn time_left<H: Hal>(
    node: &mut Node<'_, H>,
    deadline: Duration,
    what: &'static str,
) -> Result<Duration, Error> {
    deadline.checked_sub(node.now()).ok_or(Error::TimedOut(what))
}

/// Asks the unit what it is, one command at a time. This also takes the unit attentions that greet a new session.
pub(crate) async fn examine<H: Hal>(
    transport: &mut impl Transport,
    unit: &mut Unit,
    node: &mut Node<'_, H>,
    link: &mut Link<H>,
    limits: Limits,
) -> Result<Geometry, Error> {
    const WHAT: &str = "the inquiry about the disk";
    let deadline = node.now() + limits.timeout;
    let (mut survey, mut loan, mut buffer) = (Survey::new(), Loan::new(), node.buffer(LONGEST_ANSWER)?);
    loan.prepare(node, link).await?;
    let mut tag = 0_u16;
    while let Some((cdb, length)) = survey.question() {
        tag = (tag + 1) % u16::MAX;
        // A target may send less than it was asked for, and not say so.
        buffer.fill(0);
        let lent = link.lend(&mut loan, buffer, Access::REMOTE_WRITE)?;
        let direction = if length == 0 { Direction::None } else { Direction::In };
        let data = RemoteRegion { length: length.into(), ..lent };
        let mut unsent = Some(Task { tag, cdb, direction, data });
        let reply = loop {
            if let Some(task) = unsent.take_if(|_| transport.may_send()) {
                let mut message = [0; 128];
                let length = transport.encode(&task, &mut message);
                link.send(message.get(..length).unwrap_or_default())?;
            }
            let heard = hear_next(transport, node, link, deadline, WHAT).await;
            match heard.inspect_err(|error| unit.note(error))? {
                Some(reply) if unsent.is_none() && reply.tag == u64::from(tag) => break reply,
                Some(_) => return Err(Error::Protocol("it answered a command that was not sent")),
                None => {}
            }
        };
        buffer = link.take_back(node, &mut loan).await?;
        match reply.ending {
            Ending::Good => survey.learn(Ok(reply.data(&buffer, length)?))?,
            Ending::Failed(status) => survey.learn(Err(status))?,
            // What it has said so far may no longer hold.
            Ending::Changed(status) => {
                unit.note(&status.into());
                survey = Survey::new();
            }
            Ending::Again(status) => {
                let resume = node.now() + PAUSE;
                if resume + PAUSE >= deadline {
                    return Err(status.into());
                }
                while node.now() < resume {
                    node.pause().await?;
                }
            }
        }
    }
    *unit = survey.unit(limits.depth, *unit);
    Ok(unit.geometry)
}
