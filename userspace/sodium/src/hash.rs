use crate::{Secret, ffi, init};
use std::mem::MaybeUninit;

fn blake2b(label: &str, parts: &[&[u8]], out: &mut [u8]) {
    init();
    let label_len = [u8::try_from(label.len()).expect("labels are short")];
    let prefix = [&label_len[..], label.as_bytes()];
    let mut storage = MaybeUninit::<ffi::crypto_generichash_blake2b_state>::uninit();
    let state = storage.as_mut_ptr();
    // SAFETY: init fills the state before the other calls read it, and every pointer and length
    // come from one slice. The callers' output lengths are within BLAKE2b's range.
    unsafe {
        ffi::crypto_generichash_blake2b_init(state, std::ptr::null(), 0, out.len());
        for part in prefix.iter().chain(parts) {
            ffi::crypto_generichash_blake2b_update(state, part.as_ptr(), part.len() as u64);
        }
        ffi::crypto_generichash_blake2b_final(state, out.as_mut_ptr(), out.len());
    }
}

/// BLAKE2b with an `N`-byte digest, over the label's length, the label and the parts.
pub fn hash<const N: usize>(label: &str, parts: &[&[u8]]) -> [u8; N] {
    const { assert!(16 <= N && N <= 64) };
    let mut out = [0; N];
    blake2b(label, parts, &mut out);
    out
}

/// As [`hash`], written straight into a secret.
pub fn derive(label: &str, parts: &[&[u8]]) -> Secret {
    Secret::filled_by(|out| blake2b(label, parts, out))
}

/// SipHash-2-4.
pub fn siphash64(key: &[u8; 16], input: &[u8]) -> [u8; 8] {
    let (mut out, len) = ([0; 8], input.len() as u64);
    // SAFETY: the output and key have the sizes that the function expects.
    unsafe { ffi::crypto_shorthash_siphash24(out.as_mut_ptr(), input.as_ptr(), len, key.as_ptr()) };
    out
}

/// SipHash-2-4 with a 128-bit output.
pub fn siphash128(key: &[u8; 16], input: &[u8]) -> [u8; 16] {
    let (mut out, len) = ([0; 16], input.len() as u64);
    // SAFETY: the output and key have the sizes that the function expects.
    unsafe {
        ffi::crypto_shorthash_siphashx24(out.as_mut_ptr(), input.as_ptr(), len, key.as_ptr())
    };
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siphash_matches_its_paper() {
        let key = std::array::from_fn(|i| i as u8);
        let input: [u8; 15] = std::array::from_fn(|i| i as u8);
        assert_eq!(u64::from_le_bytes(siphash64(&key, &input)), 0xa129_ca61_49be_45e5);
    }

    #[test]
    fn label_cannot_run_into_the_input() {
        assert_ne!(hash::<16>("ab", &[b"c"]), hash::<16>("a", &[b"bc"]));
    }
}
