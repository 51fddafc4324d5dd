//! `mlx copy`: between a local file and a remote disk or file. Each URL scheme has a module.

mod chap;
mod disk;
mod iser;
mod nfs;
mod nvme;
mod srp;
mod url;

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::CommandFactory;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use indicatif::ProgressBar;
use mlx_core::hal::Hal;

use self::url::Url;
use crate::device_name::DeviceName;
use crate::output_file::{OutputFile, is_standard_output};
use crate::platform::{self, Platform};
use crate::session::{Address, Session, with_session};
use crate::{interrupt, output};

/// A connection that was lost keeps its place for a while, and there is an attempt at a new one every second.
const CONNECTIONS: usize = 32;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A file, nvme://IP/NQN/NAMESPACE, srp://IP:PORT/TARGET/LUN, iser://IP/IQN/LUN or nfs://IP/EXPORT/PATH
    #[arg(value_parser = OsStringValueParser::new().try_map(End::parse))]
    from: End,
    /// The same: a URL if FROM is a file, and otherwise a file, or - for standard output
    #[arg(value_parser = OsStringValueParser::new().try_map(End::parse))]
    to: End,
    #[command(flatten)]
    address: Address,
    /// The name that the target knows this side by [default: one that follows from its address]
    #[arg(long, value_name = "NAME")]
    initiator: Option<String>,
    /// Copy only the first so many bytes [default: the whole file or disk]
    #[arg(long, value_name = "COUNT")]
    bytes: Option<u64>,
    /// How long an I/O is tried again after the connection was lost
    #[arg(long, value_name = "TIME", default_value = "2min", value_parser = humantime::parse_duration)]
    patience: Duration,
    /// For iSER: a file that sets username and password, and for mutual CHAP username_in and password_in
    #[arg(long, value_name = "FILE", value_parser = OsStringValueParser::new().try_map(chap::Secrets::read))]
    chap: Option<chap::Secrets>,
    /// For srp://[GID]/TARGET/LUN: InfiniBand's service id, in hexadecimal [default: the first half of TARGET]
    #[arg(long, value_name = "ID", value_parser = srp::parse_service_id)]
    service_id: Option<u64>,
    /// For NFS: the ids that the server is told [default: this process's]
    #[arg(long, value_name = "UID:GID", value_parser = nfs::parse_user)]
    user: Option<(u32, u32)>,
}

#[derive(Clone)]
enum Place {
    Nvme(nvme::Place),
    Srp(srp::Place),
    Iser(iser::Place),
    Nfs(nfs::Place),
}

impl Place {
    fn parse(scheme: &str, url: &str) -> Result<Self> {
        Ok(match scheme {
            "nvme" => Self::Nvme(nvme::Place::parse(&Url::parse(url)?)?),
            "srp" => Self::Srp(srp::Place::parse(&Url::parse(url)?)?),
            "iser" => Self::Iser(iser::Place::parse(&Url::parse(url)?)?),
            "nfs" => Self::Nfs(nfs::Place::parse(&Url::parse(url)?)?),
            _ => bail!("the schemes are nvme, srp, iser and nfs; for a file of that name, start with ./"),
        })
    }

    /// An option that was ignored would leave the user trusting a proof that was never asked for.
    fn check_options(&self, arguments: &Arguments) -> Result<()> {
        ensure!(arguments.chap.is_none() || matches!(self, Self::Iser(_)), "--chap is only for iser://");
        let is_nfs = matches!(self, Self::Nfs(_));
        ensure!(arguments.user.is_none() || is_nfs, "--user is only for nfs://");
        ensure!(arguments.initiator.is_none() || !is_nfs, "--initiator is not for nfs://");
        let by_service = matches!(self, Self::Srp(place) if place.is_by_service());
        ensure!(
            arguments.service_id.is_none() || by_service,
            "--service-id is only for srp://[GID]/TARGET/LUN"
        );
        Ok(())
    }

    fn copy<H: Hal>(&self, session: &mut Session<'_, H>, job: &mut Job<'_>) -> Result<()> {
        match self {
            Self::Nvme(place) => place.copy(session, job),
            Self::Srp(place) => place.copy(session, job),
            Self::Iser(place) => place.copy(session, job),
            Self::Nfs(place) => place.copy(session, job),
        }
    }
}

#[derive(Clone)]
enum End {
    File(PathBuf),
    Remote(Box<Place>),
}

impl End {
    fn parse(text: OsString) -> Result<Self> {
        let is_scheme =
            |scheme: &str| !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
        match text.to_string_lossy().split_once("://").filter(|(scheme, _)| is_scheme(scheme)) {
            Some((scheme, url)) => {
                ensure!(text.to_str().is_some(), "the URL is not UTF-8");
                Ok(Self::Remote(Place::parse(&scheme.to_ascii_lowercase(), url)?.into()))
            }
            None => Ok(Self::File(text.clone().into())),
        }
    }
}

/// The file on this side.
enum Local {
    Source { file: File, bytes: u64 },
    Sink(OutputFile),
}

impl Local {
    fn source(path: &Path, wanted: Option<u64>) -> Result<Self> {
        let kind = fs::metadata(path)?.file_type();
        ensure!(
            kind.is_file() || kind.is_block_device(),
            "it is neither a file nor a block device, so it has no size"
        );
        let mut file = File::open(path)?;
        let bytes = file.seek(SeekFrom::End(0))?;
        file.rewind()?;
        ensure!(wanted.is_none_or(|wanted| wanted <= bytes), "it has only {bytes} bytes");
        Ok(Self::Source { file, bytes: wanted.unwrap_or(bytes) })
    }
}

/// One copy, as a scheme's module sees it.
struct Job<'a> {
    arguments: &'a Arguments,
    local: Local,
    progress: ProgressBar,
    started: Instant,
}

impl Job<'_> {
    /// Shows progress from now on.
    fn start(&mut self, total_bytes: u64) -> Result<()> {
        if let Local::Sink(file) = &self.local {
            file.check_room(total_bytes)?;
        }
        self.progress =
            output::progress(Some(total_bytes), "{bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")?;
        self.started = Instant::now();
        Ok(())
    }

    fn advance(&self, bytes: u64) {
        self.progress.inc(bytes);
    }

    /// A note that does not break into the bar.
    fn note(&self, text: impl Display) {
        self.progress.suspend(|| output::note(text));
    }
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    let (place, local, is_output_taken) = match (&arguments.from, &arguments.to) {
        (End::File(path), End::Remote(place)) => {
            let source = Local::source(path, arguments.bytes);
            (place, source.with_context(|| format!("cannot read {}", path.display()))?, false)
        }
        (End::Remote(place), End::File(path)) => {
            let is_shown = is_standard_output(path) && io::stdout().is_terminal();
            ensure!(!is_shown, "standard output is a terminal: redirect it, or name a file");
            (place, Local::Sink(OutputFile::whole_or_not_at_all(path)?), is_standard_output(path))
        }
        _ => crate::Arguments::command()
            .error(ErrorKind::ArgumentConflict, "one of FROM and TO must be a file, and the other a URL")
            .exit(),
    };
    place.check_options(arguments)?;
    interrupt::catch()?;
    if device.is_model() {
        output::note(format_args!("this is {}, which has no peer", device.describe()));
    }
    let job = Job { arguments, local, progress: ProgressBar::hidden(), started: Instant::now() };
    platform::run(device, None, Copying { place, job, is_output_taken })
}

struct Copying<'a> {
    place: &'a Place,
    job: Job<'a>,
    is_output_taken: bool,
}

impl platform::Job for Copying<'_> {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        let Self { place, mut job, is_output_taken } = self;
        with_session(hal, platform, (&job.arguments.address, CONNECTIONS), |session| {
            place.copy(session, &mut job).context("the copy failed")?;
            let (bytes, seconds) = (job.progress.position(), job.started.elapsed().as_secs_f64());
            drop(job.progress);
            if let Local::Sink(file) = job.local {
                file.finish()?;
            }
            output::summary(format_args!("copied {bytes} bytes in {seconds:.1} s"), is_output_taken)
        })
    }
}
