//! Functions as they come and go: who has enabled each, and the pages that it needs from the manager.

use mlx_regs::Status;
use mlx_regs::capability::GeneralCapabilities;
use mlx_regs::eswitch::{AdminState, QueryHostFunctions};
use mlx_regs::event::EventType;

use super::{HOST, Role};
use crate::Profile;
use crate::firmware::{Call, Outcome, ensure, refuse};
use crate::model::Model;

/// What a VF needs as soon as it is enabled, unless it needs none at all: a physical function's pages to boot.
const BOOT_PAGES: u16 = 6;

impl Model {
    /// How many of this function's VFs are on the bus.
    fn functions_on_bus(&self) -> u16 {
        self.config.virtual_functions().max(self.ties.standing)
    }

    /// The function that has the VFs.
    fn parent(&self) -> &Self {
        self.ties.members.get(&HOST).unwrap_or(self)
    }

    pub(crate) fn query_host_functions(&mut self, call: Call<QueryHostFunctions>) -> Outcome {
        if self.profile != Profile::BlueFieldDpu || self.role != Role::EmbeddedCpu {
            return refuse(Status::BAD_OPCODE, "only the manager of a DPU has a host");
        }
        let host = call.reply.host_params_context_mut();
        host.set_host_pf_disabled(!self.function.lifecycle.others.contains(&HOST));
        host.set_host_num_of_vfs(self.parent().functions_on_bus());
        host.set_host_total_vfs(self.options.most_functions(self.profile));
        Ok(())
    }

    /// SET_HCA_CAP for one of the function's VFs, which can change only how many vectors that has.
    pub(crate) fn assign_vectors(&mut self, function: u16, wanted: &GeneralCapabilities) -> Outcome {
        let (general, vectors) = (self.function.capabilities.general(), wanted.dynamic_msix_table_size());
        ensure(general.num_total_dynamic_vf_msix() != 0, "there are no other functions to manage")?;
        ensure(self.function.lifecycle.others.contains(&function), "that function is not enabled")?;
        let allowed =
            general.min_dynamic_vf_msix_table_size().into()..=general.max_dynamic_vf_msix_table_size();
        ensure(allowed.contains(&vectors), "a VF cannot have that many vectors")?;
        self.member(function).ties.vectors = vectors;
        Ok(())
    }

    /// The MSI-X vectors that its EQs can use.
    pub(crate) fn usable_vectors(&self) -> u16 {
        if self.is_member() && self.options.firmware.pools_vectors {
            self.ties.vectors
        } else {
            self.role.vectors()
        }
    }

    /// Brings each member into line with what the others have done. Returns whether any then ran commands.
    pub(super) fn follow_functions(&mut self) -> bool {
        let (parent, mut ran) = (self.parent(), false);
        let (on_bus, last) = (parent.functions_on_bus(), parent.function.lifecycle.others.last().copied());
        let known = self.ties.members.last_key_value().map(|(&vport, _)| vport);
        for vport in HOST..=on_bus.max(last.max(known).unwrap_or(HOST)) {
            if self.has_member(vport) {
                ran |= self.follow_member(vport, on_bus);
            }
        }
        self.tell_changes(self.own_vport());
        if let Some(host) = self.ties.members.get_mut(&HOST)
            && std::mem::replace(&mut host.ties.told_functions, on_bus) != on_bus
        {
            self.raise_event(EventType::FUNCTIONS_CHANGED, 0, &[]);
        }
        ran
    }

    fn follow_member(&mut self, vport: u16, on_bus: u16) -> bool {
        let (manager, parent) = (&self.function.lifecycle, self.parent());
        let is_enabled = match vport {
            HOST => manager.others.contains(&HOST),
            _ if !manager.is_running() || parent.ties.is_held => false,
            _ => vport <= parent.ties.standing || parent.function.lifecycle.others.contains(&vport),
        };
        let has_link = match self.admin_state(vport) {
            AdminState::UP => true,
            AdminState::FOLLOWS_PORT => self.function.port.link,
            _ => false,
        };
        let rate = self.rate_of(vport);

        let member = self.member(vport);
        member.ties.is_absent = vport > on_bus;
        let is_held = !is_enabled || member.ties.is_absent;
        if !std::mem::replace(&mut member.ties.is_held, is_held) && is_held {
            member.stop_function();
            member.function.stopped = true;
        }
        if member.carrier != (has_link && !is_held) {
            member.set_carrier(!member.carrier);
        }
        member.ties.shaper.megabits = rate;

        let (choices, has_driver) = (&member.options.firmware, member.function.lifecycle.is_enabled());
        let base = u32::from(if vport == HOST {
            choices.host_pages
        } else {
            BOOT_PAGES.min(choices.function_pages)
        });
        let running = u32::from(choices.function_pages).saturating_add(member.ties.extra_pages);
        let need = base.saturating_add(if has_driver { running } else { 0 });
        let (awaits, lacks) = self.need_pages_of(vport, if is_enabled { need } else { 0 });
        self.tell_changes(vport);

        let member = self.member(vport);
        member.ties.lacks_pages = lacks;
        let is_released = std::mem::replace(&mut member.ties.awaits_pages, awaits) && !awaits;
        if is_released {
            member.run_commands();
        }
        is_released
    }
}
