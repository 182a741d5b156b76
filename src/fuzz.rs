//! Runs a fuzz target: a function that takes any bytes and asserts what must hold of them.
//!
//! The targets are the tests in each folder's `fuzz.rs`. `cargo test` gives each the same few
//! thousand mutations of its seeds every time; `tests/fuzz` hands it to libFuzzer.

#[cfg(fuzzing)]
#[allow(unsafe_code)]
#[path = "sys/libfuzzer.rs"]
mod libfuzzer;

use fastrand::Rng;

use crate::model::RawName;

const MUTANTS: usize = 2000;

/// Bytes at which parsers tend to take a turn.
const AWKWARD: &[u8] = b"\0\x01\t\n\r\x1b \"-/09:[\\\x7f\x80\xc2\xff";

pub fn run(seeds: &[impl AsRef<[u8]>], target: fn(&[u8])) {
    let seeds: Vec<&[u8]> = seeds.iter().map(AsRef::as_ref).collect();
    #[cfg(fuzzing)]
    libfuzzer::run(&seeds, target);

    let mut random = Rng::with_seed(1);
    let mutants = (0..MUTANTS).map(|_| mutant(&seeds, &mut random));
    for input in seeds.iter().map(|seed| seed.to_vec()).chain(mutants) {
        let held = std::panic::catch_unwind(|| target(&input)).is_ok();
        assert!(held, "the input was b\"{}\"", input.escape_ascii());
    }
}

fn mutant(seeds: &[&[u8]], random: &mut Rng) -> Vec<u8> {
    let mut input = random.choice(seeds).unwrap().to_vec();
    for _ in 0..random.usize(1..=4) {
        let donor = random.choice(seeds).unwrap();
        let new = match random.u8(..5) {
            0 => vec![],
            1 => vec![random.u8(..)],
            2 => vec![*random.choice(AWKWARD).unwrap()],
            3 => vec![*random.choice(AWKWARD).unwrap(); random.usize(..300)],
            _ => donor[random.usize(..=donor.len())..].iter().take(16).copied().collect(),
        };
        // Mostly in place, or little would be left of a format with fixed offsets.
        let old = [0, random.usize(..=input.len()), new.len(), new.len()][random.usize(..4)];
        let start = random.usize(..=input.len());
        input.splice(start..input.len().min(start + old), new);
    }
    input
}

/// What is shown to an operator must stay on its line, and be no longer than `limit` bytes.
#[track_caller]
pub fn assert_fit_to_show(text: &str, limit: usize) {
    assert!(!text.contains(RawName::is_terminal_unsafe), "{text:?} disturbs a terminal");
    assert!(text.len() <= limit, "{} bytes in {text:?}", text.len());
}
