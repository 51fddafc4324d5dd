//! The further functions of a modelled card that `mlx sim` serves.

use std::path::PathBuf;
use std::str::FromStr;

use mlx_sim::Card;

/// `CARD:host=PATH` or `CARD:vfN=PATH`.
#[derive(Clone)]
pub(super) struct Function {
    card: usize,
    /// The host's function has none.
    number: Option<u16>,
    pub(super) socket: PathBuf,
}

impl FromStr for Function {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (name, socket) = text.split_once('=')?;
            let (card, function) = name.split_once(':')?;
            let number =
                if function == "host" { None } else { Some(function.strip_prefix("vf")?.parse().ok()?) };
            Some(Self { card: card.parse().ok()?, number, socket: socket.into() })
        };
        parse().ok_or("it must be like 0:host=PATH or 0:vf1=PATH")
    }
}

impl Function {
    /// As in the names of logs.
    pub(super) fn name(&self) -> String {
        self.number
            .map_or_else(|| format!("{}-host", self.card), |number| format!("{}-vf{number}", self.card))
    }

    pub(super) fn among(&self, cards: &[Card]) -> Result<Card, String> {
        let card = cards
            .get(self.card)
            .ok_or_else(|| format!("there is no card {}; they count from 0", self.card))?;
        match self.number {
            None => card.host().ok_or_else(|| format!("{} has no host; bluefield-dpu has", card.profile())),
            Some(number) => card
                .virtual_function(number)
                .ok_or_else(|| format!("{} has no VF {number}; they count from 1", card.profile())),
        }
    }
}
