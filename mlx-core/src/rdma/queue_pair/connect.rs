//! Moving a queue pair between its states.

use core::pin::pin;
use core::task::Poll;

use mlx_regs::address::AddressPath;
use mlx_regs::queue_pair::{
    AtomicMode, InitToReceiving, OptionalFields, PathMtu, QueuePairContext, ReceivingToSending, ResetToInit,
    Service as Code, ToReset,
};

use super::create::check_mtu;
use super::extended;
use super::members::{self, Members};
use super::untyped::{Pair, Receiving, UntypedQueuePair};
use crate::device::{Control, Kind, Recovery, field};
use crate::dma::Claim;
use crate::hal::Hal;
use crate::rdma::address::path::Patience;
use crate::rdma::address::{PORT, neighbours};
use crate::rdma::memory::domain::check_current;
use crate::rdma::{Access, Completion, CompletionSyndrome, Endpoint, Path};
use crate::{Error, Operation, QueueError};

/// A queue pair's being out of reset. Linux resets each before it destroys it.
pub(super) static STARTED: Kind =
    Kind::new(|control, it| control.run(ToReset::default().set_qpn(it.kept[0])), Recovery::Lost)
        .keeping(&[field::<ResetToInit>("qpn")]);

const LARGEST_SEQUENCE_NUMBER: u32 = 0xff_ffff;
/// As in Linux, a long message asks for an acknowledgement every 256 packets.
const LOG_ACKNOWLEDGE_EVERY: u8 = 8;

/// What a connection adds to a queue pair's own settings.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    peer: Endpoint,
    path: AddressPath,
    mtu: u16,
    patience: Patience,
}

impl<H: Hal> UntypedQueuePair<H> {
    /// Makes it ready to receive and send: along `path`, unless it is for datagrams.
    pub(crate) async fn open(&mut self, control: &mut Control, path: Option<Path>) -> Result<(), Error> {
        let (claim, pair) = self.pair.claim_and_state();
        pair.check_changeable(control)?;
        let connection = match path {
            Some(path) => {
                let source = pair.source;
                let path = neighbours::complete(control, &source, path).await?;
                Some(pair.connection(&path)?)
            }
            None => None,
        };
        pair.check_fresh(&*self.hal, &control.platform).await?;
        let command = pair.start_receiving(control, connection.as_ref());
        pair.run_start_receiving(control, claim, &command).await?;
        control.run(&pair.start_sending(control, connection.as_ref())).await?;
        pair.sends.open();
        Ok(())
    }

    pub(crate) async fn reset(
        &mut self,
        control: &mut Control,
        returned: &mut impl FnMut(Completion),
    ) -> Result<(), Error> {
        self.stop(control, returned).await?;
        control.run(&self.pair.leave_reset(control)).await
    }

    /// Takes it to the reset state.
    pub(super) async fn stop(
        &mut self,
        control: &mut Control,
        returned: &mut impl FnMut(Completion),
    ) -> Result<(), Error> {
        if let Some(enablers) = &self.pair.enablers {
            enablers.check_none_pending()?;
        }
        self.life.note_reset();
        let (claim, pair) = self.pair.claim_and_state();
        pair.check_changeable(control)?;
        pair.stop_sending();
        members::drain(control, pair.sends.number).await?;
        if pair.settings.is_receiver {
            extended::stop_receiver(control, claim).await?;
        }
        control.run(ToReset::default().set_qpn(pair.sends.number)).await?;
        // SAFETY: the card has just confirmed the reset.
        unsafe { pair.restart(&*self.hal, &control.platform, returned) }.await
    }

    pub(crate) fn salvage(&mut self, returned: &mut dyn FnMut(Completion)) -> bool {
        if !self.pair.domain.is_forgotten() {
            return false;
        }
        let platform = self.hal.erased();
        // SAFETY: the function has been reset.
        let restart = unsafe { self.pair.restart(&*self.hal, &platform, returned) };
        pin!(restart).step() == Poll::Ready(Ok(()))
    }
}

impl Pair {
    /// Refuses requests until it is ready to send again.
    pub(super) fn stop_sending(&mut self) {
        let (syndrome, request) = (CompletionSyndrome::FLUSHED, self.sends.head() as u16);
        self.sends.stop(QueueError::Failed { syndrome, vendor_syndrome: 0, request });
    }

    pub(super) async fn run_start_receiving(
        &mut self,
        control: &mut Control,
        claim: &Claim,
        command: &InitToReceiving,
    ) -> Result<(), Error> {
        Members::of(control)?.note_receiving(self.sends.number);
        match self.settings.is_receiver {
            true => extended::start_receiver(control, claim, command).await,
            false => control.run(command).await,
        }
    }

    pub(super) fn connection(&self, path: &Path) -> Result<Connection, Error> {
        let peer = path.peer;
        let largest = LARGEST_SEQUENCE_NUMBER as usize;
        Error::check_range("the peer's first sequence number", peer.first_packet as usize, 0, largest)?;
        let mtu = check_mtu("the peer's path MTU", peer.mtu.into(), 4096)?.min(self.endpoint.mtu);
        Ok(Connection {
            peer,
            path: path.connection(&self.source, self.sends.number)?,
            mtu,
            patience: path.patience,
        })
    }

    pub(crate) fn transition(&self) -> QueuePairContext {
        let mut context = self.context();
        // Linux names the port in each step of queue pairs 0 and 1.
        if self.settings.management.is_some() {
            context.primary_address_path_mut().set_vhca_port_num(PORT);
        }
        // Nor does it name the placeholders of XRC again.
        if self.extended.is_some() {
            context.set_cqn_rcv(0);
            context.set_cqn_snd(if self.settings.is_receiver { 0 } else { context.cqn_snd() });
        }
        *context.set_log_ack_req_freq(LOG_ACKNOWLEDGE_EVERY)
    }

    pub(super) fn grant(&self, context: &mut QueuePairContext) {
        let (access, reliable) = (self.settings.access, self.settings.answers());
        context
            .set_rwe(access.contains(Access::REMOTE_WRITE))
            .set_rre(reliable && access.contains(Access::REMOTE_READ));
        if reliable && access.contains(Access::REMOTE_ATOMIC) && self.domain.facts.atomics.is_some() {
            context.set_rae(true).set_atomic_mode(AtomicMode::STANDARD);
        }
    }

    /// A change of state that went unanswered could come to pass after a later one.
    pub(crate) fn check_changeable(&self, control: &mut Control) -> Result<(), Error> {
        check_current(control, &self.domain.function)?;
        control.check_answered()
    }

    pub(super) fn leave_reset(&mut self, control: &Control) -> ResetToInit {
        // Packets of an earlier connection, or of an earlier run of this program, should not fit the new one.
        let now = control.platform.now().as_nanos() as u32;
        let mixed = (now ^ self.endpoint.first_packet ^ self.sends.number).wrapping_mul(0x9e37_79b1);
        self.endpoint.first_packet = mixed >> 8;

        let mut command = ResetToInit::default();
        let context = command.set_qpn(self.sends.number).qpc_mut();
        *context = self.transition();
        context
            .primary_address_path_mut()
            .set_vhca_port_num(PORT)
            .set_pkey_index(self.source.partition_index);
        if matches!(self.receives, Receiving::Own(_)) {
            context.set_dbr_addr(self.sends.ring.record_address());
        }
        if self.settings.service == Code::DATAGRAM {
            context.set_q_key(self.settings.queue_key);
            size_for_datagrams(context);
        } else {
            context.set_rwe(self.settings.access.contains(Access::REMOTE_WRITE));
        }
        command
    }

    pub(super) fn start_receiving(
        &self,
        control: &Control,
        connection: Option<&Connection>,
    ) -> InitToReceiving {
        let mut command = InitToReceiving::default();
        let context = command.set_qpn(self.sends.number).qpc_mut();
        *context = self.transition();
        if let Some(Connection { peer, path, mtu, .. }) = connection {
            *context.primary_address_path_mut() = *path;
            context
                .set_mtu(PathMtu(mtu.ilog2() as u8 - 7))
                .set_log_msg_max(control.info.general.log_max_msg());
            context.set_remote_qpn(peer.queue_pair).set_next_rcv_psn(peer.first_packet);
        } else {
            size_for_datagrams(context);
        }
        if self.settings.answers() {
            context.set_log_rra_max(self.endpoint.reads.next_power_of_two().ilog2() as u8);
            self.grant(context.set_min_rnr_nak(self.settings.receiver_delay));
            command.set_opt_param_mask(
                OptionalFields::REMOTE_READ | OptionalFields::REMOTE_WRITE | OptionalFields::REMOTE_ATOMIC,
            );
        }
        command
    }

    pub(super) fn start_sending(
        &self,
        control: &Control,
        connection: Option<&Connection>,
    ) -> ReceivingToSending {
        let mut command = ReceivingToSending::default();
        let context = command.set_qpn(self.sends.number).qpc_mut();
        *context = self.transition();
        context.set_next_send_psn(self.endpoint.first_packet);
        match connection {
            Some(Connection { peer, patience, .. }) if self.settings.is_reliable() => {
                let (timeout, retries, for_receiver) = self.settings.patience(*patience);
                let log_reads = peer.reads.min(self.settings.reads.0).max(1).ilog2() as u8;
                if self.settings.asks() {
                    context.set_log_sra_max(log_reads.min(control.info.general.log_max_ra_req_qp()));
                    context.set_retry_count(retries).set_rnr_retry(for_receiver);
                }
                context.primary_address_path_mut().set_ack_timeout(timeout);
            }
            Some(_) => {}
            None => size_for_datagrams(context),
        }
        command
    }
}

/// As in Linux, only the port's MTU limits a datagram, unless it is for management.
pub(crate) fn size_for_datagrams(context: &mut QueuePairContext) {
    match context.st() {
        Code::DATAGRAM => context.set_mtu(PathMtu::BYTES_4096).set_log_msg_max(12),
        _ => context.set_mtu(PathMtu::BYTES_256).set_log_msg_max(8),
    };
}
