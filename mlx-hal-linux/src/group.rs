//! IOMMU groups. The kernel lets a group be opened only once, so the functions of one group, such as
//! two ports behind a bridge that does not isolate them, share its container and its heap.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mlx_core::hal::HalError;
use rustix::io::Errno;

use crate::error::{failed_to, hal_error};
use crate::heap::{Heap, Iommu};
use crate::{Obstacle, OpenError, PciAddress, ioctl};

/// The groups that this process has open, by number, each with its open functions.
static OPEN: Mutex<BTreeMap<u32, GroupAndMembers>> = Mutex::new(BTreeMap::new());

type GroupAndMembers = (Arc<Group>, Vec<PciAddress>);

/// Nothing that runs under this crate's locks leaves their data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Container(File);

impl Iommu for Container {
    fn map(&self, start: usize, length: usize, address: u64, writable: bool) -> Result<(), HalError> {
        ioctl::map(&self.0, start, length, address, writable).map_err(|error| match error {
            Errno::NOMEM => HalError::Other {
                what: "cannot lock more memory for the card. If the limit (memlock) is the cause, run: \
                       sudo prlimit --memlock=unlimited --pid $$",
                code: 0,
            },
            _ => hal_error("the IOMMU refused a mapping")(error),
        })
    }

    fn unmap(&self, address: u64, length: usize) -> bool {
        ioctl::unmap(&self.0, address, length) == Ok(length as u64)
    }
}

struct Group {
    // Before the group's file, since closing that empties the container.
    heap: Mutex<Heap<Container>>,
    file: File,
}

impl Group {
    fn open(number: u32, address: PciAddress) -> Result<Self, OpenError> {
        let blocked = |obstacle| OpenError::Obstacle { address, obstacle };
        let open = |name: &str| File::options().read(true).write(true).open(format!("/dev/vfio/{name}"));
        let file = open(&number.to_string()).map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => blocked(Obstacle::Busy { group: number }),
            ErrorKind::PermissionDenied => blocked(Obstacle::NoPermission { group: number }),
            _ => failed_to("open the IOMMU group's file in /dev/vfio")(error),
        })?;
        if !ioctl::is_viable(&file).map_err(failed_to("query the IOMMU group"))? {
            return Err(failed_to("use an IOMMU group in which the kernel drives a device")(Errno::BUSY));
        }
        let container = open("vfio").map_err(failed_to("open /dev/vfio/vfio"))?;
        ioctl::set_container(&file, &container).map_err(failed_to("put the IOMMU group in a container"))?;
        ioctl::set_iommu(&container).map_err(|error| match error {
            Errno::PERM => blocked(Obstacle::NoInterruptRemapping),
            _ => failed_to("select the type 1 IOMMU (module vfio_iommu_type1)")(error),
        })?;
        let usable = ioctl::usable_addresses(&container)
            .map_err(failed_to("learn the IOMMU's address ranges, which Linux reports since 5.4"))?;
        Ok(Self { heap: Mutex::new(Heap::new(Container(container), &usable)), file })
    }
}

/// The sole right, within this process, to one function of a group.
pub(crate) struct Membership {
    group: Arc<Group>,
    // After `group`, so that the last reference to a group goes under the lock. A thread that opens the
    // group again then never finds its file still open.
    claim: Claim,
}

struct Claim {
    group: u32,
    address: PciAddress,
}

impl Membership {
    pub(crate) fn claim(number: u32, address: PciAddress) -> Result<Self, OpenError> {
        let mut open = lock(&OPEN);
        let (group, members) = match open.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((Arc::new(Group::open(number, address)?), Vec::new())),
        };
        if members.contains(&address) {
            return Err(OpenError::Obstacle { address, obstacle: Obstacle::Busy { group: number } });
        }
        members.push(address);
        Ok(Self { group: Arc::clone(group), claim: Claim { group: number, address } })
    }

    /// Opens the function, which makes the kernel reset it and turn its bus mastering off.
    pub(crate) fn open_device(&self) -> Result<File, OpenError> {
        ioctl::open_device(&self.group.file, self.claim.address).map_err(failed_to("open the function"))
    }

    pub(crate) fn heap(&self) -> MutexGuard<'_, Heap<Container>> {
        lock(&self.group.heap)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = lock(&OPEN).entry(self.group) {
            let (_, members) = entry.get_mut();
            members.retain(|&member| member != self.address);
            if members.is_empty() {
                entry.remove();
            }
        }
    }
}
