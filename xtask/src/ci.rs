//! `cargo xtask ci`: every check beyond `cargo test --workspace`, as a list of named steps.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use xshell::{Shell, cmd};

use crate::process::{self, minutes, run_within};
use crate::{bench, firmware, fuzz, guest, lint, paths};

type Step = fn(&Context) -> Result<Outcome>;

/// The steps that mostly compile, in the order in which they run.
const BUILDS: &[(&str, Step)] = &[
    ("format", lint::format),
    ("order", crate::order::check),
    ("shellcheck", lint::shellcheck),
    ("python", lint::python),
    ("clippy", lint::clippy),
    ("docs", lint::docs),
    ("cross", firmware::cross),
    ("bench", bench::check),
    ("fuzz", fuzz::check),
    ("races", crate::races::check),
    ("release", crate::release::check),
];

/// The steps that mostly run what `cargo test` has built, on one core. They go beside the others.
const RUNS: &[(&str, Step)] = &[
    ("linux", guest::checks::linux),
    ("vfio", guest::checks::vfio),
    ("port", guest::checks::port),
    ("roce", guest::checks::roce),
    ("rdma-core", guest::checks::rdma_core),
    ("recovery", guest::checks::recovery),
    ("rdma-peers", guest::checks::rdma_peers),
    ("connections", guest::checks::connections),
    ("infiniband", guest::checks::infiniband),
    ("eswitch", guest::checks::eswitch),
    ("ipoib", guest::checks::ipoib),
    ("protocols", crate::protocols::check),
    ("packing", guest::checks::packing),
    ("rules", guest::checks::rules),
    ("obstacles", guest::checks::obstacles),
    ("layouts", |context| evidence_test(context, "layouts", "")),
    ("recorded", |context| evidence_test(context, "recorded", "")),
    ("cx6dx", |context| evidence_test(context, "model", "cx6dx")),
    ("dumps", |context| evidence_test(context, "end_to_end", "every_public_")),
    ("seeds", crate::seeds::check),
    ("threads", threads),
    ("rdma-stress", rdma_stress),
    ("verbs", crate::verbs::on_models),
    ("verbs-suite", crate::verbs::suite),
    ("verbs-mpi", crate::verbs::middleware),
    ("verbs-vfio", crate::verbs::through_vfio),
    ("netns", crate::netns::check),
    ("tshark", crate::tshark::check),
    ("fabric", crate::fabric::check),
    ("firmware", firmware::step),
];

/// The steps that have no short form.
const ONLY_IN_FULL: &[&str] = &[
    "races",
    "release",
    "port",
    "recovery",
    "roce",
    "rdma-core",
    "rdma-peers",
    "connections",
    "infiniband",
    "eswitch",
    "ipoib",
    "protocols",
    "packing",
    "rules",
    "rdma-stress",
    "verbs-suite",
    "verbs-mpi",
    "verbs-vfio",
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Runs the outside judges whole.
    #[arg(long)]
    full: bool,
    /// Runs only these steps.
    #[arg(value_name = "STEP", value_parser = PossibleValuesParser::new(BUILDS.iter().chain(RUNS).map(|step| step.0)))]
    only: Vec<String>,
}

/// What a step is given.
pub(crate) struct Context<'a> {
    /// A shell at the root of the checkout.
    pub(crate) shell: &'a Shell,
    /// Whether to run the whole check rather than its short form.
    pub(crate) full: bool,
}

/// How a step ended, if it did not fail.
pub(crate) enum Outcome {
    Passed,
    /// It could not run here, for this reason.
    Skipped(String),
}

/// Runs the tests in the programs named `test` that match `filter`, with the ignored ones that read the hardware
/// evidence. It uses the build of `cargo test --workspace`.
fn evidence_test(context: &Context, test: &str, filter: &str) -> Result<Outcome> {
    let Some(shared) = paths::shared() else {
        return Ok(Outcome::Skipped("the hardware evidence is not here; MLX_SHARED names its folder".into()));
    };
    let command =
        cmd!(context.shell, "cargo test --locked --workspace --test {test} -- --include-ignored {filter}");
    run_within(command.env("MLX_SHARED", shared), minutes(10))?;
    Ok(Outcome::Passed)
}

/// Moves a million frames on four threads, polled and by interrupts. It uses the build of `cargo test --workspace`.
fn threads(context: &Context) -> Result<Outcome> {
    let command =
        cmd!(context.shell, "cargo test --locked --workspace --test driver -- --ignored a_million_frames");
    run_within(command, minutes(10))?;
    Ok(Outcome::Passed)
}

/// Messages of 64 MiB, and a thousand queue pairs, over a wire that loses packets. It uses the same build.
fn rdma_stress(context: &Context) -> Result<Outcome> {
    run_within(
        cmd!(
            context.shell,
            "cargo test --locked --workspace --test rdma --test infiniband --test on_models -- --ignored"
        ),
        minutes(10),
    )?;
    Ok(Outcome::Passed)
}

/// Runs the steps, going on after a failure so that one run shows them all.
pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let lanes = thread::scope(|scope| {
        let lanes = [BUILDS, RUNS].map(|steps| scope.spawn(|| run_in_turn(steps, arguments)));
        lanes.map(|lane| lane.join().expect("a step panicked"))
    });
    let mut failed = Vec::new();
    for report in lanes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten() {
        println!("{}", report.line);
        failed.extend(report.failed);
    }
    ensure!(failed.is_empty(), "these steps failed: {}", failed.join(", "));
    Ok(())
}

struct Report {
    line: String,
    /// The step's name, if it failed.
    failed: Option<&'static str>,
}

fn run_in_turn(steps: &[(&'static str, Step)], arguments: &Arguments) -> Result<Vec<Report>> {
    let shell = &Shell::new()?;
    shell.change_dir(paths::root());
    let context = Context { shell, full: arguments.full };
    let chosen = |name: &str| arguments.only.is_empty() || arguments.only.iter().any(|only| only == name);
    let mut reports = Vec::new();
    for &(name, step) in steps.iter().filter(|step| chosen(step.0)) {
        eprintln!("==> {name}");
        let start = Instant::now();
        let left_out = !context.full && ONLY_IN_FULL.contains(&name);
        let outcome =
            if left_out { Ok(Outcome::Skipped("it runs only with --full".into())) } else { step(&context) };
        let (verdict, failed) = match outcome {
            Ok(Outcome::Passed) => ("passed".to_owned(), None),
            Ok(Outcome::Skipped(reason)) => (format!("SKIPPED: {reason}"), None),
            Err(error) if process::interrupted() => return Err(error),
            Err(error) => (format!("FAILED: {error:#}"), Some(name)),
        };
        let line = format!("{name:<16}{:>6.1} s  {verdict}", start.elapsed().as_secs_f64());
        eprintln!("<== {line}");
        reports.push(Report { line, failed });
    }
    Ok(reports)
}
