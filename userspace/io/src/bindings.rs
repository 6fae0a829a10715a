// Generated from bpf/shared.h by userspace/xdp/tests/bindings.rs. Do not edit.
#![allow(non_camel_case_types)]

pub const MAX_ADDRESSES: u32 = 16;
pub const MAX_DEVICES: u32 = 32;
pub const MAX_QUEUES: u32 = 256;
pub const VLAN_IDS: u32 = 4096;
pub const WINDOW_WORDS: u32 = 32;
pub const FILTER_CELL_BITS: u32 = 20;
pub const FILTER_WORDS: u32 = 65536;
pub const SOLUTION_BUCKETS: u32 = 32768;
pub const SOLUTION_WAYS: u32 = 8;
pub const SOLUTION_LIFETIME_MS: u32 = 4000;
pub const SOLUTION_PACKETS: u64 = 31;
pub const SOLUTION_AGREEMENTS: u32 = 3;
pub const CLOCK_SKEW_MS: u32 = 100;
pub const PUZZLE_KEY_PERIOD_BITS: u32 = 16;
pub const PUZZLE_HOLD_NS: u64 = 2000000000;
pub const PUZZLE_HOLD_STEP_NS: u64 = 50000000;
pub const SAMPLE_EVERY: u32 = 64;
pub const SAMPLES: u32 = 256;
pub type __u8 = ::std::os::raw::c_uchar;
pub type __u16 = ::std::os::raw::c_ushort;
pub type __u32 = ::std::os::raw::c_uint;
pub type __u64 = ::std::os::raw::c_ulonglong;
pub const PUZZLE_AUTO: mlt_puzzle_mode = 0;
pub const PUZZLE_ALWAYS: mlt_puzzle_mode = 1;
pub const PUZZLE_NEVER: mlt_puzzle_mode = 2;
pub type mlt_puzzle_mode = ::std::os::raw::c_uint;
pub const MARK_KNOWN: mlt_mark = 0;
pub const MARK_FIRST: mlt_mark = 1;
pub const MARK_FOLLOWER: mlt_mark = 2;
pub const MARK_PUZZLE: mlt_mark = 3;
pub type mlt_mark = ::std::os::raw::c_uint;
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_address {
    pub bytes: [__u8; 16usize],
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_budget {
    pub cost_ns: __u64,
    pub burst_ns: __u64,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_config {
    pub port: __u16,
    pub serving: __u8,
    pub puzzle_mode: __u8,
    pub puzzle_bits: __u8,
    pub blocking: __u8,
    pub address_count: __u8,
    pub workers: __u8,
    pub first_budget: mlt_budget,
    pub solved_budget: mlt_budget,
    pub stray_budget: mlt_budget,
    pub addresses: [mlt_address; 16usize],
    pub one_time_ids: __u64,
    pub daemon_puzzle_budget: mlt_budget,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_device {
    pub row: __u16,
    pub max_packet: __u16,
    pub takes_multi_buffer: __u8,
    pub daemon_sends_puzzles: __u8,
    pub has_vlans: __u8,
    pub zero: __u8,
    pub vlans: [__u64; 64usize],
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_delivery {
    pub redirected: __u64,
    pub queues_wanted: __u64,
    pub daemon_puzzle_repaid_ns: __u64,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_token_key {
    pub tag: [__u64; 2usize],
    pub mask: [__u64; 2usize],
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_secrets {
    pub knock: [__u64; 2usize],
    pub owner: [__u64; 2usize],
    pub puzzle: [[__u64; 2usize]; 2usize],
    pub tokens: [mlt_token_key; 2usize],
    pub newest_token_key: __u64,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_tunnel {
    pub peer: mlt_address,
    pub peer_port: __u16,
    pub worker: __u8,
    pub throttled: __u8,
    pub prefix_length: __u32,
    pub stray_repaid_ns: __u64,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_stats {
    pub passed: __u64,
    pub passed_merged: __u64,
    pub steered: __u64,
    pub steered_stray: __u64,
    pub admitted_first: __u64,
    pub puzzles_posed: __u64,
    pub puzzles_solved: __u64,
    pub dropped_malformed: __u64,
    pub dropped_unknown: __u64,
    pub dropped_knock: __u64,
    pub dropped_blocked: __u64,
    pub dropped_stray: __u64,
    pub dropped_budget: __u64,
    pub dropped_token_forged: __u64,
    pub dropped_token_spent: __u64,
    pub solutions_refused: __u64,
    pub admitted_follower: __u64,
    pub passed_no_socket: __u64,
    pub dropped_puzzle_budget: __u64,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_load {
    pub first_repaid_ns: __u64,
    pub solved_repaid_ns: __u64,
    pub puzzles_until_ns: __u64,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_sample {
    pub source: mlt_address,
    pub time_ns: __u64,
}
