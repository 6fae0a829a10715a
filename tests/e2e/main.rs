//! The real binary, between network namespaces. Only `files` and `loopback` run without root.

mod api;
mod applications;
mod erasure;
mod files;
mod flood;
mod gate;
mod loopback;
mod networks;
mod resources;
mod stock;
mod support;
mod wire;
