//! Giving a connection a new alternate path (LAP and APR).

use mlx_regs::connection::{AlternateStatus, ConnectMessage};

use super::messages::{self, RESPONSE_TIMEOUT};
use super::slot::{Proposal, State};
use super::{ConnectionEvent as Event, ConnectionId};
use crate::hal::Hal;
use crate::infiniband::{Management, Route, route};
use crate::rdma::{QueuePair, RdmaError, Reliable, SourceAddress};
use crate::{Device, Error};

/// Alternate paths, on InfiniBand. A connection needs a new one after each
/// [migration](crate::Event::PathMigrated).
impl<H: Hal> Management<H> {
    /// Proposes another route to the same port as an established connection's alternate path. It ends with
    /// [`AlternateAccepted`](Event::AlternateAccepted) or [`AlternateRefused`](Event::AlternateRefused).
    #[doc(alias = "LAP")]
    pub fn propose_alternate(&mut self, connection: ConnectionId, route: &Route) -> Result<(), Error> {
        let slot = self.connections.find(connection).filter(|slot| slot.proposal.is_none());
        let (own, primary) = slot.map(|it| (it.own, it.route)).ok_or(RdmaError::NoSuchConnection)?;
        let (route, timeout) = (
            self.check_alternate(&own, &primary, route)?,
            route::timeout(route.lifetime, self.connections.delay),
        );
        self.connections.in_state(connection, &[State::Established], |slot| {
            let mut proposal = messages::proposal(&messages::path(&own, &route, timeout));
            proposal.set_local_comm_id(slot.id).set_remote_comm_id(slot.remote_id);
            proposal.set_remote_qpn_eecn(slot.peer_pair).set_remote_cm_response_timeout(RESPONSE_TIMEOUT);
            // Each proposal has a transaction of its own, and the first two are a request's and a farewell's.
            slot.tid = u64::from(((slot.tid >> 32) as u32).wrapping_add(1).max(2)) << 32 | u64::from(slot.id);
            slot.ask(ConnectMessage::ALTERNATE, &proposal, State::Established);
            (slot.proposal, slot.news_of_alternate) = (Some((Proposal::Sent, route)), None);
        })?;
        self.send_connection_messages()
    }

    /// Arms the connection's queue pair with the path that the peer has proposed or accepted.
    pub async fn load_alternate(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        queue_pair: &mut QueuePair<H, Reliable>,
    ) -> Result<(), Error> {
        let slot = self.connections.find(connection).ok_or(RdmaError::NoSuchConnection)?;
        let (stage, route) =
            slot.proposal.filter(|it| it.0 != Proposal::Sent).ok_or(RdmaError::NoSuchConnection)?;
        slot.check_queue_pair(&queue_pair.watch())?;
        let outcome = device.set_alternate_path(queue_pair, slot.path(&route)).await;
        self.connections.in_state(connection, &[State::Established], |slot| {
            (slot.alternate, slot.proposal) = (outcome.ok().map(|()| route).or(slot.alternate), None);
            if stage == Proposal::Received {
                slot.answer_proposal(if outcome.is_ok() {
                    AlternateStatus::SUCCESS
                } else {
                    AlternateStatus::REJECT
                });
            }
        })?;
        outcome.and(self.send_connection_messages())
    }

    /// Refuses the alternate path that the peer has proposed.
    pub fn refuse_alternate(&mut self, connection: ConnectionId) -> Result<(), Error> {
        let is_proposed = self
            .connections
            .find(connection)
            .and_then(|slot| slot.proposal)
            .is_some_and(|it| it.0 == Proposal::Received);
        let states = if is_proposed { &[State::Established][..] } else { &[] };
        self.connections
            .in_state(connection, states, |slot| slot.answer_proposal(AlternateStatus::REJECT))?;
        self.send_connection_messages()
    }

    /// The route as the connection will use it.
    pub(super) fn check_alternate(
        &self,
        own: &SourceAddress,
        primary: &Route,
        alternate: &Route,
    ) -> Result<Route, Error> {
        Error::require(self.connections.can_migrate, "path migration, which only InfiniBand has (apm)")?;
        let is_same = (alternate.gid, alternate.partition) == (primary.gid, primary.partition);
        RdmaError::check_address(is_same, "an alternate path leads to the same port, in the same partition")?;
        RdmaError::check_address(
            alternate.mtu >= primary.mtu,
            "the alternate path's MTU is less than the connection's",
        )?;
        messages::to_manager(alternate).destination(own)?;
        Ok(Route { mtu: primary.mtu, ..*alternate })
    }

    /// Arms a queue pair that has just been connected, if its request had an alternate path. If that fails, the
    /// connection goes on without.
    pub(super) async fn arm_first_alternate(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        queue_pair: &mut QueuePair<H, Reliable>,
    ) {
        let Some(path) = self.connections.find(connection).and_then(|slot| Some(slot.path(&slot.alternate?)))
        else {
            return;
        };
        if device.set_alternate_path(queue_pair, path).await.is_err() {
            self.connections.change(connection.index(), |slot| {
                // Only the side that offered it has reason to hear.
                let refused = Event::AlternateRefused(Some(AlternateStatus::UNSUPPORTED));
                (slot.alternate, slot.news_of_alternate) =
                    (None, (slot.state == State::Answered).then_some(refused));
            });
        }
    }
}
