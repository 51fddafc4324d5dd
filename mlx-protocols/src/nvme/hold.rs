//! The wait until a lost controller can write no more: section 9.6 of the NVMe base specification, revision 2.1.

use core::time::Duration;

use super::wire::controller;

/// What the wait needs to know of a controller.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    id: u16,
    /// The longest that it takes to notice that its host is gone.
    to_notice: Duration,
    /// And then to end its commands, or zero if it does not say.
    to_quiesce: Duration,
}

impl Lifetime {
    /// From its Identify data, and the Keep Alive timeout that it was asked for.
    pub(super) fn new(id: u16, of_controller: &[u8], keep_alive_ms: u32) -> Self {
        let step_ms = (100 * u32::from(controller::KEEP_ALIVE_STEP.get(of_controller))).max(1);
        let keep_alive = Duration::from_millis(keep_alive_ms.next_multiple_of(step_ms).into());
        // One that counts any traffic looks only once in each period, and so may take one more.
        let counts_traffic = controller::ATTRIBUTES.get(of_controller) & controller::TRAFFIC_KEEPS_ALIVE != 0;
        Self {
            id,
            to_notice: keep_alive * if counts_traffic { 3 } else { 2 },
            to_quiesce: Duration::from_millis(controller::QUIESCE_MS.get(of_controller).into()),
        }
    }

    /// `allowance` stands in for a time to quiesce that it did not report.
    pub(super) fn lost(self, now: Duration, allowance: Duration) -> Hold {
        let to_quiesce = if self.to_quiesce.is_zero() { allowance } else { self.to_quiesce };
        Hold { lost: self, until: now.saturating_add(self.to_notice).saturating_add(to_quiesce) }
    }
}

/// A controller that was lost with a write unanswered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    lost: Lifetime,
    until: Duration,
}

impl Hold {
    /// Whether a new controller may be used.
    pub(super) fn lets_in(&mut self, id: u16, now: Duration) -> bool {
        // Not in the specification. But no two controllers have the same id, and Linux's target and SPDK's free one
        // only when its last command has ended.
        if id == self.lost.id {
            self.until = self.until.min(now.saturating_add(self.lost.to_quiesce));
        }
        now >= self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvme::wire::put;

    /// The first second in which a controller of `id` is let in, when it is offered from second 5 on.
    fn first_second(fields: &[(usize, &[u8])], id: u16) -> Option<u64> {
        let mut data = [0; 512];
        fields.iter().for_each(|&(offset, bytes)| put(&mut data, offset, bytes));
        let mut hold = Lifetime::new(7, &data, 20_000).lost(Duration::ZERO, Duration::from_secs(10));
        (5..200).find(|&second| hold.lets_in(id, Duration::from_secs(second)))
    }

    #[test]
    fn the_hold_lasts_two_or_three_keep_alive_timeouts_and_the_quiesce_time() {
        let (counts_traffic, steps_of_15_s) = ((96, &[0x40][..]), (320, &[150][..]));
        let quiesces_in_30_s = (386, &[0x30, 0x75][..]);
        assert_eq!(first_second(&[], 8), Some(50));
        assert_eq!(first_second(&[counts_traffic], 8), Some(70));
        assert_eq!(first_second(&[counts_traffic, steps_of_15_s], 8), Some(100));
        assert_eq!(first_second(&[quiesces_in_30_s], 8), Some(70));
        assert_eq!(first_second(&[counts_traffic], 7), Some(5));
        assert_eq!(first_second(&[quiesces_in_30_s], 7), Some(35));
    }
}
