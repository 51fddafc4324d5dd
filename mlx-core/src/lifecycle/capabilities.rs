//! What bring-up tells firmware about this driver and host.

use mlx_regs::address::RoceCapabilities;
use mlx_regs::capability::{CapabilityPage, SetCapabilities};
use mlx_regs::command::CommandHeader;
use mlx_regs::function::SetDriverVersion;
use mlx_regs::transport::AtomicCapabilities;
use mlx_regs::{Layout, Opcode};
use zerocopy::IntoBytes;

use super::Notes;
use crate::command::Request;
use crate::device::{Control, Done};

/// Starts from the values in force, since one above its limit is refused.
#[inline(never)]
pub(super) fn set_general<'a>(control: &'a mut Control, notes: &Notes) -> Done<'a> {
    let general = &mut { control.info.general };
    general.set_cmdif_checksum(0).set_log_uar_page_sz(0).set_mkey_by_name(notes.has_named_keys);
    // With these, firmware would count on answers to events that this driver does not take.
    general.set_release_all_pages(false).set_pci_sync_for_fw_update_event(false);
    if notes.has_long_cache_lines {
        general.set_cache_line_128byte(control.properties.cache_line >= 128);
    }
    set_page(control, CapabilityPage::GENERAL, general)
}

/// Changes the page that the last command read, so that a path's flow label picks its route through the network.
#[inline(never)]
pub(super) fn take_source_ports(control: &mut Control) -> Done<'_> {
    let mut roce: RoceCapabilities = control.answer().read(Request::INLINE);
    set_page(control, CapabilityPage::ROCE, roce.set_sw_r_roce_src_udp_port(true))
}

/// As in Linux, the rest of the page is zero.
#[inline(never)]
pub(super) fn fetch_in_host_order(control: &mut Control) -> Done<'_> {
    set_page(
        control,
        CapabilityPage::ATOMIC,
        { AtomicCapabilities::ZERO }.set_atomic_req_8b_endianness_mode(1),
    )
}

#[inline(never)]
pub(super) fn set_driver_version(control: &mut Control) -> Done<'_> {
    // The system, the driver and its version, as in Linux.
    const NAME: &str = concat!("Rust,mlx,", env!("CARGO_PKG_VERSION"));
    let mut command = SetDriverVersion::default();
    command.driver_version_mut().iter_mut().zip(NAME.bytes()).for_each(|(place, byte)| *place = byte);
    control.run(&command)
}

fn set_page<'a>(control: &'a mut Control, page: CapabilityPage, values: &impl Layout) -> Done<'a> {
    let mut header = [CommandHeader::ZERO; 2];
    let [first, _] = &mut header;
    first.set_opcode(Opcode::SET_HCA_CAP).set_op_mod(page.maximum());
    // Some functions refuse less than the whole page.
    control.run(Request::raw(header.as_bytes(), 0).followed_by(values).padded_to(SetCapabilities::SIZE))
}
