//! For every cause: a real execve through a real mount leaves one line, with the errno that the
//! caller got, and `why` says the same.

pub mod attempt;
mod blind_spots;
pub mod cases;
mod ends;
mod startup;
mod surroundings;

use std::os::unix::fs::symlink;

use attempt::{fails, starts, through};
use blind_spots::*;
use cases::source;
use ends::*;
use startup::*;
use surroundings::*;

use crate::support::*;

/// A test for each set of cases, which `$check` is given.
macro_rules! for_each_set {
    ($check:expr; $($set:ident),+) => {
        $(fn $set() {
            $check(&$crate::causes::cases::$set());
        })+
    };
}
pub(crate) use for_each_set;

suite! {
    [Root] paths, files_for_directories, permissions, noexec, writers, shebangs, nested_scripts,
        programs, jails, symlinks_within, symlinks_out, symlink_chains, relative_paths,
        a_mount_in_place_reads_the_same, the_grant_that_was_needed_is_named,
        a_remedy_says_what_a_grant_can_do, a_symlink_into_the_mount, an_interpreter_on_the_mount,
        a_failed_download_is_named, an_interpreter_that_goes_bad_is_noticed,
        a_failure_is_not_hidden_by_the_callers_next_program, a_directory_in_a_drivers_place_is_always_logged;
    [Root] the_cache_settles_some_refusals, a_script_given_to_a_shell_is_only_read,
        a_caller_outside_the_pid_namespace_is_unknown;
    [Root] a_filesystem_that_decides_for_itself, a_symlink_that_only_the_host_can_follow,
        an_installer_that_cannot_write, capabilities_in_a_user_namespace_count_for_mapped_files,
        a_mode_that_chmod_cannot_change, commands_that_env_runs;
    [Root, Tool("cc")] libraries_as_glibc_finds_them, libraries_in_another_root, symbol_versions;
    [Root, Tool("cc"), Architecture("x86_64")] a_processor_level;
    [Root] a_call_that_runs_on_is_listed_and_then_hung, every_mount_is_shown;
    [Root, Linux(6, 15)] an_exec_that_fails_after_the_open_did_not_start, a_check_is_no_exec,
        the_oom_killer_is_told_from_a_time_limit;
    [Root, Linux(6, 15), Tool("cc")] a_bad_end_has_its_cause,
        libraries_are_read_without_roots_privileges;
    [Root, Tool("setcap")] a_program_that_loses_its_privileges_says_so;
    [Root, Tool("musl-gcc")] libraries_as_musl_finds_them;
}

for_each_set!(|attempts| through(Mount::beside(&[]), attempts);
    paths, files_for_directories, permissions, noexec, writers, shebangs, nested_scripts, programs,
    jails, symlinks_within, symlinks_out, symlink_chains, relative_paths
);

fn a_mount_in_place_reads_the_same() {
    let attempts = cases::permissions();
    let lines = through(Mount::in_place(&[]), &attempts);
    for (line, attempt) in lines.iter().zip(attempts) {
        assert_eq!(line["path"], attempt.path);
    }
}

fn the_grant_that_was_needed_is_named() {
    cases::permissions();
    let granted = [DRIVER, "closed/driver", "a/unreadable"];
    let attempts = granted.into_iter().chain(["a/unreadable-elf"]);
    let attempts: Vec<_> = attempts.map(|path| starts(path, "ok").by(NOBODY)).collect();
    let lines = through(Mount::beside(&[]), &attempts);
    let grants: Vec<_> = lines.iter().map(|line| line["grant"].as_str()).collect();
    assert_eq!(grants, [Some("default"), Some("default"), Some("default"), None]);
}

fn a_remedy_says_what_a_grant_can_do() {
    cases::permissions();
    put(source("a/linked"), 0o550, SCRIPT);
    std::fs::hard_link(source("a/linked"), scratch("twin")).unwrap();
    let refused = |path| fails(path, "no-permission", "EACCES");
    let (attempts, remedies): (Vec<_>, Vec<_>) = [
        (refused(DRIVER), r#"users = [1234], paths = ["nodeagent~uds/uds"]"#),
        (fails("closed/driver", "no-search", "EACCES"), r#"paths = ["closed/driver"]"#),
        (refused("a/linked").by(NOBODY), "more than one hard link"),
        (refused("a/own"), "chmod u+rx a/own"),
        (fails("a/plain", "not-executable", "EACCES"), "chmod +x a/plain"),
    ]
    .into_iter()
    .unzip();
    for (line, words) in through(Mount::beside(&[]), &attempts).iter().zip(remedies) {
        assert!(line["remedy"].as_str().unwrap().contains(words), "{line}");
    }
}

fn a_failed_download_is_named() {
    let files = [
        ("\n<!DOCTYPE html>\n<html><body>Not Found</body></html>", Some("HTML page")),
        ("<a href=\"/elsewhere\">Found</a>.", Some("HTML page")),
        ("<?xml version=\"1.0\"?><Error><Code>NoSuchKey</Code></Error>", Some("XML")),
        ("{\n  \"message\": \"Not Found\"\n}", Some("JSON")),
        ("404: Not Found", Some("error text")),
        ("Not Found", Some("error text")),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", Some("Git LFS")),
        // Scripts that only lack their first line.
        ("echo '<html>404: Not Found'\n", None),
        ("{ echo; }\n", None),
        ("error() { exit 1; }\n", None),
    ];
    let attempts = files.iter().enumerate().map(|(number, (contents, _))| {
        let path = format!("a/{number}");
        put(source(&path), 0o755, contents);
        fails(&path, "bad-format", "ENOEXEC")
    });
    let attempts: Vec<_> = attempts.collect();
    for (line, (_, what)) in through(Mount::beside(&[]), &attempts).iter().zip(files) {
        assert!(line["detail"].as_str().unwrap().contains(what.unwrap_or("neither")), "{line}");
        assert_eq!(line["remedy"].as_str().unwrap().contains("#!"), what.is_none(), "{line}");
    }
}

/// A container runtime leaves one when it is told to bind a driver that is not there.
fn a_directory_in_a_drivers_place_is_always_logged() {
    std::fs::create_dir_all(source(DRIVER)).unwrap();
    through(Mount::beside(&[]), &vec![fails(DRIVER, "not-a-file", "EACCES"); 3]);
}

fn a_symlink_into_the_mount() {
    put(source(DRIVER), 0o550, SCRIPT);
    symlink(scratch("mnt").join(DRIVER), scratch("link")).unwrap();
    symlink("mnt/nodeagent~uds/absent", scratch("dangling")).unwrap();
    let outside = |name| scratch(name).to_str().unwrap().to_owned();
    let attempts = [
        starts(&outside("link"), "ok").by(NOBODY),
        fails(&outside("link"), "no-permission", "EACCES"),
        fails(&outside("dangling"), "missing-file", "ENOENT"),
    ];
    let lines = through(Mount::beside(&[]), &attempts);
    let paths: Vec<_> = lines.iter().map(|line| &line["path"]).collect();
    assert_eq!(paths, [DRIVER, DRIVER, "nodeagent~uds/absent"]);
}

fn an_interpreter_on_the_mount() {
    let line = |name| format!("#!{}\n", scratch("mnt").join(name).display());
    put(source("tools/true"), 0o550, std::fs::read("/bin/true").unwrap());
    put(source("a/script"), 0o755, line("tools/true"));
    put(source("a/orphan"), 0o755, line("tools/absent"));
    put(source("a/itself"), 0o755, line("a/itself"));
    let attempts = [
        starts("a/script", "ok").by(NOBODY),
        fails("a/script", "bad-interpreter", "EACCES"),
        fails("a/orphan", "missing-interpreter", "ENOENT"),
        fails("a/itself", "interpreter-loop", "ELOOP"),
    ];
    let lines = through(Mount::beside(&[]), &attempts);
    assert_eq!(lines[0]["grant"], "default");
    for (line, attempt) in lines.iter().zip(attempts) {
        assert_eq!(line["path"], attempt.path);
    }
}

/// execvp(3) goes on to the next directory of `PATH` after ENOENT.
fn a_failure_is_not_hidden_by_the_callers_next_program() {
    put(source("a/true"), 0o755, "#!/absent\n");
    put(source("b/true"), 0o755, cases::elf("/absent"));
    let mount = Mount::beside(&[]);
    sh("env PATH=mnt/a:mnt/b:/bin true");
    let causes = Vec::from_iter(mount.stop().iter().map(|line| line["cause"].clone()));
    assert_eq!(causes, ["missing-interpreter", "missing-loader"]);
}

fn an_interpreter_that_goes_bad_is_noticed() {
    let changes = [
        ("chmod 700 /run/0/bin", "EACCES"),
        ("chmod 700 /run/1/bin/true", "EACCES"),
        ("ln -sfn absent /run/2/link", "ENOENT"),
        ("mount -t tmpfs tmpfs /run/3/bin", "ENOENT"),
        ("mount --bind -o noexec /run/4/bin /run/4/bin", "EACCES"),
    ];
    for number in 0..changes.len() {
        sh(&format!(
            "mkdir -p /run/{number}/bin; cd /run/{number}; cp /bin/true bin; ln -s bin link"
        ));
        put(source(&format!("a/{number}")), 0o755, format!("#!/run/{number}/link/true\n"));
    }
    let mount = Mount::beside(&[]);
    for (number, (change, errno)) in changes.into_iter().enumerate() {
        let driver = mount.path(format!("a/{number}"));
        assert_eq!(exec_as(STRANGER, &driver), Ok(true));
        assert_eq!(mount.wait_for(2 * number + 1, "exec").last().unwrap()["cause"], "ok");
        sh(change);
        assert!(exec_as(STRANGER, &driver).is_err());
        assert_eq!(mount.wait_for(2 * number + 2, "exec").last().unwrap()["errno"], errno);
    }
}
