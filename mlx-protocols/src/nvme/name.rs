//! The names of hosts and subsystems.

use core::fmt::{self, Write};

use heapless::String;

use crate::Error;

const LONGEST: usize = 223;

/// An NVMe Qualified Name: up to 223 bytes of UTF-8, without control characters. As in Linux, it need not start
/// with `nqn.`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nqn(String<LONGEST, u8>);

impl Nqn {
    /// That of every target's discovery service.
    pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

    /// Checks a name.
    pub fn new(name: &str) -> Result<Self, Error> {
        let name =
            String::try_from(name).ok().filter(|name| !name.is_empty() && !name.contains(char::is_control));
        name.map(Self).ok_or(Error::Invalid("an NQN has from 1 to 223 bytes, and no control characters"))
    }

    /// A name in the UUID form, which is the same whenever `seed` is.
    pub fn derived_from(seed: &[u8]) -> Self {
        let mut name = String::new();
        let _ = name.push_str("nqn.2014-08.org.nvmexpress:uuid:");
        for (index, byte) in uuid_of(seed).into_iter().enumerate() {
            let _ = write!(name, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" });
        }
        Self(name)
    }

    /// The name in a field that a zero ends.
    #[cfg(feature = "nvme-target")]
    pub(super) fn from_field(field: &[u8]) -> Option<Self> {
        Self::new(core::ffi::CStr::from_bytes_until_nul(field).ok()?.to_str().ok()?).ok()
    }

    /// Its text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn uuid(&self) -> [u8; 16] {
        uuid_of(self.0.as_bytes())
    }
}

/// A UUID of version 8, from the 128-bit FNV-1a hash.
fn uuid_of(bytes: &[u8]) -> [u8; 16] {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    let hash = bytes.iter().fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME));
    (hash & !(0xf << 76 | 0b11 << 62) | 8 << 76 | 0b10 << 62).to_be_bytes()
}

impl core::str::FromStr for Nqn {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::new(name)
    }
}

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
