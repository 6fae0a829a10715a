//! XSalsa20-Poly1305, in place.

use crate::{Forged, Secret, ffi, verdict};

pub fn seal(key: &Secret, nonce: &[u8; 24], text: &mut [u8]) -> [u8; 16] {
    let (mut tag, len, text) = ([0; 16], text.len() as u64, text.as_mut_ptr());
    let key = key.expose().as_ptr();
    // SAFETY: input and output are one slice, which libsodium allows; the rest have fixed sizes.
    unsafe {
        ffi::crypto_secretbox_detached(text, tag.as_mut_ptr(), text, len, nonce.as_ptr(), key)
    };
    tag
}

pub fn open(key: &Secret, nonce: &[u8; 24], text: &mut [u8], tag: &[u8; 16]) -> Result<(), Forged> {
    let (len, text) = (text.len() as u64, text.as_mut_ptr());
    let key = key.expose().as_ptr();
    // SAFETY: input and output are one slice, which libsodium allows; the rest have fixed sizes.
    verdict(unsafe {
        ffi::crypto_secretbox_open_detached(text, text, tag.as_ptr(), len, nonce.as_ptr(), key)
    })
}
