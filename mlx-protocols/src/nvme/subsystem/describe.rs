//! What Identify and the log pages say. Each writes into data that is all zeros.

use core::fmt::{Display, Write};

use heapless::String;

use super::store::{ALL_NAMESPACES, NAMESPACE};
use super::{Controller, MOST_ENTRIES, SMALLEST_BUFFER, Store, Subsystem};
use crate::nvme::Nqn;
use crate::nvme::wire::{
    ADMIN_ENTRIES, IDENTIFY_BYTES, Response, Status, Submission, VERSION_1_3, at, connect, controller,
    discovery, log, namespace, put, subject,
};

const PAGE_BYTES: usize = 4096;

/// No value here is longer than an IPv6 address.
fn text(value: impl Display) -> String<48> {
    let mut text = String::new();
    let _ = write!(text, "{value}");
    text
}

impl<S: Store, const QUEUES: usize> Subsystem<'_, S, QUEUES> {
    pub(super) fn identify(&self, place: usize, command: &Submission, data: &mut [u8]) -> Result<(), Status> {
        const BEFORE_ALL: u32 = ALL_NAMESPACES - 1;
        let (asker, [asked, ..]) = (self.controller(place).ok_or(Status::INTERNAL)?, command.words());
        match (asked as u8, command.namespace.get()) {
            _ if data.len() != IDENTIFY_BYTES => return Err(Status::INVALID_LENGTH),
            (subject::CONTROLLER, _) => self.describe_controller(asker, data),
            _ if asker.is_discovery => return Err(Status::INVALID_FIELD),
            (subject::NAMESPACE, NAMESPACE) => self.describe_namespace(data),
            (subject::NAMESPACE_NAMES, NAMESPACE) => {
                put(data, 0, &[namespace::UUID, 16]);
                put(data, 4, &self.config.uuid);
            }
            (subject::ACTIVE_NAMESPACES, 0) => at::<u32>(0).set(data, NAMESPACE),
            (subject::ACTIVE_NAMESPACES, NAMESPACE..BEFORE_ALL) | (subject::COMMAND_SET_LIMITS, _) => {}
            (subject::NAMESPACE | subject::NAMESPACE_NAMES | subject::ACTIVE_NAMESPACES, _) => {
                return Err(Status::INVALID_NAMESPACE);
            }
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(())
    }

    fn describe_controller(&self, asker: &Controller, data: &mut [u8]) {
        // Anybody may ask the discovery controller, so that tells nothing of the subsystem.
        let (name, kind, longest, serial) = match asker.is_discovery {
            true => (Nqn::DISCOVERY, controller::DISCOVERY, SMALLEST_BUFFER, 0),
            false => {
                let serial = at::<u64>(8).get(&self.config.name.uuid());
                (self.config.name.as_str(), controller::IO, self.config.buffer_bytes, serial)
            }
        };
        put(data, controller::SERIAL, &[b' '; controller::TEXT_END - controller::SERIAL]);
        put(data, controller::SERIAL, text(format_args!("{serial:016x}")).as_bytes());
        put(data, controller::MODEL, b"mlx");
        put(data, controller::FIRMWARE, env!("CARGO_PKG_VERSION").as_bytes());
        put(data, controller::SUBSYSTEM, name.as_bytes());
        controller::ID.set(data, asker.id);
        controller::TYPE.set(data, kind);
        controller::VERSION.set(data, VERSION_1_3);
        controller::MDTS.set(data, (longest / PAGE_BYTES).ilog2() as u8);
        controller::LOG_ATTRIBUTES.set(data, controller::LOG_OFFSETS);
        controller::MOST_COMMANDS.set(data, MOST_ENTRIES);
        controller::SGLS.set(data, controller::PLAIN_SGLS | controller::KEYED_SGLS);
        if asker.is_discovery {
            return;
        }
        controller::SHARING.set(data, controller::ONE_OF_SEVERAL);
        controller::ATTRIBUTES.set(data, controller::LONG_HOST_IDS | controller::TRAFFIC_KEEPS_ALIVE);
        controller::FIRMWARE_SLOTS.set(data, controller::ONE_FIXED_SLOT);
        // Wireshark reads two bytes past an entry, and would call a log of only one malformed.
        controller::LAST_ERROR_ENTRY.set(data, 1);
        // In tenths of a second.
        controller::KEEP_ALIVE_STEP.set(data, 10);
        // The least and the most, as powers of two.
        controller::COMMAND_SIZES.set(data, 0x11 * size_of::<Submission>().ilog2() as u8);
        controller::COMPLETION_SIZES.set(data, 0x11 * size_of::<Response>().ilog2() as u8);
        controller::NAMESPACES.set(data, NAMESPACE);
        controller::WRITE_CACHE.set(data, 1);
        controller::COMMAND_CAPSULE.set(data, size_of::<Submission>() as u32 / 16);
        controller::RESPONSE_CAPSULE.set(data, size_of::<Response>() as u32 / 16);
        controller::MOST_DESCRIPTORS.set(data, 1);
    }

    fn describe_namespace(&self, data: &mut [u8]) {
        for field in [namespace::SIZE, namespace::CAPACITY, namespace::USED] {
            field.set(data, self.namespace.blocks);
        }
        namespace::SHARING.set(data, 1);
        namespace::READ_ONLY.set(data, self.namespace.is_read_only.into());
        namespace::block_shift(0).set(data, self.namespace.block_shift as u8);
    }

    pub(super) fn read_log(&self, place: usize, words: [u32; 6], data: &mut [u8]) -> Result<(), Status> {
        let asker = self.controller(place).ok_or(Status::INTERNAL)?;
        let [asked, more, offset, high_offset, ..] = words;
        if (u64::from(more << 16 | asked >> 16) + 1) * 4 != data.len() as u64 {
            return Err(Status::INVALID_LENGTH);
        }
        let mut page = [0; 2 * discovery::ENTRY_BYTES];
        match (asked as u8, asker.is_discovery) {
            (log::DISCOVERY, true) if self.config.hosts.admit(&asker.host) => self.list_subsystem(&mut page),
            // A stranger's list is empty. No errors or statistics are kept, and the one firmware slot is not named.
            (log::DISCOVERY, true) | (log::ERRORS | log::HEALTH | log::FIRMWARE_SLOTS, false) => {}
            _ => return Err(Status::INVALID_LOG_PAGE),
        }
        let rest = page.get(offset as usize..).filter(|_| high_offset == 0 && offset.is_multiple_of(4));
        put(data, 0, rest.ok_or(Status::INVALID_FIELD)?);
        Ok(())
    }

    fn list_subsystem(&self, page: &mut [u8]) {
        discovery::ENTRIES.set(page, 1);
        let entry = page.get_mut(discovery::ENTRY_BYTES..).unwrap_or_default();
        let family = if self.ip.is_ipv4() { discovery::IPV4 } else { discovery::IPV6 };
        let provider = if self.is_infiniband { discovery::INFINIBAND } else { discovery::ROCE_V2 };
        put(entry, 0, &[discovery::RDMA, family, discovery::NVM_SUBSYSTEM]);
        discovery::PORT_ID.set(entry, 1);
        discovery::CONTROLLER.set(entry, connect::ANY_CONTROLLER);
        discovery::ADMIN_ENTRIES.set(entry, ADMIN_ENTRIES);
        put(entry, discovery::SERVICE, text(self.config.port).as_bytes());
        put(entry, discovery::SUBSYSTEM, self.config.name.as_str().as_bytes());
        put(entry, discovery::ADDRESS, text(self.ip).as_bytes());
        put(entry, discovery::TRANSPORT, &[discovery::CONNECTED, provider, discovery::RDMA_CM]);
    }
}
