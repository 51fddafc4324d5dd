//! The process's one device. It is opened at its first use, and stays open until the process ends.

use std::net::IpAddr;
use std::pin::pin;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::task::Poll;
use std::time::{Duration, Instant};

use mlx_core::hal::Hal;
use mlx_core::infiniband::{LogicalState, Management, ManagementConfig};
use mlx_core::rdma::{AddressConfig, Domain, LocalAddress};
use mlx_core::{Config, DelayNs, Device, Error, EventQueue, EventQueueConfig, MacAddress, Operation};
use mlx_hal_linux::{Sleep, Vfio};

use crate::boundary::{BROKEN, Errno, Result, ensure, guarded, say};
use crate::lock::lock;
use crate::model::Model;
use crate::platform::Platform;
use crate::progress::{self, Alarm};
use crate::settings::{self, DeviceName, Settings};
use crate::thread::Bell;
use crate::{cm, verbs};

/// A reset takes the link down, and programs look at the port only once.
const LINK_PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Adapter {
    driver: Mutex<Driver>,
    pub(crate) model: Option<Arc<Model>>,
    pub(crate) vfio: Option<Arc<Vfio>>,
    /// On RoCE, its address and the length of that's prefix.
    pub(crate) network: Option<(IpAddr, u8)>,
    pub(crate) guid: u64,
    /// What librdmacm's ids have, once there has been one.
    pub(crate) cm_defaults: Mutex<Option<cm::Defaults>>,
}

pub(crate) struct Driver {
    pub(crate) device: Device<Platform>,
    /// On InfiniBand there is none until the port is active.
    pub(crate) address: Option<LocalAddress>,
    /// For what the program gives no PD.
    pub(crate) domain: Domain,
    /// The first is the management's. Each serves only so many CQs.
    pub(crate) event_queues: Vec<EventQueue>,
    pub(crate) management: Option<Management<Platform>>,
    pub(crate) registry: verbs::Registry,
    pub(crate) ids: cm::Ids,
}

/// A child of `fork` has none of the threads, so it forgets both of these.
static OPEN: AtomicPtr<Adapter> = AtomicPtr::new(ptr::null_mut());
static OPENING: AtomicPtr<Mutex<Option<String>>> = AtomicPtr::new(ptr::null_mut());

extern "C" fn forget_in_child() {
    OPEN.store(ptr::null_mut(), Ordering::Release);
    OPENING.store(ptr::null_mut(), Ordering::Release);
}

/// Runs after the program's own `atexit` functions, which may still use the device.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINISH: extern "C" fn() = {
    extern "C" fn finish() {
        let _ = guarded(|| Adapter::opened().map_or(Ok(()), Adapter::finish));
    }
    finish
};

/// For the benchmark: makes `hal` this process's device, with that RoCE address.
pub fn adopt(hal: impl Hal, ip: IpAddr, delay: &mut dyn DelayNs) -> Result<(), String> {
    let platform = Platform { inner: Arc::new(hal), model: None };
    let driver =
        Driver::open(platform, (Some((ip, 0)), None), 1500, delay).map_err(|error| error.to_string())?;
    Adapter::publish(driver, None, None, Some((ip, 0)), delay).map(drop)
}

impl Driver {
    fn open(
        platform: Platform,
        (network, gateway): (Option<(IpAddr, u8)>, Option<IpAddr>),
        mtu: usize,
        delay: &mut dyn DelayNs,
    ) -> Result<Self, Error> {
        let mut device = Device::open(platform, Config::new().mtu(mtu).host_order_atomics()).wait(delay)?;
        let (domain, events) = (
            device.create_domain().wait(delay)?,
            device.create_event_queue(EventQueueConfig::new(0)).wait(delay)?,
        );
        let (mut address, mut management) = (None, None);
        if device.info().is_ethernet() {
            let (ip, prefix) =
                network.ok_or(Error::Invalid { reason: "RoCE needs MLX_IP, such as 192.0.2.1/24" })?;
            let address = address.insert(device.create_address(AddressConfig::Roce(ip)).wait(delay)?);
            gateway.map_or(Ok(()), |gateway| device.set_gateway(address, prefix, gateway).wait(delay))?;
        } else {
            // Some cards leave it to their driver to pass a subnet manager's requests on.
            let config = ManagementConfig::infiniband().connections(0).notify(&events);
            management = Some(device.create_management(config).wait(delay)?);
        }
        let (registry, ids) = Default::default();
        Ok(Self { device, address, domain, event_queues: vec![events], management, registry, ids })
    }

    fn is_up(&mut self, delay: &mut dyn DelayNs) -> Result<bool, Error> {
        match &mut self.management {
            Some(management) => {
                management.serve(&mut self.device).wait(delay)?;
                Ok(self.device.infiniband_port().wait(delay)?.state == LogicalState::ACTIVE)
            }
            None => Ok(self.device.link().wait(delay)?.up),
        }
    }

    /// Waits for the link, and returns the node's GUID.
    fn await_link(&mut self, delay: &mut dyn DelayNs) -> Result<u64, Error> {
        let start = self.device.hal().now();
        while !self.is_up(delay)? {
            if self.device.hal().now() - start > LINK_PATIENCE {
                say(format_args!("the port is not active after {LINK_PATIENCE:?}"));
                break;
            }
            delay.delay_ms(10);
        }
        // What happened before the program had the device is no news to it.
        while self.device.poll().is_some() {}
        if !self.device.info().is_ethernet() {
            return Ok(self.device.infiniband_port().wait(delay)?.node_guid);
        }
        let MacAddress([a, b, c, d, e, f]) = self.device.info().mac;
        Ok(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]))
    }

    /// Makes sure of `address`, and returns it with the device.
    pub(crate) fn addressed(&mut self) -> Result<(&mut Device<Platform>, &LocalAddress)> {
        let address = match self.address.take() {
            Some(address) => address,
            None => self.device.create_address(AddressConfig::Infiniband).wait(&mut Sleep)?,
        };
        Ok((&mut self.device, self.address.insert(address)))
    }

    /// Asks the link for a neighbour, without waiting for the answer.
    pub(crate) fn neighbour(&mut self, ip: IpAddr) -> Poll<Result<MacAddress>> {
        let (device, address) = self.addressed()?;
        pin!(device.find_neighbour(address, ip)).step().map_err(Errno::from)
    }
}

impl Adapter {
    pub(crate) fn opened() -> Option<&'static Self> {
        // SAFETY: it is null, or has been leaked.
        unsafe { OPEN.load(Ordering::Acquire).as_ref() }
    }

    /// Opens it if need be. A failure is explained on standard error, once.
    pub(crate) fn get() -> Result<&'static Self> {
        if OPENING.load(Ordering::Acquire).is_null() {
            let new = Box::into_raw(Box::default());
            let _ = OPENING.compare_exchange(ptr::null_mut(), new, Ordering::AcqRel, Ordering::Acquire);
        }
        // SAFETY: it has been leaked, and is null only in a new child, which this thread is not in the midst of making.
        let mut last_failure = lock(unsafe { &*OPENING.load(Ordering::Acquire) });
        Self::opened().map_or_else(Self::open, Ok).map_err(|failure| {
            if last_failure.as_ref() != Some(&failure) {
                say(last_failure.insert(failure));
            }
            Errno(libc::ENODEV)
        })
    }

    fn open() -> Result<&'static Self, String> {
        static FORKS: Once = Once::new();
        // SAFETY: the function only stores to atomics.
        FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) });
        let Settings { device, address, gateway, mtu } = Settings::from_environment()?;
        let (adapter, alarm) = match device {
            DeviceName::Pci(place) => {
                let failed = |error: &dyn std::error::Error| format!("cannot open {place}: {error}");
                let options = mlx_hal_linux::Options::new().interrupt_vectors(1);
                let vfio = Arc::new(options.open(place).map_err(|error| error.to_string())?);
                let alarm = Alarm::Vector(vfio.interrupt(0).ok_or(format!("{place} has no interrupt"))?);
                let platform = Platform { inner: vfio.clone(), model: None };
                let driver =
                    Driver::open(platform, (address, gateway), mtu, &mut Sleep).map_err(|it| failed(&it))?;
                (Self::publish(driver, None, Some(vfio), address, &mut Sleep)?, alarm)
            }
            DeviceName::Model(settings) => {
                let model = Model::new(&settings, address.map(|it| it.0))?;
                let network = model.ip.map(|ip| (ip, address.map_or(8, |it| it.1)));
                let bell = Arc::new(Bell::new().map_err(|error| format!("cannot make an eventfd: {error}"))?);
                let (rung, delay) = (bell.clone(), &mut model.card.delay());
                model.card.attach_interrupts(Arc::new(move |_| rung.ring()));
                let platform = Platform { inner: Arc::new(model.card.hal()), model: Some(model.clone()) };
                let driver = Driver::open(platform, (network, gateway), mtu, delay)
                    .map_err(|error| format!("cannot open the model: {error}"))?;
                model.join_fabric()?;
                (Self::publish(driver, Some(model), None, network, delay)?, Alarm::Bell(bell))
            }
        };
        progress::start(adapter, alarm).map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(adapter)
    }

    fn publish(
        mut driver: Driver,
        model: Option<Arc<Model>>,
        vfio: Option<Arc<Vfio>>,
        network: Option<(IpAddr, u8)>,
        delay: &mut dyn DelayNs,
    ) -> Result<&'static Self, String> {
        let guid = driver.await_link(delay).map_err(|error| format!("cannot read the port: {error}"))?;
        let network = network.filter(|_| driver.device.info().is_ethernet());
        let adapter =
            Self { driver: Mutex::new(driver), model, vfio, network, guid, cm_defaults: Mutex::default() };
        let adapter: &'static Self = Box::leak(Box::new(adapter));
        OPEN.store(ptr::from_ref(adapter).cast_mut(), Ordering::Release);
        Ok(adapter)
    }

    /// It fails for a handle that a child has from its parent.
    pub(crate) fn driver(&self) -> Result<MutexGuard<'_, Driver>> {
        ensure(ptr::eq(self, OPEN.load(Ordering::Acquire)), BROKEN)?;
        Ok(lock(&self.driver))
    }

    /// Waits for a neighbour, while other threads may use the device.
    pub(crate) fn find_neighbour(&self, ip: IpAddr) -> Result<MacAddress> {
        let (start, mut pause) = (Instant::now(), Duration::from_micros(100));
        loop {
            if let Poll::Ready(found) = self.driver()?.neighbour(ip) {
                return found;
            }
            ensure(start.elapsed().as_secs() < 60, Errno(libc::ETIMEDOUT))?;
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(20));
        }
    }

    /// As Linux does when a program ends, it tells the peers of its connections.
    fn finish(&self) -> Result<()> {
        // A signal handler may have called `exit` while its own thread has the lock.
        let attempt =
            |_| self.driver.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
        let Some(mut driver) = (0..1000).find_map(attempt) else { return Ok(()) };
        driver.management = None;
        let outcome =
            if settings::is_on("MLX_COUNTERS") { self.tell_counters(&mut driver.device) } else { Ok(()) };
        self.model.iter().for_each(|model| model.finish());
        outcome
    }

    fn tell_counters(&self, device: &mut Device<Platform>) -> Result<()> {
        let (name, [sent, received]) = if let Some((ip, _)) = self.network {
            let port = device.port_counters().wait(&mut Sleep)?;
            (ip.to_string(), [port.sent, port.received].map(|way| (way.frames, way.bytes)))
        } else {
            let (lid, port) = (
                device.infiniband_port().wait(&mut Sleep)?.lid,
                device.infiniband_counters().wait(&mut Sleep)?,
            );
            (format!("LID {lid}"), [port.sent, port.received].map(|way| (way.frames, way.bytes)))
        };
        let [sent, received] =
            [sent, received].map(|(frames, bytes)| format!("{frames} frames of {bytes} bytes"));
        let kind = if self.model.is_some() { "model" } else { "card" };
        say(format_args!("the {kind} at {name} sent {sent}, and received {received}"));
        Ok(())
    }
}
