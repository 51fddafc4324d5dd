//! The card hands out the numbers of keys and queue pairs again. Nothing old may pass for what is new.

use mlx_core::Config;
use mlx_core::rdma::{
    Access, CompletionSyndrome, FastRegion, Gid, Memory, MemoryRegion, Outcome, QueuePairConfig, Reliable,
    RemoteRegion, Request, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_sim::{ObjectKind, Profile, SimHal};

use crate::rig::{
    Node, On, Pair, Rig, cause, contents, message, on_each_link, on_roce, small, with_configured_rig,
};

impl Node {
    fn fast_region(&mut self, memory: &Memory) -> FastRegion {
        self.device.create_fast_region(&self.domain, &[memory.whole()]).on(&self.card).unwrap()
    }

    fn open_to_peers(&mut self, memory: &Memory) -> MemoryRegion {
        self.device.register(&self.domain, &[memory.whole()], Access::ALL).on(&self.card).unwrap()
    }

    pub(crate) fn shared_receives(&mut self, buffers: usize) -> SharedReceiveQueue<SimHal, Reliable> {
        let create = self.device.create_shared_receives(&self.domain, SharedReceiveConfig::new(buffers));
        let mut shared = create.on(&self.card).unwrap();
        for (id, buffer) in (0..).zip(self.device.create_buffers(buffers, 1 << 17).unwrap()) {
            shared.receive(id, buffer).unwrap();
        }
        shared
    }

    fn queue_pairs(&mut self) -> usize {
        self.device.settle().on(&self.card).unwrap();
        self.card.live_objects().iter().filter(|object| object.kind == ObjectKind::QueuePair).count()
    }
}

impl Rig {
    /// Opens `memory` and closes it again, and returns what a peer would have been told.
    fn lend(&self, pair: &mut Pair, fast: &mut FastRegion, memory: &Memory) -> RemoteRegion {
        pair.register(0, fast, &[memory.whole()], Access::ALL).unwrap();
        pair.invalidate(0, fast).unwrap();
        assert_eq!([(); 2].map(|()| self.next(pair).outcome), [Ok(Outcome::Done); 2]);
        fast.remote()
    }

    /// Shows that `stale` opens nothing of the first card's.
    #[track_caller]
    fn refuses(&mut self, stale: RemoteRegion) {
        for request in [Request::write(b"stale", stale), Request::read(self.b.room(5), stale)] {
            let (_a, mut b) = self.reliable();
            assert_eq!(cause(&self.run(&mut b, request)), CompletionSyndrome::REMOTE_ACCESS);
        }
    }
}

#[test]
fn the_keys_of_a_dropped_fast_region_open_no_later_region() {
    on_roce(|rig| {
        let ((mut a, _b), memory) = (rig.reliable(), rig.a.device.create_memory(8).unwrap());
        for transfers in [1, 2, 5, 253] {
            let mut fast = rig.a.fast_region(&memory);
            let held: Vec<_> = (0..transfers).map(|_| rig.lend(&mut a, &mut fast, &memory)).collect();
            drop(fast);
            let later = rig.a.open_to_peers(&memory);
            assert_eq!(later.remote().key >> 8, held[0].key >> 8, "the card did not reuse the index");
            held.iter().take(3).for_each(|&stale| rig.refuses(stale));
            assert!(held.iter().all(|stale| stale.key != later.remote().key));
        }
        assert_eq!(contents(&memory), [0; 8]);
    });
}

#[test]
fn a_revoked_key_is_not_its_successors_however_many_came_between() {
    on_roce(|rig| {
        let ((mut a, _b), memory) = (rig.reliable(), rig.a.device.create_memory(8).unwrap());
        for between in [0, 251, 252, 253, 254] {
            for successor_is_fast in [false, true] {
                let old = rig.a.open_to_peers(&memory);
                (0..between).for_each(|_| drop(rig.a.open_to_peers(&memory)));
                let stale = old.remote();
                drop(old);
                let key = if successor_is_fast {
                    let mut fast = rig.a.fast_region(&memory);
                    rig.lend(&mut a, &mut fast, &memory).key
                } else {
                    rig.a.open_to_peers(&memory).remote().key
                };
                assert!(key >> 8 == stale.key >> 8 && key != stale.key, "{key:#x} after {between}");
            }
        }
    });
}

#[test]
fn a_key_that_comes_round_again_opens_nothing_at_its_old_address() {
    on_roce(|rig| {
        let ((mut a, _b), memory) = (rig.reliable(), rig.a.device.create_memory(8).unwrap());
        let mut fast = rig.a.fast_region(&memory);
        let (stale, span) = (rig.lend(&mut a, &mut fast, &memory), fast.span(0, 8).unwrap());
        (0..253).for_each(|_| _ = rig.lend(&mut a, &mut fast, &memory));
        a.register(0, &mut fast, &[memory.whole()], Access::ALL).unwrap();
        assert_eq!((rig.next(&mut a).outcome, fast.remote().key), (Ok(Outcome::Done), stale.key));
        rig.refuses(stale);
        assert_eq!(cause(&rig.run(&mut a, Request::send(span))), CompletionSyndrome::LOCAL_PROTECTION);
        drop(fast);

        let stale = rig.a.open_to_peers(&memory).remote();
        let mut later = std::iter::repeat_with(|| rig.a.open_to_peers(&memory)).take(600);
        let _same_key = later.find(|region| region.remote().key == stale.key).unwrap();
        rig.refuses(stale);
    });
}

#[test]
fn keys_are_not_repeated_in_a_new_domain_or_after_a_recovery() {
    with_configured_rig(Profile::Cx4Lx, small(), Config::new().recoverable(), |rig| {
        let memory = rig.a.device.create_memory(8).unwrap();
        let (mut keys, mut held) = (std::collections::BTreeSet::new(), Vec::new());
        for round in 0..120 {
            if round % 10 == 0 {
                rig.recover();
            }
            rig.a.domain = rig.a.device.create_domain().on(&rig.a.card).unwrap();
            let region = rig.a.open_to_peers(&memory);
            held.last().into_iter().for_each(|&stale| rig.refuses(stale));
            assert!(keys.insert(region.remote().key), "round {round} repeats a key");
            held.push(region.remote());
        }
    });
}

#[test]
fn a_dropped_queue_pair_keeps_its_number_until_its_messages_are_polled() {
    on_each_link(|rig| {
        let (mut shared, config) = (rig.b.shared_receives(4), QueuePairConfig::reliable());
        // The ring of completions goes round twice.
        for _ in 0..8 {
            let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
            let (mut a, b) = rig.connect(a, b);
            [b"one", b"two"].into_iter().for_each(|text| rig.done(&mut a, Request::send(text)));
            let old = b.number();
            drop(b);
            for text in [b"one", b"two"] {
                let new = [rig.b.idle(config.shared_receives(&shared)), rig.b.idle(config)];
                let arrived = rig.until(|| shared.poll());
                assert_eq!(message(&arrived).queue_pair, old);
                assert!(new.iter().all(|new| new.number() != old), "the message seems to be a new one's");
                assert_eq!(arrived.buffer.as_deref(), Some(&text[..]));
                shared.receive(0, arrived.buffer.unwrap()).unwrap();
            }
            assert_eq!(rig.b.queue_pairs(), 0);
        }
    });
}

#[test]
fn only_its_own_messages_in_a_queue_that_can_be_polled_keep_a_dropped_queue_pair() {
    on_roce(|rig| {
        let (shared, config) = (rig.b.shared_receives(4), QueuePairConfig::reliable());
        let [(mut a, spoken_to), (_, silent)] = [(); 2].map(|()| {
            let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
            rig.connect(a, b)
        });
        rig.done(&mut a, Request::send(b"unread"));
        drop((spoken_to, silent));
        assert_eq!(rig.b.queue_pairs(), 1);
        drop(shared);
        assert_eq!(rig.b.queue_pairs(), 0);
    });
}

#[test]
fn a_buffer_that_grows_shows_nothing_of_an_earlier_message() {
    on_each_link(|rig| {
        let (mut a, mut b) = rig.reliable();
        let mut buffer = rig.b.room(64);
        for text in [&b"a secret of the first"[..], b"hi"] {
            b.receive(0, buffer).unwrap();
            rig.done(&mut a, Request::send(text));
            buffer = rig.next(&mut b).buffer.unwrap();
        }
        buffer.set_len(8).unwrap();
        a.receive(0, rig.a.room(64)).unwrap();
        rig.done(&mut b, Request::send(buffer));
        assert_eq!(*rig.next(&mut a).buffer.unwrap(), *b"hi\0\0\0\0\0\0");
    });
}

#[test]
fn a_member_is_not_connected_anew_while_its_last_peers_messages_wait() {
    on_each_link(|rig| {
        let (mut shared, config) = (rig.b.shared_receives(4), QueuePairConfig::reliable());
        let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
        let (mut a, b) = rig.connect(a, b);
        rig.done(&mut a, Request::send(b"old"));
        let ((b, _), next) = (rig.b.reset(b), rig.a.idle(config));
        let refused = rig.b.device.connect(b, next.endpoint()).on(&rig.b.card).unwrap_err();
        assert_eq!(refused.error, mlx_core::rdma::RdmaError::CompletionsPending.into());
        assert_eq!(rig.until(|| shared.poll()).buffer.as_deref(), Some(&b"old"[..]));
        rig.connect(next, refused.returned);
    });
}

#[test]
fn in_a_long_ledger_each_dropped_handle_still_loses_its_youngest_object_first() {
    on_roce(|rig| {
        let (node, group) = (&mut rig.a, Gid::from(std::net::IpAddr::from([239, 1, 1, 1])));
        let mut others =
            Vec::from_iter((0..100).map(|_| node.device.create_domain().on(&node.card).unwrap()));
        for older_first in [false, true] {
            others.pop();
            let mut pairs = Vec::from([(); 2].map(|()| node.datagrams(QueuePairConfig::datagram(1))));
            pairs.iter_mut().for_each(|pair| node.device.join_multicast(pair, group).on(&node.card).unwrap());
            drop(pairs.remove(usize::from(!older_first)));
            drop(pairs);
            assert_eq!(node.queue_pairs(), 0);
        }
    });
}
