//! Who runs each kind of plugin, and where each distribution keeps it, according to that
//! distribution's source or documentation.

use super::Kind;

pub struct KindFacts {
    /// Such as "driver".
    pub plugin_noun: &'static str,
    /// With its article, for a consumer that is not running.
    pub consumer_noun: &'static str,
    /// The units that usually start a consumer.
    pub services: &'static [&'static str],
    /// The same in MicroK8s. `install` does not order its unit before this one.
    snap_service: &'static str,
    pub known_directories: &'static [KnownDirectory],
    /// A directory to suggest where the usual one is read-only.
    pub writable_directory: &'static str,
    /// The verb that a consumer calls to load a plugin, and repeats until it accepts the reply.
    pub retried_verb: Option<&'static str>,
    /// What `install` warns of, as words to follow "while the mount does not answer,".
    pub cost_of_failure: Option<&'static str>,
}

impl KindFacts {
    /// Every unit that is known to start a consumer.
    pub fn all_services(&self) -> impl Iterator<Item = &'static str> {
        self.services.iter().copied().chain([self.snap_service])
    }

    pub fn is_service(&self, unit: &str) -> bool {
        self.all_services().any(|service| service == unit)
    }
}

pub struct KnownDirectory {
    pub path: &'static str,
    /// The names of the platforms on which it is the usual one.
    pub platforms: &'static [&'static str],
}

/// What the kubelet and the controller manager read by default.
pub const DEFAULT_DRIVERS: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
/// The usual choice where `/usr` is read-only.
pub const VOLUMEPLUGINS: &str = "/var/lib/kubelet/volumeplugins";
pub const K0S_DRIVERS: &str = "/usr/libexec/k0s/kubelet-plugins/volume/exec";
pub const DEFAULT_CNI_PLUGINS: &str = "/opt/cni/bin";
pub const RANCHER_PROVIDERS: &str = "/var/lib/rancher/credentialprovider/bin";

/// The units that start a kubelet, or a program that holds one.
const KUBELET_SERVICES: &[&str] = &[
    "k0scontroller.service",
    "k0sworker.service",
    "k3s-agent.service",
    "k3s.service",
    "kubelet.service",
    "rke2-agent.service",
    "rke2-server.service",
];

const fn known(path: &'static str, platforms: &'static [&'static str]) -> KnownDirectory {
    KnownDirectory { path, platforms }
}

const FLEXVOLUME: KindFacts = KindFacts {
    plugin_noun: "driver",
    consumer_noun: "a controller manager",
    services: KUBELET_SERVICES,
    snap_service: "snap.microk8s.daemon-kubelite.service",
    known_directories: &[
        known(DEFAULT_DRIVERS, &["k3s", "minikube", "kubeadm"]),
        known(VOLUMEPLUGINS, &["RKE2", "Lokomotive", "Typhoon"]),
        known(K0S_DRIVERS, &["k0s"]),
        known("/etc/kubernetes/kubelet-plugins/volume/exec", &["OpenShift"]),
        known("/home/kubernetes/flexvolume", &["GKE"]),
        known("/etc/kubernetes/volumeplugins", &["AKS"]),
    ],
    writable_directory: VOLUMEPLUGINS,
    retried_verb: Some("init"),
    // The mount is what lets the drivers run, so there is no choice to weigh.
    cost_of_failure: None,
};

const CNI: KindFacts = KindFacts {
    plugin_noun: "CNI plugin",
    consumer_noun: "a container runtime",
    services: &["containerd.service", "crio.service"],
    snap_service: "snap.microk8s.daemon-containerd.service",
    known_directories: &[
        known(DEFAULT_CNI_PLUGINS, &[]),
        known("/usr/lib/cni", &[]),
        known("/usr/libexec/cni", &[]),
        known("/var/lib/cni/bin", &[]),
        known("/var/lib/rancher/k3s/data/cni", &[]),
    ],
    writable_directory: "/var/lib/cni/bin",
    retried_verb: None,
    cost_of_failure: Some(
        "no pod on this node can get or give back its network, so pods neither start nor finish \
         stopping. Running pods keep their network",
    ),
};

const CREDENTIAL_PROVIDER: KindFacts = KindFacts {
    plugin_noun: "provider",
    consumer_noun: "a kubelet",
    services: KUBELET_SERVICES,
    snap_service: "snap.microk8s.daemon-kubelite.service",
    known_directories: &[
        known(RANCHER_PROVIDERS, &[]),
        known("/etc/eks/image-credential-provider", &[]),
        known("/var/lib/kubelet/credential-provider", &[]),
        known("/usr/libexec/kubelet-image-credential-provider-plugins", &[]),
    ],
    writable_directory: "/var/lib/kubelet/credential-provider",
    retried_verb: None,
    cost_of_failure: Some(
        "the kubelet gets no credentials from these providers, so pulls of private images fail, \
         and a kubelet that starts then may exit",
    ),
};

pub fn facts(kind: Kind) -> &'static KindFacts {
    match kind {
        Kind::FlexVolume => &FLEXVOLUME,
        Kind::Cni => &CNI,
        Kind::CredentialProvider => &CREDENTIAL_PROVIDER,
    }
}
