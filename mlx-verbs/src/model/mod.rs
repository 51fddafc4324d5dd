//! This process's modelled card: its place on a fabric, and a thread that does what the hardware would by itself.

mod folder;
mod inlet;
mod outlet;

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use mlx_sim::{Card, Impairment, Options, Wire};
use rustix::event::{PollFd, PollFlags};

use self::folder::{Folder, Station};
use self::inlet::Inlet;
use self::outlet::Outlet;
use crate::boundary::{Uncancellable, say};
use crate::lock::lock;
use crate::settings::{DeviceName, ModelSettings, RESERVED, Settings};
use crate::thread::{self, Bell};

/// How many cards of a fabric can do without an address of their own choosing.
const MOST_UNNAMED: u16 = 4000;
/// How often the clock moves while the card has work scheduled, and while it has none.
const BUSY_TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_millis(250);

pub(crate) struct Model {
    pub(crate) card: Card,
    /// Its RoCE address, unless its port is InfiniBand.
    pub(crate) ip: Option<IpAddr>,
    outlet: Arc<Outlet>,
    /// Until the thread has it.
    inlet: Mutex<Option<Inlet>>,
    /// How long the card holds each frame back.
    delay: Duration,
    /// When the card's clock last followed the real one.
    caught_up: Mutex<Instant>,
    /// When the thread wakes next, in nanoseconds of the card's.
    alarm: AtomicU64,
    /// The polls in a row that found nothing.
    empty_polls: AtomicU32,
    arrivals: (Mutex<()>, Condvar),
}

/// The MAC address follows from the IP address, so that peers' caches stay right when a program is run again.
fn station_of(ip: IpAddr) -> Station {
    let mut hasher = DefaultHasher::new();
    ip.hash(&mut hasher);
    let [a, b, c, d, e, ..] = hasher.finish().to_le_bytes();
    Station::Mac(match ip {
        IpAddr::V4(ip) => {
            let [a, b, c, d] = ip.octets();
            [2, 0, a, b, c, d]
        }
        IpAddr::V6(_) => [6, a, b, c, d, e],
    })
}

/// From 127.0.0.2. The kernel has these too, so one address serves a program for both TCP and RDMA.
fn unnamed(index: u16) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + u32::from(index)).into()
}

/// Keeps a default address for a program that is about to start, for as long as the file is open. A server may open
/// its device only once a client has come, which would then have taken the first address. Returns the variable that
/// tells the program.
pub fn reserve_address() -> Option<(&'static str, IpAddr, File)> {
    // What is wrong with the settings or the folder is told when the device opens.
    let Settings { device: DeviceName::Model(model), address: None, .. } =
        Settings::from_environment().ok()?
    else {
        return None;
    };
    let folder = Folder::open(&model.fabric.unwrap_or_else(Folder::usual)).ok()?;
    let (ip, file) =
        folder.reserve((1..=MOST_UNNAMED).map(unnamed).map(|ip| (ip, station_of(ip)))).ok()??;
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty()).ok()?;
    Some((RESERVED, ip, file))
}

/// Several processes may be given one name. All but the first add their process id to it.
fn open_capture(path: &Path) -> io::Result<File> {
    let file = File::options().append(true).create(true).open(path)?;
    if file.try_lock().is_err() {
        return File::create(path.with_added_extension(std::process::id().to_string()));
    }
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

impl Model {
    pub(crate) fn new(settings: &ModelSettings, wanted: Option<IpAddr>) -> Result<Arc<Self>, String> {
        let path = settings.fabric.clone().unwrap_or_else(Folder::usual);
        let unusable = |error: io::Error| format!("cannot use the fabric {path:?}: {error}");
        let (folder, indices) = (Folder::open(&path).map_err(unusable)?, 1..=MOST_UNNAMED);
        let claimed = match wanted {
            _ if settings.profile.is_infiniband() => folder.claim(indices.clone().map(Station::Lid)),
            Some(ip) => folder.claim([station_of(ip)].into_iter()),
            None => {
                let others =
                    indices.clone().map(unnamed).map(station_of).filter(|&it| !folder.is_reserved(it));
                folder.claim(settings.reserved.map(station_of).into_iter().chain(others))
            }
        };
        let (own, listener) = claimed.map_err(unusable)?.ok_or_else(|| match wanted {
            Some(ip) => {
                format!("another process on the fabric {path:?} has {ip}: give each its own MLX_IP, or none")
            }
            None => format!("the fabric {path:?} is full"),
        })?;
        let options = settings.seed.into_iter().fold(Options::new(), Options::seed);
        let (options, ip) = match own {
            Station::Mac(mac) => {
                (options.mac(mac), wanted.or(indices.map(unnamed).find(|&ip| station_of(ip) == own)))
            }
            Station::Lid(lid) => (options.mac([2, 2, 0xc9, 0, (lid >> 8) as u8, lid as u8]).lid(lid), None),
        };
        let (card, bell) = (Card::with_options(settings.profile, options), Bell::new().map_err(unusable)?);
        let outlet = Arc::new(Outlet::new(folder, own, bell));
        card.plug(outlet.clone());
        if settings.loss > 0.0 || !settings.delay.is_zero() {
            let seed = card
                .mac()
                .into_iter()
                .fold(settings.seed.unwrap_or(0), |seed, byte| seed.rotate_left(8) ^ u64::from(byte));
            card.impair(Impairment::seeded(seed).loss(settings.loss).delay(settings.delay));
        }
        if let Some(path) = &settings.capture {
            card.start_capture(
                open_capture(path).map_err(|error| format!("cannot write {path:?}: {error}"))?,
            );
        }
        Ok(Arc::new(Self {
            inlet: Mutex::new(Some(Inlet::new(listener))),
            card,
            ip,
            outlet,
            delay: settings.delay,
            caught_up: Mutex::new(Instant::now()),
            alarm: u64::MAX.into(),
            empty_polls: 0.into(),
            arrivals: Default::default(),
        }))
    }

    /// Starts the thread, which lasts as long as the process.
    pub(crate) fn join_fabric(self: &Arc<Self>) -> Result<(), String> {
        let (model, inlet) = (self.clone(), lock(&self.inlet).take());
        thread::spawn("mlx-card", move || inlet.into_iter().for_each(|inlet| model.run(inlet)))
            .map_err(|error| format!("cannot start a thread: {error}"))
    }

    /// The card's time, which follows the real one. But a timeout must mean that a frame was lost, and not that this
    /// process or its peer had to wait for a processor. So it skips a long gap, and crawls while a peer is behind.
    pub(crate) fn now(&self) -> Duration {
        let mut caught_up = lock(&self.caught_up);
        let elapsed = caught_up.elapsed();
        if elapsed >= Duration::from_micros(50) {
            *caught_up += elapsed;
            self.card.advance(match self.card.next_work() {
                None => elapsed,
                Some(_) if self.outlet.is_ahead() => elapsed.min(2 * BUSY_TICK) / 64,
                Some(_) => elapsed.min(2 * BUSY_TICK),
            });
        }
        self.card.now()
    }

    /// Writes a doorbell, which may start a timer.
    #[inline(never)]
    pub(crate) fn ring(&self, write: &dyn Fn()) {
        let (_uncancellable, now) = (Uncancellable::begin(), self.now());
        write();
        self.empty_polls.store(0, Ordering::Relaxed);
        let due = self.card.next_work().map(|wait| (now + wait.min(BUSY_TICK)).as_nanos() as u64);
        if due.is_some_and(|due| self.alarm.fetch_min(due, Ordering::SeqCst) > due) {
            self.outlet.bell.ring();
        }
    }

    /// A program that spins on an empty CQ would take the processor from the cards that it waits for.
    #[inline(never)]
    pub(crate) fn note_empty_poll(&self) {
        if self.empty_polls.fetch_add(1, Ordering::Relaxed) % 64 == 63 {
            let _uncancellable = Uncancellable::begin();
            // No doorbell tells the card of the receives that are posted to a failed queue pair.
            self.now();
            drop(self.arrivals.1.wait_timeout(lock(&self.arrivals.0), Duration::from_micros(200)));
        }
    }

    fn run(&self, mut inlet: Inlet) {
        loop {
            self.alarm.store(u64::MAX, Ordering::SeqCst);
            let (now, work) = (self.now(), self.card.next_work());
            let least =
                if work.is_some() && self.outlet.is_ahead() { BUSY_TICK / 10 } else { Duration::ZERO };
            let sleep = work.map_or(IDLE_TICK, |work| work.clamp(least, BUSY_TICK));
            self.alarm.fetch_min((now + sleep).as_nanos() as u64, Ordering::SeqCst);

            let blocked = self.outlet.blocked();
            let mut descriptors = vec![PollFd::new(&self.outlet.bell, PollFlags::IN)];
            descriptors.extend(blocked.iter().map(|socket| PollFd::new(socket, PollFlags::OUT)));
            descriptors.extend(inlet.descriptors());
            thread::wait(&mut descriptors, sleep);
            let ready: Vec<_> = descriptors.iter().map(|it| !it.revents().is_empty()).collect();
            if ready[0] {
                self.outlet.bell.silence();
            }
            if !blocked.is_empty() {
                self.outlet.flush();
            }
            // With work scheduled, the frames come first: one may be what a timer waits for.
            if work.is_none() {
                self.now();
            }
            let from_peers = &ready[1 + blocked.len()..];
            inlet.receive(from_peers.iter().copied(), |frame| self.card.receive(frame));
            if from_peers.contains(&true) {
                self.empty_polls.store(0, Ordering::Relaxed);
                self.arrivals.1.notify_all();
            }
        }
    }

    /// As the process ends: lets the last frames out, and gives the model's verdict.
    pub(crate) fn finish(&self) {
        self.card.advance(self.delay);
        let start = Instant::now();
        while !self.outlet.blocked().is_empty() && start.elapsed().as_secs() < 2 {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.outlet.folder.release(self.outlet.own);
        if let Err(error) = self.card.finish_capture() {
            say(format_args!("the capture is incomplete: {error}"));
        }
        for violation in self.card.violations() {
            say(format_args!("the model saw a violation: {violation}"));
        }
    }
}
