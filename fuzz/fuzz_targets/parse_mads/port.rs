//! The port's management with its exchanges under way.

use std::time::Duration;

use mlx_core::infiniband::fabric::Mad;
use mlx_core::infiniband::{
    ConnectConfig, Group, Listener, Management, ManagementConfig, Membership, Offer, Query, Route,
};
use mlx_core::rdma::{AddressConfig, Gid};
use mlx_core::regs::connection::{ConnectRequest, LoadAlternatePath};
use mlx_core::{Device, Operation};
use mlx_fuzz::direct::Stage;
use mlx_fuzz::lanes::Lanes;
use mlx_interposer::{Frozen, Interposer};
use mlx_sim::Profile;
use zerocopy::FromBytes;

/// The LIDs of the model's subnet manager, and of the peer.
pub const MANAGER: u16 = 1;
pub const PEER: u16 = 0xb000;
pub const SERVICE: u64 = 1;
pub const OWN_PAIR: u32 = 9;

pub struct Port {
    pub device: Device<Interposer>,
    pub management: Management<Interposer>,
    pub path: Query<Route>,
    pub group: Query<Group>,
    pub lanes: Lanes,
}

/// What the port has sent before each input, and what the peer would in its place.
pub struct Sent {
    pub request: Mad,
    pub look_up: Mad,
    pub path: Mad,
    pub group: Mad,
    pub turned_request: Mad,
    pub proposal: LoadAlternatePath,
}

impl Port {
    pub fn start() -> (Frozen<Self>, Sent) {
        let (stage, mut device) = Stage::start(Profile::Cx4Infiniband);
        let delay = &mut stage.card.delay();
        let config = ManagementConfig::infiniband().connections(4);
        let mut management = device.create_management(config).wait(delay).unwrap();
        let address = device.create_address(AddressConfig::Infiniband).wait(delay).unwrap();
        management.serve(&mut device).wait(delay).unwrap();
        let ends = (([192, 0, 2, 1], 1).into(), ([192, 0, 2, 2], 7174).into());
        for listener in [Listener::Service(SERVICE), Listener::Port(ends.1), Listener::DatagramPort(ends.1)] {
            management.listen_for(listener).unwrap();
        }
        let (own, mut route) = (*management.port().unwrap(), Route::to_ip(ends.1.ip()));
        (route.lid, route.hop_limit) = (PEER, 0);
        let (offer, config) =
            (Offer { queue_pair: OWN_PAIR, ..Offer::default() }, ConnectConfig::to_port(&route, ends));
        management.connect_detached(&address, offer, config).unwrap();
        management.look_up_detached(&address, config).unwrap();
        let path = management.find_route(route.gid).unwrap();
        let group = management.join(Gid([0xff; 16]), Membership::Full, None).unwrap();
        drop(address);
        device.settle().wait(delay).unwrap();

        let mut port = Self { device, management, path, group, lanes: Lanes::of(&stage.bus) };
        let [request, look_up, path, group] = port.lanes.take_sent().try_into().unwrap();
        port.management.serve(&mut port.device).wait(delay).unwrap();

        let (mut turned_request, mut proposal) = (request, LoadAlternatePath::ZERO);
        let way = ConnectRequest::mut_from_bytes(&mut turned_request[24..]).unwrap().primary_mut();
        way.set_local_port_lid(PEER).set_remote_port_lid(own.lid);
        (*way.local_port_gid_mut(), *way.remote_port_gid_mut()) = (route.gid.0, own.gid.0);
        proposal
            .set_remote_qpn_eecn(OWN_PAIR)
            .set_subnet_local(true)
            .set_local_port_lid(PEER + 1)
            .set_remote_port_lid(own.lid);
        (*proposal.local_port_gid_mut(), *proposal.remote_port_gid_mut()) = (route.gid.0, own.gid.0);
        // SAFETY: the port has every handle that is left, none is taken out, and the heap of the bus and the rings
        // is only pointed to.
        let port = unsafe { stage.freeze(port, Duration::ZERO, None) };
        (port, Sent { request, look_up, path, group, turned_request, proposal })
    }

    /// Whether each of the two questions still waits for its answer.
    pub fn pending(&self) -> [bool; 2] {
        [self.management.answer(&self.path).is_pending(), self.management.answer(&self.group).is_pending()]
    }
}
