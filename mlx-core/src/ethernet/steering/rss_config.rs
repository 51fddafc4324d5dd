//! How an RSS group picks a frame's queue.

use core::ops::BitOr;

use mlx_regs::offload::HashFunction;
use mlx_regs::work_queue::ReceiveInterfaceContext;
use zerocopy::IntoBytes;

use crate::Error;

/// The header fields that are hashed. Join them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct RssFields(u8);

impl RssFields {
    /// The IP source address.
    pub const SOURCE_IP: Self = Self(1 << 0);
    /// The IP destination address.
    pub const DESTINATION_IP: Self = Self(1 << 1);
    /// The TCP or UDP source port.
    pub const SOURCE_PORT: Self = Self(1 << 2);
    /// The TCP or UDP destination port.
    pub const DESTINATION_PORT: Self = Self(1 << 3);
    /// Both addresses. The fragments of a datagram then stay with the rest of its flow.
    pub const ADDRESSES: Self = Self(0b0011);
    /// Both addresses and both ports.
    pub const ADDRESSES_AND_PORTS: Self = Self(0b1111);
}

impl BitOr for RssFields {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The hash and the table of an [`RssGroup`](super::RssGroup).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct RssConfig<'a> {
    /// Toeplitz has one, and XOR none.
    key: Option<[u8; 40]>,
    fields: RssFields,
    symmetric: bool,
    pub(super) inner: bool,
    table: Option<&'a [u16]>,
}

/// A shorter table is repeated to this size, so that the card's never changes. XOR can reach no more.
pub(super) const TABLE_SIZE: usize = 256;

impl<'a> RssConfig<'a> {
    /// The key of Microsoft's RSS specification. Whoever knows a key can aim flows at one queue, so give a
    /// random one where senders are hostile.
    pub const DEFAULT_KEY: [u8; 40] = [
        0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3, 0x8f, 0xb0, 0xd0,
        0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42,
        0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
    ];

    /// Plain Toeplitz with the default key over addresses and ports, and a table that names the queues in turn.
    pub const fn new() -> Self {
        Self {
            key: Some(Self::DEFAULT_KEY),
            fields: RssFields::ADDRESSES_AND_PORTS,
            symmetric: false,
            inner: false,
            table: None,
        }
    }

    /// Hashes by Toeplitz, with this key.
    pub const fn toeplitz(mut self, key: [u8; 40]) -> Self {
        self.key = Some(key);
        self
    }

    /// Hashes by the XOR of the fields' bytes. The card reports those eight bits in reverse order.
    pub const fn xor(mut self) -> Self {
        self.key = None;
        self
    }

    /// Hashes these fields, as far as a packet has them.
    pub const fn fields(mut self, fields: RssFields) -> Self {
        self.fields = fields;
        self
    }

    /// Gives both directions of a flow the same hash. The fields must come in pairs.
    pub const fn symmetric(mut self, symmetric: bool) -> Self {
        self.symmetric = symmetric;
        self
    }

    /// Hashes the packet inside a tunnel: VXLAN, on port 4789 and those that were added, or GRE. Other frames are
    /// hashed as before. It cannot be changed once the group is made.
    pub const fn inner_headers(mut self, inner: bool) -> Self {
        self.inner = inner;
        self
    }

    /// A frame goes to the group's queue number `table[hash % table.len()]`, counted from 0. The length is a
    /// power of two, up to 256.
    pub const fn table(mut self, table: &'a [u16]) -> Self {
        self.table = Some(table);
        self
    }

    pub(super) fn check(&self, queues: usize, table_size: usize) -> Result<(), Error> {
        Error::check_range("the queues of an RSS group", queues, 1, table_size)?;
        let (sources, destinations) = (self.fields.0 & 0b0101, self.fields.0 >> 1 & 0b0101);
        Error::ensure(
            !self.symmetric || sources == destinations,
            "a symmetric hash needs each source field together with its destination field",
        )?;
        let Some(table) = self.table else { return Ok(()) };
        Error::check_range("the length of an RSS table", table.len(), 1, table_size)?;
        Error::ensure(table.len().is_power_of_two(), "the length of an RSS table must be a power of two")?;
        let check =
            |&queue: &u16| Error::check_range("a queue in the RSS table", queue.into(), 0, queues - 1);
        table.iter().try_for_each(|queue| check(queue).map(drop))
    }

    /// Which of the group's queues the card's table has at `index`.
    pub(super) fn queue_at(&self, index: usize, queues: usize, table_size: usize) -> Option<usize> {
        // The card reverses the bits of an XOR hash. Linux undoes that in the table too.
        let hash = match self.key {
            Some(_) => index,
            None => index.reverse_bits().checked_shr(usize::BITS - table_size.trailing_zeros()).unwrap_or(0),
        };
        match self.table {
            Some(table) => table.get(hash.checked_rem(table.len())?).copied().map(usize::from),
            None => hash.checked_rem(queues),
        }
    }

    /// Gives the fields to select.
    pub(super) fn describe_hash(&self, context: &mut ReceiveInterfaceContext, has_ports: bool) -> u32 {
        match &self.key {
            Some(key) => {
                context.set_rx_hash_fn(HashFunction::TOEPLITZ.0).set_rx_hash_symmetric(self.symmetric);
                context.rx_hash_toeplitz_key_mut().as_mut_bytes().copy_from_slice(key);
            }
            // XOR is symmetric by nature.
            None => _ = context.set_rx_hash_fn(HashFunction::INVERTED_XOR8.0),
        }
        let fields = if has_ports { self.fields.0 } else { self.fields.0 & RssFields::ADDRESSES.0 };
        fields.into()
    }
}

impl Default for RssConfig<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// A checked configuration, with its own copy of the table.
pub(super) struct KeptConfig {
    hash: RssConfig<'static>,
    table: [u16; TABLE_SIZE],
    length: Option<usize>,
}

impl KeptConfig {
    pub(super) fn of(&RssConfig { key, fields, symmetric, inner, table }: &RssConfig<'_>) -> Self {
        Self {
            hash: RssConfig { key, fields, symmetric, inner, table: None },
            table: core::array::from_fn(|index| {
                table.and_then(|table| table.get(index).copied()).unwrap_or(0)
            }),
            length: table.map(<[u16]>::len),
        }
    }

    pub(super) fn get(&self) -> RssConfig<'_> {
        RssConfig { table: self.length.and_then(|length| self.table.get(..length)), ..self.hash }
    }
}
