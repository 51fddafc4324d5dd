//! Frames in software, with their source, and sent to any vport.

use mlx_core::eswitch::SwitchConfig;
use mlx_core::ethernet::SendConfig;
use mlx_core::{Error, Vport};
use mlx_sim::Profile;

use super::{BROADCAST, Rig, STRANGER, VF1, VF2, WIRE, frame};
use crate::bench_top::{On, bytes, small};

/// Each other place, with its vport.
fn check(rig: &mut Rig, places: &[(usize, Vport)]) {
    for &(from, vport) in places {
        for destination in [BROADCAST, rig.address(if from == 1 { 2 } else { 1 })] {
            let sent = frame(destination, rig.address(from));
            if from == WIRE {
                rig.wire.inject(&sent)
            } else {
                rig.stations[from].send(&sent)
            }
            let manager = &mut rig.stations[0];
            assert_eq!(manager.rx.receive(&mut manager.burst), Ok(1));
            let missed = manager.burst.get(0).unwrap();
            assert_eq!((Vport::of_tag(missed.info().tag()), bytes(missed)), (Some(vport), sent));
            manager.burst.clear();
        }
        rig.on(0, async |it| it.device.send_to(&it.tx, vport).await).unwrap();
        assert_eq!(rig.reaches(0, BROADCAST), [from], "and nothing that missed went on");
    }
}

#[test]
fn a_roce_frame_misses_like_any_other_although_the_manager_has_roce() {
    let mut rig = Rig::new(Profile::Cx5, small());
    let config = mlx_core::rdma::AddressConfig::Roce([192, 0, 2, 1].into());
    let address = rig.on(0, async |it| it.device.create_address(config).await).unwrap();
    let headers = etherparse::PacketBuilder::ethernet2(rig.address(1), rig.address(0));
    let mut roce = Vec::new();
    headers.ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64).udp(50_000, 4791).write(&mut roce, &[0; 40]).unwrap();
    assert_eq!(rig.carry(1, &roce), [], "the manager's RoCE takes it");
    rig.on(0, async |it| it.device.start_switch(SwitchConfig::new().representors(&it.rx)).await).unwrap();
    assert_eq!(rig.carry(1, &roce), [(0, roce)]);
    drop(address);
    rig.finish();
}

#[test]
fn misses_arrive_with_their_source_and_software_sends_anywhere() {
    for (profile, places) in [
        (Profile::BlueFieldDpu, &[(WIRE, Vport::UPLINK), (1, Vport::HOST), (2, VF1), (3, VF2)][..]),
        (Profile::Cx4Lx, &[(WIRE, Vport::UPLINK), (1, VF1), (2, VF2)]),
    ] {
        let mut rig = Rig::new(profile, small().renumbering(true));
        rig.on(0, async |it| it.device.start_switch(SwitchConfig::new().representors(&it.rx)).await).unwrap();
        assert_eq!(rig.reaches(0, BROADCAST), [WIRE]);
        check(&mut rig, places);
        assert_eq!(rig.carry(2, &frame(BROADCAST, STRANGER)), [], "the spoof check comes first");

        for place in 0..rig.stations.len() {
            rig.recover(place);
            rig.on(place, async |it| it.device.follow_switch().await).unwrap();
        }
        assert_eq!(rig.reaches(0, BROADCAST), [places.len() - 1], "the queue still leads to the last VF");
        check(&mut rig, places);

        let (card, manager) = (rig.card(), &mut rig.stations[0]);
        let absent = manager.device.send_to(&manager.tx, Vport::virtual_function(3)).on(&card);
        assert!(matches!(absent, Err(Error::Invalid { .. })));
        manager.tx =
            manager.device.create_send_queue(&manager.pool, SendConfig::new().depth(64)).on(&card).unwrap();
        manager.device.start_switch(SwitchConfig::new()).on(&card).unwrap();
        rig.check_all_reach_each_other();
        rig.finish();
    }
}
