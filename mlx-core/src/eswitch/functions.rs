//! Starting and stopping other functions: a DPU's host, and a physical function's VFs.

use core::future::poll_fn;
use core::task::{Poll, ready};

use mlx_regs::capability::{CapabilityPage, GeneralCapabilities, QueryCapabilities, SetCapabilities};
use mlx_regs::eswitch::QueryHostFunctions;
use mlx_regs::function::{DisableHca, EnableHca};

use zerocopy::IntoBytes;

use super::vports::{self, Member};
use super::{Changes, Switch, SwitchConfig, put_off};
use crate::command::{Deadline, Request};
use crate::device::{Borrower, Control, Done, Kind, Owner, Recovery, field};
use crate::dma::{Platform, PrivateBox};
use crate::hal::{HalError, SrIov};
use crate::lifecycle::RESET_TIMEOUT_MS;
use crate::operation::poll_again;
use crate::queue::Condition;
use crate::{Awaited, Device, Error, Vport};

/// More than any of these cards has.
pub(super) const MOST_FUNCTIONS: u16 = 4096;

/// A function that this one has enabled.
static FUNCTION: Kind = Kind::new(
    |control, it| control.run(DisableHca::default().set_function_id(it.kept[0] as u16)),
    Recovery::Lost,
)
.keeping(&[field::<EnableHca>("function_id")]);

pub(super) struct Functions {
    /// The VFs that are wanted, or that a DPU's host last had.
    pub(super) count: u16,
    /// How many a DPU's host can have.
    most: u16,
    /// Of the host's count.
    pub(super) changes: Changes,
    /// A VF that may be enabled, but has not got its MSI-X vectors.
    starting: Option<u16>,
    bus: Option<Bus>,
}

/// The VFs on the PCI bus.
struct Bus {
    hal: PrivateBox<dyn Placing>,
    /// What the HAL was last asked for, and whether it has said that it is so.
    asked: u16,
    is_confirmed: bool,
    /// While the HAL works.
    deadline: Option<Deadline>,
}

/// [`SrIov`], for books that do not know the HAL's type.
trait Placing: Send {
    fn start(&self, count: u16) -> Result<(), HalError>;
    fn is_ready(&self) -> Result<bool, HalError>;
}

impl<H: SrIov> Placing for Platform<H> {
    fn start(&self, count: u16) -> Result<(), HalError> {
        self.start_virtual_functions(count)
    }

    fn is_ready(&self) -> Result<bool, HalError> {
        self.virtual_functions_ready()
    }
}

impl Functions {
    pub(super) const fn new() -> Self {
        Self { count: 0, most: 0, changes: Changes::UNREAD, starting: None, bus: None }
    }

    pub(super) fn forget_card(&mut self) {
        self.changes.note();
        self.bus.iter_mut().for_each(|bus| bus.is_confirmed = false);
    }
}

impl<H: SrIov> Device<H> {
    /// Has this physical function run that many VFs, or none, until it is closed. A change stops all that were running,
    /// since PCI allows no other way.
    ///
    /// It [starts the switch](Self::start_switch) if that has not been done. On a DPU's host, the embedded CPU does
    /// the switching.
    #[doc(alias = "sriov_numvfs")]
    pub async fn set_virtual_functions(&mut self, count: u16) -> Result<(), Error> {
        let (hal, control) = (self.hal.clone(), self.ethernet().await?);
        Error::ensure(!control.info.embedded_cpu, "a DPU's VFs are enabled by its host")?;
        Error::require(
            control.info.general.vport_group_manager(),
            "virtual functions (vport_group_manager)",
        )?;
        let most = hal.most_virtual_functions()?.min(MOST_FUNCTIONS);
        Error::require(
            most != 0 || count == 0,
            "virtual functions (its SR-IOV capability; see SRIOV_EN in mlxconfig)",
        )?;
        Error::check_range("the number of VFs", count.into(), 0, most.into())?;
        if control.info.general.eswitch_manager() && Switch::of(control)?.fdb.is_none() && count != 0 {
            super::start(control, SwitchConfig::new()).await?;
        }
        let hal = PrivateBox::new(&control.platform, hal)?.map(|hal| hal as &mut dyn Placing);
        let functions = &mut Switch::of(control)?.functions;
        if most != 0 {
            functions.bus.get_or_insert(Bus { hal, asked: 0, is_confirmed: false, deadline: None });
        }
        functions.count = count;
        super::follow(control).await
    }
}

/// How many VFs there are to be, and how many could come without the manager's doing.
pub(super) async fn count(control: &mut Control) -> Result<(u16, u16), Error> {
    if let Some(noted) =
        Switch::of(control)?.functions.changes.pending().filter(|_| control.info.embedded_cpu)
    {
        let host = *control.call(&QueryHostFunctions::default()).await?.host_params_context();
        let count = if host.host_pf_disabled() { 0 } else { host.host_num_of_vfs() };
        let most = host.host_total_vfs().max(count);
        if most > MOST_FUNCTIONS {
            return Err(Error::Implausible { what: "number of the host's VFs", value: most.into() });
        }
        let functions = &mut Switch::of(control)?.functions;
        (functions.count, functions.most, functions.changes.followed) = (count, most, noted);
    }
    let Functions { count, most, .. } = Switch::of(control)?.functions;
    Ok((count, most.max(count)))
}

/// Stops a host that is to be held, and VFs whose number is to change.
pub(super) async fn stop_surplus(control: &mut Control) -> Result<(), Error> {
    let Switch { config, functions: Functions { count, bus, .. }, .. } = Switch::of(control)?;
    let stops = match bus {
        // Another program may have left some on the bus.
        Some(bus) if bus.asked != *count || bus.asked == 0 => {
            place(control, 0).await?;
            true
        }
        Some(_) => false,
        None => config.holds_host,
    };
    if stops && control.held(&FUNCTION).next().is_some() {
        control.ledger.doom(|entry| core::ptr::eq(entry.kind, &FUNCTION));
        control.destroy_unused().await?;
        if control.held(&FUNCTION).next().is_some() {
            return control.ledger.first_refusal.map_or(Ok(()), Err);
        }
        await_pages(control).await?;
        // As in Linux, the vports of the next VFs are set up afresh. A DPU's follow its host's count.
        for index in 0..Switch::of(control)?.members.len() {
            if !control.info.embedded_cpu && vports::is_virtual(Member::at(control, index)?.vport) {
                vports::follow(control, index, 0, 0).await?;
            }
        }
    }
    Ok(())
}

/// As Linux does, this waits while the stopped functions' pages keep coming back, and then goes on regardless.
async fn await_pages(control: &mut Control) -> Result<(), Error> {
    let (own, mut least) = (Borrower::new(0, control.info.embedded_cpu), usize::MAX);
    let mut deadline = Deadline::default();
    poll_fn(|context| {
        control.advance();
        let lent = control.pages.store.lent_to(|borrower| borrower != own);
        if lent < least {
            (least, deadline) = (lent, Deadline::after(&control.platform, control.pages.host_timeout_ms));
        }
        control.check_answered()?;
        let has_ended = lent == 0 || deadline.has_passed(&control.platform);
        poll_again(if has_ended { Poll::Ready(Ok(())) } else { Poll::Pending }, context)
    })
    .await
}

/// Enables the host or the VFs, unless their vports could not be set up.
pub(super) async fn start_wanted(
    control: &mut Control,
    outcome: &mut Result<(), Error>,
) -> Result<(), Error> {
    let embedded_cpu = control.info.embedded_cpu;
    let Switch { config, fdb, functions, .. } = Switch::of(control)?;
    let (count, has_switch) = (functions.count, fdb.is_some());
    let wanted = if embedded_cpu { 0..u16::from(has_switch && !config.holds_host) } else { 1..count + 1 };
    disable_unfinished(control).await?;
    for number in wanted {
        let vport = Vport::virtual_function(number);
        let is_ready =
            !has_switch || Switch::of(control)?.members.iter().any(|it| it.vport == vport && it.is_ready());
        if is_ready && !control.held(&FUNCTION).any(|function| function.kept[0] == number.into()) {
            put_off(outcome, enable(control, number, count).await)?;
            put_off(outcome, disable_unfinished(control).await)?;
        }
    }
    place(control, count).await
}

/// A VF without its vectors is disabled before any driver can load on it, and the next try takes it through every step.
async fn disable_unfinished(control: &mut Control) -> Result<(), Error> {
    let Some(number) = Switch::of(control)?.functions.starting.take() else { return Ok(()) };
    control.ledger.doom(|it| core::ptr::eq(it.kind, &FUNCTION) && it.object.kept[0] == number.into());
    control.destroy_unused().await
}

async fn enable(control: &mut Control, number: u16, count: u16) -> Result<(), Error> {
    let (switch, is_host) = (Switch::of(control)?, number == Vport::HOST.number());
    if is_host {
        // What the card said of a disabled host's VFs did not count.
        switch.functions.changes.note();
        switch.untold = true;
    }
    switch.functions.starting = (!is_host).then_some(number);
    control.create(&FUNCTION, Owner::DEVICE, EnableHca::default().set_function_id(number)).await?;
    if !is_host {
        give_vectors(control, number, count).await?;
    }
    Switch::of(control)?.functions.starting = None;
    Ok(())
}

/// Where the VFs' MSI-X vectors come from a pool, Linux gives each an equal share, up to half of the most.
async fn give_vectors(control: &mut Control, number: u16, count: u16) -> Result<(), Error> {
    let limits: GeneralCapabilities = control.capabilities(CapabilityPage::GENERAL.maximum()).await?;
    let (pool, general) = (limits.num_total_dynamic_vf_msix(), &control.info.general);
    let share = (pool / u32::from(count.max(1))).min(u32::from(general.max_dynamic_vf_msix_table_size() / 2));
    let vectors = (share as u16).max(general.min_dynamic_vf_msix_table_size().into());
    if pool != 0 {
        let mut query = QueryCapabilities::default();
        query.set_op_mod(CapabilityPage::GENERAL.maximum()).set_other_function(true).set_function_id(number);
        let mut page: GeneralCapabilities = control.query(&query).await?;
        set_page(control, query, page.set_dynamic_msix_table_size(vectors)).await?;
    }
    Ok(())
}

/// The command starts as the query does.
fn set_page<'a>(
    control: &'a mut Control,
    mut query: QueryCapabilities,
    page: &GeneralCapabilities,
) -> Done<'a> {
    let header = query.set_opcode(mlx_regs::Opcode::SET_HCA_CAP).as_bytes();
    control.run(Request::raw(header, 0).followed_by(page).padded_to(SetCapabilities::SIZE))
}

/// Firmware may want pages meanwhile.
async fn place(control: &mut Control, count: u16) -> Result<(), Error> {
    poll_fn(|context| {
        control.advance();
        poll_again(poll_placed(control, count), context)
    })
    .await
}

/// Ready when the bus has that many VFs. What an earlier call started ends first.
fn poll_placed(control: &mut Control, count: u16) -> Poll<Result<(), Error>> {
    let platform = control.platform.clone();
    let Some(bus) = &mut Switch::of(control)?.functions.bus else { return Poll::Ready(Ok(())) };
    if let Some(deadline) = bus.deadline.take() {
        let expired = deadline.has_passed(&platform);
        if !bus.hal.is_ready()? {
            bus.deadline = (!expired).then_some(deadline);
            return if expired {
                Poll::Ready(Err(deadline.timeout(Awaited::VirtualFunctions)))
            } else {
                Poll::Pending
            };
        }
        bus.is_confirmed = true;
    }
    if bus.asked == count && bus.is_confirmed {
        return Poll::Ready(Ok(()));
    }
    (bus.asked, bus.is_confirmed) = (count, false);
    bus.hal.start(count)?;
    bus.deadline = Some(Deadline::after(&platform, RESET_TIMEOUT_MS));
    Poll::Pending
}

/// At teardown the VFs leave the bus, before the ledger has them disabled.
pub(super) fn leave_bus_at_close(control: &mut Control) -> Poll<()> {
    if control.function.condition() == Condition::Closed {
        let outcome = ready!(poll_placed(control, 0));
        Switch::of(control).into_iter().for_each(|switch| switch.functions.bus = None);
        if let Err(error) = &outcome {
            control.upkeep_failed(error);
        }
    }
    Poll::Ready(())
}
