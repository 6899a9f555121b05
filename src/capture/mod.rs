//! A pod's network: which of its calls go through the mesh unasked, and which of its ports are closed.
//!
//! The kernel redirects only what is meant for the mesh, so no other connection ever passes the sidecar.
//!
//! | where | what |
//! |---|---|
//! | `rules` | the nftables rules, and how the sidecar adds Services to them with no privilege |
//! | `dns` | makes `NAME.agent` resolve to an address that is redirected, and relays all other queries |
//! | `connect` | the sidecar's own connections to a Service |
//! | `services` | the Services of meshed pods, by name and by address |
//! | `record` | what the injector notes on a pod, from which the registry finds those Services |

mod connect;
#[cfg(feature = "dns")]
pub mod dns;
pub mod record;
mod resolv_conf;
pub mod rules;
mod services;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use self::connect::{connect, probe};
pub use self::resolv_conf::ResolvConf;
pub use self::services::Services;

/// The sidecar's group in a captured pod, by which the rules know its sockets. Its user would not do, since the
/// pod's other containers often have the same.
pub const SIDECAR_GROUP: u32 = 15001;

/// What agents' names resolve to. It is on loopback, so every pod has a route to it and no call leaves by it.
const MESH_IPV4: Ipv4Addr = Ipv4Addr::new(127, 15, 0, 1);
/// IPv6 has no second loopback address, so this is a unique local one.
const MESH_IPV6: Ipv6Addr = Ipv6Addr::new(0xfda2, 0xa51d, 0xeca2, 0, 0, 0, 0, 1);

pub fn is_mesh_address(address: IpAddr) -> bool {
    address == MESH_IPV4 || address == MESH_IPV6
}
