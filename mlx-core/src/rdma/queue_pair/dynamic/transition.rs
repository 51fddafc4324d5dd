//! Changing and reading the state of a dynamic queue pair.

use mlx_regs::queue_pair::{
    InitToInit, OptionalFields, QueryQueuePair, QueuePairContext, QueuePairState, SendErrorToSending,
    SendingToSending, ToError,
};

use super::{Attributes, DynamicQueuePair, State, Transport};
use crate::device::Control;
use crate::hal::Hal;
use crate::rdma::address::PORT;
use crate::rdma::address::path::Patience;
use crate::rdma::queue_pair::connect::{Connection, size_for_datagrams};
use crate::rdma::queue_pair::untyped::Pair;
use crate::rdma::{Access, Path};
use crate::{Device, Error};

const SEQUENCE_MASK: u32 = 0xff_ffff;

impl<H: Hal> Device<H> {
    /// Changes the state or the settings of a queue pair. A path on RoCE must have its
    /// [neighbour's](Self::find_neighbour) MAC address. A reset throws away the completions that were not polled,
    /// also those of an SRQ's receives.
    #[doc(alias = "ibv_modify_qp")]
    pub async fn modify(
        &mut self,
        queue_pair: &mut DynamicQueuePair<H>,
        attributes: Attributes,
    ) -> Result<(), Error> {
        let (control, given) = (self.control().await, attributes.for_transport(queue_pair.transport));
        queue_pair.untyped.pair.check_changeable(control)?;
        let from = match (queue_pair.attributes.state.unwrap_or(State::Reset), given.state) {
            // Only the card knows whether a request has failed.
            (State::Ready, None | Some(State::Ready)) => {
                queue_pair.read(control).await?.state.unwrap_or(State::Ready)
            }
            (state, _) => state,
        };
        let to = given.state.unwrap_or(from);
        given.check(queue_pair.transport, from, to)?;
        let all = if to == State::Reset { Attributes::RESET } else { given.over(queue_pair.attributes) };
        let outcome = Changing(queue_pair).0.change(control, (from, to), &given, &all).await;
        outcome.map(|()| queue_pair.attributes = all)
    }

    /// All the settings since the last reset, with the state and the next PSNs as the card has them.
    #[doc(alias = "ibv_query_qp")]
    pub async fn query(&mut self, queue_pair: &DynamicQueuePair<H>) -> Result<Attributes, Error> {
        let control = self.control().await;
        queue_pair.untyped.pair.check_changeable(control)?;
        queue_pair.read(control).await
    }
}

/// Forgets what was staged, also if a reset is dropped after it has started the ring again.
struct Changing<'a, H: Hal>(&'a mut DynamicQueuePair<H>);

impl<H: Hal> Drop for Changing<'_, H> {
    fn drop(&mut self) {
        self.0.discard();
    }
}

impl<H: Hal> DynamicQueuePair<H> {
    async fn read(&self, control: &mut Control) -> Result<Attributes, Error> {
        let context = *control.call(QueryQueuePair::default().set_qpn(self.number())).await?.qpc();
        let state = match context.state() {
            QueuePairState::RESET => State::Reset,
            QueuePairState::INIT => State::Idle,
            QueuePairState::READY_TO_RECEIVE => State::Receiving,
            QueuePairState::READY_TO_SEND => State::Ready,
            QueuePairState::SEND_ERROR => State::SendFailed,
            _ => State::Failed,
        };
        let (first_sent, first_received) = (Some(context.next_send_psn()), Some(context.next_rcv_psn()));
        Ok(Attributes { state: Some(state), first_sent, first_received, ..self.attributes })
    }

    /// `given` are the new settings among `all`.
    async fn change(
        &mut self,
        control: &mut Control,
        states: (State, State),
        given: &Attributes,
        all: &Attributes,
    ) -> Result<(), Error> {
        let (number, (claim, pair)) = (self.number(), self.untyped.pair.claim_and_state());
        pair.adopt(control, all)?;
        let connection = match (self.transport, all.path) {
            (Transport::Datagram, _) | (_, None) => None,
            (_, Some(path)) => Some(pair.connection_of(path, all)?),
        };
        match states {
            (_, State::Reset) => return self.untyped.stop(control, &mut drop).await,
            (_, State::Failed) => control.run(ToError::default().set_qpn(number)).await?,
            (State::Reset, _) => {
                let mut command = pair.leave_reset(control);
                pair.amend(command.qpc_mut(), given);
                return control.run(&command).await;
            }
            (_, State::Idle) => {
                let mut command = InitToInit::default();
                *command.set_qpn(number).qpc_mut() = pair.transition();
                let fields = pair.amend(command.qpc_mut(), given);
                return control.run(command.set_opt_param_mask(fields)).await;
            }
            (_, State::Receiving) => {
                let mut command = pair.start_receiving(control, connection.as_ref());
                // This change always sets the delay.
                let fields = pair.amend(command.qpc_mut(), &Attributes { receiver_delay: None, ..*given });
                command.set_opt_param_mask(command.opt_param_mask() | fields);
                return pair.run_start_receiving(control, claim, &command).await;
            }
            (State::Receiving, _) => {
                let mut command = pair.start_sending(control, connection.as_ref());
                let fields = pair.amend(command.qpc_mut(), given);
                control.run(command.set_opt_param_mask(fields)).await?;
            }
            (from, _) => {
                let mut context = pair.transition();
                let fields = pair.amend(&mut context, given);
                if from == State::SendFailed {
                    let mut command = SendErrorToSending::default();
                    *command.set_qpn(number).set_opt_param_mask(fields).qpc_mut() = context;
                    control.run(&command).await?;
                } else {
                    let mut command = SendingToSending::default();
                    *command.set_qpn(number).set_opt_param_mask(fields).qpc_mut() = context;
                    control.run(&command).await?;
                }
            }
        }
        pair.sends.open();
        Ok(())
    }
}

impl Pair {
    /// Takes the settings that the commands are made from. Each change starts with this, so a failed one leaves none.
    fn adopt(&mut self, control: &Control, all: &Attributes) -> Result<(), Error> {
        let general = &control.info.general;
        let at_most = |setting, value: Option<u8>, most: u8| {
            Error::check_range(setting, value.unwrap_or(0).into(), 0, most.into()).map(|value| value as u8)
        };
        let partitions = if self.source.roce { 1 } else { 128 << general.pkey_table_size().min(5) };
        let partition_index = all.partition_index.unwrap_or(0);
        Error::check_range("the index of a P_Key", partition_index.into(), 0, partitions - 1)?;
        Error::check_range("the port", all.port.unwrap_or(PORT).into(), PORT.into(), PORT.into())?;
        let settings = &mut self.settings;
        settings.reads.0 =
            at_most("the reads under way", all.reads, 1 << general.log_max_ra_req_qp().min(7))?;
        self.endpoint.reads =
            at_most("the reads answered", all.answered_reads, 1 << general.log_max_ra_res_qp().min(7))?;
        settings.timeout = at_most("the code of a timeout", all.timeout, 31)?;
        settings.receiver_delay = at_most("the code of an RNR delay", all.receiver_delay, 31)?;
        settings.retries = at_most("the number of retries", all.retries, 7)?;
        settings.receiver_retries = Some(at_most("the number of RNR retries", all.receiver_retries, 7)?);
        settings.chosen = (true, true);
        settings.access = match all.access.unwrap_or(Access::LOCAL_READ) {
            // As in Linux, a queue pair that has no room for reads allows none.
            access if all.answered_reads.is_some_and(|reads| reads != 0) => access,
            access if access.contains(Access::REMOTE_WRITE) => Access::REMOTE_WRITE,
            _ => Access::LOCAL_READ,
        };
        (settings.queue_key, self.source.partition_index) = (all.queue_key.unwrap_or(0), partition_index);
        self.endpoint.first_packet = all.first_sent.unwrap_or(0) & SEQUENCE_MASK;
        Ok(())
    }

    fn connection_of(&self, mut path: Path, all: &Attributes) -> Result<Connection, Error> {
        (path.peer.queue_pair, path.peer.mtu) = (all.peer.unwrap_or(0), all.mtu.unwrap_or(0));
        (path.peer.first_packet, path.peer.reads) =
            (all.first_received.unwrap_or(0) & SEQUENCE_MASK, u8::MAX);
        path.patience = Patience::NONE;
        self.connection(&path.with_path_bits_only(&self.source))
    }

    /// Writes the optional fields that were given, and returns the mask that selects them.
    fn amend(&self, context: &mut QueuePairContext, given: &Attributes) -> OptionalFields {
        let mut fields = OptionalFields(0);
        if given.access.is_some() {
            self.grant(context);
            fields = fields | OptionalFields::REMOTE_WRITE;
            if self.settings.answers() {
                fields = fields | OptionalFields::REMOTE_READ | OptionalFields::REMOTE_ATOMIC;
            }
        }
        if let Some(index) = given.partition_index {
            context.primary_address_path_mut().set_pkey_index(index);
            fields = fields | OptionalFields::PKEY_INDEX;
        }
        if let Some(port) = given.port {
            context.primary_address_path_mut().set_vhca_port_num(port);
            fields = fields | OptionalFields::PORT;
        }
        if let Some(key) = given.queue_key {
            size_for_datagrams(context.set_q_key(key));
            fields = fields | OptionalFields::Q_KEY;
        }
        if let Some(delay) = given.receiver_delay {
            context.set_min_rnr_nak(delay);
            fields = fields | OptionalFields::RNR_TIMEOUT;
        }
        fields
    }
}
