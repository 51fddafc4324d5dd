//! The stages of bring-up: what each one starts, and which comes next.

use core::task::Poll;

use mlx_regs::address::RoceCapabilities;
use mlx_regs::capability::{CapabilityPage, GeneralCapabilities, InlineRequirement};
use mlx_regs::counter::AllocateQueueCounters;
use mlx_regs::diagnostic::DefaultTimeouts;
use mlx_regs::function::{
    EnableHca, InitHca, PagePhase, QueryAdapter, QueryAdapterReply, QueryInterfaceStep,
    QueryInterfaceStepReply, QueryPages, QueryPagesReply, SetInterfaceStep,
};
use mlx_regs::init::offset;
use mlx_regs::physical::{PortTrust, QosCapabilities, Trust};
use mlx_regs::port::{HostEndianness, PortMtu};
use mlx_regs::resource::{
    AllocateDoorbellPage, AllocateProtectionDomain, AllocateTransportDomain, QuerySpecialKeys,
    QuerySpecialKeysReply,
};
use mlx_regs::transport::AtomicCapabilities;
use mlx_regs::vport::{QueryVport, VportContext};
use mlx_regs::work_queue::InlineMode;
use mlx_regs::work_request::DataSegment;
use zerocopy::{IntoBytes, TryFromBytes};

use super::capabilities;
use super::objects::{self, HOST_FUNCTION, QUEUE_COUNTERS, TRANSPORT_DOMAIN};
use crate::command::{Deadline, Request, bounded};
use crate::device::{
    BUFFER_VARIANT, Borrower, Control, DOORBELL_PAGE, MEMORY_KEY, Origin, PROTECTION_DOMAIN, PageRequest,
    Progress, buffer_key,
};
use crate::port::{LOCAL_PORT, link, mtu};
use crate::queue::DoorbellPage;
use crate::{Awaited, Error, FirmwareVersion, MacAddress};

/// A stage of bring-up. They come in this order, and those that do not apply are passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[repr(u8)]
pub enum Stage {
    /// Resetting the function, which an earlier driver may have left running.
    Reset,
    /// Waiting for firmware to start.
    FirmwareStart,
    /// Waiting for firmware to accept the command queue.
    CommandQueue,
    /// `ENABLE_HCA`.
    Enable,
    /// Asking which steps of the interface (ISSI) firmware has.
    QueryInterfaceStep,
    /// Choosing step 1, without which there are no Ethernet queues.
    SetInterfaceStep,
    /// Asking how many pages firmware needs to boot.
    QueryBootPages,
    /// Giving those.
    GiveBootPages,
    /// Reading how long firmware asks to be waited for (DTOR).
    QueryTimeouts,
    /// Reading the most that the capabilities may be set to.
    QueryLimits,
    /// Reading the capabilities as they start out.
    QueryDefaults,
    /// Telling the card the host's byte order.
    SetEndianness,
    /// Setting the capabilities.
    SetCapabilities,
    /// Asking whether atomic operations can fetch in the host's byte order.
    QueryAtomics,
    /// Having them do so.
    SetAtomics,
    /// Asking whether RoCE can leave its UDP source ports to the driver.
    QueryRoceLimits,
    /// Reading RoCE's capabilities as they start out.
    QueryRoceDefaults,
    /// Taking that choice over.
    SetRoceCapabilities,
    /// Asking how many pages firmware needs for the capabilities.
    QueryInitPages,
    /// Giving those.
    GiveInitPages,
    /// `INIT_HCA`.
    Initialise,
    /// Telling firmware the driver's name, for the card's management interfaces.
    SetDriverVersion,
    /// Reading the general capabilities in force.
    QueryGeneral,
    /// Reading the Ethernet capabilities.
    QueryEthernet,
    /// Reading the flow-table capabilities.
    QuerySteering,
    /// Reading the board's id.
    QueryAdapter,
    /// Allocating a doorbell page.
    DoorbellPage,
    /// Creating the queue for the device's own events.
    EventQueue,
    /// On the embedded CPU of a DPU in separated-host mode, enabling the host's function.
    EnableHost,
    /// Allocating the protection domain.
    ProtectionDomain,
    /// Creating the key for packet buffers.
    MemoryKey,
    /// Asking which key ends a list of receive buffers.
    QuerySpecialKeys,
    /// Allocating the transport domain.
    TransportDomain,
    /// Allocating the counters of the receive queues.
    QueueCounters,
    /// Reading the address and the inline mode.
    QueryVport,
    /// Turning the virtual port's own loopback off.
    DisableLocalLoopback,
    /// Asking whether the port can take priorities from the DSCP field.
    QueryQos,
    /// Asking whether it does, which needs more of each frame inline.
    QueryTrust,
    /// Reading the port's largest MTU.
    QueryMtu,
    /// Setting the port's MTU.
    SetPortMtu,
    /// Setting the virtual port's MTU.
    SetVportMtu,
    /// Reading back the MTU that it took.
    QueryVportMtu,
    /// Reading the port's, if the virtual port tells none.
    QueryOperatingMtu,
    /// Enabling the port.
    EnablePort,
    /// Having the e-switch's uplink follow it.
    EnableUplink,
}

/// How long a reset may take. PCIe allows 100 ms, and up to a minute more of retries on the bus.
pub(crate) const RESET_TIMEOUT_MS: u32 = 60_000;
/// How long firmware may take to accept the command queue, unless it asks for longer.
const ATTACH_TIMEOUT_MS: u32 = 2_000;

/// What one stage leaves for a later one.
#[derive(Default)]
pub(crate) struct Notes {
    deadline: Deadline,
    pages: Option<PageRequest>,
    pub(super) has_long_cache_lines: bool,
    pub(super) has_named_keys: bool,
    /// RoCE can take its UDP source ports from the driver, and does not yet.
    offers_source_ports: bool,
    offers_host_order: bool,
    has_step_one: bool,
    has_trust_register: bool,
    /// The IP MTU that the port had.
    port_mtu: usize,
    vport_tells_no_mtu: bool,
}

impl Stage {
    /// Posts the stage's command, whose end [`poll`](Self::poll) awaits in place of its future.
    #[inline(never)]
    pub(crate) fn start(self, control: &mut Control, notes: &mut Notes) -> Result<(), Error> {
        let embedded_cpu = control.info.embedded_cpu;
        let mtu = control.config.mtu.unwrap_or(notes.port_mtu);
        let mut query = |op_mod| _ = control.capabilities::<()>(op_mod);
        match self {
            Self::Reset => {
                notes.deadline = Deadline::after(&control.platform, RESET_TIMEOUT_MS);
                control.commands.allocate_mailboxes()?;
                control.platform.disable_bus_master()?;
                control.platform.start_reset()?;
            }
            Self::FirmwareStart => {
                notes.deadline = Deadline::after(&control.platform, control.config.start_timeout_ms)
            }
            Self::CommandQueue => {
                let [attach_ms, command_ms] = control.registers.timeouts();
                notes.deadline = Deadline::after(&control.platform, attach_ms.max(ATTACH_TIMEOUT_MS));
                if control.config.command_timeout_ms.is_none() {
                    control.commands.allow(command_ms);
                }
                // SAFETY: the function has just been reset.
                unsafe { control.platform.enable_bus_master() }?;
                control.progress = Progress::BusMaster;
                control.commands.attach()?;
            }
            Self::Enable => _ = control.run(EnableHca::default().set_embedded_cpu_function(embedded_cpu)),
            Self::QueryInterfaceStep => _ = control.run(&QueryInterfaceStep::default()),
            Self::SetInterfaceStep => _ = control.run(SetInterfaceStep::default().set_current_issi(1)),
            Self::QueryBootPages | Self::QueryInitPages => {
                let phase = if self == Self::QueryBootPages { PagePhase::BOOT } else { PagePhase::INIT };
                _ = control
                    .run(QueryPages::default().set_op_mod(phase).set_embedded_cpu_function(embedded_cpu));
            }
            Self::GiveBootPages | Self::GiveInitPages => {
                notes.pages.take().into_iter().for_each(|it| control.pages.request(it))
            }
            Self::QueryTimeouts => _ = control.read_register(&DefaultTimeouts::ZERO),
            Self::QueryLimits => query(CapabilityPage::GENERAL.maximum()),
            Self::QueryDefaults | Self::QueryGeneral => query(CapabilityPage::GENERAL.current()),
            Self::SetEndianness => {
                _ = control.write_register({ HostEndianness::ZERO }.set_he(cfg!(target_endian = "big")))
            }
            Self::SetCapabilities => _ = capabilities::set_general(control, notes),
            Self::QueryAtomics if cfg!(feature = "rdma") => query(CapabilityPage::ATOMIC.current()),
            Self::SetAtomics if cfg!(feature = "rdma") => _ = capabilities::fetch_in_host_order(control),
            Self::QueryRoceLimits => query(CapabilityPage::ROCE.maximum()),
            Self::QueryRoceDefaults => query(CapabilityPage::ROCE.current()),
            Self::SetRoceCapabilities if cfg!(feature = "rdma") => {
                _ = capabilities::take_source_ports(control)
            }
            Self::QueryAtomics | Self::SetAtomics | Self::SetRoceCapabilities => {}
            Self::Initialise => _ = control.run(&InitHca::default()),
            Self::SetDriverVersion => _ = capabilities::set_driver_version(control),
            Self::QueryEthernet => query(CapabilityPage::ETHERNET_OFFLOADS.current()),
            Self::QuerySteering => query(CapabilityPage::FLOW_TABLE.current()),
            Self::QueryAdapter => _ = control.run(&QueryAdapter::default()),
            Self::DoorbellPage => {
                self.create(control, &DOORBELL_PAGE, Request::new(&AllocateDoorbellPage::default()))
            }
            Self::EventQueue => objects::create_event_queue(control)?,
            Self::EnableHost => self.create(control, &HOST_FUNCTION, Request::new(&EnableHca::default())),
            Self::ProtectionDomain => {
                self.create(control, &PROTECTION_DOMAIN, Request::new(&AllocateProtectionDomain::default()))
            }
            Self::MemoryKey => {
                self.create(control, &MEMORY_KEY, Request::new(&buffer_key(control.common.protection_domain)))
            }
            Self::QuerySpecialKeys => _ = control.run(&QuerySpecialKeys::default()),
            Self::TransportDomain => {
                self.create(control, &TRANSPORT_DOMAIN, Request::new(&AllocateTransportDomain::default()))
            }
            Self::QueueCounters => {
                self.create(control, &QUEUE_COUNTERS, Request::new(&AllocateQueueCounters::default()))
            }
            Self::QueryVport | Self::QueryVportMtu => _ = control.run(&QueryVport::default()),
            Self::DisableLocalLoopback => _ = control.run(&link::local_loopback(control, false)),
            Self::QueryQos => _ = control.read_register(&QosCapabilities::ZERO),
            Self::QueryTrust => _ = control.read_register({ PortTrust::ZERO }.set_local_port(LOCAL_PORT)),
            Self::QueryMtu | Self::QueryOperatingMtu => _ = mtu::query_port(control),
            Self::SetPortMtu => _ = mtu::set_for_port(control, mtu)?,
            Self::SetVportMtu => _ = mtu::set_for_vport(control, mtu),
            Self::EnablePort => _ = link::enable_port(control, true),
            Self::EnableUplink => _ = link::enable_uplink(control, true),
        }
        Ok(())
    }

    /// Ready when what [`start`](Self::start) began has ended.
    #[inline(never)]
    pub(crate) fn poll(self, control: &mut Control, notes: &Notes) -> Poll<Result<(), Error>> {
        const INITIALIZING: u32 = 1 << 31;
        let expired = notes.deadline.has_passed(&control.platform);
        let (ended, awaited) = match self {
            Self::Reset => (control.platform.reset_finished()?, Awaited::Reset),
            Self::FirmwareStart => {
                // BAR 0 may answer later than configuration space, and reads as initialising until it does.
                let state = control.registers.read::<{ offset::STATE }>();
                if state == u32::MAX {
                    // It is off already, but this fails if configuration space has gone too.
                    control.platform.disable_bus_master()?;
                    if expired {
                        control.registers.check_present()?;
                    }
                }
                (state & INITIALIZING == 0, Awaited::FirmwareStart)
            }
            Self::CommandQueue => {
                control.registers.check_present()?;
                (control.registers.read::<{ offset::STATE }>() & INITIALIZING == 0, Awaited::CommandQueue)
            }
            Self::GiveBootPages | Self::GiveInitPages => {
                control.advance();
                return match control.upkeep_failure.take() {
                    Some(error) => Poll::Ready(Err(error)),
                    None => control.pages.poll_idle(&mut control.commands),
                };
            }
            _ => return control.poll_command(),
        };
        match (ended, expired) {
            (true, _) => Poll::Ready(Ok(())),
            (false, true) => Poll::Ready(Err(notes.deadline.timeout(awaited))),
            (false, false) => Poll::Pending,
        }
    }

    /// Takes in the stage's result.
    pub(crate) fn finish(
        self,
        outcome: &Result<(), Error>,
        control: &mut Control,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        match (self, outcome) {
            // Firmware that does not know the first has only step 0. The card's few sets of counters may
            // all be taken, and frames flow without one.
            (Self::QueryInterfaceStep | Self::QueueCounters, Err(Error::Refused { .. })) => return Ok(()),
            // Linux does not look at the answer.
            (Self::SetDriverVersion, Err(Error::Refused { .. })) => {}
            // The port may not be this function's to change, though some need to be asked. Linux carries on too.
            (Self::SetVportMtu | Self::EnablePort | Self::EnableUplink, Err(Error::Refused { .. })) => {}
            (Self::SetPortMtu, Err(Error::Refused { .. }))
                if control.config.mtu.is_some_and(|mtu| mtu <= notes.port_mtu) => {}
            (_, Err(_)) => return *outcome,
            (_, Ok(())) => {}
        }
        self.absorb(control, notes)
    }

    /// The next stage that applies, if there is one.
    pub(crate) fn next(mut self, control: &Control, notes: &Notes) -> Option<Self> {
        loop {
            self = Self::try_read_from_bytes(&[self as u8 + 1]).ok()?;
            if self.applies(control, notes) {
                return Some(self);
            }
        }
    }

    #[inline(never)] // In the loop, it would be unrolled over the stages.
    fn applies(self, control: &Control, notes: &Notes) -> bool {
        let (info, config) = (&control.info, &control.config);
        match self {
            Self::SetInterfaceStep => notes.has_step_one,
            Self::QueryTimeouts => control.registers.timeouts() != [0; 2],
            Self::SetEndianness => info.is_physical(),
            Self::QueryAtomics => {
                cfg!(feature = "rdma") && config.host_order_atomics && info.general.atomic()
            }
            Self::SetAtomics => cfg!(feature = "rdma") && notes.offers_host_order,
            Self::QueryRoceLimits => cfg!(feature = "rdma") && info.general.roce(),
            Self::QueryRoceDefaults | Self::SetRoceCapabilities => notes.offers_source_ports,
            Self::SetDriverVersion => info.general.driver_version(),
            Self::QueryEthernet => info.general.eth_net_offloads(),
            Self::QuerySteering => info.general.nic_flow_table(),
            // The manager of an e-switch does that once the switch is ready.
            Self::EnableHost => info.embedded_cpu && !info.general.eswitch_manager(),
            Self::QuerySpecialKeys => info.general.terminate_scatter_list_mkey(),
            _ if self >= Self::TransportDomain && info.require_ethernet().is_err() => false,
            Self::QueueCounters => info.general.max_qp_cnt() != 0,
            Self::DisableLocalLoopback => link::has_local_loopback_switch(control),
            // A card that needs nothing inline finds the DSCP field itself, and one that needs more has it already.
            Self::QueryQos => info.inline_mode == InlineMode::L2 && info.general.qcam_reg(),
            Self::QueryOperatingMtu => notes.vport_tells_no_mtu,
            Self::QueryTrust => notes.has_trust_register,
            Self::SetPortMtu => config.mtu.is_some(),
            Self::EnablePort => config.enable_port,
            Self::EnableUplink => config.enable_port && link::has_uplink(control),
            _ => true,
        }
    }

    /// Keeps what the stage found out.
    #[inline(never)]
    fn absorb(self, control: &mut Control, notes: &mut Notes) -> Result<(), Error> {
        const EMBEDDED_CPU: u32 = 1 << 23;
        const PAGE: usize = Request::INLINE;
        /// Where `flow_table_properties_nic_receive` is in its page, which is too large to copy whole.
        const RECEIVE_TABLES: usize = 0x40;
        let (number, mtu) = (
            control.ledger.get(self.id()).map_or(0, |it| it.object.number),
            control.config.mtu.unwrap_or(notes.port_mtu),
        );
        match self {
            Self::CommandQueue => {
                let version = control.registers.read::<{ offset::FIRMWARE_VERSION }>();
                let subminor = control.registers.read::<{ offset::INTERFACE_VERSION }>() as u16;
                control.info.firmware =
                    FirmwareVersion { major: version as u16, minor: (version >> 16) as u16, subminor };
                control.info.embedded_cpu = control.registers.read::<{ offset::STATE }>() & EMBEDDED_CPU != 0;
            }
            Self::Enable => control.progress = Progress::Enabled,
            Self::QueryInterfaceStep => {
                let steps = control.answer().read::<QueryInterfaceStepReply>(0).supported_issi_dw0();
                Error::require(steps == 0 || steps & 0b11 != 0, "step 0 or 1 of the interface (ISSI)")?;
                notes.has_step_one = steps & 0b10 != 0;
            }
            Self::QueryBootPages | Self::QueryInitPages => {
                let reply: QueryPagesReply = control.answer().read(0);
                let borrower = Borrower::new(reply.function_id(), control.info.embedded_cpu);
                // Some firmware answers with a negative count, and means that it needs nothing.
                notes.pages =
                    Some(PageRequest { borrower, count: reply.num_pages().max(0), origin: Origin::Driver });
            }
            Self::QueryTimeouts => {
                let timeouts: DefaultTimeouts = control.answer().read(PAGE);
                control.commands.allow_health(bounded(timeouts.health_poll_to()));
                control
                    .pages
                    .allow(bounded(timeouts.reclaim_pages_to()), bounded(timeouts.reclaim_vfs_pages_to()));
            }
            Self::QueryLimits => {
                let limits: GeneralCapabilities = control.answer().read(PAGE);
                (notes.has_long_cache_lines, notes.has_named_keys) =
                    (limits.cache_line_128byte(), limits.mkey_by_name());
            }
            Self::QueryAtomics if cfg!(feature = "rdma") => {
                let atomics: AtomicCapabilities = control.answer().read(PAGE);
                notes.offers_host_order = atomics.supported_atomic_req_8b_endianness_mode_1();
            }
            Self::QueryRoceLimits | Self::QueryRoceDefaults if cfg!(feature = "rdma") => {
                let is_set = control.answer().read::<RoceCapabilities>(PAGE).sw_r_roce_src_udp_port();
                notes.offers_source_ports = is_set == (self == Self::QueryRoceLimits);
            }
            Self::QueryDefaults | Self::QueryGeneral => {
                control.read_info(PAGE, |info| info.general.as_mut_bytes())
            }
            Self::Initialise => control.progress = Progress::Initialised,
            Self::QueryEthernet => control.read_info(PAGE, |info| info.ethernet.as_mut_bytes()),
            Self::QuerySteering => {
                control.read_info(PAGE + RECEIVE_TABLES, |info| info.steering.as_mut_bytes())
            }
            Self::QueryAdapter => {
                control.info.board_id =
                    *control.answer().read::<QueryAdapterReply>(0).query_adapter_struct().vsd_contd_psid();
            }
            Self::DoorbellPage => control.common.doorbells = DoorbellPage::new(number, &control.properties)?,
            Self::EventQueue => {
                control.common.event_queue = number as u8;
                if let Some(events) = &mut control.events {
                    events.number = control.common.event_queue;
                    control.events_live = true;
                }
            }
            Self::ProtectionDomain => control.common.protection_domain = number,
            Self::MemoryKey => {
                control.common.memory_key = number << 8 | u32::from(BUFFER_VARIANT);
                control.common.end_of_list = DataSegment::END_OF_LIST;
            }
            Self::QuerySpecialKeys => {
                let keys: QuerySpecialKeysReply = control.answer().read(0);
                control.common.end_of_list = keys.terminate_scatter_list_mkey();
            }
            Self::TransportDomain => control.common.transport_domain = number,
            Self::QueueCounters => control.common.queue_counters = number as u8,
            Self::QueryQos => {
                notes.has_trust_register = control.answer().read::<QosCapabilities>(PAGE).registers().qpts()
            }
            Self::QueryTrust if control.answer().read::<PortTrust>(PAGE).trust_state() == Trust::DSCP => {
                control.info.inline_mode = InlineMode::IP
            }
            Self::QueryVport => {
                let vport: VportContext = control.answer().read(PAGE);
                control.info.mac = MacAddress((*vport.permanent_address()).into());
                control.info.inline_mode = match control.info.ethernet.wqe_inline_mode() {
                    InlineRequirement::NOT_REQUIRED => InlineMode::NONE,
                    InlineRequirement::VPORT_CONTEXT => vport.min_wqe_inline_mode(),
                    _ => InlineMode::L2,
                };
            }
            Self::QueryMtu => {
                let sizes: PortMtu = control.answer().read(PAGE);
                (control.info.max_mtu, notes.port_mtu) =
                    (mtu::for_ip(sizes.max_mtu()), mtu::for_ip(sizes.admin_mtu()));
            }
            Self::QueryVportMtu | Self::QueryOperatingMtu => {
                let told = match self {
                    Self::QueryVportMtu => control.answer().read::<VportContext>(PAGE).mtu(),
                    _ => control.answer().read::<PortMtu>(PAGE).oper_mtu(),
                };
                notes.vport_tells_no_mtu = self == Self::QueryVportMtu && told == 0;
                if !notes.vport_tells_no_mtu {
                    mtu::adopt(control, mtu, told)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
