//! Where C calls in: errors become `errno`, and neither a panic nor a thread's cancellation passes.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use mlx_core::hal::HalError;
use mlx_core::rdma::RdmaError;
use mlx_core::regs::Status;
use mlx_core::{Error, QueueError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T, E = Errno> = std::result::Result<T, E>;

pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const LACKING: Errno = Errno(libc::EOPNOTSUPP);
pub(crate) const BROKEN: Errno = Errno(libc::EIO);

pub(crate) fn ensure(holds: bool, otherwise: Errno) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// Writes one line to standard error, whole, since several processes may share that.
pub(crate) fn say(message: impl Display) {
    let _uncancellable = Uncancellable::begin();
    let _ = io::stderr().write_all(format!("mlx-verbs: {message}\n").as_bytes());
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        static EXPLAINS: LazyLock<bool> = LazyLock::new(|| crate::settings::is_on("MLX_DEBUG"));
        if *EXPLAINS {
            say(error);
        }
        Self(match error {
            Error::OutOfMemory { .. }
            | Error::Full { .. }
            | Error::Platform(HalError::OutOfMemory { .. })
            | Error::Refused { status: Status::LIMIT_EXCEEDED | Status::NO_RESOURCES, .. }
            | Error::Rdma(RdmaError::Full) => libc::ENOMEM,
            Error::Unsupported { .. } | Error::Rdma(RdmaError::NoAtomics) => libc::EOPNOTSUPP,
            Error::Timeout { .. } | Error::Rdma(RdmaError::NoNeighbour(_)) => libc::ETIMEDOUT,
            Error::Rdma(RdmaError::PortInactive) => libc::ENETDOWN,
            Error::OutOfRange { .. }
            | Error::Invalid { .. }
            | Error::Refused { .. }
            | Error::Rdma(_)
            // The queue pair is not ready to send.
            | Error::Queue(QueueError::Failed { .. }) => libc::EINVAL,
            _ => libc::EIO,
        })
    }
}

impl From<RdmaError> for Errno {
    #[cold]
    fn from(error: RdmaError) -> Self {
        Error::from(error).into()
    }
}

impl From<QueueError> for Errno {
    #[cold]
    fn from(error: QueueError) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(BROKEN, Self)
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl Errno {
    /// Stores it in the thread's `errno`, and returns it.
    #[cold]
    pub(crate) fn raise(self) -> c_int {
        // SAFETY: the C library gives each thread an `errno` of its own.
        unsafe { *libc::__errno_location() = self.0 };
        self.0
    }
}

/// While this lives, `pthread_cancel` waits. It would unwind through locks and half-made changes.
pub(crate) struct Uncancellable(c_int);

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

impl Uncancellable {
    pub(crate) fn begin() -> Self {
        const DISABLE: c_int = 1;
        let mut old = DISABLE;
        // SAFETY: `old` is valid for the write.
        unsafe { pthread_setcancelstate(DISABLE, &raw mut old) };
        Self(old)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: as above. This is no cancellation point.
        unsafe { pthread_setcancelstate(self.0, &raw mut self.0) };
    }
}

/// Runs a call of the datapath, which reaches no cancellation point. A panic becomes `EIO`.
#[inline(always)]
pub(crate) fn quick<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(BROKEN))
}

/// Runs any other call.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let _uncancellable = Uncancellable::begin();
    quick(call)
}

/// For a call that returns 0 or the error's number.
pub(crate) fn number(call: impl FnOnce() -> Result<()>) -> c_int {
    guarded(call).map_or_else(Errno::raise, |()| 0)
}

/// For one that returns 0 or -1.
pub(crate) fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    status_of(guarded(call))
}

pub(crate) fn status_of(outcome: Result<()>) -> c_int {
    outcome.map_err(Errno::raise).map_or(-1, |()| 0)
}

/// For one that returns an object or null.
pub(crate) fn pointer<T>(call: impl FnOnce() -> Result<NonNull<T>>) -> *mut T {
    guarded(call).map_err(Errno::raise).map_or(ptr::null_mut(), NonNull::as_ptr)
}

/// A C array, which may be null if it is empty.
///
/// # Safety
///
/// It has `count` elements, which outlive `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

#[test]
fn a_panic_becomes_an_error() {
    assert_eq!(status(|| panic!("on purpose")), -1);
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EIO));
}
