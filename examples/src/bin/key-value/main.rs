//! A key-value server for many clients on one thread, over RoCE. `server.rs` is the part to read.

mod crowd;
mod models;
mod server;
mod station;

use std::cell::Cell;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::{Parser, value_parser};
use mlx_core::interrupt::Interrupt;
use mlx_core::{Error, Operation};
use mlx_examples::Stop;
use mlx_hal_linux::{PciAddress, Sleep, Vfio};

use self::crowd::Crowd;
use self::server::Server;
use self::station::Station;

/// How often the server is woken, for the connection manager's repeats.
const TICK: Duration = Duration::from_millis(100);

/// A key-value server on one thread, or a crowd of its clients.
#[derive(Parser)]
struct Arguments {
    /// The PCI address of an Ethernet port. Without it, the server and its clients run here, on models
    #[arg(requires = "ip")]
    port: Option<PciAddress>,
    /// This side's address
    #[arg(long, requires = "port")]
    ip: Option<IpAddr>,
    /// Be the clients of the server at this address
    #[arg(long, value_name = "IP", requires = "port")]
    connect: Option<IpAddr>,
    /// How many clients there are, or may be
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..=100_000))]
    clients: u32,
    /// How many requests each makes
    #[arg(long, default_value_t = 4)]
    requests: u32,
    /// On models, the percentage of packets that are lost
    #[arg(long, default_value_t = 1, conflicts_with = "port", value_parser = value_parser!(u8).range(..=10))]
    loss: u8,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let (clients, stop) = (arguments.clients as usize, Stop::on_signal()?);
    let Some((port, ip)) = arguments.port.zip(arguments.ip) else { return models::run(&arguments, &stop) };
    let hal = Vfio::open(port)?;
    let vector = hal.interrupt(0).context("the port has no interrupt")?;
    let mut station = Station::open(hal, ip, clients).wait(&mut Sleep)?;
    stop.wait_for_link(&mut station.device, &mut Sleep)?;

    if let Some(server) = arguments.connect {
        let mut crowd = Crowd::new(station, server, clients, arguments.requests);
        while !crowd.is_satisfied() {
            ensure!(!stop.requested(), "interrupted");
            crowd.turn().wait(&mut Sleep)?;
        }
        println!("{clients} clients had {} answers each, all verified", arguments.requests);
        return Ok(crowd.station.close().wait(&mut Sleep)?);
    }
    let (interrupt, tally) = (Interrupt::new(), Cell::default());
    {
        let serving = pin!(Server::new(&mut station, clients)?.run(&interrupt, &tally));
        let mut task = Task::new(serving);
        println!("listening on {ip}");
        while !stop.requested() {
            let is_asleep = task.run(std::thread::yield_now)?;
            vector.wait(if is_asleep { TICK } else { Duration::ZERO })?;
            interrupt.wake();
        }
    }
    println!("{:?}", tally.get());
    Ok(station.close().wait(&mut Sleep)?)
}

/// The least executor. Any other does as well.
struct Task<'a> {
    future: Pin<&'a mut dyn Future<Output = Result<(), Error>>>,
    is_awake: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

impl<'a> Task<'a> {
    fn new(future: Pin<&'a mut dyn Future<Output = Result<(), Error>>>) -> Self {
        Self { future, is_awake: Arc::new(Flag(true.into())) }
    }

    /// Polls it while it is awake, but not for ever. Returns whether it has fallen asleep.
    fn run(&mut self, pause: impl Fn()) -> Result<bool, Error> {
        let waker = Waker::from(self.is_awake.clone());
        for _ in (0..1000).take_while(|_| self.is_awake.0.swap(false, Ordering::Acquire)) {
            if let Poll::Ready(outcome) = self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return outcome.map(|()| true);
            }
            pause();
        }
        Ok(!self.is_awake.0.load(Ordering::Acquire))
    }
}
