//! What later firmware tells about itself. Linux reads each of these as soon as a capability offers it.

use mlx_regs::Status;
use mlx_regs::counter::QueryEnvironment;
use mlx_regs::diagnostic::{BufferCapabilities, DefaultTimeouts, PortChecks, ResourceDump, Timeout};
use mlx_regs::port::{AccessRegister, RegisterId};

use super::port::first_port;
use super::{Call, Outcome, ensure, existing, refuse};
use crate::datapath::{ANY_QUEUE, Access, KeyUser};
use crate::model::Model;

/// The segment that lists what can be dumped. Source: Linux 6.12, mlx5/core/diag/rsc_dump.c.
const MENU: u16 = 0xffff;
/// More than the headers before the menu's first record.
const EMPTY_MENU: [u8; 64] = [0; 64];

impl Model {
    pub(super) fn diagnostic_register(&mut self, call: Call<AccessRegister>) -> Outcome {
        let general = *self.function.capabilities.general();
        match call.input.register_id() {
            RegisterId::DTOR if general.dtor() => self.register(call, Self::default_timeouts),
            RegisterId::PCMR if general.ports_check() => self.register(call, Self::port_checks),
            RegisterId::SBCAM if general.sbcam_reg() => self.register(call, Self::buffer_capabilities),
            RegisterId::RESOURCE_DUMP if general.debug() => self.register(call, Self::resource_dump),
            _ => refuse(Status::BAD_PARAMETER, "the function does not have this register"),
        }
    }

    /// The time that firmware asks for, if it publishes its timeouts. `usual` is Linux's own.
    pub(crate) fn timeout(&self, usual_seconds: u32) -> Timeout {
        let mut timeout = Timeout::ZERO;
        if self.function.capabilities.general().dtor() {
            let factor = if self.options.firmware.slow_firmware { 6 } else { 1 };
            timeout.set_to_multiplier(1).set_to_value(usual_seconds * factor);
        }
        timeout
    }

    fn default_timeouts(&mut self, register: &mut DefaultTimeouts, write: bool) -> Outcome {
        *register = DefaultTimeouts::ZERO;
        *register.health_poll_to_mut() = self.timeout(2);
        *register.reclaim_pages_to_mut() = self.timeout(5);
        *register.reclaim_vfs_pages_to_mut() = self.timeout(120);
        ensure(!write, "the timeouts can only be read")
    }

    /// The port checks each frame's checksum, and cannot be told otherwise.
    fn port_checks(&mut self, register: &mut PortChecks, write: bool) -> Outcome {
        first_port(register.local_port())?;
        register.set_fcs_cap(false).set_fcs_chk(true);
        ensure(!write, "the port's checks cannot be changed")
    }

    /// The cell is the one that Linux assumes of a card without this register.
    fn buffer_capabilities(&mut self, register: &mut BufferCapabilities, write: bool) -> Outcome {
        register.set_cap_cell_size(128);
        ensure(!write, "the buffer's capabilities can only be read")
    }

    fn resource_dump(&mut self, register: &mut ResourceDump, _write: bool) -> Outcome {
        ensure(register.segment_type() == MENU && !register.inline_dump(), "there is nothing to dump")?;
        let objects = &self.function.objects;
        let domain = existing(objects.keys.get(&(register.mkey() >> 8)))?.context.pd();
        let user = KeyUser { domain, queue: ANY_QUEUE, reserved_key: false };
        let length = EMPTY_MENU.len().min(register.size() as usize);
        let memory = objects.resolve(user, register.mkey(), register.address(), length, Access::LocalWrite);
        for part in existing(memory)? {
            self.bus.write(part.start, &EMPTY_MENU[..(part.end - part.start) as usize])?;
        }
        register.set_size(length as u32).set_more_dump(false);
        Ok(())
    }

    /// The model counts nothing here.
    pub(super) fn query_environment(&mut self, call: Call<QueryEnvironment>) -> Outcome {
        if !self.function.capabilities.general().vnic_env_queue_counters() {
            return refuse(Status::BAD_OPCODE, "this firmware has no diagnostic counters");
        }
        self.named_vport(call.input.other_vport(), call.input.vport_number()).map(drop)
    }
}
