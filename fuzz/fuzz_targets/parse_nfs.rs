//! An NFS server's private data and replies, from the RPC-over-RDMA header to each operation's results.

#![no_main]
#![expect(dead_code, reason = "the client uses the rest")]

#[path = "../../mlx-protocols/src/nfs/wire/mod.rs"]
mod wire;

use libfuzzer_sys::fuzz_target;
use mlx_core::rdma::RemoteRegion;
// Those files name it by its place in `mlx-protocols`.
use mlx_protocols::Error;

use self::wire::replies::Results;
use self::wire::rpc::{self, Reply};
use self::wire::{Cookie, Sequence};

const CHUNK: RemoteRegion = RemoteRegion { address: 0, length: 9, key: 0 };

fn read_on(results: &Results<'_>) {
    let fresh = || results.clone();
    let _ = (fresh().exchange_id(), fresh().reclaim_complete(), fresh().create(), fresh().commit());
    let _ = (fresh().look_up(true, false), fresh().look_up(false, true));
    if let Ok(terms) = fresh().create_session() {
        assert!(terms.slots > 0 && terms.most_bytes >= 512);
    }
    if let Ok((bytes, at_end)) = fresh().read(CHUNK) {
        assert!(bytes <= 9 && (bytes > 0 || at_end));
    }
    if let Ok(written) = fresh().write(9, true) {
        assert!((1..=9).contains(&written.bytes) && written.cached_under.is_none());
    }
    let mut entries = 0;
    let listed = fresh().list(Cookie::default(), &mut |entry| {
        assert!(!entry.name.is_empty() && entry.name != b".." && !entry.name.contains(&b'/'));
        entries += 1;
    });
    match listed {
        Ok(Some(next)) => assert!(entries > 0 && next.position != 0),
        Ok(None) => {}
        Err(_) => assert_eq!(entries, 0),
    }
}

fuzz_target!(|input: &[u8]| {
    assert!((1024..=rpc::RECEIVE_BYTES).contains(&rpc::longest_reply(input)));
    // The input is a whole message; and, so that the results are reached at once, the words after sound headers.
    let headers = [0, 1, 1, 0, 0, 1, 1, 0, 8, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0];
    let words = headers.iter().chain(input).flat_map(|&word| u32::from(word).to_be_bytes());
    for message in [input, &words.collect::<Vec<_>>()] {
        let Ok(mut results) = Reply::parse(message).and_then(Results::of) else { continue };
        read_on(&results);
        if results.sequence(Sequence { session: [0; 16], number: 1, slot: 0, highest_slot: 0 }).is_ok() {
            read_on(&results);
        }
    }
});
