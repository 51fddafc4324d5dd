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

#[test]
fn a_program_keeps_its_default_address_from_its_start() {
    let launcher = env!("CARGO_BIN_EXE_mlx-verbs");
    let script = r#"echo "$MLX_RESERVED_IP"; "$0" printenv MLX_RESERVED_IP; "$0" printenv MLX_RESERVED_IP"#;
    let mut command = Command::new(launcher);
    command.env("MLX_FABRIC", concat!(env!("CARGO_TARGET_TMPDIR"), "/reserving"));
    let output = command.args(["sh", "-c", script, launcher]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "127.0.0.2\n127.0.0.3\n127.0.0.3\n");
}
