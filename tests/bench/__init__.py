"""What `cargo xtask bench` runs in a guest whose clock counts instructions; see docs/performance.md."""
