//! The host's side: an admin queue that logs in and keeps alive, and one I/O queue.

use core::net::SocketAddr;
use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::infiniband::RejectReason;
use mlx_core::rdma::{Access, Buffer, Outcome};
use zerocopy::IntoBytes;

use super::Nqn;
use super::hold::{Hold, Lifetime};
use super::wire::{
    self, ADMIN_ENTRIES, IDENTIFY_BYTES, QueueRequest, Response, Status, Submission, connect, controller,
    feature, namespace, opcode, property, refusal, subject,
};
use crate::block::{Action, Answer, Command, Geometry, Limits, Protocol};
use crate::{Error, Link, LinkConfig, Loan, Node, Remote};

/// After so long a silence the target ends the controller.
const KEEP_ALIVE_TIMEOUT_MS: u32 = 20_000;
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(5);
/// Between two looks at the controller's status.
const STATUS_PERIOD: Duration = Duration::from_millis(2);
/// The largest power of two that a keyed SGL descriptor can name.
const LONGEST_SHIFT: u32 = 23;
const IO_QUEUE: u16 = 1;
/// It has one command under way at a time.
const ADMIN_LINK: LinkConfig = LinkConfig::new(ADMIN_ENTRIES as usize, size_of::<Response>(), 32);

/// An NVMe over Fabrics host of one namespace, for a [`Disk`](crate::block::Disk).
#[derive(Debug)]
pub struct Initiator<H: Hal> {
    target: SocketAddr,
    subsystem: Nqn,
    host: Nqn,
    namespace: u32,
    admin: Link<H>,
    /// What the controller was enabled with.
    configuration: u32,
    exchanges: Exchanges,
    /// When the last Keep Alive was sent, and whether it is unanswered.
    keep_alive: (Duration, bool),
    /// Of the last controller that was used.
    lifetime: Option<Lifetime>,
    hold: Option<Hold>,
    quiesce_time: Duration,
}

/// Commands that are sent one at a time.
#[derive(Debug)]
struct Exchanges {
    last_id: u16,
    timeout: Duration,
    loan: Loan,
}

impl<H: Hal> Initiator<H> {
    /// For a namespace, counted from 1, of the subsystem at `target`. `host` is this side's name.
    pub fn new(target: SocketAddr, subsystem: Nqn, namespace: u32, host: Nqn) -> Self {
        let exchanges = Exchanges { last_id: 0, timeout: Duration::ZERO, loan: Loan::new() };
        Self {
            target,
            subsystem,
            host,
            namespace,
            admin: Link::new(),
            configuration: 0,
            exchanges,
            keep_alive: (Duration::ZERO, false),
            lifetime: None,
            hold: None,
            quiesce_time: Duration::from_secs(10),
        }
    }

    /// How long a lost controller may take to end its writes, if it reports no Command Quiesce Time: 10 s by default.
    #[must_use]
    pub fn quiesce_time(self, quiesce_time: Duration) -> Self {
        Self { quiesce_time, ..self }
    }

    /// Makes the connection of a queue, and sends its Connect. Returns the controller's id.
    async fn connect(
        &mut self,
        node: &mut Node<'_, H>,
        io: Option<(&mut Link<H>, LinkConfig, u16)>,
        depth: u16,
    ) -> Result<u16, Error> {
        let (link, config, queue, known) = match io {
            Some((link, config, controller)) => (link, config, IO_QUEUE, Some(controller)),
            None => (&mut self.admin, ADMIN_LINK, 0, None),
        };
        let request = QueueRequest::new(queue, depth, known.unwrap_or(0));
        link.connect(node, &Remote::Port(self.target), config, request.as_bytes())
            .await
            .map_err(explain_refusal)?;

        let mut data = node.buffer(connect::BYTES)?;
        data.fill(0);
        wire::put(&mut data, connect::HOST_ID, &self.host.uuid());
        connect::CONTROLLER.set(&mut data, known.unwrap_or(connect::ANY_CONTROLLER));
        wire::put(&mut data, connect::SUBSYSTEM, self.subsystem.as_str().as_bytes());
        wire::put(&mut data, connect::HOST, self.host.as_str().as_bytes());
        let timeout = if queue == 0 { KEEP_ALIVE_TIMEOUT_MS } else { 0 };
        let command =
            Submission::fabrics(opcode::CONNECT, [u32::from(queue) << 16, depth.into(), timeout, 0, 0, 0]);
        let (response, _) =
            self.exchanges.ask(node, link, command, Some((data, Access::REMOTE_READ))).await?;
        let (status, result) = (response.status(), response.result.get());
        let meaning = match status {
            Status::SUCCESS if result & connect::NEEDS_AUTHENTICATION == 0 => return Ok(result as u16),
            Status::SUCCESS => "the target demands authentication, which this initiator lacks",
            Status::CONNECT_HOST => "the target does not admit this host",
            Status::CONNECT_PARAMETER
                if result as u32 == connect::IN_DATA as u32 | connect::SUBSYSTEM as u32 =>
            {
                "the target has no subsystem of that NQN"
            }
            _ => "the target has refused the Connect command",
        };
        Err(Error::Status { meaning, code: status.0.into() })
    }

    /// An admin command without data, which must succeed.
    async fn call(&mut self, node: &mut Node<'_, H>, command: Submission) -> Result<u64, Error> {
        let (response, _) = self.exchanges.ask(node, &mut self.admin, command, None).await?;
        check(&response).map(|()| response.result.get())
    }

    async fn identify(
        &mut self,
        node: &mut Node<'_, H>,
        subject: u8,
        namespace: u32,
    ) -> Result<Buffer, Error> {
        let mut data = node.buffer(IDENTIFY_BYTES)?;
        data.fill(0);
        let command = Submission::new(opcode::IDENTIFY, namespace, [subject.into(), 0, 0, 0, 0, 0]);
        let (response, data) =
            self.exchanges.ask(node, &mut self.admin, command, Some((data, Access::REMOTE_WRITE))).await?;
        check(&response).and(data.ok_or(Error::Disconnected))
    }

    /// Sets the configuration, and waits until the status under `mask` is `wanted`.
    async fn configure(
        &mut self,
        node: &mut Node<'_, H>,
        configuration: u32,
        (mask, wanted): (u32, u32),
    ) -> Result<(), Error> {
        let set = [0, property::CONFIGURATION, configuration, 0, 0, 0];
        self.call(node, Submission::fabrics(opcode::PROPERTY_SET, set)).await?;
        let deadline = node.now().saturating_add(self.exchanges.timeout);
        loop {
            let get = Submission::fabrics(opcode::PROPERTY_GET, [0, property::STATUS, 0, 0, 0, 0]);
            let (status, now) = (self.call(node, get).await? as u32, node.now());
            if status & property::FATAL != 0 {
                return Err(Error::Status { meaning: "the controller reports a fatal error", code: status });
            } else if status & mask == wanted {
                return Ok(());
            } else if now > deadline {
                return Err(Error::TimedOut("the controller's status to change"));
            }
            while node.now().saturating_sub(now) < STATUS_PERIOD {
                node.pause().await?;
            }
        }
    }

    fn take_keep_alive(&mut self) -> Result<(), Error> {
        while let Some(completion) = self.admin.poll() {
            if let (Ok(Outcome::Received(_)), Some(message)) = (completion.outcome, completion.buffer) {
                let response = Response::parse(&message)?;
                self.admin.repost(message);
                if !core::mem::take(&mut self.keep_alive.1) || response.id != self.exchanges.last_id {
                    return Err(UNASKED);
                }
                check(&response)?;
            }
        }
        Ok(())
    }
}

const UNASKED: Error = Error::Protocol("it answered a command that is not under way");

impl Exchanges {
    fn send<H: Hal>(&mut self, link: &mut Link<H>, mut command: Submission) -> Result<(), Error> {
        // 0xffff stands for no command in the error log.
        self.last_id = (self.last_id + 1) % u16::MAX;
        command.id = self.last_id.into();
        link.send(command.as_bytes())
    }

    async fn ask<H: Hal>(
        &mut self,
        node: &mut Node<'_, H>,
        link: &mut Link<H>,
        mut command: Submission,
        data: Option<(Buffer, Access)>,
    ) -> Result<(Response, Option<Buffer>), Error> {
        let has_data = data.is_some();
        if let Some((buffer, access)) = data {
            self.loan.prepare(node, link).await?;
            command = command.with_data(link.lend(&mut self.loan, buffer, access)?);
        }
        self.send(link, command)?;
        let message = link.next_message(node, self.timeout, "the controller's response").await?;
        let response = Response::parse(&message)?;
        link.repost(message);
        if response.id != self.last_id {
            return Err(UNASKED);
        }
        Ok((response, if has_data { Some(link.take_back(node, &mut self.loan).await?) } else { None }))
    }
}

impl<H: Hal> Protocol<H> for Initiator<H> {
    async fn log_in(
        &mut self,
        node: &mut Node<'_, H>,
        link: &mut Link<H>,
        limits: Limits,
    ) -> Result<Geometry, Error> {
        if matches!(self.namespace, 0 | u32::MAX) {
            return Err(Error::Invalid("namespaces count from 1"));
        }
        (self.exchanges.timeout, self.exchanges.loan) = (limits.timeout, Loan::new());
        if limits.has_stray_write {
            self.hold = self.lifetime.map(|lifetime| lifetime.lost(node.now(), self.quiesce_time));
        }
        let id = self.connect(node, None, ADMIN_ENTRIES - 1).await?;
        if self.hold.as_mut().is_some_and(|hold| !hold.lets_in(id, node.now())) {
            return Err(Error::StrayWrite);
        }
        self.hold = None;
        self.keep_alive = (node.now(), false);

        let get_wide = Submission::fabrics(opcode::PROPERTY_GET, [1, property::CAPABILITIES, 0, 0, 0, 0]);
        let capabilities = self.call(node, get_wide).await?;
        self.configuration = property::ENABLE | property::ENTRY_SIZES | page_shift(capabilities) << 7;
        self.configure(node, self.configuration, (property::READY, property::READY)).await?;

        let of_controller = self.identify(node, subject::CONTROLLER, 0).await?;
        self.lifetime = Some(Lifetime::new(id, &of_controller, KEEP_ALIVE_TIMEOUT_MS));
        let of_namespace = self.identify(node, subject::NAMESPACE, self.namespace).await?;
        let mut geometry = describe_namespace(capabilities, &of_controller, &of_namespace, &[])?;
        if controller::VERSION.get(&of_controller) >= wire::VERSION_1_3 {
            let names = self.identify(node, subject::NAMESPACE_NAMES, self.namespace).await?;
            geometry = describe_namespace(capabilities, &of_controller, &of_namespace, &names)?;
        }
        geometry.depth = geometry.depth.min(limits.depth);

        self.call(node, Submission::new(opcode::SET_FEATURES, 0, [feature::QUEUES.into(), 0, 0, 0, 0, 0]))
            .await?;
        self.connect(node, Some((link, limits.link(size_of::<Response>()), id)), geometry.depth as u16)
            .await?;
        Ok(geometry)
    }

    #[inline]
    fn encode(&mut self, command: &Command, message: &mut [u8; 128]) -> usize {
        let (opcode, flags) = match command.action {
            Action::Read => (opcode::READ, 0),
            Action::Write => (opcode::WRITE, 0),
            Action::DurableWrite => (opcode::WRITE, Submission::FUA),
            Action::Flush => (opcode::FLUSH, 0),
        };
        let words = [
            command.block as u32,
            (command.block >> 32) as u32,
            flags | command.blocks.saturating_sub(1),
            0,
            0,
            0,
        ];
        let mut submission = Submission::new(opcode, self.namespace, words).with_data(command.data);
        submission.id = command.tag.into();
        let _ = submission.write_to_prefix(message);
        size_of::<Submission>()
    }

    #[inline]
    fn decode(&mut self, message: &[u8], _: &mut Link<H>) -> Result<Answer, Error> {
        let response = Response::parse(message)?;
        let tag = response.id.get().into();
        Ok(match check(&response) {
            Err(error) if is_passing(&response) => Answer::Again { tag, error },
            result => Answer::Done { tag, result },
        })
    }

    async fn serve(&mut self, node: &mut Node<'_, H>, _: &mut Link<H>) -> Result<(), Error> {
        self.take_keep_alive()?;
        self.admin.check(node)?;
        let (now, (sent, is_unanswered)) = (node.now(), self.keep_alive);
        if is_unanswered && now.saturating_sub(sent) > self.exchanges.timeout {
            return Err(Error::TimedOut("the answer to a Keep Alive"));
        }
        if !is_unanswered && now.saturating_sub(sent) > KEEP_ALIVE_PERIOD {
            self.keep_alive = (now, true);
            self.exchanges.send(&mut self.admin, Submission::new(opcode::KEEP_ALIVE, 0, [0; 6]))?;
        }
        Ok(())
    }

    async fn log_out(&mut self, node: &mut Node<'_, H>, _: &mut Link<H>) -> Result<(), Error> {
        if self.keep_alive.1 {
            let answer =
                self.admin.next_message(node, self.exchanges.timeout, "the answer to a Keep Alive").await?;
            self.admin.repost(answer);
        }
        let configuration = self.configuration | property::NORMAL_SHUTDOWN;
        self.configure(node, configuration, (property::SHUTDOWN_STATUS, property::SHUT_DOWN)).await
    }

    async fn abandon(&mut self, node: &mut Node<'_, H>) {
        self.admin.close(node, drop).await;
        self.exchanges.loan = Loan::new();
    }

    fn arm(&mut self) -> bool {
        self.admin.arm()
    }
}

/// The smallest page that a controller has, as a power of two of 4 KiB.
fn page_shift(capabilities: u64) -> u32 {
    (capabilities >> 48 & 0xf) as u32
}

/// A namespace's geometry, from the controller's capabilities and what Identify says of the controller, the namespace
/// and its names.
pub fn describe_namespace(
    capabilities: u64,
    of_controller: &[u8],
    of_namespace: &[u8],
    mut names: &[u8],
) -> Result<Geometry, Error> {
    if controller::SGLS.get(of_controller) & controller::KEYED_SGLS == 0 {
        return Err(Error::Protocol("the controller takes no keyed SGLs"));
    }
    // An inactive namespace is all zeros.
    if namespace::CAPACITY.get(of_namespace) == 0 {
        return Err(failure(Status::INVALID_NAMESPACE));
    }
    let format = namespace::FORMAT.get(of_namespace);
    let format = format & 0xf | format >> 1 & 0x30;
    if namespace::metadata_bytes(format).get(of_namespace) != 0 {
        return Err(Error::Invalid("the namespace is formatted with metadata, which this initiator lacks"));
    }
    let mut identity = namespace::NGUID.get(of_namespace) ^ u128::from(namespace::EUI64.get(of_namespace));
    while let [kind, length @ 1..=255, _, _, rest @ ..] = names {
        let (name, later) = rest.split_at_checked(usize::from(*length)).unwrap_or_default();
        if *kind == namespace::UUID {
            identity = identity.wrapping_add(wire::at::<u128>(0).get(name));
        }
        names = later;
    }
    let longest_shift = match controller::MDTS.get(of_controller) {
        0 => LONGEST_SHIFT,
        shift => LONGEST_SHIFT.min(12 + page_shift(capabilities) + u32::from(shift)),
    };
    let most_commands = controller::MOST_COMMANDS.get(of_controller).wrapping_sub(1).max(1);
    Ok(Geometry {
        block_size: 1u32.checked_shl(namespace::block_shift(format).get(of_namespace).into()).unwrap_or(0),
        blocks: namespace::SIZE.get(of_namespace),
        most_bytes: 1 << longest_shift,
        depth: most_commands.min(capabilities as u16).into(),
        read_only: namespace::READ_ONLY.get(of_namespace) & 1 != 0,
        write_cache: controller::WRITE_CACHE.get(of_controller) & 1 != 0,
        fua: true,
        identity,
    })
}

#[cold]
fn failure(status: Status) -> Error {
    Error::Status { meaning: status.meaning(), code: status.0.into() }
}

#[inline]
fn check(response: &Response) -> Result<(), Error> {
    if response.status() == Status::SUCCESS { Ok(()) } else { Err(failure(response.status())) }
}

/// Whether the command was aborted or interrupted, the target was short of something, or the namespace or the path to it is
/// not ready yet.
fn is_passing(response: &Response) -> bool {
    !response.is_final()
        && matches!(response.status().0, 0x04 | 0x06..=0x08 | 0x21 | 0x82 | 0x300 | 0x302..=0x3ff)
}

fn explain_refusal(error: Error) -> Error {
    let Error::Rejected { reason: RejectReason::CONSUMER_DEFINED, data } = error else { return error };
    let code = wire::at::<u16>(2).get(&data);
    let meaning = match code {
        refusal::NO_RESOURCES => "the target has no room for another queue",
        refusal::SEND_SIZE | refusal::RECEIVE_SIZE => "the target takes no queue of that size",
        _ => "the target has refused the queue",
    };
    Error::Status { meaning, code: code.into() }
}
