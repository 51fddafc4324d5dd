//! `cargo xtask fuzz`: runs the targets of `fuzz/` under libFuzzer and AddressSanitizer.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use crate::ci::{Context, Outcome};
use crate::compiler::Compiler;
use crate::process::{interrupted, minutes, read_within, run_within};
use crate::{apt, paths};

const CARGO_FUZZ_VERSION: &str = "0.13.2";
/// cargo-fuzz's default of one unit a crate leaves all cores but one idle.
const OPTIMISED: &[&str] = &["--codegen-units", "16"];
/// The crates that play the card, that make and check inputs, and that guess at misspelt names. Their coverage would
/// steer towards their own corners, at a tenth of the speed.
const UNINSTRUMENTED: [&str; 6] =
    ["mlx_sim", "mlx_interposer", "mlx_fuzz", "arbitrary", "etherparse", "strsim"];
/// rustc adds coverage after AddressSanitizer, whose inline checks then count as the program's own branches and
/// comparisons, and outnumber them. As calls they do not.
const CHECKS_AS_CALLS: &str = "-Cllvm-args=-asan-instrumentation-with-call-threshold=0";
/// The `cc` crate passes rustc's sanitizer on to libFuzzer itself, whose work on each edge and comparison then takes
/// longer than the parsers do.
const PLAIN_LIBFUZZER: &str = "-fno-sanitize=address";
/// Runs its arguments, and then tells the CPU time that they took. libFuzzer knows only the wall clock.
const TIMED: &str = r#""$@" && times >&2"#;
/// Set when cargo runs this program as its compiler.
const WRAPPING: &str = "MLX_FUZZ_WRAPS_RUSTC";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How long to run each target.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Runs only these targets.
    #[arg(value_name = "TARGET")]
    only: Vec<String>,
}

/// How far each target is taken.
#[derive(Clone, Copy)]
enum Effort {
    /// The same few inputs each time, so that only a change to the code can fail the check. It is unoptimised,
    /// since optimising would take far longer than the run.
    Smoke,
    Seconds(u32),
}

pub(crate) fn check(context: &Context) -> Result<Outcome> {
    fuzz(context.shell, &[], if context.full { Effort::Seconds(15) } else { Effort::Smoke })?;
    Ok(Outcome::Passed)
}

pub(crate) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    fuzz(shell, &arguments.only, Effort::Seconds(arguments.seconds))
}

fn fuzz(shell: &Shell, only: &[String], effort: Effort) -> Result<()> {
    let (build, profile) = match effort {
        Effort::Smoke => (&["--dev"][..], "debug"),
        Effort::Seconds(_) => (OPTIMISED, "release"),
    };
    // libFuzzer is C++.
    apt::install(shell, &["g++"])?;
    let cargo_fuzz = install_cargo_fuzz(shell)?;
    // The sanitizers ship with stable Rust, but their flag is unstable.
    let _unstable = shell.push_env("RUSTC_BOOTSTRAP", "1");
    let flags = format!("{CHECKS_AS_CALLS} {}", env::var("RUSTFLAGS").unwrap_or_default());
    let _flags = shell.push_env("RUSTFLAGS", flags);
    let flags = format!("{PLAIN_LIBFUZZER} {}", env::var("CXXFLAGS").unwrap_or_default());
    let _flags = shell.push_env("CXXFLAGS", flags);

    let _wrapper = (shell.push_env("RUSTC_WRAPPER", env::current_exe()?), shell.push_env(WRAPPING, "1"));
    // Cargo does not know that a wrapper changes what it builds, so plain `cargo fuzz` must not share the folder.
    let folder = paths::target().join("fuzz");

    let all = read_within(cmd!(shell, "{cargo_fuzz} list"), minutes(1))?;
    let all: Vec<_> = all.lines().map(str::to_owned).collect();
    ensure!(!all.is_empty(), "fuzz/ has no targets");
    for name in only {
        ensure!(all.contains(name), "there is no target {name:?}, only {}", all.join(", "));
    }

    // cargo-fuzz builds one target, or all.
    for target in only.iter().map(Some).chain(only.is_empty().then_some(None)) {
        run_within(
            cmd!(shell, "{cargo_fuzz} build {build...} --target-dir {folder} {target...}"),
            minutes(30),
        )?;
    }

    let programs = folder.join(Compiler::get(shell)?.host).join(profile);
    let (mut table, mut failed) = (format!("{:<20}inputs a CPU second", "target"), Vec::new());
    for target in if only.is_empty() { &all } else { only } {
        let rate = match run_target(shell, &programs, target, effort) {
            Ok(rate) => rate.to_string(),
            Err(error) if interrupted() => return Err(error),
            // One finding must not cost the other targets their turn.
            Err(error) => {
                eprintln!("error: {error:#}");
                failed.push(target.as_str());
                "failed".to_owned()
            }
        };
        table += &format!("\n{target:<20}{rate:>19}");
    }
    if matches!(effort, Effort::Seconds(_)) {
        println!("{table}");
    }
    ensure!(failed.is_empty(), "these targets failed: {}", failed.join(", "));
    Ok(())
}

/// Returns the inputs for each second of the CPU's time, which other work changes less than the wall clock.
fn run_target(shell: &Shell, programs: &Path, target: &str, effort: Effort) -> Result<u64> {
    let (program, scratch) = (programs.join(target), shell.create_temp_dir()?);
    let (corpus, limits, seconds) = match effort {
        Effort::Smoke => {
            (shell.create_dir(scratch.path().join("corpus"))?, "-runs=20 -seed=1 -use_cmp=0".to_owned(), 0)
        }
        Effort::Seconds(seconds) => {
            (paths::cache(&format!("fuzz/corpus/{target}"))?, format!("-max_total_time={seconds}"), seconds)
        }
    };
    eprintln!("fuzzing {target} with {limits} and the corpus in {}", corpus.display());
    let (saved, log) = (shell.create_dir(format!("fuzz/artifacts/{target}"))?, scratch.path().join("log"));
    // The targets count the driver's memory themselves, and what they keep would pass for a leak each time.
    // Looking for shorter inputs takes a search for each edge of each input, which is a fifth of a parser's time.
    let mut command = Command::from(cmd!(
        shell,
        "sh -c {TIMED} sh {program} {corpus} -artifact_prefix={saved}/ -detect_leaks=0 -reduce_inputs=0
            -timeout=30 -max_len=1024 -len_control=0 -verbosity=0 -print_funcs=0 -print_final_stats=1"
    ));
    command.args(limits.split(' ')).stderr(File::create(&log)?);
    let outcome = run_within(command, Duration::from_secs(seconds.into()) + minutes(10));
    let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    if outcome.is_err() {
        eprint!("{log}");
        if let Some(input) = after(&log, "Test unit written to ") {
            let alone = cmd!(shell, "{program} -timeout=30 {input}").ignore_stderr();
            let verdict = if run_within(alone, minutes(1)).is_err() { "fails" } else { "DOES NOT fail" };
            eprintln!("By itself the input {verdict}: cargo fuzz run {target} {input}");
        }
    }
    outcome?;
    rate(&log).context("the log has no count of inputs, or no times")
}

/// It ends with what `times` says of the shell's children: `0m1.50s 0m0.25s`.
fn rate(log: &str) -> Option<u64> {
    let inputs: f64 = after(log, "stat::number_of_executed_units:")?.parse().ok()?;
    let seconds = |time: &str| {
        let (minutes, seconds) = time.strip_suffix('s')?.split_once('m')?;
        Some(60.0 * minutes.parse::<f64>().ok()? + seconds.replace(',', ".").parse::<f64>().ok()?)
    };
    let (user, system) = log.lines().last()?.split_once(' ')?;
    Some((inputs / (seconds(user)? + seconds(system)?)) as u64)
}

/// The rest of the first line that holds `label`.
fn after<'a>(log: &'a str, label: &str) -> Option<&'a str> {
    log.lines().find_map(|line| Some(line.split_once(label)?.1.trim()))
}

/// Becomes the compiler, if cargo started this program as one. cargo-fuzz can only instrument all crates alike.
pub(crate) fn compile_if_asked() -> Option<Result<()>> {
    env::var_os(WRAPPING)?;
    let words: Vec<_> = env::args_os().skip(1).collect();
    let (compiler, arguments) = words.split_first()?;
    Some(Err(Command::new(compiler).args(arguments_for(arguments)).exec().into()))
}

fn arguments_for(arguments: &[OsString]) -> impl Iterator<Item = &OsString> {
    let is_harness = arguments
        .windows(2)
        .any(|pair| pair[0] == "--crate-name" && UNINSTRUMENTED.iter().any(|name| pair[1] == *name));
    let instruments =
        |word: &OsString| ["-Cpasses=sancov-module", "-Zsanitizer=address"].iter().any(|flag| word == flag);
    arguments.iter().filter(move |word| !(is_harness && instruments(word)))
}

fn install_cargo_fuzz(shell: &Shell) -> Result<PathBuf> {
    let root = paths::cache(&format!("fuzz/cargo-fuzz-{CARGO_FUZZ_VERSION}"))?;
    let program = root.join("bin/cargo-fuzz");
    if !program.exists() {
        // It only starts other programs, so it is not worth optimising.
        let install = cmd!(
            shell,
            "cargo install --quiet --locked --debug cargo-fuzz@{CARGO_FUZZ_VERSION} --root {root}"
        );
        run_within(install, minutes(15))?;
    }
    Ok(program)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_counts_the_targets_user_and_system_time() {
        let stats = "stat::number_of_executed_units: 6400\nstat::average_exec_per_sec:     7\n";
        assert_eq!(rate(&format!("{stats}0m0.010000s 0m0.000000s\n1m2.500000s 0m1.500000s\n")), Some(100));
        assert_eq!(rate(stats), None);
    }
}
