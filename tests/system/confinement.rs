//! The daemon is root, and lends that to nobody.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::process::Command;

use rustix::fs::{CWD, RenameFlags, XattrFlags};
use rustix::io::Errno;

use crate::support::*;

suite! {
    [Root] swapped_symlinks_lead_nowhere, a_directory_moved_out_is_left_behind, setuid_gives_nothing,
        a_device_gives_nothing, no_capability_is_borrowed;
    [Root, Tool("setcap")] a_file_capability_gives_nothing;
    [Root, Tool("mkfs.ext4")] reserved_blocks_are_not_borrowed;
}

fn swapped_symlinks_lead_nowhere() {
    put("outside/file", 0o600, "secret");
    put("source/own/dir/file", 0o666, "harmless");
    symlink(scratch("outside"), "source/own/link").unwrap();
    symlink(scratch("outside/file"), "source/own/dir/link").unwrap();
    sh("chmod 700 outside; chown -hR 1234:1234 source/own");
    let describe = || sh("find outside -printf '%p %m %U %G %s %C@\\n'");
    let before = describe();

    let exchange = |a, b| _ = rustix::fs::renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE);
    let swap = || {
        as_user(STRANGER, || {
            for _ in 0..100 {
                exchange("source/own/dir", "source/own/link");
                exchange("source/own/dir/file", "source/own/dir/link");
            }
        });
    };
    let reach = || {
        let mut reads = 0;
        for round in 0..rounds(2000) {
            // Unable to enter `outside`, this user can only get there with the daemon's help.
            if let Ok(contents) = fs::read("mnt/own/dir/file") {
                assert_ne!(contents, b"secret");
                reads += 1;
            }
            _ = File::options()
                .append(true)
                .open("mnt/own/dir/file")
                .and_then(|mut file| file.write(b"x"));
            _ = lchown("mnt/own/dir/file", None, Some(STRANGER));
            _ = rustix::fs::chmod("mnt/own/dir/file", 0o666.into());
            // Enough new nodes that the old ones have to be found again by name.
            _ = File::create(format!("mnt/own/dir/{}", round % 400));
        }
        reads
    };
    for options in [&[][..], &["--no-passthrough"]] {
        let mount = Mount::beside(options);
        meanwhile(swap, || wait_until("a read to get through", || as_user(STRANGER, reach) > 0));
        assert_eq!(describe(), before);
        mount.stop();
    }
}

fn a_directory_moved_out_is_left_behind() {
    fs::create_dir_all("source/dir").unwrap();
    let _mount = Mount::beside(&[]);
    let dir = File::open("mnt/dir").unwrap();
    fs::rename("source/dir", "outside").unwrap();
    put("outside/secret", 0o644, "");
    let open = |name, flags| rustix::fs::openat(&dir, name, flags, 0o644.into()).err();
    assert_eq!(
        [open("secret", rustix::fs::OFlags::RDONLY), open("new", rustix::fs::OFlags::CREATE)],
        [Some(Errno::STALE); 2]
    );
}

fn setuid_gives_nothing() {
    put("source/a/id", 0o6550, fs::read("/usr/bin/id").unwrap());
    let _mount = Mount::beside(&[]);
    assert_eq!(as_user(NOBODY, || sh("mnt/a/id -u; mnt/a/id -g")), "65534\n65534\n");
}

fn a_file_capability_gives_nothing() {
    put("source/a/cat", 0o550, fs::read("/bin/cat").unwrap());
    sh("setcap cap_dac_override+ep source/a/cat");
    let _mount = Mount::beside(&[]);
    assert!(
        as_user(NOBODY, || sh("mnt/a/cat /proc/self/status")).contains("CapEff:\t0000000000000000")
    );
}

fn a_device_gives_nothing() {
    sh("mkdir source; mknod -m 666 source/zero c 1 5");
    let _mount = Mount::beside(&[]);
    assert_eq!(File::open("mnt/zero").map_err(errno).err(), Some(Errno::ACCESS));
}

/// Each attempt must end as it does on a plain directory, and leave the same behind.
fn no_capability_is_borrowed() {
    let attempts = [
        "mknod own/device c 1 5",
        "chown 0 own/file",
        "chgrp 0 own/file",
        "chmod 2755 own/foreign-group",
        "chmod 666 roots",
        "touch -d 2001-01-01 roots",
        "rm -f sticky/roots",
        "echo x >>setuid",
        "truncate -s 0 setgid",
        "cp --no-preserve=all /bin/true shared/new; chmod 2755 shared/new",
        "ln roots own/link",
    ];
    let prepare = "mkdir -p own; mkdir -m 1777 sticky; mkdir -m 2777 shared; touch own/file own/foreign-group roots sticky/roots
        echo >setuid; echo >setgid; chmod 4777 setuid; chmod 2777 setgid; chown -R 1234 own; chgrp 1234 own/file";
    sh(&format!("for side in source plain; do mkdir $side; (cd $side; {prepare}); done"));
    for options in [&[][..], &["--no-passthrough"]] {
        let mount = Mount::beside(options);
        // The second is root in a user namespace of its own, which counts for nothing here.
        for shell in [&["sh"][..], &["unshare", "--map-root-user", "sh"]] {
            for attempt in attempts {
                let outcome = |side: &str, disk: &str| {
                    let end = as_user(STRANGER, || {
                        finish(
                            Command::new(shell[0])
                                .args(&shell[1..])
                                .args(["-ec", attempt])
                                .current_dir(side),
                        )
                    });
                    (end.code, sh(&format!("cd {disk}; find . -printf '%p %y %m %U %G\\n' | sort")))
                };
                assert_eq!(
                    outcome("mnt", "source"),
                    outcome("plain", "plain"),
                    "{shell:?} {attempt}"
                );
            }
        }
        rustix::fs::setxattr("source/own/file", "trusted.note", b"x", XattrFlags::empty()).unwrap();
        as_user(STRANGER, || {
            assert_eq!(rustix::fs::listxattr("mnt/own/file", &mut [0u8; 64][..]), Ok(0));
            for name in ["trusted.note", "security.capability", "security.other"] {
                let set = |path| rustix::fs::setxattr(path, name, &[0; 20], XattrFlags::empty());
                assert_eq!(set("mnt/own/file"), set("plain/own/file"), "{name}");
            }
        });
        mount.stop();
    }
}

fn reserved_blocks_are_not_borrowed() {
    sh(
        "truncate -s 16M image; mkfs.ext4 -q -m 50 image; mkdir source; mount -o loop image source; chmod 777 source",
    );
    let fill = |path: &str| {
        put("source/roots", 0o666, "");
        as_user(STRANGER, || {
            let mut file = File::options().append(true).create(true).open(path).unwrap();
            assert_eq!(
                std::iter::repeat_with(|| file.write_all(&[1; 65536]))
                    .find_map(Result::err)
                    .map(errno),
                Some(Errno::NOSPC)
            );
        });
        let size = fs::metadata(path).unwrap().size();
        sh(&format!("truncate -s 0 {path}; rm {path}; sync -f source"));
        size >> 20
    };
    let bare = fill("source/own");
    for options in [&[][..], &["--no-passthrough"]] {
        let mount = Mount::beside(options);
        assert!(["mnt/own", "mnt/roots"].map(fill).iter().all(|&size| size <= bare + 1));
        mount.stop();
    }
}
