//! What a rule costs, with few and with many in force. Run it with `cargo xtask bench --rules`.
//!
//! The rules are counted ones, each for one TCP flow. The model holds them all, and a sample of them is measured.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::task::Poll;
use std::time::Instant;

use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Destination, ReceiveConfig, Rule, RuleHandle};
use mlx_core::{Config, Device, Error, Operation};
use mlx_sim::{Card, Options, Profile, SimHal};

use crate::measure::cpu;

/// The last rules, which are added and then removed again.
const SAMPLE: u32 = 10_000;

struct Table {
    card: Card,
    device: Device<SimHal>,
    queue: Destination,
}

impl Table {
    fn add(&mut self, numbers: std::ops::Range<u32>, handles: &mut Vec<RuleHandle>) -> Result<(), Error> {
        let rule = |number: u32| {
            let rule = Rule::new().source_ip(Ipv4Addr::from_bits(0x0a00_0000 + number / 16), 32).tcp();
            rule.destination_ip([192, 0, 2, 1], 32)
                .source_port(number as u16)
                .destination_port(443)
                .counted(true)
        };
        let rules = numbers.map(|number| (self.queue.clone(), rule(number)));
        finish(self.device.add_rules(rules, |handle| handles.push(handle)))
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_rules_add(table: &mut Table, count: u32, handles: &mut Vec<RuleHandle>) -> Result<(), Error> {
    table.add(count - SAMPLE..count, handles)
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_rules_remove(table: &mut Table, handles: Vec<RuleHandle>) -> Result<(), Error> {
    finish(table.device.remove_rules(handles))
}

/// The model answers at once, so no delay is needed, and none is counted.
fn finish<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    loop {
        if let Poll::Ready(output) = operation.as_mut().step() {
            return output;
        }
    }
}

/// Prints the size of the sample, the bytes a rule, and the nanoseconds a rule of the driver and the model together.
pub(crate) fn run(count: u32) -> Result<(), Error> {
    let (count, card) = (count.max(SAMPLE), Card::with_options(Profile::Cx5, Options::new().init_pages(1)));
    let mut device = Device::open(card.hal(), Config::new()).wait(&mut card.delay())?;
    let pool = device.create_pool(PoolConfig::new(128))?;
    let queue =
        (&device.create_receive_queue(&pool, ReceiveConfig::new().depth(64)).wait(&mut card.delay())?).into();
    let (before, mut table) = (card.allocations().private_bytes, Table { card, device, queue });
    let (mut others, mut sample) = (Vec::new(), Vec::with_capacity(SAMPLE as usize));
    table.add(0..count - SAMPLE, &mut others)?;

    cpu::start_callgrind();
    let start = Instant::now();
    step_rules_add(&mut table, count, &mut sample)?;
    let (adding, bytes) = (start.elapsed(), table.card.allocations().private_bytes - before);
    let start = Instant::now();
    step_rules_remove(&mut table, sample)?;
    println!("{SAMPLE}\t{}\t{}", bytes / count as usize, ((adding + start.elapsed()) / SAMPLE).as_nanos());
    assert_eq!(table.card.rejections(), []);
    // Callgrind would take minutes over the teardown.
    std::mem::forget((table, others));
    Ok(())
}
