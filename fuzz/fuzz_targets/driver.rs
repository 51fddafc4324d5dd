//! The whole driver, under calls in any order, on a card that fails in any way at any moment.

#![no_main]

use std::collections::HashSet;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::{Burst, Packet, Pool, PoolConfig};
use mlx_core::eswitch::{SwitchConfig, VportConfig};
use mlx_core::ethernet::{
    Filter, ReceiveConfig, ReceiveQueue, Rewrite, RssConfig, RssGroup, Rule, RuleHandle, SendConfig,
    SendQueue,
};
use mlx_core::regs::Status;
use mlx_core::regs::init::HealthSyndrome;
use mlx_core::regs::opcode::DeliveryStatus;
use mlx_core::{
    CompletionConfig, CompletionQueue, Device, Error, EventQueue, EventQueueConfig, Operation, Vport,
};
use mlx_fuzz::traffic::{Asked, Recipe};
use mlx_fuzz::{Patch, pick};
use mlx_sim::{Card, Fault, Moment, Profile, SimHal};

/// Enough for `INIT_HCA` on a card that is late.
const COMMAND_TIMEOUT: Duration = Duration::from_millis(400);
/// Longer than any one operation may wait, with the timeouts that the driver is given.
const LONGEST_OPERATION: Duration = Duration::from_secs(300);

#[derive(Arbitrary, Debug)]
struct Input {
    profile: u8,
    late: bool,
    actions: Vec<Action>,
    close: bool,
}

#[derive(Arbitrary, Debug)]
enum Action {
    /// Runs a control operation, or drops it after so many steps.
    Control(Control, Option<u8>),
    /// Drops the one of the caller's things at this index.
    Drop(u8),
    /// Moves the thing at this index to the front, so that it is the one of its kind that is used.
    Choose(u8),
    Add(Recipe, Asked),
    Send,
    Receive,
    Take,
    Join,
    Clear,
    Poll,
    Arm,
    Arrive(Recipe),
    Pages(i8),
    Wait(u8),
    Strike(Trouble, Option<u8>),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Control {
    SendQueue {
        offloads: bool,
        reporting: u8,
    },
    ReceiveQueue {
        lro: bool,
        inputs: Option<u8>,
        reporting: u8,
    },
    EventQueue,
    CompletionQueue,
    Group,
    Steer {
        to_group: bool,
        promiscuous: bool,
    },
    Rule {
        port: u8,
        priority: u8,
        counted: bool,
    },
    /// Some of them the same, and every other one with a rewrite.
    Rules {
        first_port: u8,
        count: u8,
        priority: u8,
    },
    RuleCounters,
    Mtu(u16),
    Loopback(bool),
    Counters,
    Settle,
    Switch {
        representors: bool,
        hold_host: bool,
    },
    Functions(u8),
    Vport {
        number: u8,
        vlan: Option<u8>,
        trusted: bool,
        megabits: u8,
    },
    SendTo(i8),
    FollowSwitch,
    RecoverDevice,
    RecoverSending,
    RecoverReceiving,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Trouble {
    Plain(u8),
    Refusal(u8),
    Completion(Patch),
    Event(Patch),
}

impl Trouble {
    fn fault(self) -> Fault {
        use Fault::*;
        let mask = |patch: Patch| {
            let mut mask = [0; 64];
            patch.apply(&mut mask);
            mask
        };
        let plain = [
            UndeliveredCommand(DeliveryStatus::BAD_TOKEN),
            HungCommand,
            LateCommand(2 * COMMAND_TIMEOUT),
            KeptPages,
            CompletionOverrun,
            EventOverrun,
            SendError,
            ReceiveError,
            LinkFlap(Duration::from_millis(3)),
            FirmwareWarning(HealthSyndrome::HIGH_TEMP_ERR),
            FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR),
            FirmwareStall,
            Removal,
            OutOfMemory,
        ];
        match self {
            Self::Plain(index) => pick(&plain, index),
            Self::Refusal(status) => RefusedCommand { status: Status(status.max(1)), syndrome: 1 },
            Self::Completion(patch) => CorruptCompletion(mask(patch)),
            Self::Event(patch) => CorruptEvent(mask(patch)),
        }
    }
}

#[allow(dead_code, reason = "some are only kept, to be dropped later")]
enum Thing {
    Tx(SendQueue<SimHal>),
    Rx(ReceiveQueue<SimHal>),
    Events(EventQueue),
    Shared(CompletionQueue<SimHal>),
    Group(RssGroup),
    Rule(RuleHandle),
    Packet(Packet),
}

/// The first thing of a kind.
macro_rules! first {
    ($things:expr, $kind:ident) => {
        $things.into_iter().find_map(|thing| if let Thing::$kind(found) = thing { Some(found) } else { None })
    };
}

struct Run {
    card: Card,
    device: Device<SimHal>,
    pool: Pool,
    burst: Burst,
    things: Vec<Thing>,
}

/// The driver leaks on purpose what a removed card cannot give up. The target checks that it leaks nothing else.
// SAFETY: LeakSanitizer looks for a function of this name and type, and nothing else defines it.
#[unsafe(no_mangle)]
extern "C" fn __lsan_is_turned_off() -> std::ffi::c_int {
    1
}

fuzz_target!(|input: Input| {
    let options = mlx_fuzz::options().late(input.late);
    let card = Card::with_options(pick(Profile::ETHERNET, input.profile), options);
    let wire = card.test_wire();
    let config = mlx_fuzz::config().command_timeout(COMMAND_TIMEOUT).recoverable();
    let device = Device::open(card.hal(), config).wait(&mut card.delay()).unwrap();
    card.advance(Duration::from_secs(5));
    let pool = device.create_pool(PoolConfig::new(40)).unwrap();
    let mut run = Run { burst: pool.burst(6).unwrap(), card, device, pool, things: Vec::new() };
    let mut honest = true;
    for action in input.actions.iter().take(80) {
        // A recovery that is dropped half-way leaves the device failed.
        honest &= !matches!(action, Action::Strike(..) | Action::Control(Control::RecoverDevice, Some(_)));
        run.act(action);
        run.check_owners();
        wire.take();
    }

    let Run { card, device, pool, burst, things } = run;
    let closed = if input.close {
        finish(&card, device.close(), None)
    } else {
        drop(device);
        None
    };
    drop((things, burst));
    let leaked = matches!(closed, Some(Err(Error::Leaked { .. })));
    assert!(
        leaked || (closed.is_none() && !honest) || pool.available() == pool.capacity(),
        "buffers were lost"
    );
    drop(pool);
    assert!(leaked || (closed.is_none() && !honest) || card.allocations().is_empty(), "memory was lost");
    mlx_fuzz::assert_memory_respected(&card);
    if honest {
        assert_eq!((closed.unwrap_or(Ok(())), card.violations()), (Ok(()), Vec::new()));
    }
});

/// Steps an operation to its end, or drops it after `steps`.
fn finish<F: Future>(card: &Card, operation: F, steps: Option<u8>) -> Option<F::Output> {
    let (mut operation, start) = (pin!(operation), card.now());
    for step in 0..steps.map_or(u64::MAX, u64::from) {
        if let Poll::Ready(output) = operation.as_mut().step() {
            return Some(output);
        }
        card.advance(Duration::from_micros(100 + step * step / 16));
        assert!(card.now() - start < LONGEST_OPERATION, "an operation does not end");
    }
    None
}

impl Run {
    fn act(&mut self, action: &Action) {
        let Self { card, device, burst, things, .. } = self;
        match *action {
            Action::Control(control, steps) => _ = self.control(control, steps),
            Action::Drop(index) | Action::Choose(index) if !things.is_empty() => {
                let thing = things.remove(usize::from(index) % things.len());
                if matches!(action, Action::Choose(_)) {
                    things.insert(0, thing);
                }
            }
            Action::Drop(_) | Action::Choose(_) => {}
            Action::Add(ref recipe, ref asked) => {
                if burst.push(&recipe.build(3000, &mut 0)).is_ok() {
                    burst.get_mut(burst.len() - 1).unwrap().set_offloads(asked.offloads());
                }
            }
            Action::Send => _ = first!(things, Tx).map(|tx| tx.send(burst)),
            Action::Receive => _ = first!(things, Rx).map(|rx| rx.receive(burst)),
            Action::Take => things.extend(burst.take(0).map(Thing::Packet)),
            Action::Join => _ = burst.join(0),
            Action::Clear => burst.clear(),
            Action::Poll | Action::Arm => {
                let arm = matches!(action, Action::Arm);
                if arm {
                    _ = device.arm()
                } else {
                    _ = device.poll()
                }
                for thing in things {
                    match (thing, arm) {
                        (Thing::Tx(tx), true) => _ = tx.arm(),
                        (Thing::Tx(tx), false) => _ = tx.reclaim(burst),
                        (Thing::Rx(rx), true) => _ = rx.arm(),
                        (Thing::Events(events), true) => _ = events.arm(),
                        (Thing::Events(events), false) => _ = events.poll(),
                        (Thing::Shared(shared), true) => _ = shared.arm(),
                        (Thing::Shared(shared), false) => _ = shared.poll().map(Iterator::count),
                        _ => {}
                    }
                }
            }
            Action::Arrive(ref recipe) => card.receive(&recipe.build(1460, &mut 0)),
            Action::Pages(count) => card.request_pages((count / 32).into()),
            Action::Wait(scale) => card.advance(Duration::from_micros(10 << (scale % 20))),
            Action::Strike(trouble, None) => card.inject(trouble.fault()),
            Action::Strike(trouble, Some(later)) => {
                let moment = pick(&[Moment::Command, Moment::Allocation, Moment::RegisterAccess], later);
                card.inject_at(moment(usize::from(later / 3 % 16)), trouble.fault());
            }
        }
    }

    /// `None` if the operation lacks something that it needs, fails, or is dropped.
    fn control(&mut self, control: Control, steps: Option<u8>) -> Option<()> {
        let Self { card, device, pool, things, .. } = self;
        macro_rules! run {
            ($operation:expr) => {
                finish(card, $operation, steps)?
                    .inspect_err(|error| assert!(!error.to_string().is_empty()))
                    .ok()?
            };
        }
        macro_rules! reported {
            ($config:expr, $how:expr) => {
                match $how % 3 {
                    0 => $config,
                    1 => $config.notify(first!(&*things, Events)?),
                    _ => $config.share(first!(&*things, Shared)?),
                }
            };
        }
        let made = match control {
            Control::SendQueue { offloads, reporting } => {
                let config = SendConfig::new().depth(64);
                let config = if offloads { config.all_offloads() } else { config };
                Thing::Tx(run!(device.create_send_queue(pool, reported!(config, reporting))))
            }
            Control::ReceiveQueue { lro, inputs, reporting } => {
                let config = ReceiveConfig::new().depth(4).accept_own_frames(true);
                let config = reported!(if lro { config.lro(4096) } else { config }, reporting);
                Thing::Rx(match inputs {
                    Some(inputs) => {
                        run!(device.create_shared_receive_queue(pool, config, usize::from(inputs % 4)))
                    }
                    None => run!(device.create_receive_queue(pool, config)),
                })
            }
            Control::EventQueue => {
                Thing::Events(run!(device.create_event_queue(EventQueueConfig::new(1).queues(3))))
            }
            Control::CompletionQueue => {
                let config = CompletionConfig::new(3, 64);
                let config = first!(&*things, Events).map_or(config, |events| config.notify(events));
                Thing::Shared(run!(device.create_completion_queue(config)))
            }
            Control::Group => {
                Thing::Group(run!(device.create_rss_group([first!(&*things, Rx)?], RssConfig::new())))
            }
            Control::Rule { port, priority, counted } => {
                let rule =
                    Rule::new().udp().destination_port(port.into()).priority(priority).counted(counted);
                Thing::Rule(run!(device.add_rule(first!(&*things, Rx)?, rule)))
            }
            Control::Rules { first_port, count, priority } => {
                let (queue, mut added) = (first!(&*things, Rx)?, Vec::new());
                let batch = (0..u16::from(count % 40)).map(|number| {
                    let rule = Rule::new()
                        .udp()
                        .destination_port(u16::from(first_port) + number / 3)
                        .priority(priority % 8);
                    let rewrite =
                        if number % 2 == 0 { Rewrite::new() } else { Rewrite::new().source_port(1) };
                    (queue, rule.counted(true).rewrite(rewrite))
                });
                let _whole = finish(card, device.add_rules(batch, |rule| added.push(rule)), steps);
                // The others' handles are dropped, for the device's next call to find.
                Thing::Rule(added.into_iter().next()?)
            }
            Control::RuleCounters => return Some(run!(device.refresh_rule_counters())),
            Control::Steer { to_group: true, promiscuous } => {
                return Some(run!(
                    device.steer(first!(&*things, Group)?, Filter::new().promiscuous(promiscuous))
                ));
            }
            Control::Steer { promiscuous, .. } => {
                return Some(run!(
                    device.steer(first!(&*things, Rx)?, Filter::new().promiscuous(promiscuous))
                ));
            }
            Control::Switch { representors, hold_host } => {
                let config = SwitchConfig::new().hold_host(hold_host);
                let config = if representors { config.representors(first!(&*things, Rx)?) } else { config };
                return Some(run!(device.start_switch(config)));
            }
            // On a DPU, through the register that stands for the host's driver.
            Control::Functions(count) => match card.host() {
                Some(host) => {
                    host.write_config(0xfd, &[count % 4]);
                    return Some(());
                }
                None => return Some(run!(device.set_virtual_functions((count % 4).into()))),
            },
            Control::Vport { number, vlan, trusted, megabits } => {
                let config = VportConfig::new().trusted(trusted).rate_limit(megabits.into());
                let config = vlan.map_or(config, |id| config.vlan(id.into(), 0));
                return Some(run!(device.set_vport(Vport::virtual_function((number % 4).into()), config)));
            }
            Control::SendTo(number) => {
                let vport = Vport::virtual_function((number % 4) as u16);
                return Some(run!(device.send_to(first!(&*things, Tx)?, vport)));
            }
            Control::FollowSwitch => return Some(run!(device.follow_switch())),
            Control::Mtu(mtu) => return Some(run!(device.set_mtu(mtu.into()))),
            Control::Loopback(looped) => return Some(run!(device.set_loopback(looped))),
            Control::Counters => return Some(run!(device.vport_counters())).map(drop),
            Control::RecoverDevice => return Some(run!(device.recover())),
            Control::RecoverSending => return Some(run!(first!(things.iter_mut(), Tx)?.recover(device))),
            Control::RecoverReceiving => return Some(run!(first!(things.iter_mut(), Rx)?.recover(device))),
            Control::Settle => return Some(run!(device.settle())),
        };
        things.insert(0, made);
        Some(())
    }

    /// No buffer is in two of the caller's frames.
    fn check_owners(&self) {
        let packets = self.things.iter().filter_map(|thing| first!([thing], Packet)).map(Packet::frame);
        let mut buffers = HashSet::new();
        for segment in self.burst.iter().chain(packets).flat_map(|frame| frame.segments()) {
            assert!(buffers.insert(segment.as_ptr()), "a buffer has two owners");
        }
        assert!(buffers.len() + self.pool.available() <= self.pool.capacity(), "a buffer in use is free");
    }
}
