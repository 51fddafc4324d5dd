//! Unicast routes, computed a little at a time and checked before they are installed.
//!
//! For one destination switch, an engine lists the ports by which each other switch may send. Every
//! LID at that destination then takes one of those, by load. The engine also spans the multicast tree,
//! since the two kinds of traffic share credits.

mod balance;
mod check;
mod former;
mod search;
mod spread;
mod torus;
mod tree;
mod up_down;

use zerocopy::FromZeros;

use self::torus::Torus;
use crate::capacity::sum;
use crate::subnet::{PortId, Subnet, SwitchId};
use crate::table::{Arena, Flag, List, Table, record};
use crate::{Capacity, Event, Fallback, Problem, Routing};

/// The entry of a LID that is not forwarded.
const NO_PORT: u8 = 0xff;
const UNREACHED: u16 = u16::MAX;
/// How many multicast trees are tried on inherited routes, and how often a tree's load is spread.
const TREES: usize = 256;
const SPREADINGS: u8 = 4;

record! {
    /// What routing notes about a switch.
    struct Mark {
        /// The port towards the root of the multicast tree.
        parent: PortId,
        /// Up is towards lower ranks.
        rank: u32,
        /// The hosts whose routes to the current LID come in from other switches.
        inflow: u32,
        /// Hops from where the last search started.
        distance: u16,
        /// Hops from the nearest leaf of a tree.
        height: u16,
        hosts: u16,
        /// The last LID whose way down this switch leads to.
        joins: u16,
        /// The last LID for which one of its choices leads to such a switch.
        led: u16,
        /// The number of that port, or zero if there are several.
        way: u16,
        /// The position in a torus.
        place: u16,
        /// The next switch towards the current destination, in a torus.
        next: SwitchId,
        /// For each ring through the switch, the position after a missing link, or `UNREACHED`.
        cuts: [u16; torus::DIMENSIONS],
        /// How many ports it may use for the current destination.
        choices: u8,
        /// The current destination is below it.
        above: Flag,
        /// It is on the lowest level of a tree.
        is_leaf: Flag,
        /// It has over half as many hosts as the fullest, and in a tree it is a leaf.
        may_be_root: Flag,
    }
}

record! {
    /// What routing notes about a port.
    struct Channel {
        /// The host-to-host routes that leave by it.
        load: u32,
        /// How many channels wait on this one's credits, on each of a torus's two lanes.
        waiters: [u16; 2],
        /// A switch's choices are listed here, from its port 1 on.
        choice: u8,
        /// The dimension that it runs along, from 1 on, in a torus that has lanes.
        axis: u8,
        _padding: [u8; 2],
    }
}

#[derive(Clone, Copy)]
enum Step {
    Choose,
    /// Tries this one of a few switches as the origin of a torus.
    FindTorus(usize),
    /// Weighs this switch as the root.
    FindRoot(usize),
    Clear(u16),
    /// Routes to some of the nodes at this switch.
    Route(Round, usize),
    Check(u16),
    /// Tries this one of some switches as the root of a multicast tree that suits inherited routes.
    FindTree(usize),
    /// Drops some of the former entries that change.
    Withdraw(u16),
    /// Checks the new tables together with the former ones.
    CheckMixture(u16),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    /// Counts the routes that another manager left, if they lead to their node.
    Inherit,
    /// Counts, and mends if need be, the routes that there are.
    Keep,
    /// Makes those that there are not.
    Add,
    /// Moves routes that were mended or made off the links of a tree that have too many.
    Spread(u8),
    /// Keeps or adds those to what is in or on a tree's upper switches.
    Late,
}

/// Which of the routes that there are stay. Each is tried if the one after it fails the check.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Keep {
    Nothing,
    /// Those that the engine allows.
    Allowed,
    /// Also all that lead to a host.
    Hosts,
    /// Also all that lead to a switch, which a new host there shares. That adds no turn.
    Shared,
    /// The same, but the engine routes a new host.
    All,
}

/// Which of the former entries that change are emptied, on all switches, before any gets a new one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Withdrawal {
    None,
    /// Those that take no host's packets to another host.
    Idle,
    All,
}

/// What the manager asks of a routing.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub(crate) routing: Routing,
    /// No route is to be kept, as new links between switches call for.
    pub(crate) rebalance: bool,
    /// The routes to keep are those that were read from the switches.
    pub(crate) inherit: bool,
    /// Every link between switches has two lanes, and their tables are the manager's.
    pub(crate) may_use_lanes: bool,
}

/// How a step of routing ended.
pub(crate) enum Progress {
    Working,
    Ready(Withdrawal),
    /// The tables must not be installed.
    Unsafe,
}

pub(crate) struct Router<'a> {
    /// The forwarding tables: every switch's first block, then every switch's second, and so on.
    blocks: Table<'a, [u8; 64]>,
    /// In the same order, what the switches that forward held when this routing started.
    former: Table<'a, [u8; 64]>,
    marks: Table<'a, Mark>,
    channels: Table<'a, Channel>,
    /// For each lane and channel, the ports of the next switch that its packets may wait for.
    turns: Table<'a, [u32; 8]>,
    /// Ports or switches that are yet to be visited.
    queue: List<'a, u32>,
    /// The switches in the order of the last search. After routing, that of the multicast tree.
    sequence: List<'a, SwitchId>,
    ranked: List<'a, SwitchId>,
    /// The switch at each place of a torus.
    grid: Table<'a, SwitchId>,
    torus: Torus,
    task: Task,
    /// The tables rely on a torus's second lane, and those that are installed do.
    lanes: (bool, bool),
    /// The engine of the tables, or `Auto` if there are none.
    engine: Routing,
    /// The engine of the last tables, and how many switches had hosts then, with leaves counted twice.
    previous: (Routing, usize),
    keep: Keep,
    /// The most routes that a link of this tree would carry, if it were whole.
    fair_load: u32,
    /// This round has moved a route.
    has_spread: bool,
    withdrawal: Withdrawal,
    /// Which of the switches was the root of the last tree that suited inherited routes.
    tree_root: usize,
    /// Most upper switches of the tree have an adapter, so one of each leaf's is taken to be inside it.
    has_inner_adapters: bool,
    root: (u64, SwitchId),
    step: Step,
}

impl<'a> Router<'a> {
    pub(crate) const fn bytes(capacity: &Capacity) -> usize {
        let (switches, ports) = (capacity.switches + 1, capacity.ports + 1);
        sum(&[
            Arena::bytes::<[u8; 64]>(switches * capacity.lid_blocks),
            Arena::bytes::<[u8; 64]>(switches * capacity.lid_blocks),
            Arena::bytes::<Mark>(switches),
            Arena::bytes::<Channel>(ports),
            Arena::bytes::<[u32; 8]>(2 * ports),
            Arena::bytes::<PortId>(2 * ports),
            3 * Arena::bytes::<SwitchId>(switches),
        ])
    }

    pub(crate) fn new(arena: &mut Arena<'a>, capacity: &Capacity) -> Option<Self> {
        let (switches, ports) = (capacity.switches + 1, capacity.ports + 1);
        Some(Self {
            blocks: arena.table(switches * capacity.lid_blocks)?,
            former: arena.table(switches * capacity.lid_blocks)?,
            marks: arena.table(switches)?,
            channels: arena.table(ports)?,
            turns: arena.table(2 * ports)?,
            queue: arena.list(2 * ports)?,
            sequence: arena.list(switches)?,
            ranked: arena.list(switches)?,
            grid: arena.table(switches)?,
            torus: Torus::default(),
            task: Task { routing: Routing::Auto, rebalance: true, inherit: false, may_use_lanes: false },
            lanes: (false, false),
            engine: Routing::Auto,
            previous: (Routing::Auto, 0),
            keep: Keep::Nothing,
            fair_load: 0,
            has_spread: false,
            withdrawal: Withdrawal::None,
            tree_root: 0,
            has_inner_adapters: false,
            root: (0, 0),
            step: Step::Choose,
        })
    }

    pub(crate) fn engine(&self) -> Routing {
        self.engine
    }

    fn block_index(&self, switch: SwitchId, block: u16) -> usize {
        usize::from(block) * self.marks.all().len() + usize::from(switch)
    }

    pub(crate) fn block(&self, switch: SwitchId, block: u16) -> &[u8; 64] {
        &self.blocks[self.block_index(switch, block)]
    }

    /// The number of the port by which a switch sends to a LID.
    pub(crate) fn entry(&self, switch: SwitchId, lid: u16) -> u8 {
        self.block(switch, lid / 64).get(usize::from(lid % 64)).copied().unwrap_or(NO_PORT)
    }

    /// That port itself. It is port 0 if the switch has none of that number.
    fn exit(&self, subnet: &Subnet, switch: SwitchId, lid: u16) -> PortId {
        subnet.socket(switch, self.entry(switch, lid))
    }

    fn set_entry(&mut self, switch: SwitchId, lid: u16, port: u8) {
        let index = self.block_index(switch, lid / 64);
        if let Some(entry) = self.blocks[index].get_mut(usize::from(lid % 64)) {
            *entry = port;
        }
    }

    /// The switches of the multicast tree, each after its parent, with their ports towards it.
    pub(crate) fn tree(&self) -> impl DoubleEndedIterator<Item = (SwitchId, PortId)> {
        self.sequence.all().iter().map(|&switch| (switch, self.marks[switch].parent))
    }

    pub(crate) fn load(&self, port: PortId) -> u32 {
        self.channels[port].load
    }

    pub(crate) fn busiest_link(&self, subnet: &Subnet) -> u32 {
        subnet.trunks().map(|port| self.load(port)).max().unwrap_or(0)
    }

    pub(crate) fn start(&mut self, subnet: &Subnet, task: Task) {
        let is_free = task.routing == Routing::Auto && subnet.rules.roots.len() == 0;
        self.keep = match task {
            Task { rebalance: true, .. } => Keep::Nothing,
            Task { inherit: true, .. } if is_free => Keep::All,
            Task { inherit: true, .. } => Keep::Allowed,
            _ => self.keep.max(Keep::Allowed),
        };
        self.withdrawal = Withdrawal::None;
        (self.task, self.step) = (Task { inherit: task.inherit && !task.rebalance, ..task }, Step::Choose);
    }

    /// Does about one search of the switches for each LID of one switch.
    pub(crate) fn step(&mut self, subnet: &mut Subnet, report: &mut dyn FnMut(Event)) -> Progress {
        let last_block = subnet.top_lid / 64;
        self.step = match self.step {
            Step::Choose => self.choose(subnet, report),
            Step::FindTorus(attempt) => self.try_torus(subnet, attempt, report),
            Step::FindRoot(index) => match subnet.live.nth(index) {
                Some(switch) => {
                    self.weigh_root(subnet, switch);
                    Step::FindRoot(index + 1)
                }
                None => self.prepare(subnet, self.engine),
            },
            Step::Clear(block) if block > last_block => {
                self.task.inherit = false;
                Step::Route(if self.keep > Keep::Allowed { Round::Inherit } else { Round::Keep }, 0)
            }
            Step::Clear(block) => {
                self.clear(subnet, block);
                Step::Clear(block + 1)
            }
            Step::Route(round, index) if index == subnet.live.len() => match round {
                Round::Inherit => Step::Route(Round::Keep, 0),
                Round::Keep => Step::Route(Round::Add, 0),
                Round::Add if self.is_overloaded(subnet) => Step::Route(Round::Spread(1), 0),
                Round::Spread(count @ ..SPREADINGS) if core::mem::take(&mut self.has_spread) => {
                    Step::Route(Round::Spread(count + 1), 0)
                }
                Round::Add | Round::Spread(_) => Step::Route(Round::Late, 0),
                Round::Late => Step::Check(0),
            },
            Step::Route(round, index) => {
                let target = subnet.live[index];
                self.route_to(subnet, target, round);
                Step::Route(round, index + 1)
            }
            Step::Check(block) => {
                let reaches_all = self.note_turns(subnet, block);
                if block == last_block || !reaches_all {
                    return self.judge(subnet, reaches_all, report);
                }
                Step::Check(block + 1)
            }
            Step::FindTree(attempt) if attempt == subnet.live.len().min(TREES) => self.keep_less(subnet),
            Step::FindTree(attempt) => {
                let index = (self.tree_root + attempt) % subnet.live.len();
                self.span_routes(subnet, subnet.live[index]);
                if !self.has_credit_loop(subnet, true) {
                    self.tree_root = index;
                    return self.plan_change(subnet);
                }
                Step::FindTree(attempt + 1)
            }
            Step::Withdraw(block) if block > last_block && self.withdrawal == Withdrawal::All => {
                return self.finish(subnet);
            }
            Step::Withdraw(block) if block > last_block => {
                self.clear_turns(subnet);
                Step::Check(0)
            }
            Step::Withdraw(block) => {
                self.withdraw(subnet, block);
                Step::Withdraw(block + 1)
            }
            Step::CheckMixture(block) if block > last_block => {
                if !self.has_credit_loop(subnet, true) {
                    return self.finish(subnet);
                }
                self.withdrawal =
                    if self.withdrawal == Withdrawal::None { Withdrawal::Idle } else { Withdrawal::All };
                Step::Withdraw(0)
            }
            Step::CheckMixture(block) => {
                self.note_mixed_turns(subnet, block);
                Step::CheckMixture(block + 1)
            }
        };
        Progress::Working
    }

    fn choose(&mut self, subnet: &Subnet, report: &mut dyn FnMut(Event)) -> Step {
        self.sequence.clear();
        for &switch in subnet.live.all() {
            self.marks[switch] = Mark { hosts: subnet.hosts(switch).count() as u16, ..Mark::new_zeroed() };
        }
        let (is_tree, was_a_tree) = (self.is_tree(subnet), self.previous.0 == Routing::FatTree);
        match self.task.routing {
            Routing::Auto | Routing::FatTree if is_tree => self.find_root_for(Routing::FatTree),
            Routing::Auto if !was_a_tree && subnet.rules.roots.len() > 0 => {
                self.find_root_for(Routing::UpDown)
            }
            Routing::Auto if !was_a_tree => Step::FindTorus(0),
            Routing::Auto | Routing::FatTree => self.fall_back(Routing::FatTree, Fallback::NotATree, report),
            Routing::Torus => Step::FindTorus(0),
            Routing::MinHop | Routing::UpDown => self.find_root_for(self.task.routing),
        }
    }

    fn try_torus(&mut self, subnet: &mut Subnet, attempt: usize, report: &mut dyn FnMut(Event)) -> Step {
        if self.find_torus(subnet, attempt) {
            self.prepare(subnet, Routing::Torus)
        } else if attempt + 1 < torus::ATTEMPTS {
            Step::FindTorus(attempt + 1)
        } else if self.task.routing == Routing::Torus || self.previous.0 == Routing::Torus {
            self.fall_back(Routing::Torus, Fallback::NotATorus, report)
        } else {
            self.find_root_for(Routing::UpDown)
        }
    }

    fn fall_back(&mut self, from: Routing, why: Fallback, report: &mut dyn FnMut(Event)) -> Step {
        report(Event::FellBack(from, why));
        self.find_root_for(Routing::UpDown)
    }

    fn find_root_for(&mut self, engine: Routing) -> Step {
        (self.engine, self.root) = (engine, (u64::MAX, 0));
        Step::FindRoot(0)
    }

    fn prepare(&mut self, subnet: &mut Subnet, engine: Routing) -> Step {
        let marks = subnet.live.all().iter().map(|&switch| &self.marks[switch]);
        let leaves = marks.map(|mark| usize::from(mark.hosts > 0) + usize::from(mark.is_leaf.get())).sum();
        let lanes = engine == Routing::Torus && self.task.may_use_lanes;
        // The routes from a switch that had no hosts were never balanced.
        let has_grown =
            leaves > self.previous.1 && (engine == Routing::FatTree || self.keep <= Keep::Allowed);
        if !self.task.inherit && (engine != self.previous.0 || has_grown) {
            self.keep = Keep::Nothing;
        } else if lanes {
            self.keep = self.keep.min(Keep::Allowed);
        }
        (self.engine, self.previous, self.lanes.0) = (engine, (engine, leaves), lanes);
        for id in subnet.node_ids() {
            let is_routed =
                if self.task.inherit { self.was_routed(subnet, id) } else { subnet.nodes[id].routed.get() };
            let node = &mut subnet.nodes[id];
            node.routed.set(is_routed && self.keep != Keep::Nothing);
            node.rerouted.set(false);
            node.inherited.set(false);
        }
        for port in subnet.live.all().iter().flat_map(|&switch| subnet.ports_of(subnet.switches[switch].node))
        {
            self.channels[port] = Channel::new_zeroed();
        }
        self.clear_turns(subnet);
        if engine == Routing::Torus {
            self.span_torus(subnet);
        } else {
            self.rank(subnet);
        }
        Step::Clear(0)
    }

    /// Empties the entries of the block that do not lead to a node.
    fn clear(&mut self, subnet: &Subnet, block: u16) {
        let is_kept = |lid| subnet.with_lid(lid).is_some_and(|id| subnet.nodes[id].routed.get());
        let emptied: [u8; 64] =
            core::array::from_fn(|at| if is_kept(block * 64 + at as u16) { 0 } else { NO_PORT });
        for &switch in subnet.live.all() {
            let index = self.block_index(switch, block);
            if self.task.inherit {
                self.blocks[index] = *self.former(subnet, switch, block);
            }
            self.blocks[index].iter_mut().zip(emptied).for_each(|(entry, emptied)| *entry |= emptied);
        }
    }

    /// Routes to those nodes at a switch whose round it is.
    fn route_to(&mut self, subnet: &mut Subnet, target: SwitchId, round: Round) {
        let late =
            if self.engine == Routing::FatTree { self.first_late_port(subnet, target) } else { PortId::MAX };
        let (own, mut has_offered) = (subnet.switches[target], false);
        for port in subnet.sockets(target).chain([own.port]) {
            let id = if port == own.port { own.node } else { subnet.peer_node(port) };
            let node = &subnet.nodes[id];
            let (is_host, is_routed) = (node.switch == 0, node.routed.get());
            let is_due = match round {
                Round::Inherit if is_host => is_routed || self.keep == Keep::Shared,
                Round::Inherit => is_routed && self.keep > Keep::Hosts,
                Round::Keep => port < late && is_routed,
                Round::Add => port < late && !is_routed,
                Round::Spread(_) => port < late && is_host && (!is_routed || node.rerouted.get()),
                Round::Late => port >= late,
            };
            if !is_due || node.lid == 0 || node.inherited.get() || !is_host && port != own.port {
                continue;
            }
            if round == Round::Inherit && !is_routed {
                self.share_routes(subnet, own.node, id);
            }
            let number = subnet.ports[port].number;
            subnet.lids(id).for_each(|lid| self.set_entry(target, lid, number));
            if round == Round::Inherit {
                let is_sound = self.inherit(subnet, target, id);
                subnet.nodes[id].inherited.set(is_sound);
                continue;
            }
            // With lanes, the way round a ring depends on the host.
            if !core::mem::replace(&mut has_offered, true) || self.lanes.0 {
                match self.engine {
                    Routing::Torus => self.offer_dimension_order(subnet, target, number),
                    Routing::MinHop => self.offer_shortest(subnet, target),
                    _ => self.offer_up_down(subnet, target),
                }
            }
            if let Round::Spread(_) = round {
                self.spread(subnet, id);
            } else if self.balance(subnet, target, id) {
                subnet.nodes[id].rerouted.set(true);
            }
        }
    }

    fn judge(&mut self, subnet: &mut Subnet, reaches_all: bool, report: &mut dyn FnMut(Event)) -> Progress {
        if reaches_all && !self.has_credit_loop(subnet, true) {
            return self.plan_change(subnet);
        } else if self.keep > Keep::Allowed {
            let may_be_sound = reaches_all && !self.has_credit_loop(subnet, false);
            self.step = if may_be_sound { Step::FindTree(0) } else { self.keep_less(subnet) };
        } else if matches!(self.engine, Routing::FatTree | Routing::Torus) {
            self.step = self.fall_back(self.engine, Fallback::FailedCheck, report);
        } else {
            report(Event::Problem(Problem::CreditLoop(self.engine)));
            if self.engine == Routing::MinHop && reaches_all {
                return self.finish(subnet);
            }
            self.previous.0 = Routing::Auto;
            return Progress::Unsafe;
        }
        Progress::Working
    }

    fn keep_less(&mut self, subnet: &mut Subnet) -> Step {
        self.keep = match self.keep {
            Keep::All => Keep::Shared,
            Keep::Shared => Keep::Hosts,
            _ => Keep::Allowed,
        };
        self.prepare(subnet, self.engine)
    }

    /// The tables are sound. What is left is how to get to them from the former ones.
    fn plan_change(&mut self, subnet: &mut Subnet) -> Progress {
        if !self.changes_routes(subnet) {
            return self.finish(subnet);
        } else if self.lanes.0 == self.lanes.1 {
            self.step = Step::CheckMixture(0);
        } else {
            // The check cannot follow lane tables that change.
            (self.withdrawal, self.step) = (Withdrawal::All, Step::Withdraw(0));
        }
        Progress::Working
    }

    fn finish(&mut self, subnet: &mut Subnet) -> Progress {
        let moves_lanes = self.lanes.0 != self.lanes.1 || self.lanes.0 && self.keep == Keep::Nothing;
        self.lanes.1 = self.lanes.0;
        for node in subnet.nodes.all_mut() {
            node.routed = node.present;
            node.current.set(node.current.get() && !(moves_lanes && node.switch != 0));
        }
        let root = self.root.1;
        self.search(subnet, |switch, _| switch == root, |port, _, to| to.parent == subnet.ports[port].peer);
        Progress::Ready(self.withdrawal)
    }
}
