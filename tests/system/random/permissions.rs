//! Random trees, policies and callers: each caller gets what the disk and its grants give it.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::fs::{Access, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use serde_json::json;

use super::acl::{self, ACCESS, Acl};
use super::grants::{EXECUTE, Policy, READ, WRITE};
use super::{GIDS, NAMES, UIDS, User, mount, oracle, path_of, pick, walk};
use crate::support::*;

const SOURCE: &str = "source";
const MOUNT: &str = "mnt";
const ORACLE: &str = "oracle";

const CHANGES: usize = 3;
/// For the kernel's cache to expire, after a change in the source.
const TIMEOUT: Duration = Duration::from_secs(20);

pub fn case(random: &mut Rng, story: &mut Vec<String>) {
    plant(random, &scratch(SOURCE), 0);
    let mut policy = Policy::random(random);
    let users = UIDS.map(|uid| User::random(random, uid));
    story.extend([format!("{users:?}\n{policy:?}"), describe_source()]);
    let mount = mount(random, story);
    check(&policy, &users, Duration::ZERO);

    for _ in 0..CHANGES {
        let side = pick(random, &[None, Some(MOUNT), Some(MOUNT), Some(SOURCE)]);
        if let Some(side) = side {
            let change = Change::random(random);
            story.push(format!("in {side}: {change:?}: {:?}", change.make(&scratch(side))));
            story.push(describe_source());
        } else {
            policy = Policy::random(random);
            story.push(format!("reload: {policy:?}"));
            execfs(&["reload"]).exits(0);
        }
        check(&policy, &users, if side == Some(SOURCE) { TIMEOUT } else { Duration::ZERO });
    }
    let user = pick(random, &users);
    oracle::build(&scratch(SOURCE), &scratch(ORACLE), &policy, &user);
    for path in walk(&scratch(SOURCE)).iter().filter(|path| scratch(SOURCE).join(path).is_file()) {
        run(&user, path);
    }
    mount.stop();
}

/// Makes a directory at `directory`, and fills it.
pub fn plant(random: &mut Rng, directory: &Path, depth: u8) {
    fs::create_dir(directory).unwrap();
    for path in NAMES.map(|name| directory.join(name)) {
        let kind = match random.u8(..12) {
            roll if roll + 3 * depth < 5 => {
                plant(random, &path, depth + 1);
                continue;
            }
            0..8 => FileType::RegularFile,
            8 => FileType::Fifo,
            9 => {
                symlink(path_of(random, &["a", "b", ".."]), path).unwrap();
                continue;
            }
            _ => {
                // Often there is no such file, and the name stays free.
                _ = fs::hard_link(scratch(SOURCE).join(path_of(random, &NAMES)), path);
                continue;
            }
        };
        oracle::make(&path, kind);
        protect(random, &path, 0);
    }
    // Were most directories closed, few callers would get as far as a file.
    let open = pick(random, &[0, 0o111]);
    protect(random, directory, open);
}

fn protect(random: &mut Rng, path: &Path, always: u32) {
    lchown(path, Some(pick(random, &UIDS)), Some(pick(random, &GIDS))).unwrap();
    if random.bool() {
        Acl::random(random).write(path, ACCESS).unwrap();
    }
    chmod(path, mode(random) | always);
}

fn mode(random: &mut Rng) -> u32 {
    random.u32(..0o1000) & pick(random, &[0o777, 0o777, 0o770, 0o707, 0o700, 0o666])
}

pub fn describe_source() -> String {
    let line = |path: PathBuf| {
        let real = scratch(SOURCE).join(&path);
        let inode = real.symlink_metadata().unwrap();
        let rest = real.read_link().map_or_else(|_| format!("{:?}", Acl::read(&real)), debug);
        let (mode, links, uid, gid) = (inode.mode(), inode.nlink(), inode.uid(), inode.gid());
        format!("    {mode:06o} {links} {uid}:{gid} {path:?} {rest}")
    };
    walk(&scratch(SOURCE)).into_iter().map(line).collect::<Vec<_>>().join("\n")
}

fn debug(value: impl std::fmt::Debug) -> String {
    format!("{value:?}")
}

/// The paths in the source, but for symlinks: these may lead out of it.
fn inodes() -> Vec<PathBuf> {
    let source = scratch(SOURCE);
    walk(&source).into_iter().filter(|path| !source.join(path).is_symlink()).collect()
}

#[derive(Debug)]
enum Change {
    Rename(PathBuf, PathBuf, RenameFlags),
    Link(PathBuf, PathBuf),
    Unlink(PathBuf),
    Chmod(PathBuf, Mode),
    Chown(PathBuf, u32, u32),
    SetAcl(PathBuf, Acl),
}

impl Change {
    fn random(random: &mut Rng) -> Self {
        let inodes = inodes();
        let path = pick(random, &inodes);
        let directories: Vec<_> =
            inodes.iter().filter(|path| scratch(SOURCE).join(path).is_dir()).collect();
        let place = pick(random, &directories).join(pick(random, &NAMES));
        match random.u8(..9) {
            0 | 1 => Self::Rename(path, place, RenameFlags::empty()),
            2 => Self::Rename(path, place, RenameFlags::EXCHANGE),
            3 => Self::Link(path, place),
            4 => Self::Unlink(path),
            5 | 6 => Self::Chmod(path, mode(random).into()),
            7 => Self::Chown(path, pick(random, &UIDS), pick(random, &GIDS)),
            _ => Self::SetAcl(path, Acl::random(random)),
        }
    }

    /// A change that the kernel refuses is as good a test as any.
    fn make(&self, root: &Path) -> Result<(), Errno> {
        match self {
            Self::Rename(from, to, flags) => {
                rustix::fs::renameat_with(CWD, root.join(from), CWD, root.join(to), *flags)
            }
            Self::Link(from, to) => rustix::fs::link(root.join(from), root.join(to)),
            Self::Unlink(path) => rustix::fs::unlink(root.join(path)),
            Self::Chmod(path, mode) => rustix::fs::chmod(root.join(path), *mode),
            Self::Chown(path, uid, gid) => {
                lchown(root.join(path), Some(*uid), Some(*gid)).map_err(errno)
            }
            Self::SetAcl(path, acl) => acl.write(&root.join(path), ACCESS),
        }
    }
}

fn check(policy: &Policy, users: &[User], timeout: Duration) {
    let deadline = Instant::now() + timeout;
    for user in users {
        let (judge, owned) = match policy.applies_to(user) {
            true => (ORACLE, oracle::build(&scratch(SOURCE), &scratch(ORACLE), policy, user)),
            false => (SOURCE, Vec::new()),
        };
        while let Some(wrong) =
            by_path(user, judge, &owned).or_else(|| by_inode(user, judge, &owned))
        {
            assert!(Instant::now() < deadline, "{user:?} {wrong}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// A caller gets what `judge` gives it. If that is the source, it also sees the same modes and ACLs.
fn by_path(user: &User, judge: &str, owned: &[PathBuf]) -> Option<String> {
    let answers = |path: PathBuf, has_true_access: bool| {
        let access = |bits| rustix::fs::access(&path, Access::from_bits_retain(bits));
        let open = |flags| {
            rustix::fs::open(&path, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
                .map(drop)
        };
        let may = has_true_access
            .then(|| [READ, WRITE, EXECUTE, READ | WRITE, READ | EXECUTE].map(access));
        let shown = (judge == SOURCE).then(|| {
            let inode = path.symlink_metadata().map_err(errno)?;
            let acl =
                (!inode.is_symlink() && acl::is_shown(&inode, user)).then(|| Acl::read(&path));
            Ok::<_, Errno>((inode.mode(), acl))
        });
        (may, open(OFlags::RDONLY), open(OFlags::RDWR).is_ok(), shown)
    };
    let is_owned = |path: &Path| {
        let target = scratch(SOURCE).join(path).canonicalize().ok();
        owned.iter().any(|owned| Some(scratch(SOURCE).join(owned)) == target)
    };
    let paths: Vec<_> =
        walk(&scratch(SOURCE)).into_iter().map(|path| (!is_owned(&path), path)).collect();
    user.does(|| {
        paths.iter().find_map(|(has_true_access, path)| {
            let [got, due] =
                [MOUNT, judge].map(|root| answers(scratch(root).join(path), *has_true_access));
            (got != due).then(|| format!("at {path:?} gets\n{got:?}, but in {judge}\n{due:?}"))
        })
    })
}

/// The same for a caller that is handed a descriptor, and so passes no directory.
fn by_inode(user: &User, judge: &str, owned: &[PathBuf]) -> Option<String> {
    let mut held = Vec::new();
    for path in inodes() {
        let inode = scratch(SOURCE).join(&path).metadata().unwrap();
        // A descriptor does not say which of several links it stands for.
        if judge == SOURCE || ((inode.is_dir() || inode.nlink() == 1) && !owned.contains(&path)) {
            let [shown, due] = [MOUNT, judge].map(|root| oracle::hold(&scratch(root).join(&path)));
            let Ok(shown) = shown else { return Some(format!("cannot find {path:?}")) };
            held.push(([shown, due.unwrap()], path));
        }
    }
    user.does(|| {
        held.iter().find_map(|(inodes, path)| {
            let [has, due] = inodes.each_ref().map(oracle::bits);
            (has != due).then(|| format!("has {has} on {path:?}, but {due} in {judge}"))
        })
    })
}

/// A real execve ends as it does on the oracle, and as `why` predicts.
fn run(user: &User, path: &Path) {
    let shown = scratch(MOUNT).join(path);
    let run = |path: &Path| user.does(|| exec(path).map(|status| status.success()));
    let end = run(&shown);
    assert_eq!(end, run(&scratch(ORACLE).join(path)), "{user:?} runs {path:?}");

    let mut why = Command::new(binary());
    let mut caller = user.does(|| Command::new("sleep").arg("600").spawn().unwrap());
    why.args(["why", "--json", &format!("--pid={}", caller.id())]).arg(shown);
    let verdict = finish(&mut why).json();
    caller.kill().unwrap();
    caller.wait().unwrap();
    let said = json!([verdict["errno"], verdict["cause"] == "ok"]);
    let seen = json!([end.err().map(errno_name), end == Ok(true)]);
    assert_eq!(said, seen, "{user:?} runs {path:?}, and why says {verdict}");
}
