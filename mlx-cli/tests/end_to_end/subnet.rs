//! The commands on an InfiniBand port, and `mlx sm` without ibsim. `cargo xtask ci fabric` runs it on that.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Write};
use std::process::Stdio;

use mlx_sim::{Card, Options, Profile};
use rustix::process::Signal;

use crate::support::{Folder, wait_until};

#[test]
fn a_modelled_subnet_comes_up() {
    let folder = Folder::new();
    let run =
        folder.run("--device sim:cx4-ib sm --once --lanes 4 --graphviz graph --lids lids --capture mads", 0);
    assert!(
        run.output.contains("subnet up: 4 hosts, 1 switch") && run.output.contains(" 0 problems"),
        "{}",
        run.output
    );
    assert_eq!(String::from_utf8(folder.read("graph")).unwrap().matches(" -- ").count(), 4);
    assert_eq!(String::from_utf8(folder.read("lids")).unwrap().matches("0x").count(), 5);
}

#[test]
fn the_wrong_kind_of_port_is_refused_with_the_reason() {
    let folder = Folder::new();
    folder.run("sm --once", 1).mentions("set to Ethernet").mentions("--ibsim NODE");
    folder.run("sm --ibsim H0 --routing fastest", 2).mentions("updn");
    folder.run("--device sim:cx4-ib host --ip 192.0.2.1/24", 1).mentions("no subnet");
    folder.run("--device sim:cx4-ib host --ip 192.0.2.1/24 --mtu 9000", 1).mentions("--connected");
    folder.run("--device sim:cx4-ib host --ip 192.0.2.1/24 --connected --mtu 65521", 1).mentions("65520");
    for key in ["8002", "0x8000", "0x0", "0x18002"] {
        folder.run(&format!("host --ip 192.0.2.1/24 --partition {key}"), 2).mentions("P_Key");
    }
    for option in ["--connected", "--partition 0x8002"] {
        folder.run(&format!("host --ip 192.0.2.1/24 {option}"), 1).mentions("for InfiniBand");
    }
    folder.run("--device sim:cx4-ib capture packets", 1).mentions("ibdump");
    folder.run("sim --idle-cards 1 --socket card", 2).mentions("InfiniBand card");
}

#[test]
fn info_shows_an_infiniband_port() {
    let facts = Folder::new().run("--device sim:cx4-ib info --json --wait-for-link 1", 0).json();
    assert_eq!(facts["link"], serde_json::json!({"up": true, "speed_mbps": 100_000, "width": 4}));
    assert_eq!(
        (&facts["infiniband"]["state"], &facts["infiniband"]["partitions"][0]),
        (&"active".into(), &"0xffff".into())
    );
}

#[test]
fn a_missing_simulator_is_named_and_no_file_is_made() {
    let (folder, socket) = (Folder::new(), format!("mlx-absent-{}", std::process::id()));
    let running =
        folder.start("sm --ibsim H0 --capture mads", |command| command.env("IBSIM_SOCKNAME", &socket));
    running.expect(1).mentions("cannot reach ibsim").mentions(&socket);
    assert!(folder.names().is_empty());
}

#[test]
fn a_bad_file_of_lids_is_refused_by_line_and_kept() {
    let (folder, socket) = (Folder::new(), format!("mlx-absent-{}", std::process::id()));
    for text in ["0x10 1\n0x11 49152\n", "0x10 1\n0x11 1\n", "\nnotes\n"] {
        fs::write(folder.path("lids"), text).unwrap();
        let running =
            folder.start("sm --ibsim H0 --lids lids", |command| command.env("IBSIM_SOCKNAME", &socket));
        running.expect(1).mentions("line 2 of lids");
        assert_eq!(folder.read("lids"), text.as_bytes());
    }
}

pub(crate) const MANAGER: &str = "--device sim:cx4-ib sm";

/// As release 0.1.0 wrote it, with lines for two ports that are not there.
const STORED_LIDS: &str = "0x0002c90300a1b2c3 2\n0x0002c9030f000000 77\n0x0002c90300a1b2c4 49151\n";

pub(crate) fn sweeps(folder: &Folder) -> usize {
    String::from_utf8_lossy(&folder.read(".stdout")).matches("subnet up").count()
}

/// A pipe that nobody reads and that has no room, and the end that keeps it open.
fn full_pipe() -> (PipeWriter, PipeReader) {
    let (reader, mut writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(&[0; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    (writer, reader)
}

#[test]
fn stored_lids_are_all_kept_also_through_a_link_and_as_an_editor_saves_them() {
    for text in
        [STORED_LIDS.to_owned(), format!("\u{feff}{}", STORED_LIDS.to_uppercase().replace('\n', "\r\n"))]
    {
        let folder = Folder::with_input(text.as_bytes());
        std::os::unix::fs::symlink("in", folder.path("lids")).unwrap();
        let mut older = File::open(folder.path("in")).unwrap();
        folder.run(&format!("{MANAGER} --once --lids lids"), 0);
        let newer = String::from_utf8(folder.read("in")).unwrap();
        assert!(
            newer.lines().count() == 7 && STORED_LIDS.lines().all(|line| newer.lines().any(|it| it == line))
        );
        assert!(folder.path("lids").is_symlink());
        assert_eq!(io::read_to_string(&mut older).unwrap(), text, "it was replaced, not rewritten");
    }
}

#[test]
fn a_file_that_cannot_be_written_is_warned_of_once_and_the_manager_goes_on() {
    for option in ["--graphviz", "--status", "--lids", "--capture"] {
        for path in ["/dev/full", "absent/file"] {
            let folder = Folder::new();
            let running = folder.start(&format!("{MANAGER} {option} {path}"), |command| command);
            wait_until(|| sweeps(&folder) > 0);
            let before = sweeps(&folder);
            running.signal(Signal::HUP);
            wait_until(|| sweeps(&folder) > before);
            running.signal(Signal::TERM);
            let errors = running.expect(0).errors;
            assert_eq!(errors.matches(&format!("warning: cannot write {path}")).count(), 1, "{errors}");
        }
    }
}

#[test]
fn once_fails_for_such_a_file_only_when_the_subnet_is_up() {
    let said = Folder::new().run(&format!("{MANAGER} --once --graphviz /dev/full"), 1);
    assert!(said.mentions("could not write all of /dev/full").output.contains("subnet up"));
}

#[test]
fn the_manager_works_and_can_be_stopped_whatever_becomes_of_its_streams() {
    let (pipe, _reader) = full_pipe();
    let stalled = || Stdio::from(pipe.try_clone().unwrap());
    let full = Stdio::from(File::create("/dev/full").unwrap());
    for (options, output, errors) in
        [("", stalled(), stalled()), ("--capture -", stalled(), Stdio::null()), ("", full, Stdio::null())]
    {
        let folder = Folder::new();
        let running = folder.start(&format!("{MANAGER} --graphviz graph {options}"), |command| {
            command.stdout(output).stderr(errors)
        });
        let is_drawn = || fs::read_to_string(folder.path("graph")).is_ok_and(|text| text.contains(" -- "));
        wait_until(is_drawn);
        fs::remove_file(folder.path("graph")).unwrap();
        running.signal(Signal::HUP);
        wait_until(is_drawn);
        running.signal(Signal::TERM);
        running.expect(0);
    }
}

#[test]
fn the_sm_key_is_hexadecimal() {
    let folder = Folder::new();
    folder.run(&format!("{MANAGER} --once --sm-key 0xFEDCba9876543210"), 0);
    folder.run("sm --sm-key 0x1g", 2).mentions("16 hexadecimal digits");
}

#[test]
fn once_waits_for_a_link_that_is_still_training_unless_told_not_to() {
    let trains_slowly = |&seed: &u64| {
        let card = Card::with_options(Profile::Cx4Infiniband, Options::new().seed(seed));
        card.choices().iter().any(|choice| (choice.name, &*choice.value) == ("link_training", "4s"))
    };
    let manager = format!("--device sim:cx4-ib@{} sm --once", (0..100).find(trains_slowly).unwrap());
    let folder = Folder::new();
    assert!(folder.run(&manager, 0).output.contains("subnet up: 4 hosts"));
    folder.run(&format!("{manager} --wait-for-link 0"), 1).mentions("leads to no node");
}
