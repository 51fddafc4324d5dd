//! Many rules: batches, growth, counters in bulk, and idleness.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use mlx_core::ethernet::{Destination, Filter, Rewrite, Rule, RuleHandle};
use mlx_core::regs::{Opcode, Status};
use mlx_core::{Device, Error};
use mlx_sim::{Fault, Moment, ObjectKind, Profile, SimHal};

use super::rules::for_flow;
use super::{Flow, Sorter};
use crate::bench_top::{On, assert_clean};
use crate::safety::abandon;

fn add(
    sorter: &Sorter,
    device: &mut Device<SimHal>,
    queue: usize,
    rules: impl IntoIterator<Item = Rule>,
) -> Vec<RuleHandle> {
    let (mut handles, queue) = (Vec::new(), &sorter.queues[queue]);
    device
        .add_rules(rules.into_iter().map(|rule| (queue, rule)), |rule| handles.push(rule))
        .on(&sorter.card)
        .unwrap();
    handles
}

fn live(sorter: &Sorter, kind: ObjectKind) -> usize {
    sorter.card.live_objects().iter().filter(|object| object.kind == kind).count()
}

fn started(profile: Profile, slow: bool) -> (Sorter, Device<SimHal>) {
    let (sorter, mut device) = if slow { Sorter::slow(profile) } else { Sorter::new(profile) };
    device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
    (sorter, device)
}

#[test]
fn a_priority_grows_past_its_first_table_and_stays_in_its_place() {
    let (mut sorter, mut device) = started(Profile::Cx4LxRecorded, false);
    let below = add(&sorter, &mut device, 2, [Rule::new().udp()]);
    let above = add(&sorter, &mut device, 3, [for_flow(4400).priority(2)]);
    let (tables, groups) = (live(&sorter, ObjectKind::FlowTable), live(&sorter, ObjectKind::FlowGroup));
    let mut rules = add(&sorter, &mut device, 1, (0..4500).map(|number| for_flow(number).priority(1)));
    assert_eq!(live(&sorter, ObjectKind::FlowTable), tables + 2);
    assert!(live(&sorter, ObjectKind::FlowGroup) <= groups + 4 + 13);
    let queues =
        |sorter: &mut Sorter| [0, 7, 4400, 4499, 4500].map(|it| sorter.queue_of(Flow::numbered(it)).unwrap());
    assert_eq!(queues(&mut sorter), [1, 1, 3, 1, 2]);
    drop(rules.remove(7));
    sorter.recover(&mut device);
    assert_eq!(queues(&mut sorter), [1, 2, 3, 1, 2]);

    device.remove_rules(rules).on(&sorter.card).unwrap();
    assert_eq!(queues(&mut sorter), [2, 2, 3, 2, 2]);
    // Only the two exits of each new table stay.
    assert_eq!(live(&sorter, ObjectKind::FlowGroup), groups + 4);
    drop((above, below));
    sorter.finish(device);
}

#[test]
fn hundreds_of_kinds_and_twins_fit_one_priority() {
    let (mut sorter, mut device) = started(Profile::Cx4LxRecorded, false);
    let address = Ipv6Addr::LOCALHOST;
    let kinds = (0..400).map(|it: u16| {
        Rule::new().source_ip(address, (it % 100) as u8).destination_ip(address, (it / 100) as u8)
    });
    let kinds = add(&sorter, &mut device, 2, kinds);
    let groups = live(&sorter, ObjectKind::FlowGroup);
    let mut twins = add(&sorter, &mut device, 1, [for_flow(1); 3]);
    assert_eq!(live(&sorter, ObjectKind::FlowGroup), groups + 3);
    while let Some(twin) = twins.pop() {
        assert_eq!(sorter.queue_of(Flow::numbered(1)), Some(1));
        device.remove_rule(twin).on(&sorter.card).unwrap();
    }
    assert_eq!(sorter.queue_of(Flow::numbered(1)), Some(0));
    // Teardown finds the rules in force.
    let card = sorter.card.clone();
    assert_eq!(device.close().on(&card), Ok(()));
    drop((sorter, kinds));
    assert_clean(&card);
}

#[test]
#[ignore = "`cargo xtask ci --full rules` runs it"]
fn a_million_rules_fill_a_priority_and_their_leftovers_keep_no_kind_out() {
    let (mut sorter, mut device) = started(Profile::Cx4LxRecorded, false);
    let (mut rules, queue) = (Vec::new(), &sorter.queues[1]);
    let endless =
        (0..).map(|number| (queue, Rule::new().source_ip(Ipv4Addr::from_bits(0x0a00_0000 + number), 32)));
    let outcome = device.add_rules(endless, |rule| rules.push(rule)).on(&sorter.card);
    assert!(
        matches!(outcome, Err(Error::Full { .. })) && rules.len() > 1_000_000,
        "{outcome:?} at {}",
        rules.len()
    );
    let from = |number: usize| {
        Flow::new(
            super::UDP,
            &format!("{}:1", Ipv4Addr::from_bits(0x0a00_0000 + number as u32)),
            "10.0.0.2:9",
        )
    };
    let last = rules.len() - 1;
    assert_eq!([0, 500_000, last, last + 1].map(|it| sorter.queue_of(from(it)).unwrap()), [1, 1, 1, 0]);

    // Every group keeps a rule.
    let leftovers = Vec::from_iter(rules.into_iter().step_by(4));
    let address = Ipv6Addr::LOCALHOST;
    let kinds = add(&sorter, &mut device, 2, (0..=128).map(|length| Rule::new().source_ip(address, length)));
    assert_eq!([4, 5].map(|it| sorter.queue_of(from(it)).unwrap()), [1, 0]);
    drop((leftovers, kinds));
    sorter.finish(device);
}

#[test]
fn a_batch_has_three_commands_in_flight() {
    let (mut sorter, mut device) = started(Profile::Cx5, true);
    let (queue, mut rules) = (Destination::from(&sorter.queues[1]), Vec::new());
    // The most commands that the card ran between two steps of the driver.
    let most_at_once = |most: &mut usize, sorter: &mut Sorter| {
        let before = sorter.card.commands().len();
        sorter.card.advance(Duration::from_millis(20));
        *most = (*most).max(sorter.card.commands().len() - before);
    };
    let (mut adding, mut removing) = (0, 0);
    let batch = device.add_rules((0..20).map(|it| (queue.clone(), for_flow(it))), |rule| rules.push(rule));
    sorter.during(batch, |sorter| most_at_once(&mut adding, sorter)).unwrap();
    assert!((0..).zip(&rules).all(|(number, handle)| handle.rule() == for_flow(number)));
    sorter.during(device.remove_rules(rules), |sorter| most_at_once(&mut removing, sorter)).unwrap();
    assert_eq!((adding, removing), (3, 3));
    drop(queue);
    sorter.finish(device);
}

/// It leaves its frames as they are, by a list of changes that every other rule shares.
fn elaborate(number: u16) -> Rule {
    let own = Rewrite::new().source_port(1000 + number);
    for_flow(number).counted(true).rewrite(if number.is_multiple_of(2) {
        own
    } else {
        Rewrite::new().destination_port(9)
    })
}

#[test]
fn rules_share_their_lists_of_changes_as_far_as_the_books_reach() {
    let (mut sorter, mut device) = started(Profile::Cx5, true);
    let mut rules = add(&sorter, &mut device, 1, (0..600).map(elaborate));
    for _ in 0..2 {
        assert_eq!(live(&sorter, ObjectKind::Rewrite), 301);
        assert_eq!([1, 2, 598, 599].map(|number| sorter.queue_of(Flow::numbered(number))), [Some(1); 4]);
        sorter.recover(&mut device);
    }
    device.remove_rules(rules.drain(..599)).on(&sorter.card).unwrap();
    assert_eq!((live(&sorter, ObjectKind::Rewrite), sorter.queue_of(Flow::numbered(599))), (1, Some(1)));
    drop(rules);
    sorter.finish(device);
}

#[test]
fn a_rule_that_comes_and_goes_at_the_brim_makes_no_group_or_bulk_each_time() {
    let (sorter, mut device) = started(Profile::Cx5, false);
    let steady = add(&sorter, &mut device, 1, (0..512).map(|number| for_flow(number).counted(true)));
    let mut commands = || {
        let before = sorter.card.commands().len();
        let rule = add(&sorter, &mut device, 1, [for_flow(600).counted(true)]);
        device.remove_rules(rule).on(&sorter.card).unwrap();
        sorter.card.commands().len() - before
    };
    assert_eq!([commands(), commands(), commands()], [5, 3, 3]);
    drop(steady);
    sorter.finish(device);
}

#[test]
fn a_smaller_table_serves_when_firmware_has_no_large_one() {
    let (mut sorter, mut device) = started(Profile::Cx5, false);
    let mut rules = add(&sorter, &mut device, 1, (0..3840).map(for_flow));
    let tables = live(&sorter, ObjectKind::FlowTable);
    sorter
        .card
        .inject_at(Moment::Command(0), Fault::RefusedCommand { status: Status::NO_RESOURCES, syndrome: 1 });
    rules.extend(add(&sorter, &mut device, 1, [for_flow(5000)]));
    assert_eq!(
        Vec::from_iter(sorter.card.rejections().iter().map(|it| it.opcode)),
        [Opcode::CREATE_FLOW_TABLE]
    );
    assert_eq!(
        (live(&sorter, ObjectKind::FlowTable), sorter.queue_of(Flow::numbered(5000))),
        (tables + 1, Some(1))
    );
}

#[test]
fn of_a_batch_that_fails_or_is_dropped_just_the_rules_handed_over_stay() {
    const RULES: u16 = 36;
    let refusal = Fault::RefusedCommand { status: Status::NO_RESOURCES, syndrome: 1 };
    for is_dropped in [false, true] {
        let (mut sorter, mut device) = started(Profile::Cx5, true);
        let mut first = add(&sorter, &mut device, 1, [Rule::new().tcp()]);
        let objects = sorter.card.live_objects().len();
        for count in 0.. {
            let (mut rules, queue) = (Vec::new(), &sorter.queues[1]);
            let batch =
                device.add_rules((0..RULES).map(|it| (queue, elaborate(it))), |rule| rules.push(rule));
            let ended = if is_dropped {
                abandon(batch, count, &sorter.card)
            } else {
                sorter.card.inject_at(Moment::Command(count), refusal);
                let outcome = batch.on(&sorter.card);
                assert!(matches!(outcome, Ok(()) | Err(Error::Refused { .. })), "{outcome:?}");
                sorter.card.heal();
                outcome.is_ok()
            };
            device.settle().on(&sorter.card).unwrap();
            for number in 0..RULES {
                let is_kept = usize::from(number) < rules.len();
                assert_eq!(
                    sorter.queue_of(Flow::numbered(number)),
                    Some(is_kept.into()),
                    "rule {number} after {count}"
                );
            }
            assert_eq!(ended, rules.len() == RULES.into());
            device.remove_rules(rules).on(&sorter.card).unwrap();
            assert_eq!(sorter.card.live_objects().len(), objects);
            if ended {
                assert!(count > 20);
                break;
            }
        }
        let mixed = [for_flow(1), for_flow(2).priority(9), for_flow(3)].map(|rule| (Destination::DROP, rule));
        assert!(matches!(
            device.add_rules(mixed, |it| first.push(it)).on(&sorter.card),
            Err(Error::OutOfRange { .. })
        ));
        assert_eq!([1, 3].map(|number| sorter.queue_of(Flow::numbered(number))), [None, Some(0)]);
        device.close().on(&sorter.card).unwrap();
    }
}

#[test]
fn a_refresh_reads_bulks_and_finds_the_idle_rules() {
    for (profile, count, reads) in [(Profile::Cx5, 600, 2), (Profile::Cx4Lx, 20, 20)] {
        let (mut sorter, mut device) = started(profile, false);
        let mut rules = add(&sorter, &mut device, 1, (0..count).map(|number| for_flow(number).counted(true)));
        let pass = |sorter: &mut Sorter, device: &mut Device<SimHal>, flows: &[u16]| {
            sorter.card.advance(Duration::from_secs(10));
            flows.iter().for_each(|&number| _ = sorter.arrival(Flow::numbered(number)));
            let before = sorter.card.commands().len();
            device.refresh_rule_counters().on(&sorter.card).unwrap();
            assert_eq!(
                Vec::from_iter(sorter.card.commands()[before..].iter().map(|it| it.opcode)),
                vec![Opcode::QUERY_FLOW_COUNTER; reads]
            );
        };
        let seen = |device: &Device<SimHal>, rule: &RuleHandle| {
            let activity = device.rule_activity(rule).unwrap();
            (activity.counters.frames, (activity.idle.as_secs() + 1) / 10)
        };
        let last = rules.len() - 1;
        pass(&mut sorter, &mut device, &[0, 1, 1, last as u16]);
        pass(&mut sorter, &mut device, &[0]);
        assert_eq!([0, 1, 2, last].map(|it| seen(&device, &rules[it])), [(2, 0), (2, 1), (0, 2), (1, 1)]);

        // A counter that is used again starts from zero.
        device.remove_rule(rules.remove(1)).on(&sorter.card).unwrap();
        rules.extend(add(&sorter, &mut device, 1, [for_flow(5000).counted(true)]));
        assert_eq!(device.rule_counters(&rules[last]).on(&sorter.card).unwrap().frames, 0);

        // What a rule took just before a reset is not known, so none is idle.
        sorter.recover(&mut device);
        pass(&mut sorter, &mut device, &[5000]);
        assert_eq!([1, last].map(|it| seen(&device, &rules[it])), [(0, 0), (1, 0)]);
        drop(rules);
        sorter.finish(device);
    }
}
