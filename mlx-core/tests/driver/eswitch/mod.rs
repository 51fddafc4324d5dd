//! The e-switch, with this driver on its manager and on every function behind it.

mod functions;
mod representors;
mod vports;

use std::time::Duration;

use embedded_hal::delay::DelayNs;
use mlx_core::dma::PoolConfig;
use mlx_core::eswitch::{SwitchConfig, VportConfig};
use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig};
use mlx_core::{Config, Device, Error, Event, Operation, Vport};
use mlx_sim::{Card, Options, Profile, SimHal, TestWire};

use crate::bench_top::{On, Station, assert_clean, frame_to, small};

const VF1: Vport = Vport::virtual_function(1);
const VF2: Vport = Vport::virtual_function(2);
const BROADCAST: [u8; 6] = [0xff; 6];
const GROUP: [u8; 6] = [1, 0, 0x5e, 0, 0, 9];
const STRANGER: [u8; 6] = [2, 0xaa, 0, 0, 0, 1];
/// Stands for the wire among the places of [`Rig::stations`].
const WIRE: usize = 9;

fn frame(destination: [u8; 6], source: [u8; 6]) -> Vec<u8> {
    let mut frame = frame_to(destination, 100, 0);
    frame[6..12].copy_from_slice(&source);
    frame
}

/// The manager, then on a DPU the host, and then two VFs.
pub(crate) struct Rig {
    pub(crate) stations: Vec<Station>,
    pub(crate) wire: TestWire,
    /// What the manager's upkeep has failed at.
    failures: Vec<Error>,
}

/// While another function waits, its manager serves it.
struct Serving<'a>(&'a mut Station, &'a mut Vec<Error>, &'a Card);

impl DelayNs for Serving<'_> {
    fn delay_ns(&mut self, nanoseconds: u32) {
        let Self(Station { card, device, .. }, failures, waiting) = self;
        [card, *waiting].iter().for_each(|card| card.advance(Duration::from_nanos(nanoseconds.into())));
        loop {
            match device.poll() {
                Some(Event::SwitchChanged) => failures.extend(device.follow_switch().on(card).err()),
                Some(Event::UpkeepFailed(error)) => failures.push(error),
                None if !device.arm() => return,
                _ => card.advance(Duration::from_micros(100)),
            }
        }
    }
}

fn station(card: Card, config: Config, delay: &mut impl DelayNs) -> Result<Station, Error> {
    let mut device = Device::open(card.hal(), config.recoverable()).wait(delay)?;
    let pool = device.create_pool(PoolConfig::new(256))?;
    let tx = device.create_send_queue(&pool, SendConfig::new().depth(64)).wait(delay)?;
    let rx = device.create_receive_queue(&pool, ReceiveConfig::new().depth(64)).wait(delay)?;
    device.steer(&rx, Filter::new()).wait(delay)?;
    Ok(Station { burst: pool.burst(32)?, card, device, pool, tx, rx })
}

impl Rig {
    /// With the manager alone, and its switch not started.
    pub(crate) fn manager(profile: Profile, options: Options, config: Config) -> Self {
        let card = Card::with_options(profile, options);
        let (wire, manager) = (card.test_wire(), station(card.clone(), config, &mut card.delay()).unwrap());
        manager.pass_time();
        Self { stations: vec![manager], wire, failures: Vec::new() }
    }

    pub(crate) fn new(profile: Profile, options: Options) -> Self {
        let mut rig = Self::manager(profile, options, Config::new());
        rig.start();
        rig
    }

    fn start(&mut self) {
        let card = self.card();
        self.device().start_switch(SwitchConfig::new()).on(&card).unwrap();
        card.host().into_iter().for_each(|host| self.join(host).unwrap());
        self.on(self.stations.len() - 1, async |it| it.device.set_virtual_functions(2).await).unwrap();
        (1..=2).for_each(|number| self.join(card.virtual_function(number).unwrap()).unwrap());
    }

    fn card(&self) -> Card {
        self.stations[0].card.clone()
    }

    fn device(&mut self) -> &mut Device<SimHal> {
        &mut self.stations[0].device
    }

    fn join(&mut self, card: Card) -> Result<(), Error> {
        let joined = station(
            card.clone(),
            Config::new(),
            &mut Serving(&mut self.stations[0], &mut self.failures, &card),
        )?;
        self.stations.push(joined);
        self.serve();
        Ok(())
    }

    pub(crate) fn serve(&mut self) {
        let card = self.card();
        Serving(&mut self.stations[0], &mut self.failures, &card).delay_ms(1);
    }

    /// Runs an operation of the station at that place.
    pub(crate) fn on<T>(&mut self, place: usize, operation: impl AsyncFnOnce(&mut Station) -> T) -> T {
        let (card, (manager, others)) =
            (self.stations[place].card.clone(), self.stations.split_first_mut().unwrap());
        let outcome = match place {
            0 => operation(manager).on(&card),
            _ => operation(&mut others[place - 1]).wait(&mut Serving(manager, &mut self.failures, &card)),
        };
        self.serve();
        outcome
    }

    fn set(&mut self, vport: Vport, config: VportConfig) {
        self.on(0, async |it| it.device.set_vport(vport, config).await).unwrap();
    }

    fn steer(&mut self, place: usize, filter: Filter) {
        self.on(place, async |it| it.device.steer(&it.rx, filter).await).unwrap();
    }

    fn recover(&mut self, place: usize) {
        let recover = async |it: &mut Station| {
            it.device.recover().await?;
            it.tx.recover(&mut it.device).await?;
            it.rx.recover(&mut it.device).await
        };
        self.on(place, recover).unwrap();
        self.stations[place].pass_time();
        self.serve();
    }

    pub(crate) fn address(&self, place: usize) -> [u8; 6] {
        if place == WIRE { STRANGER } else { self.stations[place].device.info().mac.0 }
    }

    /// Sends a frame, and returns what arrives where.
    pub(crate) fn carry(&mut self, from: usize, frame: &[u8]) -> Vec<(usize, Vec<u8>)> {
        if from == WIRE {
            self.wire.inject(frame)
        } else {
            self.stations[from].send(frame)
        }
        self.stations.iter().for_each(|station| station.card.advance(Duration::from_millis(10)));
        let arrived =
            self.stations.iter_mut().map(Station::receive).enumerate().chain([(WIRE, self.wire.take())]);
        arrived.flat_map(|(place, frames)| frames.into_iter().map(move |frame| (place, frame))).collect()
    }

    /// Who gets a frame from that place's own address. It must arrive unchanged.
    fn reaches(&mut self, from: usize, destination: [u8; 6]) -> Vec<usize> {
        let sent = frame(destination, self.address(from));
        self.carry(from, &sent)
            .into_iter()
            .inspect(|(_, arrived)| assert_eq!(*arrived, sent))
            .map(|it| it.0)
            .collect()
    }

    #[track_caller]
    fn check_all_reach_each_other(&mut self) {
        let places: Vec<_> = (0..self.stations.len()).chain([WIRE]).collect();
        for &from in &places {
            let others: Vec<_> = places.iter().copied().filter(|&place| place != from).collect();
            for &to in &others {
                assert_eq!(self.reaches(from, self.address(to)), [to], "from {from}");
            }
            assert_eq!(self.reaches(from, BROADCAST), others, "from {from}");
        }
    }

    /// Closes the last function.
    #[track_caller]
    fn leave(&mut self) {
        let (card, device) = self.stations.pop().unwrap().into_device();
        assert_eq!(
            device.close().wait(&mut Serving(&mut self.stations[0], &mut self.failures, &card)),
            Ok(())
        );
        assert_clean(&card);
        self.serve();
    }

    #[track_caller]
    pub(crate) fn finish(mut self) {
        (1..self.stations.len()).for_each(|_| self.leave());
        assert_eq!(self.failures, []);
        let (card, device) = self.stations.remove(0).into_device();
        assert_eq!(device.close().on(&card), Ok(()));
        assert_eq!(card.rejections(), []);
        assert_clean(&card);
    }
}

#[test]
fn with_one_call_all_functions_reach_each_other_and_the_wire() {
    for profile in Profile::ALL.iter().copied().filter(|profile| profile.has_switch()) {
        let mut rig = Rig::new(profile, small());
        rig.check_all_reach_each_other();
        rig.finish();
    }
}

#[test]
fn that_holds_whatever_the_card_chooses() {
    for seed in 1..=8 {
        let profile = [Profile::BlueFieldDpu, Profile::Cx4Lx][seed as usize % 2];
        let mut rig =
            Rig::new(profile, small().seed(seed).boot_pages(1).running_pages(0).slow_firmware(false));
        rig.check_all_reach_each_other();
        rig.finish();
    }
}
