use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use super::*;

const MIB: usize = 1 << 20;
const REFUSAL: HalError = HalError::Other { what: "over the limit", code: 12 };

/// Keeps the process's address and the length of each mapping, by device address.
#[derive(Default)]
struct FakeIommu {
    mappings: RefCell<BTreeMap<u64, (usize, usize)>>,
    limit: Option<usize>,
    calls: Cell<usize>,
}

impl FakeIommu {
    fn mapped(&self) -> usize {
        self.mappings.borrow().values().map(|mapping| mapping.1).sum()
    }

    fn translate(&self, address: DeviceAddress) -> usize {
        let mappings = self.mappings.borrow();
        let (base, (start, length)) = mappings.range(..=address.0).next_back().unwrap();
        assert!(address.0 - base < *length as u64);
        start + (address.0 - base) as usize
    }
}

impl Iommu for &FakeIommu {
    fn map(&self, start: usize, length: usize, address: u64, _: bool) -> Result<(), HalError> {
        self.calls.set(self.calls.get() + 1);
        if self.limit.is_some_and(|limit| self.mapped() + length > limit) {
            return Err(REFUSAL);
        }
        let mut mappings = self.mappings.borrow_mut();
        let last = mappings.range(..address + length as u64).next_back();
        assert!(last.is_none_or(|(base, mapping)| base + mapping.1 as u64 <= address), "mappings overlap");
        mappings.insert(address, (start, length));
        Ok(())
    }

    fn unmap(&self, address: u64, length: usize) -> bool {
        assert_eq!(self.mappings.borrow_mut().remove(&address).unwrap().1, length);
        true
    }
}

/// What an Intel IOMMU with 39 bits reports: everything but the interrupt window.
fn heap(iommu: &FakeIommu) -> Heap<&FakeIommu> {
    Heap::new(iommu, &[0..0xfee0_0000, 0xfef0_0000..1 << 39])
}

fn pages(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 4096).unwrap()
}

#[test]
fn firmware_pages_take_few_mappings_and_all_go_back() {
    let iommu = FakeIommu::default();
    let mut heap = heap(&iommu);
    let given: Vec<_> = (0..12_874).map(|_| heap.allocate(pages(4096)).unwrap()).collect();
    assert_eq!((iommu.calls.get(), iommu.mapped()), (7, 64 * MIB));
    for page in given {
        assert!(page.address.0 >= 1 << 32 && page.address.0 % 4096 == 0);
        assert_eq!(iommu.translate(page.address), page.pointer.addr().get());
        heap.free(page.pointer, pages(4096));
    }
    assert_eq!(iommu.mapped(), 2 * MIB);
    drop(heap);
    assert_eq!(iommu.mapped(), 0);
}

#[test]
fn memory_that_comes_again_is_zero_and_maps_nothing() {
    let iommu = FakeIommu::default();
    let mut heap = heap(&iommu);
    for _ in 0..3 {
        let memory = heap.allocate(Layout::new::<u64>()).unwrap().pointer;
        // SAFETY: The allocation holds a u64.
        assert_eq!(unsafe { memory.cast::<u64>().replace(7) }, 0);
        heap.free(memory, Layout::new::<u64>());
    }
    assert_eq!(iommu.calls.get(), 1);
}

#[test]
fn growth_shrinks_to_fit_the_limit_and_then_reports_it() {
    let iommu = FakeIommu { limit: Some(10 * MIB), ..FakeIommu::default() };
    let mut heap = heap(&iommu);
    let results: Vec<_> = (0..11).map(|_| heap.allocate(pages(MIB)).err()).collect();
    assert_eq!((&results[..10], results[10]), (&[None; 10][..], Some(REFUSAL)));
}

#[test]
fn addresses_stay_inside_a_small_aperture() {
    let iommu = FakeIommu::default();
    let mut heap = Heap::new(&iommu, &[0..3 << 20, 5 << 20..8 << 20]);
    assert_eq!(heap.allocate(pages(2 * MIB)).unwrap().address.0, 6 << 20);
    assert!(heap.allocate(pages(4096)).unwrap_err().to_string().contains("no addresses left"));
}

#[test]
fn an_absurd_size_is_an_error() {
    let iommu = FakeIommu::default();
    let error = heap(&iommu).allocate(pages(isize::MAX as usize - 4095));
    assert_eq!(error, Err(HalError::OutOfMemory { available: None }));
}

#[test]
fn memory_that_was_never_freed_outlives_the_heap() {
    let iommu = FakeIommu::default();
    let memory = heap(&iommu).allocate(pages(4096)).unwrap();
    // SAFETY: The allocation was never freed, which is the point.
    assert_eq!(unsafe { memory.pointer.read_volatile() }, 0);
    assert_eq!(iommu.mapped(), 2 * MIB);
}

#[test]
fn a_pool_is_mapped_again_only_in_another_domain() {
    let (own, other) = (FakeIommu::default(), FakeIommu::default());
    let (mut owner, mut borrower) = (heap(&own), heap(&other));
    owner.allocate(pages(4096)).unwrap();
    let pool = owner.allocate(pages(MIB)).unwrap();
    let memory = NonNull::slice_from_raw_parts(pool.pointer, MIB);

    assert_eq!(owner.map(memory), Ok(pool.address));
    owner.unmap(memory, pool.address);
    assert_eq!((own.calls.get(), own.mapped()), (1, 2 * MIB));

    let addresses = [(); 2].map(|()| borrower.map(memory).unwrap());
    for address in addresses {
        assert_eq!(other.translate(address), pool.pointer.addr().get());
        assert_eq!(address.0 as usize % HUGE_PAGE, pool.pointer.addr().get() % HUGE_PAGE);
        borrower.unmap(memory, address);
    }
    assert_eq!(other.mapped(), 0);
    assert_eq!(borrower.map(memory), Ok(addresses[0]));
}
