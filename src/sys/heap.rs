//! The system's allocator, except that a small block is never resized where it lies.
//!
//! glibc's `realloc` puts the offcut in the calling thread's cache for blocks of that size. We
//! never ask for most of those sizes, so the offcuts stay, and the daemon would creep up by
//! megabytes as the caches of its threads fill.

use std::alloc::{GlobalAlloc, Layout, System};

/// From this size on, glibc can move a block's pages, and need not copy it.
const LARGE: usize = 128 << 10;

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
