//! The driver's whole life, on hostile replies to its commands.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::regs::Opcode;
use mlx_core::regs::function::ManagePages;
use mlx_core::regs::opcode::DeliveryStatus;
use mlx_core::regs::vport::ModifyVport;
use mlx_core::{Device, Operation};
use mlx_interposer::{Exchange, Interposer};
use mlx_sim::Profile;
use zerocopy::FromBytes;

/// Far more virtual time than all the driver's waits together may take, with the timeouts that it is given.
const LONGEST_LIFE: Duration = Duration::from_secs(300);

#[derive(Arbitrary, Debug)]
struct Input {
    profile: u8,
    /// Each lie, with the number of the command that it answers.
    lies: Vec<(u8, Lie)>,
}

#[derive(Arbitrary, Clone, Debug)]
enum Lie {
    /// Overwrites a word of the output. The index wraps, within the part of a reply that drivers read.
    Word {
        index: u8,
        value: u32,
    },
    /// Flips bits of a byte there.
    Byte {
        offset: u16,
        bits: u8,
    },
    /// Fills all that follows the status and syndrome.
    Fill(u8),
    Status(u8),
    Delivery(u8),
    /// Overwrites a byte of the queue entry.
    Entry {
        offset: u8,
        value: u8,
    },
    Silence,
}

impl Lie {
    fn tell(&self, exchange: &mut Exchange) {
        let length = exchange.output.len().min(0x110);
        let output = &mut exchange.output;
        match *self {
            Self::Word { index, value } => {
                output[usize::from(index) % (length / 4) * 4..][..4].copy_from_slice(&value.to_be_bytes());
            }
            Self::Byte { offset, bits } => output[usize::from(offset) % length] ^= bits,
            Self::Fill(byte) => output[8..].fill(byte),
            Self::Status(status) => output[0] = status,
            Self::Delivery(status) => _ = exchange.finished.set_status(DeliveryStatus(status)),
            Self::Entry { offset, value } => {
                zerocopy::IntoBytes::as_mut_bytes(&mut exchange.finished)[usize::from(offset) % 64] = value;
            }
            Self::Silence => _ = exchange.finished.set_ownership(true),
        }
    }
}

fuzz_target!(|input: Input| {
    let profile = Profile::ETHERNET[usize::from(input.profile) % Profile::ETHERNET.len()];
    let card = mlx_fuzz::card(profile);
    let (honest, mut count) = (input.lies.is_empty(), 0_usize);
    let (hal, bus) = Interposer::new(&card, move |exchange| {
        input.lies.iter().filter(|lie| usize::from(lie.0) == count).for_each(|lie| lie.1.tell(exchange));
        count += 1;
    });
    let delay = &mut card.delay();

    let mut errors = Vec::new();
    match Device::open(hal, mlx_fuzz::config()).wait(delay) {
        Ok(mut device) => {
            // The pages of a DPU's host are served beside bring-up, which does not depend on them.
            let is_needed = |exchange: &&Exchange| profile != Profile::BlueField || !serves_host(exchange);
            bus.exchanges().iter().filter(is_needed).for_each(check_accepted);
            errors.extend(mlx_fuzz::features::use_all(&card, &mut device));
            errors.extend(device.close().wait(delay).err());
        }
        Err(error) => errors.push(error),
    }

    assert!(card.now() < LONGEST_LIFE, "the driver waited for {:?}", card.now());
    assert!(errors.iter().all(|error| !error.to_string().is_empty()));
    // The model's reset always works, so nothing need be leaked.
    assert!(card.allocations().is_empty(), "memory was lost after {errors:?}");
    if honest {
        assert_eq!((errors, card.violations()), (Vec::new(), Vec::new()));
    }
});

/// Whether a DPU's command moves its host's pages rather than its own.
fn serves_host(exchange: &Exchange) -> bool {
    exchange.opcode() == Opcode::MANAGE_PAGES
        && !ManagePages::read_from_prefix(&exchange.input).unwrap().0.embedded_cpu_function()
}

/// Checks a command of a bring-up that succeeded.
fn check_accepted(exchange: &Exchange) {
    let (opcode, entry) = (exchange.opcode(), exchange.finished);
    assert!(!entry.ownership() && entry.status() == DeliveryStatus::OK, "{opcode} was not delivered");
    // Old firmware lacks the first, and the counters can be done without. A virtual function may be refused a
    // register or its MTU.
    let optional = match opcode {
        Opcode::QUERY_ISSI | Opcode::ALLOC_Q_COUNTER | Opcode::ACCESS_REG => true,
        // Linux does not look at the answer either.
        Opcode::SET_DRIVER_VERSION => true,
        Opcode::MODIFY_NIC_VPORT_CONTEXT => {
            ModifyVport::read_from_prefix(&exchange.input).unwrap().0.field_select().mtu()
        }
        _ => false,
    };
    assert!(optional || exchange.output[0] == 0, "the refusal of {opcode} was ignored");
}
