//! What a user outside the checkout does: package the crates, install the tool, and run the README's program.

use std::time::UNIX_EPOCH;

use anyhow::{Context as _, Result};
use xshell::cmd;

use crate::ci::{Context, Outcome};
use crate::paths;
use crate::process::{minutes, run_within};

const CRATES: [&str; 9] = [
    "mlx-regs",
    "mlx-fabric",
    "mlx-core",
    "mlx-protocols",
    "mlx-hal-linux",
    "mlx-hal-baremetal",
    "mlx-sim",
    "mlx-cli",
    "mlx-verbs",
];

/// The step of `cargo xtask ci`. Installing and depending go by git, and so see only what is committed.
pub(crate) fn check(context: &Context) -> Result<Outcome> {
    let (shell, url) = (context.shell, format!("file://{}", paths::root().display()));
    let _target = shell.push_env("CARGO_TARGET_DIR", paths::target().join("release-check"));
    let crates = CRATES.map(|name| format!("-p{name}"));
    // Cargo verifies against a registry in this folder, and never reads a version from the same path twice.
    let scratch = shell.create_temp_dir()?;
    let unseen = scratch.path().join(UNIX_EPOCH.elapsed()?.as_secs().to_string());
    let package = cmd!(shell, "cargo package --quiet --locked --allow-dirty {crates...}");
    run_within(package.arg("--target-dir").arg(unseen), minutes(15))?;

    let folder = shell.create_temp_dir()?;
    let (outside, readme) = (folder.path(), shell.read_file("README.md")?);
    let _entered = shell.push_dir(outside);
    run_within(
        cmd!(shell, "cargo install --quiet --locked --git {url} mlx-cli --root {outside}"),
        minutes(15),
    )?;
    run_within(cmd!(shell, "{outside}/bin/mlx selftest"), minutes(5))?;

    let manifest = paths::root().join("mlx-verbs/Cargo.toml");
    crate::apt::install(shell, &["ibverbs-utils"])?;
    let verbs = cmd!(shell, "cargo run --quiet --release --manifest-path {manifest} -- ibv_devinfo");
    run_within(verbs.env("MLX_FABRIC", outside.join("fabric")), minutes(15))?;

    let block = |language: &str| {
        let start =
            readme.split_once(&format!("```{language}\n")).and_then(|(_, rest)| rest.split_once("```"));
        start.map(|(block, _)| block).with_context(|| format!("the README has no {language} block"))
    };
    let package = "[package]\nname = \"first\"\nedition = \"2024\"\n";
    shell.write_file("Cargo.toml", [package, &block("toml")?.replace("URL", &url)].concat())?;
    shell.write_file("src/main.rs", block("rust")?)?;
    run_within(cmd!(shell, "cargo run --quiet"), minutes(15))?;
    Ok(Outcome::Passed)
}
