//! An initiator of the SCSI RDMA Protocol, for a [`Disk`](crate::block::Disk).

mod wire;

use core::fmt;
use core::str::FromStr;

use mlx_core::hal::Hal;
use mlx_core::rdma::Gid;

use self::wire::Channel;
use crate::block::{Answer, Command, Geometry, Limits, Protocol};
use crate::scsi::{self, Lun, Transport, Unit};
use crate::{Error, Link, Node, Remote};

/// The name of an initiator's or a target's port. It is written as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortId {
    /// Tells apart ports that have the same GUID: `id_ext` or `initiator_ext` to Linux.
    pub extension: u64,
    /// A target's `ioc_guid`, or the GUID of an initiator's port.
    pub guid: u64,
}

impl PortId {
    /// The port of a Linux target, from its parameter `srpt_service_guid`. That is its service id too.
    pub const fn of_linux_target(guid: u64) -> Self {
        Self { extension: guid, guid }
    }

    /// The name that an initiator has by default, as under Linux: zeros, and the lower half of its GID.
    pub fn of_initiator(gid: Gid) -> Self {
        Self { extension: 0, guid: u128::from_be_bytes(gid.0) as u64 }
    }

    fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.extension) << 64 | u128::from(self.guid)).to_be_bytes()
    }
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.extension, self.guid)
    }
}

impl FromStr for PortId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text.strip_prefix("0x").unwrap_or(text);
        let is_whole = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let id = u128::from_str_radix(digits, 16).ok().filter(|_| is_whole);
        let id = id.ok_or(Error::Invalid("an SRP port identifier has 32 hexadecimal digits"))?;
        Ok(Self { extension: (id >> 64) as u64, guid: id as u64 })
    }
}

/// The way to one logical unit of an SRP target.
#[derive(Debug)]
pub struct Initiator {
    remote: Remote,
    target: PortId,
    lun: Lun,
    name: Option<PortId>,
    channel: Channel,
    unit: Unit,
    /// Without that, a write of an earlier program or connection may be under way.
    has_reset: bool,
}

impl Initiator {
    /// `remote` is an IP address and port, or on InfiniBand also a GID and a service id.
    pub fn new(remote: Remote, target: PortId, lun: Lun) -> Self {
        Self {
            remote,
            target,
            lun,
            name: None,
            channel: Channel::default(),
            unit: Unit::UNKNOWN,
            has_reset: false,
        }
    }

    /// Replaces [the default](PortId::of_initiator). A login ends the target's other connections with this name, so
    /// two disks of one target need two names.
    #[must_use]
    pub fn named(self, name: PortId) -> Self {
        Self { name: Some(name), ..self }
    }

    /// Ends every command of the unit, as Linux's initiator does when it cannot abort one that hangs. An abort would
    /// not reach those of an earlier connection.
    async fn reset_unit<H: Hal>(
        &mut self,
        node: &mut Node<'_, H>,
        link: &mut Link<H>,
        limits: Limits,
    ) -> Result<(), Error> {
        const WHAT: &str = "the reset of the disk";
        let deadline = node.now() + limits.timeout;
        let mut is_sent = false;
        loop {
            if !is_sent && self.channel.may_send() {
                link.send(&self.channel.start_reset())?;
                is_sent = true;
            }
            match scsi::hear_next(&mut self.channel, node, link, deadline, WHAT).await? {
                Some(_) => return Err(Error::Protocol("it answered a command that was not sent")),
                None if is_sent && !self.channel.is_resetting => return Ok(()),
                None => {}
            }
        }
    }
}

impl<H: Hal> Protocol<H> for Initiator {
    async fn log_in(
        &mut self,
        node: &mut Node<'_, H>,
        link: &mut Link<H>,
        limits: Limits,
    ) -> Result<Geometry, Error> {
        self.has_reset &= !limits.has_stray_write;
        let name = self.name.unwrap_or_else(|| PortId::of_initiator(node.gid()));
        let login =
            wire::login(name.to_bytes(), self.target.to_bytes(), matches!(self.remote, Remote::Port(_)));
        self.channel = match link.connect(node, &self.remote, limits.link(wire::RECEIVE_BYTES), &login).await
        {
            Ok(answer) => Channel::open(self.lun, &answer)?,
            Err(error @ Error::Rejected { data, .. }) => return Err(wire::refusal(&data).unwrap_or(error)),
            Err(error) => return Err(error),
        };
        loop {
            // First, since it fails under another initiator's plain reservation, which a reset would end.
            let geometry = scsi::examine(&mut self.channel, &mut self.unit, node, link, limits).await?;
            if self.has_reset || limits.read_only || geometry.read_only {
                return Ok(geometry);
            }
            self.reset_unit(node, link, limits).await?;
            self.has_reset = true;
        }
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.channel.may_send()
    }

    #[inline]
    fn encode(&mut self, command: &Command, message: &mut [u8; 128]) -> usize {
        self.channel.encode(&self.unit.task(command), message)
    }

    #[inline]
    fn decode(&mut self, message: &[u8], link: &mut Link<H>) -> Result<Answer, Error> {
        scsi::answer(&mut self.channel, &mut self.unit, message, link)
    }
}
