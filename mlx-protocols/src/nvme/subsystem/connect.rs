//! The Connect command, which admits a host and gives its queue a controller.

use super::{Controller, Fault, Outcome, Role, Store, Subsystem, TargetEvent};
use crate::nvme::Nqn;
use crate::nvme::wire::{Status, Submission, connect};

/// The higher ids are reserved.
const LAST_CONTROLLER: u16 = 0xffef;
/// Where a Connect command has these, for the result of a refusal.
const QUEUE_AT: u64 = 42;
const SIZE_AT: u64 = 44;

fn wrong_data(offset: usize) -> Fault {
    Fault(Status::CONNECT_PARAMETER, connect::IN_DATA | offset as u64)
}

fn name_at(data: &[u8], offset: usize) -> Result<Nqn, Fault> {
    data.get(offset..offset + connect::NAME_BYTES).and_then(Nqn::from_field).ok_or(wrong_data(offset))
}

impl<S: Store, const QUEUES: usize> Subsystem<'_, S, QUEUES> {
    pub(super) fn connect(&mut self, index: usize, command: &Submission, data: &[u8]) -> Outcome {
        let [format_and_queue, size, timeout_ms, ..] = command.words();
        let place = self.places.get(index).ok_or(Status::INTERNAL)?;
        let (queue, from, last_entry) = (place.queue, place.from, size as u16);
        if data.len() != connect::BYTES {
            return Err(Status::INVALID_LENGTH.into());
        } else if format_and_queue as u16 != 0 {
            return Err(Status::CONNECT_FORMAT.into());
        } else if (format_and_queue >> 16) as u16 != queue {
            return Err(Fault(Status::CONNECT_PARAMETER, QUEUE_AT));
        } else if !(1..=place.entries).contains(&last_entry) {
            return Err(Fault(Status::CONNECT_PARAMETER, SIZE_AT));
        }

        let (subsystem, host) = (name_at(data, connect::SUBSYSTEM)?, name_at(data, connect::HOST)?);
        let is_discovery = subsystem.as_str() == Nqn::DISCOVERY && queue == 0;
        if !is_discovery && subsystem != self.config.name {
            return Err(wrong_data(connect::SUBSYSTEM));
        } else if !is_discovery && !self.config.hosts.admit(&host) {
            self.note(TargetEvent::Denied { host, from });
            return Err(Status::CONNECT_HOST.into());
        }

        let (id, role) = match (queue, connect::CONTROLLER.get(data)) {
            (0, connect::ANY_CONTROLLER) => {
                if !is_discovery {
                    self.note(TargetEvent::Admitted { host: host.clone(), from });
                }
                let id = self.unused_id().ok_or(Status::INTERNAL)?;
                (id, Role::Admin(Controller::new(id, host, is_discovery, timeout_ms)))
            }
            (0, _) => return Err(wrong_data(connect::CONTROLLER.0)),
            (_, id) => (id, Role::Io(self.admin_place_for(index, id, &host)?)),
        };
        let place = self.places.get_mut(index).ok_or(Status::INTERNAL)?;
        (place.role, place.entries) = (role, last_entry + 1);
        Ok(id.into())
    }

    /// The place of controller `id`, if the I/O queue at `index` may join it.
    fn admin_place_for(&self, index: usize, id: u16, host: &Nqn) -> Result<usize, Fault> {
        let joining = self.places.get(index).ok_or(Status::INTERNAL)?;
        let found = self.places.iter().enumerate().find_map(|(admin, place)| match &place.role {
            Role::Admin(it)
                if it.id == id && !it.is_discovery && it.host == *host && place.from == joining.from =>
            {
                Some((admin, it))
            }
            _ => None,
        });
        let (admin, controller) = found.ok_or(wrong_data(connect::CONTROLLER.0))?;
        let mut siblings =
            self.places.iter().filter(|place| matches!(place.role, Role::Io(it) if it == admin));
        if !controller.is_ready() || siblings.any(|place| place.queue == joining.queue) {
            return Err(Status::OUT_OF_SEQUENCE.into());
        }
        Ok(admin)
    }

    /// The lowest, as under Linux, so that a host that comes back can tell that its last controller has ended.
    fn unused_id(&self) -> Option<u16> {
        let is_used = |id| (0..QUEUES).any(|place| self.controller(place).is_some_and(|it| it.id == id));
        (1..=LAST_CONTROLLER).find(|&id| !is_used(id))
    }
}
