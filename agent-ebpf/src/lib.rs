//! The types that the kernel programs and the agent share.

#![no_std]

mod abi;

pub use abi::*;
