//! A barrier and then a broadcast among eight nodes, which their cards carry out alone (CORE-Direct).
//!
//! The nodes are the corners of a cube, with a connection along each edge. Each posts all its work at once. Its
//! conductor, a queue pair that sends nothing, then lets each message go when those before it have arrived.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use mlx_core::infiniband::ManagementConfig;
use mlx_core::infiniband::fabric::{self, Capacity, Manager};
use mlx_core::rdma::{
    Access, AddressConfig, Domain, Idle, LocalAddress, Memory, MemoryRegion, QueuePair, QueuePairConfig,
    Reliable, Request, SharedCompletionConfig, SharedCompletionQueue, Step,
};
use mlx_core::{Config, Device, Error, Operation};
use mlx_examples::check_model;
use mlx_examples::rdma::pattern;
use mlx_sim::{Card, Fabric, Options, Profile, SimHal};

const ROUNDS: usize = 3;
const NODES: usize = 1 << ROUNDS;
/// The id of the step that ends the barrier.
const BARRIER: u64 = 1;

/// Runs a barrier and a broadcast among eight modelled nodes on one InfiniBand switch.
#[derive(Parser)]
struct Arguments {
    /// The bytes to broadcast
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=1 << 24))]
    size: u32,
}

struct Node {
    rank: usize,
    card: Card,
    device: Device<SimHal>,
    domain: Domain,
    address: LocalAddress,
    conductor: QueuePair<SimHal, Reliable>,
    /// By round, the connection to the node whose rank differs in that bit.
    edges: Vec<Edge>,
    memory: Memory,
    region: MemoryRegion,
}

struct Edge {
    pair: QueuePair<SimHal, Reliable>,
    /// Only this edge's receives complete here, so its count is that of the messages.
    arrivals: SharedCompletionQueue<SimHal>,
    expected: u32,
}

impl Node {
    /// In each round a node tells its neighbour that it is here, and waits to be told the same.
    fn post_barrier(&mut self) -> Result<()> {
        for (round, edge) in self.edges.iter_mut().enumerate() {
            edge.pair.receive(0, &[])?;
            edge.pair.post(Request::send(b"").signalled(false))?;
            edge.expected += 1;
            self.conductor.conduct(Step::enable_sends(&mut edge.pair).signalled(false))?;
            let wait = Step::wait(&edge.arrivals, edge.expected);
            self.conductor.conduct(wait.id(BARRIER).signalled(round + 1 == ROUNDS))?;
        }
        Ok(())
    }

    /// In each round the nodes that have the text, at first only node 0, pass it on to as many again.
    fn post_broadcast(&mut self) -> Result<()> {
        let text = self.region.span(0, self.memory.len())?;
        for (round, edge) in self.edges.iter_mut().enumerate() {
            if self.rank >> round == 0 {
                edge.pair.post(Request::send(text).signalled(false))?;
                self.conductor.conduct(Step::enable_sends(&mut edge.pair).signalled(false))?;
            } else if self.rank >> round == 1 {
                edge.pair.receive(0, text)?;
                edge.expected += 1;
                self.conductor.conduct(Step::wait(&edge.arrivals, edge.expected).signalled(false))?;
            }
        }
        Ok(())
    }

    fn has_passed_barrier(&mut self) -> Result<bool> {
        Ok(self.conductor.poll()?.map(|end| end.outcome.map(|_| end.id)).transpose()? == Some(BARRIER))
    }

    /// A receive that fails ends a wait too, so each must be looked at.
    fn text(&mut self) -> Result<Vec<u8>> {
        for edge in &self.edges {
            for _ in 0..edge.expected {
                edge.arrivals.poll()?.context("a message is missing")?.outcome?;
            }
        }
        let mut text = vec![0; self.memory.len()];
        self.memory.read(0, &mut text)?;
        Ok(text)
    }
}

fn main() -> Result<()> {
    let size = Arguments::parse().size as usize;
    println!("These are models of {}. No real card has been seen to do this.", Profile::Cx4Infiniband);
    let (switches, mut nodes) = (Fabric::new(), Vec::new());
    for (rank, (card, device)) in bring_up(&switches)?.into_iter().enumerate() {
        nodes.push(create_node(rank, card, device, size)?);
    }
    connect(&mut nodes)?;
    nodes[0].memory.write(0, &pattern(size, 0))?;

    for late in [false, true] {
        for node in nodes.iter_mut().filter(|node| (node.rank == NODES - 1) == late) {
            node.post_barrier()?;
            node.post_broadcast()?;
        }
        // No driver is called here: only the cards work.
        for _ in 0..1000 {
            nodes.iter().for_each(|node| node.card.advance(Duration::from_micros(10)));
        }
        let passed =
            nodes.iter_mut().map(|node| node.has_passed_barrier().map(usize::from)).sum::<Result<usize>>()?;
        println!("{} nodes have entered the barrier, and {passed} have left it", NODES - usize::from(!late));
        ensure!(passed == if late { NODES } else { 0 }, "the barrier is broken");
    }
    for node in &mut nodes {
        ensure!(node.text()? == pattern(size, 0), "node {} has another text", node.rank);
    }
    println!("{NODES} nodes have the {size} bytes of the broadcast, verified");
    nodes.into_iter().try_for_each(|Node { card, device, .. }| {
        device.close().wait(&mut card.delay())?;
        check_model(&card)
    })
}

/// Cards on one switch, which a subnet manager on the first has made active.
fn bring_up(switches: &Fabric) -> Result<Vec<(Card, Device<SimHal>)>> {
    const CAPACITY: Capacity = Capacity::new(NODES, 1, NODES as u8);
    let mut hosts = Vec::new();
    for port in switches.add_switch(NODES as u8) {
        let card = Card::with_options(Profile::Cx4Infiniband, Options::new().subnet_managed(false));
        switches.attach(&card, port);
        let mut device = Device::open(card.hal(), Config::new()).wait(&mut card.delay())?;
        let management = device.create_management(ManagementConfig::infiniband()).wait(&mut card.delay())?;
        hosts.push((card, device, management));
    }
    let mut memory = vec![0; CAPACITY.bytes()];
    let mut manager = Manager::new(&mut memory, CAPACITY, fabric::Config::new())?;
    for _ in 0..60_000 {
        for (card, device, management) in &mut hosts {
            management.serve(device).wait(&mut card.delay())?;
            card.advance(Duration::from_millis(1));
        }
        let (card, _, management) = &mut hosts[0];
        manager.step(management, card.now(), drop)?;
        if hosts.iter().all(|(.., management)| management.is_active()) {
            return Ok(hosts.into_iter().map(|(card, device, _)| (card, device)).collect());
        }
    }
    bail!("the subnet did not come up")
}

fn create_node(rank: usize, card: Card, mut device: Device<SimHal>, size: usize) -> Result<Node> {
    let delay = &mut card.delay();
    let domain = device.create_domain().wait(delay)?;
    let address = device.create_address(AddressConfig::Infiniband).wait(delay)?;
    let memory = device.create_memory(size)?;
    let region = device.register(&domain, &[memory.whole()], Access::LOCAL_WRITE).wait(delay)?;
    let idle =
        device.create_queue_pair(&domain, &address, QueuePairConfig::reliable().conductor()).wait(delay)?;
    let itself = idle.endpoint();
    let conductor = device.connect(idle, itself).wait(delay).map_err(Error::from)?;
    Ok(Node { rank, card, device, domain, address, conductor, edges: Vec::new(), memory, region })
}

fn connect(nodes: &mut [Node]) -> Result<()> {
    type End = (QueuePair<SimHal, Reliable, Idle>, SharedCompletionQueue<SimHal>);
    let create = |Node { card, device, domain, address, .. }: &mut Node| -> Result<End> {
        let arrivals =
            device.create_shared_completions(SharedCompletionConfig::new(0, 2)).wait(&mut card.delay())?;
        // A neighbour may send long before this node has posted its receives.
        let config =
            QueuePairConfig::reliable().managed_sends().receiver_retries(None).receiver_delay(Duration::ZERO);
        let config = config.receive_depth(2).receives_complete_on(&arrivals);
        Ok((device.create_queue_pair(domain, address, config).wait(&mut card.delay())?, arrivals))
    };
    for round in 0..ROUNDS {
        let ends = nodes.iter_mut().map(create).collect::<Result<Vec<_>>>()?;
        let endpoints: Vec<_> = ends.iter().map(|(idle, _)| idle.endpoint()).collect();
        for (node, (idle, arrivals)) in nodes.iter_mut().zip(ends) {
            let connecting = node.device.connect(idle, endpoints[node.rank ^ 1 << round]);
            let pair = connecting.wait(&mut node.card.delay()).map_err(Error::from)?;
            node.edges.push(Edge { pair, arrivals, expected: 0 });
        }
    }
    Ok(())
}
