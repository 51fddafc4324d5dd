//! XRC, windows, CORE-Direct and path migration, used in any order, and with hostile completions.

use std::collections::BTreeSet;
use std::time::Duration;

use arbitrary::Arbitrary;
use mlx_core::rdma::{
    Access, AddressConfig, Completion, QueuePair, QueuePairConfig, Reliable, Request, SharedCompletionConfig,
    SharedReceiveConfig, Step, WindowScope,
};
use mlx_core::{Device, Error, Operation};
use mlx_sim::{Card, Fault, Profile, SimHal};

#[derive(Arbitrary, Debug)]
pub struct Input {
    late: bool,
    wide_window: bool,
    actions: Vec<Action>,
}

/// An index picks one of two conductors and a managed queue pair, each connected to itself.
#[derive(Arbitrary, Debug)]
enum Action {
    Send(u8),
    Read(u8),
    Receive(u8),
    Wait { by: u8, count: u8 },
    Enable { by: bool, sends: bool },
    Bind { by: u8, offset: u8, length: u8 },
    Unbind(u8),
    SetAlternate { by: u8, lid: u16 },
    Migrate(u8),
    Reset(u8),
    Poll,
    Pass,
    ReceiveExtended,
    SendExtended { stray: Option<u32> },
    ResetExtended,
    Corrupt { offset: u8, bits: u8 },
}

pub fn run(input: &Input) {
    let card = Card::with_options(Profile::Cx4Infiniband, mlx_fuzz::options().late(input.late));
    let delay = &mut card.delay();
    // A late card takes 190 ms to start.
    let config = mlx_fuzz::config().command_timeout(Duration::from_secs(1));
    let mut device = Device::open(card.hal(), config).wait(delay).unwrap();
    let lied = play(&card, &mut device, input).unwrap();
    device.close().wait(delay).unwrap();
    assert!(card.allocations().is_empty(), "memory was lost");
    // A false completion gives a buffer back early, which the driver trusts the card not to do.
    assert!(lied || card.violations().is_empty(), "{:?}", card.violations());
}

/// A refusal is a right answer to most of these, so only what must hold regardless is checked.
fn play(card: &Card, device: &mut Device<SimHal>, input: &Input) -> Result<bool, Error> {
    let delay = &mut card.delay();
    let domain = device.create_domain().wait(delay)?;
    let address = device.create_address(AddressConfig::Infiniband).wait(delay)?;
    let memory = device.create_memory(512)?;
    let region = device.register(&domain, &[memory.whole()], Access::LOCAL_WRITE).wait(delay)?;
    let scope = if input.wide_window { WindowScope::Domain } else { WindowScope::QueuePair };
    let mut window = device.create_window(&domain, scope).wait(delay)?;
    let arrivals = device.create_shared_completions(SharedCompletionConfig::new(0, 8)).wait(delay)?;
    let config = QueuePairConfig::reliable().receive_depth(4).receiver_delay(Duration::ZERO);
    let mut pairs: Vec<QueuePair<SimHal, Reliable>> = Vec::new();
    for config in [
        config.conductor().receives_complete_on(&arrivals),
        config.conductor(),
        config.managed_sends().managed_receives().receives_complete_on(&arrivals),
    ] {
        let idle = device.create_queue_pair(&domain, &address, config).wait(delay)?;
        let itself = idle.endpoint();
        pairs.push(device.connect(idle, itself).wait(delay)?);
    }
    let xrcd = device.create_extended_domain().wait(delay)?;
    let mut queue =
        device.create_extended_receives(&xrcd, &domain, SharedReceiveConfig::new(4)).wait(delay)?;
    let sender = device.create_queue_pair(&domain, &address, config.extended_sender(&xrcd)).wait(delay)?;
    let receiver =
        device.create_queue_pair(&domain, &address, config.extended_receiver(&xrcd)).wait(delay)?;
    let (to_sender, to_receiver) = (sender.endpoint(), receiver.endpoint());
    let mut sender = device.connect(sender, to_receiver).wait(delay)?;
    let mut receiver = device.connect(receiver, to_sender).wait(delay)?;

    let (mut lied, mut lent) = (false, BTreeSet::new());
    let end_once =
        |lent: &mut BTreeSet<u64>, end: Completion| assert!(lent.remove(&end.id) && end.buffer.is_some());
    for (id, action) in (0..).zip(&input.actions) {
        let at = |index: &u8| usize::from(*index) % 3;
        let Some(buffer) = device.create_buffers(1, 16)?.next() else { break };
        match action {
            Action::Send(by) => drop(pairs[at(by)].post(Request::send(buffer))),
            Action::Read(by) => drop(pairs[at(by)].post(Request::read(buffer, window.remote()))),
            Action::Receive(by) => drop(pairs[at(by)].receive(id, buffer)),
            Action::Wait { by, count } => {
                _ = pairs[at(by)].conduct(Step::wait(&arrivals, (count % 8).into()))
            }
            Action::Enable { by, sends } => {
                let [conductor, managed] = pairs.get_disjoint_mut([usize::from(*by), 2]).unwrap();
                let step = if *sends { Step::enable_sends(managed) } else { Step::enable_receives(managed) };
                _ = conductor.conduct(step.signalled(id % 2 == 0));
            }
            Action::Bind { by, offset, length } => {
                let span = region.span((*offset).into(), (*length).into())?;
                drop(pairs[at(by)].change_key(window.bind(span, Access::ALL)));
            }
            Action::Unbind(by) => drop(pairs[at(by)].change_key(window.unbind())),
            Action::SetAlternate { by, lid } => {
                let mut peer = pairs[at(by)].endpoint();
                peer.lid ^= lid;
                _ = device.set_alternate_path(&mut pairs[at(by)], peer).wait(delay);
            }
            Action::Migrate(by) => _ = device.migrate(&mut pairs[at(by)]).wait(delay),
            Action::Reset(by) => {
                let pair = match device.reset(pairs.remove(at(by)), drop).wait(delay) {
                    Ok(idle) => {
                        let itself = idle.endpoint();
                        match device.connect(idle, itself).wait(delay) {
                            Ok(pair) => pair,
                            Err(_) if lied => return Ok(true),
                            Err(refused) => return Err(refused.error),
                        }
                    }
                    Err(refused) => refused.returned,
                };
                pairs.insert(at(by), pair);
            }
            Action::Poll => {
                let polled = pairs.iter_mut().map(QueuePair::poll).chain([arrivals.poll(), sender.poll()]);
                polled.for_each(|polled| assert!(lied || polled.is_ok(), "{polled:?}"));
                match queue.poll() {
                    Ok(end) => end.into_iter().for_each(|end| end_once(&mut lent, end)),
                    Err(error) => assert!(lied, "an honest card caused {error}"),
                }
                device.poll();
            }
            Action::Pass => card.advance(Duration::from_micros(100)),
            Action::ReceiveExtended => lent.extend(queue.receive(id, buffer).ok().map(|()| id)),
            Action::SendExtended { stray } => {
                drop(sender.post(Request::send(b"hello").to_queue(stray.unwrap_or(queue.number()))))
            }
            Action::ResetExtended => {
                let (near, far) =
                    (device.reset(sender, drop).wait(delay)?, device.reset(receiver, drop).wait(delay)?);
                let (to_sender, to_receiver) = (near.endpoint(), far.endpoint());
                sender = device.connect(near, to_receiver).wait(delay)?;
                receiver = device.connect(far, to_sender).wait(delay)?;
            }
            Action::Corrupt { offset, bits } => {
                lied = true;
                let mut mask = [0; 64];
                mask[usize::from(offset % 64)] = *bits;
                card.inject(Fault::CorruptCompletion(mask));
            }
        }
    }
    Ok(lied)
}
