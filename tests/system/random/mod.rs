//! Seeded property tests, with the kernel as the judge.
//!
//! `EXECFS_CASES` says how many cases to run, and `EXECFS_SEED` gives the seed of the first.

mod acl;
mod formats;
mod grants;
mod operations;
mod oracle;
mod permissions;
mod refusals;

use std::path::{Path, PathBuf};
use std::{env, fs, panic};

use fastrand::Rng;

use crate::support::*;

suite! {
    [Root] permissions, operations, refusals, formats;
}

fn permissions() {
    let cgroups = cgroup::Cgroups::new();
    cgroups.join(grants::OWN_UNIT);
    each_case(30, permissions::case);
}

fn operations() {
    each_case(20, operations::case);
}

fn refusals() {
    let cgroups = cgroup::Cgroups::new();
    cgroups.join(grants::OWN_UNIT);
    each_case(20, refusals::case);
}

fn formats() {
    each_case(200, formats::case);
}

/// Each case has a seed and a working directory of its own, so that it can be run again alone.
fn each_case(usual_count: u64, case: fn(&mut Rng, &mut Vec<String>)) {
    let setting = |name| env::var(name).ok().map(|number| number.parse::<u64>().expect(name));
    let (first, directory) = (setting("EXECFS_SEED").unwrap_or(0), scratch("case"));
    for seed in (first..).take(setting("EXECFS_CASES").unwrap_or(usual_count) as usize) {
        fs::create_dir(&directory).unwrap();
        env::set_current_dir(&directory).unwrap();
        let mut story = Vec::new();
        let run = panic::AssertUnwindSafe(|| case(&mut Rng::with_seed(seed), &mut story));
        if panic::catch_unwind(run).is_err() {
            panic!("{}\nto see it again: EXECFS_SEED={seed} EXECFS_CASES=1", story.join("\n"));
        }
        fs::remove_dir_all(&directory).unwrap();
    }
}

// Few of each, so that they meet often.
const UIDS: [u32; 4] = [0, 1001, 1002, 1003];
const GIDS: [u32; 4] = [0, 2001, 2002, 2003];
const NAMES: [&str; 3] = ["a", "b", ".c"];

fn pick<T: Clone>(random: &mut Rng, items: &[T]) -> T {
    random.choice(items).unwrap().clone()
}

/// Each of `items`, with a chance of one in four.
fn some(random: &mut Rng, items: &[u32]) -> Vec<u32> {
    items.iter().copied().filter(|_| random.u8(..4) == 0).collect()
}

/// One to three of `names`, joined by slashes.
fn path_of(random: &mut Rng, names: &[&str]) -> PathBuf {
    (0..pick(random, &[1, 1, 2, 2, 3])).map(|_| pick(random, names)).collect()
}

#[derive(Clone, Debug)]
struct User {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl User {
    fn random(random: &mut Rng, uid: u32) -> Self {
        Self { uid, gid: pick(random, &GIDS), groups: some(random, &GIDS) }
    }

    fn does<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        as_ids(self.uid, self.gid, &self.groups, work)
    }
}

/// Everything in `root` and relative to it, each after its directory. The first is `root` itself.
fn walk(root: &Path) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::new()];
    let mut next = 0;
    while let Some(path) = paths.get(next).cloned() {
        if root.join(&path).symlink_metadata().unwrap().is_dir() {
            let entries = fs::read_dir(root.join(&path)).unwrap();
            paths.extend(entries.map(|entry| path.join(entry.unwrap().file_name())));
        }
        next += 1;
    }
    paths.sort();
    paths
}

/// Serves `source/` at `mnt/` under the policy in `policy.toml`, with passthrough or without.
fn mount(random: &mut Rng, story: &mut Vec<String>) -> Mount {
    let options = &["--config", "policy.toml", "--no-passthrough"][..random.usize(2..=3)];
    story.push(format!("mount {}", options.join(" ")));
    Mount::beside(options)
}
