//! The step `seeds`: `mlx selftest` on every profile, plain and with the choices of many seeds.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::ci::{Context, Outcome};
use crate::guest::cards::Programs;
use crate::process::{self, minutes, read_within};

const PROFILES: [&str; 9] =
    ["cx4lx-14.12", "cx4lx", "cx4", "cx4lx-vf", "cx4-ib", "cx5", "cx6dx", "bluefield", "bluefield-dpu"];

pub(crate) fn check(context: &Context) -> Result<Outcome> {
    let programs = Programs::build(context.shell)?;
    let (mut runs, mut failed) = (0, Vec::new());
    for (index, profile) in PROFILES.iter().enumerate() {
        // The short form gives each profile other seeds, and so meets more of the choices.
        let seeds = if context.full { 1..=100 } else { 3 * index + 1..=3 * index + 3 };
        let seeded = seeds.map(|seed| format!("sim:{profile}@{seed}"));
        for device in [format!("sim:{profile}")].into_iter().chain(seeded) {
            let mut selftest = Command::new(programs.mlx()?);
            selftest.args(["--device", &device, "selftest"]);
            runs += 1;
            match read_within(selftest, minutes(5)) {
                Ok(_) => {}
                Err(error) if process::interrupted() => return Err(error),
                Err(error) => {
                    eprintln!("{error:#}");
                    failed.push(device);
                }
            }
        }
    }
    ensure!(
        failed.is_empty(),
        "the selftest failed on {} of {runs} cards: {}",
        failed.len(),
        failed.join(", ")
    );
    eprintln!("the selftest passed on {runs} cards");
    Ok(Outcome::Passed)
}
