//! The segments of RDMA work requests, beyond those that Ethernet uses too.
//!
//! After its control segment, a request has:
//!
//! | request | segments |
//! |---|---|
//! | send | data |
//! | datagram | [`AddressVector`](crate::address::AddressVector), data |
//! | write, read | [`RemoteSegment`], data |
//! | atomic | [`RemoteSegment`], [`AtomicSegment`], one data segment |
//! | registration (UMR) | [`RegistrationSegment`], a key's context, translations or a data segment naming them |
//! | wait, enable | [`CrossChannelSegment`] |

layouts! {
    /// A place in the peer's memory.
    struct RemoteSegment("mlx5_wqe_raddr_seg", 0x10 bytes) {
        0x00 [63:0] raddr: u64,
        0x08 [31:0] rkey: u32,
    }

    /// The operands of an atomic operation.
    struct AtomicSegment("mlx5_wqe_atomic_seg", 0x10 bytes) {
        0x00 [63:0] swap_add: u64,
        0x08 [63:0] compare: u64,
    }

    /// Stands in place of a data segment. The data follows at once, padded to a whole segment.
    struct InlineSegment("mlx5_wqe_inline_seg", 0x4 bytes) {
        0x00 [31:0] byte_count: u32,
        0x00 [31] inline: bool [from "Linux 6.12, include/linux/mlx5/device.h, MLX5_INLINE_SEG"],
        0x00 [9:0] length: u16 [from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_WQE_INLINE_SEG_BYTE_COUNT_MASK"],
    }

    /// Changes the key that the control segment's `imm` names. Translations are counted in 16 bytes.
    struct RegistrationSegment("mlx5_wqe_umr_ctrl_seg", 0x30 bytes) {
        0x00 [31:24] flags: u8,
        0x04 [31:16] xlt_octowords: u16,
        0x04 [15:0] xlt_offset: u16,
        0x08 [63:0] mkey_mask: KeyFields,
        0x10 [31:0] xlt_offset_47_16: u32,
        /// The translations are in the request.
        0x00 [31] inline: bool [from "Linux 6.12, include/linux/mlx5/device.h, MLX5_UMR_INLINE"],
        /// Fails if the key is free.
        0x00 [30] check_free: bool [from "Linux 6.12, include/linux/mlx5/device.h, MLX5_UMR_CHECK_FREE"],
        /// Fails unless the key is free.
        0x00 [29] check_not_free: bool [from "Linux 6.12, include/linux/mlx5/device.h, MLX5_UMR_CHECK_NOT_FREE"],
        0x00 [28] translation_offset_en: bool [from "Linux 6.12, include/linux/mlx5/device.h, MLX5_UMR_TRANSLATION_OFFSET_EN"],
        /// Fails unless the key is bound to this queue pair.
        0x00 [27] check_qpn: bool [from "rdma-core 56, mlx5dv.h, MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN"],
    }

    /// What a request of CORE-Direct waits for or enables.
    struct CrossChannelSegment("mlx5_wqe_wait_en_seg", 0x10 bytes) {
        /// The index of the completion to wait for, from 0; or how many requests the queue may have had in all.
        0x08 [31:0] index: u32 [from "libmlx5, Add cross-channel work request opcodes (linux-rdma, January 2016), pi"],
        /// The completion queue or the queue pair.
        0x0c [31:0] number: u32 [from "libmlx5, Add cross-channel work request opcodes (linux-rdma, January 2016), obj_num"],
    }

    /// One page of a key: its address, with bit 0 set to allow reads and bit 1 writes.
    struct PageTranslation("mlx5_mtt", 0x8 bytes) {
        0x00 [63:0] ptag: u64,
    }

    /// One run of an indirect key: a part of another key.
    struct KeyTranslation("mlx5_klm", 0x10 bytes) {
        0x00 [31:0] bcount: u32,
        0x04 [31:0] key: u32,
        0x08 [63:0] va: u64,
    }

    /// The atomic operations that the function has. Mode 0 leaves the fetched value big-endian.
    struct AtomicCapabilities("atomic_caps", 0x100 bytes) {
        0x08 [31:30] atomic_req_8b_endianness_mode: u8 = "atomic_req_8B_endianness_mode",
        0x08 [25] supported_atomic_req_8b_endianness_mode_1: bool = "supported_atomic_req_8B_endianness_mode_1",
        0x10 [15:0] atomic_operations: u16,
        0x14 [15:0] atomic_size_qp: u16,
        0x18 [15:0] atomic_size_dc: u16,
    }
}

values! {
    /// What a request waits for, in its control segment.
    struct Fence(u8, "") {
        NONE = 0x0 from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_FENCE_MODE_NONE",
        /// Earlier registrations.
        SMALL = 0x1 from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_FENCE_MODE_INITIATOR_SMALL",
        /// Earlier reads and atomics.
        READS = 0x2 from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_FENCE_MODE_FENCE",
        /// Every earlier request.
        STRONG = 0x3 from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_FENCE_MODE_STRONG_ORDERING",
        SMALL_AND_READS = 0x4 from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_FENCE_MODE_SMALL_AND_FENCE",
    }

    /// A mask of the fields of a key's context that a registration sets.
    struct KeyFields(u64, "MKEY_MASK_") {
        LENGTH = 0x1 as "LEN",
        PAGE_SIZE = 0x2,
        START_ADDRESS = 0x40 as "START_ADDR",
        DOMAIN = 0x80 as "PD",
        REMOTE_INVALIDATE = 0x100 as "EN_RINVAL",
        KEY = 0x2000,
        QUEUE_PAIR = 0x4000 as "QPN",
        LOCAL_READ = 0x20000 as "LR",
        LOCAL_WRITE = 0x40000 as "LW",
        REMOTE_READ = 0x80000 as "RR",
        REMOTE_WRITE = 0x100000 as "RW",
        ATOMIC = 0x200000 as "A",
        SMALL_FENCE = 0x800000,
        FREE = 0x20000000,
    }

    /// The bits of `atomic_operations`.
    struct AtomicOperations(u16, "ATOMIC_OPS_") {
        COMPARE_AND_SWAP = 0x1 as "CMP_SWAP",
        FETCH_AND_ADD = 0x2 as "FETCH_ADD",
    }
}

impl core::ops::BitOr for KeyFields {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
