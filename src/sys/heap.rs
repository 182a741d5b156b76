//! Keeping glibc's heap from creeping up in a daemon that runs for months.

use std::alloc::{GlobalAlloc, Layout, System};

/// From this size on, glibc can move a block's pages, and need not copy it.
const LARGE: usize = 128 << 10;

/// Has the end of each thread's heap returned to the kernel whenever it is free.
///
/// glibc does that at first, but raises its thresholds to match the largest block that was ever
/// freed, and fuser frees one of 16 MiB. Setting one of them pins both. Call this while the
/// process has one thread.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE as libc::c_int);
    }
}

/// Returns the free pages in the middle of the heaps too.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer, and touches only what is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The system's allocator, except that a small block is never resized where it lies.
///
/// glibc's `realloc` puts the offcut in the calling thread's cache for blocks of that size. We
/// never ask for most of those sizes, so the offcuts would stay, and add up to megabytes.
struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: every block comes from `System`, and goes back to it with the same layout.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    /// The default would touch every page of fuser's buffers, which have 16 MiB each.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let kept = layout.size().min(size);
        if kept >= LARGE {
            // SAFETY: the caller's promise.
            return unsafe { System.realloc(block, layout, size) };
        }
        // SAFETY: the caller promises that `block` has `layout`, and that `size` is not zero and is
        // valid with its alignment. The new block lies apart from it, and both hold `kept` bytes.
        unsafe {
            let moved = System.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, kept);
                System.dealloc(block, layout);
            }
            moved
        }
    }
}
