//! A port with an IP address, for the commands that speak a protocol over RDMA.

use std::net::IpAddr;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, ensure};
use embedded_hal::delay::DelayNs;
use mlx_core::hal::Hal;
use mlx_core::{Config, Event, Operation};
use mlx_protocols::{Node, NodeConfig, Notice};
use smoltcp::wire::IpCidr;

use crate::host::unicast_cidr;
use crate::platform::{Platform, VECTOR};
use crate::port::with_configured_port;
use crate::{interrupt, output};

#[derive(clap::Args)]
pub(crate) struct Address {
    /// This side's IPv4 or IPv6 address and prefix length, such as 192.0.2.2/24. On InfiniBand it is IPoIB's
    #[arg(long, value_name = "CIDR", value_parser = unicast_cidr)]
    pub(crate) ip: IpCidr,
    /// On RoCE, the router to other networks
    #[arg(long, value_name = "IP")]
    gateway: Option<IpAddr>,
    /// On RoCE, the IP MTU, from which the path MTU follows
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(576..))]
    mtu: Option<u16>,
}

pub(crate) struct Session<'a, H: Hal> {
    pub(crate) node: Node<'a, H>,
    platform: &'a mut Platform,
    has_interrupts: bool,
}

/// Opens the card, runs `work` on a node with room for that many connections, and closes it all again.
pub(crate) fn with_session<H: Hal>(
    hal: H,
    platform: &mut Platform,
    (address, connections): (&Address, usize),
    work: impl FnOnce(&mut Session<'_, H>) -> Result<()>,
) -> Result<()> {
    with_configured_port(hal, platform, Config::new().recoverable(), |port| {
        if port.device.info().is_ethernet() {
            address.mtu.map_or(Ok(()), |mtu| port.set_mtu(mtu.into()))?;
            port.face_the_wire()?;
            if !port.wait_for_link()? {
                output::note("the link is down");
            }
        } else {
            ensure!(
                address.mtu.is_none(),
                "on InfiniBand the subnet manager sets the MTU, so leave --mtu out"
            );
        }
        let has_interrupts = port.has_interrupts();
        let mut config = NodeConfig::new(address.ip.address().into()).connections(connections);
        if let Some(gateway) = address.gateway {
            config = config.gateway(address.ip.prefix_len(), gateway);
        }
        if has_interrupts {
            config = config.vector(VECTOR);
        }
        let node = Node::new(&mut port.device, config).wait(port.platform)?;
        let mut session = Session { node, platform: port.platform, has_interrupts };
        let outcome = work(&mut session);
        let closed = session.node.close().wait(session.platform);
        outcome.and(closed.map_err(Into::into))
    })
}

impl<'a, H: Hal> Session<'a, H> {
    /// Runs an operation to its end, unless the user interrupts it.
    pub(crate) fn run<T, E: Into<anyhow::Error>>(
        &mut self,
        operation: impl AsyncFnOnce(&mut Node<'a, H>) -> Result<T, E>,
    ) -> Result<T> {
        let outcome = {
            let (mut operation, mut pause_us) = (pin!(operation(&mut self.node)), 20);
            loop {
                if let Poll::Ready(outcome) = operation.as_mut().step() {
                    break outcome;
                }
                interrupt::check()?;
                self.platform.delay_us(pause_us);
                pause_us = (pause_us + pause_us / 8).min(2_000);
            }
        };
        self.tell_notices();
        outcome.map_err(Into::into)
    }

    /// The same for one that is short, and must end although the user has asked to stop.
    pub(crate) fn complete<T>(&mut self, operation: impl AsyncFnOnce(&mut Node<'a, H>) -> T) -> T {
        let outcome = operation(&mut self.node).wait(self.platform);
        self.tell_notices();
        outcome
    }

    /// Sleeps until the node has work, or whatever `links` arms; and briefly enough for timeouts and signals.
    pub(crate) fn sleep(&mut self, links: impl FnOnce() -> bool) -> Result<()> {
        let limit = match self.has_interrupts {
            true if self.node.arm(links) => Duration::ZERO,
            true => Duration::from_millis(50),
            false => Duration::from_micros(100),
        };
        self.platform.wait(limit).map(drop)
    }

    fn tell_notices(&mut self) {
        while let Some(notice) = self.node.next_notice() {
            match notice {
                Notice::Device(Event::LinkDown) => output::note("the link is down"),
                Notice::Device(Event::LinkUp) => output::note("the link is up"),
                Notice::Restarted(cause) => output::note(format_args!("starting again, after: {cause}")),
                Notice::Refused(refusal) => output::note(refusal),
                _ => {}
            }
        }
    }
}
