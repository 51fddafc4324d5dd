//! The stages that a function goes through, and the commands that move it between them.

use std::collections::BTreeSet;

use mlx_regs::Status;
use mlx_regs::command::Nop;
use mlx_regs::function::{
    DisableHca, EnableHca, InitHca, QueryAdapter, QueryInterfaceStep, SetDriverVersion, SetInterfaceStep,
    TeardownHca, TeardownProfile,
};

use super::pages::Owner;
use super::{Call, Capabilities, Outcome, Port, Vport, ensure, refuse};
use crate::Violation;
use crate::datapath::Objects;
use crate::eswitch::{HOST, Role};
use crate::ledger::Ledger;
use crate::model::{Model, Work};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Disabled,
    Enabled,
    /// Enabled, and holding its boot pages.
    Booted,
    Running,
}

#[derive(Default)]
pub(crate) struct Lifecycle {
    /// Never `Booted`, which follows from the pages held.
    pub(super) stage: Stage,
    pub(super) interface_step: u16,
    /// The functions that it has enabled: its VFs, or as 0 a DPU's host.
    pub(crate) others: BTreeSet<u16>,
}

impl Lifecycle {
    pub(crate) fn is_enabled(&self) -> bool {
        self.stage != Stage::Disabled
    }

    pub(crate) fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }
}

fn in_order(holds: bool, otherwise: &'static str) -> Outcome {
    if holds { Ok(()) } else { refuse(Status::BAD_SYSTEM_STATE, otherwise) }
}

impl Model {
    pub(super) fn require_stage(&self, needed: Stage) -> Outcome {
        let stage = self.function.lifecycle.stage;
        match needed {
            Stage::Disabled => Ok(()),
            _ if stage == Stage::Disabled => in_order(false, "the function is not enabled"),
            Stage::Enabled => Ok(()),
            Stage::Booted => {
                in_order(stage == Stage::Running || self.has_boot_pages(), "firmware lacks its boot pages")
            }
            Stage::Running => in_order(stage == Stage::Running, "the function is not initialised"),
        }
    }

    pub(super) fn nop(&mut self, _: Call<Nop>) -> Outcome {
        Ok(())
    }

    pub(super) fn enable(&mut self, call: Call<EnableHca>) -> Outcome {
        let owner = self.owner(call.input.embedded_cpu_function(), call.input.function_id())?;
        let lifecycle = &mut self.function.lifecycle;
        if let Owner::Other(function) = owner {
            ensure(function <= self.config.most_functions(), "only its own host enables a DPU's VF")?;
            in_order(lifecycle.stage == Stage::Running, "the function is not initialised")?;
            in_order(lifecycle.others.insert(function), "that function is already enabled")?;
            self.request_host_pages();
        } else {
            in_order(lifecycle.stage == Stage::Disabled, "the function is already enabled")?;
            lifecycle.stage = Stage::Enabled;
        }
        Ok(())
    }

    pub(super) fn disable(&mut self, call: Call<DisableHca>) -> Outcome {
        let owner = self.owner(call.input.embedded_cpu_function(), call.input.function_id())?;
        let function = &mut self.function;
        if let Owner::Other(other) = owner {
            in_order(function.lifecycle.others.remove(&other), "that function is not enabled")?;
            self.request_host_pages();
            return Ok(());
        }
        in_order(function.lifecycle.stage != Stage::Running, "the function has not been torn down")?;
        // A driver cannot be blamed for pages that firmware would not return.
        let pages = function.pages.held();
        if pages > 0 && self.options.reclaim_limit != Some(0) && !self.faults.keeps_pages {
            self.bus.violate(Violation::DisabledWithPages { pages });
        }
        function.pages.stop_asking();
        function.lifecycle = Lifecycle::default();
        function.capabilities = Capabilities::new(self.profile, &self.options);
        Ok(())
    }

    pub(super) fn query_interface_step(&mut self, call: Call<QueryInterfaceStep>) -> Outcome {
        call.reply.set_current_issi(self.function.lifecycle.interface_step).set_supported_issi_dw0(1 << 1);
        Ok(())
    }

    pub(super) fn set_interface_step(&mut self, call: Call<SetInterfaceStep>) -> Outcome {
        in_order(self.function.lifecycle.stage != Stage::Running, "the function is already initialised")?;
        ensure(call.input.current_issi() == 1, "only step 1 of the interface is supported")?;
        self.function.lifecycle.interface_step = 1;
        Ok(())
    }

    pub(super) fn initialize(&mut self, _: Call<InitHca>) -> Outcome {
        in_order(self.function.lifecycle.stage != Stage::Running, "the function is already initialised")?;
        if !self.has_init_pages() || self.ties.lacks_pages {
            return refuse(Status::NO_RESOURCES, "firmware lacks its init pages");
        }
        self.function.lifecycle.stage = Stage::Running;
        self.start_port();
        Ok(())
    }

    pub(super) fn tear_down(&mut self, call: Call<TeardownHca>) -> Outcome {
        let general = self.function.capabilities.general();
        match call.input.profile() {
            TeardownProfile::GRACEFUL_CLOSE => {}
            // The driver then stops the function through the initialisation segment.
            TeardownProfile::PREPARE_FAST_TEARDOWN if general.fast_teardown() => return Ok(()),
            TeardownProfile::FORCE_CLOSE if general.force_teardown() => {
                self.function.objects = Objects::default()
            }
            _ => return refuse(Status::BAD_PARAMETER, "the function lacks this kind of teardown"),
        }
        in_order(self.function.lifecycle.others.is_empty(), "another function is still enabled")?;
        self.leave_switch();
        self.end_page_needs();
        let function = &mut self.function;
        // Linux 6.12 sets up an embedded CPU's ingress ACL twice, and never frees the first one's rewrite.
        let is_excused = |kind| self.role == Role::EmbeddedCpu && kind == crate::ObjectKind::Rewrite;
        for object in function.objects.ledger.objects().filter(|object| !is_excused(object.kind)) {
            self.bus.violate(Violation::TeardownWithLiveObject { object });
        }
        function.objects = Objects::default();
        function.objects.ledger = Ledger::new(&self.options, 0);
        function.lifecycle.stage = Stage::Enabled;
        function.vport = Vport::new(self.mac, &function.capabilities, &self.options);
        // The port is not the function's: it keeps its settings, and so a loopback that was left on.
        if self.role == Role::Virtual {
            function.port = Port::new(self.profile, &self.options);
            self.tell_wire();
        }
        self.cancel(|work| !matches!(work, Work::Commands | Work::Link));
        Ok(())
    }

    pub(super) fn query_adapter(&mut self, call: Call<QueryAdapter>) -> Outcome {
        let adapter =
            call.reply.query_adapter_struct_mut().set_ieee_vendor_id(0x2c9).set_vsd_vendor_id(0x15b3);
        let id = self.profile.board_id().as_bytes();
        adapter.vsd_contd_psid_mut()[..id.len()].copy_from_slice(id);
        Ok(())
    }

    pub(super) fn set_driver_version(&mut self, _: Call<SetDriverVersion>) -> Outcome {
        if self.function.capabilities.general().driver_version() {
            Ok(())
        } else {
            refuse(Status::BAD_OPCODE, "this firmware takes no driver version")
        }
    }

    /// The function that a command's `embedded_cpu_function` and `function_id` name.
    pub(super) fn owner(&self, embedded_cpu: bool, function_id: u16) -> Result<Owner, super::Refusal> {
        match (self.role, embedded_cpu, function_id) {
            (Role::EmbeddedCpu, true, 0) => Ok(Owner::Own),
            (_, true, _) => refuse(Status::BAD_PARAMETER, "there is no such embedded-CPU function"),
            (Role::EmbeddedCpu, false, HOST) => Ok(Owner::Other(HOST)),
            (_, false, 0) => Ok(Owner::Own),
            _ if function_id <= self.config.most_functions() || self.has_member(function_id) => {
                Ok(Owner::Other(function_id))
            }
            _ => refuse(Status::BAD_PARAMETER, "there is no such virtual function"),
        }
    }
}
