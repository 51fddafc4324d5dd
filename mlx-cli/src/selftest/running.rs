//! Running the checks in turn, so that whatever one of them breaks, the others still get a working card.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlx_core::hal::Hal;
use mlx_core::{Event, Operation};

use super::Outcome::{Pass, Skip};
use super::checks::{Bench, Check};
use super::{Selftest, rdma};
use crate::port::Port;
use crate::{interrupt, output};

const RECOVERY: &str = "recovery";

impl Selftest {
    pub(super) fn run_checks<H: Hal>(
        &mut self,
        port: &mut Port<'_, H>,
        looped: bool,
        checks: Vec<(&'static str, Check<H>)>,
    ) -> Result<()> {
        let progress = output::progress(Some(checks.len() as u64), "{msg}")?;
        for (name, check) in progress.wrap_iter(checks.into_iter()) {
            interrupt::check()?;
            progress.set_message(name);
            if !self.mend(port) {
                self.record(name, Ok(Skip("the card could not be brought back after a failure".into())));
                continue;
            }
            // A card may answer in ways that no check was written for.
            let outcome = catch_unwind(AssertUnwindSafe(|| check(&mut Bench { port, looped })));
            let outcome =
                outcome.unwrap_or_else(|_| Err(anyhow!("the check panicked, which is a fault of this tool")));
            // The check's queues are destroyed now, and a failure to do so is the check's.
            let settled = port.device.settle().wait(port.platform);
            self.record(name, outcome.and_then(|outcome| Ok(settled.map(|()| outcome)?)));
        }
        Ok(())
    }

    /// If the last check failed, sees that the card still works, and resets it if not. A reset is the last resort,
    /// since it too may fail. Returns whether the card can be used.
    pub(super) fn mend<H: Hal>(&mut self, port: &mut Port<'_, H>) -> bool {
        if self.has(RECOVERY, "fail") {
            return false;
        }
        if self.checks.last().is_none_or(|last| last.result != "fail") || interrupt::requested() {
            return true;
        }
        let Err(trouble) = still_works(port).and_then(|()| self.prove_loop(port)) else { return true };
        let outcome = self.reset(port).with_context(|| format!("a reset did not mend this: {trouble:#}"));
        self.record(RECOVERY, outcome.map(|()| Pass(format!("a reset mended this: {trouble:#}"))));
        !self.has(RECOVERY, "fail")
    }

    pub(super) fn has(&self, name: &str, result: &str) -> bool {
        self.checks.iter().any(|check| (check.name, check.result) == (name, result))
    }

    /// Tries again each way back that the checks rely on.
    fn prove_loop<H: Hal>(&self, port: &mut Port<'_, H>) -> Result<()> {
        if self.has("port loopback", "pass") {
            ensure!(port.wait_for_link()?, "the link is down");
            port.prove_port_loopback()?;
        } else if self.has("own address", "pass") {
            port.prove_own_address()?;
        }
        if self.has("rdma own address", "pass")
            && let Skip(reason) = rdma::one_datagram(&mut Bench { port, looped: false })?
        {
            bail!("{reason}");
        }
        Ok(port.device.settle().wait(port.platform)?)
    }

    fn reset<H: Hal>(&self, port: &mut Port<'_, H>) -> Result<()> {
        port.events = None;
        port.device.recover().wait(port.platform)?;
        while port.device.poll().is_some() {}
        if self.has("own address", "pass") || self.has("rdma own address", "pass") {
            port.wait_for_link()?;
        }
        self.prove_loop(port)
    }
}

/// Takes the events that a failed check has left, which would fail the next.
fn still_works<H: Hal>(port: &mut Port<'_, H>) -> Result<()> {
    let mut has_lost_track = false;
    while let Some(event) = port.device.poll() {
        has_lost_track |= matches!(event, Event::CompletionsLost { .. } | Event::EventsLost);
    }
    // The tool's own event queue may be what has failed, and the next check makes another.
    port.events = None;
    port.device.settle().wait(port.platform)?;
    port.device.health()?;
    ensure!(!has_lost_track, "the card could not write a completion or an event");
    Ok(())
}

#[cfg(test)]
mod tests {
    use mlx_core::Config;
    use mlx_core::regs::init::HealthSyndrome;
    use mlx_core::regs::{Opcode, Status};
    use mlx_sim::{Card, Fault, Loop, Moment, Options, Profile, SimHal};

    use super::super::{Outcome, checks};
    use super::*;
    use crate::platform::Platform;

    /// The results of a check that meets `fault`, and of all that follows it. No frame may reach the wire.
    fn results(profile: Profile, opcode: Opcode, fault: Fault) -> Vec<(&'static str, &'static str)> {
        let card = Card::with_options(profile, Options::new());
        let (wire, mut platform) =
            (card.test_wire(), Platform::Model { card: card.clone(), tap: None, interrupts_seen: 0 });
        let mut selftest = Selftest { config: Config::new(), checks: Vec::new() };
        let mut port = Port::open(card.hal(), &mut platform, Config::new().recoverable()).unwrap();
        let looped = port.face_itself().is_ok();
        if !looped {
            port.face_the_wire().and_then(|()| port.wait_for_link()).unwrap();
        }
        selftest.record(if looped { "port loopback" } else { "own address" }, Ok(Pass(String::new())));

        card.inject_at(Moment::Opcode(opcode), fault);
        let wanted = |(name, _): &(&str, _)| ["gather", "VLAN tags", "interrupts"].contains(name);
        selftest.run_checks(&mut port, looped, checks::all().into_iter().filter(wanted).collect()).unwrap();
        assert_eq!((card.pending_faults(), wire.take().len()), (0, 0));
        selftest.checks[1..]
            .iter()
            .inspect(|check| eprintln!("{}", check.detail))
            .map(|check| (check.name, check.result))
            .collect()
    }

    #[test]
    fn the_later_checks_pass_whatever_an_earlier_one_has_met() {
        let refused = Fault::RefusedCommand { status: Status::BAD_PARAMETER, syndrome: 1 };
        for (opcode, fault, needs_reset) in [
            (Opcode::CREATE_TIR, refused, false),
            (Opcode::CREATE_RQ, Fault::SendError, false),
            (Opcode::CREATE_RQ, Fault::ReceiveError, false),
            (Opcode::CREATE_RQ, Fault::HungCommand, true),
            (Opcode::DESTROY_CQ, Fault::HungCommand, true),
            (Opcode::CREATE_SQ, Fault::FirmwareCrash(HealthSyndrome::FW_INTERNAL_ERR), true),
            (Opcode::CREATE_SQ, Fault::FirmwareStall, true),
        ] {
            for profile in [Profile::Cx4Lx, Profile::Cx4LxVf] {
                let mut expected = vec![("gather", "fail"), ("VLAN tags", "pass"), ("interrupts", "pass")];
                expected.splice(1..1, needs_reset.then_some((RECOVERY, "pass")));
                assert_eq!(results(profile, opcode, fault), expected, "{profile}, {fault:?}");
            }
        }
        for (opcode, fault) in [(Opcode::CREATE_RQ, Fault::CompletionOverrun), (Opcode::DESTROY_CQ, refused)]
        {
            let results = results(Profile::Cx4Lx, opcode, fault);
            assert_eq!(results[0], ("gather", "fail"));
            assert!(results[1..].iter().all(|&(_, result)| result == "pass"), "{results:?}");
        }
    }

    #[test]
    fn a_card_that_is_gone_fails_once_and_the_rest_is_skipped() {
        let expected =
            [("gather", "fail"), (RECOVERY, "fail"), ("VLAN tags", "skip"), ("interrupts", "skip")];
        assert_eq!(results(Profile::Cx4Lx, Opcode::CREATE_SQ, Fault::Removal), expected);
    }

    #[test]
    fn no_rdma_check_runs_once_its_loop_has_stopped_working() {
        let card = Card::with_options(Profile::Cx4LxVf, Options::new().broken_loops(&[Loop::Rdma]));
        let (wire, hal) = (card.test_wire(), card.hal());
        let mut platform = Platform::Model { card, tap: None, interrupts_seen: 0 };
        let mut port = Port::open(hal, &mut platform, Config::new().recoverable()).unwrap();
        port.face_the_wire().unwrap();
        let mut selftest = Selftest { config: Config::new(), checks: Vec::new() };
        selftest.record("rdma own address", Ok(Pass(String::new())));
        selftest.record("rdma send", Err(anyhow!("on purpose")));
        selftest.run_checks(&mut port, false, rdma::all()).unwrap();
        assert!(
            selftest.has(RECOVERY, "fail") && selftest.checks[3..].iter().all(|check| check.result == "skip")
        );
        assert_eq!(wire.take().len(), 2, "one test datagram before the reset, and one after it");
    }

    #[test]
    fn a_check_that_panics_is_one_failure() {
        fn panics(bench: &mut Bench<'_, '_, SimHal>) -> Result<Outcome> {
            let _queues = bench.queues(1500)?;
            panic!("on purpose");
        }
        let card = Card::new(Profile::Cx4Lx);
        let (hal, mut platform) = (card.hal(), Platform::Model { card, tap: None, interrupts_seen: 0 });
        let mut selftest = Selftest { config: Config::new(), checks: Vec::new() };
        crate::port::with_port(hal, &mut platform, |port| {
            port.face_itself()?;
            selftest.run_checks(port, true, vec![("panics", panics), checks::all()[2]])
        })
        .unwrap();
        assert_eq!(Vec::from_iter(selftest.checks.iter().map(|check| check.result)), ["fail", "pass"]);
    }
}
