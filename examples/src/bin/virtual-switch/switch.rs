//! A DPU's virtual switch, which joins the host to a VXLAN network. It needs no `std` and no heap.
//!
//! A flow's first packet misses in the FDB and comes here. The switch forwards it, and adds a rule, so that the card
//! forwards the rest alone. A rule that has been idle for a while is dropped. All but IPv4 stays in software.

use core::net::Ipv4Addr;
use core::time::Duration;

use heapless::index_map::FnvIndexMap;
use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::eswitch::{SwitchConfig, Tunnel, Vxlan};
use mlx_core::ethernet::{
    Destination, Filter, ReceiveConfig, ReceiveQueue, Rule, RuleHandle, SendConfig, SendQueue,
};
use mlx_core::hal::Hal;
use mlx_core::{Device, Error, Event, MacAddress, Vport};

use super::packets::{self, Flow};

/// The port's MTU: the host's 1500, with room for the tunnel's headers.
pub(crate) const MTU: usize = 1550;
pub(crate) const MOST_FLOWS: usize = 256;
pub(crate) const POOL: PoolConfig = PoolConfig::new(512);
pub(crate) const BURST: usize = 16;
pub(crate) const RECEIVE: ReceiveConfig<'_> = ReceiveConfig::new().depth(128);
pub(crate) const SEND: SendConfig<'_> = SendConfig::new().depth(64);

/// The tunnel, whose two ends are on one link.
#[derive(Clone, Copy)]
pub(crate) struct Overlay {
    pub(crate) vni: u32,
    pub(crate) local: Ipv4Addr,
    pub(crate) remote: Ipv4Addr,
    /// How long a flow may be idle.
    pub(crate) timeout: Duration,
}

/// A flow that has ended, and who forwarded its packets.
pub(crate) struct Ended {
    pub(crate) flow: Flow,
    pub(crate) in_software: u64,
    pub(crate) in_card: u64,
}

pub(crate) struct VirtualSwitch<H: Hal> {
    overlay: Overlay,
    missed: ReceiveQueue<H>,
    arrivals: Burst,
    to_host: Exit<H>,
    to_wire: Exit<H>,
    /// Once ARP has found the far end.
    tunnel: Option<(Vxlan, Tunnel)>,
    /// Each flow's rule, and how many of its packets came here.
    flows: FnvIndexMap<Flow, (RuleHandle, u64), MOST_FLOWS>,
    next_chores: Duration,
}

/// A send queue that leads to one vport.
struct Exit<H: Hal>(SendQueue<H>, Burst);

impl<H: Hal> Exit<H> {
    /// Like any switch, it drops a frame that is too long or finds no room.
    fn send(&mut self, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        let Self(queue, burst) = self;
        let length = header.len() + payload.len();
        if let Some(mut frame) = (length <= MTU + 14).then(|| burst.add(length).ok()).flatten() {
            let (start, rest) = frame.head_mut().split_at_mut(header.len());
            start.copy_from_slice(header);
            rest.copy_from_slice(payload);
        }
        queue.send(burst)?;
        burst.clear();
        Ok(())
    }
}

impl<H: Hal> VirtualSwitch<H> {
    /// Takes the e-switch over, and lets the host start.
    pub(crate) async fn start(device: &mut Device<H>, overlay: Overlay) -> Result<Self, Error> {
        let pool = device.create_pool(POOL)?;
        let missed = device.create_receive_queue(&pool, RECEIVE).await?;
        // The port must let in the frames for this end's own address.
        device.steer(Destination::DROP, Filter::new()).await?;
        device.start_switch(SwitchConfig::new().representors(&missed)).await?;
        let mut exit = async |vport| {
            let queue = device.create_send_queue(&pool, SEND).await?;
            device.send_to(&queue, vport).await?;
            Ok::<_, Error>(Exit(queue, pool.burst(1)?))
        };
        let (to_host, to_wire) = (exit(Vport::HOST).await?, exit(Vport::UPLINK).await?);
        let (arrivals, flows) = (pool.burst(BURST)?, FnvIndexMap::new());
        Ok(Self {
            overlay,
            missed,
            arrivals,
            to_host,
            to_wire,
            tunnel: None,
            flows,
            next_chores: Duration::ZERO,
        })
    }

    /// Does what there is to do, and says whether frames had arrived. Call it every millisecond or so.
    pub(crate) async fn turn(
        &mut self,
        device: &mut Device<H>,
        ended: impl FnMut(Ended),
    ) -> Result<bool, Error> {
        while let Some(event) = device.poll() {
            match event {
                Event::SwitchChanged => device.follow_switch().await?,
                Event::DeviceFailed(error) => return Err(error),
                _ => {}
            }
        }
        if device.hal().now() >= self.next_chores {
            self.next_chores = device.hal().now() + Duration::from_millis(500);
            self.do_chores(device, ended).await?;
        }
        let count = self.missed.receive(&mut self.arrivals)?;
        while let Some(packet) = self.arrivals.take(0) {
            let frame = packet.frame();
            match Vport::of_tag(frame.info().tag()) {
                Some(Vport::HOST) => self.take_from_host(device, frame.head()).await?,
                Some(Vport::UPLINK) => self.take_from_wire(device, frame.head()).await?,
                _ => {}
            }
        }
        Ok(count != 0)
    }

    async fn take_from_host(&mut self, device: &mut Device<H>, frame: &[u8]) -> Result<(), Error> {
        let Some((vxlan, _)) = self.tunnel else { return Ok(()) };
        // The rule comes first, so that it is in force before the answer can cause a second packet.
        self.offload(device, Flow::of(frame, true)).await?;
        self.to_wire.send(vxlan.header(frame.len(), &mut [0; _])?, frame)
    }

    async fn take_from_wire(&mut self, device: &mut Device<H>, frame: &[u8]) -> Result<(), Error> {
        let (Overlay { vni, local, remote, .. }, own) = (self.overlay, device.info().mac);
        if let Some(inner) = packets::inner_frame(frame, vni, remote, local) {
            self.offload(device, Flow::of(inner, false)).await?;
            return self.to_host.send(&[], inner);
        }
        let Some((sender, is_question)) = packets::arp_to(frame, local) else { return Ok(()) };
        if sender.1 == remote && self.tunnel.is_none() {
            let vxlan = Vxlan::new(vni, (own, local), sender);
            self.tunnel = Some((vxlan, device.create_tunnel(vxlan).await?));
        }
        if is_question { self.to_wire.send(&packets::arp(false, (own, local), sender), &[]) } else { Ok(()) }
    }

    async fn offload(&mut self, device: &mut Device<H>, flow: Option<Flow>) -> Result<(), Error> {
        let (Some(flow), Overlay { vni, local, remote, .. }) = (flow, self.overlay) else { return Ok(()) };
        // It was on its way here before the rule was in force.
        if let Some((_, in_software)) = self.flows.get_mut(&flow) {
            *in_software += 1;
            return Ok(());
        }
        let mut headers = Rule::new().untagged().fragments(false).protocol(flow.protocol);
        headers = headers.source_ip(flow.source, 32).destination_ip(flow.destination, 32);
        if let Some([source, destination]) = flow.ports {
            headers = headers.source_port(source).destination_port(destination);
        }
        let rule = match &self.tunnel {
            _ if self.flows.is_full() => return Ok(()),
            _ if !flow.is_from_host => {
                let outer =
                    Rule::new().source_vport(Vport::UPLINK).source_ip(remote, 32).destination_ip(local, 32);
                device
                    .add_rule(Vport::HOST, outer.vni(vni).inner(headers).decapsulate().counted(true))
                    .await?
            }
            Some((_, tunnel)) => {
                device.add_rule(tunnel, headers.source_vport(Vport::HOST).counted(true)).await?
            }
            None => return Ok(()),
        };
        let _there_is_room = self.flows.insert(flow, (rule, 1));
        Ok(())
    }

    /// Looks for the far end, and ages flows out.
    async fn do_chores(&mut self, device: &mut Device<H>, mut ended: impl FnMut(Ended)) -> Result<(), Error> {
        let Overlay { local, remote, timeout, .. } = self.overlay;
        if self.tunnel.is_none() {
            self.to_wire.send(
                &packets::arp(true, (device.info().mac, local), (MacAddress::BROADCAST, remote)),
                &[],
            )?;
        }
        device.refresh_rule_counters().await?;
        // Dropping a handle removes its rule.
        self.flows.retain(|&flow, (rule, in_software)| {
            let Some(activity) = device.rule_activity(rule).ok().filter(|it| it.idle >= timeout) else {
                return true;
            };
            ended(Ended { flow, in_software: *in_software, in_card: activity.counters.frames });
            false
        });
        Ok(())
    }
}
