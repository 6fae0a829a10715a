//! Reads and writes the access router's maps, which needs no privilege.

use super::bindings::*;
use super::{Interface, cipher};
use crate::error::flatten;
use crate::program::{Plain, take_map};
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use bytemuck::Zeroable;
use minimalt_proto::wire::prefix::{Prefix, Suffix};
use minimalt_sodium::{fill_random, wipe};
use std::io;
use std::net::{Ipv6Addr, SocketAddrV6};

pub struct Maps {
    site: Array<MapData, Plain<mlt_site>>,
    keys: Array<MapData, Plain<mlt_site_keys>>,
    stats: PerCpuArray<MapData, Plain<mlt_site_stats>>,
    hosts: HashMap<MapData, Plain<mlt_endpoint>, Plain<mlt_host>>,
    contacts: HashMap<MapData, [u8; 16], u32>,
    host_ids: Array<MapData, Plain<mlt_endpoint>>,
    /// A copy of what `keys` holds.
    secrets: Box<mlt_site_keys>,
}

fn endpoint(address: SocketAddrV6) -> Plain<mlt_endpoint> {
    Plain(mlt_endpoint {
        address: address.ip().octets(),
        port: address.port().to_be(),
        zero: [0; 6],
    })
}

impl Maps {
    pub(super) fn take(object: &mut Ebpf) -> io::Result<Self> {
        let mut maps = Self {
            site: take_map(object, "mlt_site")?,
            keys: take_map(object, "mlt_site_keys")?,
            stats: take_map(object, "mlt_site_stats")?,
            hosts: take_map(object, "mlt_hosts")?,
            contacts: take_map(object, "mlt_contacts")?,
            host_ids: take_map(object, "mlt_host_ids")?,
            secrets: Box::new(Zeroable::zeroed()),
        };
        fill_random(bytemuck::bytes_of_mut(&mut *maps.secrets));
        maps.secrets.newest = 0;
        maps.write_keys().map(|()| maps)
    }

    pub fn set_site(
        &mut self,
        prefix: Prefix,
        [inside, outside]: &[Interface; 2],
    ) -> io::Result<()> {
        let site = mlt_site {
            network: (prefix.network().to_bits() >> 64) as u64,
            subnet_mask: (1 << (64 - prefix.length())) - 1,
            inside: inside.index,
            outside: outside.index,
            outside_mtu: outside.mtu.into(),
            inside_is_virtual: inside.is_virtual.into(),
            outside_is_virtual: outside.is_virtual.into(),
        };
        self.site.set(0, Plain(site), 0).map_err(flatten)
    }

    fn write_keys(&mut self) -> io::Result<()> {
        self.keys.set(0, Plain(*self.secrets), 0).map_err(flatten)
    }

    /// Replaces the older key, whose addresses expire.
    pub fn rotate(&mut self) -> io::Result<()> {
        let older = self.secrets.newest ^ 1;
        fill_random(bytemuck::bytes_of_mut(&mut self.secrets.keys[older as usize]));
        // In two steps, so that no address is made under half of a key.
        self.write_keys()?;
        self.secrets.newest = older;
        self.write_keys()
    }

    pub fn binding_key(&self) -> [u8; 16] {
        bytemuck::cast(self.secrets.binding)
    }

    /// An address under the newest key.
    pub fn seal(&self, prefix: Prefix, host: u16, purpose: mlt_purpose, serial: u32) -> Suffix {
        cipher::seal(
            &self.secrets.keys[self.secrets.newest as usize],
            prefix,
            host,
            purpose,
            serial,
        )
    }

    pub fn add_host(&mut self, id: u16, own: SocketAddrV6, contact: Ipv6Addr) -> io::Result<()> {
        let (id, contact) = (u32::from(id), contact.octets());
        // This one is first, since it keeps the address from leaving the site.
        (self.hosts.insert(endpoint(own), Plain(mlt_host { contact, id, has_left: 0 }), 0))
            .and_then(|()| self.host_ids.set(id, endpoint(own), 0))
            .and_then(|()| self.contacts.insert(contact, id, 0))
            .map_err(flatten)
    }

    /// Stops translating for it. Its own address stays hidden until [`Self::forget`].
    pub fn remove_host(&mut self, id: u16, own: SocketAddrV6, contact: Ipv6Addr) -> io::Result<()> {
        let left = mlt_host { has_left: 1, ..Zeroable::zeroed() };
        (self.host_ids.set(id.into(), Plain(mlt_endpoint::zeroed()), 0))
            .and_then(|()| self.hosts.insert(endpoint(own), Plain(left), 0))
            .and_then(|()| self.contacts.remove(&contact.octets()))
            .map_err(flatten)
    }

    /// It does nothing if a host has the address again.
    pub fn forget(&mut self, own: SocketAddrV6) {
        if self.hosts.get(&endpoint(own), 0).is_ok_and(|host| host.0.has_left != 0) {
            let _ = self.hosts.remove(&endpoint(own));
        }
    }

    pub fn counters(&self) -> io::Result<[(&'static str, u64); 8]> {
        let by_cpu = self.stats.get(&0, 0).map_err(flatten)?;
        macro_rules! sums {
            ($($name:ident),*) => {
                [$((stringify!($name), by_cpu.iter().map(|stats| stats.0.$name).sum())),*]
            };
        }
        Ok(sums!(
            passed,
            translated_out,
            translated_in,
            translated_errors,
            dropped_invalid,
            dropped_no_host,
            dropped_malformed,
            dropped_leak
        ))
    }
}

impl Drop for Maps {
    fn drop(&mut self) {
        wipe(bytemuck::bytes_of_mut(&mut *self.secrets));
    }
}
