//! An iSCSI initiator over RDMA (iSER), for a [`Disk`](crate::block::Disk).

mod chap;
mod login;
mod session;
mod text;
mod wire;

use core::net::SocketAddr;
use core::time::Duration;

use mlx_core::hal::Hal;
use zerocopy::IntoBytes;

pub use self::chap::{Chap, Credentials};
use self::login::Login;
use self::session::Session;
use crate::block::{Answer, Command, Geometry, Limits, Protocol};
use crate::scsi::{self, Lun, Transport, Unit};
use crate::{Error, Link, Node, Remote};

/// The port that targets usually listen on.
pub const PORT: u16 = 3260;

/// Nothing depends on the answer to a logout, so it is not awaited for long.
const LOGOUT_PATIENCE: Duration = Duration::from_secs(5);
const HANG_UP_PATIENCE: Duration = Duration::from_secs(1);

/// Linux disconnects right after it has posted a refusal, which may then never be sent.
const HUNG_UP: Error = Error::Protocol("it hung up during the login; check the names and any CHAP secret");

/// Checks an iSCSI name, such as `iqn.2003-01.org.example:disks`.
pub fn check_name(name: &str) -> Result<(), Error> {
    if !(1..=223).contains(&name.len()) || name.bytes().any(|byte| byte <= b' ' || byte == 0x7f) {
        return Err(Error::Invalid("an iSCSI name has 1 to 223 bytes, and no space or control character"));
    }
    Ok(())
}

/// The way to one logical unit of an iSER target.
#[derive(Debug)]
pub struct Initiator<'a> {
    portal: SocketAddr,
    /// Ours and the target's.
    names: (&'a str, &'a str),
    lun: Lun,
    qualifier: u16,
    chap: Option<Chap<'a>>,
    session: Session,
    unit: Unit,
}

impl<'a> Initiator<'a> {
    /// `name` is this initiator's iSCSI name, and `target` the target's.
    pub fn new(name: &'a str, portal: SocketAddr, target: &'a str, lun: Lun) -> Result<Self, Error> {
        check_name(name).and(check_name(target))?;
        let (session, unit) = (Session::new(lun), Unit::UNKNOWN);
        Ok(Self { portal, names: (name, target), lun, qualifier: 0, chap: None, session, unit })
    }

    /// Logs in with CHAP.
    #[must_use]
    pub fn chap(self, chap: Chap<'a>) -> Self {
        Self { chap: Some(chap), ..self }
    }

    /// Tells apart sessions with the same names and LUN, such as two paths to one disk. Otherwise each login would
    /// end the other's session.
    #[must_use]
    pub fn qualifier(self, qualifier: u16) -> Self {
        Self { qualifier, ..self }
    }

    /// The ISID. It is the same at each login, so that the target ends the old session, and every write of that,
    /// before the new one starts.
    fn session_id(&self) -> [u8; 6] {
        const UNREGISTERED: u8 = 0x80;
        let ([.., a, b, c], [d, e]) = (self.lun.0.to_be_bytes(), self.qualifier.to_be_bytes());
        [UNREGISTERED, a, b, c, d, e]
    }
}

impl<H: Hal> Protocol<H> for Initiator<'_> {
    async fn log_in(
        &mut self,
        node: &mut Node<'_, H>,
        link: &mut Link<H>,
        limits: Limits,
    ) -> Result<Geometry, Error> {
        const WHAT: &str = "the iSCSI login";
        self.session = Session::new(self.lun);
        link.connect(node, &Remote::Port(self.portal), limits.link(wire::RECEIVE_BYTES), &wire::GREETING)
            .await?;
        let (id, deadline) = (self.session_id(), node.now() + limits.timeout);
        {
            let mut login = Login::new(&mut self.session, self.names, id, self.chap.as_mut())?;
            let mut is_complete = false;
            while !is_complete {
                link.send(&login.request())?;
                let patience = scsi::time_left(node, deadline, WHAT)?;
                let response = link.next_message(node, patience, WHAT).await;
                let response =
                    response.map_err(|error| if error == Error::Disconnected { HUNG_UP } else { error })?;
                let heard = login.hear(&response);
                link.repost(response);
                is_complete = heard?;
            }
        }
        scsi::examine(&mut self.session, &mut self.unit, node, link, limits).await
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.session.may_send()
    }

    #[inline]
    fn encode(&mut self, command: &Command, message: &mut [u8; 128]) -> usize {
        self.session.encode(&self.unit.task(command), message)
    }

    #[inline]
    fn decode(&mut self, message: &[u8], link: &mut Link<H>) -> Result<Answer, Error> {
        scsi::answer(&mut self.session, &mut self.unit, message, link)
    }

    async fn log_out(&mut self, node: &mut Node<'_, H>, link: &mut Link<H>) -> Result<(), Error> {
        const WHAT: &str = "the iSCSI logout";
        link.send(self.session.logout().as_bytes())?;
        let deadline = node.now() + LOGOUT_PATIENCE;
        loop {
            let patience = scsi::time_left(node, deadline, WHAT)?;
            let message = link.next_message(node, patience, WHAT).await?;
            let is_farewell = Session::is_farewell(&message);
            link.repost(message);
            if is_farewell {
                break;
            }
        }
        // Linux's target hangs up once its response has completed. If we do so first, it frees a command that is still listed.
        let deadline = node.now() + HANG_UP_PATIENCE;
        while link.check(node).is_ok() && node.now() < deadline {
            node.pause().await?;
        }
        Ok(())
    }
}
