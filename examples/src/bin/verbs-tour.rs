//! SRQs, memory windows, fast regions, multicast and XRC, each used in both directions with every byte checked.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use mlx_core::hal::Hal;
use mlx_core::rdma::{
    Access, Buffer, Completion, CompletionSyndrome, Endpoint, Memory, MemoryRegion, Message, Outcome,
    QueuePair, QueuePairConfig, Reliable, RemoteRegion, Request, SharedReceiveConfig, WindowScope,
};
use mlx_core::{Error, Operation};
use mlx_examples::rdma::{Place, Program, Side, pattern};

/// The seeds of a text before and after the peer has written to it.
const OLD: u32 = 1;
const NEW: u32 = 2;
/// The bytes before what is lent, which must stay as they are.
const MARGIN: usize = 104;
const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
/// The queue key of Linux's groups (`RDMA_UDP_QKEY`).
const GROUP_KEY: u32 = 0x0123_4567;
const GROUP_BYTES: usize = 1000;

/// Uses shared receives, memory windows, a fast region, multicast and XRC between a client and a server, over
/// RoCE on IPv4. Give both the same options.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    place: Place,
    /// The bytes in a message
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(8..=1 << 30))]
    size: u32,
    /// Leave XRC out, for a peer such as Soft-RoCE that lacks it
    #[arg(long)]
    no_xrc: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    arguments.place.run(&arguments)
}

impl Program for Arguments {
    fn run<H: Hal>(&self, side: &mut Side<H>) -> Result<()> {
        let (size, role) = (self.size as usize, if side.is_server { "server" } else { "client" });
        ensure!(side.device.info().is_ethernet(), "this example's multicast group is RoCE's");
        share_receives(side, size)?;
        println!("{role}: shared receives verified");
        for lends in [side.is_server, !side.is_server] {
            if lends { lend(side, size) } else { borrow(side, size) }?;
        }
        println!("{role}: windows and fast regions verified");
        multicast(side)?;
        println!("{role}: multicast verified");
        if !self.no_xrc {
            extended(side, size)?;
            println!("{role}: XRC verified");
        }
        Ok(())
    }
}

/// Two connections fill one queue of receives.
fn share_receives<H: Hal>(side: &mut Side<H>, size: usize) -> Result<()> {
    let config = SharedReceiveConfig::new(2);
    let mut shared = side.device.create_shared_receives(&side.domain, config).wait(&mut *side.delay)?;
    for buffer in side.device.create_buffers(2, size)? {
        shared.receive(0, buffer)?;
    }
    let config = QueuePairConfig::reliable().shared_receives(&shared);
    let [first, second] = [side.create(config)?, side.create(config)?];
    let mut pairs = [side.connect(first)?, side.connect(second)?];
    for (seed, pair) in (0..).zip(&mut pairs) {
        pair.post(Request::send(filled(side, size, seed)?))?;
        side.next(pair)?;
        let message = expect(side.until(|| shared.poll())?, size, seed)?;
        ensure!(message.queue_pair == pair.number(), "a message came to the wrong queue pair");
    }
    side.swap([0]).map(drop)
}

/// Lends part of a region that no peer can otherwise reach, in each of three ways.
fn lend<H: Hal>(side: &mut Side<H>, size: usize) -> Result<()> {
    let idle = side.create(QueuePairConfig::reliable())?;
    let mut pair = side.connect(idle)?;
    let (mut memory, region) = region(side, MARGIN + size, Access::LOCAL_WRITE)?;
    let (part, Side { device, domain, delay, .. }) = (region.span(MARGIN as u64, size)?, &mut *side);
    let mut own_window = device.create_window(domain, WindowScope::QueuePair).wait(&mut **delay)?;
    let mut wide_window = device.create_window(domain, WindowScope::Domain).wait(&mut **delay)?;
    let mut fast = device.create_fast_region(domain, &[memory.whole()]).wait(&mut **delay)?;

    pair.change_key(own_window.bind(part, Access::ALL))?;
    let closed = visit(side, &mut pair, &mut memory, own_window.remote())?;
    ensure!(closed == Some(own_window.remote().key), "the peer did not close the window");

    pair.change_key(wide_window.bind(part, Access::ALL))?;
    visit(side, &mut pair, &mut memory, wide_window.remote())?;
    pair.change_key(wide_window.unbind())?;
    side.next(&mut pair)?;

    pair.register(0, &mut fast, &[memory.part(MARGIN, size)?], Access::ALL)?;
    let closed = visit(side, &mut pair, &mut memory, fast.remote())?;
    ensure!(closed == Some(fast.remote().key), "the peer did not close the fast region");

    // The peer now gets a name that is out of date.
    pair.change_key(own_window.bind(part, Access::ALL))?;
    let stale = own_window.remote();
    side.next(&mut pair)?;
    pair.change_key(own_window.unbind())?;
    side.next(&mut pair)?;
    side.swap(stale.to_bytes())?;
    side.swap([0]).map(drop)
}

/// Waits until `lent` is open, and has the peer read and overwrite it. Returns the key that the peer closed.
fn visit<H: Hal>(
    side: &mut Side<H>,
    pair: &mut QueuePair<H, Reliable>,
    memory: &mut Memory,
    lent: RemoteRegion,
) -> Result<Option<u32>> {
    let text = |seed| [vec![0; MARGIN], pattern(lent.length as usize, seed)].concat();
    side.next(pair)?;
    memory.write(0, &text(OLD))?;
    pair.receive(0, filled(side, 8, 0)?)?;
    side.swap(lent.to_bytes())?;
    let Outcome::Received(done) = side.next(pair)?.outcome? else { bail!("the peer did not finish") };
    ensure!(contents(memory)? == text(NEW), "the peer wrote something else");
    Ok(done.invalidated)
}

fn borrow<H: Hal>(side: &mut Side<H>, size: usize) -> Result<()> {
    let idle = side.create(QueuePairConfig::reliable())?;
    let mut pair = side.connect(idle)?;
    for closes in [true, false, true] {
        let lent = RemoteRegion::from_bytes(side.swap([0; RemoteRegion::BYTES])?);
        pair.post(Request::read(filled(side, size, 0)?, lent))?;
        ensure!(side.next(&mut pair)?.buffer.as_deref() == Some(&pattern(size, OLD)), "the read is wrong");
        pair.post(Request::write(filled(side, size, NEW)?, lent))?;
        side.next(&mut pair)?;
        let note = filled(side, 8, 0)?;
        pair.post(if closes { Request::send_and_invalidate(note, lent) } else { Request::send(note) })?;
        side.next(&mut pair)?;
    }
    let stale = RemoteRegion::from_bytes(side.swap([0; RemoteRegion::BYTES])?);
    pair.post(Request::read(filled(side, size, 0)?, stale))?;
    let outcome = side.until(|| pair.poll())?.outcome.map_err(|failure| failure.syndrome);
    ensure!(outcome == Err(CompletionSyndrome::REMOTE_ACCESS), "a closed window gave {outcome:?}");
    side.swap([0]).map(drop)
}

/// Each side sends one datagram to a group that both are in.
fn multicast<H: Hal>(side: &mut Side<H>) -> Result<()> {
    let mut idle = side.create(QueuePairConfig::datagram(GROUP_KEY))?;
    for buffer in side.device.create_buffers(2, GROUP_BYTES)? {
        idle.receive(0, buffer)?;
    }
    let mut pair = side.device.activate(idle).wait(&mut *side.delay).map_err(Error::from)?;
    side.device.join_multicast(&mut pair, GROUP.into()).wait(&mut *side.delay)?;
    let group = pair.destination(Endpoint::multicast(GROUP.into(), 0, GROUP_KEY))?;
    side.swap([0])?;
    pair.post(Request::send_to(filled(side, GROUP_BYTES, side.is_server.into())?, &group))?;
    loop {
        let completion = side.next(&mut pair)?;
        // Its own comes back too.
        if let Outcome::Received(Message { origin: Some(origin), .. }) = completion.outcome?
            && origin.gid != Some(pair.endpoint().gid)
        {
            expect(completion, GROUP_BYTES, (!side.is_server).into())?;
            break;
        }
    }
    side.swap([0])?;
    Ok(side.device.leave_multicast(&mut pair, GROUP.into()).wait(&mut *side.delay)?)
}

/// One XRC connection each way reaches both of the peer's queues, and the memory in their domain.
fn extended<H: Hal>(side: &mut Side<H>, size: usize) -> Result<()> {
    let shared_domain = side.device.create_extended_domain().wait(&mut *side.delay)?;
    let mut queues = Vec::new();
    for buffer in side.device.create_buffers(2, size)? {
        let made =
            side.device.create_extended_receives(&shared_domain, &side.domain, SharedReceiveConfig::new(1));
        let mut queue = made.wait(&mut *side.delay)?;
        queue.receive(0, buffer)?;
        queues.push(queue);
    }
    let sender = side.create(QueuePairConfig::reliable().extended_sender(&shared_domain))?;
    let receiver = side.create(QueuePairConfig::reliable().extended_receiver(&shared_domain))?;
    let (_receiver, mut sender) = match side.is_server {
        true => (side.connect(receiver)?, side.connect(sender)?),
        false => side.connect(sender).and_then(|sender| Ok((side.connect(receiver)?, sender)))?,
    };
    let mut theirs = [0; 2];
    for (number, queue) in theirs.iter_mut().zip(&queues) {
        *number = u32::from_be_bytes(side.swap(queue.number().to_be_bytes())?);
    }
    for ((seed, number), queue) in (0..).zip(theirs).zip(&mut queues) {
        sender.post(Request::send(filled(side, size, seed)?).to_queue(number))?;
        side.next(&mut sender)?;
        expect(side.until(|| queue.poll())?, size, seed)?;
    }

    let (mut memory, region) = region(side, size, Access::ALL)?;
    memory.write(0, &pattern(size, OLD))?;
    let remote = RemoteRegion::from_bytes(side.swap(region.remote().to_bytes())?);
    sender.post(Request::read(filled(side, size, 0)?, remote).to_queue(theirs[1]))?;
    ensure!(side.next(&mut sender)?.buffer.as_deref() == Some(&pattern(size, OLD)), "the read is wrong");
    sender.post(Request::write(filled(side, size, NEW)?, remote).to_queue(theirs[1]))?;
    side.next(&mut sender)?;
    side.swap([0])?;
    ensure!(contents(&memory)? == pattern(size, NEW), "the peer wrote something else");
    Ok(())
}

fn filled<H: Hal>(side: &Side<H>, size: usize, seed: u32) -> Result<Buffer> {
    let mut buffer = side.device.create_buffers(1, size)?.next().context("there is no buffer")?;
    buffer.set(&pattern(size, seed))?;
    Ok(buffer)
}

fn region<H: Hal>(side: &mut Side<H>, size: usize, access: Access) -> Result<(Memory, MemoryRegion)> {
    let memory = side.device.create_memory(size)?;
    let region = side.device.register(&side.domain, &[memory.whole()], access).wait(&mut *side.delay)?;
    Ok((memory, region))
}

fn contents(memory: &Memory) -> Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes)?;
    Ok(bytes)
}

/// The message of a completion, which must be that pattern.
fn expect(completion: Completion, size: usize, seed: u32) -> Result<Message> {
    let Outcome::Received(message) = completion.outcome? else { bail!("no message came") };
    ensure!(completion.buffer.as_deref() == Some(&pattern(size, seed)), "message {seed} is wrong");
    Ok(message)
}
