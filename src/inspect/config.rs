//! Reads the configuration file, and resolves the names in it on this host.
