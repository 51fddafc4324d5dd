//! Hairpins, hashing inside tunnels, and the rates of send queues.

use std::collections::BTreeSet;
use std::time::Duration;

use mlx_core::MacAddress;
use mlx_core::ethernet::{Filter, Outlet, Rewrite, RssConfig, Rule, SendConfig};
use mlx_sim::Profile;

use super::{Flow, Sorter, TCP, UDP};
use crate::bench_top::On;

#[test]
fn a_hairpin_sends_frames_out_again_and_outlasts_its_handle_and_a_reset() {
    const NEXT_HOP: [u8; 6] = [2, 0, 0, 0, 0, 0x77];
    let (mut sorter, mut device) = Sorter::new(Profile::Cx5);
    device.steer(&sorter.queues[0], Filter::new()).on(&sorter.card).unwrap();
    let hairpin = device.create_hairpin().on(&sorter.card).unwrap();
    let rule =
        Rule::new().udp().source_port(1001).rewrite(Rewrite::new().destination_mac(MacAddress(NEXT_HOP)));
    let rule =
        device.add_rule(Outlet::from(&hairpin).mirror(&sorter.queues[1]), rule).on(&sorter.card).unwrap();
    drop(hairpin);
    for _ in 0..2 {
        assert_eq!(sorter.queue_of(Flow::numbered(0)), Some(0));
        sorter.card.receive(&Flow::numbered(1).frame());
        sorter.card.advance(Duration::from_millis(1));
        assert_eq!(sorter.wire.take(), [Flow { destination_mac: NEXT_HOP, ..Flow::numbered(1) }.frame()]);
        assert_eq!(sorter.queues[1].receive(&mut sorter.burst), Ok(1));
        sorter.burst.clear();
        sorter.recover(&mut device);
    }
    drop(rule);
    sorter.finish(device);
}

#[test]
fn a_tunnelled_flow_is_hashed_as_it_would_be_outside() {
    let (mut sorter, mut device) = Sorter::new(Profile::Cx5);
    let config = RssConfig::new().inner_headers(true);
    let mut group = device.create_rss_group(&sorter.queues, config).on(&sorter.card).unwrap();
    device.steer(&group, Filter::new()).on(&sorter.card).unwrap();
    assert!(sorter.refusal(device.configure_rss(&mut group, RssConfig::new())).contains("inner headers"));
    let tunnel = Flow::new(UDP, "192.0.2.1:50000", "192.0.2.2:4789");
    let check = |sorter: &mut Sorter| {
        let flows = (0..24).map(|number: u16| {
            let [source, destination] =
                if number.is_multiple_of(2) { ["10.0.0.1", "10.0.0.2"] } else { ["[::1]", "[::2]"] };
            Flow::new(
                [TCP, UDP, 1][usize::from(number % 3)],
                &format!("{source}:{number}"),
                &format!("{destination}:9"),
            )
        });
        BTreeSet::from_iter(flows.map(|flow| {
            let [plain, tunnelled] = [flow.frame(), tunnel.tunnelling(7, &flow.frame())].map(|frame| {
                sorter.arrival_of(&frame).map(|(queue, info)| (queue, info.rss_hash())).unwrap()
            });
            assert_eq!(plain, tunnelled, "{flow:?}");
            plain
        }))
    };
    let before = check(&mut sorter);
    device
        .configure_rss(&mut group, config.toeplitz(std::array::from_fn(|it| it as u8 * 5)))
        .on(&sorter.card)
        .unwrap();
    let after = check(&mut sorter);
    assert!(before.len() == 18 && after.len() == 18 && before != after);
    sorter.recover(&mut device);
    assert_eq!(check(&mut sorter), after);
    drop(group);
    sorter.finish(device);
}

#[test]
fn a_send_queue_keeps_to_its_rate_through_a_reset_and_holds_no_other_up() {
    let (mut sorter, mut device) = Sorter::new(Profile::Cx5);
    let config = SendConfig::new().depth(64).multi_packet(false);
    let [mut slow, mut free] =
        [(); 2].map(|()| device.create_send_queue(&sorter.pool, config).on(&sorter.card).unwrap());
    assert_eq!(
        device.create_rate_limit(0).on(&sorter.card).unwrap_err().to_string(),
        "a rate in kbit/s must be from 1 to 104857600, not 0"
    );
    // A frame of 1,000 bytes takes 10 ms.
    let limit = device.create_rate_limit(800).on(&sorter.card).unwrap();
    device.limit_send_rate(&mut slow, Some(&limit)).on(&sorter.card).unwrap();
    drop(limit);
    let sent_in =
        |sorter: &mut Sorter, queue: &mut mlx_core::ethernet::SendQueue<_>, milliseconds: [u64; 2]| {
            (0..8).for_each(|_| sorter.burst.push(&[4; 1000]).unwrap());
            assert_eq!(queue.send(&mut sorter.burst), Ok(8));
            milliseconds.map(|time| {
                sorter.card.advance(Duration::from_millis(time));
                sorter.wire.take().len()
            })
        };
    for _ in 0..2 {
        assert_eq!(sent_in(&mut sorter, &mut slow, [25, 100]), [3, 5]);
        assert_eq!(sent_in(&mut sorter, &mut free, [1, 1]), [8, 0]);
        sorter.recover(&mut device);
        [&mut slow, &mut free]
            .into_iter()
            .for_each(|queue| queue.recover(&mut device).on(&sorter.card).unwrap());
    }
    device.limit_send_rate(&mut slow, None).on(&sorter.card).unwrap();
    assert_eq!(sent_in(&mut sorter, &mut slow, [1, 1]), [8, 0]);
    drop((slow, free));
    sorter.finish(device);

    let (sorter, mut device) = Sorter::new(Profile::Cx4LxRecorded);
    assert!(sorter.refusal(device.create_rate_limit(800)).ends_with("(packet_pacing)"));
}
