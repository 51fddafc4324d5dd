//! Creating the card's objects for a queue pair.

use mlx_regs::queue_pair::{
    CreateQueuePair, DestroyQueuePair, MigrationState, QueuePairContext, ReceiveSource, Service as Code,
};
use mlx_regs::work_request::{MAX_SEGMENTS, SEGMENT_SIZE};

use super::conduct::{Enablers, Part};
use super::config::DEEPEST;
use super::connect::STARTED;
use super::extended::Placeholder;
use super::life::Life;
use super::receive::Receives;
use super::reporting::{Own, Unseated};
use super::send::Sends;
use super::shared_receive::check_receive_spans;
use super::untyped::{BLUE_FLAME_BYTES, Pair, Receiving, Ringing, UntypedQueuePair};
use super::writer::BLOCK_SEGMENTS;
use crate::command::Request;
use crate::device::{Control, Creating, Kind, Mishap, Owner, Recovery};
use crate::dma::Lease;
use crate::hal::Hal;
use crate::queue::{DoorbellPage, Reporter, Reporting};
use crate::rdma::memory::domain::check_current;
use crate::rdma::{Domain, Endpoint, LocalAddress, QueuePairConfig, RdmaError};
use crate::{Device, Error, Event, QueueId};

static QUEUE_PAIR: Kind =
    Kind::new(|control, it| control.run(DestroyQueuePair::default().set_qpn(it.number)), Recovery::Lost)
        .failing(|it, mishap| match mishap {
            Mishap::QueuePair(number, fault) if number == it.number => {
                Some(Event::QueuePairFailed { number, fault })
            }
            Mishap::Migration(number, true) if number == it.number => Some(Event::PathMigrated { number }),
            Mishap::Migration(number, false) if number == it.number => {
                Some(Event::PathMigrationFailed { number })
            }
            _ => None,
        });

impl<H: Hal> UntypedQueuePair<H> {
    pub(crate) async fn create(
        device: &mut Device<H>,
        domain: &Domain,
        address: &LocalAddress,
        config: QueuePairConfig<'_, ()>,
    ) -> Result<Self, Error> {
        let (hal, control) = (device.hal.clone(), device.control().await);
        let (mut lease, unseated) = prepare(control, domain, address, &config)?;
        let life = Life::new(&control.platform)?;
        let (claim, pair) = lease.claim_and_state();
        let owner = Owner::until_reset(claim);
        if let Some(Own { completions, .. }) = &mut pair.own {
            control.start_completions(owner, completions).await?;
            (pair.doorbells, pair.send_completions) = (completions.doorbells, completions.id());
        } else {
            pair.doorbells = control.doorbells_for(owner).await?;
        }
        let elsewhere = pair.extended.map(|it| it.completions).or(config.receives_on().map(|on| on.id));
        pair.receive_completions = elsewhere.unwrap_or(pair.send_completions);
        try_blue_flame(control, owner, pair).await?;
        let number = create_pair(control, owner, pair).await?.number;
        (pair.sends.number, pair.endpoint.queue_pair) = (number, number);
        control.create(&STARTED, owner, &pair.leave_reset(control)).await?;
        let mut created = Self { pair: lease, life, hal };
        created.join(control, &config, unseated).await?;
        Ok(created)
    }
}

/// Checks that `bytes` is a path MTU, of at most `most`.
pub(crate) fn check_mtu(setting: &'static str, bytes: usize, most: u16) -> Result<u16, Error> {
    RdmaError::check_address(bytes.is_power_of_two(), "a path MTU must be 256, 512, 1024, 2048 or 4096")?;
    Error::check_range(setting, bytes, 256, most.into()).map(|bytes| bytes as u16)
}

/// No card has less than room for a datagram's address and some data.
pub(crate) fn most_send_segments(control: &Control) -> usize {
    (usize::from(control.info.general.max_wqe_sz_sq()) / SEGMENT_SIZE).clamp(8, MAX_SEGMENTS)
}

fn prepare(
    control: &Control,
    domain: &Domain,
    address: &LocalAddress,
    config: &QueuePairConfig<'_, ()>,
) -> Result<(Lease<Pair>, Unseated), Error> {
    let (general, settings) = (&control.info.general, config.settings);
    match settings.service {
        Code::RELIABLE => Error::require(general.rc(), "reliable connections (rc)"),
        Code::UNRELIABLE => Error::require(general.uc(), "unreliable connections (uc)"),
        Code::EXTENDED_RELIABLE => Error::require(general.xrc(), "extended reliable connections (xrc)"),
        _ => Error::require(general.ud(), "datagrams (ud)"),
    }?;
    let can_block = general.block_lb_mc() || !settings.blocks_own_multicast;
    Error::require(can_block, "keeping multicast from its sender (block_lb_mc)")?;
    let (domain, (source, address)) = (domain.enter(control)?, address.source(control)?);
    let log_deepest = general.log_max_qp_sz().min(general.log_max_cq_sz().saturating_sub(1));
    let deepest = 1 << log_deepest.min(DEEPEST.ilog2() as u8);
    Error::check_range(
        "a queue pair's send depth",
        settings.send_depth,
        1,
        deepest >> settings.log_blocks_each(),
    )?;
    Error::check_range("the number of retries", settings.retries.into(), 0, 7)?;
    Error::check_range(
        "the number of retries for a receiver",
        settings.receiver_retries.unwrap_or(0).into(),
        0,
        6,
    )?;
    let mut endpoint = Endpoint::new(source.gid, 0);
    (endpoint.mac, endpoint.lid, endpoint.queue_key) = (source.mac, source.lid, settings.queue_key);
    endpoint.mtu = check_mtu("the path MTU", settings.mtu.unwrap_or(source.mtu.into()), source.mtu)?;
    endpoint.reads =
        if settings.answers() { settings.reads.1.min(1 << general.log_max_ra_res_qp().min(7)) } else { 0 };

    let blocks = settings.blocks();
    let mut extended = None;
    let (receives, mut received) = match config.shared {
        None if let Some(domain) = config.extended => {
            let ((number, _keeps_alive), placeholder) = (domain.enter(control)?, domain.placeholder());
            let domain = if settings.is_receiver { number } else { placeholder.domain };
            extended = Some(Placeholder { domain, ..placeholder });
            (Receiving::Shared { number: placeholder.queue, _keeps_alive }, None)
        }
        Some(_) if config.extended.is_some() => {
            return Err(Error::Invalid { reason: "a queue pair of XRC cannot have `shared_receives`" });
        }
        Some(shared) if !shared.domain.is(&domain) => return Err(RdmaError::WrongDomain.into()),
        Some(shared) => {
            (Receiving::Shared { number: shared.number, _keeps_alive: shared.another_use() }, None)
        }
        None => {
            let shape = settings.receives();
            Error::check_range("a queue pair's receive depth", shape.depth, 1, deepest)?;
            check_receive_spans(control, shape)?;
            let (receives, received) = Receives::new(control, shape, domain.facts.buffer_key, source.roce)?;
            (Receiving::Own(receives), Some(received))
        }
    };
    let (mut sends, mut sent) = Sends::new(
        &control.platform,
        domain.facts,
        blocks,
        // No source says whether an enable counts requests or blocks, so they must be the same.
        if settings.part.managed_sends { BLOCK_SEGMENTS } else { most_send_segments(control) },
        settings.asks(),
        source.mtu,
    )?;
    if settings.is_dynamic {
        sends.leave_to_caller(&mut sent);
    }
    let shared_completions = [config.sends_on, config.receives_on()];
    for on in shared_completions.into_iter().flatten() {
        check_current(control, &on.hub.function)?;
    }
    let (own, sent) = match (config.sends_on, config.reporting) {
        (Some(_), Reporting::Polled) => (None, Some(sent)),
        (Some(_), _) => {
            return Err(Error::Invalid {
                reason: "a queue pair that completes on a shared CQ cannot `notify` or `share`",
            });
        }
        (None, reporting) => {
            let received = received.take_if(|_| config.receives_on().is_none());
            // A failed queue pair completes every request.
            let entries =
                (blocks + received.as_ref().map_or(0, |_| settings.receive_depth)).next_power_of_two();
            let completions =
                Reporter::from(reporting).completions(&control.platform, &control.function, entries)?;
            (Some(Own { completions, sent, received, stale: false }), None)
        }
    };
    let pair = Pair {
        sends,
        receives,
        own,
        seats: [None, None],
        _shared_completions: shared_completions.map(|on| Some(on?.keeps_alive.clone())),
        send_completions: config.sends_on.map_or(QueueId(0), |on| on.id),
        receive_completions: QueueId(0),
        doorbells: DoorbellPage::default(),
        extended,
        enablers: Enablers::of(control, config)?,
        ringing: if settings.part.managed_sends { Ringing::ByConductor } else { Ringing::Plain },
        domain,
        source,
        settings,
        endpoint,
        _address: address,
    };
    Ok((Lease::new(&control.platform, pair)?, (sent, received)))
}

/// The pieces of two requests must not mix in the register, so it takes a page of its own. When
/// firmware has no more, plain doorbells do.
async fn try_blue_flame(control: &mut Control, owner: Owner<'_>, pair: &mut Pair) -> Result<(), Error> {
    let general = &control.info.general;
    let present = general.bf() && u32::from(general.log_bf_reg_size()) == (2 * BLUE_FLAME_BYTES).ilog2();
    // CORE-Direct works only among queues with one doorbell page.
    let wanted = pair.settings.blue_flame && pair.settings.part == Part::NONE;
    if !(present && wanted && control.properties.write_combining) {
        return Ok(());
    }
    if control.properties.atomic_doorbells {
        match control.create_doorbell_page(owner).await {
            Ok(page) => pair.doorbells = DoorbellPage::new(page.number, &control.properties)?,
            Err(error) => return error.unless_refused(),
        }
    }
    pair.ringing = Ringing::BlueFlame(0);
    Ok(())
}

fn create_pair<'a>(control: &'a mut Control, owner: Owner<'_>, pair: &Pair) -> Creating<'a> {
    let mut command = CreateQueuePair::default();
    let context = command.qpc_mut();
    *context = pair.context();
    context.set_user_index(pair.own.as_ref().map_or(0, |own| own.completions.user_index()));
    context.set_xrcd(pair.extended.map_or(0, |it| it.domain)).set_no_sq(pair.settings.is_receiver);
    context.set_block_lb_mc(pair.settings.blocks_own_multicast);
    if !context.no_sq() {
        context.set_uar_page(pair.doorbells.number()).set_dbr_addr(pair.sends.ring.record_address());
        context.set_log_sq_size(pair.sends.blocks().ilog2() as u8);
    }
    let Part { conducts, managed_sends, managed_receives } = pair.settings.part;
    context.set_cd_master(conducts).set_cd_slave_send(managed_sends).set_cd_slave_receive(managed_receives);
    // As in Linux: format 1 is the card's default clock, and 0 the free-running one.
    context.set_fre(pair.settings.service == Code::RELIABLE).set_ts_format(pair.source.has_real_time.into());
    let receive_pages = match &pair.receives {
        Receiving::Own(Receives { ring, shape, .. }) => {
            context
                .set_log_rq_size(shape.entries().ilog2() as u8)
                .set_log_rq_stride(shape.stride().ilog2() as u8);
            Some(ring.pages())
        }
        Receiving::Shared { number, .. } => {
            context.set_rq_type(ReceiveSource::SHARED).set_srqn_rmpn_xrqn(*number);
            None
        }
    };
    let rings = [receive_pages, (!context.no_sq()).then(|| pair.sends.ring.pages())];
    let count = rings.iter().flatten().map(ExactSizeIterator::len).sum();
    let pages = &mut rings.into_iter().flatten().flatten();
    control.create(&QUEUE_PAIR, owner, Request::new(&command).listing(count, pages))
}

impl Pair {
    /// The fields that creation and every change of state carry.
    pub(crate) fn context(&self) -> QueuePairContext {
        let [sent, received] =
            [self.send_completions, self.receive_completions].map(QueueId::completion_queue);
        let mut context = QueuePairContext::ZERO;
        context.set_st(self.settings.management.unwrap_or(self.settings.service));
        context.set_deth_sqpn(self.settings.sends_as.into());
        context.set_pm_state(MigrationState::MIGRATED).set_pd(self.domain.facts.number);
        *context.set_cqn_snd(sent).set_cqn_rcv(received)
    }
}
