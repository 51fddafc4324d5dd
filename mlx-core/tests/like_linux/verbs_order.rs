//! Rules for the order of RDMA's commands. They follow single objects, which those of `order.rs` do not.

use std::collections::{BTreeMap, BTreeSet};

use mlx_regs::Opcode;
use mlx_regs::address::SetRoceAddress;
use mlx_regs::command::CommandHeader;
use mlx_regs::queue_pair::{
    CreateQueuePair, CreateQueuePairReply, InitToReceiving, ReceiveSource, Service, ToReset,
};
use mlx_regs::vport::{AddressList, ModifyVport};
use serde_json::Value as Json;

use crate::kinds::at;

const ON_BEFORE_ADDRESSES: &str = "RoCE is on before an address is set (mlx5_enable_eth)";
const LISTED: &str = "a station is listed before a connection is made (mlx5e_vport_context_update)";
const OWN_ADDRESS: &str = "a connection's own address is set before it is made (mlx5_ib_add_gid)";
const RESET: &str = "a queue pair that has left reset is reset before it is destroyed (destroy_qp_common)";
const CLEARED: &str = "every address is cleared before RoCE goes off (mlx5_ib_roce_cleanup)";
const DRAINED: &str = "a running member of a shared queue is failed before it is reset (__ib_drain_srq)";
const OFF: &str = "RoCE is off before the function is torn down (mlx5_disable_eth)";

/// In the examples, which both drivers play, Linux's side is never torn down.
pub(crate) const OF_EXAMPLES: &[&str] = &[ON_BEFORE_ADDRESSES, LISTED, OWN_ADDRESS, RESET, CLEARED, DRAINED];

/// A command that succeeded: its input and its output.
type Command = (Vec<u8>, Vec<u8>);

pub(crate) fn commands(log: &str) -> Vec<Command> {
    let records = log.lines().map(|line| serde_json::from_str::<Json>(line).unwrap());
    let bytes = |record: &Json, key: &str| hex::decode(record[key].as_str().unwrap()).unwrap();
    let commands = records.filter(|record| record["kind"] == "command");
    commands
        .map(|record| (bytes(&record, "in"), bytes(&record, "out")))
        .filter(|(_, out)| out[0] == 0)
        .collect()
}

/// What the commands since the function was enabled have left in it.
#[derive(Default)]
struct Function {
    roce: bool,
    has_stations: bool,
    addresses: BTreeSet<u16>,
    /// Whether each takes shared receives, and its last command.
    pairs: BTreeMap<u32, (bool, Opcode)>,
}

impl Function {
    /// Takes a command in, and returns each rule that it bears on, with whether it keeps to it.
    fn take(&mut self, (input, output): &Command) -> Vec<(&'static str, bool)> {
        let opcode = at::<CommandHeader>(input, 0).opcode();
        let mut verdicts = Vec::new();
        match opcode {
            Opcode::ENABLE_HCA => *self = Self::default(),
            Opcode::TEARDOWN_HCA => verdicts.push((OFF, !self.roce)),
            Opcode::MODIFY_NIC_VPORT_CONTEXT => {
                let command = at::<ModifyVport>(input, 0);
                let (chosen, context) = (command.field_select(), command.nic_vport_context());
                if chosen.addresses_list() && context.allowed_list_type() == AddressList::UNICAST {
                    self.has_stations = context.allowed_list_size() != 0;
                } else if chosen.roce_en() {
                    self.roce = context.roce_en();
                    verdicts.extend((!self.roce).then_some((CLEARED, self.addresses.is_empty())));
                }
            }
            Opcode::SET_ROCE_ADDRESS => {
                let command = at::<SetRoceAddress>(input, 0);
                if *command.roce_address().source_l3_address() == [0; 16] {
                    self.addresses.remove(&command.roce_address_index());
                } else {
                    self.addresses.insert(command.roce_address_index());
                    verdicts.push((ON_BEFORE_ADDRESSES, self.roce));
                }
            }
            Opcode::CREATE_QP => {
                let context = *at::<CreateQueuePair>(input, 0).qpc();
                let shares =
                    context.rq_type() == ReceiveSource::SHARED && context.st() != Service::EXTENDED_RELIABLE;
                self.pairs.insert(at::<CreateQueuePairReply>(output, 0).qpn(), (shares, Opcode::TO_RST_QP));
            }
            Opcode::RST2INIT_QP
            | Opcode::INIT2RTR_QP
            | Opcode::TO_ERR_QP
            | Opcode::TO_RST_QP
            | Opcode::DESTROY_QP => {
                // Each of these has the number in the same place.
                let (shares, last) = self.pairs.get_mut(&at::<ToReset>(input, 0).qpn()).unwrap();
                let context = || *at::<InitToReceiving>(input, 0).qpc();
                match (opcode, std::mem::replace(last, opcode)) {
                    (Opcode::DESTROY_QP, last) => verdicts.push((RESET, last == Opcode::TO_RST_QP)),
                    (Opcode::TO_RST_QP, last) if *shares => {
                        verdicts.push((DRAINED, last != Opcode::INIT2RTR_QP))
                    }
                    (Opcode::INIT2RTR_QP, _)
                        if [Service::RELIABLE, Service::UNRELIABLE].contains(&context().st()) =>
                    {
                        let index = context().primary_address_path().src_addr_index().into();
                        verdicts.extend([
                            (LISTED, self.has_stations),
                            (OWN_ADDRESS, self.addresses.contains(&index)),
                        ]);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        verdicts
    }
}

/// The rules that a RoCE function's commands break, and those of `expected` that they never put to the test.
pub(crate) fn complaints(commands: &[Command], expected: &[&'static str]) -> BTreeSet<String> {
    let mut function = Function::default();
    let verdicts: Vec<_> = commands.iter().flat_map(|command| function.take(command)).collect();
    let broken = verdicts.iter().filter(|(_, kept)| !kept).map(|(rule, _)| format!("broken: {rule}"));
    let untested = expected.iter().filter(|rule| verdicts.iter().all(|(other, _)| other != *rule));
    broken.chain(untested.map(|rule| format!("never tested: {rule}"))).collect()
}

#[cfg(feature = "rdma")]
fn tour() -> Result<Vec<Command>, mlx_core::Error> {
    use mlx_core::rdma::{AddressConfig, QueuePairConfig, SharedReceiveConfig};
    use mlx_core::{Config, Device, Operation};

    let card = mlx_sim::Card::with_options(mlx_sim::Profile::Cx4Lx, mlx_sim::Options::new());
    let delay = &mut card.delay();
    let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
    let domain = device.create_domain().wait(delay)?;
    let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay)?;
    let shared = device.create_shared_receives(&domain, SharedReceiveConfig::new(1)).wait(delay)?;
    let config = QueuePairConfig::reliable().shared_receives(&shared);
    let idle = device.create_queue_pair(&domain, &address, config).wait(delay)?;
    let own = idle.endpoint();
    drop(device.connect(idle, own).wait(delay)?);
    device.settle().wait(delay)?;
    device.close().wait(delay)?;
    Ok(card.commands().into_iter().map(|command| (command.input, command.output)).collect())
}

#[test]
#[cfg(feature = "rdma")]
fn this_driver_keeps_the_rules_and_each_notices_a_missing_command() {
    let (commands, all) = (tour().unwrap(), [OF_EXAMPLES, &[OFF]].concat());
    assert_eq!(complaints(&commands, &all), BTreeSet::new());
    let without = |place| [&commands[..place], &commands[place + 1..]].concat();
    let is_needed = |&place: &usize| at::<CommandHeader>(&commands[place].0, 0).opcode() != Opcode::CREATE_QP;
    let noticed = (0..commands.len()).filter(is_needed).flat_map(|place| complaints(&without(place), &[]));
    assert_eq!(BTreeSet::from_iter(noticed), all.iter().map(|rule| format!("broken: {rule}")).collect());
}
