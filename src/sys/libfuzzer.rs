//! Hands a test over to libFuzzer. Only `tests/fuzz` builds this.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;
use std::{env, fs, process, slice};

use libfuzzer_sys as _;

type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(argc: *mut c_int, argv: *mut *const *const c_char, f: Callback)
    -> c_int;
}

static TARGET: OnceLock<fn(&[u8])> = OnceLock::new();

/// A panic cannot leave this function, so it aborts, and libFuzzer saves the input.
unsafe extern "C" fn call_target(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes an allocation of its own with `size` bytes, also when that is 0.
    TARGET.get().unwrap()(unsafe { slice::from_raw_parts(data, size) });
    0
}

/// Adds `seeds` to `corpus/`, runs with the options in `FUZZ_OPTIONS`, and ends the process.
pub fn run(seeds: &[&[u8]], target: fn(&[u8])) {
    TARGET.set(target).expect("one target to a process");
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(format!("corpus/seed-{number}"), seed).unwrap();
    }
    let line = format!("fuzz corpus {}", env::var("FUZZ_OPTIONS").unwrap_or_default());
    let words: Vec<_> = line.split_whitespace().map(|word| CString::new(word).unwrap()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    let (mut count, mut arguments) = (pointers.len() as c_int, pointers.as_ptr());
    // SAFETY: `arguments` points to `count` C strings, which outlive the call.
    process::exit(unsafe { LLVMFuzzerRunDriver(&mut count, &mut arguments, call_target) });
}
