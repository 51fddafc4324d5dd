//! VFIO's system calls, each behind a function with the right argument.

use std::ffi::{CString, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, opcode};
use vfio_bindings::bindings::vfio::*;

use crate::PciAddress;

/// The requests' numbers in `linux/vfio.h`, counted from `VFIO_BASE`.
#[derive(Clone, Copy)]
enum Request {
    SetIommu = 2,
    GroupStatus = 3,
    SetContainer = 4,
    OpenDevice = 6,
    DeviceInfo = 7,
    RegionInfo = 8,
    InterruptInfo = 9,
    SetInterrupts = 10,
    Reset = 11,
    IommuInfo = 12,
    Map = 13,
    Unmap = 14,
}

struct Call(Request, *mut c_void);

// SAFETY: Whoever makes a call vouches for its argument, and the output is the plain return value.
unsafe impl Ioctl for Call {
    type Output = IoctlOutput;
    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        opcode::none(VFIO_TYPE, VFIO_BASE as u8 + self.0 as u8)
    }

    fn as_ptr(&mut self) -> *mut c_void {
        self.1
    }

    unsafe fn output_from_ptr(output: IoctlOutput, _: *mut c_void) -> Result<IoctlOutput> {
        Ok(output)
    }
}

/// # Safety
///
/// `argument` is what `linux/vfio.h` prescribes for `request`.
unsafe fn call<T>(file: &File, request: Request, argument: *mut T) -> Result<IoctlOutput> {
    // SAFETY: The caller's promise.
    rustix::io::retry_on_intr(|| unsafe { rustix::ioctl::ioctl(file, Call(request, argument.cast())) })
}

/// Makes a request whose argument is a structure that starts with its own size, and gives the structure back.
macro_rules! exchange {
    ($file:expr, $request:ident, $structure:ident { $($field:ident: $value:expr),* }) => {{
        let mut argument = $structure::default();
        argument.argsz = size_of::<$structure>() as u32;
        $(argument.$field = $value;)*
        // SAFETY: Each use names its request's own structure, and the kernel stays within `argsz`.
        unsafe { call($file, Request::$request, &raw mut argument) }.map(|_| argument)
    }};
}

/// Whether no kernel driver has any function of the group.
pub(crate) fn is_viable(group: &File) -> Result<bool> {
    Ok(exchange!(group, GroupStatus, vfio_group_status {})?.flags & VFIO_GROUP_FLAGS_VIABLE != 0)
}

pub(crate) fn set_container(group: &File, container: &File) -> Result<()> {
    // SAFETY: The request takes a pointer to a descriptor.
    unsafe { call(group, Request::SetContainer, &mut container.as_raw_fd()) }.map(drop)
}

pub(crate) fn set_iommu(container: &File) -> Result<()> {
    let kind = ptr::without_provenance_mut::<c_void>(VFIO_TYPE1v2_IOMMU as usize);
    // SAFETY: The request takes a number.
    unsafe { call(container, Request::SetIommu, kind) }.map(drop)
}

/// The device addresses that the IOMMU can translate and the platform has not reserved.
pub(crate) fn usable_addresses(container: &File) -> Result<Vec<Range<u64>>> {
    let needed = exchange!(container, IommuInfo, vfio_iommu_type1_info {})?.argsz;
    let mut reply = vec![0u8; size_of::<vfio_iommu_type1_info>().max(needed as usize)];
    reply[..4].copy_from_slice(&needed.to_ne_bytes());
    // SAFETY: The buffer starts with `argsz`, and is at least that long.
    unsafe { call(container, Request::IommuInfo, reply.as_mut_ptr()) }?;
    // Linux has reported them since 5.4. Without them, an address could silently be an interrupt's.
    address_ranges_in(&reply).ok_or(Errno::NOTSUP)
}

/// Follows the chain of capabilities after a `vfio_iommu_type1_info` to the one that lists ranges.
fn address_ranges_in(reply: &[u8]) -> Option<Vec<Range<u64>>> {
    fn bytes<const N: usize>(reply: &[u8], offset: usize) -> Option<[u8; N]> {
        reply.get(offset..)?.first_chunk().copied()
    }
    let word = |offset| Some(u32::from_ne_bytes(bytes(reply, offset)?) as usize);
    let address = |offset| Some(u64::from_ne_bytes(bytes(reply, offset)?));

    let first = word(std::mem::offset_of!(vfio_iommu_type1_info, cap_offset));
    let capability = std::iter::successors(first, |&offset| word(offset + 4))
        .take_while(|&offset| offset != 0)
        .find(|&offset| {
            bytes(reply, offset) == Some((VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE as u16).to_ne_bytes())
        })?;
    let entries = capability + size_of::<vfio_iommu_type1_info_cap_iova_range>();
    (0..word(capability + size_of::<vfio_info_cap_header>())?)
        .map(|index| entries + index * size_of::<vfio_iova_range>())
        .map(|entry| Some(address(entry)?..address(entry + 8)?.saturating_add(1)))
        .collect()
}

/// Pins pages and lets the container's devices read and write them.
pub(crate) fn map(container: &File, start: usize, length: usize, address: u64, writable: bool) -> Result<()> {
    let flags = VFIO_DMA_MAP_FLAG_READ | if writable { VFIO_DMA_MAP_FLAG_WRITE } else { 0 };
    let (start, length) = (start as u64, length as u64);
    exchange!(
        container,
        Map,
        vfio_iommu_type1_dma_map { flags: flags, vaddr: start, iova: address, size: length }
    )
    .map(drop)
}

/// Gives the number of bytes that were unmapped.
pub(crate) fn unmap(container: &File, address: u64, length: usize) -> Result<u64> {
    Ok(exchange!(container, Unmap, vfio_iommu_type1_dma_unmap { iova: address, size: length as u64 })?.size)
}

pub(crate) fn open_device(group: &File, address: PciAddress) -> Result<File> {
    let name = CString::new(address.to_string()).map_err(|_| Errno::INVAL)?;
    // SAFETY: The request reads a C string, and returns a new descriptor that nothing else owns.
    unsafe { Ok(File::from_raw_fd(call(group, Request::OpenDevice, name.as_ptr().cast_mut())?)) }
}

/// Whether the reset that the kernel tried on opening the device worked.
pub(crate) fn was_reset(device: &File) -> Result<bool> {
    Ok(exchange!(device, DeviceInfo, vfio_device_info {})?.flags & VFIO_DEVICE_FLAGS_RESET != 0)
}

pub(crate) fn region(device: &File, index: u32) -> Result<vfio_region_info> {
    exchange!(device, RegionInfo, vfio_region_info { index: index })
}

pub(crate) fn msix_vectors(device: &File) -> Result<u32> {
    Ok(exchange!(device, InterruptInfo, vfio_irq_info { index: VFIO_PCI_MSIX_IRQ_INDEX })?.count)
}

/// Turns MSI-X on, with an eventfd for each vector from 0. Fails with `NOSPC` if the host has too few.
pub(crate) fn set_msix(device: &File, eventfds: &[RawFd]) -> Result<()> {
    set_interrupts(device, VFIO_PCI_MSIX_IRQ_INDEX, eventfds)
}

/// Turns INTx on. The kernel masks the pin each time that it signals the eventfd.
pub(crate) fn set_pin(device: &File, eventfd: RawFd) -> Result<()> {
    set_interrupts(device, VFIO_PCI_INTX_IRQ_INDEX, &[eventfd])
}

pub(crate) fn unmask_pin(device: &File) -> Result<()> {
    let flags = VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_UNMASK;
    exchange!(device, SetInterrupts, vfio_irq_set { flags: flags, index: VFIO_PCI_INTX_IRQ_INDEX, count: 1 })
        .map(drop)
}

fn set_interrupts(device: &File, kind: u32, eventfds: &[RawFd]) -> Result<()> {
    let size = size_of::<vfio_irq_set>() + size_of_val(eventfds);
    let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
    let mut argument = vec![size as u32, flags, kind, 0, eventfds.len() as u32];
    argument.extend(eventfds.iter().map(|eventfd| eventfd.cast_unsigned()));
    // SAFETY: The words are a `vfio_irq_set`, followed by as many descriptors as it counts.
    match unsafe { call(device, Request::SetInterrupts, argument.as_mut_ptr()) }? {
        0 => Ok(()),
        _available => Err(Errno::NOSPC),
    }
}

/// Resets the function and restores its configuration. It blocks for at least 100 ms.
pub(crate) fn reset(device: &File) -> Result<()> {
    // SAFETY: The request takes no argument.
    unsafe { call(device, Request::Reset, ptr::null_mut::<c_void>()) }.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn ranges_are_found_behind_another_capability() {
        let info = [88, 0x1000, 24];
        let other = [(40 << 32) | 0x1_0003, 65_535];
        let ranges = [0x1_0001, 2, 0, 0xfedf_ffff, 0xfef0_0000, u64::MAX];
        let reply: Vec<u8> =
            [&info[..], &other, &ranges].concat().into_iter().flat_map(u64::to_ne_bytes).collect();
        assert_eq!(address_ranges_in(&reply), Some(vec![0..0xfee0_0000, 0xfef0_0000..u64::MAX]));
        assert_eq!(address_ranges_in(&reply[..80]), None);
        assert_eq!(address_ranges_in(&[0; 24]), None);
    }
}
