//! The subnet manager's port on a card, or on a model of one with a small subnet around it.

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx_core::hal::Hal;
use mlx_core::infiniband::Management;
use mlx_fabric::{Address, Mad, Transport};
use mlx_sim::{Card, Fabric, Options};

use super::{Attachment, Setting, manage};
use crate::device_name::DeviceName;
use crate::output;
use crate::platform::{self, Job, Platform};
use crate::port::{Port, with_port};

pub(super) fn run(device: DeviceName, setting: Setting) -> Result<()> {
    platform::run(device, None, setting)
}

impl Job for Setting<'_> {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        with_port(hal, platform, |port| {
            ensure!(
                !port.device.info().is_ethernet(),
                "the port is set to Ethernet, which has no subnet manager; give --device an InfiniBand port or \
                 sim:cx4-ib, or use --ibsim NODE"
            );
            let _others =
                if let Platform::Model { card, .. } = port.platform { surround(card) } else { Vec::new() };
            manage(OnCard { management: port.management()?, port }, self)
        })
    }
}

/// Cables a model to a switch, and returns the other cards on that.
fn surround(card: &Card) -> Vec<Card> {
    output::note("this is a model, on a modelled switch with three more cards");
    let (fabric, options) = (Fabric::new(), Options::new().subnet_managed(false));
    let others: Vec<_> = (0..3).map(|_| Card::with_options(card.profile(), options.clone())).collect();
    [card]
        .into_iter()
        .chain(&others)
        .zip(fabric.add_switch(8))
        .for_each(|(card, port)| fabric.attach(card, port));
    others
}

struct OnCard<'a, 'p, H: Hal> {
    port: &'a mut Port<'p, H>,
    management: Management<H>,
}

impl<H: Hal> Attachment for OnCard<'_, '_, H> {
    fn wait(&mut self, limit: Duration) -> Result<()> {
        self.port.sleep(limit, || self.management.arm())?;
        self.port.serve(&mut self.management)
    }
}

impl<H: Hal> Transport for OnCard<'_, '_, H> {
    type Error = anyhow::Error;

    fn send(&mut self, to: Address, mad: &Mad) -> Result<bool> {
        Ok(self.management.send(to, mad)?)
    }

    fn receive(&mut self, mad: &mut Mad) -> Result<Option<Address>> {
        Ok(self.management.receive(mad)?)
    }

    fn advertise_manager(&mut self, is_present: bool) -> Result<()> {
        Ok(self.management.advertise_manager(is_present)?)
    }
}
