//! Each caller has its own view: the bare directory for everyone but the grantee.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::runner::kernel;
use crate::support::cgroup::Cgroups;
use crate::support::supervisor::Supervisor;
use crate::support::*;

suite! {
    [Root] racing_callers_get_no_wrong_answer, a_grant_takes_no_write_away,
        a_caller_without_a_pid_keeps_its_grant_and_its_groups,
        a_closed_file_gives_no_descriptor, only_a_write_clears_setgid_for_a_stranger,
        a_bind_mount_behind_a_closed_directory_is_bare,
        a_directory_that_is_closed_later_closes_its_files, a_held_directory_loses_its_grant_when_moved;
    [Root, Tool("setfattr")] all_else_behind_a_closed_directory_stays_closed;
    [Root, Tool("strace")] the_race_is_lost_without_the_invalidation,
        a_kernel_that_caches_every_reply_gets_no_mount;
    [Root, Tool("setfacl"), Tool("rsync"), Tool("perl")] tools_leave_what_they_leave_on_the_bare_directory;
}

/// In all, by the five callers together.
const TRIES: usize = 100_000;
const POLICY: &str =
    "[[grant]]\nusers = [65534]\npaths = ['*/*']\npods = ['kube-system/manager']\n";

/// For strace. The daemon sends its replies with writev(2), and its invalidations with write(2).
const SKIP_INVALIDATIONS: [&str; 3] = ["-P/dev/fuse", "--trace=write", "--inject=write:retval=40"];

/// Makes the files that `fixtures/race.c` asks about.
fn prepare_race() {
    compile("race", &[]);
    for path in ["open/0550", "open/0700", "closed/0700"] {
        let mode = u32::from_str_radix(&path[path.len() - 3..], 8).unwrap();
        put(format!("source/{path}"), mode, program());
    }
    put("source/closed/token", 0o644, "secret");
    sh(
        "mkfifo -m 666 source/closed/fifo; chmod 700 source/closed; chgrp 77 source/open/0700 source/closed",
    );
    put("policy.toml", 0o644, POLICY);
}

fn start_race(cgroups: &Cgroups, tries: usize) -> [Child; 5] {
    let granted = cgroups.pod("kube-system/manager", "main");
    let wrong_pod = cgroups.pod("default/manager", "main");
    // User 77 is in the group of the 0700 files, which has no access to them.
    [
        (&*granted, NOBODY, "granted"),
        (&wrong_pod, NOBODY, "refused"),
        ("", STRANGER, "refused"),
        ("", 77, "refused"),
        ("", 0, "root"),
    ]
    .map(|(cgroup, uid, role)| {
        let script = format!("exec ./race {role} mnt {}", tries / 5);
        cgroups.shell(cgroup, uid, &script).stdout(Stdio::piped()).spawn().unwrap()
    })
}

fn wrong_answers(callers: [Child; 5]) -> String {
    let outputs = callers.map(|caller| caller.wait_with_output().unwrap());
    assert!(
        outputs.iter().all(|output| matches!(output.status.code(), Some(0 | 1))),
        "{outputs:?}"
    );
    String::from_utf8(outputs.map(|output| output.stdout).concat()).unwrap()
}

fn racing_callers_get_no_wrong_answer() {
    let cgroups = Cgroups::new();
    prepare_race();
    let mut daemon = Supervisor::start(&["--config", "policy.toml"]);
    let mut callers = start_race(&cgroups, rounds(TRIES));
    let mut round = 0;
    while callers.iter_mut().any(|caller| caller.try_wait().unwrap().is_none()) {
        // Somebody else gains and loses a grant, and the daemon is replaced.
        let other = ["", "[[grant]]\ngroups = [99]\npaths = ['*/*']\naccess = 'read'"][round % 2];
        put("policy.toml", 0o644, format!("{POLICY}{other}"));
        execfs(&["reload"]).exits(0);
        // An older kernel fails the requests that a crash leaves unanswered.
        if round % 3 == 0 && kernel() >= (6, 9) {
            daemon.crash()
        } else {
            daemon.restart()
        }
        round += 1;
        let served = || daemon_status(&scratch("mnt"))["requests"].as_u64().unwrap();
        while served() < 10_000 && callers[0].try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
    assert_eq!(wrong_answers(callers), "");
    assert!(round >= 3, "only {round} takeovers");
}

fn the_race_is_lost_without_the_invalidation() {
    let cgroups = Cgroups::new();
    prepare_race();
    let mount = Mount::beside(&["--config", "policy.toml"]);
    let mut tracer = trace_with(mount.daemon.id(), &SKIP_INVALIDATIONS);
    assert_ne!(wrong_answers(start_race(&cgroups, 2000)), "");

    // The check at each open holds by itself.
    let (granted, wrong) =
        ["kube-system/manager", "default/manager"].map(|pod| cgroups.pod(pod, "main")).into();
    for _ in 0..10 {
        let run = |cgroup: &str| finish(&mut cgroups.shell(cgroup, NOBODY, "mnt/open/0550"));
        run(&granted);
        run(&wrong).exits(126);
    }
    tracer.kill().unwrap();
    tracer.wait().unwrap();
}

fn a_kernel_that_caches_every_reply_gets_no_mount() {
    fs::create_dir("source").unwrap();
    let mut daemon = Command::new("strace");
    daemon.args(["-fqq", "-o/dev/null"]).args(SKIP_INVALIDATIONS);
    finish(daemon.arg(binary()).args(["mount", "source", "--log", "exec.jsonl"]))
        .exits(1)
        .says("one caller's permissions to another");
    assert!(!is_mounted("source"));
}

/// Root runs each command on modes that a grant widens, just after the grantee has used them.
fn tools_leave_what_they_leave_on_the_bare_directory() {
    let commands = [
        "chmod 750 a/driver a",
        "chmod o+rx a/driver a",
        "chmod u-w,g+w a/driver",
        "chmod u+s a/driver; chown 0:5 a/driver",
        "chmod 2700 a/driver; chown 0:5 a/driver",
        "chmod 4700 a/driver; chmod 740 a/driver",
        "chmod --reference a/driver a/data",
        "setfacl -m u:65534:rx a/driver",
        "setfacl -m u:1234:r a/driver; setfacl -x u:1234 a/driver",
        "setfacl -m u:1234:r a/driver; setfacl -b a/driver",
        "getfacl a/driver | setfacl --set-file - a/data",
        "cp a/driver a/copy; cp -p a/driver a/kept; cp -p a/driver $OUT; a/kept",
        "cp -a a b; cp -a a $OUT",
        "mv a/driver $OUT",
        "install -m 550 a/driver a/new; install -d -m 750 b; a/new",
        "sed -i s/a/b/ a/driver",
        "perl -pi -e s/a/b/ a/driver",
        "gzip a/driver; gunzip a/driver.gz",
        "mkdir b; tar c a | tar x -C b; tar c --acls a | tar x --acls -C $OUT",
        "tar cf $OUT/../tar a; rm -r a; tar xf $OUT/../tar",
        "rsync -a a/ b; rsync -aAX a $OUT",
        "ls -ld a a/* | cut -c1-11 >a/data; find a -perm /040 >>a/data",
    ];
    let _mount = Mount::beside(&[]);
    fs::create_dir("plain").unwrap();
    for mode in ["700", "550", "705"] {
        let outcomes = |side: &str, disk: &str| {
            let (out, side, disk) = (scratch("out"), scratch(side), scratch(disk));
            let each = commands.map(|command| {
                format!(
                    "rm -rf a b $OUT; mkdir $OUT; mkdir -m {mode} a; echo '#!/bin/sh' >a/driver; : >a/data
                     chmod {mode} a/driver; setpriv --reuid 65534 --regid 9 --clear-groups a/driver 2>/dev/null || :
                     echo \"{}\"; {command}
                     (cd {}; getfacl -Rnp $(ls) $OUT | paste -s | sed 's/# file/\\n/g' | tr -s '\\t' ' ' | sort; cat a/data)\n",
                    command.replace('$', ""),
                    disk.display()
                )
            });
            sh(&format!("OUT={}; cd {}\n{}", out.display(), side.display(), each.concat()))
        };
        let (got, due) = (outcomes("mnt", "source"), outcomes("plain", "plain"));
        let same = got.lines().zip(due.lines()).take_while(|(got, due)| got == due).count();
        let from = |text: &str| {
            text.lines().skip(same.saturating_sub(6)).take(8).collect::<Vec<_>>().join("\n")
        };
        assert!(
            got == due,
            "on {mode}:\n{}\nbut on the bare directory:\n{}",
            from(&got),
            from(&due)
        );
    }
}

fn a_grant_takes_no_write_away() {
    put("source/a/driver", 0o760, SCRIPT);
    sh("chmod 730 source/a; chgrp -R 77 source/a");
    let _mount = Mount::beside(&[]);
    let script = "mnt/a/driver; ls mnt/a; echo >>mnt/a/driver; touch mnt/a/lock; rm mnt/a/lock";
    as_ids(NOBODY, 77, &[], || sh(script));
    as_ids(NOBODY, NOBODY, &[77], || sh(script));
    as_user(NOBODY, || sh("mnt/a/driver; ! test -w mnt/a/driver && ! test -w mnt/a"));
}

/// As when the daemon runs in a pod, and the caller does not.
fn a_caller_without_a_pid_keeps_its_grant_and_its_groups() {
    put("source/a/driver", 0o760, SCRIPT);
    put("source/closed/driver", 0o700, SCRIPT);
    put("source/closed/token", 0o644, "");
    sh("chgrp 77 source/a/driver; chmod 700 source/closed");
    let mut daemon = Command::new("unshare");
    daemon.args([
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        "mount -t proc proc /proc; exec \"$@\"",
        "sh",
    ]);
    daemon.arg(binary());
    let proc = File::open("/proc").unwrap();
    let mounted = || {
        let table =
            rustix::fs::openat(&proc, "self/mounts", OFlags::RDONLY, Mode::empty()).unwrap();
        std::io::read_to_string(File::from(table)).unwrap().contains("/mnt fuse.execfs")
    };
    let mut daemon =
        daemon.args(["mount", "--create", "source", "mnt", "--log", "exec.jsonl"]).spawn().unwrap();
    wait_until("the mount", mounted);
    let granted = "mnt/a/driver; echo >>mnt/a/driver; mnt/closed/driver; ! cat mnt/closed/token";
    as_ids(NOBODY, NOBODY, &[77], || sh(granted));
    as_user(NOBODY, || sh("mnt/a/driver; ! test -w mnt/a/driver"));
    assert_eq!(exec_as(STRANGER, "mnt/closed/driver"), Err(Errno::ACCESS));
    assert_eq!(fs::metadata("mnt/closed/driver").unwrap().mode() & 0o777, 0o700);
    daemon.kill().unwrap();
    daemon.wait().unwrap();
}

fn all_else_behind_a_closed_directory_stays_closed() {
    put("source/a/driver", 0o777, SCRIPT);
    sh("mkdir -m 777 source/public; mkdir -m 700 source/.private; cd source/a
        mkdir -m 777 shared; mkdir -m 707 no-group; mkdir own-directory
        for file in token own linked shared/file no-group/file own-directory/file; do echo x >$file; done
        chmod 666 token; setfattr -n user.a -v 1 token; mkfifo -m 666 fifo own-fifo
        cp driver own-driver; chown 65534 own own-*; ln linked ../.private/first; chmod 700 .");
    let _mount = Mount::beside(&[]);
    // The node of the linked file gets its other name.
    sh("cat mnt/.private/first");
    let _first = File::open("mnt/.private/first").unwrap();
    let _listener = UnixListener::bind("mnt/a/socket").unwrap();
    chmod("mnt/a/socket", 0o777);
    let before = sh("find source -printf '%p %C@\\n'");

    as_user(NOBODY, || sh("cd mnt/a; ./driver; ./own-driver; ls; ls -ld token shared own fifo"));
    for attempt in [
        "cat token",
        "test -r token",
        "echo >>token",
        "getfattr -n user.a token",
        "cat linked",
        "cat own",
        "chmod 600 own",
        "touch own",
        "setfattr -n user.a -v 1 own",
        "ln own ../public/link",
        "true <>fifo",
        "true <>own-fifo",
        "echo >>driver",
        "echo >>own-driver",
        "chmod 700 own-driver",
        "ls shared",
        "cd shared",
        "stat shared/file",
        "touch shared/new",
        "mv shared/file ../public",
        "stat no-group/file",
        "stat own-directory/file",
        "mkdir own-directory/new",
        "unshare -Ur cat own",
    ] {
        as_user(NOBODY, || {
            sh(&format!("cd mnt/a; if ({attempt}); then echo '{attempt}'; exit 1; fi"))
        });
    }
    let connected = as_user(NOBODY, || UnixStream::connect("mnt/a/socket"));
    assert_eq!(connected.map_err(errno).err(), Some(Errno::ACCESS));
    assert_eq!(sh("find source -printf '%p %C@\\n'"), before);
}

/// With one, the grantee could open the file after a reload, or have another user open it.
fn a_closed_file_gives_no_descriptor() {
    put("source/a/token", 0o644, "secret");
    sh("mkdir source/a/busy; chmod 700 source/a");
    let _mount = Mount::beside(&[]);
    sh("mount -t tmpfs tmpfs mnt/a/busy; touch mnt/a/busy/kept");
    let hold = |path| as_user(NOBODY, || rustix::fs::open(path, OFlags::PATH, Mode::empty()).err());
    assert_eq!(hold("mnt/a/token"), Some(Errno::ACCESS));
    let _in_use = File::open("mnt/a/token").unwrap();
    assert!(hold("mnt/a/token").is_some() && hold("mnt/a/busy").is_some());
    sh("test -e mnt/a/busy/kept");
}

fn a_bind_mount_behind_a_closed_directory_is_bare() {
    put("source/a/inner/token", 0o644, "secret");
    chmod("source/a", 0o700);
    let _mount = Mount::beside(&[]);
    sh("mkdir bound; mount --bind mnt/a/inner bound");
    let held = File::open("mnt/a/inner").unwrap();
    as_user(STRANGER, || sh("cat bound/token"));
    as_user(STRANGER, || fs::read(format!("/proc/thread-self/fd/{}/token", held.as_raw_fd())))
        .unwrap();
    // That the host has such a mount does not open the way through the closed directory.
    as_user(NOBODY, || sh("! cat mnt/a/inner/token"));
    // A container that has only that mount.
    sh(
        "unshare -m sh -ec 'umount -l mnt; setpriv --reuid 65534 --regid 9 --clear-groups cat bound/token'",
    );
}

fn a_directory_that_is_closed_later_closes_its_files() {
    put("source/a/token", 0o644, "secret");
    let _mount = Mount::beside(&[]);
    let may_read = || {
        as_user(NOBODY, || rustix::fs::access("mnt/a/token", rustix::fs::Access::READ_OK)).is_ok()
    };
    for _ in 0..20 {
        assert!(may_read());
        chmod("mnt/a", 0o700);
        assert!(!may_read());
        chmod("mnt/a", 0o755);
    }
    chmod("source/a", 0o700);
    wait_until("the refusal", || !may_read());
}

fn a_held_directory_loses_its_grant_when_moved() {
    put("source/a/driver", 0o550, SCRIPT);
    let _mount = Mount::beside(&[]);
    sh("mkdir bound; mount --bind mnt/a bound");
    assert_eq!(exec_as(NOBODY, "bound/driver"), Ok(true));
    sh("mkdir source/.old; mv source/a source/.old");
    wait_until("the refusal", || exec_as(NOBODY, "bound/driver") == Err(Errno::ACCESS));
}

fn only_a_write_clears_setgid_for_a_stranger() {
    for directory in ["source", "plain"] {
        put(format!("{directory}/written"), 0o2666, "");
        put(format!("{directory}/chowned"), 0o2644, "");
    }
    let _mount = Mount::beside(&[]);
    for directory in ["mnt", "plain"] {
        as_user(STRANGER, || {
            sh(&format!("echo >>{directory}/written"));
            _ = std::os::unix::fs::chown(format!("{directory}/chowned"), None, None);
        });
    }
    let modes = |directory| sh(&format!("stat -c %a {directory}/written {directory}/chowned"));
    assert_eq!([modes("mnt"), modes("source")], [modes("plain"), modes("plain")]);
}
