//! What can go wrong, and how it reads.

mod firmware;
mod offload;
#[cfg(feature = "rdma")]
pub(crate) mod rdma;

use core::fmt;

use mlx_regs::completion::CompletionSyndrome;
use mlx_regs::opcode::DeliveryStatus;
use mlx_regs::physical::ModuleAccess;
use mlx_regs::{Opcode, Status, explain};

pub use self::firmware::FirmwareFailure;
pub use self::offload::OffloadError;
use crate::hal::HalError;

/// Why a control operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
// With a narrower tag, each `?` copies the bytes after it one by one where accesses must be aligned.
#[repr(usize)]
pub enum Error {
    /// Firmware refused a command.
    Refused {
        /// The command.
        opcode: Opcode,
        /// The kind of refusal.
        status: Status,
        /// A number that only the vendor can interpret. It differs between firmware versions.
        syndrome: u32,
    },
    /// A command did not reach firmware intact.
    Undelivered {
        /// The command.
        opcode: Opcode,
        /// What the card found wrong.
        status: DeliveryStatus,
    },
    /// The card took too long.
    Timeout {
        /// What the driver was waiting for.
        awaited: Awaited,
        /// How long it waited.
        milliseconds: u32,
    },
    /// The function reads as all ones: it was unplugged, or its link to the host is down.
    Removed,
    /// The card's firmware has failed. See [`Device::recover`](crate::Device::recover).
    FirmwareFailed(FirmwareFailure),
    /// A [recovery](crate::Device::recover) of the device was begun, and has not succeeded.
    Unrecovered,
    /// The platform has too little memory.
    OutOfMemory {
        /// What the memory was for.
        purpose: &'static str,
        /// The bytes that were needed.
        needed: u64,
        /// The bytes that there were, if the platform knows.
        available: Option<u64>,
    },
    /// The platform failed in another way.
    Platform(HalError),
    /// The card lacks a feature.
    Unsupported {
        /// The feature, and the capability that would announce it.
        feature: &'static str,
    },
    /// A setting is beyond what the card, the platform or the driver allows.
    OutOfRange {
        /// The setting.
        setting: &'static str,
        /// The value asked for.
        requested: u64,
        /// The least allowed.
        minimum: u64,
        /// The most allowed.
        maximum: u64,
    },
    /// The settings of a request contradict each other.
    Invalid {
        /// How.
        reason: &'static str,
    },
    /// A table or list of the card has no room for more.
    Full {
        /// What it holds.
        what: &'static str,
        /// How many it can.
        capacity: usize,
    },
    /// A queue was given to a device that did not create it.
    WrongDevice,
    /// The card said something that cannot be true.
    Implausible {
        /// What it described.
        what: &'static str,
        /// The value that it gave.
        value: u64,
    },
    /// The card could be neither stopped nor reset, so the memory that it may write to is never freed.
    Leaked {
        /// The queues and other objects that it still holds.
        objects: u32,
        /// The 4 KiB pages that its firmware still holds.
        pages: u32,
        /// Why the reset failed.
        cause: HalError,
    },
    /// An operation was stepped again after it had ended.
    AlreadyFinished,
    /// The card could not read the memory of the port's module.
    Module(ModuleAccess),
    /// A queue failed, or refused a frame.
    Queue(QueueError),
    /// A packet pool could not provide a buffer.
    Buffer(BufferError),
    /// An RDMA call was refused.
    #[cfg(feature = "rdma")]
    Rdma(rdma::RdmaError),
    /// An RDMA request failed.
    #[cfg(feature = "rdma")]
    Request(rdma::Failure),
}

/// What the driver was waiting for when its time ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[repr(usize)]
pub enum Awaited {
    /// The end of a function reset.
    Reset,
    /// Firmware to finish starting.
    FirmwareStart,
    /// Firmware to accept the command queue.
    CommandQueue,
    /// The reply to this command.
    Command(Opcode),
    /// Firmware to give back its pages, of which it holds this many.
    Pages(usize),
    /// The link of a disabled port to go down.
    LinkDown,
    /// The platform to enable or disable the VFs.
    VirtualFunctions,
}

/// Why a queue moved no frame. The burst keeps every frame that was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[repr(usize)]
pub enum QueueError {
    /// The burst belongs to another pool than the queue.
    WrongPool,
    /// The device has been closed.
    Closed,
    /// The device has failed or is gone. [`Device::health`](crate::Device::health) tells which.
    DeviceFailed,
    /// The device has been reset, or the queue's `recover` was cut short. The queue waits for that call.
    NeedsRecovery,
    /// The card can no longer write the queue's completions. Replace the queue, or
    /// [recover](crate::Device::recover) the device.
    CompletionsLost,
    /// The queue was created without an event queue, so it cannot be armed.
    NoEventQueue,
    /// It completes on a shared CQ, which is polled and armed in its place.
    #[cfg(feature = "rdma")]
    CompletesElsewhere,
    /// The burst's first frame is shorter than an Ethernet header, or longer than the MTU allows.
    FrameLength {
        /// Its length.
        length: usize,
        /// The longest frame that can be sent.
        maximum: usize,
    },
    /// The burst's first frame is spread over more buffers than one request can name.
    TooManySegments {
        /// The buffers that it needs.
        segments: usize,
        /// The most that fit beside its inline header.
        maximum: usize,
    },
    /// The card cannot do what the burst's first frame asks of it.
    Offload(OffloadError),
    /// The card reported an error, and has stopped the queue. This is the first one that it reported.
    Failed {
        /// The kind of error.
        syndrome: CompletionSyndrome,
        /// The vendor's refinement of it.
        vendor_syndrome: u8,
        /// The position of the failed request in the ring.
        request: u16,
    },
    /// A completion matches nothing that was posted. The queue takes no more work.
    Corrupt {
        /// The field that is wrong.
        field: &'static str,
        /// Its value.
        value: u32,
    },
}

/// Why a frame could not be added to a burst, or be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum BufferError {
    /// The burst holds as many frames as it can.
    BurstFull,
    /// The pool has too few free buffers.
    PoolEmpty,
    /// The packet or the burst belongs to another pool.
    WrongPool,
    /// The burst has no frame at that position.
    NoSuchFrame,
    /// The frame has too little room.
    NoRoom {
        /// The bytes asked for.
        needed: usize,
        /// The bytes that there are.
        available: usize,
    },
}

impl Error {
    /// Checks that a setting lies in `minimum..=maximum`.
    pub(crate) fn check_range(
        setting: &'static str,
        value: usize,
        minimum: usize,
        maximum: usize,
    ) -> Result<usize, Self> {
        if (minimum..=maximum).contains(&value) {
            return Ok(value);
        }
        Err(Self::OutOfRange {
            setting,
            requested: value as u64,
            minimum: minimum as u64,
            maximum: maximum as u64,
        })
    }

    /// Checks that a request makes sense.
    pub(crate) fn ensure(sensible: bool, reason: &'static str) -> Result<(), Self> {
        if sensible { Ok(()) } else { Err(Self::Invalid { reason }) }
    }

    /// Checks that a table or list can hold `count` items.
    pub(crate) fn check_room(what: &'static str, count: usize, capacity: usize) -> Result<(), Self> {
        if count <= capacity { Ok(()) } else { Err(Self::Full { what, capacity }) }
    }

    /// Checks that the card has a feature.
    pub(crate) fn require(present: bool, feature: &'static str) -> Result<(), Self> {
        if present { Ok(()) } else { Err(Self::Unsupported { feature }) }
    }

    /// Passes over firmware's refusal of a setting that a function may have no right to.
    pub(crate) fn unless_refused(self) -> Result<(), Self> {
        if matches!(self, Self::Refused { .. }) { Ok(()) } else { Err(self) }
    }

    /// Adds what was needed to a failed allocation.
    #[inline(never)]
    pub(crate) fn allocating(purpose: &'static str, needed: usize, cause: HalError) -> Self {
        match cause {
            HalError::OutOfMemory { available } => Self::OutOfMemory {
                purpose,
                needed: needed as u64,
                available: available.map(|bytes| bytes as u64),
            },
            other => other.into(),
        }
    }
}

impl From<HalError> for Error {
    #[inline(never)]
    fn from(error: HalError) -> Self {
        match error {
            HalError::Removed => Self::Removed,
            other => Self::Platform(other),
        }
    }
}

impl From<QueueError> for Error {
    fn from(error: QueueError) -> Self {
        Self::Queue(error)
    }
}

impl From<BufferError> for Error {
    fn from(error: BufferError) -> Self {
        Self::Buffer(error)
    }
}

pub(crate) fn write_cause(f: &mut fmt::Formatter<'_>, cause: Option<&str>) -> fmt::Result {
    cause.map_or(Ok(()), |cause| write!(f, "; likely cause: {cause}"))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { opcode, status, syndrome } => {
                let meaning = explain::status(*status);
                write!(
                    f,
                    "firmware refused {opcode}: {meaning} (status {:#x}, syndrome {syndrome:#x})",
                    status.0
                )?;
                write_cause(f, explain::refusal_cause(*opcode, *status, *syndrome))
            }
            Self::Undelivered { opcode, status } => {
                write!(f, "{opcode} did not reach firmware: {}", explain::delivery(*status))
            }
            Self::Timeout { awaited, milliseconds } => {
                write!(f, "gave up after {milliseconds} ms waiting for {awaited}")
            }
            Self::Removed => {
                f.write_str("the card does not answer: it was removed, or its PCIe link is down")
            }
            Self::FirmwareFailed(failure) => write!(f, "the card's firmware has failed: {failure}"),
            Self::Unrecovered => {
                f.write_str("the device's recovery has not succeeded: recover it again, or close it")
            }
            Self::OutOfMemory { purpose, needed, available } => {
                write!(f, "out of memory for {purpose}: {needed} bytes needed")?;
                available.map_or(Ok(()), |available| write!(f, ", {available} available"))
            }
            Self::Platform(error) => error.fmt(f),
            Self::Unsupported { feature } => write!(f, "this function does not support {feature}"),
            Self::OutOfRange { setting, requested, minimum, maximum } => {
                write!(f, "{setting} must be from {minimum} to {maximum}, not {requested}")
            }
            Self::Invalid { reason } => f.write_str(reason),
            Self::Full { what, capacity } => write!(f, "there is room for only {capacity} {what}"),
            Self::WrongDevice => f.write_str("the queue belongs to another device"),
            Self::Implausible { what, value } => {
                write!(f, "the card reported an impossible {what}: {value:#x}")
            }
            Self::Leaked { objects, pages, cause } => write!(
                f,
                "the card could not be stopped ({cause}); the memory of {objects} objects and {pages} firmware pages is leaked"
            ),
            Self::AlreadyFinished => f.write_str("the operation had already ended"),
            Self::Module(status) => write!(f, "the card cannot read the port's module: {status}"),
            Self::Queue(error) => error.fmt(f),
            Self::Buffer(error) => error.fmt(f),
            #[cfg(feature = "rdma")]
            Self::Rdma(error) => error.fmt(f),
            #[cfg(feature = "rdma")]
            Self::Request(failure) => failure.fmt(f),
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reset => f.write_str("the function reset to end"),
            Self::FirmwareStart => f.write_str("firmware to finish initialising"),
            Self::CommandQueue => f.write_str("firmware to accept the command queue"),
            Self::Command(opcode) => write!(f, "the reply to {opcode}"),
            Self::VirtualFunctions => f.write_str("the platform to enable or disable the VFs"),
            Self::Pages(count) => write!(f, "firmware to return {count} pages"),
            Self::LinkDown => f.write_str(
                "the link to go down: firmware keeps it up (KEEP_ETH_LINK_UP), or a BMC or another host uses it",
            ),
        }
    }
}

impl fmt::Display for QueueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongPool => f.write_str("the burst belongs to another pool than the queue"),
            Self::Closed => f.write_str("the device is closed"),
            Self::DeviceFailed => f.write_str("the device has failed, or is gone"),
            Self::NeedsRecovery => f.write_str("the queue was stopped, and waits to be recovered"),
            Self::CompletionsLost => f.write_str("the card can no longer write the queue's completions"),
            #[cfg(feature = "rdma")]
            Self::CompletesElsewhere => f.write_str("it completes on a shared CQ: poll or arm that instead"),
            Self::NoEventQueue => {
                f.write_str("the queue cannot be armed: it was created without an event queue")
            }
            Self::FrameLength { length, maximum } => {
                write!(f, "a frame must have from 14 to {maximum} bytes at this MTU, not {length}")
            }
            Self::TooManySegments { segments, maximum } => {
                write!(f, "the frame is spread over {segments} buffers, and the card takes at most {maximum}")
            }
            Self::Offload(error) => error.fmt(f),
            Self::Failed { syndrome, vendor_syndrome, request } => {
                write!(
                    f,
                    "the card stopped the queue at request {request}, {}",
                    explain::completion(*syndrome)
                )?;
                write!(f, " (syndrome {:#04x}, vendor syndrome {vendor_syndrome:#04x})", syndrome.0)?;
                write_cause(f, explain::completion_cause(*syndrome, *vendor_syndrome, None))
            }
            Self::Corrupt { field, value } => write!(f, "a completion has an impossible {field}: {value:#x}"),
        }
    }
}

impl fmt::Display for BufferError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BurstFull => f.write_str("the burst is full"),
            Self::PoolEmpty => f.write_str("the pool has too few free buffers"),
            Self::WrongPool => f.write_str("the packet or the burst belongs to another pool"),
            Self::NoSuchFrame => f.write_str("the burst has no frame at that position"),
            Self::NoRoom { needed, available } => {
                write!(f, "{needed} bytes are needed, and the frame has {available}")
            }
        }
    }
}

impl core::error::Error for Error {}
impl core::error::Error for QueueError {}
impl core::error::Error for BufferError {}
