//! Memory windows.

use mlx_core::Error;
use mlx_core::rdma::{
    Access, CompletionSyndrome, MemoryWindow, Outcome, RdmaError, RemoteRegion, Request, Span, WindowScope,
};
use mlx_sim::Profile;

use crate::rig::{Node, On, Pair, Rig, cause, contents, message, on_each_link, on_roce, small, with_rig};

fn window(node: &mut Node, scope: WindowScope) -> MemoryWindow {
    node.device.create_window(&node.domain, scope).on(&node.card).unwrap()
}

#[track_caller]
fn bind(rig: &Rig, pair: &mut Pair, window: &mut MemoryWindow, span: Span, access: Access) -> RemoteRegion {
    pair.change_key(window.bind(span, access).id(7)).unwrap();
    let end = rig.next(pair);
    assert_eq!((end.id, end.outcome), (7, Ok(Outcome::Done)));
    window.remote()
}

#[track_caller]
fn is_refused(rig: &Rig, pair: &mut Pair, request: Request<'_, mlx_core::rdma::Reliable>) {
    assert_eq!(cause(&rig.run(pair, request)), CompletionSyndrome::REMOTE_ACCESS);
}

#[test]
fn a_window_opens_its_part_with_its_rights_and_no_more() {
    on_each_link(|rig| {
        let (memory, region) = rig.b.region(&[0; 9000], Access::LOCAL_WRITE);
        for (scope, trespass) in [WindowScope::QueuePair, WindowScope::Domain]
            .into_iter()
            .flat_map(|scope| (0..4).map(move |it| (scope, it)))
        {
            let ((mut a, mut b), mut window) = (rig.reliable(), window(&mut rig.b, scope));
            let rights = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
            let lent = bind(rig, &mut b, &mut window, region.span(4088, 16).unwrap(), rights);
            rig.done(&mut a, Request::write(&[1; 16], lent));
            let added = rig.run(&mut a, Request::fetch_and_add(lent.at(8), u64::from_ne_bytes([1; 8])));
            assert_eq!(added.outcome, Ok(Outcome::Fetched(u64::from_ne_bytes([1; 8]))));
            let request = match trespass {
                0 => Request::write(&[9; 9], lent.at(8)),
                1 => Request::write(&[9], lent.at(u64::MAX)),
                2 => Request::read(rig.a.room(1), lent),
                _ => Request::write(&[9], region.remote()),
            };
            is_refused(rig, &mut a, request);
            assert!(contents(&memory) == [&[0; 4088][..], &[1; 8], &[2; 8], &[0; 4896]].concat());
        }
    });
}

#[test]
fn only_a_window_of_the_domain_is_open_to_other_connections() {
    on_roce(|rig| {
        let (_memory, region) = rig.b.region(&[0; 8], Access::LOCAL_WRITE);
        for (scope, is_open) in [(WindowScope::QueuePair, false), (WindowScope::Domain, true)] {
            let ((_a, mut b), (mut other, _peer)) = (rig.reliable(), rig.reliable());
            let mut window = window(&mut rig.b, scope);
            let lent = bind(rig, &mut b, &mut window, region.span(0, 8).unwrap(), Access::ALL);
            assert_eq!(rig.run(&mut other, Request::write(b"x", lent)).outcome.is_ok(), is_open);
        }
    });
}

#[test]
fn each_way_of_closing_a_window_closes_it() {
    on_roce(|rig| {
        for way in 0..6 {
            let scope = if way < 2 { WindowScope::Domain } else { WindowScope::QueuePair };
            let ((mut a, mut b), mut window) = (rig.reliable(), window(&mut rig.b, scope));
            let (memory, region) = rig.b.region(&[0; 8], Access::LOCAL_WRITE);
            let span = region.span(0, 8).unwrap();
            let lent = bind(rig, &mut b, &mut window, span, Access::ALL);
            rig.done(&mut a, Request::write(b"in", lent));
            match way {
                0 => _ = bind(rig, &mut b, &mut window, span, Access::ALL),
                1 | 2 => {
                    b.change_key(window.unbind()).unwrap();
                    assert_eq!(rig.next(&mut b).outcome, Ok(Outcome::Done));
                }
                3 => {
                    b.receive(0, &[]).unwrap();
                    rig.done(&mut a, Request::send_and_invalidate(b"", lent));
                    assert_eq!(message(&rig.next(&mut b)).invalidated, Some(lent.key));
                }
                4 => drop(window),
                _ => drop(region),
            }
            rig.b.device.settle().on(&rig.b.card).unwrap();
            is_refused(rig, &mut a, Request::write(b"out", lent));
            assert_eq!(contents(&memory), *b"in\0\0\0\0\0\0", "way {way}");
        }
    });
}

#[test]
fn an_old_name_opens_nothing_even_when_its_key_comes_round_again() {
    on_roce(|rig| {
        let ((mut a, mut b), mut window) = (rig.reliable(), window(&mut rig.b, WindowScope::Domain));
        let (_memory, region) = rig.b.region(&[0; 8], Access::LOCAL_WRITE);
        let mut names = std::iter::repeat_with(|| {
            bind(rig, &mut b, &mut window, region.span(0, 8).unwrap(), Access::ALL)
        });
        let first = names.next().unwrap();
        let same_key = names.take(256).find(|later| later.key == first.key).unwrap();
        rig.done(&mut a, Request::write(b"x", same_key));
        is_refused(rig, &mut a, Request::write(b"x", first));
    });
}

#[test]
fn a_window_grants_no_write_that_its_region_denies() {
    on_roce(|rig| {
        let ((mut a, mut b), mut window) = (rig.reliable(), window(&mut rig.b, WindowScope::QueuePair));
        let (memory, region) = rig.b.region(&[0], Access::LOCAL_READ);
        let lent = bind(rig, &mut b, &mut window, region.span(0, 1).unwrap(), Access::ALL);
        rig.done(&mut a, Request::read(rig.a.room(1), lent));
        is_refused(rig, &mut a, Request::write(&[1], lent));
        assert_eq!(contents(&memory), [0]);
    });
}

#[test]
fn misuse_is_refused() {
    on_roce(|rig| {
        let ((mut a, mut b), mut window) = (rig.reliable(), window(&mut rig.b, WindowScope::QueuePair));
        let (_memory, region) = rig.b.region(&[0; 8], Access::LOCAL_WRITE);
        let span = region.span(0, 8).unwrap();
        assert_eq!(a.change_key(window.bind(span, Access::ALL)).unwrap_err().error, RdmaError::WrongDomain);
        let empty = region.span(0, 0).unwrap();
        assert_eq!(
            b.change_key(window.bind(empty, Access::ALL)).unwrap_err().error,
            RdmaError::EmptyExtent(0)
        );
        let stranger = rig.a.device.create_window(&rig.b.domain, WindowScope::Domain).on(&rig.a.card);
        assert_eq!(stranger.map(drop), Err(Error::WrongDevice));
        bind(rig, &mut b, &mut window, span, Access::ALL);
        b.change_key(window.bind(span, Access::ALL)).unwrap();
        assert!(rig.next(&mut b).outcome.is_err(), "an open window of a queue pair was bound again");
    });
    with_rig(Profile::Cx4Lx, small().registers_atomics(false), |rig| {
        let ((_a, mut b), mut window) = (rig.reliable(), window(&mut rig.b, WindowScope::QueuePair));
        let (_memory, region) = rig.b.region(&[0; 8], Access::LOCAL_WRITE);
        let span = region.span(0, 8).unwrap();
        assert_eq!(b.change_key(window.bind(span, Access::ALL)).unwrap_err().error, RdmaError::NoAtomics);
        bind(rig, &mut b, &mut window, span, Access::REMOTE_WRITE);
    });
}
