//! `cargo xtask bench`: the CPU's cost for a packet, ours beside the peers', by one method.

pub(crate) mod rules;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context as _, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::ci::{Context, Outcome};
use crate::process::{minutes, read_within};
use crate::{apt, paths};

/// The page whose table holds the recorded instruction counts.
pub(crate) const FIGURES: &str = "docs/performance.md";
/// How far a count may rise above the recorded one.
const TOLERANCE: f64 = 1.05;
/// Each of our workloads that has a time to be compared with, and the workload that sets it.
const COMPARED: &[(&str, &str)] = &[
    ("rx", "dpdk_rx_vec_tuned"),
    ("tx_cx4", "dpdk_tx_cx4_tuned"),
    ("tx_cx5", "dpdk_tx_cx5_tuned"),
    ("fwd_cx4", "dpdk_fwd_cx4_tuned"),
    ("fwd_cx5", "dpdk_fwd_cx5_tuned"),
    ("tx_push", "dpdk_tx_push"),
    ("fwd_checksum_full", "dpdk_fwd_cx5_tuned"),
    ("fwd_cx4_burst_1", "dpdk_fwd_cx4_burst_1"),
    ("fwd_cx4_burst_4", "dpdk_fwd_cx4_burst_4"),
    ("fwd_lro", "dpdk_fwd_lro"),
    ("fwd_mtu_9000", "dpdk_fwd_mtu_9000"),
    ("fwd_striding", "dpdk_fwd_striding"),
    ("fwd_compressed", "dpdk_fwd_compressed"),
    ("fwd_double_tags", "dpdk_fwd_cx4_tuned"),
    ("fwd_insert_vlan", "dpdk_fwd_insert_vlan"),
    ("fwd_mixed_checksums", "dpdk_fwd_mixed_checksums"),
    ("fwd_one_joined", "dpdk_fwd_one_joined"),
    ("fwd_split", "dpdk_fwd_split"),
    ("verbs_1", "verbs_wr_1"),
    ("verbs_32", "verbs_wr_32"),
    ("verbs_c_1", "verbs_wr_1"),
    ("verbs_c_32", "verbs_wr_32"),
    ("verbs_inline_64", "verbs_wr_inline_64"),
    ("verbs_buffer", "verbs_wr_buffer"),
    ("verbs_receive", "verbs_ex_receive"),
    ("verbs_server_10000", "verbs_server_100"),
    ("fwd_cx4_burst_8", "fwd_cx4"),
    ("fwd_cx4_burst_64", "fwd_cx4"),
    ("fwd_cx4_two_threads", "fwd_cx4"),
    ("fwd_cx4_queues_2", "fwd_cx4_ring_256"),
    ("fwd_cx4_queues_4", "fwd_cx4_ring_256"),
    ("fwd_cx4_queues_64", "fwd_cx4_ring_256"),
    ("fwd_cx4_cold", "dpdk_fwd_cx4_cold"),
    ("fwd_cx4_cold_prefetch", "dpdk_fwd_cx4_cold"),
    ("fwd_cx4_cold_prefetch", "fwd_cx4_cold"),
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Runs only the workloads whose names contain this.
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// The timed processes for each workload, of which the median is shown.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// The core to run on.
    #[arg(long, default_value_t = 0)]
    cpu: u16,
    /// Leaves out the peers, and so does not build them.
    #[arg(long)]
    no_peers: bool,
    /// Measures a flow rule instead, at 10,000 and at 1,000,000: its instructions, bytes and nanoseconds.
    #[arg(long)]
    rules: bool,
}

struct Workload {
    name: String,
    program: PathBuf,
}

pub(crate) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the benchmarks need an x86-64 processor");
    if arguments.rules {
        return rules::run(shell);
    }
    let mut workloads = if arguments.no_peers { Vec::new() } else { peers(shell, arguments.cpu)? };
    workloads.extend(ours(shell)?);
    workloads.retain(|workload| workload.name.contains(&arguments.filter));
    ensure!(!workloads.is_empty(), "no workload's name contains {:?}", arguments.filter);
    let _cpu = shell.push_env("CPU", arguments.cpu.to_string());

    // Taking turns spreads the machine's noise over all workloads.
    let mut times = vec![Vec::new(); workloads.len()];
    for turn in 1..=arguments.runs {
        eprintln!("timing, turn {turn} of {}", arguments.runs);
        for (workload, times) in workloads.iter().zip(&mut times) {
            times.push(workload.nanoseconds(shell, arguments.cpu)?);
        }
    }
    eprintln!("counting instructions");
    let counts = count_on_all_cores(&workloads, arguments.cpu)?;
    let mut medians = HashMap::new();
    for ((workload, times), count) in workloads.iter().zip(&mut times).zip(counts) {
        times.sort_by(f64::total_cmp);
        let median = times[(times.len() - 1) / 2];
        println!("{}\t{count:.2}\t{median:.2}", workload.name);
        medians.insert(workload.name.as_str(), median);
    }
    eprintln!("\n| workload | ns | compared with | ns | share |\n|---|---|---|---|---|");
    for (name, other) in COMPARED {
        if let (Some(time), Some(others)) = (medians.get(name), medians.get(other)) {
            eprintln!("| `{name}` | {time:.1} | `{other}` | {others:.1} | {:.2} |", time / others);
        }
    }
    eprintln!("profiles for callgrind_annotate are in {}", profiles().display());
    Ok(())
}

/// Unlike a time, a count does not depend on what else runs.
fn count_on_all_cores(workloads: &[Workload], cpu: u16) -> Result<Vec<f64>> {
    let count = |share: &[Workload]| -> Result<Vec<f64>> {
        let shell = Shell::new()?;
        // DPDK pins itself to this core.
        shell.set_var("CPU", cpu.to_string());
        share.iter().map(|workload| workload.instructions(&shell)).collect()
    };
    let shares = workloads.chunks(workloads.len().div_ceil(thread::available_parallelism()?.get()));
    thread::scope(|scope| {
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || count(share))).collect();
        let counts = threads.into_iter().map(|thread| thread.join().expect("counting panicked"));
        Ok(counts.collect::<Result<Vec<_>>>()?.concat())
    })
}

/// Fails if one of our instruction counts has outgrown its recorded figure. It measures no time.
pub(crate) fn check(context: &Context) -> Result<Outcome> {
    if !cfg!(target_arch = "x86_64") {
        return Ok(Outcome::Skipped("the recorded instruction counts are x86-64's".into()));
    }
    let page = context.shell.read_file(FIGURES)?;
    let mut verdicts = Vec::new();
    for workload in ours(context.shell)? {
        if workload.name == "verbs_server_10000" && !context.full {
            println!("{}\tskipped: it takes --full", workload.name);
            continue;
        }
        let count = workload.instructions(context.shell)?;
        println!("{}\t{count:.2}", workload.name);
        verdicts.push(judge(&page, &workload.name, count));
    }
    verdicts.into_iter().collect::<Result<()>>().map(|()| Outcome::Passed)
}

/// Compares a count with the row `` | `name` | count | `` of the page.
pub(crate) fn judge(page: &str, name: &str, count: f64) -> Result<()> {
    let start = format!("| `{name}` |");
    let recorded: f64 = page
        .lines()
        .find_map(|line| line.strip_prefix(&start)?.split('|').next()?.trim().parse().ok())
        .with_context(|| format!("{FIGURES} has no figure for {name}"))?;
    ensure!(count <= recorded * TOLERANCE, "{name} takes {count:.2} instructions; {FIGURES} says {recorded}");
    Ok(())
}

fn ours(shell: &Shell) -> Result<Vec<Workload>> {
    apt::install(shell, &["valgrind"])?;
    // The model only brings the driver up, and optimising it would double the build.
    let model = "--config=profile.release.package.mlx-sim.opt-level=0";
    let build = cmd!(shell, "cargo build --locked --release {model} --package mlx-bench");
    read_within(build, minutes(15))?;
    list(shell, &paths::target().join("release/mlx-bench"))
}

fn peers(shell: &Shell, cpu: u16) -> Result<Vec<Workload>> {
    // The script installs and builds everything before it measures, here only its cheapest workload.
    let script = cmd!(shell, "bench/peers/run floor_*").env("RUNS", "1").env("CPU", cpu.to_string());
    read_within(script, minutes(20))?;
    let directory = paths::user_cache()?.join("mlx-peers");
    let mut workloads = Vec::new();
    for program in ["dpdk", "verbs", "floor"] {
        workloads.extend(list(shell, &directory.join(program))?);
    }
    Ok(workloads)
}

/// Each program lists its workloads when it is given none.
fn list(shell: &Shell, program: &Path) -> Result<Vec<Workload>> {
    let names = read_within(cmd!(shell, "{program}"), minutes(1))?;
    ensure!(!names.is_empty(), "{} has no workloads", program.display());
    let workload = |name: &str| Workload { name: name.into(), program: program.into() };
    Ok(names.lines().map(workload).collect())
}

fn profiles() -> PathBuf {
    paths::target().join("callgrind")
}

/// The instructions that a profile of callgrind's counts.
fn total_of(shell: &Shell, profile: &Path) -> Result<f64> {
    let text = shell.read_file(profile)?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals:")?.trim().parse::<f64>().ok());
    total
        .filter(|&total| total > 0.0)
        .with_context(|| format!("{} counts no instructions", profile.display()))
}

impl Workload {
    fn nanoseconds(&self, shell: &Shell, cpu: u16) -> Result<f64> {
        let Self { name, program } = self;
        let cpus = if name.ends_with("two_threads") {
            format!("{cpu},{}", (usize::from(cpu) + 1) % thread::available_parallelism()?)
        } else {
            cpu.to_string()
        };
        self.number_from(cmd!(shell, "taskset -c {cpus} {program} {name}"))
    }

    fn instructions(&self, shell: &Shell) -> Result<f64> {
        let Self { name, program } = self;
        let profile = shell.create_dir(profiles())?.join(name);
        let operations = self.number_from(cmd!(
            shell,
            "valgrind -q --tool=callgrind --instr-atstart=no --toggle-collect=step_* --callgrind-out-file={profile}
                {program} {name}"
        ))?;
        Ok(total_of(shell, &profile)? / operations)
    }

    fn number_from(&self, command: Cmd) -> Result<f64> {
        // The peers' script leaves a made-up sysfs beside its programs, in which rdma-core finds a card.
        let command = command.env("SYSFS_PATH", self.program.with_file_name("sysfs"));
        let output = read_within(command, minutes(5))?;
        output.trim().parse().with_context(|| format!("{} printed {output:?}, not a number", self.name))
    }
}

#[test]
fn a_count_may_rise_by_five_percent_and_must_be_recorded() {
    let page = "| `rx_more` | 900 |\n| `rx` | 40.0 | `dpdk_rx` | 104 |\n";
    assert!(judge(page, "rx", 41.9).is_ok());
    assert!(judge(page, "rx", 42.1).is_err());
    assert!(judge(page, "tx", 1.0).is_err());
}
