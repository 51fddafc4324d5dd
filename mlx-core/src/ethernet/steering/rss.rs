//! Receive-side scaling: spreading flows over queues by a hash of their headers.

use core::fmt;

use mlx_regs::Opcode;
use mlx_regs::offload::{
    CreateReceiveTable, DestroyReceiveTable, ModifyReceiveInterface, ModifyReceiveTable,
};
use mlx_regs::steering::DestinationType;
use mlx_regs::work_queue::ReceiveInterfaceContext;

use super::rss_config::{KeptConfig, TABLE_SIZE};
use super::{Level, RssConfig, Steering, Target, interface};
use crate::command::Request;
use crate::device::{Control, Field, Id, Kind, Recovery, Reference, field, refers};
use crate::dma::{Lease, PrivateVec};
use crate::ethernet::headers::{IPV4, IPV6, TCP, UDP};
use crate::ethernet::send::vxlan;
use crate::flow::general::{self, Entry, Fields};
use crate::flow::{self, Action, Match};
use crate::hal::Hal;
use crate::{Device, Error, MemoryNeeds};

/// The table of queues (RQT).
static TABLE: Kind = Kind::new(
    |control, it| control.run(DestroyReceiveTable::default().set_rqtn(it.number)),
    Recovery::Rebuilt(&[queue_list(
        CreateReceiveTable::SIZE,
        field::<CreateReceiveTable>("rqt_context.rqt_actual_size"),
    )]),
);

static TABLE_CHANGE: Kind = Kind::setting(
    &[field::<ModifyReceiveTable>("rqtn")],
    &[
        refers::<ModifyReceiveTable>("rqtn", Opcode::CREATE_RQT),
        queue_list(ModifyReceiveTable::SIZE, field::<ModifyReceiveTable>("ctx.rqt_actual_size")),
    ],
);

static HASH_CHANGE: Kind = Kind::setting(
    &[field::<ModifyReceiveInterface>("tirn")],
    &[refers::<ModifyReceiveInterface>("tirn", Opcode::CREATE_TIR)],
);

const fn queue_list(start: usize, length: Field) -> Reference {
    Field::WORD.after(start).names(Opcode::CREATE_RQ).in_list(size_of::<u32>(), Field::NONE, length)
}

/// Receive queues that share the flows [steered](Device::steer) to them. Frames that are not IP go to the first.
///
/// The card keeps the queues, and their buffers, for as long as the group lives. The group lives for as long
/// as this value or a rule that leads to it does.
#[must_use = "dropping it destroys the group"]
pub struct RssGroup(pub(super) Lease<Group>);

pub(super) struct Group {
    members: PrivateVec<Target>,
    config: KeptConfig,
    table: Id,
    /// Those for the outer headers, and then any for the inner.
    interfaces: [Id; 2 * CLASSES.len()],
    /// The flow table that sorts frames among the interfaces.
    pub(super) protocols: Id,
}

/// An interface hashes one IP version and one protocol's ports, so each pair needs its own.
type Class = (u16, Option<u8>);
const CLASSES: [Class; 6] =
    [(IPV4, Some(TCP)), (IPV6, Some(TCP)), (IPV4, Some(UDP)), (IPV6, Some(UDP)), (IPV4, None), (IPV6, None)];

impl RssGroup {
    /// The memory that a group of that many queues takes, without the queues.
    pub const fn memory(queues: usize) -> MemoryNeeds {
        // Interfaces, entries, groups and two tables.
        MemoryNeeds::objects(4 * CLASSES.len() + 9)
            .plus(MemoryNeeds::private(Lease::<Group>::BYTES, 3))
            .plus(MemoryNeeds::items::<Target>(queues.saturating_add(3)))
            .plus(MemoryNeeds::mailboxes(TABLE_SIZE * 4))
    }

    /// How many queues it has.
    pub fn queues(&self) -> usize {
        self.0.members.len()
    }

    /// The hash and the table that were last set.
    pub fn config(&self) -> RssConfig<'_> {
        self.0.config.get()
    }
}

impl fmt::Debug for RssGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RssGroup").field("queues", &self.queues()).finish_non_exhaustive()
    }
}

impl Group {
    /// The numbers of the queues in the card's table, two to an item.
    fn listing(
        &self,
        control: &Control,
        config: &RssConfig<'_>,
    ) -> Result<impl ExactSizeIterator<Item = u64> + use<>, Error> {
        let (mut items, size) = ([0; TABLE_SIZE / 2], table_size(control));
        for index in 0..size {
            let member =
                config.queue_at(index, self.members.len(), size).and_then(|member| self.members.get(member));
            if let (Some(member), Some(item)) = (member, items.get_mut(index / 2)) {
                *item |= u64::from(control.object(member.queue)?.number) << (32 - index % 2 * 32);
            }
        }
        Ok(items.into_iter().take(size.div_ceil(2)))
    }
}

/// That of the interface at this place in a group's list.
fn describe_hash(context: &mut ReceiveInterfaceContext, config: &RssConfig<'_>, place: usize) {
    let (ethertype, protocol) = CLASSES.get(place % CLASSES.len()).copied().unwrap_or_default();
    let fields = config.describe_hash(context, protocol.is_some());
    let selector = match place < CLASSES.len() {
        true => context.rx_hash_field_selector_outer_mut(),
        false => context.rx_hash_field_selector_inner_mut(),
    };
    selector
        .set_selected_fields(fields)
        .set_l3_prot_type(ethertype == IPV6)
        .set_l4_prot_type(protocol == Some(UDP));
}

fn class_line((ethertype, protocol): Class) -> Match {
    let mut line = Match::ALL;
    line.mask.set_ethertype(!0).set_ip_protocol(protocol.map_or(0, |_| !0));
    line.value.set_ethertype(ethertype).set_ip_protocol(protocol.unwrap_or(0));
    line
}

fn interface_count(config: &RssConfig<'_>) -> usize {
    CLASSES.len() << usize::from(config.inner)
}

impl<H: Hal> Device<H> {
    /// Makes a group of `queues`, each a [`Target`] or a reference to a receive queue. They must agree on
    /// merging segments and on accepting the function's own frames. A queue can be in several groups.
    pub fn create_rss_group<'a, I: IntoIterator<Item: Into<Target>>>(
        &'a mut self,
        queues: I,
        config: RssConfig<'a>,
    ) -> impl Future<Output = Result<RssGroup, Error>> + use<'a, H, I> {
        let group = prepare(self.engine(), &mut queues.into_iter().map(Into::into), &config);
        async move { start(self.control().await, group?, &config).await }
    }

    /// Changes a group's hash and table. No frame is lost, but a flow that moves to another queue may be
    /// read out of order. If the call is dropped half-way, parts of either may be in force until one succeeds.
    pub async fn configure_rss(&mut self, group: &mut RssGroup, config: RssConfig<'_>) -> Result<(), Error> {
        let (control, queues, RssGroup(state)) = (self.ethernet().await?, group.queues(), group);
        control.check_own(state.claim())?;
        config.check(queues, table_size(control))?;
        Error::ensure(
            config.inner == state.config.get().inner,
            "an RSS group cannot change whether it hashes inner headers",
        )?;
        state.config = KeptConfig::of(&config);
        let change = {
            let (mut command, mut queues) = (ModifyReceiveTable::default(), state.listing(control, &config)?);
            command.set_rqtn(control.object(state.table)?.number).bitmask_mut().set_rqn_list(true);
            command.ctx_mut().set_rqt_actual_size(table_size(control) as u16);
            control.set(
                &TABLE_CHANGE,
                state.claim(),
                Request::new(&command).listing(queues.len(), &mut queues),
            )
        };
        change.await?;
        for (place, interface) in state.interfaces.into_iter().enumerate().take(interface_count(&config)) {
            let mut command = ModifyReceiveInterface::default();
            command.set_tirn(control.object(interface)?.number).bitmask_mut().set_hash(true);
            describe_hash(command.ctx_mut(), &config, place);
            control.set(&HASH_CHANGE, state.claim(), &command).await?;
        }
        Ok(())
    }
}

fn table_size(control: &Control) -> usize {
    1 << u32::from(control.info.general.log_max_rqt_size()).min(TABLE_SIZE.ilog2())
}

fn prepare(
    control: &Control,
    queues: &mut dyn Iterator<Item = Target>,
    config: &RssConfig<'_>,
) -> Result<Lease<Group>, Error> {
    Error::require(control.info.ethernet.rss_ind_tbl_cap() != 0, "receive-side scaling (rss_ind_tbl_cap)")?;
    let fields = control.info.steering.ft_field_support();
    let sees_inside = fields.inner_ip_version() && fields.inner_ether_type() && fields.inner_ip_protocol();
    Error::require(sees_inside || !config.inner, "hashing inner headers (inner_ip_version)")?;
    let mut members = PrivateVec::<Target>::new(&control.platform);
    for queue in queues.take(TABLE_SIZE + 1) {
        control.check_own(queue.keep.claim())?;
        Error::ensure(
            members.first().is_none_or(|first| first.options == queue.options),
            "the queues of an RSS group must agree on merging segments and on accepting own frames",
        )?;
        members.push_or_grow(queue)?;
    }
    config.check(members.len(), table_size(control))?;
    let (config, none) = (KeptConfig::of(config), Id::default());
    Lease::new(
        &control.platform,
        Group { members, config, table: none, interfaces: [none; _], protocols: none },
    )
}

/// If a step fails, the lease is dropped, and the device destroys what was made so far.
async fn start(
    control: &mut Control,
    mut lease: Lease<Group>,
    config: &RssConfig<'_>,
) -> Result<RssGroup, Error> {
    Steering::of(control)?;
    if config.inner {
        vxlan::add_port(control, vxlan::STANDARD_PORT).await?;
    }
    let (claim, group) = lease.claim_and_state();
    let table = {
        let (mut command, mut queues) = (CreateReceiveTable::default(), group.listing(control, config)?);
        let size = table_size(control) as u16;
        command.rqt_context_mut().set_rqt_max_size(size).set_rqt_actual_size(size);
        control.create(&TABLE, claim, Request::new(&command).listing(queues.len(), &mut queues))
    };
    let table = table.await?;
    let (options, rest) =
        group.members.first().map(|first| (first.options, first.interface)).unwrap_or_default();
    let mut numbers = [0; 2 * CLASSES.len()];
    for (place, (id, number)) in
        group.interfaces.iter_mut().zip(&mut numbers).enumerate().take(interface_count(config))
    {
        let lead = &|context: &mut ReceiveInterfaceContext| {
            context.set_disp_type(interface::HASHED).set_indirect_table(table.number);
            describe_hash(context.set_tunneled_offload_en(config.inner), config, place)
        };
        let made = interface::create(control, claim.into(), options, lead).await?;
        (*id, *number) = (made.id, made.number);
    }
    // The inner classes, the outer ones, and then every other frame, which goes to the first queue.
    let ((outer, inner), rest) = (numbers.split_at(CLASSES.len()), control.object(rest)?.number);
    let inner_lines = interface_count(config) - CLASSES.len();
    let line = &|index: u16| {
        let class = usize::from(index).checked_sub(inner_lines)?;
        let matching = CLASSES.get(class).map_or(Match::ALL, |&class| class_line(class));
        Some((matching, Action::Forward(DestinationType::TIR, outer.get(class).copied().unwrap_or(rest))))
    };
    let lines = interface_count(config) as u16 + 1;
    let protocols = flow::build(control, claim.into(), Level::Protocols.place(control), lines, line).await?;
    let mut flow_group = protocols;
    for ((index, class), &number) in (0..).zip(CLASSES).zip(inner).take(inner_lines) {
        let Match { mask, value } = class_line(class);
        let [mask, value] = [mask, value].map(|inner| Fields { inner, ..Fields::ZERO });
        // The classes come in pairs that have one mask.
        if index % 2 == 0 {
            flow_group =
                general::create_group(control, claim.into(), &protocols, &mask, [index, index + 1]).await?;
        }
        let entry = Entry::new(&flow_group, index, &value)
            .forward(DestinationType::TIR, number, None)
            .create(control, claim.into());
        entry.await?;
    }
    (group.table, group.protocols) = (table.id, protocols.id);
    Ok(RssGroup(lease))
}
