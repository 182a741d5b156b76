//! The Kubernetes processes that run drivers.
