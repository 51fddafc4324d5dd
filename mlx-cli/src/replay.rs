//! `mlx replay`: a capture goes out through the driver, and what comes back is written down.

mod receiving;
mod sending;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use mlx_core::dma::Frame;
use mlx_core::hal::Hal;
use serde::Serialize;

use self::receiving::Receiving;
use self::sending::Sending;
use crate::capture_file::{Reader, Writer};
use crate::device_name::DeviceName;
use crate::interrupt::{self, Interruptible};
use crate::output;
use crate::output_file::{self, Identity, OutputFile};
use crate::platform::{self, Job, Platform};
use crate::port::{BURST, Port, with_port};
use crate::round_trip::RoundTrip;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// An Ethernet capture: pcap or pcapng, plain or gzipped; - is standard input
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where to write the frames that come back, as classic pcap; - is standard output
    #[arg(long, value_name = "OUT")]
    capture: PathBuf,
    /// Where to write a JSON line for each frame of OUT, with what the card said about it
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The IP MTU; frames may be 14 bytes longer, or 18 with a VLAN tag
    #[arg(long, value_name = "BYTES", default_value_t = 9000, value_parser = clap::value_parser!(u16).range(68..))]
    mtu: u16,
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    receiving: Receiving,
}

#[derive(Serialize)]
struct ReportLine {
    length: usize,
    queue: usize,
    rss_hash: Option<u32>,
    vlan: Option<u16>,
    l3_ok: Option<bool>,
    l4_ok: Option<bool>,
}

impl ReportLine {
    fn new(queue: usize, frame: Frame<'_>) -> Self {
        const VLAN_ID: u16 = 0xfff;
        let info = frame.info();
        Self {
            length: frame.len(),
            queue,
            rss_hash: info.rss_hash(),
            vlan: info.stripped_vlan().map(|tag| tag & VLAN_ID),
            l3_ok: info.l3_ok(),
            l4_ok: info.l4_ok(),
        }
    }
}

struct Replay<'a> {
    arguments: &'a Arguments,
    reader: Reader<'static>,
    outputs: Outputs,
}

struct Outputs {
    /// Counts the input's bytes.
    progress: ProgressBar,
    capture: Writer,
    report: Option<OutputFile>,
    /// The input's time for each frame that the outgoing burst will become.
    times: VecDeque<Duration>,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    let Arguments { input, capture, report, mtu, sending, .. } = arguments;
    let file = if input == "-" {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(input)
    };
    let file = file.with_context(|| format!("cannot read {}", input.display()))?;
    let metadata = file.metadata()?;
    let outputs: Vec<_> = [Some(capture.as_path()), report.as_deref()].into_iter().flatten().collect();
    output_file::refuse_aliases(Identity::of_file(&metadata), &outputs)?;

    let total = metadata.is_file().then_some(metadata.len());
    let progress = output::progress(total, "{bytes}, {msg}, {elapsed}")?;
    let reader = Reader::new(progress.wrap_read(Interruptible::new(file)?), usize::from(*mtu))
        .with_context(|| input.display().to_string())?
        .allowing(sending.longest_frame());
    let mut replay = progress.suspend(|| -> Result<_> {
        // Opening a named pipe blocks until it has a reader, so until here a signal must still kill.
        let capture = Writer::new(OutputFile::whole_or_not_at_all(capture)?)?;
        let report = report.as_deref().map(OutputFile::whole_or_not_at_all).transpose()?;
        interrupt::catch()?;
        let outputs = Outputs { progress: progress.clone(), capture, report, times: VecDeque::new() };
        Ok(Replay { arguments, reader, outputs })
    })?;
    let outcome = platform::run(device, None, &mut replay);
    progress.finish_and_clear();
    outcome?;

    let mut written = replay.outputs;
    let frames = written.frames();
    written.report.as_mut().map(OutputFile::flush).transpose()?;
    written.capture.finish()?;
    written.report.map(OutputFile::finish).transpose()?;
    let summary = format_args!("{frames} came back from {} into {}", device.describe(), capture.display());
    output::summary(summary, outputs.into_iter().any(output_file::is_standard_output))
}

impl Job for &mut Replay<'_> {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        with_port(hal, platform, |port| self.replay(port))
    }
}

impl Replay<'_> {
    fn replay<H: Hal>(&mut self, port: &mut Port<'_, H>) -> Result<()> {
        port.set_mtu(self.arguments.mtu.into())?;
        port.face_itself().context("cannot keep the frames off the wire")?;
        let Arguments { input, sending, receiving, .. } = self.arguments;
        let (mut trip, _group) =
            receiving.start(port, sending.receive_depth(), sending.longest_frame().is_some())?;
        sending.prepare(port)?;
        let mut lanes = receiving.lanes();
        let ending = loop {
            let frame = match self.reader.next_frame() {
                Ok(Some(frame)) => frame,
                ending => break ending.map(drop).with_context(|| input.display().to_string()),
            };
            if lanes.changes_with(frame.bytes) {
                self.outputs.exchange(port, &mut trip)?;
            }
            match sending.push(&mut trip, frame.bytes) {
                Ok(segments) => self.outputs.times.extend(std::iter::repeat_n(frame.time, segments)),
                Err(error) => {
                    break Err(error.context(format!("{}: frame {}", input.display(), frame.number)));
                }
            }
            if self.outputs.times.len() >= BURST {
                self.outputs.exchange(port, &mut trip)?;
            }
        };
        // The frames before a fault in the file still make their trip, so that they are kept.
        self.outputs.exchange(port, &mut trip).and(ending)
    }
}

impl Outputs {
    fn frames(&self) -> String {
        output::frames(self.capture.frames())
    }

    /// Sends the outgoing burst, and writes down what comes back.
    fn exchange<H: Hal>(&mut self, port: &mut Port<'_, H>, trip: &mut RoundTrip<H>) -> Result<()> {
        trip.exchange_by_queue(port, self.times.len(), |queue, frame| {
            let segments = frame.info().merged_segments();
            ensure!(segments <= self.times.len(), "more frames came back than were sent");
            self.capture.write(self.times[0], frame)?;
            self.times.drain(..segments);
            self.report
                .as_mut()
                .map(|report| report.write_json(&ReportLine::new(queue, frame)))
                .transpose()?;
            Ok(true)
        })
        .with_context(|| format!("stopped after {}", self.frames()))?;
        self.progress.set_message(self.frames());
        Ok(interrupt::check()?)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use mlx_sim::{Card, Loop, Options, Profile};

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        arguments: Arguments,
    }

    const SECRET: [u8; 60] = [0x5e; 60];

    /// Replays one frame on a card whose link to a network is up. Returns what that network saw.
    fn replay_beside_a_network(profile: Profile, options: Options) -> (Result<()>, Vec<Vec<u8>>) {
        let mut input = pcap_file::pcap::PcapWriter::new(Vec::new()).unwrap();
        input.write_packet(&pcap_file::pcap::PcapPacket::new(Duration::ZERO, 60, &SECRET).unwrap()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let capture = OutputFile::whole_or_not_at_all(&folder.path().join("out")).unwrap();
        let (capture, progress) = (Writer::new(capture).unwrap(), ProgressBar::hidden());
        let mut replay = Replay {
            arguments: &Line::parse_from(["replay", "in", "--capture", "out"]).arguments,
            reader: Reader::new(io::Cursor::new(input.into_inner()), 9000).unwrap(),
            outputs: Outputs { progress, capture, report: None, times: VecDeque::new() },
        };
        let card = Card::with_options(profile, options);
        let wire = card.test_wire();
        let outcome =
            Job::run(&mut replay, card.hal(), &mut Platform::Model { card, tap: None, interrupts_seen: 0 });
        (outcome, wire.take())
    }

    #[test]
    fn nothing_reaches_a_live_network() {
        for (profile, keeps_link_up) in
            [(Profile::Cx5, false), (Profile::Cx5, true), (Profile::Cx4LxRecorded, false)]
        {
            let (outcome, seen) =
                replay_beside_a_network(profile, Options::new().keeps_link_up(keeps_link_up));
            assert_eq!((outcome.unwrap(), seen.len()), ((), 0));
        }
    }

    #[test]
    fn a_link_that_cannot_be_forced_down_is_refused_and_sees_nothing() {
        for profile in [Profile::Cx5, Profile::Cx4LxRecorded] {
            let options = Options::new().keeps_link_up(true).forces_link_down(false);
            let (outcome, seen) = replay_beside_a_network(profile, options);
            assert!(format!("{:#}", outcome.unwrap_err()).contains("KEEP_ETH_LINK_UP") && seen.is_empty());
        }
    }

    #[test]
    fn a_copy_that_no_filter_stops_does_not_pass_for_the_loop() {
        let options = Options::new().filters_own_frames(false).broken_loops(&[Loop::Port]);
        let (outcome, seen) = replay_beside_a_network(Profile::Cx4LxRecorded, options);
        assert!(format!("{:#}", outcome.unwrap_err()).contains("even without a link") && seen.is_empty());
    }

    #[test]
    fn a_loopback_that_does_nothing_costs_one_test_frame() {
        // On the recorded card a frame turns round in the virtual port too, which must not pass for the loop.
        for profile in [Profile::Cx5, Profile::Cx4LxRecorded] {
            let (outcome, seen) =
                replay_beside_a_network(profile, Options::new().broken_loops(&[Loop::Port]));
            assert!(format!("{:#}", outcome.unwrap_err()).contains("a test frame did not come back"));
            assert!(
                matches!(&seen[..], [probe] if probe[12..].starts_with(b"\x88\xb5mlx loop test")),
                "{seen:x?}"
            );
        }
    }
}
