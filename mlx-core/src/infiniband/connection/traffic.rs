//! Moving the connection manager's messages, and whatever else of its work needs the card.

use mlx_fabric::Mad;

use super::ConnectionEvent as Event;
use super::incoming::Arrival;
use super::slot::{Obstacle, Slot, State};
use crate::device::Control;
use crate::hal::Hal;
use crate::infiniband::{Management, Route};
use crate::rdma::address::neighbours::{self, Resolution};
use crate::rdma::management::{Landing, stop_queue_pair};
use crate::rdma::{Origin, SourceAddress};
use crate::{Device, Error};

impl<H: Hal> Management<H> {
    pub(in crate::infiniband) fn take_connection_message(
        &mut self,
        control: &Control,
        mad: &Mad,
        (origin, landing): (&Origin, Landing),
    ) -> Result<(), Error> {
        let first = self.books.first_address();
        let own = if first.roce {
            let wanted = SourceAddress { gid: landing.gid, vlan: landing.tag & 0xfff, ..first };
            // A request to another of the device's addresses is refused from there.
            self.books.address(&wanted).or_else(|| neighbours::address(control, &wanted))
        } else {
            Some(SourceAddress { partition: landing.tag | 0x8000, ..first })
        };
        let Some(own) = own else {
            self.books.counters.unexpected += 1;
            return Ok(());
        };
        let mut from = Route::back_to(origin, &own, landing.path_bits);
        let known = || neighbours::known(control, &own, from.gid.ip());
        from.mac = self.books.neighbour(from.gid).or_else(known).unwrap_or(from.mac);
        self.connections.take(&Arrival { mad, from, own, now: self.platform.now() }, &mut self.books);
        self.send_connection_messages()
    }

    /// Sends what can go without the device's help.
    pub(super) fn send_connection_messages(&mut self) -> Result<(), Error> {
        let now = self.platform.now();
        while let Some(index) = self.connections.next_to_send(now)
            && let Some(slot) = self.connections.get(index)
        {
            if slot.lacks_mac() || !self.can_send_from(&slot.own) {
                self.connections.change(index, |slot| slot.obstacle = Some(Obstacle::Device));
            } else if !self.send_message_of(index)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns `false` if there is no buffer for it yet.
    fn send_message_of(&mut self, index: usize) -> Result<bool, Error> {
        let Some(slot) = self.connections.get(index) else { return Ok(true) };
        let (own, way, message) = (slot.own, slot.way(), slot.message);
        if !self.has_room_from(&own)? {
            return Ok(false);
        }
        self.connections.change(index, |slot| (slot.unsent, slot.obstacle) = (false, None));
        self.post_from(&own, way, &message).map(|()| true)
    }

    pub(in crate::infiniband) async fn serve_connections(
        &mut self,
        device: &mut Device<H>,
    ) -> Result<(), Error> {
        self.connections.follow_handles(&self.platform);
        self.connections.run_timers(self.platform.now(), &mut self.books.counters);
        self.send_connection_messages()?;
        let changes = neighbours::changes(device.engine());
        if core::mem::replace(&mut self.books.neighbour_changes, changes) != changes {
            self.connections.note_neighbours();
            // As many get their turn as there is room for.
            while let Some(index) = self.connections.next_for_questions()
                && self.clear_way(device, index).await?
                && self.connections.get(index).is_some_and(|slot| slot.obstacle != Some(Obstacle::Questions))
            {
            }
        }
        while let Some(index) = self.connections.next_for_device()
            && self.clear_way(device, index).await?
        {
            self.send_connection_messages()?;
        }
        while let Some(index) = self.connections.next_to_stop() {
            let control = device.control().await;
            let taken = self
                .connections
                .change(index, |slot| slot.orphan.take().or_else(|| slot.release_queue_pair()));
            if let Some((number, _)) = taken.flatten().filter(|(_, pair)| !pair.has_ended()) {
                stop_queue_pair(control, number).await?;
            }
        }
        Ok(())
    }

    /// Finds a slot's neighbour, and opens its partition. Returns `false` if it must wait for a buffer.
    async fn clear_way(&mut self, device: &mut Device<H>, index: usize) -> Result<bool, Error> {
        let Some(&Slot { own, route, unsent, .. }) = self.connections.get(index) else { return Ok(false) };
        if !own.roce {
            self.open_partition(device, own.partition).await?;
        } else {
            let control = device.control().await;
            let is_held = self.can_send_from(&own)
                || neighbours::address(control, &own).is_some_and(|it| it.gid_index == own.gid_index);
            let resolution = match Some(route.mac).filter(|mac| mac.is_unicast()) {
                _ if !is_held => Resolution::Failed,
                Some(mac) => Resolution::Found(mac),
                None => neighbours::resolve(control, &own, route.gid.ip()),
            };
            self.connections.change(index, |slot| match resolution {
                Resolution::Found(mac) => (slot.route.mac, slot.obstacle) = (mac, Some(Obstacle::Device)),
                Resolution::Pending => slot.obstacle = Some(Obstacle::Neighbour),
                Resolution::Crowded => slot.obstacle = Some(Obstacle::Questions),
                Resolution::Failed => slot.give_up_on_neighbour(),
            });
            if !matches!(resolution, Resolution::Found(_)) {
                self.books.counters.dropped += u64::from(unsent && resolution == Resolution::Failed);
                return Ok(true);
            }
        }
        if unsent {
            return self.send_message_of(index);
        }
        self.connections.change(index, |slot| slot.obstacle = None);
        Ok(true)
    }
}

impl Slot {
    /// A peer's request still goes to the program, which may know the neighbour.
    fn give_up_on_neighbour(&mut self) {
        if matches!(self.state, State::Asking | State::LookingUp) {
            self.close(Event::Unreachable);
        }
        (self.unsent, self.obstacle) = (false, None);
    }
}
