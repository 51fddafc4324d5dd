//! The memory that firmware borrows from the host, and which of its pages are out on loan.

use crate::dma::{PAGE, Platform, PrivateVec, Region};
use crate::hal::DmaKind;
use crate::{Config, Error, MemoryNeeds};

const PURPOSE: &str = "firmware pages";

/// The function that firmware wants pages for. The manager of an e-switch also serves those behind it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Borrower(u32);

impl Borrower {
    pub(crate) fn new(function: u16, embedded_cpu: bool) -> Self {
        Self(u32::from(embedded_cpu) << 16 | u32::from(function))
    }

    pub(crate) fn function(self) -> u16 {
        self.0 as u16
    }

    pub(crate) fn embedded_cpu(self) -> bool {
        self.0 >> 16 != 0
    }
}

/// Up to 2 MiB in one allocation, so that 50 MiB take 26 of these rather than 12,868 records.
struct Chunk {
    region: Region,
    borrower: Borrower,
    lent: [u32; Chunk::PAGES / 32],
    /// Which of those were lent before the offer that is under way.
    lent_before: [u32; Chunk::PAGES / 32],
}

impl Chunk {
    const PAGES: usize = 512;

    fn pages(&self) -> usize {
        self.region.len() / PAGE
    }

    fn lent_count(&self) -> usize {
        self.lent.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Sets whether a page is lent, and says whether that changed it.
    fn mark(&mut self, page: usize, lent: bool) -> bool {
        let (pages, bit) = (self.pages(), 1 << (page % 32));
        let word = self.lent.get_mut(page / 32).filter(|word| page < pages && (**word & bit != 0) != lent);
        word.map(|word| *word ^= bit).is_some()
    }
}

pub(crate) struct PageStore {
    platform: Platform,
    chunks: PrivateVec<Chunk>,
    most_pages: usize,
    most_for_a_vf: usize,
}

impl PageStore {
    pub(crate) const fn memory(pages: usize) -> MemoryNeeds {
        MemoryNeeds::private((pages.div_ceil(Chunk::PAGES) + 4) * size_of::<Chunk>(), 2)
    }

    pub(crate) fn new(platform: &Platform, config: &Config) -> Self {
        let (most_pages, most_for_a_vf) = (config.most_firmware_pages, config.most_function_pages as usize);
        Self { platform: platform.clone(), chunks: PrivateVec::new(platform), most_pages, most_for_a_vf }
    }

    /// The pages on loan to the borrowers that `chosen` picks.
    pub(crate) fn lent_to(&self, chosen: impl Fn(Borrower) -> bool) -> usize {
        self.chunks.iter().filter(|chunk| chosen(chunk.borrower)).map(Chunk::lent_count).sum()
    }

    pub(crate) fn lent(&self) -> usize {
        self.lent_to(|_| true)
    }

    pub(crate) fn any_borrower(&self) -> Option<Borrower> {
        self.chunks.iter().rfind(|chunk| chunk.lent_count() != 0).map(|chunk| chunk.borrower)
    }

    /// Makes sure that `count` pages are ready to be lent.
    pub(crate) fn stock(&mut self, borrower: Borrower, count: usize) -> Result<(), Error> {
        let (mut ready, mut allowed) = (0, self.most_pages);
        // What is left for this VF, and for all of them.
        let (mut own_share, mut shares) = (self.most_for_a_vf, self.most_pages / 2);
        for chunk in self.chunks.iter() {
            allowed = allowed.saturating_sub(chunk.pages());
            if chunk.borrower.function() != 0 {
                shares = shares.saturating_sub(chunk.pages());
            }
            if chunk.borrower == borrower {
                ready += chunk.pages() - chunk.lent_count();
                own_share = own_share.saturating_sub(chunk.pages());
            }
        }
        if borrower.function() != 0 {
            allowed = allowed.min(own_share).min(shares);
        }
        let short = |available: Option<u64>, ready: usize| Error::OutOfMemory {
            purpose: PURPOSE,
            needed: count as u64 * PAGE as u64,
            available: available.map(|bytes| bytes.saturating_add(ready as u64 * PAGE as u64)),
        };
        if count.saturating_sub(ready) > allowed {
            return Err(short(Some(0), ready + allowed));
        }
        self.chunks.reserve(count.saturating_sub(ready).div_ceil(Chunk::PAGES), 1)?;
        while ready < count {
            let pages = Chunk::PAGES.min(count - ready);
            let allocate = || {
                Region::new(&self.platform, DmaKind::Firmware, pages * PAGE, PURPOSE).map_err(|error| {
                    match error {
                        Error::OutOfMemory { available, .. } => short(available, ready),
                        other => other,
                    }
                })
            };
            let mut region = allocate()?;
            // Firmware cannot use a page at address 0. This one is held until there is another.
            if region.address() == 0 {
                region = allocate()?;
            }
            self.chunks.push(Chunk { region, borrower, lent: [0; _], lent_before: [0; _] });
            ready += pages;
        }
        Ok(())
    }

    /// The addresses of `count` stocked pages. Each counts as lent once it is yielded.
    pub(crate) fn lend(&mut self, borrower: Borrower, mut count: usize) -> impl Iterator<Item = u64> {
        self.chunks.iter_mut().for_each(|chunk| chunk.lent_before = chunk.lent);
        let (chunks, mut next) = (&mut *self.chunks, 0);
        core::iter::from_fn(move || {
            count = count.checked_sub(1)?;
            loop {
                let (chunk, page) = (chunks.get_mut(next / Chunk::PAGES)?, next % Chunk::PAGES);
                next += 1;
                if chunk.borrower == borrower && chunk.mark(page, true) {
                    return Some(chunk.region.address() + (page * PAGE) as u64);
                }
            }
        })
    }

    /// Undoes the last [`lend`](Self::lend), which firmware refused.
    pub(crate) fn withdraw_offer(&mut self) {
        self.chunks.iter_mut().for_each(|chunk| chunk.lent = chunk.lent_before);
        self.trim();
    }

    /// Ends the loan of a page, and says whether there was one. The address comes from the card.
    pub(crate) fn take_back(&mut self, borrower: Borrower, address: u64) -> bool {
        self.chunks.iter_mut().filter(|chunk| chunk.borrower == borrower).any(|chunk| {
            let page = usize::try_from(address.wrapping_sub(chunk.region.address()) / PAGE as u64);
            address.is_multiple_of(PAGE as u64) && page.is_ok_and(|page| chunk.mark(page, false))
        })
    }

    /// Frees the chunks of which nothing is lent.
    pub(crate) fn trim(&mut self) {
        self.chunks.retain(|chunk| chunk.lent_count() != 0);
    }

    pub(crate) fn leak(&mut self) {
        self.chunks.iter_mut().for_each(|chunk| chunk.region.leak());
    }
}
