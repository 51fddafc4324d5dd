//! The settings of a queue pair, and which of them each change of state takes.
//!
//! Source: Linux 6.12, `qp_state_table` and `modify_qp_mask`.

use super::Transport;
use crate::Error;
use crate::rdma::{Access, Path};

/// Where a queue pair is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_qp_state")]
pub enum State {
    /// It takes nothing.
    Reset,
    /// It takes receives, but no packet comes or goes.
    #[doc(alias = "INIT")]
    Idle,
    /// It receives.
    #[doc(alias = "RTR")]
    Receiving,
    /// It sends too.
    #[doc(alias = "RTS")]
    Ready,
    /// A request of an unreliable service has failed. It flushes the others, and still receives.
    #[doc(alias = "SQE")]
    SendFailed,
    /// It flushes everything.
    #[doc(alias = "ERR")]
    Failed,
}

/// The settings that one [change](crate::Device::modify) gives. Timers are in InfiniBand's codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_qp_attr")]
pub struct Attributes {
    /// The state to go to, if it is another.
    pub state: Option<State>,
    /// What the peer may do.
    pub access: Option<Access>,
    /// The place of its P_Key in the port's table.
    pub partition_index: Option<u16>,
    /// Its port, which can only be 1.
    pub port: Option<u8>,
    /// The Q_Key that its datagrams must carry.
    pub queue_key: Option<u32>,
    /// The way to the peer's port. The queue pair, PSN, MTU and reads of its endpoint are ignored.
    pub path: Option<Path>,
    /// The path MTU in bytes.
    pub mtu: Option<u16>,
    /// The peer's QPN.
    pub peer: Option<u32>,
    /// The PSN of the first packet that comes.
    pub first_received: Option<u32>,
    /// The PSN of the first packet that goes.
    pub first_sent: Option<u32>,
    /// How many reads and atomic operations it has under way.
    pub reads: Option<u8>,
    /// How many it answers at once.
    pub answered_reads: Option<u8>,
    /// How long it waits for an acknowledgement: 4.096 µs times 2 to this power, or with 0 for ever.
    pub timeout: Option<u8>,
    /// How often it sends again after that.
    pub retries: Option<u8>,
    /// How often it sends again to a peer that has no receive, where 7 is for ever.
    pub receiver_retries: Option<u8>,
    /// How long the peer is asked to wait when this side has no receive.
    pub receiver_delay: Option<u8>,
}

/// Gives each setting but the state a bit.
macro_rules! settings {
    ($($bit:literal $name:ident $field:ident,)*) => {
        $(const $name: u16 = 1 << $bit;)*

        impl Attributes {
            pub(super) const RESET: Self = Self { state: Some(State::Reset), $($field: None),* };

            fn given(&self) -> u16 {
                $(u16::from(self.$field.is_some()) << $bit)|*
            }

            /// These settings, and the `older` ones where there are none.
            pub(super) fn over(self, older: Self) -> Self {
                Self { state: self.state.or(older.state), $($field: self.$field.or(older.$field)),* }
            }
        }
    };
}

settings! {
    0 ACCESS access,
    1 PARTITION partition_index,
    2 PORT port,
    3 QUEUE_KEY queue_key,
    4 PATH path,
    5 MTU mtu,
    6 PEER peer,
    7 FIRST_RECEIVED first_received,
    8 FIRST_SENT first_sent,
    9 READS reads,
    10 ANSWERED_READS answered_reads,
    11 TIMEOUT timeout,
    12 RETRIES retries,
    13 RECEIVER_RETRIES receiver_retries,
    14 RECEIVER_DELAY receiver_delay,
}

impl Attributes {
    /// Without what means nothing to one end of XRC, which programs give to both.
    pub(super) fn for_transport(self, transport: Transport) -> Self {
        match transport {
            Transport::ExtendedSender => Self { answered_reads: None, receiver_delay: None, ..self },
            Transport::ExtendedReceiver => {
                Self { reads: None, retries: None, receiver_retries: None, ..self }
            }
            _ => self,
        }
    }

    /// Checks that these are all that the change needs, and none that it cannot make.
    pub(super) fn check(&self, transport: Transport, from: State, to: State) -> Result<(), Error> {
        use Transport::{Datagram, ExtendedReceiver, ExtendedSender, Reliable};
        let only = |holds: bool, settings: u16| if holds { settings } else { 0 };
        let (asks, answers) = (
            matches!(transport, Reliable | ExtendedSender),
            matches!(transport, Reliable | ExtendedReceiver),
        );
        let guard = if transport == Datagram { QUEUE_KEY } else { ACCESS };
        let running = guard | only(answers, RECEIVER_DELAY);
        let (required, optional) = match (from, to) {
            (_, State::Reset | State::Failed) => (0, 0),
            (State::Reset, State::Idle) => (PARTITION | PORT | guard, 0),
            (State::Idle, State::Idle) => (0, PARTITION | PORT | guard),
            (State::Idle, State::Receiving) => {
                let peer = only(transport != Datagram, PATH | MTU | PEER | FIRST_RECEIVED);
                (peer | only(answers, ANSWERED_READS | RECEIVER_DELAY), PARTITION | guard)
            }
            (State::Receiving, State::Ready) => {
                let patience =
                    only(asks || answers, TIMEOUT) | only(asks, RETRIES | RECEIVER_RETRIES | READS);
                (FIRST_SENT | patience, running)
            }
            (State::Ready | State::SendFailed, State::Ready) => (0, running),
            _ => return Err(Error::Invalid { reason: "a queue pair cannot go from its state to that one" }),
        };
        Error::ensure(required & !self.given() == 0, "that change of state needs further attributes")?;
        Error::ensure(self.given() & !(required | optional) == 0, "an attribute cannot change in that state")
    }
}

#[test]
fn a_change_takes_its_own_attributes_alone() {
    let init = Attributes { partition_index: Some(0), port: Some(1), ..Attributes::default() };
    let (keyed, open) =
        (Attributes { queue_key: Some(1), ..init }, Attributes { access: Some(Access::ALL), ..init });
    let starts =
        |attributes: Attributes, transport| attributes.check(transport, State::Reset, State::Idle).is_ok();
    assert!(starts(keyed, Transport::Datagram) && starts(open, Transport::Reliable));
    assert!(!starts(init, Transport::Datagram) && !starts(keyed.over(open), Transport::Reliable));
    assert!(open.check(Transport::Reliable, State::Reset, State::Ready).is_err());
}
