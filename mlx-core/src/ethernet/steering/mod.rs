//! Which frames arrive, and where.
//!
//! A frame passes through these flow tables, and leaves at the first entry that names a queue:
//!
//! ```text
//! rules ──no match──▶ VLANs ──▶ addresses ──▶ protocols ──▶ hash ──▶ queue
//!                     └──── the filter ────┘  └─── an RSS group ───┘
//! ```
//!
//! The oldest firmware can neither change an entry nor say where a miss goes, so nothing here is ever
//! changed in place: the new is built beside the old, and takes over with one command. The books note each
//! step before it is awaited, so an operation can be dropped at any.

pub(crate) mod admission;
mod destination;
mod filter;
mod hairpin;
mod header_tests;
pub(super) mod interface;
pub(crate) mod outlet;
mod rewrite;
mod rss;
mod rss_config;
mod rule;
mod rule_table;
pub(crate) mod rules;
#[cfg(feature = "rdma")]
pub(crate) mod tap;

use mlx_regs::steering::FlowTableType;

pub use self::destination::{Destination, Target};
pub use self::filter::Filter;
pub use self::hairpin::Hairpin;
pub use self::outlet::Outlet;
pub use self::rewrite::Rewrite;
pub use self::rss::RssGroup;
pub use self::rss_config::{RssConfig, RssFields};
pub use self::rule::{Rule, TcpFlags};
pub use self::rules::{RuleActivity, RuleCounters, RuleHandle};
use crate::Error;
use crate::device::{Books, Control};
use crate::dma::Platform;
use crate::flow::Place;

/// The tables that follow the rules, in the order in which a frame passes them.
#[derive(Clone, Copy)]
enum Level {
    LastOfRules,
    Vlans,
    Addresses,
    Protocols,
}

impl Level {
    /// Eighteen tables for each priority hold a million rules where a table holds only 65,536.
    const OF_RULES: u8 = 2 + 18 * (Rule::HIGHEST_PRIORITY + 1);

    fn place(self, control: &Control) -> Place {
        let highest_start = control.info.steering.max_ft_level().saturating_sub(Self::Protocols as u8 + 1);
        Place {
            table_type: FlowTableType::NIC_RX,
            level: highest_start.min(Self::OF_RULES) + self as u8,
            log_max_size: control.info.steering.log_max_ft_size(),
        }
    }
}

/// What is in force.
pub(super) struct Steering {
    /// Successive filters take turns on two sides, so that one can be built while the other works.
    filters: [Option<filter::Installed>; 2],
    side: bool,
    rules: Option<rule_table::Table>,
    chains: rules::Chains,
    admitted: admission::Admitted,
    #[cfg(feature = "rdma")]
    taps: Option<tap::Table>,
    #[cfg(feature = "rdma")]
    has_had_rules: bool,
    /// What this device has set port loopback to, if it has.
    pub(super) port_loopback: Option<bool>,
}

impl Books for Steering {
    fn new(platform: &Platform) -> Self {
        let (chains, admitted) = (rules::Chains::new(platform), admission::Admitted::new(platform));
        Self {
            filters: [None, None],
            side: false,
            rules: None,
            chains,
            admitted,
            port_loopback: None,
            #[cfg(feature = "rdma")]
            taps: None,
            #[cfg(feature = "rdma")]
            has_had_rules: false,
        }
    }
}

impl Steering {
    fn filter(&mut self, side: bool) -> &mut Option<filter::Installed> {
        let [one, other] = &mut self.filters;
        if side { other } else { one }
    }

    /// The books, once the ledger tells all that the tables hold.
    #[inline(never)]
    fn of(control: &mut Control) -> Result<&mut Self, Error> {
        Error::require(control.info.steering.ft_support(), "receive flow tables (ft_support)")?;
        control.check_answered()?;
        control.books()
    }
}
