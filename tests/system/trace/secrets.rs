//! A secret in every place where a plugin of each kind gets or gives one, and in no output or log.
//!
//! Each secret starts with `hunter2`, and its end says where it was planted.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::consumer::*;
use crate::support::trace::Trace;
use crate::support::*;

/// `hunter2-option`, as the kubelet passes it.
const ENCODED: &str = "aHVudGVyMi1vcHRpb24=";

/// It prints all that it is given, as a careless script does, and fails if `FAIL` is set.
const DRIVER_SCRIPT: &str = r#"#!/bin/sh
set -x
password=$(echo "$3" | sed -n 's/.*secret\/login":"\([^"]*\).*/\1/p' | base64 -d)
"${0%/*}/tool" "$password" >/dev/null
: "$password" "$VAULT_TOKEN" "$HTTPS_PROXY"
echo "{\"status\":\"Success\",\"message\":\"$password\"}"
exit ${FAIL-0}
"#;
const CNI_SCRIPT: &str = r#"#!/bin/sh
set -x
network=$(cat)
: "$CNI_ARGS" "$VAULT_TOKEN" "$network"
[ $CNI_COMMAND = VERSION ] || "${0%/*}/tool" >/dev/null
echo '{"cniVersion":"1.0.0"}'
exit ${FAIL-0}
"#;
const PROVIDER_SCRIPT: &str = r#"#!/bin/sh
set -x
request=$(cat)
: "$@" "$VAULT_TOKEN"
echo '{"kind":"CredentialProviderResponse","auth":{"a":{"username":"u","password":"hunter2-reply"}}}'
exit ${FAIL-0}
"#;

fn call_each(failure: &str) {
    let options = json!({"kubernetes.io/secret/login": ENCODED, "password": "hunter2-plain"});
    sh(&format!(
        r#"export {failure} VAULT_TOKEN=hunter2-variable HTTPS_PROXY=http://u:hunter2-proxy@proxy
        top/drivers/a~x/x mount /volume '{options}' 2>&1 || :
        echo '{{"etcd_key":"hunter2-network"}}' | CNI_COMMAND=ADD CNI_ARGS='A=b;Token=hunter2-args' top/bin/net || :
        echo '{{"serviceAccountToken":"hunter2-request"}}' | top/bin/cloud init --token hunter2-argument || :"#
    ));
}

#[track_caller]
fn assert_clean(place: &str, text: &str) {
    assert!(!text.contains("hunter2") && !text.contains(ENCODED), "{place}:\n{text}");
}

pub fn no_command_shows_a_secret() {
    put("top/drivers/a~x/x", 0o755, DRIVER_SCRIPT);
    put("top/bin/net", 0o755, CNI_SCRIPT);
    put("top/bin/cloud", 0o755, PROVIDER_SCRIPT);
    for tool in ["top/drivers/a~x/tool", "top/bin/tool"] {
        put(tool, 0o755, "#!/bin/sh\necho hunter2-tool \"$@\"");
    }
    let provider = json!({
        "name": "cloud",
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": ["*.invalid"],
        "defaultCacheDuration": "1h",
        "args": ["--token=hunter2-file"],
        "env": [{"name": "A", "value": "hunter2-file"}],
    });
    let providers = json!({"kind": "CredentialProviderConfig", "providers": [provider]});
    put("providers.json", 0o600, providers.to_string());
    let network = json!({"cniVersion": "1.0.0", "name": "n", "type": "net", "key": "hunter2-file"});
    put("net.d/10.conf", 0o600, network.to_string());
    let [bin, networks] = ["top/bin", "net.d"].map(absolute);
    let section = "[plugins.'io.containerd.cri.v1.runtime'.cni]";
    let config = format!("version = 3\n{section}\nbin_dirs = [{bin:?}]\nconf_dir = {networks:?}");
    put("containerd.toml", 0o644, config);

    let _mounts = [("top/drivers", "flexvolume"), ("top/bin", "cni")].map(|(directory, kind)| {
        let mut daemon = Command::new(binary());
        daemon.env("EXECFS_LOG", "debug").stderr(File::create(format!("{kind}.err")).unwrap());
        Mount::start_logging(
            daemon,
            directory,
            directory,
            &format!("{kind}.jsonl"),
            &["--kind", kind],
        )
    });
    let launcher = r#"exec env VAULT_TOKEN=hunter2-consumer "$@""#;
    let flags = [
        format!("--volume-plugin-dir={}", absolute("top/drivers")),
        format!("--image-credential-provider-bin-dir={bin}"),
        format!("--image-credential-provider-config={}", absolute("providers.json")),
    ];
    let kubelet = StandIn::launch(launcher, "kubelet", &flags.each_ref().map(String::as_str));
    let _runtime = StandIn::launch(launcher, "containerd", &["-c", &absolute("containerd.toml")]);

    for arguments in [&["--json"][..], &[], &["top", "--kind=cni", "--json"]] {
        let trace = Trace::start(arguments);
        ["UNUSED=", "FAIL=1"].into_iter().for_each(call_each);
        let output = trace.stop().says("10 calls ended").says("[masked]").says("base64 -d");
        assert_clean(&format!("trace {arguments:?}"), &format!("{output:?}"));
    }
    let probe = execfs(&["doctor", "--probe"]).says("Its `init`").says("Its `VERSION`");
    assert_clean("doctor --probe", &format!("{:?}", probe.says("[masked]")));
    for command in [
        "doctor --probe --json",
        "doctor top/bin --kind cni --probe",
        &format!("doctor --pid {} --probe", kubelet.pid()),
        "log",
        "log --json",
        "log --summary",
        "log --summary --json",
        "status",
        "status --json",
        "status --prometheus",
        "suggest top/drivers",
        "why top/drivers/a~x/x",
        &format!("why --pid {} {bin}/cloud", kubelet.pid()),
        "install top/bin --dry-run",
    ] {
        let output = execfs(&Vec::from_iter(command.split(' ')));
        assert!(!output.stderr.contains("Usage:"), "{command}: {output:?}");
        assert_clean(command, &format!("{output:?}"));
    }
    let files = sh("ls *.jsonl *.err; find /run/execfs -type f");
    assert!(sh("cat *.jsonl").contains(r#""verb":"mount""#));
    for file in files.lines() {
        assert_clean(file, &String::from_utf8_lossy(&fs::read(file).unwrap()));
    }
}

/// With no consumer running, nothing says what the directory holds.
pub fn a_call_that_is_not_known_is_hidden() {
    let script = "#!/bin/sh\necho hunter2; echo ${FAIL-hunter2} >&2; exit ${FAIL-0}";
    put("top/bin/cloud", 0o755, script);
    put("top/bin/named", 0o755, PROVIDER_SCRIPT);
    put("top/bin/net", 0o755, "#!/bin/sh\necho '{\"code\":9,\"msg\":\"no addresses\"}'; exit 1");
    put("top/a~x/x", 0o755, "#!/bin/sh\necho \"$A\"");
    for arguments in
        ["top", "top/bin --kind=flexvolume", "top/bin --kind=cni", "top --kind=credential-provider"]
    {
        let trace = Trace::start(&Vec::from_iter(arguments.split(' ').chain(["--json"])));
        let call = |command: &str| trace.of(|| sh(&format!("{command} </dev/null || :")));
        let shown = |call: &Value| json!([call["kind"], call["stdout"], call["stderr"]]);
        for command in ["top/bin/cloud", "top/bin/cloud init", "CNI_COMMAND=GET top/bin/cloud"] {
            let line = call(command);
            assert_eq!(shown(&line), json!([null, "", ""]), "{arguments}: {command}");
            assert_eq!([&line["stdout_bytes"], &line["stderr_bytes"]], [8, 8]);
            assert!(line["hidden"].as_str().unwrap().contains(&absolute("top/bin/cloud")));
        }
        assert_eq!(shown(&call("FAIL=3 top/bin/cloud")), json!([null, "", "3\n"]));
        let provider = call("CNI_COMMAND=ADD top/bin/named");
        assert_eq!(shown(&provider), json!(["credential-provider", null, ""]));
        let network = call("CNI_COMMAND=ADD top/bin/net");
        assert_eq!([&network["kind"], &network["verb"]], ["cni", "ADD"]);
        assert!(network["detail"].as_str().unwrap().contains("no addresses"));
        if !arguments.starts_with("top/bin") {
            // The variable's name lies beyond all that is read.
            let long = "A=hunter2 top/a~x/x mount $(seq 60000) --token hunter2";
            assert_eq!(shown(&call(long)), json!(["flexvolume", "", ""]));
        }
        assert_clean(arguments, &format!("{:?}", trace.stop()));
    }
}
