//! `mlx target`: a file as an NVMe over Fabrics namespace.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mlx_core::hal::Hal;
use mlx_protocols::nvme::{Hosts, Nqn, PORT, Store, StoreError, Target, TargetConfig, TargetEvent};

use crate::device_name::DeviceName;
use crate::output_file::claiming;
use crate::platform::{self, Job, Platform};
use crate::session::{Address, with_session};
use crate::{interrupt, output};

const QUEUES: usize = 64;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("hosts").required(true))]
pub(crate) struct Arguments {
    /// The file or block device to serve as namespace 1
    file: PathBuf,
    #[command(flatten)]
    address: Address,
    /// The subsystem's name
    #[arg(long, value_name = "NAME")]
    nqn: Nqn,
    /// Admit the host of this name; a Linux host has its own in /etc/nvme/hostnqn. May be repeated
    #[arg(long, value_name = "HOST-NQN", group = "hosts")]
    allow: Vec<Nqn>,
    /// Admit every host
    #[arg(long, group = "hosts")]
    allow_any: bool,
    /// The port to listen on
    #[arg(long, default_value_t = PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The bytes in a block
    #[arg(long, value_name = "BYTES", default_value = "512",
        value_parser = PossibleValuesParser::new(["512", "4096"]).try_map(|it| it.parse::<u32>()))]
    block_size: u32,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
}

struct FileStore {
    file: File,
    block_size: u32,
    blocks: u64,
    is_read_only: bool,
    /// The last failure that the user was told of, so that a host's retries do not flood the log.
    told: Option<(&'static str, ErrorKind)>,
}

impl FileStore {
    fn open(&Arguments { file: ref path, block_size, read_only, .. }: &Arguments) -> Result<Self> {
        let kind = fs::metadata(path)?.file_type();
        ensure!(kind.is_file() || kind.is_block_device(), "it is neither a file nor a block device");
        let mut file =
            claiming(kind.is_block_device() && !read_only).read(true).write(!read_only).open(path)?;
        match if read_only { file.try_lock_shared() } else { file.try_lock() } {
            Err(TryLockError::WouldBlock) => bail!("another program has locked it, such as another target"),
            locked => locked?,
        }
        let bytes = file.seek(SeekFrom::End(0))?;
        let (blocks, rest) = (bytes / u64::from(block_size), bytes % u64::from(block_size));
        ensure!(
            blocks != 0,
            "it has {bytes} bytes, which is less than a block; `truncate -s 1G FILE` makes a disk"
        );
        if rest != 0 {
            output::note(format_args!(
                "the last {rest} bytes of the file make no whole block, and are not served"
            ));
        }
        Ok(Self { file, block_size, blocks, is_read_only: read_only, told: None })
    }

    fn report(&mut self, action: &'static str, outcome: io::Result<()>) -> Result<(), StoreError> {
        outcome.map_err(|error| {
            if self.told.replace((action, error.kind())) != self.told {
                output::note(format_args!("cannot {action} the file: {error}"));
            }
            match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StoreError::Full,
                _ => StoreError::Medium,
            }
        })
    }
}

impl Store for FileStore {
    fn block_size(&self) -> u32 {
        self.block_size
    }

    fn blocks(&self) -> u64 {
        self.blocks
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError> {
        self.report("read", self.file.read_exact_at(data, block * u64::from(self.block_size)))
    }

    fn write(&mut self, block: u64, data: &[u8]) -> Result<(), StoreError> {
        self.report("write", self.file.write_all_at(data, block * u64::from(self.block_size)))
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        self.report("flush", self.file.sync_data())
    }
}

struct Serving<'a> {
    device: DeviceName,
    arguments: &'a Arguments,
    store: FileStore,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    let store =
        FileStore::open(arguments).with_context(|| format!("cannot serve {}", arguments.file.display()))?;
    interrupt::catch()?;
    platform::run(device, None, Serving { device, arguments, store })
}

impl Job for Serving<'_> {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        let Self { device, arguments, store } = self;
        let hosts = if arguments.allow_any { Hosts::Any } else { Hosts::Only(&arguments.allow) };
        let config = TargetConfig::new(arguments.nqn.clone(), hosts).port(arguments.port);
        with_session(hal, platform, (&arguments.address, 2 * QUEUES), |session| {
            let mut target = Box::new(Target::<H, _, QUEUES>::new(&mut session.node, config, store)?);
            if !session.node.is_up() {
                output::note("waiting for a subnet manager");
            }
            let mut is_announced = false;
            let mut serve = || {
                while !interrupt::requested() {
                    session.complete(async |node| target.serve(node).await)?;
                    std::iter::from_fn(|| target.next_event()).for_each(tell);
                    if session.node.is_up() && !std::mem::replace(&mut is_announced, true) {
                        let (name, ip, port) = (&arguments.nqn, session.node.ip(), arguments.port);
                        output::note(format_args!(
                            "{name} is at {ip}, port {port}, on {}",
                            device.describe()
                        ));
                        output::result("ready")?;
                    }
                    session.sleep(|| target.arm())?;
                }
                anyhow::Ok(())
            };
            let served = serve();
            let flushed = session.complete(async |node| target.close(node).await);
            flushed.context("writes that hosts made may be lost").and(served)
        })
    }
}

fn tell(event: TargetEvent) {
    match event {
        TargetEvent::Admitted { host, from } => {
            output::note(format_args!("{host} has connected from {from}"))
        }
        TargetEvent::Denied { host, from } => {
            output::note(format_args!("refused {host} at {from}, which no --allow names"));
        }
        TargetEvent::LostQueue { host, error } => {
            output::note(format_args!("a queue of {host} has failed: {error}"))
        }
        TargetEvent::Left { host, ending } => output::note(format_args!("{host} has left: {ending}")),
        _ => {}
    }
}
