//! An attempt to connect that never waits for the peer, since the peer may be asking us at the same time.

use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::infiniband::{RejectReason, Route};
use mlx_core::rdma::{Idle, QueuePair, Reliable};

use super::wire::{self, Greeting};
use crate::link::{CONNECT_PATIENCE, SMALLEST_MTU, check_connection, idle_pair};
use crate::node::{Connection, Progress};
use crate::{Error, Link, LinkConfig, Node, Remote};

#[derive(Debug)]
pub(super) struct Dial<H: Hal> {
    greeting: Greeting,
    deadline: Duration,
    /// `None` while the route is looked for.
    asked: Option<(QueuePair<H, Reliable, Idle>, Route, Connection)>,
}

impl<H: Hal> Dial<H> {
    pub(super) fn new(node: &Node<'_, H>, to: IpAddr, service: u8) -> Self {
        let greeting = Greeting { from: node.ip(), to, version: wire::VERSION, service };
        Self { greeting, deadline: node.now().saturating_add(CONNECT_PATIENCE), asked: None }
    }

    pub(super) fn has_asked(&self, node: &Node<'_, H>) -> bool {
        let progress = self.asked.as_ref().map(|&(.., connection)| node.progress(connection));
        matches!(progress, Some(Ok(Progress::Asking | Progress::Accepted)))
    }

    /// Gives the link once it is connected.
    pub(super) async fn advance(
        &mut self,
        node: &mut Node<'_, H>,
        size: LinkConfig,
    ) -> Result<Option<Link<H>>, Error> {
        let Greeting { from, to, .. } = self.greeting;
        let (remote, is_late) =
            (Remote::Port(SocketAddr::new(to, wire::port_for(to))), node.now() > self.deadline);
        let (idle, mut route) = match self.asked.take() {
            // With a deadline that has passed, it does not wait.
            None => match node.find_route(&remote, Duration::ZERO).await {
                Ok(route) => (idle_pair(node, None, size).await?, route),
                Err(error) => return if is_late { Err(error) } else { Ok(None) },
            },
            Some((idle, route, connection)) => match node.progress(connection)? {
                Progress::Asking if is_late => return Err(Error::TimedOut("the peer's connection manager")),
                Progress::Asking => {
                    self.asked = Some((idle, route, connection));
                    return Ok(None);
                }
                Progress::Rejected(RejectReason::INVALID_MTU) if route.mtu > SMALLEST_MTU => {
                    let mut route = route;
                    route.mtu /= 2;
                    (idle, route)
                }
                _ => {
                    check_connection(node, connection)?;
                    Greeting::parse(node.peer_data(connection), to, from)
                        .ok_or(Error::Protocol("an RDS peer answers with another address or version"))?;
                    return Ok(Some(Link::of(node.confirm(connection, idle).await?, connection)));
                }
            },
        };
        route.mtu = route.mtu.min(idle.endpoint().mtu);
        let connection = node.ask(&idle, (&remote, &route), &self.greeting.encode())?;
        self.asked = Some((idle, route, connection));
        Ok(None)
    }

    pub(super) fn cancel(self, node: &mut Node<'_, H>) {
        self.asked.into_iter().for_each(|(.., connection)| node.disconnect(connection));
    }
}
