//! The real binary, between network namespaces. Only `files` and `loopback` run without root.

mod api;
mod applications;
mod files;
mod gate;
mod loopback;
mod stock;
mod support;
mod wire;
