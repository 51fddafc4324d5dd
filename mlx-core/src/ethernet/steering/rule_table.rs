//! The place of the function's own rules: before the filter, from the first rule on.

use mlx_regs::steering::{DestinationType, HeaderMatch};

use super::{Steering, rules};
use crate::Error;
use crate::device::{Control, Id, Object, Owner};
use crate::flow::{self, Action};

/// The ends of the chain of tables that hold the rules.
#[derive(Clone, Copy)]
pub(super) struct Table {
    /// The first table. It is the root, in place of the filter's first.
    id: Id,
    /// Those of the last table, each for an entry that leads to the filter on one side.
    exit_groups: [Id; 2],
    /// Whether the card has confirmed that it is the root.
    is_root: bool,
}

/// The first table, which is made and put before the filter when it is first needed.
pub(super) async fn rule_table(control: &mut Control) -> Result<Object, Error> {
    let id = match Steering::of(control)?.rules {
        Some(table) => table.id,
        None => {
            Error::require(
                control.info.steering.modify_root(),
                "changing the root flow table (modify_root)",
            )?;
            let (id, exit_groups) = rules::start_own_chain(control).await?;
            Steering::of(control)?.rules = Some(Table { id, exit_groups, is_root: false });
            id
        }
    };
    put_in_force(control).await?;
    control.object(id)
}

/// Has frames start at the rules, if there have been any, and go on to the filter that the books name.
pub(super) async fn put_in_force(control: &mut Control) -> Result<(), Error> {
    let books = Steering::of(control)?;
    let (side, table) = (books.side, books.rules.map(|it| (it.id, it.exit_groups, it.is_root)));
    let (first, exit) = books.filter(side).as_ref().map(|filter| (filter.first_table, filter.exit)).unzip();
    // The filter may have gone with its queue.
    let filter =
        first.and_then(|id| control.ledger.get(id)).map(|entry| (entry.object, entry.claims.clone()));
    if let Some((first, [one, other])) =
        filter.filter(|_| !exit.flatten().is_some_and(|exit| control.holds(exit)))
    {
        let owner = Owner::either(one.as_ref(), other.as_ref());
        let Some((_, [even, odd], _)) = table else { return flow::set_root(control, owner, &first).await };
        let (group, id) = (control.object(if side { odd } else { even })?, control.next_id());
        Steering::of(control)?.filter(side).iter_mut().for_each(|filter| filter.exit = Some(id));
        let action = [Action::Forward(DestinationType::FLOW_TABLE, first.number)];
        flow::create_entry(control, owner, &group, side.into(), &HeaderMatch::ZERO, &action).await?;
    }
    let Some((id, _, false)) = table else { return Ok(()) };
    let outcome = flow::set_root(control, Owner::DEVICE, &control.object(id)?).await;
    let books = control.books::<Steering>()?;
    if let Err(Error::Refused { .. }) = outcome {
        // The filter stays the root, and steering goes on without rules.
        let exits = books.filters.each_mut().map(|filter| filter.as_mut()?.exit.take());
        books.rules = None;
        exits.into_iter().flatten().for_each(|exit| control.discard(exit));
    } else if let Some(table) = &mut books.rules {
        table.is_root = outcome.is_ok();
    }
    outcome
}
