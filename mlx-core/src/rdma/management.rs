//! What the `infiniband` module needs of addresses and queue pairs beyond the verbs.

use mlx_regs::connection::ConnectRequest;
use mlx_regs::queue_pair::{OptionalFields, SendingToSending, Service as Code, ToError};

use super::address::{Source, find_partition, infiniband_source};
use super::books::Rdma;
pub(crate) use super::queue_pair::completion::Landing;
use crate::device::Control;
use crate::dma::{Lease, Use};
use crate::hal::Hal;
use crate::rdma::queue_pair::connect::size_for_datagrams;
use crate::rdma::queue_pair::untyped::Receiving;
use crate::rdma::{
    Completion, Datagram, Domain, Idle, LocalAddress, Patience, QueuePair, QueuePairConfig, RdmaError,
    Reliable, Watch,
};
use crate::{Error, MacAddress};

impl QueuePairConfig<'_, Datagram> {
    /// Makes it the port's queue pair 0 or 1.
    pub(crate) const fn management(mut self, service: Code) -> Self {
        self.settings.management = Some(service);
        self
    }

    /// Has its datagrams name queue pair 1 as their sender.
    pub(crate) const fn sending_as_general_services(mut self) -> Self {
        self.settings.sends_as = 1;
        self
    }
}

impl QueuePairConfig<'_, Reliable> {
    /// Has it fail at the first timeout, whose length is still the path's, and ask for no RNR retries. It makes
    /// those that the peer asks for.
    pub(crate) const fn without_retries(mut self) -> Self {
        (self.settings.retries, self.settings.receiver_retries) = (0, Some(0));
        self
    }
}

impl Domain {
    /// Fails if it is another device's, or from before a recovery.
    pub(crate) fn check(&self, control: &Control) -> Result<(), Error> {
        self.enter(control).map(drop)
    }
}

impl LocalAddress {
    /// The MAC address, if this is RoCE.
    pub(crate) fn mac(&self) -> Option<MacAddress> {
        self.source.roce.then_some(self.source.mac)
    }

    /// Keeps it in use, if it is of the same device as `domain`, and of the same time.
    pub(crate) fn share_with(&self, domain: &Domain) -> Result<(Source, Use), Error> {
        self.function.check_open()?;
        domain
            .is_on(&self.function)
            .then(|| (self.source, self.lease.another_use()))
            .ok_or(Error::WrongDevice)
    }
}

impl<H: Hal, S, T> QueuePair<H, S, T> {
    pub(crate) fn watch(&self) -> Watch {
        self.untyped.life.watch()
    }

    pub(crate) fn source(&self) -> &Source {
        &self.untyped.pair.source
    }

    /// Where the datagram that was last polled has landed.
    pub(crate) fn landing(&self) -> Landing {
        let received = self.untyped.pair.own.as_ref().and_then(|own| own.received.as_ref());
        received.map(|it| it.landing).unwrap_or_default()
    }
}

impl<H: Hal> QueuePair<H, Reliable, Idle> {
    /// Its settings, as a request for a connection gives them, on a path that needs that timeout.
    pub(crate) fn offer(&self, timeout: u8) -> ConnectRequest {
        let (timeout, retries, for_receiver) =
            self.untyped.pair.settings.patience(Patience { timeout, ..Patience::NONE });
        let (endpoint, mut offer) = (self.endpoint(), ConnectRequest::ZERO);
        offer.set_local_qpn(endpoint.queue_pair).set_starting_psn(endpoint.first_packet);
        offer.set_responder_resources(endpoint.reads).set_initiator_depth(self.untyped.pair.settings.reads.0);
        offer.primary_mut().set_local_ack_timeout(timeout);
        offer.set_retry_count(retries).set_rnr_retry_count(for_receiver);
        *offer.set_srq(matches!(self.untyped.pair.receives, Receiving::Shared { .. }))
    }

    /// Under a connection manager, each side chooses where the other starts.
    pub(crate) fn start_at(&mut self, first_packet: u32) {
        self.untyped.pair.endpoint.first_packet = first_packet;
    }
}

/// The InfiniBand port's address in the default partition, whether or not a manager has been there.
pub(crate) async fn early_address(control: &mut Control) -> Result<LocalAddress, Error> {
    let lease = Lease::new(&control.platform, ())?;
    let (mut source, _) = infiniband_source(control).await?;
    Error::require(!source.global, "management without global route headers (grh_required)")?;
    // A manager may yet set or raise the port's MTU. These queue pairs keep to that of each path.
    source.mtu = 4096;
    source.partition_index = default_partition(control).await?;
    Ok(LocalAddress { lease, function: control.function.clone(), source })
}

/// As in Linux, the first entry stands in for the default partition until there is one.
pub(crate) async fn default_partition(control: &mut Control) -> Result<u16, Error> {
    match find_partition(control, u16::MAX).await {
        Err(Error::Rdma(RdmaError::NoSuchPartition(_))) => Ok(0),
        found => found,
    }
}

/// Resets a queue pair, and opens it again at another index of the port's table of partitions.
pub(crate) async fn reopen_in_partition<H: Hal>(
    control: &mut Control,
    queue_pair: &mut QueuePair<H, Datagram>,
    index: u16,
    returned: &mut impl FnMut(Completion),
) -> Result<(), Error> {
    queue_pair.untyped.pair.source.partition_index = index;
    queue_pair.untyped.reset(control, returned).await?;
    queue_pair.untyped.open(control, None).await
}

/// Moves a queue pair whose handle is alive to the error state, in which it flushes its requests.
pub(crate) async fn stop_queue_pair(control: &mut Control, number: u32) -> Result<(), Error> {
    control.check_answered()?;
    control.run(ToError::default().set_qpn(number)).await
}

/// Fails if something has the function's queue pair 1.
pub(crate) fn check_vacant(control: &Control) -> Result<(), Error> {
    let holder = control.read_books::<Rdma>().and_then(|books| books.general_services.as_ref());
    let reason = "the device has a Management already: share that, with add_address for further addresses";
    Error::ensure(holder.is_none_or(Watch::is_dropped), reason)
}

pub(crate) fn occupy(control: &mut Control, holder: Watch) -> Result<(), Error> {
    control.books::<Rdma>().map(|books| books.general_services = Some(holder))
}

pub(crate) async fn set_queue_key<H: Hal>(
    control: &mut Control,
    queue_pair: &mut QueuePair<H, Datagram>,
    key: u32,
) -> Result<(), Error> {
    let pair = &mut *queue_pair.untyped.pair;
    if pair.settings.queue_key == key {
        return Ok(());
    }
    pair.check_changeable(control)?;
    let mut command = SendingToSending::default();
    let context = command.set_qpn(pair.sends.number).set_opt_param_mask(OptionalFields::Q_KEY).qpc_mut();
    *context = pair.transition();
    size_for_datagrams(context.set_q_key(key));
    control.run(&command).await?;
    (pair.settings.queue_key, pair.endpoint.queue_key) = (key, key);
    Ok(())
}
