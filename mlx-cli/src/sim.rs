//! `mlx sim`: modelled cards, served to QEMU over vfio-user.

mod cables;
mod function;
mod peer;
mod wire;

use std::collections::HashSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind;
use mlx_sim::vfio_user::Server;
use mlx_sim::{Card, InlineMode, Options, Profile, Tap};

use self::cables::{Cables, SWITCH_PORTS};
use self::function::Function;
use self::peer::Peer;
use crate::device_name::{DeviceName, ModelName};
use crate::interrupt;
use crate::output::note;
use crate::output_file::OutputFile;

/// A frame from a TAP device or a peer may give a card work that the server has not heard of.
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(
    after_help = "It prints `ready` once QEMU can connect, and ends when QEMU has hung up. It fails if a \
    card saw a violation. Attach a card with:\n  -object memory-backend-memfd,id=memory,size=1G,share=on -M \
    q35,memory-backend=memory\n  -device '{\"driver\":\"vfio-user-pci\",\"socket\":{\"type\":\"unix\",\"path\":\"PATH\"}}'"
)]
pub(crate) struct Arguments {
    /// Serve a card on this new Unix socket. Ethernet cards are cabled in pairs, in order, and InfiniBand cards
    /// to one switch
    #[arg(long = "socket", value_name = "PATH", required = true)]
    sockets: Vec<PathBuf>,
    /// The profile of each socket's card, in the same order [default: that of --device]
    #[arg(long = "card", value_name = "PROFILE[@SEED]")]
    profiles: Vec<ModelName>,
    /// Serve a further function of a card on this new socket: a DPU's host, or a VF. Cards count from 0, and VFs from 1
    #[arg(long = "function", value_name = "CARD:host=PATH|CARD:vfN=PATH")]
    functions: Vec<Function>,
    /// Cable the unpaired card to this TAP device
    #[arg(long, value_name = "NAME")]
    tap: Option<String>,
    /// Cable the unpaired card to the Unix datagram socket at PATH, a frame a datagram. The card's own is PATH.card
    #[arg(long, value_name = "PATH", conflicts_with = "tap")]
    peer: Option<PathBuf>,
    /// Keep a card's cable out while this folder has a file card0.unplugged, card1.unplugged...
    #[arg(long, value_name = "FOLDER")]
    cables: Option<PathBuf>,
    /// Join each pair of Ethernet cards as a switch would: a card's link does not depend on the other's driver
    #[arg(long)]
    switched: bool,
    /// Put this many more cards on the InfiniBand switch, which have no driver
    #[arg(long, value_name = "N", default_value_t = 0)]
    idle_cards: u8,
    /// InfiniBand cards leave it to their drivers to pass a subnet manager's requests to firmware
    #[arg(long)]
    deliver_mads: bool,
    /// Firmware asks for this many 4 KiB pages to initialise [default: what the driver's settings need]
    #[arg(long, value_name = "PAGES", value_parser = clap::value_parser!(i32).range(0..))]
    init_pages: Option<i32>,
    /// At the end, write each card's commands and sends to card0.jsonl, card1.jsonl... in this folder
    #[arg(long, value_name = "FOLDER")]
    log: Option<PathBuf>,
    /// Ethernet cards offer no RDMA, where the profile leaves that to them
    #[arg(long, overrides_with = "roce")]
    no_roce: bool,
    /// Undoes an earlier --no-roce
    #[arg(long, overrides_with = "no_roce")]
    roce: bool,
    /// Virtual ports want no inline header, where the profile leaves that to them
    #[arg(long)]
    no_inline_header: bool,
    /// Fail also if a card has rejected a command
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    wire: wire::Arguments,
}

impl Arguments {
    fn profiles(&self, device: &DeviceName) -> Result<Vec<ModelName>, &'static str> {
        let profiles = match device {
            DeviceName::Pci(_) => Err("`mlx sim` serves models, so --device cannot be a PCI address"),
            DeviceName::Model(profile) if self.profiles.is_empty() => Ok(vec![*profile; self.sockets.len()]),
            _ if self.profiles.len() == self.sockets.len() => Ok(self.profiles.clone()),
            _ => Err("give --card once for each --socket"),
        }?;
        let switched = profiles.iter().filter(|model| model.profile.is_infiniband()).count();
        if (self.tap.is_some() || self.peer.is_some()) && (profiles.len() - switched).is_multiple_of(2) {
            Err("--tap and --peer need an unpaired card, and so an odd number of Ethernet cards")
        } else if self.idle_cards > 0 && switched == 0 {
            Err("--idle-cards needs an InfiniBand card, such as --card cx4-ib")
        } else if switched + usize::from(self.idle_cards) > SWITCH_PORTS.into() {
            Err("the switch takes up to 36 InfiniBand cards")
        } else {
            Ok(profiles)
        }
    }

    fn options(&self) -> Options {
        let options = Options::new().log_sends(self.log.is_some()).roce(!self.no_roce).subnet_managed(false);
        let options = if self.deliver_mads { options.agent_answers_unaided(false) } else { options };
        let options = if self.no_inline_header { options.inline_mode(InlineMode::NONE) } else { options };
        self.init_pages.into_iter().fold(options, Options::init_pages)
    }
}

pub(crate) fn run(device: &DeviceName, arguments: &Arguments) -> Result<()> {
    let profiles = arguments.profiles(device).unwrap_or_else(|fault| wrong_usage(fault));
    let cards: Vec<_> = profiles.iter().map(|model| model.card(arguments.options())).collect();
    let mut served: Vec<_> = (0..).map(|index: u32| index.to_string()).zip(cards.clone()).collect();
    for function in &arguments.functions {
        if served.iter().any(|(name, _)| *name == function.name()) {
            wrong_usage("a function can have only one socket");
        }
        served.push((function.name(), function.among(&cards).unwrap_or_else(|fault| wrong_usage(&fault))));
    }
    interrupt::catch()?;

    let mut server = Server::new();
    let sockets = arguments.sockets.iter().chain(arguments.functions.iter().map(|function| &function.socket));
    for (path, (_, card)) in sockets.zip(&served) {
        server
            .listen(path, card.clone())
            .with_context(|| format!("cannot make the socket {}", path.display()))?;
    }
    let idle =
        |_| Card::with_options(Profile::Cx4Infiniband, arguments.options().agent_answers_unaided(true));
    let (mut cables, unpaired) = Cables::lay(&cards, (0..arguments.idle_cards).map(idle), arguments.switched);
    if let Some((name, card)) = arguments.tap.as_ref().zip(unpaired.as_ref()) {
        plug_tap(name, card)?;
    }
    let _peer = arguments
        .peer
        .as_ref()
        .zip(unpaired.as_ref())
        .map(|(path, card)| Peer::plug(path, card))
        .transpose()?;
    if let Some(folder) = &arguments.log {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    arguments.wire.start(&cards)?;
    writeln!(io::stdout(), "ready")?;

    let mut watches: Vec<_> = served.iter().map(Watch::new).collect();
    let ended = serve(&mut server, |is_report_due| {
        arguments.cables.iter().for_each(|folder| cables.watch_traffic(folder));
        if is_report_due {
            watches.iter_mut().for_each(Watch::report);
            arguments.cables.iter().for_each(|folder| cables.follow(folder));
        }
    });
    watches.iter_mut().for_each(Watch::report);
    if let Some(folder) = &arguments.log {
        for (name, card) in &served {
            write_log(card, &folder.join(format!("card{name}.jsonl")))?;
        }
    }
    arguments.wire.finish(&cards)?;
    ended.context("the connection to QEMU failed")?;
    let violations: usize = watches.iter().map(|watch| watch.violations).sum();
    ensure!(violations == 0, "violations seen by the model: {violations}");
    let rejections: usize = watches.iter().map(|watch| watch.rejections.len()).sum();
    ensure!(!arguments.strict || rejections == 0, "kinds of command rejected by the model: {rejections}");
    Ok(())
}

fn wrong_usage(fault: &str) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{fault}\n")).exit()
}

fn plug_tap(name: &str, card: &Card) -> Result<()> {
    let tap = Tap::open(name, card).with_context(|| format!("cannot open the TAP device {name}"))?;
    thread::spawn(move || {
        loop {
            if let Err(error) = tap.pump(Duration::from_secs(60)) {
                break note(format_args!("the TAP device failed: {error}"));
            }
        }
    });
    Ok(())
}

fn serve(server: &mut Server, mut look_around: impl FnMut(bool)) -> io::Result<()> {
    let mut reported = Instant::now();
    while !interrupt::requested() && server.serve(LONGEST_SLEEP)? {
        let is_report_due = reported.elapsed() >= REPORT_INTERVAL;
        look_around(is_report_due);
        if is_report_due {
            reported = Instant::now();
        }
    }
    Ok(())
}

fn write_log(card: &Card, path: &Path) -> Result<()> {
    let (mut file, mut log) = (OutputFile::whole_or_not_at_all(path)?, Vec::new());
    card.write_log(&mut log)?;
    file.write(&log)?;
    file.finish()
}

/// Tells the user of each violation as it happens, and of each kind of rejection once.
struct Watch<'a> {
    card: &'a Card,
    name: String,
    rejections: HashSet<String>,
    violations: usize,
}

impl<'a> Watch<'a> {
    fn new((name, card): &'a (String, Card)) -> Self {
        Self {
            card,
            name: format!("card {name} (model of {})", card.profile()),
            rejections: HashSet::new(),
            violations: 0,
        }
    }

    fn report(&mut self) {
        for rejection in self.card.rejections() {
            if self.rejections.insert(rejection.to_string()) {
                note(format_args!("{} rejected {rejection}", self.name));
            }
        }
        for violation in self.card.violations().iter().skip(self.violations) {
            note(format_args!("{} saw a violation: {violation}", self.name));
            self.violations += 1;
        }
    }
}
