//! Which processes run FlexVolume drivers, and how each is given its plugin directory.

use super::containerd::DEFAULT_SOCKET;
use super::files::strings;
use super::go_flags::GoFlags;
use super::kubelet::{self, Setting};
use super::rancher::Rancher;
use super::{ConfigFiles, ConsumerRole, PluginDirSetting, Read, Settings};
use crate::plugin::kinds::{DEFAULT_DRIVERS, K0S_DRIVERS, VOLUMEPLUGINS};

pub const KUBELET_FLAG: &str = "volume-plugin-dir";
pub const MANAGER_FLAG: &str = "flex-volume-plugin-dir";
const KUBELET_DIRECTORY: Setting =
    Setting { flag: KUBELET_FLAG, key: "volumePluginDir", is_path: true };

/// The flags of the components in one program. It lacks those that are `None`.
#[derive(Default)]
struct Components {
    kubelet: Option<GoFlags>,
    manager: Option<GoFlags>,
}

/// `None` if the program is no consumer.
pub fn settings(program: &str, flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Option<Settings>> {
    let Components { kubelet, manager } = components(program, flags, files)?;
    let (of_kubelet, of_manager) = match program {
        "rke2" => (VOLUMEPLUGINS, VOLUMEPLUGINS),
        // k0s gives its own directory to the kubelet alone.
        "k0s" => (K0S_DRIVERS, DEFAULT_DRIVERS),
        _ => (DEFAULT_DRIVERS, DEFAULT_DRIVERS),
    };
    let mut settings =
        Settings { is_supervisor: matches!(program, "rke2" | "k0s"), ..Settings::default() };
    let mut add = |role, given: Option<&str>, default| {
        let directory = given.filter(|dir| !dir.is_empty()).unwrap_or(default).into();
        settings.directories.push(PluginDirSetting { role, directory, configuration: None });
    };
    if let Some(flags) = &kubelet {
        add(ConsumerRole::Kubelet, KUBELET_DIRECTORY.read(flags, files)?.as_deref(), of_kubelet);
    }
    if let Some(flags) = &manager {
        add(ConsumerRole::ControllerManager, flags.last(&[MANAGER_FLAG]), of_manager);
    }
    // The kubelet that a supervisor starts has the endpoint in its own arguments.
    let kubelet = kubelet.filter(|_| !settings.is_supervisor);
    let usual = if program.starts_with("k3s") {
        "/run/k3s/containerd/containerd.sock"
    } else {
        DEFAULT_SOCKET
    };
    settings.changed =
        kubelet.as_ref().and_then(|flags| KUBELET_DIRECTORY.last_change(flags, files));
    settings.runtime_endpoint =
        kubelet.and_then(|flags| kubelet::runtime_endpoint(&flags, files, usual));
    Ok(Some(settings).filter(|settings| !settings.directories.is_empty()))
}

fn components(program: &str, flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Components> {
    Ok(match program {
        "kubelet" => Components { kubelet: Some(flags.clone()), manager: None },
        "kube-controller-manager" | "controller-manager" => {
            Components { kubelet: None, manager: Some(flags.clone()) }
        }
        "kubelite" => {
            let of = |flag| kubelet::kubelite_flags(flags, flag, files);
            let has_manager = flags.last(&["start-control-plane"]) != Some("false");
            let manager = has_manager.then(|| of("controller-manager-args-file")).transpose()?;
            Components { kubelet: Some(of("kubelet-args-file")?), manager }
        }
        "k0s" => k0s(flags, files)?,
        _ => Rancher::read(program, flags, files)?.map(|own| rancher(&own)).unwrap_or_default(),
    })
}

fn rancher(own: &Rancher) -> Components {
    let data = own.data_directory();
    // Its kubelet reads a directory of drop-ins, into which any `config` is copied at the start.
    let mut kubelet = own.passed(&["kubelet-arg"]);
    kubelet.0.push(format!("--config-dir={data}/agent/etc/kubelet.conf.d"));
    let endpoint = own.value(&["container-runtime-endpoint"]);
    kubelet.0.extend(endpoint.map(|socket| format!("--container-runtime-endpoint={socket}")));
    let manager = own.passed(&["kube-controller-manager-arg", "kube-controller-arg"]);
    Components {
        kubelet: (!own.has("disable-agent")).then_some(kubelet),
        manager: own.is_server.then_some(manager),
    }
}

fn k0s(flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Components> {
    let Some(subcommand) = flags.subcommand(&["controller", "worker"]) else {
        return Ok(Components::default());
    };
    let extra = |name| GoFlags::split(flags.last(&[name]).unwrap_or_default());
    let is_worker = subcommand == "worker" || flags.has("enable-worker") || flags.has("single");
    let kubelet = is_worker.then(|| extra("kubelet-extra-args"));
    if subcommand == "worker" {
        return Ok(Components { kubelet, manager: None });
    }
    let file = flags.last(&["config", "c"]).unwrap_or("/etc/k0s/k0s.yaml");
    let file = files.yaml(file.as_ref())?.unwrap_or_default();
    let in_file = &file["spec"]["controllerManager"];
    // The file overrides the flag.
    let mut manager = extra("kube-controller-manager-extra-args");
    let directory = in_file["extraArgs"][MANAGER_FLAG].as_str();
    manager.0.extend(directory.map(|dir| format!("--{MANAGER_FLAG}={dir}")));
    manager.0.extend(strings(in_file.get("rawArgs")).into_iter().map(String::from));
    Ok(Components { kubelet, manager: Some(manager) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::{Kind, settings};

    const FILES: &[(&str, &str)] = &[
        ("/k.yaml", "kind: KubeletConfiguration\nvolumePluginDir: \"/yaml\" # why\n"),
        ("/broken.yaml", "volumePluginDir: /a\nb: ["),
        ("/snap/kubelet", "# why\n--v=2\n--volume-plugin-dir=\"${SNAP_COMMON}/flex\"\n"),
        ("$SNAP_COMMON", "/common"),
        ("/k.json", r#"{"kind": "KubeletConfiguration", "volumePluginDir": "/json"}"#),
        ("/k.d/10.conf", "volumePluginDir: /first"),
        ("/k.d/20.conf", "volumePluginDir: /second"),
        ("/k.d/30.conf", "maxPods: 9"),
        ("/k.d/40.bak", "volumePluginDir: /ignored"),
        ("/etc/k/relative.yaml", "volumePluginDir: flex"),
        ("/n.d/10.conf", "volumePluginDir: /first"),
        ("/n.d/20/a/30.conf", "volumePluginDir: /nested"),
        ("/n.d/30.conf", "maxPods: 9"),
        ("/data/agent/etc/kubelet.conf.d/50.conf", "volumePluginDir: /drop-in"),
        ("/raw.yaml", "spec: {controllerManager: {rawArgs: [--flex-volume-plugin-dir=/raw]}}"),
        ("/d.yaml", "data-dir: /data"),
        ("/r.yaml", "kubelet-arg: [volume-plugin-dir=/a]\nkube-controller-arg: v=2"),
        ("/r.yaml.d/1.yml", "kubelet-arg+: v=2\nkube-controller-arg:\n- flex-volume-plugin-dir=/b"),
        (
            "/etc/k0s/k0s.yaml",
            "spec: {controllerManager: {extraArgs: {flex-volume-plugin-dir: /c}}}",
        ),
    ];

    #[test]
    fn finds_the_directory_however_it_is_configured() {
        let default = DEFAULT_DRIVERS;
        let cases: &[(&str, &[&str])] = &[
            ("/usr/bin/kubelet", &[default]),
            ("kubelet|--volume-plugin-dir=/a|--volume_plugin_dir|/b", &["/b"]),
            ("kubelet|--volume-plugin-dir=/a|--config=/k.yaml", &["/a"]),
            ("kubelet|--config|/k.yaml", &["/yaml"]),
            ("kubelet|--config=/k.json", &["/json"]),
            ("kubelet|--config=/k.json|--config-dir=/k.d", &["/second"]),
            ("kubelet|--config=/etc/k/relative.yaml", &["/etc/k/flex"]),
            ("kubelet|--config=/k.json|--config-dir=/n.d", &["/nested"]),
            ("k3s|agent|--data-dir=/data", &["/drop-in"]),
            ("k3s|server|-c|/d.yaml", &["/drop-in", default]),
            ("k3s|agent|-d|/data|--kubelet-arg=volume-plugin-dir=/a", &["/a"]),
            ("k3s|server|--disable-agent", &[default]),
            ("k0s|controller|--single|--config=/none", &[K0S_DRIVERS, default]),
            ("kube-controller-manager|--flex-volume-plugin-dir|/a b", &["/a b"]),
            ("/hyperkube|controller-manager|--flex-volume-plugin-dir=/a", &["/a"]),
            ("/usr/local/bin/k3s server", &[default, default]),
            ("k3s|agent|--kubelet-arg|config=/k.yaml", &["/yaml"]),
            ("k3s|server|-c|/r.yaml", &["/a", "/b"]),
            ("rke2|agent", &[VOLUMEPLUGINS]),
            ("rke2|agent|--kubelet-arg=--volume-plugin-dir=/a", &["/a"]),
            ("k0s|controller", &["/c"]),
            (
                "k0s|controller|--kube-controller-manager-extra-args=--flex-volume-plugin-dir=/a",
                &["/c"],
            ),
            ("k0s|controller|-c|/raw.yaml", &["/raw"]),
            ("k0s|controller|--single", &[K0S_DRIVERS, "/c"]),
            ("k0s|worker|--kubelet-extra-args=--v=2 --volume-plugin-dir=/a", &["/a"]),
            ("kubelite|--kubelet-args-file=/snap/kubelet", &["/common/flex", default]),
            (
                "kubelite|--kubelet-args-file=/snap/kubelet|--start-control-plane=false",
                &["/common/flex"],
            ),
            ("kubelet|--config=/broken.yaml|--volume-plugin-dir=/a", &["/a"]),
            ("kubelet|--config=/broken.yaml", &["cannot read /broken.yaml"]),
            ("kubelet|--config=/gone.yaml", &["cannot read /gone.yaml"]),
            ("k3s|agent|-c|/broken.yaml", &["cannot read /broken.yaml"]),
            ("k3s|kubectl|logs|server", &[]),
            ("/usr/bin/kube-controllers", &[]),
        ];
        for (line, expected) in cases {
            let arguments: Vec<_> = line.split('|').map(String::from).collect();
            let found =
                match settings::read(Kind::FlexVolume, &arguments, &FILES, &Default::default()) {
                    Some((_, Ok(own))) => Vec::from_iter(
                        own.directories.iter().map(|dir| dir.directory.display().to_string()),
                    ),
                    Some((_, Err(unreadable))) => {
                        vec![format!("cannot read {}", unreadable.path.display())]
                    }
                    None => Vec::new(),
                };
            assert_eq!(found, *expected, "{line}");
        }
    }
}
