//! The guest's kernel: the tree's own, or Debian bookworm's, whose `mlx5_core` offloads tc where trixie's does not.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::tree::{self, Tree};
use crate::{apt, paths};

/// The folder that has `boot/vmlinuz` and `usr/lib/modules`. Bookworm's is fetched into the cache when first needed.
pub(super) fn get(tree: &Tree, bookworm: bool) -> Result<PathBuf> {
    if !bookworm {
        return Ok(tree.root().into());
    }
    let cache = paths::cache("debian")?;
    let root = cache.join("bookworm-kernel");
    let lock = File::create(cache.join("kernel-lock"))?;
    lock.lock()?;
    if !root.exists() {
        fetch(tree, &cache.join("partial-kernel"), &root)?;
    }
    Ok(root)
}

/// apt gets lists of its own, so that the host's stay as they are.
fn fetch(tree: &Tree, partial: &Path, root: &Path) -> Result<()> {
    eprintln!("Fetching Debian bookworm's kernel into {} (once: about 400 MB)", root.display());
    let shell = Shell::new()?;
    apt::install(&shell, &["debian-archive-keyring"])?;
    shell.remove_path(partial)?;
    shell.change_dir(shell.create_dir(partial)?);
    shell.create_dir("lists/partial")?;
    let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
    shell.write_file(
        "sources.list",
        format!("deb [signed-by={keyring}] {} bookworm main\n", tree::mirror(&shell)?),
    )?;
    let folder = partial.display();
    let options = &[
        format!("-oDir::Etc::SourceList={folder}/sources.list"),
        format!("-oDir::State::Lists={folder}/lists"),
        format!("-oDir::Cache={folder}"),
        "-oDir::Etc::SourceParts=/dev/null".into(),
        "-oDir::State::Status=/dev/null".into(),
        "-oAPT::Sandbox::User=root".into(),
    ];
    cmd!(shell, "apt-get -qq {options...} update").quiet().run()?;
    let needs = cmd!(shell, "apt-cache {options...} depends linux-image-amd64").read()?;
    let package = needs
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .context("bookworm has no kernel")?;
    let version = package.trim_start_matches("linux-image-");
    cmd!(shell, "apt-get -qq {options...} download {package}").quiet().run()?;
    let archive =
        shell.read_dir(".")?.into_iter().find(|path| path.extension().is_some_and(|it| it == "deb"));
    cmd!(shell, "dpkg -x").arg(archive.context("apt fetched no kernel")?).arg("kernel").quiet().run()?;

    let kernel = &partial.join("kernel");
    fs::rename(kernel.join(format!("boot/vmlinuz-{version}")), kernel.join("boot/vmlinuz"))?;
    shell.create_dir("kernel/usr/lib")?;
    symlink("../../lib/modules", kernel.join("usr/lib/modules"))?;
    let (libraries, depmod) =
        (&tree.root().join("usr/lib/x86_64-linux-gnu"), tree.root().join("usr/sbin/depmod"));
    cmd!(shell, "{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {depmod} -b {kernel} {version}")
        .quiet()
        .run()?;
    fs::rename(kernel, root)?;
    Ok(shell.remove_path(partial)?)
}
