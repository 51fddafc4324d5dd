//! A fault at every command, allocation and step of a whole life cycle, in turn.
//!
//! Nothing here lists the steps. A sweep counts up until a run ends with its fault still waiting.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use embedded_hal::delay::DelayNs;
use mlx_core::dma::Pool;
use mlx_core::regs::opcode::DeliveryStatus;
use mlx_core::regs::{Opcode, Status};
use mlx_core::{Device, Error, Operation, QueueError};
use mlx_sim::{Card, Fabric, Fault, Moment, Profile};

use super::{
    CRASH, POOL, Queues, Rig, config, connections, eswitch, management, options, rdma, server, transport,
};
use crate::bench_top::assert_clean;

const REFUSAL: Fault = Fault::RefusedCommand { status: Status::NO_RESOURCES, syndrome: 0x62_bbc6 };
/// The only faults that may end in no error: settings that a function may have no right to, pages that firmware
/// no longer wants, the optional counter set, the stop of a queue, which is tried twice, and the driver's name,
/// whose refusal Linux's `mlx5_set_driver_version` ignores too.
const MAY_BE_REFUSED: [Opcode; 9] = [
    Opcode::SET_DRIVER_VERSION,
    Opcode::ACCESS_REG,
    Opcode::MODIFY_NIC_VPORT_CONTEXT,
    Opcode::MANAGE_PAGES,
    Opcode::ALLOC_Q_COUNTER,
    Opcode::QUERY_SQ,
    Opcode::MODIFY_SQ,
    Opcode::QUERY_RQ,
    Opcode::MODIFY_RQ,
];
/// A connection does without its alternate path.
const FOR_ALTERNATE: [Opcode; 2] = [Opcode::RTS2RTS_QP, Opcode::QUERY_QP];
/// On the card's clock, for a whole run.
const LONGEST_RUN: Duration = Duration::from_secs(20);
/// Each look at the clock takes 10 µs of it.
const LONGEST_STEP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    /// `wait`, on a card that answers at once.
    Blocking,
    /// `step`, on a card that takes its time.
    Stepped,
}

/// What a life cycle drives. Each has its own sweeps, since their cost grows with the square of the length.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Subject {
    Ethernet,
    Roce,
    Infiniband,
    Management,
    Connections,
    Rules,
    Switch,
    Server,
    Transport,
}

impl Subject {
    const ALL: [Self; 9] = [
        Self::Transport,
        Self::Server,
        Self::Rules,
        Self::Switch,
        Self::Management,
        Self::Connections,
        Self::Roce,
        Self::Infiniband,
        Self::Ethernet,
    ];

    fn card(self, path: Path) -> Card {
        let options = options().late(path == Path::Stepped);
        match self {
            Self::Ethernet | Self::Server => Card::with_options(Profile::Cx4Lx, options),
            Self::Rules => Card::with_options(Profile::Cx5, options),
            Self::Roce => Card::with_options(Profile::Cx4Lx, options.roce(true).write_combining(true)),
            Self::Connections => Card::with_options(Profile::Cx4Lx, options.roce(true)),
            Self::Infiniband | Self::Transport => Card::with_options(Profile::Cx4Infiniband, options),
            // Firmware that was refused does not offer another function's pages again, and teardown waits minutes for them.
            Self::Switch => {
                let profile = if path == Path::Stepped { Profile::Cx5 } else { Profile::BlueFieldDpu };
                Card::with_options(profile, options.host_pages(0).function_pages(0))
            }
            Self::Management => {
                let (card, fabric) = (
                    Card::with_options(
                        Profile::Cx4Infiniband,
                        options.subnet_managed(false).sends_for_qp1(true),
                    ),
                    Fabric::new(),
                );
                fabric.attach(&card, fabric.add_switch(1)[0]);
                card
            }
        }
    }

    /// A sweep that finds fewer commands, or two thirds as many allocations, has ended early.
    fn fewest_commands(self) -> usize {
        match self {
            Self::Ethernet => 300,
            Self::Roce | Self::Infiniband | Self::Switch | Self::Rules | Self::Transport => 120,
            Self::Management | Self::Connections | Self::Server => 60,
        }
    }

    /// Without a doorbell page of its own, a queue pair does without BlueFlame. A manager asks again,
    /// and needs no step 1 of the interface.
    fn does_without(self, opcode: Opcode) -> bool {
        MAY_BE_REFUSED.contains(&opcode)
            || self == Self::Management && FOR_ALTERNATE.contains(&opcode)
            || matches!(
                (self, opcode),
                (Self::Roce, Opcode::ALLOC_UAR) | (Self::Management, Opcode::MAD_IFC | Opcode::QUERY_ISSI)
            )
    }
}

/// Each subject on each path.
fn cases() -> impl Iterator<Item = (Subject, Path)> {
    Subject::ALL.into_iter().flat_map(|subject| [(subject, Path::Blocking), (subject, Path::Stepped)])
}

struct Bounded<'a>(&'a Card);

impl DelayNs for Bounded<'_> {
    fn delay_ns(&mut self, nanoseconds: u32) {
        assert!(self.0.now() < LONGEST_RUN, "the run does not end");
        self.0.advance(Duration::from_nanos(nanoseconds.into()));
    }
}

/// Steps an operation until it ends, or `goes_on` says no to the number of the next step.
fn step<F: Future>(card: &Card, operation: F, mut goes_on: impl FnMut(usize) -> bool) -> Option<F::Output> {
    let (mut operation, start) = (pin!(operation), card.now());
    (0..).take_while(|&step| goes_on(step)).find_map(|_| {
        let before = card.now();
        if let Poll::Ready(output) = operation.as_mut().step() {
            return Some(output);
        }
        assert!(card.now() - before < LONGEST_STEP, "a step waited");
        assert!(card.now() - start < LONGEST_RUN, "the run does not end");
        card.advance(card.next_work().unwrap_or(Duration::MAX).min(Duration::from_millis(20)));
        None
    })
}

/// The errors of one life cycle: of its work, and of its teardown.
async fn life_cycle(subject: Subject, card: &Card, kept: &mut Option<Pool>) -> [Option<Error>; 2] {
    let mut device = match Device::open(card.hal(), config()).await {
        Ok(device) => device,
        Err(error) => return [Some(error), None],
    };
    let work = async {
        match subject {
            Subject::Roce | Subject::Infiniband => return rdma::life_cycle(card, &mut device).await,
            Subject::Management => return management::life_cycle(card, &mut device).await,
            Subject::Connections => return connections::over_roce(card, &mut device).await,
            Subject::Switch => return eswitch::life_cycle(card, &mut device).await,
            Subject::Rules => return super::rules::life_cycle(&mut device).await,
            Subject::Server => return server::life_cycle(card, &mut device).await,
            Subject::Transport => return transport::life_cycle(card, &mut device).await,
            Subject::Ethernet => {}
        }
        let pool = kept.insert(device.create_pool(POOL)?);
        let mut queues = Queues::create(card, &mut device, pool).await?;
        queues.carry_traffic(&mut device).await?;
        card.request_pages(3);
        device.settle().await?;
        device.port_counters().await?;
        device.vport_counters().await?;
        device.temperature().await?;
        queues.recover(&mut device).await?;
        device.recover().await?;
        queues.recover(&mut device).await?;
        queues.carry_traffic(&mut device).await?;
        let Queues { rules: [rule, _], .. } = queues;
        device.remove_rule(rule).await
    };
    [work.await.err(), device.close().await.err()]
}

/// Runs the life cycle with `stage` called before it and then before each step, and checks the aftermath.
fn run(
    (subject, path): (Subject, Path),
    mut stage: impl FnMut(&Card, Option<usize>),
) -> (Card, [Option<Error>; 2]) {
    let (card, mut pool) = (subject.card(path), None);
    stage(&card, None);
    let errors = match path {
        Path::Blocking => life_cycle(subject, &card, &mut pool).wait(&mut Bounded(&card)),
        Path::Stepped => {
            let goes_on = |step| {
                stage(&card, Some(step));
                true
            };
            step(&card, life_cycle(subject, &card, &mut pool), goes_on).unwrap()
        }
    };
    // A bring-up that finds the card gone has no buffers, and tells of that rather than of its own leak.
    if matches!(errors, [_, Some(Error::Leaked { .. })] | [Some(Error::Removed | Error::Leaked { .. }), None])
    {
        let mut vendor = [0; 2];
        card.read_config(0, &mut vendor);
        assert_eq!(vendor, [0xff; 2], "only a card that is gone excuses {errors:?}");
        assert!(errors[1].is_some() || pool.as_ref().is_none_or(|pool| pool.available() == pool.capacity()));
        drop(pool);
        assert_eq!(card.violations(), []);
    } else {
        assert!(pool.is_none_or(|pool| pool.available() == pool.capacity()), "{errors:?}");
        assert_clean(&card);
    }
    (card, errors)
}

/// Returns how many moments there were. Of a run's errors, the first must be `expected`.
fn sweep(
    case: (Subject, Path),
    moment: fn(usize) -> Moment,
    fault: Fault,
    expected: impl Fn(Error) -> bool,
) -> usize {
    let mut unnoticed = Vec::new();
    let is_past_the_end = |&count: &usize| {
        let _context = Context(format!("{fault:?} at {:?}, {case:?}", moment(count)));
        let (card, errors) = run(case, |card, step| {
            if step.is_none() {
                card.inject_at(moment(count), fault);
            }
        });
        match errors.into_iter().flatten().next() {
            None if card.pending_faults() != 0 => return true,
            None => {
                let refused = card.rejections().first().map(|command| command.opcode);
                // The card has no record of a command that went astray, so a run without faults tells which it was.
                let was_for_alternate = || {
                    let opcode = run(case, |_, _| {}).0.commands()[count].opcode;
                    case.0 == Subject::Management && FOR_ALTERNATE.contains(&opcode)
                };
                let is_excused = match fault {
                    Fault::UndeliveredCommand(_) => was_for_alternate(),
                    _ => refused.is_some_and(|opcode| case.0.does_without(opcode)),
                };
                if !is_excused {
                    unnoticed.push((count, refused));
                }
            }
            Some(error) => assert!(expected(error), "{error:?}"),
        }
        false
    };
    let moments = (0..usize::MAX).find(is_past_the_end).unwrap();
    // After a long list of addresses or counters, the driver keeps its mailboxes if it cannot have shorter ones.
    let harmless = match (case.0, fault) {
        (Subject::Rules, Fault::OutOfMemory) => 2,
        (Subject::Switch, Fault::OutOfMemory) => 6,
        _ => 0,
    };
    assert!(unnoticed.len() <= harmless, "{fault:?} went unnoticed in {case:?}: {unnoticed:?}");
    println!("{fault:?}, {case:?}: {moments} moments");
    moments
}

/// Says which run failed.
struct Context(String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("in the run with {}", self.0);
        }
    }
}

fn sweep_commands(fault: Fault, expected: impl Fn(Error) -> bool) {
    for case in cases() {
        assert!(sweep(case, Moment::Command, fault, &expected) > case.0.fewest_commands());
    }
}

/// Firmware that kept refusing CREATE_CQ: github.com/snabbco/snabb/issues/995.
#[test]
fn each_command_can_be_refused() {
    // Without ISSI 1 or a counter set, features are lacking. No capability tells that shared receives are.
    // A virtual port that refuses an MTU keeps its lower one.
    sweep_commands(REFUSAL, |error| {
        matches!(
            error,
            Error::Refused { status: Status::NO_RESOURCES, syndrome: 0x62_bbc6, .. }
                | Error::Unsupported { .. }
                | Error::OutOfRange { setting: "the MTU", .. }
                | Error::Refused {
                    opcode: Opcode::CREATE_RMP | Opcode::CREATE_XRC_SRQ,
                    status: Status::BAD_OPCODE,
                    ..
                }
        )
    });
}

#[test]
#[ignore = "`cargo xtask ci --full recovery` runs it"]
fn each_command_can_go_astray() {
    let fault = Fault::UndeliveredCommand(DeliveryStatus::BAD_TOKEN);
    sweep_commands(fault, |error| matches!(error, Error::Undelivered { .. }));
}

#[test]
fn each_command_can_hang() {
    sweep_commands(Fault::HungCommand, |error| matches!(error, Error::Timeout { .. }));
}

#[test]
#[ignore = "`cargo xtask ci --full recovery` runs it"]
fn each_command_can_be_answered_after_its_time() {
    // An answer counts if it is there at the next look, and steps can be 20 ms apart.
    let fault = Fault::LateCommand(Duration::from_millis(330));
    sweep_commands(fault, |error| matches!(error, Error::Timeout { .. }));
}

#[test]
#[ignore = "`cargo xtask ci --full recovery` runs it"]
fn firmware_can_crash_at_each_command() {
    sweep_commands(CRASH, |error| matches!(error, Error::FirmwareFailed(_)));
}

/// Teardown that kept waiting for a function that was gone:
/// lore.kernel.org/all/f942d546-ee7e-60f6-612a-ae093a9459a5@linux.ibm.com.
#[test]
fn the_card_can_be_removed_at_each_register_access() {
    let gone = |error| {
        matches!(error, Error::Removed | Error::Leaked { .. } | Error::Queue(QueueError::DeviceFailed))
    };
    for subject in Subject::ALL {
        let accesses = sweep((subject, Path::Blocking), Moment::RegisterAccess, Fault::Removal, gone);
        assert!(accesses > subject.fewest_commands());
    }
}

#[test]
fn the_card_can_be_removed_at_each_step() {
    Subject::ALL.into_iter().for_each(remove_at_each_step);
}

fn remove_at_each_step(subject: Subject) {
    for count in 0.. {
        let (_context, mut removed) = (Context(format!("removal at step {count}, {subject:?}")), None);
        let (card, errors) = run((subject, Path::Stepped), |card, step| {
            if step == Some(count) {
                card.inject(Fault::Removal);
                removed = Some(card.now());
            }
        });
        let Some(removed) = removed else {
            println!("{subject:?}: {count} steps");
            return assert!(count > subject.fewest_commands() && errors == [None; 2]);
        };
        assert!(errors != [None; 2] && card.now() - removed < Duration::from_millis(200), "{errors:?}");
    }
}

#[test]
fn each_allocation_can_fail() {
    for case in cases() {
        let is_short = |error| matches!(error, Error::OutOfMemory { .. });
        assert!(
            sweep(case, Moment::Allocation, Fault::OutOfMemory, is_short) > case.0.fewest_commands() * 2 / 3
        );
    }
}

/// One rig goes through all of them, so whatever a failed recovery left wrong would add up.
#[test]
fn a_recovery_that_fails_or_is_dropped_at_any_point_can_be_repeated() {
    let mut rig = Rig::new(options().late(true));
    rig.recover();
    let settled = rig.card.allocations();
    type At = fn(usize) -> Moment;
    let faults: [Option<(At, Fault)>; 5] = [
        Some((Moment::Command, REFUSAL)),
        Some((Moment::Command, Fault::HungCommand)),
        Some((Moment::Command, CRASH)),
        Some((Moment::Allocation, Fault::OutOfMemory)),
        None,
    ];
    for staged in faults {
        for count in 0.. {
            let _context = Context(format!("{:?} at {count}", staged.map(|it| it.1)));
            let Rig { card, device, .. } = &mut rig;
            staged.into_iter().for_each(|(moment, fault)| card.inject_at(moment(count), fault));
            let outcome = step(card, device.recover(), |step| staged.is_some() || step <= count);
            let ran_through = outcome.is_some() && (staged.is_none() || card.pending_faults() != 0);
            assert_eq!(device.health().is_ok(), outcome == Some(Ok(())));
            card.heal();
            rig.recover();
            rig.check_traffic();
            assert_eq!(rig.card.allocations(), settled);
            if ran_through {
                assert!(count > 50);
                break;
            }
        }
    }
    rig.finish();
}
