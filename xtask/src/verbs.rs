//! Stock verbs programs as the judges of `mlx-verbs`.

use std::ffi::OsStr;

use anyhow::Result;
use rustix::process::geteuid;
use xshell::cmd;

use crate::ci::{Context, Outcome};
use crate::guest::cards::Programs;
use crate::guest::checks;
use crate::guest::tree::Tree;
use crate::process::{minutes, run_within};
use crate::{apt, paths};

/// The structures against the installed headers, and stock programs between two models.
pub(crate) fn on_models(context: &Context) -> Result<Outcome> {
    let shell = context.shell;
    apt::install(shell, &["libibverbs-dev", "librdmacm-dev", "ibverbs-utils", "rdmacm-utils"])?;
    // With `--workspace`, cargo finds this test built already.
    let headers =
        cmd!(shell, "cargo test --locked --workspace --lib -- --ignored the_installed_headers_agree");
    run_within(headers, minutes(10))?;
    if context.full {
        apt::install(shell, &["perftest", "qperf", "libfabric-bin"])?;
    }
    on_host(context, "verbs-models.sh", (!context.full).then_some("short".as_ref()))
}

/// rdma-core's own tests, in the version that the guest runs on mlx5_ib.
pub(crate) fn suite(context: &Context) -> Result<Outcome> {
    on_host(context, "verbs-suite.sh", Some(Tree::get()?.root().as_os_str()))
}

/// Open MPI and uDAPL.
pub(crate) fn middleware(context: &Context) -> Result<Outcome> {
    apt::install(context.shell, &["openmpi-bin", "libopenmpi-dev", "dapl2-utils"])?;
    on_host(context, "verbs-middleware.sh", None)
}

/// The stock programs through VFIO, against the same on mlx5_ib.
pub(crate) fn through_vfio(context: &Context) -> Result<Outcome> {
    let options = ["--sim=--roce", "--sim=--strict", "--sim=--switched", "--minutes=30"];
    checks::run(context, "verbs.sh", &["cx4lx"; 2], &options)?;
    Ok(Outcome::Passed)
}

/// Runs a script in namespaces that are made for it. Its processes end with it.
fn on_host(context: &Context, script: &str, argument: Option<&OsStr>) -> Result<Outcome> {
    let (shell, folder) = (context.shell, paths::root().join("xtask/guest"));
    let user: &[&str] = if geteuid().is_root() { &[] } else { &["--map-root-user"] };
    let unshare = || cmd!(shell, "unshare --net --pid --mount-proc --fork --kill-child {user...}").quiet();
    if unshare().arg("true").run().is_err() {
        return Ok(Outcome::Skipped("namespaces cannot be made here".into()));
    }
    apt::install(shell, &["iproute2"])?;
    let path = format!("{}:{}:/usr/sbin:/sbin", folder.display(), shell.var("PATH")?);
    let command = unshare().arg("bash").arg(folder.join(script)).args(argument).env("PATH", path);
    run_within(command.env("MLX_VERBS", Programs::build(shell)?.verbs()?), minutes(15))?;
    Ok(Outcome::Passed)
}
