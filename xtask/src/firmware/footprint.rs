//! What the minimal image takes, and what it may.

use std::fmt;

use anyhow::{Context, Result, ensure};
use object::elf::SHF_ALLOC;
use object::{Object, ObjectSection, SectionFlags};

/// In bytes. Each figure covers the whole image, so the driver's own share is smaller.
pub(super) struct Footprint {
    /// All that is loaded: code, constants and initial data.
    code: u64,
    /// How deep the run wrote into its painted stack.
    stack: u64,
    /// The peak use of the private arena, with the rings' books.
    private: u64,
}

impl Footprint {
    /// `report` is what the image printed: `stack=N private=N`.
    pub(super) fn measure(image: &[u8], report: &str) -> Result<Self> {
        let code = loaded_bytes(image)?;
        Ok(Self { code, stack: figure(report, "stack=")?, private: figure(report, "private=")? })
    }

    pub(super) fn check(&self) -> Result<()> {
        for (name, bytes, limit) in [
            ("code", self.code, 79 << 10),
            ("stack", self.stack, 8 << 10),
            ("private memory", self.private, 20 << 10),
        ] {
            ensure!(
                bytes <= limit,
                "the minimal image takes {bytes} bytes of {name}, and the limit is {limit}"
            );
        }
        Ok(())
    }
}

/// The code, constants and initial data of an image.
pub(super) fn loaded_bytes(image: &[u8]) -> Result<u64> {
    let image = object::File::parse(image)?;
    let loaded = image.sections().filter(|section| {
        matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(SHF_ALLOC) != 0)
    });
    Ok(loaded.filter_map(|section| section.file_range()).map(|(_, bytes)| bytes).sum())
}

/// The number that follows `label` in what an image printed.
pub(super) fn figure(report: &str, label: &str) -> Result<u64> {
    let digits = report.split_whitespace().find_map(|word| word.strip_prefix(label));
    digits.and_then(|digits| digits.parse().ok()).with_context(|| format!("the image said {report:?}"))
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "code={} stack={} private={}", self.code, self.stack, self.private)
    }
}

#[cfg(test)]
mod tests {
    use super::Footprint;

    #[test]
    fn a_byte_over_any_limit_fails() {
        let fits = |code, stack, private| Footprint { code, stack, private }.check().is_ok();
        assert!(fits(80_896, 8192, 20_480));
        assert!(!fits(80_897, 8192, 20_480) && !fits(80_896, 8193, 20_480) && !fits(80_896, 8192, 20_481));
    }
}
