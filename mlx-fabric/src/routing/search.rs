//! The searches of the switches that every engine starts from.

use super::{Mark, Router, UNREACHED};
use crate::subnet::{PortId, Subnet, SwitchId};

impl Router<'_> {
    /// Searches breadth first from the `start` switches, along the ports that `pass` allows from one
    /// switch to another. It sets `distance` and `sequence`.
    pub(super) fn search(
        &mut self,
        subnet: &Subnet,
        start: impl Fn(SwitchId, &Mark) -> bool,
        pass: impl Fn(PortId, &Mark, &Mark) -> bool,
    ) {
        self.sequence.clear();
        for &switch in subnet.live.all() {
            self.marks[switch].distance = UNREACHED;
            if start(switch, &self.marks[switch]) {
                self.marks[switch].distance = 0;
                self.sequence.push(switch);
            }
        }
        let mut next = 0;
        while let Some(from) = self.sequence.nth(next) {
            for (port, to) in subnet.neighbours(from) {
                if self.marks[to].distance == UNREACHED && pass(port, &self.marks[from], &self.marks[to]) {
                    self.marks[to].distance = self.marks[from].distance + 1;
                    self.sequence.push(to);
                }
            }
            next += 1;
        }
    }

    pub(super) fn search_from(&mut self, subnet: &Subnet, start: SwitchId) {
        self.search(subnet, |switch, _| switch == start, |_, _, _| true);
    }

    /// Lists, as each switch's choices, its ports to those nearer neighbours that `allow` accepts.
    pub(super) fn offer(&mut self, subnet: &Subnet, allow: impl Fn(&Mark, SwitchId, &Mark) -> bool) {
        for &switch in subnet.live.all() {
            let (from, list) = (&self.marks[switch], subnet.sockets(switch).start);
            let mut count = 0;
            for (port, neighbour) in subnet.neighbours(switch) {
                let to = &self.marks[neighbour];
                if from.distance.checked_sub(1) == Some(to.distance) && allow(from, neighbour, to) {
                    self.channels[list + count].choice = subnet.ports[port].number;
                    count += 1;
                }
            }
            self.marks[switch].choices = count as u8;
        }
    }

    pub(super) fn offer_shortest(&mut self, subnet: &Subnet, target: SwitchId) {
        self.search_from(subnet, target);
        self.offer(subnet, |_, _, _| true);
    }
}
