//! Queue pairs: their rings, their doorbell, and what an error does to them.

use std::time::Duration;

use mlx_regs::Status;
use mlx_regs::completion::CompletionEntry;
use mlx_regs::event::{EventType, WorkQueueEvent};
use mlx_regs::queue_pair::{
    CreateQueuePair, DestroyQueuePair, QueryQueuePair, QueuePairContext, QueuePairState, ReceiveSource,
    Service,
};
use mlx_regs::work_queue::QueueState;
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment};
use zerocopy::IntoBytes;

use super::Rdma;
use super::cross_channel::uses_cross_channel;
use super::requester::Requester;
use super::responder::Responder;
use crate::datapath::{KeyUser, WorkQueue};
use crate::firmware::{Call, Outcome, ensure, existing, padded, refuse};
use crate::model::{Model, Work};
use crate::ring::{self, Ring, Storage};
use crate::{Direction, Object, ObjectKind, Violation};

/// How long a late card takes to start on a request. Assumed.
const FETCH_TIME: Duration = Duration::from_micros(30);
/// How often the card looks for new requests in the receive rings of failed queue pairs. Assumed.
const SWEEP_INTERVAL: Duration = Duration::from_micros(100);
/// The user index that asks for completions without one.
const NO_USER_INDEX: u32 = 0xff_ffff;

pub(super) struct QueuePair {
    pub(super) number: u32,
    pub(super) context: QueuePairContext,
    /// The context that a reset goes back to.
    pub(super) created: QueuePairContext,
    /// Its `consumed` counts the requests that have completed, since a card may read one again until then.
    pub(super) send: Option<WorkQueue>,
    pub(super) receive: Option<WorkQueue>,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// Whether a packet has come before the queue pair could send.
    pub(super) established: bool,
    /// When the next congestion notification may leave.
    pub(super) quiet_until: Duration,
}

impl QueuePair {
    pub(super) fn object(&self) -> Object {
        ObjectKind::QueuePair.numbered(self.number)
    }

    pub(super) fn user(&self) -> KeyUser {
        KeyUser { domain: self.context.pd(), queue: self.number, reserved_key: self.context.rlky() }
    }

    pub(super) fn is_reliable(&self) -> bool {
        matches!(self.context.st(), Service::RELIABLE | Service::EXTENDED_RELIABLE)
    }

    pub(super) fn is_connected(&self) -> bool {
        is_connected(&self.context)
    }

    /// The service that its packets belong to.
    pub(super) fn wire_service(&self) -> Option<Service> {
        match self.context.st() {
            Service::REGISTRATION => None,
            Service::SUBNET_MANAGEMENT | Service::GENERAL_MANAGEMENT => Some(Service::DATAGRAM),
            service => Some(service),
        }
    }

    pub(super) fn receives(&self) -> bool {
        (QueuePairState::READY_TO_RECEIVE..=QueuePairState::SEND_ERROR).contains(&self.context.state())
    }

    /// The most payload in one packet.
    pub(super) fn mtu(&self) -> usize {
        128 << self.context.mtu().0
    }

    /// How many packets carry a message.
    pub(super) fn packets(&self, length: u32) -> u32 {
        length.div_ceil(self.mtu() as u32).max(1)
    }

    pub(super) fn shared_queue(&self) -> Option<u32> {
        self.responder.target.map(|target| target.0).or(shared_queue(&self.context))
    }

    /// The completion queue of its receive requests, and the user index that they carry.
    pub(super) fn receive_completions(&self) -> (u32, u32) {
        match &self.responder.target {
            Some((_, queue)) => (queue.cqn(), queue.user_index()),
            None => (self.context.cqn_rcv(), self.context.user_index()),
        }
    }

    /// Whose keys the peer may use.
    pub(super) fn remote_user(&self) -> KeyUser {
        KeyUser {
            domain: self.responder.target.map_or(self.context.pd(), |(_, queue)| queue.pd()),
            ..self.user()
        }
    }
}

pub(super) fn is_connected(context: &QueuePairContext) -> bool {
    matches!(context.st(), Service::RELIABLE | Service::UNRELIABLE | Service::EXTENDED_RELIABLE)
}

fn shared_queue(context: &QueuePairContext) -> Option<u32> {
    let fixed = context.rq_type() == ReceiveSource::SHARED && context.st() != Service::EXTENDED_RELIABLE;
    fixed.then(|| context.srqn_rmpn_xrqn())
}

/// The objects that a queue pair uses. Linux names the domain of its registration queue only later.
pub(super) fn needs(context: &QueuePairContext) -> Vec<Object> {
    let (receives, unbound) = (
        context.rq_type() != ReceiveSource::NONE,
        context.st() == Service::REGISTRATION && context.pd() == 0,
    );
    let needs = [
        (!context.no_sq()).then(|| ObjectKind::DoorbellPage.numbered(context.uar_page())),
        (context.st() == Service::EXTENDED_RELIABLE)
            .then(|| ObjectKind::ExtendedDomain.numbered(context.xrcd())),
        (!unbound).then(|| ObjectKind::ProtectionDomain.numbered(context.pd())),
        (!context.no_sq()).then(|| ObjectKind::CompletionQueue.numbered(context.cqn_snd())),
        receives.then(|| ObjectKind::CompletionQueue.numbered(context.cqn_rcv())),
        shared_queue(context).map(|number| ObjectKind::ReceivePool.numbered(number)),
        (context.counter_set_id() != 0).then(|| ObjectKind::QueueCounters.numbered(context.counter_set_id())),
    ];
    needs.into_iter().flatten().collect()
}

impl Rdma {
    pub(crate) fn has_pair(&self, number: u32) -> bool {
        self.pairs.contains_key(&number)
    }

    /// The queue pair that a packet's destination means. Firmware numbers the two for management like any other.
    pub(super) fn addressed(&self, destination: u32) -> Option<u32> {
        match destination {
            0 => self.special(Service::SUBNET_MANAGEMENT),
            1 => self.special(Service::GENERAL_MANAGEMENT),
            number => self.has_pair(number).then_some(number),
        }
    }

    fn special(&self, service: Service) -> Option<u32> {
        self.pairs.values().find(|pair| pair.context.st() == service).map(|pair| pair.number)
    }
}

impl Model {
    fn check_new_pair(&self, context: &QueuePairContext) -> Outcome {
        let (general, rdma) = (self.function.capabilities.general(), &self.function.objects.rdma);
        let available = match context.st() {
            Service::RELIABLE => general.rc(),
            Service::UNRELIABLE => general.uc(),
            Service::EXTENDED_RELIABLE => general.xrc() && context.rq_type() == ReceiveSource::SHARED,
            Service::DATAGRAM | Service::REGISTRATION => general.ud(),
            Service::SUBNET_MANAGEMENT => self.infiniband.is_some() && rdma.special(context.st()).is_none(),
            Service::GENERAL_MANAGEMENT => rdma.special(context.st()).is_none(),
            _ => false,
        };
        ensure(available, "the function has no such service, or no more of it")?;
        ensure(context.state() == QueuePairState::RESET, "a queue pair starts in the reset state")?;
        ensure(general.cd() || !uses_cross_channel(context), "the function has no cross-channel requests")?;
        ensure(
            !context.wq_signature()
                && context.offload_type() | context.ulp_stateless_offload_mode() == 0
                && (context.deth_sqpn() == 0 || general.set_deth_sqpn() && context.st() == Service::DATAGRAM),
            "this kind of queue pair is not modelled",
        )?;
        // A card that may put data inside completions need not do so.
        ensure(
            general.sctr_data_cqe() || context.cs_req() | context.cs_res() == 0,
            "completions cannot hold data",
        )?;
        ensure(
            context.log_sq_size().max(context.log_rq_size()) <= general.log_max_qp_sz(),
            "a ring is too large",
        )?;
        match context.rq_type() {
            ReceiveSource::OWN_RING => {
                let stride = 16 << context.log_rq_stride();
                ensure(stride <= usize::from(general.max_wqe_sz_rq()), "the receive requests are too large")?;
                let aligned = context.no_sq() || stride << context.log_rq_size() >= BLOCK_SIZE;
                ensure(aligned, "the receive ring is so small that the send ring after it is misaligned")
            }
            ReceiveSource::SHARED => existing(rdma.shared_queues.get(&context.srqn_rmpn_xrqn())).map(drop),
            source => ensure(source == ReceiveSource::NONE, "there is no such source of receive requests"),
        }
    }

    pub(crate) fn create_queue_pair(&mut self, call: Call<CreateQueuePair>) -> Outcome {
        let context = *call.input.qpc();
        ensure(
            call.input.input_qpn() == 0 && !call.input.wq_umem_valid(),
            "firmware numbers and maps the queue pair",
        )?;
        self.check_new_pair(&context)?;
        let own_ring = context.rq_type() == ReceiveSource::OWN_RING;
        let record = (own_ring || !context.no_sq())
            .then(|| ring::record(&mut self.bus, context.dbr_addr()))
            .transpose()?;
        let mut storage = Storage::new(call.list, context.log_page_size(), context.page_offset());
        let mut ring = |wanted: bool, log_entries, log_stride| {
            wanted.then(|| storage.ring(&mut self.bus, log_entries, log_stride, Direction::Read)).transpose()
        };
        let receive = ring(own_ring, context.log_rq_size(), context.log_rq_stride() + 4)?;
        let send = ring(!context.no_sq(), context.log_sq_size(), BLOCK_SIZE.ilog2() as u8)?;

        let (objects, limit) =
            (&mut self.function.objects, 1 << self.function.capabilities.general().log_max_qp());
        let number = objects.ledger.create(ObjectKind::QueuePair, limit, needs(&context))?;
        let object = ObjectKind::QueuePair.numbered(number);
        objects.ledger.hold(object, receive.iter().chain(&send).flat_map(Ring::memory).chain(record));
        let end_of_list = self.options.ethernet.end_of_list_key;
        let work = |ring| WorkQueue {
            object,
            ring,
            record: context.dbr_addr(),
            domain: context.pd(),
            reserved_key: context.rlky(),
            end_of_list,
            state: QueueState::READY,
            consumed: 0,
            footprint: None.into(),
        };
        let pair = QueuePair {
            number,
            context,
            created: context,
            send: send.map(work),
            receive: receive.map(work),
            requester: Requester::default(),
            responder: Responder::default(),
            established: false,
            quiet_until: Duration::ZERO,
        };
        objects.rdma.pairs.insert(number, Box::new(pair));
        call.reply.set_qpn(number);
        Ok(())
    }

    pub(crate) fn query_queue_pair(&mut self, call: Call<QueryQueuePair>) -> Outcome {
        let pair = existing(self.function.objects.rdma.pairs.get(&call.input.qpn()))?;
        let consumed = |ring: &Option<WorkQueue>| ring.as_ref().map_or(0, |ring| ring.consumed);
        let context = call.reply.qpc_mut();
        *context = pair.context;
        context.set_next_send_psn(pair.requester.next as u32).set_next_rcv_psn(pair.responder.expected);
        context
            .set_hw_sq_wqebb_counter(consumed(&pair.send))
            .set_sw_sq_wqebb_counter(pair.requester.posted.until);
        context.set_hw_rq_counter(consumed(&pair.receive).into());
        Ok(())
    }

    pub(crate) fn destroy_queue_pair(&mut self, call: Call<DestroyQueuePair>) -> Outcome {
        let (number, objects) = (call.input.qpn(), &mut self.function.objects);
        // Assumed, from Linux detaching first.
        if objects.rdma.groups.values().any(|members| members.contains(&number)) {
            return refuse(Status::BAD_RESOURCE_STATE, "the queue pair is still in a multicast group");
        }
        objects.ledger.destroy(ObjectKind::QueuePair.numbered(number))?;
        objects.rdma.pairs.remove(&number);
        self.forget_work(number);
        Ok(())
    }

    pub(super) fn forget_work(&mut self, number: u32) {
        self.function.objects.rdma.failed.remove(&number);
        self.cancel(
            |work| matches!(work, Work::Fetch { pair, .. } | Work::Transport { pair } | Work::Drain { pair } if *pair == number),
        );
    }

    /// Lends a queue pair beside the rest of the card. Packets that it sends to itself wait meanwhile.
    pub(super) fn with_pair<T>(
        &mut self,
        number: u32,
        act: impl FnOnce(&mut Self, &mut QueuePair) -> T,
    ) -> Option<T> {
        let mut pair = self.function.objects.rdma.pairs.remove(&number)?;
        let result = act(self, &mut pair);
        self.function.objects.rdma.pairs.insert(number, pair);
        Some(result)
    }

    /// `written` is the start of the last request posted: eight bytes, or more through BlueFlame.
    pub(crate) fn ring_queue_pair(&mut self, page: u32, written: &[u8]) {
        let number = padded::<ControlSegment>(written).queue_number();
        let Some(pair) = self.function.objects.rdma.pairs.get_mut(&number) else { return };
        let has_doorbell = pair.context.uar_page() == page && !pair.context.cd_slave_send();
        let Some(ring) = pair.send.as_ref().filter(|_| has_doorbell) else {
            return self.bus.violate(Violation::StrayDoorbell { queue: pair.object(), page });
        };
        if pair.context.state() < QueuePairState::READY_TO_SEND {
            return self.bus.violate(Violation::QueueNotReady { queue: pair.object() });
        }
        match pair.requester.posted.announce(ring, &mut self.bus, written) {
            Some(until) if self.options.firmware.late => {
                self.schedule(FETCH_TIME, Work::Fetch { pair: number, until })
            }
            Some(until) => self.fetch_requests(number, until),
            None => {}
        }
    }

    pub(crate) fn fetch_requests(&mut self, number: u32, until: u16) {
        self.with_pair(number, |model, pair| {
            pair.requester.released = until;
            model.run_requester(pair);
        });
        self.deliver_looped();
    }

    /// Puts a queue pair in the error state, and flushes its requests.
    pub(super) fn fail_pair(&mut self, pair: &mut QueuePair) {
        let was_failed = pair.context.state() == QueuePairState::ERROR;
        pair.context.set_state(QueuePairState::ERROR);
        self.flush_requests(pair);
        if shared_queue(&pair.context).is_none() {
            self.flush_receives(pair);
            self.function.objects.rdma.failed.extend(pair.receive.as_ref().map(|_| pair.number));
        } else if !was_failed {
            match self.options.rdma.shared_flush_time {
                Duration::ZERO => self.leave_shared_queue(pair),
                time => self.schedule(time, Work::Drain { pair: pair.number }),
            }
        }
    }

    fn leave_shared_queue(&mut self, pair: &mut QueuePair) {
        self.flush_receives(pair);
        self.raise_queue_event(EventType::LAST_REQUEST_REACHED, pair.number);
    }

    pub(crate) fn drain_pair(&mut self, number: u32) {
        self.with_pair(number, Self::leave_shared_queue);
    }

    /// Fails a queue pair through no fault of the driver's, and returns whether it exists.
    pub(crate) fn abandon_pair(&mut self, number: u32) -> bool {
        let abandon = |model: &mut Self, pair: &mut QueuePair| {
            model.raise_queue_event(EventType::WORK_QUEUE_CATASTROPHE, number);
            model.fail_pair(pair);
        };
        self.with_pair(number, abandon).is_some()
    }

    /// Flushes the receive requests that were posted after an error, for which no doorbell rings.
    pub(crate) fn sweep_failed_pairs(&mut self) {
        let rdma = &mut self.function.objects.rdma;
        if rdma.failed.is_empty() || self.now < rdma.next_sweep || !self.bus.master {
            return;
        }
        rdma.next_sweep = self.now.saturating_add(SWEEP_INTERVAL);
        for number in rdma.failed.clone() {
            self.with_pair(number, Self::flush_receives);
        }
    }

    pub(super) fn raise_queue_event(&mut self, kind: EventType, number: u32) {
        let mut event = WorkQueueEvent::ZERO;
        event.set_qp_srq_n(number);
        self.raise_event(kind, 0, event.as_bytes());
    }

    /// Completes the request at `index` of one of a queue pair's rings.
    pub(super) fn complete_for(
        &mut self,
        pair: &QueuePair,
        (queue, user_index): (u32, u32),
        index: u16,
        mut entry: CompletionEntry,
    ) {
        let indexed = self.function.capabilities.general().cqe_version() == 1;
        let user_index = Some(user_index).filter(|&index| indexed && index != NO_USER_INDEX);
        entry.set_user_index(user_index.or(pair.shared_queue()).unwrap_or(0));
        entry.set_qpn(pair.number).set_wqe_counter(index);
        self.complete(queue, entry);
        self.wake_waiting(queue);
    }
}
