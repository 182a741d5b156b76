//! The settings of k3s and RKE2.

use std::path::PathBuf;

use serde_json::Value;

use super::files::strings;
use super::go_flags::GoFlags;
use super::{ConfigFiles, Read};

pub struct Rancher {
    pub is_server: bool,
    default_data: String,
    flags: GoFlags,
    documents: Vec<Value>,
}

impl Rancher {
    /// `None` for any other program, and for another subcommand than `server` or `agent`.
    pub fn read(name: &str, flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Option<Self>> {
        let (program, verb) = match (name, flags.subcommand(&["server", "agent"])) {
            ("k3s", Some(verb)) => ("k3s", verb),
            ("rke2", Some(verb)) => ("rke2", verb),
            ("k3s-server", _) => ("k3s", "server"),
            ("k3s-agent", _) => ("k3s", "agent"),
            _ => return Ok(None),
        };
        let variable = |name| {
            let value = files.variable(&format!("{}_{name}", program.to_uppercase()));
            value.filter(|value| !value.is_empty())
        };
        let default_data = variable("DATA_DIR").unwrap_or(format!("/var/lib/rancher/{program}"));
        // This variable overrides the flag.
        let file = variable("CONFIG_FILE").or(flags.last(&["config", "c"]).map(String::from));
        let file = file.unwrap_or(format!("/etc/rancher/{program}/config.yaml"));
        let drop_ins =
            files.list_files(format!("{file}.d").as_ref(), &["yaml", "yml", "YAML", "YML"])?;
        let paths = std::iter::once(PathBuf::from(file)).chain(drop_ins);
        let documents = paths.map(|path| Ok(files.yaml(&path)?.unwrap_or_default()));
        let documents = documents.collect::<Read<_>>()?;
        Ok(Some(Self {
            is_server: verb == "server",
            default_data,
            documents,
            flags: flags.clone(),
        }))
    }

    pub fn data_directory(&self) -> &str {
        self.value(&["data-dir", "d"]).unwrap_or(&self.default_data)
    }

    pub fn has(&self, switch: &str) -> bool {
        let in_file = self.documents.iter().rev().find_map(|file| file[switch].as_bool());
        self.flags.has(switch) || in_file == Some(true)
    }

    /// Of the option with one of these names.
    pub fn value(&self, names: &[&str]) -> Option<&str> {
        let mut documents = self.documents.iter().rev();
        let in_file = documents.find_map(|file| names.iter().find_map(|&name| file[name].as_str()));
        self.flags.last(names).or(in_file)
    }

    /// The flags that the option with one of these names passes to a component.
    pub fn passed(&self, names: &[&str]) -> GoFlags {
        let mut values = Vec::new();
        for document in &self.documents {
            for &name in names {
                // A later file replaces the list, unless its key ends in a plus.
                if let Some(list) = document.get(name) {
                    values = strings(Some(list));
                }
                values.extend(strings(document.get(format!("{name}+"))));
            }
        }
        values.extend(self.flags.all(names));
        GoFlags(values.iter().map(|value| format!("--{}", value.trim_start_matches('-'))).collect())
    }
}
