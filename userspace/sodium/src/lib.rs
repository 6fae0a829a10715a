//! A safe wrapper of the parts of libsodium that MinimaLT uses. Boxing works in the caller's
//! buffer, and secrets live in a type that wipes itself.

#![allow(unsafe_code, reason = "this crate is the boundary to libsodium")]

pub mod aegis;
mod buffer;
mod curve;
mod hash;
mod secret;
pub mod secretbox;
pub mod xwing;

pub use buffer::SecretBuffer;
pub use curve::{SIGNATURE_LEN, SigningKey, agree, agreement_key, public_key, verify};
pub use hash::{derive, hash, siphash64, siphash128};
pub use secret::{Secret, all_secrets_locked};

use libsodium_sys as ffi;
use std::sync::Once;

/// A box or signature that does not authenticate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forged;

/// Makes libsodium choose its fastest implementations. Whatever depends on that calls this first.
fn init() {
    static INIT: Once = Once::new();
    // SAFETY: sodium_init has no preconditions.
    INIT.call_once(|| assert!(unsafe { ffi::sodium_init() } >= 0, "libsodium cannot start"));
}

fn verdict(status: std::ffi::c_int) -> Result<(), Forged> {
    if status == 0 { Ok(()) } else { Err(Forged) }
}

pub fn fill_random(bytes: &mut [u8]) {
    init();
    // SAFETY: the pointer and length come from one slice.
    unsafe { ffi::randombytes_buf(bytes.as_mut_ptr().cast(), bytes.len()) }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill_random(&mut bytes);
    bytes
}

/// Zeroes memory in a way that the compiler cannot remove.
pub fn wipe(bytes: &mut [u8]) {
    // SAFETY: the pointer and length come from one slice.
    unsafe { ffi::sodium_memzero(bytes.as_mut_ptr().cast(), bytes.len()) }
}

/// Zeroes the stack below the caller, where finished calls may have left keys or plaintext.
#[inline(never)]
pub fn wipe_stack() {
    wipe(&mut [0; 128 * 1024]);
}

/// Compares in constant time.
pub fn equal<const N: usize>(a: &[u8; N], b: &[u8; N]) -> bool {
    // SAFETY: both arrays hold N bytes.
    unsafe { ffi::sodium_memcmp(a.as_ptr().cast(), b.as_ptr().cast(), N) == 0 }
}

/// Whether AEGIS runs on AES instructions here. Without them it is slow.
pub fn has_aes_instructions() -> bool {
    init();
    // SAFETY: these only read flags that sodium_init has set.
    unsafe {
        (ffi::sodium_runtime_has_aesni() != 0 && ffi::sodium_runtime_has_avx() != 0)
            || ffi::sodium_runtime_has_armcrypto() != 0
    }
}
