//! Failures that come from around the file: its filesystem, its directory, or the caller's root.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, LockOwner, OpenFlags,
    ReplyAttr, ReplyData, ReplyEntry, ReplyOpen, Request, SessionACL,
};

use super::attempt::{fails, starts, through};
use super::cases::source;
use crate::doctor::{finds, mentions};
use crate::support::consumer::StandIn;
use crate::support::*;

/// A name, its mode, and which uids the server lets open it.
type ServedFile = (&'static str, u16, fn(u32) -> bool);

const FILES: [ServedFile; 4] = [
    ("lenient", 0o700, |_| true),
    ("strict", 0o755, |uid| uid == 0),
    ("sealed", 0o755, |_| false),
    ("plain", 0o644, |_| true),
];

/// A FUSE filesystem without `default_permissions`. Its inode 2 is the first of [`FILES`].
struct Server;

fn attributes(ino: INodeNo) -> FileAttr {
    let file = FILES.get(ino.0.wrapping_sub(2) as usize);
    FileAttr {
        ino,
        size: SCRIPT.len() as u64,
        blocks: 1,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: file.map_or(FileType::Directory, |_| FileType::RegularFile),
        perm: file.map_or(0o755, |it| it.1),
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        flags: 0,
        blksize: 512,
    }
}

impl fuser::Filesystem for Server {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match FILES.iter().position(|it| name == it.0).map(|index| INodeNo(index as u64 + 2)) {
            Some(ino) => reply.entry(&Duration::ZERO, &attributes(ino), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &attributes(ino));
    }

    fn open(&self, request: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        match FILES[ino.0 as usize - 2].2(request.uid().unwrap()) {
            true => reply.opened(FileHandle(0), FopenFlags::empty()),
            false => reply.error(Errno::EACCES),
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        _: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        reply.data(SCRIPT.as_bytes().get(offset as usize..).unwrap_or_default());
    }
}

fn serve(directory: &str, acl: SessionACL) {
    std::fs::create_dir(directory).unwrap();
    let mut config = fuser::Config::default();
    config.acl = acl;
    std::mem::forget(fuser::spawn_mount(Server, scratch(directory), &config).unwrap());
}

pub fn a_filesystem_that_decides_for_itself() {
    let refused = |path| fails(path, "no-permission", "EACCES");
    serve("private", SessionACL::Owner);
    mentions(&refused("lenient").make(&scratch("private")), "remedy", "allow_other");
    starts("lenient", "ok").by(0).make(&scratch("private"));

    serve("source", SessionACL::All);
    starts("lenient", "ok").make(&source(""));
    mentions(&refused("strict").make(&source("")), "detail", "decides for itself");
    fails("plain", "not-executable", "EACCES").make(&source(""));

    // Through the mount, the server sees only the daemon.
    let lines = through(Mount::beside(&[]), &[starts("strict", "ok"), refused("sealed")]);
    mentions(&lines[1], "detail", "decides for itself");
    assert_eq!(lines[1]["grantable"], false);
}

pub fn a_symlink_that_only_the_host_can_follow() {
    put(scratch("opt/real"), 0o755, SCRIPT);
    sh("mkdir -p source/a empty");
    symlink(scratch("opt/real"), source("a/absolute")).unwrap();
    symlink("../../opt/real", source("a/relative")).unwrap();
    symlink(scratch("opt/absent"), source("a/broken")).unwrap();
    let jailed = |path| fails(path, "missing-directory", "ENOENT").jailed("empty");
    let attempts = [jailed("a/absolute"), jailed("a/relative"), jailed("a/broken")];
    let lines = through(Mount::beside(&[]), &attempts);
    let is_named = |it: &serde_json::Value| it.to_string().contains("exists on the host");
    assert_eq!(lines.iter().map(is_named).collect::<Vec<_>>(), [true, true, false]);

    sh("mkdir unmounted");
    assert!(is_named(&jailed("a/relative").jailed("unmounted").make(&source(""))));
}

pub fn an_installer_that_cannot_write() {
    let installs = || {
        let mut installer = Command::new("setpriv");
        installer.args(["--bounding-set=-all", "--inh-caps=-all", "touch"]).arg(source(DRIVER));
        let has_installed = finish(&mut installer).code == Some(0);
        _ = std::fs::remove_file(source(DRIVER));
        has_installed
    };
    sh("mkdir -p source/nodeagent~uds");
    let _manager = StandIn::manager("source");
    for (owner, mode) in [("0", "755"), ("7", "777"), ("7:0", "775"), ("7:7", "775")] {
        sh(&format!("chown {owner} source/*; chmod {mode} source/*"));
        let verdict = fails(DRIVER, "missing-file", "ENOENT").make(&source(""));
        let [finding] = finds(&[], ["missing-file"]);
        for said in [verdict, finding] {
            assert_eq!(said.to_string().contains("`chown root "), !installs(), "{said}");
        }
    }
    let lines = through(Mount::beside(&[]), &[fails(DRIVER, "missing-file", "ENOENT")]);
    mentions(&lines[0], "remedy", "`chown root nodeagent~uds`");
    put(source("nodeagent~uds/flexvol"), 0o755, SCRIPT);
    finds(&[], ["misnamed-driver"]);
    sh("chown root source/*");
    assert!(installs());
}

pub fn a_mode_that_chmod_cannot_change() {
    serve("source", SessionACL::All);
    assert_ne!(finish(Command::new("chmod").args(["+x", "source/plain"])).code, Some(0));
    let attempt = fails("plain", "not-executable", "EACCES");
    let bare = attempt.make(&source(""));
    for said in [bare, through(Mount::beside(&[]), &[attempt]).remove(0)] {
        mentions(&said, "remedy", "mount options");
        assert!(!said.to_string().contains("chmod +x"), "{said}");
    }
}

/// `unshare --map-root-user` maps only the caller's own uid and gid.
pub fn capabilities_in_a_user_namespace_count_for_mapped_files() {
    let files = [
        ("a/unreadable", 0o100, "1234:1234", "ok"),
        ("a/refused", 0o010, "1234:1234", "ok"),
        ("a/other-group", 0o100, "1234:0", "unreadable-script"),
        ("a/other-owner", 0o700, "0:1234", "no-permission"),
    ];
    for (path, mode, owner, _) in files {
        put(source(path), mode, SCRIPT);
        sh(&format!("chown {owner} source/{path}"));
    }
    let mount = Mount::beside(&[]);
    for (number, (path, _, _, cause)) in files.into_iter().enumerate() {
        let mut command = Command::new("unshare");
        let end =
            as_user(STRANGER, || finish(command.arg("--map-root-user").arg(mount.path(path))));
        assert_eq!(end.code == Some(0), cause == "ok", "{path}: {end:?}");
        assert_eq!(mount.wait_for(number + 1, "exec")[number]["cause"], cause, "{path}");
    }
    assert_eq!(mount.stop().len(), files.len());
}

pub fn a_program_that_loses_its_privileges_says_so() {
    let files = [
        ("a/setuid", 0o4755, STRANGER, Some("setuid")),
        ("a/setgid", 0o2755, STRANGER, Some("setgid")),
        ("a/capable", 0o755, STRANGER, Some("file capabilities")),
        ("a/setuid", 0o4755, 0, None),
        ("a/capable", 0o755, 0, None),
        ("a/script", 0o4755, STRANGER, None),
    ];
    for (path, mode, ..) in files {
        put(source(path), mode, if path == "a/script" { SCRIPT.into() } else { program() });
    }
    sh("setcap cap_net_raw+ep source/a/capable");
    let mount = Mount::beside(&[]);
    for (number, (path, _, uid, lost)) in files.into_iter().enumerate() {
        assert_eq!(exec_as(uid, mount.path(path)), Ok(true));
        let line = mount.wait_for(number + 1, "exec").remove(number);
        let path = format!("mnt/{path}");
        let why = execfs(&["why", "--json", "--user", &uid.to_string(), &path]).exits(0).json();
        for said in [line, why] {
            assert_eq!(said["cause"], "ok");
            match lost {
                Some(privileges) => mentions(&said, "detail", privileges),
                None => assert!(said["detail"].is_null(), "{said}"),
            }
        }
    }
    execfs(&["log"]).exits(0).says("setuid");
}
