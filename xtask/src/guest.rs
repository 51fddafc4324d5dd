//! `cargo xtask guest`: a bash script, run as root in Debian under QEMU, on modelled cards.

pub(crate) mod cards;
pub(crate) mod checks;
mod files;
mod kernel;
pub(crate) mod tree;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xshell::Shell;

use self::cards::{Cards, Programs, VERBS};
use self::tree::Tree;
use crate::process::{self, minutes, run_within};

const MEMORY: &str = "2G";
/// On a busy host the guest's clocks drift apart, and its kernel would warn and take a slower one.
const KERNEL_PARAMETERS: &str = "console=ttyS0 quiet panic=-1 intel_iommu=on mitigations=off no_timer_check tsc=reliable cryptomgr.notests";

#[derive(clap::Parser)]
#[command(
    after_help = "The script finds the cards' PCI addresses in $CARD0, $CARD1 and so on, their profiles in \
    $PROFILE0 and so on, the host's function of a DPU $CARD0 in $HOST0, the --file files in $IN, the verbs library in $MLX_VERBS, and a folder for its results in $OUT."
)]
pub(crate) struct Arguments {
    /// Adds a modelled card. Ethernet ones are cabled in pairs, and InfiniBand ones to a switch.
    #[arg(long = "card", value_name = "PROFILE[@SEED]", required = true)]
    cards: Vec<String>,
    /// Adds this many VFs of the first card, or of its host, as $VF0_1 and so on. `set_vfs` in dpu-helpers.sh enables them.
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    vfs: u8,
    /// Copies this file into the guest's $IN.
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Keeps the guest's $OUT in this folder, with the kernel's log and each card's log of commands.
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Passes this option on to `mlx sim`.
    #[arg(long = "sim", value_name = "OPTION", allow_hyphen_values = true)]
    model_options: Vec<OsString>,
    /// The number of processors.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    cpus: u8,
    /// Gives the script this many minutes.
    #[arg(long, default_value_t = 15)]
    minutes: u16,
    /// Boots Debian bookworm's kernel, 6.1, whose driver offloads tc. The programs stay the same.
    #[arg(long)]
    bookworm: bool,
    /// Leaves the IOMMU out.
    #[arg(long)]
    no_iommu: bool,
    /// Makes the cards functions of one slot, and so members of one IOMMU group.
    #[arg(long)]
    one_slot: bool,
    /// The bash script.
    script: PathBuf,
    /// Its arguments.
    #[arg(value_name = "ARGUMENT")]
    script_arguments: Vec<String>,
}

impl Arguments {
    /// Card `index`'s root port and its function number there.
    fn place(&self, index: usize) -> (usize, usize) {
        if self.one_slot { (0, index) } else { (index, 0) }
    }

    /// The further functions, each with its variable and as `mlx sim` names it. Each gets a root port after the cards'.
    fn functions(&self) -> impl Iterator<Item = (usize, String, String)> {
        let dpus = self.cards.iter().enumerate().filter(|(_, card)| card.starts_with("bluefield-dpu"));
        let hosts = dpus.map(|(index, _)| (format!("HOST{index}"), format!("{index}:host")));
        let vfs = (1..=self.vfs).map(|number| (format!("VF0_{number}"), format!("0:vf{number}")));
        let ports = self.place(self.cards.len() - 1).0 + 1..;
        ports.zip(hosts.chain(vfs)).map(|(port, (variable, name))| (port, variable, name))
    }

    /// Bash that sets the script's variables and arguments.
    fn environment(&self) -> String {
        let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
        let mut lines = vec![format!("export IN=/mnt/in/files MLX_VERBS=/mnt/in/bin/{VERBS}")];
        for (index, card) in self.cards.iter().enumerate() {
            let profile = card.split_once('@').map_or(&**card, |(profile, _seed)| profile);
            let (port, function) = self.place(index);
            lines.push(format!("export CARD{index}=0000:{:02x}:00.{function}", port + 1));
            lines.push(format!("export PROFILE{index}={}", quote(profile)));
        }
        for (port, variable, _) in self.functions() {
            lines.push(format!("export {variable}=0000:{:02x}:00.0", port + 1));
        }
        let arguments: Vec<_> = self.script_arguments.iter().map(|argument| quote(argument)).collect();
        lines.push(format!("set -- {}\n", arguments.join(" ")));
        lines.join("\n")
    }
}

pub(crate) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    let temporary = shell.create_temp_dir()?;
    let folder = temporary.path();
    files::stage_script(folder, arguments)?;
    // The tree comes first: it need not wait for another step's cargo.
    let tree = Tree::get()?;
    let programs = Programs::build(shell)?;
    files::stage_system(folder, &tree, &kernel::get(&tree, arguments.bookworm)?, &programs)?;

    let out = &folder.join("out");
    let mut model_options = arguments.model_options.clone();
    model_options.extend(["--cables".into(), out.into()]);
    if arguments.out.is_some() {
        model_options.extend(["--log".into(), out.into()]);
    }
    let functions: Vec<_> = arguments.functions().map(|(.., name)| name).collect();
    let cards = Cards::with_functions(&programs, &arguments.cards, &functions, folder, &model_options)?;
    // A minute more covers the boot.
    let limit = minutes(u64::from(arguments.minutes) + 1);
    let machine = relay_output(out, || run_within(qemu(&tree, folder, &cards, arguments), limit));
    let model = cards.finish();
    if let Some(kept) = &arguments.out {
        files::copy_folder(out, kept).with_context(|| format!("cannot write to {}", kept.display()))?;
    }

    let script = machine.and_then(|()| match fs::read_to_string(out.join("status")) {
        Ok(status) if status.trim() == "0" => Ok(()),
        Ok(status) => bail!("{} failed with status {}", arguments.script.display(), status.trim()),
        Err(_) => bail!("the guest stopped before the script ended"),
    });
    if script.is_err() && !process::interrupted() {
        show_console(out);
    }
    match (script, model) {
        (Err(script), Err(model)) => bail!("{script:#}; and {model:#}"),
        (script, model) => script.and(model),
    }
}

fn qemu(tree: &Tree, folder: &Path, cards: &Cards, arguments: &Arguments) -> Command {
    let mut qemu = tree.qemu("x86_64");
    // Five-level page tables only slow the emulated processor down.
    qemu.current_dir(folder).args(["-cpu", "max,la57=off", "-smp", &arguments.cpus.to_string()]);
    // The model reaches the guest's memory through this file.
    qemu.args(["-object", &format!("memory-backend-memfd,id=memory,size={MEMORY},share=on")]);
    qemu.args(["-M", "q35,memory-backend=memory,sata=off", "-m", MEMORY, "-serial", "file:out/console.log"]);
    if !arguments.no_iommu {
        qemu.args(["-device", "intel-iommu,caching-mode=on,intremap=on"]);
    }
    for (name, access) in
        [("tree", ",readonly=on"), ("modules", ",readonly=on"), ("in", ",readonly=on"), ("out", "")]
    {
        let options =
            format!("local,path={name}/,mount_tag={name},security_model=none,multidevs=remap{access}");
        qemu.args(["-virtfs", &options]);
    }
    let places = (0..arguments.cards.len()).map(|index| arguments.place(index));
    for (index, (port, function)) in
        places.chain(arguments.functions().map(|(port, ..)| (port, 0))).enumerate()
    {
        if function == 0 {
            qemu.args(["-device", &format!("pcie-root-port,id=port{port},chassis={}", port + 1)]);
        }
        let mut device = cards.qemu_device(index);
        device["bus"] = format!("port{port}").into();
        device["addr"] = format!("0.{function}").into();
        device["multifunction"] = arguments.one_slot.into();
        qemu.args(["-device", &device.to_string()]);
    }
    qemu.args(["-kernel", "kernel/boot/vmlinuz", "-initrd", "initramfs.cpio", "-append", KERNEL_PARAMETERS]);
    qemu
}

/// Copies what the guest appends to its two output files to our own streams, while `machine` runs.
fn relay_output(out: &Path, machine: impl FnOnce() -> Result<()>) -> Result<()> {
    let (mut stdout, mut stderr) = (File::open(out.join("stdout.log"))?, File::open(out.join("stderr.log"))?);
    let (running, ended) = mpsc::channel::<()>();
    let relay = thread::spawn(move || {
        loop {
            let last = ended.recv_timeout(Duration::from_millis(100)) != Err(RecvTimeoutError::Timeout);
            // A reader that has gone away is no reason to stop the guest.
            let _ = io::copy(&mut stdout, &mut io::stdout()).and_then(|_| io::stdout().flush());
            let _ = io::copy(&mut stderr, &mut io::stderr());
            if last {
                break;
            }
        }
    });
    let result = machine();
    drop(running);
    ensure!(relay.join().is_ok(), "the guest's output could not be copied");
    result
}

fn show_console(out: &Path) {
    let console = fs::read(out.join("console.log")).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    let lines: Vec<_> = console.lines().filter(|line| !line.contains("reboot: Power down")).collect();
    for line in &lines[lines.len().saturating_sub(40)..] {
        eprintln!("console: {}", line.replace(char::is_control, " "));
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn arguments_reach_the_script_as_text() {
        let hostile = "it's $(echo) \"two\"\nlines";
        let arguments =
            Arguments::parse_from(["guest", "--card", "cx4", "--card", "cx5@7", "script", hostile]);
        let script = arguments.environment() + r#"printf '%s|' "$CARD1" "$PROFILE1" "$@""#;
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("0000:02:00.0|cx5|{hostile}|"));
    }
}
