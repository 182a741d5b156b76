//! The pattern that a proposed grant has for a pod.

use crate::model::RawName;
use crate::policy::{NamePattern, Workloads};

/// The pod called `pod` and its replacements, whose names end in other generated parts.
pub fn like_pod(pod: &RawName) -> Workloads {
    let pattern = NamePattern::try_from(wildcard_generated_suffix(&pod.to_string()));
    Workloads { pods: Vec::from_iter(pattern), units: Vec::new() }
}

/// The API server and the controllers end a name in random characters from this alphabet. A static
/// pod's ends in the node's name, which stays, so a policy for one node needs no wildcard there.
fn wildcard_generated_suffix(pod: &str) -> String {
    const ALPHABET: &str = "bcdfghjklmnpqrstvwxz2456789";
    let without = |name: &'_ str, lengths: std::ops::RangeInclusive<usize>| {
        let (stem, last) = name.rsplit_once('-')?;
        let is_generated = last.chars().all(|c| ALPHABET.contains(c));
        (is_generated && lengths.contains(&last.len())).then(|| stem.to_owned())
    };
    let pod = glob::Pattern::escape(pod);
    match without(&pod, 5..=5) {
        // A Deployment's pod also has the hash of its ReplicaSet.
        Some(stem) => format!("{}-*", without(&stem, 6..=10).unwrap_or(stem)),
        None => pod,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proposed_pattern_survives_the_pods_replacement() {
        for (pod, pattern) in [
            (
                "kube-system/kube-controller-manager-node1",
                "kube-system/kube-controller-manager-node1",
            ),
            ("kube-system/kube-controller-manager-x7k2p", "kube-system/kube-controller-manager-*"),
            ("a/web-6d4b75cb6d-x7k2p", "a/web-*"),
            ("a/db-0", "a/db-0"),
        ] {
            assert_eq!(like_pod(&RawName::new(pod)).pods[0].to_string(), pattern);
        }
    }
}
