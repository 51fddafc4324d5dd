//! An adapter with several functions, and the e-switch between them and the port.
//!
//! Each function is a [`Model`]. That of the e-switch's manager has the port, and owns the others, its *members*. A
//! member only notes what it needs and sends; the manager's side acts on that before the adapter is unlocked.

mod capabilities;
mod functions;
mod path;
mod scheduling;
mod vports;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use mlx_regs::eswitch::VportNumber;

pub(crate) use self::capabilities::adjust_for_role;
pub(crate) use self::vports::Change;
use crate::flow::Packet;
use crate::model::Model;
use crate::wire::DeadEnd;
use crate::{Card, Options, Profile};

pub(crate) const HOST: u16 = VportNumber::PHYSICAL.0;
pub(crate) const UPLINK: u16 = VportNumber::UPLINK.0;

/// What a function is to its adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Physical,
    EmbeddedCpu,
    /// The physical function of a DPU's host.
    Host,
    Virtual,
}

impl Role {
    pub(crate) fn of(profile: Profile, options: &Options) -> Self {
        match options.member {
            Some(HOST) => Self::Host,
            Some(_) => Self::Virtual,
            None if profile.is_virtual_function() => Self::Virtual,
            None if profile.is_bluefield() => Self::EmbeddedCpu,
            None => Self::Physical,
        }
    }

    pub(crate) fn device_id(self, profile: Profile) -> u16 {
        profile.device_id() + u16::from(self == Self::Virtual && !profile.is_virtual_function())
    }

    /// BAR 0 is `1 MiB << uar_sz`. Both sizes were seen on ConnectX-4 Lx, and are assumed for the others.
    pub(crate) fn log_bar_mebibytes(self) -> u8 {
        if self == Self::Virtual { 0 } else { 5 }
    }

    /// The size of the MSI-X table. A virtual function's is assumed.
    pub(crate) fn vectors(self) -> u16 {
        if self == Self::Virtual { 12 } else { 64 }
    }
}

/// What the manager has set. Its reset or teardown clears that.
#[derive(Default)]
pub(crate) struct Settings {
    ports: BTreeMap<u16, vports::SwitchPort>,
    schedulers: BTreeMap<u32, scheduling::Scheduler>,
}

/// A function's ties to the rest of its adapter.
#[derive(Default)]
pub(crate) struct Ties {
    /// Of the manager: the other functions that have been named so far, by vport.
    pub(crate) members: BTreeMap<u16, Model>,
    /// What is on its way into the e-switch.
    outbox: VecDeque<Packet>,
    shaper: scheduling::Shaper,
    /// The [`Change`]s to its vport that the manager's side has yet to see.
    pub(crate) changes: u8,
    /// The VFs that were enabled through [`pci::VIRTUAL_FUNCTIONS`](crate::pci::VIRTUAL_FUNCTIONS).
    pub(crate) standing: u16,
    /// Of a DPU's host: how many VFs the manager was last told of.
    told_functions: u16,

    /// Of a member: whether it waits to be enabled by its parent, or even to be put on the bus.
    pub(crate) is_held: bool,
    pub(crate) is_absent: bool,
    /// The MSI-X vectors that it was given from a pool.
    pub(crate) vectors: u16,
    /// The pages that it has asked for while running.
    pub(crate) extra_pages: u32,
    /// Whether its commands wait for pages, and whether those were refused.
    pub(crate) awaits_pages: bool,
    pub(crate) lacks_pages: bool,
}

impl Model {
    pub(crate) fn is_virtual(&self) -> bool {
        self.role == Role::Virtual
    }

    pub(crate) fn is_member(&self) -> bool {
        self.options.member.is_some()
    }

    pub(crate) fn own_vport(&self) -> u16 {
        let embedded_cpu = self.role == Role::EmbeddedCpu;
        self.options.member.unwrap_or(if embedded_cpu { VportNumber::EMBEDDED_CPU.0 } else { HOST })
    }

    /// Whether this is the manager of a function with that vport.
    pub(crate) fn has_member(&self, vport: u16) -> bool {
        let first = u16::from(self.profile != Profile::BlueFieldDpu);
        !self.is_member() && (first..=self.options.most_functions(self.profile)).contains(&vport)
    }

    pub(crate) fn has_vport(&self, number: u16) -> bool {
        number == self.own_vport() || number == UPLINK || self.has_member(number)
    }

    /// The caller has checked that there is one.
    pub(crate) fn member(&mut self, vport: u16) -> &mut Self {
        let (profile, options, mac) = (self.profile, &self.options, self.mac);
        self.ties.members.entry(vport).or_insert_with(|| {
            let mut options = options.clone().uplink_follow(false).keeps_link_up(false);
            options = options.link_training(Duration::ZERO).lists_own_address(false);
            // The host has an address from the factory. A VF has none until its manager gives it one.
            let [a, b, c, d, e, f] = mac;
            options.mac = Some(if vport == HOST { [a, b, c ^ 1, d, e, f] } else { [0; 6] });
            (options.member, options.boot_pages, options.init_pages) = (Some(vport), Some(0), Some(0));
            let mut member = Self::new(profile, options);
            (member.ties.is_held, member.ties.is_absent) = (true, vport != HOST);
            member.set_wire(Some(Arc::new(DeadEnd)), false);
            member
        })
    }

    /// Lets what any function has done reach the others.
    pub(crate) fn settle_switch(&mut self) {
        while self.follow_functions() {}
        while let Some(packet) = (self.ties.outbox.pop_front())
            .or_else(|| self.ties.members.values_mut().find_map(|member| member.ties.outbox.pop_front()))
        {
            self.switch(packet);
        }
    }
}

/// The other functions of the adapter. Each has its own bus, driver, clock and verdict, and they share the port.
impl Card {
    /// The host's physical function, on a [`Profile::BlueFieldDpu`]. Its firmware says that it is initialising until
    /// the embedded CPU has enabled it.
    pub fn host(&self) -> Option<Card> {
        self.member(HOST)
    }

    /// A virtual function, counting from 1, if the adapter has that many. Its BAR reads as all ones until SR-IOV is
    /// on. On a DPU it is the host's.
    pub fn virtual_function(&self, number: u16) -> Option<Card> {
        self.member(number).filter(|_| number != HOST)
    }
}
