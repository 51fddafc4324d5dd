//! Functions that come, go, fail and ask for memory.

use std::time::Duration;

use mlx_core::eswitch::{SwitchConfig, VportConfig};
use mlx_core::regs::init::HealthSyndrome;
use mlx_core::regs::{Opcode, Status};
use mlx_core::{Awaited, Config, Device, Error, Operation, Vport};
use mlx_sim::{Fault, Moment, Profile};

use super::{Rig, STRANGER, VF1, VF2, WIRE, frame};
use crate::bench_top::{On, assert_clean, small};

fn vports(rig: &mut Rig) -> Vec<Vport> {
    rig.device().vports().map(|info| info.vport).collect()
}

#[test]
fn the_host_waits_until_the_switch_is_ready() {
    let mut rig = Rig::manager(Profile::BlueFieldDpu, small(), Config::new());
    let host = rig.card().host().unwrap();
    rig.on(0, async |it| it.device.start_switch(SwitchConfig::new().hold_host(true)).await).unwrap();
    let outcome = Device::open(host.hal(), Config::new().start_timeout(Duration::from_millis(50))).on(&host);
    assert!(matches!(outcome, Err(Error::Timeout { awaited: Awaited::FirmwareStart, .. })));
    rig.start();
    rig.check_all_reach_each_other();
    rig.finish();
}

#[test]
fn a_dpus_vf_that_starts_before_the_manager_has_followed_has_its_address_and_no_link() {
    let mut rig =
        Rig::manager(Profile::BlueFieldDpu, small().vports_start_up(true).function_pages(0), Config::new());
    rig.on(0, async |it| it.device.start_switch(SwitchConfig::new()).await).unwrap();
    rig.join(rig.card().host().unwrap()).unwrap();
    let (host, card) = (rig.stations[1].card.clone(), rig.card().virtual_function(1).unwrap());
    rig.stations[1].device.set_virtual_functions(1).on(&host).unwrap();
    rig.stations.push(super::station(card.clone(), Config::new(), &mut card.delay()).unwrap());
    assert_eq!(rig.carry(2, &frame(STRANGER, [2; 6])), []);
    rig.serve();
    rig.check_all_reach_each_other();
    rig.finish();
}

#[test]
fn vfs_get_their_vectors_where_those_come_from_a_pool() {
    let mut rig = Rig::new(Profile::Cx5, small().pools_vectors(true));
    rig.check_all_reach_each_other();
    let assigned =
        rig.card().commands().into_iter().filter(|it| it.opcode == Opcode::SET_HCA_CAP && it.input[8] != 0);
    assert_eq!(Vec::from_iter(assigned.map(|it| it.input[0x10 + 0xe7])), [6, 6]);
    rig.finish();
}

#[test]
fn a_vf_that_was_refused_its_vectors_is_disabled_and_gets_them_at_the_next_try() {
    let mut rig = Rig::manager(Profile::Cx5, small().pools_vectors(true), Config::new());
    let (card, refusal) = (rig.card(), Fault::RefusedCommand { status: Status::NO_RESOURCES, syndrome: 1 });
    let count = |opcode| card.commands().iter().filter(|it| it.opcode == opcode).count();
    card.inject_at(Moment::Opcode(Opcode::SET_HCA_CAP), refusal);
    assert!(matches!(rig.device().set_virtual_functions(1).on(&card), Err(Error::Refused { .. })));
    let assigned = count(Opcode::SET_HCA_CAP);
    assert_eq!(count(Opcode::DISABLE_HCA), 1);
    rig.device().follow_switch().on(&card).unwrap();
    assert_eq!([Opcode::DISABLE_HCA, Opcode::SET_HCA_CAP].map(count), [1, assigned + 1]);
    rig.join(card.virtual_function(1).unwrap()).unwrap();
    rig.check_all_reach_each_other();
}

#[test]
fn a_new_count_sets_every_vfs_vport_up_afresh() {
    let mut rig = Rig::manager(Profile::Cx5, small(), Config::new());
    let card = rig.card();
    let acls = || {
        card.commands().iter().filter(|it| it.opcode == Opcode::CREATE_FLOW_TABLE && it.input[8] != 0).count()
    };
    rig.device().set_virtual_functions(1).on(&card).unwrap();
    let for_one = acls();
    rig.device().set_virtual_functions(2).on(&card).unwrap();
    assert!(for_one > 0 && acls() == 3 * for_one, "{for_one}, and then {}", acls());
}

#[test]
fn vfs_come_and_go_with_their_pages() {
    for (profile, parent) in [(Profile::BlueFieldDpu, 1), (Profile::Cx4, 0)] {
        let mut rig = Rig::new(profile, small().function_pages(1500));
        let before = rig.device().firmware_pages();
        (0..2).for_each(|_| rig.leave());
        rig.on(parent, async |it| it.device.set_virtual_functions(0).await).unwrap();
        assert_eq!(before - rig.device().firmware_pages(), 2 * 1506);
        assert_eq!(vports(&mut rig), [Vport::HOST][..parent]);
        rig.check_all_reach_each_other();

        for count in [8, 3] {
            rig.on(parent, async |it| it.device.set_virtual_functions(count).await).unwrap();
            assert_eq!(vports(&mut rig).len(), parent + usize::from(count));
        }
        rig.join(rig.card().virtual_function(3).unwrap()).unwrap();
        rig.check_all_reach_each_other();
        let refusal = rig.on(parent, async |it| it.device.set_virtual_functions(9).await);
        assert!(matches!(refusal, Err(Error::OutOfRange { maximum: 8, .. })));
        rig.finish();
    }
}

#[test]
fn a_manager_takes_back_the_pages_of_many_functions_that_still_run() {
    let mut rig = Rig::manager(Profile::Cx5, small().function_pages(1500), Config::new());
    rig.on(0, async |it| it.device.set_virtual_functions(8).await).unwrap();
    (1..=8).for_each(|number| rig.join(rig.card().virtual_function(number).unwrap()).unwrap());
    let (card, device) = rig.stations.remove(0).into_device();
    assert_eq!(device.close().on(&card), Ok(()));
    assert_clean(&card);
}

#[test]
fn a_function_that_crashes_or_is_reset_disturbs_no_other() {
    let mut rig = Rig::new(Profile::BlueFieldDpu, small());
    let pages = rig.device().firmware_pages();
    rig.stations[2].card.inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR));
    assert_eq!(rig.reaches(1, rig.address(3)), [3]);
    rig.recover(2);
    rig.check_all_reach_each_other();

    // A reset of the host takes its VFs with it, as on any PCI bus.
    rig.stations[1].card.reset();
    rig.serve();
    assert_eq!(vports(&mut rig), [Vport::HOST]);
    assert_eq!(pages - rig.device().firmware_pages(), 200 + 2 * 206);
    let to_manager = frame(rig.address(0), STRANGER);
    rig.wire.inject(&to_manager);
    assert_eq!(rig.stations[0].receive(), [to_manager]);
    rig.recover(1);
    rig.on(1, async |it| it.device.follow_switch().await).unwrap();
    (2..4).for_each(|place| rig.recover(place));
    rig.check_all_reach_each_other();
    assert_eq!(rig.device().firmware_pages(), pages);
    rig.finish();
}

#[test]
fn vfs_cannot_exhaust_their_managers_memory() {
    let config = Config::new().firmware_memory_limit(2400 * 4096).virtual_function_memory_limit(1000 * 4096);
    let mut rig = Rig::manager(Profile::Cx5, small(), config);
    rig.start();
    let mut ask = |place: usize, pages| {
        let before = rig.device().firmware_pages();
        rig.stations[place].card.request_pages(pages);
        rig.serve();
        (rig.device().firmware_pages() - before, rig.failures.drain(..).count())
    };
    // Each has 206 pages. One may have 1,000, and all together half of the 2,400.
    assert_eq!(
        [ask(1, 795), ask(1, -95), ask(2, 89), ask(2, -1), ask(0, 1000)],
        [(0, 1), (700, 0), (0, 1), (88, 0), (1000, 0)]
    );
    rig.check_all_reach_each_other();
    rig.finish();
}

#[test]
fn all_of_it_comes_back_after_a_recovery_of_the_manager() {
    for profile in [Profile::BlueFieldDpu, Profile::Cx4Lx] {
        let mut rig = Rig::new(profile, small().renumbering(true));
        rig.set(VF2, VportConfig::new().rate_limit(1000));
        let (before, first_vf) = (Vec::from_iter(rig.device().vports()), rig.stations.len() - 2);
        rig.card().inject(Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR));
        for place in 0..rig.stations.len() {
            rig.recover(place);
            rig.on(place, async |it| it.device.follow_switch().await).unwrap();
        }
        assert_eq!(Vec::from_iter(rig.device().vports()), before);
        rig.check_all_reach_each_other();
        assert_eq!(rig.carry(first_vf, &frame(STRANGER, [2; 6])), []);
        let schedulers =
            rig.card().live_objects().into_iter().filter(|it| it.kind == mlx_sim::ObjectKind::Scheduler);
        assert_eq!(schedulers.count(), 2);
        rig.finish();
    }
}

#[test]
fn a_vport_that_firmware_refuses_stays_down_and_the_others_work() {
    let mut rig = Rig::new(Profile::Cx5, small());
    let card = rig.card();
    card.inject_at(
        Moment::Opcode(Opcode::CREATE_FLOW_TABLE),
        Fault::RefusedCommand { status: Status::NO_RESOURCES, syndrome: 1 },
    );
    let outcome = rig.device().set_vport(VF1, VportConfig::new().vlan(7, 0)).on(&card);
    assert!(matches!(outcome, Err(Error::Refused { .. })));
    assert_eq!([rig.reaches(1, STRANGER), rig.reaches(2, STRANGER)], [&[][..], &[WIRE]]);
    rig.device().follow_switch().on(&card).unwrap();
    assert_eq!(rig.carry(1, &frame(STRANGER, rig.address(1)))[0].1[12..16], [0x81, 0, 0, 7]);
}

#[test]
fn a_change_that_is_dropped_at_any_step_lets_nothing_through_and_can_be_made_again() {
    let mut rig = Rig::new(Profile::Cx5, small().late(true));
    let (card, spoofed) = (rig.card(), frame(STRANGER, [2; 6]));
    for steps in 0.. {
        let config = VportConfig::new().vlan(7, 0).rate_limit(1000 + steps);
        let mut change = Box::pin(rig.device().set_vport(VF1, config));
        let has_ended = (0..steps).any(|_| {
            card.advance(Duration::from_micros(200));
            change.as_mut().step().is_ready()
        });
        drop(change);
        if has_ended {
            assert!(steps > 20);
            break;
        }
        assert_eq!(rig.carry(1, &spoofed), []);
        rig.serve();
        assert_eq!(rig.carry(1, &spoofed), []);
        rig.set(VF1, VportConfig::new());
        rig.check_all_reach_each_other();
    }
    rig.finish();
}

#[test]
fn what_a_function_lacks_is_named() {
    for (profile, switch, functions) in [
        (Profile::Cx4LxRecorded, "ft_support", "SR-IOV"),
        (Profile::Cx4LxVf, "eswitch_manager", "vport_group_manager"),
        (Profile::BlueField, "eswitch_manager", "enabled by its host"),
    ] {
        let mut rig = Rig::manager(profile, small(), Config::new());
        let error = rig.on(0, async |it| it.device.start_switch(SwitchConfig::new()).await).unwrap_err();
        assert!(error.to_string().contains(switch), "{error}");
        let error = rig.on(0, async |it| it.device.set_virtual_functions(1).await).unwrap_err();
        assert!(error.to_string().contains(functions), "{error}");
        rig.finish();
    }
}
