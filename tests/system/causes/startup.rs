//! Programs that start and cannot work. The real loader, or `env`, says what `why` must say.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::attempt::starts;
use super::cases::source;
use crate::doctor::{finds, mentions};
use crate::support::consumer::StandIn;
use crate::support::*;

/// Runs `path` with only `variables`, and checks `why` against that. For a `failure`, the cause,
/// and a name that both `why` and the real error must give.
#[track_caller]
fn compare(path: &str, variables: &[(&str, &str)], failure: Option<(&str, &str)>) -> Value {
    let command = |program| {
        let mut command = Command::new(program);
        command.env_clear().envs(variables.iter().copied()).uid(STRANGER).gid(STRANGER);
        command
    };
    let real = finish(&mut command(scratch(path)));
    let mut caller = command("/bin/sh".into());
    caller.args(["-c", "echo; read line"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut caller = caller.spawn().unwrap();
    BufReader::new(caller.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let verdict = execfs(&["why", "--json", "--pid", &caller.id().to_string(), path]).json();
    caller.wait().unwrap();

    assert_eq!(real.code == Some(0), failure.is_none(), "{path}: {real:?}");
    assert_eq!(verdict["cause"], failure.map_or("ok", |it| it.0), "{path}: {verdict} {real:?}");
    if let Some((_, name)) = failure {
        real.says(name);
        mentions(&verdict, "detail", name);
    }
    verdict
}

fn lacks(library: &str) -> Option<(&str, &str)> {
    Some(("missing-library", library))
}

/// Builds `lib/libouter.so`, which needs `lib/libinner.so`, and programs that need the first.
fn build(compiler: &str, programs: &[(&str, &str)]) {
    sh(&format!(
        "mkdir lib bin
        echo 'int inner(void) {{ return 0; }}' | {compiler} -shared -o lib/libinner.so -xc -
        echo 'int inner(void); int outer(void) {{ return inner(); }}' |
            {compiler} -shared -fPIC -o lib/libouter.so -xc - -Llib -linner
        echo 'int outer(void); int main(void) {{ return outer(); }}' | {compiler} -c -o main.o -xc -"
    ));
    for (name, options) in programs {
        sh(&format!("{compiler} -o bin/{name} main.o -Llib -louter -Wl,-rpath-link,lib {options}"));
    }
}

const PROGRAMS: [(&str, &str); 3] = [
    ("plain", ""),
    ("rpath", "-Wl,--disable-new-dtags,-rpath,'/absent:$ORIGIN/../lib'"),
    ("runpath", "-Wl,--enable-new-dtags,-rpath,'${ORIGIN}/../lib'"),
];

pub fn libraries_as_glibc_finds_them() {
    build("cc", &PROGRAMS);
    compare("bin/plain", &[], lacks("libouter.so"));
    compare("bin/plain", &[("LD_LIBRARY_PATH", "/absent:lib")], None);
    compare("bin/plain", &[("LD_LIBRARY_PATH", "/absent;lib")], None);
    for (mode, owner, failure) in [
        ("4755", "0:0", lacks("libouter.so")),
        ("2755", "0:0", lacks("libouter.so")),
        ("6755", "1234:1234", None),
    ] {
        sh(&format!(
            "cp bin/plain bin/privileged; chown {owner} bin/privileged; chmod {mode} bin/privileged"
        ));
        compare("bin/privileged", &[("LD_LIBRARY_PATH", "lib")], failure);
    }
    compare("bin/rpath", &[], None);
    // A RUNPATH is not inherited.
    let verdict = compare("bin/runpath", &[], lacks("libinner.so"));
    mentions(&verdict, "detail", "libouter.so needs");

    sh("mkdir -p far/away; ln -s ../../bin/rpath far/away/link; cp bin/rpath far/away/copy");
    compare("far/away/link", &[], None);
    compare("far/away/copy", &[], lacks("libouter.so"));
    put("script", 0o755, "#!bin/plain\n");
    compare("script", &[], lacks("libouter.so"));

    // A library for another processor is passed over, and one that is damaged is not.
    let mut foreign = fs::read("lib/libouter.so").unwrap();
    foreign[18] = 8;
    put("foreign/libouter.so", 0o644, foreign);
    put("damaged/libouter.so", 0o644, "text");
    compare("bin/plain", &[("LD_LIBRARY_PATH", "foreign:lib")], None);
    compare("bin/plain", &[("LD_LIBRARY_PATH", "foreign")], lacks("libouter.so"));
    compare("bin/plain", &[("LD_LIBRARY_PATH", "damaged:lib")], lacks("libouter.so"));

    chmod("lib/libinner.so", 0o444);
    compare("bin/rpath", &[], None);
    chmod("lib/libinner.so", 0o711);
    mentions(&compare("bin/rpath", &[], lacks("libinner.so")), "detail", "may not read");
}

pub fn libraries_as_musl_finds_them() {
    build("musl-gcc", &PROGRAMS);
    compare("bin/plain", &[], lacks("libouter.so"));
    compare("bin/plain", &[("LD_LIBRARY_PATH", "lib")], None);
    compare("bin/plain", &[("LD_LIBRARY_PATH", "/absent;lib")], lacks("libouter.so"));
    compare("bin/rpath", &[], None);
    // Unlike glibc, musl lets a library inherit a RUNPATH.
    compare("bin/runpath", &[], None);

    sh("mkdir -p source listed/etc listed/opt; cp bin/plain source; cp lib/* listed/opt
        cp --parents /lib/ld-musl-* listed; cp -r listed unlisted; cp -r listed default
        echo /absent:/opt >listed/etc/$(basename /lib/ld-musl-* .so.1).path; cp lib/* default/lib");
    for (root, cause) in [("listed", "ok"), ("unlisted", "missing-library"), ("default", "ok")] {
        starts("plain", cause).jailed(root).make(&source(""));
    }
    fs::remove_file("lib/libinner.so").unwrap();
    compare("bin/rpath", &[], lacks("libinner.so"));
}

pub fn libraries_in_another_root() {
    build("cc", &PROGRAMS[..1]);
    sh("mkdir -p source/a~plain bare/etc bare/opt bare/usr/lib; cp bin/plain source/a~plain
        cp --parents $(ldd /bin/true | grep -o '/[^ ]*') bare; cp lib/* bare/opt
        cp -r bare cached; /sbin/ldconfig -r cached /opt
        cp -r bare old; /sbin/ldconfig -c compat -r old /opt
        cp -r cached stale; rm stale/opt/libinner.so
        cp -r bare default; cp lib/* default/usr/lib");
    let missing = "missing-library";
    for (root, cause) in
        [("bare", missing), ("cached", "ok"), ("old", "ok"), ("stale", missing), ("default", "ok")]
    {
        starts("a~plain/plain", cause).jailed(root).make(&source(""));
    }
    let _kubelet = StandIn::kubelet("source");
    mentions(&finds(&[], [missing])[0], "detail", "libouter.so");
}

pub fn symbol_versions() {
    sh("mkdir old new
        echo 'int f(void) { return 0; }' | cc -c -fPIC -o f.o -xc -
        echo 'V_1 { f; };' >old.map; echo 'V_1 {}; V_2 { f; } V_1;' >new.map
        for age in old new; do cc -shared -o $age/libf.so f.o -Wl,--version-script=$age.map; done
        echo 'int f(void); int main(void) { return f(); }' | cc -o driver -xc - -Lnew -lf");
    compare("driver", &[("LD_LIBRARY_PATH", "new:old")], None);
    compare("driver", &[("LD_LIBRARY_PATH", "old:new")], Some(("library-version", "V_2")));
}

/// Which levels fail is up to this processor. None has a fifth.
pub fn a_processor_level() {
    sh("echo 'int main(void) {}' | cc -o built -xc - -Wl,-z,x86-64-v2");
    let mut program = fs::read("built").unwrap();
    let needed = [0x02, 0x80, 0, 0xc0, 4, 0, 0, 0];
    let mask = program.windows(8).position(|bytes| bytes == needed).unwrap() + 8;
    for level in 1..=5 {
        program[mask] = (1 << level) - 1;
        put(source("driver"), 0o755, &program);
        let is_refused = !exec(source("driver")).unwrap().success();
        assert!(is_refused || level < 5);
        let cause = if is_refused { "cpu-level" } else { "ok" };
        let verdict = starts("driver", cause).make(&source(""));
        assert_eq!(verdict.to_string().contains(&format!("built for x86-64-v{level}")), is_refused);
    }
}

pub fn commands_that_env_runs() {
    put("tools/tool", 0o755, program());
    put("private/tool", 0o700, program());
    put("tools/wrapper", 0o755, "#!/usr/bin/env absent\n");
    let missing = |command| Some(("missing-command", command));
    for (line, path, failure) in [
        ("tool", "/bin:tools", None),
        ("tool", "/bin", missing("tool")),
        ("tool", "private:tools", None),
        ("tool", "private", missing("tool")),
        ("tools/tool", "/bin", None),
        ("tool -e", "tools", missing("tool -e")),
        ("-S tool -e", "tools", None),
        ("-S A=b absent -e", "tools", missing("absent")),
        ("-S PATH=tools tool", "/bin", None),
        ("-S -u A 'tool'", "tools", None),
        ("wrapper", "tools", missing("absent")),
    ] {
        put("script", 0o755, format!("#!/usr/bin/env {line} \n"));
        compare("script", &[("PATH", path)], failure);
    }
    put("script", 0o755, "#!/usr/bin/env sh\n");
    compare("script", &[], None);
}
