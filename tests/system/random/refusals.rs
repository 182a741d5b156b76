//! Random operations by random callers. Each that the kernel refuses has its `denied` line, and no
//! other has one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::grants::Policy;
use super::permissions::{describe_source, plant};
use super::{NAMES, UIDS, User, mount, path_of, pick, walk};
use crate::support::*;

/// Few enough that no user's lines are folded with others.
const OPERATIONS: usize = 60;

#[derive(Clone, Debug)]
enum Operation {
    Open(OFlags),
    MakeDirectory,
    Symlink,
    Rename(PathBuf, RenameFlags),
    Unlink,
    RemoveDirectory,
}

impl Operation {
    fn random(random: &mut Rng) -> Self {
        let create = OFlags::WRONLY | OFlags::CREATE;
        let flags = [OFlags::RDONLY, OFlags::RDONLY, OFlags::RDWR, OFlags::TRUNC, create];
        let how = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
        match random.u8(..10) {
            0..5 => Self::Open(pick(random, &flags)),
            5 => pick(random, &[Self::MakeDirectory, Self::Symlink]),
            6 | 7 => Self::Rename(path_of(random, &NAMES), pick(random, &how)),
            _ => pick(random, &[Self::Unlink, Self::RemoveDirectory]),
        }
    }

    /// Each of the two paths is spelt with what comes before and after it.
    fn apply(&self, path: &Path, spellings: [(&Path, &str); 2]) -> Result<(), Errno> {
        let spell =
            |(root, end): (&Path, &str), path| format!("{}{end}", root.join(path).display());
        let path = spell(spellings[0], path);
        match self {
            Self::Open(flags) => {
                rustix::fs::open(path, *flags | OFlags::NONBLOCK, Mode::from(0o644)).map(drop)
            }
            Self::MakeDirectory => rustix::fs::mkdir(path, Mode::from(0o755)),
            Self::Symlink => rustix::fs::symlink("absent/file", path),
            Self::Rename(to, flags) => {
                rustix::fs::renameat_with(CWD, path, CWD, spell(spellings[1], to), *flags)
            }
            Self::Unlink => rustix::fs::unlink(path),
            Self::RemoveDirectory => rustix::fs::rmdir(path),
        }
    }

    /// An open may be logged as either of two, by what lies at its path.
    fn kind(&self) -> &'static str {
        match self {
            Self::Open(OFlags::RDONLY) => "read or list",
            Self::Open(_) | Self::MakeDirectory | Self::Symlink => "write or create",
            Self::Rename(..) => "rename",
            Self::Unlink | Self::RemoveDirectory => "delete",
        }
    }
}

pub fn case(random: &mut Rng, story: &mut Vec<String>) {
    plant(random, &scratch("source"), 0);
    // Through a symlink, a line has another path than the call. A hard link behind a closed
    // directory is refused at its lookup, which has no line.
    sh("find source -type l -delete; find source ! -type d -links +1 -delete");
    let policy = Policy::random(random);
    let users = UIDS.map(|uid| User::random(random, uid));
    story.extend([format!("{users:?}\n{policy:?}"), describe_source()]);
    let mut mount = mount(random, story);

    sh("mkdir bind read-only; mount --bind mnt bind; mount --bind -o ro mnt read-only");
    let roots = [
        scratch("mnt"),
        scratch("mnt"),
        "mnt".into(),
        "mnt".into(),
        "bind".into(),
        "read-only".into(),
    ];

    let mut refused = BTreeMap::<_, u64>::new();
    for _ in 0..OPERATIONS {
        let (user, operation) = (pick(random, &users), Operation::random(random));
        let known = pick(random, &walk(&scratch("source")));
        let path = match known.as_os_str().is_empty() || random.u8(..4) == 0 {
            true => known.join(pick(random, &NAMES)),
            false => known,
        };
        let spellings = [(); 2].map(|()| {
            (roots[random.usize(..roots.len())].as_path(), pick(random, &["", "", "", "", "/"]))
        });
        let result = user.does(|| operation.apply(&path, spellings));
        story.push(format!("uid {}: {operation:?} {path:?} {spellings:?}: {result:?}", user.uid));
        if result == Err(Errno::ACCESS) {
            *refused.entry((user.uid, operation.kind().to_owned(), path)).or_default() += 1;
        }
    }
    sh("umount bind read-only; rmdir bind read-only");
    assert!(mount.end(rustix::process::Signal::TERM).success());

    let mut logged = BTreeMap::<_, u64>::new();
    for line in mount.events("denied") {
        let operation = line["operation"].as_str().unwrap();
        let kinds = ["read or list", "write or create", "rename", "delete"];
        let kind = kinds.into_iter().find(|kind| kind.contains(operation)).unwrap();
        let (uid, path) = (line["uid"].as_u64().unwrap() as u32, line["path"].as_str().unwrap());
        assert_eq!(line["errno"], "EACCES", "{line}");
        *logged.entry((uid, kind.to_owned(), path.into())).or_default() +=
            line["count"].as_u64().unwrap();
    }
    let only_in = |one: &BTreeMap<_, u64>, other: &BTreeMap<_, u64>| -> Vec<_> {
        one.iter()
            .filter(|(key, count)| other.get(*key) != Some(count))
            .map(|entry| format!("{entry:?}"))
            .collect()
    };
    assert!(
        logged == refused,
        "refused: {:?}\nlogged: {:?}",
        only_in(&refused, &logged),
        only_in(&logged, &refused)
    );
}
