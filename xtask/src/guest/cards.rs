//! This project's programs, and `mlx sim` serving modelled cards to a QEMU of any architecture.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use xshell::{Cmd, Shell, cmd};

use crate::process::wait;

/// How long `mlx sim` may take to start, or to write its logs and end.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) const VERBS: &str = "libmlx_verbs.so";

/// `mlx`, the examples and the verbs library, freshly built.
pub(crate) struct Programs(Vec<PathBuf>);

impl Programs {
    pub(crate) fn build(shell: &Shell) -> Result<Self> {
        // They come with the tests that run them. A plain build would choose other features than
        // `cargo test --workspace` does, and so compile everything again.
        let build =
            cmd!(shell, "cargo test --locked --no-run --workspace --test end_to_end --test on_models");
        let is_program = |path: &PathBuf| path.parent().is_some_and(|folder| !folder.ends_with("deps"));
        let mut programs = Self(build_executables(build)?.into_iter().filter(is_program).collect());
        programs.0.push(programs.verbs()?);
        Ok(programs)
    }

    pub(super) fn all(&self) -> &[PathBuf] {
        &self.0
    }

    pub(crate) fn verbs(&self) -> Result<PathBuf> {
        Ok(self.mlx()?.with_file_name("deps").join(VERBS))
    }

    pub(crate) fn mlx(&self) -> Result<&PathBuf> {
        self.0.iter().find(|program| program.ends_with("mlx")).context("cargo built no mlx")
    }
}

/// Runs a `cargo build`, and gives the programs that it made.
pub(super) fn build_executables(build: Cmd) -> Result<Vec<PathBuf>> {
    let messages = build.args(["--quiet", "--message-format=json-render-diagnostics"]).read()?;
    let executable = |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    Ok(messages.lines().filter_map(executable).collect())
}

/// A running `mlx sim`. Dropping it ends the process.
pub(crate) struct Cards {
    process: Child,
    sockets: Vec<PathBuf>,
}

impl Cards {
    /// Serves a card of each profile on a socket in `folder`, and waits until QEMU can connect.
    /// `options` are further arguments of `mlx sim`.
    pub(crate) fn start(
        programs: &Programs,
        profiles: &[String],
        folder: &Path,
        options: &[OsString],
    ) -> Result<Self> {
        Self::with_functions(programs, profiles, &[], folder, options)
    }

    /// The same with further functions of those cards, such as `0:host`, whose indices follow the cards'.
    pub(super) fn with_functions(
        programs: &Programs,
        profiles: &[String],
        functions: &[String],
        folder: &Path,
        options: &[OsString],
    ) -> Result<Self> {
        let sockets: Vec<_> = (0..profiles.len() + functions.len())
            .map(|index| folder.join(format!("card{index}.sock")))
            .collect();
        let mut command = Command::new(programs.mlx()?);
        // Linux takes longer over a card with RDMA, so only the checks that need it ask for it.
        command.args(["sim", "--no-roce"]).args(options).stdin(Stdio::null()).stdout(Stdio::piped());
        for (socket, profile) in sockets.iter().zip(profiles) {
            command.arg("--socket").arg(socket).arg(format!("--card={profile}"));
        }
        for (socket, function) in sockets[profiles.len()..].iter().zip(functions) {
            command.arg(format!("--function={function}={}", socket.display()));
        }
        let mut cards = Self { process: command.spawn().context("cannot run `mlx sim`")?, sockets };

        let output = BufReader::new(cards.process.stdout.take().context("`mlx sim` has no output")?);
        let (ready, when_ready) = mpsc::channel();
        thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                // The script's output alone goes to standard output.
                if line != "ready" || ready.send(()).is_err() {
                    eprintln!("{line}");
                }
            }
        });
        when_ready.recv_timeout(PATIENCE).ok().context("`mlx sim` did not start")?;
        Ok(cards)
    }

    /// The value of the `-device` option that attaches card `index`. The machine's memory must be a
    /// `memory-backend-memfd` with `share=on`.
    pub(crate) fn qemu_device(&self, index: usize) -> Value {
        json!({ "driver": "vfio-user-pci", "socket": { "type": "unix", "path": self.sockets[index].to_string_lossy() } })
    }

    /// Ends the model once QEMU has ended. Fails if it saw a violation.
    pub(crate) fn finish(mut self) -> Result<()> {
        // It ends by itself when QEMU hangs up, but QEMU may never have called.
        let mut status = wait(&mut self.process, Duration::from_secs(2), || false)?;
        if status.is_none() {
            kill_process(Pid::from_child(&self.process), Signal::TERM)?;
            status = wait(&mut self.process, PATIENCE, || false)?;
        }
        let status = status.context("`mlx sim` did not end")?;
        ensure!(status.success(), "the model reported a fault ({status})");
        Ok(())
    }
}

impl Drop for Cards {
    fn drop(&mut self) {
        // Neither does anything if the process has been waited for.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
