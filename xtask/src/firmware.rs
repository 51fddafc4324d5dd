//! `cargo xtask firmware`: builds the firmware images, runs them on the model, and measures the smallest.

mod cost;
mod cross;
mod footprint;
mod machine;
mod peer;
mod remote_disk;
mod sizes;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use self::cross::Target;
use self::footprint::Footprint;
use self::machine::{Architecture, INFINIBAND, RECORDED, Rig};
use crate::ci::{Context, Outcome};
use crate::paths;
use crate::process::{minutes, run_within};

/// The firmware crate, which builds for no host.
pub(crate) const CRATE: &str = "examples/firmware";

/// What the minimal image is built with beyond its profile: addresses in one instruction, shared
/// prologues, tails and identical functions, and instructions left in an order in which more sequences repeat and can be shared.
const SIZE_FLAGS: &[&str] = &[
    "-Ccode-model=tiny",
    "-Cllvm-args=-homogeneous-prolog-epilog -machine-outliner-reruns=2",
    "-Cllvm-args=-enable-misched=false -enable-post-misched=false",
    "-Cllvm-args=-disable-machine-licm -tail-merge-size=2",
    "-Cllvm-args=-inline-threshold=8",
    "-Clink-arg=--icf=all",
];

/// Only aarch64 has this.
const BY_PIN: &str = "interrupts come by INTx";

/// What the `echo` image must log, in this order.
const ECHO_LOG: &[&str] = &[
    "stage 1 starts",
    "a small window is refused: BarDoesNotFit",
    "a small arena is refused: OutOfMemory",
    "the card is stopped",
    "the card is up",
    "served a client",
    "leaving the card running",
    "stage 2 starts",
    "the card was left running",
    BY_PIN,
    "the card is up",
    "served a client",
    "the card is stopped",
    "ready for the next stage",
];

/// What the `rdma` image must log.
const RDMA_LOG: &[&str] = &[
    "an RDMA write of 10000 bytes is in the region",
    "an RDMA read brought them back",
    "all memory is free",
];

/// What the `virtual-switch` image must log, after `peer::tunnel_end`.
const SWITCH_LOG: &[&str] =
    &["the switch is ready", "10.0.0.3:9: 1 in software, 20 in the card", "all memory is free"];

/// What the `manager` image must log, on a switch with three more cards.
const MANAGER_LOG: &[&str] =
    &["master", "subnet up: 4 hosts, 1 switch", "the administrator knows this port", "all memory is free"];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Runs only this machine's images. The minimal image is always aarch64's.
    architecture: Option<Architecture>,
    /// Counts the instructions that aarch64 takes to forward a packet, and runs nothing else.
    #[arg(long, conflicts_with = "architecture")]
    cost: bool,
    /// Runs the virtual switch, and nothing else.
    #[arg(long, conflicts_with = "cost")]
    switch: bool,
    /// Loads a boot image from a remote disk, and runs nothing else.
    #[arg(long, conflicts_with_all = ["cost", "switch"])]
    boot: bool,
    /// Measures the code that each feature of mlx-protocols adds on aarch64, and runs nothing.
    #[arg(long, exclusive = true)]
    sizes: bool,
}

pub(crate) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    if arguments.cost {
        return cost::check(shell);
    }
    if arguments.sizes {
        return sizes::check(shell);
    }
    if arguments.boot {
        let architecture = arguments.architecture.unwrap_or(Architecture::Aarch64);
        return remote_disk::check(shell, &Rig::new(shell)?, architecture);
    }
    if arguments.switch {
        return run_switch(shell, &Rig::new(shell)?, arguments.architecture.unwrap_or(Architecture::Aarch64));
    }
    run_images(shell, &arguments.architecture.map_or(Architecture::ALL.to_vec(), |chosen| vec![chosen]))
}

/// Runs an image that logs, and checks its log.
fn run_image(
    shell: &Shell,
    rig: &Rig,
    architecture: Architecture,
    image: &Path,
    profile: Option<&str>,
    peer: peer::Script,
    expected: &[&str],
) -> Result<()> {
    let card = profile.map_or("no card".into(), |profile| format!("a modelled {profile}"));
    let name = format!("{} on {architecture} with {card}", image.file_name().unwrap_or_default().display());
    eprintln!("Running {name}");
    let run = rig.run(architecture, image, profile, peer)?;
    let log = decode(shell, image, &run.serial)?;
    eprintln!("{log}");
    let seen = run.outcome.and_then(|seen| check_log(&log, expected).map(|()| seen));
    println!("{name}: {}", seen.with_context(|| format!("{name} failed"))?);
    Ok(())
}

fn run_switch(shell: &Shell, rig: &Rig, architecture: Architecture) -> Result<()> {
    let image = build(shell, architecture, "build", &["--features=log", "--bin=virtual-switch"])?
        .join("virtual-switch");
    run_image(shell, rig, architecture, &image, Some("bluefield-dpu"), peer::tunnel_end, SWITCH_LOG)
}

/// Runs the images that log on each of `architectures`, and then the minimal one.
fn run_images(shell: &Shell, architectures: &[Architecture]) -> Result<()> {
    let rig = Rig::new(shell)?;
    for &architecture in architectures {
        let images =
            build(shell, architecture, "build", &["--features=log", "--bin=echo", "--bin=conformance"])?;
        build(shell, architecture, "build", &["--features=infiniband", "--bin=rdma", "--bin=manager"])?;
        let run = |image: &str, profile, peer, expected: &[&str]| {
            run_image(shell, &rig, architecture, &images.join(image), profile, peer, expected)
        };
        run("conformance", Some("cx4lx"), peer::silent, &["the HAL conforms"])?;
        run("echo", None, peer::silent, &["there is nothing to drive: NoCard"])?;
        for profile in architecture.profiles() {
            let by_pin = matches!(architecture, Architecture::Aarch64);
            let log: Vec<_> = ECHO_LOG.iter().copied().filter(|&line| by_pin || line != BY_PIN).collect();
            run("echo", Some(profile), peer::ping_and_echo, &log)?;
        }
        run_switch(shell, &rig, architecture)?;
        run("rdma", Some(RECORDED), peer::silent, RDMA_LOG)?;
        run("manager", Some(INFINIBAND), peer::silent, MANAGER_LOG)?;
        remote_disk::check(shell, &rig, architecture)?;
    }

    // The recorded card asks for a real number of pages, and the driver's books grow with that.
    eprintln!("Running minimal on aarch64 with a modelled {RECORDED}");
    let options = [&["--bin=minimal", "--"], SIZE_FLAGS].concat();
    let image = build(shell, Architecture::Aarch64, "rustc", &options)?.join("minimal");
    let run = rig.run(Architecture::Aarch64, &image, Some(RECORDED), peer::reflection)?;
    let report = shell.read_file(&run.serial)?;
    let seen = run.outcome.with_context(|| format!("the minimal image failed, and said {report:?}"))?;
    println!("minimal on aarch64 with a modelled {RECORDED}: {seen}");
    let footprint = Footprint::measure(&shell.read_binary_file(image)?, &report)?;
    println!("{footprint}");
    footprint.check()
}

/// The CI step. Its short form runs only the minimal image; the whole one adds the others, and the instruction counts.
pub(crate) fn step(context: &Context) -> Result<Outcome> {
    if context.full {
        cost::check(context.shell)?;
        sizes::check(context.shell)?;
    }
    run_images(context.shell, if context.full { &Architecture::ALL } else { &[] })?;
    Ok(Outcome::Passed)
}

/// The CI step that builds the `no_std` crates with `core` alone, and lints what only these targets compile.
/// Its short form takes only aarch64.
pub(crate) fn cross(context: &Context) -> Result<Outcome> {
    let shell = context.shell;
    let directory = format!("--target-dir={}", output().display());
    let lint = |command: xshell::Cmd| run_within(command.args([&directory, "--", "-Dwarnings"]), minutes(10));
    let triples = [Architecture::Aarch64.triple(), "thumbv7em-none-eabihf", Architecture::Riscv64.triple()];
    for triple in triples.into_iter().take(if context.full { triples.len() } else { 1 }) {
        let target = Target::get(shell, triple)?;
        let crates = ["-pmlx-regs", "-pmlx-core", "-pmlx-hal-baremetal"];
        run_within(target.cargo(shell, "build").args(crates).arg(&directory), minutes(10))?;
        // The Cortex-M has no image, which would bring these features in.
        if triple.starts_with("thumb") {
            lint(
                target.cargo(shell, "clippy").args(crates).arg("--features=defmt,smoltcp,embassy,infiniband"),
            )?;
        } else {
            let _entered = shell.push_dir(CRATE);
            let features = if triple.starts_with("aarch64") {
                "infiniband,storage,cost,sizes"
            } else {
                "infiniband,storage"
            };
            lint(target.cargo(shell, "clippy").args(["--features", features]))?;
        }
    }
    Ok(Outcome::Passed)
}

fn output() -> PathBuf {
    paths::root().join("target/firmware")
}

/// Builds images, and returns their directory.
fn build(shell: &Shell, architecture: Architecture, subcommand: &str, options: &[&str]) -> Result<PathBuf> {
    let target = Target::get(shell, architecture.triple())?;
    let _entered = shell.push_dir(CRATE);
    let build =
        target.cargo(shell, subcommand).args(["--release", "--target-dir"]).arg(output()).args(options);
    run_within(build.env("DEFMT_LOG", "info,mlx_core=debug,mlx_hal_baremetal=debug"), minutes(10))?;
    Ok(output().join(architecture.triple()).join("release"))
}

fn decode(shell: &Shell, image: &Path, serial: &Path) -> Result<String> {
    let output = output();
    let _entered = shell.push_dir(CRATE);
    cmd!(
        shell,
        "cargo run -q --locked --manifest-path decode/Cargo.toml --target-dir {output} -- {image} {serial}"
    )
    .read()
    .context("cannot decode the defmt log")
}

fn check_log(log: &str, expected: &[&str]) -> Result<()> {
    let alarming = log.lines().find(|line| matches!(line.split_whitespace().nth(1), Some("ERROR")));
    ensure!(alarming.is_none(), "the firmware reported: {}", alarming.unwrap_or_default());
    let mut lines = log.lines();
    for message in expected {
        ensure!(lines.any(|line| line.contains(message)), "the log lacks {message:?} in its place");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_log;

    #[test]
    fn a_log_needs_every_message_in_order_and_no_error() {
        let log = "0.1 INFO one\n0.2 INFO two\n";
        check_log(log, &["one", "two"]).unwrap();
        assert!(check_log(log, &["two", "one"]).is_err());
        assert!(check_log(log, &["one", "two", "two"]).is_err());
        assert!(check_log(&format!("{log}0.3 ERROR three"), &["one"]).is_err());
    }
}
