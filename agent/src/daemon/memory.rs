//! Gives memory back after a storm. glibc would keep it; musl needs no help.

#[cfg(target_env = "gnu")]
pub fn tune() {
    // SAFETY: mallopt only sets parameters, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Left alone, this grows to the largest block that was ever freed.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

#[cfg(target_env = "gnu")]
pub fn give_back() {
    // SAFETY: malloc_trim takes the allocator's lock and releases only pages that are free.
    unsafe { libc::malloc_trim(0) };
}

#[cfg(not(target_env = "gnu"))]
pub fn tune() {}

#[cfg(not(target_env = "gnu"))]
pub fn give_back() {}
