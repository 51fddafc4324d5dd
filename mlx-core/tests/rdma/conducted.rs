//! CORE-Direct. The `collective` example puts it together among eight nodes.

use std::time::Duration;

use mlx_core::Error;
use mlx_core::rdma::{
    Access, Outcome, QueuePairConfig, RdmaError, Reliable, Request, SharedCompletionConfig,
    SharedCompletionQueue, Step,
};
use mlx_sim::{Profile, SimHal};

use crate::rig::{Node, On, Pair, Rig, contents, on_each_link, on_roce, small, with_rig};

fn conductor(node: &mut Node) -> Pair {
    let idle = node.idle(QueuePairConfig::reliable().conductor());
    let itself = idle.endpoint();
    node.device.connect(idle, itself).on(&node.card).unwrap()
}

fn completions(node: &mut Node) -> SharedCompletionQueue<SimHal> {
    node.device.create_shared_completions(SharedCompletionConfig::new(0, 256)).on(&node.card).unwrap()
}

/// `a`'s has `config`.
fn connected(rig: &mut Rig, config: QueuePairConfig<'_, Reliable>) -> (Pair, Pair) {
    let (a, b) = (rig.a.idle(config), rig.b.idle(QueuePairConfig::reliable().receiver_retries(None)));
    rig.connect(a, b)
}

/// The rings, the CQ and the hidden completions all come round several times.
fn relay(rig: &mut Rig) {
    let (mut conductor, arrivals) = (conductor(&mut rig.a), completions(&mut rig.a));
    let (mut a, mut b) =
        connected(rig, QueuePairConfig::reliable().managed_sends().receives_complete_on(&arrivals));
    let ((_own, text), (memory, region)) =
        (rig.a.region(&[0; 4], Access::ALL), rig.b.region(&[0; 4], Access::ALL));
    let text = text.span(0, 4).unwrap();
    for turn in 1..=300u32 {
        (0..2).for_each(|_| a.receive(0, text).unwrap());
        a.post(Request::write(text, region.remote()).signalled(false)).unwrap();
        conductor.conduct(Step::wait(&arrivals, 2 * turn).signalled(false)).unwrap();
        conductor.conduct(Step::enable_sends(&mut a).id(turn.into())).unwrap();

        rig.done(&mut b, Request::send(b"half"));
        (0..10).for_each(|_| rig.pass(Duration::from_micros(20)));
        assert!(conductor.poll().unwrap().is_none());
        assert_eq!(contents(&memory), (turn - 1).to_be_bytes());
        b.post(Request::send(&turn.to_be_bytes()).signalled(false)).unwrap();
        rig.until(|| Ok((contents(&memory) == turn.to_be_bytes()).then_some(())));

        assert_eq!(rig.next(&mut conductor).id, turn.into());
        (0..2).for_each(|_| assert!(arrivals.poll().unwrap().unwrap().outcome.is_ok()));
        assert!(a.poll().unwrap().is_none());
    }
}

#[test]
fn a_request_goes_when_the_count_is_reached_and_not_before() {
    on_each_link(relay);
    // A page of its own for BlueFlame would part a queue pair from the others.
    with_rig(Profile::Cx4Lx, small().write_combining(true), relay);
}

#[test]
fn only_what_was_posted_before_the_step_is_enabled() {
    on_roce(|rig| {
        let mut conductor = conductor(&mut rig.a);
        let (mut a, mut b) = connected(rig, QueuePairConfig::reliable().managed_receives());
        for id in 0..3 {
            a.receive(id, rig.a.room(8)).unwrap();
            b.post(Request::send(b"x")).unwrap();
            (0..5).for_each(|_| rig.pass(Duration::from_millis(10)));
            assert!(a.poll().unwrap().is_none() && b.poll().unwrap().is_none());
            conductor.conduct(Step::enable_receives(&mut a)).unwrap();
            assert_eq!((rig.next(&mut a).id, rig.next(&mut b).outcome), (id, Ok(Outcome::Done)));
        }
    });
}

#[test]
fn a_conductor_holds_its_own_requests_behind_a_wait() {
    on_roce(|rig| {
        let arrivals = completions(&mut rig.a);
        let (mut a, mut b) =
            connected(rig, QueuePairConfig::reliable().conductor().receives_complete_on(&arrivals));
        a.receive(0, &[]).unwrap();
        b.receive(0, rig.b.room(8)).unwrap();
        a.conduct(Step::wait(&arrivals, 0).signalled(false)).unwrap();
        a.conduct(Step::wait(&arrivals, 1).signalled(false)).unwrap();
        a.post(Request::send(b"answer")).unwrap();
        rig.quiesce();
        assert!(b.poll().unwrap().is_none());
        rig.done(&mut b, Request::send(b""));
        assert_eq!(*rig.next(&mut b).buffer.unwrap(), *b"answer");
    });
}

/// Else the card would later run the old read, into a buffer that the program has got back.
#[test]
fn a_queue_pair_with_a_step_to_come_is_not_reset_or_shared_out_or_freed() {
    on_roce(|rig| {
        let (mut first, mut second, never) =
            (conductor(&mut rig.a), conductor(&mut rig.a), completions(&mut rig.a));
        let (mut a, _b) = connected(rig, QueuePairConfig::reliable().managed_sends());
        let (_memory, region) = rig.b.region(&[7; 8], Access::ALL);
        a.post(Request::read(rig.a.room(8), region.remote())).unwrap();
        first.conduct(Step::wait(&never, 1)).unwrap();
        first.conduct(Step::enable_sends(&mut a).signalled(false)).unwrap();
        assert_eq!(second.conduct(Step::enable_sends(&mut a)), Err(RdmaError::Conducted));
        let refused = rig.a.device.reset(a, drop).on(&rig.a.card).unwrap_err();
        assert_eq!(refused.error, RdmaError::Conducted.into());

        assert_eq!(rig.a.reset(first).1.len(), 2);
        let mut a = refused.returned;
        second.conduct(Step::enable_sends(&mut a)).unwrap();
        assert_eq!(*rig.next(&mut a).buffer.unwrap(), [7; 8]);
        rig.next(&mut second);
        rig.a.reset(a);

        let (mut a, _b) = connected(rig, QueuePairConfig::reliable().managed_sends());
        a.post(Request::read(rig.a.room(8), region.remote())).unwrap();
        second.conduct(Step::wait(&never, 1)).unwrap();
        second.conduct(Step::enable_sends(&mut a)).unwrap();
        let destroyed = |node: &mut Node| {
            node.device.settle().on(&node.card).unwrap();
            node.card.commands().iter().filter(|it| it.opcode == mlx_core::regs::Opcode::DESTROY_QP).count()
        };
        let before = destroyed(&mut rig.a);
        drop((a, never));
        assert_eq!(destroyed(&mut rig.a), before);
        drop(second);
        assert_eq!(destroyed(&mut rig.a), before + 2);
    });
}

#[test]
fn misuse_is_refused() {
    on_roce(|rig| {
        let (mut conductor, own, foreign) =
            (conductor(&mut rig.a), completions(&mut rig.a), completions(&mut rig.b));
        let (mut managed, mut plain) = connected(rig, QueuePairConfig::reliable().managed_sends());
        let lacks = |option| Err(RdmaError::NotConfigured(option));
        assert_eq!(managed.conduct(Step::wait(&own, 1)), lacks("conductor"));
        assert_eq!(conductor.conduct(Step::enable_receives(&mut managed)), lacks("managed_receives"));
        assert_eq!(conductor.conduct(Step::enable_sends(&mut plain)), lacks("managed_sends"));
        assert_eq!(conductor.conduct(Step::wait(&foreign, 1)), Err(RdmaError::WrongDomain));
        let refused = managed.post(Request::send(&[0; 45])).unwrap_err();
        assert_eq!(refused.error, RdmaError::TooLarge { what: "inline bytes", count: 45, most: 44 });

        let Node { card, device, domain, address } = &mut rig.a;
        let shared = device
            .create_shared_receives(domain, mlx_core::rdma::SharedReceiveConfig::new(1))
            .on(card)
            .unwrap();
        let config = QueuePairConfig::reliable().managed_receives();
        for config in [config.conductor(), config.shared_receives(&shared)] {
            let outcome = device.create_queue_pair(domain, address, config).on(card);
            assert!(matches!(outcome, Err(Error::Invalid { .. })), "{config:?}");
        }
    });
}
