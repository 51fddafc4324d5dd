//! Automatic path migration (APM): a connection that moves to its alternate path.
//!
//! Source: Linux 6.12's hfi1 and rdmavt, which do in software what the card does itself (`ruc.c`, `rc.c`, `qp.c`).

use mlx_regs::address::AddressPath;
use mlx_regs::event::EventType;
use mlx_regs::queue_pair::{MigrationState, OptionalFields, QueuePairContext, QueuePairState};

use super::network::{Link, Route};
use super::packet::Header;
use super::queue_pair::{QueuePair, is_connected};
use crate::firmware::{Outcome, ensure};
use crate::model::Model;

impl Model {
    /// Takes the alternate path and the state of migration from a command, as far as `mask` selects them.
    pub(super) fn take_alternate(
        &self,
        context: &mut QueuePairContext,
        wanted: &QueuePairContext,
        mask: u32,
    ) -> Outcome {
        if mask & OptionalFields::ALTERNATE_PATH.0 != 0 {
            let migrates = self.function.capabilities.general().apm() && self.infiniband.is_some();
            ensure(
                migrates && is_connected(context),
                "only a connection on InfiniBand has an alternate path",
            )?;
            let path = wanted.secondary_address_path();
            self.check_path(path)?;
            self.check_port_and_partition(path)?;
            *context.secondary_address_path_mut() = *path;
        }
        if mask & OptionalFields::MIGRATION_STATE.0 != 0 {
            let allowed = match wanted.pm_state() {
                MigrationState::MIGRATED => context.pm_state() != MigrationState::REARM,
                MigrationState::REARM => {
                    context.pm_state() != MigrationState::ARMED
                        && context.secondary_address_path().rlid() != 0
                }
                _ => false,
            };
            ensure(allowed, "path migration cannot go to that state now")?;
            context.set_pm_state(wanted.pm_state());
        }
        Ok(())
    }

    /// Makes the alternate path the primary one.
    pub(super) fn migrate(&mut self, pair: &mut QueuePair) {
        let context = &mut pair.context;
        *context.primary_address_path_mut() = *context.secondary_address_path();
        context.set_pm_state(MigrationState::MIGRATED);
        pair.requester.retries = 0;
        self.raise_queue_event(EventType::PATH_MIGRATED, pair.number);
    }

    /// Whether a packet is from the peer of a connection, whose MigReq bit it then acts on.
    pub(super) fn follow_peer(&mut self, pair: &mut QueuePair, route: &Route, header: &Header) -> bool {
        let state = pair.context.pm_state();
        if state == MigrationState::ARMED && header.migrated {
            let is_expected = comes_along(pair.context.secondary_address_path(), route);
            match is_expected {
                true => self.migrate(pair),
                // Assumed, from the event's name. hfi1 only drops the packet.
                false => self.raise_queue_event(EventType::PATH_MIGRATION_FAILED, pair.number),
            }
            return is_expected;
        }
        let is_peer = comes_along(pair.context.primary_address_path(), route);
        let sends = pair.context.state() == QueuePairState::READY_TO_SEND;
        if is_peer && sends && state == MigrationState::REARM && !header.migrated {
            pair.context.set_pm_state(MigrationState::ARMED);
        }
        is_peer
    }
}

fn comes_along(path: &AddressPath, route: &Route) -> bool {
    let has_gid = route.global.map(|global| global.source == *path.rgid_rip());
    match route.link {
        Link::Infiniband { source, .. } => source == path.rlid() && has_gid.unwrap_or(!path.grh()),
        Link::Ethernet { .. } => has_gid == Some(true),
    }
}
