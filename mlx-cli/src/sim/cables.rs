//! The cables between the cards of `mlx sim`, which files can pull out.

use std::fs;
use std::path::Path;

use mlx_sim::{Card, Fabric, SwitchPort};

pub(super) const SWITCH_PORTS: u8 = 36;

enum FarEnd {
    Card(Card),
    /// Its link does not depend on the other card's driver.
    SwitchedCard(Card),
    Switch(SwitchPort),
}

struct Cable {
    card: Card,
    far_end: FarEnd,
    /// The numbers of the cards at its ends.
    ends: Vec<usize>,
    plugged: bool,
    /// The number of the card whose file asks for a pull, and the count of bytes at which that is due.
    due: Option<(usize, u64)>,
}

pub(super) struct Cables {
    fabric: Fabric,
    cables: Vec<Cable>,
}

impl Cables {
    /// Cables the Ethernet cards in pairs, and the InfiniBand ones to a switch. Also gives the card that is left over.
    pub(super) fn lay(
        cards: &[Card],
        idle: impl Iterator<Item = Card>,
        is_switched: bool,
    ) -> (Self, Option<Card>) {
        let (switched, ethernet): (Vec<_>, Vec<_>) = cards
            .iter()
            .cloned()
            .chain(idle)
            .enumerate()
            .partition(|(_, card)| card.profile().is_infiniband());
        let (pairs, unpaired) = ethernet.as_chunks();
        let fabric = Fabric::new();
        let cable = |card: &Card, far_end, ends| Cable {
            card: card.clone(),
            far_end,
            ends,
            plugged: false,
            due: None,
        };
        let far_end = if is_switched { FarEnd::SwitchedCard } else { FarEnd::Card };
        let direct =
            pairs.iter().map(|[near, far]| cable(&near.1, far_end(far.1.clone()), vec![near.0, far.0]));
        let uplinks = switched.iter().zip(fabric.add_switch(SWITCH_PORTS));
        let uplinks = uplinks.map(|((number, card), port)| cable(card, FarEnd::Switch(port), vec![*number]));
        let mut cables = Self { cables: direct.chain(uplinks).collect(), fabric };
        cables.pull_out(|_| false);
        (cables, unpaired.first().map(|(_, card)| card.clone()))
    }

    /// Keeps a card's cable out while `folder` has a file such as `card0.unplugged`.
    ///
    /// A file such as `card0.unplug-after` holds a count of bytes. It is renamed to that once they have passed.
    pub(super) fn follow(&mut self, folder: &Path) {
        for cable in &mut self.cables {
            let asked = cable.ends.iter().find_map(|&number| {
                let text = fs::read_to_string(folder.join(format!("card{number}.unplug-after"))).ok()?;
                Some((number, cable.card.bytes_carried().saturating_add(text.trim().parse().ok()?)))
            });
            cable.due = asked.and(cable.due.or(asked));
        }
        self.pull_out(|number| folder.join(format!("card{number}.unplugged")).exists());
    }

    /// Makes the pulls that are due. It is cheap, and so can follow every message from QEMU.
    pub(super) fn watch_traffic(&mut self, folder: &Path) {
        let mut is_due = false;
        for cable in &mut self.cables {
            if let Some((number, _)) = cable.due.take_if(|(_, bytes)| cable.card.bytes_carried() >= *bytes) {
                let file = |suffix| folder.join(format!("card{number}.{suffix}"));
                is_due |= fs::rename(file("unplug-after"), file("unplugged")).is_ok();
            }
        }
        if is_due {
            self.follow(folder);
        }
    }

    /// Pulls out the cables of those cards, and puts all others in.
    fn pull_out(&mut self, is_out: impl Fn(usize) -> bool) {
        for cable in &mut self.cables {
            let wanted = !cable.ends.iter().copied().any(&is_out);
            match (&cable.far_end, cable.plugged, wanted) {
                (FarEnd::Card(far), false, true) => cable.card.connect(far),
                (FarEnd::Switch(port), false, true) => self.fabric.attach(&cable.card, *port),
                (FarEnd::SwitchedCard(far), false, true) => super::peer::switch_between(&cable.card, far),
                (FarEnd::SwitchedCard(far), true, false) => {
                    [&cable.card, far].into_iter().for_each(Card::unplug)
                }
                (_, true, false) => cable.card.unplug(),
                _ => {}
            }
            cable.plugged = wanted;
        }
    }
}
