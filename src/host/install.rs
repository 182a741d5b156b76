//! Installing the unit.
