//! The cards that can be modelled, and what each says about itself.

use std::fmt;
use std::str::FromStr;

/// A kind of card, with its firmware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// `cx4lx-14.12`: the recorded ConnectX-4 Lx, with exactly its capabilities.
    Cx4LxRecorded,
    /// `cx4lx`: a ConnectX-4 Lx on current firmware.
    #[default]
    Cx4Lx,
    /// `cx4`: a ConnectX-4 on current firmware.
    Cx4,
    /// `cx4lx-vf`: an untrusted virtual function of a ConnectX-4 Lx.
    Cx4LxVf,
    /// `cx4-ib`: a ConnectX-4 with an InfiniBand port.
    Cx4Infiniband,
    /// `cx5`: a ConnectX-5, which needs no inline header and can insert VLAN tags.
    Cx5,
    /// `cx6dx`: a ConnectX-6 Dx, with every capability that a public record of one gives.
    Cx6Dx,
    /// `bluefield`: the embedded-CPU function of a BlueField, in separated-host mode.
    BlueField,
    /// `bluefield-dpu`: the same function in the card's default mode, where it manages the e-switch. See
    /// [`Card::host`](crate::Card::host).
    BlueFieldDpu,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[
        Self::Cx4LxRecorded,
        Self::Cx4Lx,
        Self::Cx4,
        Self::Cx4LxVf,
        Self::Cx4Infiniband,
        Self::Cx5,
        Self::Cx6Dx,
        Self::BlueField,
        Self::BlueFieldDpu,
    ];

    /// The profiles with an Ethernet port.
    pub const ETHERNET: &[Self] = &[
        Self::Cx4LxRecorded,
        Self::Cx4Lx,
        Self::Cx4,
        Self::Cx4LxVf,
        Self::Cx5,
        Self::Cx6Dx,
        Self::BlueField,
        Self::BlueFieldDpu,
    ];

    /// The name that [`FromStr`] takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cx4LxRecorded => "cx4lx-14.12",
            Self::Cx4Lx => "cx4lx",
            Self::Cx4 => "cx4",
            Self::Cx4LxVf => "cx4lx-vf",
            Self::Cx4Infiniband => "cx4-ib",
            Self::Cx5 => "cx5",
            Self::Cx6Dx => "cx6dx",
            Self::BlueField => "bluefield",
            Self::BlueFieldDpu => "bluefield-dpu",
        }
    }

    /// The PCI device id.
    pub const fn device_id(self) -> u16 {
        match self {
            Self::Cx4 | Self::Cx4Infiniband => 0x1013,
            Self::Cx4LxRecorded | Self::Cx4Lx => 0x1015,
            Self::Cx4LxVf => 0x1016,
            Self::Cx5 => 0x1017,
            Self::Cx6Dx => 0x101d,
            Self::BlueField | Self::BlueFieldDpu => 0xa2d2,
        }
    }

    /// Whether this is a virtual function.
    pub const fn is_virtual_function(self) -> bool {
        matches!(self, Self::Cx4LxVf)
    }

    /// Whether the port is InfiniBand, rather than Ethernet.
    pub const fn is_infiniband(self) -> bool {
        matches!(self, Self::Cx4Infiniband)
    }

    /// Whether flow tables can do more than forward, drop and count. DPDK asks for a ConnectX-5 or later.
    pub(crate) const fn has_offloads(self) -> bool {
        matches!(self, Self::Cx5 | Self::Cx6Dx) || self.is_bluefield()
    }

    /// Major, minor and subminor. Only the recorded card's are all known; the others' subminors, and the
    /// versions of the ConnectX-6 Dx and the BlueField, are assumed.
    pub(crate) const fn firmware(self) -> [u16; 3] {
        match self {
            Self::Cx4LxRecorded => [14, 12, 1220],
            Self::Cx4Lx | Self::Cx4LxVf => [14, 32, 1010],
            Self::Cx4 | Self::Cx4Infiniband => [12, 28, 2006],
            Self::Cx5 => [16, 23, 1020],
            Self::Cx6Dx => [22, 36, 1010],
            Self::BlueField | Self::BlueFieldDpu => [18, 23, 1020],
        }
    }

    /// The board's id (PSID). The recorded card's is real.
    pub(crate) const fn board_id(self) -> &'static str {
        match self {
            Self::Cx4LxRecorded => "MT_2430110027",
            _ => "MLX_SIM_MODEL",
        }
    }

    pub(crate) const fn is_bluefield(self) -> bool {
        matches!(self, Self::BlueField | Self::BlueFieldDpu)
    }

    /// Whether the model has its e-switch, and virtual functions behind that. The recorded card's was not recorded.
    pub const fn has_switch(self) -> bool {
        matches!(self, Self::Cx4Lx | Self::Cx4 | Self::Cx5 | Self::Cx6Dx | Self::BlueFieldDpu)
    }

    /// The bits of PTYS for the port's speeds, fastest highest: 1G KX, 10G CR, 25G CR and, on the cards
    /// that are sold for it, 50G CR2. Assumed.
    pub(crate) const fn link_modes(self) -> u32 {
        let common = 1 << 1 | 1 << 12 | 1 << 27;
        if matches!(self, Self::Cx4 | Self::Cx5 | Self::Cx6Dx) { common | 1 << 30 } else { common }
    }

    /// Whether PTYS has the extended link modes too. Assumed.
    pub(crate) const fn has_extended_link_modes(self) -> bool {
        matches!(self, Self::Cx5 | Self::Cx6Dx)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Profile {
    type Err = UnknownProfile;

    fn from_str(name: &str) -> Result<Self, UnknownProfile> {
        Self::ALL
            .iter()
            .copied()
            .find(|profile| profile.name() == name)
            .ok_or_else(|| UnknownProfile(name.into()))
    }
}

/// A name that is no [`Profile`]'s.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownProfile(String);

impl fmt::Display for UnknownProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = Profile::ALL.iter().map(|profile| profile.name()).collect();
        write!(f, "there is no profile {:?}; choose from {}", self.0, names.join(", "))
    }
}

impl std::error::Error for UnknownProfile {}
