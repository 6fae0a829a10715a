//! The real binary, between network namespaces. Only `files` and `loopback` run without root.

mod api;
mod applications;
mod datagrams;
mod erasure;
mod examples;
mod files;
mod flood;
mod gate;
mod gateway;
mod guides;
mod limits;
mod loopback;
mod names;
mod networks;
mod nics;
mod operations;
mod proxies;
mod resources;
mod running;
mod sending;
mod stock;
mod support;
mod tokens;
mod users;
mod wire;
