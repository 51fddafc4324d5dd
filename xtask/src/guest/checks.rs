//! The steps of `cargo xtask ci` that run in a guest.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::Parser;
use xshell::cmd;

use super::Arguments;
use super::cards::build_executables;
use crate::ci::{Context, Outcome};
use crate::paths;
use crate::process::{minutes, run_within};

const ETHERNET_PROFILES: [&str; 6] = ["cx4lx", "cx4lx-14.12", "cx4", "cx4lx-vf", "cx5", "cx6dx"];

/// Every Ethernet profile, two to a boot. The short form takes the first pair.
const PAIRS: [[&str; 2]; 4] =
    [["cx4lx", "cx5"], ["cx4", "cx4lx-vf"], ["cx4lx-14.12", "bluefield"], ["cx6dx", "cx6dx"]];

/// Linux's own driver on the model, and then what it asked of the card against what this driver asks.
pub(crate) fn linux(context: &Context) -> Result<Outcome> {
    let (shell, logs) = (context.shell, paths::target().join("linux-logs"));
    shell.remove_path(&logs)?;
    shell.create_dir(&logs)?;
    for pair in if context.full { &PAIRS } else { &PAIRS[..1] } {
        let out = shell.create_temp_dir()?;
        run(context, "linux.sh", pair, &["--out", text(out.path())?])?;
        for (index, profile) in pair.iter().enumerate() {
            let log = out.path().join(format!("card{index}.jsonl"));
            shell.copy_file(log, logs.join(format!("{profile}.jsonl")))?;
        }
    }
    compare(context, "every_difference", "MLX_LINUX_LOGS", &logs)
}

/// The RDMA examples against rdma-core, on Soft-RoCE and on mlx5_ib, and then what each driver asked of its card.
pub(crate) fn rdma_peers(context: &Context) -> Result<Outcome> {
    let (shell, logs) = (context.shell, paths::target().join("verbs-logs"));
    shell.remove_path(&logs)?;
    let peer = ["peer", "side", "tour"]
        .map(|part| format!("--file={}/xtask/guest/verbs_{part}.py", paths::root().display()));
    for (profile, drivers) in [("cx4lx", &["rdma_rxe", "mlx5_ib"][..]), ("cx5", &["mlx5_ib"])] {
        let out = logs.join(profile);
        let options = [
            &["--sim=--roce", "--sim=--strict", "--out", text(&out)?][..],
            &peer.each_ref().map(String::as_str),
            drivers,
        ]
        .concat();
        run(context, "rdma-peers.sh", &[profile; 2], &options)?;
    }
    compare(context, "queue_pairs_and_regions", "MLX_VERBS_LOGS", &logs)
}

/// The connection manager and RoCE's neighbours against rdma_cm.
pub(crate) fn connections(context: &Context) -> Result<Outcome> {
    run(context, "connections.sh", &["cx4lx"; 2], &["--sim=--roce", "--sim=--strict"])?;
    Ok(Outcome::Passed)
}

/// Linux on a DPU's embedded CPU, and what it asked of the e-switch against what this driver asks. Then this driver
/// there, and Linux on the functions behind it.
pub(crate) fn eswitch(context: &Context) -> Result<Outcome> {
    let (cards, logs) = (["bluefield-dpu", "cx5"], paths::target().join("switch-logs"));
    context.shell.remove_path(&logs)?;
    let out = logs.join(cards[0]);
    run(context, "eswitch-linux.sh", &cards, &["--vfs=1", "--sim=--strict", "--out", text(&out)?])?;
    compare(context, "the_eswitch", "MLX_SWITCH_LOGS", &logs)?;
    run(context, "eswitch.sh", &cards, &["--vfs=1", "--sim=--strict", "--sim=--roce"])?;
    Ok(Outcome::Passed)
}

fn compare(context: &Context, test: &str, variable: &str, logs: &Path) -> Result<Outcome> {
    // With `--workspace`, here and below, cargo finds these tests built already.
    let command = cmd!(
        context.shell,
        "cargo test --locked --workspace --test like_linux -- --ignored --show-output {test}"
    );
    run_within(command.env(variable, logs), minutes(10)).context("the comparison with Linux")?;
    Ok(Outcome::Passed)
}

/// This driver through VFIO: the HAL, the tool against Linux's driver, and the examples.
pub(crate) fn vfio(context: &Context) -> Result<Outcome> {
    let tests = build_executables(cmd!(context.shell, "cargo test --no-run --workspace --test cards"))?;
    let tests = tests.iter().filter_map(|path| path.to_str()).find(|path| path.contains("/deps/cards-"));
    let tests = tests.context("cargo built no test program")?;
    run(context, "hal.sh", &["cx4lx"; 2], &["--file", tests])?;
    profiles(context).iter().try_for_each(|profile| run(context, "vfio.sh", &[profile, profile], &[]))?;
    if context.full {
        run(context, "hal.sh", &["cx4lx"; 2], &["--file", tests, "--one-slot"])?;
        run(context, "examples.sh", &["cx4lx"; 4], &[])?;
    }
    Ok(Outcome::Passed)
}

/// Linux manages the model's port, and this driver must then read what Linux read.
pub(crate) fn port(context: &Context) -> Result<Outcome> {
    ["cx4lx", "cx4", "cx5"]
        .iter()
        .try_for_each(|profile| run(context, "port.sh", &[profile, "cx4lx"], &[]))?;
    Ok(Outcome::Passed)
}

/// Linux's RDMA driver and rdma-core's programs on the model, against each other and against Soft-RoCE.
pub(crate) fn roce(context: &Context) -> Result<Outcome> {
    run(context, "roce.sh", &PAIRS[0], &["--sim=--roce", "--sim=--strict"])?;
    Ok(Outcome::Passed)
}

/// A subnet of Linux, OpenSM and this driver, with either kind of agent in firmware. tshark reads all that passed.
pub(crate) fn infiniband(context: &Context) -> Result<Outcome> {
    for agent in [&["--sim=--deliver-mads"][..], &[]] {
        let folder = context.shell.create_temp_dir()?;
        let capture = format!("--sim=--capture={}", text(folder.path())?);
        run(context, "infiniband.sh", &["cx4-ib"; 3], &[&[&*capture], agent].concat())?;
        // The first card is Linux's.
        let ours = [("card1.pcap", ["0x81", "0x03", "0x07"]), ("card2.pcap", ["0x81", "0x03", "0x01"])];
        for (name, classes) in ours {
            crate::tshark::decodes_datagrams(context.shell, &folder.path().join(name), &classes)?;
        }
    }
    run(context, "infiniband-site.sh", &["cx4-ib"; 3], &[])?;
    Ok(Outcome::Passed)
}

/// IPoIB's connected mode and partitions, between Linux and this driver.
pub(crate) fn ipoib(context: &Context) -> Result<Outcome> {
    run(context, "ipoib.sh", &["cx4-ib"; 2], &["--sim=--strict"])?;
    Ok(Outcome::Passed)
}

/// rdma-core's own tests on the model.
pub(crate) fn rdma_core(context: &Context) -> Result<Outcome> {
    // Some of them make queues of 256 MiB, which QEMU's IOMMU would map a page at a time.
    for profile in PAIRS[0] {
        run(context, "rdma-core.sh", &[profile; 2], &["--sim=--roce", "--no-iommu"])?;
    }
    Ok(Outcome::Passed)
}

/// The further sweeps of faults; then this driver, through VFIO, and Linux's recover from the model's faults.
pub(crate) fn recovery(context: &Context) -> Result<Outcome> {
    let sweeps = cmd!(context.shell, "cargo test --locked --workspace --test driver -- --ignored recovery::");
    crate::process::run_within(sweeps, crate::process::minutes(15))?;
    run(context, "recovery.sh", &["cx4lx"; 2], &[])?;
    Ok(Outcome::Passed)
}

/// Linux and DPDK on the formats that save bus traffic, and this driver's traffic against DPDK's.
pub(crate) fn packing(context: &Context) -> Result<Outcome> {
    let options = ["--sim=--roce", "--sim=--no-inline-header"];
    run(context, "packing.sh", &["cx4lx", "cx5", "cx4lx", "cx5"], &options)?;
    Ok(Outcome::Passed)
}

/// The virtual switch against Linux's VXLAN device, and a million rules. Then Linux 6.1 offloads tc to the model, and
/// its commands are compared with this driver's.
pub(crate) fn rules(context: &Context) -> Result<Outcome> {
    let (shell, logs, cards) = (context.shell, paths::target().join("rules-logs"), ["bluefield-dpu", "cx5"]);
    run(context, "virtual-switch.sh", &cards, &[])?;
    run_within(
        cmd!(shell, "cargo test --locked --workspace --test driver -- --ignored a_million_rules"),
        minutes(15),
    )?;
    crate::bench::rules::run(shell)?;
    shell.remove_path(&logs)?;
    let out = shell.create_temp_dir()?;
    run(context, "tc-offload.sh", &cards, &["--bookworm", "--vfs=1", "--out", text(out.path())?])?;
    for (index, profile) in cards.iter().enumerate() {
        let log = out.path().join(format!("card{index}.jsonl"));
        shell.copy_file(log, shell.create_dir(&logs)?.join(format!("{profile}.jsonl")))?;
    }
    compare(context, "rules_differ", "MLX_RULES_LOGS", &logs)
}

/// Hosts that are set up wrongly.
pub(crate) fn obstacles(context: &Context) -> Result<Outcome> {
    run(context, "obstacles.sh", &["cx4lx", "cx4-ib"], &["--one-slot"])?;
    run(context, "no-iommu.sh", &["cx4lx"], &["--no-iommu"])?;
    Ok(Outcome::Passed)
}

fn profiles(context: &Context) -> &'static [&'static str] {
    if context.full { &ETHERNET_PROFILES } else { &ETHERNET_PROFILES[..1] }
}

pub(crate) fn run(context: &Context, script: &str, cards: &[&str], options: &[&str]) -> Result<()> {
    let path = paths::root().join("xtask/guest").join(script);
    let mut words = vec!["guest", text(&path)?];
    words.extend(cards.iter().flat_map(|card| ["--card", card]).chain(options.iter().copied()));
    // RSS needs two processors. Elsewhere a second one only makes the first wait, if the host is busy.
    words.extend(["--cpus", if script == "linux.sh" { "2" } else { "1" }]);
    let title = format!("{script} on {}", cards.join(", "));
    eprintln!("--> {title}");
    super::run(context.shell, &Arguments::try_parse_from(words)?).context(title)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))
}
