//! Which kind of call an exec is. That decides how it is judged, and whether its output is shown.
//!
//! One directory can hold plugins of several kinds, and other programs too. So the kind belongs to
//! each call, and a call that does not show its kind has none.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::event::BpfExec;
use crate::plugin::reply::credential_provider;
use crate::plugin::{Configuration, Kind};

/// Where the credential providers are. A call of one has no verb by which to know it.
#[derive(Default)]
pub struct Providers {
    /// Each directory that a kubelet reads, with the providers that it is configured to run.
    pub configured: Vec<(PathBuf, Configuration)>,
    /// Those in which any program is taken for a provider.
    pub directories: Vec<PathBuf>,
}

impl Providers {
    /// `None` unless a kubelet is configured to run `file`. Then its `apiVersion`, if that is known.
    pub fn api_version(&self, file: &Path) -> Option<Option<&str>> {
        self.configured.iter().find_map(|(directory, configuration)| {
            Some(configuration.plugin(file.strip_prefix(directory).ok()?)?.version.as_deref())
        })
    }
}

/// `outer` is the kind of the call that made this exec.
pub fn at_exec(
    exec: &BpfExec,
    file: &Path,
    outer: Option<Kind>,
    providers: &Providers,
) -> Option<Kind> {
    let has_verb = |kind| exec.verb(kind).is_some();
    if outer == Some(Kind::CredentialProvider) {
        // Whatever a provider runs may print its password for it.
        None
    } else if providers.api_version(file).is_some() {
        Some(Kind::CredentialProvider)
    } else if has_verb(Kind::FlexVolume) && (is_driver(file) || exec.errno.is_some()) {
        Some(Kind::FlexVolume)
    } else if has_verb(Kind::Cni) && !(outer == Some(Kind::Cni) && exec.has_arguments) {
        // Any tool that a CNI plugin runs inherits `CNI_COMMAND`, but a delegate gets no arguments.
        Some(Kind::Cni)
    } else {
        let holds_file = |directory: &PathBuf| file.parent() == Some(directory);
        let is_provider = outer.is_none() && providers.directories.iter().any(holds_file);
        is_provider.then_some(Kind::CredentialProvider)
    }
}

/// Corrects the result of [`at_exec`] by what the call has printed.
pub fn at_end(kind: Option<Kind>, outer: Option<Kind>, stdout: &[u8]) -> Option<Kind> {
    let has = |key: &str| memchr::memmem::find(stdout, key.as_bytes()).is_some();
    let may_be_cni_reply = stdout.is_empty() || has("\"cniVersion\"") || has("\"code\"");
    match (kind, outer) {
        (_, Some(Kind::CredentialProvider)) => None,
        _ if credential_provider::is_reply(stdout) => Some(Kind::CredentialProvider),
        (Some(Kind::Cni), Some(Kind::Cni)) if !may_be_cni_reply => None,
        _ => kind,
    }
}

/// Kubernetes runs `VENDOR~NAME/NAME` or `NAME/NAME`. Any other program may have `init` for its
/// first argument too.
fn is_driver(file: &Path) -> bool {
    let directory = file.parent().and_then(Path::file_name);
    directory.is_some_and(|name| name.as_bytes().contains(&b'~')) || directory == file.file_name()
}
