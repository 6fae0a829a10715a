//! The addresses that a host fetches from its access router, and how it asks for them.

mod stock;
pub mod wire;

pub use stock::Site;

pub const SERVICE: &str = "minimalt.router";
