//! What passes between `kubectl portleak` and an agent.
//!
//! The metrics port is open to anyone, so both ways are encrypted with a key that only the agents and
//! those who may read its Secret have. The key itself never travels to a node.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

/// The sealed question follows it, in base64 for URLs.
pub const ROUTE: &str = "/ask/";
/// What a question is sealed for. An answer is sealed for its sealed question.
pub const QUESTION: &[u8] = b"portleak question 1";
const SHORTEST_SECRET: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Question {
    /// So that it cannot be put to another one.
    pub node: String,
    pub arguments: Vec<String>,
    /// In seconds since 1970, so that it cannot be put again later.
    #[serde(default)]
    pub asked: u64,
    /// The node's, if the question may come to another agent first.
    #[serde(default)]
    pub address: Option<std::net::IpAddr>,
}

pub fn seconds_now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// What the command printed, and its exit status.
#[derive(Serialize, Deserialize)]
pub struct Printed {
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn random_secret() -> Option<String> {
    let mut bytes = [0; SHORTEST_SECRET];
    SystemRandom::new().fill(&mut bytes).ok()?;
    Some(bytes.map(|byte| format!("{byte:02x}")).concat())
}

pub struct Key(LessSafeKey);

impl Key {
    /// `None` if the secret is too short to be a random one.
    pub fn new(secret: &[u8]) -> Option<Self> {
        let secret = Some(secret.trim_ascii()).filter(|secret| secret.len() >= SHORTEST_SECRET)?;
        let digest = ring::digest::digest(&ring::digest::SHA256, secret);
        Some(Self(LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, digest.as_ref()).ok()?)))
    }

    pub fn seal(&self, purpose: &[u8], message: &impl Serialize) -> Option<Vec<u8>> {
        let (mut bytes, mut nonce) = (serde_json::to_vec(message).ok()?, [0; NONCE_LEN]);
        SystemRandom::new().fill(&mut nonce).ok()?;
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut bytes)
            .ok()?;
        bytes.extend(nonce);
        Some(bytes)
    }

    pub fn open<T: serde::de::DeserializeOwned>(&self, purpose: &[u8], mut sealed: Vec<u8>) -> Option<T> {
        let (bytes, nonce) = sealed.split_last_chunk_mut()?;
        let opened =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), bytes).ok()?;
        serde_json::from_slice(opened).ok()
    }
}
