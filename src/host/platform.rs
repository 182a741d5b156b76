//! Where each distribution keeps its plugins.
