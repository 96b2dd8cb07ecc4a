//! What the property tests share.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` give more and other ones.
pub fn config() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(19642), ..config },
        RngSeed::Fixed(_) => config,
    }
}

/// A good input with a few bytes changed, added or taken out, or with its end cut off.
pub fn damaged(sample: impl Into<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let sample = sample.into();
    prop::collection::vec((0..8u8, any::<Index>(), any::<u8>()), 1..6).prop_map(move |edits| {
        let mut bytes = sample.clone();
        for (edit, index, byte) in edits {
            let at = index.index(bytes.len() + 1);
            match edit {
                0 => bytes.truncate(at),
                1 | 2 => bytes.insert(at, byte),
                3 if at < bytes.len() => drop(bytes.remove(at)),
                _ if at < bytes.len() => bytes[at] = byte,
                _ => {}
            }
        }
        bytes
    })
}
