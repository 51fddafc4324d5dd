//! No check sends anything until one harmless frame has shown that it will come back.

use anyhow::Result;
use mlx_core::hal::Hal;
use mlx_core::{Awaited, Error};

use super::Outcome::{self, Pass, Skip};
use super::checks::{self, Bench, Check};
use super::{Selftest, eswitch, infiniband, rdma};
use crate::port::Port;
use crate::probe::NoOwnFrameFilter;

impl Selftest {
    pub(super) fn send_to_itself<H: Hal>(&mut self, port: &mut Port<'_, H>) -> Result<()> {
        let mut looped = false;
        if port.device.info().is_ethernet() {
            looped = self.proves("port loopback", port_loopback(port));
            if looped || self.mend(port) && self.proves("own address", own_address(port)) {
                self.run_checks(port, looped, checks::all())?;
            } else {
                self.leave_out(port, checks::all(), "no frame is known to come back");
            }
            self.run_checks(port, looped, checks::without_traffic())?;
        } else {
            self.record("Ethernet", Ok(Skip("the port is set to InfiniBand".into())));
            self.run_checks(port, looped, infiniband::all())?;
        }
        // RDMA packets turn round by rules of their own, unless the port returns everything.
        if !looped && self.mend(port) {
            let outcome = rdma::one_datagram(&mut Bench { port, looped });
            let reason =
                if let Ok(Skip(reason)) = &outcome { reason } else { "no packet is known to come back" };
            let reason = reason.to_owned();
            if !self.proves("rdma own address", outcome) {
                self.leave_out(port, rdma::all(), &reason);
                return self.check_switch(port, looped);
            }
        }
        self.run_checks(port, looped, rdma::all())?;
        self.check_switch(port, looped)
    }

    fn check_switch<H: Hal>(&mut self, port: &mut Port<'_, H>, looped: bool) -> Result<()> {
        if port.device.info().embedded_cpu && port.device.info().general.eswitch_manager() {
            self.run_checks(port, looped, vec![("e-switch", eswitch::representors)])?;
        }
        Ok(())
    }

    fn proves(&mut self, name: &'static str, outcome: Result<Outcome>) -> bool {
        let proved = matches!(outcome, Ok(Pass(_)));
        self.record(name, outcome);
        proved
    }

    fn leave_out<H: Hal>(
        &mut self,
        port: &mut Port<'_, H>,
        checks: Vec<(&'static str, Check<H>)>,
        reason: &str,
    ) {
        // The skips would hide the failure before them from later checks.
        self.mend(port);
        for (name, _) in checks {
            self.record(name, Ok(Skip(reason.into())));
        }
    }
}

fn port_loopback<H: Hal>(port: &mut Port<'_, H>) -> Result<Outcome> {
    let Err(error) = port.face_itself() else {
        return Ok(Pass("the link is up, and a test frame came back round the port".into()));
    };
    let is_the_cards_limit = error.is::<NoOwnFrameFilter>()
        || matches!(
            error.downcast_ref(),
            Some(Error::Unsupported { .. } | Error::Timeout { awaited: Awaited::LinkDown, .. })
        );
    if is_the_cards_limit {
        Ok(Skip(format!("{error}; it sends to its own address instead")))
    } else {
        Err(error)
    }
}

fn own_address<H: Hal>(port: &mut Port<'_, H>) -> Result<Outcome> {
    port.face_the_wire()?;
    // Such a frame may need no link, so it is tried without one too.
    port.wait_for_link()?;
    port.prove_own_address()?;
    Ok(Pass("a test frame to the function's own address came back".into()))
}

#[cfg(test)]
mod tests {
    use mlx_core::Config;
    use mlx_core::regs::Opcode;
    use mlx_sim::{Card, Fault, Loop, Moment, Options, Profile};

    use super::*;
    use crate::platform::{Job, Platform};

    /// Runs the selftest beside a live network. Returns the checks that failed, how many passed, and the number of
    /// frames that the network saw.
    fn beside_a_network(profile: Profile, options: Options) -> (Vec<&'static str>, usize, usize) {
        let card = Card::with_options(profile, options);
        let wire = card.test_wire();
        let mut selftest = Selftest { config: Config::new(), checks: Vec::new() };
        Job::run(&mut selftest, card.hal(), &mut Platform::Model { card, tap: None, interrupts_seen: 0 })
            .unwrap();
        let with = |result| selftest.checks.iter().filter(move |check| check.result == result);
        (with("fail").map(|check| check.name).collect(), with("pass").count(), wire.take().len())
    }

    #[test]
    fn a_live_network_sees_nothing() {
        for (profile, options) in [
            (Profile::Cx5, Options::new()),
            (Profile::Cx5, Options::new().keeps_link_up(true)),
            (Profile::Cx5, Options::new().keeps_link_up(true).forces_link_down(false)),
            (Profile::Cx4LxRecorded, Options::new().filters_own_frames(false).broken_loops(&[Loop::Port])),
        ] {
            let (failed, passed, seen) = beside_a_network(profile, options);
            assert_eq!((failed, seen), (vec![], 0));
            assert!(passed > if profile == Profile::Cx5 { 35 } else { 30 }, "{passed}");
        }
    }

    #[test]
    fn without_the_ports_loop_the_checks_go_by_the_functions_own_address() {
        let (failed, passed, seen) =
            beside_a_network(Profile::Cx5, Options::new().broken_loops(&[Loop::Port]));
        assert_eq!((failed, seen), (vec!["port loopback"], 1));
        assert!(passed > 35, "{passed}");
    }

    #[test]
    fn a_card_that_fails_in_the_proof_is_reset_before_the_later_checks() {
        let card = Card::with_options(Profile::Cx4LxVf, Options::new());
        card.inject_at(Moment::Opcode(Opcode::CREATE_RQ), Fault::HungCommand);
        let mut selftest = Selftest { config: Config::new(), checks: Vec::new() };
        Job::run(&mut selftest, card.hal(), &mut Platform::Model { card, tap: None, interrupts_seen: 0 })
            .unwrap();
        let failed = selftest.checks.iter().filter(|check| check.result == "fail");
        assert_eq!(Vec::from_iter(failed.map(|check| check.name)), ["own address"]);
        assert!(selftest.has("recovery", "pass") && selftest.has("rdma send", "pass"));
    }

    #[test]
    fn each_loop_that_does_nothing_costs_one_frame() {
        let options = Options::new().broken_loops(&[Loop::Port, Loop::Frames, Loop::Rdma]);
        let (failed, _, seen) = beside_a_network(Profile::Cx5, options.clone());
        assert_eq!((failed, seen), (vec!["port loopback", "own address", "rdma own address"], 3));
        let (failed, _, seen) = beside_a_network(Profile::Cx4LxVf, options);
        assert_eq!((failed, seen), (vec!["own address", "rdma own address"], 2));
    }
}
