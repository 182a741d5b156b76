//! `execfs install` and `execfs uninstall`.

mod host;
mod image;
mod own_files;
mod rollback;
mod upgrade;

use crate::support::sh;

pub fn tests() -> Vec<crate::runner::Test> {
    [host::tests(), image::tests(), own_files::tests(), rollback::tests(), upgrade::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// The names, modes, owners and contents below `dirs`, and when each file last changed.
fn snapshot(dirs: &str) -> String {
    sh(&format!(
        "find {dirs} -type d -printf '%p %M %U %G\\n' -o -printf '%p %M %U %G %C@ %i %l\\n' | sort
         find {dirs} -type f -exec cksum {{}} + | sort"
    ))
}
