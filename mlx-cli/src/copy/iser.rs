//! `iser://IP[:PORT]/IQN/LUN`.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use mlx_core::hal::Hal;
use mlx_protocols::iser::{self, Initiator};
use mlx_protocols::scsi::Lun;

use super::{Job, Url};
use crate::session::Session;

#[derive(Clone, Debug)]
pub(super) struct Place {
    portal: SocketAddr,
    target: String,
    lun: Lun,
}

impl Place {
    pub(super) fn parse(url: &Url) -> Result<Self> {
        let (target, lun) = url.name_and_number().context("expected iser://IP[:PORT]/IQN/LUN")?;
        iser::check_name(target)?;
        let portal = SocketAddr::new(url.host, url.port.unwrap_or(iser::PORT));
        Ok(Self { portal, target: target.into(), lun: Lun(lun) })
    }

    pub(super) fn copy<H: Hal>(&self, session: &mut Session<'_, H>, job: &mut Job<'_>) -> Result<()> {
        // No one can own the domain "invalid", so this is nobody else's name.
        let default = || format!("iqn.2000-01.invalid.mlx:{}", session.node.ip());
        let name = job.arguments.initiator.clone().unwrap_or_else(default);
        let mut initiator =
            Initiator::new(&name, self.portal, &self.target, self.lun).context("--initiator")?;
        if let Some(secrets) = &job.arguments.chap {
            initiator = initiator.chap(secrets.chap()?);
        }
        super::disk::copy(session, initiator, job).with_context(|| format!("as {name}"))
    }
}
