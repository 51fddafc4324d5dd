//! One Debian tree gives QEMU, the guest's kernel and the guest's programs. It is built once.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{apt, paths};

const SUITE: &str = "trixie";
const PACKAGES: &str = "busybox-static kmod pciutils iproute2 iputils-ping ethtool tcpdump iperf3 socat jq \
    procps strace rdma-core rdmacm-utils ibverbs-utils ibverbs-providers infiniband-diags perftest opensm \
    python3-pyverbs dpdk dpdk-dev nvme-cli fio e2fsprogs nfs-kernel-server qperf libfabric-bin";
const FINISH: &str = include_str!("../../guest/finish-tree.sh");

/// A finished Debian tree. Nothing writes to it, so several checkouts can share it.
pub(crate) struct Tree {
    root: PathBuf,
}

impl Tree {
    /// Finds the tree in the user's cache, or builds it there.
    pub(crate) fn get() -> Result<Self> {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "QEMU comes from an amd64 Debian tree, so it needs an x86-64 Linux host"
        );
        let cache = paths::cache("debian")?;
        let root = cache.join(format!("{SUITE}-{:08x}", recipe_hash()));
        if !root.exists() {
            let lock = File::create(cache.join("lock"))?;
            if lock.try_lock().is_err() {
                eprintln!("Waiting for another process, which is building the Debian tree");
                lock.lock()?;
            }
            if !root.exists() {
                build(&cache, &root)?;
            }
        }
        Ok(Self { root })
    }

    /// The tree's root folder.
    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// The command that runs `qemu-system-ARCHITECTURE` on the tree's own libraries, with software
    /// emulation and no default devices.
    pub(crate) fn qemu(&self, architecture: &str) -> Command {
        let libraries = self.root.join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
        command.arg("--library-path").arg(&libraries);
        command.arg(self.root.join(format!("usr/bin/qemu-system-{architecture}")));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(self.root.join(firmware));
        }
        // With a thread for each, a processor can run a breakpoint that another has patched out, and Linux panics.
        command.args(["-accel", "tcg,thread=single"]);
        command.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]);
        command
    }
}

/// FNV-1a of the recipe, so that a changed recipe makes a new tree and a new compiler does not.
fn recipe_hash() -> u32 {
    let recipe = [PACKAGES, FINISH].concat();
    recipe.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// Builds beside `root` and renames at the end, so that an interrupted build is never taken for a tree.
fn build(cache: &Path, root: &Path) -> Result<()> {
    eprintln!("Building a Debian tree in {} (once: a few minutes, and about 1 GB)", root.display());
    let shell = Shell::new()?;
    apt::install(&shell, &["mmdebstrap", "debian-archive-keyring", "uidmap"])?;
    let mirror = mirror(&shell)?;
    let partial = cache.join("partial");
    shell.remove_path(&partial)?;
    shell.change_dir(shell.create_dir(&partial)?);
    shell.write_file("finish-tree.sh", FINISH)?;

    let packages = PACKAGES.split_whitespace().collect::<Vec<_>>().join(",");
    let sources = [format!("deb {mirror} {SUITE} main"), format!("deb {mirror} {SUITE}-backports main")];
    let hooks = [
        "--customize-hook=upload finish-tree.sh /tmp/finish-tree.sh".to_owned(),
        format!("--customize-hook=chroot \"$1\" sh /tmp/finish-tree.sh {SUITE}"),
    ];
    // By way of an archive, the files belong to the user even when mmdebstrap ran in a user namespace.
    let bootstrap =
        cmd!(shell, "mmdebstrap --variant=apt --include={packages} {hooks...} {SUITE} tree.tar {sources...}");
    let status = Command::from(bootstrap).stdout(std::io::stderr()).status()?;
    ensure!(status.success(), "mmdebstrap could not build the Debian tree ({status})");
    shell.create_dir("tree")?;
    cmd!(shell, "tar --extract --file=tree.tar --directory=tree --preserve-permissions --exclude=./dev/*")
        .run()?;
    fs::rename(partial.join("tree"), root)?;
    Ok(shell.remove_path(&partial)?)
}

/// The mirror that this machine's apt uses for Debian itself.
pub(super) fn mirror(shell: &Shell) -> Result<String> {
    if let Ok(mirror) = env::var("MLX_DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let list = || cmd!(shell, "apt-get indextargets --format $(REPO_URI) 'Label: Debian'").quiet().read();
    let mut found = list().unwrap_or_default();
    // The label is known only once apt has fetched its lists. An ordinary user cannot fetch them.
    if found.is_empty() && cmd!(shell, "apt-get -q update").ignore_stdout().run().is_ok() {
        found = list()?;
    }
    let mirror =
        found.lines().next().context("apt knows no Debian mirror: set MLX_DEBIAN_MIRROR to one's URL")?;
    Ok(mirror.into())
}
