//! Requests for every record of subnet administration, from hosts of a partitioned subnet.

#![no_main]
#![expect(dead_code, reason = "the manager's tests use the rest of their model")]

#[path = "../../mlx-fabric/tests/manager/fabric.rs"]
mod fabric;
#[path = "../../mlx-fabric/tests/manager/harness.rs"]
mod harness;
#[path = "../../mlx-fabric/tests/manager/requests.rs"]
mod requests;
#[path = "../../mlx-fabric/tests/manager/shapes.rs"]
mod shapes;

use std::mem::MaybeUninit;
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_fabric::layouts::Attribute;
use mlx_fabric::{
    Address, Capacity, Config, Manager, Member, Membership, Policy, Ports, PrefixRoute, Protection,
    broadcast_group,
};
use mlx_fuzz::kept::Kept;
use mlx_fuzz::{Patch, holds, pick};

use self::fabric::Node;
use self::harness::{Running, World};

/// Host 2 asks. It reaches the manager's host 1, the router 4 and the first switch, but not this one.
const HIDDEN: usize = 5;
const HIDDEN_GUID: u64 = 0x5ec2_e75e_c2e7_5ec2;
const PATH: u8 = 0x35;
const MULTIPATH: u8 = 0x3a;
const M_KEY: u64 = 0x6d5f_6b65_796d_5f6b;

#[derive(Arbitrary, Debug)]
struct Request {
    method: u8,
    record: u8,
    is_trusted: bool,
    mask: u64,
    /// Where in the record the GIDs of the hosts that it reaches go, in words.
    gids: [(u8, u8); 3],
    patches: Vec<Patch>,
}

const CAPACITY: Capacity = Capacity::new(4, 3, 18).partitions(64).replies(1 << 14);

/// A subnet that is up, and what it was then. Going back to that costs far less than another sweep.
struct Subnet {
    world: World,
    memory: *mut [u8],
    saved: (Box<[MaybeUninit<u8>]>, MaybeUninit<Manager<'static>>),
    nodes: Vec<Node>,
    now: Duration,
}

impl Subnet {
    fn restore(&mut self) -> &mut World {
        let (world, (bytes, manager)) = (&mut self.world, &self.saved);
        const { assert!(!std::mem::needs_drop::<Manager>()) };
        // SAFETY: a manager owns no heap, so its whole state is its own bytes and the memory that it borrows, which is
        // never freed. Both go back together, while no call has either as an argument, and only then does rustc take
        // a `&mut` to be unique. Miri's stricter models forbid this write behind the manager's borrow.
        unsafe {
            self.memory.cast::<MaybeUninit<u8>>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            world.managers[0].manager = manager.assume_init_read();
        }
        if !world.fabric.writes.is_empty() {
            world.fabric.nodes.clone_from(&self.nodes);
        }
        world.fabric.writes.clear();
        world.managers[0].events.clear();
        world.sent.clear();
        world.now = self.now;
        world
    }
}

fn subnet() -> Subnet {
    let memory = Box::into_raw(vec![0xa5; CAPACITY.bytes()].into_boxed_slice());
    // SAFETY: it is never freed. Besides the manager, only the copies below and in `restore` use it.
    let manager = Manager::new(unsafe { &mut *memory }, CAPACITY, Config::new()).unwrap();
    let mut world = World::unmanaged(shapes::two_levels(2, 1, 2));
    (world.fabric.nodes[4].is_router, world.fabric.nodes[HIDDEN].guid) = (true, HIDDEN_GUID);
    world.managers.push(Running { node: 1, manager, events: Vec::new() });
    let full = |guid| Member::new(5, Ports::Guid(guid), Membership::Full);
    let policy = Policy {
        members: Some(&[0x1000, 0x1002, 0x1004].map(full)),
        groups: &[broadcast_group(0x7fff), broadcast_group(5)],
        routers: &[PrefixRoute { prefix: 0, router: 0 }],
        ..Policy::default()
    };
    let config = Config::new().lmc(1).lanes(2).sweep_period(Duration::MAX);
    world.configure(config.management_key(M_KEY, Protection::Readable, 0), &policy);
    world.pass(3);
    let (mut bytes, mut manager) = (Box::new_uninit_slice(memory.len()), MaybeUninit::<Manager>::uninit());
    // SAFETY: each place is as long as what is copied, and an untyped copy may read padding. For the manager's borrow,
    // see `restore`.
    unsafe {
        bytes.as_mut_ptr().copy_from_nonoverlapping(memory.cast(), memory.len());
        manager.as_mut_ptr().copy_from_nonoverlapping(&world.managers[0].manager, 1);
    }
    Subnet { memory, saved: (bytes, manager), nodes: world.fabric.nodes.clone(), now: world.now, world }
}

thread_local! {
    static SUBNET: Kept<(), Subnet> = Kept::default();
}

fuzz_target!(|input: Vec<Request>| SUBNET.with(|kept| kept.with((), subnet, |it| run(it.restore(), input))));

fn run(world: &mut World, input: Vec<Request>) {
    let mut has_searched = false;
    // Enough to make a record, change or delete it, and then ask for it.
    for Request { method, record, is_trusted, mask, gids, patches } in input.into_iter().take(3) {
        let attribute = Attribute(pick(&requests::RECORDS, record).into());
        let mut mad = requests::request(pick(&[1, 0x12, 2, 0x15, 0x14, 0x86], method), attribute, mask, &[]);
        mad[43] = is_trusted.into();
        for (word, host) in gids.map(|(word, host)| (56 + 8 * usize::from(word % 24), pick(&[1, 2, 4], host)))
        {
            mad[word..word + 16].copy_from_slice(&requests::gid(world, host));
        }
        patches.into_iter().for_each(|patch| patch.apply(&mut mad[16..]));
        // A search for paths costs as much as many other requests, and changes no record, so one is enough. The kinds
        // of RMPP after data only steer its answer.
        if [PATH, MULTIPATH].contains(&mad[17]) && mad[25] <= 1 && std::mem::replace(&mut has_searched, true)
        {
            continue;
        }
        world.deliver(Address::new(world.fabric.nodes[2].lid(), 1), mad);
        world.run(Duration::from_millis(1), |_| false);
        let secrets = [HIDDEN_GUID, M_KEY];
        // A fuzzer that guesses a secret may store it, and get it back.
        if secrets.iter().any(|&secret| holds(&mad, secret)) {
            break;
        }
        for (_, reply) in world.sent.drain(..) {
            assert!(!secrets.iter().any(|&secret| holds(&reply, secret)), "{reply:x?}");
        }
    }
    // Transfers that nobody acknowledges end.
    world.pass(3);
}
