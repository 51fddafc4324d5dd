//! The code that each protocol adds to an aarch64 image.

use anyhow::{Context as _, Result, ensure};
use xshell::Shell;

use super::footprint::loaded_bytes;
use super::machine::Architecture;
use super::{SIZE_FLAGS, build};

const PAGE: &str = "docs/protocols.md";
const FEATURES: [&str; 7] = ["nvme-target", "nvme", "srp", "iser", "nfs", "rds", "all"];
/// Another compiler moves the figures a little.
const TOLERANCE: f64 = 0.1;

/// Prints each part's size, and fails if the manual's figure for one is far off.
pub(super) fn check(shell: &Shell) -> Result<()> {
    let measure = |part: &'static str, beneath: u64| -> Result<(&str, u64)> {
        let _chosen = shell.push_env("MEASURED", part);
        let options = [&["--features=sizes", "--bin=sizes", "--"], SIZE_FLAGS].concat();
        let image = build(shell, Architecture::Aarch64, "rustc", &options)?.join("sizes");
        let bytes = loaded_bytes(&shell.read_binary_file(image)?)?.saturating_sub(beneath);
        println!("{part}\t{bytes}");
        Ok((part, bytes))
    };
    let device = measure("device", 0)?;
    let node = measure("node", device.1)?;
    let features: Result<Vec<_>> =
        FEATURES.iter().map(|feature| measure(feature, device.1 + node.1)).collect();
    let page = shell.read_file(PAGE)?;
    [device, node].into_iter().chain(features?).try_for_each(|(part, bytes)| judge(&page, part, bytes))
}

/// The page has a row that starts with the part, and then its KiB.
fn judge(page: &str, part: &str, bytes: u64) -> Result<()> {
    let start = format!("| `{part}` |");
    let recorded: f64 = page
        .lines()
        .find_map(|line| line.strip_prefix(&start)?.split('|').next()?.trim().parse().ok())
        .with_context(|| format!("{PAGE} has no size for {part}"))?;
    let size = bytes as f64 / 1024.0;
    ensure!((size / recorded - 1.0).abs() <= TOLERANCE, "{part} takes {size:.0} KiB; {PAGE} says {recorded}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::judge;

    #[test]
    fn a_size_must_be_near_the_manuals() {
        let page = "| `srp` | an initiator |\n| `srp` | 20 | more |";
        let fits = |kib: u64| judge(page, "srp", kib << 10).is_ok();
        assert_eq!([17, 19, 21, 23].map(fits), [false, true, true, false]);
        assert!(judge(page, "iser", 20 << 10).is_err());
    }
}
