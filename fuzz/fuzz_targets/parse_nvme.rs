//! What an NVMe controller says to a host: its responses, and its descriptions of itself and a namespace.

#![no_main]

use libfuzzer_sys::fuzz_target;
// For its options of AddressSanitizer.
use mlx_fuzz as _;
use mlx_protocols::nvme::describe_namespace;
use mlx_protocols::nvme::wire::{IDENTIFY_BYTES, Response, Status, controller, put};

/// Bytes at their offsets, which reach the few fields of a long structure that matter.
type Patches<'a> = Vec<(u16, &'a [u8])>;

fuzz_target!(|input: (&[u8], u64, [Patches; 2], &[u8])| {
    let (message, capabilities, patches, names) = input;
    if let Ok(response) = Response::parse(message) {
        assert_eq!(message.len(), 16);
        assert_eq!(response.status() == Status::SUCCESS, message[14] >> 1 == 0 && message[15] & 0xf == 0);
    }
    let [of_controller, of_namespace] = patches.map(|patches| {
        let mut structure = [0; IDENTIFY_BYTES];
        controller::SGLS.set(&mut structure, controller::KEYED_SGLS);
        patches.into_iter().for_each(|(offset, bytes)| put(&mut structure, usize::from(offset) % 600, bytes));
        structure
    });
    if let Ok(geometry) = describe_namespace(capabilities, &of_controller, &of_namespace, names) {
        // A keyed SGL has 24 bits for its length, and a queue no more entries than the controller allows.
        assert!(geometry.most_bytes < 1 << 24 && geometry.depth <= usize::from(capabilities as u16));
    }
});
