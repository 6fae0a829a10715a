//! X25519 and Ed25519.

use crate::{Forged, Secret, ffi, init, verdict, wipe};

pub const SIGNATURE_LEN: usize = 64;

/// The X25519 public key of a secret.
pub fn public_key(secret: &Secret) -> [u8; 32] {
    let mut public = [0; 32];
    // SAFETY: both arrays hold 32 bytes.
    unsafe { ffi::crypto_scalarmult_base(public.as_mut_ptr(), secret.expose().as_ptr()) };
    public
}

/// X25519. A low-order public key gives `None`.
pub fn agree(secret: &Secret, public: &[u8; 32]) -> Option<Secret> {
    let mut shared = Secret::zeroed();
    let out = shared.expose_mut().as_mut_ptr();
    // SAFETY: all three arrays hold 32 bytes.
    let status = unsafe { ffi::crypto_scalarmult(out, secret.expose().as_ptr(), public.as_ptr()) };
    (status == 0).then_some(shared)
}

/// The X25519 form of an Ed25519 public key, if that is a point of the main subgroup.
pub fn agreement_key(signing_public: &[u8; 32]) -> Option<[u8; 32]> {
    let mut public = [0; 32];
    // SAFETY: both arrays hold 32 bytes.
    let status = unsafe {
        ffi::crypto_sign_ed25519_pk_to_curve25519(public.as_mut_ptr(), signing_public.as_ptr())
    };
    (status == 0).then_some(public)
}

pub fn verify(
    public: &[u8; 32],
    message: &[u8],
    signature: &[u8; SIGNATURE_LEN],
) -> Result<(), Forged> {
    init();
    // SAFETY: the signature and key have their fixed sizes; the message is one slice.
    verdict(unsafe {
        ffi::crypto_sign_verify_detached(
            signature.as_ptr(),
            message.as_ptr(),
            message.len() as u64,
            public.as_ptr(),
        )
    })
}

/// An Ed25519 key, with its X25519 form.
#[derive(Debug, Clone)]
pub struct SigningKey {
    seed: Secret,
    agreement: Secret,
    public: [u8; 32],
}

impl SigningKey {
    pub fn from_seed(seed: Secret) -> Self {
        let (mut public, mut pair, mut agreement) = ([0; 32], [0; 64], Secret::zeroed());
        let out = agreement.expose_mut().as_mut_ptr();
        // SAFETY: the key pair holds 64 bytes and the other arrays 32, as both functions expect.
        unsafe {
            let seed = seed.expose().as_ptr();
            ffi::crypto_sign_seed_keypair(public.as_mut_ptr(), pair.as_mut_ptr(), seed);
            ffi::crypto_sign_ed25519_sk_to_curve25519(out, pair.as_ptr());
        }
        wipe(&mut pair);
        Self { seed, agreement, public }
    }

    pub fn seed(&self) -> &Secret {
        &self.seed
    }

    pub fn public(&self) -> &[u8; 32] {
        &self.public
    }

    pub fn agreement_secret(&self) -> &Secret {
        &self.agreement
    }

    pub fn sign(&self, message: &[u8]) -> [u8; SIGNATURE_LEN] {
        let (mut signature, mut pair) = ([0; SIGNATURE_LEN], [0; 64]);
        pair[..32].copy_from_slice(self.seed.expose());
        pair[32..].copy_from_slice(&self.public);
        // SAFETY: the signature and key pair hold 64 bytes; a null length pointer is allowed.
        unsafe {
            ffi::crypto_sign_detached(
                signature.as_mut_ptr(),
                std::ptr::null_mut(),
                message.as_ptr(),
                message.len() as u64,
                pair.as_ptr(),
            )
        };
        wipe(&mut pair);
        signature
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signing_keys_agree_in_their_x25519_form() {
        let [a, b] = [(); 2].map(|()| SigningKey::from_seed(Secret::random()));
        let shared = |ours: &SigningKey, theirs: &SigningKey| {
            agree(ours.agreement_secret(), &agreement_key(theirs.public()).unwrap()).unwrap()
        };
        assert_eq!(shared(&a, &b).expose(), shared(&b, &a).expose());
    }

    #[test]
    fn low_order_keys_are_refused() {
        let mut one = [0; 32];
        one[0] = 1;
        assert!(agree(&Secret::random(), &[0; 32]).is_none());
        assert!(agree(&Secret::random(), &one).is_none());
    }

    #[test]
    fn signature_covers_the_message() {
        let key = SigningKey::from_seed(Secret::random());
        let signature = key.sign(b"pay 5");
        assert_eq!(verify(key.public(), b"pay 5", &signature), Ok(()));
        assert_eq!(verify(key.public(), b"pay 6", &signature), Err(Forged));
    }
}
