//! Automatic path migration (APM): an alternate path, to which the card moves a connection by itself.

use mlx_regs::queue_pair::{
    MigrationState, OptionalFields, QueryQueuePair, QueuePairContext, SendingToSending,
};

use super::untyped::UntypedQueuePair;
use crate::device::Control;
use crate::hal::Hal;
use crate::rdma::{Connectable, Path, QueuePair, RdmaError};
use crate::{Device, Error};

/// Whether a connection can move to an alternate path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "APM")]
pub enum Migration {
    /// It has no alternate path, or has moved to it.
    #[doc(alias = "MIGRATED")]
    Unarmed,
    /// It has one, and waits for a packet from the peer that says the same.
    #[doc(alias = "REARM")]
    Arming,
    /// It moves when its retries run out, or when the peer does.
    Armed,
}

impl<H: Hal> Device<H> {
    /// Gives an InfiniBand connection an alternate path to the same peer, in place of any earlier one.
    ///
    /// The peer must set the same path from its end. Each side is [armed](Migration::Armed) by the next packet
    /// that it gets after that, so one reliable request arms both. Call this again after
    /// [`Event::PathMigrated`](crate::Event::PathMigrated), once the peer has moved too: it has when a request
    /// has completed since.
    pub async fn set_alternate_path<S: Connectable>(
        &mut self,
        queue_pair: &mut QueuePair<H, S>,
        path: impl Into<Path>,
    ) -> Result<(), Error> {
        queue_pair.untyped.set_alternate_path(self.control().await, &path.into()).await
    }

    /// Asks the card whether the connection can move.
    pub async fn migration<S: Connectable>(
        &mut self,
        queue_pair: &QueuePair<H, S>,
    ) -> Result<Migration, Error> {
        Migration::of(&queue_pair.untyped.query(self.control().await).await?)
    }

    /// Moves an armed connection to its alternate path now. The peer follows at the next packet.
    pub async fn migrate<S: Connectable>(&mut self, queue_pair: &mut QueuePair<H, S>) -> Result<(), Error> {
        let (untyped, control) = (&queue_pair.untyped, self.control().await);
        if Migration::of(&untyped.query(control).await?)? != Migration::Armed {
            return Err(RdmaError::NotArmed.into());
        }
        control.run(untyped.change().set_opt_param_mask(OptionalFields::MIGRATION_STATE)).await
    }
}

impl Migration {
    fn of(context: &QueuePairContext) -> Result<Self, Error> {
        match context.pm_state() {
            MigrationState::MIGRATED => Ok(Self::Unarmed),
            MigrationState::REARM => Ok(Self::Arming),
            MigrationState::ARMED => Ok(Self::Armed),
            other => Err(Error::Implausible { what: "the state of path migration", value: other.0.into() }),
        }
    }
}

impl<H: Hal> UntypedQueuePair<H> {
    pub(crate) async fn set_alternate_path(
        &mut self,
        control: &mut Control,
        path: &Path,
    ) -> Result<(), Error> {
        let pair = &*self.pair;
        // Linux refuses it on RoCE, so nothing shows what a card would do.
        Error::require(!pair.source.roce, "path migration, as its port is set to Ethernet (port_type)")?;
        Error::require(control.info.general.apm(), "path migration (apm)")?;
        let mut alternate = path.connection(&pair.source, pair.sends.number)?;
        alternate.set_pkey_index(pair.source.partition_index);
        if pair.settings.is_reliable() {
            alternate.set_ack_timeout(pair.settings.patience(path.patience).0);
        }
        let now = self.query(control).await?;
        let is_to_peer = path.peer.queue_pair == now.remote_qpn();
        RdmaError::check_address(is_to_peer, "the alternate path leads to another queue pair")?;
        let is_wide_enough = u32::from(path.peer.mtu) >= 128 << now.mtu().0;
        RdmaError::check_address(is_wide_enough, "the alternate path's MTU is below the connection's")?;

        let mut command = self.change();
        *command.set_opt_param_mask(OptionalFields::ALTERNATE_PATH).qpc_mut().secondary_address_path_mut() =
            alternate;
        // An armed connection may not go back to arming, and an arming one may be armed at any time.
        if Migration::of(&now)? == Migration::Unarmed {
            command.set_opt_param_mask(OptionalFields::ALTERNATE_PATH | OptionalFields::MIGRATION_STATE);
            command.qpc_mut().set_pm_state(MigrationState::REARM);
        }
        control.run(&command).await
    }

    /// A command that changes nothing yet.
    fn change(&self) -> SendingToSending {
        let mut command = SendingToSending::default();
        *command.set_qpn(self.pair.sends.number).qpc_mut() = self.pair.transition();
        command
    }

    fn query<'a>(
        &self,
        control: &'a mut Control,
    ) -> impl Future<Output = Result<QueuePairContext, Error>> + use<'a, H> {
        let (number, changeable) = (self.pair.sends.number, self.pair.check_changeable(control));
        async move {
            changeable?;
            Ok(*control.call(QueryQueuePair::default().set_qpn(number)).await?.qpc())
        }
    }
}
