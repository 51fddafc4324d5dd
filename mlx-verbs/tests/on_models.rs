//! The launcher. By this test's name, `cargo xtask` gets it and the library built with the other programs.
#![cfg(target_os = "linux")]

use std::process::{Command, Output};

fn launch(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_mlx-verbs")).args(arguments).output().unwrap()
}

#[test]
fn a_program_has_the_library_and_gives_its_own_status() {
    let output = launch(&["sh", "-c", "grep -q libmlx_verbs.so /proc/$$/maps && exit 7"]);
    assert_eq!((output.status.code(), &*output.stderr), (Some(7), &[][..]));
}

#[test]
fn a_missing_program_is_named() {
    let output = launch(&["/nonexistent/program"]);
    assert_eq!(output.status.code(), Some(127));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot run \"/nonexistent/program\""));
    assert_eq!(launch(&[]).status.code(), Some(2));
}
