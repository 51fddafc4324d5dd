//! SR-IOV, which VFIO leaves to the function's files in sysfs.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use mlx_core::hal::HalError;
use rustix::io::Errno;

use crate::error::hal_error;
use crate::group::lock;

pub(crate) struct VirtualFunctions {
    folder: PathBuf,
    /// The kernel blocks until the VFs' drivers have let go, and those may need the manager meanwhile.
    change: Mutex<Option<JoinHandle<Result<(), HalError>>>>,
}

impl VirtualFunctions {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, change: Mutex::new(None) }
    }

    pub(crate) fn most(&self) -> Result<u16, HalError> {
        match read_number(&self.folder.join("sriov_totalvfs")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            other => other.map_err(hal_error("cannot read the function's sriov_totalvfs")),
        }
    }

    pub(crate) fn start(&self, count: u16) -> Result<(), HalError> {
        let (mut change, path) = (lock(&self.change), self.folder.join("sriov_numvfs"));
        if change.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Err(HalError::Other {
                what: "the kernel is still changing the VFs; is one in use?",
                code: 0,
            });
        }
        let work = move || write_number(&path, count).map_err(explain);
        *change = Some(thread::Builder::new().spawn(work).map_err(hal_error("cannot change the VFs"))?);
        Ok(())
    }

    pub(crate) fn is_ready(&self) -> Result<bool, HalError> {
        let mut change = lock(&self.change);
        if let Some(thread) = change.take_if(|thread| thread.is_finished()) {
            thread.join().unwrap_or(Err(HalError::Other { what: "the VFs' thread panicked", code: 0 }))?;
        }
        Ok(change.is_none())
    }
}

fn read_number(path: &Path) -> io::Result<u16> {
    fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
}

/// What is so already takes no right to write.
fn write_number(path: &Path, count: u16) -> io::Result<()> {
    if read_number(path)? == count {
        return Ok(());
    }
    fs::File::options().write(true).truncate(true).open(path)?.write_all(count.to_string().as_bytes())
}

fn explain(error: io::Error) -> HalError {
    let what = match Errno::from_io_error(&error) {
        Some(Errno::NOENT) => {
            "vfio-pci allows no VFs; write 1 to /sys/module/vfio_pci/parameters/enable_sriov"
        }
        Some(Errno::ACCESS) => "this user may not write the function's sriov_numvfs",
        Some(Errno::NOMEM) => {
            "the host has no addresses or bus numbers for the VFs; enable SR-IOV in its firmware"
        }
        _ => "cannot write the function's sriov_numvfs",
    };
    hal_error(what)(error)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn place(functions: &VirtualFunctions, count: u16) -> Result<(), HalError> {
        functions.start(count)?;
        for _ in 0..60_000 {
            if functions.is_ready()? {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(1));
        }
        panic!("the change does not end");
    }

    #[test]
    fn the_count_goes_to_sysfs_and_a_refusal_says_what_mends_it() {
        let folder = tempfile::tempdir().unwrap();
        let (functions, count) =
            (VirtualFunctions::new(folder.path().into()), folder.path().join("sriov_numvfs"));
        assert_eq!(functions.most(), Ok(0));
        // The kernel gives this error too if vfio-pci refuses.
        assert!(place(&functions, 1).unwrap_err().to_string().contains("enable_sriov"));

        fs::write(folder.path().join("sriov_totalvfs"), "16\n").unwrap();
        fs::write(&count, "0\n").unwrap();
        assert_eq!((functions.most(), place(&functions, 0)), (Ok(16), Ok(())));
        assert_eq!(fs::read_to_string(&count).unwrap(), "0\n");
        assert_eq!(place(&functions, 12), Ok(()));
        assert_eq!(fs::read_to_string(&count).unwrap(), "12");
    }
}
