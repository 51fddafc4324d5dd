//! Has the C compiler hold the structures and numbers to the installed headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use super::{cm, verbs};

pub(super) struct Layout {
    pub(super) name: &'static str,
    pub(super) size: usize,
    pub(super) is_open: bool,
    /// Each one's name, offset and size.
    pub(super) members: &'static [(&'static str, usize, usize)],
}

fn compiles(claims: &[String]) -> bool {
    let mut source = String::from("#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n");
    claims.iter().for_each(|claim| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap());
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    compiler.wait().unwrap().success()
}

#[test]
#[ignore = "it needs cc, libibverbs-dev and librdmacm-dev; `cargo xtask ci verbs` runs it"]
fn the_installed_headers_agree() {
    let mut claims = Vec::new();
    for Layout { name, size, is_open, members } in verbs::LAYOUTS.iter().chain(cm::LAYOUTS) {
        // This one grows at its start.
        let start = if name.ends_with("verbs_context") {
            format!("offsetof({name}, query_port)")
        } else {
            "0".into()
        };
        claims.push(format!("sizeof({name}) - {start} {} {size}", if *is_open { ">=" } else { "==" }));
        for (member, offset, size) in members.iter().filter(|(member, ..)| !member.starts_with('_')) {
            claims.push(format!("offsetof({name}, {member}) - {start} == {offset}"));
            claims.push(format!("sizeof((({name} *)0)->{member}) == {size}"));
        }
    }
    claims.extend(
        verbs::CONSTANTS.iter().chain(cm::CONSTANTS).map(|(name, value)| format!("{name} == {value}")),
    );
    assert!(compiles(&claims));
    println!("{} claims hold; the compiler must now refuse a false one", claims.len());
    assert!(!compiles(&["sizeof(struct ibv_sge) == 12".into()]));
}
