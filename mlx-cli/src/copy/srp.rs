//! `srp://IP:PORT/TARGET/LUN`, and on InfiniBand `srp://[GID]/TARGET/LUN`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use mlx_core::hal::Hal;
use mlx_core::rdma::Gid;
use mlx_protocols::Remote;
use mlx_protocols::scsi::Lun;
use mlx_protocols::srp::{Initiator, PortId};

use super::{Job, Url};
use crate::session::Session;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    remote: Remote,
    target: PortId,
    lun: Lun,
}

/// Hexadecimal digits, in groups as sysfs and srp_daemon show them.
fn digits(text: &str) -> String {
    text.split(':').map(|group| group.strip_prefix("0x").unwrap_or(group)).collect()
}

pub(super) fn parse_service_id(text: &str) -> Result<u64> {
    u64::from_str_radix(&digits(text), 16).context("a service id has up to 16 hexadecimal digits")
}

impl Place {
    pub(super) fn parse(url: &Url) -> Result<Self> {
        let (target, lun) = url.name_and_number().context("expected srp://IP:PORT/TARGET/LUN")?;
        // Both halves of a Linux target's identifier are the same GUID.
        let digits = digits(target);
        let target: PortId = digits.repeat(if digits.len() == 16 { 2 } else { 1 }).parse().ok().context(
            "an SRP target is a port identifier of 32 hexadecimal digits, or the 16 of Linux's srpt_service_guid",
        )?;
        let remote = match (url.host, url.port) {
            (ip, Some(port)) => Remote::Port(SocketAddr::new(ip, port)),
            (IpAddr::V6(gid), None) => Remote::Service { gid: Gid(gid.octets()), id: target.extension },
            (IpAddr::V4(_), None) => bail!("SRP has no usual port: write srp://IP:PORT/TARGET/LUN"),
        };
        Ok(Self { remote, target, lun: Lun(lun) })
    }

    pub(super) fn is_by_service(&self) -> bool {
        matches!(self.remote, Remote::Service { .. })
    }

    pub(super) fn copy<H: Hal>(&self, session: &mut Session<'_, H>, job: &mut Job<'_>) -> Result<()> {
        let mut remote = self.remote;
        if let Remote::Service { id, .. } = &mut remote {
            ensure!(
                session.node.is_infiniband(),
                "on RoCE an SRP target needs a port: srp://IP:PORT/TARGET/LUN"
            );
            *id = job.arguments.service_id.unwrap_or(*id);
        }
        let name = match &job.arguments.initiator {
            Some(name) => digits(name).parse().context("--initiator")?,
            None => PortId::of_initiator(session.node.gid()),
        };
        let initiator = Initiator::new(remote, self.target, self.lun).named(name);
        super::disk::copy(session, initiator, job).with_context(|| format!("as {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Place> {
        Place::parse(&Url::parse(url)?)
    }

    #[test]
    fn a_target_is_written_as_linux_shows_it() {
        let (remote, target) =
            (Remote::Port(([192, 0, 2, 1], 5555).into()), PortId::of_linux_target(0x2_c903_0001_000a));
        for name in ["0x0002c9030001000a", "0002:c903:0001:000A", "0002c9030001000a0002c9030001000a"] {
            assert_eq!(
                parse(&format!("192.0.2.1:5555/{name}/3")).unwrap(),
                Place { remote, target, lun: Lun(3) }
            );
        }
        let by_service = parse("[fe80::1]/0000000000000007:0000000000000008/0").unwrap();
        assert_eq!(
            by_service.remote,
            Remote::Service { gid: Gid((0xfe80_u128 << 112 | 1).to_be_bytes()), id: 7 }
        );
        for bad in
            ["192.0.2.1/0002c9030001000a/0", "192.0.2.1:1/2c9030001000a/0", "192.0.2.1:1/+002c9030001000a/0"]
        {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
