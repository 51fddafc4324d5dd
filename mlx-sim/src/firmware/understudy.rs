//! A model that is given the commands of a trace, in the place of the card that answered them.

use std::collections::BTreeMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use mlx_regs::capability::{CapabilityPage, GeneralCapabilities, PortType};
use mlx_regs::command::{CommandHeader, Reply};
use mlx_regs::function::{EnableHca, ManagePages, PageAction, PagePhase, QueryPages, QueryPagesReply};
use mlx_regs::physical::PortCapabilities;
use mlx_regs::port::{AccessRegister, PortMtu, PortState, PortStatus, RegisterAccess, RegisterId};
use mlx_regs::vport::QueryVportReply;
use mlx_regs::{Opcode, Status};
use zerocopy::IntoBytes;

use super::lifecycle::Stage;
use super::{Capabilities, INLINE_BYTES, padded};
use crate::model::Model;
use crate::{AddressMap, CommandRecord, Direction, Options, Profile, Unmapped};

/// A trace has no times. This is long enough for anything that a driver may have waited for.
const BETWEEN_COMMANDS: Duration = Duration::from_secs(60);
/// Where the pages go whose addresses a trace lacks.
const SPARE_PAGES: u64 = 0xffff << 48;

/// Says what the model answers to the commands that another card was given.
///
/// It takes over what is that card's own: its capabilities, its address, the pages that it asks for, the numbers
/// that it gives to objects, and the settings that its ports start with. So the commands need no change. All memory exists, and reads as zeros.
#[derive(Clone)]
pub struct Understudy {
    profile: Profile,
    options: Options,
    /// The card's first answer for each page of capabilities, by the query's modifier.
    pages: BTreeMap<u16, Vec<u8>>,
}

/// One run of an [`Understudy`] through a trace, from its start.
pub struct Rehearsal<'a> {
    understudy: &'a Understudy,
    model: Model,
    spare_pages: u64,
    met: Met,
}

/// What the driver has read or written since it enabled the function. Until then, a setting is as the card's
/// configuration or an earlier driver left it.
#[derive(Default)]
struct Met {
    vport: bool,
    port_state: bool,
    port_mtu: bool,
}

struct Zeros;

// SAFETY: the memory is aligned to 4, and outlives the visit.
unsafe impl AddressMap for Zeros {
    fn access(
        &self,
        _: u64,
        length: usize,
        _: Direction,
        visit: &mut dyn FnMut(NonNull<[u8]>),
    ) -> Result<(), Unmapped> {
        let mut page = [0_u32; 1024];
        let page = page.as_mut_bytes();
        let length = length.min(page.len());
        visit(NonNull::from(&mut page[..length]));
        Ok(())
    }
}

fn succeeded(output: &[u8]) -> bool {
    output.len() >= 8 && padded::<Reply>(output).status() == Status::OK
}

fn page_of(output: &[u8]) -> &[u8] {
    output.get(INLINE_BYTES..).unwrap_or_default()
}

impl Understudy {
    /// For the card that gave these outputs to these inputs. It is of the profile whose capabilities are nearest.
    pub fn new<'a>(exchanges: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let (mut pages, mut options, mut embedded_cpu) = (BTreeMap::new(), Options::new(), false);
        for (input, output) in exchanges.into_iter().filter(|(_, output)| succeeded(output)) {
            let header: CommandHeader = padded(input);
            match header.opcode() {
                Opcode::ENABLE_HCA => embedded_cpu |= padded::<EnableHca>(input).embedded_cpu_function(),
                Opcode::QUERY_HCA_CAP => {
                    _ = pages.entry(header.op_mod()).or_insert_with(|| page_of(output).to_vec())
                }
                Opcode::QUERY_NIC_VPORT_CONTEXT if options.mac.is_none() => {
                    let reply: QueryVportReply = padded(output);
                    options.mac =
                        reply.nic_vport_context().permanent_address().as_bytes().last_chunk().copied();
                }
                _ => {}
            }
        }
        let general = [CapabilityPage::GENERAL.current(), CapabilityPage::GENERAL.maximum()];
        let general = general.iter().find_map(|modifier| pages.get(modifier)).map(|page| padded(page));
        let options = options.roce(general.is_none_or(|general: GeneralCapabilities| general.roce()));
        let profile = match general {
            Some(general) if embedded_cpu && GeneralCapabilities::eswitch_manager(&general) => {
                Profile::BlueFieldDpu
            }
            _ if embedded_cpu => Profile::BlueField,
            Some(general) => nearest(&general, &pages, &options),
            None => Profile::default(),
        };
        Self { profile, options, pages }
    }

    /// Plays this profile instead, with the choices of `seed`, as for a trace that a model wrote.
    #[must_use]
    pub fn of_profile(self, profile: Profile, seed: Option<u64>) -> Self {
        Self { profile, options: seed.into_iter().fold(self.options, Options::seed), ..self }
    }

    /// The kind of card that it plays.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// Starts at power-on.
    pub fn rehearse(&self) -> Rehearsal<'_> {
        let mut model = Model::new(self.profile, self.options.clone().settled(self.profile));
        model.bus.memory = Some(Arc::new(Zeros));
        model.bus.master = true;
        Rehearsal { understudy: self, model, spare_pages: 0, met: Met::default() }
    }
}

fn nearest(general: &GeneralCapabilities, pages: &BTreeMap<u16, Vec<u8>>, options: &Options) -> Profile {
    let distance = |ours: &[u8], theirs: &[u8]| -> u32 {
        ours.iter().zip(theirs).map(|(ours, theirs)| (ours ^ theirs).count_ones()).sum()
    };
    let ethernet = pages.get(&CapabilityPage::ETHERNET_OFFLOADS.current()).map_or(&[][..], Vec::as_slice);
    let rank = |&profile: &Profile| {
        let ours = Capabilities::new(profile, options);
        (
            profile.is_infiniband() == (general.port_type() == PortType::ETHERNET),
            profile.is_virtual_function() == general.vport_group_manager(),
            distance(ours.general().as_bytes(), general.as_bytes())
                + distance(ours.ethernet.as_bytes(), ethernet),
        )
    };
    Profile::ALL
        .iter()
        .copied()
        .filter(|&profile| !profile.is_bluefield())
        .min_by_key(rank)
        .unwrap_or_default()
}

impl Rehearsal<'_> {
    /// Runs a command to which the card gave `output`, and returns the model's own answer.
    pub fn answer(&mut self, input: &[u8], output: &[u8]) -> CommandRecord {
        let (header, mut input) = (padded::<CommandHeader>(input), input.to_vec());
        input.resize(input.len().max(INLINE_BYTES), 0);
        self.model.advance(BETWEEN_COMMANDS);
        if succeeded(output) {
            self.anticipate(header.opcode(), &mut input, output);
        }
        self.model.execute(input, vec![0; output.len().max(INLINE_BYTES)], None);
        let function = &mut self.model.function;
        function.objects.ledger.dictated = None;
        // What the model has refused is told, and must not make it refuse all the rest.
        match header.opcode() {
            Opcode::QUERY_HCA_CAP if succeeded(output) => {
                function.capabilities.adopt(header.op_mod(), page_of(output))
            }
            Opcode::INIT_HCA if succeeded(output) => function.lifecycle.stage = Stage::Running,
            _ => {}
        }
        self.model.log.commands.pop_back().expect("every command is logged")
    }

    /// Takes over what is the card's own, from a command that it carried out.
    fn anticipate(&mut self, opcode: Opcode, input: &mut Vec<u8>, output: &[u8]) {
        let model = &mut self.model;
        match opcode {
            Opcode::ENABLE_HCA
                if padded::<EnableHca>(input).embedded_cpu_function() == model.profile.is_bluefield() =>
            {
                self.met = Met::default();
                // A reset is no command, so only this shows it.
                if model.function.lifecycle.is_enabled() {
                    model.stop_function();
                }
                for (&modifier, page) in &self.understudy.pages {
                    model.function.capabilities.adopt(modifier, page);
                }
            }
            Opcode::MODIFY_NIC_VPORT_CONTEXT => self.met.vport = true,
            Opcode::QUERY_NIC_VPORT_CONTEXT if !std::mem::replace(&mut self.met.vport, true) => {
                let reply: QueryVportReply = padded(output);
                let (ours, theirs) = (&mut model.function.vport.context, reply.nic_vport_context());
                ours.set_min_wqe_inline_mode(theirs.min_wqe_inline_mode()).set_mtu(theirs.mtu());
                ours.set_disable_uc_local_lb(theirs.disable_uc_local_lb());
                ours.set_disable_mc_local_lb(theirs.disable_mc_local_lb());
                if theirs.allowed_list_size() == 0 {
                    model.function.vport.lists.iter_mut().for_each(Vec::clear);
                }
            }
            Opcode::ACCESS_REG => self.anticipate_register(&padded(input), page_of(output)),
            Opcode::QUERY_PAGES => {
                let count = Some(padded::<QueryPagesReply>(output).num_pages());
                match padded::<QueryPages>(input).op_mod() {
                    PagePhase::BOOT => model.options.boot_pages = count,
                    PagePhase::INIT => model.options.init_pages = count,
                    _ => {}
                }
            }
            Opcode::MANAGE_PAGES if padded::<ManagePages>(input).op_mod() == PageAction::GIVE => {
                /// More than a card is given at once, so that a damaged count takes little memory.
                const MOST_PAGES: u32 = 1 << 17;
                let count = padded::<ManagePages>(input).input_num_entries().min(MOST_PAGES) as usize;
                input.resize(input.len().max(INLINE_BYTES + 8 * count), 0);
                for address in input[INLINE_BYTES..].as_chunks_mut().0.iter_mut().filter(|it| **it == [0; 8])
                {
                    *address = (SPARE_PAGES + (self.spare_pages << 12)).to_be_bytes();
                    self.spare_pages += 1;
                }
            }
            _ if opcode
                .name()
                .is_some_and(|name| name.starts_with("CREATE_") || name.starts_with("ALLOC_")) =>
            {
                // Every such reply has the number in this word, and only a flow counter's fills it.
                let word = output.get(8..).and_then(<[u8]>::first_chunk).copied().map(u32::from_be_bytes);
                let mask = if opcode == Opcode::ALLOC_FLOW_COUNTER { u32::MAX } else { 0xff_ffff };
                model.function.objects.ledger.dictated = word.map(|word| word & mask);
            }
            _ => {}
        }
    }

    fn anticipate_register(&mut self, access: &AccessRegister, register: &[u8]) {
        let (model, reads) = (&mut self.model, access.op_mod() == RegisterAccess::READ);
        let is_first_reading = |met: &mut bool| !std::mem::replace(met, true) && reads;
        match access.register_id() {
            RegisterId::PCAM if reads => {
                let capabilities: PortCapabilities = padded(register);
                model.options.ethernet.forces_link_down = capabilities.features().force_down();
            }
            RegisterId::PAOS if is_first_reading(&mut self.met.port_state) => {
                model.function.port.enabled = padded::<PortStatus>(register).admin_status() == PortState::UP;
                model.tell_wire();
            }
            RegisterId::PMTU if is_first_reading(&mut self.met.port_mtu) => {
                let mtu: PortMtu = padded(register);
                let code = |bytes: u16| bytes.clamp(256, 4096).ilog2() as u8 - 7;
                match &mut model.infiniband {
                    Some(port) => {
                        port.managed.info.set_mtu_cap(code(mtu.max_mtu()));
                        port.managed.info.set_neighbor_mtu(code(mtu.oper_mtu()));
                    }
                    None => model.function.port.mtu = mtu.admin_mtu(),
                }
            }
            _ => {}
        }
    }
}

impl fmt::Debug for Understudy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Understudy").field("profile", &self.profile).finish_non_exhaustive()
    }
}

impl fmt::Debug for Rehearsal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rehearsal").field(self.understudy).finish()
    }
}
