//! `execfs log`: its table, its filters and its summary.

mod files;
pub mod records;

use serde_json::{Value, json};

use crate::support::*;
use files::*;
use records::*;

suite! {
    []
    the_table_is_in_local_time_with_remedies_and_folds,
    a_fold_never_hides_how_a_call_went_last,
    each_filter_selects_its_records,
    bad_options_are_bad_usage,
    the_summary_follows_an_incident_to_its_cure,
    a_driver_that_starts_and_ends_badly_stands_out,
    an_unsupported_verb_is_no_failure,
    a_removed_plugin_is_neither_failing_nor_well,
    a_change_shows_what_differs,
    a_change_counts_from_its_time,
        pods_are_named_and_kept_apart,
    a_fault_that_is_only_partly_known_can_be_cured_too,
    an_unknown_outcome_neither_cures_nor_blames,
    a_flood_of_paths_does_not_hide_another_user,
    a_callers_text_stays_data,
    torn_and_foreign_lines_are_skipped_by_number,
    a_later_release_is_tolerated,
    a_clock_that_was_set_back_changes_no_order,
    the_last_n_records_need_little_memory,
    a_copy_with_a_bom_and_crlf_reads_the_same,
    a_file_that_is_no_log_is_an_error,
    follow_goes_on_across_every_kind_of_rotation,
    follow_shows_a_failure_at_once_and_gathers_its_repeats,
    follow_ends_when_its_reader_does;
    [Tool("gzip")] rotated_files_are_read_oldest_first, a_damaged_archive_costs_only_itself;
    [Root] a_copy_needs_no_root, the_log_is_found_with_no_mount_running;
}

fn summary(options: &[&str]) -> Value {
    log(&[options, &["--summary", "--json"]].concat()).exits(0).json()
}

/// The cause and state of each problem of the first row.
fn problems() -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    let problems = summary(&[])["drivers"][0]["problems"].as_array().unwrap().clone();
    problems.iter().map(|it| word(&it["cause"]) + " " + &word(&it["state"])).collect()
}

fn the_table_is_in_local_time_with_remedies_and_folds() {
    let round = |n| [attempt(n, NOBODY, DRIVER, "no-permission"), attempt(n, 0, DRIVER, "ok")];
    write(LOG, (0..100).flat_map(round));
    let expected = "\
TIME                    UID  CALLER                   EVENT    WHAT
2026-03-10 14:00:00   65534  caller                   FAILED   nodeagent~uds/uds init: \
no-permission (EACCES) [100 times, until 14:01:39]
    It is no-permission.
    remedy: Mend no-permission.
2026-03-10 14:00:00       0  caller                   started  nodeagent~uds/uds init, \
by grant default [100 times, until 14:01:39]
";
    assert_eq!(log(&[]).exits(0).stdout, expected);
}

fn a_fold_never_hides_how_a_call_went_last() {
    let causes = ["ok", "ok", "busy", "ok"];
    write(LOG, (0..).zip(causes).map(|(second, cause)| attempt(second, NOBODY, DRIVER, cause)));
    let table = log(&[]).exits(0).stdout;
    let events: Vec<_> = table.lines().filter_map(|row| row.split_whitespace().nth(4)).collect();
    assert_eq!(events, ["WHAT", "started", "FAILED", "started"]);
}

fn each_filter_selects_its_records() {
    write(
        LOG,
        [
            event(0, "start", json!({"version": "0.1.0", "grants": 1})),
            attempt(60, NOBODY, DRIVER, "ok"),
            exit(60, json!({"status": 3})),
            attempt(120, STRANGER, DRIVER, "no-permission"),
            attempt(3600, 0, "a[1]/b", "missing-file"),
        ],
    );
    let cases: &[(&[&str], &[u32])] = &[
        (&[], &[0, 60, 60, 120, 3600]),
        (&["--failed"], &[60, 120, 3600]),
        (&["--user", "65534"], &[60, 60]),
        (&["--user", "root,1234"], &[120, 3600]),
        (&["--path", "./nodeagent~uds/"], &[60, 60, 120]),
        (&["--path", "/mnt/nodeagent~uds/uds"], &[60, 60, 120]),
        (&["--path", "*/b"], &[3600]),
        (&["--path", "a[1]/b"], &[3600]),
        (&["--path", "nodeagent"], &[]),
        (&["--cause", "no-permission", "--cause", "exit-status"], &[60, 120]),
        (&["--since", "2026-03-10 14:02"], &[120, 3600]),
        (
            &["--since", "2026-03-10 12:01:00 UTC", "--until", "2026-03-10T12:02:00Z"],
            &[60, 60, 120],
        ),
        (&["--since", "+100 years"], &[]),
        (&["--until", "-100 years"], &[]),
        (&["-n", "2"], &[120, 3600]),
        (&["-n", "1", "--user", "1234"], &[120]),
        (&["-n", "0"], &[]),
    ];
    for (options, expected) in cases {
        assert_eq!(seconds(options), *expected, "{options:?}");
    }
    log(&["--cause", "no-permision"]).exits(0).says("no known cause").says("no records match");
}

fn bad_options_are_bad_usage() {
    write(LOG, []);
    log(&["--since", "01/02/2026"]).exits(2).says("10 min ago");
    log(&["--since", "today", "--until", "yesterday"]).exits(2).says("later than");
    log(&["--user", "no-such-user"]).exits(2).says("no such user");
    log(&["--summary", "--follow"]).exits(2);
    execfs(&["log", LOG]).exits(2).says("--file");
}

fn the_summary_follows_an_incident_to_its_cure() {
    let mut story = Vec::from_iter((0..3).map(|n| attempt(n, NOBODY, DRIVER, "missing-file")));
    let mut then = |record| {
        story.push(record);
        write(LOG, story.clone());
        log(&["--summary"]).exits(0)
    };
    then(event(10, "change", json!({"path": DRIVER, "change": "installed", "mode": "0550"})))
        .says("missing-file (ENOENT) 3 times, 2026-03-10 14:00:00 to 14:00:02: still failing")
        .says("Since then the plugin was installed (mode 0550)");

    let refused = then(attempt(11, NOBODY, DRIVER, "no-permission"));
    let refused = refused.says("FAILING").says("began after the plugin was installed");
    assert!(
        refused.stdout.contains("Mend no-permission") && !refused.stdout.contains("Mend missing")
    );
    then(attempt(12, 0, DRIVER, "ok")).says("Still failing: 1 of 2");
    assert_eq!(problems(), ["missing-file superseded", "no-permission failing"]);

    then(event(20, "reload", json!({"grants": 1}))).says("Since then the policy was reloaded");
    then(attempt(21, NOBODY, DRIVER, "ok")).says("Nothing is failing").says("cured at 14:00:21");
    assert_eq!(problems(), ["missing-file cured", "no-permission cured"]);
    let failed = summary(&["--failed"]);
    let [row] = &failed["drivers"].as_array().unwrap()[..] else { panic!("{failed}") };
    assert_eq!(json!([row["state"], row["failed"], row["started"]]), json!(["cured", 4, 1]));
    assert_eq!(json!([row["first"], row["last"]]), json!([time(0), time(21)]));

    then(attempt(30, NOBODY, DRIVER, "missing-file")).says("4 times");
    assert_eq!(problems(), ["no-permission cured", "missing-file failing"]);
    then(event(31, "lost", json!({"count": 17}))).says("lost before they reached the log: 17");
}

fn a_driver_that_starts_and_ends_badly_stands_out() {
    let call = |second, verb: &str, end| {
        [with(attempt(second, NOBODY, DRIVER, "ok"), json!({"verb": verb})), exit(second, end)]
    };
    let mut story = vec![
        call(0, "init", json!({"signal": "SIGSEGV"})),
        call(1, "attach", json!({"status": 127})),
        call(2, "detach", json!({"status": 0})),
    ];
    write(LOG, story.concat());
    log(&[]).says("KILLED   nodeagent~uds/uds init: SIGSEGV").says("attach: status 127");
    log(&["--summary"]).says("FAILING").says("2 ended badly").says("exited with status 127");

    story.push(call(3, "init", json!({"status": 0})));
    write(LOG, story.concat());
    assert_eq!(problems(), ["signal cured", "exit-status failing"]);
}

fn a_fault_that_is_only_partly_known_can_be_cured_too() {
    let faults = [exit(0, json!({"status": 1})), attempt(1, NOBODY, "nodeagent~uds", "no-search")];
    write(LOG, faults.clone());
    log(&["--summary"]).says("Still failing: 2 of 2").says("by an unknown caller");
    write(
        LOG,
        [faults, [attempt(2, NOBODY, DRIVER, "ok"), exit(2, json!({"status": 0}))]].concat(),
    );
    log(&["--summary"]).says("Nothing is failing");
}

fn an_unknown_outcome_neither_cures_nor_blames() {
    write(LOG, [attempt(0, NOBODY, DRIVER, "busy"), attempt(1, NOBODY, DRIVER, "unknown")]);
    assert_eq!(problems(), ["busy failing", "unknown unknown"]);
}

fn a_flood_of_paths_does_not_hide_another_user() {
    let junk = (0..3000).map(|n| attempt(1, STRANGER, &format!("x/{n:04000}"), "missing-file"));
    write(LOG, [attempt(0, NOBODY, DRIVER, "no-permission")].into_iter().chain(junk));
    let report = log(&["--summary"]).exits(0).says("Mend no-permission").says("are left out");
    assert!(report.stdout.lines().count() < 70);
    let summary = summary(&[]);
    let kept = summary["drivers"].as_array().unwrap().len() as u64;
    assert_eq!(kept + summary["omitted"].as_u64().unwrap(), 3001);
}

fn a_callers_text_stays_data() {
    const HOSTILE: &str = "a\n\r\x1b[2J\u{9b}\u{202e}z";
    let names = "path verb exe container errno cause grant detail remedy signal change mode error \
                 version reason mount";
    let fields = Value::from_iter(names.split(' ').map(|name| (name, HOSTILE)));
    let kinds = ["start", "change", "exec", "exit", "reload", "stop", HOSTILE];
    let record = |kind| with(event(1, kind, fields.clone()), json!({"outcome": "failed"}));
    write(LOG, kinds.map(record));
    for options in [&[][..], &["--summary"], &["--json"], &["--summary", "--json"]] {
        let shown = log(options).exits(0).stdout;
        assert!(!shown.contains(['\r', '\x1b', '\u{9b}', '\u{202e}']) && !shown.contains("a\n"));
    }
    log(&[]).says(r"a\x0a\x0d\x1b[2J\xc2\x9b\xe2\x80\xaez");
    assert_eq!(log(&["--json", "-n", "1"]).json(), record(HOSTILE));
}

fn call(second: u32, verb: &str, status: i32, caller: Value) -> [Value; 2] {
    let exec = with(attempt(second, NOBODY, DRIVER, "ok"), json!({"verb": verb}));
    [with(exec, caller), exit(second, json!({"status": status}))]
}

fn an_unsupported_verb_is_no_failure() {
    for (calls, state) in [
        (&[("getvolumename", 1)][..], "ok"),
        (&[("getvolumename", 2)], "failing"),
        (&[("mount", 1)], "failing"),
        (&[("init", 1)], "failing"),
        (&[("ADD", 1), ("DEL", 0)], "failing"),
        (&[("ADD", 1), ("ADD", 0)], "cured"),
    ] {
        write(
            LOG,
            (0..).zip(calls).flat_map(|(at, &(verb, status))| call(at, verb, status, json!({}))),
        );
        assert_eq!(summary(&[])["drivers"][0]["state"], state, "{calls:?}");
        assert_eq!(seconds(&["--failed"]).is_empty(), state == "ok");
        assert_eq!(seconds(&["--failed", "-n", "1"]).is_empty(), state == "ok");
    }
}

fn a_removed_plugin_is_neither_failing_nor_well() {
    let mut records = call(1, "mount", 3, json!({})).to_vec();
    records.push(event(2, "change", json!({"path": DRIVER, "change": "removed"})));
    write(LOG, records.clone());
    assert_eq!(summary(&[])["drivers"][0]["state"], "removed");
    let text = log(&["--summary"]).exits(0).says("execfs doctor").stdout;
    assert!(!text.contains("FAILING") && !text.contains("Nothing is failing"), "{text}");
    records.push(attempt(3, NOBODY, DRIVER, "missing-file"));
    write(LOG, records);
    assert_eq!(summary(&[])["drivers"][0]["state"], "failing");
}

fn a_change_shows_what_differs() {
    let facts = |mode: &str, owner: u32, digest: &str| json!({"mode": mode, "owner": owner, "group": 0, "size": 9, "sha256": digest.repeat(64)});
    let change = |second, path: &str, change: &str, mut now: Value, was: Value| {
        (now["path"], now["change"], now["was"]) = (path.into(), change.into(), was);
        event(second, "change", now)
    };
    let [first, other, private] = [("0550", 0, "a"), ("0550", 0, "b"), ("0700", 7, "b")]
        .map(|(mode, owner, digest)| facts(mode, owner, digest));
    write(
        LOG,
        [
            change(1, DRIVER, "installed", first.clone(), Value::Null),
            change(2, DRIVER, "replaced", first.clone(), first.clone()),
            change(3, DRIVER, "replaced", other.clone(), first),
            change(4, DRIVER, "permissions", private, other),
            attempt(5, NOBODY, DRIVER, "ok"),
            change(
                6,
                "nodeagent~uds",
                "permissions",
                json!({"mode": "0700"}),
                json!({"mode": "0755"}),
            ),
            change(7, "nodeagent~uds/scratch", "removed", json!({}), facts("0644", 0, "c")),
            attempt(8, NOBODY, DRIVER, "no-search"),
        ],
    );
    log(&[])
        .says("was installed (mode 0550, owner 0:0, size 9, sha256 aaaaaaaaaaaa)")
        .says("was replaced (same contents)")
        .says("was replaced (sha256 aaaaaaaaaaaa to bbbbbbbbbbbb)")
        .says("had its permissions changed (mode 0550 to 0700, owner 0:0 to 7:0)");
    log(&["--summary"]).says("began after its directory had its permissions changed (mode 0700)");
    assert_eq!(summary(&[])["removed"], json!([]));
}

/// An exec can fail on a new file before the line of that change is written.
fn a_change_counts_from_its_time() {
    let replaced = |time| event(time, "change", json!({"path": DRIVER, "change": "replaced"}));
    let refused = attempt(20, NOBODY, DRIVER, "no-permission");
    // In the third case, the clock has been set back.
    for (time, came_first) in [(19, true), (21, false), (10, false)] {
        write(LOG, [attempt(1, NOBODY, DRIVER, "ok"), refused.clone(), replaced(time)]);
        let said = log(&["--summary"]).exits(0).stdout;
        assert_eq!(said.contains("began after the plugin was replaced"), came_first, "{said}");
        assert_eq!(said.contains("Since then the plugin was replaced"), !came_first, "{said}");
    }
}

fn pods_are_named_and_kept_apart() {
    let pod = |name: &str| json!({"pod": name, "container_name": "main"});
    write(LOG, [call(1, "mount", 3, pod("a/one")), call(2, "mount", 0, pod("b/two"))].concat());
    let table = log(&[]).exits(0).says("in pod b/two, container main").stdout;
    let exit = table.lines().find(|row| row.contains("EXITED")).unwrap();
    assert!(exit.contains("caller") && exit.contains("pod a/one"), "{exit}");
    let drivers = &summary(&[])["drivers"];
    let rows = [0, 1].map(|row| json!([drivers[row]["pod"], drivers[row]["state"]]));
    assert_eq!(rows, [json!(["a/one", "failing"]), json!(["b/two", "ok"])]);
    assert_eq!(seconds(&["--pod", "a/*"]), [1, 1]);
    assert_eq!(seconds(&["--pod", "tw?"]), [2, 2]);
}
