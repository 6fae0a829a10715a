//! AEGIS-256, in place. libsodium offers only the 32-byte tag.

use crate::{Forged, Secret, ffi, verdict};
use std::ptr::null_mut;

pub fn seal(key: &Secret, nonce: &[u8; 32], clear: &[u8], text: &mut [u8]) -> [u8; 32] {
    let (mut tag, len, text) = ([0; 32], text.len() as u64, text.as_mut_ptr());
    // SAFETY: input and output are one slice, which libsodium allows. The null pointers are
    // optional arguments, and the rest have fixed sizes.
    unsafe {
        ffi::crypto_aead_aegis256_encrypt_detached(
            text,
            tag.as_mut_ptr(),
            null_mut(),
            text,
            len,
            clear.as_ptr(),
            clear.len() as u64,
            null_mut(),
            nonce.as_ptr(),
            key.expose().as_ptr(),
        )
    };
    tag
}

/// A failure destroys `text`.
pub fn open(
    key: &Secret,
    nonce: &[u8; 32],
    clear: &[u8],
    text: &mut [u8],
    tag: &[u8; 32],
) -> Result<(), Forged> {
    let (len, text) = (text.len() as u64, text.as_mut_ptr());
    // SAFETY: input and output are one slice, which libsodium allows. The null pointer is an
    // unused argument, and the rest have fixed sizes.
    verdict(unsafe {
        ffi::crypto_aead_aegis256_decrypt_detached(
            text,
            null_mut(),
            text,
            len,
            tag.as_ptr(),
            clear.as_ptr(),
            clear.len() as u64,
            nonce.as_ptr(),
            key.expose().as_ptr(),
        )
    })
}
