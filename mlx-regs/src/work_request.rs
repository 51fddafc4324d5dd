//! The 16-byte segments that work requests (WQEs) are made of.

layouts! {
    /// The first segment of a send request. Its first eight bytes are also the doorbell.
    struct ControlSegment("mlx5_wqe_ctrl_seg", 0x10 bytes) {
        0x08 [31:24] signature: u8,
        0x08 [7:0] fm_ce_se: u8,
        0x0c [31:0] imm: u32,
        0x00 [31:24] opmod: u8 [from "Linux 6.12, include/linux/mlx5/qp.h, opmod_idx_opcode"],
        0x00 [23:8] index: u16 [from "Linux 6.12, mlx5/core/en_tx.c, mlx5e_txwqe_complete"],
        0x00 [7:0] opcode: SendOpcode [from "Linux 6.12, mlx5/core/en_tx.c, mlx5e_txwqe_complete"],
        0x04 [31:8] queue_number: u32 [from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_WQE_CTRL_QPN_SHIFT"],
        /// The size of the whole request, in segments.
        0x04 [5:0] segments: u8 [from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_WQE_CTRL_DS_MASK"],
        /// Asks for a completion even if the request succeeds.
        0x08 [3] signalled: bool [from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_WQE_CTRL_CQ_UPDATE"],
        /// Asks for an event at the receiver, even if it waits for solicited ones only.
        0x08 [1] solicited: bool [from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_WQE_CTRL_SOLICITED"],
        0x08 [7:5] fence: crate::transport::Fence [from "Linux 6.12, include/linux/mlx5/qp.h, MLX5_FENCE_MODE_FENCE"],
    }

    /// Offloads for one frame, and the start of its inline header, which runs on into further segments.
    struct EthernetSegment("mlx5_wqe_eth_seg", 0x10 bytes) {
        0x00 [31:24] swp_outer_l4_offset: u8,
        0x00 [23:16] swp_outer_l3_offset: u8,
        0x00 [15:8] swp_inner_l4_offset: u8,
        0x00 [7:0] swp_inner_l3_offset: u8,
        0x04 [31:24] cs_flags: u8,
        0x04 [23:16] swp_flags: u8,
        0x04 [15:0] mss: u16,
        0x08 [31:0] flow_table_metadata: u32,
        0x0c [31:16] inline_hdr_sz: u16 = "inline_hdr.sz",
        0x0e [..] inline_hdr_start: [u8; 2] = "inline_hdr.start",
        0x0c [31:16] insert_type: u16 = "insert.type",
        0x0c [15:0] insert_vlan_tci: u16 = "insert.vlan_tci",
    }

    /// One buffer of a gather or scatter list.
    struct DataSegment("mlx5_wqe_data_seg", 0x10 bytes) {
        0x00 [31:0] byte_count: u32,
        0x04 [31:0] lkey: u32,
        0x08 [63:0] addr: u64,
    }
}

values! {
    /// What a send request does.
    struct SendOpcode(u8, "OPCODE_") {
        NOP = 0x0,
        SEND_INVAL = 0x1,
        RDMA_WRITE = 0x8,
        RDMA_WRITE_IMM = 0x9,
        SEND = 0xa,
        SEND_IMM = 0xb,
        LSO = 0xe,
        WAIT = 0xf from "libmlx5, Add cross-channel work request opcodes (linux-rdma, January 2016), MLX5_OPCODE_CQE_WAIT",
        RDMA_READ = 0x10,
        ATOMIC_CS = 0x11,
        ATOMIC_FA = 0x12,
        RECEIVE_ENABLE = 0x16 from "libmlx5, Add cross-channel work request opcodes (linux-rdma, January 2016), MLX5_OPCODE_RECV_ENABLE",
        SEND_ENABLE = 0x17 from "libmlx5, Add cross-channel work request opcodes (linux-rdma, January 2016), MLX5_OPCODE_SEND_ENABLE",
        UMR = 0x25,
        ENHANCED_MPSW = 0x29,
    }
}

/// The unit of a request's size, in bytes.
pub const SEGMENT_SIZE: usize = 16;
/// The unit that a send ring counts in (WQEBB), in bytes.
pub const BLOCK_SIZE: usize = 64;
/// The most segments in one send request.
pub const MAX_SEGMENTS: usize = 63;

impl SendOpcode {
    /// The `opmod` with which [`LSO`](Self::LSO) sends frames of `mss` bytes each, on a ConnectX-4 Lx.
    /// Source: DPDK 22.11, `MLX5_OPC_MOD_MPW`.
    pub const LEGACY_MULTI_PACKET: u8 = 1;
}

impl DataSegment {
    /// In `byte_count`: that many bytes follow it, in place of a key and an address. Source: Linux 6.12,
    /// `MLX5_INLINE_SEG`.
    pub const INLINE: u32 = 1 << 31;
    /// The key that ends a scatter list before its last segment.
    pub const END_OF_LIST: u32 = 0x100;
    /// In a receive buffer's `byte_count`: the card may also write from the start of its first cache line.
    pub const START_PADDING: u32 = 1 << 31;
}
