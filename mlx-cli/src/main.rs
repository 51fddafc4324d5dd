//! The `mlx` tool: arguments and output around the driver.

mod capture;
mod capture_file;
mod copy;
mod decode;
mod device_name;
mod host;
mod infiniband;
mod info;
mod interrupt;
mod list;
mod output;
mod output_file;
mod platform;
mod port;
mod probe;
mod replay;
mod round_trip;
mod selftest;
mod session;
mod sim;
mod sm;
mod switch;
mod target;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::device_name::DeviceName;

/// Tests, inspects and moves traffic through a ConnectX-4 adapter, real or modelled.
#[derive(Parser)]
#[command(name = "mlx", version, after_help = "Exit status: 0 success, 1 failure, 2 wrong usage.")]
struct Arguments {
    /// The card: a PCI address such as 0000:03:00.0, or sim:PROFILE or sim:PROFILE@SEED for a model
    #[arg(long, global = true, default_value = "sim:cx4lx")]
    device: DeviceName,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Bring the card up, check it by sending to itself, and tear it down
    Selftest(selftest::Arguments),
    /// Show the card, its firmware, its link and its capabilities
    Info(info::Arguments),
    /// Send a capture through the driver in port loopback, and write what comes back
    Replay(replay::Arguments),
    /// Write the frames that arrive from the wire
    Capture(capture::Arguments),
    /// Be a host that answers ARP and ping, and echoes TCP and UDP on port 7
    Host(host::Arguments),
    /// Serve a file as an NVMe over Fabrics namespace
    Target(target::Arguments),
    /// Copy between a local file and a remote disk or file, over RDMA
    Copy(copy::Arguments),
    /// Explain the completions, requests, commands and health prints in a log
    Decode(decode::Arguments),
    /// List this host's ConnectX functions, and what stops each from being opened
    List(list::Arguments),
    /// Be the subnet manager of an InfiniBand fabric
    Sm(sm::Arguments),
    /// Manage the e-switch, so that all functions reach each other and the wire
    Switch(switch::Arguments),
    /// Serve modelled cards to QEMU over vfio-user
    Sim(sim::Arguments),
}

fn run(Arguments { device, command }: Arguments) -> anyhow::Result<()> {
    if let Command::Capture(capture::Arguments { tap: Some(_), .. })
    | Command::Switch(switch::Arguments { tap: Some(_), .. })
    | Command::Host(host::Arguments { tap: Some(_), .. }) = command
        && !device.is_model()
    {
        Arguments::command()
            .error(ErrorKind::ArgumentConflict, "--tap cables a model; a real card has its own cable")
            .exit();
    }
    match command {
        Command::Selftest(selftest) => selftest::run(device, &selftest),
        Command::Info(info) => info::run(device, &info),
        Command::Replay(replay) => replay::run(device, &replay),
        Command::Capture(capture) => capture::run(device, &capture),
        Command::Host(host) => host::run(device, &host),
        Command::Target(target) => target::run(device, &target),
        Command::Copy(copy) => copy::run(device, &copy),
        Command::Decode(decode) => decode::run(&decode),
        Command::List(list) => list::run(&list),
        Command::Sm(sm) => sm::run(device, &sm),
        Command::Switch(switch) => switch::run(device, &switch),
        Command::Sim(sim) => sim::run(&device, &sim),
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
