//! `mlx target` and `mlx copy`, as far as a model without a peer goes. The guest has the rest.

use rustix::process::Signal;

use crate::support::{Folder, wait_until};

const TARGET: &str = "target in --ip 192.0.2.1/24 --nqn nqn.2026-01.example:disk";

#[test]
fn a_target_needs_hosts_and_blocks_and_keeps_its_file_to_itself() {
    let folder = Folder::with_input(&[7; 1000]);
    assert!(folder.run(TARGET, 2).errors.contains("--allow"));
    folder.run(&format!("{TARGET} --allow a --allow-any"), 2);
    assert!(
        folder.run(&format!("{TARGET} --allow a --block-size 4096"), 1).errors.contains("less than a block")
    );

    let running = folder.start(&format!("{TARGET} --allow a --allow b"), |command| command);
    wait_until(|| folder.read(".stdout") == b"ready\n");
    let other = Folder::new();
    std::fs::hard_link(folder.path("in"), other.path("in")).unwrap();
    assert!(other.run(&format!("{TARGET} --allow-any"), 1).errors.contains("has locked it"));
    assert!(other.run("copy nvme://192.0.2.1/a/1 in --ip 192.0.2.2/24", 1).errors.contains("has locked it"));
    running.signal(Signal::TERM);
    assert!(running.expect(0).errors.contains("the last 488 bytes"));
    assert_eq!(folder.read("in"), [7; 1000]);
}

#[test]
fn a_copy_names_what_is_wrong_and_spares_the_older_file() {
    let folder = Folder::with_input(b"older");
    for (ends, status, complaint) in [
        ("in out", 2, "the other a URL"),
        ("ftp://192.0.2.1/a in", 2, "the schemes are"),
        ("nvme://server/a/1 in", 2, "no IP address"),
        ("nvme://192.0.2.1/a in", 2, "NQN/NAMESPACE"),
        ("nvme://192.0.2.1/a/0 in", 2, "from 1"),
        ("missing nvme://192.0.2.1/a/1", 1, "cannot read missing"),
        ("in nvme://192.0.2.1/a/1 --bytes 6", 1, "only 5 bytes"),
        ("nvme://192.0.2.1/a/1 in", 1, "nobody answers"),
    ] {
        let said = folder.run(&format!("copy {ends} --ip 192.0.2.2/24"), status);
        assert!(said.errors.contains(complaint), "{ends}: {said:?}");
    }
    assert_eq!((folder.names(), folder.read("in")), (vec!["in".into()], b"older".to_vec()));
}
