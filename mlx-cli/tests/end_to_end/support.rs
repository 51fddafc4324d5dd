//! Running `mlx` in a directory of its own. Captures are made and read by the `pcap-file` crate.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapWriter};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const PHYSICAL_PROFILES: [&str; 7] =
    ["cx4lx-14.12", "cx4lx", "cx4", "cx5", "cx6dx", "bluefield", "bluefield-dpu"];

pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn with_input(bytes: &[u8]) -> Self {
        let folder = Self::new();
        fs::write(folder.path("in"), bytes).unwrap();
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn json_lines(&self, name: &str) -> Vec<Value> {
        let text = String::from_utf8(self.read(name)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The names of the files that do not start with a dot, sorted.
    pub(crate) fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }

    /// Starts `mlx` with the space-separated `arguments`, after `adjust` has had its say.
    pub(crate) fn start(
        &self,
        arguments: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Running<'_> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mlx"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command.stdout(File::create(self.path(".stdout")).unwrap());
        command.stderr(File::create(self.path(".stderr")).unwrap());
        Running { child: adjust(&mut command).spawn().unwrap(), folder: self }
    }

    /// Runs `mlx`, which must end with `status`.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &str, status: i32) -> Said {
        self.start(arguments, |command| command).expect(status)
    }
}

pub(crate) struct Running<'a> {
    pub(crate) child: Child,
    folder: &'a Folder,
}

impl Running<'_> {
    /// Sends it once the program catches it, which may be a moment after its first output.
    pub(crate) fn signal(&self, signal: Signal) {
        wait_until(|| {
            let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
            let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            u64::from_str_radix(caught.trim(), 16).unwrap() >> (signal.as_raw() - 1) & 1 == 1
        });
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn expect(mut self, status: i32) -> Said {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        let text = |name| String::from_utf8_lossy(&self.folder.read(name)).into_owned();
        let said = Said { output: text(".stdout"), errors: text(".stderr") };
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{said:?}");
        said
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Said {
    pub(crate) output: String,
    pub(crate) errors: String,
}

impl Said {
    #[track_caller]
    pub(crate) fn mentions(&self, words: &str) -> &Self {
        assert!(self.errors.contains(words), "no `{words}` in {self:?}");
        self
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.output).unwrap()
    }
}

#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "waited too long");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A frame of `length` bytes, of no known protocol, whose addresses and contents depend on `seed`.
pub(crate) fn frame(length: usize, seed: usize) -> Vec<u8> {
    let mut frame = vec![0; length];
    fastrand::Rng::with_seed(seed as u64).fill(&mut frame);
    frame[12..14].copy_from_slice(&[0x88, 0xb5]);
    frame
}

pub(crate) fn pcap(frames: &[Vec<u8>]) -> Vec<u8> {
    let mut writer =
        PcapWriter::with_header(Vec::new(), PcapHeader { snaplen: 1 << 18, ..PcapHeader::default() })
            .unwrap();
    for (index, frame) in frames.iter().enumerate() {
        let time = Duration::from_micros(1_700_000_000_000_000 + index as u64);
        writer.write_packet(&PcapPacket::new(time, frame.len() as u32, &frame[..]).unwrap()).unwrap();
    }
    writer.into_inner()
}

pub(crate) fn packets(file: &[u8]) -> Vec<(Duration, Vec<u8>)> {
    let mut reader = PcapReader::new(file).unwrap();
    let mut packets = Vec::new();
    while let Some(packet) = reader.next_packet() {
        let packet = packet.unwrap();
        packets.push((packet.timestamp(), packet.data().to_vec()));
    }
    packets
}

pub(crate) fn frames(file: &[u8]) -> Vec<Vec<u8>> {
    packets(file).into_iter().map(|(_, frame)| frame).collect()
}
