//! `nvme://IP[:PORT]/NQN/NAMESPACE`.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use mlx_core::hal::Hal;
use mlx_protocols::nvme::{Initiator, Nqn, PORT};

use super::{Job, Url};
use crate::session::Session;

#[derive(Clone)]
pub(super) struct Place {
    target: SocketAddr,
    subsystem: Nqn,
    namespace: u32,
}

impl Place {
    pub(super) fn parse(url: &Url) -> Result<Self> {
        let (name, number) = url.name_and_number().context("expected nvme://IP[:PORT]/NQN/NAMESPACE")?;
        let namespace = u32::try_from(number).ok().filter(|number| (1..u32::MAX).contains(number));
        Ok(Self {
            target: (url.host, url.port.unwrap_or(PORT)).into(),
            subsystem: Nqn::new(name)?,
            namespace: namespace.context("a namespace's number is from 1 to 4294967294")?,
        })
    }

    pub(super) fn copy<H: Hal>(&self, session: &mut Session<'_, H>, job: &mut Job<'_>) -> Result<()> {
        let host = match &job.arguments.initiator {
            Some(name) => Nqn::new(name)?,
            None => Nqn::derived_from(session.node.ip().to_string().as_bytes()),
        };
        let initiator = Initiator::new(self.target, self.subsystem.clone(), self.namespace, host.clone());
        super::disk::copy(session, initiator, job).with_context(|| format!("as the host {host}"))
    }
}
