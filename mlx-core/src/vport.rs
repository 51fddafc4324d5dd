//! The ports of an e-switch.

/// A port of the e-switch: a function's, or the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Vport(u16);

impl Vport {
    /// The wire.
    pub const UPLINK: Self = Self(0xffff);
    /// The physical function, which on a DPU is the host's.
    pub const HOST: Self = Self(0);
    /// The function of a DPU's embedded CPU.
    pub const EMBEDDED_CPU: Self = Self(0xfffe);

    /// That of a virtual function, counted from 1.
    pub const fn virtual_function(number: u16) -> Self {
        Self(number)
    }

    /// The card's number for it.
    pub const fn number(self) -> u16 {
        self.0
    }
}
