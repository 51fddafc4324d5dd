//! Gives the linker its scripts, and the addresses at which each machine runs the image.

use std::env;

fn main() {
    let riscv = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|architecture| architecture == "riscv64");
    // RISC-V code runs from flash, because it must be within 2 GiB of defmt's symbols, which are near 0.
    // On Arm, QEMU puts its device tree at the start of memory, and the tiny code model needs the
    // variables within 1 MiB of the code.
    let has_storage =
        ["CARGO_FEATURE_STORAGE", "CARGO_FEATURE_SIZES"].iter().any(|name| env::var_os(name).is_some());
    let (room, stack) = if has_storage { (768 << 10, 256 << 10) } else { (384 << 10, 128 << 10) };
    let (rom, ram) = if riscv { (0x2000_0000u32, 0x8000_0000u32) } else { (0x4020_0000, 0x4020_0000 + room) };
    println!("cargo::rerun-if-changed=image.ld");
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg=--defsym=rom_origin={rom:#x}");
    println!("cargo::rustc-link-arg=--defsym=ram_origin={ram:#x}");
    println!("cargo::rustc-link-arg=--defsym=stack_bytes={stack}");
    println!("cargo::rustc-link-arg=-Timage.ld");
    if env::var_os("CARGO_FEATURE_LOG").is_some() {
        println!("cargo::rustc-link-arg=-Tdefmt.x");
    }
}
