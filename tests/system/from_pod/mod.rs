//! execfs in a pod.

mod namespaces;
mod node;

pub fn tests() -> Vec<crate::runner::Test> {
    [namespaces::tests(), node::tests()].into_iter().flatten().collect()
}
