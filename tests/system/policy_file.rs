//! The configuration file, through `execfs check`: spellings, refusals, limits and the survey.

use std::fs::File;

use rustix::io::Errno;
use serde_json::{Value, json};

use crate::support::*;

suite! {
    []
    every_ordinary_spelling_gives_the_same_grants,
    every_bad_file_is_refused_with_its_line_and_cause,
    the_limits_hold_exactly,
    what_is_no_file_is_refused_at_once,
    check_says_what_is_granted_in_plain_words;
    [Root]
    check_lists_what_is_covered_and_what_stays_closed,
    check_needs_no_root_and_only_warns_of_a_writable_file,
    a_host_whose_nobody_is_99_gets_a_warning,
    check_looks_under_a_mount_and_agrees_with_the_kernel,
    a_file_that_others_could_change_is_never_applied,
    flags_override_the_file;
}

const FILE: &str = "policy.toml";

fn check(contents: impl AsRef<[u8]>, options: &[&str]) -> Finished {
    put(scratch(FILE), 0o644, contents);
    execfs(&[&["check", FILE], options].concat())
}

fn every_ordinary_spelling_gives_the_same_grants() {
    let plain = "version = 1\n\n[[grant]]\nname = \"kcm\"\nusers = [0]\ngroups = []\n\
                 paths = [\"a~b/b\"]\naccess = \"execute\"\n";
    let changes = [
        ("version = 1\n", ""),
        ("version = 1", "version = \"1\""),
        ("version", "\u{feff}version"),
        ("\n", "\r\n"),
        ("\n", " \t# a comment\n\n  "),
        (" = ", "="),
        ("\"", "'"),
        ("[0]", "[\"root\"]"),
        ("[0]", "[\"0\"]"),
        ("[0]", "0"),
        ("[0]", "\"root\""),
        ("[0]", "[\n  0,\n  \" root \",\n]"),
        ("groups = []\n", ""),
        ("[\"a~b/b\"]", "\"a~b/b\""),
        ("a~b/b", "./a~b/b"),
        ("a~b/b", "a~b//b/"),
        ("[[grant]]", "[grant]"),
        ("\"execute\"\n", "\"Execute\""),
        ("access = \"execute\"\n", ""),
    ];
    let expected = json!([{"name": "kcm", "users": [0], "groups": [], "paths": ["a~b/b"], "access": "execute"}]);
    let inline = "grant = [{ name = 'kcm', users = 0, paths = 'a~b/b' }]".to_owned();
    let spellings = changes.map(|(from, to)| plain.replace(from, to));
    assert!(!spellings.contains(&plain.to_owned()));
    for spelling in spellings.into_iter().chain([plain.into(), inline]) {
        assert_eq!(check(&spelling, &["--json"]).exits(0).json()["grants"], expected, "{spelling}");
    }
}

fn every_bad_file_is_refused_with_its_line_and_cause() {
    let grant = |line: &str| format!("[[grant]]\n{line}\n");
    let twice = "[[grant]]\nname = 'a'\nusers = 1\npaths = 'x'\n".repeat(2);
    let cases = [
        ("\nsorce = '/a'".into(), 2, "unknown key \"sorce\"", "did you mean `source`?"),
        ("users = [1]".into(), 1, "unknown key \"users\"", "under a [[grant]]"),
        ("[[grants]]".into(), 1, "unknown key \"grants\"", "did you mean `grant`?"),
        (grant("user = [1]"), 2, "unknown key \"user\"", "did you mean `users`?"),
        (grant("log = '/l'"), 2, "unknown key \"log\"", "above the first [[grant]]"),
        (grant("users = [\n'no-such-user']"), 3, "unknown user \"no-such-user\"", "its number"),
        (grant("groups = 'no-such-group'"), 2, "unknown group \"no-such-group\"", "its number"),
        (grant("users = [4294967295]"), 2, "4294967295 is not a valid user id", "65534"),
        (grant("groups = ['4294967296']"), 2, "4294967296 is not a valid group id", "0 to"),
        (grant("users = [-1]"), 2, "-1 is not a valid user id", "0 to"),
        (grant("users = [65534.0]"), 2, "type float", "a whole number"),
        (grant("paths = ['a/../b']"), 2, "it contains \"..\"", "from the mount down"),
        (grant("paths = ['/a/b']"), 2, "relative to the mount", "from the mount down"),
        (grant("paths = ['a/[b']"), 2, "not a valid glob", "close each"),
        (grant("paths = ['**']"), 2, "\"**\" is not supported", "list each depth"),
        (grant("paths = ['./']"), 2, "names no file", "from the mount down"),
        (grant("access = 'write'"), 2, "unknown access \"write\"", "nothing gives write"),
        (grant("paths = ['a']\nusers = []"), 1, "names no one", "users = [65534]"),
        (grant("users = [1]"), 1, "has no paths", "paths = [\"*/*\"]"),
        (twice, 6, "duplicate grant name \"a\", first used on line 2", "rename"),
        ("new = 1\nversion = 2".into(), 2, "version 2 is newer", "upgrade"),
        ("source = 'plugins'".into(), 1, "is not absolute", "in full"),
        ("name = '../x'".into(), 1, "cannot be the name of a mount", "letters"),
        ("passthrough = 'no'".into(), 1, "type string", "true or false"),
        (grant("users\u{a0}= 1"), 2, "not valid TOML", "replace U+00A0"),
        (grant("paths = “a/b”"), 2, "not valid TOML", "replace U+201C"),
        ("version = 1\rallow = 1\r".into(), 1, "not valid TOML", "not CR"),
        (grant("users: [1]"), 2, "not valid TOML", "key = "),
        (grant("users = 1\nusers = 2"), 3, "duplicate key", "key = "),
        (format!("a = {}", "[".repeat(100_000)), 1, "not valid TOML", "key = "),
    ];
    for (contents, line, cause, step) in cases {
        let refused = check(contents, &[]).exits(2).says(&format!("{FILE}:{line}: "));
        assert_eq!(refused.says(cause).says(step).stdout, "");
    }
    check(b"\xff\xfev\0", &[]).exits(2).says(":1: this is not UTF-8");
}

fn the_limits_hold_exactly() {
    fn list(count: usize, item: impl Fn(usize) -> String) -> String {
        (0..count).map(item).collect()
    }
    type Contents = fn(usize) -> String;
    let limits: [(usize, &str, Contents); 4] = [
        (1 << 20, "the limit is 1 MiB", |count| "#".repeat(count)),
        (4096, "too many grants", |count| "[[grant]]\nusers = 1\npaths = 'a'\n".repeat(count)),
        (16384, "too many paths", |count| {
            format!("[[grant]]\nusers = 1\npaths = [{}]", list(count, |n| format!("'a/{n}*',")))
        }),
        (256, "too many users and groups", |count| {
            format!("[[grant]]\npaths = 'a'\nusers = [{}]", list(count, |n| format!("{n},")))
        }),
    ];
    for (limit, cause, file) in limits {
        check(file(limit), &["."]).exits(0);
        check(file(limit + 1), &[]).exits(2).says(cause);
    }
    // Read whole, this would need a terabyte.
    File::create(FILE).unwrap().set_len(1 << 40).unwrap();
    execfs(&["check", FILE]).exits(2).says("too large");
}

fn what_is_no_file_is_refused_at_once() {
    sh("mkfifo fifo");
    for path in ["fifo", ".", "/dev/zero"] {
        execfs(&["check", path]).exits(2).says("not a regular file");
    }
    execfs(&["check", FILE]).exits(2).says("policy.toml: No such file");
    check("", &["missing"]).exits(2).says("missing: No such file");
    check("", &[FILE]).exits(2).says("not a directory");
}

fn check_says_what_is_granted_in_plain_words() {
    check("", &[]).exits(0).says("has no grant");
    let policy = "allow = [65534]\n[[grant]]\nname = 'conf'\nusers = [1, 2]\ngroups = 3\n\
                  paths = ['a/*.conf']\naccess = 'read'\n";
    put(scratch("piped"), 0o666, policy);
    assert!(sh(&format!("cat piped | '{}' check -", binary().display())).contains("2 grants"));
    check(policy, &[])
        .exits(0)
        .says("conf: uid 1, uid 2 and members of gid 3 may read the files at\n  a/*.conf\n")
        .says("default: uid 65534 may read and execute the programs at\n  */*\n");
}

fn check_lists_what_is_covered_and_what_stays_closed() {
    for (path, mode) in [
        ("open/driver", 0o550),
        ("open/notes", 0o644),
        ("open/linked", 0o550),
        ("shut/driver", 0o755),
        ("shut/secret", 0o600),
        ("shut/.settings", 0o644),
        ("shut/below/data", 0o666),
        (".apart/notes", 0o644),
    ] {
        put(scratch("source").join(path), mode, SCRIPT);
    }
    sh("cd source; chmod 750 shut .apart; ln open/linked .link; mkfifo -m 622 shut/.pipe");
    let policy = "[[grant]]\nname = 'kcm'\nusers = 65534\npaths = ['*/*', 'gone/driver']\n";
    let report = check(policy, &["source", "--json"]).exits(0).json();
    let column = |list: &str, key: &str| -> Value {
        report[list].as_array().unwrap().iter().map(|item| item[key].clone()).collect()
    };
    assert_eq!(column("covered", "path"), json!(["open/driver", "shut/driver"]));
    assert_eq!(
        column("not_covered", "path"),
        json!(["open/linked", "open/notes", "shut/below", "shut/secret"])
    );
    assert_eq!(
        column("closed", "path"),
        json!(["shut/.pipe", "shut/.settings", "shut/below", "shut/below/data"])
    );
    assert_eq!(column("closed", "access"), json!(["-w-", "r--", "r-x", "rw-"]));
    assert_eq!(
        report["warnings"],
        json!(["in the grant \"kcm\", \"gone/driver\" matches nothing"])
    );

    check(policy, &["source"])
        .says("open/driver (mode 0550), by kcm")
        .says("open/linked: it has more than one hard link")
        .says("shut/.settings (mode 0644): no r-- for uid 65534")
        .says("add a grant with access = \"read\"")
        .says("matches nothing");
}

fn check_needs_no_root_and_only_warns_of_a_writable_file() {
    put(scratch("source/shut/driver"), 0o550, SCRIPT);
    chmod("source/shut", 0o750);
    assert_eq!(check("allow = 65534", &[]).exits(0).stderr, "");
    chmod(FILE, 0o664);
    execfs_as(STRANGER, &["check", FILE, "source"])
        .exits(0)
        .says("uid 65534 may")
        .says("writable by others than root: it has mode 0664")
        .says("cannot look into ./shut");
}

fn a_host_whose_nobody_is_99_gets_a_warning() {
    put(scratch("passwd"), 0o644, "nobody:x:99:99::/:/sbin/nologin\n");
    sh("mount --bind passwd /etc/passwd");
    check("allow = 'nobody'", &[]).exits(0).says("uid 99 may").says("65534 in most containers");
}

fn check_looks_under_a_mount_and_agrees_with_the_kernel() {
    let files = [("shut/driver", 0o550), ("shut/public", 0o644), ("shut/secret", 0o640)];
    files.iter().for_each(|&(path, mode)| put(scratch("source").join(path), mode, SCRIPT));
    chmod("source/shut", 0o700);
    let before = check("allow = 65534", &["source", "--json"]).exits(0).json();
    let mount = Mount::in_place(&["--config", FILE]);
    assert_eq!(execfs(&["check", FILE, "source", "--json"]).exits(0).json(), before);
    execfs(&["check", FILE, "source/shut"]).exits(2).says("a part of an execfs mount");

    for (path, _) in files {
        let lists =
            |list: &str| before[list].as_array().unwrap().iter().any(|it| it["path"] == path);
        let opens = as_user(NOBODY, || File::open(mount.path(path)).is_ok());
        assert_eq!(opens, lists("covered"), "{path}");
        assert_eq!(lists("closed"), path == "shut/public");
    }
}

fn a_file_that_others_could_change_is_never_applied() {
    const KEPT: &str = "etc/policy.toml";
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    put(scratch(KEPT), 0o644, "allow = 65534");
    let mount = Mount::beside(&["--config", KEPT]);
    put(scratch(KEPT), 0o644, "allow = 1234");
    for (fault, repair, cause) in [
        ("chmod g+w etc/*", "chmod g-w etc/*", "has mode 0664"),
        ("chown 1234 etc/*", "chown 0 etc/*", "belongs to uid 1234"),
        ("chmod o+w etc", "chmod o-w etc", "can be replaced"),
    ] {
        sh(fault);
        execfs(&["reload"]).exits(2).says(cause);
        execfs(&["mount", "etc", "--config", KEPT, "--log", "other"]).exits(2).says(cause);
        assert_eq!(exec_as(STRANGER, mount.path(DRIVER)), Err(Errno::ACCESS));
        assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
        sh(repair);
    }
    execfs(&["reload"]).exits(0);
    assert_eq!(exec_as(STRANGER, mount.path(DRIVER)), Ok(true));
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Err(Errno::ACCESS));
}

fn flags_override_the_file() {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    let grant = "[[grant]]\nusers = 7\npaths = '*/uds'";
    put(scratch(FILE), 0o644, format!("source = '/no'\nlog = '/no/log'\nallow = 65534\n{grant}"));
    let mount = Mount::beside(&["--config", FILE, "--allow", "1234"]);
    let runs = [STRANGER, 7, NOBODY].map(|uid| exec_as(uid, mount.path(DRIVER)));
    assert_eq!(runs, [Ok(true), Ok(true), Err(Errno::ACCESS)]);
}
