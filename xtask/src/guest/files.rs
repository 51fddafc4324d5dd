//! The folder of one run: `in` and `out`, which the guest mounts, links to the tree and the kernel, and the initramfs.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::Arguments;
use super::cards::Programs;
use super::tree::Tree;

/// What it takes to mount the tree.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

/// Copies the user's files, first of all so that a wrong name fails at once.
pub(super) fn stage_script(folder: &Path, arguments: &Arguments) -> Result<()> {
    // Any user of the guest may read `in` and write `out`; no other user of the host can reach them.
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    for (name, mode) in [("in", 0o755), ("in/bin", 0o755), ("in/files", 0o755), ("out", 0o777)] {
        fs::create_dir(folder.join(name))?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(mode))?;
    }
    copy(&arguments.script, &folder.join("in/script"))?;
    for file in &arguments.files {
        let target = folder.join("in/files").join(file.file_name().unwrap_or(file.as_os_str()));
        ensure!(!target.is_file(), "two files have the name of {}", file.display());
        copy(file, &target)?;
    }
    if let Some(kept) = &arguments.out {
        fs::create_dir_all(kept).with_context(|| format!("cannot make {}", kept.display()))?;
    }
    fs::write(folder.join("in/environment"), arguments.environment())?;
    fs::write(folder.join("in/init.sh"), include_str!("../../guest/init.sh"))?;
    fs::write(folder.join("in/bin/helpers.sh"), include_str!("../../guest/helpers.sh"))?;
    fs::write(folder.join("in/bin/stations.sh"), include_str!("../../guest/stations.sh"))?;
    fs::write(folder.join("in/bin/dpu-helpers.sh"), include_str!("../../guest/dpu-helpers.sh"))?;
    fs::write(folder.join("in/bin/remote-ping.sh"), include_str!("../../guest/remote-ping.sh"))?;
    fs::write(folder.join("in/bin/roce-helpers.sh"), include_str!("../../guest/roce-helpers.sh"))?;
    fs::write(folder.join("in/bin/verbs-programs.sh"), include_str!("../../guest/verbs-programs.sh"))?;
    for stream in ["out/stdout.log", "out/stderr.log"] {
        fs::write(folder.join(stream), "")?;
    }
    Ok(())
}

pub(super) fn stage_system(folder: &Path, tree: &Tree, kernel: &Path, programs: &Programs) -> Result<()> {
    symlink(tree.root(), folder.join("tree"))?;
    symlink(kernel, folder.join("kernel"))?;
    symlink(kernel.join("usr/lib/modules"), folder.join("modules"))?;
    for program in programs.all() {
        copy(program, &folder.join("in/bin").join(program.file_name().context("a program has no name")?))?;
    }
    pack_initramfs(folder, tree)
}

/// Reads to the end, so that the source may be a pipe such as `/dev/stdin`.
fn copy(source: &Path, target: &Path) -> Result<()> {
    let contents = fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
    write_executable(target, &contents)
}

fn write_executable(target: &Path, contents: &[u8]) -> Result<()> {
    fs::write(target, contents)?;
    Ok(fs::set_permissions(target, Permissions::from_mode(0o755))?)
}

fn pack_initramfs(folder: &Path, tree: &Tree) -> Result<()> {
    let shell = Shell::new()?;
    let contents = shell.create_dir(folder.join("initramfs"))?;
    shell.change_dir(&contents);
    shell.create_dir("modules")?;
    let busybox = tree.root().join("usr/bin/busybox");
    copy(&busybox, &contents.join("busybox"))?;
    write_executable(&contents.join("init"), include_bytes!("../../guest/initramfs.sh"))?;

    let kernel = shell.read_dir(folder.join("modules"))?.pop().context("the tree has no kernel")?;
    let mut names = String::from("busybox\ninit\nmodules\n");
    for (index, module) in load_order(&shell.read_file(kernel.join("modules.dep"))?).into_iter().enumerate() {
        let path = kernel.join(module);
        let tool = if module.ends_with(".xz") { "xzcat" } else { "cat" };
        let name = format!("modules/{index:02}.ko");
        shell.write_file(&name, cmd!(shell, "{busybox} {tool} {path}").output()?.stdout)?;
        names += &format!("{name}\n");
    }
    let archive = cmd!(shell, "{busybox} cpio -o -H newc").stdin(names).output()?.stdout;
    Ok(fs::write(folder.join("initramfs.cpio"), archive)?)
}

/// The boot modules' files, each after those that it needs. One that is built in has no file.
fn load_order(dependencies: &str) -> Vec<&str> {
    let mut order = Vec::new();
    for name in BOOT_MODULES {
        let mut entries = dependencies.lines().filter_map(|line| line.split_once(':'));
        let Some((file, needs)) = entries.find(|entry| entry.0.contains(&format!("/{name}.ko"))) else {
            continue;
        };
        for file in needs.split_whitespace().rev().chain([file]) {
            if !order.contains(&file) {
                order.push(file);
            }
        }
    }
    order
}

/// Copies files and folders. Links are left out: the guest made them, and they would lead into the host.
pub(super) fn copy_folder(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let (kind, target) = (entry.file_type()?, target.join(entry.file_name()));
        if kind.is_dir() {
            copy_folder(&entry.path(), &target)?;
        } else if kind.is_file() {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}
