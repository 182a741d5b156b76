//! Image credential providers, which the kubelet runs. The reference is
//! `pkg/credentialprovider/plugin` in Kubernetes.
//!
//! A provider's arguments, environment, input and output are all secret.

use std::path::Path;

use yaml_rust2::Yaml;

use super::go_flags::GoFlags;
use super::rancher::Rancher;
use super::{ConfigFiles, Configuration, ConfiguredPlugin, ConsumerRole, PluginDirSetting, yaml};
use crate::model::{Cause, FileKind, RawName};
use crate::plugin::Defect;
use crate::plugin::kinds::RANCHER_PROVIDERS;

pub const DIRECTORY_FLAG: &str = "image-credential-provider-bin-dir";
const CONFIG_FLAG: &str = "image-credential-provider-config";
const RANCHER_CONFIG: &str = "/var/lib/rancher/credentialprovider/config.yaml";
const EFFECT: &str = "The kubelet exits when it starts.";

pub fn setting(program: &str, flags: GoFlags, files: &dyn ConfigFiles) -> Option<PluginDirSetting> {
    let paths = |flags: &GoFlags| {
        [DIRECTORY_FLAG, CONFIG_FLAG].map(|name| flags.last(&[name]).unwrap_or_default().to_owned())
    };
    let [directory, config] = match program {
        "kubelet" => paths(&flags),
        _ => {
            let rancher = Rancher::read(program, &flags, files)?;
            let directory = rancher.value(&[DIRECTORY_FLAG]).unwrap_or(RANCHER_PROVIDERS);
            let config = rancher.value(&[CONFIG_FLAG]).unwrap_or(RANCHER_CONFIG);
            // It gives the kubelet its own two options only if both paths exist.
            let are_given = files.kind(config.as_ref()).is_some()
                && files.kind(directory.as_ref()) == Some(FileKind::Directory);
            let own = [(DIRECTORY_FLAG, directory), (CONFIG_FLAG, config)].into_iter();
            let own = own.filter(|_| are_given).map(|(name, path)| format!("--{name}={path}"));
            let flags = GoFlags(own.chain(rancher.passed(&["kubelet-arg"]).0).collect());
            Some(paths(&flags)).filter(|_| !rancher.has("disable-agent"))?
        }
    };
    (!directory.is_empty()).then(|| PluginDirSetting {
        program: program.to_owned(),
        role: ConsumerRole::Kubelet,
        configuration: Some(match config.as_str() {
            "" => {
                let what = format!("The kubelet has --{DIRECTORY_FLAG} and no --{CONFIG_FLAG}");
                let defect = rejected(what, "Give it both flags, or neither.");
                Configuration { plugins: Vec::new(), defects: vec![((&directory).into(), defect)] }
            }
            config => configuration(config.as_ref(), files),
        }),
        directory: directory.into(),
        is_supervisor: program == "rke2",
    })
}

/// `path` is a file, or a directory of them.
fn configuration(path: &Path, files: &dyn ConfigFiles) -> Configuration {
    let mut paths = files.list_files(path, &["json", "yaml", "yml"]);
    if paths.is_empty() {
        paths.push(path.to_owned());
    }
    let mut configuration = Configuration::default();
    for path in paths {
        if let Err(why) = add_providers(&path, files, &mut configuration.plugins) {
            let defect = rejected(format!("{} {why}", RawName::new(&path)), "Correct the file.");
            configuration.defects.push((path, defect));
        }
    }
    // The kubelet validates the files together, so one of several may name no provider.
    if configuration.is_empty() {
        let what = format!("{} has no `providers`", RawName::new(path));
        let advice = "Add one, or start the kubelet without its two credential provider flags.";
        configuration.defects.push((path.to_owned(), rejected(what, advice)));
    }
    configuration
}

/// The error quotes no value but a provider's name.
fn add_providers(
    path: &Path,
    files: &dyn ConfigFiles,
    plugins: &mut Vec<ConfiguredPlugin>,
) -> Result<(), String> {
    let document = yaml::parse(&files.read(path).ok_or("is missing, or cannot be read")?);
    if document["kind"].as_str() != Some("CredentialProviderConfig") {
        return Err("is not valid YAML with `kind: CredentialProviderConfig`".into());
    }
    for provider in document["providers"].as_vec().into_iter().flatten() {
        let is_file_name = |it: &&str| !matches!(*it, "" | "." | "..") && !it.contains(['/', ' ']);
        let name = provider["name"].as_str().filter(is_file_name);
        let name = name.ok_or("has a provider whose `name` is not a file's name")?;
        let shown = RawName::new(name);
        if plugins.iter().any(|it| it.name == name) {
            return Err(format!("names {shown} a second time"));
        }
        let named_in = Some(path.to_owned());
        plugins.push(ConfiguredPlugin { name: name.to_owned(), named_in, version: None });
        if let Some(key) = invalid_key(provider) {
            return Err(format!("has no valid `{key}` for {shown}"));
        }
    }
    Ok(())
}

fn invalid_key(provider: &Yaml) -> Option<&'static str> {
    let version = provider["apiVersion"].as_str().unwrap_or_default();
    let version = version.strip_prefix("credentialprovider.kubelet.k8s.io/");
    let keys = [
        ("apiVersion", matches!(version, Some("v1" | "v1beta1" | "v1alpha1"))),
        ("matchImages", provider["matchImages"].as_vec().is_some_and(|it| !it.is_empty())),
        ("defaultCacheDuration", provider["defaultCacheDuration"].as_str().is_some()),
    ];
    keys.into_iter().find(|(_, is_valid)| !is_valid).map(|(key, _)| key)
}

fn rejected(what: String, advice: &str) -> Defect {
    Defect::new(Cause::BadConfiguration, format!("{what}. {EFFECT}"), advice)
}
