//! Hostile frames from the caller, with any offloads: the driver must refuse whatever the card would.

#![no_main]

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::Operation;
use mlx_core::dma::{Checksums, PoolConfig};
use mlx_core::ethernet::SendConfig;
use mlx_fuzz::kept::{Kept, Modelled, assert_buffers_return};
use mlx_fuzz::traffic::{Asked, Recipe, VXLAN_PORT};
use mlx_fuzz::{PHYSICAL, pick};
use mlx_sim::Profile;

#[derive(Arbitrary, Debug)]
struct Input {
    profile: u8,
    buffer_size: u8,
    all_offloads: bool,
    inline_up_to: Option<u8>,
    frames: Vec<(Recipe, Asked)>,
}

thread_local! {
    static BENCHES: Kept<Profile, Modelled> = Kept::default();
}

fuzz_target!(|input: Input| {
    let profile = pick(&PHYSICAL, input.profile);
    BENCHES.with(|kept| kept.with(profile, || Modelled::start(profile), |it| it.run(&|it| run(it, &input))));
});

fn run(bench: &mut Modelled, input: &Input) {
    let Modelled { card, device, wire, .. } = bench;
    let delay = &mut card.delay();
    let size = pick(&[2048, 64, 100, 512], input.buffer_size);
    let pool = device.create_pool(PoolConfig::new(100).buffer_size(size)).unwrap();
    let config = SendConfig::new().depth(64).inline_up_to(input.inline_up_to.unwrap_or(0).into());
    let config = if input.all_offloads { config.all_offloads() } else { config };
    let mut tx = device.create_send_queue(&pool, config).wait(delay).unwrap();
    // Not every card has tunnels.
    let _ = device.add_vxlan_port(VXLAN_PORT).wait(delay);

    let mut burst = pool.burst(1).unwrap();
    for (recipe, asked) in input.frames.iter().take(8) {
        let mut frame = recipe.build(5000, &mut 0);
        if burst.push(&frame).is_err() {
            continue;
        }
        burst.get_mut(0).unwrap().set_offloads(asked.offloads());
        if let Err(refusal) = tx.send(&mut burst) {
            let kept: Vec<_> = burst.get(0).unwrap().segments().flatten().copied().collect();
            assert_eq!(kept, frame, "the caller lost its frame to: {refusal}");
            assert!(wire.take().is_empty());
            burst.clear();
            continue;
        }
        tx.reclaim(&mut burst).expect("the card refused what the driver posted");
        assert!(burst.is_empty() && tx.is_idle());
        let on_wire = wire.take();
        assert!(on_wire.iter().all(|frame| frame.len() <= 1522));
        assert!(!on_wire.is_empty() || frame.len() > 1514, "a frame was lost");
        if (asked.checksums(), asked.mss) == (Checksums::None, None) && frame.len() <= 1514 {
            frame.splice(
                12..12,
                asked.tag.into_iter().flat_map(|tag| [0x8100, tag]).flat_map(u16::to_be_bytes),
            );
            frame.resize(frame.len().max(60), 0);
            assert_eq!(on_wire, [frame]);
        }
    }

    drop((tx, burst));
    assert_buffers_return(bench, &pool);
}
