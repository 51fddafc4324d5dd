//! An NFS server's private data and replies, from the RPC-over-RDMA header to each operation's results.

#![no_main]
#![expect(dead_code, reason = "the client uses the rest")]

#[path = "../../mlx-protocols/src/nfs/wire/mod.rs"]
mod wire;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::rdma::RemoteRegion;
use mlx_fuzz::{Patch, pick};
// Those files name it by its place in `mlx-protocols`.
use mlx_protocols::Error;

use self::wire::replies::Results;
use self::wire::rpc::{self, Reply};
use self::wire::{Cookie, Sequence};

/// The bytes that each READ and WRITE asks for.
const ASKED: u32 = 9;
const CHUNK: RemoteRegion = RemoteRegion { address: 0, length: ASKED as u64, key: 0 };
/// In a sound reply, stands for the count of bytes that the server claims.
const COUNT: u32 = u32::MAX;

/// The RPC-over-RDMA header with a write chunk, the RPC header, and the COMPOUND's status and tag.
const HEADERS: &[u32] = &[0, 1, 1, 0, 0, 1, 1, 0, COUNT, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
// Each result starts with its operation and its status.
const SEQUENCE: &[u32] = &[53, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0];
const PUTFH: &[u32] = &[22, 0];
const GETFH: &[u32] = &[10, 0, 4, 7];
const GETATTR: &[u32] = &[9, 0, 1, 0x12, 12, 1, 0, 9];
const OPEN: &[u32] = &[18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 3, 1, 0];
const READDIR: &[u32] = &[26, 0, 0, 1, 1, 0, 3, 2, 0x2e61_0000, 1, 0x12, 12, 1, 0, 9, 0, 0];

/// The sound results of a call, and what reads and checks them.
type Call = (&'static [&'static [u32]], fn(Results<'_>) -> Result<(), Error>);

const CALLS: [Call; 12] = [
    (&[&[42, 0, 0, 1, 1, 0]], |results| results.exchange_id().map(drop)),
    (&[&[43, 0, 0, 0, 0, 0, 1, 0, 0, 8192, 8192, 0, 8, 4]], |results| {
        results.create_session().map(|terms| assert!(terms.slots > 0 && terms.most_bytes >= 512))
    }),
    (&[&[44, 0]], |results| results.destroy_session()),
    (&[&[57, 0]], |results| results.destroy_client()),
    (&[SEQUENCE, &[58, 0]], |results| in_session(results)?.reclaim_complete()),
    (&[SEQUENCE, &[24, 0], GETFH, GETATTR], |results| in_session(results)?.look_up(true, false).map(drop)),
    (&[SEQUENCE, PUTFH, &[15, 0], GETFH, GETATTR], |results| {
        in_session(results)?.look_up(false, true).map(drop)
    }),
    (&[SEQUENCE, PUTFH, READDIR], |results| list(in_session(results)?)),
    (&[SEQUENCE, PUTFH, OPEN, GETFH, &[4, 0]], |results| in_session(results)?.create().map(drop)),
    (&[SEQUENCE, PUTFH, &[25, 0, 0, COUNT]], |results| {
        let (bytes, at_end) = in_session(results)?.read(CHUNK)?;
        assert!(bytes <= ASKED && (bytes > 0 || at_end));
        Ok(())
    }),
    (&[SEQUENCE, PUTFH, &[38, 0, COUNT, 2, 0, 1]], |results| {
        let written = in_session(results)?.write(ASKED.into(), true)?;
        assert!((1..=ASKED).contains(&written.bytes) && written.cached_under.is_none());
        Ok(())
    }),
    (&[SEQUENCE, PUTFH, &[5, 0, 0, 1]], |results| in_session(results)?.commit().map(drop)),
];

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    call: u8,
    count: u8,
    cut: Option<u8>,
    patches: Vec<Patch>,
    /// The private data, and also a whole message.
    raw: &'a [u8],
}

fn in_session(mut results: Results<'_>) -> Result<Results<'_>, Error> {
    results.sequence(Sequence { session: [0; 16], number: 1, slot: 0, highest_slot: 0 })?;
    Ok(results)
}

fn list(results: Results<'_>) -> Result<(), Error> {
    let mut entries = 0;
    let listed = results.list(Cookie::default(), &mut |entry| {
        assert!(!matches!(entry.name, b"" | b"." | b"..") && !entry.name.contains(&b'/'));
        entries += 1;
    });
    match listed {
        Ok(Some(next)) => assert!(entries > 0 && next.position != 0),
        Ok(None) => {}
        Err(_) => assert_eq!(entries, 0),
    }
    listed.map(drop)
}

fuzz_target!(|input: Input| {
    assert!((1024..=rpc::RECEIVE_BYTES).contains(&rpc::longest_reply(input.raw)));
    let ((results, check), count) = (pick(&CALLS, input.call), u32::from(input.count));
    let read = |message: &[u8]| Reply::parse(message).and_then(Results::of).and_then(check);
    let _ = read(input.raw);

    let words = [HEADERS, &[results.len() as u32], &results.concat()].concat();
    let words =
        Vec::from_iter(words.into_iter().map(|it| if it == COUNT { count } else { it }.to_be_bytes()));
    let mut message = words.into_flattened();
    input.patches.iter().for_each(|patch| patch.apply(&mut message));
    message.truncate(input.cut.map_or(usize::MAX, usize::from));
    let is_sound = input.patches.is_empty() && input.cut.is_none() && (1..=ASKED).contains(&count);
    assert!(read(&message).is_ok() || !is_sound, "a sound reply was refused");
});
