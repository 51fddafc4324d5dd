//! Firmware: it takes commands from the queue, judges them, and hands each to its handler.

mod capabilities;
mod chosen;
mod counters;
mod cx6dx;
mod diagnostics;
mod health;
mod lifecycle;
mod link;
mod module;
mod pages;
mod port;
mod priority;
mod queue;
mod understudy;
mod vport;

use mlx_regs::{Command, Layout, Opcode, Status};

pub(crate) use self::capabilities::Capabilities;
pub(crate) use self::counters::count;
pub(crate) use self::health::Health;
pub(crate) use self::lifecycle::Lifecycle;
use self::lifecycle::Stage;
pub use self::link::Offer;
pub(crate) use self::pages::Pages;
pub(crate) use self::port::Port;
pub(crate) use self::queue::CommandQueue;
pub use self::understudy::{Rehearsal, Understudy};
pub(crate) use self::vport::Vport;
use crate::bus::Fault;
use crate::fault::invert;
use crate::model::Model;
use crate::{CommandRecord, log};

pub(crate) const IN_USE: &str = "another object still uses it";

/// Why firmware rejects a command.
#[derive(Clone, Copy)]
pub(crate) struct Refusal {
    status: Status,
    syndrome: u32,
    reason: &'static str,
}

impl Refusal {
    /// Real syndromes are opaque, so the model's are a hash of the reason.
    pub(crate) fn new(status: Status, reason: &'static str) -> Self {
        let hash = reason.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        Self { status, syndrome: hash & 0xff_ffff | 1, reason }
    }

    /// Whether public logs show a card giving this status for this reason.
    fn was_seen(self) -> bool {
        self.reason == IN_USE
    }

    pub(crate) fn with_syndrome(self, syndrome: u32) -> Self {
        Self { syndrome, ..self }
    }
}

impl From<Fault> for Refusal {
    fn from(Fault: Fault) -> Self {
        Self::new(Status::BAD_PARAMETER, "it names memory that the card cannot reach")
    }
}

pub(crate) fn refuse<T>(status: Status, reason: &'static str) -> Result<T, Refusal> {
    Err(Refusal::new(status, reason))
}

/// Rejects a bad parameter.
pub(crate) fn ensure(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { refuse(Status::BAD_PARAMETER, otherwise) }
}

/// Turns a failed look-up into a rejection.
pub(crate) fn existing<T>(object: Option<T>) -> Result<T, Refusal> {
    object.ok_or(Refusal::new(Status::BAD_RESOURCE, "it names an object that does not exist"))
}

/// A command as its handler sees it.
pub(crate) struct Call<'a, C: Command> {
    pub(crate) input: &'a C,
    /// What follows the fixed part of the input.
    pub(crate) list: &'a [u8],
    /// The fixed part of the output, zeroed.
    pub(crate) reply: &'a mut C::Reply,
    /// The room for output after that.
    pub(crate) reply_list: &'a mut [u8],
}

pub(crate) type Outcome = Result<(), Refusal>;

/// The bytes of every input and output that travel in the queue's entry.
const INLINE_BYTES: usize = 16;

impl Model {
    /// Runs a command and logs it. `output` starts zeroed.
    fn execute(&mut self, input: Vec<u8>, mut output: Vec<u8>, fault: Option<crate::Fault>) -> Vec<u8> {
        let opcode = opcode(&input);
        let refusal = match fault {
            Some(crate::Fault::RefusedCommand { status, syndrome }) => {
                Some(Refusal { status, syndrome, reason: "a fault was injected" })
            }
            _ => self.dispatch(opcode, &input, &mut output).err().map(|refusal| {
                let keeps_status = !self.options.firmware.vague_refusals || refusal.was_seen();
                if keeps_status { refusal } else { Refusal { status: Status::BAD_PARAMETER, ..refusal } }
            }),
        };
        if let Some(refusal) = refusal {
            output.fill(0);
            output[0] = refusal.status.0;
            output[4..8].copy_from_slice(&refusal.syndrome.to_be_bytes());
        }
        if let Some(crate::Fault::CorruptReply { offset, flip }) = fault {
            invert(output.get_mut(offset..).unwrap_or_default(), flip.to_be_bytes());
        }
        let (status, reason) = (Status(output[0]), refusal.map(|refusal| refusal.reason));
        log::keep(
            &mut self.log.commands,
            CommandRecord { opcode, status, reason, input, output: output.clone() },
        );
        output
    }

    fn call<C: Command>(
        &mut self,
        handler: fn(&mut Self, Call<C>) -> Outcome,
        input: &[u8],
        output: &mut [u8],
    ) -> Outcome {
        // These inputs have grown since the recorded firmware, which takes them short.
        let least = match C::OPCODE {
            Opcode::INIT_HCA => INLINE_BYTES,
            Opcode::SET_HCA_CAP => self.least_capability_input(),
            _ => size_of::<C>(),
        };
        if input.len() < least {
            let status = if C::OPCODE == Opcode::SET_HCA_CAP {
                Status::BAD_PARAMETER
            } else {
                Status::BAD_INPUT_LENGTH
            };
            return refuse(status, "the input is too short");
        }
        ensure(input[2..4] == [0, 0], "there are no user contexts")?;
        let reply_bytes = size_of::<C::Reply>();
        // A reply that is only a status needs no room for its padding.
        let used =
            C::Reply::DESCRIPTION.fields.iter().map(|field| (field.bit_offset + field.bit_width).div_ceil(8));
        if output.len() < used.max().unwrap_or(0) {
            return refuse(Status::BAD_OUTPUT_LENGTH, "there is too little room for the output");
        }
        let (fixed, reply_list) = output.split_at_mut(reply_bytes.min(output.len()));
        let mut reply: C::Reply = padded(&[]);
        let list = input.get(size_of::<C>()..).unwrap_or_default();
        handler(self, Call { input: &padded(input), list, reply: &mut reply, reply_list })?;
        fixed.copy_from_slice(&zerocopy::IntoBytes::as_bytes(&reply)[..fixed.len()]);
        Ok(())
    }

    fn dispatch(&mut self, opcode: Opcode, input: &[u8], output: &mut [u8]) -> Outcome {
        /// Lists the handlers under the earliest stage at which firmware takes their commands.
        macro_rules! handlers {
            ($($stage:ident { $($opcode:ident => $handler:ident,)* })*) => {
                match opcode {
                    $($(Opcode::$opcode => {
                        self.require_stage(Stage::$stage)?;
                        self.call(Self::$handler, input, output)
                    })*)*
                    _ => refuse(Status::BAD_OPCODE, "the model does not implement this command"),
                }
            };
        }
        handlers! {
            Disabled {
                ENABLE_HCA => enable,
            }
            Enabled {
                NOP => nop,
                DISABLE_HCA => disable,
                QUERY_ISSI => query_interface_step,
                SET_ISSI => set_interface_step,
                QUERY_PAGES => query_pages,
                MANAGE_PAGES => manage_pages,
            }
            Booted {
                QUERY_HCA_CAP => query_capabilities,
                SET_HCA_CAP => set_capabilities,
                QUERY_ADAPTER => query_adapter,
                ACCESS_REG => access_register,
                INIT_HCA => initialize,
            }
            Running {
                TEARDOWN_HCA => tear_down,
                SET_DRIVER_VERSION => set_driver_version,
                ALLOC_UAR => allocate_doorbell_page,
                DEALLOC_UAR => free_doorbell_page,
                ALLOC_PD => allocate_protection_domain,
                DEALLOC_PD => free_protection_domain,
                ALLOC_TRANSPORT_DOMAIN => allocate_transport_domain,
                DEALLOC_TRANSPORT_DOMAIN => free_transport_domain,
                CREATE_MKEY => create_key,
                DESTROY_MKEY => destroy_key,
                QUERY_SPECIAL_CONTEXTS => query_special_keys,
                CREATE_EQ => create_event_queue,
                DESTROY_EQ => destroy_event_queue,
                CREATE_CQ => create_completion_queue,
                QUERY_CQ => query_completion_queue,
                MODIFY_CQ => modify_completion_queue,
                DESTROY_CQ => destroy_completion_queue,
                CREATE_TIS => create_send_interface,
                DESTROY_TIS => destroy_send_interface,
                CREATE_SQ => create_send_queue,
                MODIFY_SQ => modify_send_queue,
                QUERY_SQ => query_send_queue,
                DESTROY_SQ => destroy_send_queue,
                CREATE_RQ => create_receive_queue,
                MODIFY_RQ => modify_receive_queue,
                QUERY_RQ => query_receive_queue,
                DESTROY_RQ => destroy_receive_queue,
                CREATE_RMP => create_receive_pool,
                DESTROY_RMP => destroy_receive_pool,
                MODIFY_RMP => modify_shared_queue,
                QUERY_RMP => query_shared_queue,
                CREATE_RQT => create_receive_table,
                MODIFY_RQT => modify_receive_table,
                DESTROY_RQT => destroy_receive_table,
                CREATE_TIR => create_receive_interface,
                MODIFY_TIR => modify_receive_interface,
                DESTROY_TIR => destroy_receive_interface,
                CREATE_FLOW_TABLE => create_flow_table,
                MODIFY_FLOW_TABLE => modify_flow_table,
                DESTROY_FLOW_TABLE => destroy_flow_table,
                SET_FLOW_TABLE_ROOT => set_root_flow_table,
                CREATE_FLOW_GROUP => create_flow_group,
                DESTROY_FLOW_GROUP => destroy_flow_group,
                SET_FLOW_TABLE_ENTRY => set_flow_entry,
                DELETE_FLOW_TABLE_ENTRY => delete_flow_entry,
                ALLOC_FLOW_COUNTER => allocate_flow_counter,
                QUERY_FLOW_COUNTER => query_flow_counter,
                DEALLOC_FLOW_COUNTER => free_flow_counter,
                ALLOC_PACKET_REFORMAT_CONTEXT => allocate_reformat,
                DEALLOC_PACKET_REFORMAT_CONTEXT => free_reformat,
                ALLOC_MODIFY_HEADER_CONTEXT => allocate_rewrite,
                DEALLOC_MODIFY_HEADER_CONTEXT => free_rewrite,
                SET_PP_RATE_LIMIT => set_rate_limit,
                ALLOC_Q_COUNTER => allocate_queue_counters,
                QUERY_Q_COUNTER => query_queue_counters,
                DEALLOC_Q_COUNTER => free_queue_counters,
                QUERY_VPORT_COUNTER => query_vport_counters,
                QUERY_VNIC_ENV => query_environment,
                QUERY_NIC_VPORT_CONTEXT => query_vport,
                MODIFY_NIC_VPORT_CONTEXT => modify_vport,
                QUERY_VPORT_STATE => query_vport_state,
                MODIFY_VPORT_STATE => modify_vport_state,
                ALLOC_XRCD => allocate_extended_domain,
                DEALLOC_XRCD => free_extended_domain,
                CREATE_XRC_SRQ => create_extended_queue,
                ARM_XRC_SRQ => arm_extended_queue,
                QUERY_XRC_SRQ => query_extended_queue,
                DESTROY_XRC_SRQ => destroy_extended_queue,
                CREATE_QP => create_queue_pair,
                RST2INIT_QP => reset_to_init,
                INIT2INIT_QP => init_to_init,
                INIT2RTR_QP => init_to_receiving,
                RTR2RTS_QP => receiving_to_sending,
                RTS2RTS_QP => sending_to_sending,
                SQERR2RTS_QP => send_error_to_sending,
                TO_ERR_QP => stop_queue_pair,
                TO_RST_QP => reset_queue_pair,
                QUERY_QP => query_queue_pair,
                DESTROY_QP => destroy_queue_pair,
                ATTACH_TO_MCG => attach_to_group,
                DETACH_FROM_MCG => detach_from_group,
                SET_ROCE_ADDRESS => set_roce_address,
                QUERY_ROCE_ADDRESS => query_roce_address,
                QUERY_CONG_STATUS => query_congestion_status,
                MODIFY_CONG_STATUS => modify_congestion_status,
                QUERY_CONG_PARAMS => query_congestion_parameters,
                MODIFY_CONG_PARAMS => modify_congestion_parameters,
                QUERY_CONG_STATISTICS => query_congestion_counters,
                QUERY_HCA_VPORT_CONTEXT => query_infiniband_port,
                MODIFY_HCA_VPORT_CONTEXT => modify_infiniband_port,
                MAD_IFC => process_management_datagram,
                QUERY_HCA_VPORT_GID => query_gid,
                QUERY_HCA_VPORT_PKEY => query_partition_key,
                QUERY_ESW_FUNCTIONS => query_host_functions,
                QUERY_ESW_VPORT_CONTEXT => query_switch_port,
                MODIFY_ESW_VPORT_CONTEXT => modify_switch_port,
                CREATE_SCHEDULING_ELEMENT => create_scheduler,
                MODIFY_SCHEDULING_ELEMENT => modify_scheduler,
                DESTROY_SCHEDULING_ELEMENT => destroy_scheduler,
                SET_L2_TABLE_ENTRY => set_l2_entry,
                DELETE_L2_TABLE_ENTRY => delete_l2_entry,
                ADD_VXLAN_UDP_DPORT => add_vxlan_port,
                DELETE_VXLAN_UDP_DPORT => delete_vxlan_port,
            }
        }
    }
}

fn opcode(input: &[u8]) -> Opcode {
    padded::<mlx_regs::command::CommandHeader>(input).opcode()
}

/// A layout from the start of `bytes`, with zeros where they end early.
pub(crate) fn padded<L: Layout>(bytes: &[u8]) -> L {
    let mut layout = L::new_zeroed();
    let length = bytes.len().min(size_of::<L>());
    layout.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    layout
}
