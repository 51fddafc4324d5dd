//! Running an image in QEMU, with a modelled card and a peer at the other end of its cable.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, fs, thread};

use anyhow::{Result, anyhow, ensure};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSegment};
use xshell::{Shell, TempDir};

use super::peer::{Cable, Script};
use crate::guest::cards::{Cards, Programs};
use crate::guest::tree::Tree;
use crate::process::{minutes, run_within};

/// The profile of the recorded ConnectX-4 Lx.
pub(super) const RECORDED: &str = "cx4lx-14.12";
/// This card is on a switch with three others, and has no peer.
pub(super) const INFINIBAND: &str = "cx4-ib";
/// What the recorded card asked of Linux. This driver's settings make the model ask for a third, but firmware
/// must be ready for as much.
const RECORDED_INIT_PAGES: u32 = 12_868;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Architecture {
    Aarch64,
    Riscv64,
}

impl Architecture {
    pub(super) const ALL: [Self; 2] = [Self::Aarch64, Self::Riscv64];

    pub(super) fn triple(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64-unknown-none",
            Self::Riscv64 => "riscv64gc-unknown-none-elf",
        }
    }

    /// The cards on which its `echo` image runs.
    pub(super) fn profiles(self) -> &'static [&'static str] {
        match self {
            Self::Aarch64 => &[RECORDED, "bluefield"],
            Self::Riscv64 => &["cx4lx"],
        }
    }

    /// QEMU's options for the machine, and to start it on `image`.
    fn machine(self, image: &Path, folder: &Path) -> Result<Vec<String>> {
        let (machine, start) = match self {
            Self::Aarch64 => (
                "-M virt,gic-version=2,memory-backend=ram -cpu cortex-a53 -kernel",
                image.display().to_string(),
            ),
            Self::Riscv64 => {
                let flash = folder.join("flash");
                write_flash(&fs::read(image)?, &flash)?;
                (
                    "-M virt,aia=aplic-imsic,memory-backend=ram -cpu rv64 -bios none -drive",
                    format!("if=pflash,format=raw,readonly=on,file={}", flash.display()),
                )
            }
        };
        Ok(machine.split(' ').map(String::from).chain([start]).collect())
    }
}

/// Writes the contents of the RISC-V machine's flash, where the image starts.
fn write_flash(image: &[u8], path: &Path) -> Result<()> {
    const BYTES: u64 = 32 << 20;
    let (elf, flash) = (ElfFile64::<LittleEndian>::parse(image)?, fs::File::create(path)?);
    flash.set_len(BYTES)?;
    for segment in elf.segments().filter(|segment| segment.file_range().1 != 0) {
        let offset = segment.elf_program_header().p_paddr.get(LittleEndian).wrapping_sub(elf.entry());
        ensure!(offset < BYTES, "the image has contents outside the flash");
        flash.write_all_at(segment.data()?, offset)?;
    }
    Ok(())
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Aarch64 => "aarch64",
            Self::Riscv64 => "riscv64",
        })
    }
}

/// QEMU and the model.
pub(super) struct Rig<'a> {
    shell: &'a Shell,
    tree: Tree,
    programs: Programs,
    counts_instructions: bool,
}

/// A finished run.
pub(super) struct Run {
    /// The file that holds what came out of the serial port.
    pub(super) serial: PathBuf,
    /// What the peer saw, if QEMU, the model and the peer were all content.
    pub(super) outcome: Result<String>,
    _folder: TempDir,
}

impl<'a> Rig<'a> {
    pub(super) fn new(shell: &'a Shell) -> Result<Self> {
        Ok(Self { shell, tree: Tree::get()?, programs: Programs::build(shell)?, counts_instructions: false })
    }

    /// Makes the CPU's count of instructions exact, and its clock one nanosecond for each.
    pub(super) fn counting_instructions(self) -> Self {
        Self { counts_instructions: true, ..self }
    }

    /// Two cards with RoCE, cabled together, for a machine each.
    pub(super) fn cabled_pair(&self, folder: &Path) -> Result<Cards> {
        Cards::start(&self.programs, &["cx4lx".into(), "cx4lx".into()], folder, &["--roce".into()])
    }

    /// A machine that starts `image`, and writes its serial port to `serial` in `folder`.
    pub(super) fn qemu(
        &self,
        architecture: Architecture,
        image: &Path,
        folder: &Path,
        card: Option<serde_json::Value>,
    ) -> Result<Command> {
        let serial = folder.join("serial");
        self.shell.write_file(&serial, "")?;
        let mut qemu = self.tree.qemu(&architecture.to_string());
        qemu.args(architecture.machine(image, folder)?)
            .args(["-m", "256M", "-object", "memory-backend-memfd,id=ram,size=256M,share=on"])
            .args(["-device", "pcie-root-port,id=root,chassis=1"])
            .args(["-serial", &format!("file:{}", serial.display())]);
        if self.counts_instructions {
            qemu.args(["-icount", "shift=0"]);
        }
        if let Some(mut card) = card {
            // A real card is behind a root port, which the firmware must open.
            card["bus"] = "root".into();
            qemu.args(["-device", &card.to_string()]);
        }
        Ok(qemu)
    }

    pub(super) fn run(
        &self,
        architecture: Architecture,
        image: &Path,
        profile: Option<&str>,
        peer: Script,
    ) -> Result<Run> {
        let folder = self.shell.create_temp_dir()?;
        let (serial, socket) = (folder.path().join("serial"), folder.path().join("cable"));
        let powered_off = AtomicBool::new(false);
        let cable = Cable::bind(&socket, &powered_off)?;
        let mut options = match profile {
            Some(INFINIBAND) => vec!["--idle-cards=3".into()],
            _ => vec!["--peer".into(), socket.into()],
        };
        if profile == Some(RECORDED) {
            options.push(format!("--init-pages={RECORDED_INIT_PAGES}").into());
        }
        let start = |profile: &str| Cards::start(&self.programs, &[profile.into()], folder.path(), &options);
        let cards = profile.map(start).transpose()?;

        let qemu =
            self.qemu(architecture, image, folder.path(), cards.as_ref().map(|it| it.qemu_device(0)))?;

        let (ended, seen) = thread::scope(|scope| {
            let peer = scope.spawn(|| peer(cable));
            let ended = run_within(qemu, minutes(2));
            powered_off.store(true, Ordering::Release);
            (ended, peer.join().unwrap_or_else(|_| Err(anyhow!("the peer panicked"))))
        });
        // A violation explains the most, and QEMU running out of time the least.
        let outcome = cards.map_or(Ok(()), Cards::finish).and(seen).and_then(|seen| ended.map(|()| seen));
        Ok(Run { serial, outcome, _folder: folder })
    }
}
