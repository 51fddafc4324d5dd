//! Awaiting the connection manager's events.

use super::{ConnectionEvent as Event, ConnectionId, Unconnected};
use crate::hal::Hal;
use crate::infiniband::Management;
use crate::interrupt::Interrupt;
use crate::rdma::{QueuePair, RdmaError, Refused, Reliable};
use crate::{Device, Error, EventQueue};

/// These serve, and sleep until `interrupt` is woken. The management must
/// [notify](crate::infiniband::ManagementConfig::notify) `events`. Wake `interrupt` when the vector of `events` fires,
/// when vector 0 does, and ten times a second for what must be repeated.
///
/// They have the device meanwhile. A task that has more to wait for calls [`EventQueue::sleep`] itself.
impl<H: Hal> Management<H> {
    /// The next thing that happens to any connection, such as a request. Dropping the future loses nothing.
    #[doc(alias = "rdma_get_cm_event")]
    pub async fn wait_for_event(
        &mut self,
        device: &mut Device<H>,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<(ConnectionId, Event), Error> {
        self.serve_until(device, (events, interrupt), |it| Ok(it.next_event())).await
    }

    /// The next thing that happens to one connection. The events of others wait.
    pub async fn wait_for_event_of(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<Event, Error> {
        self.serve_until(device, (events, interrupt), |it| it.connections.event_of(connection)).await
    }

    /// Waits for the answer to [`connect`](Self::connect), and [confirms](Self::confirm) it. After
    /// [`RdmaError::Rejected`], [`peer_data`](Self::peer_data) has what the peer said.
    pub async fn establish(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        queue_pair: Unconnected<H>,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<QueuePair<H, Reliable>, Refused<Unconnected<H>>> {
        let peer = self.peer(connection).map_or([0; 16], |peer| peer.route.gid.0);
        let error = match self.wait_for_event_of(device, connection, events, interrupt).await {
            Ok(Event::Accepted) => return self.confirm(device, connection, queue_pair).await,
            Ok(Event::Rejected(reason)) => RdmaError::Rejected(reason).into(),
            Ok(Event::TimedOut) => RdmaError::RequestUnanswered.into(),
            Ok(Event::Unreachable) => RdmaError::NoNeighbour(peer).into(),
            Ok(_) => RdmaError::NoSuchConnection.into(),
            Err(error) => error,
        };
        Err(Refused { error, returned: queue_pair })
    }

    async fn serve_until<T>(
        &mut self,
        device: &mut Device<H>,
        (events, interrupt): (&mut EventQueue, &Interrupt),
        mut found: impl FnMut(&mut Self) -> Result<Option<T>, RdmaError>,
    ) -> Result<T, Error> {
        loop {
            self.serve(device).await?;
            if let Some(found) = found(self)? {
                return Ok(found);
            }
            // Not `Device::arm`: the events that the program has yet to poll would keep this awake.
            let control = device.control().await;
            events.sleep(interrupt, || Ok::<_, Error>(self.arm()? | control.arm_events())).await?;
        }
    }
}
