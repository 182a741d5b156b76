//! Random policies, and what the documentation says that they give.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::{GIDS, UIDS, User, path_of, pick, some};
use crate::support::{NOBODY, scratch};

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;

/// The unit that the test, and so every caller, is in.
pub const OWN_UNIT: &str = "own.service";
const OTHER_UNIT: &str = "other.service";

#[derive(Clone, Debug)]
struct Grant {
    unit: Option<&'static str>,
    users: Vec<u32>,
    groups: Vec<u32>,
    globs: Vec<PathBuf>,
    access: &'static str,
}

#[derive(Debug)]
pub struct Policy(Vec<Grant>);

impl Policy {
    /// Also writes it to `policy.toml`.
    pub fn random(random: &mut Rng) -> Self {
        Self::write((0..random.u8(1..=3)).map(|_| Grant::random(random)).collect())
    }

    /// Grants for nobody, and grants that name the random users but are for another unit.
    pub fn for_others(random: &mut Rng) -> Self {
        let mut grants: Vec<_> = (0..4).map(|_| Grant::random(random)).collect();
        for grant in &mut grants[..2] {
            (grant.unit, grant.users, grant.groups) = (None, vec![NOBODY], Vec::new());
        }
        grants[2..].iter_mut().for_each(|grant| grant.unit = Some(OTHER_UNIT));
        Self::write(grants)
    }

    fn write(grants: Vec<Grant>) -> Self {
        fs::write("policy.toml", grants.iter().map(Grant::to_toml).collect::<String>()).unwrap();
        Self(grants)
    }

    /// Root's capabilities leave a grant nothing to add.
    pub fn applies_to(&self, user: &User) -> bool {
        user.uid != 0 && self.0.iter().any(|grant| grant.applies_to(user))
    }

    /// What `user` is granted on the inode at `path` in the source.
    pub fn gives(&self, user: &User, path: &Path) -> u32 {
        let inode = scratch("source").join(path).symlink_metadata().unwrap();
        let own = self.0.iter().filter(|grant| grant.applies_to(user));
        own.fold(0, |all, grant| all | grant.gives(path, &inode))
    }
}

impl Grant {
    fn random(random: &mut Rng) -> Self {
        let (users, groups) = match random.u8(..4) {
            0 => (some(random, &UIDS), vec![pick(random, &GIDS)]),
            _ => (vec![pick(random, &UIDS)], Vec::new()),
        };
        let parts = ["*", "*", "*", "*", "?", ".*", "a", ".c"];
        let globs = (0..random.u8(1..=3)).map(|_| path_of(random, &parts)).collect();
        let unit = pick(random, &[None, None, Some(OWN_UNIT), Some(OTHER_UNIT)]);
        Self { unit, users, groups, globs, access: pick(random, &["execute", "execute", "read"]) }
    }

    fn to_toml(&self) -> String {
        let Self { unit, users, groups, globs, access } = self;
        let units = unit.map(|unit| format!("units = {unit:?}\n")).unwrap_or_default();
        format!(
            "[[grant]]\nusers = {users:?}\ngroups = {groups:?}\npaths = {globs:?}\n\
             access = {access:?}\n{units}"
        )
    }

    fn applies_to(&self, user: &User) -> bool {
        let is_member = |gid: &u32| *gid == user.gid || user.groups.contains(gid);
        self.unit != Some(OTHER_UNIT)
            && (self.users.contains(&user.uid) || self.groups.iter().any(is_member))
    }

    fn gives(&self, path: &Path, inode: &Metadata) -> u32 {
        let agrees = |glob: &&PathBuf| {
            glob.iter().zip(path).all(|(part, name)| match part.to_str().unwrap() {
                "*" | "?" => name != ".c",
                ".*" => name == ".c",
                literal => name == literal,
            })
        };
        let mut depths = self.globs.iter().filter(agrees).map(|glob| glob.iter().count());
        let depth = path.iter().count();
        if inode.is_dir() {
            return if depths.any(|levels| levels > depth) { READ | EXECUTE } else { 0 };
        }
        let is_covered =
            inode.is_file() && inode.nlink() == 1 && depths.any(|levels| levels == depth);
        match self.access {
            "read" if is_covered => READ,
            "execute" if is_covered && inode.mode() & 0o111 != 0 => READ | EXECUTE,
            _ => 0,
        }
    }
}
