//! Bringing the card into line with the books, one step of a rule to each free slot of the command queue.

use core::task::{Poll, ready};

use mlx_regs::actions::{AllocateRewrite, FreeRewrite};
use mlx_regs::counter::{AllocateFlowCounter, FreeFlowCounter, QueryFlowCounter, TrafficCounter};
use mlx_regs::steering::{DeleteFlowEntry, DestinationType, FlowAction, FlowTableType};

use super::books::{Booked, Counter, Phase, Rules};
use super::chain::Chains;
use super::groups::{self, Key};
use super::{counters, termination};
use crate::command::{Request, SlotId};
use crate::device::{Control, Object};
use crate::flow::general::{Entry, Fields};
use crate::{Error, Vport};

/// The values of `flow_source`.
const FROM_UPLINK: u8 = 1;
const FROM_FUNCTION: u8 = 2;

/// One command for a rule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    AllocateCounter,
    AllocateRewrite,
    Set,
    Delete,
    FreeRewrite(u32),
    FreeCounter(u32),
    /// For the next rule that gets this place in the pool.
    ReadCounter(u32),
}

fn next_step(booked: &Booked, phase: Phase) -> Option<Step> {
    let rule = &booked.ticket.rule;
    Some(match (booked.is_wanted, booked.is_set, booked.rewrite, booked.counter) {
        (true, true, ..) => return None,
        (true, _, _, Counter::None) if rule.counted => Step::AllocateCounter,
        (true, _, None, _) if !rule.rewrite.is_empty() => Step::AllocateRewrite,
        (true, ..) => Step::Set,
        (false, true, ..) => Step::Delete,
        (false, _, Some(number), _) => Step::FreeRewrite(number),
        (false, _, _, Counter::Own(number)) => Step::FreeCounter(number),
        (false, _, _, Counter::Pooled(place)) if booked.has_counted && phase != Phase::Closing => {
            Step::ReadCounter(place)
        }
        (false, ..) => return None,
    })
}

/// Takes in a command's answer: the number of what it made. A rule whose step has failed rests. If it was to go, it
/// keeps what it leads to until a reset.
pub(super) fn conclude(books: &mut Rules, key: Key, step: Step, outcome: Result<u32, Error>) {
    let Some(booked) = books.groups.get_mut(key) else { return };
    match (step, outcome) {
        (Step::AllocateCounter, Ok(number)) => booked.counter = Counter::Own(number),
        (Step::AllocateRewrite, Ok(number)) => {
            booked.rewrite = Some(number);
            booked
                .shared_rewrite
                .and_then(|place| books.rewrites.number(place))
                .into_iter()
                .for_each(|it| *it = Some(number));
        }
        (Step::Set, Ok(_)) => (booked.is_set, booked.has_counted) = (true, true),
        (Step::Delete, Ok(_)) => booked.is_set = false,
        (Step::FreeRewrite(_), Ok(_)) => booked.rewrite = None,
        (Step::FreeCounter(_), Ok(_)) => booked.counter = Counter::None,
        (Step::ReadCounter(_), Ok(_)) => booked.has_counted = false,
        // Its handle has gone meanwhile, so nobody waits to hear.
        (Step::AllocateCounter | Step::AllocateRewrite | Step::Set, Err(_)) if !booked.is_wanted => {}
        (Step::AllocateCounter | Step::AllocateRewrite | Step::Set, Err(error)) => {
            books.refusal.get_or_insert(error);
            return books.rest(key);
        }
        (_, Err(error)) => {
            books.upkeep_failure.get_or_insert(error);
            return books.rest(key);
        }
    }
    books.resume(key);
}

/// Gives a rule the number of its shared list of changes, or takes one that it has done with. It is pending while another
/// rule's command is making that list.
fn share_rewrite(books: &mut Rules, key: Key) -> Poll<()> {
    let Some(booked @ &mut Booked { shared_rewrite: Some(place), is_set: false, .. }) =
        books.groups.get_mut(key)
    else {
        return Poll::Ready(());
    };
    if !booked.is_wanted {
        (booked.rewrite, booked.shared_rewrite) = (books.rewrites.leave(place), None);
        return Poll::Ready(());
    }
    booked.rewrite = books.rewrites.number(place).and_then(|number| *number);
    let makes_it = |&(other, step): &(Key, Step)| {
        step == Step::AllocateRewrite
            && books.groups.get(other).is_some_and(|it| it.shared_rewrite == Some(place))
    };
    if books.in_flight.iter().flatten().any(makes_it) { Poll::Pending } else { Poll::Ready(()) }
}

/// Before each operation.
pub(super) fn poll(control: &mut Control) -> Poll<()> {
    let _books_exist = ready!(poll_commands(control));
    if Rules::of(control).is_ok_and(|books| core::mem::take(&mut books.needs_sweep)) {
        groups::sweep(control);
        counters::sweep(control);
        termination::sweep(control);
    }
    Poll::Ready(())
}

/// For an operation that has booked rules.
pub(super) fn poll_alone(control: &mut Control) -> Poll<Result<(), Error>> {
    control.advance();
    control.check_answered()?;
    ready!(poll_commands(control))?;
    Poll::Ready(Rules::of(control)?.refusal.take().map_or(Ok(()), Err))
}

pub(super) fn poll_restored(control: &mut Control) -> Poll<Result<(), Error>> {
    Rules::of(control)?.phase = Phase::Running;
    poll_alone(control)
}

fn poll_commands(control: &mut Control) -> Poll<Result<(), Error>> {
    Rules::of(control)?.empty_letterbox();
    while let Some(slot) = control.commands.free_slot_with_mailboxes() {
        let books = Rules::of(control)?;
        let Some(key) = books.dequeue() else { break };
        if share_rewrite(books, key).is_pending() {
            books.resume(key);
            break;
        }
        let Some(booked) = books.groups.get(key) else { continue };
        let Some(step) = next_step(booked, books.phase) else {
            if booked.is_wanted {
                books.rest(key)
            } else {
                books.release(key)
            }
            continue;
        };
        // The books come before the doorbell.
        books.in_flight.get_mut(slot as usize).into_iter().for_each(|it| *it = Some((key, step)));
        if let Err(error) = post(control, slot, key, step) {
            let books = Rules::of(control)?;
            books.in_flight.get_mut(slot as usize).into_iter().for_each(|it| *it = None);
            conclude(books, key, step, Err(error));
        }
    }
    let books = Rules::of(control)?;
    let is_busy = books.has_commands();
    if let Some(error) = books.upkeep_failure.take() {
        // As with an object of the ledger, teardown must then reset the function.
        control.ledger.first_refusal.get_or_insert(error);
        control.upkeep_failed(&error);
    }
    if is_busy { Poll::Pending } else { Poll::Ready(Ok(())) }
}

#[inline(never)]
fn post(control: &mut Control, slot: SlotId, key: Key, step: Step) -> Result<(), Error> {
    let books = Rules::read(control)?;
    let (booked, (group, index)) =
        books.groups.get(key).zip(books.groups.locate(key)).ok_or(Error::WrongDevice)?;
    let group @ Object { kept: [table, table_type, ..], .. } = control.object(group)?;
    let (rule, table_type) = (&booked.ticket.rule, FlowTableType(table_type as u8));
    match step {
        Step::AllocateCounter => control.post_beside(slot, Request::new(&AllocateFlowCounter::default())),
        Step::AllocateRewrite => {
            let (mut command, changes) =
                (AllocateRewrite::default(), rule.rewrite.changes(rule.kept_headers()));
            command.set_table_type(table_type).set_num_of_actions(changes.len() as u8);
            control.post_beside(
                slot,
                Request::new(&command).listing(changes.len(), &mut changes.iter().copied()),
            )
        }
        Step::Set => {
            entry(control, books, booked, &group, index)?.finish(|request| control.post_beside(slot, request))
        }
        Step::Delete => {
            let mut command = DeleteFlowEntry::default();
            control.post_beside(
                slot,
                command.set_table_type(table_type).set_table_id(table).set_flow_index(index).into(),
            )
        }
        Step::FreeRewrite(number) => {
            control.post_beside(slot, FreeRewrite::default().set_modify_header_id(number).into())
        }
        Step::FreeCounter(number) => {
            control.post_beside(slot, FreeFlowCounter::default().set_flow_counter_id(number).into())
        }
        Step::ReadCounter(place) => {
            let mut command = QueryFlowCounter::default();
            command.set_flow_counter_id(books.counters.number(control, place)?);
            control.post_beside(slot, Request::new(&command).with_room_for(TrafficCounter::SIZE))
        }
    }
}

fn entry(
    control: &Control,
    books: &Rules,
    booked: &Booked,
    group: &Object,
    index: u32,
) -> Result<Entry, Error> {
    let (rule, is_terminated) = (&booked.ticket.rule, booked.terminations.iter().any(Option::is_some));
    let switch = Chains::read(control)?.switch.filter(|_| group.kept[1] == FlowTableType::FDB.0.into());
    let manager = switch.and_then(|switch| switch.manager);
    let mut entry =
        Entry::new(group, index, &Fields { manager: rule.source_vport.and(manager), ..rule.matching().1 });
    booked.legs.iter().flatten().try_for_each(|leg| leg.add_to(&mut entry, control))?;
    entry.name_manager(manager);
    for &place in booked.terminations.iter().flatten() {
        entry.forward(DestinationType::FLOW_TABLE, books.terminations.table(control, place)?, None);
    }
    let context = entry.command().set_ignore_flow_level(is_terminated).flow_context_mut();
    // Linux never asks for a tag on a frame that is dropped.
    context.set_flow_tag(rule.tag.filter(|_| booked.legs.iter().any(Option::is_some)).unwrap_or(0));
    if let Some(source) = rule.source_vport.filter(|_| switch.is_some_and(|switch| switch.takes_source)) {
        context.set_flow_source(if source == Vport::UPLINK { FROM_UPLINK } else { FROM_FUNCTION });
    }
    for (action, is_taken) in [(FlowAction::DECAP, rule.decapsulates), (FlowAction::POP_VLAN, rule.pops_vlan)]
    {
        entry.act(if is_taken { action } else { FlowAction(0) });
    }
    if let Some(number) = booked.rewrite {
        entry.act(FlowAction::MODIFY_HEADER).set_modify_header_id(number);
    }
    if let Some(tag) = rule.pushed_vlan.filter(|_| !is_terminated) {
        entry.push_vlan(tag);
    }
    match booked.counter {
        Counter::None => {}
        Counter::Own(number) => entry.count(number),
        Counter::Pooled(place) => entry.count(books.counters.number(control, place)?),
    }
    Ok(entry)
}
