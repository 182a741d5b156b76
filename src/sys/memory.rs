//! This process's memory: keeping glibc's heap small, and mapping a file that outlives the process.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

/// Has the end of each thread's heap returned to the kernel whenever it is free.
///
/// glibc does that at first, but raises its thresholds to match the largest block that was ever
/// freed, and fuser frees one of 16 MiB. Setting one of them pins both. Call this while the
/// process has one thread.
pub fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Returns the free pages in the middle of the heaps too.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer, and touches only what is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The bytes of a memfd that only this process uses at present. A store needs no system call, and
/// is still in the file after SIGKILL.
pub struct SharedMapping(NonNull<[u8]>);

// SAFETY: it owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for SharedMapping {}

impl SharedMapping {
    /// Gives `file` this `length` first, since touching a page beyond its end raises SIGBUS.
    pub fn new(file: &File, length: usize) -> io::Result<Self> {
        file.set_len(length as u64)?;
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: the kernel chooses an address at which nothing is mapped.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, fd, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        Ok(Self(NonNull::slice_from_raw_parts(start.ok_or_else(io::Error::last_os_error)?, length)))
    }
}

impl Deref for SharedMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes stay mapped until `self` is dropped, and nothing else writes them.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for SharedMapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for SharedMapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no borrow of it is left.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
