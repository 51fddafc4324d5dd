//! `cargo xtask bench --rules`: the driver's instructions and bytes for a rule, with few and with many in force.

use anyhow::{Context as _, Result};
use xshell::{Shell, cmd};

use super::{FIGURES, judge, profiles, total_of};
use crate::process::{minutes, read_within};
use crate::{apt, paths};

/// Entering a method of the model's HAL stops the count, and leaving it starts it again.
const MODEL: &str = "--toggle-collect=<mlx_sim::hal::SimHal as mlx_core::hal::Hal>::*";

/// Prints `name <TAB> instructions <TAB> bytes <TAB> ns`, and fails if a count has outgrown its recorded figure.
pub(crate) fn run(shell: &Shell) -> Result<()> {
    apt::install(shell, &["valgrind"])?;
    let model = "--config=profile.release.package.mlx-sim.opt-level=1";
    read_within(cmd!(shell, "cargo build --locked --release {model} --package mlx-bench"), minutes(20))?;
    let (program, page) = (&paths::target().join("release/mlx-bench"), shell.read_file(FIGURES)?);
    let mut verdicts = Vec::new();
    for count in ["10000", "1000000"] {
        let name = format!("rules_{count}");
        let line = read_within(cmd!(shell, "{program} rules {count}"), minutes(10))?;
        let (sample, figures) = line.trim().split_once('\t').context("the benchmark printed no figures")?;
        let profile = &shell.create_dir(profiles())?.join(&name);
        let counting = cmd!(
            shell,
            "valgrind -q --tool=callgrind --instr-atstart=no --toggle-collect=step_rules_* {MODEL}
                --callgrind-out-file={profile} {program} rules {count}"
        );
        read_within(counting, minutes(30))?;
        let instructions = total_of(shell, profile)? / sample.parse::<f64>()?;
        println!("{name}\t{instructions:.0}\t{figures}");
        verdicts.push(judge(&page, &name, instructions));
    }
    verdicts.into_iter().collect()
}
