//! One machine loads a boot image from a disk that another serves.

use std::thread;

use anyhow::{Context as _, Result, anyhow};
use xshell::Shell;

use super::machine::{Architecture, Rig};
use super::{build, check_log, decode};
use crate::process::{minutes, run_within};

/// Each image, and what it must log.
const IMAGES: [(&str, &[&str]); 2] = [
    ("disk", &["diskless has connected", "all memory is free"]),
    ("boot", &["a boot image of 1000000 bytes is in memory, and its CRC is right"]),
];

pub(super) fn check(shell: &Shell, rig: &Rig, architecture: Architecture) -> Result<()> {
    let images = build(shell, architecture, "build", &["--features=storage", "--bin=disk", "--bin=boot"])?;
    eprintln!("Running disk and boot on {architecture}, with two modelled cards");
    let folder = shell.create_temp_dir()?;
    let cards = rig.cabled_pair(folder.path())?;
    let mut machines = Vec::new();
    for (index, (name, _)) in IMAGES.into_iter().enumerate() {
        let own = shell.create_dir(folder.path().join(name))?;
        machines.push(rig.qemu(architecture, &images.join(name), &own, Some(cards.qemu_device(index)))?);
    }
    let ended: Result<()> = thread::scope(|scope| {
        let runs =
            Vec::from_iter(machines.into_iter().map(|qemu| scope.spawn(|| run_within(qemu, minutes(3)))));
        runs.into_iter().try_for_each(|run| run.join().map_err(|_| anyhow!("a run panicked"))?)
    });
    cards.finish()?;
    let logged = IMAGES.map(|(name, expected)| {
        let log = decode(shell, &images.join(name), &folder.path().join(name).join("serial"))?;
        eprintln!("{log}");
        check_log(&log, expected).with_context(|| format!("{name} on {architecture} failed"))
    });
    logged.into_iter().chain([ended]).collect::<Result<()>>()?;
    println!("boot on {architecture}: it loaded an image from disk");
    Ok(())
}
