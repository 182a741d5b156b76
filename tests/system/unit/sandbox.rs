//! The sandbox is tight, and takes no feature away.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::process::Command;

use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;

use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Root, Systemd]
        systemd_analyze_is_content,
        an_installer_can_do_what_it_can_on_the_bare_disk,
        the_log_says_what_it_says_without_a_sandbox;
}

fn systemd_analyze_is_content() {
    let analyze = || {
        let verify = finish(Command::new("systemd-analyze").args(["verify", "--man=no", UNIT]));
        assert_eq!(format!("{}{}", verify.stdout, verify.stderr), "");
        verify.exits(0);
        finish(Command::new("systemd-analyze").args([
            "security",
            "--offline=true",
            "--threshold=40",
            UNIT,
        ]))
        .exits(0);
    };
    let source = serve();
    analyze();
    write_three_files(source);
    analyze();
}

fn an_installer_can_do_what_it_can_on_the_bare_disk() {
    let work = |dir: &str| {
        sh(&format!(
            "mkdir -p {dir}; cd {dir}
             (umask 002; echo a >shared; mkdir open; umask 077; echo b >private)
             cp /bin/true setuid; chown 1234:5678 setuid; chmod 6755 setuid
             mkdir setgid; chown :5678 setgid; chmod 3777 setgid
             setpriv --reuid 1234 --regid 1234 --clear-groups sh -ec 'mkdir setgid/d; : >setgid/f'
             mkfifo fifo; mknod null c 1 3; ln -s shared symlink; ln private link
             fallocate -l 8192 big; mv big moved; touch -d @1 moved; sync moved"
        ));
        // CAP_NET_BIND_SERVICE, as setcap writes it.
        let capability = [0x0200_0001_u32, 1 << 10, 0, 0, 0].map(u32::to_le_bytes).concat();
        setxattr(format!("{dir}/moved"), "security.capability", &capability, XattrFlags::empty())
            .unwrap();
    };
    let result = |dir| sh(&format!("cd {dir}; find . -printf '%p %M %U %G %n\\n' | sort"));
    serve();
    work("source/.work");
    work("bare");
    systemctl(&["stop", UNIT]).exits(0);
    assert_eq!(result("source/.work"), result("bare"));
}

fn the_log_says_what_it_says_without_a_sandbox() {
    let source = prepare();
    put(source.join("a~script/script"), 0o550, "#!/no/such/shell\n");
    put(source.join("a~busy/busy"), 0o555, SCRIPT);
    chown(source.join("a~busy/busy"), Some(STRANGER), None).unwrap();
    let _writer = File::options().append(true).open(source.join("a~busy/busy")).unwrap();
    let attempt = || {
        assert_eq!(exec_as(NOBODY, source.join(DRIVER)), Ok(true));
        assert_eq!(exec_as(STRANGER, source.join(DRIVER)), Err(Errno::ACCESS));
        assert_eq!(exec_as(NOBODY, source.join("a~b/missing")), Err(Errno::NOENT));
        assert_eq!(exec_as(NOBODY, source.join("a~script/script")), Err(Errno::NOENT));
        assert_eq!(exec_as(NOBODY, source.join("a~busy/busy")), Err(Errno::TXTBSY));
        let status = installed(&["status", "--json"]).exits(0).stdout;
        let features = status.split_once("\"features\"").unwrap().1;
        features.split_once('}').unwrap().0.to_owned()
    };
    let told = |log| {
        let execs = log_lines(log).into_iter().filter(|line| line["event"] == "exec");
        let fields = ["path", "verb", "uid", "groups", "exe", "cause", "detail", "grant", "host"];
        let mut told: Vec<_> = execs.map(|line| fields.map(|key| line[key].to_string())).collect();
        told.sort();
        told
    };

    let unconfined = Mount::in_place(&[]);
    let features = attempt();
    assert_eq!(unconfined.stop().len(), 5);
    installed(&["install", "source"]).exits(0);
    assert_eq!(attempt(), features);
    // Anyone may see which mounts there are.
    as_user(STRANGER, || fs::read_dir("/run/execfs").unwrap().count());
    systemctl(&["stop", UNIT]).exits(0);
    assert_eq!(told(LOG), told("exec.jsonl"));
    assert!(journal().contains("missing-interpreter"), "{}", journal());
}
