//! `mlx selftest`: brings the card up, checks it by sending to itself, and tears it down.

mod checks;
mod eswitch;
mod frames;
mod infiniband;
mod loops;
mod port;
mod rdma;
mod receiving;
mod running;
mod sending;
mod steering;
mod trace;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use mlx_core::Config;
use mlx_core::hal::Hal;
use serde::Serialize;
use serde_json::json;

use self::trace::Trace;
use crate::device_name::DeviceName;
use crate::platform::{self, Job, Platform};
use crate::port::Port;
use crate::{interrupt, output, output_file};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print JSON alone
    #[arg(long)]
    json: bool,
    /// Write every command and reply to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// How a check ended, if it did not fail, with what it found or why it could not run.
enum Outcome {
    Pass(String),
    Skip(String),
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    result: &'static str,
    detail: String,
}

struct Selftest {
    config: Config,
    checks: Vec<Check>,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    let path = arguments.trace.as_deref();
    ensure!(
        !path.is_some_and(output_file::is_standard_output),
        "the trace cannot share standard output with the results"
    );
    let trace = path.map(|path| Trace::create(path, device)).transpose()?;
    // The driver wants an observer that lives for ever.
    let trace = trace.map(|trace| &*Box::leak(Box::new(trace)));
    interrupt::catch()?;
    let config = trace.map_or(Config::new(), |trace| Config::new().observer(trace));
    let mut selftest = Selftest { config, checks: Vec::new() };
    platform::run(device, None, &mut selftest)?;
    if let Some(Err(error)) = trace.map(Trace::finish) {
        selftest.record("trace", Err(error));
    }

    let count = |result| selftest.checks.iter().filter(|check| check.result == result).count();
    let failed = count("fail");
    if arguments.json {
        let (name, model) = (device.to_string(), device.is_model());
        output::json(&json!({"ok": failed == 0, "model": model, "device": name, "checks": selftest.checks}))?;
    } else {
        output::result(format_args!("selftest of {}", device.describe()))?;
        for Check { name, result, detail } in &selftest.checks {
            output::result(format_args!("  {result}  {name:<18} {detail}"))?;
        }
        output::result(format_args!("{} passed, {failed} failed, {} skipped", count("pass"), count("skip")))?;
    }
    match selftest.checks.iter().find(|check| check.result == "fail") {
        Some(Check { name, detail, .. }) => anyhow::bail!("the selftest failed, first at {name}: {detail}"),
        None => Ok(()),
    }
}

impl Job for &mut Selftest {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        let pass = |detail: &str| Outcome::Pass(detail.to_owned());
        match Port::open(hal, platform, self.config.recoverable()) {
            Ok(mut port) => {
                let (firmware, pages) = (port.device.info().firmware, port.device.firmware_pages());
                self.record(
                    "bring-up",
                    Ok(Outcome::Pass(format!("firmware {firmware}, which took {pages} pages"))),
                );
                let sent = self.send_to_itself(&mut port);
                if let Err(error) = sent {
                    self.record("traffic", Err(error));
                }
                self.mend(&mut port);
                self.record("port settings", port.restore().map(|()| pass("put back as they were found")));
                self.record(
                    "teardown",
                    port.close().map(|()| pass("the card gave back all that it was lent")),
                );
            }
            Err(error) => self.record("bring-up", Err(error)),
        }
        if let Some(verdict) = platform.verdict() {
            self.record("model", verdict.map(|()| pass("no violation, and no object, page or memory left")));
        }
        Ok(())
    }

    fn unavailable(self, error: anyhow::Error) -> Result<()> {
        self.record("open", Err(error));
        Ok(())
    }
}

impl Selftest {
    fn record(&mut self, name: &'static str, outcome: Result<Outcome>) {
        let (result, detail) = match outcome {
            Ok(Outcome::Pass(detail)) => ("pass", detail),
            Ok(Outcome::Skip(detail)) => ("skip", detail),
            Err(error) => ("fail", format!("{error:#}")),
        };
        self.checks.push(Check { name, result, detail });
    }
}
