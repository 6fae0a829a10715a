// Generated from bpf/router/shared.h by userspace/xdp/tests/bindings.rs. Do not edit.
#![allow(non_camel_case_types)]

pub const HOST_BITS: u32 = 12;
pub const MAX_HOSTS: u32 = 4096;
pub const SERIAL_BITS: u32 = 30;
pub const CONTACT_PORT: u32 = 7400;
pub type __u8 = ::std::os::raw::c_uchar;
pub type __u16 = ::std::os::raw::c_ushort;
pub type __u32 = ::std::os::raw::c_uint;
pub type __u64 = ::std::os::raw::c_ulonglong;
pub const PURPOSE_SOURCE: mlt_purpose = 0;
pub const PURPOSE_TUNNEL: mlt_purpose = 1;
pub const PURPOSE_GRANT: mlt_purpose = 2;
pub type mlt_purpose = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_site {
    pub network: __u64,
    pub subnet_mask: __u64,
    pub outside_mtu: __u64,
    pub inside: __u32,
    pub outside: __u32,
    pub inside_is_virtual: __u32,
    pub outside_is_virtual: __u32,
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_address_key {
    pub rounds: [[__u64; 2usize]; 3usize],
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_site_keys {
    pub keys: [mlt_address_key; 2usize],
    pub binding: [__u64; 2usize],
    pub newest: __u64,
}
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_endpoint {
    pub address: [__u8; 16usize],
    pub port: __u16,
    pub zero: [__u8; 6usize],
}
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_host {
    pub contact: [__u8; 16usize],
    pub id: __u32,
    pub has_left: __u32,
}
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_contact {
    pub address: [__u8; 16usize],
}
#[repr(C)]
#[derive(Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct mlt_site_stats {
    pub passed: __u64,
    pub translated_out: __u64,
    pub translated_in: __u64,
    pub translated_errors: __u64,
    pub dropped_invalid: __u64,
    pub dropped_no_host: __u64,
    pub dropped_malformed: __u64,
    pub dropped_leak: __u64,
}
