//! Lists a directory of an NFS server, over RDMA.

use std::net::IpAddr;
use std::ops::ControlFlow;

use anyhow::Result;
use clap::Parser;
use mlx_core::{Config, Device, Operation};
use mlx_hal_linux::{PciAddress, Sleep, Vfio};
use mlx_protocols::nfs::{Client, ClientConfig, PORT};
use mlx_protocols::{Node, NodeConfig};

/// Prints the kind, size and name of each file in a directory, as the user nobody sees them.
#[derive(Parser)]
struct Arguments {
    /// The PCI address of the port
    port: PciAddress,
    /// This side's address. On InfiniBand it is that of an IPoIB interface
    #[arg(long)]
    ip: IpAddr,
    /// The server's address
    server: IpAddr,
    /// The directory, from the server's root
    path: String,
}

fn main() -> Result<()> {
    let Arguments { port, ip, server, path } = Arguments::parse();
    let mut device = Device::open(Vfio::open(port)?, Config::new()).wait(&mut Sleep)?;
    let listing = async {
        let mut node = Node::new(&mut device, NodeConfig::new(ip)).await?;
        let mut client = Client::<_, 1>::open(&mut node, ClientConfig::new((server, PORT).into())).await?;
        let (directory, _) = client.look_up(&mut node, None, path).await?;
        let listed = client.list(&mut node, &directory, |entry| {
            // A name can have any bytes, and so could control the terminal.
            let name = entry.name.escape_ascii();
            match entry.attributes {
                Some(attributes) => println!("{:?}\t{}\t{name}", attributes.kind, attributes.bytes),
                None => println!("?\t?\t{name}"),
            }
            ControlFlow::Continue(())
        });
        listed.await?;
        client.close(&mut node).await?;
        node.close().await
    };
    listing.wait(&mut Sleep)?;
    Ok(device.close().wait(&mut Sleep)?)
}
