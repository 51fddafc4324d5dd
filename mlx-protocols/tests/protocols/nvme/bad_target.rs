//! A disk whose target misbehaves after the login.

use std::cell::Cell;
use std::time::Duration;

use mlx_core::rdma::{Outcome, RemoteRegion, Request};
use mlx_protocols::block::{Answer, Command, Geometry, Limits, Protocol};
use mlx_protocols::nvme::wire::{Response, Submission, opcode};
use mlx_protocols::{Link, LinkConfig, Remote};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::*;
use crate::support::with_nodes;

/// NVMe's commands, with no login, to a disk that lacks FUA.
struct Bare(Initiator<SimHal>);

impl Protocol<SimHal> for Bare {
    async fn log_in(
        &mut self,
        node: &mut Node<'_>,
        link: &mut Link<SimHal>,
        limits: Limits,
    ) -> Result<Geometry, Error> {
        link.connect(node, &Remote::Port((FAR, PORT).into()), limits.link(64), &[]).await?;
        let (read_only, write_cache, fua) = (false, true, false);
        Ok(Geometry {
            block_size: 512,
            blocks: 9,
            most_bytes: 512,
            depth: 4,
            read_only,
            write_cache,
            fua,
            identity: 0,
        })
    }

    fn encode(&mut self, command: &Command, message: &mut [u8; 128]) -> usize {
        self.0.encode(command, message)
    }

    fn decode(&mut self, message: &[u8], link: &mut Link<SimHal>) -> Result<Answer, Error> {
        self.0.decode(message, link)
    }
}

type BareDisk = mlx_protocols::block::Disk<SimHal, Bare, 4>;

/// Runs `host` against a target that does `react` with each command. That is told how many have come before.
fn against(
    mut react: impl FnMut(usize, Submission, &mut Link<SimHal>),
    host: impl AsyncFnOnce(&mut BareDisk, &mut Node<'_>),
) {
    with_nodes(|rig, near, far| {
        rig.pace.set(Duration::from_millis(20));
        far.listen(PORT).unwrap();
        let target = async {
            let (mut link, mut count) = (Link::new(), 0..);
            loop {
                far.pause().await.unwrap();
                if let Some(incoming) = far.next_request(PORT) {
                    link.accept(far, incoming, LinkConfig::new(8, 64, 64), &[]).await.unwrap();
                }
                while let Some(completion) = link.poll() {
                    if let (Ok(Outcome::Received(_)), Some(capsule)) = (completion.outcome, completion.buffer)
                    {
                        react(
                            count.next().unwrap(),
                            Submission::read_from_bytes(&capsule).unwrap(),
                            &mut link,
                        );
                        link.repost(capsule);
                    }
                }
            }
        };
        let host = async {
            let config = DiskConfig::new().timeout(Duration::from_secs(2)).patience(Duration::from_secs(10));
            let mut disk = BareDisk::open(near, Bare(initiator(SUBSYSTEM, 1, HOST)), config).await.unwrap();
            host(&mut disk, near).await;
        };
        rig.run(host, target);
    });
}

fn response(command: Submission, status: u16) -> Response {
    Response { id: command.id, status: (status << 1).into(), ..Response::new_zeroed() }
}

fn write(link: &mut Link<SimHal>, byte: u8, to: RemoteRegion) {
    link.pair().unwrap().post(Request::write(&[byte; BLOCK], to)).unwrap();
}

fn answer(link: &mut Link<SimHal>, command: Submission) {
    if command.opcode == opcode::READ {
        write(link, 1, command.data());
    }
    link.send(response(command, 0).as_bytes()).unwrap();
}

#[test]
fn a_wrong_answer_ends_the_connection_and_the_command_is_sent_again() {
    let faults: [fn(Submission, &mut Link<SimHal>); 6] = [
        |_, _| {},
        |_, link| link.send(&[0; 15]).unwrap(),
        |it, link| link.send(Response { id: it.id + 1, ..response(it, 0) }.as_bytes()).unwrap(),
        |it, link| link.send(Response { id: it.id - 0x100, ..response(it, 0) }.as_bytes()).unwrap(),
        |it, link| write(link, 2, it.data().at(1)),
        |it, link| link.pair().unwrap().post(Request::write_with(&[2; 8], it.data(), 0)).unwrap(),
    ];
    against(
        |count, command, link| {
            if count % 2 == 0 { faults[count / 2](command, link) } else { answer(link, command) }
        },
        async |disk, node| {
            for count in 1..=faults.len() {
                assert_eq!(*disk.read(node, 0, filled(node, &[0; BLOCK])).await.unwrap(), [1; BLOCK]);
                assert_eq!(disk.reconnections() as usize, count);
            }
        },
    );
}

#[test]
fn a_key_opens_one_buffer_for_one_io_in_one_direction() {
    let first = Cell::new(None);
    let react = |count, command: Submission, link: &mut Link<SimHal>| match count {
        0 => {
            first.set(Some(command.data()));
            answer(link, command);
        }
        // The key of a read that has ended, and then that of a write's data.
        1 => write(link, 2, first.get().unwrap()),
        2 => write(link, 2, command.data()),
        _ => answer(link, command),
    };
    against(react, async |disk, node| {
        let read = disk.read(node, 0, filled(node, &[0; BLOCK])).await.unwrap();
        let written =
            disk.run(node, Io::write_cached(0, filled(node, &[3; BLOCK]))).await.into_buffer().unwrap();
        assert_eq!((&*read, &*written, disk.reconnections()), (&[1; BLOCK][..], &[3; BLOCK][..], 2));
    });
}

#[test]
fn invalidating_the_key_of_another_command_ends_the_connection() {
    let first = Cell::new(None);
    let react = |count, command: Submission, link: &mut Link<SimHal>| match count {
        0 => first.set(Some(command.data())),
        1 => {
            let response = response(command, 0);
            link.pair()
                .unwrap()
                .post(Request::send_and_invalidate(response.as_bytes(), first.get().unwrap()))
                .unwrap();
        }
        _ => answer(link, command),
    };
    against(react, async |disk, node| {
        disk.submit(Io::read(0, filled(node, &[0; BLOCK]))).unwrap();
        assert_eq!(*disk.read(node, 1, filled(node, &[0; BLOCK])).await.unwrap(), [1; BLOCK]);
        assert_eq!(disk.reconnections(), 1);
    });
}

#[test]
fn a_command_that_is_put_off_for_ever_fails_with_that_status() {
    const NOT_READY: u16 = 0x82;
    let sent = Cell::new(0);
    let react = |count, command, link: &mut Link<SimHal>| {
        sent.set(count + 1);
        link.send(response(command, NOT_READY).as_bytes()).unwrap();
    };
    against(react, async |disk, node| {
        assert_status(disk.read(node, 0, filled(node, &[0; BLOCK])).await, NOT_READY.into());
        assert!((10..=100).contains(&sent.get()) && disk.reconnections() == 0);
    });
}

#[test]
fn without_fua_a_durable_write_is_flushed_and_written_again_if_the_flush_is_lost() {
    let seen = RefCell::new(Vec::new());
    let react = |count, command: Submission, link: &mut Link<SimHal>| {
        seen.borrow_mut().push((command.opcode, command.words()[2]));
        if count != 1 {
            answer(link, command);
        }
    };
    against(react, async |disk, node| drop(disk.write(node, 0, filled(node, &[1; BLOCK])).await.unwrap()));
    assert_eq!(seen.take(), [(opcode::WRITE, 0), (opcode::FLUSH, 0)].repeat(2));
}
