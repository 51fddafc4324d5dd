//! The examples, run as a user without a card would run them.

use std::process::Command;

fn run(program: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(program).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn pktgen_sends_exactly_as_many_frames_as_asked() {
    let arguments = ["--count", "5001", "--flows", "7", "--size", "1514", "--seconds", "60"];
    let (status, output) = run(env!("CARGO_BIN_EXE_pktgen"), &arguments);
    assert!(status == Some(0) && output.contains("model") && output.contains("sent 5001 frames"), "{output}");
}

#[test]
fn forward_moves_frames_both_ways_on_every_queue() {
    for (option, lines) in [("--queues=2", 4), ("--pack", 2)] {
        let (status, output) = run(env!("CARGO_BIN_EXE_forward"), &["--seconds", "1", option]);
        assert_eq!(
            (status, output.matches("frames forwarded, 0 dropped").count()),
            (Some(0), lines),
            "{output}"
        );
        assert!(!output.contains(": 0 frames"), "{output}");
    }
}

#[test]
fn survive_gets_its_frames_back_after_each_kind_of_failure() {
    let (status, output) = run(env!("CARGO_BIN_EXE_survive"), &[]);
    assert_eq!((status, output.matches("frames come back").count()), (Some(0), 5), "{output}");
}

#[test]
fn wrong_usage_opens_no_card() {
    for arguments in [&["--size", "59"][..], &["--flows", "0"], &["--to", "02:00"], &["ffff:ff:1f.7"]] {
        assert_eq!(run(env!("CARGO_BIN_EXE_pktgen"), arguments).0, Some(2), "{arguments:?}");
    }
    assert_eq!(run(env!("CARGO_BIN_EXE_forward"), &["ffff:ff:1f.7"]).0, Some(2));
}

#[test]
fn pingpong_bounces_messages_on_each_service() {
    for (service, size) in
        [("reliable", "0"), ("reliable", "70000"), ("unreliable", "5000"), ("datagram", "1024")]
    {
        let (status, output) =
            run(env!("CARGO_BIN_EXE_pingpong"), &["--service", service, "--size", size, "--count", "20"]);
        let verdict = format!("20 round trips of {size} bytes verified");
        assert_eq!((status, output.matches(&verdict).count()), (Some(0), 2), "{output}");
    }
    let (status, output) = run(env!("CARGO_BIN_EXE_pingpong"), &["--service", "datagram", "--size", "1025"]);
    assert!(status == Some(1) && output.contains("at most 1024 bytes"), "{output}");
    assert_eq!(run(env!("CARGO_BIN_EXE_pingpong"), &["ffff:ff:1f.7"]).0, Some(2));
}

#[test]
fn remote_memory_is_read_and_written() {
    let (status, output) = run(env!("CARGO_BIN_EXE_remote-memory"), &["--size", "100001"]);
    assert_eq!((status, output.matches("verified").count()), (Some(0), 2), "{output}");
}

#[test]
fn verbs_tour_verifies_each_feature_on_both_sides() {
    let (status, output) = run(env!("CARGO_BIN_EXE_verbs-tour"), &[]);
    assert_eq!((status, output.matches("verified").count()), (Some(0), 8), "{output}");
}

#[test]
fn collective_holds_the_barrier_and_broadcasts() {
    let (status, output) = run(env!("CARGO_BIN_EXE_collective"), &[]);
    let expected = ["7 nodes have entered the barrier, and 0 have", "8 nodes have the 100000 bytes"];
    assert!(status == Some(0) && expected.iter().all(|line| output.contains(line)), "{output}");
}

#[test]
fn remote_ping_connects_through_the_connection_manager() {
    let (status, output) = run(env!("CARGO_BIN_EXE_remote-ping"), &["--size", "9000", "--count", "3"]);
    assert!(status == Some(0) && output.contains("3 rounds of 9000 bytes verified"), "{output}");
    assert!(output.contains("3 rounds served to 192.0.2.2"), "{output}");
}

#[test]
fn hello_greets_over_connections_and_datagrams() {
    for kind in [&[][..], &["--datagrams"]] {
        let (status, output) = run(env!("CARGO_BIN_EXE_hello"), &[&["--connections", "3"], kind].concat());
        assert_eq!((status, output.matches("3 x 10 messages").count()), (Some(0), 2), "{output}");
    }
}

#[test]
fn datagrams_are_echoed() {
    let (status, output) = run(env!("CARGO_BIN_EXE_datagrams"), &[]);
    assert!(status == Some(0) && output.contains("answered a ping, and echoed 8 messages"), "{output}");
}

fn key_value_serves(clients: usize) {
    let (status, output) = run(env!("CARGO_BIN_EXE_key-value"), &["--clients", &clients.to_string()]);
    let verdict = format!("{clients} clients had 4 answers each, all verified, at 1% loss");
    assert!(status == Some(0) && output.contains(&verdict) && !output.contains("the 0 that"), "{output}");
}

#[test]
fn key_value_serves_200_clients_despite_loss_and_finds_those_that_vanish() {
    key_value_serves(200);
}

#[test]
#[ignore = "`cargo xtask ci --full rdma-stress` runs it"]
fn key_value_serves_10_000() {
    key_value_serves(10_000);
}

#[test]
fn the_virtual_switch_sees_only_a_flows_first_packet() {
    let (status, output) = run(env!("CARGO_BIN_EXE_virtual-switch"), &["--timeout", "1"]);
    assert!(status == Some(0) && output.contains(":9: 1 in software, 99 in the card"), "{output}");
}
