//! Creating the card's objects for a send queue: an SQ, and a TIS for each priority.

use mlx_regs::Opcode;
use mlx_regs::capability::InlineRequirement;
use mlx_regs::work_queue::{
    CreateSendInterface, CreateSendQueue, DestroySendInterface, DestroySendQueue, QueueState,
};
use mlx_regs::work_request::BLOCK_SIZE;

use super::packing::MultiPacket;
use super::{SendConfig, SendQueue, Sender};
use crate::device::{Control, Creating, Kind, Mishap, Owner, Recovery, field, refers, timestamp_format};
use crate::dma::{Claim, Lease, Pool};
use crate::ethernet::loopback;
use crate::ethernet::work_queue::{Direction, describe_ring, prepare_completions, queue_id};
use crate::hal::Hal;
use crate::queue::Reporter;
use crate::{Device, Error, Event};

/// It lasts until teardown, for all queues of its priority.
static SEND_INTERFACE: Kind = Kind::new(
    |control, it| control.run(DestroySendInterface::default().set_tisn(it.number)),
    Recovery::Rebuilt(&[refers::<CreateSendInterface>(
        "ctx.transport_domain",
        Opcode::ALLOC_TRANSPORT_DOMAIN,
    )]),
)
.keeping(&[field::<CreateSendInterface>("ctx.prio")]);

pub(super) static SEND_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroySendQueue::default().set_sqn(it.number)),
    Recovery::Rebuilt(&[
        refers::<CreateSendQueue>("ctx.cqn", Opcode::CREATE_CQ),
        refers::<CreateSendQueue>("ctx.tis_num_0", Opcode::CREATE_TIS),
        refers::<CreateSendQueue>("ctx.wq.pd", Opcode::ALLOC_PD),
        refers::<CreateSendQueue>("ctx.wq.uar_page", Opcode::ALLOC_UAR),
    ]),
)
.keeping(&[field::<CreateSendQueue>("ctx.cqn"), field::<CreateSendQueue>("ctx.user_index")])
.failing(|it, mishap| {
    (mishap == Mishap::SendQueue(it.number)).then_some(Event::QueueFailed { queue: queue_id(it) })
});

impl<H: Hal> Device<H> {
    /// Creates a queue that sends frames of `pool`.
    pub fn create_send_queue<'a>(
        &'a mut self,
        pool: &Pool,
        config: SendConfig<'_>,
    ) -> impl Future<Output = Result<SendQueue<H>, Error>> + use<'a, H> {
        let (pool, (config, reporter)) = (pool.clone(), config.detach());
        async move {
            let control = self.control().await;
            let mut state = prepare(control, &pool, &config, reporter)?;
            let (claim, sender) = state.claim_and_state();
            control.start_completions(claim.into(), &mut sender.completions).await?;
            // An Ethernet priority is the field's upper three bits.
            let priority = config.priority << 1;
            let found =
                control.objects(&SEND_INTERFACE).find(|it| it.kept[0] == priority.into()).map(|it| it.number);
            let interface = match found {
                Some(number) => number,
                None => create_interface(control, priority).await?.number,
            };
            let number = create_queue(control, claim.into(), sender, interface).await?.number;
            sender.ring.set_number(number);
            Direction::Send.change_state(control, number, QueueState::RESET, QueueState::READY).await?;
            if !control.info.general.tis_tir_td_order() {
                loopback::renew_filters(control).await?;
            }
            Ok(SendQueue { state, hal: self.hal.clone() })
        }
    }
}

impl<H: Hal> SendQueue<H> {
    /// What keeps its objects, and the number of its SQ. It must be that device's.
    pub(crate) fn identity(&self, control: &Control) -> Result<(&Claim, u32), Error> {
        let queue = control.objects_of(&SEND_QUEUE, self.state.claim()).next().ok_or(Error::WrongDevice)?;
        Ok((self.state.claim(), queue.number))
    }
}

#[inline(never)] // Or its caller's frame would hold the queue's state while the card is brought up.
fn prepare(
    control: &Control,
    pool: &Pool,
    config: &SendConfig<'_>,
    reporter: Reporter,
) -> Result<Lease<Sender>, Error> {
    Error::check_range("a send queue's priority", config.priority.into(), 0, 7)?;
    let completions =
        prepare_completions(control, "a send queue's depth", config.depth, config.blocks(), reporter)?;
    Lease::new(&control.platform, Sender::new(control, pool, config, completions)?)
}

#[inline(never)]
fn create_interface(control: &mut Control, priority: u8) -> Creating<'_> {
    let (mut command, general) = (CreateSendInterface::default(), &control.info.general);
    let context = command.ctx_mut().set_transport_domain(control.common.transport_domain).set_prio(priority);
    // As in Linux's `mlx5e_create_tises`: the owner of a bond keeps to its own port, and a function behind one picks a port.
    let is_bonded = general.num_lag_ports() > 1;
    let owns_bond = is_bonded && general.vport_group_manager() && general.lag_master();
    context.set_strict_lag_tx_port_affinity(owns_bond);
    context.set_lag_tx_port_affinity((is_bonded && !owns_bond && general.lag_tx_port_affinity()).into());
    control.create(&SEND_INTERFACE, Owner::DEVICE, &command)
}

#[inline(never)]
fn create_queue<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    sender: &Sender,
    interface: u32,
) -> Creating<'a> {
    let (mut command, Sender { ring, completions, .. }) = (CreateSendQueue::default(), sender);
    let context = command.ctx_mut().set_flush_in_error_en(true).set_tis_lst_sz(1).set_tis_num_0(interface);
    context.set_cqn(completions.id().completion_queue()).set_user_index(completions.user_index());
    context.set_allow_multi_pkt_send_wqe(ring.packing.multi_packet == Some(MultiPacket::Legacy));
    context.set_ts_format(timestamp_format(control.info.general.sq_ts_format()));
    if control.info.ethernet.wqe_inline_mode() == InlineRequirement::VPORT_CONTEXT {
        context.set_min_wqe_inline_mode(control.info.inline_mode);
    }
    context.wq_mut().set_uar_page(completions.doorbells.number());
    describe_ring(control, context.wq_mut(), &ring.memory, ring.blocks, BLOCK_SIZE);
    control.create_queue(&SEND_QUEUE, owner, &command, &ring.memory)
}
