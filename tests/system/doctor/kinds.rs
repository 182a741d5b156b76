//! CNI plugins and credential providers.

use std::fs;

use serde_json::json;

use super::*;
use crate::support::consumer::*;
use crate::support::trace::Trace;

suite! {
    [Root]
    holds_containerds_network_against_its_directories,
    reads_an_import_by_its_own_version,
    passes_over_a_containerd_that_serves_no_kubelet,
    reads_the_network_that_crio_picks,
    reads_a_network_as_libcni_does,
    knows_which_plugins_run_others,
    a_kubelet_says_which_runtime_counts,
    serves_two_kinds_in_one_directory,
    names_providers_that_the_kubelet_is_not_told_about,
    a_dangling_link_is_a_plugin_that_cannot_run,
    finds_both_kinds_under_k3s,
    a_probe_asks_configured_plugins_for_their_versions,
    holds_the_kubelets_providers_against_their_directory,
    asks_for_a_kind_that_it_cannot_tell,
    the_log_keeps_only_the_command_of_a_call,
    install_picks_a_name_and_an_order;
    [Root, Btf]
    a_trace_shows_no_secret_of_a_provider;
}

const PLUGIN: &str = r#"#!/bin/sh
echo "${0##*/} $CNI_COMMAND $(cat)" >>calls
echo starting >&2
echo '{"cniVersion":"1.0.0","supportedVersions":["0.3.1","1.0.0"]}'
"#;

fn plugins(paths: &[&str]) {
    paths.iter().for_each(|path| put(path, 0o755, PLUGIN));
}

fn network(file: &str, version: &str, plugins: Value) {
    let network = json!({"cniVersion": version, "name": file, "plugins": plugins});
    put(format!("net.d/{file}.conflist"), 0o644, network.to_string());
}

/// It reads `bin/`, `more/` and `net.d/`, by an import.
fn containerd() -> StandIn {
    put("containerd.toml", 0o644, "version = 3\nimports = ['conf.d/*.toml']\n");
    let directories = ["none", "bin", "more"].map(absolute);
    let section = "[plugins.'io.containerd.cri.v1.runtime'.cni]";
    let cni = format!("{section}\nbin_dirs = {directories:?}\nconf_dir = {:?}", absolute("net.d"));
    put("conf.d/cni.toml", 0o644, cni);
    StandIn::on_host(0, "containerd", &["-c", &absolute("containerd.toml")])
}

fn holds_containerds_network_against_its_directories() {
    let _runtime = containerd();
    plugins(&["bin/bridge", "bin/loopback", "more/host-local"]);
    put("bin/LICENSE", 0o755, "Apache License");
    sh("ln -s bridge bin/portmap; ln -s gone bin/old; touch bin/notes");
    finds(&[], ["no-consumer?"]);

    let chain = json!([{"type": "bridge", "ipam": {"type": "host-local"}}, {"type": "portmap"}]);
    network("10-used", "1.0.0", chain);
    network("20-unused", "1.0.0", json!([{"type": "absent"}]));
    is_healthy();
    finds(&["bin"], []);
    let without_kind = Mount::start("bin", "bin", &[]);
    execfs(&["doctor"]).exits(0).says("--kind cni");
    without_kind.stop();
    execfs(&["doctor"]).says("can run bridge, loopback, portmap").says("can run host-local");

    put("bin/unused", 0o755, "no program");
    chmod("bin/bridge", 0o644);
    sh("rm more/host-local");
    let expected = ["missing-plugin", "not-executable", "not-executable", "bad-format?"];
    let [missing, ..] = finds(&[], expected);
    assert_eq!(missing["path"], absolute("bin/host-local"));
    mentions(&missing, "detail", "10-used.conflist");

    sh("rm bin/unused; echo { >net.d/05-cut.conf");
    assert_eq!(finds(&[], ["bad-configuration"])[0]["path"], absolute("net.d/05-cut.conf"));
    sh("echo 'disabled_plugins = [\"cri\"]' >>containerd.toml");
    finds(&[], ["no-consumer?"]);
}

fn reads_an_import_by_its_own_version() {
    let _runtime = containerd();
    sh("sed -i 's/cri.v1.runtime/grpc.v1.cri/; 1i version = 2' conf.d/cni.toml");
    plugins(&["bin/loopback"]);
    network("10", "1.0.0", json!([{"type": "absent"}]));
    assert_eq!(finds(&[], ["missing-plugin"])[0]["path"], absolute("bin/absent"));
    sh("sed -i 's/version = 2/version = 3/' conf.d/cni.toml");
    finds(&[], ["no-consumer?"]);
}

fn passes_over_a_containerd_that_serves_no_kubelet() {
    let tasks = "/run/containerd/io.containerd.runtime.v2.task";
    sh(&format!("mount -t tmpfs none /var/lib && mkdir -p {tasks}/moby"));
    let _runtime = containerd();
    plugins(&["bin/loopback"]);
    network("87-podman", "1.0.0", json!([{"type": "absent"}]));
    finds(&[], ["no-consumer?"]);
    sh("mkdir /var/lib/kubelet");
    finds(&[], ["missing-plugin"]);
    put("/run/crio/crio.sock", 0o600, "");
    finds(&[], ["no-consumer?"]);
    sh(&format!("mkdir {tasks}/k8s.io"));
    finds(&[], ["missing-plugin"]);
}

fn reads_the_network_that_crio_picks() {
    let (networks, directory) = (absolute("net.d"), absolute("bin"));
    let settings = format!("[crio.network]\nnetwork_dir={networks:?}\nplugin_dirs=[{directory:?}]");
    put("crio.d/10-network", 0o644, settings);
    let runtime = StandIn::on_host(0, "crio", &["--config-dir", &absolute("crio.d")]);
    plugins(&["bin/flannel", "bin/bridge", "bin/host-local"]);
    put("net.d/05-cut.conf", 0o644, "{");
    network("20-used", "1.0.0", json!([{"type": "flannel"}]));
    assert_eq!(finds(&[], ["bad-configuration?"])[0]["path"], absolute("net.d/05-cut.conf"));
    sh("rm net.d/05-cut.conf");
    is_healthy();
    sh("rm bin/bridge");
    assert_eq!(finds(&[], ["missing-plugin"])[0]["path"], absolute("bin/bridge"));
    plugins(&["bin/bridge"]);
    network("10-skipped", "1.0.0", json!([{"type": "absent"}]));
    assert_eq!(finds(&[], ["missing-plugin"])[0]["path"], absolute("bin/absent"));
    put("crio.d/20/default", 0o644, "[crio.network]\ncni_default_network = '20-used'");
    is_healthy();
    put("crio.d/20/default", 0o644, "[crio.network]\ncni_default_network = 'typo'");
    mentions(&finds(&["--pid", &runtime.pid()], ["no-network"])[0], "detail", "typo");
    put("crio.d/20/default", 0o644, "[crio.network");
    assert_eq!(finds(&[], ["unreadable-configuration?"])[0]["path"], absolute("crio.d/20/default"));
}

fn reads_a_network_as_libcni_does() {
    let _runtime = containerd();
    plugins(&["bin/bridge", "bin/loopback"]);
    put(
        "net.d/10.conflist",
        0o644,
        b"{\"name\": \"n\", \"by\": \"caf\xe9 \\ud800\", \"plugins\": [{\"TYPE\": \"bridge\"}]}",
    );
    execfs(&["doctor"]).exits(0).says("can run bridge");
    for (text, why) in [
        ("\u{feff}{}", "byte order mark"),
        (r#"{"name": "n", "Plugins": [{"type": "bridge"}]}"#, "no \"plugins\""),
        (r#"{"name": "my net", "plugins": [{"type": "bridge"}]}"#, "no valid \"name\""),
    ] {
        put("net.d/10.conflist", 0o644, text);
        mentions(&finds(&[], ["bad-configuration"])[0], "detail", why);
    }
    put("net.d/10.conflist", 0o644, " ".repeat(2 << 20));
    mentions(&finds(&[], ["unreadable-configuration?"])[0], "detail", "1 MiB");
}

fn knows_which_plugins_run_others() {
    let _runtime = containerd();
    plugins(&["bin/antrea", "bin/multus", "bin/calico", "bin/loopback"]);
    network("10", "1.0.0", json!([{"type": "antrea", "ipam": {"type": "host-local"}}]));
    is_healthy();
    let calico = json!({"plugins": [{"type": "calico", "ipam": {"type": "calico-ipam"}}]});
    network("00", "1.0.0", json!([{"type": "multus", "delegates": [calico]}]));
    assert_eq!(finds(&[], ["missing-plugin"])[0]["path"], absolute("bin/calico-ipam"));
    plugins(&["bin/calico-ipam"]);
    is_healthy();
    network("00", "1.0.0", json!([{"type": "calico"}]));
    mentions(&finds(&[], ["hidden-network?"])[0], "detail", "00.conflist");
}

fn a_kubelet_says_which_runtime_counts() {
    let _runtime = containerd();
    install(0o555);
    let kubelet = StandIn::kubelet("source");
    assert_eq!(finds(&[], ["no-network"])[0]["path"], absolute("net.d"));
    drop(kubelet);

    put("./other.sock", 0o600, "");
    network("87-podman", "1.0.0", json!([{"type": "absent"}]));
    let endpoint = format!("--container-runtime-endpoint=unix://{}", absolute("other.sock"));
    let _kubelet = StandIn::on_host(0, "kubelet", &[&endpoint, "--volume-plugin-dir=source"]);
    execfs(&["doctor"]).exits(0).says("not checked  the pods' network");
}

/// As GKE does.
fn serves_two_kinds_in_one_directory() {
    let _runtime = containerd();
    network("10", "1.0.0", json!([{"type": "ptp"}]));
    plugins(&["bin/ptp", "bin/loopback", "bin/cloud"]);
    install(0o555);
    let providers = "kind: CredentialProviderConfig\nproviders:\n- {name: cloud, matchImages: [a.invalid], \
        apiVersion: credentialprovider.kubelet.k8s.io/v1, defaultCacheDuration: 1h}";
    put("providers.yaml", 0o600, providers);
    let flags = [
        "--image-credential-provider-bin-dir=bin",
        "--image-credential-provider-config=providers.yaml",
        "--volume-plugin-dir=source",
    ];
    let _kubelet = StandIn::on_host(0, "kubelet", &flags);
    let _mount = Mount::start("bin", "bin", &["--kind", "cni"]);
    is_healthy();
    sh("chmod 644 bin/ptp; echo >bin/cloud");
    for arguments in [&[][..], &["bin"]] {
        let [cni, provider] = finds(arguments, ["not-executable", "bad-format"]);
        assert_eq!([&cni["kind"], &provider["kind"]], ["cni", "credential-provider"]);
    }
    // Nothing is then said of the other programs there either.
    put("providers.yaml", 0o600, "providers: [");
    finds(&["--kind", "credential-provider"], ["unreadable-configuration?"]);
}

fn names_providers_that_the_kubelet_is_not_told_about() {
    hide("/var/lib");
    install(0o555);
    let _kubelet = StandIn::kubelet("source");
    put("/var/lib/kubelet/credential-provider/README", 0o644, "");
    is_healthy();
    plugins(&["/var/lib/kubelet/credential-provider/cloud"]);
    mentions(
        &finds(&[], ["wrong-directory?"])[0],
        "remedy",
        "bin-dir=/var/lib/kubelet/credential-provider",
    );
}

fn a_dangling_link_is_a_plugin_that_cannot_run() {
    plugins(&["bin/bridge"]);
    sh("ln -s bridge bin/good; ln -s /etc bin/directory; ln -s gone bin/dangling");
    let other = StandIn::on_host(0, "other", &[]);
    let [finding] = finds(&["bin", "--kind", "cni", "--pid", &other.pid()], ["missing-file"]);
    assert_eq!(finding["path"], absolute("bin/dangling"));
}

/// It hides the arguments of its containerd.
fn finds_both_kinds_under_k3s() {
    put("k3s/data/0a/bin/containerd", 0o755, fs::read("/bin/sh").unwrap());
    let [bin, networks] = ["bin", "net.d"].map(absolute);
    let section = "[plugins.'io.containerd.grpc.v1.cri'.cni]";
    let cni = format!("version = 2\n{section}\nbin_dir = {bin:?}\nconf_dir = {networks:?}");
    put("k3s/agent/etc/containerd/config.toml", 0o644, cni);
    network("10", "1.0.0", json!([{"type": "bridge"}]));
    plugins(&["bin/bridge", "providers/other"]);
    let _runtime = StandIn::launch(r#"exec k3s/data/0a/bin/containerd "$@""#, "script", &[]);

    put("providers.yaml", 0o600, "kind: CredentialProviderConfig");
    let settings = json!({
        "image-credential-provider-bin-dir": absolute("providers"),
        "image-credential-provider-config": absolute("providers.yaml"),
        "kubelet-arg": format!("volume-plugin-dir={}", absolute("source")),
    });
    put("k3s.yaml", 0o600, settings.to_string());
    install(0o555);
    let _k3s = StandIn::on_host(0, "k3s", &["agent", "--config", &absolute("k3s.yaml")]);
    let [providers, loopback] = finds(&[], ["bad-configuration", "missing-plugin"]);
    assert_eq!(providers["path"], absolute("providers.yaml"));
    assert_eq!(loopback["path"], absolute("bin/loopback"));
}

fn a_probe_asks_configured_plugins_for_their_versions() {
    let _runtime = containerd();
    plugins(&["bin/bridge", "bin/loopback", "bin/install"]);
    network("10", "1.0.0", json!([{"type": "bridge"}]));
    finds(&["--probe"], []);
    let call = r#"VERSION {"cniVersion":"1.1.0"}"#;
    assert_eq!(fs::read_to_string("calls").unwrap(), format!("bridge {call}\nloopback {call}\n"));

    network("10", "1.1.0", json!([{"type": "bridge"}]));
    put("bin/loopback", 0o755, "#!/bin/sh\necho hello");
    let [version, _] = finds(&["--probe"], ["unsupported-version", "bad-reply"]);
    mentions(&version, "detail", "0.3.1, 1.0.0");
}

fn holds_the_kubelets_providers_against_their_directory() {
    let provider = json!({
        "name": "cloud",
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": ["*.invalid"],
        "defaultCacheDuration": "1h",
        "args": ["--token=hunter2"],
    });
    let configure = |provider: &Value| {
        let file = json!({"kind": "CredentialProviderConfig", "providers": [provider]});
        put("providers.d/10.json", 0o600, file.to_string());
    };
    configure(&provider);
    put("providers.d/20.yaml", 0o600, "kind: CredentialProviderConfig\nproviders: []");
    // One directory for two kinds: its providers are no stray files.
    let flags = [
        format!("--volume-plugin-dir={}", absolute("bin")),
        format!("--image-credential-provider-bin-dir={}", absolute("bin")),
        format!("--image-credential-provider-config={}", absolute("providers.d")),
    ];
    plugins(&["bin/cloud"]);
    let _kubelet = StandIn::on_host(0, "kubelet", &flags.each_ref().map(String::as_str));
    finds(&["--probe"], []);
    assert!(!Path::new("calls").exists());

    chmod("bin/cloud", 0o644);
    follow_all(&finds(&["bin"], ["not-executable"])[0]);
    sh("mv bin/cloud bin/other");
    let mut broken = provider;
    broken["matchImages"] = json!([]);
    configure(&broken);
    let found = finds(&[], ["bad-configuration", "missing-plugin"]);
    mentions(&found[0], "detail", "matchImages");
    assert!(!json!(found).to_string().contains("hunter2"));
}

fn asks_for_a_kind_that_it_cannot_tell() {
    plugins(&["bin/bridge"]);
    mentions(&finds(&["bin"], ["unknown-kind?"])[0], "remedy", "--kind cni");
    finds(&["bin", "--kind", "cni"], []);
    assert_eq!(finds(&["bin", "--kind", "flexvolume"], ["stray-file"])[0]["commands"], json!([]));
    put("bin/bridge", 0o755, "no program");
    finds(&["bin", "--kind", "credential-provider"], ["bad-format"]);
}

fn the_log_keeps_only_the_command_of_a_call() {
    put("source/plugin", 0o700, program());
    for (kind, verbs) in
        [("cni", json!(["ADD", null, null])), ("credential-provider", json!([null, null, null]))]
    {
        let mount = Mount::beside(&["--kind", kind]);
        for command in ["CNI_COMMAND=ADD", "CNI_COMMAND=hunter2", "CNI_COMMANDS=ADD"] {
            sh(&format!("env A=hunter2 {command} Z=hunter2 mnt/plugin init hunter2"));
        }
        assert_eq!(mount.status()["config"]["grants"], json!([]));
        put("source/added", 0o755, kind);
        assert_eq!(mount.wait_for(1, "change")[0]["path"], "added");
        assert_eq!(json!(Vec::from_iter(mount.stop().iter().map(|it| &it["verb"]))), verbs);
        assert!(!sh("cat exec.jsonl; rm exec.jsonl*").contains("hunter2"));
    }
    let _mount = Mount::beside(&["--kind", "cni", "--allow", "65534"]);
    assert_eq!(exec_as(NOBODY, scratch("mnt/plugin")), Ok(true));
    assert!(exec_as(STRANGER, scratch("mnt/plugin")).is_err());
}

fn a_trace_shows_no_secret_of_a_provider() {
    put("source/cloud", 0o755, "#!/bin/sh\necho hunter2; echo expired >&2; exit 3");
    let _mount = Mount::in_place(&["--kind", "credential-provider"]);
    let trace = Trace::start(&["source", "--json"]);
    let call = trace.of(|| sh("echo hunter2 | TOKEN=hunter2 source/cloud hunter2 || true"));
    assert_eq!((&call["status"], &call["verb"]), (&json!(3), &Value::Null));
    mentions(&call, "stderr", "expired");
    assert!(!format!("{:?}", trace.stop()).contains("hunter2"));
}

fn install_picks_a_name_and_an_order() {
    put("image/opt/bin/execfs", 0o755, "");
    let install = |dir| execfs(&["install", dir, "--root", "image", "--json"]).exits(0);
    let first = install("/opt/cni/bin");
    assert!(first.stderr.contains("network"), "{first:?}");
    assert_eq!(first.json()["unit"], "execfs@cni.service");
    assert_eq!(install("/usr/lib/cni").json()["unit"], "execfs@cni2.service");
    assert_eq!(install("/usr/lib/cni").json()["changed"], false);

    let policy = sh("cat image/etc/execfs/cni.toml");
    assert!(policy.contains("kind = \"cni\"") && !policy.contains("grant"), "{policy}");
    sh("cd image/etc/systemd/system; test -L crio.service.wants/execfs@cni.service &&
        grep -x Before=containerd.service execfs@cni.service.d/*");
    put("bad.toml", 0o644, "kind = 'csi'");
    execfs(&["check", "bad.toml"]).exits(2).says("\"credential-provider\"");
}
