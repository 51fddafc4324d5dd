//! InfiniBand's management, through the driver's public API, on modelled cards and switches.
//! `cargo xtask ci --full infiniband` holds it to Linux and OpenSM.

#[expect(dead_code, reason = "most of it is for Ethernet's tests")]
#[path = "../driver/bench_top.rs"]
mod bench_top;

mod administration;
mod alternates;
mod cards;
mod connections;
mod crowds;
mod ipoib;
mod ipoib_connected;
mod memory;
mod migration;
mod neighbours;
mod rig;
mod services;
mod sleeping;
mod subnet;

use mlx_core::infiniband::fabric::Config;

use crate::bench_top::{On, assert_clean};
use crate::rig::{Host, Subnet};

/// Runs `test` on hosts of one switch, which the first has brought up.
fn on_one_switch(hosts: usize, test: impl FnOnce(&mut Subnet<'_>)) {
    let mut memory = rig::manager_memory();
    let mut subnet = Subnet::star(hosts, &rig::options());
    subnet.hosts[0].manage(&mut memory, Config::new());
    subnet.come_up();
    test(&mut subnet);
    finish(subnet);
}

/// The cards must have seen no rule broken, and hold nothing.
#[track_caller]
fn finish(subnet: Subnet<'_>) {
    for Host { card, device, management, ipoib, domain, address, .. } in subnet.hosts {
        drop((management, ipoib, domain, address));
        assert_eq!(device.close().on(&card), Ok(()));
        assert_eq!(card.rejections(), []);
        assert_clean(&card);
    }
}
