//! The server and two crowds on three models. One crowd, a tenth of the other, has its cable pulled half-way.

use std::cell::Cell;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx_core::Operation;
use mlx_core::interrupt::Interrupt;
use mlx_examples::{Stop, check_model, model};
use mlx_sim::{Card, Impairment, Options, TestWire};

use crate::crowd::Crowd;
use crate::server::{Server, Tally};
use crate::station::Station;
use crate::{Arguments, TICK, Task};

/// On the models' clocks.
const PATIENCE: Duration = Duration::from_secs(600);

/// Cards on a switch, with one clock.
struct Network {
    ports: Vec<(Card, TestWire)>,
    interrupt: Arc<Interrupt>,
    next_tick: Duration,
}

impl Network {
    /// Forwards what has been sent, and lets time pass: little, unless nothing was.
    fn turn(&mut self, stop: &Stop) -> Result<()> {
        let mut pause = Duration::from_millis(20);
        for (from, (_, wire)) in self.ports.iter().enumerate() {
            for frame in wire.take() {
                pause = Duration::from_micros(100);
                let is_for = |card: &Card| frame[0] & 1 != 0 || frame[..6] == card.mac();
                let others =
                    self.ports.iter().enumerate().filter(|(to, (card, _))| *to != from && is_for(card));
                others.for_each(|(_, (_, wire))| wire.inject(&frame));
            }
        }
        let now = self.ports.iter().map(|(card, _)| card.now()).max().unwrap_or_default() + pause;
        self.ports.iter().for_each(|(card, _)| card.advance(now.saturating_sub(card.now())));
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.interrupt.wake();
        }
        ensure!(!stop.requested(), "interrupted");
        ensure!(now < PATIENCE, "it has not ended after {PATIENCE:?} on the models' clock");
        Ok(())
    }
}

pub(crate) fn run(arguments: &Arguments, stop: &Stop) -> Result<()> {
    let (staying, server) = (arguments.clients as usize, model());
    let vanishing = staying.div_ceil(10);
    let [near, far] = [(); 2].map(|()| Card::with_options(server.profile(), Options::new().roce(true)));
    let ports = [&server, &near, &far].map(|card| (card.clone(), card.test_wire())).into();
    let interrupt = Arc::new(Interrupt::new());
    let mut network = Network { ports, interrupt: interrupt.clone(), next_tick: Duration::ZERO };
    let handler = interrupt.clone();
    server.attach_interrupts(Arc::new(move |_| handler.wake()));

    let ip = |host: u8| IpAddr::from([192, 0, 2, host]);
    let open = |card: &Card, host, connections| -> Result<_> {
        let mut station = Station::open(card.hal(), ip(host), connections).wait(&mut card.delay())?;
        stop.wait_for_link(&mut station.device, &mut card.delay())?;
        card.impair(Impairment::seeded(host.into()).loss(f64::from(arguments.loss) / 100.0));
        Ok(station)
    };
    let mut station = open(&server, 1, staying + vanishing)?;
    let mut crowd = Crowd::new(open(&near, 2, staying)?, ip(1), staying, arguments.requests);
    // These never stop asking, so they vanish in the middle of a request or of connecting.
    let mut doomed = Crowd::new(open(&far, 3, vanishing)?, ip(1), vanishing, u32::MAX);

    let tally = Cell::<Tally>::default();
    {
        let serving = pin!(Server::new(&mut station, staying + vanishing)?.run(&interrupt, &tally));
        let mut task = Task::new(serving);
        let mut turn = |network: &mut Network| {
            network.turn(stop)?;
            task.run(|| server.advance(Duration::from_micros(20)))?;
            anyhow::Ok(tally.get())
        };
        while turn(&mut network)?.requests < vanishing as u64 || !doomed.has_asked() {
            doomed.turn().wait(&mut far.delay())?;
        }
        network.ports.pop();
        let vanished = turn(&mut network)?.clients;

        while !crowd.is_satisfied() || tally.get().lost < vanished {
            crowd.turn().wait(&mut near.delay())?;
            turn(&mut network)?;
        }
        let Tally { clients, most_clients, lost, .. } = tally.get();
        ensure!(
            (clients, lost) == (staying, vanished),
            "of {vanished} that vanished, and {staying} more: {tally:?}"
        );
        println!(
            "{clients} clients had {} answers each, all verified, at {}% loss",
            arguments.requests, arguments.loss
        );
        println!("the server had up to {most_clients} at once, and found the {lost} that vanished");

        let Station { mut device, management, .. } = crowd.station;
        let mut closing = pin!(management.close(&mut device));
        while closing.as_mut().step()?.is_pending() {
            turn(&mut network)?;
        }
        ensure!(turn(&mut network)?.clients == 0, "some clients' leaving went unnoticed: {tally:?}");
    }
    station.close().wait(&mut server.delay())?;
    [server, near, far].iter().try_for_each(check_model)
}
