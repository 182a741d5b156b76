//! Changes in the source show through the mount, in the log, and to a watcher such as Kubernetes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use rustix::io::Errno;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::watcher::Watcher;
use crate::support::*;

suite! {
    [Root, Tool("setfacl")] nothing_stays_stale, nothing_stays_stale_without_passthrough;
    [Root, Tool("setfacl"), Tool("strace")] nothing_stays_stale_without_watches,
        a_lack_of_instances_is_not_blamed_on_watches;
    [Root] each_change_is_announced_and_logged, a_change_gives_the_facts_before_and_after,
        scratch_files_cost_the_log_little, a_change_while_no_daemon_ran_is_logged,
        no_event_would_start_a_stream_of_errors,
        a_reload_that_gives_more_is_announced, a_change_through_the_mount_names_its_author,
        an_open_file_shows_new_contents, an_overflow_is_caught_up_with, a_bound_directory_lives_on,
        rook_installs_through_the_mount, a_socket_belongs_to_its_side, a_directory_that_is_made_again_is_still_followed,
        a_removal_in_the_source_raises_in_delete, the_couriers_calls_change_nothing_on_disk,
        a_change_through_another_link_shows, an_open_file_earns_no_credit_for_its_replacement;
    [Root, Linux(5, 12)] a_remount_with_exec_is_followed;
    [Root, Tool("inotifywait")] inotifywait_sees_a_change;
}

const INSTALL: &str = "echo '#!/bin/sh' >.uds; chmod 550 .uds; mv .uds uds";

fn install(side: &str, directory: &str) {
    sh(&format!("mkdir -p {side}/{directory}; cd {side}/{directory}; {INSTALL}"));
}

/// The `change` line with this number, from 1. On a slow machine [`INSTALL`] keeps `.uds` long enough
/// for lines of its own, which are not counted.
fn change_line(mount: &Mount, number: usize) -> Value {
    let is_draft = |line: &Value| line["path"].as_str().unwrap().ends_with("/.uds");
    wait_for("a change line", || {
        mount.events("change").into_iter().filter(|line| !is_draft(line)).nth(number - 1)
    })
}

fn follow_changes(mount: Mount) {
    let changes = [
        "mkdir -p a/deep; echo one >a/file; echo one >a/deep/file",
        "echo three >a/file",
        "echo other >a/file",
        "cp -p a/file .same; tr a-z A-Z <.same >a/file; touch -r .same a/file; rm .same",
        "chmod 600 a/file; chown 5:6 a/deep/file; chmod 700 a/deep",
        "setfacl -m u:1234:r a/file",
        "setfacl -m u:1234:- a/file",
        "echo new >a/.new; mv a/.new a/file",
        "mv a/deep a/moved; mkdir a/deep",
        "mv a b; mkdir a; echo again >a/file",
        "rm -r b; rm a/file; ln -s absent a/file",
        "chmod 711 .",
    ];
    // By name, since a listing would hide a name that is stale.
    let describe = |side: &str| {
        let paths = ". a a/file a/deep a/deep/file a/moved/file b/file";
        sh(&format!(
            "cd {side}; for f in {paths}; do stat -c '%n %F %s %a %u %g %Y' $f; getfacl -cn $f; cat $f; done 2>&1 || :"
        ))
    };
    for change in changes {
        describe("mnt");
        sh(&format!("cd source; {change}"));
        wait_until(change, || describe("mnt") == describe("source"));
    }
    mount.stop();
}

fn nothing_stays_stale() {
    follow_changes(Mount::granting(&[]));
}

fn nothing_stays_stale_without_passthrough() {
    put("policy.toml", 0o644, "");
    follow_changes(Mount::beside(&["--config", "policy.toml", "--no-passthrough"]));
}

fn nothing_stays_stale_without_watches() {
    put("policy.toml", 0o644, "");
    let mut daemon = tampered("inotify_add_watch", "error=ENOSPC");
    daemon.stderr(File::create("messages").unwrap());
    let mount = Mount::start_with(daemon, "source", "mnt", &["--config", "policy.toml"]);
    let watcher = Watcher::new(&mount.point);
    install("source", "nodeagent~uds");
    watcher.wait_for("nodeagent~uds");
    assert_eq!(mount.status()["features"]["watching"], false);
    assert!(sh("cat messages").contains("out of inotify watches"));
    follow_changes(mount);
}

fn a_lack_of_instances_is_not_blamed_on_watches() {
    let mut daemon = tampered("inotify_init1", "error=EMFILE");
    daemon.stderr(File::create("messages").unwrap());
    let mount = Mount::start_with(daemon, "source", "mnt", &[]);
    sh("ls mnt");
    mount.stop();
    let messages = sh("cat messages");
    assert!(messages.contains("max_user_instances") && !messages.contains("watches"), "{messages}");
}

fn each_change_is_announced_and_logged() {
    let mount = Mount::beside(&[]);
    let watcher = Watcher::new(&mount.point);
    let changes = [
        (
            "mkdir .new; echo '#!/bin/sh' >.new/uds; chmod 550 .new/uds; mv .new nodeagent~uds"
                .into(),
            "installed",
            "0550",
        ),
        (format!("cd nodeagent~uds; {INSTALL}"), "replaced", "0550"),
        ("echo true >>nodeagent~uds/uds".into(), "replaced", "0550"),
        ("chmod 500 nodeagent~uds/uds".into(), "permissions", "0500"),
    ];
    for (number, (command, change, mode)) in changes.into_iter().enumerate() {
        let times = "stat -c '%y %z' . *";
        let before =
            sh(&format!("cd source; {command}; cd {}; {times}", scratch("source").display()));
        assert_eq!(watcher.wait_for("nodeagent~uds"), [""; 0]);
        // The event is for a driver that is there to be probed.
        assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
        let line = change_line(&mount, number + 1);
        assert_eq!(
            json!([line["path"], line["change"], line["mode"], line["uid"]]),
            json!([DRIVER, change, mode, null])
        );
        assert_eq!(sh(&format!("cd source; {times}")), before);
    }
    sh("rm -r source/nodeagent~uds");
    assert_eq!(change_line(&mount, 5)["change"], "removed");
}

/// As the system's own tools give them.
fn facts(path: &str) -> Value {
    let text = sh(&format!(
        "cd source; stat -c '%04a %u %g %s' {path}; test -d {path} || sha256sum {path}"
    ));
    let words = Vec::from_iter(text.split_whitespace());
    let number = |index: usize| words[index].parse::<u64>().unwrap();
    let (size, sha256) = words.get(4).map(|digest| (number(3), digest)).unzip();
    json!({"mode": words[0], "owner": number(1), "group": number(2), "size": size, "sha256": sha256})
}

fn logged_facts(line: &Value) -> Value {
    ["mode", "owner", "group", "size", "sha256"]
        .map(|key| (key, line[key].clone()))
        .into_iter()
        .collect()
}

/// Waits until the copy of the inventory beside the log has the digest of `path`.
fn wait_until_hashed(path: &str) {
    let digest = facts(path)["sha256"].as_str().unwrap().to_owned();
    wait_until("the digest", || {
        sh(&format!("grep -sl {digest} .exec.jsonl.inventory-???????? || :")).contains('.')
    });
}

fn a_change_gives_the_facts_before_and_after() {
    for (kind, directory) in [("flexvolume", "a~x"), ("cni", ".")] {
        let path = |name: &str| format!("{directory}/{name}").replace("./", "");
        let (plugin, script, settings) = (path("x"), path("common.sh"), path(".env"));
        for file in [&plugin, &script, &settings] {
            put(
                format!("source/{file}"),
                if *file == plugin { 0o755 } else { 0o644 },
                format!("{kind} {file}"),
            );
        }
        let mount = Mount::beside(&["--kind", kind]);
        [&plugin, &script, &settings].into_iter().for_each(|file| wait_until_hashed(file));
        for (number, (path, command, change)) in [
            (&*plugin, "chown 5:6 $0", "permissions"),
            (&plugin, "cp -p $0 ../draft; mv ../draft $0", "replaced"),
            (&plugin, "cp /bin/true $0", "replaced"),
            (&plugin, "chmod 644 $0", "permissions"),
            (&script, "echo exit 9 >>$0", "replaced"),
            (&settings, "chmod 600 $0", "permissions"),
            (directory, "chmod 700 $0", "permissions"),
        ]
        .into_iter()
        .enumerate()
        {
            let (was, side) =
                (facts(path), if command.contains("draft") { "source" } else { "mnt" });
            sh(&format!("cd {side}; sh -c '{command}' {path}"));
            let line = mount.wait_for(number + 1, "change").remove(number);
            assert_eq!([&line["path"], &line["change"]], [path, change], "{line}");
            assert_eq!([logged_facts(&line), line["was"].clone()], [facts(path), was], "{command}");
            assert_eq!(line["uid"].is_null(), side == "source", "{line}");
        }
        let was = facts(&script);
        sh(&format!("rm mnt/{script}"));
        let line = mount.wait_for(8, "change").remove(7);
        assert_eq!(
            json!([line["change"], line["mode"], line["was"]]),
            json!(["removed", null, was])
        );

        sh(&format!("truncate -s 300M large; chmod 755 large; mv large source/{plugin}"));
        let line = mount.wait_for(9, "change").remove(8);
        assert_eq!(json!([line["size"], line["sha256"]]), json!([300 << 20, null]));
        mount.stop();
        sh("rm -r source exec.jsonl .exec.jsonl.*");
    }
}

fn scratch_files_cost_the_log_little() {
    install("source", "a~uds");
    put("source/a~uds/common.sh", 0o644, "");
    let mount = Mount::beside(&[]);
    let lines = |name: &str| {
        mount
            .events("change")
            .iter()
            .filter(|line| line["path"].as_str().unwrap().contains(name))
            .count()
    };
    // With no chmod: seen apart from the write, it would use the ration and get no line.
    let rewrite = || fs::write("mnt/a~uds/state", fastrand::u64(..).to_string()).unwrap();
    let churn = |round: usize| {
        for number in 0..50 {
            rewrite();
            put(format!("mnt/a~uds/left.{round}.{number}"), 0o600, "");
        }
    };
    rewrite();
    mount.wait_for(1, "change");
    churn(0);
    wait_until("the rations to run out", || {
        rewrite();
        lines("state") == 11 && lines("left") == 9
    });
    // Neither another file nor the driver has to wait for them.
    for round in 1..=3 {
        churn(round);
        sh(&format!("cd source/a~uds; echo true >>common.sh; {INSTALL}"));
        wait_until("both changes", || lines("common.sh") >= round && lines("/uds") >= round);
    }
    assert_eq!([lines("state"), lines("left")], [11, 9]);
}

fn a_change_while_no_daemon_ran_is_logged() {
    for name in ["kept", "gone", "edited"] {
        put(format!("source/a~{name}/{name}"), 0o755, name);
    }
    let (mount, was) = (Mount::beside(&[]), facts("a~edited/edited"));
    wait_until_hashed("a~edited/edited");
    mount.stop();
    // As after a reboot. The edit keeps the size and the time.
    sh("rm -r /run/execfs; cd source; rm -r a~gone; touch -r a~edited/edited ../then
        printf E 1<>a~edited/edited; touch -r ../then a~edited/edited");
    install("source", "a~uds");
    let mount = Mount::beside(&[]);
    let lines = mount.wait_for(3, "change");
    assert_eq!(
        json!(Vec::from_iter(lines.iter().map(|line| [&line["path"], &line["change"]]))),
        json!([
            ["a~edited/edited", "replaced"],
            ["a~gone/gone", "removed"],
            ["a~uds/uds", "installed"]
        ])
    );
    assert_eq!(lines[0]["was"], was);
}

/// The events up to one that is raised on purpose, which comes after any that were due.
fn events_so_far(watcher: &Watcher) -> Vec<String> {
    install("source", "~last");
    watcher.wait_for("~last")
}

fn no_event_would_start_a_stream_of_errors() {
    install("source", "quiet~uds");
    put("source/quiet~uds/tool", 0o755, SCRIPT);
    let mount = Mount::beside(&[]);
    let watcher = Watcher::new(&mount.point);
    sh(
        "cd source; mkdir empty~uds slow~uds; chmod 750 empty~uds; rm quiet~uds/tool; echo >quiet~uds/.uds; echo >quiet~uds/notes",
    );
    let mut slow = File::create("source/slow~uds/uds").unwrap();
    slow.write_all(b"#!/bin").unwrap();
    chmod("source/slow~uds/uds", 0o550);
    assert_eq!(exec_as(NOBODY, mount.path("quiet~uds/uds")), Ok(true));
    assert_eq!(events_so_far(&watcher), [""; 0]);

    drop(slow);
    assert_eq!(watcher.wait_for("slow~uds"), [""; 0]);
    assert_eq!(events_so_far(&watcher), [""; 0], "an event was echoed");
}

/// Kubernetes probes a failing driver at every volume lookup, until it gets IN_DELETE.
fn a_removal_in_the_source_raises_in_delete() {
    let mut supervisor = supervisor::Supervisor::start(&[]);
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    let [created, deleted] = [AddWatchFlags::IN_CREATE, AddWatchFlags::IN_DELETE];
    let directory = AddWatchFlags::IN_ISDIR;
    let expect = |mask, name: &str| {
        let events = wait_for(name, || inotify.read_events().ok());
        let events: Vec<_> = events.into_iter().map(|event| (event.mask, event.name)).collect();
        assert_eq!(events, [(mask, Some(name.into()))]);
    };
    inotify.add_watch("mnt", created | deleted).unwrap();
    install("source", "a~uds");
    expect(created | directory, "a~uds");
    inotify.add_watch("mnt/a~uds", deleted).unwrap();
    assert_eq!(exec_as(NOBODY, "mnt/a~uds/uds"), Ok(true));
    sh("rm source/a~uds/uds");
    expect(deleted, "uds");
    sh("mv source/a~uds source/.kept");
    expect(deleted | directory, "a~uds");
    sh("touch mnt/.kept/file; ! test -e mnt/a~uds");

    install("source", "b~uds");
    expect(created | directory, "b~uds");
    supervisor.end(Signal::USR2);
    sh("rm -r source/b~uds");
    supervisor.revive();
    expect(deleted | directory, "b~uds");
    assert_eq!(sh("find source"), "source\nsource/.kept\nsource/.kept/file\n");
}

/// As when a driver is installed again just before the event for its removal is raised.
fn the_couriers_calls_change_nothing_on_disk() {
    sh("mkdir -p source/directory; touch source/file");
    let _mount = Mount::beside(&[]);
    let call = |gid, call: fn(&'static str) -> std::io::Result<()>, path| {
        as_ids(0, gid, &[], || call(path).map_err(errno))
    };
    assert_eq!(call(0xffff_e7f1, fs::remove_file, "mnt/file"), Err(Errno::EXIST));
    assert_eq!(call(0xffff_e7f2, fs::remove_dir, "mnt/directory"), Err(Errno::EXIST));
    assert_eq!(call(0xffff_e7f3, fs::create_dir, "mnt/new"), Err(Errno::NOENT));
    assert_eq!(sh("ls source"), "directory\nfile\n");
}

fn a_remount_with_exec_is_followed() {
    sh("mkdir -p disk; mount -t tmpfs -o noexec,mode=755 tmpfs disk");
    install("disk/plugins", "nodeagent~uds");
    let mount = Mount::start("disk/plugins", "disk/plugins", &[]);
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Err(Errno::ACCESS));
    sh("mount -o remount,exec disk");
    wait_until("the driver to run", || exec_as(NOBODY, mount.path(DRIVER)) == Ok(true));
    sh("mount -o remount,noexec disk");
    wait_until("a refusal", || exec_as(NOBODY, mount.path(DRIVER)) == Err(Errno::ACCESS));
}

fn a_reload_that_gives_more_is_announced() {
    ["a~uds", "b~uds", "c~uds"].into_iter().for_each(|directory| install("source", directory));
    let mount = Mount::granting(&["a~uds/uds", "b~uds/uds"]);
    let watcher = Watcher::new(&mount.point);
    mount.reload_granting(&["b~uds/uds", "c~uds/uds"]);
    assert_eq!(watcher.wait_for("c~uds"), [""; 0]);
    assert_eq!(events_so_far(&watcher), [""; 0]);
}

fn a_change_through_the_mount_names_its_author() {
    sh("mkdir -m 777 source");
    let mount = Mount::beside(&[]);
    as_user(STRANGER, || install("mnt", "nodeagent~uds"));
    let line = change_line(&mount, 1);
    assert_eq!(json!([line["change"], line["uid"]]), json!(["installed", STRANGER]));
    assert!(line["exe"].as_str().unwrap().ends_with("/mv"), "{line}");
    install("source", "nodeagent~uds");
    assert!(change_line(&mount, 2)["uid"].is_null());
    fs::remove_file(mount.path(DRIVER)).unwrap();
    let line = change_line(&mount, 3);
    assert_eq!(json!([line["change"], line["pid"]]), json!(["removed", std::process::id()]));
}

fn an_open_file_earns_no_credit_for_its_replacement() {
    install("source", "nodeagent~uds");
    let mount = Mount::beside(&[]);
    let _writer = File::options().write(true).open(mount.path(DRIVER)).unwrap();
    install("source", "nodeagent~uds");
    let line = change_line(&mount, 1);
    assert_eq!(json!([line["change"], line["uid"]]), json!(["replaced", null]));
}

/// On ext4 the new directory gets the old one's inode number, once the daemon has let go of that.
fn a_directory_that_is_made_again_is_still_followed() {
    sh("mkdir -p source/a source/many; cd source/many; seq 300 | xargs touch");
    let mount = Mount::granting(&[]);
    sh("stat mnt/a mnt/many/*");
    mount.freeze();
    sh("rmdir source/a; mkdir -m 711 source/a");
    mount.signal(Signal::CONT);
    wait_until("the new directory", || sh("stat -c %a mnt/a") == "711\n");
    put("source/a/file", 0o644, "");
    sh("stat mnt/a/file; rm source/a/file; touch source/a/other");
    wait_until("the file to go", || fs::metadata("mnt/a/file").is_err());
}

fn a_change_through_another_link_shows() {
    put("source/a/driver", 0o755, program());
    let _mount = Mount::granting(&[]);
    assert_eq!(exec_as(STRANGER, "mnt/a/driver"), Ok(true));
    sh("ln source/a/driver outside; chmod 700 outside; rm outside");
    wait_until("the refusal", || exec_as(STRANGER, "mnt/a/driver") == Err(Errno::ACCESS));
}

fn an_open_file_shows_new_contents() {
    put("source/file", 0o644, "old");
    let _mount = Mount::beside(&["--no-passthrough"]);
    let (file, mut contents) = (File::open("mnt/file").unwrap(), [0; 3]);
    file.read_exact_at(&mut contents, 0).unwrap();
    sh("touch -r source/file then; printf new 1<>source/file; touch -r then source/file");
    wait_until("the new contents", || {
        file.read_exact_at(&mut contents, 0).is_ok() && contents == *b"new"
    });
}

fn an_overflow_is_caught_up_with() {
    sh("mkdir source; mount -t tmpfs -o mode=755 tmpfs source");
    put("source/a/gone", 0o644, "");
    install("source", "nodeagent~uds");
    let mount = Mount::beside(&[]);
    let watcher = Watcher::new(&mount.point);
    sh("stat mnt/a/gone mnt/nodeagent~uds/uds");
    mount.freeze();
    let queue: usize = sh("cat /proc/sys/fs/inotify/max_queued_events").trim().parse().unwrap();
    (0..queue).for_each(|number| drop(File::create(format!("source/a/.{number}"))));
    sh(
        "rm source/a/gone; chmod 500 source/nodeagent~uds/uds; echo true >>source/nodeagent~uds/uds",
    );
    mount.signal(Signal::CONT);
    watcher.wait_for("nodeagent~uds");
    wait_until("the changes", || {
        fs::metadata("mnt/a/gone").is_err() && sh("stat -c %s mnt/nodeagent~uds/uds") == "15\n"
    });
}

fn a_bound_directory_lives_on() {
    install("source", "nodeagent~uds");
    let mount = Mount::granting(&[]);
    sh(
        "mkdir driver; mount --bind mnt/nodeagent~uds driver; mkdir mnt/point; mount -t tmpfs tmpfs mnt/point",
    );
    mount.reload_granting(&[DRIVER]);
    install("source", "nodeagent~uds");
    sh("chmod 750 source/nodeagent~uds source/point; touch source/nodeagent~uds");
    mount.wait_for(1, "change");
    install(".", "driver");
    assert_eq!([exec_as(NOBODY, "driver/uds"), exec_as(NOBODY, mount.path(DRIVER))], [Ok(true); 2]);
    sh("mountpoint driver; mountpoint mnt/point");
}

fn rook_installs_through_the_mount() {
    let mount = Mount::in_place(&[]);
    for _ in 0..2 {
        sh(
            "cd source; mkdir -p -m 750 rook~rook; cd rook~rook; cp /bin/true .rook; chmod 755 .rook; rm -f rook .rook.sock; mv .rook rook",
        );
        let socket = mount.path("rook~rook/.rook.sock");
        let _listener = UnixListener::bind(&socket).unwrap();
        chmod(&socket, 0o600);
        assert_eq!(exec_as(NOBODY, mount.path("rook~rook/rook")), Ok(true));
        assert!(UnixStream::connect(&socket).is_ok());
        assert_eq!(
            as_user(NOBODY, || UnixStream::connect(&socket)).map_err(errno).err(),
            Some(Errno::ACCESS)
        );
    }
}

fn a_socket_belongs_to_its_side() {
    fs::create_dir("source").unwrap();
    let _early = UnixListener::bind("source/early").unwrap();
    let _mount = Mount::beside(&[]);
    let _late = UnixListener::bind("mnt/late").unwrap();
    let dial = |path| UnixStream::connect(path).map_err(errno).err();
    assert_eq!(["source/early", "mnt/late"].map(dial), [None; 2]);
    assert_eq!(["mnt/early", "source/late"].map(dial), [Some(Errno::CONNREFUSED); 2]);
}

fn inotifywait_sees_a_change() {
    install("source", "nodeagent~uds");
    let mount = Mount::beside(&[]);
    let mut command = Command::new("inotifywait");
    command.args(["-mr", "-e", "attrib,modify,create,delete,move", "mnt"]).stdin(Stdio::null());
    let mut watcher = command
        .stdout(File::create("events").unwrap())
        .stderr(File::create("progress").unwrap())
        .spawn()
        .unwrap();
    wait_until("the watches", || sh("cat progress").contains("established"));
    install("source", "nodeagent~uds");
    wait_until("the event", || sh("cat events").contains("mnt/ ATTRIB,ISDIR nodeagent~uds"));
    watcher.kill().unwrap();
    watcher.wait().unwrap();
    mount.stop();
}
