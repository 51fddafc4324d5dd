//! Packet pacing: a table of rates, which send queues name.

use std::time::Duration;

use mlx_regs::Status;
use mlx_regs::actions::SetRateLimit;

use crate::firmware::{Call, Outcome, ensure, refuse};
use crate::model::Model;

/// The bit of MODIFY_SQ's mask for `packet_pacing_rate_limit_index`.
pub(super) const MODIFY_RATE: u64 = 1;

impl Model {
    pub(crate) fn set_rate_limit(&mut self, call: Call<SetRateLimit>) -> Outcome {
        let limits = &self.function.capabilities.scheduling;
        if !self.function.capabilities.general().qos() || !limits.packet_pacing() {
            return refuse(Status::BAD_OPCODE, "the function cannot pace");
        }
        let (index, context) = (call.input.rate_limit_index(), call.input.ctx());
        ensure((1..limits.packet_pacing_rate_table_size()).contains(&index), "the table has no such rate")?;
        ensure(
            context.burst_upper_bound() == 0 && context.typical_packet_size() == 0,
            "bursts are not modelled",
        )?;
        let (rate, range) =
            (context.rate_limit(), limits.packet_pacing_min_rate()..=limits.packet_pacing_max_rate());
        ensure(rate == 0 || range.contains(&rate), "the rate is out of range")?;
        // Linux empties an entry while a queue still names it.
        let rates = &mut self.function.objects.rates;
        if rate == 0 {
            rates.remove(&index)
        } else {
            rates.insert(index, rate)
        };
        Ok(())
    }

    /// How long that many bytes take at the rate of this index.
    pub(super) fn paced_time(&self, index: u16, bytes: u64) -> Duration {
        let kilobits = self.function.objects.rates.get(&index);
        kilobits
            .map_or(Duration::ZERO, |&kilobits| Duration::from_nanos(bytes * 8_000_000 / u64::from(kilobits)))
    }
}
