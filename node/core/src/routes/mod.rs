//! Where a node sends traffic: from the catalog, and from what each node offers.
//!
//! Health never passes through the catalog. Each node tells every other which of its tasks take
//! connections, and each works out its own routes from that.

mod backends;
mod certificates;
mod encryption;
mod ingress;
mod listeners;
mod names;
mod offers;
mod overlay;
mod process_walls;
mod rules;
mod targets;
mod tracker;
mod tunnel;

pub use backends::{BackendTask, Backends};
pub use certificates::DnsChallenges;
pub use encryption::{
    TUNNEL_NEEDS, TURN_OFF, Unencrypted, check_newcomer_can_encrypt, is_ready_for_encryption,
    nodes_without_encryption, spans_hosts, why_unencrypted,
};
pub use ingress::{Ingress, Route};
pub(crate) use listeners::gateway_port;
pub use listeners::{Listener, relay_address};
pub use names::{Client, NameChange, Names};
pub use offers::{KnownOffers, Offer, OfferChange, OwnOffer};
pub use overlay::{Overlay, Virtual};
pub use process_walls::ProcessWall;
pub use targets::Standpoint;
pub use tracker::{RouteChanges, RouteTracker, Routes};
pub use tunnel::Tunnel;
