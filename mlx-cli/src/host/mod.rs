//! `mlx host`: a smoltcp host on the port.

mod echo;

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx_core::Operation;
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig, SmoltcpDevice};
use mlx_core::hal::Hal;
use mlx_core::infiniband::{Ipoib, IpoibConfig};
use smoltcp::iface::{Config, Interface, PollIngressSingleResult, PollResult};
use smoltcp::phy::Device;
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, HardwareAddress, IpCidr};

use self::echo::Echo;
use crate::device_name::DeviceName;
use crate::platform::{self, Job, Platform};
use crate::port::{BURST, FRAME_OVERHEAD, Port, with_port};
use crate::{interrupt, output};

const DEPTH: usize = 1024;
/// Each takes 64 KiB in either direction. Linux sends as many at once.
const CONNECTED_DEPTH: usize = 128;
const NEIGHBOURS: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The host's IPv4 or IPv6 address and prefix length, such as 192.0.2.2/24
    #[arg(long, value_name = "CIDR", value_parser = unicast_cidr)]
    ip: IpCidr,
    /// The IP MTU, on Ethernet or with --connected [default: 1500, or 65520]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(576..))]
    mtu: Option<u16>,
    /// On InfiniBand, use IPoIB's connected mode
    #[arg(long)]
    connected: bool,
    /// On InfiniBand, the P_Key of the partition, such as 0x8002 [default: 0xffff]
    #[arg(long, value_name = "KEY", value_parser = partition_key)]
    partition: Option<u16>,
    /// Cable the model to this TAP device
    #[arg(long, value_name = "NAME")]
    pub(crate) tap: Option<String>,
}

pub(crate) fn unicast_cidr(text: &str) -> Result<IpCidr, &'static str> {
    let cidr: IpCidr =
        text.parse().map_err(|()| "expected an address and a prefix length, such as 192.0.2.2/24")?;
    if cidr.address().is_unicast() { Ok(cidr) } else { Err("a host's address must be unicast") }
}

/// Without `0x`, 8002 could be meant either way.
fn partition_key(text: &str) -> Result<u16, &'static str> {
    let key =
        text.to_ascii_lowercase().strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
    key.filter(|key| key << 1 != 0).ok_or("expected a P_Key from 0x0001 to 0x7fff, or from 0x8001 to 0xffff")
}

struct Host<'a> {
    device: DeviceName,
    arguments: &'a Arguments,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    interrupt::catch()?;
    platform::run(device, arguments.tap.as_deref(), Host { device, arguments })
}

impl Job for Host<'_> {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        with_port(hal, platform, |port| match port.device.info().is_ethernet() {
            true => self.on_ethernet(port),
            false => self.on_infiniband(port),
        })
    }
}

impl Host<'_> {
    fn on_ethernet<H: Hal>(&self, port: &mut Port<'_, H>) -> Result<()> {
        ensure!(
            !self.arguments.connected && self.arguments.partition.is_none(),
            "the port is set to Ethernet, and --connected and --partition are for InfiniBand"
        );
        let (ip, mtu) = (self.arguments.ip, usize::from(self.arguments.mtu.unwrap_or(1500)));
        port.set_mtu(mtu)?;
        port.face_the_wire()?;
        let pool = port.device.create_pool(PoolConfig::new(3 * DEPTH).buffer_size(mtu + FRAME_OVERHEAD))?;
        let send_queue =
            port.device.create_send_queue(&pool, SendConfig::new().depth(DEPTH)).wait(port.platform)?;
        // IPv6 finds its neighbours by multicast.
        let filter = Filter::new().all_multicast(matches!(ip, IpCidr::Ipv6(_)));
        let receive_queue = port.receive_queue(&pool, ReceiveConfig::new().depth(DEPTH), filter)?;
        let mut adapter = SmoltcpDevice::new(send_queue, receive_queue)?;

        output::note(format_args!("{ip} is at {} on {}", port.address, self.device.describe()));
        self.serve(&mut adapter, EthernetAddress(port.address.0).into(), |adapter, limit| {
            adapter.check()?;
            port.sleep(limit, || adapter.arm())
        })
    }

    fn on_infiniband<H: Hal>(&self, port: &mut Port<'_, H>) -> Result<()> {
        let &Arguments { ip, mtu, connected, partition, .. } = self.arguments;
        ensure!(
            connected || mtu.is_none(),
            "in IPoIB's datagram mode the subnet manager sets the MTU, so leave --mtu out or add --connected"
        );
        let mut config =
            IpoibConfig::new().depth(DEPTH).neighbours(NEIGHBOURS).partition(partition.unwrap_or(0xffff));
        if connected {
            let mtu = mtu.map_or(IpoibConfig::LARGEST_MTU, usize::from);
            config = config.connected(mtu).depth(CONNECTED_DEPTH).connections(2 * NEIGHBOURS);
        }
        let mut adapter = port.ipoib(config)?;
        ensure!(
            !self.device.is_model(),
            "this model has no subnet to be a host on; `mlx sim --card cx4-ib` serves one to a guest"
        );
        // A connection that is ending keeps its place for a while.
        let (mut management, mut told) =
            (port.management_for(if connected { 4 * NEIGHBOURS } else { 0 })?, None);
        adapter.add_address(ip.address().into(), ip.prefix_len())?;
        let mut turn = |adapter: &mut Ipoib<H>, limit| {
            port.sleep(limit, || Ok(management.arm()? | adapter.arm()?))?;
            port.serve(&mut management)?;
            adapter.serve(&mut port.device, &mut management).wait(port.platform)?;
            if let Some(error) =
                adapter.take_connection_error().filter(|&error| told.replace(error) != Some(error))
            {
                output::note(format_args!("a connection to a neighbour failed: {error}"));
            }
            Ok(())
        };

        output::note(match partition {
            Some(key) => {
                format!("waiting for a subnet manager to put the port in partition {key:#06x}, with IPoIB")
            }
            None => "waiting for a subnet manager".into(),
        });
        while adapter.mtu().is_none() {
            if interrupt::requested() {
                return Ok(());
            }
            adapter.receive()?;
            turn(&mut adapter, Duration::MAX)?;
        }
        output::note(format_args!("{ip} is at {} on {}", adapter.link_address(), self.device.describe()));
        self.serve(&mut adapter, HardwareAddress::Ip, turn)
    }

    /// Runs the stack until it is interrupted. `rest` does the link's upkeep, and may sleep for as long as it is told.
    fn serve<D: Device>(
        &self,
        adapter: &mut D,
        address: HardwareAddress,
        mut rest: impl FnMut(&mut D, Duration) -> Result<()>,
    ) -> Result<()> {
        // Peers keep real time, whatever a model's clock says.
        let start = std::time::Instant::now();
        let now = || Instant::ZERO + start.elapsed().into();
        let mut config = Config::new(address);
        config.random_seed = fastrand::u64(..);
        let mut interface = Interface::new(config, adapter, now());
        interface.update_ip_addrs(|addresses| addresses.extend([self.arguments.ip]));
        let mut echo = Echo::new()?;

        output::result("ready")?;
        while !interrupt::requested() {
            let time = now();
            interface.poll_maintenance(time);
            // A flood must not keep the host from answering, or from stopping.
            let received = (0..2 * BURST)
                .take_while(|_| {
                    interface.poll_ingress_single(time, adapter, &mut echo.sockets)
                        != PollIngressSingleResult::None
                })
                .count();
            echo.serve()?;
            while interface.poll_egress(time, adapter, &mut echo.sockets) != PollResult::None {}
            // Sending makes room, and finishes closing.
            echo.serve()?;
            let timer = interface.poll_delay(time, &echo.sockets).map_or(Duration::MAX, Duration::from);
            rest(adapter, if received == 0 { timer } else { Duration::ZERO })?;
        }
        Ok(())
    }
}
