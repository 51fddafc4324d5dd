//! The server: one thread, one CQ and one SRQ, however many clients there are.
//!
//! A message `key=value` stores the value, and a message `key` asks for it. Each is answered with the value.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use mlx_core::Error;
use mlx_core::hal::Hal;
use mlx_core::infiniband::{ConnectionEvent, ConnectionId};
use mlx_core::interrupt::Interrupt;
use mlx_core::rdma::{Completion, Outcome, QueuePair, Reliable, RemoteRegion, Request};

use crate::station::{PORT, Station};

/// A client that has been silent for so long is asked whether it is still there.
const SILENCE: Duration = Duration::from_secs(10);
/// No client can make the store take more than about 300 MB.
const MOST_KEYS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) clients: usize,
    pub(crate) most_clients: usize,
    pub(crate) requests: u64,
    /// The clients that went without saying so.
    pub(crate) lost: usize,
}

struct Client<H: Hal> {
    pair: QueuePair<H, Reliable>,
    heard: Duration,
}

pub(crate) struct Server<'a, H: Hal> {
    station: &'a mut Station<H>,
    /// By the index of each one's connection, which is also its queue pair's cookie.
    clients: Vec<Option<Client<H>>>,
    store: HashMap<Vec<u8>, Vec<u8>>,
    next_roll_call: Duration,
    tally: Tally,
}

impl<'a, H: Hal> Server<'a, H> {
    pub(crate) fn new(station: &'a mut Station<H>, most_clients: usize) -> Result<Self, Error> {
        station.management.listen(PORT)?;
        let clients = (0..most_clients).map(|_| None).collect();
        Ok(Self {
            station,
            clients,
            store: HashMap::new(),
            next_roll_call: Duration::ZERO,
            tally: Tally::default(),
        })
    }

    /// Serves until it is dropped. `interrupt` is woken by vector 0, and ten times a second.
    pub(crate) async fn run(mut self, interrupt: &Interrupt, shown: &Cell<Tally>) -> Result<(), Error> {
        loop {
            let Station { device, management, .. } = self.station;
            management.serve(device).await?;
            while device.poll().is_some() {}
            while let Some(refusal) = management.next_refusal() {
                eprintln!("{refusal}");
            }
            while let Some((connection, event)) = self.station.management.next_event() {
                self.follow(connection, event).await?;
            }
            while let Some(completion) = self.station.completions.poll()? {
                self.answer(completion)?;
            }
            self.call_the_roll();
            shown.set(self.tally);

            let Station { device, management, completions, events, .. } = self.station;
            events
                .sleep(interrupt, || Ok::<_, Error>(completions.arm()? | management.arm()? | device.arm()))
                .await?;
        }
    }

    async fn follow(&mut self, connection: ConnectionId, event: ConnectionEvent) -> Result<(), Error> {
        match event {
            ConnectionEvent::Requested { .. } => match self.accept(connection).await {
                Ok(pair) => {
                    self.clients[connection.index()] = Some(Client { pair, heard: self.station.now() });
                    self.tally.clients += 1;
                    self.tally.most_clients = self.tally.most_clients.max(self.tally.clients);
                }
                // One client's trouble, or a card that is full, is no reason to fail the others.
                Err(error) => {
                    eprintln!("cannot accept a client: {error}");
                    self.station.management.disconnect(connection)?;
                }
            },
            ConnectionEvent::Established => {}
            end => self.remove(connection.index(), end == ConnectionEvent::TimedOut),
        }
        Ok(())
    }

    async fn accept(&mut self, connection: ConnectionId) -> Result<QueuePair<H, Reliable>, Error> {
        let idle = self.station.create_pair(connection.index()).await?;
        let Station { device, management, .. } = self.station;
        Ok(management.accept(device, connection, idle, &[]).await?)
    }

    /// Dropping its queue pair ends its connection.
    fn remove(&mut self, index: usize, is_lost: bool) {
        if self.clients[index].take().is_some() {
            self.tally.clients -= 1;
            self.tally.lost += usize::from(is_lost);
        }
    }

    fn answer(&mut self, Completion { cookie, outcome, buffer, .. }: Completion) -> Result<(), Error> {
        let (index, now) = (cookie.map(|cookie| cookie as usize), self.station.now());
        if let Some((index, client)) = index.and_then(|index| Some((index, self.clients[index].as_mut()?))) {
            client.heard = now;
            let is_well = match (outcome, &buffer) {
                (Ok(Outcome::Received(_)), Some(request)) => {
                    self.tally.requests += 1;
                    // A client that asks for more than it takes in fills its send queue, and is dropped.
                    client.pair.post(Request::send(carry_out(&mut self.store, request))).is_ok()
                }
                (outcome, _) => outcome.is_ok(),
            };
            if !is_well {
                self.remove(index, true);
            }
        }
        buffer.map_or(Ok(()), |buffer| Ok(self.station.receives.receive(0, buffer)?))
    }

    /// A write of no bytes needs no key, and fails if nobody is there to acknowledge it.
    fn call_the_roll(&mut self) {
        let now = self.station.now();
        if now < self.next_roll_call {
            return;
        }
        self.next_roll_call = now + SILENCE / 10;
        // The limit leaves room in the CQ for answers. The others' turn comes a second later.
        for client in self.clients.iter_mut().flatten().filter(|it| now - it.heard > SILENCE).take(2048) {
            if client
                .pair
                .post(Request::write(&[0; 0], RemoteRegion { address: 0, key: 0, length: 0 }))
                .is_ok()
            {
                client.heard = now;
            }
        }
    }
}

fn carry_out<'s>(store: &'s mut HashMap<Vec<u8>, Vec<u8>>, request: &[u8]) -> &'s [u8] {
    let mut parts = request.splitn(2, |&byte| byte == b'=');
    let key = parts.next().unwrap_or_default();
    if let Some(value) = parts.next().filter(|_| store.len() < MOST_KEYS || store.contains_key(key)) {
        store.insert(key.into(), value.into());
    }
    store.get(key).map_or(&[], Vec::as_slice)
}
