//! The storage, file and message protocols against Linux's, in each setting. tshark reads all that our card carried.

use std::path::Path;
use std::thread;

use anyhow::{Context as _, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::ci::{Context, Outcome};
use crate::guest::checks::{run, text};
use crate::process::{minutes, read_within};
use crate::{apt, paths};

/// As protocols.sh names them, each with its cards' profile.
const SETTINGS: [(&str, &str); 3] = [("roce", "cx4lx"), ("infiniband", "cx4-ib"), ("soft-roce", "cx4lx")];
/// tshark must have recognised these, or it would find nothing malformed for want of looking. It has no dissector for SRP,
/// nor for RDS.
const DISSECTED: [&str; 5] = ["nvme-rdma", "iser", "iscsi", "rpcordma", "nfs"];
/// 20049, as tshark prints it. The scripts run in turn, so the last request for a connection tells whose packets follow.
const NFS_PORT: &str = "0x4e51";

/// The step of `cargo xtask ci`. Each setting takes one boot, which runs every `protocol-*.sh`.
pub(crate) fn check(context: &Context) -> Result<Outcome> {
    let (shell, folder) = (context.shell, paths::root().join("xtask/guest"));
    let (mut files, mut scripts) =
        (vec![format!("--file={}", folder.join("rds_peer.py").display())], Vec::new());
    for path in shell.read_dir(&folder)? {
        let name = text(path.strip_prefix(&folder)?)?;
        if name.starts_with("protocol-") {
            files.push(format!("--file={}", text(&path)?));
            scripts.extend((name != "protocol-helpers.sh").then(|| name.to_owned()));
        }
    }
    apt::install(shell, &["tshark"])?;
    let (full, files, scripts) = (context.full, &files, &scripts);
    // Side by side, since each mostly waits for connections to time out.
    let outcomes = thread::scope(|scope| {
        let runs = SETTINGS.map(|(setting, profile)| {
            let shell = shell.clone();
            scope.spawn(move || {
                // They stay, for a look at what tshark complains of.
                let captures = shell.create_dir(paths::target().join("protocol-captures").join(setting))?;
                let capture = format!("--sim=--capture={}", text(&captures)?);
                let mut options = vec!["--sim=--roce", "--minutes=60", &capture];
                options.extend(
                    files
                        .iter()
                        .map(String::as_str)
                        .chain([setting])
                        .chain(scripts.iter().map(String::as_str)),
                );
                run(&Context { shell: &shell, full }, "protocols.sh", &[profile; 2], &options)
                    .and_then(|()| dissect(&shell, &captures.join("card1.pcap")))
                    .with_context(|| format!("over {setting}"))
            })
        });
        runs.map(|run| run.join().expect("a setting panicked"))
    });
    let failures: Vec<_> =
        outcomes.iter().filter_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?))).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(Outcome::Passed)
}

fn dissect(shell: &Shell, capture: &Path) -> Result<()> {
    let fields = ["frame.number", "frame.protocols", "infiniband.cm.req.serviceid.dport", "_ws.malformed"];
    let fields = fields.map(|field| format!("-e{field}"));
    // Only in a second pass does it put a write chunk's data back into an NFS reply.
    let packets = read_within(cmd!(shell, "tshark -2 -n -r {capture} -T fields {fields...}"), minutes(20))?;
    let (mut counts, mut is_nfs) = (DISSECTED.map(|protocol| (protocol, 0)), false);
    for line in packets.lines() {
        let [_, layers, port, fault] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("tshark has printed other fields: {line}");
        };
        if !port.is_empty() {
            is_nfs = port == NFS_PORT;
        }
        // It takes any message whose second word is 1 for RPC-over-RDMA version 1, also Linux's: an RDS header with that
        // sequence number, or an SRP response with one credit.
        if !is_nfs && layers.contains(":rpcordma") {
            continue;
        }
        ensure!(fault.is_empty(), "tshark finds a malformed packet: {line}");
        for (protocol, count) in &mut counts {
            *count += usize::from(layers.split(':').any(|layer| layer == *protocol));
        }
    }
    ensure!(counts.iter().all(|(_, count)| *count > 0), "tshark has missed a protocol: {counts:?}");
    eprintln!(
        "tshark finds none of {} packets malformed, and among them {counts:?}",
        packets.lines().count()
    );
    Ok(())
}
