//! The objects that bring-up makes for all of a device's queues. After a reset it makes them anew.

use mlx_regs::counter::FreeQueueCounters;
use mlx_regs::function::DisableHca;
use mlx_regs::resource::FreeTransportDomain;

use super::Stage;
use crate::command::Request;
use crate::device::{Control, EVENT_QUEUE, Id, Kind, Owner, Recovery};
use crate::dma::Lease;
use crate::queue::Events;
use crate::{Error, Event};

pub(super) static TRANSPORT_DOMAIN: Kind = Kind::new(
    |control, it| control.run(FreeTransportDomain::default().set_transport_domain(it.number)),
    Recovery::Lost,
);

pub(super) static QUEUE_COUNTERS: Kind = Kind::new(
    |control, it| control.run(FreeQueueCounters::default().set_counter_set_id(it.number as u8)),
    Recovery::Lost,
);

/// The host's function, which a DPU's embedded CPU enables.
pub(super) static HOST_FUNCTION: Kind =
    Kind::new(|control, _| control.run(&DisableHca::default()), Recovery::Lost);

impl Stage {
    /// That of the object that it makes.
    pub(super) const fn id(self) -> Id {
        Id::of_stage(self as u8)
    }

    #[inline(never)]
    pub(super) fn create(self, control: &mut Control, kind: &'static Kind, request: Request<'_>) {
        _ = control.create_as(self.id(), kind, Owner::DEVICE, request, None);
    }
}

#[inline(never)]
pub(super) fn create_event_queue(control: &mut Control) -> Result<(), Error> {
    let events = Events::new(&control.platform, control.common.doorbells, Control::UNREAD_EVENTS)?;
    let events = Lease::new(&control.platform, events)?;
    let command = events.describe(0, &Event::subscribed(&control.info));
    _ = control.create_as(
        Stage::EventQueue.id(),
        &EVENT_QUEUE,
        (&events).into(),
        (&command).into(),
        Some(events.ring()),
    );
    control.events = Some(events);
    Ok(())
}
