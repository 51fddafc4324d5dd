//! Protection domains, and the memory that RDMA moves.

use core::fmt;
use core::sync::atomic::{Ordering, fence};

use mlx_regs::capability::CapabilityPage;
use mlx_regs::resource::AllocateProtectionDomain;
use mlx_regs::transport::{AtomicCapabilities, AtomicOperations};

use super::keyring::Keyring;
use crate::device::{BUFFER_VARIANT, Control, MEMORY_KEY, PROTECTION_DOMAIN, buffer_key};
use crate::dma::{Lease, Shared, Use};
use crate::hal::Hal;
use crate::queue::{Condition, Function};
use crate::rdma::{Buffer, Memory, RdmaError, books};
use crate::{Device, Error, Info, MemoryNeeds};

/// Ties queue pairs to regions: a peer reaches only the regions in the domain of its queue pair.
///
/// It lasts as long as anything that was made in it.
#[doc(alias = "PD")]
pub struct Domain {
    pub(crate) lease: Lease<()>,
    function: Shared<Function>,
    facts: DomainFacts,
    pub(crate) keyring: Shared<Keyring>,
}

#[derive(Clone, Copy)]
pub(crate) struct DomainFacts {
    pub(crate) number: u32,
    /// Takes device addresses as they are, for local access only.
    pub(crate) buffer_key: u32,
    /// How the card leaves a fetched value, if it has atomic operations.
    pub(crate) atomics: Option<AtomicOrder>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AtomicOrder {
    BigEndian,
    Host,
}

/// An object's place in a domain, which keeps the domain alive.
pub(crate) struct InDomain {
    pub(crate) facts: DomainFacts,
    pub(crate) function: Shared<Function>,
    _keeps_alive: Use,
}

impl InDomain {
    /// Whether a recovery has reset the function since, so that the card has let go of everything.
    pub(crate) fn is_forgotten(&self) -> bool {
        let forgotten = self.function.condition() == Condition::Replaced;
        fence(Ordering::Acquire);
        forgotten
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.function.is(&other.function) && self.facts.number == other.facts.number
    }
}

impl Domain {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds =
        MemoryNeeds::private(Shared::<Keyring>::BYTES, 2).plus(MemoryNeeds::objects(2));

    /// Whether the card has atomic operations, and [leaves](crate::Config::host_order_atomics) what they fetch in the
    /// host's byte order.
    pub fn has_host_order_atomics(&self) -> bool {
        self.facts.atomics.is_some_and(|order| order == AtomicOrder::Host || cfg!(target_endian = "big"))
    }

    #[cfg(feature = "infiniband")]
    pub(crate) fn is_on(&self, function: &Shared<Function>) -> bool {
        self.function.is(function)
    }

    pub(crate) fn enter(&self, control: &Control) -> Result<InDomain, Error> {
        check_current(control, &self.function)?;
        Ok(InDomain {
            facts: self.facts,
            function: self.function.clone(),
            _keeps_alive: self.lease.another_use(),
        })
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").field("number", &self.facts.number).finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Creates a protection domain.
    pub async fn create_domain(&mut self) -> Result<Domain, Error> {
        require_rdma(self.info())?;
        let control = self.control().await;
        let atomics = atomic_order(control).await?;
        let (lease, keyring) = (Lease::new(&control.platform, ())?, books::keyring(control)?);
        let number =
            control.create(&PROTECTION_DOMAIN, &lease, &AllocateProtectionDomain::default()).await?.number;
        let key = control.create(&MEMORY_KEY, &lease, &buffer_key(number)).await?;
        let facts = DomainFacts { number, buffer_key: key.number << 8 | u32::from(BUFFER_VARIANT), atomics };
        Ok(Domain { lease, function: control.function.clone(), facts, keyring })
    }

    /// Allocates memory that regions can open to peers.
    pub fn create_memory(&self, len: usize) -> Result<Memory, Error> {
        Memory::new(&self.engine().platform, len)
    }

    /// Allocates `count` buffers of up to 1 GiB each, for any queue pair of this device.
    pub fn create_buffers(
        &self,
        count: usize,
        capacity: usize,
    ) -> Result<impl ExactSizeIterator<Item = Buffer> + use<H>, Error> {
        Buffer::allocate(&self.engine().platform, count, capacity, self.engine().properties.cache_line)
    }
}

pub(crate) fn require_rdma(info: &Info) -> Result<(), Error> {
    Error::require(!info.is_ethernet() || info.general.roce(), "RDMA over Ethernet (roce)")
}

/// Checks that a handle is this device's, and not from before a recovery, which rebuilds none of RDMA's.
pub(crate) fn check_current(control: &Control, function: &Shared<Function>) -> Result<(), Error> {
    match function.condition() {
        _ if control.function.is(function) => Ok(()),
        Condition::Replaced => Err(RdmaError::Forgotten.into()),
        _ => Err(Error::WrongDevice),
    }
}

async fn atomic_order(control: &mut Control) -> Result<Option<AtomicOrder>, Error> {
    const BOTH: u16 = AtomicOperations::COMPARE_AND_SWAP.0 | AtomicOperations::FETCH_AND_ADD.0;
    const EIGHT_BYTES: u16 = 1 << 3;
    if !control.info.general.atomic() {
        return Ok(None);
    }
    let page: AtomicCapabilities = control.capabilities(CapabilityPage::ATOMIC.current()).await?;
    let usable = page.atomic_operations() & BOTH == BOTH && page.atomic_size_qp() & EIGHT_BYTES != 0;
    Ok(match page.atomic_req_8b_endianness_mode() {
        0 if usable => Some(AtomicOrder::BigEndian),
        1 if usable => Some(AtomicOrder::Host),
        _ => None,
    })
}
