//! A merging receive queue on a shared completion queue, with hostile completions and hostile frames.

#![no_main]

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{ReceiveConfig, SendConfig};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::regs::work_queue::CreateReceiveQueue;
use mlx_core::regs::work_request::DataSegment;
use mlx_core::{CompletionConfig, Operation};
use mlx_fuzz::kept::{Kept, Played, assert_buffers_return};
use mlx_fuzz::traffic::Recipe;
use mlx_fuzz::{Damage, are_distinct, pick};
use mlx_sim::Profile;

#[derive(Arbitrary, Debug)]
struct Input {
    buffer_size: u8,
    actions: Vec<Action>,
}

#[derive(Arbitrary, Debug)]
enum Action {
    /// The card completes the oldest request as so many merged segments.
    Deliver {
        frame: Recipe,
        segments: u8,
        damage: Damage,
    },
    Dispatch,
    Receive,
    Clear,
    /// A send queue joins the completion queue, or leaves it.
    Neighbour,
}

thread_local! {
    static BENCHES: Kept<Profile, Played> = Kept::default();
}

fuzz_target!(|input: Input| {
    let profile = Profile::Cx4Lx;
    BENCHES.with(|kept| kept.with(profile, || Played::start(profile), |it| it.run(&|it| run(it, &input))));
});

fn run(bench: &mut Played, input: &Input) {
    let Played { card, device, bus, .. } = bench;
    let delay = &mut card.delay();
    let pool = PoolConfig::new(96).buffer_size(pick(&[4096, 256, 1000], input.buffer_size));
    let pool = device.create_pool(pool).unwrap();
    let mut shared = device.create_completion_queue(CompletionConfig::new(2, 64)).wait(delay).unwrap();
    let config = ReceiveConfig::new().depth(4).lro(2048).share(&shared);
    let mut rx = device.create_receive_queue(&pool, config).wait(delay).unwrap();
    let (mut ring, mut burst, mut neighbour) = (bus.receive_ring(), pool.burst(4).unwrap(), None);
    // A card copies it into each completion.
    let user_index = bus.commands::<CreateReceiveQueue>()[0].0.ctx().user_index();

    let (mut delivered, mut lied) = (0_u16, false);
    for action in input.actions.iter().take(24) {
        match action {
            Action::Deliver { frame, segments, damage } => {
                let frame = frame.build(1900, &mut 0);
                let has_request = ring.posted() != delivered;
                // After a lie the driver may have taken the buffer back, and a card must then leave it alone.
                if has_request && !lied {
                    let head = &frame[..frame.len().min(pool.buffer_size())];
                    let buffer = bus.pointer(ring.segment::<DataSegment>(delivered, 0).addr(), head.len());
                    // SAFETY: the buffer is posted and not completed, so it is the card's.
                    unsafe { buffer.copy_from(head.as_ptr(), head.len()) };
                }
                let mut entry = CompletionEntry::ZERO;
                entry.set_opcode(CompletionOpcode::RECEIVED).set_byte_cnt(frame.len() as u32);
                entry
                    .set_user_index(user_index)
                    .set_wqe_counter(delivered)
                    .set_lro_num_seg(*segments)
                    .set_owner(ring.completions.owner());
                ring.completions.push(&damage.apply(entry));
                lied |= !has_request || !matches!(damage, Damage::None);
                delivered = delivered.wrapping_add(1);
            }
            Action::Dispatch => assert!(shared.poll().is_ok() || lied),
            Action::Receive => assert!(rx.receive(&mut burst).is_ok() || lied),
            Action::Clear => burst.clear(),
            Action::Neighbour if neighbour.is_some() => neighbour = None,
            Action::Neighbour => {
                let config = SendConfig::new().depth(64).share(&shared);
                neighbour = device.create_send_queue(&pool, config).wait(delay).ok();
            }
        }
        let mut buffers = Vec::new();
        for frame in burst.iter() {
            assert_eq!(frame.len(), frame.segments().map(<[u8]>::len).sum());
            for segment in frame.segments() {
                assert!(segment.len() <= pool.buffer_size());
                buffers.push(segment.as_ptr().addr());
            }
        }
        assert!(are_distinct(buffers), "a buffer was delivered twice");
        assert!(rx.counters().frames <= u64::from(delivered), "the driver read more than the card wrote");
    }

    drop((rx, neighbour, shared, burst));
    assert_buffers_return(bench, &pool);
}
