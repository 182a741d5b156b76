//! Checks of the host and of every driver.
