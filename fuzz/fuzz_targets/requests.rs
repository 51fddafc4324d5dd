//! The model, on send requests (WQEs) that were damaged after the driver wrote them.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::Operation;
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::SendConfig;
use mlx_core::regs::work_request::SEGMENT_SIZE;
use mlx_fuzz::kept::{Kept, Played, assert_buffers_return};
use mlx_fuzz::traffic::{Asked, Recipe};
use mlx_fuzz::{PHYSICAL, Patch, pick};
use mlx_sim::Profile;

#[derive(Arbitrary, Debug)]
struct Input {
    profile: u8,
    bursts: Vec<DamagedBurst>,
}

#[derive(Arbitrary, Debug)]
struct DamagedBurst {
    frames: Vec<(Recipe, Asked)>,
    /// The changes to its requests.
    patches: Vec<Patch>,
}

thread_local! {
    static BENCHES: Kept<Profile, Played> = Kept::default();
}

fuzz_target!(|input: Input| {
    let profile = pick(&PHYSICAL, input.profile);
    BENCHES.with(|kept| kept.with(profile, || Played::start(profile), |it| it.run(&|it| run(it, &input))));
});

fn run(bench: &mut Played, input: &Input) {
    let Played { card, device, wire, bus } = bench;
    let delay = &mut card.delay();
    let pool = device.create_pool(PoolConfig::new(64).buffer_size(512)).unwrap();
    let mut tx =
        device.create_send_queue(&pool, SendConfig::new().depth(64).all_offloads()).wait(delay).unwrap();
    let (ring, mut burst) = (bus.send_ring(), pool.burst(4).unwrap());

    let mut damaged = false;
    for DamagedBurst { frames, patches } in input.bursts.iter().take(6) {
        for (recipe, asked) in frames.iter().take(4) {
            if burst.push(&recipe.build(3000, &mut 0)).is_ok() {
                burst.get_mut(burst.len() - 1).unwrap().set_offloads(asked.offloads());
            }
        }
        let start = ring.posted();
        let sent = tx.send(&mut burst);
        burst.clear();
        if !sent.is_ok_and(|count| count != 0) {
            continue;
        }
        let segments = 0..4 * usize::from(ring.posted().wrapping_sub(start));
        let mut requests: Vec<[u8; SEGMENT_SIZE]> =
            segments.map(|index| ring.segment(start, index)).collect();
        patches.iter().for_each(|patch| patch.apply(requests.as_flattened_mut()));
        requests.iter().enumerate().for_each(|(index, segment)| ring.set_segment(start, index, segment));
        damaged |= !patches.is_empty();

        card.write_bar(ring.doorbell() as u64, &ring.take_doorbell());
        card.advance(Duration::from_millis(1));
        let completed = tx.reclaim(&mut burst).is_ok() && tx.is_idle();
        assert!(damaged || (completed && card.violations().is_empty()), "sound requests were refused");
        assert!(wire.take().iter().all(|frame| (60..=1522).contains(&frame.len())), "a frame broke the MTU");
    }

    drop((tx, burst));
    assert_buffers_return(bench, &pool);
    // A damaged request may name any address.
    bench.card.forget_violations();
}
