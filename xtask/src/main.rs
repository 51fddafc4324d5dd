//! `cargo xtask`: the project's own tasks. Each installs what it needs.

mod apt;
mod bench;
mod ci;
mod compiler;
mod fabric;
mod firmware;
mod fuzz;
mod guest;
mod lint;
mod netns;
mod order;
mod paths;
mod process;
mod protocols;
mod races;
mod release;
mod seeds;
mod tshark;
mod verbs;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

/// The project's own tasks. Each installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Prints instructions and nanoseconds an operation, for the peers' workloads and ours.
    Bench(bench::Arguments),
    /// Checks format, lints and docs, and runs a short form of each outside judge.
    Ci(ci::Arguments),
    /// The half of the `netns` step that runs inside its namespace.
    #[command(hide = true)]
    InsideNetns(netns::Arguments),
    /// Prints the CPU time and memory of the subnet manager and of OpenSM, on a simulated fat tree.
    FabricBench(fabric::Arguments),
    /// Runs every fuzz target for a time.
    Fuzz(fuzz::Arguments),
    /// Builds the firmware images, runs them in QEMU on the model, and measures the minimal one.
    Firmware(firmware::Arguments),
    /// Runs a bash script as root in Debian, under QEMU, on modelled cards.
    Guest(guest::Arguments),
}

fn run(task: Task) -> Result<()> {
    let shell = &Shell::new()?;
    shell.change_dir(paths::root());
    match task {
        Task::Bench(arguments) => bench::run(shell, &arguments),
        Task::Ci(arguments) => ci::run(&arguments),
        Task::InsideNetns(arguments) => netns::inside(shell, &arguments),
        Task::FabricBench(arguments) => fabric::bench(shell, &arguments),
        Task::Fuzz(arguments) => fuzz::run(shell, &arguments),
        Task::Firmware(arguments) => firmware::run(shell, &arguments),
        Task::Guest(arguments) => guest::run(shell, &arguments),
    }
}

fn main() -> ExitCode {
    match fuzz::compile_if_asked().unwrap_or_else(|| run(Task::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
