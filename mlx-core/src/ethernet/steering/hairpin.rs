//! An RQ and an SQ that the card joins in its own memory.

use core::fmt;

use mlx_regs::Opcode;
use mlx_regs::resource::{AllocateTransportDomain, FreeTransportDomain};
use mlx_regs::steering::DestinationType;
use mlx_regs::work_queue::{
    CreateReceiveQueue, CreateSendQueue, DestroyReceiveQueue, DestroySendQueue, ModifyReceiveQueue,
    ModifySendQueue, QueueState, ReceiveInterfaceContext,
};

use super::Destination;
use super::interface::{self, InterfaceOptions};
use crate::device::{Control, Creating, Id, Kind, Owner, Recovery, field, refers};
use crate::dma::Lease;
use crate::ethernet::work_queue::Direction;
use crate::hal::Hal;
use crate::{Device, Error, MemoryNeeds};

static RECEIVE_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroyReceiveQueue::default().set_rqn(it.number)),
    Recovery::Rebuilt(&[refers::<CreateReceiveQueue>("ctx.counter_set_id", Opcode::ALLOC_Q_COUNTER)]),
);

static SEND_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroySendQueue::default().set_sqn(it.number)),
    Recovery::Rebuilt(&[]),
);

/// Linux gives a hairpin's TIR one of its own.
static DOMAIN: Kind = Kind::new(
    |control, it| control.run(FreeTransportDomain::default().set_transport_domain(it.number)),
    Recovery::Rebuilt(&[]),
);

/// A queue's readiness, with its peer. Like Linux, the driver ends both before it destroys either queue.
static SENDING: Kind = Kind::new(
    |control, it| Direction::Send.change_state(control, it.kept[0], QueueState::READY, QueueState::RESET),
    Recovery::Rebuilt(&[
        refers::<ModifySendQueue>("sqn", Opcode::CREATE_SQ),
        refers::<ModifySendQueue>("ctx.hairpin_peer_rq", Opcode::CREATE_RQ),
    ]),
)
.keeping(&[field::<ModifySendQueue>("sqn")]);

static RECEIVING: Kind = Kind::new(
    |control, it| Direction::Receive.change_state(control, it.kept[0], QueueState::READY, QueueState::RESET),
    Recovery::Rebuilt(&[
        refers::<ModifyReceiveQueue>("rqn", Opcode::CREATE_RQ),
        refers::<ModifyReceiveQueue>("ctx.hairpin_peer_sq", Opcode::CREATE_SQ),
    ]),
)
.keeping(&[field::<ModifyReceiveQueue>("rqn")]);

/// A destination from which the card sends frames out again, with no host memory or CPU involved.
///
/// It lives for as long as this value or a rule that leads to it does.
#[must_use = "dropping it destroys the hairpin"]
pub struct Hairpin(Lease<Id>);

impl Hairpin {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds = MemoryNeeds::objects(6).plus(MemoryNeeds::private(Lease::<Id>::BYTES, 1));
}

impl From<&Hairpin> for Destination {
    fn from(Hairpin(interface): &Hairpin) -> Self {
        Self(Some((interface.another_use(), DestinationType::TIR, **interface)))
    }
}

impl fmt::Debug for Hairpin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hairpin").finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Makes a hairpin, whose frames leave as if this function had sent them.
    pub async fn create_hairpin(&mut self) -> Result<Hairpin, Error> {
        let control = self.ethernet().await?;
        Error::require(control.info.general.hairpin(), "hairpin queues (hairpin)")?;
        let mut lease = Lease::new(&control.platform, Id::default())?;
        let owner = Owner::from(&lease);
        // Like Linux, teardown destroys the RQ first.
        let sending = create_send_queue(control, owner).await?.number;
        let receiving = create_receive_queue(control, owner).await?.number;
        start_sending(control, owner, sending, receiving).await?;
        start_receiving(control, owner, receiving, sending).await?;
        let domain = control.create(&DOMAIN, owner, &AllocateTransportDomain::default()).await?.number;
        let lead = &|context: &mut ReceiveInterfaceContext| {
            _ = context.set_inline_rqn(receiving).set_transport_domain(domain)
        };
        *lease = interface::create(control, owner, InterfaceOptions::default(), lead).await?.id;
        Ok(Hairpin(lease))
    }
}

/// The logarithms of the frames and of the bytes that wait in the card. Linux's default is 1,024 frames, with 64
/// bytes for each.
fn sizes(control: &Control) -> (u8, u8) {
    let general = &control.info.general;
    let frames = general.log_max_hairpin_num_packets().min(10);
    (frames, (frames + 6).max(general.log_min_hairpin_wq_data_sz()).min(general.log_max_hairpin_wq_data_sz()))
}

#[inline(never)]
fn create_receive_queue<'a>(control: &'a mut Control, owner: Owner<'_>) -> Creating<'a> {
    let (mut command, (frames, bytes)) = (CreateReceiveQueue::default(), sizes(control));
    let context = command.ctx_mut().set_hairpin(true).set_counter_set_id(control.common.queue_counters);
    context.wq_mut().set_log_hairpin_num_packets(frames).set_log_hairpin_data_sz(bytes);
    control.create(&RECEIVE_QUEUE, owner, &command)
}

#[inline(never)]
fn create_send_queue<'a>(control: &'a mut Control, owner: Owner<'_>) -> Creating<'a> {
    let (mut command, (frames, bytes)) = (CreateSendQueue::default(), sizes(control));
    command
        .ctx_mut()
        .set_hairpin(true)
        .wq_mut()
        .set_log_hairpin_num_packets(frames)
        .set_log_hairpin_data_sz(bytes);
    control.create(&SEND_QUEUE, owner, &command)
}

#[inline(never)]
fn start_sending<'a>(control: &'a mut Control, owner: Owner<'_>, queue: u32, peer: u32) -> Creating<'a> {
    let mut command = ModifySendQueue::default();
    let context = command.set_sqn(queue).ctx_mut().set_state(QueueState::READY);
    context.set_hairpin_peer_rq(peer).set_hairpin_peer_vhca(control.info.general.vhca_id());
    control.create(&SENDING, owner, &command)
}

#[inline(never)]
fn start_receiving<'a>(control: &'a mut Control, owner: Owner<'_>, queue: u32, peer: u32) -> Creating<'a> {
    let mut command = ModifyReceiveQueue::default();
    let context = command.set_rqn(queue).ctx_mut().set_state(QueueState::READY);
    context.set_hairpin_peer_sq(peer).set_hairpin_peer_vhca(control.info.general.vhca_id());
    control.create(&RECEIVING, owner, &command)
}
