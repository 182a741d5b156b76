//! The execfs units of this host: their names, their files, and what systemd says about them.

pub mod command_line;
pub mod install_root;
pub mod systemctl;
pub mod unit_name;

pub use install_root::InstallRoot;
