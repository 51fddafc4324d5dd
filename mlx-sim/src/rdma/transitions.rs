//! The commands that move a queue pair between states, and which fields each one takes.
//!
//! A transition reads only its own fields and those that its mask selects, so a driver that sets a field in
//! the wrong one finds it unset. Source: Linux 6.12, mlx5_ib's `qp.c`, and the verbs that it implements.

use mlx_regs::Status;
use mlx_regs::address::AddressPath;
use mlx_regs::queue_pair::{
    AtomicMode, InitToInit, InitToReceiving, MigrationState, OptionalFields as Fields, PathMtu,
    QueuePairContext, QueuePairState as State, ReceivingToSending, ResetToInit, SendErrorToSending,
    SendingToSending, Service, ToError, ToReset,
};

use super::queue_pair::{QueuePair, is_connected, needs};
use super::requester::Requester;
use super::responder::Responder;
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, refuse};
use crate::model::Model;

const RIGHTS: u32 = Fields::REMOTE_READ.0 | Fields::REMOTE_WRITE.0 | Fields::REMOTE_ATOMIC.0;
const KEYS: u32 = Fields::PKEY_INDEX.0 | Fields::Q_KEY.0;
const MIGRATION: u32 = Fields::ALTERNATE_PATH.0 | Fields::MIGRATION_STATE.0;
const WHILE_RUNNING: u32 = RIGHTS | Fields::Q_KEY.0 | Fields::RNR_TIMEOUT.0 | MIGRATION;

fn copy_selected(context: &mut QueuePairContext, wanted: &QueuePairContext, mask: u32) {
    let (selected, path) = (|field: Fields| mask & field.0 != 0, wanted.primary_address_path());
    if selected(Fields::REMOTE_READ) {
        context.set_rre(wanted.rre());
    }
    if selected(Fields::REMOTE_WRITE) {
        context.set_rwe(wanted.rwe());
    }
    if selected(Fields::REMOTE_ATOMIC) {
        context.set_rae(wanted.rae()).set_atomic_mode(wanted.atomic_mode());
    }
    if selected(Fields::PKEY_INDEX) {
        context.primary_address_path_mut().set_pkey_index(path.pkey_index());
    }
    if selected(Fields::PORT) {
        context.primary_address_path_mut().set_vhca_port_num(path.vhca_port_num());
    }
    if selected(Fields::Q_KEY) {
        context.set_q_key(wanted.q_key());
    }
    if selected(Fields::RNR_TIMEOUT) {
        context.set_min_rnr_nak(wanted.min_rnr_nak());
    }
}

/// Runs one of the commands that carry a context. They differ in their type alone.
macro_rules! transition {
    ($model:ident, $call:ident, $from:ident => $to:ident, $optional:expr, $required:expr) => {{
        let (input, states) = ($call.input, (State::$from, State::$to));
        ensure(
            input.opt_param_mask().0 & !($optional) == 0,
            "the mask selects a field that cannot change now",
        )?;
        $model.change_pair(input.qpn(), states, input.qpc(), input.opt_param_mask().0, $required)
    }};
}

type Required = fn(&Model, &mut QueuePairContext, &QueuePairContext) -> Outcome;

impl Model {
    fn change_pair(
        &mut self,
        number: u32,
        (from, to): (State, State),
        wanted: &QueuePairContext,
        mask: u32,
        required: Required,
    ) -> Outcome {
        existing(self.with_pair(number, |model, pair| {
            let mut context = pair.context;
            if context.state() != from {
                return refuse(
                    Status::BAD_QUEUE_PAIR_STATE,
                    "the queue pair is not in the state that the command leaves",
                );
            }
            required(model, &mut context, wanted)?;
            copy_selected(&mut context, wanted, mask);
            model.take_alternate(&mut context, wanted, mask)?;
            model.check_settings(&context)?;
            model.function.objects.ledger.set_needs(pair.object(), needs(&context))?;
            let was_armed = pair.context.pm_state() == MigrationState::ARMED;
            pair.context = *context.set_state(to);
            if was_armed && context.pm_state() == MigrationState::MIGRATED {
                model.migrate(pair);
            }
            match (from, to) {
                (State::INIT, State::READY_TO_RECEIVE) => pair.responder.expected = context.next_rcv_psn(),
                (State::READY_TO_RECEIVE, State::READY_TO_SEND) => pair.requester.start(&context),
                _ => {}
            }
            Ok(())
        }))?
    }

    pub(super) fn check_port_and_partition(&self, path: &AddressPath) -> Outcome {
        ensure(path.vhca_port_num() == 1, "the function's port is number 1")?;
        ensure(
            usize::from(path.pkey_index()) < self.partitions().len(),
            "the partition index is past the table",
        )
    }

    pub(super) fn check_path(&self, path: &AddressPath) -> Outcome {
        let rates = self.function.capabilities.general().stat_rate_support();
        ensure(
            path.stat_rate() == 0 || rates >> path.stat_rate() & 1 != 0,
            "the card cannot keep to this rate",
        )?;
        ensure(!path.fl(), "forced loopback is not modelled")?;
        self.route(path).map(drop).map_err(|reason| Refusal::new(Status::BAD_PARAMETER, reason))
    }

    fn check_settings(&self, context: &QueuePairContext) -> Outcome {
        self.check_port_and_partition(context.primary_address_path())?;
        // Linux sets these bits on other services too, where they mean nothing.
        let atomics = context.rae() && context.st() == Service::RELIABLE;
        let known_mode = context.atomic_mode() >= AtomicMode::STANDARD;
        ensure(!atomics || known_mode, "atomic operations are allowed, but no size of them is")
    }

    pub(crate) fn reset_to_init(&mut self, call: Call<ResetToInit>) -> Outcome {
        transition!(self, call, RESET => INIT, 0, |_, context, wanted| {
            copy_selected(context, wanted, RIGHTS | KEYS | Fields::PORT.0);
            ensure(wanted.pm_state() == MigrationState::MIGRATED, "a queue pair starts with one path")?;
            context.set_pm_state(MigrationState::MIGRATED);
            context.set_rlky(context.rlky() || wanted.rlky()).set_counter_set_id(wanted.counter_set_id());
            if context.pd() == 0 {
                context.set_pd(wanted.pd());
            }
            Ok(())
        })
    }

    pub(crate) fn init_to_init(&mut self, call: Call<InitToInit>) -> Outcome {
        transition!(self, call, INIT => INIT, RIGHTS | KEYS | Fields::PORT.0, |_, _, _| Ok(()))
    }

    pub(crate) fn init_to_receiving(&mut self, call: Call<InitToReceiving>) -> Outcome {
        transition!(self, call, INIT => READY_TO_RECEIVE, RIGHTS | KEYS | Fields::ALTERNATE_PATH.0, Self::take_peer)
    }

    fn take_peer(&self, context: &mut QueuePairContext, wanted: &QueuePairContext) -> Outcome {
        let general = self.function.capabilities.general();
        ensure((PathMtu::BYTES_256..=PathMtu::BYTES_4096).contains(&wanted.mtu()), "there is no such MTU")?;
        ensure(
            (1..=general.log_max_msg()).contains(&wanted.log_msg_max()),
            "the largest message is out of range",
        )?;
        context.set_mtu(wanted.mtu()).set_log_msg_max(wanted.log_msg_max());
        if !is_connected(context) {
            return Ok(());
        }
        ensure(
            wanted.log_rra_max() <= general.log_max_ra_res_qp(),
            "too many reads would be answered at once",
        )?;
        let (mut path, bound) = (*wanted.primary_address_path(), context.primary_address_path());
        ensure(path.vhca_port_num() == bound.vhca_port_num(), "the path is not on the queue pair's port")?;
        self.check_path(&path)?;
        *context.primary_address_path_mut() = *path.set_pkey_index(bound.pkey_index());
        context.set_remote_qpn(wanted.remote_qpn()).set_next_rcv_psn(wanted.next_rcv_psn());
        context.set_log_rra_max(wanted.log_rra_max()).set_min_rnr_nak(wanted.min_rnr_nak());
        Ok(())
    }

    pub(crate) fn receiving_to_sending(&mut self, call: Call<ReceivingToSending>) -> Outcome {
        transition!(self, call, READY_TO_RECEIVE => READY_TO_SEND, WHILE_RUNNING, |model, context, wanted| {
            let most_reads = model.function.capabilities.general().log_max_ra_req_qp();
            context.set_next_send_psn(wanted.next_send_psn()).set_log_sra_max(wanted.log_sra_max());
            context.set_retry_count(wanted.retry_count()).set_rnr_retry(wanted.rnr_retry());
            context.set_log_ack_req_freq(wanted.log_ack_req_freq());
            context.primary_address_path_mut().set_ack_timeout(wanted.primary_address_path().ack_timeout());
            ensure(wanted.log_sra_max() <= most_reads, "too many reads would be asked for at once")
        })
    }

    pub(crate) fn sending_to_sending(&mut self, call: Call<SendingToSending>) -> Outcome {
        transition!(self, call, READY_TO_SEND => READY_TO_SEND, WHILE_RUNNING, |_, _, _| Ok(()))
    }

    pub(crate) fn send_error_to_sending(&mut self, call: Call<SendErrorToSending>) -> Outcome {
        transition!(self, call, SEND_ERROR => READY_TO_SEND, WHILE_RUNNING & !MIGRATION, |_, _, _| Ok(()))
    }

    pub(crate) fn stop_queue_pair(&mut self, call: Call<ToError>) -> Outcome {
        existing(self.with_pair(call.input.qpn(), Self::fail_pair))
    }

    pub(crate) fn reset_queue_pair(&mut self, call: Call<ToReset>) -> Outcome {
        let objects = &mut self.function.objects;
        let pair: &mut QueuePair = existing(objects.rdma.pairs.get_mut(&call.input.qpn()))?;
        objects.ledger.set_needs(pair.object(), needs(&pair.created))?;
        (pair.context, pair.established) = (pair.created, false);
        (pair.requester, pair.responder) = (Requester::default(), Responder::default());
        pair.send.iter_mut().chain(&mut pair.receive).for_each(|ring| ring.consumed = 0);
        pair.receive.iter().for_each(|ring| drop(ring.footprint.take()));
        self.forget_work(call.input.qpn());
        Ok(())
    }
}
