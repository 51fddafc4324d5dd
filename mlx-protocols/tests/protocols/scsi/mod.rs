//! The SRP and iSER initiators, against a target that fails and lies.

mod target;

use std::cell::RefCell;
use std::time::Duration;

use mlx_protocols::block::{Answer, Command, DiskConfig, Geometry, Io, Limits, Protocol};
use mlx_protocols::scsi::Lun;
use mlx_protocols::srp::PortId;
use mlx_protocols::{Error, Link, Remote, iser, srp};
use mlx_sim::SimHal;

use self::target::{BLOCKS, PORT, Twist, Unit, WINDOW, Wire};
use crate::support::{FAR, Node, noise, turn, with_nodes};

const READ: u8 = 0x28;
const WRITE: u8 = 0x2a;
const FLUSH: u8 = 0x35;
const BUSY: u8 = 0x08;
const RESERVATION_CONFLICT: u8 = 0x18;
const TARGET: PortId = PortId::of_linux_target(0x0707_0707_0707_0707);
const CONFIG: DiskConfig =
    DiskConfig::new().timeout(Duration::from_millis(500)).patience(Duration::from_secs(3));

/// One type for both, so that each test is compiled once.
enum Either {
    Srp(srp::Initiator),
    Iser(iser::Initiator<'static>),
}

macro_rules! either {
    ($either:expr, $method:ident($($argument:expr),*) $(.$wait:tt)?) => {
        match $either {
            Either::Srp(it) => Protocol::<SimHal>::$method(it, $($argument),*)$(.$wait)?,
            Either::Iser(it) => Protocol::<SimHal>::$method(it, $($argument),*)$(.$wait)?,
        }
    };
}

impl Protocol<SimHal> for Either {
    async fn log_in(
        &mut self,
        node: &mut Node<'_>,
        link: &mut Link<SimHal>,
        limits: Limits,
    ) -> Result<Geometry, Error> {
        either!(self, log_in(node, link, limits).await)
    }

    fn may_send(&self) -> bool {
        either!(self, may_send())
    }

    fn encode(&mut self, command: &Command, message: &mut [u8; 128]) -> usize {
        either!(self, encode(command, message))
    }

    fn decode(&mut self, message: &[u8], link: &mut Link<SimHal>) -> Result<Answer, Error> {
        either!(self, decode(message, link))
    }

    async fn log_out(&mut self, node: &mut Node<'_>, link: &mut Link<SimHal>) -> Result<(), Error> {
        either!(self, log_out(node, link).await)
    }
}

type Disk = mlx_protocols::block::Disk<SimHal, Either, 8>;

struct Scene<'s, 'd> {
    wire: Wire,
    node: &'s mut Node<'d>,
    unit: &'s RefCell<Unit>,
}

fn on_both(test: impl AsyncFn(&mut Scene<'_, '_>)) {
    with_nodes(|rig, near, far| {
        far.listen(PORT).unwrap();
        for wire in [Wire::Srp, Wire::Iser] {
            println!("{wire:?}");
            let unit = RefCell::new(Unit::new());
            rig.run(test(&mut Scene { wire, node: near, unit: &unit }), target::serve(far, wire, &unit));
        }
    });
}

impl Scene<'_, '_> {
    async fn open_as(&mut self, target: PortId) -> Result<Disk, Error> {
        self.open_with(target, CONFIG).await
    }

    async fn open_with(&mut self, target: PortId, config: DiskConfig) -> Result<Disk, Error> {
        let address = (FAR, PORT).into();
        let initiator = match self.wire {
            Wire::Srp => Either::Srp(srp::Initiator::new(Remote::Port(address), target, Lun(0))),
            Wire::Iser => Either::Iser(iser::Initiator::new("iqn.a", address, "iqn.b", Lun(0))?),
        };
        Disk::open(self.node, initiator, config).await
    }

    async fn open(&mut self) -> Disk {
        self.open_as(TARGET).await.unwrap()
    }

    fn twist(&self, opcode: u8, twist: Twist) {
        self.unit.borrow_mut().twists.push_back((opcode, twist));
    }

    fn io(&self, make: fn(u64, mlx_core::rdma::Buffer) -> Io, block: u64, data: &[u8]) -> Io {
        let mut buffer = self.node.buffer(data.len()).unwrap();
        buffer.copy_from_slice(data);
        make(block, buffer).id(block)
    }

    fn medium(&self, block: u64, bytes: usize) -> Vec<u8> {
        self.unit.borrow().medium[block as usize * 512..][..bytes].into()
    }

    /// Reads blocks 1 and 2 at once, and checks the data of each read that succeeds. Returns the first one's result,
    /// and why the connection was lost, if it was.
    async fn read_two(&mut self, disk: &mut Disk) -> (Result<(), Error>, Option<Error>) {
        for block in [1, 2] {
            disk.submit(self.io(Io::read, block, &[0; 512])).unwrap();
        }
        let (mut first, mut loss) = (Ok(()), None);
        while disk.pending() > 0 || disk.trouble().is_some() {
            disk.serve(self.node).await.unwrap();
            loss = loss.or(disk.trouble());
            while let Some(done) = disk.poll() {
                assert!(done.result.is_err() || done.buffer.unwrap()[..] == self.medium(done.id, 512));
                if done.id == 1 { first = done.result } else { done.result.unwrap() }
            }
            turn().await;
        }
        assert!(self.unit.borrow().twists.is_empty());
        (first, loss)
    }

    /// Every pending I/O must succeed.
    async fn finish(&mut self, disk: &mut Disk) {
        while disk.pending() > 0 {
            disk.serve(self.node).await.unwrap();
            disk.poll().inspect(|done| done.result.unwrap());
            turn().await;
        }
    }

    fn resets(&self) -> usize {
        let heard = &self.unit.borrow().heard;
        heard.iter().filter(|message| (message.len(), message[0], message[30]) == (48, 1, 8)).count()
    }

    fn choose<T>(&self, srp: T, iser: T) -> T {
        if self.wire == Wire::Srp { srp } else { iser }
    }
}

fn code<T>(result: Result<T, Error>) -> Option<u32> {
    if let Err(Error::Status { code, .. }) = result { Some(code) } else { None }
}

#[test]
fn many_writes_stay_within_the_targets_window() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        let Geometry { block_size, blocks, most_bytes, write_cache, fua, .. } = *disk.geometry();
        assert_eq!(
            (block_size, blocks, most_bytes, write_cache, fua),
            (512, BLOCKS as u64, 32_768, true, true)
        );
        let data = noise(8 * 4096, 1);
        for (index, part) in (0..).zip(data.chunks(4096)) {
            disk.submit(scene.io(Io::write, 8 * index, part)).unwrap();
        }
        scene.finish(&mut disk).await;
        assert!(scene.medium(0, data.len()) == data);
        assert_eq!(scene.unit.borrow().most_waiting, WINDOW as usize);
        assert!(disk.read(scene.node, 0, scene.node.buffer(data.len()).unwrap()).await.unwrap()[..] == data);
        let start = scene.node.now();
        disk.close(scene.node).await.unwrap();
        // An iSER target gets a second to hang up first, which this one never does.
        assert_eq!((scene.node.now() - start).as_secs(), scene.choose(0, 1));
        let heard = &scene.unit.borrow().heard[scene.resets()..];
        assert_eq!(Vec::from_iter(heard.iter().map(|message| message[28])), scene.choose(vec![], vec![0x46]));
    });
}

#[test]
fn a_durable_write_reaches_the_medium_of_any_disk() {
    on_both(async |scene| {
        for (seed, has_cache, has_fua) in [(1, true, true), (2, true, false), (3, false, false)] {
            scene.unit.replace_with(|_| Unit::new());
            scene.unit.borrow_mut().has_cache = has_cache;
            scene.unit.borrow_mut().has_fua = has_fua;
            let (mut disk, data) = (scene.open().await, noise(512, seed));
            if has_cache {
                scene.twist(if has_fua { WRITE } else { FLUSH }, Twist::LosePower);
            }
            disk.run(scene.node, scene.io(Io::write, 5, &data)).await.result.unwrap();
            assert!(scene.medium(5, 512) == data && scene.unit.borrow().twists.is_empty());
            disk.close(scene.node).await.unwrap();
        }
    });
}

#[test]
fn a_flush_does_not_vouch_for_a_cache_that_was_lost() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        for (seed, loss) in [(1, Twist::LosePower), (2, Twist::Reset)] {
            let data = noise(512, seed);
            scene.twist(FLUSH, loss);
            for expected in [Err(Error::Unflushed), Ok(())] {
                disk.run(scene.node, scene.io(Io::write_cached, 5, &data)).await.result.unwrap();
                assert_eq!(disk.run(scene.node, Io::flush()).await.result, expected);
                assert_eq!(scene.medium(5, 512) == data, expected.is_ok());
            }
        }
    });
}

#[test]
fn passing_trouble_is_waited_out_and_lasting_trouble_reported() {
    on_both(async |scene| {
        scene.twist(0x00, Twist::Sense([6, 0x29, 0]));
        scene.twist(0x00, Twist::Sense([2, 0x04, 1]));
        let mut disk = scene.open().await;
        for twist in [Twist::Status(BUSY), Twist::Sense([6, 0x3f, 0x0e]), Twist::Sense([0xb, 0x47, 0])] {
            scene.twist(READ, twist);
            assert_eq!(scene.read_two(&mut disk).await, (Ok(()), None));
        }
        scene.twist(READ, Twist::Sense([3, 0x11, 4]));
        assert_eq!(code(scene.read_two(&mut disk).await.0), Some(0x0203_1104));

        scene.unit.borrow_mut().serial += 1;
        scene.twist(READ, Twist::Sense([6, 0x28, 0]));
        assert_eq!(disk.run(scene.node, scene.io(Io::read, 1, &[0; 512])).await.result, Err(Error::Changed));

        scene.twist(0x00, Twist::Sense([5, 0x25, 0]));
        assert_eq!(code(scene.open_as(TARGET).await), Some(0x0205_2500));
        if scene.wire == Wire::Srp {
            assert_eq!(code(scene.open_as(PortId::of_linux_target(1)).await), Some(0x1_0003));
        }
    });
}

#[test]
fn a_stopped_disk_is_started() {
    on_both(async |scene| {
        scene.unit.borrow_mut().is_stopped = true;
        let mut disk = scene.open().await;
        assert_eq!(scene.read_two(&mut disk).await, (Ok(()), None));
    });
}

#[test]
fn nothing_is_written_to_another_medium_in_the_same_drive() {
    on_both(async |scene| {
        let before = scene.medium(1, 512);
        scene.unit.borrow_mut().is_removable = true;
        // The news comes with the write, or with the next login.
        for twists in [
            &[(WRITE, Twist::Sense([6, 0x28, 0]))][..],
            &[(WRITE, Twist::LosePower), (0x00, Twist::Sense([6, 0x28, 0]))],
        ] {
            let mut disk = scene.open().await;
            twists.iter().for_each(|(opcode, twist)| scene.twist(*opcode, twist.clone()));
            let done = disk.run(scene.node, scene.io(Io::write, 1, &[0xee; 512])).await;
            assert_eq!((done.result, scene.medium(1, 512)), (Err(Error::Changed), before.clone()));
            disk.close(scene.node).await.unwrap();
        }
    });
}

#[test]
fn srp_resets_a_unit_when_it_is_opened_for_writing_and_nobody_has_reserved_it() {
    on_both(async |scene| {
        let mut reader = scene.open_with(TARGET, CONFIG.read_only(true)).await.unwrap();
        let write = reader.submit(scene.io(Io::write, 1, &[0; 512]));
        assert_eq!(write.unwrap_err().error, Error::Invalid("the disk is read-only"));
        reader.close(scene.node).await.unwrap();
        scene.twist(0x00, Twist::Status(RESERVATION_CONFLICT));
        assert_eq!(code(scene.open_as(TARGET).await), Some(0x1800_0000));
        scene.unit.borrow_mut().is_protected = true;
        let mut disk = scene.open().await;
        assert_eq!(scene.resets(), 0);

        scene.unit.borrow_mut().is_protected = false;
        scene.twist(READ, Twist::Sense([6, 0x2a, 1]));
        scene.read_two(&mut disk).await.0.unwrap();
        assert_eq!((disk.geometry().read_only, scene.resets()), (false, scene.choose(1, 0)));
        disk.close(scene.node).await.unwrap();
        scene.open().await;
        assert_eq!(scene.resets(), scene.choose(2, 0));
    });
}

#[test]
fn srp_resets_the_unit_again_only_after_a_write_went_unanswered_and_until_that_succeeds() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        scene.unit.borrow_mut().reset_codes.extend([4, 5]);
        // SRP's asynchronous event, which tells of a reset.
        let event = [&[0x82][..], &[0; 30], &[4, 0, 0, 0, 0, 0x72, 6, 0x29, 3]].concat();
        for (twists, expected) in [
            (&[(READ, Twist::Silence)][..], 1),
            (&[(WRITE, Twist::Reset)], 1),
            (&[(WRITE, Twist::Reset), (WRITE, Twist::Reset)], 1),
            (&[(WRITE, scene.choose(Twist::Say(event), Twist::Reset))], 1),
            (&[(WRITE, Twist::Silence)], 4),
            (&[(READ, Twist::LosePower)], 4),
            (&[(WRITE, Twist::LosePower)], 5),
            (&[(WRITE, Twist::Reset), (WRITE, Twist::Silence)], 6),
            (&[(WRITE, Twist::Sense([6, 0x2a, 9])), (WRITE, Twist::LosePower)], 7),
        ] {
            twists.iter().for_each(|(opcode, twist)| scene.twist(*opcode, twist.clone()));
            for block in [1, 2] {
                let make = if twists[0].0 == READ { Io::read } else { Io::write };
                disk.submit(scene.io(make, block, &[0xee; 512])).unwrap();
            }
            scene.finish(&mut disk).await;
            assert_eq!(scene.resets(), scene.choose(expected, 0), "{twists:?}");
        }
    });
}

#[test]
fn a_disk_that_was_reserved_during_an_outage_is_not_reset() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        scene.twist(WRITE, Twist::LosePower);
        (0..20).for_each(|_| scene.twist(0x00, Twist::Status(RESERVATION_CONFLICT)));
        let done = disk.run(scene.node, scene.io(Io::write, 1, &[0xee; 512])).await;
        assert_eq!((code(done.result), scene.resets()), (Some(0x1800_0000), scene.choose(1, 0)));

        scene.unit.borrow_mut().twists.clear();
        disk.run(scene.node, scene.io(Io::write, 1, &[0xee; 512])).await.result.unwrap();
        assert_eq!(scene.resets(), scene.choose(2, 0));
    });
}

#[test]
fn a_write_that_is_answered_after_a_change_is_made_durable_anew() {
    on_both(async |scene| {
        scene.unit.borrow_mut().has_cache = false;
        scene.unit.borrow_mut().has_fua = false;
        let mut disk = scene.open().await;
        scene.unit.borrow_mut().has_cache = true;
        scene.twist(READ, Twist::Sense([6, 0x2a, 1]));
        disk.submit(scene.io(Io::read, 1, &[0; 512])).unwrap();
        disk.submit(scene.io(Io::write, 2, &[0xee; 512])).unwrap();
        scene.finish(&mut disk).await;
        assert_eq!(scene.medium(2, 512), [0xee; 512]);
    });
}

#[test]
fn a_read_that_moved_another_length_fails() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        let (under, over) =
            scene.choose((vec![(18, 0x20), (27, 1)], (18, 0x10)), (vec![(29, 0x82), (75, 1)], (29, 0x84)));
        for bytes in [under, vec![over]] {
            scene.twist(READ, Twist::Forge(bytes));
            assert!(matches!(scene.read_two(&mut disk).await, (Err(Error::Protocol(_)), None)));
        }
    });
}

#[test]
fn a_lie_costs_the_connection_and_no_data() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        let forge = |srp: &[(usize, u8)], iser: &[(usize, u8)]| Twist::Forge(scene.choose(srp, iser).into());
        let mut lies = vec![
            (forge(&[(15, 99)], &[(47, 99)]), "not under way"),
            (forge(&[(8, 1)], &[(44, 1)]), "not under way"),
            (forge(&[(18, 2), (28, 255)], &[(35, 1)]), "shorter than it says"),
            (forge(&[(0, 0x55)], &[(28, 0x25)]), scene.choose("unknown kind", "no place here")),
            (forge(&[(18, 1), (32, 255)], &[(30, 1)]), scene.choose("shorter than it says", "has failed")),
            (Twist::Cut(scene.choose(35, 75)), "shorter than it says"),
            (Twist::InvalidateAnother, "key of another command"),
            (Twist::Silence, "gave up waiting"),
            // The card refuses these, and the QP fails.
            (Twist::Overrun, ""),
            (Twist::WriteLate, ""),
        ];
        if scene.wire == Wire::Srp {
            lies.push((Twist::AnswerTwice, "not under way"));
        } else {
            lies.push((Twist::Forge(vec![(56, 1), (60, 1)]), "acknowledged a command that was not sent"));
        }
        for (lie, words) in lies {
            println!("{lie:?}");
            scene.twist(READ, lie);
            let (result, loss) = scene.read_two(&mut disk).await;
            assert!(result.is_ok() && loss.unwrap().to_string().contains(words), "{result:?} {loss:?}");
        }
    });
}

#[test]
fn the_targets_own_questions_are_answered() {
    on_both(async |scene| {
        let mut disk = scene.open().await;
        // A request that brings no credits; and a ping whose window is to be ignored.
        let mut ping = vec![0; 76];
        (ping[0], ping[28], ping[29], ping[37], ping[51], ping[59]) = (0x10, 0x20, 0x80, 4, 9, 2);
        ping[44..48].fill(255);
        scene.twist(
            READ,
            Twist::Say(scene.choose(vec![0x81, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9], ping)),
        );
        assert_eq!(scene.read_two(&mut disk).await, (Ok(()), None));
        assert_eq!(scene.read_two(&mut disk).await, (Ok(()), None));
        let answer = scene.unit.borrow_mut().heard.pop().unwrap();
        match scene.wire {
            Wire::Srp => assert_eq!(answer, (0x41_u128 << 120 | 9).to_be_bytes()),
            Wire::Iser => assert_eq!(
                (answer[28], answer[37], &answer[44..52]),
                (0x40, 4, &[255, 255, 255, 255, 0, 0, 0, 9][..])
            ),
        }
    });
}
