//! Many clients on one card. Each stores a value and reads it back, a few times.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use mlx_core::Error;
use mlx_core::hal::Hal;
use mlx_core::infiniband::{ConnectionEvent, Route};
use mlx_core::rdma::{Completion, Idle, QueuePair, Reliable, Request};

use crate::station::{PORT, Station};

/// How many join in one turn.
const ARRIVALS: usize = 64;

struct Client<H: Hal> {
    pair: QueuePair<H, Reliable>,
    answers: u32,
}

pub(crate) struct Crowd<H: Hal> {
    pub(crate) station: Station<H>,
    server: SocketAddr,
    /// Both are by the index of each one's connection, which is the order of their asking.
    asking: Vec<Option<QueuePair<H, Reliable, Idle>>>,
    clients: Vec<Option<Client<H>>>,
    requests: u32,
    satisfied: usize,
}

impl<H: Hal> Crowd<H> {
    pub(crate) fn new(station: Station<H>, server: IpAddr, clients: usize, requests: u32) -> Self {
        let clients = (0..clients).map(|_| None).collect();
        Self { station, server: (server, PORT).into(), asking: Vec::new(), clients, requests, satisfied: 0 }
    }

    /// Whether each client has had all its answers.
    pub(crate) fn is_satisfied(&self) -> bool {
        self.satisfied == self.clients.len()
    }

    pub(crate) fn has_asked(&self) -> bool {
        self.asking.len() == self.clients.len()
    }

    pub(crate) async fn turn(&mut self) -> Result<()> {
        for index in (self.asking.len()..self.clients.len()).take(ARRIVALS) {
            let (idle, ends) = (
                self.station.create_pair(index).await?,
                ((self.station.ip, index as u16).into(), self.server),
            );
            self.station.management.connect(&idle, &Route::to_ip(self.server.ip()), ends, &[])?;
            self.asking.push(Some(idle));
        }
        let Station { device, management, .. } = &mut self.station;
        management.serve(device).await?;
        while let Some((connection, event)) = self.station.management.next_event() {
            let (index, Station { device, management, .. }) = (connection.index(), &mut self.station);
            let (ConnectionEvent::Accepted, Some(idle)) = (event, self.asking[index].take()) else {
                bail!("the connection of client {index} has ended: {event:?}")
            };
            let pair = management.confirm(device, connection, idle).await.map_err(Error::from)?;
            self.clients[index] = Some(Client { pair, answers: 0 });
            self.go_on(index, None)?;
        }
        while let Some(Completion { cookie, outcome, buffer, .. }) = self.station.completions.poll()? {
            outcome?;
            if let Some(answer) = buffer {
                self.go_on(cookie.context("an answer to nobody")? as usize, Some(&answer))?;
                self.station.receives.receive(0, answer)?;
            }
        }
        Ok(())
    }

    /// Checks a client's answer, and sends its next request. They take turns to store and to read.
    fn go_on(&mut self, index: usize, answer: Option<&[u8]>) -> Result<()> {
        let client = self.clients[index].as_mut().context("an answer to nobody")?;
        let key = format!("{}/{index}", self.station.ip);
        let value = |request: u32| format!("value {} of {key}", request / 2);
        if let Some(answer) = answer {
            ensure!(answer == value(client.answers).as_bytes(), "{key} got {}", answer.escape_ascii());
            client.answers += 1;
        }
        if client.answers == self.requests {
            self.satisfied += 1;
            return Ok(());
        }
        let request =
            if client.answers % 2 == 0 { format!("{key}={}", value(client.answers)) } else { key.clone() };
        Ok(client.pair.post(Request::send(request.as_bytes()))?)
    }
}
