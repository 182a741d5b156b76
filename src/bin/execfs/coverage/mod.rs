//! What a policy does to a real directory: what it covers, and what it leaves closed on the way.

mod source;

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};

use crate::daemon::{registry, submounts};
use crate::model::acl::Principal;
use crate::model::{
    Capabilities, Credentials, FileKind, Gid, InodePerms, Perms, RawName, Uid, reason,
};
use crate::plugin::Kind;
use crate::policy::{Grant, Pattern, Policy, verdict};
use crate::sys::{dirents, file};
pub use source::open_source;

/// Far more than any plugin directory has, in case DIR is something else.
const MAX_FILES: usize = 100_000;
const MAX_DEPTH: usize = 64;
const NO_ID: u32 = u32::MAX;
/// Of the files that one warning names.
const MAX_NAMED: usize = 5;

const IS_SUBMOUNT: &str = "another filesystem is mounted there, which execfs does not serve";

#[derive(Default, Serialize)]
pub struct Coverage {
    pub covered: Vec<Covered>,
    /// Named by a grant that can give nothing on them.
    pub not_covered: Vec<NotCovered>,
    /// Open by their own modes, but behind a directory that only a grant lets the user through.
    pub closed: Vec<Closed>,
    /// Always empty, since a grant opens nothing but what it covers. Programs read this field.
    exposed: [(); 0],
}

#[derive(Serialize)]
pub struct Covered {
    pub path: RawName,
    pub mode: String,
    pub grants: GrantNames,
}

/// Some of a policy's grants. Thousands may cover each of thousands of files, so the names are shared.
pub struct GrantNames {
    /// The name of each grant, sorted.
    all: Rc<[String]>,
    chosen: FixedBitSet,
}

impl GrantNames {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.chosen.ones().filter_map(|position| self.all.get(position)).map(String::as_str)
    }
}

impl Serialize for GrantNames {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

#[derive(Serialize)]
pub struct NotCovered {
    pub path: RawName,
    pub reason: &'static str,
}

#[derive(Serialize)]
pub struct Closed {
    pub path: RawName,
    pub mode: String,
    pub directory: bool,
    /// All that its modes would give any of them: `"rw-"`.
    pub access: String,
    pub users: Vec<Uid>,
    pub groups: Vec<Gid>,
}

impl Coverage {
    /// `source` is the directory at `dir`, as it is on disk.
    pub fn new(
        grants: &[Grant],
        dir: &Path,
        source: BorrowedFd,
        warnings: &mut Vec<String>,
    ) -> Self {
        let mut names: Vec<_> = grants.iter().map(|grant| grant.name.clone()).collect();
        names.sort();
        let policy = Policy::new(grants.to_vec());
        let mut walk = CoverageWalk {
            policy: &policy,
            unmatched: grants
                .iter()
                .flat_map(|grant| grant.paths.iter().map(move |glob| (grant, glob)))
                .collect(),
            names: names.into(),
            submounts: submounts::below(&registry::resolve(dir)).unwrap_or_default(),
            files: 0,
            coverage: Self::default(),
            warnings,
        };
        let principals: BTreeSet<_> = grants.iter().flat_map(Grant::principals).collect();
        let grantees = principals.into_iter().map(|who| Grantee { who, needs_grant: false });
        walk.visit(source, Path::new(""), &grantees.collect::<Vec<_>>());

        if walk.files > MAX_FILES {
            walk.warnings.push(format!("only the first {MAX_FILES} files were examined"));
        }
        for (grant, glob) in walk.unmatched {
            let glob = RawName::new(glob.to_string());
            walk.warnings
                .push(format!("in the grant \"{}\", \"{glob}\" matches nothing", grant.name));
        }
        walk.coverage
    }
}

/// What an operator may expect of a mount at `dir` and will not get. `source` is that directory as
/// it is on disk. An earlier release let a grantee read the files behind a closed directory.
pub fn surprises(
    grants: &[Grant],
    kind: Kind,
    dir: &Path,
    source: BorrowedFd,
    is_upgrade: bool,
) -> Vec<String> {
    let in_full = |path: &RawName| RawName::new(dir.join(path.as_path()));
    let Coverage { not_covered, closed, .. } = Coverage::new(grants, dir, source, &mut Vec::new());
    let submounts = not_covered.iter().filter(|file| file.reason == IS_SUBMOUNT);
    let mut warnings = Vec::from_iter(
        submounts.map(|file| format!("no grant applies in {}: {IS_SUBMOUNT}", in_full(&file.path))),
    );
    warnings.extend(privileged_plugins(source, kind).iter().map(|plugin| {
        format!("on the mount, {} runs without its {}", in_full(&plugin.path), plugin.privileges)
    }));

    let files = closed.iter().filter(|file| is_upgrade && !file.directory);
    let mut names = files.map(|file| in_full(&file.path).to_string());
    let named = Vec::from_iter(names.by_ref().take(MAX_NAMED)).join(", ");
    let more = match names.count() {
        0 => String::new(),
        count => format!(" and {count} more, which `execfs check` lists"),
    };
    warnings.extend((!named.is_empty()).then(|| {
        format!(
            "a grant no longer opens the other files in a closed directory. If a plugin reads one \
             of these, add a grant with access = \"read\" for it: {named}{more}"
        )
    }));
    warnings
}

/// A plugin that would gain privileges at its exec, which the `nosuid` mount prevents.
#[derive(Serialize, Deserialize)]
pub struct PrivilegedPlugin {
    pub path: RawName,
    /// "setuid", "setgid" or "file capabilities".
    pub privileges: String,
}

pub fn privileged_plugins(source: BorrowedFd, kind: Kind) -> Vec<PrivilegedPlugin> {
    let protocol = kind.protocol();
    let (mut pending, mut found) = (vec![PathBuf::new()], Vec::new());
    while let Some(path) = pending.pop() {
        let Ok(fd) = file::open_path_beneath(source, &path) else { continue };
        let Ok(stat) = file::stat(&fd) else { continue };
        if stat.kind == FileKind::Directory {
            let inside = dirents::names(&fd).into_iter().flatten().map(|name| path.join(name));
            pending.extend(inside.filter(|path| protocol.is_plugin_path(path)).take(MAX_FILES));
        } else if let Some(privileges) = file::privileges(&fd, &stat) {
            found
                .push(PrivilegedPlugin { path: RawName::new(path), privileges: privileges.into() });
        }
    }
    found.sort_by(|one, other| one.path.cmp(&other.path));
    found
}

/// Somebody whom a grant names, and who can get as far as the walk has.
#[derive(Clone, Copy)]
struct Grantee {
    who: Principal,
    /// It could not get here without a grant.
    needs_grant: bool,
}

impl Grantee {
    /// With no other group, as in a container: the host's accounts say nothing about those.
    fn credentials(self) -> Credentials {
        let (uid, gid) = match self.who {
            Principal::User(uid) => (uid, Gid(NO_ID)),
            Principal::Group(gid) => (Uid(NO_ID), gid),
        };
        Credentials { capabilities: Capabilities::NONE, ..Credentials::plain(uid, gid) }
    }

    fn gets(self, inode: &InodePerms) -> Perms {
        verdict::allowed(inode, &self.credentials())
    }

    /// What the `covering` grants give it, in any pod or unit.
    fn is_granted(self, covering: &[(&Grant, Perms)]) -> Perms {
        let caller = self.credentials();
        let own = covering.iter().filter(|(grant, _)| grant.names(&caller));
        own.fold(Perms::NONE, |all, &(_, perms)| all | perms)
    }
}

struct CoverageWalk<'a> {
    policy: &'a Policy,
    /// The globs that have matched nothing so far.
    unmatched: Vec<(&'a Grant, &'a Pattern)>,
    names: Rc<[String]>,
    submounts: Vec<PathBuf>,
    files: usize,
    coverage: Coverage,
    warnings: &'a mut Vec<String>,
}

impl CoverageWalk<'_> {
    fn visit(&mut self, fd: BorrowedFd, path: &Path, grantees: &[Grantee]) {
        if let Err(error) = self.examine(fd, path, grantees) {
            self.skip(path, error);
        }
    }

    fn skip(&mut self, path: &Path, error: impl Into<io::Error>) {
        let path = RawName::new(Path::new(".").join(path));
        let why = reason(error);
        self.warnings.push(format!("cannot look into {path}, so it is left out: {why}"));
    }

    fn examine(&mut self, fd: BorrowedFd, path: &Path, grantees: &[Grantee]) -> io::Result<()> {
        if self.submounts.iter().any(|point| point == path) {
            if self.policy.passes_through(path) || self.policy.matches_path(path) {
                let path = RawName::new(path);
                self.coverage.not_covered.push(NotCovered { path, reason: IS_SUBMOUNT });
            }
            return Ok(());
        }
        let disk = file::inode_perms(fd)?;
        let covering: Vec<_> = self.policy.covering(path, &disk).collect();
        self.note_grants(path, &disk, &covering);
        self.note_closed(path, &disk, &covering, grantees);
        if disk.kind != FileKind::Directory {
            return Ok(());
        }

        let is_on_the_way = !covering.is_empty();
        let enter = |&grantee: &Grantee| match grantee.gets(&disk).contains(Perms::EXECUTE) {
            true => Some(grantee),
            false => (grantee.is_granted(&covering) != Perms::NONE)
                .then_some(Grantee { needs_grant: true, ..grantee }),
        };
        let inside: Vec<_> = grantees.iter().filter_map(enter).collect();
        if !is_on_the_way && !inside.iter().any(|grantee| grantee.needs_grant) {
            return Ok(());
        }
        if path.iter().count() >= MAX_DEPTH {
            return Err(io::Error::other("it lies too deep"));
        }
        let names = fs::read_dir(file::magic_link(&fd))?.map(|entry| Ok(entry?.file_name()));
        for name in names.take(MAX_FILES + 1).collect::<io::Result<BTreeSet<_>>>()? {
            self.files += 1;
            match file::open_path_beneath(fd, &name) {
                _ if self.files > MAX_FILES => break,
                Ok(child) => self.visit(child.as_fd(), &path.join(name), &inside),
                Err(errno) => self.skip(&path.join(name), errno),
            }
        }
        Ok(())
    }

    fn note_grants(&mut self, path: &Path, disk: &InodePerms, covering: &[(&Grant, Perms)]) {
        if !self.policy.matches_path(path) {
            return;
        }
        self.unmatched.retain(|(_, glob)| !glob.matches(path));
        let reason = match disk.kind {
            FileKind::Regular if !covering.is_empty() => {
                let position =
                    |(grant, _): &(&Grant, _)| self.names.binary_search(&grant.name).ok();
                let chosen = covering.iter().filter_map(position).collect();
                let grants = GrantNames { all: Rc::clone(&self.names), chosen };
                let path = RawName::new(path);
                let mode = disk.mode.to_string();
                return self.coverage.covered.push(Covered { path, mode, grants });
            }
            FileKind::Regular if disk.links > 1 => "it has more than one hard link",
            FileKind::Regular => "it has no execute bit, so only `access = \"read\"` applies",
            FileKind::Directory => "it is a directory, and a path has to name the files in it",
            FileKind::Symlink => "it is a symlink, and a path has to name what it points to",
            _ => "it is not a regular file",
        };
        self.coverage.not_covered.push(NotCovered { path: RawName::new(path), reason });
    }

    fn note_closed(
        &mut self,
        path: &Path,
        disk: &InodePerms,
        covering: &[(&Grant, Perms)],
        grantees: &[Grantee],
    ) {
        let mut users = Vec::new();
        let mut groups = Vec::new();
        let mut all = Perms::NONE;
        for grantee in
            grantees.iter().filter(|grantee| grantee.needs_grant && disk.kind != FileKind::Symlink)
        {
            let withheld = grantee.gets(disk) - grantee.is_granted(covering);
            all = all | withheld;
            match grantee.who {
                _ if withheld == Perms::NONE => {}
                Principal::User(uid) => users.push(uid),
                Principal::Group(gid) => groups.push(gid),
            }
        }
        if all != Perms::NONE {
            let path = RawName::new(path);
            let mode = disk.mode.to_string();
            let access = all.to_string();
            let directory = disk.kind == FileKind::Directory;
            self.coverage.closed.push(Closed { path, mode, directory, access, users, groups });
        }
    }
}
