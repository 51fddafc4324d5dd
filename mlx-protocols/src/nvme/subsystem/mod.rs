//! What a target's commands mean: its queues, their controllers and the namespace, apart from any transport.

mod admin;
mod config;
mod connect;
mod describe;
mod event;
mod store;

use core::net::IpAddr;
use core::time::Duration;

use heapless::Deque;
use mlx_core::rdma::Gid;
use zerocopy::FromBytes;

use self::admin::Controller;
pub use self::config::{Hosts, TargetConfig};
pub(super) use self::config::{MOST_BUFFERS, SMALLEST_BUFFER};
pub use self::event::{Ending, TargetEvent};
use self::store::Namespace;
pub use self::store::{Store, StoreError};
use super::wire::{ADMIN_ENTRIES, QueueRequest, Response, Status, Submission, opcode, refusal};
use crate::Error;

/// Those of an I/O queue, of which one stays empty.
pub(super) const MOST_ENTRIES: u16 = 65;
const ADMISSION_PATIENCE: Duration = Duration::from_secs(30);
/// Added to a Keep Alive timeout, for the command's way here.
const GRACE: Duration = Duration::from_secs(5);
const PROBE_PERIOD: Duration = Duration::from_secs(30);

/// What a place holds.
#[derive(Debug, Default)]
#[expect(clippy::large_enum_variant, reason = "there is no heap")]
enum Role {
    #[default]
    Free,
    /// A queue that has not had its Connect.
    Fresh,
    Admin(Controller),
    /// An I/O queue of the controller in that place.
    Io(usize),
    /// An I/O queue whose controller has ended, or has been reset or shut down.
    Orphan,
}

#[derive(Debug, Default)]
struct Place {
    role: Role,
    queue: u16,
    entries: u16,
    head: u16,
    from: Gid,
    /// How many queues were opened before it.
    serial: u64,
    /// The datapath reads no clock, so upkeep turns this flag into the time below.
    has_spoken: bool,
    heard: Duration,
}

/// A [`Target`](super::Target) without its connections, for another transport or a fuzzer.
///
/// Each queue has a place, numbered from 0 to below `QUEUES`.
#[derive(Debug)]
pub struct Subsystem<'a, S, const QUEUES: usize> {
    config: TargetConfig<'a>,
    namespace: Namespace<S>,
    ip: IpAddr,
    is_infiniband: bool,
    places: [Place; QUEUES],
    opened: u64,
    events: Deque<TargetEvent, 8>,
}

impl<'a, S: Store, const QUEUES: usize> Subsystem<'a, S, QUEUES> {
    /// Discovery gives hosts the address and the kind of link.
    pub fn new(config: TargetConfig<'a>, store: S, ip: IpAddr, is_infiniband: bool) -> Result<Self, Error> {
        const { assert!(QUEUES >= 2 && QUEUES <= 1024, "a target has from 2 to 1,024 queues") };
        config.check()?;
        Ok(Self {
            config,
            namespace: Namespace::new(store)?,
            ip,
            is_infiniband,
            places: core::array::from_fn(|_| Place::default()),
            opened: 0,
            events: Deque::new(),
        })
    }

    /// What it serves.
    pub fn store(&self) -> &S {
        &self.namespace.store
    }

    /// Flushes the store. Once that has failed, it always does.
    pub fn flush(&mut self) -> Result<(), StoreError> {
        self.namespace.flush()
    }

    /// How many flushes there have been. Each may have taken long.
    #[inline(always)]
    pub fn flushes(&self) -> u32 {
        self.namespace.flushes
    }

    /// Does not count that time against any host.
    pub fn excuse(&mut self, stall: Duration) {
        self.places.iter_mut().for_each(|place| place.heard = place.heard.saturating_add(stall));
    }

    /// The oldest of the last eight events.
    pub fn next_event(&mut self) -> Option<TargetEvent> {
        self.events.pop_front()
    }

    /// Reads the private data of a request for a queue, or gives the reason for its [`refusal`].
    pub fn check_request(&self, data: &[u8]) -> Result<QueueRequest, u16> {
        let (request, _) = QueueRequest::read_from_prefix(data).or(Err(refusal::LENGTH))?;
        let entries = if request.queue == 0 { ADMIN_ENTRIES } else { MOST_ENTRIES };
        if request.format != 0 {
            Err(refusal::FORMAT)
        } else if request.queue.get() > self.config.io_queues {
            Err(refusal::QUEUE)
        } else if !(1..entries).contains(&request.last_entry.get()) {
            Err(refusal::SEND_SIZE)
        } else if request.receive_entries == 0 {
            Err(refusal::RECEIVE_SIZE)
        } else {
            Ok(request)
        }
    }

    /// A place for a request from that port: a free one, or else that of the oldest queue that serves no admitted host.
    ///
    /// A host opens all its I/O queues before it sends their Connects, so those are spared.
    pub fn find_place(&self, from: Gid) -> Option<usize> {
        let candidates = self.places.iter().enumerate();
        if let Some((free, _)) = candidates.clone().find(|(_, place)| matches!(place.role, Role::Free)) {
            return Some(free);
        }
        let is_awaited = |place: &Place| {
            matches!(place.role, Role::Fresh) && (0..QUEUES).any(|admin| self.awaits(admin, place))
        };
        let unclaimed =
            candidates.filter(|&(index, place)| self.share(index).is_none() && !is_awaited(place));
        // Whoever floods the target pushes out its own queues first.
        unclaimed.min_by_key(|(_, place)| (place.from != from, place.serial)).map(|(index, _)| index)
    }

    /// Whether the controller in that place could be the one that a fresh queue is for.
    fn awaits(&self, admin: usize, fresh: &Place) -> bool {
        let is_of_its_port = self.places.get(admin).is_some_and(|place| place.from == fresh.from);
        fresh.queue != 0 && is_of_its_port && self.controller(admin).is_some_and(|it| !it.is_discovery)
    }

    /// The number and size of the buffers that the queue of an admitted host is due.
    pub fn share(&self, place: usize) -> Option<(usize, usize)> {
        match &self.places.get(place)?.role {
            Role::Admin(controller) if !controller.is_discovery => Some((1, self.config.buffer_bytes)),
            Role::Io(_) => Some((self.config.buffers, self.config.buffer_bytes)),
            _ => None,
        }
    }

    /// Gives a place to a request that has passed its [check](Self::check_request), and ends what was there.
    pub fn open(&mut self, place: usize, request: &QueueRequest, from: Gid, now: Duration) {
        self.close(place, Ending::Dismissed);
        self.opened += 1;
        if let Some(place) = self.places.get_mut(place) {
            let (queue, entries) = (request.queue.get(), request.last_entry.get().saturating_add(1));
            let (role, serial) = (Role::Fresh, self.opened);
            *place = Place { role, queue, entries, head: 0, from, serial, has_spoken: false, heard: now };
        }
    }

    /// Frees a place. An admin queue takes its controller with it.
    pub fn close(&mut self, place: usize, ending: Ending) {
        match (self.places.get_mut(place).map(|place| core::mem::take(&mut place.role)), ending) {
            (Some(Role::Admin(Controller { is_discovery: false, host, .. })), _) => {
                self.orphan_queues_of(place);
                self.note(TargetEvent::Left { host, ending });
            }
            (Some(Role::Io(admin)), Ending::Link(error)) if error != Error::Disconnected => {
                if let Some(host) = self.controller(admin).map(|controller| controller.host.clone()) {
                    self.note(TargetEvent::LostQueue { host, error });
                }
            }
            _ => {}
        }
    }

    /// Says if the queue has to be closed by now. Execute the commands that have come first.
    pub fn watch(&mut self, place: usize, now: Duration) -> Option<Ending> {
        let place = self.places.get_mut(place)?;
        let has_spoken = core::mem::take(&mut place.has_spoken);
        let patience = match &place.role {
            Role::Free => return None,
            Role::Orphan => return Some(Ending::Dismissed),
            Role::Fresh => ADMISSION_PATIENCE,
            &Role::Io(admin) => {
                self.places.get_mut(admin)?.has_spoken |= has_spoken;
                return None;
            }
            Role::Admin(controller) => {
                place.heard = if has_spoken { now } else { place.heard };
                controller.timeout()? + GRACE
            }
        };
        (now.saturating_sub(place.heard) > patience).then_some(Ending::Silent)
    }

    /// Whether it is time for the transport to see if a host without a Keep Alive timeout is still there.
    pub fn take_probe(&mut self, place: usize, now: Duration) -> bool {
        let Some(Place { role: Role::Admin(controller), heard, .. }) = self.places.get_mut(place) else {
            return false;
        };
        let is_due = controller.timeout().is_none() && now.saturating_sub(*heard) > PROBE_PERIOD;
        *heard = if is_due { now } else { *heard };
        is_due
    }

    /// The length of a command's data, if a buffer of that capacity can take it.
    #[inline(always)]
    pub fn check_command(command: &Submission, capacity: usize) -> Result<usize, Status> {
        // Fused commands and PRPs are refused, and the bits between are reserved.
        const FUSE_AND_POINTER: u8 = 0xc3;
        let length = command.data().length as usize;
        if command.flags & FUSE_AND_POINTER != Submission::USES_SGL || length > capacity {
            Err(Status::INVALID_FIELD)
        } else if !matches!(command.descriptor, Submission::KEYED | Submission::KEYED_INVALIDATE) {
            Err(Status::INVALID_DESCRIPTOR)
        } else if length != 0 && command.takes_data() == command.gives_data() {
            Err(Status::INVALID_LENGTH)
        } else {
            Ok(length)
        }
    }

    /// Carries out a command that has passed its [check](Self::check_command). `data` is what was fetched for it, or
    /// what goes to the host if it succeeds. A request for events gets no response, since there are none.
    #[inline(always)]
    pub fn execute(&mut self, place: usize, command: &Submission, data: &mut [u8]) -> Option<Response> {
        let outcome = match self.places.get(place)?.role {
            Role::Io(_) => self.namespace.execute(command, data).map(|()| 0).map_err(Fault::from),
            _ => self.execute_otherwise(place, command, data)?,
        };
        self.respond(place, command, outcome)
    }

    /// The response to a command that has failed its check.
    pub fn refuse(&mut self, place: usize, command: &Submission, status: Status) -> Option<Response> {
        self.respond(place, command, Err(status.into()))
    }

    fn execute_otherwise(&mut self, place: usize, command: &Submission, data: &mut [u8]) -> Option<Outcome> {
        match self.places.get(place)?.role {
            Role::Fresh if command.fabrics_type() == Some(opcode::CONNECT) => {
                Some(self.connect(place, command, data))
            }
            // The queue is about to end. An error would be final, where silence has the host send it again.
            Role::Orphan => None,
            Role::Admin(_) => self.administer(place, command, data).map_err(Fault::from).transpose(),
            _ => Some(Err(Status::OUT_OF_SEQUENCE.into())),
        }
    }

    #[inline(always)]
    fn respond(&mut self, place: usize, command: &Submission, outcome: Outcome) -> Option<Response> {
        const DO_NOT_RETRY: u16 = 1 << 15;
        let place = self.places.get_mut(place)?;
        place.has_spoken = true;
        place.head = if place.head + 1 < place.entries { place.head + 1 } else { 0 };
        let (status, result) = match outcome {
            Ok(result) => (0, result),
            Err(Fault(status, result)) => (status.0 << 1 | DO_NOT_RETRY, result),
        };
        Some(Response {
            result: result.into(),
            head: place.head.into(),
            queue: place.queue.into(),
            id: command.id,
            status: status.into(),
        })
    }

    fn controller(&self, place: usize) -> Option<&Controller> {
        if let Role::Admin(controller) = &self.places.get(place)?.role { Some(controller) } else { None }
    }

    fn orphan_queues_of(&mut self, admin: usize) {
        for place in self.places.iter_mut().filter(|place| matches!(place.role, Role::Io(it) if it == admin))
        {
            place.role = Role::Orphan;
        }
    }

    fn note(&mut self, event: TargetEvent) {
        if self.events.is_full() {
            self.events.pop_front();
        }
        let _ = self.events.push_back(event);
    }
}

/// A command's result, or why it has failed.
type Outcome = Result<u64, Fault>;

/// A status, with the result that goes with it.
struct Fault(Status, u64);

impl From<Status> for Fault {
    #[inline(always)]
    fn from(status: Status) -> Self {
        Self(status, 0)
    }
}
