//! The replies to one operation's commands: their delivery, status, mailboxes and contents.

#![no_main]

use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::regs::event::{EventEntry, EventType, PageRequestEvent};
use mlx_core::regs::function::ManagePages;
use mlx_core::regs::opcode::DeliveryStatus;
use mlx_core::regs::{Opcode, Status};
use mlx_core::{Device, Error, Operation};
use mlx_fuzz::direct::{Stage, finish, take_over};
use mlx_fuzz::kept::Kept;
use mlx_fuzz::{Patch, pick};
use mlx_interposer::{Bus, EntryRing, Exchange, Frozen, Interposer};
use mlx_sim::Profile;
use zerocopy::transmute;

/// A command that is not answered times out after a few looks at the clock.
const TICK: Duration = Duration::from_millis(2);

#[derive(Arbitrary, Debug)]
enum Input {
    /// Each lie has the number of the command that it answers.
    Query(u8, Vec<(u8, Lie)>),
    /// Any command, with an output of that length.
    Raw(u16, Vec<(u8, Lie)>),
    /// Firmware offers pages back, says how many it returns, and lists some that it has, a few bytes off.
    Reclaim { offered: u8, returned: u8, pages: Vec<(u8, Option<i16>)> },
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Lie {
    Output(Patch),
    Status(u8),
    Delivery(u8),
    Silence,
}

type Query = fn(&mut Device<Interposer>) -> Result<(), Error>;

const QUERIES: [Query; 8] = [
    |device| finish(device.link()).map(|link| assert!(link.up || link.speed_mbps.is_none())),
    |device| finish(device.speeds()).map(drop),
    |device| finish(device.fec()).map(drop),
    |device| finish(device.flow_control()).map(drop),
    |device| finish(device.loopback()).map(drop),
    |device| finish(device.link_down_reason()).map(drop),
    |device| finish(device.temperature()).map(|it| assert!(it.millicelsius.abs() <= 4_096_000)),
    |device| finish(device.out_of_buffer()).map(drop),
];

struct Rig {
    device: Device<Interposer>,
    events: EntryRing<EventEntry>,
}

struct Setting {
    rig: Frozen<Rig>,
    bus: Bus,
    /// The model's replies to each query.
    honest: [Arc<[Vec<u8>]>; QUERIES.len()],
    /// The pages that firmware has.
    lent: Vec<u64>,
}

thread_local! {
    static SETTING: Kept<(), Setting> = Kept::default();
}

fuzz_target!(|input: Input| SETTING.with(|kept| kept.with((), setting, |setting| match input {
    Input::Query(query, lies) => ask(setting, usize::from(query) % QUERIES.len(), lies),
    Input::Raw(length, lies) => execute(setting, 16 + usize::from(length) % 600, lies),
    Input::Reclaim { offered, returned, pages } => reclaim(setting, 1 + offered % 4, returned % 8, &pages),
})));

fn setting() -> Setting {
    let (stage, mut device) = Stage::start(Profile::Cx5);
    let (bus, mut events) = (stage.bus.clone(), stage.bus.event_ring());
    let lists =
        bus.commands::<ManagePages>().into_iter().map(|command| command.1).collect::<Vec<_>>().concat();
    let lent = lists.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect();
    let honest = QUERIES.map(|query| {
        bus.forget_commands();
        query(&mut device).unwrap();
        bus.exchanges().into_iter().map(|exchange| exchange.output).collect()
    });
    device.settle().wait(&mut stage.card.delay()).unwrap();
    let page = take_over(&mut events);
    // SAFETY: the device is the only handle, it is never taken out, and the ring's heap is constant.
    let rig = unsafe { stage.freeze(Rig { device, events }, TICK, Some(page)) };
    Setting { rig, bus, honest, lent }
}

fn liar(honest: Arc<[Vec<u8>]>, lies: Vec<(u8, Lie)>) -> impl FnMut(&mut Exchange) + Send {
    let mut count = 0;
    move |exchange| {
        if let Some(output) = honest.get(count).filter(|output| output.len() == exchange.output.len()) {
            exchange.output.copy_from_slice(output);
        }
        for (_, lie) in lies.iter().filter(|lie| usize::from(lie.0) % honest.len() == count) {
            match *lie {
                Lie::Output(patch) => patch.apply(&mut exchange.output),
                Lie::Status(status) => exchange.output[0] = status,
                Lie::Delivery(status) => _ = exchange.finished.set_status(DeliveryStatus(status)),
                Lie::Silence => _ = exchange.finished.set_ownership(true),
            }
        }
        count += 1;
    }
}

/// An operation ends at the first command that fails, and says how it did.
fn check(exchanges: &[Exchange], outcome: Result<(), Error>) {
    for (index, exchange) in exchanges.iter().enumerate() {
        let (opcode, entry, output) = (exchange.opcode(), exchange.finished, &exchange.output);
        let syndrome = u32::from_be_bytes([output[4], output[5], output[6], output[7]]);
        match (entry.status(), Status(output[0])) {
            _ if entry.ownership() => assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}"),
            (DeliveryStatus::OK, Status::OK) => continue,
            (DeliveryStatus::OK, status) => {
                assert_eq!(outcome, Err(Error::Refused { opcode, status, syndrome }))
            }
            (status, _) => assert_eq!(outcome, Err(Error::Undelivered { opcode, status })),
        }
        return assert_eq!(index + 1, exchanges.len());
    }
    assert!(
        matches!(outcome, Ok(()) | Err(Error::Unsupported { .. } | Error::Implausible { .. })),
        "{outcome:?}"
    );
}

fn ask(Setting { rig, bus, honest, .. }: &mut Setting, query: usize, lies: Vec<(u8, Lie)>) {
    let is_honest = lies.is_empty();
    let outcome = QUERIES[query](&mut rig.restore(liar(honest[query].clone(), lies)).device);
    assert!(outcome.is_ok() || !is_honest, "{outcome:?}");
    check(&bus.exchanges(), outcome);
}

fn execute(Setting { rig, bus, .. }: &mut Setting, length: usize, lies: Vec<(u8, Lie)>) {
    let (mut input, mut output) = ([0; 16], vec![0xa5; length]);
    input[..2].copy_from_slice(&Opcode::NOP.0.to_be_bytes());
    let device = &mut rig.restore(liar([Vec::new()].into(), lies)).device;
    // SAFETY: the command changes nothing, and gives the card no memory.
    let outcome = finish(unsafe { device.execute(&input, &mut output) });
    let exchanges = bus.exchanges();
    check(&exchanges, outcome);
    assert!(output == exchanges[0].output || !matches!(outcome, Ok(()) | Err(Error::Refused { .. })));
}

fn reclaim(Setting { rig, lent, .. }: &mut Setting, offered: u8, returned: u8, pages: &[(u8, Option<i16>)]) {
    let address =
        |&(page, off): &(u8, Option<i16>)| pick(lent, page).wrapping_add_signed(off.unwrap_or(0).into());
    let listed = Vec::from_iter(pages.iter().map(address).chain([0; 8]).take(returned.into()));
    // The pages count as back as far as the first that firmware does not have, and none if there are too many.
    let is_held = |&(index, page): &(usize, &u64)| lent.contains(page) && !listed[..index].contains(page);
    let back = if returned > offered { 0 } else { listed.iter().enumerate().take_while(is_held).count() };

    let Rig { device, events } = rig.restore(move |exchange| {
        exchange.output[11] = returned;
        let places = exchange.output[16..].as_chunks_mut().0;
        places.iter_mut().zip(&listed).for_each(|(place, page)| *place = page.to_be_bytes());
    });
    let mut entry = *{ EventEntry::ZERO }.set_event_type(EventType::PAGE_REQUEST).set_owner(events.owner());
    *entry.event_data_mut() = transmute!(*{ PageRequestEvent::ZERO }.set_num_pages(-i32::from(offered)));
    events.push(&entry);
    let outcome = finish(device.settle());
    assert_eq!((outcome.is_ok(), device.firmware_pages()), (back == returned.into(), lent.len() - back));
}
