//! Every Ethernet feature, used by a stubborn caller who goes on after each failure.

use std::net::Ipv4Addr;

use mlx_core::dma::{Checksums, Offloads, PoolConfig};
use mlx_core::eswitch::{SwitchConfig, VportConfig, Vxlan};
use mlx_core::ethernet::{Filter, Outlet, ReceiveConfig, Rewrite, RssConfig, Rule, SendConfig};
use mlx_core::hal::Hal;
use mlx_core::{CompletionConfig, Device, Error, EventQueueConfig, MacAddress, Moderation, Operation, Vport};
use mlx_sim::Card;

/// The errors so far.
#[derive(Default)]
struct Errors(Vec<Error>);

impl Errors {
    fn note<T>(&mut self, outcome: Result<T, impl Into<Error>>) -> Option<T> {
        outcome.map_err(|error| self.0.push(error.into())).ok()
    }
}

/// Returns the errors, but for those that name a feature that the card says it lacks.
pub fn use_all<H: Hal>(card: &Card, device: &mut Device<H>) -> Vec<Error> {
    let mut errors = Errors::default();
    use_queues(card, device, &mut errors);
    use_port(card, device, &mut errors);
    use_switch(card, device, &mut errors);
    for pages in [3, -2] {
        card.request_pages(pages);
        errors.note(device.settle().wait(&mut card.delay()));
    }
    assert!(errors.0.iter().all(|error| !error.to_string().is_empty()));
    errors.0.retain(|error| !matches!(error, Error::Unsupported { .. }));
    errors.0
}

fn use_queues<H: Hal>(card: &Card, device: &mut Device<H>, errors: &mut Errors) {
    let delay = &mut card.delay();
    let Some(pool) = errors.note(device.create_pool(PoolConfig::new(48))) else { return };
    let events = errors.note(device.create_event_queue(EventQueueConfig::new(0)).wait(delay));
    let shared = errors.note(device.create_completion_queue(CompletionConfig::new(2, 64)).wait(delay));
    let receive = ReceiveConfig::new().depth(4);
    let notified = events.as_ref().map_or(receive, |events| receive.notify(events));
    let merging = shared.as_ref().map_or(receive, |shared| receive.share(shared)).lro(4096).strip_vlan(true);
    let mut queues = Vec::new();
    queues.extend(errors.note(device.create_receive_queue(&pool, notified).wait(delay)));
    queues.extend(errors.note(device.create_receive_queue(&pool, merging).wait(delay)));
    queues.extend(errors.note(device.create_shared_receive_queue(&pool, receive, 2).wait(delay)));

    if let Some(rx) = queues.first() {
        let group = [MacAddress([1, 0, 0x5e, 0, 0, 1])];
        errors.note(device.steer(rx, Filter::new().multicast(&group).vlans(&[7])).wait(delay));
        errors
            .note(device.set_moderation(rx.id(), Moderation { completions: 4, microseconds: 8 }).wait(delay));
        let rule = Rule::new().udp().destination_ip(Ipv4Addr::LOCALHOST, 8).counted(true);
        if let Some(rule) = errors.note(device.add_rule(rx, rule).wait(delay)) {
            errors.note(device.rule_counters(&rule).wait(delay));
        }
        let (mut rules, changing) = (Vec::new(), rule.rewrite(Rewrite::new().source_port(1)));
        let hairpin = errors.note(device.create_hairpin().wait(delay));
        let outlet = hairpin.iter().map(Outlet::from).fold(Outlet::from(rx), Outlet::mirror);
        let batch = [rule, changing, Rule::new().vni(1).decapsulate()].map(|rule| (outlet.clone(), rule));
        errors.note(device.add_rules(batch, |rule| rules.push(rule)).wait(delay));
        errors.note(device.refresh_rule_counters().wait(delay));
        errors.note(device.remove_rules(rules).wait(delay));
        if let Some(mut group) = errors.note(device.create_rss_group([rx, rx], RssConfig::new()).wait(delay))
        {
            errors.note(device.configure_rss(&mut group, RssConfig::new().xor()).wait(delay));
        }
    }
    let send = SendConfig::new().depth(64);
    for config in [send, send.priority(3).all_offloads()] {
        let Some(mut tx) = errors.note(device.create_send_queue(&pool, config).wait(delay)) else { continue };
        if let Some(limit) = errors.note(device.create_rate_limit(100_000).wait(delay)) {
            errors.note(device.limit_send_rate(&mut tx, Some(&limit)).wait(delay));
        }
        let Some(mut burst) = errors.note(pool.burst(2)) else { continue };
        for length in [14, 200] {
            if let Ok(mut frame) = burst.add(length) {
                frame.head_mut().fill(0xff);
                frame.set_offloads(Offloads::new().checksums(Checksums::All));
            }
        }
        errors.note(tx.send(&mut burst));
    }
}

fn use_switch<H: Hal>(card: &Card, device: &mut Device<H>, errors: &mut Errors) {
    let (delay, vf) = (&mut card.delay(), Vport::virtual_function(1));
    // The register that stands for the driver of the VFs' function.
    card.host().into_iter().for_each(|host| host.write_config(0xfd, &[1]));
    if errors.note(device.start_switch(SwitchConfig::new()).wait(delay)).is_some() {
        errors.note(device.set_vport(vf, VportConfig::new().vlan(7, 1).rate_limit(10)).wait(delay));
        errors.note(device.follow_switch().wait(delay));
        let last = device.vports().last();
        errors.note(last.map(|it| device.switch_counters(it.vport).wait(delay)).transpose());
        let end = (MacAddress([2; 6]), Ipv4Addr::LOCALHOST);
        if let Some(tunnel) = errors.note(device.create_tunnel(Vxlan::new(1, end, end)).wait(delay)) {
            let rule = Rule::new().source_vport(Vport::UPLINK).push_vlan(7, 0).counted(true);
            let _rule =
                errors.note(device.add_rule(Outlet::from(&tunnel).mirror(Vport::HOST), rule).wait(delay));
        }
    }
}

fn use_port<H: Hal>(card: &Card, device: &mut Device<H>, errors: &mut Errors) {
    let delay = &mut card.delay();
    // What a reply decodes to must also be printable.
    macro_rules! show {
        ($($call:ident),*) => {$(
            assert!(!format!("{:?}", errors.note(device.$call().wait(delay))).is_empty());
        )*};
    }
    show!(link, loopback, speeds, fec, flow_control, link_down_reason, module, temperature);
    show!(module_temperature, port_counters, vport_counters, out_of_buffer);
    errors.note(device.set_mtu(1400).wait(delay));
    errors.note(device.set_fec(None).wait(delay));
    if let (Some(clock), Some(now)) = (errors.note(device.clock()), errors.note(device.timestamp())) {
        std::hint::black_box(clock.nanoseconds(now));
    }
}
