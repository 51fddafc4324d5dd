//! Firmware's signs of life and of failure, and the reset of firmware itself.

use std::time::Duration;

use mlx_regs::init::{HealthBuffer, HealthSyndrome, RESET_REQUESTED};
use zerocopy::IntoBytes;

use super::Port;
use crate::model::Model;
use crate::{Card, Profile};

/// How long the health counter of slow firmware takes for a step.
const SLOW_STEP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Health {
    syndrome: Option<HealthSyndrome>,
    wants_reset: bool,
    /// When firmware stopped, if it has.
    pub(super) stopped: Option<Duration>,
}

impl Health {
    /// The first syndrome stays.
    pub(crate) fn warn(&mut self, syndrome: HealthSyndrome) {
        self.syndrome.get_or_insert(syndrome);
    }

    pub(crate) fn stop(&mut self, now: Duration, syndrome: Option<HealthSyndrome>) {
        self.stopped.get_or_insert(now);
        self.syndrome = syndrome.or(self.syndrome);
        self.wants_reset |= syndrome.is_some();
    }

    /// The word at `offset` in the health buffer. All but the syndrome is made up.
    pub(crate) fn word(&self, offset: usize) -> u32 {
        let mut buffer = HealthBuffer::ZERO;
        if let Some(syndrome) = self.syndrome {
            buffer.set_synd(syndrome).set_ext_synd(0x8a02).set_assert_exit_ptr(0x80_51f0);
            buffer.set_rfr_severity(if self.wants_reset { RESET_REQUESTED } else { 0 });
        }
        buffer.as_bytes()[offset..].first_chunk().map_or(0, |&word| u32::from_be_bytes(word))
    }
}

impl Card {
    /// How often a driver has reset the card's firmware, rather than only the function.
    pub fn firmware_resets(&self) -> usize {
        self.inspect(|model| model.firmware_resets)
    }
}

impl Model {
    pub(crate) fn health_counter(&self) -> u32 {
        let step = if self.options.firmware.slow_firmware { SLOW_STEP.as_micros() } else { 1 };
        (self.health.stopped.unwrap_or(self.now).as_micros() / step) as u32 & 0xff_ffff
    }

    pub(crate) fn queues_run(&self) -> bool {
        self.health.stopped.is_none() || self.options.firmware.queues_outlive_firmware
    }

    pub(crate) fn offers_firmware_reset(&self) -> bool {
        let could = !self.is_virtual() && !self.is_member() && self.profile != Profile::Cx4LxRecorded;
        could && self.options.firmware.offers_firmware_reset
    }

    /// Follows the stop of the function. The port's settings are assumed to be lost too.
    pub(crate) fn restart_firmware(&mut self) {
        (self.health, self.firmware_resets) = (Health::default(), self.firmware_resets + 1);
        self.firmware_reset_until = self.now.saturating_add(self.options.firmware.firmware_reset_time);
        self.initializing_until = self.firmware_reset_until.saturating_add(self.options.firmware.start_time);
        let old = std::mem::replace(&mut self.function.port, Port::new(self.profile, &self.options)).physical;
        let new = &mut self.function.port.physical;
        (new.cage, new.partner) = (old.cage, old.partner);
        self.tell_wire();
    }
}
