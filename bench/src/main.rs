//! The driver's cost for a packet, on the work that `peers/README.md` defines. Run it with `cargo xtask bench`.
//!
//! Like the peers' programs, it lists its workloads if it is given none. Given one, it prints the
//! nanoseconds a packet, or under callgrind the number of packets that were counted.

mod application;
#[cfg(target_os = "linux")]
mod c_verbs;
mod lane;
mod ledger;
mod measure;
mod responder;
mod rules;
mod server;
mod storage;
mod verbs;
mod workload;

use std::process::ExitCode;

use crate::lane::Bench;
use crate::workload::WORKLOADS;

/// The length of every frame.
const LENGTH: usize = 64;
/// The bytes of frame that a buffer holds.
const BUFFER_SIZE: usize = 2048;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    if arguments.is_empty() {
        WORKLOADS.iter().for_each(|workload| println!("{}", workload.name));
        verbs::WORKLOADS.iter().for_each(|workload| println!("{}", workload.name));
        #[cfg(target_os = "linux")]
        c_verbs::WORKLOADS.iter().for_each(|workload| println!("{}", workload.name));
        server::WORKLOADS.iter().for_each(|(name, _)| println!("{name}"));
        storage::WORKLOADS.iter().for_each(|(name, _)| println!("{name}"));
        return ExitCode::SUCCESS;
    }
    if let Some((_, new)) = storage::WORKLOADS.iter().find(|(name, _)| arguments == [*name]) {
        println!("{:.2}", new().run());
        return ExitCode::SUCCESS;
    }
    if arguments == ["ledger"] || arguments == ["connections"] {
        return if arguments == ["ledger"] { ledger::run() } else { server::connections() }
            .inspect_err(|error| eprintln!("{error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if let [name, count] = &arguments[..]
        && let Some(count) = count.to_str().and_then(|count| count.parse().ok()).filter(|_| name == "rules")
    {
        return rules::run(count)
            .inspect_err(|error| eprintln!("{error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if let Some((_, connections)) = server::WORKLOADS.into_iter().find(|(name, _)| arguments == [*name]) {
        let mut server = server::Server::new(connections);
        let figure = measure::run(&mut server);
        server.finish();
        println!("{figure:.2}");
        return ExitCode::SUCCESS;
    }
    if let Some(workload) = verbs::WORKLOADS.into_iter().find(|workload| arguments == [workload.name]) {
        let mut verbs = verbs::Verbs::new(workload);
        let figure = measure::run(&mut verbs);
        verbs.finish();
        println!("{figure:.2}");
        return ExitCode::SUCCESS;
    }
    #[cfg(target_os = "linux")]
    if let Some(workload) = c_verbs::WORKLOADS.into_iter().find(|workload| arguments == [workload.name]) {
        let (_card, bus) = c_verbs::open();
        println!("{:.2}", measure::run(&mut c_verbs::Verbs::new(workload, bus)));
        return ExitCode::SUCCESS;
    }
    let Some(workload) = WORKLOADS.iter().find(|workload| arguments == [workload.name]) else {
        eprintln!(
            "usage: mlx-bench [WORKLOAD | ledger | connections | rules COUNT]; with no argument it lists the workloads"
        );
        return ExitCode::from(2);
    };
    let mut bench = Bench::new(workload);
    let figure = measure::run(&mut bench);
    bench.finish();
    println!("{figure:.2}");
    ExitCode::SUCCESS
}
