//! What a grant gives, what it does not, and that none of it reaches the disk.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use rustix::process::{Signal, Uid};

use crate::support::*;

suite! {
    [Root] two_users_at_once_get_their_own_verdicts, a_private_directory_keeps_its_secrets,
        a_grant_gives_no_write, a_second_link_ends_a_grant, a_rename_moves_what_is_covered,
        a_change_through_the_mount_holds_for_the_very_next_call,
        a_gained_grant_holds_for_the_next_exec,
        a_reload_holds_for_the_next_exec, a_bad_reload_changes_nothing, sighup_reloads,
        a_read_grant_gives_no_execute;
    [Root, Tool("setfacl"), Tool("getfattr")] the_disk_stays_as_it_was,
        the_disks_own_acl_holds, a_default_acl_is_often_enough;
}

const REFUSED: Result<bool, Errno> = Err(Errno::ACCESS);

fn open_as(uid: u32, path: &str, flags: OFlags) -> Result<(), Errno> {
    as_user(uid, || rustix::fs::open(path, flags | OFlags::NONBLOCK, Mode::empty()).map(drop))
}

/// The kernel skips the ACL if the group has no bit, so a stale 0700 would refuse the caller.
fn a_gained_grant_holds_for_the_next_exec() {
    put("source/a/driver", 0o700, program());
    let mount = Mount::beside(&[]);
    let run = || exec_as(NOBODY, "mnt/a/driver");
    let count = rounds(150);
    for _ in 0..count {
        fs::hard_link("mnt/a/driver", "mnt/a/.link").unwrap();
        assert_eq!(run(), REFUSED);
        fs::remove_file("mnt/a/.link").unwrap();
        assert_eq!(run(), Ok(true), "after an unlink");
        fs::rename("mnt/a", "mnt/.a").unwrap();
        fs::metadata("mnt/.a/driver").unwrap();
        fs::rename("mnt/.a", "mnt/a").unwrap();
        assert_eq!(run(), Ok(true), "after a rename");
    }
    assert_eq!(mount.stop().len(), 3 * count);
}

fn two_users_at_once_get_their_own_verdicts() {
    put(scratch("source").join(DRIVER), 0o550, program());
    let mount = Mount::beside(&[]);
    let driver = mount.path(DRIVER);
    let refusals = meanwhile(
        || assert_eq!(exec_as(STRANGER, &driver), REFUSED),
        || {
            as_user(NOBODY, || {
                (0..rounds(20_000)).for_each(|_| assert!(exec(&driver).unwrap().success()))
            });
            mount.status()["counters"]["outcomes"]["failed"].as_u64().unwrap() as usize
        },
    );
    let rest = rounds(20_000).saturating_sub(refusals);
    meanwhile(
        || assert_eq!(exec_as(NOBODY, &driver), Ok(true)),
        || {
            as_user(STRANGER, || {
                (0..rest).for_each(|_| assert_eq!(exec(&driver), Err(Errno::ACCESS)))
            })
        },
    );
}

fn a_private_directory_keeps_its_secrets() {
    put("source/rook/driver", 0o700, SCRIPT);
    put("source/rook/secret", 0o600, "key");
    sh("mkfifo -m 600 source/rook/fifo; chmod 750 source/rook");
    let _mount = Mount::beside(&[]);
    assert_eq!(exec_as(NOBODY, "mnt/rook/driver"), Ok(true));
    assert_eq!(open_as(NOBODY, "mnt/rook/secret", OFlags::RDONLY), Err(Errno::ACCESS));
    assert_eq!(open_as(NOBODY, "mnt/rook/fifo", OFlags::RDONLY), Err(Errno::ACCESS));
    assert_eq!(exec_as(STRANGER, "mnt/rook/driver"), REFUSED);
    // The kernel's copy of the mode has a group bit, which must neither show nor let the group in.
    assert_eq!(fs::metadata("mnt/rook/driver").unwrap().mode() & 0o777, 0o700);
    assert_eq!(as_ids(STRANGER, 0, &[], || exec("mnt/rook/driver")), Err(Errno::ACCESS));
}

fn a_grant_gives_no_write() {
    put("source/a/driver", 0o770, SCRIPT);
    chmod("source/a", 0o770);
    let _mount = Mount::beside(&[]);
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
    assert_eq!(open_as(NOBODY, "mnt/a/driver", OFlags::WRONLY), Err(Errno::ACCESS));
    assert_eq!(open_as(NOBODY, "mnt/a/new", OFlags::CREATE), Err(Errno::ACCESS));
    assert_eq!(as_user(NOBODY, || rustix::fs::unlink("mnt/a/driver")), Err(Errno::ACCESS));
}

fn a_second_link_ends_a_grant() {
    put("source/a/driver", 0o550, SCRIPT);
    let _mount = Mount::beside(&[]);
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
    fs::hard_link("mnt/a/driver", "mnt/a/.twin").unwrap();
    assert_eq!([exec_as(NOBODY, "mnt/a/driver"), exec_as(NOBODY, "mnt/a/.twin")], [REFUSED; 2]);
    fs::remove_file("mnt/a/.twin").unwrap();
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
    sh("mkdir source/.unwatched; ln source/a/driver source/.unwatched/twin");
    assert_eq!(exec_as(NOBODY, "mnt/.unwatched/twin"), REFUSED);
}

fn a_rename_moves_what_is_covered() {
    put("source/a/driver", 0o550, SCRIPT);
    let _mount = Mount::granting(&["a/driver"]);
    for (from, to, path) in [("a/driver", "a/other", "a/other"), ("a", "b", "b/driver")] {
        let [from, to, path] = [from, to, path].map(|name| scratch("mnt").join(name));
        assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
        fs::rename(&from, &to).unwrap();
        assert_eq!(exec_as(NOBODY, &path), REFUSED);
        fs::rename(&to, &from).unwrap();
    }
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
}

fn a_change_through_the_mount_holds_for_the_very_next_call() {
    put("source/a/driver", 0o700, SCRIPT);
    put("source/a/own", 0o600, "");
    sh("chown 65534 source/a/own");
    let _mount = Mount::beside(&[]);
    let may = |path, access| {
        rustix::thread::set_thread_res_uid(None, Uid::from_raw(NOBODY), None).unwrap();
        let verdict = rustix::fs::accessat(CWD, path, access, AtFlags::EACCESS);
        rustix::thread::set_thread_res_uid(None, Uid::ROOT, None).unwrap();
        verdict.is_ok()
    };
    // Version 2, and entries for the owner, uid 5, the group, the mask and others.
    let acl = |owner: u32| {
        [2, 1 | owner << 16, !0, 2 | 1 << 16, 5, 4, !0, 16 | 1 << 16, !0, 32, !0]
            .map(u32::to_le_bytes)
            .concat()
    };
    for _ in 0..rounds(2000) {
        for (from, to, allowed) in
            [("mnt/a/driver", "mnt/a/.new", false), ("mnt/a/.new", "mnt/a/driver", true)]
        {
            fs::rename(from, to).unwrap();
            assert_eq!(may(to, Access::EXEC_OK), allowed);
            let acl = acl(if allowed { 4 } else { 0 });
            rustix::fs::setxattr("mnt/a/own", "system.posix_acl_access", &acl, XattrFlags::empty())
                .unwrap();
            assert_eq!(may("mnt/a/own", Access::READ_OK), allowed);
        }
    }
}

fn a_reload_holds_for_the_next_exec() {
    put(scratch("source").join(DRIVER), 0o700, SCRIPT);
    let mount = Mount::granting(&[]);
    let _keeps_the_inode_cached = File::open(mount.path(DRIVER)).unwrap();
    let check_as_group =
        || assert_eq!(as_ids(STRANGER, 0, &[], || exec(mount.path(DRIVER))), Err(Errno::ACCESS));
    meanwhile(check_as_group, || {
        for _ in 0..rounds(40) {
            assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), REFUSED);
            mount.reload_granting(&[DRIVER]);
            assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
            mount.reload_granting(&[]);
        }
    });
}

fn a_bad_reload_changes_nothing() {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    let mount = Mount::granting(&[DRIVER]);
    put("policy.toml", 0o644, "grnat = 1");
    execfs(&["reload"]).exits(2).says("policy.toml:1").says("old policy stays");
    put("policy.toml", 0o666, "");
    execfs(&["reload"]).exits(2).says("writable by others");
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    assert!(mount.wait_for(2, "reload").iter().all(|line| line["error"].is_string()));

    put("policy.toml", 0o644, "passthrough = false");
    execfs(&["reload"]).exits(0).says("`passthrough` takes effect only after a restart");
    assert!(mount.status()["config_error"].is_null());
}

fn sighup_reloads() {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    let mount = Mount::granting(&[]);
    grant(&[DRIVER]);
    mount.signal(Signal::HUP);
    assert_eq!(mount.wait_for(1, "reload")[0]["grants"], 1);
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
}

fn a_read_grant_gives_no_execute() {
    put("source/a/settings", 0o600, "");
    put("source/a/driver", 0o700, SCRIPT);
    put(
        scratch("policy.toml"),
        0o644,
        "[[grant]]\nname = 'r'\ngroups = [77]\npaths = 'a/*'\naccess = 'read'",
    );
    let _mount = Mount::beside(&["--config", "policy.toml"]);
    assert!(as_ids(STRANGER, STRANGER, &[77], || File::open("mnt/a/settings")).is_ok());
    assert_eq!(as_ids(STRANGER, STRANGER, &[77], || exec("mnt/a/driver")), Err(Errno::ACCESS));
    assert_eq!(open_as(STRANGER, "mnt/a/settings", OFlags::RDONLY), Err(Errno::ACCESS));
}

fn the_disk_stays_as_it_was() {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    put("source/rook/driver", 0o700, program());
    sh("chmod 750 source/rook; setfattr -n user.note -v kept source/rook/driver");
    let describe =
        || sh("find source -printf '%p %m %U %G %C@ %T@\\n'; getfattr -R -d -m - source");
    let before = describe();
    let mount = Mount::in_place(&[]);
    assert_eq!(
        [DRIVER, "rook/driver"].map(|path| exec_as(NOBODY, mount.path(path))),
        [Ok(true); 2]
    );
    let shows_grant = || sh("getfacl -n source/rook/driver").contains("user:65534:r-x");
    assert!(as_user(NOBODY, shows_grant) && !shows_grant());
    mount.stop();
    assert_eq!(describe(), before);
}

fn the_disks_own_acl_holds() {
    put("source/a/allowed", 0o700, SCRIPT);
    put("source/a/masked", 0o700, SCRIPT);
    sh("setfacl -m u:1234:rx source/a/allowed; setfacl -m u:1234:rx,m::r source/a/masked");
    let _mount = Mount::beside(&[]);
    assert_eq!(["mnt/a/allowed", "mnt/a/masked"].map(|path| exec_as(NOBODY, path)), [Ok(true); 2]);
    assert_eq!(
        ["mnt/a/allowed", "mnt/a/masked"].map(|path| exec_as(STRANGER, path)),
        [Ok(true), REFUSED]
    );
}

/// What the README says of doing without execfs.
fn a_default_acl_is_often_enough() {
    sh("mkdir -p plugins/a; setfacl -R -m u:65534:rX -m d:u:65534:rx plugins; cd plugins/a
        for mode in 550 700; do cp /bin/true .new; chmod $mode .new; mv .new $mode; done
        echo >settings; chmod 640 settings");
    assert_eq!(
        ["plugins/a/550", "plugins/a/700"].map(|path| exec_as(NOBODY, path)),
        [Ok(true), REFUSED]
    );
    assert_eq!(open_as(NOBODY, "plugins/a/settings", OFlags::RDONLY), Ok(()));
}
