//! What a function may do. The stations are the manager, the host and two VFs.

use std::time::Duration;

use mlx_core::eswitch::{LinkState, VportConfig};
use mlx_core::ethernet::Filter;
use mlx_core::{Config, Error, MacAddress, Vport};
use mlx_sim::Profile;

use super::{BROADCAST, GROUP, Rig, STRANGER, VF1, VF2, WIRE, frame};
use crate::bench_top::small;

fn dpu() -> Rig {
    Rig::new(Profile::BlueFieldDpu, small())
}

fn tagged(mut frame: Vec<u8>, control: u16) -> Vec<u8> {
    frame.splice(12..12, [0x8100, control].into_iter().flat_map(u16::to_be_bytes));
    frame
}

#[test]
fn a_vf_cannot_spoof_unless_it_is_allowed() {
    let mut rig = dpu();
    let spoofed = frame(STRANGER, rig.address(3));
    assert_eq!(rig.carry(2, &spoofed), []);
    assert_eq!(rig.carry(1, &spoofed), [(WIRE, spoofed.clone())], "the host is trusted");
    let counters = rig.on(0, async |it| it.device.switch_counters(VF1).await).unwrap();
    assert_eq!((counters.blocked_sends.unwrap().frames, counters.traffic.sent.unicast.frames), (1, 1));
    rig.set(VF1, VportConfig::new().spoof_check(false));
    assert_eq!(rig.carry(2, &spoofed), [(WIRE, spoofed)]);
    rig.finish();
}

#[test]
fn a_vf_cannot_snoop_and_a_trusted_one_only_on_what_is_nobodys() {
    let mut rig = dpu();
    let (listed, unlisted) = ([2, 0xbb, 0, 0, 0, 1], [2, 0xbb, 0, 0, 0, 2]);
    let wanted = [listed, rig.address(0), rig.address(1), rig.address(3)].map(MacAddress);
    rig.steer(2, Filter::new().unicast(&wanted).promiscuous(true));
    let probe = |rig: &mut Rig| {
        let addresses = [listed, unlisted, GROUP, rig.address(0), rig.address(1), rig.address(3)];
        addresses.map(|address| rig.reaches(WIRE, address))
    };
    assert_eq!(probe(&mut rig), [&[][..], &[], &[], &[0], &[1], &[3]]);
    rig.set(VF1, VportConfig::new().trusted(true));
    assert_eq!(probe(&mut rig), [[2], [2], [2], [0], [1], [3]]);
    rig.set(VF1, VportConfig::new());
    assert_eq!(probe(&mut rig), [&[][..], &[], &[], &[0], &[1], &[3]]);
    rig.finish();
}

#[test]
fn the_switch_follows_groups_and_further_addresses() {
    for remembers in [true, false] {
        let mut rig = Rig::new(Profile::BlueFieldDpu, small().remembers_vport_changes(remembers));
        let (groups, [ours, hosts]) =
            ([MacAddress(GROUP)], [1, 2].map(|last| [MacAddress([2, 0xbb, 0, 0, 0, last])]));
        rig.steer(0, Filter::new().unicast(&ours));
        rig.steer(1, Filter::new().unicast(&hosts).multicast(&groups));
        rig.steer(3, Filter::new().multicast(&groups));
        assert_eq!([rig.reaches(2, GROUP), rig.reaches(WIRE, GROUP)], [&[1, 3, WIRE][..], &[1, 3]]);
        assert_eq!(
            [rig.reaches(2, ours[0].0), rig.reaches(2, hosts[0].0), rig.reaches(WIRE, hosts[0].0)],
            [[0], [1], [1]]
        );
        rig.steer(1, Filter::new());
        assert_eq!([rig.reaches(WIRE, GROUP), rig.reaches(2, hosts[0].0)], [[3], [WIRE]]);
        rig.finish();
    }
}

#[test]
fn a_vlan_confines_a_function_that_does_not_see_it() {
    let mut rig = dpu();
    rig.set(VF1, VportConfig::new().vlan(7, 5));
    let (outward, inward) = (frame(STRANGER, rig.address(2)), frame(rig.address(2), STRANGER));
    assert_eq!(rig.carry(2, &outward), [(WIRE, tagged(outward.clone(), 0xa007))]);
    assert_eq!(rig.carry(WIRE, &tagged(inward.clone(), 7)), [(2, inward.clone())]);
    for (from, frame) in [(2, tagged(outward.clone(), 8)), (WIRE, tagged(inward.clone(), 8)), (WIRE, inward)]
    {
        assert_eq!(rig.carry(from, &frame), []);
    }
    assert_eq!(rig.reaches(3, BROADCAST), [0, 1, WIRE]);
    let counters = rig.on(0, async |it| it.device.switch_counters(VF1).await).unwrap();
    assert_eq!([counters.blocked_sends, counters.blocked_receives].map(|it| it.unwrap().frames), [1, 3]);
    rig.set(VF2, VportConfig::new().vlan(7, 0));
    assert_eq!(rig.reaches(3, rig.address(2)), [2]);
    [VF1, VF2].into_iter().for_each(|vport| rig.set(vport, VportConfig::new()));
    rig.check_all_reach_each_other();
    rig.finish();
}

#[test]
fn a_function_has_the_link_that_it_is_given() {
    let mut rig = dpu();
    let links =
        |rig: &mut Rig| [1, 2, 3].map(|place| rig.on(place, async |it| it.device.link().await).unwrap().up);
    rig.set(VF1, VportConfig::new().link(LinkState::Down));
    rig.set(VF2, VportConfig::new().link(LinkState::FollowsPort));
    assert_eq!(links(&mut rig), [true, false, true]);
    assert_eq!([rig.reaches(2, BROADCAST), rig.reaches(1, BROADCAST)], [&[][..], &[0, 3, WIRE]]);
    rig.card().unplug();
    assert_eq!(links(&mut rig), [true, false, false]);
    assert_eq!(rig.reaches(1, BROADCAST), [0]);
    rig.finish();
}

#[test]
fn a_rate_limit_holds_and_can_be_changed() {
    let mut rig = dpu();
    let sent = frame(STRANGER, rig.address(2));
    // The frames that leave in 4.2 ms. Each takes 0.8 ms at 1 Mbit/s.
    for (megabits, due) in [(1, 6), (2, 11), (0, 30)] {
        rig.set(VF1, VportConfig::new().rate_limit(megabits));
        let vf = &mut rig.stations[2];
        (0..30).for_each(|_| vf.burst.push(&sent).unwrap());
        assert_eq!(vf.tx.send(&mut vf.burst), Ok(30));
        vf.card.advance(Duration::from_micros(4200));
        assert_eq!(rig.wire.take().len(), due);
        vf.pass_time();
        assert_eq!(rig.wire.take().len(), 30 - due);
    }
    rig.finish();
}

#[test]
fn settings_wait_for_their_function_and_wrong_ones_change_nothing() {
    let mut rig = Rig::manager(Profile::BlueFieldDpu, small(), Config::new());
    let addresses = [[2, 0xcc, 0, 0, 0, 1], [2, 0xcc, 0, 0, 0, 2]];
    rig.set(Vport::HOST, VportConfig::HOST.address(addresses[0].into()));
    rig.set(VF2, VportConfig::new().address(addresses[1].into()));
    rig.start();
    assert_eq!([rig.address(1), rig.address(3)], addresses);
    let (before, plain) = (Vec::from_iter(rig.device().vports()), VportConfig::new());
    assert_eq!(before.len(), 3);
    let mut absent = rig.address(2);
    absent[1] = 5;
    for (vport, config, reason) in [
        (Vport::UPLINK, plain, "only a VF's"),
        (Vport::EMBEDDED_CPU, plain, "only a VF's"),
        (VF1, plain.vlan(4095, 0), "VLAN id"),
        (VF1, plain.vlan(1, 8), "priority"),
        (VF1, plain.address(MacAddress::BROADCAST), "group address"),
        (VF1, plain.address(addresses[0].into()), "another function"),
        (VF1, plain.address(rig.address(0).into()), "another function"),
        (VF1, plain.address(MacAddress(absent)), "another function"),
    ] {
        let error: Error = rig.on(0, async |it| it.device.set_vport(vport, config).await).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
    assert_eq!(Vec::from_iter(rig.device().vports()), before);
    rig.check_all_reach_each_other();
    rig.finish();
}
