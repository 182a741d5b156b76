//! Which processes run FlexVolume drivers, and how each is given its plugin directory.

use std::path::Path;

use yaml_rust2::Yaml;

use super::go_flags::GoFlags;
use super::rancher::Rancher;
use super::{ConfigFiles, ConsumerRole, PluginDirSetting};
use crate::plugin::kinds::{DEFAULT_DRIVERS, K0S_DRIVERS, VOLUMEPLUGINS};

pub const KUBELET_FLAG: &str = "volume-plugin-dir";
pub const MANAGER_FLAG: &str = "flex-volume-plugin-dir";
/// Of a `--config-dir`, where a symlink could make a loop.
const MAX_DEPTH: usize = 8;

pub fn settings(
    program: &str,
    flags: GoFlags,
    files: &dyn ConfigFiles,
) -> Option<Vec<PluginDirSetting>> {
    let manager = |flags: &GoFlags| flags.last(&[MANAGER_FLAG]).map(String::from);
    let (of_kubelet, of_manager) = match program {
        "kubelet" => (Some(kubelet(&flags, files)), None),
        "kube-controller-manager" | "controller-manager" => (None, Some(manager(&flags))),
        "k3s" | "k3s-server" | "k3s-agent" | "rke2" => {
            let default = || (program == "rke2").then(|| VOLUMEPLUGINS.to_owned());
            let settings = Rancher::read(program, &flags, files)?;
            let of_manager =
                settings.passed(&["kube-controller-manager-arg", "kube-controller-arg"]);
            let of_kubelet = || rancher_kubelet(&settings, files).or_else(default);
            (
                (!settings.has("disable-agent")).then(of_kubelet),
                settings.is_server.then(|| manager(&of_manager).or_else(default)),
            )
        }
        "k0s" => {
            let extra = |name| GoFlags::split(flags.last(&[name]).unwrap_or_default());
            let is_controller = flags.subcommand(&["controller", "worker"])? != "worker";
            let is_worker = !is_controller || flags.has("enable-worker") || flags.has("single");
            let of_manager = || {
                manager(&extra("kube-controller-manager-extra-args"))
                    .or_else(|| k0s_setting(&flags, files))
            };
            // k0s gives its own directory to the kubelet alone.
            let of_kubelet =
                || kubelet(&extra("kubelet-extra-args"), files).or(Some(K0S_DRIVERS.into()));
            (is_worker.then(of_kubelet), is_controller.then(of_manager))
        }
        _ => return None,
    };
    let setting = |(role, directory): (ConsumerRole, Option<Option<String>>)| {
        let directory = directory?.filter(|dir| !dir.is_empty());
        Some(PluginDirSetting {
            program: program.to_owned(),
            role,
            directory: directory.unwrap_or(DEFAULT_DRIVERS.into()).into(),
            is_supervisor: matches!(program, "rke2" | "k0s"),
            configuration: None,
        })
    };
    let roles =
        [(ConsumerRole::Kubelet, of_kubelet), (ConsumerRole::ControllerManager, of_manager)];
    Some(roles.into_iter().filter_map(setting).collect())
}

/// The flag overrides the drop-ins, the last of which overrides the configuration file.
fn kubelet(flags: &GoFlags, files: &dyn ConfigFiles) -> Option<String> {
    let of_drop_ins = || in_config_dir(files, flags.last(&["config-dir"])?.as_ref(), MAX_DEPTH);
    let of_file = || {
        let file = Path::new(flags.last(&["config"])?);
        // The kubelet resolves a relative path against the file, but not one from a drop-in.
        let directory = in_config_file(files, file).filter(|it| !it.is_empty())?;
        Some(file.parent()?.join(directory).to_str()?.to_owned())
    };
    flags.last(&[KUBELET_FLAG]).map(String::from).or_else(of_drop_ins).or_else(of_file)
}

fn in_config_file(files: &dyn ConfigFiles, path: &Path) -> Option<String> {
    yaml(files, path)["volumePluginDir"].as_str().map(String::from)
}

/// The kubelet walks the whole tree in the order of the names, and the last setting wins.
fn in_config_dir(files: &dyn ConfigFiles, dir: &Path, depth: usize) -> Option<String> {
    files.list(dir).iter().rev().find_map(|path| {
        let is_drop_in = path.extension() == Some("conf".as_ref());
        let own = is_drop_in.then(|| in_config_file(files, path)).flatten();
        own.or_else(|| in_config_dir(files, path, depth.checked_sub(1)?))
    })
}

fn k0s_setting(flags: &GoFlags, files: &dyn ConfigFiles) -> Option<String> {
    let file = yaml(files, flags.last(&["config", "c"]).unwrap_or("/etc/k0s/k0s.yaml").as_ref());
    file["spec"]["controllerManager"]["extraArgs"][MANAGER_FLAG].as_str().map(String::from)
}

/// Its kubelet reads a directory of drop-ins, into which any `config` is copied at the start.
fn rancher_kubelet(rancher: &Rancher, files: &dyn ConfigFiles) -> Option<String> {
    let default = format!("/var/lib/rancher/{}", rancher.program);
    let data = rancher.value(&["data-dir", "d"]).unwrap_or(&default);
    let drop_ins = Path::new(data).join("agent/etc/kubelet.conf.d");
    let flags = rancher.passed(&["kubelet-arg"]);
    let of_flag = flags.last(&[KUBELET_FLAG]).map(String::from);
    of_flag
        .or_else(|| in_config_dir(files, &drop_ins, MAX_DEPTH))
        .or_else(|| kubelet(&flags, files))
}

fn yaml(files: &dyn ConfigFiles, path: &Path) -> Yaml {
    super::yaml::parse(&files.read(path).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;
    use crate::model::FileKind;
    use crate::plugin::Kind;

    impl ConfigFiles for &[(&str, &str)] {
        fn read(&self, path: &Path) -> Option<String> {
            self.iter().find(|(name, _)| path == Path::new(name)).map(|(_, text)| text.to_string())
        }

        fn list(&self, dir: &Path) -> Vec<PathBuf> {
            let paths = self.iter().map(|(name, _)| PathBuf::from(name));
            let child = |path: PathBuf| Some(dir.join(path.strip_prefix(dir).ok()?.iter().next()?));
            paths.filter_map(child).collect()
        }

        fn kind(&self, path: &Path) -> Option<FileKind> {
            let is_directory = !self.list(path).is_empty();
            self.read(path)
                .map(|_| FileKind::Regular)
                .or(is_directory.then_some(FileKind::Directory))
        }
    }

    const FILES: &[(&str, &str)] = &[
        ("/k.yaml", "kind: KubeletConfiguration\nvolumePluginDir: \"/yaml\" # why\n"),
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
        ("/d.yaml", "data-dir: /data"),
        ("/r.yaml", "kubelet-arg: [volume-plugin-dir=/a]\nkube-controller-arg: v=2"),
        ("/r.yaml.d/1.yml", "kubelet-arg+: v=2\nkube-controller-arg:\n- flex-volume-plugin-dir=/b"),
        (
            "/etc/k0s/k0s.yaml",
            "spec: {controllerManager: {extraArgs: {flex-volume-plugin-dir: /c}}}",
        ),
        (
            "/etc/systemd/system/k3s-agent.service",
            "ExecStart=/bin/k3s \\\n agent \\\n\t'--kubelet-arg' \\\n\t'volume-plugin-dir=/unit' \\\n",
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
            ("/usr/local/bin/k3s agent", &["/unit"]),
            ("k3s|agent|--kubelet-arg|config=/k.yaml", &["/yaml"]),
            ("k3s|server|-c|/r.yaml", &["/a", "/b"]),
            ("rke2|agent", &[VOLUMEPLUGINS]),
            ("rke2|agent|--kubelet-arg=--volume-plugin-dir=/a", &["/a"]),
            ("k0s|controller", &["/c"]),
            ("k0s|controller|--single", &[K0S_DRIVERS, "/c"]),
            ("k0s|worker|--kubelet-extra-args=--v=2 --volume-plugin-dir=/a", &["/a"]),
            ("k3s|kubectl|logs|server", &[]),
            ("/usr/bin/kube-controllers", &[]),
        ];
        for (line, expected) in cases {
            let arguments: Vec<_> = line.split('|').map(String::from).collect();
            let settings = crate::plugin::settings::read(Kind::FlexVolume, &arguments, &FILES);
            let found: Vec<_> = settings.iter().filter_map(|it| it.directory.to_str()).collect();
            assert_eq!(found, *expected, "{line}");
        }
    }
}
