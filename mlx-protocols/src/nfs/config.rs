//! Whom a client calls, as whom, and for how long.

use core::net::SocketAddr;
use core::time::Duration;

const NOBODY: u32 = 65_534;

/// The settings of a [`Client`](super::Client).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(super) server: SocketAddr,
    pub(super) user: u32,
    pub(super) group: u32,
    pub(super) timeout: Duration,
    pub(super) patience: Duration,
}

impl ClientConfig {
    /// For the server at that address, whose port is usually [`PORT`](super::PORT).
    pub const fn new(server: SocketAddr) -> Self {
        let (timeout, patience) = (Duration::from_secs(30), Duration::from_secs(180));
        Self { server, user: NOBODY, group: NOBODY, timeout, patience }
    }

    /// The ids that the server is told (`sec=sys`): nobody's, 65534, by default.
    pub const fn user(mut self, user: u32, group: u32) -> Self {
        (self.user, self.group) = (user, group);
        self
    }

    /// How long the server may take over a call before its connection is given up: 30 s by default.
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// For how long a call is sent again, or waits for a connection, before it fails. The default of 180 s covers a
    /// server's restart and its grace period of 90 s.
    pub const fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }
}
