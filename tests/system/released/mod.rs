//! What each release wrote and printed, against the binary under test.
//!
//! `tests/golden/README.md` says how the golden files are made.

mod commands;
mod golden;
mod handover;
mod install;
mod kernel;
mod log;

use golden::Release;

use crate::runner::Test;

pub fn tests() -> Vec<Test> {
    let mut all = golden::tests();
    for release in Release::ALL {
        let tests =
            [commands::tests(), handover::tests_of(release), install::tests(), log::tests()];
        all.extend(tests.into_iter().flatten().map(|test| release.name_test(test)));
    }
    all
}
