//! The files of `/proc`, parts of which a caller chooses.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::ThreadState;
use super::cgroup::Container;
use super::process::Identity;
use super::syscall::Syscall;
use crate::fuzz::{self, assert_fit_to_show};
use crate::model::Credentials;
use crate::sys::mountinfo;

const STATUS: &str = "Tgid:\t7\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\nGroups:\t9 10 \nCapEff:\t02\n";

#[test]
fn process_files() {
    let (id, pod) = ("0123456789abcdef".repeat(4), "6f1c2d3e_aaaa_4bbb_8ccc_0123456789ab");
    let cgroup = format!("0::/kubepods-pod{pod}.slice/cri-containerd-{id}.scope\n");
    let call = |number| format!("{number} 0x3 0x20 0x30 0x0 0x0 0x0 0x7ffc00000000 0x401000\n");
    let seeds = [STATUS, &cgroup, &call(libc::SYS_execve), &call(libc::SYS_execveat), "running\n"];
    fuzz::run(&seeds, |input| {
        check_status(input);
        check_cgroup(input);
        check_syscall(input);
    });
}

fn check_status(input: &[u8]) {
    // A process chooses its name. The kernel escapes only newlines and backslashes in it.
    let name = input.iter().filter(|&&byte| byte != b'\n');
    let status: Vec<_> =
        b"Name:\t".iter().chain(name).chain(b"\n").chain(STATUS.as_bytes()).copied().collect();
    assert_eq!(Identity::parse(&status), Identity::parse(STATUS.as_bytes()));

    let Some(identity) = Identity::parse(input) else { return };
    let Credentials { uid, gid, groups, capabilities, .. } = &identity.credentials;
    let mut status = format!("Tgid: {}\nUid: 0 0 0 {uid}\nGid: 0 0 0 {gid}\n", identity.process);
    _ = write!(status, "CapEff: {:x}\nGroups:", capabilities.0);
    groups.iter().for_each(|group| _ = write!(status, " {group}"));
    assert_eq!(Identity::parse(status.as_bytes()), Some(identity));
}

fn check_cgroup(input: &[u8]) {
    let Container { id, pod_uid } = Container::parse(input);
    for name in id.iter().chain(&pod_uid) {
        assert_fit_to_show(&name.to_string(), 64);
        assert!(name.as_bytes().iter().all(|&byte| byte.is_ascii_hexdigit() || byte == b'-'));
    }
    assert!(id.is_none_or(|id| memchr::memmem::find(input, id.as_bytes()).is_some()));
}

fn check_syscall(input: &[u8]) {
    if let Some(Syscall::Exec(_)) = ThreadState::parse(input).map(Syscall::from) {
        let words: Vec<_> = str::from_utf8(input).unwrap().split_ascii_whitespace().collect();
        let execs = [libc::SYS_execve, libc::SYS_execveat, 11, 358, 387];
        assert!(words.len() == 9 && execs.contains(&words[0].parse().unwrap()));
    }
}

#[test]
fn mount_table() {
    let seeds = [
        "70 32 0:57 /execfs /a\\040b ro,noexec shared:3 master:1 - fuse.execfs /s\\134 rw\n",
        "22 1 254:0 / / rw,relatime - ext4 /dev/vda rw\n23 22 0:5 / /dev rw - tmpfs  ro\n",
    ];
    fuzz::run(&seeds, |input| {
        assert!(mountinfo::parse(input).len() <= input.split(|&byte| byte == b'\n').count());

        // Whoever makes a mount chooses these three, and must not be able to forge the rest.
        let escape = |&byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![byte],
        };
        let name: Vec<_> = input.iter().flat_map(escape).collect();
        let line = [&b"1 2 3:4 "[..], b" ", b" rw shared:1 - tmpfs ", b" rw\n"].join(&name[..]);
        let mounts = mountinfo::parse(&line);
        let [mount] = &mounts[..] else { panic!("{mounts:?}") };
        let is_input = |path: &Path| path.as_os_str().as_bytes() == input;
        assert!(is_input(&mount.root) && is_input(&mount.point) && is_input(&mount.source));
        assert!(mount.fs_type == "tmpfs" && !mount.read_only && !mount.noexec);
    });
}
