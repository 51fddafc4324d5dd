//! Events that a program waits for on a file descriptor, and then acknowledges.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Condvar, Mutex, PoisonError};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair};

use crate::boundary::{Errno, Result, guarded};
use crate::lock::lock;

/// Its descriptor is a socket that holds one byte while there is an event. Peeking at that blocks, fails and
/// restarts just as reading one of the kernel's channels does.
pub(crate) struct Channel<E> {
    state: Mutex<State<E>>,
    descriptor: RawFd,
}

struct State<E> {
    events: VecDeque<E>,
    /// The program's end and ours, until it is closed.
    ends: Option<(OwnedFd, OwnedFd)>,
    is_readable: bool,
}

unsafe extern "C-unwind" {
    /// A thread that is cancelled here unwinds.
    #[link_name = "recv"]
    fn cancellable_recv(socket: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
    fn pause() -> c_int;
}

impl<E> Channel<E> {
    pub(crate) fn new() -> Result<Self> {
        let ends = socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let descriptor = ends.0.as_raw_fd();
        Ok(Self {
            state: Mutex::new(State { events: VecDeque::new(), ends: Some(ends), is_readable: false }),
            descriptor,
        })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    pub(crate) fn change<R>(&self, change: impl FnOnce(&mut VecDeque<E>) -> R) -> R {
        let State { events, ends, is_readable } = &mut *lock(&self.state);
        let outcome = change(events);
        if let Some((theirs, ours)) = ends.as_ref().filter(|_| *is_readable == events.is_empty()) {
            // Either fails only if the program has closed its end.
            let _ = match events.is_empty() {
                true => recv(theirs, &mut [0], RecvFlags::DONTWAIT).map(drop),
                false => send(ours, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop),
            };
            *is_readable = !events.is_empty();
        }
        outcome
    }

    pub(crate) fn push(&self, event: E) {
        self.change(|events| events.push_back(event));
    }

    /// Takes the events that `chosen` picks out of turn.
    pub(crate) fn extract(&self, chosen: impl Fn(&E) -> bool) -> VecDeque<E> {
        self.change(|events| {
            let (taken, kept) = events.drain(..).partition(chosen);
            *events = kept;
            taken
        })
    }

    /// Closes the descriptor. Whoever waits then waits for ever, as on one of the kernel's.
    pub(crate) fn close(&self) {
        lock(&self.state).ends = None;
    }

    /// Waits for an event, and gives it to `take` while nothing else can remove one. The thread may be cancelled
    /// meanwhile, so the caller is `extern "C-unwind"` and holds nothing that has a destructor.
    pub(crate) fn next<R: Copy>(&self, take: impl Fn(E) -> R + Copy) -> Result<R> {
        let descriptor = self.descriptor;
        loop {
            if let Some(taken) = guarded(|| Ok(self.change(|events| events.pop_front().map(take))))? {
                return Ok(taken);
            }
            let mut byte = 0u8;
            // SAFETY: the buffer has one byte.
            let count = unsafe { cancellable_recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) };
            let error = Errno::from(io::Error::last_os_error());
            if count < 0 && matches!(error.0, libc::EAGAIN | libc::EINTR) {
                return Err(error);
            }
            // The channel has been destroyed, so `self` must not be touched.
            if count <= 0 {
                loop {
                    // SAFETY: it has no preconditions.
                    unsafe { pause() };
                }
            }
        }
    }
}

/// The events about one object that the program has taken, and not yet acknowledged.
#[derive(Default)]
pub(crate) struct Unacknowledged {
    count: Mutex<u32>,
    changed: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        *lock(&self.count) += 1;
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events);
        self.changed.notify_all();
    }

    /// Destroying an object waits for these, as the manual pages say, since an event points to it.
    pub(crate) fn wait(&self) {
        drop(
            self.changed
                .wait_while(lock(&self.count), |count| *count != 0)
                .unwrap_or_else(PoisonError::into_inner),
        );
    }
}

#[test]
fn the_descriptor_is_readable_while_there_is_an_event() {
    let channel = Channel::new().unwrap();
    // SAFETY: the channel keeps the descriptor open.
    rustix::io::ioctl_fionbio(unsafe { std::os::fd::BorrowedFd::borrow_raw(channel.descriptor()) }, true)
        .unwrap();
    (1..=3).for_each(|event| channel.push(event));
    assert_eq!(channel.extract(|&event| event != 2), [1, 3]);
    assert_eq!(channel.next(|event| event), Ok(2));
    assert_eq!(channel.next(|event| event), Err(Errno(libc::EAGAIN)));
}
