//! Creating the card's objects for a receive queue: an RQ and a TIR for each input, and for several an RMP.

use mlx_regs::Opcode;
use mlx_regs::receive_pool::{CreateReceivePool, DestroyReceivePool, ReceivePoolState};
use mlx_regs::work_queue::{
    CreateReceiveQueue, DestroyReceiveQueue, QueueState, WorkQueueContext, WorkQueueType,
};
use mlx_regs::work_request::SEGMENT_SIZE;

use super::ring::{Input, ReceiveRing};
use super::{ReceiveConfig, ReceiveQueue, Receiver, merge, reorder};
use crate::device::{
    Control, Creating, Field, Kind, Mishap, Owner, Recovery, field, refers, timestamp_format,
};
use crate::dma::{Lease, Loans, Pool, PrivateSlice};
use crate::ethernet::steering::interface;
use crate::ethernet::work_queue::{Direction, describe_ring, prepare_completions, queue_id};
use crate::ethernet::{Target, loopback};
use crate::hal::Hal;
use crate::port::mtu;
use crate::queue::Reporter;
use crate::{Device, Error, Event};

const RING_TYPE: Field = field::<CreateReceiveQueue>("ctx.mem_rq_type");
const OWN_RING: u8 = 0;
const SHARED_RING: u8 = 1;

pub(super) static RECEIVE_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroyReceiveQueue::default().set_rqn(it.number)),
    Recovery::Rebuilt(&[
        refers::<CreateReceiveQueue>("ctx.cqn", Opcode::CREATE_CQ),
        refers::<CreateReceiveQueue>("ctx.counter_set_id", Opcode::ALLOC_Q_COUNTER),
        refers::<CreateReceiveQueue>("ctx.wq.pd", Opcode::ALLOC_PD).when(RING_TYPE, OWN_RING),
        refers::<CreateReceiveQueue>("ctx.rmpn", Opcode::CREATE_RMP).when(RING_TYPE, SHARED_RING),
    ]),
)
.keeping(&[
    field::<CreateReceiveQueue>("ctx.cqn"),
    field::<CreateReceiveQueue>("ctx.user_index"),
    field::<CreateReceiveQueue>("ctx.rmpn"),
    RING_TYPE,
])
.failing(|it, mishap| {
    let [_, _, pool, ring_type, ..] = it.kept;
    let is_its_pool = ring_type == SHARED_RING.into() && mishap == Mishap::ReceivePool(pool);
    (mishap == Mishap::ReceiveQueue(it.number) || is_its_pool)
        .then_some(Event::QueueFailed { queue: queue_id(it) })
});

static RECEIVE_POOL: Kind = Kind::new(
    |control, it| control.run(DestroyReceivePool::default().set_rmpn(it.number)),
    Recovery::Rebuilt(&[refers::<CreateReceivePool>("ctx.wq.pd", Opcode::ALLOC_PD)]),
);

impl<H: Hal> Device<H> {
    /// Creates a queue that receives into buffers of `pool`, and fills its ring from there.
    ///
    /// Nothing arrives until the device is told to [`steer`](Self::steer) frames to it.
    pub fn create_receive_queue<'a>(
        &'a mut self,
        pool: &Pool,
        config: ReceiveConfig<'_>,
    ) -> impl Future<Output = Result<ReceiveQueue<H>, Error>> + use<'a, H> {
        let (pool, (config, reporter)) = (pool.clone(), config.detach());
        async move {
            let control = self.control().await;
            let mut state = prepare(control, &pool, &config, reporter)?;
            let (claim, Receiver { ring, .. }) = state.claim_and_state();
            control.start_completions(claim.into(), &mut ring.completions).await?;
            ring.input = start_input(control, claim.into(), ring, &config, None).await?;
            self.fill(state)
        }
    }

    /// Creates a receive queue with several inputs, up to 256, that draw on one ring of buffers.
    ///
    /// Each [input](ReceiveQueue::input) is a queue of the card's own, to be steered to and hashed over,
    /// but an idle one ties up no buffers. [`ReceiveInfo::input`](crate::dma::ReceiveInfo::input) tells
    /// which one a frame came by.
    #[doc(alias = "RMP")]
    pub fn create_shared_receive_queue<'a>(
        &'a mut self,
        pool: &Pool,
        config: ReceiveConfig<'_>,
        inputs: usize,
    ) -> impl Future<Output = Result<ReceiveQueue<H>, Error>> + use<'a, H> {
        let (pool, (config, reporter)) = (pool.clone(), config.detach());
        async move {
            let general = &self.info().general;
            Error::require(
                general.mem_rq_rmp() && general.basic_cyclic_rcv_wqe(),
                "shared receive rings (mem_rq_rmp)",
            )?;
            Error::require(general.cqe_version() == 1, "completions that name their queue (cqe_version)")?;
            Error::check_range("the inputs of a receive queue", inputs, 1, 256)?;
            let is_plain = config.striding.is_none() && config.compress.is_none();
            Error::ensure(is_plain, "a shared ring goes with neither striding nor compress")?;
            let control = self.control().await;
            let mut state = prepare(control, &pool, &config, reporter)?;
            let mut more = PrivateSlice::filled(&control.platform, inputs - 1, Input::default())?;
            let (claim, Receiver { ring, .. }) = state.claim_and_state();
            control.start_completions(claim.into(), &mut ring.completions).await?;
            let shared = create_pool(control, claim.into(), ring, &config).await?.number;
            ring.input = start_input(control, claim.into(), ring, &config, Some((shared, 0))).await?;
            for (input, index) in more.iter_mut().zip(1..=u8::MAX) {
                *input = start_input(control, claim.into(), ring, &config, Some((shared, index))).await?;
            }
            ring.more_inputs = Some(more);
            ring.arrange = Some(reorder::oldest_first);
            self.fill(state)
        }
    }

    fn fill(&self, state: Lease<Receiver>) -> Result<ReceiveQueue<H>, Error> {
        let mut queue = ReceiveQueue { state, hal: self.hal.clone() };
        queue.refill(&mut queue.pool().burst(1)?)?;
        Ok(queue)
    }
}

impl<H: Hal> ReceiveQueue<H> {
    /// One of the queue's inputs, to steer frames to. Every queue has input 0, which is also where frames
    /// go that are steered to the queue itself.
    pub fn input(&self, index: usize) -> Option<Target> {
        let ring = &self.state.ring;
        let input = if index == 0 { ring.input } else { *ring.more_inputs.as_ref()?.get(index - 1)? };
        Some(self.target(input))
    }

    fn target(&self, Input { queue, interface }: Input) -> Target {
        Target { keep: self.state.another_use(), queue, interface, options: self.state.ring.options }
    }
}

impl<H: Hal> From<&ReceiveQueue<H>> for Target {
    fn from(queue: &ReceiveQueue<H>) -> Self {
        queue.target(queue.state.ring.input)
    }
}

#[inline(never)] // Or its caller's frame would hold the queue's state while the card is brought up.
fn prepare(
    control: &Control,
    pool: &Pool,
    config: &ReceiveConfig<'_>,
    reporter: Reporter,
) -> Result<Lease<Receiver>, Error> {
    control.info.require_ethernet()?;
    config.check(&control.info, matches!(reporter, Reporter::Shared(_)))?;
    let buffers = config.longest_frame(mtu::of(control)).div_ceil(pool.buffer_size());
    let most = (usize::from(control.info.general.max_wqe_sz_rq()) / SEGMENT_SIZE)
        .checked_ilog2()
        .map_or(0, |log| 1 << log);
    if let Some((longest, _)) = config.lro {
        merge::check(&control.info, pool, longest)?;
    }
    Error::check_range("the pool buffers that one received frame takes", buffers, 1, most)?;
    // A queue that cannot hold one frame would stay silent for ever.
    Error::check_range("the buffers in a receive queue's pool", pool.capacity(), buffers, u32::MAX as usize)?;
    let (frames, entries) = (config.frames(buffers), config.completions(buffers));
    let completions = prepare_completions(control, "a receive queue's depth", frames, entries, reporter)?;
    let mut ring = ReceiveRing::new(control, pool, config, buffers, completions)?;
    config.setups().into_iter().flatten().try_for_each(|setup| setup(control, pool, config, &mut ring))?;
    let loans = Loans::new(&control.platform, pool, ring.depth as usize)?;
    Lease::new(&control.platform, Receiver { ring, loans })
}

/// Makes an RQ that frames can be steered to. `shared` is the RMP, and the index of the input on it.
async fn start_input(
    control: &mut Control,
    owner: Owner<'_>,
    ring: &mut ReceiveRing,
    config: &ReceiveConfig<'_>,
    shared: Option<(u32, u8)>,
) -> Result<Input, Error> {
    let queue = create_queue(control, owner, ring, config, shared).await?;
    Direction::Receive.change_state(control, queue.number, QueueState::RESET, QueueState::READY).await?;
    let interface =
        interface::create(control, owner, ring.options, &|context| _ = context.set_inline_rqn(queue.number))
            .await?;
    if ring.options.accept_own_frames && crate::port::link::has_local_loopback_switch(control) {
        loopback::want_own_frames(control, owner).await?;
    }
    Ok(Input { queue: queue.id, interface: interface.id })
}

/// Buffers start and end within cache lines of their own, so padding overwrites no other frame.
fn describe(
    control: &Control,
    context: &mut WorkQueueContext,
    ring: &ReceiveRing,
    config: &ReceiveConfig<'_>,
) {
    context.set_end_padding_mode(config.end_padding.into());
    describe_ring(control, context, &ring.memory, ring.depth, ring.stride() * SEGMENT_SIZE);
    if let Some(striding) = &ring.striding {
        context.set_wq_type(WorkQueueType::CYCLIC_STRIDING_RQ).set_log_wqe_stride_size(striding.log_scale);
    }
}

#[inline(never)]
fn create_queue<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    ring: &ReceiveRing,
    config: &ReceiveConfig<'_>,
    shared: Option<(u32, u8)>,
) -> Creating<'a> {
    let (mut command, completions) = (CreateReceiveQueue::default(), &ring.completions);
    let context = command.ctx_mut().set_cqn(completions.id().completion_queue());
    context.set_user_index(completions.user_index() | shared.map_or(0, |(_, index)| index.into()));
    // `vsd` turns stripping off.
    context.set_vsd(!config.strip_vlan).set_counter_set_id(control.common.queue_counters);
    context.set_ts_format(timestamp_format(control.info.general.rq_ts_format()));
    if let Some((pool, _)) = shared {
        // One input that fails must not flush the buffers of all.
        context.set_mem_rq_type(SHARED_RING).set_rmpn(pool);
        return control.create(&RECEIVE_QUEUE, owner, &command);
    }
    describe(control, context.set_flush_in_error_en(true).wq_mut(), ring, config);
    control.create_queue(&RECEIVE_QUEUE, owner, &command, &ring.memory)
}

fn create_pool<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    ring: &ReceiveRing,
    config: &ReceiveConfig<'_>,
) -> Creating<'a> {
    let mut command = CreateReceivePool::default();
    let context = command.ctx_mut().set_state(ReceivePoolState::READY).set_basic_cyclic_rcv_wqe(true);
    describe(control, context.wq_mut(), ring, config);
    control.create_queue(&RECEIVE_POOL, owner, &command, &ring.memory)
}
