//! The options of the e-switch and of its vports.

use mlx_regs::eswitch::AdminState;

use crate::ethernet::Destination;
use crate::{Error, MacAddress};

/// How to run the e-switch.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SwitchConfig {
    pub(super) representors: Option<Destination>,
    pub(super) holds_host: bool,
}

impl SwitchConfig {
    /// The card forwards frames by their destination address, between all functions and the wire. The manager is one
    /// of those functions.
    pub const fn new() -> Self {
        Self { representors: None, holds_host: false }
    }

    /// The card forwards nothing by itself. Each frame that no rule takes arrives at this queue or RSS group, with
    /// its source in [its tag](crate::Vport::of_tag). The manager's own frames go to the wire, or
    /// [where it says](crate::Device::send_to).
    ///
    /// From the wire, the port lets in multicast, the functions' addresses, and what the manager's
    /// [filter](crate::Device::steer) asks for.
    #[doc(alias = "switchdev")]
    pub fn representors(mut self, destination: impl Into<Destination>) -> Self {
        self.representors = Some(destination.into());
        self
    }

    /// Keeps a DPU's host waiting, or stops it, until the switch is started again without this. Rules can then be
    /// in place before its first frame.
    pub const fn hold_host(mut self, hold: bool) -> Self {
        self.holds_host = hold;
        self
    }
}

/// The link that a function sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum LinkState {
    /// Up, so that it reaches the other functions even without a cable.
    #[default]
    Up,
    /// Down. It neither sends nor receives.
    Down,
    /// As the port's link is.
    FollowsPort,
}

impl LinkState {
    pub(super) fn admin_state(self) -> AdminState {
        match self {
            Self::Up => AdminState::UP,
            Self::Down => AdminState::DOWN,
            Self::FollowsPort => AdminState::FOLLOWS_PORT,
        }
    }
}

/// What another function may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct VportConfig {
    pub(super) address: Option<MacAddress>,
    /// Its id and priority.
    pub(super) vlan: Option<(u16, u8)>,
    pub(super) trusted: bool,
    pub(super) spoof_check: bool,
    pub(super) link: LinkState,
    pub(super) megabits: u32,
}

impl VportConfig {
    /// What a DPU's host starts with: it is trusted, and may send from any address.
    pub const HOST: Self = Self::new().trusted(true).spoof_check(false);

    /// What a VF starts with. It sends only from its own address, and receives only frames for that, broadcasts, and
    /// the groups that it has joined.
    pub const fn new() -> Self {
        Self {
            address: None,
            vlan: None,
            trusted: false,
            spoof_check: true,
            link: LinkState::Up,
            megabits: 0,
        }
    }

    /// Its address, which its driver reads when it loads. By default the host keeps the one that it has, and a VF
    /// gets a local one that follows from the manager's and its number.
    pub const fn address(mut self, address: MacAddress) -> Self {
        self.address = Some(address);
        self
    }

    /// Confines it to a VLAN that it does not see, with an id up to 4094 and a priority up to 7. Its frames get that
    /// tag, those that it tags itself are dropped, and it receives no others.
    #[doc(alias = "VST")]
    pub const fn vlan(mut self, id: u16, priority: u8) -> Self {
        self.vlan = Some((id, priority));
        self
    }

    /// Lets it receive for further addresses, take all groups, and be promiscuous. Even then it gets no frame that is
    /// addressed to another function.
    pub const fn trusted(mut self, trusted: bool) -> Self {
        self.trusted = trusted;
        self
    }

    /// Drops its frames that have another source than its address.
    pub const fn spoof_check(mut self, check: bool) -> Self {
        self.spoof_check = check;
        self
    }

    /// The link that it sees.
    pub const fn link(mut self, link: LinkState) -> Self {
        self.link = link;
        self
    }

    /// The most that it sends, in Mbit/s, or 0 for no limit.
    pub const fn rate_limit(mut self, megabits: u32) -> Self {
        self.megabits = megabits;
        self
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let (id, priority) = self.vlan.unwrap_or((1, 0));
        Error::check_range("a vport's VLAN id", id.into(), 1, 4094)?;
        Error::check_range("a vport's VLAN priority", priority.into(), 0, 7)?;
        Error::ensure(
            self.address.is_none_or(MacAddress::is_unicast),
            "a vport's address cannot be a group address or zero",
        )
    }
}

impl Default for VportConfig {
    fn default() -> Self {
        Self::new()
    }
}
