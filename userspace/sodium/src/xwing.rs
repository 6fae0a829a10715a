//! X-Wing, the key encapsulation that joins ML-KEM-768 and X25519. Its secret key is 32 random bytes.

use crate::{Secret, ffi, init, wipe};

pub const PUBLIC_KEY_LEN: usize = ffi::crypto_kem_xwing_PUBLICKEYBYTES as usize;
pub const CIPHERTEXT_LEN: usize = ffi::crypto_kem_xwing_CIPHERTEXTBYTES as usize;

pub fn public_key(secret: &Secret) -> [u8; PUBLIC_KEY_LEN] {
    init();
    let (mut public, mut copy) = ([0; PUBLIC_KEY_LEN], Secret::zeroed());
    // SAFETY: the public key has its stated size, and the secret key and the seed have 32 bytes.
    unsafe {
        ffi::crypto_kem_xwing_seed_keypair(
            public.as_mut_ptr(),
            copy.expose_mut().as_mut_ptr(),
            secret.expose().as_ptr(),
        )
    };
    public
}

/// The ciphertext and the shared secret. `None` for a key that is not valid.
pub fn encapsulate(
    public: &[u8; PUBLIC_KEY_LEN],
    fill_random: impl FnOnce(&mut [u8]),
) -> Option<([u8; CIPHERTEXT_LEN], Secret)> {
    init();
    let (mut ciphertext, mut shared, mut seed) = ([0; CIPHERTEXT_LEN], Secret::zeroed(), [0; 64]);
    fill_random(&mut seed);
    // SAFETY: the ciphertext and the key have their stated sizes, the secret 32 bytes and the seed 64.
    let status = unsafe {
        ffi::crypto_kem_xwing_enc_deterministic(
            ciphertext.as_mut_ptr(),
            shared.expose_mut().as_mut_ptr(),
            public.as_ptr(),
            seed.as_ptr(),
        )
    };
    wipe(&mut seed);
    (status == 0).then_some((ciphertext, shared))
}

/// `None` if its X25519 part is not valid. Any other wrong ciphertext gives an unrelated secret.
pub fn decapsulate(secret: &Secret, ciphertext: &[u8; CIPHERTEXT_LEN]) -> Option<Secret> {
    init();
    let mut shared = Secret::zeroed();
    // SAFETY: the ciphertext has its stated size, and both secrets have 32 bytes.
    let status = unsafe {
        ffi::crypto_kem_xwing_dec(
            shared.expose_mut().as_mut_ptr(),
            ciphertext.as_ptr(),
            secret.expose().as_ptr(),
        )
    };
    (status == 0).then_some(shared)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fill_random;

    #[test]
    fn only_the_whole_ciphertext_gives_the_secret() {
        let secret = Secret::random();
        let (ciphertext, shared) = encapsulate(&public_key(&secret), fill_random).unwrap();
        assert_eq!(decapsulate(&secret, &ciphertext).unwrap().expose(), shared.expose());
        for part in [0, CIPHERTEXT_LEN - 2] {
            let mut altered = ciphertext;
            altered[part] ^= 1;
            assert_ne!(decapsulate(&secret, &altered).unwrap().expose(), shared.expose());
        }
    }

    #[test]
    fn keys_and_ciphertexts_that_are_not_valid_are_refused() {
        assert!(encapsulate(&[0; PUBLIC_KEY_LEN], fill_random).is_none());
        assert!(encapsulate(&[0xff; PUBLIC_KEY_LEN], fill_random).is_none());
        assert!(decapsulate(&Secret::random(), &[0; CIPHERTEXT_LEN]).is_none());
    }
}
