//! Surviving a failing card. The tests share one rig, which has one of everything.

mod choices;
mod connections;
mod firmware;
mod management;
pub(crate) mod panics;
mod queues;
mod rdma;
mod sweep;
mod transport;

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use etherparse::PacketBuilder;
use mlx_core::dma::{Burst, Pool, PoolConfig};
use mlx_core::ethernet::{
    Destination, Filter, ReceiveConfig, ReceiveQueue, RssConfig, RssGroup, Rule, RuleHandle, SendConfig,
    SendQueue,
};
use mlx_core::port::{Fec, FlowControl, Speed, SpeedChoice};
use mlx_core::regs::init::HealthSyndrome;
use mlx_core::{
    CompletionConfig, CompletionQueue, Config, Device, Error, Event, EventQueue, EventQueueConfig,
    MacAddress, Moderation,
};
use mlx_sim::{Card, Fault, Options, Profile, SimHal};

use crate::bench_top::{On, assert_clean, bytes, frame_to, small};

const CRASH: Fault = Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR);
const STATION: [u8; 6] = [2, 0, 0, 0, 0, 0x10];
/// At the rig's MTU, a frame takes three of these.
const POOL: PoolConfig = PoolConfig::new(768).buffer_size(1024);
/// The UDP ports that the rules take.
const COUNTED: u16 = 7;
const DROPPED: u16 = 8;

/// No number from before a reset is right after it.
fn options() -> Options {
    small().renumbering(true)
}

fn config() -> Config {
    Config::new().recoverable().command_timeout(Duration::from_millis(300))
}

fn udp(port: u16) -> Vec<u8> {
    let headers =
        PacketBuilder::ethernet2([2; 6], STATION).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(1, port);
    let mut frame = Vec::new();
    headers.write(&mut frame, &[0x5a; 30]).unwrap();
    frame
}

/// Long enough for a late card to send.
async fn pause(card: &Card) {
    let end = card.now() + Duration::from_micros(100);
    poll_fn(|_| if card.now() < end { Poll::Pending } else { Poll::Ready(()) }).await
}

fn events(device: &mut Device<SimHal>) -> Vec<Event> {
    std::iter::from_fn(|| device.poll()).collect()
}

/// Polls until the device has failed, and returns the cause.
fn await_failure(card: &Card, device: &mut Device<SimHal>) -> Error {
    let failure = (0..100).find_map(|_| {
        card.advance(Duration::from_millis(101));
        events(device).into_iter().find_map(|event| match event {
            Event::DeviceFailed(cause) => Some(cause),
            _ => None,
        })
    });
    failure.expect("no failure was noticed within ten seconds")
}

/// A feature that is added to [`Queues::create`] and [`Queues::carry_traffic`] is swept and recovered too.
struct Queues {
    card: Card,
    events: EventQueue,
    hub: CompletionQueue<SimHal>,
    tx: SendQueue<SimHal>,
    /// Frames that are not IP go to the first, and the group's table sends the rest to the second.
    rx: [ReceiveQueue<SimHal>; 2],
    /// The members of `hub`. The receive queue has two inputs.
    shared_tx: SendQueue<SimHal>,
    shared_rx: ReceiveQueue<SimHal>,
    group: RssGroup,
    rules: [RuleHandle; 2],
    burst: Burst,
}

impl Queues {
    async fn create(card: &Card, device: &mut Device<SimHal>, pool: &Pool) -> Result<Self, Error> {
        let (send, receive) = (SendConfig::new().depth(64), ReceiveConfig::new().depth(64));
        device.set_mtu(3000).await?;
        let events = device.create_event_queue(EventQueueConfig::new(1)).await?;
        let hub = device.create_completion_queue(CompletionConfig::new(2, 64).notify(&events)).await?;
        let tx = device.create_send_queue(pool, send.priority(3)).await?;
        let rx = [
            device.create_receive_queue(pool, receive.notify(&events)).await?,
            device.create_receive_queue(pool, receive.mtu(1500)).await?,
        ];
        let shared_tx = device.create_send_queue(pool, send.share(&hub)).await?;
        let shared_rx = device.create_shared_receive_queue(pool, receive.share(&hub), 2).await?;

        let mut group = device.create_rss_group(&rx, RssConfig::new().table(&[0])).await?;
        device.configure_rss(&mut group, RssConfig::new().table(&[1])).await?;
        let listed = Filter::new().unicast(&[MacAddress(STATION)]);
        device.steer(&rx[1], listed).await?;
        let to_port = |port| Rule::new().udp().destination_port(port);
        let rules = [
            device.add_rule(shared_rx.input(1).unwrap(), to_port(COUNTED).counted(true)).await?,
            device.add_rule(Destination::DROP, to_port(DROPPED).priority(1)).await?,
        ];
        device.steer(&group, listed.vlans(&[5])).await?;

        device.add_vxlan_port(4789).await?;
        device.set_moderation(hub.id(), Moderation { completions: 9, microseconds: 50 }).await?;
        device.set_port_enabled(true).await?;
        device.set_speed(SpeedChoice::Forced(Speed::Gbps25)).await?;
        device.set_fec(Some(Fec::Firecode)).await?;
        device.set_flow_control(FlowControl::Priority { send: 8, obey: 8 }).await?;
        device.set_loopback(true).await?;
        let (card, burst) = (card.clone(), pool.burst(8)?);
        Ok(Self { card, events, hub, tx, rx, shared_tx, shared_rx, group, rules, burst })
    }

    async fn recover(&mut self, device: &mut Device<SimHal>) -> Result<(), Error> {
        self.tx.recover(device).await?;
        for rx in &mut self.rx {
            rx.recover(device).await?;
        }
        self.shared_tx.recover_shared(device, &mut self.hub).await?;
        self.shared_rx.recover_shared(device, &mut self.hub).await?;
        self.events.recover(device)
    }

    /// What has arrived on each receive queue.
    fn arrivals(&mut self) -> Result<Vec<Vec<Vec<u8>>>, Error> {
        self.hub.poll()?.for_each(drop);
        let queues = self.rx.iter_mut().chain([&mut self.shared_rx]);
        let take = |queue: &mut ReceiveQueue<SimHal>| {
            queue.receive(&mut self.burst)?;
            let frames = self.burst.iter().map(bytes).collect();
            self.burst.clear();
            Ok(frames)
        };
        queues.map(take).collect()
    }

    fn send(&mut self, shared: bool, frames: &[&[u8]]) -> Result<(), Error> {
        frames.iter().try_for_each(|frame| self.burst.push(frame))?;
        let sent = if shared { &mut self.shared_tx } else { &mut self.tx }.send(&mut self.burst);
        self.burst.clear();
        assert_eq!(sent?, frames.len());
        Ok(())
    }

    /// Sends a frame down every path. It panics if one goes astray on a device that still answers.
    async fn carry_traffic(&mut self, device: &mut Device<SimHal>) -> Result<(), Error> {
        let (plain, stranger) = (frame_to(STATION, 1500, 0), frame_to([2; 6], 60, 0));
        let other_vlan = [&plain[..12], &[0x81, 0, 0, 6], &plain[12..60]].concat();
        while self.events.poll().is_some() {}
        self.rx[0].arm()?;
        self.send(false, &[&plain, &stranger, &other_vlan, &udp(9), &udp(DROPPED)])?;
        self.send(true, &[&udp(COUNTED)])?;
        pause(&self.card).await;
        let seen = (self.arrivals()?, self.events.poll());
        self.tx.reclaim(&mut self.burst)?;
        self.shared_tx.reclaim(&mut self.burst)?;

        let counted = device.rule_counters(&self.rules[0]).await?;
        assert_eq!(seen, (vec![vec![plain], vec![udp(9)], vec![udp(COUNTED)]], Some(self.rx[0].id())));
        assert!(counted.frames > 0 && self.tx.is_idle() && self.shared_tx.is_idle());
        Ok(())
    }
}

struct Rig {
    card: Card,
    device: Device<SimHal>,
    pool: Pool,
    queues: Queues,
}

impl Rig {
    fn new(options: Options) -> Self {
        let card = Card::with_options(Profile::Cx4Lx, options);
        let mut device = Device::open(card.hal(), config()).on(&card).unwrap();
        let pool = device.create_pool(POOL).unwrap();
        let queues = Queues::create(&card, &mut device, &pool).on(&card).unwrap();
        let mut rig = Self { card, device, pool, queues };
        rig.check_traffic();
        events(&mut rig.device);
        rig
    }

    #[track_caller]
    fn check_traffic(&mut self) {
        self.queues.carry_traffic(&mut self.device).on(&self.card).unwrap();
    }

    #[track_caller]
    fn recover(&mut self) {
        self.device.recover().on(&self.card).unwrap();
        self.queues.recover(&mut self.device).on(&self.card).unwrap();
    }

    #[track_caller]
    fn finish(self) {
        let Self { card, device, pool, queues } = self;
        drop(queues);
        assert_eq!(device.close().on(&card), Ok(()));
        assert_eq!(pool.available(), pool.capacity());
        drop(pool);
        assert_clean(&card);
    }
}
