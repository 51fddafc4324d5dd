//! Telling the card which UDP ports carry VXLAN.

use mlx_regs::offload::{AddVxlanPort, DeleteVxlanPort};

use crate::device::{Control, Id, Kind, Owner, Recovery, field};
use crate::hal::Hal;
use crate::queue::VxlanPorts;
use crate::{Device, Error};

/// The card keeps a place in its table for the standard port. Source: Linux 6.12, mlx5/core/en_main.c.
pub(crate) const STANDARD_PORT: u16 = 4789;
/// The size of that table, if the card does not tell. Source: Linux 6.12, mlx5/core/lib/vxlan.h.
const USUAL_TABLE: usize = 4;

static VXLAN_PORT: Kind = Kind::new(
    |control, it| control.run(DeleteVxlanPort::default().set_vxlan_udp_port(it.kept[0] as u16)),
    Recovery::Rebuilt(&[]),
)
.keeping(&[field::<AddVxlanPort>("vxlan_udp_port")]);

fn find(control: &Control, port: u16) -> Option<Id> {
    control.objects(&VXLAN_PORT).find(|it| it.kept[0] == port.into()).map(|it| it.id)
}

impl<H: Hal> Device<H> {
    /// Has the card read UDP to `port` as VXLAN, so that such frames can ask for
    /// [`Checksums::Tunnel`](crate::dma::Checksums::Tunnel). Adding a port twice is the same as once.
    ///
    /// A card usually takes the standard port, 4789, and three more.
    pub async fn add_vxlan_port(&mut self, port: u16) -> Result<(), Error> {
        add_port(self.ethernet().await?, port).await
    }

    /// Undoes [`add_vxlan_port`](Self::add_vxlan_port), if the port was added. Frames to it that the card has
    /// yet to send may leave without their inner checksums, and rules and RSS no longer see inside them.
    pub async fn remove_vxlan_port(&mut self, port: u16) -> Result<(), Error> {
        let control = self.ethernet().await?;
        control.function.vxlan_ports.remove(port);
        if let Some(id) = find(control, port) {
            control.discard(id);
        }
        self.settle().await
    }
}

pub(crate) async fn add_port(control: &mut Control, port: u16) -> Result<(), Error> {
    let ethernet = &control.info.ethernet;
    Error::require(ethernet.tunnel_stateless_vxlan(), "VXLAN offloads (tunnel_stateless_vxlan)")?;
    Error::require(control.info.is_physical(), "VXLAN ports, as it is virtual (vport_group_manager)")?;
    Error::check_range("a VXLAN port", port.into(), 1, u16::MAX.into())?;
    if find(control, port).is_none() {
        let table = match ethernet.max_vxlan_udp_ports() {
            0 => USUAL_TABLE,
            told => VxlanPorts::MOST.min(told.into()),
        };
        let ports = control.objects(&VXLAN_PORT).map(|it| it.kept[0] as u16).chain([port]);
        let others = ports.filter(|&port| port != STANDARD_PORT).count();
        Error::check_range("the number of VXLAN ports besides 4789", others, 0, table - 1)?;
        control.create(&VXLAN_PORT, Owner::DEVICE, AddVxlanPort::default().set_vxlan_udp_port(port)).await?;
    }
    control.function.vxlan_ports.insert(port);
    Ok(())
}
