//! The names of an e-switch's ports.

use core::fmt;

use mlx_regs::eswitch::VportNumber;

/// A port of the e-switch: a function's, or the one that leads to the wire.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Vport(u16);

impl Vport {
    /// The host's physical function. On a card that is no DPU, this is the manager itself.
    pub const HOST: Self = Self(VportNumber::PHYSICAL.0);
    /// The function of a DPU's embedded CPU.
    pub const EMBEDDED_CPU: Self = Self(VportNumber::EMBEDDED_CPU.0);
    /// The wire.
    pub const UPLINK: Self = Self(VportNumber::UPLINK.0);

    /// That of a virtual function. They count from 1, so Linux's `vf 0` is 1.
    pub const fn virtual_function(number: u16) -> Self {
        Self(number)
    }

    /// The card's number for it.
    pub const fn number(self) -> u16 {
        self.0
    }
}

impl fmt::Display for Vport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::HOST => f.write_str("host"),
            Self::EMBEDDED_CPU => f.write_str("embedded CPU"),
            Self::UPLINK => f.write_str("uplink"),
            Self(number) => write!(f, "VF {number}"),
        }
    }
}

impl fmt::Debug for Vport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
