//! What hosts send to an NVMe target: requests for queues, commands, and their data.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::rdma::Gid;
use mlx_fuzz::pick;
use mlx_protocols::nvme::wire::{QueueRequest, Submission, connect, opcode, property, put};
use mlx_protocols::nvme::{Ending, Hosts, Nqn, Store, StoreError, TargetConfig};
use zerocopy::IntoBytes;

const BLOCKS: u64 = 16;
const CAPACITY: usize = 8192;
const NAMES: [&str; 4] = ["disk", "host", "stranger", Nqn::DISCOVERY];

type Subsystem<'a> = mlx_protocols::nvme::Subsystem<'a, Checked, 4>;

/// Counts reads and writes, and holds each to its range.
struct Checked(usize);

impl Store for Checked {
    fn block_size(&self) -> u32 {
        512
    }

    fn blocks(&self) -> u64 {
        BLOCKS
    }

    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError> {
        data.fill(0);
        self.write(block, data)
    }

    fn write(&mut self, block: u64, data: &[u8]) -> Result<(), StoreError> {
        assert!(
            !data.is_empty() && data.len().is_multiple_of(512) && block + data.len() as u64 / 512 <= BLOCKS
        );
        self.0 += 1;
        Ok(())
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Request(&'a [u8]),
    /// A new queue, its Connect with two of the names, and for an admin queue the enabling.
    Connect {
        queue: u8,
        controller: u8,
        names: (u8, u8),
    },
    Capsule([u8; 64], &'a [u8]),
    /// A well-formed command.
    Command {
        opcode: u8,
        namespace: u8,
        words: [u32; 4],
        length: u16,
    },
    /// A read or a write that is as long as its data.
    Transfer {
        writes: bool,
        block: u8,
        blocks: u8,
    },
    /// A question to a controller about a subject, page, feature or property.
    Ask(Question, u8),
    Close,
    Wait(u8),
}

#[derive(Arbitrary, Debug)]
enum Question {
    Identify { namespace: u8 },
    Log { words: u8, offset: u8 },
    Feature { new: Option<u32> },
    Property { is_wide: bool },
}

impl Question {
    fn about(&self, subject: u32) -> Submission {
        let admin = |opcode, [a, b, c]: [u32; 3]| Submission::new(opcode, 0, [a, b, c, 0, 0, 0]);
        match *self {
            Self::Identify { namespace } => {
                let words = [subject % 8, 0, 0, 0, 0, 0];
                with_length(Submission::new(opcode::IDENTIFY, u32::from(namespace % 4), words), 4096)
            }
            Self::Log { words, offset } => {
                let asked = [u32::from(words) << 16 | subject, 0, 10 * u32::from(offset)];
                with_length(admin(opcode::GET_LOG_PAGE, asked), 4 * (u16::from(words) + 1))
            }
            Self::Feature { new: Some(new) } => admin(opcode::SET_FEATURES, [subject % 16, new, 0]),
            Self::Feature { new: None } => admin(opcode::GET_FEATURES, [subject % 16, 0, 0]),
            Self::Property { is_wide } => {
                Submission::fabrics(opcode::PROPERTY_GET, [is_wide.into(), subject % 8 * 4, 0, 0, 0, 0])
            }
        }
    }
}

/// Returns whether the command reached the store.
fn send(subsystem: &mut Subsystem<'_>, place: usize, command: Submission, data: &[u8]) -> bool {
    const STALE: u8 = 0xa5;
    let Ok(length) = Subsystem::check_command(&command, CAPACITY) else { return false };
    let (mut buffer, before) = (vec![STALE; length], subsystem.store().0);
    let is_fetched = command.fabrics_type().unwrap_or(command.opcode) & 1 != 0;
    if is_fetched {
        let common = length.min(data.len());
        buffer[..common].copy_from_slice(&data[..common]);
    }
    if let Some(response) = subsystem.execute(place, &command, &mut buffer) {
        assert_eq!(response.id, command.id);
        assert!(
            is_fetched || response.status != 0 || buffer.last() != Some(&STALE),
            "old data goes to the host"
        );
    }
    subsystem.store().0 != before
}

fn with_length(mut command: Submission, length: u16) -> Submission {
    command.length[..2].copy_from_slice(&length.to_le_bytes());
    command
}

fuzz_target!(|steps: Vec<(u8, Step)>| {
    let hosts = [Nqn::new("host").unwrap()];
    let config = TargetConfig::new(Nqn::new("disk").unwrap(), Hosts::Only(&hosts));
    let mut subsystem = Subsystem::new(config, Checked(0), [192, 0, 2, 1].into(), false).unwrap();
    let (mut now, mut has_named_the_host) = (Duration::ZERO, [false; 4]);
    for (place, step) in steps.into_iter().take(12) {
        let place = usize::from(place % 4);
        let mut open = |subsystem: &mut Subsystem<'_>, data: &[u8]| {
            let Ok(request) = subsystem.check_request(data) else { return };
            subsystem.open(place, &request, Gid::default(), now);
            has_named_the_host[place] = false;
        };
        let has_reached_the_store = match step {
            Step::Request(data) => {
                open(&mut subsystem, data);
                false
            }
            Step::Connect { queue, controller, names } => {
                let (queue, name) = (u16::from(queue % 4), |index: u8| pick(&NAMES, index));
                open(&mut subsystem, QueueRequest::new(queue, 7, 0).as_bytes());
                let mut data = [0; connect::BYTES];
                connect::CONTROLLER
                    .set(&mut data, if queue == 0 { u16::MAX } else { u16::from(controller % 4) });
                put(&mut data, connect::SUBSYSTEM, name(names.0).as_bytes());
                put(&mut data, connect::HOST, name(names.1).as_bytes());
                has_named_the_host[place] = name(names.1) == "host";
                let command = Submission::fabrics(opcode::CONNECT, [u32::from(queue) << 16, 7, 0, 0, 0, 0]);
                let enable = [0, property::CONFIGURATION, property::ENABLE | property::ENTRY_SIZES, 0, 0, 0];
                send(&mut subsystem, place, with_length(command, 1024), &data)
                    | send(&mut subsystem, place, Submission::fabrics(opcode::PROPERTY_SET, enable), &[])
            }
            Step::Capsule(capsule, data) => {
                has_named_the_host[place] |=
                    data.get(connect::HOST..).is_some_and(|it| it.starts_with(b"host\0"));
                send(&mut subsystem, place, zerocopy::transmute!(capsule), data)
            }
            Step::Command { opcode, namespace, words: [a, b, c, d], length } => {
                let command = Submission::new(opcode, namespace.into(), [a, b, c, d, 0, 0]);
                send(&mut subsystem, place, with_length(command, length), &[])
            }
            Step::Transfer { writes, block, blocks } => {
                let (opcode, more) = (if writes { opcode::WRITE } else { opcode::READ }, blocks % 4);
                let command = Submission::new(opcode, 1, [u32::from(block % 32), 0, more.into(), 0, 0, 0]);
                send(&mut subsystem, place, with_length(command, 512 * (u16::from(more) + 1)), &[])
            }
            Step::Ask(question, subject) => send(&mut subsystem, place, question.about(subject.into()), &[]),
            Step::Close => {
                subsystem.close(place, Ending::Silent);
                false
            }
            Step::Wait(seconds) => {
                now += Duration::from_secs(seconds.into());
                subsystem.watch(place, now).into_iter().for_each(|ending| subsystem.close(place, ending));
                false
            }
        };
        assert!(!has_reached_the_store || has_named_the_host[place]);
    }
});
